"""Tests of the fork server that starts local workers, and of the fallback to Ray Train's public API."""

import subprocess
import sys

import psutil
import pytest

from commands import TerminatingProcess, find_worker_processes, read_results, start_cli, wait_until
from samples import write_sweep

pytestmark = pytest.mark.extended

PRELOAD_SCRIPT = """
import importlib, torch
from headsweep.runtime.ray_compat.fork_server import PRELOADED_MODULES
torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: exit("it touched CUDA")
for name in PRELOADED_MODULES:
    importlib.import_module(name)
"""


def test_preloaded_modules_do_not_initialize_cuda():
    assert subprocess.run([sys.executable, "-c", PRELOAD_SCRIPT]).returncode == 0


def test_workers_are_forked_and_sweep_completes_after_fork_server_is_killed(tmp_path):
    path = write_sweep(tmp_path, parameters={"epochs": 6, "pause": 0.3})
    with start_cli("run", path) as run:
        (worker,) = wait_until(lambda: find_worker_processes(run))
        server = psutil.Process(worker.ppid())
        assert "headsweep.runtime.ray_compat.fork_server" in server.cmdline()
        server.kill()
        worker.kill()
        assert run.wait(120) == 0
    assert [(row["status"], row["epochs"]) for row in read_results(path)] == [("completed", 6)]


def test_sweep_recovers_from_worker_failure_without_private_ray_train_classes(tmp_path):
    path = write_sweep(tmp_path, parameters={"epochs": 6, "pause": 0.3})
    program = "import sys, runpy; sys.modules['headsweep.runtime.ray_compat.train_launcher'] = None; "
    with TerminatingProcess([sys.executable, "-c", f"{program}runpy.run_module('headsweep')", "run", path]) as run:
        wait_until(lambda: list(tmp_path.glob("runs/sweep/trials/*/last.pt")))
        assert any("_FitActor" in child.name() for child in psutil.Process(run.pid).children(recursive=True))
        find_worker_processes(run)[0].kill()
        assert run.wait(120) == 0
    assert [(row["status"], row["epochs"]) for row in read_results(path)] == [("completed", 6)]
