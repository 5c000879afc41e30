"""Run the installed `headsweep` command and read its output files."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from headsweep import InputError
from headsweep.api import locate_sweep
from headsweep.reporting.leaderboard import build_leaderboard
from headsweep.storage.locations import open_directory
from headsweep.tracking.location import MLFLOW_ENVIRONMENT

HEADSWEEP = str(Path(sys.executable).with_name("headsweep"))


def run_cli(*arguments, code=0, **options):
    process = subprocess.run([HEADSWEEP, *map(str, arguments)], capture_output=True, text=True, **options)
    assert process.returncode == code, process.stderr
    assert code != 2 or "Traceback" not in process.stderr
    return process


class TerminatingProcess(subprocess.Popen):
    def __exit__(self, *exception):
        self.terminate()  # Without `terminate`, a failed assertion would block until the process exits.
        super().__exit__(*exception)


def start_cli(*arguments, **options):
    command = [HEADSWEEP, *map(str, arguments)]
    return TerminatingProcess(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def find_worker_processes(driver):
    """Return the Ray Train worker processes of `driver`, with the newest last."""
    workers = []
    for child in psutil.Process(driver.pid).children(recursive=True):
        with suppress(psutil.Error):
            workers += [child] if "RayTrainWorker" in " ".join(child.cmdline()) else []
    return sorted(workers, key=lambda child: child.pid)


def read_results(path):
    """Return the rows that `headsweep results --format json` prints, without starting a subprocess."""
    return json.loads(json.dumps(build_leaderboard(locate_sweep(path, {}))))


def run_with_time_budget(path):
    """Run the sweep at `path` with a `time_budget` of 25, 50 and then 100 s, until at least one epoch completes."""
    for seconds in (25, 50, 100):
        process = run_cli("run", path, "--set", f"time_budget={seconds}", timeout=seconds + 100)
        if any(row["epochs"] for row in read_results(path)):
            break
    return process


def read_trial_history(row):
    return open_directory(row["dir"]).read_json("history.json")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"`condition` did not return a true value within {seconds} s."
        time.sleep(0.05)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get_mlflow_runs(uri, name):
    """Return (client, parent run, child runs by trial ID) for the experiment `name`. Assert one run per trial."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id], max_results=5000)
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = {
        run.data.tags["trial"]: run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    }
    assert len(children) == len(runs) - 1
    return client, parent, children


def assert_mlflow_matches_results(uri, name, rows, metric="dev_loss"):
    """Assert that MLflow has one run per trial, one `metric` value per epoch, and no run with status RUNNING."""
    client, parent, children = get_mlflow_runs(uri, name)
    trials = [trial for row in rows for trial in row.get("replicates", [row])]
    assert sorted(children) == sorted(trial["trial"] for trial in trials)
    assert parent.info.status != "RUNNING"
    for trial in trials:
        run = children[trial["trial"]]
        assert (run.info.status != "RUNNING", run.data.tags["status"]) == (True, trial["status"])
        points = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, metric))
        assert points == [
            (epoch["epoch"], epoch[metric]) for epoch in (read_trial_history(trial) if trial["epochs"] else [])
        ]
        assert run.data.metrics.get(f"best_{metric}") == trial["metrics"].get(metric)
    return client, parent, children


def start_mlflow_server(directory, port, *options):
    """Start an MLflow server in a new process group, so that `os.killpg` also signals its worker process."""
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", f"sqlite:///{directory}/server.db"]
    command += ["--artifacts-destination", f"{directory}/served", "--port", str(port), "--workers", "1", *options]
    output_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(
        command, cwd=directory, env=os.environ | MLFLOW_ENVIRONMENT, start_new_session=True, **output_options
    )


def load_mlflow_model(directory, monkeypatch):
    """Log the best trial of the sweep in `directory` as an MLflow model, and return the loaded model.

    Raise `InputError` if the trial cannot be deployed.
    """
    import mlflow

    from headsweep.reporting.summary import write_summary
    from headsweep.tracking.mirror import MlflowMirror

    messages = []
    write_summary(directory, messages.append)
    if error_message := next((message for message in messages if "The winner has no" in message), None):
        raise InputError(error_message)
    state = directory.compute_state_hash(directory.read_trials())
    directory.write_manifest(directory.read_manifest().model_copy(update={"reported_state": state}))
    MlflowMirror(directory, uri := f"sqlite:///{directory.storage}/mlflow.db").sync_inactive_sweep()
    assert not mlflow.is_tracking_uri_set() or "MLFLOW_TRACKING_URI" in os.environ
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return mlflow.pyfunc.load_model(
        mlflow.MlflowClient(uri).get_run(directory.read_run_ids()["sweep"]).data.tags["model_uri"]
    )
