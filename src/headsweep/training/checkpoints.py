"""Reads and writes a trial's files. Writing `last.pt` commits an epoch, and the other files are derived from it."""

import io
import os
import zipfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from headsweep.core.errors import InputError, describe_error
from headsweep.core.records import Epoch, Trial
from headsweep.data.batches import DataState
from headsweep.state.encoding import SerializationError
from headsweep.state.tensors import map_tensors
from headsweep.storage.backend import Directory
from headsweep.storage.json_lists import read_list, write_list
from headsweep.storage.locations import open_directory
from headsweep.storage.manifest import FORMAT_VERSION
from headsweep.storage.sweep_store import HISTORY_COPY
from headsweep.trainer import kept
from headsweep.trainer.base import Checkpoint, is_overridden
from headsweep.trainer.schedules import FactorSchedule
from headsweep.training.context import WorkerContext
from headsweep.training.loop import LOG_INTERVALS_PER_EPOCH
from headsweep.training.optimizer_state import load_optimizer, save_optimizer
from headsweep.training.protocol import RunContext
from headsweep.training.trial import TrialState

# A checkpoint stores only the latest epochs of the history, so its write time does not grow with the epoch count.
LAST_CHECKPOINT_HISTORY_LENGTH, BEST_CHECKPOINT_HISTORY_LENGTH = 32, 64
LAST_CHECKPOINT_LOSS_LOG_LENGTH = LOG_INTERVALS_PER_EPOCH * LAST_CHECKPOINT_HISTORY_LENGTH

# Checkpoints of storage format 1 contain NumPy scalars, which are safe to unpickle with these globals.
NUMPY_SCALAR_GLOBALS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(scalar_type)) for scalar_type in (np.float64, np.float32, np.int64, np.bool_)),
]


class ResumeError(Exception):
    """The checkpoint cannot be restored, so the trial must restart from its first epoch."""


def commit_epoch(directory: Directory, trial: TrialState, run: RunContext) -> None:
    content = b""
    with trial.capture_errors():
        content = serialize_last_checkpoint(trial)
    if trial.failure:
        trial.history.pop()
        return
    directory.write("last.pt", content)
    publish_epoch(directory, trial, run)


def publish_epoch(directory: Directory, trial: TrialState, run: RunContext) -> None:
    """Write `best.pt`, the loss log and the history for the epochs that `last.pt` has committed.

    The history is written last, so it never lists an epoch whose other files are incomplete.
    """
    new_epochs = trial.history[trial.published_counts[0] :]
    trial.best = run.objective.find_best_epoch([trial.best, *new_epochs] if trial.best else new_epochs)
    if trial.best is trial.history[-1]:
        header = {"trainer": run.source.name, "fingerprint": run.fingerprint, "own_files": run.excluded_files}
        header |= {"code_hash": run.source.hash}
        with trial.capture_errors():
            content = serialize_best_checkpoint(trial, header, run.git)
        if trial.failure:
            trial.history.pop()
            return
        directory.write("best.pt", content)
    write_history_files(directory, trial)


def write_history_files(directory: Directory, trial: TrialState) -> None:
    epoch_count, loss_count = trial.published_counts
    write_list(directory, "steps.json", trial.loss_log, loss_count)
    if len(trial.history) >= LAST_CHECKPOINT_HISTORY_LENGTH:
        write_list(directory, HISTORY_COPY, trial.history, epoch_count)
    write_list(directory, "history.json", trial.history, epoch_count)
    trial.published_counts = len(trial.history), len(trial.loss_log)


def read_saved_state(directory: Directory) -> tuple[bytes, list[Epoch], list[dict[str, Any]]] | None:
    """Return the content of `last.pt`, the full history and the full loss log, or None if `last.pt` is missing."""
    if not (content := directory.read("last.pt")):
        return None
    history = max((read_list(directory, name) for name in ("history.json", HISTORY_COPY)), key=len)
    return content, history, read_list(directory, "steps.json")


def serialize_last_checkpoint(trial: TrialState) -> bytes:
    state = {
        "format": FORMAT_VERSION,
        "model": trial.model.state_dict(),
        "optimizer": save_optimizer(trial.optimizer, trial.weights),
        "history": trial.history[-LAST_CHECKPOINT_HISTORY_LENGTH:],
        # The scheduler resumes from the last entry's `step`.
        "steps": trial.loss_log[-LAST_CHECKPOINT_LOSS_LOG_LENGTH:],
        "gradients": [weight.grad for weight in trial.weights] if trial.has_custom_zero_grad else [],
        "draws": trial.rng_state,
        "data": asdict(trial.data_state),
    }
    try:
        state["attributes"] = trial.snapshot.save()
    except SerializationError as error:
        state["unstorable"] = str(error)
    return serialize_checkpoint(state)


