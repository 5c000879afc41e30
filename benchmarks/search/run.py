"""Compare search methods on learning curves. HEADSWEEP_REFERENCE_DATA is the parent directory of lcbench/
and taskset/.

python benchmarks/search/run.py [CASE ...] [--suite tuning] [--cache DIRECTORY]
"""

import argparse
import multiprocessing
import time
from itertools import islice, product, takewhile
from pathlib import Path

import numpy as np
import optuna_baselines
import simulated_search
import syne_tune_baseline
import torch
from optuna._hypervolume import compute_hypervolume
from scipy.stats import spearmanr
from tasks import LcbenchTask, load_suite

from headsweep.core.records import Configuration, Status, Trial
from headsweep.sweep.search_setup import TRANSFER_EPOCHS

BUDGET, TABLE_BUDGET = 1000, 200  # Both budgets are epoch counts.
SOURCE_EPOCHS = 300  # The epoch budget of the source sweep of a warm start.


def compute_regrets(task, costs, length):
    """Return the regret after each of the first `length` epochs."""
    best = np.minimum.accumulate(list(islice(costs, length)))
    return task.compute_regret(np.pad(best, (0, length - len(best)), "edge"))


def compute_headsweep_regrets(task, seed, length, **keys):
    return compute_regrets(
        task, (trial.history[-1]["cost"] for _, trial in simulated_search.simulate_epochs(task, seed, **keys)), length
    )


def compute_baseline_regrets(task, seed, length, sampler, pruner):
    path = OPTIONS.cache and OPTIONS.cache / f"{task.name} {seed} {length} {sampler} {pruner}.npy"
    if path and path.exists():
        return np.load(path)
    if sampler == "CQR":
        epochs = syne_tune_baseline.simulate_epochs(task, seed)
    else:
        epochs = optuna_baselines.simulate_epochs(task, seed, sampler, pruner)
    regret_curve = compute_regrets(task, (cost for _, cost in epochs), length)
    if path:
        np.save(path, regret_curve)
    return regret_curve


def compute_regrets_by_pass(task, seed, length):
    best = np.full(length, np.inf)
    for pass_number, trial in takewhile(
        lambda x: x[0] <= length, simulated_search.simulate_epochs(task, seed, resources={"pack": 32})
    ):
        best[pass_number - 1] = min(best[pass_number - 1], trial.history[-1]["cost"])
    return task.compute_regret(np.minimum.accumulate(best))


def compute_regrets_by_time(task, seed, budget_seconds, is_budget_known=True):
    """Return the regrets at half of `budget_seconds` and at its end, clipped at 1."""
    times, costs = np.array(list(simulated_search.simulate_time_budget(task, seed, budget_seconds, is_budget_known))).T
    best_costs = [costs[times <= fraction * budget_seconds].min(initial=np.inf) for fraction in (0.5, 1)]
    return np.minimum(task.compute_regret(best_costs), 1)


def simulate_source_sweep(source, seed):
    trials, curves = (
        {x.id: x for _, x in islice(simulated_search.simulate_epochs(source, 1000 + seed), SOURCE_EPOCHS)},
        [],
    )
    for trial in trials.values():
        best = np.minimum.accumulate([epoch["cost"] for epoch in trial.history])
        curves.append((trial.params, {n: best[n - 1] for n in (*TRANSFER_EPOCHS, len(best)) if n <= len(best)}))
    return curves


def compute_warm_start_regrets(task, seed, length, related):
    """Warm-start from the task with the highest rank correlation. Unless `related`, permute that task's axes."""
    other_tasks = [other for other in (*load_suite("tuning"), *load_suite("held-out")) if other != task]
    source = max(other_tasks, key=lambda other: spearmanr(other.sample[1], task.sample[1])[0])
    source = source if related else LcbenchTask(source.name, source.code, shift=1 + seed % 6)
    return compute_headsweep_regrets(task, seed, length, source_sweeps=[simulate_source_sweep(source, seed)])


def measure_hypervolume(task, seed, length, sampler):
    """Return the hypervolume of (regret, log weight count) points, with the reference point (1, 1).

    The axes are scaled so that the median random configuration's regret and the largest network's size are 1.
    """
    if sampler:
        observations = optuna_baselines.simulate_epochs(task, seed, sampler, "no pruner", minimize_size=True)
    else:
        observations = (
            (trial.params, trial.history[-1]["cost"])
            for _, trial in simulated_search.simulate_epochs(task, seed, minimize_size=True)
        )
    low, high = (task.compute_log_size({"units": units, "layers": layers}) for units, layers in ((64, 1), (1024, 5)))
    points = np.array(
        [
            (task.compute_regret(cost), (task.compute_log_size(x) - low) / (high - low))
            for x, cost in islice(observations, length)
        ]
    )
    points = points[(points < 1).all(1)]
    return compute_hypervolume(points, np.ones(2)) if len(points) else 0


