"""Converts between this package's search space and Ray Tune's."""

import json
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import sample

from headsweep.config.distributions import Choice, Dimension, Range
from headsweep.config.space import SearchSpace
from headsweep.core.errors import InputError


def to_tune_space(space: SearchSpace) -> dict[str, sample.Domain]:
    """Return a Ray Tune domain for each swept parameter of `space`.

    Tune has no conditional parameters, so it also suggests values for inactive parameters, which are ignored.
    """
    return {name: _to_tune_domain(space.dimensions[name]) for name in space.swept}


def _to_tune_domain(dimension: Dimension) -> sample.Domain:
    if isinstance(dimension, Choice) and not dimension.probabilities:
        return tune.choice([to_searcher_scalar(value) for value in dimension.values])
    if isinstance(dimension, Range) and not dimension.prior:
        low, high, step = dimension.low, dimension.high, dimension.step
        if step == 1:
            return (tune.lograndint if dimension.log else tune.randint)(int(low), int(high) + 1)
        if dimension.log:  # Not every searcher can quantize a log range, so values are rounded afterwards.
            return tune.loguniform(low, high)
        return tune.quniform(low, high, step) if step else tune.uniform(low, high)
    if isinstance(dimension, Range) and isinstance(dimension.prior, NormalDist) and not dimension.log:
        return tune.randn(dimension.prior.mean, dimension.prior.stdev)
    return tune.sample_from(lambda _: to_searcher_scalar(dimension.compute_quantile(np.random.random())))


def to_searcher_scalar(value: Any) -> Any:
    """Encode `value` as JSON text if it is a list or a dict, because searchers flatten nested values."""
    return json.dumps(value) if isinstance(value, list | dict) else value


def to_parameter_entry(key: str, value: Any) -> Any:
    """Convert `value` from a Tune search space to an entry under `parameters`. Return any other value unchanged."""
    if isinstance(value, Mapping) and set(value) == {"grid_search"}:
        return {"values": list(value["grid_search"])}
    if isinstance(value, Mapping) and contains_tune_domain(value):
        inner = value.get("parameters", value)
        return {"parameters": {name: to_parameter_entry(f"{key}.{name}", item) for name, item in inner.items()}}
    if isinstance(value, sample.Categorical) and not any(map(contains_tune_domain, value.categories)):
        return {"values": value.categories}
    if not isinstance(value, sample.Domain):
        return value
    if not isinstance(value, sample.Float | sample.Integer):
        raise InputError(f"{key}: sample_from and nested choices are not supported. Use `when` for a condition.")
    sampler, rounding = value.get_sampler(), {}
    if isinstance(sampler, sample.Quantized):
        rounding = {"q": sampler.q} if sampler.q != 1 or isinstance(value, sample.Float) else {}
        sampler = sampler.sampler
    high = value.upper
    if isinstance(value, sample.Integer) and not rounding:
        high, rounding = high - 1, {"q": 1}
    prefix = "q_" * bool(rounding)
    if isinstance(sampler, sample.Normal):
        return {"distribution": f"{prefix}normal", "mu": sampler.mean, "sigma": sampler.sd, **rounding}
    name = "log_uniform_values" if isinstance(sampler, sample.LogUniform) else "uniform"
    return {"distribution": prefix + name, "min": value.lower, "max": high, **rounding}


def contains_tune_domain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "grid_search" in value or any(map(contains_tune_domain, value.values()))
    return isinstance(value, sample.Domain)
