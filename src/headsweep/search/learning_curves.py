"""Predicts the final score of a configuration from all scores observed so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from headsweep.config.space import Values
from headsweep.search import gaussian_process
from headsweep.search.gaussian_process import KernelInputs, Posterior, Surrogate
from headsweep.search.pareto import compute_front_gaps, compute_pareto_front
from headsweep.search.unit_cube import UnitCubeEncoder

INITIAL_FIT_STEPS = 20  # The number of gradient steps in the first fit, which starts from the prior.


@dataclass(eq=False)
class TrialObservation:
    """The encoded parameters of a trial, and its observed costs."""

    number: int
    point: np.ndarray
    features: np.ndarray
    length: int
    """The trial's `epochs` parameter, if any. Trials are compared at the same fraction of their length."""
    observed: dict[int, float] = field(default_factory=dict)
    """The cost of the first objective at each observed epoch."""


class LearningCurveModel:
    def __init__(
        self,
        encoder: UnitCubeEncoder,
        length: int,
        prior_models: Sequence["LearningCurveModel"] = (),
        epochs_key: str = "epochs",
    ) -> None:
        """Create an empty model. `length` is the default epoch count, and `prior_models` model earlier sweeps."""
        self._epochs_key = epochs_key
        self._encoder, self._length, self._prior_models = encoder, length, prior_models
        self.observations: list[TrialObservation] = []
        self._new_rows: list[tuple[float, ...]] = []
        self._table = np.empty((0, 0))
        """A row for each observation: the trial index, the log time, and a cost for each objective."""
        self._surrogates: list[Surrogate] = []
        self._modelled: list[TrialObservation] = []

    def add_trial(self, values: Values) -> TrialObservation:
        point = self._encoder.encode_values(values)
        length = values[self._epochs_key] if type(values.get(self._epochs_key)) is int else self._length
        features = self._encoder.compute_features(point[None])[0]
        self.observations.append(TrialObservation(len(self.observations), point, features, length))
        return self.observations[-1]

    def record_costs(self, observation: TrialObservation, epoch: int, costs: Sequence[float]) -> None:
        observation.observed[epoch] = costs[0]
        self._new_rows.append((observation.number, math.log(epoch / observation.length), *costs))

    def predict(self, features: np.ndarray, numbers: np.ndarray) -> list[Posterior]:
        """Predict each objective at the latest observed time. A negative entry of `numbers` marks a candidate."""
        self._fit_surrogates()
        points = self._build_points(features, np.full(len(features), self._table[:, 1].max()), numbers)
        return [process.predict(points) for process in self._surrogates]

    def predict_trials(self, observations: Sequence[TrialObservation]) -> list[Posterior]:
        features = np.array([observation.features for observation in observations])
        numbers = np.array([observation.number for observation in observations])
        return self.predict(features, numbers)

    def select_incumbents(self, count: int) -> tuple[list[TrialObservation], np.ndarray]:
        """Return the max(`count`, front size) trials of lowest predicted cost, and the predicted Pareto front."""
        self._fit_surrogates()
        means = compute_lower_bounds(self.predict_trials(self._modelled), 0)
        front = compute_pareto_front(means)
        order = np.argsort(compute_front_gaps(means, front), kind="stable")[: max(count, len(front))]
        return [self._modelled[index] for index in order], front

    def _fit_surrogates(self) -> None:
        if not self._new_rows:
            return
        self._table = np.vstack([self._table, self._new_rows]) if len(self._table) else np.array(self._new_rows)
        self._new_rows, is_first_fit = [], not self._surrogates
        scores = np.stack([gaussian_process.compute_normal_scores(costs) for costs in self._table[:, 2:].T], 1)
        times, gaps = self._table[:, 1], compute_front_gaps(scores, compute_pareto_front(scores))
        rows = gaussian_process.select_representative_rows(gaps, times)
        numbers = self._table[rows, 0].astype(int)
        self._modelled = [self.observations[number] for number in np.unique(numbers)]
        features = np.array([self.observations[number].features for number in numbers])
        points = self._build_points(features, times[rows], numbers)
        self._surrogates = self._surrogates or [Surrogate(self._encoder.feature_axes) for _ in scores.T]
        for index, process in enumerate(self._surrogates):
            process.fit_hyperparameters(
                points, scores[rows, index], index == 0, INITIAL_FIT_STEPS if is_first_fit else None
            )

    def _build_points(self, features: np.ndarray, times: np.ndarray, numbers: np.ndarray) -> KernelInputs:
        means = [model.predict(features, np.full(len(features), -1))[0].mean for model in self._prior_models]
        return KernelInputs(features, times, numbers, np.stack(means, 1) if means else np.empty((len(features), 0)))


def compute_lower_bounds(predictions: Sequence[Posterior], beta: float) -> np.ndarray:
    """Return the predicted mean costs, with `beta` standard deviations subtracted for the first objective.

    The shape is (point_count, objective_count). The other objectives are usually model sizes, for which more training
    does not reduce the uncertainty.
    """
    primary, *secondary = predictions
    return np.stack([primary.mean - beta * primary.deviation, *(item.mean for item in secondary)], 1)
