"""A pack's step on batches of one signature, as a CUDA graph that is verified against the eager step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from headsweep.executors.adam_pack import is_plain_adam
from headsweep.executors.branch_graph import Branch, BranchGraph
from headsweep.executors.comparison import are_close
from headsweep.executors.state_guard import TrialGuard
from headsweep.state.tensors import clone_batch, collect_tensors
from headsweep.trainer.base import is_overridden
from headsweep.trainer.schedules import FactorSchedule
from headsweep.training.context import PreparedInputs
from headsweep.training.trial import TrialState


class UncapturableError(Exception):
    """A replay would differ from the eager step. The message gives the reason."""


class CapturedStep:
    """Captures each trial's forward and backward pass, and its optimizer step if that is unmodified fused Adam."""

    def __init__(self, guards: dict[TrialState, TrialGuard], inputs: PreparedInputs) -> None:
        self.trials, self._guards = list(guards), list(guards.values())
        self._context = context = self.trials[0].context
        self._inputs: PreparedInputs = clone_batch(inputs)
        self._seeds: Sequence[int] = ()
        self._graph = BranchGraph(len(self.trials), context.device)
        self._gradients: list[list[Tensor | None]] = []
        """The tensors to which a replay writes each trial's gradients."""
        self.includes_update = context.ranks.size == 1 and all(map(_has_capturable_update, self.trials, self._guards))
        self._groups = [
            group for trial in self.trials if self.includes_update for group in trial.optimizer.param_groups
        ]
        self._learning_rates = torch.zeros(len(self._groups), device=context.device)

    def verify_replay(self, indices: Iterable[int], seeds: Sequence[int] = ()) -> bool:
        """Return whether a graph replay matches the eager step for the trials at `indices`.

        The first call captures the graph. Both runs use the latest inputs, and the trials' tensors are restored
        afterwards.
        """
        self._seeds = seeds or self._seeds
        branches: dict[int, Branch] = {index: partial(self._run_trial, self.trials[index]) for index in indices}
        with self._preserve_tensors():
            self._run_eagerly(branches)
            expected = [clone_batch(self._list_results(index)) for index in branches]
            if not self._gradients:
                with self._use_learning_rate_tensors():
                    self._graph.capture_branches(branches)
                self._gradients = [[weight.grad for weight in trial.weights] for trial in self.trials]
        with self._preserve_tensors():
            self._replay_graph()
            pairs = zip(expected, map(self._list_results, branches), strict=True)
            precision = self.trials[0].precision
            return all(are_close(*tensors, precision) for pair in pairs for tensors in zip(*pair, strict=True))

    def replay_step(self, inputs: PreparedInputs, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        with torch.no_grad():
            for target, source in zip(collect_tensors(self._inputs), collect_tensors(inputs), strict=True):
                target.copy_(source)
        self._replay_graph()

    def advance_rng_state(self, trial: TrialState) -> None:
        self._graph.advance_rng_state(self.trials.index(trial))

    def _replay_graph(self) -> None:
        if self._groups:
            self._learning_rates.copy_(torch.tensor([group["lr"] for group in self._groups]), non_blocking=True)
        self._graph.replay_branches(self._seeds)
        for trial, gradients in zip(self.trials, self._gradients, strict=True):
            for weight, gradient in zip(trial.weights, gradients, strict=True):
                if weight.grad is not gradient:
                    weight.grad = gradient

    def _run_trial(self, trial: TrialState) -> None:
        with trial.track_execution():
            batch = clone_batch(self._inputs.get_batch(trial.trial.replicate))
            trial.accumulate_loss(trial.compute_gradients(batch, self._inputs.size))
            if self.includes_update:
                trial.optimizer.step()

    def _run_eagerly(self, branches: dict[int, Branch]) -> None:
        rng_state = self._context.generators.get_states()
        with self._context.generators.preserve_states():
            self._graph.run_branches_eagerly(branches, self._seeds)
            if self._context.generators.get_states() != rng_state:
                raise UncapturableError("it draws random numbers on the host")

    def _list_results(self, index: int) -> list[list[Tensor | None]]:
        """Return the result tensors of the trial at `index`, in lists that are compared separately.

        The first list contains the gradients. Each later list contains one tensor that the step may write.
        """
        gradients = [weight.grad for weight in self.trials[index].weights]
        return [gradients, *(list[Tensor | None]([tensor]) for tensor in self._list_writable_tensors(index))]

    def _list_writable_tensors(self, index: int) -> list[Tensor]:
        trial = self.trials[index]
        optimizer_state = collect_tensors(list(trial.optimizer.state.values())) if self.includes_update else []
        tensors = [*self._guards[index].tensors, *trial.weights, *optimizer_state, trial.term_count, *trial.loss_totals]
        # A tensor with a zero stride is read-only.
        return [tensor for tensor in dict.fromkeys(tensors) if 0 not in tensor.stride()]

    @contextmanager
    def _preserve_tensors(self) -> Iterator[None]:
        tensors = [tensor.data for index in range(len(self.trials)) for tensor in self._list_writable_tensors(index)]
        previous_values = [tensor.clone() for tensor in tensors]
        try:
            yield
        finally:
            torch._foreach_copy_(tensors, previous_values)

    @contextmanager
    def _use_learning_rate_tensors(self) -> Iterator[None]:
        """Make the optimizers read their learning rates from device tensors, which are updated before each replay."""
        previous_settings = [{key: group[key] for key in ("lr", "capturable")} for group in self._groups]
        for group, learning_rate in zip(self._groups, self._learning_rates, strict=True):
            group.update(lr=learning_rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(self._groups, previous_settings, strict=True):
                group.update(settings)


def runs_user_code_between_steps(trial: TrialState, guard: TrialGuard) -> bool:
    methods = ("before_step", "after_step", "scheduler", "schedule")
    has_overrides = any(is_overridden(trial.trainer, name) for name in methods)
    return has_overrides or guard.reads_optimizer or not is_plain_adam(trial.optimizer)


def _has_capturable_update(trial: TrialState, guard: TrialGuard) -> bool:
    """Return whether the optimizer step of `trial` can be captured, which requires constant settings except `lr`.

    Only a FactorSchedule is accepted, because other schedulers may also change `betas`.
    """
    is_fused = all(group.get("fused") and isinstance(group["lr"], float) for group in trial.optimizer.param_groups)
    has_user_code = is_overridden(trial.trainer, "before_step") or guard.reads_optimizer
    is_plain = is_plain_adam(trial.optimizer) and isinstance(trial.scheduler, FactorSchedule | None)
    has_state = all(trial.optimizer.state.get(weight) for weight in trial.weights if weight.grad is not None)
    return is_plain and is_fused and has_state and not has_user_code
