"""Atomic writes, and the cache directory."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from headsweep.core.errors import SweepError


def write_whole(path: Path, content: bytes, durable: bool = True) -> None:
    """Write `content` atomically: after a crash or on a full disk, `path` has the old or the complete new content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def cache_folder(name: str) -> Path:
    directory = user_cache_path("headsweep") / name
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise SweepError(f"Could not write to the cache at {directory}. Set XDG_CACHE_HOME to a writable directory.")
    return directory
