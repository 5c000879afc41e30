"""Time `commit_epoch` at epochs 20, 200 and 2,000 of one trial, without Ray.

python benchmarks/commit.py
"""

import statistics
import tempfile
import time

import torch
from timed_commands import BENCHMARK_DIRECTORY

from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.records import Trial
from headsweep.devices.hardware import Hardware
from headsweep.sweep.plan import create_plan
from headsweep.training import checkpoints
from headsweep.training.protocol import EpochRequest
from headsweep.worker.session import Worker

WINDOW_EPOCHS = 10  # The median covers this many epochs before and after each reported epoch.


def main():
    seconds, commit = [], checkpoints.commit_epoch

    def time_commit(*arguments):
        start = time.perf_counter()
        commit(*arguments)
        seconds.append(time.perf_counter() - start)

    checkpoints.commit_epoch = time_commit
    with tempfile.TemporaryDirectory() as storage:
        # The loss decreases in every epoch, so every commit writes best.pt too.
        parameters = {"epochs": 4000, "lr": 1e-6}
        sweep = {
            "name": "long",
            "trainer": f"{BENCHMARK_DIRECTORY}/trainers.py:TrivialTrainer",
            "parameters": parameters,
        }
        plan = create_plan(load_sweep_file(sweep | {"storage": storage}))
        plan.sweep_directory.files.write_json("owner.json", {"token": "t"})
        worker = Worker(plan.create_run_context("t"), Hardware(torch.device("cpu"), 1))
        trial = Trial("a", "a", 0, 1, plan.definition.initial_configurations[0], 0)
        for _ in range(2000 + WINDOW_EPOCHS):
            trial.history = worker.handle_request(EpochRequest(1, "fp32", [trial]))["a"].history
        assert plan.definition.objective.find_best_epoch(trial.history) is trial.history[-1]
    for epoch in (20, 200, 2000):
        print(
            f"Epoch {epoch}: {1000 * statistics.median(seconds[epoch - WINDOW_EPOCHS : epoch + WINDOW_EPOCHS]):.1f} ms"
        )


if __name__ == "__main__":
    main()
