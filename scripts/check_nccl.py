"""Check on one machine's GPUs that an NCCL worker group matches a single worker, even if a worker is killed.

python scripts/check_nccl.py [WORKERS] [--trainers NAME ...]
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

import headsweep
from headsweep_trainers.confhead.trainer import ConfheadTrainer
from headsweep_trainers.regressor.trainer import RegressorTrainer
from headsweep_trainers.uncertainty.trainer import UncertaintyTrainer

NETWORK = {"num_layers": 1, "embedding_dim": 32, "num_attention_heads": 2, "p_drop_emb": 0, "p_drop_attn": 0}
CASES = {
    "confhead": (ConfheadTrainer, {"widths": [32, 32]}),
    "uncertainty": (UncertaintyTrainer, {}),
    "regressor": (RegressorTrainer, NETWORK),  # Dropout is 0 because its masks depend on the worker count.
}
PARAMETERS = {"epochs": 3, "samples_per_epoch": 40, "batch_size": 8, "lr": {"values": [1e-3, 3e-3]}}
KILL_STEP = 7  # The worker is killed at step 3 of 5 in the second epoch.


def measure_loss_difference(name, workers, gpus, storage):
    """Return the largest relative difference in dev loss between `workers` workers and one worker."""
    trainer_class, parameters = CASES[name]
    kill_marker = f"{storage}/{name}-killed"

    class CrashingTrainer(trainer_class):
        def after_step(self, model, params, step):
            super().after_step(model, params, step)
            if step == KILL_STEP and dist.is_initialized() and dist.get_rank() == 1 and not os.path.exists(kill_marker):
                Path(kill_marker).touch()
                os.kill(os.getpid(), signal.SIGKILL)

    def run_sweep(worker_count):
        sweep = {
            "name": f"{name}-on-{worker_count}",
            "trainer": CrashingTrainer,
            "data": "example",
            "storage": f"{storage}/runs",
        }
        resources = {"workers": worker_count, "gpus_per_worker": gpus, "groups": 1}
        sweep |= {"precision": "fp32", "resources": resources, "parameters": PARAMETERS | parameters}
        return headsweep.run(sweep).set_index("trial")

    distributed, single_worker = run_sweep(workers), run_sweep(1)
    if not os.path.exists(kill_marker) or set(distributed.status) | set(single_worker.status) != {"completed"}:
        sys.exit(f"{name}: no worker was killed, or a trial did not complete.")
    return (distributed.dev_loss / single_worker.dev_loss - 1).abs().max(skipna=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workers", nargs="?", type=int, default=2)
    parser.add_argument("--trainers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cpu", action="store_true", help="use gloo on CPUs instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as storage:
        try:
            differences = {
                name: measure_loss_difference(name, options.workers, int(not options.cpu), storage)
                for name in options.trainers
            }
        except headsweep.SweepError as error:
            sys.exit(str(error))
    for name, value in differences.items():
        print(f"{name}: dev_loss on {options.workers} workers (one killed) is within {value:.1e} of a single worker's.")
    is_within_tolerance = all(value < 1e-3 for value in differences.values())
    sys.exit(0 if is_within_tolerance else "A dev_loss difference exceeds 1e-3, the tolerance for summation order.")


if __name__ == "__main__":
    main()
