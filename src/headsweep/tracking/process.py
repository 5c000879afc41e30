"""The mirror process, which receives changed trial IDs on standard input and reads those trials from storage."""

import gc
import json
import os
import signal
import sys
import threading
import traceback
from typing import Any

SYNC_INTERVAL_SECONDS = 2
DEFER_FLAG = "--defer"
MAX_DEFERRAL_SECONDS = 20


class MessageReceiver:
    def __init__(self) -> None:
        self.ended, self.received = threading.Event(), threading.Event()
        self.stopped = True  # `stopped` remains true if the driver exits without sending an end message.
        self._changed: set[str] = set()
        self._lock = threading.Lock()

    def receive_messages(self) -> None:
        for message in map(json.loads, sys.stdin):
            self.received.set()
            if "end" in message:
                self.stopped = message["end"] == "stopped"
                break
            with self._lock:
                self._changed.update(message["changed"])
        self.received.set()
        self.ended.set()

    def pop_changed_ids(self) -> set[str]:
        with self._lock:
            changed, self._changed = self._changed, set()
        return changed


def run_sync_loop(start_message: dict[str, Any], receiver: MessageReceiver) -> str:
    """Mirror the sweep until it ends. Return an error message if MLflow is still out of date."""
    from headsweep.core.redaction import sanitize_text
    from headsweep.storage.sweep_store import SweepFolder
    from headsweep.tracking.mirror import MlflowMirror, create_mirror_lock, describe_mlflow_error

    sweep_directory, mirror = SweepFolder(start_message["location"]), None
    if not start_message["running"]:
        receiver.ended.wait()
    with create_mirror_lock(sweep_directory, start_message["uri"]):
        while True:
            is_last_pass, changed = receiver.ended.is_set(), receiver.pop_changed_ids()
            is_new_mirror = mirror is None
            try:
                mirror = mirror or MlflowMirror(sweep_directory, start_message["uri"])
                if is_last_pass:
                    mirror.finalize_sweep(receiver.stopped)
                    return ""
                mirror.sync_running_sweep(None if is_new_mirror else changed, receiver.ended.is_set)
            except Exception as error:
                print(sanitize_text(traceback.format_exc(limit=-1, chain=False)))
                # A failed call may still have taken effect, so the next pass reloads the state from MLflow.
                mirror = None
                if is_last_pass and is_new_mirror:
                    return describe_mlflow_error(error, start_message["uri"])
            receiver.ended.wait(SYNC_INTERVAL_SECONDS)


def main() -> None:
    # The driver handles signals to the process group, and then sends an end message.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    result_stream, sys.stdout = sys.stdout, sys.stderr
    gc.set_threshold(100_000)  # Imports allocate many objects and little garbage.
    if not (is_deferred := DEFER_FLAG in sys.argv):
        import headsweep.tracking.mirror  # noqa: F401

    if line := sys.stdin.readline():
        start_message, receiver = json.loads(line), MessageReceiver()
        os.environ.update(start_message["environment"])
        os.dup2(os.open(start_message["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), 2)
        threading.Thread(target=receiver.receive_messages, daemon=True).start()
        receiver.received.wait(MAX_DEFERRAL_SECONDS * is_deferred)
        print(run_sync_loop(start_message, receiver), file=result_stream, flush=True)
    os._exit(0)  # Unloading MLflow takes half a second.


if __name__ == "__main__":
    main()
