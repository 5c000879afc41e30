"""Compares the tensors of a fast step with those of the reference step, allowing for summation order."""

from collections.abc import Sequence

import torch
from torch import Tensor

RELATIVE_TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2}
# A gradient whose exact value is 0 contains only rounding error, so `are_close` adds an absolute tolerance of
# NOISE_FRACTION * the relative tolerance * the largest expected norm.
NOISE_FRACTION = 0.1
ABSOLUTE_TOLERANCE = 1e-6


def are_close(expected: Sequence[Tensor | None], actual: Sequence[Tensor | None], precision: str = "fp32") -> bool:
    """Return whether each `actual` tensor is close to its `expected` tensor, relative to that tensor's norm."""
    norm_pairs, tolerance = [], RELATIVE_TOLERANCE[precision]
    for left, right in zip(expected, actual, strict=True):
        if left is None or right is None:
            if left is not right:
                return False
            continue
        if (left.shape, left.dtype, left.layout) != (right.shape, right.dtype, right.layout):
            return False
        left, right = (tensor.detach().to_dense() + 0.0 for tensor in (left, right))
        difference, norm = float((left - right).norm()), float(left.norm())
        if not difference + norm < torch.inf:
            is_finite = left.isfinite()
            if not torch.equal(is_finite, right.isfinite()):
                return False
            difference, norm = (float(tensor[is_finite].norm()) for tensor in (left - right, left))
        norm_pairs.append((difference, norm))
    floor = NOISE_FRACTION * tolerance * max((norm for _, norm in norm_pairs), default=0) + ABSOLUTE_TOLERANCE
    return all(difference <= tolerance * norm + floor for difference, norm in norm_pairs)
