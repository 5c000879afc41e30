"""Differential tests on generated trainers: a packed trial's history must match the reference executor's.

The environment variable DIFFERENTIAL_SEEDS sets the seed range. For example, 0:2000 runs seeds 0 to 1999.
"""

import os
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from executor_setups import use_executor
from generated_trainers import generate_sweep
from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.outcomes import Deferred
from headsweep.core.records import Trial
from headsweep.devices.hardware import Hardware
from headsweep.sweep.plan import create_plan
from headsweep.training.protocol import EpochRequest
from headsweep.worker.session import Worker
from in_process import assert_histories_close
from samples import write_sweep

SEEDS = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", "0:40").split(":")))
FORCED_EXECUTORS = ("sequential", "graph", "stacks and graph")
SETUPS = [(executor, workers) for workers in (1, 1, 2) for executor in (None, None, *FORCED_EXECUTORS)]
"""The (executor, worker count) pairs, assigned to seeds round-robin. None selects the default executor."""


def train_pack(worker, trials, uses_reference=False):
    """Return each trial's result. As in a sweep, the trials that the worker defers form the next pack."""
    results, pending = {}, trials
    while pending:
        active, pending = pending, []
        while active:
            results |= worker.handle_request(EpochRequest(1, "fp32", active, uses_reference=uses_reference))
            for trial in active:
                trial.history = list(results[trial.id].history)
            pending += [trial for trial in active if results[trial.id].outcome == Deferred()]
            active = [x for x in active if not results[x.id].status and len(x.history) < x.params["epochs"]]
    return [results[trial.id] for trial in trials]


def assert_packed_matches_unpacked(path, changes, executor, threads):
    plan = create_plan(load_sweep_file(path))
    plan.sweep_directory.files.write_json("owner.json", {"token": "token"})
    with use_executor(executor) if executor else nullcontext():
        worker = Worker(plan.create_run_context("token"), Hardware(torch.device("cpu"), threads))
        packed = [
            Trial(
                f"packed-{index}", f"packed-{index}", 0, index, plan.definition.space.build_starting_point(0, change), 0
            )
            for index, change in enumerate(changes)
        ]
        unpacked = [replace(trial, id=f"alone-{trial.number}", history=[]) for trial in packed]
        results = (
            train_pack(worker, packed),
            [train_pack(worker, [trial], uses_reference=True)[0] for trial in unpacked],
        )
    for actual, expected in zip(*results, strict=True):
        assert (actual.error, expected.error) == (None, None)
        assert_histories_close(actual.history, expected.history)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.extended
def test_packed_trials_match_unpacked_trials(tmp_path, request, seed):
    description, source, changes = generate_sweep(seed)
    executor, worker_count = SETUPS[seed % len(SETUPS)]
    print(description, executor or "the default executor", f"{worker_count} worker(s)", sep="; ")
    (tmp_path / "generated.py").write_text(source)
    # Skip the `workers` check, because a trainer that branches on its batch's values depends on the sharding.
    skipped_checks = ["workers"] * (worker_count > 1)
    path = write_sweep(tmp_path, trainer="generated.py:Generated", seed=seed, skip_checks=skipped_checks)
    job = {"path": path, "changes": changes, "executor": executor, "threads": 1}
    if worker_count == 1:
        assert_packed_matches_unpacked(**job)
    else:
        request.getfixturevalue("two_ranks")(assert_packed_matches_unpacked, **job)
