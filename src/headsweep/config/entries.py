"""One entry under `parameters`, in W&B's notation."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

from headsweep.config.distributions import TAIL_PROBABILITY, Beta, Choice, Dimension, Range
from headsweep.config.schema import MAX_TRIALS, AnyCase, Settings
from headsweep.config.validation import validate
from headsweep.core.errors import InputError, suggest

CHOICE_DISTRIBUTIONS = ("constant", "categorical", "categorical_w_probabilities")
LOG_RANGE_DISTRIBUTIONS = ("log_uniform_values", "q_log_uniform_values", "inv_log_uniform_values")
RANGE_DISTRIBUTIONS = ("uniform", "int_uniform", "q_uniform", *LOG_RANGE_DISTRIBUTIONS)
PRIOR_DISTRIBUTIONS = ("normal", "q_normal", "log_normal", "q_log_normal", "beta", "q_beta")
EXPONENT_DISTRIBUTIONS = ("log_uniform", "q_log_uniform", "inv_log_uniform")
MAX_EXPONENT = 700

Bound = Annotated[float, Field(ge=-1e15, le=1e15)]
type Check = Callable[[Any], Any]


class ParameterSpec(Settings):
    value: Any = None
    """One fixed value."""
    values: list[Any] | None = None
    """The values to choose from."""
    probabilities: list[NonNegativeFloat] | None = None
    """The probability of each item of `values`. They must sum to 1."""
    min: Bound | None = None
    """The lower bound of a range."""
    max: Bound | None = None
    """The upper bound of a range."""
    distribution: Annotated[str | None, AnyCase] = None
    """A W&B distribution name, such as log_uniform_values, q_uniform or normal."""
    q: Annotated[PositiveFloat, Field(ge=1e-15)] | None = None
    """The quantization step of the q_ distributions. By default 1."""
    mu: Bound = 0
    """The mean of a normal distribution, or of a log-normal one's logarithm."""
    sigma: Annotated[PositiveFloat, Field(le=1e15)] = 1
    """The standard deviation of a normal distribution, or of a log-normal one's logarithm."""
    a: PositiveFloat = 1
    """The first shape parameter of a beta distribution."""
    b: PositiveFloat = 1
    """The second shape parameter of a beta distribution."""
    parameters: dict[str, Any] | None = None
    """Entries for the fields of a parameter that is a pydantic model."""
    when: dict[str, Any] = {}
    """Apply only when each named parameter has this value, or one in this list."""


def read_entry(key: str, raw: Any) -> ParameterSpec:
    return validate(ParameterSpec, raw if isinstance(raw, dict) else {"value": raw}, key)


def build_dimension(key: str, entry: ParameterSpec, check: Check, is_integer: bool, is_grid: bool = False) -> Dimension:
    """Build the dimension for `entry`. `check` converts a value to the trainer's type, or raises an InputError."""
    set_fields, name = entry.model_fields_set, entry.distribution
    has_value, has_values = "value" in set_fields, "values" in set_fields
    has_range = bool(set_fields & {"min", "max"})
    form_count = has_value + has_values + has_range
    if name in PRIOR_DISTRIBUTIONS and form_count:
        arguments = "`a` and `b`" if "beta" in name else "`mu` and `sigma`"
        raise InputError(f"{key}: {name} takes {arguments}, not `min`, `max`, `value` or `values`.")
    if name not in PRIOR_DISTRIBUTIONS and form_count != 1:
        raise InputError(f"{key}: set exactly one of `value`, `values`, or `min` with `max`.")
    for family, keys in {"normal": {"mu", "sigma"}, "beta": {"a", "b"}}.items():
        if set_fields & keys and family not in (name or ""):
            raise InputError(f"{key}.{min(set_fields & keys)}: this key requires `distribution: {family}`.")
    if "probabilities" in set_fields and not has_values:
        raise InputError(f"{key}.probabilities: this key requires `values`.")
    if has_range or name in PRIOR_DISTRIBUTIONS:
        dimension = _build_range(key, entry, check, is_integer)
        offset_grid = _build_offset_grid(key, entry, check) if is_grid and name == "q_uniform" else None
        return offset_grid or dimension
    if name not in (None, *CHOICE_DISTRIBUTIONS) or entry.q:
        raise InputError(f"{key}: `distribution` and `q` apply to `min` and `max`, not to `value` or `values`.")
    return _build_choice(key, [entry.value] if has_value else entry.values or [], entry.probabilities, check)


def _build_choice(key: str, values: list[Any], probabilities: list[float] | None, check: Check) -> Choice:
    if not values:
        raise InputError(f"{key}.values: the list is empty. Give at least one value.")
    if probabilities is not None and (len(probabilities) != len(values) or abs(sum(probabilities) - 1) > 0.02):
        raise InputError(f"{key}.probabilities: give {len(values)} numbers that sum to 1, instead of {probabilities}.")
    distinct: dict[str, Any] = {}
    weights: dict[str, float] = {}
    for value, weight in zip(map(check, values), probabilities or [1] * len(values), strict=True):
        if weight:
            distinct[repr(value)], weights[repr(value)] = value, weights.get(repr(value), 0) + weight
    scaled = tuple(weight / sum(probabilities) for weight in weights.values()) if probabilities else ()
    return Choice(tuple(distinct.values()), scaled)


