"""Decides whether two sweeps were scored on the same dev examples."""

from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from headsweep.data.default_loader import read_examples
from headsweep.data.splits import summarize_example
from headsweep.state.rng import preserve_global_rng_state, seed_global_generators

MAX_SAMPLE_SIZE = 512


def sample_dev_rows(dev: Any) -> list[list[float]]:
    """Return one summary value per tensor, for up to MAX_SAMPLE_SIZE examples of `dev`."""
    with preserve_global_rng_state():
        if isinstance(dev, IterableDataset):
            seed_global_generators(0)
            return [summarize_example(example) for example in islice(dev, MAX_SAMPLE_SIZE)]
        indices = range(0, len(dev), -(-len(dev) // MAX_SAMPLE_SIZE))
        return [summarize_example(read_examples(dev, [index], seed=0)[0]) for index in indices]


def have_same_rows(first: list[list[float]], second: list[list[float]]) -> bool:
    """Return whether `first` and `second`, two results of `sample_dev_rows`, describe the same examples.

    Preprocessing may differ between sweeps, so one matching column suffices if most of its values are distinct.
    """
    if len(first) != len(second):
        return False
    fields, other_fields = ([np.sort(column) for column in zip(*rows, strict=False)] for rows in (first, second))
    matches = [any(np.allclose(field, other, rtol=1e-4, atol=1e-6) for other in other_fields) for field in fields]
    is_identifying = (2 * len(set(field)) > len(field) for field in fields)
    return all(matches) or any(map(bool.__and__, matches, is_identifying))
