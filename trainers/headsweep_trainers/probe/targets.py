"""Encodes a target column as class indices or as numbers."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from headsweep import InputError
from headsweep_trainers import cells
from headsweep_trainers.probe.examples import Examples

MAX_INTEGER_CLASSES = 20
MAX_CLASSES = 50_000


def find_classes(examples: Examples, task: str, label_case: str | None) -> list[str] | None:
    """Return the sorted class names, or None for a regression."""
    column = _get_target_column(examples)
    numbers = np.fmin.reduce([abs(cells.parse_numbers(column, sign)) for sign in examples.decimal or ".,"])
    is_missing = column.astype(str).str.lower().isin(cells.MISSING_VALUE_MARKERS).to_numpy()
    is_numeric = examples.input_columns and np.isfinite(numbers[~is_missing]).mean() > 0.9
    cells.reject_invalid_cells(
        column, is_missing & bool(is_numeric), "is a missing value. Enter a value, or delete the row"
    )
    if (
        examples.input_columns
        and (suspect_labels := column[is_missing & ~column.astype(str).str.lower().eq("none")]).size
    ):
        examples.notes.append(
            f"{suspect_labels.iloc[0]} is treated as a class. If it means that a label is missing, drop those rows."
        )
    if task == "regress" or (task == "auto" and is_numeric and (np.nan_to_num(numbers) % 1).any()):
        return None
    labels = _normalize_labels(column)
    if task == "auto" and is_numeric and (count := labels.nunique()) > MAX_INTEGER_CLASSES:
        raise InputError(
            f"data.task: {column.name} has {count:,} distinct integers. Set it to `classify` or `regress`."
        )
    # Among spellings that differ only in letter case, the most frequent one is the class name.
    spellings = labels.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    is_variant = spellings.str.casefold().duplicated()
    if is_variant.any() and label_case is None:
        variants = spellings[spellings.str.casefold() == spellings[is_variant][0].casefold()]
        raise InputError(
            f"data.label_case: the labels {' and '.join(variants)} differ only in letter case. "
            "Set it to `merge` if they are one class, or `distinct` if they are not."
        )
    classes = (spellings if label_case == "distinct" else spellings[~is_variant]).tolist()
    if not 2 <= len(classes) <= MAX_CLASSES:
        description = f"only one class, {classes[0]}" if len(classes) == 1 else f"over {MAX_CLASSES:,} classes"
        raise InputError(f"data.target: {column.name} has {description}.")
    return sorted(classes, key=lambda name: (int(name) if name.isdecimal() else -1, name.casefold(), name))


def encode_targets(examples: Examples, classes: list[str] | None) -> Tensor:
    column = _get_target_column(examples)
    if classes is None:
        (values,) = cells.parse_numeric_columns(column.to_frame(), examples.decimal).values()
        cells.reject_invalid_cells(column, np.isnan(values).any(1) | (values.shape[1] > 1), "is not one number")
        return torch.tensor(values[:, 0])
    index_by_name = {name.casefold(): index for index, name in enumerate(classes)}
    if len(index_by_name) < len(classes):  # Some classes differ only in letter case.
        class_indices = _normalize_labels(column).map({name: index for index, name in enumerate(classes)})
    else:
        class_indices = _normalize_labels(column).str.casefold().map(index_by_name)
    class_names = ", ".join(classes[:20]) + ", ..." * (len(classes) > 20)
    if not examples.input_columns and class_indices.isna().any():
        row = class_indices.isna().argmax()
        raise InputError(
            f"{column.index[row][0]} has the label {column.iloc[row]!r}, "
            f"which is not one of the checkpoint's classes: {class_names}."
        )
    cells.reject_invalid_cells(column, class_indices.isna(), f"is not one of the checkpoint's classes: {class_names}")
    return torch.tensor(class_indices.to_numpy(np.int64))


def _get_target_column(examples: Examples) -> pd.Series:
    column = examples.targets
    assert column is not None
    cells.reject_invalid_cells(column, column.isna() | column.eq(""), "")
    return column


def _normalize_labels(column: pd.Series) -> pd.Series:
    """Convert `column` to NFC strings, and strip the ".0" that spreadsheets append to integer labels."""
    return column.astype(str).str.normalize("NFC").str.replace(r"^(-?\d+)[.,]0$", r"\1", regex=True)
