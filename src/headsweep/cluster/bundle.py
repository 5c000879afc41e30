"""Builds the directory that is uploaded with a job: the sweep file, a user's trainer, and small local data."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from headsweep.config.sweep_file import EXAMPLE, SweepFile, is_uri, read_raw_location, read_sweep_content
from headsweep.config.yaml_io import dump_yaml
from headsweep.core.errors import InputError, prefix_errors
from headsweep.core.files import write_whole
from headsweep.source import trainer_source
from headsweep.sweep.plan import check_sweep_definition

MAX_UPLOAD_BYTES = 95 << 20  # Ray rejects an upload over 100 MiB.


def write_bundle(file: SweepFile, overrides: dict[str, Any], directory: Path) -> None:
    """Validate the sweep file and write the bundle to `directory`. Absolute paths and URIs refer to the cluster."""
    assert file.path is not None
    source, content = check_sweep_definition(file).source, read_sweep_content(file.path, overrides)
    for name, text in source.all_files.items():
        write_whole(directory / "trainer" / name, text)
    content["trainer"] = f"trainer/{source.name}" if source.files else source.name
    with prefix_errors(file.path):
        method = file.sweep.method
        if ":" in method and (searcher := trainer_source.find_trainer_source(method, "method")).files:
            for name, text in searcher.files.items():
                write_whole(directory / "searcher" / name, text)
            content["method"] = f"searcher/{searcher.name}"
        learn_from: Any = read_raw_location(file.path, overrides, "learn_from") or []
        content["learn_from"] = [learn_from] if isinstance(learn_from, str) else learn_from
        if not all(map(_is_on_cluster, content["learn_from"])):
            raise InputError("learn_from: each entry must be an absolute path on the cluster or an s3:// URI.")
        if re.match(r"[\w+]+://[^/:]*:.*@", content.get("tracking_uri") or ""):
            raise InputError(
                "tracking_uri: the job would store its password on the cluster. Remove the password, and set "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD on the head before Ray starts."
            )
        content["storage"] = storage = read_raw_location(file.path, overrides, "storage")
        if storage and not _is_on_cluster(storage):
            raise InputError(
                f"storage: {storage} would be inside the job's working directory, which Ray deletes. "
                "Omit `storage` to use the cluster's default, or set an absolute shared path or an s3:// URI."
            )
        data = read_raw_location(file.path, overrides, "data") or EXAMPLE
        if data != EXAMPLE and not _is_on_cluster(data):
            data = _copy_data(Path(content["data"]["path"]), directory)
        content["data"] = content["data"] | {"path": data}
    (directory / "sweep.yaml").write_text(dump_yaml(content), "utf-8")


def _is_on_cluster(location: str) -> bool:
    return is_uri(location) or location.startswith(("/", "~"))


def _copy_data(path: Path, directory: Path) -> str:
    if not path.exists():
        raise InputError(f"data.path: {path} does not exist. For data on the cluster, use an absolute path.")
    sizes: dict[str, int] = {str(path): path.stat().st_size} if path.is_file() else {}
    for parent, _, names in os.walk(path, followlinks=True):
        sizes |= {os.path.join(parent, name): os.path.getsize(os.path.join(parent, name)) for name in names}
        if sum(sizes.values()) > MAX_UPLOAD_BYTES:
            break
    if sum(sizes.values()) > MAX_UPLOAD_BYTES:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise InputError(
            f"data.path: {path} exceeds the upload limit of {MAX_UPLOAD_BYTES >> 20} MiB (largest files: {largest}). "
            "Copy it to S3 or a shared file system, and set data.path to that URI or absolute path."
        )
    target = directory / "data" / path.name
    target.parent.mkdir()
    # Ray would exclude the files that an ignore file lists.
    ignored = shutil.ignore_patterns(".git", ".gitignore", ".rayignore")
    shutil.copyfile(path, target) if path.is_file() else shutil.copytree(path, target, ignore=ignored)
    return f"data/{path.name}"
