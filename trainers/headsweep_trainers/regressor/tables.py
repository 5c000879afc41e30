"""Reads a series from CSV, Excel or parquet tables."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from headsweep import InputError
from headsweep_trainers import cells, tables
from headsweep_trainers.columns import find_column, normalize_name
from headsweep_trainers.regressor import times
from headsweep_trainers.regressor.series import DEFAULT_COLUMNS, Series, select_columns
from headsweep_trainers.regressor.settings import Data

DEFAULT_INDEX_COLUMNS = {
    "episode": ("episode_index", "episode"),
    "time": ("frame_index", "timestamp", "datetime", "date", "time", "step"),
}


def read_table(files: Sequence[str], data: Data) -> Series:
    expected_columns = [
        name for key, default_names in DEFAULT_COLUMNS.items() for name in getattr(data, key) or default_names
    ]
    frame = tables.read_tables(
        files,
        expected_columns,
        lambda column_names, path: chain(*_assign_column_roles(data, column_names, path)),
        data.encoding,
    )
    source, column_names = files[0], list(frame.columns)
    if frame.empty:
        raise InputError(f"{source} has no rows.")
    observations, targets, episode, time = _assign_column_roles(data, column_names, source)
    codes, episodes = cells.encode_episodes(frame[episode[0]]) if episode else (np.zeros(len(frame), int), [0])
    order, gaps = np.argsort(codes, kind="stable"), np.empty(0, int)
    if time:
        timestamps = frame[time[0]].astype(str) + " " + frame[time[1]].astype(str) if time[1:] else frame[time[0]]
        order, gaps = times.order_rows(timestamps.rename(" and ".join(time)), codes, data)
    value_columns = list(dict.fromkeys([*observations, *targets]))
    numbers = cells.parse_numeric_columns(frame[value_columns], data.decimal or frame.attrs["decimal"])
    columns = {name: values[order] for name, values in numbers.items()}
    return Series(columns, observations, targets, np.bincount(codes).cumsum(), episodes, list(files), gaps.tolist())


def _assign_column_roles(data: Data, column_names: list[str], source: str) -> list[list[str]]:
    """Return the column names of the observations, the targets, the episode and the time."""
    roles = [select_columns(data, key, column_names, source) for key in DEFAULT_COLUMNS]
    for key, default_names in DEFAULT_INDEX_COLUMNS.items():
        if (configured_name := getattr(data, key)) is not None:
            roles.append([find_column(configured_name, column_names, source, key)] if configured_name else [])
        else:
            matches = [
                name for default_name in default_names for name in column_names if normalize_name(name) == default_name
            ]
            roles.append(matches[: 2 if list(map(normalize_name, matches[:2])) == ["date", "time"] else 1])
    return roles
