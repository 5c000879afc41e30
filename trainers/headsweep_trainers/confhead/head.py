"""The `ConfHead` module and the functions that load it from a checkpoint."""

import math
import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from headsweep.toolkit import read_checkpoint_of


class ConfHead(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, in_channels: int, widths: Sequence[int] = (64, 64, 32), class_weight: float = 1.0) -> None:
        super().__init__()
        self.class_weight = class_weight
        self.register_buffer("mean", torch.zeros(in_channels, 1, 1))
        self.register_buffer("std", torch.ones(in_channels, 1, 1))
        sizes = [in_channels, *widths]
        layers = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(inplace=True)) for a, b in pairwise(sizes)]
        self.net = nn.Sequential(*(module for pair in layers for module in pair), nn.Conv2d(sizes[-1], 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, h, w) inputs to (B, 1, h, w) logits."""
        return self.net((x.to(self.mean.dtype) - self.mean) / self.std.masked_fill(self.std == 0, 1))

    def p_error(self, x: Tensor) -> Tensor:
        return self.calibrate(self(x)).sigmoid()

    def calibrate(self, logits: Tensor) -> Tensor:
        """Subtract ln `class_weight`, which is the offset that the class weight adds to the optimal logit."""
        return logits - math.log(self.class_weight)


def from_checkpoint(checkpoint: dict[str, Any]) -> ConfHead:
    head = ConfHead(checkpoint["in_channels"], checkpoint["widths"], float(checkpoint["pos_weight"] or 1))
    head.load_state_dict(checkpoint["head"])
    return head.eval()


def load_head(path: str | os.PathLike[str]) -> tuple[ConfHead, dict[str, Any], dict[str, Any]]:
    """Return the head in eval mode, its input and label settings, and the checkpoint's other fields."""
    checkpoint = read_checkpoint_of("confhead", path, {"head", "in_channels", "widths", "inputs", "pos_weight"})
    fields = {key: value for key, value in checkpoint.items() if key not in ("head", "inputs")}
    return from_checkpoint(checkpoint), checkpoint["inputs"], fields
