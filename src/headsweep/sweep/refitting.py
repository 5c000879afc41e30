"""`headsweep refit`: retrains the winner's settings on train and dev together, in the current process."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from headsweep.core.console import Terminal
from headsweep.core.errors import SweepError
from headsweep.core.hashing import digest
from headsweep.core.records import Trial
from headsweep.devices.hardware import detect_local_hardware
from headsweep.devices.process_group import ProcessGroup
from headsweep.feature_cache.datasets import concatenate_datasets
from headsweep.reporting.leaderboard import build_leaderboard
from headsweep.reporting.winner import Winner, compute_test_scores
from headsweep.state.placement import use_exact_convolutions
from headsweep.state.rng import preserve_global_rng_state
from headsweep.storage import lock
from headsweep.storage.sweep_store import SweepFolder
from headsweep.training import checkpoints
from headsweep.training.context import WorkerContext
from headsweep.training.executor import Executor
from headsweep.training.loop import Pack
from headsweep.training.trial import TrialState


def refit_winner(sweep_directory: SweepFolder, terminal: Terminal) -> dict[str, Any]:
    """Retrain the winner's configuration on train and dev, with its original learning rate schedule.

    Training stops at the winner's best epoch, because no held-out dev data remains to select an epoch.
    """
    winner = Winner(sweep_directory, build_leaderboard(sweep_directory))
    epochs = sorted(replicate["best_epoch"] for replicate in winner.row.get("replicates", [winner.row]))
    header, final_epoch = winner.checkpoint["headsweep"], epochs[len(epochs) // 2]
    files = sweep_directory.files / "refit" / digest(winner.row["trial"], final_epoch)
    with lock.own(files), preserve_global_rng_state(), use_exact_convolutions():
        if (result := files.read_json("refit.json")) is None or not checkpoints.is_valid_archive(files.read("best.pt")):
            trainer, split = winner.open_data()
            winner.require_same_data(trainer, split)
            if isinstance(split.train, IterableDataset) != isinstance(split.dev, IterableDataset):
                raise SweepError("Cannot concatenate `train` and `dev`: only one of them is an IterableDataset.")
            identity = winner.manifest.identity
            joined_split = replace(split, train=concatenate_datasets(split.train, split.dev))
            hardware, objective = detect_local_hardware(), sweep_directory.read_objective()
            context = WorkerContext.open(trainer, joined_split, hardware, ProcessGroup(), identity.seed, objective)
            record = Trial(header["trial"], header["trial"], 0, 1, header["params"], 0)
            trial = _train_trial(context, record, identity.precision, files, final_epoch, terminal)
            provenance = {key: header[key] for key in ("trainer", "fingerprint", "own_files")} | {"refit": True}
            provenance |= {"code": winner.code_version} | {key: header[key] for key in {"code_hash"} & set(header)}
            files.write("best.pt", checkpoints.serialize_best_checkpoint(trial, provenance, winner.checkpoint["git"]))
            test = compute_test_scores(checkpoints.read_checkpoint(f"{files.location}/best.pt"), trainer, split)
            result = {"trial": winner.row["trial"], "epochs": final_epoch, "test": test}
            files.write_json("refit.json", result)
            files.remove("last.pt")
    return result | {"checkpoint": f"{files.location}/best.pt"}


def _train_trial(
    context: WorkerContext, record: Trial, precision: str, files: Any, final_epoch: int, terminal: Terminal
) -> TrialState:
    for loader in (context.train, context.dev):
        loader.preload_examples(keep=True)
    trial = checkpoints.load_trial(context, record, precision, checkpoints.read_saved_state(files))
    with terminal.bar() as update_bar:

        def update_progress(completed_epochs: int, fraction: float) -> None:
            update_bar(completed_epochs + fraction, final_epoch, f"epoch {completed_epochs + 1} of {final_epoch}")

        while len(trial.history) < final_epoch and not trial.failure:
            Pack(context, [trial], Executor(context)).run_epoch(partial(update_progress, len(trial.history)))
            if not trial.failure:
                files.write("last.pt", checkpoints.serialize_last_checkpoint(trial))
                checkpoints.write_history_files(files, trial)
    if trial.failure:
        raise SweepError(f"The refit {trial.failure.status}. {trial.failure.cause}\n{trial.failure.traceback}".strip())
    return trial
