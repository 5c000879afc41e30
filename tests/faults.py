"""Inject faults into real sweeps at seeded random times, and check that no epoch is lost or trained twice.

Usage: python tests/faults.py --faults 200
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from commands import (
    assert_mlflow_matches_results,
    find_free_port,
    find_worker_processes,
    read_results,
    read_trial_history,
    start_cli,
    start_mlflow_server,
    wait_until,
)
from headsweep.storage.sweep_store import SweepFolder
from headsweep.tracking.ui import is_listening
from in_process import TIMING_KEYS, train_trials
from samples import write_sweep
from tmpfs_mounts import can_mount_tmpfs, fill_free_space, mount_tmpfs

FAULTS = ["kill_driver", "kill_worker", "kill_server", "stop_worker", "hang_trial", "fill_disk", "truncate_random_file"]
FAULTS_PER_SWEEP = 20
PARAMETERS = {"batch_size": 8, "pause": 0.004, "kind": "b", "lr": 0.01, "x": {"values": list(range(8))}}
BAYES_SETTINGS = {
    "method": "bayes",
    "early_terminate": {"min_iter": 2, "eta": 2},
    "parameters": PARAMETERS | {"epochs": 12, "pause": 0.01, "x": {"min": -1, "max": 1}},
}


class FaultInjectionSweep:
    """A running sweep with one fault injection method for each name in `FAULTS`."""

    def __init__(self, directory, epochs, rng, pausing):
        """Start the sweep. If `pausing` is true, use `BAYES_SETTINGS`, whose search pauses and prunes trials."""
        self.pausing, self.run_cap_arguments = pausing, []
        self.directory, self.rng, self.port = directory, rng, find_free_port()
        self.uri, self.store = f"http://127.0.0.1:{self.port}", SweepFolder(f"{directory}/runs/sweep")
        settings = {"precision": "fp32", "seeds": 2, "resources": {"pack": 8}, "stall_timeout": 4}
        data = {"path": "example", "hang_marker": f"{directory}/hang_marker"}
        settings |= BAYES_SETTINGS if pausing else {"parameters": PARAMETERS | {"epochs": epochs}}
        self.path = write_sweep(directory, data=data, tracking_uri=self.uri, **settings)
        self.recorded_epochs, self.truncation_counts, self.retrained = {}, Counter(), set()
        self.without_checkpoint = set()
        """The IDs of the trials that have a truncated checkpoint and may therefore be retrained."""
        self.server = start_mlflow_server(directory, self.port)
        self.start_driver()

    def start_driver(self):
        self.run = start_cli("run", self.path, "--retry-failed", *self.run_cap_arguments)

    def close(self):
        self.run.kill()
        os.killpg(self.server.pid, signal.SIGKILL)

    def record_epochs(self):
        """Record each completed epoch and return the count. A retrained epoch is detected by its new timestamp."""
        for trial in self.store.read_trials():
            for epoch in trial.history:
                if self.recorded_epochs.setdefault((trial.id, epoch["epoch"]), epoch) != epoch:
                    assert trial.id in self.without_checkpoint, f"Trial {trial.id} retrained epoch {epoch['epoch']}."
                    self.retrained.add(trial.id)
        return len(self.recorded_epochs)

    def inject_fault(self, fault):
        # A random delay of up to 8 s also tests a SIGKILL during driver startup.
        if fault == "kill_driver" and self.rng.random() < 0.3:
            time.sleep(self.rng.uniform(0, 8))
        else:
            initial_count = self.record_epochs()
            wait_until(lambda: self.record_epochs() > initial_count or self.run.poll() is not None)
            time.sleep(self.rng.uniform(0, 1))
        assert self.run.poll() is None, f"The driver exited before the fault {fault}: {self.run.communicate()[1]}"
        getattr(self, fault)()

    def kill_driver(self):
        self.run.kill()
        self.run.wait()
        self.start_driver()

    def kill_worker(self):
        wait_until(lambda: find_worker_processes(self.run))[-1].kill()

    def kill_server(self):
        os.killpg(self.server.pid, signal.SIGKILL)
        self.server.wait()
        self.server = start_mlflow_server(self.directory, self.port)

    def stop_worker(self):
        (worker := wait_until(lambda: find_worker_processes(self.run))[-1]).suspend()
        assert psutil.wait_procs([worker], 150)[1] == [], f"Suspended worker {worker.pid} did not exit within 150 s."

    def hang_trial(self):
        def count_failures():
            return sum(trial.status == "failed" for trial in self.store.read_trials())

        hang_marker, initial_count = self.directory / "hang_marker", count_failures()
        # Repeat until a trial fails, because a hang during a new worker's dry run marks no trial as failed.
        while count_failures() == initial_count:
            hang_marker.touch()
            wait_until(lambda: not hang_marker.exists())
            time.sleep(2)
            epochs = self.record_epochs()
            wait_until(lambda epochs=epochs: count_failures() > initial_count or self.record_epochs() > epochs)

    def fill_disk(self):
        wait_until(lambda: fill_free_space(self.directory / "runs") and self.run.poll() is not None, 60)
        stderr = self.run.communicate()[1]
        assert self.run.returncode == 1 and "Free some space" in stderr and "Traceback" not in stderr, stderr
        fill_free_space(self.directory / "runs").unlink()
        self.start_driver()

    def truncate_random_file(self):
        for process in (*psutil.Process(self.run.pid).children(recursive=True), self.run):
            with suppress(psutil.Error):
                process.kill()
        self.run.wait()
        self.record_epochs()
        files = sorted(file for file in Path(self.store.location).rglob("[!.]*") if file.is_file())
        name = self.rng.choice(sorted({file.name for file in files}))
        file = self.rng.choice([file for file in files if file.name == name])
        os.truncate(file, self.rng.randrange(file.stat().st_size or 1))
        self.truncation_counts[name] += 1
        self.without_checkpoint |= {file.parent.name} if file.suffix == ".pt" else set()
        self.start_driver()

    def finish_and_verify_sweep(self):
        if self.pausing:
            self.run_cap_arguments = ["--set", f"run_cap={len(self.store.read_configurations()) + 4}"]
            self.kill_driver()
        stderr = self.run.communicate()[1]
        assert self.run.returncode == 0 or "Rerun the command to restore it" in stderr, stderr
        wait_until(lambda: is_listening(self.port))
        self.start_driver()  # The rerun retries hung trials and sends pending updates to the MLflow server.
        stderr = self.run.communicate()[1]
        assert self.run.returncode == 0, stderr
        self.record_epochs()
        rows = read_results(self.path)
        assert_mlflow_matches_results(self.uri, "sweep", rows)
        trials = [
            (row["params"], replicate, trial) for row in rows for replicate, trial in enumerate(row["replicates"])
        ]
        assert {trial["status"] for _, _, trial in trials} == {"completed", *["pruned"] * self.pausing}
        assert len(trials) == 16 or self.pausing
        assert not list(Path(self.store.location).rglob("last.pt"))
        baseline = train_trials(
            self.path, [params | {"pause": 0, "replicate": replicate} for params, replicate, _ in trials], "calm"
        )
        for (_, _, trial), (_, outcome) in zip(trials, baseline, strict=True):
            actual, expected = (
                [{k: v for k, v in epoch.items() if k not in TIMING_KEYS} for epoch in epoch_records]
                for epoch_records in (read_trial_history(trial), outcome.history)
            )
            assert actual == expected[: trial["epochs"]], f"Trial {trial['trial']} differs from a fault-free run."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    fault_types = [fault for fault in FAULTS if fault != "fill_disk" or can_mount_tmpfs()]
    rng, faults, truncation_counts, retrained_count = (
        random.Random(options.seed),
        (fault_types * options.faults)[: options.faults],
        Counter(),
        0,
    )
    rng.shuffle(faults)
    for start_index in range(0, len(faults), FAULTS_PER_SWEEP):
        sweep_faults = faults[start_index : start_index + FAULTS_PER_SWEEP]
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if can_mount_tmpfs():
                stack.enter_context(mount_tmpfs(directory / "runs"))
            sweep = FaultInjectionSweep(
                directory, 10 + 5 * len(sweep_faults), rng, pausing=start_index // FAULTS_PER_SWEEP % 2 == 0
            )
            stack.callback(sweep.close)
            for fault in sweep_faults:
                print(fault, flush=True)
                sweep.inject_fault(fault)
            sweep.finish_and_verify_sweep()
        truncation_counts, retrained_count = (
            truncation_counts + sweep.truncation_counts,
            retrained_count + len(sweep.retrained),
        )
    print(f"{len(faults)} faults: {dict(Counter(faults))}.\nTruncated files: {dict(truncation_counts)}.")
    print(f"{retrained_count} trial(s) with a truncated checkpoint were retrained. No other epoch was repeated.")
    print("All histories match a fault-free run. MLflow has one run per trial and one metric value per epoch.")


if __name__ == "__main__":
    main()
