"""Reads the probe's examples from a directory of images or from tables."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from headsweep import InputError
from headsweep.toolkit import visible_files
from headsweep_trainers import cells, tables
from headsweep_trainers.arrays import to_relative_paths
from headsweep_trainers.columns import find_column, normalize_name
from headsweep_trainers.probe.settings import Data

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".jfif")
UNSUPPORTED_IMAGE_SUFFIXES = (".heic", ".heif", ".dcm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".pq", ".npz", ".csv.gz", ".tsv.gz")
SPLIT_BY_ALIAS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_BY_ALIAS |= dict.fromkeys(["dev", "val", "valid", "validation"], "dev")
DEFAULT_COLUMN_NAMES = {
    "target": ("label", "target", "class", "category", "y"),
    "group": ("group",),
    "split": ("split",),
    "inputs": ("text", "sentence", "image", "path", "file"),
}
ROW_ID_COLUMNS = ("id", "index", "unnamed: 0", "__index_level_0__")

type InputKind = Literal["image", "text", "numbers"]


@dataclass(frozen=True)
class Examples:
    kind: InputKind
    inputs: Any
    """The inputs are image paths, texts, or an array of shape (examples, width)."""
    files: list[str]
    targets: pd.Series | None = None
    """`targets` is indexed by (file, row number), so that error messages can name the location of a value."""
    split_labels: np.ndarray | None = None
    """Each example's split (train, dev or test), if the data has a predefined split."""
    groups: pd.Series | None = None
    input_columns: list[str] = field(default_factory=list)
    """The names of the input columns, if the data is a table."""
    display_columns: dict[str, Sequence[Any]] = field(default_factory=dict)
    """The columns that identify each example in reports and predictions."""
    decimal: str = "."
    notes: list[str] = field(default_factory=list)
    pixel_range: list[float] | None = None


def parse_split_name(name: object) -> str | None:
    """Return train, dev, test or None for a `name` such as val, training_set or test-00001.parquet."""
    matching_splits = {
        SPLIT_BY_ALIAS[word] for word in re.findall("[a-z]+", normalize_name(name)) if word in SPLIT_BY_ALIAS
    }
    return matching_splits.pop() if len(matching_splits) == 1 else None


def read_examples(data: Data, has_labels: bool = True) -> Examples:
    if data.path.lower().endswith(".zip"):
        raise InputError(f"{data.path} is an archive. Unzip it, and set data.path to the directory.")
    files = visible_files(data.path)
    images = [file for file in files if file.lower().endswith(IMAGE_SUFFIXES)]
    table_files = [
        x for x in files if x.lower().endswith(TABLE_SUFFIXES) and os.path.dirname(x) == data.path.rstrip(os.sep)
    ]
    if split_by_file := {file: split_name for file in table_files if (split_name := parse_split_name(Path(file).name))}:
        train_first = dict(sorted(split_by_file.items(), key=lambda item: item[1] != "train"))
        examples = _read_table_examples(train_first, data, has_labels)
        if len(table_files) > len(set(split_by_file.values())):
            descriptions = (f"{Path(file).name} is {split_by_file.get(file, 'ignored')}" for file in table_files[:20])
            examples.notes.append(f"Table assignment: {', '.join(descriptions)}.")
        return examples
    if not (images or os.path.isdir(data.path)):
        return _read_table_examples({data.path: ""}, data, has_labels)
    if unsupported_file := next((file for file in files if file.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES)), None):
        raise InputError(f"{unsupported_file} is in a format that Pillow can't read. Save it as JPEG or PNG.")
    if not images:
        raise InputError(
            f"{data.path} has no data. Expected <class>/<image>, optionally within train, val and test, "
            "or tables such as train.csv and test.csv. For one table, set data.path to the file."
        )
    return _read_image_examples(images, data, has_labels)


