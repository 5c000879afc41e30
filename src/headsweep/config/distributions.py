"""The probability distributions of a single parameter."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from headsweep.config.schema import MAX_TRIALS

TAIL_PROBABILITY = 1e-9  # The probability mass that is truncated from each tail of a normal distribution.


@dataclass(frozen=True)
class Choice:
    values: tuple[Any, ...]
    probabilities: tuple[float, ...] = ()
    """The probability of each item of `values`, or an empty tuple if all are equally likely."""

    def compute_quantile(self, fraction: float) -> Any:
        if self.probabilities:
            return self.values[bisect(list(accumulate(self.probabilities[:-1])), fraction)]
        return self.values[min(int(fraction * len(self.values)), len(self.values) - 1)]

    def list_values(self) -> Sequence[Any] | None:
        return self.values

    def __contains__(self, value: Any) -> bool:
        return value in self.values


@dataclass(frozen=True)
class Beta:
    """A beta distribution with the `cdf` and `inv_cdf` methods of NormalDist."""

    a: float
    b: float

    def cdf(self, value: float) -> float:
        from scipy.special import betainc

        return float(betainc(self.a, self.b, min(max(value, 0), 1)))

    def inv_cdf(self, fraction: float) -> float:
        from scipy.special import betaincinv

        return float(betaincinv(self.a, self.b, fraction))


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    step: float | None
    is_integer: bool
    """Whether the trainer expects an int."""
    prior: NormalDist | Beta | None = None
    """The distribution of the value, or of its logarithm if `log` is set. None means uniform."""

    def quantize_value(self, value: float) -> float:
        """Return the value in this range that is nearest to `value`."""
        if self.step:
            value = float(f"{round(value / self.step) * self.step:.12g}")
        value = min(max(value, self.low), self.high)
        return round(value) if self.is_integer else float(value)

    def compute_quantile(self, fraction: float) -> float:
        low, high = self._scaled_bounds
        clipped_fraction = min(max(fraction, TAIL_PROBABILITY), 1 - TAIL_PROBABILITY)
        value = self.prior.inv_cdf(clipped_fraction) if self.prior else low + fraction * (high - low)
        return self.quantize_value(math.exp(value) if self.log else value)

    def cdf(self, value: float) -> float:
        """Return the probability that a sample is below `value` before rounding."""
        value = (math.log(value) if value > 0 else -math.inf) if self.log else value
        low, high = self._scaled_bounds
        return self.prior.cdf(value) if self.prior else min(max((value - low) / (high - low), 0), 1)

    @property
    def _scaled_bounds(self) -> tuple[float, float]:
        """The bounds, widened by half a step so that `low` and `high` keep their full probability after rounding."""
        margin = self.step / 2 if self.step and not self.prior else 0
        low, high = self.low - margin, self.high + margin
        return (math.log(low), math.log(high)) if self.log and not self.prior else (low, high)

    def list_values(self) -> Sequence[Any] | None:
        """Return every value, or None if the range is continuous or has more than `MAX_TRIALS` values."""
        if not self.step or (count := round((self.high - self.low) / self.step)) >= MAX_TRIALS:
            return None
        return [self.quantize_value(self.low + index * self.step) for index in range(count + 1)]

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.quantize_value(value) == value


type Dimension = Choice | Range