def serialize_best_checkpoint(trial: TrialState, header: dict[str, Any], git: str | None) -> bytes:
    header = header | {
        "format": FORMAT_VERSION,
        "trial": trial.trial.id,
        "params": trial.trial.params,
        "data": trial.context.trainer.data.model_dump(mode="json", by_alias=True),
        "fold": trial.context.trainer.data.dev_fold,
        "device": trial.context.device.type,
        "metric": trial.context.objective.metric,
        "kept": kept.encode_kept_values(trial.context.trainer),
    }
    if not is_overridden(trial.trainer, "restore"):
        changes = trial.snapshot.save(strict=False)
        header["attributes"] = [change for change in changes if change[0].startswith(("self", "model"))]
    fields = {"epoch": len(trial.history), "history": trial.history[-BEST_CHECKPOINT_HISTORY_LENGTH:], "git": git}
    return serialize_checkpoint(fields | trial.methods.checkpoint(trial.model, trial.params) | {"headsweep": header})


def load_trial(context: WorkerContext, record: Trial, precision: str, saved: Any) -> TrialState:
    """Build a trial and resume it from `saved`, the result of `read_saved_state`. Errors are recorded on the trial."""
    trial = TrialState(context, record, precision)
    with trial.capture_errors():
        trial.build_components()
    if saved and not trial.failure:
        try:
            resume_trial(trial, *saved)
        except ResumeError as reason:
            print(f"Trial {record.id} restarts from its first epoch: {reason}")
            return load_trial(context, record, precision, None)
        except Exception as error:
            trial.record_failure(error)
    return trial


def resume_trial(
    trial: TrialState, content: bytes, history: Sequence[Epoch] = (), loss_log: Sequence[dict[str, Any]] = ()
) -> None:
    """Restore `content` into a newly built `trial`. After ResumeError, `trial` must be rebuilt."""
    try:
        state = deserialize_checkpoint(content, "last.pt")
        if "unstorable" in state:
            raise InputError(f"{state['unstorable']} during training, which cannot be saved in a checkpoint.")
        if len(history) < (earlier_epoch_count := state["history"][0]["epoch"] - 1 if state["history"] else 0):
            raise InputError(f"history.json and {HISTORY_COPY} are corrupt.")
        trial.snapshot.restore(state.get("attributes", []), trial.context.device)
        trial.model.load_state_dict(state["model"])
        load_optimizer(trial.optimizer, trial.weights, state["optimizer"])
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ResumeError(str(error) if isinstance(error, InputError) else describe_error(error)) from error
    trial.history, trial.step_count = [*history[:earlier_epoch_count], *state["history"]], state["steps"][-1]["step"]
    trial.loss_log = [*(entry for entry in loss_log if entry["step"] < state["steps"][0]["step"]), *state["steps"]]
    trial.rng_state, trial.data_state = state.get("draws", {}), DataState(**state.get("data", {}))
    trial.collect_weights()
    for weight, gradient in zip(trial.weights, state.get("gradients", []), strict=False):
        weight.grad = None if gradient is None else gradient.to(weight.device)
    if isinstance(trial.scheduler, FactorSchedule):
        trial.scheduler.resume(len(trial.history) if trial.trainer.scheduler_interval == "epoch" else trial.step_count)


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Load a checkpoint from a file, a trial directory or an s3:// URI, without running code from the file."""
    location = os.path.expanduser(path)
    if Path(location).is_dir():
        location = os.path.join(location, "best.pt")
    directory, name = os.path.split(location)
    content = open_directory(directory or ".").read(name)
    if content is None:
        raise InputError(f"There is no checkpoint at {location}.")
    checkpoint = deserialize_checkpoint(content, location)
    if checkpoint.get("headsweep", {}).get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{location} was written by a newer headsweep. Upgrade headsweep to open it.")
    return checkpoint


def is_valid_archive(content: bytes | None) -> bool:
    """Return whether `content` is a zip archive whose members all match their checksums."""
    try:
        return zipfile.ZipFile(io.BytesIO(content or b"")).testzip() is None
    except Exception:  # A corrupt archive can raise almost any exception.
        return False


def read_checkpoint_of(trainer: str, path: str | os.PathLike[str], keys: set[str]) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    if missing := keys - set(checkpoint):
        raise InputError(f"{path} is not a checkpoint of {trainer}. Missing keys: {', '.join(sorted(missing))}.")
    return checkpoint


def deserialize_checkpoint(content: bytes, name: str) -> Any:
    try:
        with torch.serialization.safe_globals(NUMPY_SCALAR_GLOBALS):
            state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # A corrupt pickle can raise almost any exception.
        state = None
    if not isinstance(state, dict):
        raise InputError(f"{name} is corrupt, or is not a checkpoint of tensors and plain values only.")
    return state


def serialize_checkpoint(state: Checkpoint) -> bytes:
    def convert_numpy(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    buffer = io.BytesIO()
    torch.save(map_tensors(lambda tensor: tensor.detach().cpu(), state, convert_numpy), buffer)
    return buffer.getvalue()
