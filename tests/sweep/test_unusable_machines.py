"""Tests of the errors and hints for read-only or full disks, corrupt MLflow stores and exceeded resource limits."""

import os
import shutil
import signal
import sqlite3
import subprocess
import time
import urllib.request

import psutil
import pytest
import torch

from commands import HEADSWEEP, find_free_port, find_worker_processes, read_results, run_cli, start_cli, wait_until
from headsweep import SweepError
from headsweep.devices.hardware import require_usable_gpu
from headsweep.runtime import resource_limits
from in_process import train_trials
from samples import write_behavior_sweep, write_sine_episodes, write_sweep
from tmpfs_mounts import can_mount_tmpfs, fill_free_space, mount_tmpfs, remount_read_only

pytestmark = pytest.mark.extended

requires_tmpfs = pytest.mark.skipif(not can_mount_tmpfs(), reason="The test requires permission to mount a tmpfs.")


@pytest.fixture(scope="module")
def completed_sweep_directory(tmp_path_factory):
    """Run a sweep with a RAY_TMPDIR that is too long for Ray's sockets."""
    path = write_sweep(tmp_path_factory.mktemp("swept"), parameters={"epochs": 1})
    (scratch := path.parent / ("long" * 30)).mkdir()
    run_cli("run", path, env=os.environ | {"RAY_TMPDIR": str(scratch)})
    assert list(scratch.iterdir()) == []
    return path.parent


@pytest.fixture
def completed_sweep_path(completed_sweep_directory, tmp_path):
    return shutil.copytree(completed_sweep_directory, tmp_path / "copy") / "sweep.yaml"


@requires_tmpfs
def test_read_only_home_requires_only_a_writable_cache_directory(tmp_path):
    with mount_tmpfs(tmp_path / "home") as home:
        remount_read_only(home)
        environment = {k: v for k, v in os.environ.items() if k != "XDG_CACHE_HOME"} | {"HOME": str(home)}
        path = write_sweep(tmp_path, parameters={"epochs": 1})
        assert "Set XDG_CACHE_HOME" in run_cli("run", path, env=environment, code=1).stderr
        assert not (tmp_path / "runs").exists()
        assert "synchronization failed" not in run_cli("run", path, env=os.environ | {"HOME": str(home)}).stderr
    assert read_results(path)[0]["status"] == "completed"


@requires_tmpfs
def test_full_disk_is_reported_at_startup(tmp_path):
    with mount_tmpfs(tmp_path / "runs") as disk:
        fill_free_space(disk)
        assert "Free some space" in run_cli("run", write_sweep(tmp_path), code=1).stderr


@requires_tmpfs
def test_ui_serves_read_only_storage(completed_sweep_directory, tmp_path):
    with mount_tmpfs(tmp_path / "runs") as disk:
        shutil.copytree(completed_sweep_directory / "runs", disk, dirs_exist_ok=True)
        remount_read_only(disk)
        with start_cli("ui", "--storage", disk, "--port", port := find_free_port()) as ui:
            assert f"sweep: http://127.0.0.1:{port}/" in ui.stdout.readline()
            url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=sweep"
            assert urllib.request.urlopen(url).status == 200


def truncate_database(database):
    os.truncate(database, database.stat().st_size // 3)


def downgrade_schema_version(database):
    with sqlite3.connect(database) as connection:
        # Revision 0584bdc529eb is the schema version of MLflow 2.20.
        connection.execute("update alembic_version set version_num = '0584bdc529eb'")


@pytest.mark.parametrize(
    ("corrupt_store", "hint"),
    [(truncate_database, "mlflow.db to a backup path"), (downgrade_schema_version, "mlflow db upgrade sqlite:///")],
)
def test_unreadable_mlflow_store_reports_a_hint(completed_sweep_path, corrupt_store, hint):
    corrupt_store(completed_sweep_path.parent / "runs/mlflow.db")
    assert hint in run_cli("run", completed_sweep_path).stderr
    errors = run_cli(
        "ui", "--storage", completed_sweep_path.parent / "runs", "--port", find_free_port(), code=1, timeout=50
    ).stderr
    assert hint in errors and "Traceback" not in errors


def test_worker_killed_at_startup_is_replaced_and_sigterm_ends_a_restart(tmp_path):
    path = write_sweep(tmp_path, parameters={"epochs": 1000, "pause": 0.05})
    with start_cli("run", path) as run:
        wait_until(lambda: find_worker_processes(run))[0].kill()
        wait_until(lambda: list(tmp_path.glob("runs/sweep/trials/*/history.json")))
        (worker,) = find_worker_processes(run)
        worker.kill()
        wait_until(lambda: "The worker group of pack" in (tmp_path / "runs/sweep/engine.log").read_text())
        time.sleep(0.5)
        descendants = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGTERM)
        errors = run.communicate(timeout=30)[1]
    assert run.returncode == 130 and "To continue" in errors and "Traceback" not in errors
    assert psutil.wait_procs(descendants, 10)[1] == []


def test_oversized_horizon_is_rejected_before_the_data_is_read(tmp_path):
    path = write_sweep(
        tmp_path, trainer="regressor", data={"path": write_sine_episodes(tmp_path / "t.csv"), "horizon": 10**9}
    )
    assert "data.horizon" in run_cli("check", path, code=2).stderr


def test_oversized_model_fails_only_its_trial_before_initialization(tmp_path):
    # `oversized_width` is small enough for the OS to allocate the weights, so the trial's memory check must reject it.
    oversized_width = psutil.virtual_memory().available // 20
    (_, healthy), (_, oversized) = train_trials(
        write_behavior_sweep(tmp_path, "ConfigurableWidth"), [{}, {"hparam": oversized_width}]
    )
    assert (healthy.status, len(healthy.history)) == (None, 3)
    assert "The weights take" in oversized.error


def test_layout_respects_cpu_and_memory_limits(tmp_path, monkeypatch):
    core = str(min(os.sched_getaffinity(0)))
    output = subprocess.check_output(["taskset", "-c", core, HEADSWEEP, "check", write_sweep(tmp_path)], text=True)
    assert "1 group(s) of 1 worker(s), 1 CPU each" in output
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "900")
    assert (resource_limits.get_cpu_limit(), resource_limits.get_memory_limit()) == (1, 900 << 20)
    (tmp_path / "memory.max").write_text(f"{500 << 20}\n")
    monkeypatch.setattr(resource_limits, "CGROUPS", tmp_path)
    assert resource_limits.get_memory_limit() == 500 << 20


@pytest.mark.skipif(torch.cuda.is_available(), reason="The test requires that CUDA is unavailable.")
def test_gpu_that_pytorch_cannot_use_is_reported():
    with pytest.raises(SweepError, match="Update the driver"):
        require_usable_gpu(torch.device("cuda"))
