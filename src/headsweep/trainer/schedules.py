"""The default scheduler, which follows a trainer's `schedule`."""

import math
from collections.abc import Callable

import torch

from headsweep.core.errors import InputError


class FactorSchedule:
    """Sets the learning rate of each parameter group to its initial value times a factor.

    While the factor is constant, the learning rates are not written, so the user's code may set them.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, factor: Callable[[int], float]) -> None:
        self._optimizer, self._factor_at = optimizer, factor
        self._steps, self._factor = -1, 1.0
        self.step()

    def resume(self, steps: int) -> None:
        """Resume after `steps` steps. The learning rates are restored with the optimizer's state."""
        self._steps, self._factor = steps, float(self._factor_at(steps))

    def step(self) -> None:
        self._steps += 1
        previous_factor, self._factor = self._factor, float(self._factor_at(self._steps))
        for group in self._optimizer.param_groups:
            if (learning_rate := group.get("lr")) is None:
                continue
            if "peak_lr" not in group:
                group["peak_lr"] = float(learning_rate)
            elif self._factor == previous_factor:
                continue
            elif not isinstance(learning_rate, torch.Tensor) and not math.isclose(
                learning_rate, group["peak_lr"] * previous_factor, rel_tol=1e-6
            ):
                raise InputError(
                    "trainer: your code changed a learning rate that `schedule` also sets. Return your scheduler "
                    "from `scheduler(optimizer, params, steps)`, or return None from it to set the rate manually."
                )
            if isinstance(learning_rate, torch.Tensor):
                learning_rate.fill_(group["peak_lr"] * self._factor)
            else:
                group["lr"] = group["peak_lr"] * self._factor
