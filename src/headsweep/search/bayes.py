"""The searcher of `method: bayes`, a standard Ray Tune searcher that runs in any `tune.Tuner`."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from ray import tune
from ray.tune.search import Searcher, sample
from ray.tune.utils.util import flatten_dict, unflatten_dict
from threadpoolctl import ThreadpoolController
from torch.quasirandom import SobolEngine

from headsweep.config import entries
from headsweep.config.distributions import Dimension
from headsweep.config.space import SearchSpace, Values
from headsweep.config.tune_space import to_parameter_entry
from headsweep.core.hashing import derive_seed
from headsweep.search.candidates import Candidates, sample_local_points
from headsweep.search.duration_model import DurationModel
from headsweep.search.gaussian_process import compute_normal_scores
from headsweep.search.learning_curves import LearningCurveModel, TrialObservation, compute_lower_bounds
from headsweep.search.pack_conditions import UNCONSTRAINED, PackConditions
from headsweep.search.pareto import compute_front_gaps
from headsweep.search.promotion_trust import PromotionTrust
from headsweep.search.samplers import DURATION_KEY
from headsweep.search.unit_cube import UnitCubeEncoder

INITIAL_TRIAL_COUNT = 8  # The number of quasi-random trials before the surrogate model is used.
WARM_START_COUNT = 3  # The number of initial trials that use the best configurations of earlier sweeps.
RANDOM_CANDIDATES, LOCAL_CANDIDATES = 100, 300
INCUMBENT_COUNT = 5  # The number of best trials around which local candidates are sampled.
# Beta is the number of standard deviations that the lower confidence bound subtracts from the predicted mean.
# Successive trials cycle through these values to alternate exploration and exploitation.
BETA_CYCLE = (4, 1.5, 3, 0)
PROMOTION_BETA = 4  # A large value promotes configurations from unexplored regions despite poor early scores.
# Below this trial count, beta is scaled down, because a short sweep has too few trials to benefit from exploration.
FULL_BETA_TRIAL_COUNT = 64
MAX_PENDING_POINTS = 64  # The maximum number of running trials that a suggestion is conditioned on.
FINALIST_BETA = 1
# Penalties are in standard deviations of the costs. Under a time budget, they apply to the ratio of a trial's predicted
# duration to the remaining time, and to its logarithm.
DURATION_PENALTY, LOG_DURATION_PENALTY = 0.5, 0.3
MIN_DURATION_RATIO = 0.02  # All shorter trials have the same penalty, so an ample budget does not bias the search.
UNSHARED_PENALTY = 0.3  # The penalty for not sharing the pass, and again for not sharing the stack, of a pack.

type Curve = tuple[Values, Mapping[int, float]]
"""A trial of an earlier sweep: its parameters, and its cost at some epochs."""


class BayesSearch(Searcher):
    """Models a trial's score from its parameters and its epoch, so it also learns from trials that stop early.

    The model uses the results at the `rungs` and each trial's last result. If `metric` and `mode` are lists, the
    searcher optimizes the Pareto front. `space` defaults to the Tuner's `param_space`.
    """

    def __init__(
        self,
        space: SearchSpace | None = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        seed: int = 0,
        rungs: Sequence[int] = (),
        earlier: Iterable[Iterable[Curve]] = (),
    ) -> None:
        super().__init__(metric, mode)
        self._seed, self._rungs, self._has_explicit_space = seed, list(rungs), space is not None
        self._observations: dict[str, TrialObservation] = {}
        self._pending: dict[str, TrialObservation] = {}
        self._used_features: set[bytes] = set()
        self._candidates: Candidates | None = None
        self._trust, self._conditions = PromotionTrust(), UNCONSTRAINED
        self._pack_leader: TrialObservation | None = None
        """The first suggestion of the current pack, if later ones gain from resembling it."""
        self._shared_axes: list[np.ndarray] = []
        """The masks of the axes on which trials must be equal to share a pass, and to share a stack."""
        self._epochs_key = space.epochs_key if space else "epochs"
        self._length = (space and space.get_defaults().get(self._epochs_key)) or 1
        self._initialize_model(UnitCubeEncoder.from_space(space) if space else UnitCubeEncoder({}, {}), earlier)

    def set_search_properties(self, metric: Any, mode: Any, config: dict[str, Any], **spec: Any) -> bool:
        if self._has_explicit_space:
            return False
        self._metric, self._mode = metric or self.metric, mode or self.mode
        domains = {
            name.removesuffix("/grid_search"): tune.choice(value) if name.endswith("/grid_search") else value
            for name, value in flatten_dict(config).items()
        }
        dimensions = {name: _to_dimension(name, x) for name, x in domains.items() if isinstance(x, sample.Domain)}
        self._initialize_model(UnitCubeEncoder(dimensions, {}), ())
        return True

    def _initialize_model(self, encoder: UnitCubeEncoder, earlier: Iterable[Iterable[Curve]]) -> None:
        prior_models = [self._build_prior_model(encoder, curves) for curves in earlier]
        self._encoder, self._model = encoder, LearningCurveModel(encoder, self._length, prior_models, self._epochs_key)
        self._durations = DurationModel(len(encoder.feature_axes))
        self._sobol = SobolEngine(max(encoder.size, 1), scramble=True, seed=derive_seed(self._seed, "spread"))
        with _limit_blas_threads():
            incumbents = [prior_model.select_incumbents(WARM_START_COUNT)[0] for prior_model in prior_models]
        best = list(chain(*zip(*incumbents, strict=False)))[: max(WARM_START_COUNT, len(prior_models))]
        self._warm_start_points = [np.nan_to_num(observation.point, nan=0.5) for observation in best]
        self._initial_points = deque(self._warm_start_points)

    def _build_prior_model(self, encoder: UnitCubeEncoder, curves: Iterable[Curve]) -> LearningCurveModel:
        model = LearningCurveModel(encoder, self._length, epochs_key=self._epochs_key)
        for values, costs in curves:
            observation = model.add_trial(values)
            for epoch, cost in costs.items():
                model.record_costs(observation, epoch, [cost])
        return model

    def start_pack(self, conditions: PackConditions) -> None:
        """Apply `conditions` to the following suggestions and selections, which form one pack."""
        self._conditions, self._pack_leader = conditions, None
        pass_axes = self._encoder.find_axes(conditions.shared_parameters)
        stack_axes = self._encoder.discrete_axes & conditions.uses_stacks
        self._shared_axes = [axes for axes in (pass_axes, stack_axes) if axes.any() and not axes.all()]

    def suggest(self, trial_id: str) -> Values:
        point, trial_count = None, len(self._observations)
        if trial_count >= INITIAL_TRIAL_COUNT and trial_count - len(self._pending) >= INITIAL_TRIAL_COUNT / 2:
            with _limit_blas_threads():
                self._candidates = self._candidates or self._draw_candidates()
                features, beta = self._candidates.features, self._beta_scale * BETA_CYCLE[trial_count % len(BETA_CYCLE)]
                penalties = self._compute_duration_penalties(features) + self._compute_unshared_penalties(features)
                point = self._candidates.pop_best_point(beta, penalties)
        values = self._encoder.decode_point(self._draw_initial_point() if point is None else point)
        self.add_trial(trial_id, values)
        if self._shared_axes and not self._pack_leader:
            self._pack_leader, self._candidates = self._observations[trial_id], None
        return values if self._has_explicit_space else unflatten_dict(values)

    def add_trial(self, trial_id: str, values: Values) -> None:
        """Register `trial_id` with `values`, so that it can report results even if this searcher did not suggest it."""
        self._observations[trial_id] = self._pending[trial_id] = observation = self._model.add_trial(values)
        self._used_features.add(observation.features.tobytes())

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if result.get("training_iteration") in self._rungs:
            self.on_trial_complete(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        observation, result = self._observations[trial_id], {} if error or not result else flatten_dict(result)
        if result:
            epoch = result.get("training_iteration", 1)
        else:  # Record the worst cost at the epoch of the next expected observation.
            last_epoch = max(observation.observed, default=0)
            later_epochs = [rung for rung in (*self._rungs, observation.length) if rung > last_epoch]
            epoch = min(later_epochs, default=last_epoch + 1)
        if epoch not in observation.observed:
            names, modes = ([value] if isinstance(value, str) else value for value in (self.metric, self.mode))
            self._model.record_costs(observation, epoch, list(map(_to_cost, map(result.get, names), modes)))
            self._trust.record_result(observation.number, observation.observed[epoch])
            if seconds := result.get(DURATION_KEY):
                self._durations.record_duration(observation.features, seconds)
            self._pending.pop(trial_id, None)
            self._candidates = None

    def select_best_trials(self, trial_ids: Sequence[str], count: int, promoted_ids: Sequence[str] = ()) -> list[str]:
        """Return the `count` best of `trial_ids`, which are at one rung, given the earlier `promoted_ids`.

        With one objective, each is selected by the model with the probability `PromotionTrust.value`, and otherwise by
        its observed cost.
        """
        if not trial_ids:
            return []
        observations = [self._observations[trial_id] for trial_id in (*trial_ids, *promoted_ids)]
        with _limit_blas_threads():
            predictions = self._model.predict_trials(observations)
        costs = compute_lower_bounds(predictions, self._beta_scale * PROMOTION_BETA)
        candidate_costs, front, selected = costs[: len(trial_ids)], costs[len(trial_ids) :], list[int]()
        candidates = observations[: len(trial_ids)]
        rungs, observed_costs = zip(*(max(candidate.observed.items()) for candidate in candidates), strict=True)
        for index, candidate in enumerate(candidates):
            self._trust.record_prediction(
                candidate.number, rungs[index], predictions[0].mean[index], observed_costs[index]
            )
        penalties = self._compute_duration_penalties(np.array([candidate.features for candidate in candidates]))
        observed_scores = compute_normal_scores(np.array(observed_costs))
        generator = np.random.default_rng([self._seed, len(self._observations), len(promoted_ids)])
        while len(selected) < min(count, len(trial_ids)):
            uses_model = len(predictions) > 1 or generator.random() < self._trust.value
            gaps = compute_front_gaps(candidate_costs, front) if uses_model else observed_scores
            gaps = gaps + penalties
            gaps[selected] = np.inf
            selected.append(int(gaps.argmin()))
            front = np.vstack([front, candidate_costs[selected[-1]]])
        return [trial_ids[index] for index in selected]

    def select_finalist(self, trial_ids: Sequence[str]) -> str:
        """Return the one of `trial_ids`, which may be at different rungs, with the best predicted final score."""
        with _limit_blas_threads():
            predictions = self._model.predict_trials([self._observations[trial_id] for trial_id in trial_ids])
        return trial_ids[int(compute_lower_bounds(predictions, FINALIST_BETA)[:, 0].argmin())]

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(vars(self)))

    def restore(self, checkpoint_path: str) -> None:
        self.__dict__.update(cloudpickle.loads(Path(checkpoint_path).read_bytes()))

    @property
    def _beta_scale(self) -> float:
        return math.sqrt(min(len(self._observations) / FULL_BETA_TRIAL_COUNT, 1))

    def _compute_duration_penalties(self, features: np.ndarray) -> np.ndarray:
        if not self._conditions.has_deadline:
            return np.zeros(len(features))
        ratios = self._length * self._durations.predict_seconds(features) / max(self._conditions.remaining_seconds, 1)
        ratios = np.maximum(ratios, MIN_DURATION_RATIO)
        return DURATION_PENALTY * ratios + LOG_DURATION_PENALTY * np.log(ratios)

    def _compute_unshared_penalties(self, features: np.ndarray) -> np.ndarray:
        if not self._pack_leader:
            return np.zeros(len(features))
        differs = features != self._pack_leader.features
        mismatches = [differs[:, axes[self._encoder.feature_axes]].any(1) for axes in self._shared_axes]
        return UNSHARED_PENALTY * np.sum(mismatches, 0)

    def _draw_initial_point(self) -> np.ndarray:
        """Return the next warm-start or Sobol point, skipping the points that existing trials already use."""
        for _ in range(len(self._observations) + 1):
            point = self._initial_points.popleft() if self._initial_points else self._sobol.draw()[0].double().numpy()
            decoded_point = self._encoder.encode_values(self._encoder.decode_point(point))
            if self._encoder.compute_features(decoded_point[None]).tobytes() not in self._used_features:
                break
        return point

    def _draw_candidates(self) -> Candidates:
        generator, size = np.random.default_rng([self._seed, len(self._observations)]), self._encoder.size
        best_trials, front = self._model.select_incumbents(INCUMBENT_COUNT)
        centers = [*(observation.point for observation in best_trials), *self._warm_start_points[:1]]
        random_points = generator.random((RANDOM_CANDIDATES, size))
        points = np.vstack([random_points, sample_local_points(centers, LOCAL_CANDIDATES, generator)])
        for index, axes in enumerate(self._shared_axes if self._pack_leader else ()):
            assert self._pack_leader is not None
            rows = np.arange(len(points)) % 3 <= 1 - index
            points[np.ix_(rows, axes)] = np.nan_to_num(self._pack_leader.point[axes], nan=0.5)
        features = self._encoder.compute_features(self._encoder.mask_inactive_parameters(points))
        distinct_rows = {row_features.tobytes(): row for row, row_features in enumerate(features)}
        unused_rows = [row for key, row in distinct_rows.items() if key not in self._used_features]
        running = [observation.features for observation in list(self._pending.values())[-MAX_PENDING_POINTS:]]
        return Candidates(self._model, points[unused_rows], np.vstack([features[unused_rows], *running]), front)


def _to_dimension(name: str, domain: sample.Domain) -> Dimension:
    entry = entries.read_entry(name, to_parameter_entry(name, domain))
    return entries.build_dimension(name, entry, lambda value: value, isinstance(domain, sample.Integer))


def _to_cost(value: float | None, mode: str) -> float:
    return math.inf if value is None or math.isnan(value) else value if mode == "min" else -value


def _limit_blas_threads() -> Any:
    """Limit BLAS to one thread, since more threads would compete with the workers for cores."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


_get_threadpool_controller = cache(ThreadpoolController)
