"""Rejects a trainer whose scores would not be comparable, and selects the fastest correct executor."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from headsweep.core.errors import InputError
from headsweep.core.outcomes import Failed, Outcome
from headsweep.executors.stack_executor import StackExecutor
from headsweep.state.access_tracking import track_attribute_reads, track_parameter_reads
from headsweep.state.clone import snapshot_globals
from headsweep.state.snapshot import StateSnapshot
from headsweep.trainer.base import is_overridden
from headsweep.training import scoring
from headsweep.training.context import WorkerContext
from headsweep.training.executor import Executor
from headsweep.training.protocol import DryRunInputs
from headsweep.training.trial import TrialState
from headsweep.validation.checks import losses, parameters, scheduler, state, workers
from headsweep.validation.dry_run import DryRun, DryRunError
from headsweep.validation.executor_selection import is_launch_bound, select_executor

MAX_FAILURE_COUNT = 12


@dataclass
class ValidationResult:
    executor: type[Executor] = Executor
    fallback_reason: str | None = None
    """The reason why no faster executor applies."""
    pack_key: set[str] = field(default_factory=set)
    """The parameters, besides the batch size, whose values must be equal for all trials of a pack."""
    notes: list[str] = field(default_factory=list)
    shared_reads: set[str] = field(default_factory=set)
    """The names of the trainer attributes that `loader`, `prepare`, `noise` or a dataset reads."""
    is_launch_bound: bool = False

    @property
    def uses_stacks(self) -> bool:
        return self.executor is StackExecutor

    def describe_executor(self) -> str:
        return self.executor.name + (f", because {self.fallback_reason}" if self.fallback_reason else "")


@dataclass
class DryRunResult:
    """A trial after a dry run with the reference executor, and its observed behavior."""

    dry_run: DryRun
    trial: TrialState
    losses: list[float]
    trained_weights: set[Tensor]
    """The weights that got a gradient."""
    accessed_names: set[str]
    """The names of the parameters that were read."""
    loader_reads: set[str]
    shared_reads: set[str]
    """The names of the trainer attributes that `loader`, `prepare`, `noise` or a dataset read."""
    variables: StateSnapshot
    """A snapshot of the user's global variables, taken at the end of the first epoch."""


def validate_trainer(context: WorkerContext, dry_run_inputs: DryRunInputs) -> ValidationResult:
    """Validate the trainer and select its executor. Raise InputError if a check fails."""
    notes: list[str] = []
    if (result := perform_dry_run(context, dry_run_inputs, notes)) is None:
        return ValidationResult(fallback_reason="no configuration completed the dry run", notes=notes)
    dry_run, trial = result.dry_run, result.trial
    pack_key = result.loader_reads | _find_single_trial_reads(dry_run)
    other_values = next(
        (values for values in dry_run_inputs.configurations if values != dry_run.values), dry_run.values
    )
    peer_values = other_values | {name: dry_run.values[name] for name in pack_key}
    check_isolation = partial(state.check_trial_isolation, dry_run, trial, result.losses, peer_values, result.variables)
    read_names = result.accessed_names | pack_key
    checks: list[tuple[str, Callable[[], str | None]]] = [
        ("gradients", partial(state.check_gradients, trial, result.trained_weights)),
        ("shared_state", partial(state.check_shared_iterators, dry_run)),
        ("shared_state", lambda: state.SharedAttributeChecker(context, result.shared_reads).check_trial(trial)),
        ("shared_state", partial(check_isolation, notes)),
        ("loss_scale", partial(losses.check_loss_scale, dry_run, trial)),
        ("workers", partial(workers.check_worker_state, dry_run)),
        ("workers", partial(workers.check_initial_sharding, dry_run)),
        ("unread_parameters", partial(parameters.check_unread_parameters, dry_run, dry_run_inputs, read_names)),
        ("checkpoint", partial(state.check_checkpoint_round_trip, dry_run, trial)),
    ]
    if "dev_loss" in context.objective.metric_names:
        checks.append(("dev_loss", partial(losses.check_dev_loss, dry_run, trial, dry_run_inputs.swept)))
    for name, check in checks:
        cause = None
        if name not in dry_run_inputs.skipped:
            # The trainer need not support a check's atypical batches, so a check that raises is skipped.
            with suppress(Exception):
                cause = check()
        if cause:
            raise InputError(f"trainer: {cause}\nTo skip this check, add `skip_checks: [{name}]` to the sweep file.")
    scheduler.require_scheduler_interval(dry_run, dry_run_inputs)
    executor, fallback_reason = select_executor(dry_run, trial, result.losses, result.variables.find_first_assignment())
    is_small = is_launch_bound(dry_run, trial, executor)
    return ValidationResult(executor, fallback_reason, pack_key, notes, result.shared_reads, is_small)


