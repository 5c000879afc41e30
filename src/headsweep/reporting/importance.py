"""Parameter importance.

Parameters become correlated as a search converges. A Gaussian process is therefore fitted to all parameters jointly,
so that a parameter gets no importance from correlation alone. A parameter is significant if removing it from the
model lowers the log likelihood by more than MIN_LOG_LIKELIHOOD_DROP.
"""

from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from headsweep.core.records import Configuration, Objective, Status

MIN_CONFIGURATIONS, MAX_CONFIGURATIONS = 12, 120
MIN_LOG_LIKELIHOOD_DROP = 4.0
MIN_VARIANCE_FRACTION = 0.02
FIT_STEPS = 25
PERMUTATION_COUNT = 8


@dataclass(frozen=True)
class ParameterImportance:
    variance_fraction: float
    """The fraction of score variance removed by fixing this parameter. The fractions need not sum to 1."""
    is_significant: bool


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def estimate_importance(
    configurations: list[Configuration], objective: Objective
) -> dict[str, ParameterImportance] | None:
    """Return each parameter's effect, largest first, or None if there are too few configurations."""
    costs = _estimate_final_costs(configurations, objective)
    sample = [*costs][:: -(-len(costs) // MAX_CONFIGURATIONS)] if costs else []
    columns = {name: [item.params[name] for item in sample] for name in (sample[0].params if sample else ())}
    columns = {name: values for name, values in columns.items() if any(x != values[0] for x in values)}
    if len(sample) < max(MIN_CONFIGURATIONS, 2 * len(columns)):
        return None
    scores = _compress_outliers(np.array([costs[configuration] for configuration in sample]))
    if not columns or not scores.std():
        return dict.fromkeys(columns, ParameterImportance(0.0, False))
    with threadpool_limits(1):
        effects = _compute_effects(columns, (scores - scores.mean()) / scores.std())
    return dict(sorted(effects.items(), key=lambda item: (not item[1].is_significant, -item[1].variance_fraction)))


def _compute_effects(columns: dict[str, list[Any]], scores: np.ndarray) -> dict[str, ParameterImportance]:
    """Return the effect of each parameter in `columns` on the standardized `scores`."""
    from headsweep.search.gaussian_process import KernelInputs, Surrogate  # Import SciPy lazily.

    blocks, row_count = [_encode_column(values) for values in columns.values()], len(scores)
    features = np.hstack(blocks)
    feature_axes = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    points = KernelInputs(features, np.zeros(row_count), np.arange(row_count), np.empty((row_count, 0)))

    def fit_model(features: np.ndarray) -> Surrogate:
        model = Surrogate(feature_axes)
        model.fit_hyperparameters(replace(points, features=features), scores, use_transfer=False, steps=FIT_STEPS)
        return model

    def predict_scores(features: np.ndarray) -> np.ndarray:
        return model.predict(replace(points, features=features, trials=np.full(row_count, -1))).mean

    model, generator, effects = fit_model(features), np.random.default_rng(0), {}
    fitted = predict_scores(features)
    for index, name in enumerate(columns):
        mask = feature_axes == index
        permuted = (np.where(mask, generator.permutation(features), features) for _ in range(PERMUTATION_COUNT))
        fraction = min(float(np.mean([(predict_scores(x) - fitted) ** 2 for x in permuted]) / 2), 1.0)
        is_significant = fraction >= MIN_VARIANCE_FRACTION
        if is_significant:  # Constant features remove the parameter from the model.
            reduced_model = fit_model(np.where(mask, 0.5, features))
            is_significant = model.log_likelihood - reduced_model.log_likelihood > MIN_LOG_LIKELIHOOD_DROP
        effects[name] = ParameterImportance(fraction, is_significant)
    return effects


def _estimate_final_costs(configurations: list[Configuration], objective: Objective) -> dict[Configuration, float]:
    """Return the estimated final cost of each configuration.

    If a configuration stopped early, its cost is adjusted by the median change in cost that completed configurations
    had after the same epoch.
    """
    scores = {item: item.compute_score(objective) for item in configurations if item.status != Status.FAILED}
    final_costs = {item: objective.to_cost(score) for item, score in scores.items() if score is not None}
    completed = [item for item in final_costs if item.status == Status.COMPLETED][:MAX_CONFIGURATIONS]

    @cache
    def compute_median_gain(epoch: int) -> float:
        early_scores = {item: item.compute_score(objective, epoch) for item in completed if item.epoch_count > epoch}
        gains = [final_costs[x] - objective.to_cost(score) for x, score in early_scores.items() if score is not None]
        return median(gains or [0.0])

    costs = {x: final_costs.get(x, np.inf) for x in scores if x in final_costs or x.status == Status.DIVERGED}
    for configuration in final_costs:
        if configuration.status not in (Status.COMPLETED, Status.DIVERGED):
            costs[configuration] += compute_median_gain(configuration.epoch_count)
    return costs


def _compress_outliers(costs: np.ndarray) -> np.ndarray:
    """Scale `costs` almost linearly up to the 75th percentile and logarithmically above, to limit outliers.

    Ranks are unsuitable: once a search has converged, most of their variance comes from negligible differences.
    """
    finite = costs[np.isfinite(costs)]
    excess_costs = np.minimum(costs, finite.max()) - finite.min() if len(finite) else np.zeros_like(costs)
    return np.log1p(excess_costs / (np.quantile(excess_costs, 0.75) or excess_costs.max() or 1))


def _encode_column(values: list[Any]) -> np.ndarray:
    """Return features of shape (n, width): the ranks of numeric `values`, or else a one-hot encoding."""
    from headsweep.search.gaussian_process import compute_normalized_ranks  # Import SciPy lazily.

    if all(map(is_number, values)):
        return compute_normalized_ranks(np.array(values))[:, None]
    labels = np.array(list(map(repr, values)))
    return 0.5 * (labels[:, None] == np.unique(labels))