def _read_image_examples(images: list[str], data: Data, has_labels: bool) -> Examples:
    if not data.backbone:
        raise InputError(
            f"data.backbone: the images in {data.path} need a pretrained model, such as facebook/dinov2-small."
        )
    names = to_relative_paths(images, data.path)
    if not has_labels:
        return Examples("image", images, images, display_columns={"path": names})
    parent_directories = [name.split(os.sep)[:-1] for name in names]
    has_split_directories = any(len(parents) > 1 and parse_split_name(parents[0]) for parents in parent_directories)
    for file, parents in zip(images, parent_directories, strict=True):
        if len(parents) <= has_split_directories or (has_split_directories and not parse_split_name(parents[0])):
            layout = "<train, val or test>/<class>" if has_split_directories else "<class>"
            raise InputError(f"{file} has no class directory. Move it into {data.path}/{layout}/, or remove it.")
    directories = sorted({parents[0] for parents in parent_directories})
    split_names = [
        name
        for name in directories
        if normalize_name(name) in SPLIT_BY_ALIAS or (parse_split_name(name) and "set" in normalize_name(name))
    ]
    if not has_split_directories and len(split_names) > 1:
        raise InputError(
            f"{data.path}: {' and '.join(split_names)} are splits, but they have no class directories. Move the images "
            "into <split>/<class>/, or set data.path to a table of image paths and labels."
        )
    index = pd.MultiIndex.from_arrays([images, [0] * len(images)])
    targets = pd.Series([parents[has_split_directories] for parents in parent_directories], index, name="class")
    split_labels = (
        np.array([parse_split_name(parents[0]) for parents in parent_directories]) if has_split_directories else None
    )
    return Examples("image", images, images, targets, split_labels, display_columns={"path": names})


def _read_table_examples(files: dict[str, str], data: Data, has_labels: bool) -> Examples:
    """Read `files`, which maps each path to its split or an empty string. The first file determines the columns."""
    roles: dict[str, list[str]] = {}
    first_roles: dict[str, list[str]] = {}

    def select_columns(column_names: list[str], source: str) -> list[str]:
        roles.update(_assign_column_roles(data, column_names, source, has_labels))
        if "group" in first_roles:
            roles["group"] = [
                name for name in column_names if normalize_name(name) in map(normalize_name, first_roles["group"])
            ]
        return [name for names in roles.values() for name in names]

    frames = []
    for file, split_name in files.items():
        expected_columns = [
            *(data.inputs or DEFAULT_COLUMN_NAMES["inputs"]),
            *([data.target] if data.target else DEFAULT_COLUMN_NAMES["target"]),
        ]
        is_arrays = file.lower().endswith(".npz")
        frame = (
            _read_npz_table(file, select_columns)
            if is_arrays
            else tables.read_tables([file], expected_columns, select_columns, data.encoding, has_labels)
        )
        if frame.empty:
            raise InputError(f"{file} has no rows.")
        first_roles = first_roles or dict(roles)
        # `group` is reset to None, because a test file does not need a group column.
        resolved_settings = {
            "inputs": first_roles["inputs"],
            "target": next(iter(first_roles.get("target", ())), None),
            "group": None,
        }
        if split_name != "test" and first_roles.get("group") and not roles["group"]:
            raise InputError(f"data.group: {file} has no column {first_roles['group'][0]}.")
        data = data.model_copy(update=resolved_settings)
        names = dict(zip(roles["inputs"], data.inputs or (), strict=True))
        names |= {roles[key][0]: f"<{key}>" for key in ("target", "group", "split") if roles.get(key)}
        frames.append(frame.rename(columns=names).assign(**{"<split>": split_name} if split_name else {}))
    decimals = {frame.attrs.get("decimal", ".") for frame in frames}
    frame, decimal = pd.concat(frames), data.decimal or (decimals.pop() if len(decimals) == 1 else "")
    columns = data.inputs or []
    kind, inputs = _parse_inputs(frame[columns], data, decimal)
    display_columns = {name: frame[name].tolist() for name in first_roles["id"]}
    display_columns |= (
        {"row": [row for _, row in frame.index]} if kind == "numbers" else {columns[0]: frame[columns[0]].tolist()}
    )
    split_labels = None
    if "<split>" in frame:
        split_names = frame["<split>"].map(parse_split_name).rename(next(iter(first_roles.get("split", ())), ""))
        cells.reject_invalid_cells(
            frame["<split>"].rename(split_names.name), split_names.isna(), "is not train, validation or test"
        )
        split_labels = split_names.to_numpy(str)
    targets, groups = (
        frame[f"<{x}>"].rename(first_roles[x][0]) if first_roles.get(x) else None for x in ("target", "group")
    )
    all_files = [*files, *(dict.fromkeys(inputs) if kind == "image" else ())]
    return Examples(kind, inputs, all_files, targets, split_labels, groups, columns, display_columns, decimal)