def perform_dry_run(context: WorkerContext, dry_run_inputs: DryRunInputs, notes: list[str]) -> DryRunResult | None:
    """Return the result of the first configuration whose dry run succeeds. Raise InputError only if all fail."""
    failures: list[Outcome] = []
    for values in dry_run_inputs.configurations[:MAX_FAILURE_COUNT]:
        for is_small in (True, False):  # Some code needs full batches, and some metrics need all dev data.
            try:
                result = _run_first_trial(context, values, is_small)
            except DryRunError as error:
                failure = error.outcome
                continue
            if failed := [outcome for outcome in failures if isinstance(outcome, Failed)]:
                notes.append(f"Some configurations fail: {failed[0].summary}")
            return result
        failures.append(failure)
    if (
        failures
        and all(isinstance(outcome, Failed) for outcome in failures)
        and "first_step" not in dry_run_inputs.skipped
    ):
        raise InputError(f"trainer: its first steps fail. {failures[0].cause}")
    return None


def _run_first_trial(context: WorkerContext, values: dict[str, Any], is_small: bool) -> DryRunResult:
    accessed_names, loader_reads, shared_reads = set[str](), set[str](), set[str]()
    with track_attribute_reads(context.trainer, shared_reads.add):
        dry_run = DryRun(context, values, is_small, loader_reads.add)
        trial = dry_run.build_trial(track_parameter_reads(dry_run.params, accessed_names.add))
        trained_weights: set[Tensor] = set()
        update = trial.update_weights

        def record_trained_weights(*_: Any) -> None:
            trained_weights.update(weight for weight in trial.weights if weight.grad is not None)

        def record_weights_and_update() -> None:
            record_trained_weights()  # `before_step` may create gradients, or clear them to skip a step.
            update()

        vars(trial)["update_weights"] = record_weights_and_update
        trial.optimizer.register_step_pre_hook(record_trained_weights)
        first_loss = dry_run.train_epoch(trial, 1)
        variables = snapshot_globals(type(trial.trainer))
        epoch_losses = [first_loss, dry_run.train_epoch(trial, 2)]
        dry_run.score_trial(trial)
    trial.params = dry_run.params
    return DryRunResult(
        dry_run, trial, epoch_losses, trained_weights, set(accessed_names), loader_reads, shared_reads, variables
    )


def _find_single_trial_reads(dry_run: DryRun) -> set[str]:
    """Return the parameters that `prepare` reads from one trial, as in `pack[0].noise`, and applies to all."""
    context, accessed_names = dry_run.context, [set[str](), set[str]()]
    if is_overridden(context.trainer, "prepare"):
        pack = [track_parameter_reads(dry_run.params, names.add) for names in accessed_names]
        with suppress(Exception), context.generators.use_state({}):
            dry_run.prepare_inputs(dry_run.sample_indices, pack)
            batch_index, batch = next(context.dev.iterate_dev_batches(dry_run.params, context.ranks))
            scoring.prepare_dev_batch(context.trainer, batch, batch_index, pack, context.device)
    return accessed_names[0] ^ accessed_names[1]
