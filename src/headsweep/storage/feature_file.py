"""The local file of a frozen stage's output, which is written in chunks, in any order, and read through mmap."""

import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from filelock import FileLock

from headsweep.core.errors import InputError
from headsweep.core.files import cache_folder
from headsweep.storage.backend import LocalFolder

type Arrays = dict[str, np.ndarray]
ALIGNMENT_BYTES = 64  # Each array starts at an offset that is a multiple of this value.


class FeatureFile:
    """A cache file that starts with one completion flag byte per chunk, followed by the data of each array."""

    def __init__(self, key: str, count: int, chunk: int) -> None:
        self.key, self.count, self._chunk_size = key, count, chunk
        self.chunks = math.ceil(count / chunk)
        self.directory = LocalFolder(str(cache_folder("features") / key))
        self._path = f"{self.directory.location}/arrays"
        self._layout: dict[str, Any] | None = None
        """The offset, dtype and row shape of each array, by name."""

    def create_lock(self) -> AbstractContextManager[Any]:
        """Return a file lock, so that only one of several processes fills the feature file."""
        return FileLock(f"{self.directory.location}.lock")

    def get_row_range(self, chunk: int) -> range:
        return range(chunk * self._chunk_size, min((chunk + 1) * self._chunk_size, self.count))

    def find_missing_chunks(self) -> list[int]:
        stored = self.directory.read_json("layout.json")
        if not stored or not os.path.isfile(self._path) or os.path.getsize(self._path) != stored["bytes"]:
            self._layout = None
            return list(range(self.chunks))
        self._layout = stored["arrays"]
        return np.flatnonzero(np.fromfile(self._path, np.uint8, self.chunks) == 0).tolist()

    def write_chunk(self, chunk: int, arrays: Mapping[str, np.ndarray]) -> None:
        layout, rows = self._layout or self._initialize_layout(arrays), self.get_row_range(chunk)
        actual = {name: [array.dtype.str, list(array.shape)] for name, array in arrays.items()}
        if actual != {name: [dtype, [len(rows), *shape]] for name, (_, dtype, shape) in layout.items()}:
            raise InputError(
                "trainer: a frozen stage must return a row for each example, with a constant shape and dtype. For "
                f"examples {rows[0]} to {rows[-1]} it returned {actual}. Pool or pad each variable-length axis."
            )
        # The write avoids mmap, with which a full disk would cause SIGBUS instead of an OSError.
        with open(self._path, "r+b") as file:
            for name, array in arrays.items():
                file.seek(layout[name][0] + rows[0] * array[0].nbytes)
                file.write(array.tobytes())
            file.flush()
            os.fsync(file.fileno())
            file.seek(chunk)
            file.write(b"\1")

    def map_arrays(self) -> Arrays:
        assert self._layout is not None
        return {
            name: np.asarray(np.memmap(self._path, dtype, "r", offset, (self.count, *shape)))
            for name, (offset, dtype, shape) in self._layout.items()
        }

    def _initialize_layout(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
        layout, end = {}, self.chunks
        for name, array in arrays.items():
            start = end + -end % ALIGNMENT_BYTES
            layout[name], end = [start, array.dtype.str, list(array.shape[1:])], start + self.count * array[0].nbytes
        self.directory.write("arrays", b"")
        os.truncate(self._path, end)
        self.directory.write_json("layout.json", {"bytes": end, "arrays": layout})
        self._layout = layout
        return layout
