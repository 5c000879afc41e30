"""Checks that the loss is scaled correctly and is comparable across trials."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from headsweep.state.access_tracking import Listener, track_parameter_reads
from headsweep.state.tensors import collect_tensors
from headsweep.trainer.base import mean
from headsweep.training.trial import TrialState
from headsweep.validation.dry_run import DryRun

LARGE_REPEAT_COUNT = 16


def check_loss_scale(dry_run: DryRun, trial: TrialState) -> str | None:
    """Check that repeating the examples of a batch leaves the loss per term unchanged."""
    indices = dry_run.sample_indices

    def compute_loss_ratio(repeat_count: int) -> float:
        repeated_total, term_count, _ = dry_run.compute_loss(trial, indices * repeat_count)
        return (repeated_total / term_count) / (total / count)

    total, count, _ = dry_run.compute_loss(trial, indices)
    if dry_run.examples.collate is None or 0 in (total, count) or 0.9 < (doubling_ratio := compute_loss_ratio(2)) < 1.9:
        return None
    if math.isclose(doubling_ratio, 2, rel_tol=0.01) and len(indices) > 2:
        return "`loss` returns a sum over the batch as if it were a mean. Return the mean, or a (sum, count) pair."
    is_halved = math.isclose(doubling_ratio, 0.5, rel_tol=0.01)
    # A stochastic loss needs more repetitions to reveal the error.
    if is_halved or 0.5 < compute_loss_ratio(LARGE_REPEAT_COUNT) * LARGE_REPEAT_COUNT < 2:
        return (
            "`loss` returns (a mean, a count), but the first of a pair must be a sum, or the loss is divided by the "
            'count twice. Return only the mean, or use reduction="sum".'
        )
    return None


def check_dev_loss(dry_run: DryRun, trial: TrialState, swept: dict[str, list[Any]]) -> str | None:
    """Check that no parameter in `swept` changes `dev_loss` for the same predictions.

    For a parameter that the trainer's `model` method reads, the model is rebuilt with each value, and the losses are
    compared only if the module outputs are equal.
    """
    accessed_names, model_reads = set[str](), set[str]()
    rebuilt_loss, rebuilt_outputs = _compute_loss_and_outputs(dry_run, trial, dry_run.params, model_reads.add)
    loss = _measure_dev_loss(dry_run, trial, track_parameter_reads(dry_run.params, accessed_names.add))
    for name, params in _generate_varied_params(dry_run, swept, accessed_names | model_reads):
        with suppress(Exception):  # A parameter value is skipped if computing its loss raises an exception.
            if name in model_reads:
                varied_loss, outputs = _compute_loss_and_outputs(dry_run, trial, params, set[str]().add)
                pairs = list(zip(outputs, rebuilt_outputs, strict=True))
                has_same_outputs = bool(pairs) and all(torch.equal(*pair) for pair in pairs)
                has_changed = has_same_outputs and _are_losses_different(varied_loss, rebuilt_loss)
            else:
                has_changed = _are_losses_different(_measure_dev_loss(dry_run, trial, params), loss)
            if has_changed:
                return (
                    f"dev_loss can't rank this sweep, because the loss of the same predictions differs when {name} "
                    "changes. Rank by a metric from `measure` that is independent of the swept parameters, or use "
                    "the parameter only `if model.training`."
                )
    return None


def _generate_varied_params(dry_run: DryRun, swept: dict[str, list[Any]], names: set[str]) -> Iterator[tuple[str, Any]]:
    for name, values in swept.items():
        for value in values if name in names else ():
            if value != dry_run.values[name]:
                try:
                    yield name, dry_run.trainer.Params(**dry_run.values | {name: value})
                except ValueError:  # The trainer rejects this combination.
                    continue


def _compute_loss_and_outputs(
    dry_run: DryRun, trained: TrialState, params: Any, on_access: Listener
) -> tuple[float, list[Tensor]]:
    """Return the dev loss and module outputs of a model built with `params` and the weights of `trained`."""
    trial, outputs = dry_run.build_trial(track_parameter_reads(params, on_access), only_model=True), list[Tensor]()

    def record_outputs(module: Any, inputs: Any, output: Any) -> None:
        # Scalar outputs are skipped, because they are losses and not predictions.
        outputs.extend(tensor.clone() for tensor in collect_tensors(output) if tensor.ndim)

    with torch.no_grad(), ExitStack() as hooks:
        for target_weight, weight in zip(trial.model.parameters(), trained.model.parameters(), strict=True):
            target_weight.copy_(weight.view(target_weight.shape))
        for module in trial.model.modules():
            if next(module.parameters(), None) is not None:
                hooks.enter_context(module.register_forward_hook(record_outputs))
        return _measure_dev_loss(dry_run, trial, params), outputs


def _measure_dev_loss(dry_run: DryRun, trial: TrialState, params: Any) -> float:
    return mean(dry_run.measure_model(trial.trainer, trial.model, params)["dev_loss"])


def _are_losses_different(left: float, right: float) -> bool:
    return abs(left - right) > 1e-6 * max(abs(left), abs(right))
