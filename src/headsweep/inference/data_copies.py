"""Creates modified copies of a data file or directory, to test whether `split` encodes each row independently."""

import csv
import io
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from headsweep.core.errors import InputError
from headsweep.storage.fingerprint import visible_files

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".data")
MAX_FILES_PER_DIRECTORY = 30


@contextmanager
def create_copy(path: Path, write: Callable[[Path], Any]) -> Iterator[str]:
    """Call `write` on a temporary path, and yield that path. Its directory has symlinks to the siblings of `path`."""
    with tempfile.TemporaryDirectory() as directory:
        for sibling in set(path.parent.iterdir()) - {path}:
            Path(directory, sibling.name).symlink_to(sibling)
        write(Path(directory, path.name))
        yield f"{directory}/{path.name}"


def link_file_subset(source: Path, target: Path) -> None:
    """Symlink the files of `source` into `target`. Some files with the most common suffix are omitted."""
    files, counts = list(map(Path, visible_files(str(source)))), Counter[Path]()
    suffixes = Counter(file.suffix for file in files)
    for file in files:
        is_example = suffixes[file.suffix] == max(suffixes.values())
        counts[file.parent] += is_example
        if not is_example or (counts[file.parent] % 3 and counts[file.parent] <= MAX_FILES_PER_DIRECTORY):
            (link := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


def write_reordered_columns(source: Path, training_file: Path, target: Path) -> None:
    """Write the table `source` with the column order of `training_file`, or symlink it if the order is the same."""
    delimiter = "\t" if source.suffix.lower() == ".tsv" else ","
    with source.open(encoding="latin-1", newline="") as file, training_file.open(encoding="latin-1") as training:
        rows, order = csv.DictReader(file, delimiter=delimiter), next(csv.reader(training, delimiter=delimiter), [])
        names = list(rows.fieldnames or ())
        reordered = [name for name in order if name in names] + [name for name in names if name not in order]
        if reordered == names or len(set(names)) < len(names):
            return os.symlink(source, target)
        with target.open("w", encoding="latin-1", newline="") as output:
            writer = csv.DictWriter(output, reordered, extrasaction="ignore", delimiter=delimiter)
            writer.writerows([dict(zip(names, names, strict=True)), *rows])


def create_row_writer(path: Path, row_count: int) -> Callable[[Path, list[int]], Any]:
    """Return a function that takes a target path and row indices, and writes those rows of `path` to the target.

    Raise InputError unless `path` has `row_count` rows.
    """
    suffix, counts = path.suffix.lower(), set[int]()
    if suffix in TEXT_SUFFIXES:
        records = _read_records(path)
        header, counts = records[: len(records) - row_count], {len(records), len(records) - 1}
        if row_count in counts:
            return lambda target, rows: _write_records(target, [*header, *(records[len(header) + x] for x in rows)])
    elif suffix == ".npy":
        if len(array := np.load(path, "r")) == row_count:
            return lambda target, rows: np.save(target, array[rows])
    elif suffix == ".npz":
        arrays = dict(np.load(path))
        if row_count in (counts := {len(array) for array in arrays.values() if array.ndim}):
            per_row = {name: array for name, array in arrays.items() if array.shape[:1] == (row_count,)}
            return lambda target, rows: np.savez(target, **arrays | {name: x[rows] for name, x in per_row.items()})
    elif suffix in (".parquet", ".pq"):
        from pyarrow import parquet

        table = parquet.read_table(path)
        if row_count in (counts := {len(table)}):
            return lambda target, rows: parquet.write_table(table.take(rows), target)
    else:
        raise InputError(f"The order in which `split` reads {path} cannot be verified.")
    raise InputError(f"`split` gives {row_count:,} examples, not one for each row of {path}.")


def _write_records(path: Path, records: list[str]) -> None:
    path.write_text("".join(records), "latin-1", newline="")


def _read_records(path: Path) -> list[str]:
    """Return the non-blank records of `path` unparsed. Latin-1 preserves every byte."""
    lines = io.StringIO(path.read_text("latin-1", newline=""), newline="").readlines()
    reader, records, start = csv.reader(lines), [], 0
    for end in (reader.line_num for _ in reader) if path.suffix.lower() == ".csv" else range(1, len(lines) + 1):
        records.append("".join(lines[start:end]).rstrip("\r\n") + "\n")
        start = end
    return [record for record in records if record.strip()]
