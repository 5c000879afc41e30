"""Time headsweep and its baselines end to end: the same trials, at equal precision, all with MLflow.

python benchmarks/run.py [CASE ...] [--pusht PATH]
"""

import argparse
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sample_data import write_confhead_images, write_latent_clips
from timed_commands import BENCHMARK_DIRECTORY, build_baseline_job, run_baseline, run_headsweep, time_command

from headsweep.devices.hardware import Hardware

BASELINES = {
    "train": "A TorchTrainer in each Tune trial",
    "tune": "Tune alone, actors reused",
    "optuna": "Optuna, plain loop",
    "cores": "The same, a process on each core",
}
BEST_PRECISION = "bf16" if Hardware(torch.device("cpu"), 1).native_bf16 else "fp32"
NO_WORK = f"{BENCHMARK_DIRECTORY}/trainers.py:TrivialTrainer"
USER_MODELS = {  # Each value is (trial count, epoch count).
    "TinyMlp": (96, 8),
    "WideMlp": (36, 8),
    "Cnn": (18, 6),
    "Lstm": (18, 6),
    "Transformer": (18, 6),
    "Tabular": (72, 8),
    "Gru": (18, 8),
    "LeNet": (18, 6),
}


def build_grid_sweep(trainer, data, trials, precision="fp32", **fixed):
    rates = {"values": np.geomspace(1e-4, 3e-3, trials).tolist()}
    return {"trainer": trainer, "data": data, "precision": precision, "parameters": {"lr": rates, **fixed}}


def build_user_case(name, trials, epochs):
    second_parameter = {"weight_decay" if name == "TinyMlp" else "dropout": {"values": [0.05, 0.1, 0.2]}}
    sweep = build_grid_sweep(
        f"{BENCHMARK_DIRECTORY}/user_models.py:{name}",
        "example",
        trials // 3,
        epochs=epochs,
        batch_size=64,
        **second_parameter,
    )
    return lambda directory, options: (sweep, ["optuna", "cores"])


def build_no_work_case(directory, options):
    return build_grid_sweep(NO_WORK, "example", 64), ["train", "tune"]


def build_confhead_case(directory, options):
    return build_grid_sweep("confhead", str(write_confhead_images(directory, 100)), 8, BEST_PRECISION, epochs=6), [
        "optuna"
    ]


def build_slow_storage_case(directory, options):
    data = str(write_confhead_images(directory, 50, (8, 74, 132)))
    return build_grid_sweep(f"{BENCHMARK_DIRECTORY}/trainers.py:SlowConfhead", data, 16, widths=[8, 8], epochs=3), [
        "optuna"
    ]


def build_uncertainty_case(directory, options):
    return build_grid_sweep("uncertainty", str(write_latent_clips(directory, 40)), 16, BEST_PRECISION, epochs=3), [
        "optuna"
    ]


def build_regressor_case(directory, options):
    network = {"num_layers": 2, "embedding_dim": 64, "num_attention_heads": 4, "sample_steps": 5}
    data = {"path": os.path.abspath(options.pusht), "dev_limit": 128}
    return build_grid_sweep("regressor", data, 4, BEST_PRECISION, epochs=3, batch_size=128, **network), ["optuna"]


CASES = {name: build_user_case(name, *size) for name, size in USER_MODELS.items()}
CASES |= {
    "confhead": build_confhead_case,
    "slow": build_slow_storage_case,
    "uncertainty": build_uncertainty_case,
    "regressor": build_regressor_case,
    "no_work": build_no_work_case,
}


def benchmark_case(name, scratch, options):
    sweep, baselines = CASES[name](scratch / "data", options)
    job = build_baseline_job("users" if name in USER_MODELS else name, sweep, scratch)
    headsweep_run = run_headsweep(sweep, scratch)
    print(f"| {name}, {sweep['precision']} | headsweep | {headsweep_run.seconds:.1f} | |", flush=True)
    for baseline in filter(options.baselines.__contains__, baselines):
        baseline_run = run_baseline(baseline, job, scratch)
        ratio = baseline_run.seconds / headsweep_run.seconds
        bytes_summary = (
            f", with 1/{baseline_run.bytes_read / headsweep_run.bytes_read:.1f} of the bytes"
            if headsweep_run.bytes_read
            else ""
        )
        print(f"| | {BASELINES[baseline]} | {baseline_run.seconds:.1f} | {ratio:.2f}x{bytes_summary} |", flush=True)


def benchmark_widths(scratch):
    """Print the time of 48 trials with 48 different widths, and with their mean width."""
    trainer, widths = f"{BENCHMARK_DIRECTORY}/user_models.py:MixedWidths", list(range(17, 113, 2))
    uniform = build_grid_sweep(trainer, "example", len(widths), epochs=8, batch_size=64, width=64)
    mixed = uniform | {"parameters": uniform["parameters"] | {"lr": 1e-3, "width": {"values": widths}}}
    uniform_seconds, mixed_seconds = (run_headsweep(sweep, scratch).seconds for sweep in (uniform, mixed))
    print(f"| 48 trials of one width | headsweep | {uniform_seconds:.1f} | |")
    print(f"| 48 widths | headsweep | {mixed_seconds:.1f} | {mixed_seconds / uniform_seconds:.2f} times as long |")


def benchmark_overhead(scratch):
    """Print the startup and per-trial overhead. Each run has a new MLflow store."""
    two_trial_sweep = build_grid_sweep(NO_WORK, "example", 2, epochs=2)
    import_command = [sys.executable, "-c", "import torch, mlflow, ray"]
    pairs = [
        (run_headsweep(two_trial_sweep, scratch).seconds, time_command(import_command, scratch).seconds)
        for _ in range(3)
    ]
    headsweep_seconds, import_seconds = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"| Two tiny trials | headsweep | {headsweep_seconds:.1f} | "
        f"{headsweep_seconds / import_seconds:.2f} times the {import_seconds:.1f} s of imports |"
    )
    large_sweep_seconds = run_headsweep(build_grid_sweep(NO_WORK, "example", 2000, epochs=2), scratch).seconds
    print(
        f"| 2,000 trivial trials | headsweep | {large_sweep_seconds:.1f} | {large_sweep_seconds / 2:.1f} ms a trial |",
        flush=True,
    )


SELF_COMPARISONS = {"overhead": benchmark_overhead, "widths": benchmark_widths}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join([*SELF_COMPARISONS, *CASES]))
    parser.add_argument("--pusht", help="the Push-T zarr, which the regressor case needs")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES))
    options = parser.parse_args()
    names = options.cases or [name for name in [*SELF_COMPARISONS, *CASES] if options.pusht or name != "regressor"]
    if unknown := set(names) - {*SELF_COMPARISONS, *CASES}:
        parser.error(f"there is no case {min(unknown)}")
    if "regressor" in names and not options.pusht:
        parser.error("the regressor case needs --pusht")
    print("| Case | Tool | Seconds | headsweep is faster by |\n|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            SELF_COMPARISONS.get(name, partial(benchmark_case, name, options=options))(Path(scratch))


if __name__ == "__main__":
    main()
