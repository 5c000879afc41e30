"""Selects the fastest executor that matches the reference executor on a few training steps."""

from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from headsweep.executors.channels_last import ChannelsLastExecutor
from headsweep.executors.graph_executor import CudaGraphExecutor
from headsweep.executors.sequential import SequentialExecutor
from headsweep.executors.stack_executor import MAX_STEP_FLOPS, StackExecutor
from headsweep.executors.threaded import ThreadedExecutor
from headsweep.training.executor import Executor
from headsweep.training.flops import count_flops
from headsweep.training.trial import TrialState
from headsweep.validation.dry_run import DryRun, DryRunError, is_close


def select_executor(
    dry_run: DryRun, trial: TrialState, losses: list[float], shared_variable: str | None
) -> tuple[type[Executor], str | None]:
    """Return the executor class, and the reason why no faster one applies.

    `losses` are from two reference epochs of `trial`. `shared_variable` names a global variable that `trial` changed.
    """
    on_cpu = dry_run.device.type == "cpu"
    if shared_variable:
        return SequentialExecutor if on_cpu else Executor, f"its trials share {shared_variable}"
    fallback_reason = None
    for executor in _iterate_executors(dry_run, trial):
        if not (cause := _find_fallback_reason(executor, dry_run, losses)):
            return executor, fallback_reason
        fallback_reason = fallback_reason or cause
    return SequentialExecutor if on_cpu else Executor, fallback_reason


def is_launch_bound(dry_run: DryRun, trial: TrialState, executor: type[Executor]) -> bool:
    """Return whether a GPU would mostly wait for Python to launch the kernels of `trial`."""
    launches_each_kernel = executor not in (StackExecutor, CudaGraphExecutor)
    return launches_each_kernel and _estimate_step_flops(dry_run, trial) < MAX_STEP_FLOPS["cuda"]


def _iterate_executors(dry_run: DryRun, trial: TrialState) -> Iterator[type[Executor]]:
    """Yield the candidates, fastest first. A small step is mostly Python overhead, so threads would be GIL-bound."""
    is_small = _estimate_step_flops(dry_run, trial) < MAX_STEP_FLOPS[dry_run.device.type]
    if is_small and not trial.uses_pieces:
        yield StackExecutor
    if dry_run.device.type == "cuda":
        yield CudaGraphExecutor
        return
    if not trial.trainer.draws_random or (dry_run.original_context.hardware.threads > 1 and not is_small):
        yield ThreadedExecutor
    if any(isinstance(module, nn.Conv2d) for module in trial.model.modules()):
        yield ChannelsLastExecutor


def _find_fallback_reason(executor_class: type[Executor], dry_run: DryRun, losses: list[float]) -> str | None:
    """Return why two trials under `executor_class` do not reproduce the reference `losses`, or None."""
    executor = executor_class(dry_run.context)
    try:
        trials = [dry_run.build_trial(), dry_run.build_trial()]
    except DryRunError as error:
        return error.outcome.summary
    pack = dry_run.create_pack(trials, executor)
    # Graphs and stacks need a warm-up epoch.
    epoch_count = 2 if executor_class in (CudaGraphExecutor, StackExecutor) else 1
    for epoch, expected in enumerate(losses[:epoch_count], 1):
        actual_losses = pack.train_epoch(epoch)
        if failure := trials[0].failure or trials[1].failure:
            return failure.summary
        if not all(is_close(loss, expected, dry_run.device) for loss in actual_losses.values()):
            return f"its loss differs with {executor_class.name}"
    return executor.fallback_reason


def _estimate_step_flops(dry_run: DryRun, trial: TrialState) -> float:
    """Estimate the FLOPs of a forward pass on a full batch."""
    with count_flops() as counter, suppress(Exception):
        dry_run.compute_loss(trial, dry_run.sample_indices, training=True)
    return counter.get_total_flops() * len(dry_run.examples) / len(dry_run.sample_indices)
