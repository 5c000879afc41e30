"""Dropout with a per-model random generator, for training on CPUs.

PyTorch's CPU dropout takes nearly half of a small model's step, and its global generator prevents
trials from running concurrently. Until `set_seed` is called, these layers use the PyTorch implementation.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DropoutMaskGenerator:
    def __init__(self) -> None:
        self._generator, self._is_seeded = np.random.Generator(np.random.SFC64(0)), False

    def set_seed(self, seed: int) -> None:
        self._generator.bit_generator.state, self._is_seeded = np.random.SFC64(seed).state, True

    def is_enabled_for(self, x: Tensor) -> bool:
        return self._is_seeded and not x.is_cuda

    def apply_dropout(self, x: Tensor, p: float) -> Tensor:
        bits = self._generator.bit_generator.random_raw(x.numel() // 4 + 1)
        # Each element uses 16 random bits, which give sufficient resolution for `p`.
        random_values = bits.view(np.uint16)[: x.numel()]
        keep_mask = torch.from_numpy((random_values >= min(round(p * 65536), 65535)).view(np.uint8))
        return x * keep_mask.view(x.shape).to(x.dtype).mul_(1 / (1 - p))


class SeededDropout(nn.Dropout):
    masks: DropoutMaskGenerator

    def forward(self, input: Tensor) -> Tensor:
        uses_custom_masks = self.training and self.p > 0 and self.masks.is_enabled_for(input)
        return self.masks.apply_dropout(input, self.p) if uses_custom_masks else super().forward(input)


class SeededMultiheadAttention(nn.MultiheadAttention):
    masks: DropoutMaskGenerator

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        if not (self.training and self.dropout > 0 and self.masks.is_enabled_for(query)):
            return super().forward(query, key, value, *args, **options)
        # `q`, `k` and `v` have shape (B, heads, T, head_dim).
        q, k, v = (
            F.linear(x, weight, bias).unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for x, weight, bias in zip(
                (query, key, value), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True
            )
        )
        # `scores` is transposed and fp32, because a CPU softmax is up to 10x slower over a short last axis or in bf16.
        scores = (k @ q.mT).float() * self.head_dim**-0.5
        if options["attn_mask"] is not None:
            scores = scores + options["attn_mask"].mT
        attended = self.masks.apply_dropout(scores.softmax(-2).mT, self.dropout) @ v
        return self.out_proj(attended.transpose(1, 2).flatten(2)), None


def install_dropout(model: nn.Module) -> DropoutMaskGenerator:
    """Replace the dropout and attention classes in `model`, without changing any weight or `state_dict` key."""
    masks = DropoutMaskGenerator()
    module: Any
    for module in model.modules():
        if replacement_class := {nn.Dropout: SeededDropout, nn.MultiheadAttention: SeededMultiheadAttention}.get(
            type(module)
        ):
            module.__class__, module.masks = replacement_class, masks
    return masks
