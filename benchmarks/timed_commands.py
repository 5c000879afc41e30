"""Run headsweep or a baseline tool on one sweep, as a subprocess in an empty directory."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from headsweep.config.sweep_file import load_sweep_file
from headsweep.config.yaml_io import dump_yaml
from headsweep.data.default_loader import read_batch
from headsweep.sweep.plan import create_plan

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent


@dataclass(frozen=True)
class CommandResult:
    start: float
    seconds: float
    bytes_read: int
    """The number of bytes read through the simulated slow storage."""
    output: str
    output_directory: Path
    memory: int
    """The peak resident memory of any command's main process so far, in bytes."""


def run_headsweep(sweep, scratch):
    run = time_command([sys.executable, "-m", "headsweep", "run", _write_sweep_file(sweep, scratch)], scratch)
    assert "Failed:" not in run.output, run.output
    return run


def run_baseline(baseline, job, scratch):
    (scratch / "job.json").write_text(json.dumps(job))
    return time_command([sys.executable, BENCHMARK_DIRECTORY / "baselines.py", baseline, scratch / "job.json"], scratch)


def build_baseline_job(kind, sweep, scratch):
    """Return a baseline job with the search space and data split of `sweep`. Building the job is not timed."""
    os.environ["BYTES_READ"] = os.devnull
    plan = create_plan(load_sweep_file(_write_sweep_file(sweep, scratch)))
    space = {name: entry for name, entry in sweep["parameters"].items() if isinstance(entry, dict)}
    job = {
        "kind": kind,
        "fixed": plan.definition.initial_configurations[-1],
        "space": space,
        "bf16": sweep.get("precision") == "bf16",
    }
    job["trainer"] = sweep["trainer"].rpartition(":")[2]
    for split_name in ("train", "dev") if kind not in ("no_work", "users") else ():
        subset = getattr(plan.split, split_name)
        if kind == "regressor":
            windows, job[split_name] = read_batch(subset, range(len(subset))), str(scratch / f"{split_name}.pt")
            torch.save([(x - x.mean((0, 1))) / x.std((0, 1)) for x in windows.values()], job[split_name])
        elif kind == "probe":
            prepared, job[split_name] = plan.trainer.get_prepared_data(), str(scratch / f"{split_name}.pt")
            mean, std = prepared.get_mean_and_std(outputs := prepared.get_output_names(-1, "auto"))
            torch.save(
                [(prepared.features.gather_rows(outputs, subset.tensors[0]) - mean) / std, subset.tensors[1]],
                job[split_name],
            )
        else:
            job[split_name] = [subset.dataset.files[index] for index in subset.indices]
    return job


def _write_sweep_file(sweep, scratch):
    (scratch / "sweep.yaml").write_text(dump_yaml(sweep))
    return scratch / "sweep.yaml"


def time_command(command, scratch):
    directory = Path(tempfile.mkdtemp(dir=scratch))
    (directory / "bytes").touch()
    environment = {
        "BYTES_READ": f"{directory}/bytes",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    os.sync()  # Flush an earlier command's writes, so that they do not affect this timing.
    start = time.time()
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, env=os.environ | environment)
    seconds = time.time() - start
    assert process.returncode == 0 and "MLflow synchronization failed" not in process.stderr, (
        process.stdout + process.stderr
    )
    read_sizes = (directory / "bytes").read_text().split()
    memory = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return CommandResult(start, seconds, sum(map(int, read_sizes)), process.stdout, directory, memory)
