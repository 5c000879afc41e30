"""Creates an output file atomically, and never replaces an existing one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headsweep.core.errors import InputError


@contextmanager
def create_output_file(path: Path, suffix: str) -> Iterator[Path]:
    """Yield a temporary path with `suffix`, and rename it to `path` on success.

    Other files that share the temporary path's stem are removed on exit.
    """
    if os.path.lexists(path):
        raise InputError(f"--out: {path} exists. Remove it, or specify a different path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{suffix}")
    try:
        yield temporary
        temporary.rename(path)
    finally:
        for leftover in path.parent.glob(f"{temporary.stem}*"):
            leftover.unlink()
