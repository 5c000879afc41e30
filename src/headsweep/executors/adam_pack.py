"""Adam's update for all trials of a stack, as a few operators on (trial_count, element_count) matrices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from headsweep.executors.comparison import are_close
from headsweep.executors.padding import copy_rows, get_padded_shape, stack_rows


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Return whether `optimizer.step` runs only Adam's update. PyTorch has no public API to list hooks."""
    hooks = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    hooks += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    # PyTorch's schedulers also wrap `step`, but their wrapper only records that it was called.
    scheduled_step = hasattr(optimizer.step, "_wrapped_by_lr_sched") and getattr(optimizer.step, "__wrapped__", None)
    is_wrapped = "step" in vars(optimizer) and scheduled_step is not type(optimizer).step
    return type(optimizer) in (Adam, AdamW) and not (any(hooks) or is_wrapped)


class AdamPack:
    """Stacked copies of the weights and Adam moments of one parameter group from each trial.

    `step` updates only the copies. `write_back_tensors` copies them to the trials' tensors.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], weights: list[list[Tensor]], states: list[list[Any]]) -> None:
        """Stack the tensors. `weights` and their optimizer `states` are indexed as [weight_index][trial_index]."""
        self._groups, self._step_tensors = groups, [state["step"] for column in states for state in column]
        moments = ([[state[key] for state in column] for column in states] for key in ("exp_avg", "exp_avg_sq"))
        self._originals = [weights, *moments]
        self._shapes = [torch.Size(get_padded_shape([weight.shape for weight in column])) for column in weights]
        self._matrices = [_concatenate_rows([stack_rows(column) for column in kind]) for kind in self._originals]
        self._initial_steps, self._step_count = [float(state["step"]) for state in states[0]], 0
        self.weights = self._split_matrix(self._matrices[0])
        """A (trial_count, ...) view for each weight."""

    def step(self, gradients: Sequence[Tensor]) -> None:
        self._step_count += 1
        (weight, first_moment, second_moment), gradient = self._matrices, _concatenate_rows(gradients)
        rows = list(map(self._compute_coefficients, self._groups, self._initial_steps))
        coefficients = torch.tensor(rows, dtype=weight.dtype).to(weight.device, non_blocking=True)
        sign, penalty, decay, first_rate, beta2, gain, step_size, epsilon = coefficients.T[:, :, None]
        if any(row[:2] != (1, 0) for row in rows):
            gradient.mul_(sign).addcmul_(weight, penalty)
        first_moment.lerp_(gradient, first_rate)
        # Squaring `gradient` before scaling it by `gain` could overflow.
        second_moment.mul_(beta2).addcmul_(gradient.mul_(gain), gradient)
        denominator = torch.sqrt(second_moment, out=gradient).add_(epsilon)
        weight.mul_(decay).addcdiv_(first_moment, denominator.div_(step_size))

    def _compute_coefficients(self, group: dict[str, Any], initial_step: float) -> tuple[float, ...]:
        step, rate, decay = initial_step + self._step_count, float(group["lr"]), group["weight_decay"]
        beta1, beta2 = map(float, group["betas"])
        penalty, factor = (0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1)
        correction = (1 - beta2**step) ** 0.5
        step_size = -rate * correction / (1 - beta1**step)
        sign, gain = 1 - 2 * group["maximize"], (1 - beta2) ** 0.5
        return sign, penalty, factor, 1 - beta1, beta2, gain, step_size, group["eps"] * correction

    def matches_originals(self) -> bool:
        pairs = zip(self._originals, map(self._split_matrix, self._matrices), strict=True)
        return all(are_close([stack_rows(column) for column in columns], views) for columns, views in pairs)

    def write_back_tensors(self) -> None:
        for columns, matrix in zip(self._originals, self._matrices, strict=True):
            for column, rows in zip(columns, self._split_matrix(matrix), strict=True):
                copy_rows(column, rows)
        torch._foreach_add_(self._step_tensors, self._step_count)

    def _split_matrix(self, matrix: Tensor) -> list[Tensor]:
        parts = matrix.split([shape.numel() for shape in self._shapes], 1)
        return [part.view(len(matrix), *shape) for part, shape in zip(parts, self._shapes, strict=True)]


def _concatenate_rows(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], 1)
