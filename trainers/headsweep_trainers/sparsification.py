"""Sparsification curves: the mean remaining error as the cells with the highest uncertainty are removed."""

import torch
from torch import Tensor

from headsweep.toolkit import Curves

STEP_COUNT = 50


def compute_curve(uncertainty: Tensor, error: Tensor) -> Tensor:
    """Return the (B, STEP_COUNT) sparsification curves for `uncertainty` and `error`, which have shape (B, N).

    `error` is NaN for an unlabelled cell, and the curve of a row with no labelled cell is NaN.
    Cells with equal `uncertainty` keep their original order, which is independent of `error`.
    """
    unlabelled = error.isnan()
    order = uncertainty.masked_fill(unlabelled, torch.inf).argsort(dim=1, stable=True)
    sums = error.gather(1, order).double().cumsum(1)
    count = (~unlabelled).sum(1, keepdim=True)
    remaining_counts = count - torch.arange(STEP_COUNT, device=error.device) * count // STEP_COUNT
    means = sums.gather(1, (remaining_counts - 1).clamp(min=0)) / remaining_counts
    return means.masked_fill(uncertainty.isnan().any(1, keepdim=True), torch.nan)


def compute_oracle_curve(error: Tensor) -> Tensor:
    return compute_curve(error.nan_to_num(), error)


def plot_curves(uncertainty: Tensor, error: Tensor, quantity: str) -> Curves:
    dropped_fractions = torch.arange(STEP_COUNT) / STEP_COUNT
    head_curve, oracle_curve = compute_curve(uncertainty, error).nanmean(0), compute_oracle_curve(error).nanmean(0)
    series = [
        ("head", dropped_fractions, head_curve),
        ("oracle", dropped_fractions, oracle_curve),
        ("random", dropped_fractions, head_curve[:1].expand(STEP_COUNT)),
    ]
    return Curves("Sparsification", "fraction of cells dropped", f"mean remaining {quantity}", series)
