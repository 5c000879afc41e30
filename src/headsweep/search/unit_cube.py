"""Encodes a search space as the unit cube, in which a uniform point is a random sample of the space."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from headsweep.config.distributions import Choice, Dimension
from headsweep.config.space import SearchSpace, Values

MAX_CELLS = 100  # A range with more values than this is treated as continuous.
MAX_CATEGORIES = 64  # Categories beyond this count share feature columns.


class _Axis:
    """Encodes one dimension. Numeric choices are ordinal, and other choices are categorical and equidistant."""

    def __init__(self, dimension: Dimension) -> None:
        self._dimension = dimension
        points = list(dimension.list_values() or ())
        self.ordered = all(type(value) in (int, float) for value in points)
        self.points: list[Any] = []
        if isinstance(dimension, Choice):
            order = np.argsort(points) if self.ordered else np.arange(len(points))
            widths = np.array(dimension.probabilities or [1 / len(points)] * len(points))[order]
            self.points, self._edges = [points[index] for index in order], np.cumsum([0, *widths])
        elif 0 < len(points) <= MAX_CELLS:
            inner_edges = [dimension.cdf((lower + upper) / 2) for lower, upper in pairwise(points)]
            self.points, self._edges = points, np.array([0, *inner_edges, 1])
        self.has_floats = any(type(value) is float for value in points)
        self.width = 1 if self.ordered else min(len(self.points), MAX_CATEGORIES)

    def decode_position(self, position: float) -> Any:
        return self.points[self._find_cells(position)] if self.points else self._dimension.compute_quantile(position)

    def encode_value(self, value: Any) -> float:
        """Return the position of `value` in [0, 1], or NaN if this axis cannot encode it."""
        if value in self.points:
            return self._compute_midpoints(self.points.index(value))
        if not self.ordered or type(value) not in (int, float):
            return np.nan
        if isinstance(self._dimension, Choice):
            return float(np.interp(value, self.points, self._compute_midpoints(np.arange(len(self.points)))))
        return self._dimension.cdf(value)

    def compute_features(self, positions: np.ndarray) -> np.ndarray:
        """Return features of shape (n, width). NaN denotes an inactive parameter, which is encoded as the midpoint."""
        is_defined = ~np.isnan(positions)
        if not self.ordered:
            one_hot = self._find_cells(positions)[:, None] % self.width == np.arange(self.width)
            return 0.5 * (one_hot & is_defined[:, None])
        quantized = self._compute_midpoints(self._find_cells(positions)) if self.points else positions
        return np.where(is_defined, quantized, 0.5)[:, None]

    def _find_cells(self, positions: Any) -> Any:
        return np.searchsorted(self._edges[1:-1], positions, side="right")

    def _compute_midpoints(self, cells: Any) -> Any:
        return (self._edges[cells] + self._edges[cells + 1]) / 2


class UnitCubeEncoder:
    def __init__(
        self,
        dimensions: Mapping[str, Dimension],
        fixed: Values,
        conditional: Sequence[str] = (),
        is_active: Callable[[str, Values], bool] = lambda *_: True,
    ) -> None:
        """Build the axes. Each conditional dimension must come after the dimensions that it depends on."""
        self._axes = {name: _Axis(dimension) for name, dimension in dimensions.items()}
        self._fixed, self._conditional, self._is_active = fixed, conditional, is_active
        self.size = len(self._axes)
        widths = [axis.width for axis in self._axes.values()]
        self.feature_axes = np.array([index for index, width in enumerate(widths) for _ in range(width)])
        """The axis index of each feature column."""
        self.discrete_axes = np.array([bool(x.points) and not x.has_floats for x in self._axes.values()], bool)
        """A mask of the axes with few values that are not floats, which usually determine a model's structure."""

    @classmethod
    def from_space(cls, space: SearchSpace) -> Self:
        swept = {name: dimension for name, dimension in space.dimensions.items() if name in space.swept}
        fixed = {name: value for name, value in space.sample_at_quantiles([]).items() if name not in swept}
        return cls(swept, fixed, list(filter(space.is_conditional, swept)), space.is_active)

    def find_axes(self, names: Collection[str]) -> np.ndarray:
        """Return a mask of the axes of the parameters `names`, including their nested parameters."""
        return np.array([name in names or name.partition(".")[0] in names for name in self._axes], bool)

    def decode_point(self, point: np.ndarray) -> Values:
        """Return the values of the active parameters at `point`."""
        decoded = dict(self._fixed)
        for (name, axis), position in zip(self._axes.items(), point.tolist(), strict=True):
            if name not in self._conditional or self._is_active(name, decoded):
                decoded[name] = axis.decode_position(position)
        return decoded

    def encode_values(self, values: Values) -> np.ndarray:
        """Return the point for `values`, with NaN for inactive and missing parameters."""
        active = {name for name in self._axes if name in values and self._is_active(name, values)}
        return np.array([x.encode_value(values[name]) if name in active else np.nan for name, x in self._axes.items()])

    def mask_inactive_parameters(self, points: np.ndarray) -> np.ndarray:
        if not self._conditional:
            return points
        active = [[name in values for name in self._axes] for values in map(self.decode_point, points)]
        return np.where(active, points, np.nan)

    def compute_features(self, points: np.ndarray) -> np.ndarray:
        """Return the features of `points`, which are equal for points that decode to the same values."""
        return np.hstack([axis.compute_features(points[:, index]) for index, axis in enumerate(self._axes.values())])
