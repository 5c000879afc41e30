"""Reads CSV, Excel and parquet tables, and detects their header row and separators."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import pandas as pd

from headsweep import InputError
from headsweep_trainers.columns import normalize_name

MAX_HEADER_LINES = 30
TEXT_READ_OPTIONS = {"header": None, "dtype": str, "keep_default_na": False}

type ColumnSelector = Callable[[list[str], str], Iterable[str]]
"""A column selector maps a file's column names and its path to the columns to read."""


def read_tables(
    files: Sequence[str],
    expected_columns: Iterable[str],
    select_columns: ColumnSelector,
    encoding: str | None,
    skip_empty_rows: bool = True,
) -> pd.DataFrame:
    """Concatenate `files` into a table indexed by (file, row number). `expected_columns` identifies the header row.

    The result's `attrs["decimal"]` is the decimal separator, if the file format determines it. If `skip_empty_rows` is
    false, an empty row between data rows raises `InputError`, because skipping it would misalign the predictions.
    """
    frames = {
        file: _read_table(file, set(map(normalize_name, expected_columns)), select_columns, encoding) for file in files
    }
    for file, frame in frames.items():
        if (line := frame.attrs.pop("empty_row", None)) and not skip_empty_rows:
            raise InputError(
                f"{file}, line {line}: the row is empty, so it has no prediction. Add values or delete the row."
            )
    return pd.concat(frames)


def _read_table(
    path: str, expected_columns: set[str], select_columns: ColumnSelector, encoding: str | None
) -> pd.DataFrame:
    with _translate_read_errors(path, encoding):
        if path.lower().endswith((".parquet", ".pq")):
            from pyarrow import parquet

            selected_columns = set(select_columns(parquet.read_schema(path).names, path))
            table = parquet.read_table(path, columns=sorted(selected_columns), partitioning=None)
            frame = table.to_pandas(ignore_metadata=True)
            frame.index, decimal = frame.index + 1, "."
        elif path.lower().endswith(".xlsx"):
            sheet = pd.read_excel(path, **TEXT_READ_OPTIONS).fillna("").rename(index=lambda row: row + 1)
            candidate_rows = sheet.index[:MAX_HEADER_LINES]
            start = max(candidate_rows, key=lambda line: _score_header_row(sheet.loc[line].tolist(), expected_columns))
            frame, decimal = _apply_header(sheet.loc[start:], path, select_columns), "."
        else:
            frame, separator = _read_csv(path, expected_columns, select_columns, encoding)
            decimal = "." if separator == "," and not frame.apply(lambda c: c.str.contains(",")).any(axis=None) else ""
    frame.attrs["decimal"] = decimal
    return frame


def _read_csv(
    path: str, expected_columns: set[str], select_columns: ColumnSelector, encoding: str | None
) -> tuple[pd.DataFrame, str]:
    options = TEXT_READ_OPTIONS | {"encoding": encoding or "utf-8", "skip_blank_lines": False}
    lines = pd.read_csv(path, sep="\x1f", quoting=csv.QUOTE_NONE, names=[0], nrows=MAX_HEADER_LINES, **options)[0]
    rows = {
        (line_index, separator): next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        for line_index, line in enumerate(lines)
        for separator in ",;\t|"
    }
    if not any(rows.values()):
        raise ValueError("the file is empty.")
    header_index, separator = max(rows, key=lambda candidate: _score_header_row(rows[candidate], expected_columns))
    column_count = len(rows[header_index, separator])
    width = 1 + max(len(rows[line_index, separator]) for line_index in range(header_index, len(lines)))
    options |= {"sep": separator, "names": range(width), "skiprows": header_index, "skipinitialspace": True}
    raw_lines = pd.read_csv(path, quoting=csv.QUOTE_NONE, **options | {"sep": "\x1f", "names": [0]})[0].fillna("")
    if stray_line := _find_stray_quote(raw_lines.tolist(), separator, column_count):
        if separator != "\t":
            raise ValueError(
                f"the quotation mark in line {header_index + stray_line} is unclosed, so its field spans several rows."
            )
        options["quoting"] = csv.QUOTE_NONE  # In the TSV format, a quotation mark is ordinary text.
    frame = pd.read_csv(path, **options)
    frame.index += header_index + 1
    if (has_extra_values := frame.iloc[:, column_count:].fillna("").ne("").any(axis=1)).any():
        raise ValueError(f"line {has_extra_values.idxmax()} has more fields than the header's {column_count}.")
    if column_count > 1 and len(frame) == len(raw_lines):  # A blank line has no cells, so it is not a row.
        frame = frame[raw_lines.str.strip(" ").ne("").to_numpy()]
    return _apply_header(frame, path, select_columns), separator


def _find_stray_quote(lines: list[str], separator: str, column_count: int) -> int | None:
    """Return the line number of an unclosed quotation mark, whose field would span several complete rows, or None."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    min_line_count = 2 if separator == "\t" else 4  # Valid multi-line fields often contain commas.
    with suppress(csv.Error):  # A field over `csv.field_size_limit()` is checked only up to that limit.
        for _ in reader:
            spanned = [line for line in lines[start : reader.line_num] if line] if reader.line_num > start + 1 else []
            if (
                column_count > 1
                and len(spanned) >= min_line_count
                and _are_complete_rows(spanned, separator, column_count)
            ):
                return start + 1
            start = reader.line_num
    remaining = [line for line in lines[start : reader.line_num] if line]
    return start + 1 if len(remaining) > 1 and _are_complete_rows(remaining, separator, column_count) else None


def _are_complete_rows(lines: list[str], separator: str, column_count: int) -> bool:
    return all(line.count(separator) >= column_count - 1 for line in lines)


def _score_header_row(row: list[str], expected_columns: set[str]) -> tuple[int, int]:
    """Score `row` as a header by its number of `expected_columns`, so that a title line above the header is skipped."""
    return len(expected_columns & set(map(normalize_name, row))), sum(any(map(str.isalpha, cell)) for cell in row)


def _apply_header(frame: pd.DataFrame, path: str, select_columns: ColumnSelector) -> pd.DataFrame:
    frame = frame.fillna("").apply(lambda column: column.str.strip())
    header = frame.iloc[0]
    selected_columns = set(select_columns(header[header.ne("")].unique().tolist(), path))
    if (duplicates := header[header.duplicated() & header.isin(selected_columns)]).size:
        raise InputError(f"{path} has two columns named {duplicates.iloc[0]}. Rename one.")
    is_filled = frame.ne("").any(axis=1)
    inner_empty_rows = frame.index[~is_filled & (frame.index < is_filled[::-1].idxmax())]
    data_rows = frame[is_filled & frame.ne(header).any(axis=1)]
    frame = data_rows.set_axis(header, axis=1).loc[:, header.isin(selected_columns).to_numpy()]
    frame.attrs["empty_row"] = inner_empty_rows[0] if len(inner_empty_rows) else None
    return frame


@contextmanager
def _translate_read_errors(path: str, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Set data.encoding: cp1252 for a CSV file "
            "from Excel, or utf-16 for Excel's Unicode Text format. A workbook must be saved as .xlsx."
        ) from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each file format and compression raises different exception types.
        raise InputError(f"{path} is not a readable table: {str(error).strip()}") from None
