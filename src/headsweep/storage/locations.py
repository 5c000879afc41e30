"""Opens a directory on a disk or on S3 by its location."""

from headsweep.core.errors import InputError
from headsweep.storage.backend import Directory, LocalFolder


def open_directory(location: str) -> Directory:
    if location.startswith("s3://"):
        from headsweep.storage.s3 import S3Directory  # The import is lazy, because boto3 loads slowly.

        return S3Directory(location)
    if "://" in location:
        raise InputError(f"{location}: use a directory path or an s3:// URI.")
    return LocalFolder(location)
