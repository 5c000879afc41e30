"""`UncertaintyHead` and its losses. Latents have shape (B, C, T, H, W), and per-token maps (B, 1, T, H, W)."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headsweep.toolkit import read_checkpoint_of

MIN_SIGMA = 1e-6


class UncertaintyHead(nn.Module):
    def __init__(
        self, in_channels: int, hidden: int = 64, um_min: float = -10.0, um_max: float = 10.0, use_sigma: bool = False
    ) -> None:
        """Build the head. With `use_sigma`, ln sigma^2 is added to the output, and ln sigma is a hidden layer input."""
        super().__init__()
        self.um_min, self.um_max, self.use_sigma = um_min, um_max, use_sigma
        output_layer = nn.Conv3d(hidden, 1, 1)
        for weight in output_layer.parameters():
            nn.init.zeros_(weight)
        self.net: Any = nn.Sequential(nn.Conv3d(in_channels, hidden, 1), nn.SiLU(), output_layer)
        self.from_sigma = nn.Linear(1, hidden, bias=False) if use_sigma else None

    def forward(self, x0_pred: Tensor, sigma: Tensor | float | None = None) -> Tensor:
        """Return log-variances. Detach `x0_pred` to stop gradients to the denoiser. `sigma` is a scalar or (B,)."""
        sigma = None if sigma is None else torch.as_tensor(sigma, device=x0_pred.device).reshape(-1, 1, 1, 1)
        return self.predict_tokens(x0_pred.movedim(1, -1), sigma).unsqueeze(1)

    def predict_from_channels(self, x: Tensor) -> Tensor:
        """Run the head on `x`, which is `x0_pred` with sigma as an extra last channel if `use_sigma` is set."""
        return self.predict_tokens(x[:, :-1].movedim(1, -1), x[:, -1]).unsqueeze(1) if self.use_sigma else self(x)

    def predict_tokens(self, x: Tensor, sigma: Tensor | None = None) -> Tensor:
        """Return one log-variance per token of `x`, which has shape (..., C).

        The 1x1x1 convolutions are computed with `F.linear`, which is much faster than `nn.Conv3d`.
        """
        input_layer, activation, output_layer = self.net
        hidden, offset = F.linear(x.float(), input_layer.weight.flatten(1), input_layer.bias), output_layer.bias
        if self.from_sigma:
            if sigma is None:
                raise ValueError("`sigma` is required, because the head was trained with use_sigma.")
            log_sigma = sigma.float().clamp(min=MIN_SIGMA).log()
            hidden, offset = hidden + self.from_sigma(log_sigma[..., None]), offset + 2 * log_sigma
        um = F.linear(activation(hidden), output_layer.weight.flatten(1))[..., 0] + offset
        return um.clamp(self.um_min, self.um_max)


def recover_x0_flow_match(noisy_target: Tensor, v_pred: Tensor, sigma: Tensor | float) -> Tensor:
    """Return x0, given x_t = (1 - sigma) * x0 + sigma * noise and v = noise - x0. `sigma` is a scalar or (B,)."""
    sigma = torch.as_tensor(sigma, device=v_pred.device)
    return noisy_target - (sigma.view(-1, *[1] * (v_pred.ndim - 1)) if sigma.ndim == 1 else sigma) * v_pred


def per_token_mse_map(x0_pred: Tensor, x0_target: Tensor) -> Tensor:
    return (x0_pred.float() - x0_target.float()).square().mean(1, keepdim=True)


def compute_token_nll(um: Tensor, mse: Tensor) -> Tensor:
    return torch.addcmul(um, (-um).exp(), mse)


def retrieval_uncertainty_loss(um: Tensor, mse_map: Tensor, detach_mse: bool = True) -> Tensor:
    """Return the mean per-token negative log-likelihood, which is minimal where `um` equals ln E[`mse_map`]."""
    return compute_token_nll(um, mse_map.detach() if detach_mse else mse_map).mean()


def reweighted_loss(token_loss: Tensor, um: Tensor) -> Tensor:
    """Return the mean of `token_loss` weighted by exp(-um). The weights are detached and have a mean of 1."""
    weights = (-um.detach().float()).exp()
    return (token_loss * weights / weights.mean()).mean()


def sample_sigma(count: int, shift: float = 1.0, generator: torch.Generator | None = None) -> Tensor:
    u = torch.rand(count, generator=generator)
    return shift * u / (1 + (shift - 1) * u)


def from_checkpoint(checkpoint: dict[str, Any]) -> UncertaintyHead:
    head = UncertaintyHead(**checkpoint["arguments"])
    head.load_state_dict(checkpoint["head"])
    return head.eval()


def load_head(path: str | os.PathLike[str]) -> UncertaintyHead:
    """Load the head from a sweep's `best.pt`, in eval mode."""
    return from_checkpoint(read_checkpoint_of("uncertainty", path, {"arguments", "head"}))
