"""The S3 storage backend. Object reads and writes are atomic, so a reader never sees a partial file."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError

from headsweep.core.errors import SweepError
from headsweep.storage.backend import Directory

THREAD_COUNT = 32
MAX_ATTEMPTS = 10
WRITE_CONFLICT_STATUS_CODES = (404, 409, 412)


class S3Directory(Directory):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.bucket, _, self.prefix = self.location.removeprefix("s3://").partition("/")

    def read(self, name: str) -> bytes | None:
        return self.read_version(name)[0]

    def read_version(self, name: str) -> tuple[bytes | None, str | None]:
        """Return the content of the object `name` and its ETag."""
        with self._translate_errors("read", name):
            for _ in range(MAX_ATTEMPTS - 1):  # boto3 does not retry a request whose response body is truncated.
                try:
                    return self._get_object(name)
                except (HTTPClientError, IncompleteReadError):
                    continue
                except ClientError as error:
                    if not error.response["Error"]["Code"].isdigit():
                        raise
            return self._get_object(name)

    def _get_object(self, name: str) -> tuple[bytes | None, str | None]:
        try:
            response = _get_client().get_object(**self._get_object_address(name))
        except _get_client().exceptions.NoSuchKey:
            return None, None
        return response["Body"].read(), response["ETag"]

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        with self._translate_errors("write", name):
            _get_client().put_object(**self._get_object_address(name), Body=content)

    def write_if_version(self, name: str, version: str | None, content: bytes) -> None:
        """Write the object `name` only if its ETag equals `version`, or if it does not exist and `version` is None.

        A conflict raises no error, so the caller must read the object to verify the write.
        """
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._translate_errors("write", name):
            try:
                _get_client().put_object(**self._get_object_address(name), **condition, Body=content)
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] not in WRITE_CONFLICT_STATUS_CODES:
                    raise

    def remove(self, name: str) -> None:
        with self._translate_errors("remove", name):
            _get_client().delete_object(**self._get_object_address(name))

    def list_names(self) -> list[str]:
        start = self._get_object_address("")["Key"]
        keys = (item.get("Key") or item["Prefix"] for item in self._list_entries(Prefix=start, Delimiter="/"))
        return sorted({name for key in keys if (name := key.removeprefix(start).rstrip("/"))})

    def list_objects(self) -> list[dict[str, Any]]:
        """Return the object at this location, or else all objects under this prefix."""
        with self._translate_errors("read"), suppress(ClientError):  # Reading one object needs no list permission.
            if self.prefix:
                head = _get_client().head_object(Bucket=self.bucket, Key=self.prefix)
                return [{"Key": self.prefix, "Size": head["ContentLength"], "LastModified": head["LastModified"]}]
        entries = self._list_entries(Prefix=self._get_object_address("")["Key"])
        return [item for item in entries if not item["Key"].endswith("/")]

    def download(self, key: str, path: str) -> None:
        with self._translate_errors("copy"):
            _get_client().download_file(self.bucket, key, path)

    def map_items[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        _get_client()  # Client creation in boto3 is not thread-safe.
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            return list(pool.map(function, items))

    def _get_object_address(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": f"{self.prefix}/{name}".removeprefix("/")}

    def _list_entries(self, **options: str) -> list[dict[str, Any]]:
        with self._translate_errors("list"):
            pages = _get_client().get_paginator("list_objects_v2").paginate(Bucket=self.bucket, **options)
            return [item for page in pages for kind in ("Contents", "CommonPrefixes") for item in page.get(kind, ())]

    @contextmanager
    def _translate_errors(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise SweepError(f"Could not {verb} {self.location}/{name}: {error}") from error


@cache
def _get_client() -> Any:
    # S3-compatible servers may not support AWS's newer checksum algorithms.
    checksums = {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
    retries = {"mode": "standard", "max_attempts": MAX_ATTEMPTS}
    session = boto3.Session()
    signature = None if session.get_credentials() else UNSIGNED  # Public data needs no credentials.
    config = Config(retries=retries, max_pool_connections=THREAD_COUNT, signature_version=signature, **checksums)
    return session.client("s3", config=config)
