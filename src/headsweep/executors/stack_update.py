"""Applies a stack's gradients: as one batched Adam update if possible, or else with each trial's own optimizer."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headsweep.executors.adam_pack import AdamPack, is_plain_adam
from headsweep.executors.padding import copy_rows
from headsweep.executors.stack import Stack, StackResult
from headsweep.state.rng import TorchRngState, seed_global_generators, set_torch_rng_state
from headsweep.state.tensors import collect_tensors
from headsweep.trainer.base import is_overridden
from headsweep.trainer.schedules import FactorSchedule
from headsweep.training.executor import request_retry_on_failure
from headsweep.training.gradients import average_stacked_gradients
from headsweep.training.trial import TrialState


class StackUpdate:
    """Updates a stack's trials. After a batched update, their tensors are stale until `write_back_tensors` runs."""

    def __init__(self, trials: Sequence[TrialState], stack: Stack) -> None:
        self.trials, self._stack = trials, stack
        has_hooks = any(is_overridden(trials[0].trainer, name) for name in ("before_step", "after_step"))
        scheduler_types = {type(trial.scheduler) for trial in trials if trial.scheduler is not None}
        scheduler_modules = {cls.__module__ for cls in scheduler_types - {FactorSchedule}}
        self._allows_batching = not has_hooks and scheduler_modules <= {torch.optim.lr_scheduler.__name__}
        has_scheduler = any(
            is_overridden(trial.trainer, "scheduler") and trial.scheduler is not None for trial in trials
        )
        self._has_custom_schedule = is_overridden(trials[0].trainer, "schedule") or has_scheduler
        self.is_verified = False
        """Whether the batched update has matched `optimizer.step` in this epoch."""
        self.resident_tensors: dict[int, Tensor] | None = None
        self._packs: dict[AdamPack, list[int]] = {}
        """For each parameter group, the indices of its weights in `TrialState.weights`."""
        self._gradients: Sequence[Tensor | None] = []

    @property
    def runs_user_code(self) -> bool:
        return not self.is_verified or self._has_custom_schedule

    @torch.no_grad()
    def apply_result(self, result: StackResult, seed: int) -> None:
        """Update every trial. The outputs of `result` are the loss, its term count, and each gradient or None."""
        _, counts, *self._gradients = result.outputs
        if (ranks := self.trials[0].context.ranks).size > 1 and counts is not None:
            self._gradients = average_stacked_gradients(ranks, self._gradients, counts)
        if self.resident_tensors is None:
            self._stack.commit_writes(result.writes)
            self._assign_gradients()
            self._packs = self._create_packs() if self._allows_batching else {}
            if self._packs and self.is_verified:
                self._make_tensors_resident()
        else:  # A result may be a view of a weight.
            self.resident_tensors |= {slot: rows.clone() for slot, rows in result.writes.items()}
        for pack, indices in self._packs.items():
            pack.step([self._gradients[index] for index in indices])  # type: ignore[misc]
        if self._packs and not self.is_verified:
            for trial in self.trials:
                trial.optimizer.step()
            self.is_verified = self._allows_batching = all(pack.matches_originals() for pack in self._packs)
        self.is_verified &= bool(self._packs)
        self._finish_steps(seed, result.rng_states, is_updated=bool(self._packs))

    @torch.no_grad()
    def write_back_tensors(self) -> None:
        if (tensors := self.resident_tensors) is not None:
            self.resident_tensors = None
            self._stack.commit_writes({slot: tensors[slot] for slot in self._stack.written_slots})
            self._assign_gradients()
            for pack in self._packs:
                pack.write_back_tensors()

    def _finish_steps(self, seed: int, rng_states: list[TorchRngState], is_updated: bool) -> None:
        if is_updated and not self._has_custom_schedule:
            for trial in self.trials:
                try:
                    trial.step_scheduler()
                    trial.step_count += 1
                except Exception as error:
                    trial.record_failure(error)
            return
        generators = self.trials[0].context.generators
        bound_objects = self._list_bound_objects() if self.resident_tensors else []
        for trial, rng_state in zip(self.trials, rng_states, strict=True):
            with trial.capture_errors(), generators.use_state(trial.rng_state), torch.enable_grad():
                seed_global_generators(seed)
                # With several ranks, the update uses the RNG state from `seed`, which is equal on all ranks.
                if trial.context.ranks.size == 1:
                    set_torch_rng_state(rng_state)
                if not is_updated:
                    trial.update_weights()
                with _TensorAccessHook(self.write_back_tensors) if self.resident_tensors else nullcontext():
                    trial.finish_step()
            request_retry_on_failure(trial)
        if bound_objects and list(map(id, bound_objects)) != list(map(id, self._list_bound_objects())):
            self.write_back_tensors()

    def _list_bound_objects(self) -> list[Any]:
        """Return the optimizers' groups, weights and state tensors, which a schedule may add or replace."""
        groups = [group for trial in self.trials for group in trial.optimizer.param_groups]
        states = [state.values() for trial in self.trials for state in trial.optimizer.state.values()]
        return list(chain(groups, *(group["params"] for group in groups), *states))

    def _create_packs(self) -> dict[AdamPack, list[int]]:
        """Return an AdamPack for each parameter group, or an empty dict if the trials' updates cannot be batched."""
        first, *others = map(_list_updated_weights, self.trials)
        if not all(is_plain_adam(trial.optimizer) for trial in self.trials) or others != [first] * len(others):
            return {}
        packs, bound_tensors = {}, []
        for group_index, indices in first.items():
            groups = [trial.optimizer.param_groups[group_index] for trial in self.trials]
            weights = [[trial.weights[index] for trial in self.trials] for index in indices]
            states = [[trial.optimizer.state.get(trial.weights[index]) for trial in self.trials] for index in indices]
            if any(group["amsgrad"] for group in groups) or not all(
                map(_are_states_batchable, zip(*states, strict=True))
            ):
                return {}
            if None in map(self._stack.find_unwritten_slot, weights):
                return {}
            packs[AdamPack(groups, weights, states)] = indices
            bound_tensors += collect_tensors([states, [group["lr"] for group in groups]])
        return {} if self._stack.has_aliases(bound_tensors) else packs

    def _make_tensors_resident(self) -> None:
        views = {
            self._stack.find_unwritten_slot([trial.weights[index] for trial in self.trials]): view
            for pack, indices in self._packs.items()
            for index, view in zip(indices, pack.weights, strict=True)
        }
        self.resident_tensors = self._stack.gather_tensors(views)

    def _assign_gradients(self) -> None:
        for index, rows in enumerate(self._gradients):
            weights = [trial.weights[index] for trial in self.trials]
            for weight in weights:  # A gradient has the strides of its weight, which fused optimizers require.
                weight.grad = None if rows is None else torch.empty_like(weight)
            if rows is not None:
                copy_rows([weight.grad for weight in weights], rows)  # type: ignore[misc]


class _TensorAccessHook(TorchFunctionMode):
    """Calls `callback` before any function, method or property of a tensor runs."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") != "_set_grad_enabled":
            self._callback()
        return function(*args, **(kwargs or {}))


def _list_updated_weights(trial: TrialState) -> dict[int, list[int]]:
    """Map each parameter group's index to the indices in `trial.weights` of its weights that have a gradient."""
    indices = {id(weight): index for index, weight in enumerate(trial.weights) if weight.grad is not None}
    groups = ([indices[id(x)] for x in group["params"] if id(x) in indices] for group in trial.optimizer.param_groups)
    return {group_index: members for group_index, members in enumerate(groups) if members}


def _are_states_batchable(states: Sequence[Any]) -> bool:
    """Return whether the optimizer `states` of one group are in fp32, and have the same step count."""
    is_valid = all(x and isinstance(x["step"], Tensor) and x["exp_avg"].dtype == torch.float32 for x in states)
    return is_valid and len({float(state["step"]) for state in states}) == 1
