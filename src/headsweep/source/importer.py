"""Imports a trainer's source files, from their directory or from a copy of their snapshot."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from headsweep.core.files import cache_folder, write_whole
from headsweep.source.trainer_source import COPY_MARKER, TrainerSource


def resolve_source_directory(source: TrainerSource) -> Path:
    """Return the trainer's original directory if its files match `source`, or else a copy of the snapshot."""
    if source.directory is None:
        return Path.cwd()
    expected_files = source.files | source.extras
    if all(_has_content(source.get_file_path(name), content) for name, content in expected_files.items()):
        return Path(source.directory)
    parent = Path(_create_private_directory().name) if source.secret_files else cache_folder("trainers")
    directory = parent / TrainerSource("", files=expected_files).text_hash
    for name, text in source.all_files.items():
        if not _has_content(directory / name, text):
            write_whole(directory / name, text)
    return directory


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


@cache
def _create_private_directory() -> TemporaryDirectory[str]:
    """Create a temporary directory for code that contains a secret, with mode 0700 and removal at exit."""
    return TemporaryDirectory(prefix="headsweep-")


class _StoredModuleFinder:
    """An import finder that loads the stored copy of a local module when `sys.path` resolves to its original file."""

    def __init__(self, copies: dict[str, Path]) -> None:
        self._copies = copies

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = PathFinder.find_spec(name, path)
        copy = self._copies.get(os.path.abspath(spec.origin or "")) if spec else None
        return copy and spec_from_file_location(name, copy)


@contextmanager
def _redirect_imports(source: TrainerSource, directory: Path) -> Iterator[None]:
    copies = {os.path.abspath(source.get_file_path(name)): directory / name for name in source.extras}
    if directory == Path(source.directory or "."):
        copies = {}
    for name, module in list(sys.modules.items()) if copies else ():
        if os.path.abspath(getattr(module, "__dict__", {}).get("__file__") or "") in copies:
            del sys.modules[name]
    sys.meta_path[:0] = finders = [_StoredModuleFinder(copies)] if copies else []
    try:
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in finders]


def import_source(source: TrainerSource, module_path: str) -> ModuleType:
    directory = resolve_source_directory(source)
    for parent, _, names in os.walk(directory) if (directory / COPY_MARKER).exists() else ():
        if "__init__.py" not in names and parent not in sys.path:
            sys.path.append(parent)
    for name in source.files:  # An earlier call in this process may have loaded an older version.
        sys.modules.pop(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
    if str(directory) in sys.path:
        sys.path.remove(str(directory))
    sys.path.insert(0, str(directory))
    importlib.invalidate_caches()
    with _redirect_imports(source, directory):
        if not module_path.endswith(".py"):
            return importlib.import_module(module_path)
        module = sys.modules[f"trainer_{source.text_hash}"] = ModuleType(f"trainer_{source.text_hash}")
        module.__file__ = str(directory / module_path)
        exec(compile(source.files[module_path], module.__file__, "exec"), vars(module))
        return module
