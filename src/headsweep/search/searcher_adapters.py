"""Adapters for the Ray Tune searcher that a sweep's `method` selects."""

import copy
import inspect
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from ray.tune.search import Searcher

from headsweep.config.distributions import Choice
from headsweep.config.schema import Sweep
from headsweep.config.space import SearchSpace, Values
from headsweep.config.tune_space import to_searcher_scalar, to_tune_space
from headsweep.core.errors import InputError
from headsweep.core.hashing import derive_seed
from headsweep.core.records import Objective
from headsweep.core.user_code import trainer_code
from headsweep.search.bayes import BayesSearch, Curve

SEED_PARAMETER_NAMES = ("seed", "random_state_seed", "random_state")


def get_metric_and_mode(objective: Objective) -> tuple[Any, Any]:
    names, modes = [item.metric for item in objective.all], [item.goal[:3] for item in objective.all]
    return (names, modes) if objective.others else (names[0], modes[0])


class BayesSearchAdapter:
    def __init__(
        self, sweep: Sweep, space: SearchSpace, objective: Objective, earlier: Iterable[Iterable[Curve]]
    ) -> None:
        flat_curves = [[(space.flatten_params(params), costs) for params, costs in curves] for curves in earlier]
        self.searcher = BayesSearch(space, *get_metric_and_mode(objective), sweep.seed, sweep.rungs, flat_curves)
        self._space = space

    def suggest(self, name: str) -> Values | None:
        return self.searcher.suggest(name)

    def register_trial(self, name: str, params: Values) -> None:
        self.searcher.add_trial(name, self._space.flatten_params(params))

    def report_result(self, name: str, result: Values) -> None:
        self.searcher.on_trial_result(name, result)

    def complete_trial(self, name: str, result: Values | None) -> None:
        self.searcher.on_trial_complete(name, result, error=result is None)


class ExternalSearcherAdapter:
    """Adapts a third-party Ray Tune searcher.

    Existing trials are passed to it through `add_evaluated_point`, or else reported when it suggests them again.
    """

    def __init__(
        self, searcher: Any, sweep: Sweep, space: SearchSpace, objective: Objective, existing_params: Sequence[Values]
    ) -> None:
        """Set up `searcher`, which is a Searcher instance or subclass."""
        cls: Any = searcher if isinstance(searcher, type) else type(searcher)
        if not issubclass(cls, Searcher):
            raise InputError(f"method: {cls.__name__} is not a subclass of ray.tune.search.Searcher.")
        self._space, self._objective = space, objective
        self._accepts_points = cls.add_evaluated_point is not Searcher.add_evaluated_point and not objective.others
        self._registered_points: dict[str, Values | None] = {}
        with trainer_code(f"method: setting up {cls.__name__}"), warnings.catch_warnings(action="ignore"):
            if searcher is cls:
                self.searcher = cls(**self._build_options(cls, sweep, existing_params))
            else:
                self.searcher = copy.deepcopy(searcher)
            if not self.searcher.set_search_properties(*get_metric_and_mode(objective), to_tune_space(space)):
                raise InputError(
                    f"method: {cls.__name__} rejected the sweep's `parameters`. Construct it without a search space, "
                    "and return True from its `set_search_properties`."
                )

    def _build_options(self, cls: type, sweep: Sweep, existing_params: Sequence[Values]) -> dict[str, Any]:
        arguments, options = inspect.signature(cls).parameters, dict[str, Any]()
        points = list(filter(None, map(self._to_point, existing_params)))
        if points and not self._accepts_points and "points_to_evaluate" in arguments:
            options["points_to_evaluate"] = points
        # If the searcher cannot import existing trials, its seed stays fixed, so that it repeats its suggestions and
        # receives their stored results.
        seed = derive_seed(sweep.seed, "method", len(existing_params) * (self._accepts_points or bool(options)))
        return options | {name: seed for name in SEED_PARAMETER_NAMES if name in arguments} | sweep.method_options

    def suggest(self, name: str) -> Values | None:
        with trainer_code("method: `suggest`"):
            config = self.searcher.suggest(name)
        if config in (None, Searcher.FINISHED):
            return None
        if missing := [key for key in self._space.swept if key not in config]:
            raise InputError(f"method: the searcher's suggestion is missing the parameter {missing[0]}.")
        swept_values = {key: self._decode_value(key, config[key]) for key in self._space.swept}
        return self._space.sample_at_quantiles([]) | swept_values

    def register_trial(self, name: str, params: Values) -> None:
        self._registered_points[name] = self._to_point(params)

    def report_result(self, name: str, result: Values) -> None:
        if name not in self._registered_points:
            with trainer_code("method: reporting a result to the searcher"):
                self.searcher.on_trial_result(name, result)

    def complete_trial(self, name: str, result: Values | None) -> None:
        with trainer_code("method: reporting a result to the searcher"):
            if name not in self._registered_points:
                self.searcher.on_trial_complete(name, result, error=result is None)
            elif (point := self._registered_points.pop(name)) and result and self._accepts_points:
                self.searcher.add_evaluated_point(point, result[self._objective.metric])

    def _to_point(self, params: Values) -> Values | None:
        """Return the point for `params`, or None outside the space. Inactive parameters get a placeholder value."""
        if params not in self._space:
            return None
        values = self._space.flatten_params(params)
        swept = self._space.swept
        midpoints = self._space.sample_at_quantiles([0.5] * len(swept))
        return {
            key: to_searcher_scalar((values if self._space.is_active(key, values) else midpoints)[key]) for key in swept
        }

    def _decode_value(self, key: str, suggested: Any) -> Any:
        dimension = self._space.dimensions[key]
        if not isinstance(dimension, Choice):
            return dimension.quantize_value(float(suggested))
        for value in dimension.values:
            if to_searcher_scalar(value) == suggested:
                return value
        raise InputError(f"method: the searcher suggested {key}={suggested!r}, which is not in its `values`.")
