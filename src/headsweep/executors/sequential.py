"""Runs trials sequentially on a CPU, and draws the random numbers of their dropout masks once."""

from contextlib import nullcontext

from headsweep.executors.fused_adam import step_optimizer
from headsweep.executors.shared_draws import DropoutMaskCache
from headsweep.training.context import PreparedInputs, WorkerContext
from headsweep.training.executor import Executor, Trials
from headsweep.training.trial import TrialState


class SequentialExecutor(Executor):
    name = "one trial after another"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._mask_cache = DropoutMaskCache()

    def step(
        self, trials: Trials, inputs: PreparedInputs | None, position: int, skipped: set[TrialState]
    ) -> list[TrialState]:
        with self._mask_cache.patch_kernel() if len(trials) > 1 else nullcontext():
            return super().step(trials, inputs, position, skipped)

    def _run_update(self, trial: TrialState) -> None:
        trial.call_before_step()
        step_optimizer(trial.optimizer)
