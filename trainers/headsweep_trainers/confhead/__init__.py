"""A head that predicts a frozen depth model's error probability for each cell of a grid."""

from headsweep_trainers.confhead.camera import p_error_map
from headsweep_trainers.confhead.head import ConfHead, load_head

__all__ = ["ConfHead", "load_head", "p_error_map"]