def _build_range(key: str, entry: ParameterSpec, check: Check, is_integer: bool) -> Dimension:
    name = entry.distribution or "uniform"
    prior: NormalDist | Beta | None = None
    if name in PRIOR_DISTRIBUTIONS:
        prior = Beta(entry.a, entry.b) if "beta" in name else NormalDist(entry.mu, entry.sigma)
    low, high = _compute_prior_bounds(key, prior, "log" in name) if prior else _validate_bounds(key, entry, name)
    if entry.q and not name.startswith("q_"):
        raise InputError(f"{key}.q: `q` needs a q_ distribution, such as `distribution: q_uniform`, but got {name}.")
    step = (entry.q or 1) if name.startswith("q_") or name == "int_uniform" or is_integer else None
    if step:
        if is_integer and step != int(step):
            raise InputError(f"{key}.q: the parameter is an integer, so `q` must be an integer, but got {step:g}.")
        bounds = (low / step, high / step)
        first, last = map(round, bounds) if prior else (math.ceil(bounds[0] - 1e-9), math.floor(bounds[1] + 1e-9))
        low, high = float(f"{first * step:.12g}"), float(f"{last * step:.12g}")
        if low > high:
            raise InputError(
                f"{key}: no multiple of {step:g} lies between {entry.min} and {entry.max}. Widen the range."
            )
    value_range = Range(low, high, "log" in name, step, is_integer, prior)
    # For a prior, only the median is validated, because the search skips tail values that the trainer rejects.
    samples = [value_range.compute_quantile(0.5)] if prior else map(value_range.quantize_value, (low, high))
    checked = [check(value) for value in samples]
    if not all(isinstance(value, int | float) and not isinstance(value, bool) for value in checked):
        raise InputError(f"{key}: a range requires a numeric parameter. Set `values` instead of `min` and `max`.")
    return value_range if low < high else Choice((checked[0],))


def _build_offset_grid(key: str, entry: ParameterSpec, check: Check) -> Choice | None:
    """Return W&B's grid of the values `min + k * q`, for integers k >= 0.

    Return None if `min` is a multiple of `q`, or if the grid has more than `MAX_TRIALS` points.
    """
    low, high, step = entry.min or 0, entry.max or 0, entry.q or 1
    count = math.floor((high - low) / step + 1e-9) + 1
    if math.isclose(low / step, round(low / step), abs_tol=1e-9) or count > MAX_TRIALS:
        return None
    return _build_choice(key, [float(f"{low + index * step:.12g}") for index in range(count)], None, check)


def _compute_prior_bounds(key: str, prior: NormalDist | Beta, log: bool) -> tuple[float, float]:
    low, high = prior.inv_cdf(TAIL_PROBABILITY), prior.inv_cdf(1 - TAIL_PROBABILITY)
    if log and max(-low, high) > MAX_EXPONENT:
        raise InputError(
            f"{key}: `mu` and `sigma` are those of the natural logarithm, and give an exponent above {MAX_EXPONENT}."
        )
    return (math.exp(low), math.exp(high)) if log else (low, high)


def _validate_bounds(key: str, entry: ParameterSpec, name: str) -> tuple[float, float]:
    low, high = entry.min, entry.max
    if low is None or high is None:
        raise InputError(f"{key}: a range needs both `min` and `max`.")
    if low > high:
        raise InputError(f"{key}: min ({low:g}) is above max ({high:g}). Swap `min` and `max`.")
    if name in EXPONENT_DISTRIBUTIONS:
        raise InputError(f"{key}: W&B's {name} takes exponents. {_format_exponent_hint(name, low, high, entry.q)}")
    if name not in RANGE_DISTRIBUTIONS:
        hint = suggest(name, RANGE_DISTRIBUTIONS + PRIOR_DISTRIBUTIONS)
        raise InputError(f"{key}.distribution: {name} is not a distribution for a range. {hint}")
    if "log" in name and low <= 0:
        raise InputError(f"{key}.min: {name} needs a min above 0, but got {low:g}.")
    return low, high


def _format_exponent_hint(name: str, low: float, high: float, q: float | None) -> str:
    def format_entry(low: float, high: float) -> str:
        return f"{{distribution: {name}_values, min: {low:.3g}, max: {high:.3g}{f', q: {q:g}' if q else ''}}}"

    hints = []
    if max(-low, high) < MAX_EXPONENT:
        bounds = sorted(math.exp(-bound if name.startswith("inv_") else bound) for bound in (low, high))
        hints.append(f"For the same distribution, write {format_entry(*bounds)}.")
    if low > 0:
        hints.append(f"If min and max are the values themselves, write {format_entry(low, high)}.")
    return " ".join(hints)
