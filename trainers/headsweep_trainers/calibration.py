"""Calibration error: the difference between predicted probabilities and observed frequencies."""

import torch
from torch import Tensor

CALIBRATION_BINS = 15


def compute_calibration_sums(probability: Tensor, is_positive: Tensor) -> Tensor:
    """Return a (3, `CALIBRATION_BINS`) tensor of each bin's sample count, probability sum and positive count."""
    bins = (probability.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    terms = (None, probability.double(), is_positive.double())
    return torch.stack([torch.bincount(bins, term, CALIBRATION_BINS).double() for term in terms])


def compute_ece(sums: Tensor) -> Tensor:
    counts, probabilities, positives = sums.unbind(-2)
    return (probabilities - positives).abs().sum(-1) / counts.sum(-1)
