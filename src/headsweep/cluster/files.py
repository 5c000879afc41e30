"""Cluster files, and the source directory that `ray up` copies to each node."""

import json
import re
import shutil
from pathlib import Path

from headsweep.core.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parent.parent
BUNDLED_CHECKOUT = PACKAGE_DIRECTORY.with_name("headsweep_checkout")
"""In an installed package, the directory with the checkout files that a node needs."""


def require_new_path(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists. Specify a different path with --out.")
    if not _find_checkout() and _get_source_directory(path).exists():
        raise InputError(f"{_get_source_directory(path)} exists. Specify a different path with --out.")


def write_cluster_file(template: str, path: Path, values: dict[str, str]) -> None:
    """Write `template` to `path`, with each key of `values` replaced by its value.

    If `values` is not empty, the `# EDIT` and `# TEMPLATE` comments are removed.
    """
    require_new_path(path)
    text = ((_find_checkout() or BUNDLED_CHECKOUT) / template).read_text()
    text = re.sub("|".join(map(re.escape, [*values, template])), lambda match: values.get(match[0], path.name), text)
    if values:
        text = re.sub(r"(?m)  # EDIT$|^# TEMPLATE.*\n", "", text)
    source = _find_checkout() or _copy_source(_get_source_directory(path))
    path.write_text(text.replace("{~/headsweep: .}", f"{{~/headsweep: {json.dumps(str(source.absolute()))}}}"))


def _find_checkout() -> Path | None:
    return PACKAGE_DIRECTORY.parent.parent if PACKAGE_DIRECTORY.parent.name == "src" else None


def _get_source_directory(path: Path) -> Path:
    return path.with_name(f"{path.stem}-source")


def _copy_source(directory: Path) -> Path:
    """Copy the installed package to `directory`, in the layout of a checkout."""
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(BUNDLED_CHECKOUT, directory, ignore=ignore_bytecode)
    for parent, name in (("src", "headsweep"), ("trainers", "headsweep_trainers")):
        shutil.copytree(PACKAGE_DIRECTORY.with_name(name), directory / parent / name, ignore=ignore_bytecode)
    return directory
