"""The training objectives. `add_noise` takes a `time` in [0, 1), and `sample` is deterministic given its noise."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Network = Callable[[Tensor, Tensor | float], Tensor]
DIFFUSION_STEPS = 100  # The number of DDPM steps. `FlowMatching` also multiplies `time` by this value.


class FlowMatching:
    """Flow matching on a linear path from noise at time 0 to data at time 1."""

    def add_noise(self, x0: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the noisy network input, the `opt_step` argument and the regression target."""
        return torch.lerp(noise, x0, time[:, None, None]), time * DIFFUSION_STEPS, x0 - noise

    def sample(self, network: Network, x: Tensor, step_count: int, low: Tensor, high: Tensor) -> Tensor:
        for step in range(step_count):
            x = x + network(x, step / step_count * DIFFUSION_STEPS) / step_count
        return x


_COSINES = torch.cos((torch.linspace(0, 1, DIFFUSION_STEPS + 1).double() + 0.008) / 1.008 * math.pi / 2) ** 2
_ALPHA_BAR = (_COSINES[1:] / _COSINES[:-1]).clamp(min=0.001).cumprod(0).float()
_get_alpha_bar = cache(_ALPHA_BAR.to)
"""Return `_ALPHA_BAR` on a device. The copy is cached, because CUDA graphs forbid host synchronisation."""


class Diffusion:
    """DDPM with cosine betas and noise prediction, sampled by DDIM."""

    def add_noise(self, x0: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        step = (time * DIFFUSION_STEPS).long().clamp(max=DIFFUSION_STEPS - 1)
        signal = _get_alpha_bar(x0.device)[step][:, None, None]
        return signal.sqrt() * x0 + (1 - signal).sqrt() * noise, step, noise

    def sample(self, network: Network, x: Tensor, step_count: int, low: Tensor, high: Tensor) -> Tensor:
        # Step `DIFFUSION_STEPS - 1` is skipped, because its `_ALPHA_BAR` is near 0, which makes `x0` unstable.
        schedule = torch.linspace(DIFFUSION_STEPS - 2, -1, min(step_count, DIFFUSION_STEPS - 1) + 1)
        times = schedule.round().long().tolist()[:-1]
        signals = _ALPHA_BAR[times].tolist()
        for step, signal, next_signal in zip(times, signals, [*signals[1:], 1.0], strict=True):
            x0 = ((x - math.sqrt(1 - signal) * network(x, step)) / math.sqrt(signal)).clamp(low, high)
            noise = (x - math.sqrt(signal) * x0) / math.sqrt(1 - signal)
            x = math.sqrt(next_signal) * x0 + math.sqrt(1 - next_signal) * noise
        return x


OBJECTIVES: dict[str, FlowMatching | Diffusion] = {"flow": FlowMatching(), "ddpm": Diffusion()}
