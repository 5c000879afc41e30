"""A Gaussian process over a trial's parameters and its epoch, for the search and for parameter importance.

The hyperparameters are updated with a few gradient steps whenever data is added, which bounds the cost per call.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular
from scipy.special import ndtri

MAX_OBSERVATIONS = 200
UPDATE_BUDGET = 1e5  # An update takes UPDATE_BUDGET / observation_count**2 gradient steps, up to MAX_STEPS.
MAX_STEPS = 10
TIME_SCALE_INDEX, SHARED_INDEX, TRANSIENT_INDEX, PER_TRIAL_INDEX, NOISE_INDEX, TRANSFER_INDEX = range(-6, 0)
"""Hyperparameter indices, which follow the per-axis length scales. The first is the length scale in log epochs. The
rest are the variances of: the term shared by nearby configurations; the shared term that decays after the first
epochs; the per-trial term; the observation noise; and the weight of an earlier sweep's prediction."""
PRIOR_LENGTH_SCALE, PRIOR_HYPERPARAMETERS = 0.6, (4.0, 1.0, 0.3, 0.1, 0.02, 0.2)
LOG_PRIOR_STD = 1.0  # The prior standard deviation of each hyperparameter's logarithm.
DECAY_EXPONENT = 2.0  # The transient kernel term decays as epoch**-DECAY_EXPONENT.
TREND_VARIANCE = 0.2  # The prior variance of the cost's linear trend in log(epoch).
# The prior mean cost at a corner of the search space minus that at its center. It is positive because users usually
# center their ranges on good values.
QUADRATIC_MEAN = 0.5
QUADRATIC_VARIANCE = 3.0
TRANSFER_WEIGHT = 0.7


@dataclass(frozen=True)
class KernelInputs:
    features: np.ndarray
    """The encoded parameters, of shape (point_count, feature_count)."""
    times: np.ndarray
    """The logarithm of each point's epoch."""
    trials: np.ndarray
    """The trial index of each point. A negative index marks a candidate, which has no per-trial variance."""
    prior_predictions: np.ndarray
    """The prediction of each earlier sweep's model, of shape (point_count, sweep_count)."""

    def __getitem__(self, rows: np.ndarray | list[int]) -> Self:
        return type(self)(self.features[rows], self.times[rows], self.trials[rows], self.prior_predictions[rows])

    @property
    def offsets(self) -> np.ndarray:
        """The normalized squared distance from the center: 0 at the center, and 1 in a corner."""
        return ((2 * self.features - 1) ** 2).mean(1)

    def __len__(self) -> int:
        return len(self.times)


def compute_normalized_ranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks of `values`, scaled to between 0 and 1. Equal values share their mean rank."""
    _, inverse_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts / 2) / len(values))[inverse_indices]


def compute_normal_scores(costs: np.ndarray) -> np.ndarray:
    """Map the ranks of `costs` to standard normal quantiles, which are robust to the metric's scale and outliers."""
    return ndtri(compute_normalized_ranks(costs))


