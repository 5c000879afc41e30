"""AUROC and AUPRC from per-score label counts. The counts are additive, which allows a bootstrap over scenes."""

from torch import Tensor


def count_labels_by_score(score: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive and negative counts at each distinct `score`, in descending order of score."""
    sorted_scores, order = score.sort(descending=True)
    ends = sorted_scores.unique_consecutive(return_counts=True)[1].cumsum(0)
    start = ends.new_zeros(1)
    positives = is_positive[order].cumsum(0)[ends - 1].diff(prepend=start)
    return positives.double(), (ends.diff(prepend=start) - positives).double()


def compute_auroc(positives: Tensor, negatives: Tensor) -> Tensor:
    """Return the AUROC, with ties counted as one half. The result is NaN if only one class is present."""
    positives_above = positives.cumsum(-1) - positives / 2
    return (negatives * positives_above).sum(-1) / (positives.sum(-1) * negatives.sum(-1))


def compute_auprc(positives: Tensor, negatives: Tensor) -> Tensor:
    """Return the average precision."""
    precision = positives.cumsum(-1) / (positives + negatives).cumsum(-1).clamp(min=1)
    return (positives * precision).sum(-1) / positives.sum(-1)
