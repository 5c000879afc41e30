"""A head that predicts each token's log-variance for a flow-matching model."""

from headsweep_trainers.uncertainty.clips import save_clips
from headsweep_trainers.uncertainty.head import (
    UncertaintyHead,
    load_head,
    per_token_mse_map,
    recover_x0_flow_match,
    retrieval_uncertainty_loss,
    reweighted_loss,
    sample_sigma,
)

__all__ = [
    "UncertaintyHead",
    "load_head",
    "per_token_mse_map",
    "recover_x0_flow_match",
    "retrieval_uncertainty_loss",
    "reweighted_loss",
    "sample_sigma",
    "save_clips",
]
