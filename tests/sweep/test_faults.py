"""Tests that no completed epoch is lost or retrained after a fault. Ray and MLflow are not mocked."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from commands import (
    assert_mlflow_matches_results,
    find_free_port,
    get_mlflow_runs,
    read_results,
    read_trial_history,
    run_cli,
    run_with_time_budget,
    start_cli,
    start_mlflow_server,
    wait_until,
)
from headsweep.storage.sweep_store import SweepFolder
from headsweep.tracking.mirror import MlflowMirror
from headsweep.tracking.ui import is_listening
from in_process import assert_histories_close, train_trials
from samples import ROOT, write_sweep

pytestmark = pytest.mark.extended


def count_completed_epochs(directory):
    return sum(len(trial.history) for trial in SweepFolder(f"{directory}/runs/sweep").read_trials())


def test_signals_stop_sweep_and_same_command_resumes_it(tmp_path):
    parameters = {"epochs": 60, "batch_size": 24, "pause": 0.02, "kind": "b", "x": {"values": [0, 1]}}
    path = write_sweep(tmp_path, parameters=parameters, precision="fp32")
    uri = f"sqlite:///{tmp_path}/runs/mlflow.db"
    partial_histories = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        initial_epoch_count = count_completed_epochs(tmp_path)
        with start_cli("run", path, start_new_session=True) as run:
            wait_until(
                lambda initial_epoch_count=initial_epoch_count: (
                    count_completed_epochs(tmp_path) > initial_epoch_count + 4
                )
            )
            descendants = psutil.Process(run.pid).children(recursive=True)
            assert all(os.getpgid(child.pid) != run.pid for child in descendants if child.name() == "raylet")
            os.killpg(run.pid, signal_number)
            assert f"To continue:\n  headsweep run {path}" in run.communicate(timeout=30)[1]
        assert run.returncode == 130
        assert psutil.wait_procs(descendants, 10)[1] == []
        assert {run.info.status for run in get_mlflow_runs(uri, "sweep")[2].values()} == {"KILLED"}
        partial_histories.append(read_trial_history(read_results(path)[0]))
    with start_cli("run", path) as run:
        run.stderr.readline()
        assert f"already being run by process {run.pid}" in run_cli("run", path, code=2).stderr
        run.communicate()
    rows = read_results(path)
    assert all(
        read_trial_history(rows[0])[: len(partial_history)] == partial_history for partial_history in partial_histories
    )
    assert_histories_close(
        read_trial_history(rows[0]), train_trials(path, [{"x": 0, "pause": 0}], "calm")[0][1].history
    )
    assert_mlflow_matches_results(uri, "sweep", rows)


def test_time_budget_stops_sweep_and_higher_run_cap_extends_it(tmp_path):
    parameters = {"epochs": 3, "x": {"min": 0, "max": 1}, "widths": {"values": [[1], [2, 2]]}}
    path = write_sweep(tmp_path, method="bayes", parameters=parameters, early_terminate={"eta": 2})
    assert "`time_budget` is exhausted" in run_with_time_budget(path).stderr
    initial_rows, uri = read_results(path), f"sqlite:///{tmp_path}/runs/mlflow.db"
    # Synchronize with `owner=False`, as `headsweep ui` does.
    MlflowMirror(SweepFolder(str(tmp_path / "runs/sweep")), uri, owner=False).sync_inactive_sweep()
    assert get_mlflow_runs(uri, "sweep")[1].info.status == "FINISHED"
    overrides = ["--set", f"run_cap={len(initial_rows) + 8}", "--set", "parameters.x.max=2"]
    assert "Warning" not in run_cli("run", path, *overrides).stderr
    rows = read_results(path)
    assert len(rows) == len(initial_rows) + 8 > 10
    assert all(row in rows for row in initial_rows if row["status"] not in ("unfinished", "paused"))
    assert {row["status"] for row in rows} == {"completed", "pruned"}


def test_failed_trials_record_cause_while_others_complete(tmp_path):
    faults = {"values": ["none", "raise", "nan", "memory", "kill"]}
    path = write_sweep(
        tmp_path, resources={"pack": 3}, parameters={"epochs": 2, "batch_size": 2, "fault": faults, "fault_step": 12}
    )
    assert "Failed: 3" in run_cli("run", path).stdout
    rows = read_results(path)
    children = assert_mlflow_matches_results(f"sqlite:///{tmp_path}/runs/mlflow.db", "sweep", rows)[2]
    actual = {
        row["params"]["fault"]: (row["status"], row["epochs"], children[row["trial"]].data.tags.get("error", ""))
        for row in rows
    }
    for fault, (status, epochs, cause) in {
        "none": ("completed", 2, ""),
        "raise": ("failed", 1, "an injected fault"),
        "nan": ("diverged", 1, "nan"),
        "memory": ("failed", 1, "allocate"),
        "kill": ("failed", 1, "worker crashed"),
    }.items():
        assert actual[fault][:2] == (status, epochs)
        assert cause in actual[fault][2]


def test_sweep_aborts_when_first_trials_fail_with_same_error(tmp_path):
    # `fault_step` 9 is in epoch 1, but late enough that the dry run does not trigger the fault.
    fault_parameters = {
        "fault": "raise",
        "fault_step": 9,
        "batch_size": 2,
    }
    parameters, one_pack = fault_parameters | {"x": {"min": 0, "max": 1}}, {"groups": 1}
    path = write_sweep(tmp_path, method="random", run_cap=500, parameters=parameters, resources=one_pack)
    assert "ValueError: an injected fault" in run_cli("run", path, code=1).stderr
    assert len(read_results(path)) <= 16


def test_mlflow_is_backfilled_after_outage(tmp_path):
    port = find_free_port()
    uri = f"http://user:hunter@two/three@127.0.0.1:{port}"
    path = write_sweep(tmp_path, tracking_uri=uri, parameters={"x": {"values": [0, 1]}})
    process = run_cli("run", path)
    assert "MLflow synchronization failed" in process.stderr and f"127.0.0.1:{port}" in process.stdout
    stored = b"".join(file.read_bytes() for file in (tmp_path / "runs").rglob("*") if file.is_file())
    assert not re.search("hunter|two/three|two%2F", process.stderr + process.stdout + stored.decode("latin-1"))
    with start_mlflow_server(tmp_path, port, "--allowed-hosts", f"127.0.0.1:{port}") as server:
        try:
            wait_until(lambda: is_listening(port))
            assert "--allowed-hosts" in run_cli("run", path, "--set", f"tracking_uri=http://localhost:{port}").stderr
            assert run_cli("run", path, "--set", f"tracking_uri=http://127.0.0.1:{port}").stderr == ""
            client = assert_mlflow_matches_results(f"http://127.0.0.1:{port}", "sweep", read_results(path))[0]
            # Both checkpoints are in the MLflow server's artifact directory.
            assert len(list(tmp_path.glob("served/1/*/artifacts/best.pt"))) == 2
            client.delete_experiment("1")
            run_cli("run", path, "--set", f"tracking_uri=http://127.0.0.1:{port}")
            assert_mlflow_matches_results(f"http://127.0.0.1:{port}", "sweep", read_results(path))
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.timeout(600)
def test_fault_injection_script_passes_with_three_faults():
    process = subprocess.run(
        [sys.executable, ROOT / "tests/faults.py", "--faults", "3"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "3 faults" in process.stdout
