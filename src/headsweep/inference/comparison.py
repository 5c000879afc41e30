"""Compares the outputs of two implementations of a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

RANGE_TOLERANCE = 1e-3  # The tolerance is relative to an output's range (maximum minus minimum).
MAGNITUDE_TOLERANCE = 3e-5  # The tolerance is relative to an output's largest magnitude.
ABSOLUTE_TOLERANCE = 2e-6


def to_array(value: Any) -> np.ndarray:
    """Convert `value` to an array. NumPy has no bfloat16, so 16-bit floats become float32."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy(force=True)


def are_outputs_close(expected: Mapping[Any, Any], actual: Mapping[Any, Any]) -> bool:
    if expected.keys() != actual.keys():
        return False
    for name in expected:
        left, right = (to_array(outputs[name]).astype(np.float64) for outputs in (expected, actual))
        finite = left[np.isfinite(left)] if np.isfinite(left).any() else np.zeros(1)
        tolerance = RANGE_TOLERANCE * np.ptp(finite) + MAGNITUDE_TOLERANCE * np.abs(finite).max() + ABSOLUTE_TOLERANCE
        if left.shape != right.shape or not np.allclose(left, right, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True


def are_values_equal(expected: Mapping[Any, Any], actual: Mapping[Any, Any]) -> bool:
    """Compare with a per-element relative tolerance, so that large values do not mask changes in small values."""
    pairs = ((to_array(expected[name]), to_array(actual[name])) for name in expected)
    return expected.keys() == actual.keys() and all(
        left.shape == right.shape and np.allclose(left, right, rtol=1e-6, atol=1e-7, equal_nan=True)
        for left, right in pairs
    )
