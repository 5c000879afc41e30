"""Time headsweep and a baseline end to end on one GPU, at equal precision and with MLflow logging.

python benchmarks/gpu_commands.py [CASE ...]
python benchmarks/gpu_commands.py --small    a smoke test on any machine
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
import yaml
from run import build_grid_sweep
from sample_data import ACTION, STATE, write_confhead_images, write_random_walks
from timed_commands import BENCHMARK_DIRECTORY, build_baseline_job, run_baseline, run_headsweep


def build_confhead_case(scratch, small):
    data = str(write_confhead_images(scratch / "data", 20 if small else 2000))
    return build_grid_sweep("confhead", data, 2 if small else 32, "bf16", epochs=1 if small else 8), True


def build_probes_case(scratch, small):
    widths = {"values": [128, 192] if small else [64, 96, 128, 160, 192, 256, 320, 384]}
    trainer = f"{BENCHMARK_DIRECTORY}/user_models.py:MlpProbeTrainer"
    size = {"trials": 2, "epochs": 1} if small else {"trials": 32, "epochs": 8}
    return build_grid_sweep(trainer, "example", batch_size=256, width=widths, **size), False


def build_user_case(name, scratch, small):
    size = {"trials": 2, "epochs": 1} if small else {"trials": 32, "epochs": 12}
    return build_grid_sweep(f"{BENCHMARK_DIRECTORY}/user_models.py:{name}", "example", batch_size=64, **size), False


def build_regressor_case(scratch, small):
    path = str(write_random_walks(scratch / "walks.csv", 2500 if small else 25_000))
    data = {"path": path, "observations": STATE, "targets": ACTION, "episode": "episode", "dev_limit": 128}
    network = {"num_layers": 1, "embedding_dim": 24, "epochs": 1} if small else {"epochs": 8}
    return build_grid_sweep("regressor", data, 2 if small else 4, "bf16", **network), True


CASES = {"confhead": build_confhead_case, "probes": build_probes_case, "regressor": build_regressor_case}
CASES |= {name: partial(build_user_case, name) for name in ("Cnn", "Lstm", "Transformer")}


def benchmark_case(name, scratch, small):
    """Print the timings of case `name`. The baseline is Optuna, a plain loop, fused AdamW and on-GPU data."""
    sweep, compiled = CASES[name](scratch, small)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_user_model = "user_models.py" in sweep["trainer"]
    job = build_baseline_job("users" if is_user_model else name, sweep, scratch)
    job |= {"device": device, "compiled": compiled and device == "cuda"}
    baselines = {"optuna": f"A {'compiled' if job['compiled'] else 'plain'} loop"}
    baselines |= {"cores": "A process on each core"} if is_user_model else {}
    seconds = run_headsweep(sweep, scratch).seconds
    for baseline in baselines if name == "probes" else list(baselines)[-1:]:
        baseline_seconds = run_baseline(baseline, job, scratch).seconds
        print_row(f"{name}, {sweep['precision']}", seconds, baselines[baseline], baseline_seconds)


def print_row(case, seconds, baseline, baseline_seconds):
    print(
        f"| {case} | {seconds:.1f} | {baseline} | {baseline_seconds:.1f} | {baseline_seconds / seconds:.2f}x |",
        flush=True,
    )


def benchmark_demos(scratch, small):
    for name in ["uncertainty"] if small else ["confhead", "uncertainty", "regressor"]:
        sweep = yaml.safe_load((BENCHMARK_DIRECTORY.parent / f"sweeps/{name}-demo.yaml").read_text())
        sweep |= {"precision": "fp32"} | ({"run_cap": 2} if small else {})
        build_baseline_job("no_work", sweep, scratch)  # Build the example data before timing.
        seconds, cpu_seconds = (
            run_headsweep(sweep | {"resources": {"gpus_per_worker": gpus}}, scratch).seconds for gpus in ("auto", 0)
        )
        print_row(f"{name}-demo, fp32", seconds, "The same on CPUs", cpu_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join([*CASES, "demos"]))
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, "demos"}:
        parser.error(f"there is no case {min(unknown)}")
    print("| Case | Seconds | Peer | Seconds | headsweep is faster by |\n|---|---|---|---|---|")
    for name in options.cases or [*CASES, "demos"]:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "demos":
                benchmark_demos(Path(scratch), options.small)
            else:
                benchmark_case(name, Path(scratch), options.small)


if __name__ == "__main__":
    main()
