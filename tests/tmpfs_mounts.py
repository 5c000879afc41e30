"""Small tmpfs mounts, which tests can fill or remount read-only."""

import errno
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path


@contextmanager
def mount_tmpfs(directory, megabytes=40):
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", directory], check=True)
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@cache
def can_mount_tmpfs():
    try:
        with tempfile.TemporaryDirectory() as directory, mount_tmpfs(Path(directory)):
            return True
    except (OSError, subprocess.CalledProcessError):
        return False


def fill_free_space(disk):
    """Fill `disk` with one file and return its path. A repeated call also fills any newly freed space."""
    try:
        with open(disk / ".ballast", "ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
    except OSError as error:
        assert error.errno == errno.ENOSPC
    return disk / ".ballast"


def remount_read_only(disk):
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
