"""The reference executor, which runs trials sequentially and is the base class of the other executors."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from headsweep.core.hashing import derive_seed
from headsweep.core.outcomes import Failed, FallbackRequest
from headsweep.state.rng import seed_global_generators
from headsweep.state.tensors import clone_batch
from headsweep.trainer.base import Rows
from headsweep.training import scoring
from headsweep.training.context import PreparedInputs, WorkerContext
from headsweep.training.gradients import average_gradients
from headsweep.training.trial import TrialState

Trials = Sequence[TrialState]
TrialFunction = Callable[[TrialState], None]
SeedFunction = Callable[[TrialState], int]


class Executor:
    """Runs trials sequentially, each with its own copy of the batch and its own RNG state."""

    name = "plain step"

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self.fallback_reason: str | None = None
        """The reason why some trials fell back to the reference executor."""

    def step(
        self, trials: Trials, inputs: PreparedInputs | None, position: int, skipped: set[TrialState]
    ) -> list[TrialState]:
        """Train all but the `skipped` trials on one batch. Return the trials that are healthy on every rank."""
        ranks, size = self._context.ranks, inputs.size if inputs else 0
        seed = cache(partial(self._derive_step_seed, position))

        def get_batch(trial: TrialState) -> Any:
            return self.copy_batch(inputs.get_batch(trial.trial.replicate)) if inputs and trial not in skipped else None

        def run_backward(trial: TrialState) -> None:
            self._run_backward(trial, get_batch(trial), size)

        def run_update(trial: TrialState) -> None:
            self._run_update(trial)
            trial.finish_step()

        def run_full_step(trial: TrialState) -> None:
            if trial.needs_closure:
                trial.step_with_closure(partial(get_batch, trial), size)
                trial.finish_step()
            else:
                run_backward(trial)
                run_update(trial)

        if ranks.size == 1:
            stepped = [trial for trial in trials if trial not in skipped]
            self.run_trials(run_full_step, stepped, inputs, lambda trial: seed(trial.trial.replicate, 0))
            return [trial for trial in trials if not trial.failure]
        self.run_trials(run_backward, trials, inputs, lambda trial: seed(trial.trial.replicate, ranks.rank))
        healthy_trials = average_gradients(ranks, trials)
        stepped = [trial for trial in healthy_trials if trial not in skipped]
        self.run_trials(run_update, stepped, None, lambda trial: seed(trial.trial.replicate, "update"))
        return healthy_trials

    def measure_trials(self, trials: Trials, batch: Any, size: int, seed: int) -> dict[TrialState, Rows]:
        """Return each trial's measurements on the dev `batch`, omitting the trials that fail."""
        rows: dict[TrialState, Rows] = {}
        get_batch = partial(self.copy_batch, batch)

        def measure_trial(trial: TrialState) -> None:
            rows[trial] = scoring.measure_batch(trial.trainer, trial.model, get_batch, size, trial.params)

        self.run_trials(measure_trial, trials, batch, lambda _: seed, training=False)
        return rows

    def run_trials(
        self, work: TrialFunction, trials: Trials, batch: Any, seed: SeedFunction, training: bool = True
    ) -> None:
        """Call `work` for each trial that has not failed. `work` must access `batch` only through `copy_batch`."""
        for trial in trials:
            if not trial.failure:
                with trial.capture_errors(), self._context.generators.use_state(trial.rng_state if training else {}):
                    seed_global_generators(seed(trial))
                    work(trial)

    def copy_batch(self, batch: Any) -> Any:
        return clone_batch(batch)

    def check_consistency(self, trials: Trials) -> None:
        """Run the expensive consistency checks once per logging interval."""

    def end_pass(self) -> None:
        """Run the checks that are due after the last training batch of an epoch."""

    def _derive_step_seed(self, position: int, replicate: int, stream: object) -> int:
        return derive_seed(self._context.seed, replicate, position, stream)

    def _run_backward(self, trial: TrialState, batch: Any, size: int) -> None:
        trial.accumulate_loss(trial.compute_gradients(batch, size))

    def _run_update(self, trial: TrialState) -> None:
        trial.update_weights()


def request_retry_on_failure(trial: TrialState) -> None:
    """Mark a failed `trial` for a retry with the reference executor, in case the executor caused the failure."""
    if isinstance(trial.failure, Failed):
        trial.failure = FallbackRequest(f"it raised {trial.failure.summary}")
