"""Reads a sweep file and applies its overrides, without loading the trainer."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headsweep.config.entries import ParameterSpec
from headsweep.config.schema import Sweep
from headsweep.config.validation import validate
from headsweep.config.yaml_io import parse_yaml, read_mapping
from headsweep.core.errors import InputError, prefix_errors
from headsweep.core.serialization import to_builtin
from headsweep.source.trainer_source import PICKLE, TrainerSource

EXAMPLE = "example"
WANDB_ONLY_KEYS = ("program", "command", "project", "entity")


@dataclass(frozen=True)
class SweepFile:
    path: Path | None
    """The path of the sweep file, or None for a dict that was passed to the Python API."""
    sweep: Sweep
    ignored_keys: tuple[str, ...]
    source: TrainerSource | None = None
    """The source of a trainer that was passed as a class."""
    searcher: Any = None
    """The searcher, if `method` was passed as an instance."""

    @property
    def label(self) -> str:
        return _format_label(self.path)


def _format_label(path: Path | None) -> str:
    return str(path or "The sweep")


def parse_overrides(options: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for option in options:
        key, equals, value = option.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {option}: write KEY=VALUE, as in --set parameters.epochs=4.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides


def is_uri(location: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", location) is not None


def resolve_location(location: str | os.PathLike[str], base: Path) -> str:
    text = os.fspath(location)
    if "\0" in text:
        raise InputError(f"{text!r} is not a path, because it contains a NUL character.")
    return text if is_uri(text) else os.path.abspath(base / os.path.expanduser(text))


def get_default_storage() -> str:
    return resolve_location(os.environ.get("HEADSWEEP_STORAGE") or "runs", Path.cwd())


def read_sweep_content(sweep: Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of `sweep`, a file or a dict, with `overrides` applied and every path made absolute."""
    path = sweep if isinstance(sweep, Path) else None
    content = read_mapping(path) if path else to_builtin(sweep)
    with prefix_errors(_format_label(path)):
        if "metrics" in content:  # W&B uses the key `metrics` for multiple objectives.
            if "metric" in content:
                raise InputError("metrics: give either `metric` or `metrics`, not both.")
            content["metric"] = content.pop("metrics")
        _resolve_paths(content, path.absolute().parent if path else Path.cwd())
        for key, value in to_builtin(overrides).items():
            # `data=PATH` replaces the data path and keeps the other data settings.
            _apply_override(content, "data.path" if key == "data" and isinstance(value, str) else key, value)
        _resolve_paths(content, Path.cwd())
    trainer = content.get("trainer")
    if content.get("data") is None and (isinstance(trainer, type) or ":" in str(trainer)):
        content["data"] = {"path": EXAMPLE}  # A custom trainer may generate or locate its data itself.
    if content.get("name") is None:
        content["name"] = path.stem if path else getattr(trainer, "__name__", str(trainer)).rpartition(":")[2]
    return content


def read_raw_location(path: Path, overrides: Mapping[str, Any], key: str) -> str | None:
    """Return `key` (`data` or `storage`) as the user wrote it, before it was made absolute for this machine."""
    value = read_mapping(path).get(key)
    for name, override in overrides.items():
        value = override if name in (key, f"{key}.path") else value
    return value.get("path") if isinstance(value, dict) else value


def load_sweep_file(
    sweep: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> SweepFile:
    path_or_content = sweep if isinstance(sweep, Mapping) else Path(os.path.expanduser(sweep))
    content = read_sweep_content(path_or_content, overrides or {})
    path = path_or_content if isinstance(path_or_content, Path) else None
    source = None
    ignored_keys = tuple(key for key in WANDB_ONLY_KEYS if key in content)
    content = {key: value for key, value in content.items() if key not in ignored_keys}
    content["storage"] = content.get("storage") or get_default_storage()
    with prefix_errors(_format_label(path)):
        if isinstance(content.get("trainer"), type):
            from headsweep.source.pickling import create_class_source  # The import is lazy, as it loads PyTorch.

            source = create_class_source(content["trainer"])
            content["trainer"] = source.name
        if "ray.tune" in sys.modules and isinstance(parameters := content.get("parameters"), dict):
            from headsweep.config.tune_space import to_parameter_entry

            content["parameters"] = {
                name: to_parameter_entry(f"parameters.{name}", raw) for name, raw in parameters.items()
            }
        searcher = content["method"] if hasattr(content.get("method"), "suggest") else None
        if searcher is not None:
            searcher_class = searcher if isinstance(searcher, type) else type(searcher)
            content["method"] = f"{searcher_class.__module__}:{searcher_class.__name__}"
        return SweepFile(path, validate(Sweep, content), ignored_keys, source, searcher)


def resolve_class(reference: str, base: Path) -> str:
    """Return the class `reference` with its file path resolved against `base`.

    A module name is prefixed with the directory `base` if the module is located there.
    """
    location, colon, name = (part.strip() for part in reference.rpartition(":"))
    stem = os.path.join(base, *location.split("."))
    is_in_base = os.path.isfile(f"{stem}.py") or os.path.isfile(f"{stem}/__init__.py")
    if colon and ("/" in location or location.endswith((".py", PICKLE)) or is_in_base):
        location = resolve_location(location, base)
    return location + colon + name


def _apply_override(content: dict[str, Any], dotted_key: str, value: Any) -> None:
    keys = dotted_key.split(".")
    if keys[0] == "parameters" and keys[1:]:  # A name may contain dots, as in parameters.model.backbone.values.
        end = next((index for index in range(2, len(keys)) if keys[index] in ParameterSpec.model_fields), len(keys))
        keys[1:end] = [".".join(keys[1:end])]
    *parents, last = keys
    for parent in parents:
        child = content.get(parent)
        if parent == "metric" and isinstance(child, list) and child:  # The first metric ranks the trials.
            first = {"metric": child[0]}
            _apply_override(first, dotted_key, value)
            content[parent] = [first["metric"], *child[1:]]
            return
        if parent == "metric" and isinstance(child, str):
            child = {"name": child}
        # `child` is copied, because a YAML alias may share the mapping with another key.
        content[parent] = dict(child) if isinstance(child, dict) else {}
        content = content[parent]
    content[last] = value


def _resolve_paths(content: dict[str, Any], base: Path) -> None:
    if isinstance(content.get("data"), str):
        content["data"] = {"path": content["data"]}
    data = content.get("data")
    if isinstance(data, dict) and isinstance(data.get("path"), str) and data["path"] != EXAMPLE:
        content["data"] = {**data, "path": resolve_location(data["path"], base)}
    backbone = data.get("backbone") if isinstance(data, dict) and content.get("trainer") == "probe" else None
    if isinstance(backbone, str) and os.path.isdir(directory := resolve_location(backbone, base)):
        content["data"] = {**content["data"], "backbone": directory}
    if isinstance(content.get("storage"), str):
        content["storage"] = resolve_location(content["storage"], base)
    for key in ("trainer", "method"):
        if isinstance(content.get(key), str):
            content[key] = resolve_class(content[key], base)
    if isinstance(earlier_sweeps := content.get("learn_from"), str | list):
        paths = [earlier_sweeps] if isinstance(earlier_sweeps, str) else earlier_sweeps
        content["learn_from"] = [resolve_location(path, base) if isinstance(path, str) else path for path in paths]
    uri = content.get("tracking_uri")
    if isinstance(uri, str) and uri.startswith("sqlite:///"):
        content["tracking_uri"] = f"sqlite:///{resolve_location(uri.removeprefix('sqlite:///'), base)}"
