"""A conditional transformer regressor, trained as a generative policy or forecaster."""

from headsweep_trainers.regressor.model import CondTransformerRegressor, GenCondRegressor
from headsweep_trainers.regressor.policy import Policy, load_policy

__all__ = ["CondTransformerRegressor", "GenCondRegressor", "Policy", "load_policy"]