def select_representative_rows(costs: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return at most MAX_OBSERVATIONS row indices: the lowest `costs`, the highest `times` and log-spaced ranks."""
    if len(costs) <= MAX_OBSERVATIONS:
        return np.arange(len(costs))
    order = np.argsort(costs, kind="stable")
    longest_trained = order[np.argsort(-times[order], kind="stable")[: MAX_OBSERVATIONS // 5]]
    sampled_ranks = np.geomspace(MAX_OBSERVATIONS // 5, len(costs) - 1, 3 * MAX_OBSERVATIONS // 5).astype(int)
    return np.unique([*order[: MAX_OBSERVATIONS // 5], *longest_trained, *order[sampled_ranks]])


class Surrogate:
    def __init__(self, feature_axes: np.ndarray) -> None:
        """Initialize the hyperparameters. `feature_axes` gives the axis index of each feature."""
        self._feature_axes, axis_count = feature_axes, feature_axes.max() + 1
        length_scales = [PRIOR_LENGTH_SCALE * np.sqrt(axis_count)] * axis_count
        self._log_prior_mean = np.log([*length_scales, *PRIOR_HYPERPARAMETERS])
        self._log_hyperparameters = self._log_prior_mean.copy()

    def fit_hyperparameters(
        self, points: KernelInputs, values: np.ndarray, use_transfer: bool, steps: int | None = None
    ) -> None:
        """Fit with Rprop, which needs no line search. `use_transfer` adds `prior_predictions` to the prior mean."""
        self._transfer_weight = TRANSFER_WEIGHT * use_transfer
        self._points, self._mean_time, self._min_time = points, points.times.mean(), points.times.min()
        residuals = values - self._compute_prior_mean(points)
        step_sizes = np.full(len(self._log_hyperparameters), 0.15)
        previous_signs = np.zeros(len(self._log_hyperparameters))
        for _ in range(steps or int(np.clip(UPDATE_BUDGET / len(points) ** 2, 1, MAX_STEPS))):
            signs = np.sign(self._compute_gradient(residuals))
            step_sizes *= np.select([signs * previous_signs > 0, signs * previous_signs < 0], [1.3, 0.5], 1)
            updated = self._log_hyperparameters + step_sizes * signs
            self._log_hyperparameters = np.clip(updated, self._log_prior_mean - 4, self._log_prior_mean + 4)
            previous_signs = signs
        self._factor = self._compute_cholesky(self.compute_covariance(points, points))
        self._weights = cho_solve((self._factor, True), residuals, check_finite=False)
        self.log_likelihood = float(-residuals @ self._weights / 2 - np.log(self._factor.diagonal()).sum())
        """The log marginal likelihood of `values`, up to a constant."""

    def predict(self, points: KernelInputs) -> "Posterior":
        cross_covariance = self.compute_covariance(self._points, points)
        whitened_covariance = solve_triangular(self._factor, cross_covariance, lower=True, check_finite=False)
        scales, times = np.exp(self._log_hyperparameters), points.times - self._mean_time
        prior_variance = (
            scales[SHARED_INDEX]
            + scales[PER_TRIAL_INDEX] * (points.trials >= 0)
            + 1
            + QUADRATIC_VARIANCE * points.offsets**2
            + TREND_VARIANCE * times**2
            + scales[TRANSFER_INDEX] * (points.prior_predictions**2).sum(1)
        )
        prior_variance += scales[TRANSIENT_INDEX] * self._compute_decay(points) ** 2
        mean = self._compute_prior_mean(points) + self._weights @ cross_covariance
        return Posterior(self, points, mean, prior_variance, whitened_covariance)

    def compute_covariance(self, left: KernelInputs, right: KernelInputs) -> np.ndarray:
        return self._compute_kernel_terms(left, right)[0]

    @property
    def noise(self) -> float:
        return float(np.exp(self._log_hyperparameters[NOISE_INDEX]))

    def _compute_prior_mean(self, points: KernelInputs) -> np.ndarray:
        transfer = self._transfer_weight * points.prior_predictions.sum(1) / max(points.prior_predictions.shape[1], 1)
        return QUADRATIC_MEAN * points.offsets + transfer

    def _compute_decay(self, points: KernelInputs) -> np.ndarray:
        return np.exp(DECAY_EXPONENT * (self._min_time - points.times))

    def _compute_cholesky(self, covariance: np.ndarray) -> np.ndarray:
        return cholesky(covariance + self.noise * np.eye(len(covariance)), lower=True, check_finite=False)

    def _compute_kernel_terms(self, left: KernelInputs, right: KernelInputs) -> tuple[np.ndarray, ...]:
        """Return the covariance, which is Matern 5/2 in the parameters, and the terms that its gradient needs."""
        scales = np.exp(self._log_hyperparameters)
        a, b = (points.features * (np.sqrt(5) / scales[self._feature_axes]) for points in (left, right))
        distance = np.sqrt(np.maximum((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0))
        lag = ((left.times[:, None] - right.times) / scales[TIME_SCALE_INDEX]) ** 2
        decay, persistent = np.exp(-distance), scales[SHARED_INDEX] * np.exp(-lag / 2)
        transient = scales[TRANSIENT_INDEX] * np.outer(self._compute_decay(left), self._compute_decay(right))
        matern = decay * (1 + distance + distance**2 / 3)
        shared = matern * persistent
        early = matern * transient
        slope = (persistent + transient) * decay * (1 + distance) / 3
        per_trial = np.zeros_like(lag)
        is_same_trial = (left.trials[:, None] == right.trials) & (right.trials >= 0)
        per_trial[is_same_trial] = scales[PER_TRIAL_INDEX] * np.exp(-lag[is_same_trial] / 2)
        transfer = scales[TRANSFER_INDEX] * left.prior_predictions @ right.prior_predictions.T
        trend = 1 + TREND_VARIANCE * np.outer(left.times - self._mean_time, right.times - self._mean_time)
        trend += QUADRATIC_VARIANCE * np.outer(left.offsets, right.offsets)
        return shared + early + per_trial + transfer + trend, shared, early, per_trial, transfer, lag, slope, a

    def _compute_gradient(self, residuals: np.ndarray) -> np.ndarray:
        """Return the gradient of the log posterior with respect to each hyperparameter's logarithm."""
        terms = self._compute_kernel_terms(self._points, self._points)
        covariance, shared, early, per_trial, transfer, lag, slope, scaled = terms
        lower = lapack.dpotri(self._compute_cholesky(covariance), lower=True)[0]
        inverse = lower + np.tril(lower, -1).T
        weights = inverse @ residuals
        covariance_gradient = (np.outer(weights, weights) - inverse) / 2
        pair_weights = covariance_gradient * slope
        by_feature = 2 * (pair_weights.sum(1) @ scaled**2 - (scaled * (pair_weights @ scaled)).sum(0))
        gradient = [*np.bincount(self._feature_axes, by_feature)]
        gradient += [np.vdot(covariance_gradient, x) for x in ((shared + per_trial) * lag, shared, early, per_trial)]
        gradient += [self.noise * np.trace(covariance_gradient), np.vdot(covariance_gradient, transfer)]
        return np.array(gradient) - (self._log_hyperparameters - self._log_prior_mean) / LOG_PRIOR_STD**2


class Posterior:
    """The posterior at fixed points. Conditioning on a pending point reduces the variance of its neighbors."""

    def __init__(
        self,
        model: Surrogate,
        points: KernelInputs,
        mean: np.ndarray,
        prior: np.ndarray,
        whitened_covariance: np.ndarray,
    ) -> None:
        self._model, self._points, self._whitened_covariance = model, points, whitened_covariance
        self.mean, self._variance = mean, prior - (whitened_covariance**2).sum(0)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.maximum(self._variance, 0))

    def condition_on_point(self, index: int) -> None:
        column = self._model.compute_covariance(self._points[[index]], self._points)[0]
        column -= self._whitened_covariance[:, index] @ self._whitened_covariance
        column /= np.sqrt(max(column[index], 0) + self._model.noise)
        self._whitened_covariance = np.vstack([self._whitened_covariance, column])
        self._variance = self._variance - column**2
