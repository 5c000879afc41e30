"""Replays a pack's step as one CUDA graph. A small model's step is mostly launch overhead, which a replay avoids."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from headsweep.core.errors import describe_error
from headsweep.core.outcomes import FallbackRequest, OutOfMemory
from headsweep.executors.captured_step import CapturedStep, UncapturableError, runs_user_code_between_steps
from headsweep.executors.state_guard import TrialGuard, get_global_variables
from headsweep.state.snapshot import StateSnapshot
from headsweep.state.tensors import get_batch_signature
from headsweep.training.context import PreparedInputs, WorkerContext
from headsweep.training.executor import Executor, SeedFunction, TrialFunction, Trials
from headsweep.training.trial import TrialState

MAX_GRAPH_COUNT = 4  # Each graph has its own memory for activations.
# A nondeterministic kernel can change a ReLU's mask, so one failed comparison does not disable graphs.
MAX_ATTEMPT_COUNT = 3
# If the trials' Python state changes more often than this in one epoch, graphs are disabled until the next epoch.
MAX_STATE_CHANGE_COUNT = 4


@dataclass
class _GuardedPack:
    """The trials' Python state, and the graphs that are valid while it is unchanged."""

    guards: dict[TrialState, TrialGuard]
    global_variables: StateSnapshot
    runs_user_code: bool
    steps: dict[Hashable, CapturedStep] = field(default_factory=dict)
    seen_signatures: set[Hashable] = field(default_factory=set)
    """The signatures of the batches on which the reference step has run."""

    def has_changed(self) -> bool:
        return any(guard.has_changed() for guard in self.guards.values())


class CudaGraphExecutor(Executor):
    name = "one CUDA graph for each pack"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._pack: _GuardedPack | None = None
        self._replayed_step: CapturedStep | None = None
        """The graph that has run the current or the last step, or None after a reference step or dev scoring."""
        self._used_steps: dict[CapturedStep, None] = {}
        """The graphs that have run in the current epoch."""
        self._change_count = self._attempt_count = 0

    def step(
        self, trials: Trials, inputs: PreparedInputs | None, position: int, skipped: set[TrialState]
    ) -> list[TrialState]:
        is_enabled = self._attempt_count < MAX_ATTEMPT_COUNT and self._change_count <= MAX_STATE_CHANGE_COUNT
        captured = None
        if is_enabled and inputs is not None and not skipped and not any(trial.failure for trial in trials):
            rank = self._context.ranks.rank
            seeds = {x: self._derive_step_seed(position, x, rank) for x in {trial.trial.replicate for trial in trials}}
            trial_seeds = [seeds[trial.trial.replicate] for trial in trials]
            if captured := self._find_captured_step(trials, inputs, trial_seeds):
                captured.replay_step(inputs, trial_seeds)
                self._used_steps[captured], self.fallback_reason = None, None
        self._replayed_step = captured
        return super().step(trials, inputs, position, skipped)

    def run_trials(
        self, work: TrialFunction, trials: Trials, batch: Any, seed: SeedFunction, training: bool = True
    ) -> None:
        super().run_trials(work, trials, batch, seed, training)
        for trial in trials if self._pack and self._pack.steps else ():
            if isinstance(trial.failure, OutOfMemory):
                trial.failure = FallbackRequest("its graphs leave too little memory")

    def copy_batch(self, batch: Any) -> Any:
        return batch if self._replayed_step else super().copy_batch(batch)

    def end_pass(self) -> None:
        """Compare each graph with the eager step for one trial, and request a fallback if the results differ."""
        pack, steps = self._pack, self._used_steps
        self._replayed_step, self._used_steps, self._change_count = None, {}, 0
        if pack is None or pack.has_changed() or any(trial.failure for trial in pack.guards):
            return
        for captured in (captured for captured in steps if captured in pack.steps.values()):
            index = len(captured.trials[0].history) % len(captured.trials)
            if not any(self._verify_step(pack, captured, [index]) for _ in range(MAX_ATTEMPT_COUNT)):
                self._request_fallback(pack)

    def _run_backward(self, trial: TrialState, batch: Any, size: int) -> None:
        if self._replayed_step:
            self._replayed_step.advance_rng_state(trial)
        else:
            super()._run_backward(trial, batch, size)

    def _run_update(self, trial: TrialState) -> None:
        if not (self._replayed_step and self._replayed_step.includes_update):
            trial.update_weights()

    def _find_captured_step(self, trials: Trials, inputs: PreparedInputs, seeds: list[int]) -> CapturedStep | None:
        """Return the captured step for the signature of `inputs`, or None if there is none.

        A signature is captured only after a reference step on it has left the trials' Python state unchanged.
        """
        if (pack := self._get_current_pack(trials)) is None:
            return None
        if (signature := get_batch_signature(inputs)) in pack.steps:
            return pack.steps[signature]
        if signature not in pack.seen_signatures or len(pack.steps) >= MAX_GRAPH_COUNT:
            pack.seen_signatures.add(signature)
            return None
        if self._verify_step(pack, captured := CapturedStep(pack.guards, inputs), range(len(trials)), seeds):
            return pack.steps.setdefault(signature, captured)
        self._attempt_count += 1
        return None

    def _get_current_pack(self, trials: Trials) -> _GuardedPack | None:
        pack, variables = self._pack, get_global_variables(type(self._context.trainer))
        is_same_pack = pack and pack.global_variables is variables and list(pack.guards) == list(trials)
        if pack and is_same_pack and ((self._replayed_step and not pack.runs_user_code) or not pack.has_changed()):
            return pack
        if pack:
            self._change_count, self.fallback_reason = self._change_count + 1, "its attributes change between steps"
        guards = {trial: TrialGuard(trial) for trial in trials}
        runs_user_code = any(map(runs_user_code_between_steps, guards, guards.values()))
        self._pack = _GuardedPack(guards, variables, runs_user_code)
        for trial, guard in guards.items():
            if trial.needs_closure or trial.has_custom_zero_grad or guard.failure:
                self.fallback_reason = guard.failure or "its optimizer handles the gradients itself"
                self._pack, self._attempt_count = None, MAX_ATTEMPT_COUNT
        return self._pack

    def _verify_step(
        self, pack: _GuardedPack, captured: CapturedStep, indices: Iterable[int], seeds: Sequence[int] = ()
    ) -> bool:
        try:
            reason = None if captured.verify_replay(indices, seeds) else "its results differ in a CUDA graph"
        except UncapturableError as error:
            reason, self._attempt_count = str(error), MAX_ATTEMPT_COUNT
        except Exception as error:  # If the trial caused the error, its reference step raises the exception again.
            reason = f"in a CUDA graph it raised {describe_error(error).splitlines()[0]}"
            self._attempt_count = MAX_ATTEMPT_COUNT
        self.fallback_reason = reason
        if pack.has_changed() or pack.global_variables.find_first_assignment():
            # The side effects of the verification runs cannot be undone.
            self.fallback_reason = "it changes its attributes"
            self._request_fallback(pack)
        return self.fallback_reason is None

    def _request_fallback(self, pack: _GuardedPack) -> None:
        for trial in pack.guards:
            trial.failure = trial.failure or FallbackRequest(self.fallback_reason or "")
