"""The probe's head, and the selection of the backbone outputs that it takes as input."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from headsweep import InputError

NUMERIC_OUTPUT_NAME = "numbers"
"""The feature name of the numeric input columns, which are used if `data.backbone` is not set."""


class Head(nn.Module):
    """Maps (B, width) features to logits, or to one standardised regression output."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int, widths: Sequence[int], outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        layers = [(nn.GELU(), nn.Dropout(dropout), nn.Linear(*sizes)) for sizes in pairwise([width, *widths, outputs])]
        self.net = nn.Sequential(*[module for layer in layers for module in layer][1:])

    def forward(self, features: Tensor) -> Tensor:
        return self.net((features - self.mean) / self.std)


def select_output_names(output_names: Collection[str], kind: str, layer: int, pooling: str) -> tuple[str, ...]:
    """Return the backbone output names for `layer` and `pooling`. The head input concatenates these outputs."""
    if kind == "numbers":
        if (layer, pooling) != (-1, "auto"):
            raise InputError(f"parameters.{'layer' if layer != -1 else 'pooling'}: requires data.backbone.")
        return (NUMERIC_OUTPUT_NAME,)
    layer_count = sum(name.endswith("/mean") for name in output_names)
    if not -layer_count <= layer < layer_count:
        raise InputError(f"parameters.layer: expected {-layer_count} to {layer_count - 1}, but got {layer}.")
    has_tokens = f"{layer % layer_count}/cls" in output_names
    if pooling == "auto":
        pooling = "cls" if kind == "image" and has_tokens else "mean"
    if pooling != "mean" and not has_tokens:
        raise InputError(
            f"parameters.pooling: {pooling!r} requires a class token, but layer {layer} has none. Use `mean`."
        )
    return tuple(f"{layer % layer_count}/{name}" for name in (("cls", "mean") if pooling == "both" else [pooling]))
