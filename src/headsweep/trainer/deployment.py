"""The types with which a trainer describes prediction, export and serving."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class RawInputs:
    examples: Any
    """A sequence with a length. Each item is one input of the predictor: a tensor, an array or a string.

    For a model with multiple inputs, each item is a tuple, or a dict keyed by input name.
    """
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The columns that identify the examples, which are written to the output with the predictions."""


@dataclass(frozen=True)
class Exportable:
    function: Callable[..., Any]
    """The `nn.Module`, or bound method of a module, to export."""
    inputs: dict[str, Tensor]
    """Example arguments of `function` by name, for a batch of two or more."""
    free_axes: tuple[int, ...] = ()
    """The axes of each input that may have any size, besides the first."""


@dataclass(frozen=True)
class Signature:
    """The input and output signature of the MLflow model."""

    input: np.ndarray
    output: np.ndarray
    """An example output array, as `input` is an example input array."""
    requirements: tuple[str, ...] = ()
    """Packages that the predictor imports, besides PyTorch."""
    columns: tuple[str, ...] = ()
    """The input column names, which select and order the columns of a DataFrame input."""
