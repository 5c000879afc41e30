"""Time the probe on a directory with train.csv and test.csv of texts, such as Banking77.

python benchmarks/probe.py DIRECTORY            a first sweep, a second, and Optuna on the same cached features
python benchmarks/probe.py DIRECTORY --scale    four trials on a tenth of the texts, and on all
"""

import argparse
import os
import tempfile
from pathlib import Path

import pandas as pd
from timed_commands import build_baseline_job, run_baseline, run_headsweep

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
SPACE = {
    "lr": {"values": [5e-4, 1e-3, 2e-3, 4e-3]},
    "widths": {"values": [[], [256]]},
    "dropout": {"values": [0.1, 0.25]},
    "label_smoothing": {"values": [0.05, 0.15]},
    "weight_decay": {"values": [0.01, 0.3]},
}


def build_sweep(path, parameters):
    return {"trainer": "probe", "data": {"path": str(path), "backbone": BACKBONE}, "parameters": parameters}


def compare_with_optuna(data_directory, scratch):
    sweep = build_sweep(data_directory, SPACE)
    first, second = run_headsweep(sweep, scratch), run_headsweep(sweep, scratch)
    baseline_seconds = run_baseline("optuna", build_baseline_job("probe", sweep, scratch), scratch).seconds
    print(first.output, f"First: {first.seconds:.1f} s. Second: {second.seconds:.1f} s.", sep="")
    print(f"Optuna: {baseline_seconds:.1f} s, {baseline_seconds / second.seconds:.2f}x the second.")


def measure_scaling(data_directory, scratch):
    table = pd.read_csv(data_directory / "train.csv")
    for rows in (table[::10], table):
        rows.to_csv(path := scratch / f"{len(rows)}.csv", index=False)
        run = run_headsweep(build_sweep(path, {"lr": SPACE["lr"], "widths": [256]}), scratch)
        print(
            f"{len(rows):,} texts: {run.seconds:.1f} s, and at most {run.memory / 1e9:.2f} GB in the command's process"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=lambda path: Path(path).absolute())
    parser.add_argument("--scale", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"  # Start with an empty feature cache.
        (measure_scaling if options.scale else compare_with_optuna)(options.data_directory, Path(scratch))