def _assign_column_roles(data: Data, column_names: list[str], source: str, has_labels: bool) -> dict[str, list[str]]:
    def find_default_column(key: str) -> list[str]:
        return [
            name
            for default_name in DEFAULT_COLUMN_NAMES[key]
            for name in column_names
            if normalize_name(name) == default_name and name not in input_columns
        ][:1]

    input_columns = [find_column(name, column_names, source, "inputs") for name in data.inputs or ()]
    roles = {"id": [name for name in column_names if normalize_name(name) == "id" and name not in input_columns]}
    for key in ("target", "group", "split") if has_labels else ():
        roles[key] = (
            [find_column(name, column_names, source, key)]
            if (name := getattr(data, key, None))
            else find_default_column(key)
        )
    if has_labels and not roles["target"]:
        raise InputError(f"data.target: no default column in {source}. Choose from: {', '.join(column_names)}.")
    if has_labels and roles["target"][0] in input_columns:
        raise InputError(f"data.inputs: {roles['target'][0]} is the target, so it can't be an input too.")
    assigned_columns = {name for names in roles.values() for name in names}
    remaining_columns = [
        name for name in column_names if name not in assigned_columns and normalize_name(name) not in ROW_ID_COLUMNS
    ]
    inputs = input_columns or (
        find_default_column("inputs") if data.backbone and len(remaining_columns) > 1 else remaining_columns
    )
    if not inputs or (data.backbone and len(inputs) > 1):
        expected = "one column of texts or image paths" if data.backbone else "at least one input column"
        raise InputError(f"data.inputs: expected {expected} in {source}. Choose from: {', '.join(column_names)}.")
    return roles | {"inputs": inputs}


def _read_npz_table(path: str, select_columns: tables.ColumnSelector) -> pd.DataFrame:
    """Read saved embeddings from an .npz file, with one column per array."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in select_columns(archive.files, path)}
        frame = pd.DataFrame({name: list(array) if array.ndim > 1 else array for name, array in arrays.items()})
    except InputError:
        raise
    except Exception as error:  # zipfile, NumPy and pandas raise different exception types.
        raise InputError(f"{path} does not contain arrays with one row per example ({error}).") from None
    return pd.concat({path: frame.rename(index=lambda row: row + 1)})


def _parse_inputs(frame: pd.DataFrame, data: Data, decimal: str) -> tuple[InputKind, Any]:
    if not data.backbone:
        try:
            numbers = cells.parse_numeric_columns(frame, decimal)
        except InputError as error:
            hint = " To exclude this column, set data.inputs. For text, set data.backbone."
            raise InputError(f"{error}{hint * ('finite number' in str(error))}") from None
        for name, values in numbers.items():
            cells.reject_invalid_cells(
                frame[name], np.isnan(values).any(1), "is a missing value. Enter a value, or delete the row"
            )
        return "numbers", np.hstack(list(numbers.values()))
    column = frame.iloc[:, 0]
    cells.reject_invalid_cells(column, column.isna() | column.eq(""), "")
    cells.reject_invalid_cells(
        column, [not isinstance(cell, str) for cell in column], "is neither text nor an image's path"
    )
    if column.str.lower().str.endswith(IMAGE_SUFFIXES).mean() < 0.5:
        return "text", column.tolist()
    paths = [os.path.join(os.path.dirname(file), cell.replace("\\", "/")) for (file, _), cell in column.items()]
    cells.reject_invalid_cells(
        column,
        [not os.path.isfile(path) for path in paths],
        "is not a file. Paths are relative to the table's directory",
    )
    return "image", paths