def _run_job(function, name, index, seed, arguments, keys):
    torch.set_num_threads(1)
    task = load_suite(name)[index]
    return function(task, task.start_search(seed), *arguments, **keys)


def map_tasks_and_seeds(function, name, *arguments, seeds=None, **keys):
    """Return the results of `function` on suite `name`, as an array of shape (tasks, seeds, ...)."""
    tasks, seeds = range(len(load_suite(name))), range(seeds or OPTIONS.seeds)
    with multiprocessing.get_context("fork").Pool(OPTIONS.processes) as pool:
        results = pool.starmap(
            _run_job, [(function, name, task_index, seed, arguments, keys) for task_index in tasks for seed in seeds], 1
        )
    return np.array(results).reshape(len(tasks), len(seeds), *np.shape(results[0]))


def format_steps_to_target(curve, target):
    target_indices = np.flatnonzero(curve <= target + 1e-9)
    return f"{target_indices[0] + 1:,}" if len(target_indices) else f"over {len(curve):,}"


def compute_baseline_curves(name, length):
    """Return each sampler's regrets with its best pruner, of shape (tasks, seeds, epochs)."""
    best_curves = {}
    for sampler in ("random", "TPE", "GP"):
        seeds, pruners = (OPTIONS.gp_seeds, OPTIONS.gp_pruners) if sampler == "GP" else (None, optuna_baselines.PRUNERS)
        curves = {
            pruner_name: map_tasks_and_seeds(compute_baseline_regrets, name, length, sampler, pruner_name, seeds=seeds)
            for pruner_name in pruners
        }
        pruner = min(curves, key=lambda pruner: curves[pruner][..., -1].mean())
        best_curves[f"Optuna: {sampler}, {pruner}"] = curves[pruner]
    if OPTIONS.cqr_seeds and name != "tables":
        cqr_curves = map_tasks_and_seeds(
            compute_baseline_regrets, name, length, "CQR", "halving", seeds=OPTIONS.cqr_seeds
        )
        best_curves["Syne Tune: ASHA-CQR"] = cqr_curves
    return best_curves


def format_mean(values):
    """Format the mean of `values`, of shape (tasks, seeds), and its standard error over seeds."""
    return f"{values.mean():.3f} ± {np.sqrt(values.var(1, ddof=1).mean() / values.size):.3f}"


def list_final_regrets(curves):
    return sorted(curve[..., -1].mean() for curve in curves.values())


