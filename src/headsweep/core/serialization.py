"""Converts NumPy values to Python built-in types, which JSON and `torch.load(weights_only=True)` accept."""

import os
from collections.abc import Mapping
from typing import Any


def to_builtin(value: Any) -> Any:
    """Convert arrays, tensors, tuples and ranges to lists. The result shares no container with `value`."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {to_builtin(key): to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_builtin(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
