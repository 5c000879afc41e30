"""A hash of the content of data files, which is independent of their location."""

import hashlib
import os
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from headsweep.core.errors import InputError
from headsweep.core.files import cache_folder
from headsweep.core.hashing import digest
from headsweep.storage.backend import LocalFolder

IGNORED_NAMES = ("__pycache__", "__MACOSX", "lost+found")


def visible_files(root: str) -> list[str]:
    """Return every file at or under `root`, sorted, excluding hidden files.

    Each real file is listed once, by a path without symlinks if there is one. Broken symlinks are skipped.
    """
    if os.path.isfile(root):
        return [root]
    files, links = list[str](), list[tuple[str, str]]()
    real_root = os.path.realpath(root)
    seen = {real_root}
    directories = [(root, real_root)] if os.path.isdir(root) else []

    def visit_path(path: str, real_path: str, is_directory: bool) -> None:
        if real_path not in seen:
            seen.add(real_path)
            directories.append((path, real_path)) if is_directory else files.append(path)

    while directories or links:
        if not directories:
            pending_links, links = sorted(links), []
            for path, real_path in pending_links:
                # A symlink to an ancestor of `root` would include all of that directory's other content.
                if os.path.exists(real_path) and not real_root.startswith(real_path.rstrip(os.sep) + os.sep):
                    visit_path(path, real_path, os.path.isdir(real_path))
            continue
        directory, real_path = directories.pop()
        for entry in _list_directory(directory):
            if entry.is_symlink():
                links.append((entry.path, os.path.realpath(entry.path)))
            elif entry.is_dir() or entry.is_file():
                visit_path(entry.path, os.path.join(real_path, entry.name), entry.is_dir())
    return sorted(files)


def _list_directory(directory: str) -> list[os.DirEntry[str]]:
    try:
        entries = os.scandir(directory)
        return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in IGNORED_NAMES]
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}.") from None


def stat_files(files: Sequence[str]) -> list[tuple[int, int, int] | None]:
    """Return (size, mtime, ctime) for each of `files`, or None for a missing file."""

    def stat_file(file: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(file)
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return list(map(stat_file, files))


def fingerprint(root: str, files: Sequence[str]) -> str:
    """Return a content hash of `files`. The cached hash is reused unless a file's size or timestamp has changed."""
    try:
        cache, key = LocalFolder(str(cache_folder("fingerprints"))), digest(files, stat_files(files))
        if (content_hash := cache.read_json(key)) is None:
            chunks = [files[start : start + 64] for start in range(0, len(files), 64)]
            with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
                contents = list(chain(*pool.map(lambda chunk: list(map(hash_file, chunk)), chunks)))
            content_hash = digest([file.removeprefix(root) for file in files], contents)
            cache.write_json(key, content_hash)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.") from None
    return content_hash


def hash_file(path: str) -> str:
    with open(path, "rb") as file:
        if not path.endswith(".npz"):
            return hashlib.file_digest(file, "sha256").hexdigest()
        try:  # The archive's directory has a checksum of each array, so the arrays need not be read.
            return digest([(info.filename, info.CRC, info.file_size) for info in zipfile.ZipFile(file).infolist()])
        except zipfile.BadZipFile:
            raise InputError(f"{path} is truncated, or is not an .npz file. Delete it or write it again.") from None
