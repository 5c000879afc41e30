"""Run the worker code of a sweep without Ray."""

import multiprocessing
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.hashing import digest
from headsweep.core.records import Status, Trial
from headsweep.devices.hardware import Hardware, configure_gpu
from headsweep.storage import code_versions
from headsweep.storage.manifest import Manifest
from headsweep.sweep.plan import create_plan
from headsweep.training.protocol import EpochRequest
from headsweep.worker.session import Worker

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available.")
DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_gpu)]
TIMING_KEYS = ("seconds", "trial_seconds", "data_wait", "time", "gpu_memory", "gpu_utilization")


def train_trials(path, changes, name="sweep", device="cpu", precision="fp32", epochs=None, fraction=1.0, threads=2):
    """Train one trial per dict of parameter overrides in `changes`. Return (directory, result) for each trial."""
    plan = create_plan(load_sweep_file(path, {"name": name}))
    plan.sweep_directory.files.write_json("owner.json", {"token": "token"})
    if device != "cpu":
        configure_gpu(Hardware(torch.device(device), threads))
    worker = Worker(plan.create_run_context("token"), Hardware(torch.device(device), threads, fraction))
    trials = []
    for index, change in enumerate(changes):
        change = dict(change)
        replicate = change.pop("replicate", 0)
        params = plan.definition.space.build_starting_point(0, change)
        trials.append(Trial(digest(params, replicate), digest(params), replicate, index, params, 0))
    outcomes, active_trials, epochs_key = {}, trials, plan.definition.space.epochs_key
    while active_trials:
        outcomes |= worker.handle_request(EpochRequest(1, precision, active_trials))
        for trial in active_trials:
            trial.history = list(outcomes[trial.id].history)
        active_trials = [
            t for t in active_trials if not outcomes[t.id].status and len(t.history) < (epochs or t.params[epochs_key])
        ]
    return [(Path(plan.sweep_directory.get_trial_directory(trial.id).location), outcomes[trial.id]) for trial in trials]


def train_and_store_sweep(path, changes, name="sweep", epochs=None):
    """Call `train_trials`, write the files that the driver would write, and return the sweep directory."""
    plan = create_plan(load_sweep_file(path, {"name": name}))
    directory, sweep = plan.sweep_directory, plan.sweep.model_dump(mode="json")
    manifest = Manifest(identity=plan.identity.model_copy(update={"precision": "fp32"}), sweep=sweep)
    manifest.sweep_id = (directory.read_manifest() or manifest).sweep_id
    code_versions.store_source(directory, manifest, plan.definition.source, new=False)
    directory.write_manifest(manifest)
    for index, (change, (trial_directory, result)) in enumerate(
        zip(changes, train_trials(path, changes, name, epochs=epochs), strict=True)
    ):
        params, history = plan.definition.space.build_starting_point(0, change), result.history
        trial = Trial(trial_directory.name, trial_directory.name, 0, index + 1, params, 0, history, error=result.error)
        directory.create_trial(trial, {"dev_groups": list(plan.split.dev_groups)})
        if result.status or len(history) == params["epochs"]:
            trial.status = result.status or Status.COMPLETED
            directory.set_status(trial, resumable=True)
    return directory


@contextmanager
def start_ranks(size):
    """Start `size` processes. Yield a function that calls `function` on every rank and returns rank 0's result."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(size)]

    def run_job(function=train_trials, **job):
        for parent_connection, _ in pipes:
            parent_connection.send((function, job))
        results = []
        for rank, (parent_connection, _) in enumerate(pipes):
            assert parent_connection.poll(120), f"Rank {rank} returned no result within 120 s."
            results.append(parent_connection.recv())
            if isinstance(results[-1], Exception):
                raise results[-1]
        return results[0]

    with tempfile.TemporaryDirectory() as temporary_directory:
        processes = [
            context.Process(target=_serve_jobs, args=(n, size, temporary_directory, child_connection))
            for n, (_, child_connection) in enumerate(pipes)
        ]
        for process in processes:
            process.start()
        try:
            yield run_job
        finally:
            for process in processes:
                process.kill()
                process.join()


def _serve_jobs(rank, size, temporary_directory, pipe):
    dist.init_process_group("gloo", f"file://{temporary_directory}/rendezvous", rank=rank, world_size=size)
    while True:
        function, job = pipe.recv()
        try:
            pipe.send(function(**{"threads": 1} | job))
        except Exception as error:
            pipe.send(RuntimeError("".join(traceback.format_exception(error))))


def assert_histories_close(history, other, tolerance=1e-4):
    assert len(history) == len(other) > 0
    for actual, expected in zip(history, other, strict=True):
        scores = [
            {key: value for key, value in epoch.items() if key not in TIMING_KEYS} for epoch in (actual, expected)
        ]
        assert scores[0] == pytest.approx(scores[1], rel=tolerance, abs=1e-7)
