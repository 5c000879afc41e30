"""The local modules that a trainer imports at run time, and the small local files that it opens.

Static analysis finds only the modules in the trainer's directory, so all other files are tracked at run time.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from headsweep.core.user_code import is_user_file
from headsweep.source.trainer_source import PARENT_PLACEHOLDER, TrainerSource, find_imported_names

MAX_FILE_BYTES = 1 << 20
MAX_FILES = 100  # The maximum number of tracked files, excluding imported modules.
CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
# Functions in `_IGNORED_FUNCTIONS` open dataset examples or a traceback's source files, not configuration files.
_IGNORED_FUNCTIONS = ("__getitem__", "__getitems__", "__iter__", "updatecache")
_active_trackers: list["LocalFileTracker"] = []


class LocalFileTracker:
    def __init__(self, source: TrainerSource, data: str, storage: str) -> None:
        self._source, self._data, self._storage = source, Path(data), Path(storage)
        self._opened_paths: set[Path] = set()
        self._written_paths: set[Path] = set()
        self._counted_paths: set[Path] = set()
        self._modules = set(sys.modules)
        self._imported_names = {name for path, text in source.files.items() for name in find_imported_names(path, text)}
        """The modules in the trainer's import statements, which may already be in `sys.modules`."""
        self.collected_files: dict[str, bytes] = {}
        """All files that `collect_new_files` has returned."""
        self.root_directory = Path(source.directory or ".").absolute()
        """The directory that the trainer is imported from."""

    @contextmanager
    def track_file_access(self) -> Iterator[None]:
        if self._source.files:
            _install_audit_hook()
        _active_trackers.append(self)
        try:
            yield
        finally:
            _active_trackers.remove(self)

    def collect_new_files(self) -> dict[str, bytes]:
        """Return the files imported or opened since the last call, keyed by their path relative to `root_directory`."""
        if not self._source.files:  # An installed trainer is identified by its `version` instead.
            return {}
        names, self._modules = (set(sys.modules) - self._modules) | self._imported_names, set(sys.modules)
        opened, self._opened_paths, self._imported_names = self._opened_paths - self._written_paths, set(), set()
        contents = self._read_files(path for path in sorted(opened) if self._reserve_file_slot(path))
        visited_names: set[str] = set()
        while names := names - visited_names:
            visited_names |= names
            modules = self._read_files(filter(None, map(_get_user_module_file, names)))
            names = {name for path, text in modules.items() for name in find_imported_names(path, text)}
            contents |= modules
        self.collected_files |= contents
        return contents

    def record_file_access(self, path: Path, writing: bool) -> None:
        roots = [root for root in (self.root_directory, Path.cwd()) if path.is_relative_to(root)]
        if not roots or any(part.startswith((".", "__")) for part in path.relative_to(roots[0]).parts):
            return
        if path.is_relative_to(self._storage) and not self.root_directory.is_relative_to(self._storage):
            return
        # Skip files under the data path, which the data fingerprint covers. If the trainer's code is also under that
        # path, track its configuration files, because the stored code needs them.
        is_code_config = self.root_directory.is_relative_to(self._data) and path.suffix in CONFIG_SUFFIXES
        if path.is_relative_to(self._data) and not is_code_config:
            return
        if is_user_file(str(path)):
            (self._written_paths if writing else self._opened_paths).add(path)

    def _reserve_file_slot(self, path: Path) -> bool:
        if len(self._counted_paths) < MAX_FILES and path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            self._counted_paths.add(path)
        return path in self._counted_paths

    def _read_files(self, paths: Iterable[Path]) -> dict[str, bytes]:
        contents = {}
        for path in paths:
            parts = Path(os.path.relpath(path, self.root_directory)).parts
            name = "/".join(PARENT_PLACEHOLDER if part == ".." else part for part in parts)
            if name not in self._source.files:
                with suppress(OSError):
                    contents[name] = path.read_bytes()
        return contents


@cache
def _install_audit_hook() -> None:
    def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _active_trackers or isinstance(arguments[0], int):
            return
        if _is_opened_by_user_code(sys._getframe(1)):
            with suppress(OSError):  # For example, the working directory was deleted.
                path = Path(os.path.abspath(os.fsdecode(arguments[0])))
                for tracker in _active_trackers:
                    tracker.record_file_access(path, writing=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))

    sys.addaudithook(handle_audit_event)


def _is_opened_by_user_code(frame: FrameType | None) -> bool:
    """Return whether the call stack of `frame` shows that user code opened the file.

    Files that are opened to import a module or to load a dataset example are excluded.
    """
    has_user_frame = False
    while frame and not frame.f_globals.get("__name__", "").startswith("headsweep."):
        code = frame.f_code
        if code.co_name in _IGNORED_FUNCTIONS or (
            code.co_filename.startswith("<frozen importlib") and not has_user_frame
        ):
            return False
        has_user_frame, frame = has_user_frame or is_user_file(code.co_filename), frame.f_back
    return has_user_frame


def _get_user_module_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    is_internal = module.partition(".")[0] in ("headsweep", "headsweep_trainers", "__main__", "__mp_main__")
    if is_internal or not isinstance(file, str) or not file.endswith(".py") or not is_user_file(os.path.abspath(file)):
        return None
    return Path(os.path.abspath(file))
