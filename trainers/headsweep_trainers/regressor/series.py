"""Episodes of observations and targets, read from zarr, LeRobot or table data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headsweep import InputError
from headsweep.toolkit import visible_files
from headsweep_trainers.columns import find_column, normalize_name
from headsweep_trainers.regressor import example
from headsweep_trainers.regressor.settings import Data

DEFAULT_COLUMNS = {"observations": ("state", "observation.state"), "targets": ("action",)}


@dataclass(frozen=True)
class Series:
    columns: dict[str, np.ndarray]
    """Each column has shape (steps, dim), with all episodes concatenated in time order. NaN is a missing value."""
    observation_columns: list[str]
    target_columns: list[str]
    episode_ends: np.ndarray
    """The exclusive end index of each episode."""
    episode_names: list[Any]
    files: list[str]
    gap_indices: Sequence[int] = ()
    """The indices of the steps that follow a gap in time."""


def read_series(data: Data) -> Series:
    from headsweep_trainers.regressor.tables import read_table

    path = Path(data.path)
    if data.path == "example":
        file, default_settings = example.get_example_table(data.series)
        updates = {name: value for name, value in default_settings.items() if getattr(data, name) is None}
        return read_table([file], data.model_copy(update=updates))
    if path.name.lower().endswith(".zarr.zip"):
        raise InputError(
            f"{path} is a zipped zarr. Unzip it, and set data.path to the directory that contains data/ and meta/."
        )
    if path.is_file():
        return read_table([data.path], data)
    if (path / "meta" / "episode_ends").is_dir():
        return _read_zarr(path, data)
    if files := [file for file in visible_files(str(path / "data")) if file.endswith(".parquet")]:
        return read_table(files, data)
    raise InputError(
        f"{path} is neither a zarr with meta/episode_ends nor a LeRobot directory with data/*.parquet. "
        "For a table, set data.path to the file."
    )


def select_columns(data: Data, setting_name: str, column_names: Collection[str], source: str) -> list[str]:
    if getattr(data, setting_name) == []:  # The target list is empty when the data is only used for prediction.
        return []
    names: Sequence[str] = (
        getattr(data, setting_name)
        or [name for name in column_names if normalize_name(name) in DEFAULT_COLUMNS[setting_name]][:1]
    )
    if not names:
        raise InputError(f"data.{setting_name}: no default column in {source}. Choose from: {', '.join(column_names)}.")
    return [find_column(name, column_names, source, setting_name) for name in names]


def _read_zarr(path: Path, data: Data) -> Series:
    import zarr

    keys = sorted(child.name for child in path.glob("data/*") if child.is_dir())
    observations, targets = (select_columns(data, setting_name, keys, str(path)) for setting_name in DEFAULT_COLUMNS)
    name_by_array_path = {"meta/episode_ends": "ends"} | {f"data/{name}": name for name in (*observations, *targets)}
    arrays = {}
    for array_path in name_by_array_path:
        try:
            # Reject pickle codecs, because unpickling can execute arbitrary code.
            metadata_files = [file for name in (".zarray", "zarr.json") for file in (path / array_path).glob(name)]
            if any(b"pickle" in file.read_bytes() for file in metadata_files):
                raise ValueError("it is stored with a pickle codec")
            arrays[array_path] = np.asarray(zarr.open_array(path / array_path, mode="r")[...], np.float64)
        except (OSError, ValueError, TypeError, RuntimeError, KeyError) as error:
            raise InputError(f"{path / array_path} is not a readable array of numbers ({error}).") from None
    ends = arrays.pop("meta/episode_ends").astype(np.int64)
    if ends.ndim != 1 or not len(ends) or (np.diff(ends, prepend=0) < 0).any():
        raise InputError(f"{path}/meta/episode_ends must be a non-empty, non-decreasing 1-D array.")
    for array_path, array in arrays.items():
        if len(array) != ends[-1]:
            raise InputError(
                f"{path / array_path} has {len(array)} steps, but the last value of meta/episode_ends is {ends[-1]}."
            )
        if np.isinf(array).any():
            raise InputError(f"{path / array_path} has an infinite value at step {np.argwhere(np.isinf(array))[0][0]}.")
    columns = {name_by_array_path[array_path]: array.reshape(len(array), -1) for array_path, array in arrays.items()}
    files = [file for array_path in name_by_array_path for file in visible_files(str(path / array_path))]
    return Series(columns, observations, targets, ends, list(range(len(ends))), files)
