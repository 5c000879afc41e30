"""The MLflow UI for the local store of a storage directory."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from filelock import Timeout

from headsweep.core.errors import InputError, SweepError
from headsweep.core.files import cache_folder
from headsweep.storage.locations import open_directory
from headsweep.storage.sweep_store import SweepFolder
from headsweep.tracking import location
from headsweep.tracking.views import build_trials_url


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def serve_ui(storage: str, port: int, log: Callable[[str], None]) -> None:
    """Synchronize the store with the sweep directories, then serve it on loopback until interrupted."""
    sweep_directories = [SweepFolder(f"{storage.rstrip('/')}/{name}") for name in open_directory(storage).list_names()]
    sweep_directories = [directory for directory in sweep_directories if directory.read_manifest()]
    if not sweep_directories:
        raise InputError(f"There is no sweep in {storage}. Run a sweep, or set --storage to its storage directory.")
    if is_listening(port):
        raise InputError(f"Port {port} is in use. Select a free port with --port.")
    os.environ.update(location.MLFLOW_ENVIRONMENT | dict(os.environ))
    uri, database = location.get_local_store_uri(storage), location.get_local_database_path(storage)
    # If the store exists, the server can start during synchronization.
    experiments = None if database.exists() else _sync_store(uri, sweep_directories)
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri, "--no-serve-artifacts"]
    command += ["--default-artifact-root", location.get_artifact_root(database).as_uri(), "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--uvicorn-opts", "--log-level error"]
    log_path = cache_folder("logs") / f"ui-{port}.log"
    with log_path.open("w") as log_file:
        server = subprocess.Popen(command, stdout=log_file, stderr=log_file, start_new_session=True)
    with server:
        try:
            experiments = experiments or _sync_store(uri, sweep_directories)
            while not is_listening(port):
                if server.poll() is not None:
                    raise SweepError(f"The MLflow server did not start. See {log_path}.")
                time.sleep(0.1)
            for sweep_directory in sweep_directories:
                if experiment := experiments.get(sweep_directory.read_experiment_name()):
                    link = build_trials_url(f"http://127.0.0.1:{port}", experiment, sweep_directory.require_manifest())
                    log(f"{sweep_directory.name}: {link}")
            log("Press Ctrl-C to stop.")
            raise SweepError(f"The MLflow server exited with code {server.wait()}. See {log_path}.")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def _sync_store(uri: str, sweep_directories: list[SweepFolder]) -> dict[str, str]:
    """Synchronize `sweep_directories` into the store, and return the experiment IDs by name."""
    from headsweep.tracking.experiments import open_client
    from headsweep.tracking.mirror import MlflowMirror, create_mirror_lock, describe_mlflow_error

    try:
        for sweep_directory in sweep_directories:
            with suppress(Timeout), create_mirror_lock(sweep_directory, uri, timeout=0):  # Skip a running sweep.
                MlflowMirror(sweep_directory, uri, owner=False).sync_inactive_sweep()
        return {experiment.name: experiment.experiment_id for experiment in open_client(uri).search_experiments()}
    except SweepError:
        raise
    except Exception as error:  # SQLite, SQLAlchemy and MLflow raise unrelated exception types.
        raise SweepError(f"MLflow could not use {describe_mlflow_error(error, uri)}") from None
