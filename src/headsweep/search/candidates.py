"""Samples the candidate points of `bayes`, and selects among them by their lower confidence bounds."""

from collections.abc import Sequence

import numpy as np

from headsweep.search.learning_curves import LearningCurveModel, compute_lower_bounds
from headsweep.search.pareto import compute_front_gaps

# The mean number of parameters resampled per local candidate. Half of the new values are clipped to a range bound.
MEAN_RESAMPLED_PARAMETERS = 1.0
PENDING_BETA = 4  # A pending point joins the Pareto front at this many standard deviations below its mean.


def sample_local_points(centers: Sequence[np.ndarray], count: int, generator: np.random.Generator) -> np.ndarray:
    points = generator.choice(centers, count)
    points += generator.normal(size=points.shape) * generator.choice([0.05, 0.1, 0.2], (count, 1))
    resample_mask = np.isnan(points) | (generator.random(points.shape) < MEAN_RESAMPLED_PARAMETERS / points.shape[1])
    return np.where(resample_mask, generator.uniform(-0.5, 1.5, points.shape), points).clip(0, 1)


class Candidates:
    """The candidate points for several suggestions.

    Selecting a point reduces the posterior variance near it, so the trials of a pack get dissimilar points.
    """

    def __init__(self, model: LearningCurveModel, points: np.ndarray, features: np.ndarray, front: np.ndarray) -> None:
        """Predict the candidates. `features` has the rows of `points`, followed by those of the running trials."""
        self._points, self.features, self._front = points, features, front
        self._predictions = model.predict(features, -1 - np.arange(len(features)))
        self._is_available = np.ones(len(features), bool)
        for row in range(len(points), len(features)):
            self._mark_point_pending(row)

    def pop_best_point(self, beta: float, penalties: np.ndarray) -> np.ndarray | None:
        """Return the point with the lowest sum of its lower bound and its entry in `penalties`."""
        if not self._is_available.any():
            return None
        gaps = compute_front_gaps(compute_lower_bounds(self._predictions, beta), self._front) + penalties
        row = int(np.where(self._is_available, gaps, np.inf).argmin())
        self._mark_point_pending(row)
        return self._points[row]

    def _mark_point_pending(self, row: int) -> None:
        self._is_available[row] = False
        self._front = np.vstack([self._front, compute_lower_bounds(self._predictions, PENDING_BETA)[row]])
        for prediction in self._predictions:
            prediction.condition_on_point(row)
