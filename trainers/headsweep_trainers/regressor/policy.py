"""The regressor with its normalisation and its sampler. Inputs and outputs are in the data's original units."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headsweep.toolkit import read_checkpoint_of
from headsweep_trainers.arrays import compute_mean_and_std
from headsweep_trainers.regressor.model import CondTransformerRegressor
from headsweep_trainers.regressor.objectives import OBJECTIVES


class Standardizer(nn.Module):
    """Standardises each (position, dimension) by train statistics, and records the standardised range."""

    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, length: int, dim: int) -> None:
        super().__init__()
        for name in ("mean", "std", "low", "high"):
            self.register_buffer(name, torch.ones(length, dim))

    def fit_statistics(self, values: Tensor) -> None:
        self.mean, self.std = (statistic.float() for statistic in compute_mean_and_std(values))
        self.low, self.high = self(values).aminmax(dim=0)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std


class Policy(nn.Module):
    anchors: Tensor | None

    def __init__(self, network: dict[str, Any], objective: str, sample_steps: int, anchors: list[int] | None) -> None:
        """Build the policy. `network` holds the keyword arguments of `CondTransformerRegressor`.

        If `anchors` is set, target dimension i is predicted relative to dimension `anchors[i]` of the last observation.
        """
        super().__init__()
        self.objective, self.sample_steps = objective, sample_steps
        self.net = CondTransformerRegressor(**network)
        self.observation_scale = Standardizer(self.net.cond_horizon, self.net.cond_dim)
        self.target_scale = Standardizer(self.net.in_horizon, self.net.in_dim)
        self.register_buffer("anchors", None if anchors is None else torch.tensor(anchors), persistent=False)

    def fit_standardizers(self, observations: Tensor, targets: Tensor) -> None:
        self.observation_scale.fit_statistics(self._build_condition(observations))
        self.target_scale.fit_statistics(targets - self._get_target_origin(observations))

    def compute_losses(self, observations: Tensor, targets: Tensor, noise: Tensor, time: Tensor) -> Tensor:
        """Return each window's mean squared error."""
        x0 = self.target_scale(targets - self._get_target_origin(observations))
        x, step, expected_output = OBJECTIVES[self.objective].add_noise(x0, noise, time)
        output = self.net(x, step, self.observation_scale(self._build_condition(observations)))
        return (output.float() - expected_output).square().mean((1, 2))

    @torch.no_grad()
    def sample(self, observations: Any, samples: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """Map (B, history, dim) `observations` to (B, samples, horizon, dim) trajectories. Axis B is optional."""
        observations = torch.as_tensor(observations, dtype=torch.float32, device=self.target_scale.mean.device)
        if observations.ndim not in (2, 3) or observations.shape[-2:] != self.observation_scale.mean.shape:
            expected_shape = tuple(self.observation_scale.mean.shape)
            raise ValueError(
                f"observations must have shape (..., *{expected_shape}), but got {tuple(observations.shape)}"
            )
        if observations.ndim == 2:
            return self.sample(observations[None], samples, generator)[0]
        noise = torch.randn(len(observations), samples, *self.target_scale.mean.shape, generator=generator)
        return self.denoise(observations, noise.to(observations.device))

    def denoise(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Return trajectories with the shape of `noise`, which is (B, samples, horizon, dim)."""
        scale = self.target_scale
        condition = self.observation_scale(self._build_condition(observations)).repeat_interleave(noise.shape[1], 0)
        network = partial(self.net, Z=condition)
        x = OBJECTIVES[self.objective].sample(network, noise.flatten(0, 1), self.sample_steps, scale.low, scale.high)
        return (x * scale.std + scale.mean).view_as(noise) + self._get_target_origin(observations)[:, None]

    def _get_target_origin(self, observations: Tensor) -> Tensor:
        """Return the origin of relative targets as (B, 1, dim), or zeros that broadcast to that shape."""
        if self.anchors is None:
            return observations.new_zeros(1, 1, 1)
        return observations[:, -1:].index_select(2, self.anchors)

    def _build_condition(self, observations: Tensor) -> Tensor:
        """Return the conditioning sequence for `observations`.

        If `anchors` is set, the last observation is subtracted from the earlier ones, which then encode displacement.
        """
        if self.anchors is None:
            return observations
        return torch.cat([observations[:, :-1] - observations[:, -1:], observations[:, -1:]], 1)


def from_checkpoint(checkpoint: dict[str, Any]) -> Policy:
    policy = Policy(**checkpoint["arguments"])
    policy.load_state_dict(checkpoint["policy"])
    return policy.eval()


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Load the policy from a sweep's `best.pt`, with its averaged weights, in eval mode."""
    return from_checkpoint(read_checkpoint_of("regressor", path, {"arguments", "policy"}))
