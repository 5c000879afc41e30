"""The driver's client of the mirror process.

The mirror is a child process, so MLflow's slow import, its timeouts and its GIL never block a sweep.
"""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Self

from headsweep.config.schema import Sweep
from headsweep.core.files import cache_folder
from headsweep.storage.sweep_store import SweepFolder
from headsweep.tracking.location import MLFLOW_ENVIRONMENT, resolve_tracking_uri, split_credentials
from headsweep.tracking.process import DEFER_FLAG

STOP_TIMEOUT_SECONDS = 20


class MirrorClient:
    def __init__(self, is_deferred: bool = False) -> None:
        """With `is_deferred`, MLflow is not imported until the first trial changes, which leaves the CPUs to Ray."""
        cache_folder("locks")  # Raise now if the cache is not writable, instead of after the sweep.
        # The process starts early, so that it imports MLflow while the driver imports PyTorch.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "headsweep.tracking.process", *[DEFER_FLAG] * is_deferred],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=MLFLOW_ENVIRONMENT | dict(os.environ),
        )
        self._started = False
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._write_messages, daemon=True).start()

    def start(self, sweep_directory: SweepFolder, sweep: Sweep, running: bool) -> None:
        self._started = True
        uri, credentials = split_credentials(resolve_tracking_uri(sweep.storage, sweep.tracking_uri))
        environment = credentials | {"MLFLOW_TRACKING_URI": uri}
        target = {"location": sweep_directory.location, "uri": uri, "environment": environment}
        self._send_message(target | {"running": running, "log": str(sweep_directory.get_log_path())})

    def notify_changes(self, trial_ids: Collection[str]) -> None:
        if trial_ids:
            self._send_message({"changed": list(trial_ids)})

    def notify_end(self, stopped: bool) -> None:
        self._send_message({"end": "stopped" if stopped else "finished"})

    def wait(self) -> str | None:
        """Wait for the mirror to exit. Return an error message if synchronization failed, or else None."""
        assert self._process.stdout is not None
        failure = self._process.stdout.read().strip()
        return failure or (f"The mirror exited with code {self._process.returncode}." if self._process.wait() else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.put(None)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT_SECONDS if self._started else 0)
        finally:
            self._process.kill()
            self._process.wait()

    def _send_message(self, message: dict[str, Any]) -> None:
        self._lines.put(json.dumps(message))

    def _write_messages(self) -> None:
        """Write queued messages. The method runs in a thread, so that a full pipe cannot block the sweep."""
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:
            while line := self._lines.get():
                print(line, file=pipe, flush=True)
