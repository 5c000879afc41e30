"""A head trained on the features of a frozen pretrained model, or on numeric columns."""

from headsweep_trainers.probe.predictor import Probe, load_probe

__all__ = ["Probe", "load_probe"]
