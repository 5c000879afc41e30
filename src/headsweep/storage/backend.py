"""A directory on a disk or in S3. Files are written atomically, so a reader never sees a partial file."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from headsweep.core.errors import SweepError, get_disk_error_hint
from headsweep.core.files import write_whole

WRITER_THREAD_COUNT = 3  # Each writer thread holds a checkpoint in memory.


class Directory(ABC):
    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.location}/{name}")

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""

    @abstractmethod
    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        """Write the file `name`. `durable=False` skips fsync, so a power failure may corrupt the file."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def list_names(self) -> list[str]: ...

    def get_file_size(self, name: str) -> int:
        """Return the size of the file `name` in bytes, or 0 if it does not exist."""
        return len(self.read(name) or b"")

    def replace_suffix(self, name: str, old: bytes, new: bytes) -> bool:
        """Replace the trailing bytes `old` of the file `name` with `new`, in place and not atomically.

        Return False if the backend does not support this, or if the file does not end with `old`.
        """
        return False

    def map_items[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Map the I/O-bound `function` over `items` with a thread count suited to the storage latency."""
        return [function(item) for item in items]

    def write_items[Item](self, write: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Call `write` on `items` concurrently, because writes are I/O-bound."""
        self.map_items(write, items)

    def read_json(self, name: str) -> Any:
        """Return the parsed file `name`, or None if it is missing or corrupt. Callers rebuild it in both cases."""
        try:
            return json.loads(self.read(name) or b"null")
        except ValueError:
            return None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1, allow_nan=False).encode())

    @contextmanager
    def _translate_errors(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            hint = get_disk_error_hint(error) if verb == "write" else ""
            cause = f"{str(error.strerror or error).rstrip('.')}. {hint}"
            raise SweepError(f"Could not {verb} {self.location}/{name}: {cause.strip()}") from error


class LocalFolder(Directory):
    def read(self, name: str) -> bytes | None:
        with self._translate_errors("read", name):
            try:
                with open(f"{self.location}/{name}", "rb") as file:
                    return file.read()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        with self._translate_errors("write", name):
            write_whole(Path(self.location, name), content, durable)

    def write_items[Item](self, write: Callable[[Item], object], items: Sequence[Item]) -> None:
        with ThreadPoolExecutor(WRITER_THREAD_COUNT) as pool:
            list((pool.map if len(items) > 1 else map)(write, items))

    def replace_suffix(self, name: str, old: bytes, new: bytes) -> bool:
        with suppress(OSError), open(f"{self.location}/{name}", "r+b", buffering=0) as file:
            offset = file.seek(-len(old), os.SEEK_END)
            if file.read() == old and os.pwrite(file.fileno(), new, offset) == len(new):
                os.fsync(file.fileno())
                return True
        return False

    def get_file_size(self, name: str) -> int:
        return os.path.getsize(path) if os.path.isfile(path := f"{self.location}/{name}") else 0

    def remove(self, name: str) -> None:
        with self._translate_errors("remove", name):
            Path(self.location, name).unlink(missing_ok=True)

    def list_names(self) -> list[str]:
        with self._translate_errors("list"):
            return sorted(os.listdir(self.location)) if os.path.isdir(self.location) else []
