"""Detects whether a training bug of storage format 1 affects a trainer, which makes its old scores not comparable."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from headsweep.core.errors import InputError
from headsweep.data.custom_loader import CustomLoader
from headsweep.data.loading import open_data
from headsweep.data.splits import is_same_sample, sample_split
from headsweep.state.access_tracking import track_attribute_reads, track_parameter_reads
from headsweep.state.modes import find_frozen_submodules
from headsweep.state.object_graph import format_member_path, get_root_attribute
from headsweep.state.rng import preserve_global_rng_state
from headsweep.state.tensors import collect_tensors, get_tensor_versions
from headsweep.training.context import WorkerContext
from headsweep.training.protocol import DryRunInputs
from headsweep.training.trial import TrialState
from headsweep.validation.trainer_validation import DryRunResult, perform_dry_run

MAX_CONFIGURATION_COUNT = 5  # Several configurations are checked, because a bug may affect only some of them.


def find_format_1_bug(context: WorkerContext, dry_run_inputs: DryRunInputs, data: dict[str, Any]) -> str | None:
    """Return a description of the format 1 training bug that affected the trainer in `context`, or None."""
    with preserve_global_rng_state():
        trainer_class = type(context.trainer)
        if not is_same_sample(*(sample_split(*open_data(trainer_class, data, salt)) for salt in ("one", "other"))):
            return "each process generated a different random split"
        for values in dry_run_inputs.configurations[:MAX_CONFIGURATION_COUNT]:
            with suppress(InputError):
                if result := perform_dry_run(context, DryRunInputs([values]), []):
                    with suppress(Exception):  # The trainer need not support these atypical calls.
                        for bug in _find_bugs(result, set(dry_run_inputs.swept)):
                            return bug
    return None


def _find_bugs(result: DryRunResult, swept: set[str]) -> Iterator[str]:
    yield from _find_dry_run_bugs(result)
    yield from _find_extra_step_bugs(result, swept)
    if _is_loss_affected_by_decay(result):
        yield "weights with no gradient decayed"


def _find_dry_run_bugs(result: DryRunResult) -> Iterator[str]:
    trial, generators = result.trial, result.dry_run.original_context.generators
    if isinstance(result.dry_run.original_context.train, CustomLoader):
        yield "the dataset's set_epoch was never called"
    if _may_change_frozen_weights(trial):
        yield "a weight that was frozen or unfrozen during training got wrong gradients"
    if any("initial_lr" in group for group in trial.optimizer.param_groups):
        yield "the loop overwrote the learning rate of the trainer's scheduler"
    initial_states = generators.get_states()[1]
    result.dry_run.original_context.train.sample_examples(trial.params, True)
    if generators.get_states()[1] != initial_states or list(trial.rng_state.values()) != generators.initial_states:
        yield "all trials shared one random generator of the trainer or the dataset"
    for holder, key, value in trial.snapshot.iterate_assignments():
        if holder.path.startswith("model") and type(value) in (int, float):
            yield f"{format_member_path(holder, key)} was lost whenever a trial was interrupted"
    for _, part, _ in find_frozen_submodules(trial.model):
        if any(getattr(module, "track_running_stats", False) or _has_dropout(module) for module in part.modules()):
            yield "a frozen module in eval mode was set to train mode"


def _find_extra_step_bugs(result: DryRunResult, swept: set[str]) -> Iterator[str]:
    dry_run, trial = result.dry_run, result.trial
    paths = {format_member_path(holder, key) for holder, key, _ in trial.initial_snapshot.iterate_assignments()}
    paths |= {node.path for node in trial.snapshot.find_overwritten_nodes()}
    changed = {get_root_attribute(path) for path in paths if path.startswith("self.")}
    batch, accessed_names = dry_run.prepare_inputs(dry_run.sample_indices, [trial.params]).get_batch(0), set[str]()
    batch_versions = get_tensor_versions(collect_tensors(batch))
    for weight in trial.weights:
        weight.grad = torch.zeros_like(weight)
    with track_attribute_reads(trial.trainer, accessed_names.add):
        for piece in trial.methods.pieces(batch):
            trial.methods.loss(trial.model, piece, trial.params)
        zeroed = any(weight.grad is None for weight in trial.weights)
        with torch.no_grad():
            trial.methods.after_step(trial.model, trial.params, trial.step_count)
        trial.methods.schedule(trial.params, 0, trial.step_count)
        dry_run.measure_model(trial.trainer, trial.model, trial.params)
    for name in sorted(accessed_names & changed):
        if not _is_constant_attribute(result, name, swept):
            yield f"all trials shared self.{name}, which each of them sets"
    if get_tensor_versions(collect_tensors(batch)) != batch_versions:
        yield "a trial's in-place changes to its batch affected the other trials"
    if zeroed:
        yield "a zero_grad() in `loss` multiplied the gradients by the batch size"


def _is_constant_attribute(result: DryRunResult, name: str, swept: set[str]) -> bool:
    """Return whether the trainer attribute `name` is equal in all trials, such as a stateless loss module."""
    dry_run, value = result.dry_run, getattr(result.trial.trainer, name)
    if not isinstance(value, nn.Module | int | float | str) or (isinstance(value, nn.Module) and value.state_dict()):
        return False
    accessed_names: set[str] = set()
    rebuilt_trial = dry_run.build_trial(track_parameter_reads(dry_run.params, accessed_names.add), only_model=True)
    rebuilt_value = getattr(rebuilt_trial.trainer, name, None)
    return not accessed_names & swept and repr(rebuilt_value) == repr(value)


def _may_change_frozen_weights(trial: TrialState) -> bool:
    """Return whether `after_step` freezes or unfreezes weights at any step, by inspecting its bytecode."""
    instructions = dis.get_instructions(trial.methods.after_step)
    names = {instruction.argval for instruction in instructions if isinstance(instruction.argval, str)}
    return any("freeze" in name or name in ("requires_grad", "requires_grad_", "add_param_group") for name in names)


def _has_dropout(module: nn.Module) -> bool:
    return any(isinstance(rate := getattr(module, name, 0), float) and rate > 0 for name in ("p", "dropout"))


def _is_loss_affected_by_decay(result: DryRunResult) -> bool:
    """Return whether the loss depends on a weight that has weight decay but received no gradient."""
    dry_run, trial = result.dry_run, result.trial
    groups = [group for group in trial.optimizer.param_groups if group.get("weight_decay")]
    decaying = [weight for group in groups for weight in group["params"]]
    unused_weights = [weight for weight in decaying if weight.requires_grad and weight not in result.trained_weights]
    initial_loss = dry_run.compute_loss(trial, dry_run.sample_indices)[0]
    with torch.no_grad():
        for weight in unused_weights:
            weight.mul_(0.5)
    return bool(unused_weights) and dry_run.compute_loss(trial, dry_run.sample_indices)[0] != initial_loss
