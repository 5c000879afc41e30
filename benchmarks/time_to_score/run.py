"""Compare the best score over wall-clock time of headsweep and Optuna, as whole commands with real training.

HEADSWEEP_REFERENCE_DATA=DIRECTORY python benchmarks/time_to_score/run.py [TASK ...]
"""

import argparse
import inspect
import json
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace

import cloudpickle
import numpy as np
from sweeps import HELD_OUT_TASKS, TUNING_TASKS, build_sweep

from headsweep.config.sweep_file import load_sweep_file
from headsweep.data.default_loader import read_batch
from headsweep.storage.sweep_store import SweepFolder
from headsweep.sweep.plan import create_plan

sys.path.append(str(Path(__file__).parents[1]))
from timed_commands import run_headsweep, time_command

PEERS = [
    f"{sampler}:{pruner}"
    for sampler in ("random", "TPE", "GP")
    for pruner in ("no pruner", "median", "halving", "Hyperband")
]
FIRST_COMPARED_SECOND = 30


class TrainerPickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        """Pickle a `functools.cache` getter as its result, or as a new cache if it has none."""
        if type(value) is not type(cache(len)):
            return super().reducer_override(value)
        has_result = value.cache_info().currsize and not inspect.signature(value).parameters
        return (partial, (lambda x: x, value())) if has_result else (cache, (value.__wrapped__,))


def write_peer_job(sweep, path):
    """Pickle the trainer and its data as tensors. This is not timed, so the peer does not read or check the data."""
    plan = create_plan(load_sweep_file(sweep | {"storage": str(path.parent)}))
    trainer, entries = plan.trainer, sweep["parameters"]
    job = SimpleNamespace(trainer=trainer, metric=sweep["metric"], epochs=entries["epochs"])
    job.space = {name: entry for name, entry in entries.items() if isinstance(entry, dict)}
    job.fixed = {name: entry for name, entry in entries.items() if name not in job.space}
    job.train_count, job.dev_count = len(plan.split.train), len(plan.split.dev)
    job.train, job.dev = (read_batch(part, range(len(part))) for part in (plan.split.train, plan.split.dev))
    if sweep["trainer"].endswith(f":{type(trainer).__name__}"):
        cloudpickle.register_pickle_by_value(sys.modules[type(trainer).__module__])
    with path.open("wb") as file:
        TrainerPickler(file).dump(job)


def measure_peer(peer, job_path, seed, seconds):
    """Return (seconds since the command's start, score) for each epoch."""
    arguments = [job_path, *peer.split(":"), str(seed), str(time.time() + seconds)]
    run = time_command([sys.executable, Path(__file__).with_name("peer.py"), *arguments], job_path.parent)
    return (np.loadtxt(run.output.splitlines(), ndmin=2) - [run.start, 0]).tolist()


def measure_headsweep(sweep, scratch, seed, seconds):
    run = run_headsweep(sweep | {"seed": seed, "time_budget": seconds}, scratch)
    trials = SweepFolder(f"{run.output_directory}/runs/{sweep['name']}").read_trials()
    epochs = (epoch for trial in trials for epoch in trial.history if epoch[sweep["metric"]] is not None)
    return sorted((epoch["time"] - run.start, epoch[sweep["metric"]]) for epoch in epochs)


def compute_best_scores(runs, seconds):
    """Return the best score so far at each whole second, of shape (seeds, seconds + 1)."""
    runs = [np.array(run) for run in runs]
    return np.array([[run[run[:, 0] <= x, 1].min(initial=np.inf) for x in range(seconds + 1)] for run in runs])


def compute_speedup(curve, peer_curve):
    """Return the ratio of the times to the worse of the two final scores."""
    target = max(curve[-1], peer_curve[-1])
    seconds, peer_seconds = (int(np.argmax(x <= target)) for x in (curve, peer_curve))
    return (len(peer_curve) - 1 if target == peer_curve[-1] else peer_seconds) / seconds


def format_score(scores):
    error = scores.std(ddof=1) / len(scores) ** 0.5 if len(scores) > 1 else np.nan
    return f"{scores.mean():.4g} ± {error:.2g}"


def print_task(task, peer, runs, peer_runs, options):
    """Print the row of `task`, and return its speedup."""
    scores = compute_best_scores(runs, options.seconds)
    peer_scores = compute_best_scores(peer_runs, options.peer_seconds)
    speedup = compute_speedup(scores.mean(0), peer_scores.mean(0))
    times = range(FIRST_COMPARED_SECOND, min(options.seconds, options.peer_seconds) + 1)
    behind_count = sum(scores[:, x].mean() > peer_scores[:, x].mean() for x in times)
    columns = [x[:, second] for second in (times[0], times[-1]) for x in (scores, peer_scores)]
    cells = [task, peer, *map(format_score, [*columns, peer_scores[:, -1]]), f"{speedup:.2f}x"]
    print(f"| {' | '.join(cells)} | {behind_count} of {len(times)} |", flush=True)
    return speedup


def benchmark_task(task, scratch, options):
    """Select the peer with the best score on the pilot seeds, and compare headsweep with it on all seeds."""
    write_peer_job(sweep := build_sweep(task), job_path := scratch / "job.pkl")

    def measure_tool(tool, seed):
        if not (path := (options.results or scratch) / f"{task} {tool} {seed}.json").exists():
            if tool == "headsweep":
                epochs = measure_headsweep(sweep, scratch, seed, options.seconds)
            else:
                epochs = measure_peer(tool, job_path, seed, options.peer_seconds)
            path.write_text(json.dumps(epochs))
        return json.loads(path.read_text())

    def compute_pilot_score(peer):
        runs = [measure_tool(peer, seed) for seed in range(options.pilot_seeds)]
        return compute_best_scores(runs, options.peer_seconds)[:, -1].mean()

    peer = min(options.peers, key=compute_pilot_score)
    # The tools alternate, because the machine's speed drifts.
    pairs = [(measure_tool("headsweep", seed), measure_tool(peer, seed)) for seed in range(options.seeds)]
    return print_task(task, peer, *zip(*pairs, strict=True), options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", choices=[*TUNING_TASKS, *HELD_OUT_TASKS], help="by default the held-out")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--pilot-seeds", type=int, default=1, help="the number of seeds that select a task's peer")
    parser.add_argument("--seconds", type=int, default=60, help="headsweep's time_budget")
    parser.add_argument("--peer-seconds", type=int, default=180)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, metavar="SAMPLER:PRUNER")
    parser.add_argument("--results", type=Path, help="a directory that stores each run, so that a rerun continues")
    options = parser.parse_args()
    headers = [f"{tool} at {x} s" for x in (FIRST_COMPARED_SECOND, options.seconds) for tool in ("headsweep", "Peer")]
    headers = ["Task", "Peer", *headers, f"Peer at {options.peer_seconds} s", "Speedup", "Seconds behind"]
    print(f"| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    speedups = []
    for task in options.tasks or HELD_OUT_TASKS:
        with tempfile.TemporaryDirectory() as directory:
            speedups.append(benchmark_task(task, Path(directory), options))
    print(f"\nThe geometric mean of the speedups is {geometric_mean(speedups):.2f}x.")


if __name__ == "__main__":
    main()
