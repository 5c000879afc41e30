"""Determines whether `split` passes the values of its data file to the model unchanged, on all dev rows."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from headsweep.inference.comparison import to_array
from headsweep.trainer.base import Trainer
from headsweep.trainer.scored_call import SINGLE_INPUT

type Batches = Iterator[dict[str, Any]]


def has_transformed_arrays(path: str, batches: Batches) -> bool:
    """Return whether the .npy or .npz file at `path` matches the input shapes of `batches`, but not the values."""
    if not path.lower().endswith((".npy", ".npz")):
        return False
    stored, first = np.load(path, "r"), next(batches)
    archive = dict.fromkeys(first, stored) if isinstance(stored, np.ndarray) else stored
    arrays = {name: archive[name] for name in first if name in archive}
    arrays = {name: array for name, array in arrays.items() if array.shape[1:] == first[name].shape[1:]}
    return bool(arrays) and not _are_rows_in_arrays(chain([first], batches), arrays)


def find_columns(trainer: Trainer, batches: Batches) -> list[str]:
    """Return `trainer.columns` if the model's single input equals those columns of the data file, or else []."""
    columns, path = getattr(trainer, "columns", None), trainer.data.path
    if not isinstance(columns, list | tuple | np.ndarray):
        return []
    names, first = list(map(str, columns)), next(batches)
    if SINGLE_INPUT in first and first[SINGLE_INPUT].shape[1:] == (len(names),):
        import pandas as pd

        with suppress(OSError, ValueError, KeyError):
            is_parquet = Path(path).suffix in (".parquet", ".pq")
            table = pd.read_parquet(path) if is_parquet else pd.read_csv(path, usecols=names)
            if _are_rows_in_arrays(chain([first], batches), {SINGLE_INPUT: table[names].to_numpy()}):
                return names
    return []


def _are_rows_in_arrays(batches: Batches, arrays: dict[str, np.ndarray]) -> bool:
    hashes: dict[str, set[int]] = {}
    for batch in batches:
        for name, array in arrays.items():
            rows = to_array(batch[name])
            if name not in hashes:
                hashes[name] = {hash(np.asarray(row, rows.dtype).tobytes()) for row in array}
            if not hashes[name].issuperset(hash(row.tobytes()) for row in rows):
                return False
    return True