def print_regrets(curves, targets):
    length = max(curve.shape[-1] for curve in curves.values())
    reported_epochs = [length // 10, 3 * length // 10, length // 2, length]
    headers = ["Search", *(f"After {n:,}" for n in reported_epochs), *(f"Epochs to {target:.3f}" for target in targets)]
    print(f"\n| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    for label, curve in curves.items():
        cells = [
            *(format_mean(curve[..., n - 1]) if n <= curve.shape[-1] else "" for n in reported_epochs),
            *(format_steps_to_target(curve.mean((0, 1)), x) for x in targets),
        ]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def benchmark_lcbench():
    """Print the regrets on LCBench. The targets are the final regrets of the two best baselines."""
    name = OPTIONS.suite
    baselines = compute_baseline_curves(name, BUDGET)
    targets = list_final_regrets(baselines)[1::-1]
    measured_curves = {
        "Optuna: TPE, no pruner": map_tasks_and_seeds(compute_baseline_regrets, name, BUDGET, "TPE", "no pruner"),
        "`bayes`, no `early_terminate`": map_tasks_and_seeds(
            compute_headsweep_regrets, name, BUDGET, early_terminate=None
        ),
        "`bayes`": map_tasks_and_seeds(compute_headsweep_regrets, name, BUDGET),
        "`bayes`, after a related task": map_tasks_and_seeds(compute_warm_start_regrets, name, 3 * BUDGET // 10, True),
        "`bayes`, after an unrelated task": map_tasks_and_seeds(
            compute_warm_start_regrets, name, 3 * BUDGET // 10, False
        ),
    }
    print_regrets(baselines | measured_curves, targets)
    passes = map_tasks_and_seeds(compute_regrets_by_pass, name, BUDGET // 10).mean((0, 1))
    pass_counts = " and ".join(format_steps_to_target(passes, target) for target in targets)
    print(f"With packs of 32, that takes {pass_counts} passes over the data. It ends at {passes[-1]:.3f}.")


def benchmark_taskset():
    baselines = compute_baseline_curves("taskset", BUDGET)
    curves = map_tasks_and_seeds(compute_headsweep_regrets, "taskset", BUDGET)
    print_regrets(baselines | {"`bayes`": curves}, list_final_regrets(baselines)[:1])


def benchmark_time_budget():
    """Print the regrets on LCBench with synthetic durations, with and without planning for the budget."""
    print("\n| Budget, s | Planned | At half of it | At its end |\n|---|---|---|---|")
    for budget, is_known in product((15, 45), (False, True)):
        regrets = map_tasks_and_seeds(compute_regrets_by_time, OPTIONS.suite, budget, is_known)
        print(f"| {budget} | {is_known} | {format_mean(regrets[..., 0])} | {format_mean(regrets[..., 1])} |")


def benchmark_tables():
    baselines = compute_baseline_curves("tables", TABLE_BUDGET)
    measured_curves = map_tasks_and_seeds(compute_headsweep_regrets, "tables", TABLE_BUDGET)
    for index, task in enumerate(load_suite("tables")):
        print(f"\n{task.name}")
        curves = {label: curves[[index]] for label, curves in baselines.items()}
        print_regrets(curves | {"`bayes`": measured_curves[[index]]}, list_final_regrets(curves)[:1])


def benchmark_pareto():
    print("\n| Search | Epochs | Hypervolume |\n|---|---|---|")
    for sampler, length in ((None, BUDGET // 2), ("TPE", BUDGET), ("NSGA-II", BUDGET)):
        volume = map_tasks_and_seeds(measure_hypervolume, OPTIONS.suite, length, sampler).mean()
        print(f"| {f'Optuna: {sampler}' if sampler else '`bayes`'} | {length:,} | {volume:.3f} |", flush=True)


def benchmark_latency():
    """Print the search latency when a sweep of 10,000 trials resumes with packs of 16."""
    task, existing_configurations = load_suite(OPTIONS.suite)[0], []
    for number, values in enumerate(islice(task.space.generate_samples(1), 10_000), 1):
        costs = task.get_curve(values)[: next((n for n in (27, 9, 3) if number % n == 0), 1)]
        history = [{"epoch": epoch, "cost": cost} for epoch, cost in enumerate(costs, 1)]
        params = task.space.complete_params(values)
        existing_configurations.append(
            Configuration([Trial(str(number), str(number), 0, number, params, 0, history, Status.PRUNED)])
        )
    start = time.perf_counter()
    search, seconds = simulated_search.open_search(task, 0, existing_configurations=existing_configurations)[0], []
    for _ in range(40):
        pack = search.take_configurations(16)
        seconds.append(time.perf_counter() - start)
        for _ in simulated_search.simulate_pack(task, search, pack):
            pass
        start = time.perf_counter()
    print(f"\nAt 10,000 trials, the replay takes {seconds[0]:.1f} s. Choosing a whole pack then takes", end=" ")
    print(f"{1000 * np.median(seconds[1:]):.0f} ms, and at most {1000 * max(seconds[1:]):.0f} ms.")


CASES = {
    "lcbench": benchmark_lcbench,
    "taskset": benchmark_taskset,
    "time": benchmark_time_budget,
    "tables": benchmark_tables,
    "pareto": benchmark_pareto,
    "latency": benchmark_latency,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--suite", choices=["held-out", "tuning"], default="held-out", help="the LCBench task subset")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--gp-seeds", type=int, default=2, help="the seed count for Optuna's slow GP sampler")
    parser.add_argument("--gp-pruners", nargs="+", choices=optuna_baselines.PRUNERS, default=optuna_baselines.PRUNERS)
    parser.add_argument("--cqr-seeds", type=int, default=0, help="the seed count for ASHA-CQR, which needs syne-tune")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--cache", type=Path, help="a directory that caches the baselines' results")
    OPTIONS = parser.parse_args()
    if OPTIONS.cache:
        OPTIONS.cache.mkdir(exist_ok=True)
    for task in (*load_suite("tuning"), *load_suite("held-out"), *load_suite("tables")):
        task.compute_regret(0)  # Fill the cache once, before the processes fork.
    for name in OPTIONS.cases or CASES:
        CASES[name]()
