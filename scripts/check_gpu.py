"""Run every GPU check and benchmark in stages, correctness first, and write their output to one file.

python scripts/check_gpu.py [STAGE ...] [--out build/gpu.md] [--nccl-prefix COMMAND]

Without a GPU, each stage runs on the CPUs at a small size.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
STAGE_TIMEOUT_SECONDS = 530


def list_stages(nccl_prefix):
    """Return the command of each stage, by name."""
    has_gpu, python = torch.cuda.is_available(), shlex.quote(sys.executable)
    size = "" if has_gpu else "--small"
    pytest = f"{python} -m pytest -q --tb=short -n {min(6, os.cpu_count()) if has_gpu else 0}"
    selection = "'cuda or on_gpu'" if has_gpu else "'two_workers_match or bf16_step'"
    commands = f"{python} benchmarks/gpu_commands.py {size}"
    return {
        "parity": f"{pytest} -k {selection} tests/executors tests/training tests/builtin_trainers",
        "sweeps": f"{pytest} tests/gpu",
        "nccl": f"{nccl_prefix} {python} scripts/check_nccl.py 2 {'' if has_gpu else '--cpu --trainers uncertainty'}",
        "probes": f"{commands} probes",
        "users": f"{commands} Cnn Lstm Transformer",
        "confhead": f"{python} benchmarks/gpu.py {size} && {commands} confhead",
        "regressor": f"{commands} regressor",
        "demos": f"{commands} demos",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", choices=list(list_stages("")), default=[])
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu.md")
    parser.add_argument(
        "--nccl-prefix", default="", help="a command that runs its arguments on a cluster with two GPUs"
    )
    options = parser.parse_args()
    stages, failed_names = list_stages(options.nccl_prefix), []
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", buffering=1) as file:
        print(f"# {device}, {os.cpu_count()} cores, PyTorch {torch.__version__}", file=file)
        for name in options.stages or stages:
            if name == "nccl" and torch.cuda.device_count() == 1 and not options.nccl_prefix:
                print("\n## nccl: skipped, because it needs two GPUs or --nccl-prefix", file=file)
                continue
            command, start = ["timeout", str(STAGE_TIMEOUT_SECONDS), "sh", "-c", stages[name]], time.monotonic()
            process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            failed_names += [name] if process.returncode else []
            summary = f"{name}: {'FAILED' if process.returncode else 'passed'} in {time.monotonic() - start:.0f} s"
            print(summary, flush=True)
            print(f"\n## {summary}\n\n```text\n{process.stdout.strip()}\n```", file=file)
    sys.exit(f"These stages failed: {', '.join(failed_names)}. See {options.out}." if failed_names else 0)


if __name__ == "__main__":
    main()
