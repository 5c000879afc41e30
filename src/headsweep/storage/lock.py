"""An exclusive lock on a sweep, with a fencing token that rejects the workers of earlier runs and replaced groups."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from headsweep.core.errors import InputError, SweepError, get_disk_error_hint
from headsweep.storage.backend import Directory, LocalFolder

OWNER_FILE = "owner.json"
HEARTBEAT_SECONDS = 5


class WorkerFencedError(Exception):
    """This worker's group was declared failed, and another group may be training its trials."""


class LockOwner:
    def __init__(self, directory: Directory) -> None:
        self._directory, self.token = directory, uuid.uuid4().hex
        self._record: dict[str, Any] = {"token": self.token, "host": socket.gethostname(), "pid": os.getpid()}
        self._write_lock = threading.Lock()

    def fence_group(self, group: int) -> None:
        """Fence `group` before its trials are reassigned, since a disconnected worker may still reach the storage."""
        self.update(dismissed=[*self._record.get("dismissed", []), group])

    def update(self, **changes: Any) -> None:
        with self._write_lock:
            self._record |= changes
            self._write_record()

    def _write_record(self) -> None:
        self._directory.write_json(OWNER_FILE, self._record)


class _Lease(LockOwner):
    """A lease for object stores, which have no locks. The owner writes heartbeats with conditional writes."""

    _directory: Any

    def acquire(self) -> None:
        version, previous = self._read_record()
        if previous.get("beat") and (previous["host"] != self._record["host"] or psutil.pid_exists(previous["pid"])):
            for _ in range(3 * HEARTBEAT_SECONDS):
                time.sleep(1)
                if self._read_record()[0] != version:
                    raise _create_busy_error(self._directory)
        self._directory.write_if_version(OWNER_FILE, version, json.dumps(self._record | {"beat": time.time()}).encode())
        if self._read_record()[1].get("token") != self.token:
            raise _create_busy_error(self._directory)

    def renew(self, heartbeat_time: float | None) -> None:
        with suppress(SweepError):
            self.update(beat=heartbeat_time)

    def fence_group(self, group: int) -> None:
        self._record["beat"] = time.time()
        super().fence_group(group)

    def _read_record(self) -> tuple[str | None, dict[str, Any]]:
        content, version = self._directory.read_version(OWNER_FILE)
        with suppress(ValueError):
            return version, json.loads(content or b"{}")
        return version, {}

    def _write_record(self) -> None:
        version, stored_record = self._read_record()
        if stored_record.get("token") != self.token:
            raise SweepError(f"Another run has taken over {self._directory.location}.")
        self._directory.write_if_version(OWNER_FILE, version, json.dumps(self._record).encode())


@contextmanager
def own(folder: Directory) -> Iterator[LockOwner]:
    """Lock `folder` and yield its `LockOwner`. A stale lock of a terminated run is taken over."""
    with _hold_file_lock(folder) if isinstance(folder, LocalFolder) else _hold_lease(folder) as owner:
        yield owner


def require_owner(directory: Directory, token: str, group: int = 0) -> None:
    """Raise if another run holds the lock of `token`, or if `group` is fenced, so that a stale worker cannot write."""
    owner = directory.read_json(OWNER_FILE)
    if owner is None:
        raise InputError(
            f"The worker on {socket.gethostname()} cannot access {directory.location}. "
            "Set `storage` to a directory that every node mounts, or to an s3:// URI."
        )
    if owner["token"] != token:
        raise SweepError(f"Another run has taken over {directory.location}.")
    if group in owner.get("dismissed", ()):
        raise WorkerFencedError(f"Worker group {group} has been replaced.")


def _create_busy_error(directory: Directory) -> InputError:
    owner = directory.read_json(OWNER_FILE) or {}
    return InputError(
        f"{directory.location} is already being run by process {owner.get('pid')} on {owner.get('host')}. "
        "Wait for that process or stop it. `headsweep results` shows its progress."
    )


@contextmanager
def _hold_file_lock(directory: Directory) -> Iterator[LockOwner]:
    """Hold a file lock on `directory`. The kernel releases it when the process exits."""
    with ExitStack() as stack:
        try:
            Path(directory.location).mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(Path(directory.location, ".lock"), timeout=0))
        except Timeout:
            raise _create_busy_error(directory) from None
        except OSError as error:
            hint = get_disk_error_hint(error)
            raise InputError(f"storage: cannot write to {directory.location}: {error.strerror}. {hint}") from None
        (owner := LockOwner(directory)).update()
        yield owner


@contextmanager
def _hold_lease(directory: Directory) -> Iterator[LockOwner]:
    lease, stop_event = _Lease(directory), threading.Event()
    lease.acquire()

    def renew_periodically() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            lease.renew(time.time())

    thread = threading.Thread(target=renew_periodically, daemon=True)
    thread.start()
    try:
        yield lease
    finally:
        stop_event.set()
        thread.join()
        lease.renew(None)
