"""Rejects a scheduler that was written to step once per epoch but would be stepped after each batch."""

import warnings
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from headsweep.core.errors import InputError
from headsweep.trainer.base import is_overridden
from headsweep.training.protocol import DryRunInputs
from headsweep.training.trial import TrialState
from headsweep.validation.dry_run import DryRun

MAX_SIMULATED_STEP_COUNT = 5000
MIN_STEPS_PER_EPOCH = 3  # With fewer steps, stepping per batch and per epoch give similar schedules.
DECAYED_RATE_FRACTION = 0.8  # A learning rate below this fraction of its peak counts as decayed.
STALLED_RATE_FRACTION = 0.01  # Below this fraction of the peak learning rate, training has effectively stopped.


def require_scheduler_interval(dry_run: DryRun, dry_run_inputs: DryRunInputs) -> None:
    trainer, context = dry_run.trainer, dry_run.original_context
    if trainer.scheduler_interval not in (None, "step", "epoch"):
        raise InputError(f'trainer: scheduler_interval must be "step" or "epoch", not {trainer.scheduler_interval!r}.')
    if trainer.scheduler_interval or not is_overridden(trainer, "scheduler"):
        return
    trial = dry_run.build_trial()
    for values in dry_run_inputs.configurations:
        decay = None
        with suppress(Exception):  # A configuration that fails is reported by its own trial.
            params = trainer.Params(**values)
            step_count = sum(map(len, context.train.get_batch_sizes(params, context.seed)))
            decay = _detect_early_decay(trial, params, step_count)
        if decay:
            raise InputError(
                f"trainer: the scheduler appears to expect one step per epoch. Stepped after each batch, {decay}. "
                'Set `scheduler_interval = "epoch"` on the trainer, or "step" if that is intended.'
            )


def _detect_early_decay(trial: TrialState, params: Any, step_count: int) -> str | None:
    if step_count < MIN_STEPS_PER_EPOCH * params.epochs:
        return None
    length = min(step_count, MAX_SIMULATED_STEP_COUNT)
    # A schedule that depends on `step_count` is written per batch. Its first 20 learning rates usually reveal that
    # dependence, so they are compared before the full `length`.
    for count in (min(length, 20), length):
        rates = _simulate_learning_rates(trial, params, step_count, count)
        if rates != _simulate_learning_rates(trial, params, 2 * step_count, count):
            return None
    peak = 0.0
    for step, rate in enumerate(rates):
        peak = max(peak, rate)
        is_early = step <= params.epochs and rate < peak * min(DECAYED_RATE_FRACTION, 1 - 5 * step / step_count)
        threshold = STALLED_RATE_FRACTION * peak
        if is_early or (2 * step < step_count and rate < threshold and max(rates[step:]) < threshold):
            return f"it lowers the learning rate from {peak:.3g} to {rate:.3g} by step {step} of {step_count:,}"
    return None


def _simulate_learning_rates(trial: TrialState, params: Any, step_count: int, length: int) -> list[float]:
    optimizer = trial.methods.optimizer(trial.model, params)
    scheduler, rates = trial.methods.scheduler(optimizer, params, step_count), []
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the optimizer has not stepped.
        for _ in range(0 if scheduler is None or isinstance(scheduler, ReduceLROnPlateau) else length):
            rates.append(float(optimizer.param_groups[0]["lr"]))
            scheduler.step()
    return rates
