"""Predicts the duration of an epoch from a configuration's features."""

import numpy as np

RIDGE_PENALTY = 0.05


class DurationModel:
    """A ridge regression of the log duration, which is nearly linear in log sizes such as the width and batch size."""

    def __init__(self, feature_count: int) -> None:
        self._gram = np.diag([1e-9, *[RIDGE_PENALTY] * feature_count])
        self._moments = np.zeros(1 + feature_count)

    def record_duration(self, features: np.ndarray, seconds: float) -> None:
        row = np.append(1, features - 0.5)
        self._gram += np.outer(row, row)
        self._moments += row * np.log(seconds)

    def predict_seconds(self, features: np.ndarray) -> np.ndarray:
        intercept, *weights = np.linalg.solve(self._gram, self._moments)
        return np.exp(intercept + (features - 0.5) @ weights)
