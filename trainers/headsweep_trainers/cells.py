"""Parses table columns as numbers or episode ids. Every error message names the file, the row and the column."""

import re
from typing import Any

import numpy as np
import pandas as pd

from headsweep import InputError

MISSING_VALUE_MARKERS = ["", "na", "n/a", "nan", "null", "none", "#n/a", "<na>"]


def reject_invalid_cells(column: pd.Series, is_invalid: Any, reason: str) -> None:
    if np.any(is_invalid):
        row = int(np.argmax(is_invalid))
        (file, row_number), cell = column.index[row], column.iloc[row]
        unit = "row" if file.lower().endswith((".parquet", ".pq", ".xlsx")) else "line"
        is_empty = np.ndim(cell) == 0 and (pd.isna(cell) or cell == "")
        text = "the value is missing. Enter a value" if is_empty else f"{str(cell)[:60]!r} {reason}"
        raise InputError(f"{file}, {unit} {row_number}, column {column.name}: {text}.")


def parse_numeric_columns(frame: pd.DataFrame, decimal: str) -> dict[str, np.ndarray]:
    """Return a (rows, dim) array for each column of `frame`, with NaN for missing values.

    `decimal` is the decimal separator. If it is an empty string, the separator is inferred from the values.
    """
    candidates = [{name: _parse_column(frame[name], separator) for name in frame} for separator in decimal or ".,"]
    invalid_masks = [
        {name: _find_invalid_cells(frame[name], values) for name, values in candidate.items()}
        for candidate in candidates
    ]
    invalid_counts = [sum(is_invalid.sum() for is_invalid in masks.values()) for masks in invalid_masks]
    best_index = invalid_counts.index(min(invalid_counts))
    reason = f"is not a finite number. Expected a value such as 1234{(decimal or '.,')[best_index]}5, with no unit"
    for name, is_invalid in invalid_masks[best_index].items():
        reject_invalid_cells(frame[name], is_invalid, reason)
    for name in frame if invalid_counts == [0, 0] else ():
        differs = np.abs(candidates[0][name] - candidates[1][name])[:, 0] > 0
        reject_invalid_cells(frame[name], differs, 'has an ambiguous decimal separator. Set data.decimal to "." or ","')
    return candidates[best_index]


def parse_numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """Parse `column`, with NaN for non-numeric text.

    The thousands separator may be a space, an apostrophe, or whichever of "." and "," is not `decimal`.
    """
    if pd.api.types.is_string_dtype(column):
        column = column.str.replace("\u2212", "-")
        thousands_separator = "," if decimal == "." else "."
        grouping = f"[{thousands_separator}' \u00a0\u202f]"
        grouped = column.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({grouping}\d{{3}})+({re.escape(decimal)}\d*)?")
        column = column.mask(grouped, column[grouped].str.replace(grouping, "", regex=True))
        column = column.mask(column.str.contains(thousands_separator, regex=False)).str.replace(decimal, ".")
    return pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)


def _parse_column(column: pd.Series, decimal: str) -> np.ndarray:
    reject_invalid_cells(column, [column.dtype.kind in "Mm"], "is a time, not a number")
    present = column.dropna()
    if present.empty or not (shape := np.shape(present.iloc[0])):
        return parse_numbers(column, decimal)[:, None]
    # The cells of `column` are vectors, which the parquet format supports.
    reject_invalid_cells(
        present, [np.shape(cell) != shape for cell in present], f"does not have the first row's shape, {shape}"
    )
    vectors = np.stack([np.hstack(cell) for cell in present])
    values = np.full((len(column), vectors.shape[1]), np.nan)
    values[column.notna()] = vectors
    return values


def _find_invalid_cells(column: pd.Series, values: np.ndarray) -> np.ndarray:
    is_invalid, is_missing = np.isinf(values).any(1), np.isnan(values).any(1)
    if pd.api.types.is_string_dtype(column):
        is_invalid[is_missing] = ~column[is_missing].fillna("").str.lower().isin(MISSING_VALUE_MARKERS)
    return is_invalid


def encode_episodes(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return each row's episode index, and the episode names in index order."""
    reject_invalid_cells(column, column.isna() | column.eq(""), "")
    values = pd.to_numeric(column, errors="coerce")
    are_integers = values.notna().all() and (values % 1 == 0).all()
    codes, names = pd.factorize(values.astype(np.int64) if are_integers else column.astype(str), sort=True)
    if not are_integers:
        names_by_frequency = names[np.argsort(-np.bincount(codes), kind="stable")]
        case_variants = names_by_frequency[names_by_frequency.str.casefold().duplicated()]
        reason = "differs from another episode only in letter case. Use one spelling per episode"
        reject_invalid_cells(column, column.isin(case_variants), reason)
    return codes, names.tolist()
