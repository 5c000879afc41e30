"""Checks that a trial's result depends neither on the other trials of its pack nor on interruptions."""

import io
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from headsweep.core.user_code import format_user_error
from headsweep.state import object_graph
from headsweep.state.clone import copy_weight_storage, get_methods
from headsweep.state.object_graph import assign_member, format_member_path, get_root_attribute, is_shared_data
from headsweep.state.placement import move_modules
from headsweep.state.snapshot import StateSnapshot, compute_checksum
from headsweep.trainer import kept
from headsweep.trainer.base import mean
from headsweep.training import checkpoints
from headsweep.training.context import WorkerContext
from headsweep.training.trial import TrialState
from headsweep.validation.dry_run import DryRun, DryRunError, is_close

# This offset is added to global counters to detect a loss that depends on them only after many steps.
COUNTER_OFFSET = 1_000_001


def check_gradients(trial: TrialState, trained_weights: set[torch.Tensor]) -> str | None:
    if any(weight in trained_weights for group in trial.optimizer.param_groups for weight in group["params"]):
        return None
    if trained_weights:
        return "none of the optimizer's weights gets a gradient. Build the optimizer from its `model` argument."
    return "no weight of the model gets a gradient. In `loss`, use the network that `model` returned."


def check_shared_iterators(dry_run: DryRun) -> str | None:
    for path in dry_run.original_context.trainers.iterator_paths:
        return f"all trials would share the iterator {path}, which can't be copied. Create it in `model`."
    return None


class SharedAttributeChecker:
    """Checks that no trial changes a trainer attribute that `loader`, `prepare`, `noise` or a dataset reads."""

    def __init__(self, context: WorkerContext, names: Iterable[str]) -> None:
        trainer_class, initial_trainer = type(context.trainer), context.trainers.copy().value
        names = [name for name in names if not isinstance(getattr(trainer_class, name, None), cached_property)]
        self._checksums = {name: _compute_checksums(initial_trainer, name) for name in sorted(names)}

    def check_trial(self, trial: TrialState) -> str | None:
        assignments = trial.initial_snapshot.iterate_assignments()
        assigned = {get_root_attribute(format_member_path(holder, key)) for holder, key, _ in assignments}
        for name, checksums in self._checksums.items():
            if name in assigned or (checksums and _compute_checksums(trial.trainer, name) != checksums):
                return (
                    f"each trial changes its own self.{name}, but the datasets, `loader`, `prepare` and `noise` run "
                    "once per pack and read the original. Read `params` in `loader`, or move that code to `loss`."
                )
        return None


def _compute_checksums(trainer: Any, name: str) -> list[object]:
    """Return checksums of the tensors and arrays in attribute `name`, of which each trial has a copy."""
    nodes = object_graph.find_objects(
        {"self": object_graph.VariableScope({name: vars(trainer).get(name)})}, is_shared_data
    )
    arrays = (
        node.value for node in nodes if isinstance(node.value, torch.Tensor | np.ndarray) and not is_shared_data(node)
    )
    return [compute_checksum(array) for array in arrays]


def check_trial_isolation(
    dry_run: DryRun,
    first: TrialState,
    losses: list[float],
    peer_values: dict[str, Any],
    variables: StateSnapshot,
    notes: list[str],
) -> str | None:
    """Check that `losses` are reproduced in a pack with a trial of `peer_values`, and after a resume."""
    trial = dry_run.build_trial()
    trials = [trial]
    if any(weight.requires_grad for weight in set(trial.model.parameters()) & set(first.model.parameters())) or any(
        module.training and next(module.buffers(recurse=False), None) is not None and hasattr(module, "momentum")
        for module in set(trial.model.modules()) & set(first.model.modules())
    ):
        return "`model` gives every trial the same layers, which training changes. Build or deep-copy them in `model`."
    with suppress(DryRunError, ValueError):
        trials.append(dry_run.build_trial(dry_run.trainer.Params(**peer_values)))
    with _advance_counters(variables):
        try:
            repeated_loss = dry_run.train_epoch(trial, 1, dry_run.create_pack(trials))
        except DryRunError:
            repeated_loss = float("nan")
    if not is_close(repeated_loss, losses[0], dry_run.device):
        name = variables.find_first_assignment()
        return "the same configuration gave a different loss when retrained in a pack with other trials. " + (
            f"They all share {name}, which they modify. Store it on `self`, which is copied for each trial."
            if name
            else "Store mutable state on `self` or on the model, not in a global variable or in `prepare`, and "
            "seed any generator that you create."
        )
    resumed = dry_run.build_trial()
    try:
        checkpoints.resume_trial(resumed, checkpoints.serialize_last_checkpoint(trial))
    except checkpoints.ResumeError as cause:
        notes.append(f"An interrupted trial will restart from its first epoch. {cause}")
        return None
    del trial, trials
    if not is_close(dry_run.train_epoch(resumed, 2), losses[1], dry_run.device):
        return (
            "a trial that resumes from its checkpoint gets a different loss than an uninterrupted one. Store its "
            "state in attributes of `self`, the model or the optimizer, not in a closure or a library's object."
        )
    return None


@contextmanager
def _advance_counters(variables: StateSnapshot) -> Iterator[None]:
    assignments = variables.iterate_assignments()
    counters = [(holder.value, key, value) for holder, key, value in assignments if type(value) in (int, float)]
    for holder, key, value in counters:
        assign_member(holder, key, value + COUNTER_OFFSET)
    try:
        yield
    finally:
        for holder, key, value in counters:
            with suppress(IndexError):
                assign_member(holder, key, value)


def check_checkpoint_round_trip(dry_run: DryRun, trial: TrialState) -> str | None:
    """Check that `best.pt` loads without running code and reproduces the scores of `trial`."""
    context = dry_run.context
    try:
        checkpoint = torch.load(io.BytesIO(checkpoints.serialize_best_checkpoint(trial, {}, None)), weights_only=True)
        trainer = context.trainers.copy().value
        kept.restore_kept_values(trainer, checkpoint)
        # A custom `restore` must not load these weights into shared data that the real trials start from.
        vars(trainer)["model"] = lambda params: copy_weight_storage(get_methods(trainer).model(params))
        model = move_modules(trainer, get_methods(trainer).restore(checkpoint, dry_run.params), context.device)
        reloaded = dry_run.measure_model(trainer, model, dry_run.params, preparer=trainer)
    except pickle.UnpicklingError:
        return "`checkpoint` or the model's state_dict contains an object. Store only tensors and plain values."
    except Exception as error:
        return f"saving and reloading a checkpoint failed: {format_user_error(error)}"
    rows = dry_run.measure_model(trial.trainer, trial.model, dry_run.params)
    for name in {"dev_loss", context.objective.metric} & set(rows):
        expected, actual = mean(rows[name]), mean(reloaded[name])
        if expected == expected and not is_close(expected, actual, context.device):
            return (
                f"a reloaded checkpoint gets {name} {actual:.6g} where the trial got {expected:.6g}, so best.pt would "
                "not be the scored model. Create all scored state in `model`, or implement `checkpoint` and `restore`."
            )
    return None
