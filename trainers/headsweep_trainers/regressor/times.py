"""Orders a table's rows by time and finds the gaps. Rows are reordered only if the times are unambiguous."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from headsweep import InputError
from headsweep_trainers.cells import parse_numbers, reject_invalid_cells
from headsweep_trainers.columns import normalize_name
from headsweep_trainers.regressor.settings import Data

DATE_FIELD_ORDERS = ("Ymd", "dmY", "mdY", "Ym", "mY", "dm", "md", "")
WEEKDAY_PATTERN = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]* "
MONTH_NAME_PATTERN = r"(?i)\b(jan|feb|mar|apr|jun|jul|aug|sep|oct|nov|dec)[a-z]+"
DIGIT_FORMATS_BY_WIDTH = {
    4: ["%H%M"],
    6: ["%Y%m", "%y%m%d", "%d%m%y", "%m%d%y", "%H%M%S"],
    8: ["%Y%m%d", "%d%m%Y", "%m%d%Y"],
}
COUNTER_COLUMNS = ("frame_index", "step")
SECONDS_PER_HOUR = 3600


class TimeInterpretation(NamedTuple):
    times: np.ndarray
    """The times are in seconds, unless the column holds plain numbers."""
    is_absolute: bool
    """True for full timestamps and counters. False for values that wrap around, such as a time of day."""
    daylight_saving_mask: np.ndarray | None = None
    """The mask of the rows at which a daylight saving transition is possible."""


def order_rows(column: pd.Series, episodes: np.ndarray, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Return the permutation that sorts the rows by `episodes` and then by the times in `column`.

    The second result holds the indices of the sorted rows that follow a time gap.
    """
    reject_invalid_cells(column, column.isna() | column.eq(""), "")
    interpretations = _interpret_times(column, data)
    forward = np.argsort(episodes, kind="stable")
    backward = np.lexsort((-np.arange(len(column)), episodes))
    is_same_episode = np.diff(episodes[forward]) == 0

    def find_gaps(interpretation: TimeInterpretation, order: np.ndarray) -> np.ndarray | None:
        """Return the indices in `order` that follow a gap, or None if the times decrease within an episode.

        Duplicate times also give None, unless `data.time` is set.
        """
        steps = np.diff(interpretation.times[order])
        positive_steps = steps[is_same_episode & (steps > 0)]
        median_step = np.quantile(positive_steps, 0.5, method="lower") if len(positive_steps) else 1
        if interpretation.daylight_saving_mask is not None and median_step <= SECONDS_PER_HOUR:
            is_off_by_one_hour = np.abs(np.abs(steps - median_step) - SECONDS_PER_HOUR) <= median_step / 2
            steps[interpretation.daylight_saving_mask[order][1:] & is_off_by_one_hour] = median_step
        if (steps[is_same_episode] < 0).any() or (not data.time and (steps[is_same_episode] == 0).any()):
            return None
        return 1 + np.flatnonzero(is_same_episode & (steps > (data.max_gap or np.inf) * median_step))

    def find_fewest_gaps(order: np.ndarray) -> np.ndarray | None:
        candidates = (find_gaps(interpretation, order) for interpretation in interpretations)
        return min((gaps for gaps in candidates if gaps is not None), key=len, default=None)

    # Keep the file's row order if the times increase in any of `interpretations`,
    # unless the reversed order has fewer gaps.
    forward_gaps, backward_gaps = find_fewest_gaps(forward), find_fewest_gaps(backward)
    if forward_gaps is not None and (backward_gaps is None or len(forward_gaps) <= len(backward_gaps)):
        return forward, forward_gaps
    if all(interpretation.is_absolute for interpretation in interpretations):
        orders = [np.lexsort((interpretation.times, episodes)) for interpretation in interpretations]
        if backward_gaps is not None and forward_gaps is None:
            return backward, backward_gaps
        orders_agree = all(np.array_equal(order, orders[0]) for order in orders)
        if orders_agree and (gap_indices := find_fewest_gaps(orders[0])) is not None:
            return orders[0], gap_indices
    if pd.DataFrame({"episode": episodes, "time": interpretations[0].times}).duplicated().any():
        cause, hint = "has duplicate times, as in a table of several series", "Set data.episode to the series column"
    else:
        is_absolute = all(interpretation.is_absolute for interpretation in interpretations)
        ambiguity = (
            "the day and month order is ambiguous" if is_absolute else "the year or date is missing or ambiguous"
        )
        cause = f"is not sorted, and {ambiguity} in values such as {str(column.iloc[0])!r}"
        hint = 'Set data.time_format to a strptime format, such as "%d/%m/%y", or to "number" for a counter'
    raise InputError(
        f"{column.index[0][0]}: the column {column.name} {cause}, so the row order is undefined. {hint}. "
        "Or set data.time to another column, or to false to keep the file's order."
    )


def _interpret_times(column: pd.Series, data: Data) -> list[TimeInterpretation]:
    if column.dtype.kind == "M":
        return [_interpret_dates(column, True, column.dt.tz is None)]
    text = column.astype(str)
    if data.time_format and data.time_format != "number":
        dates = pd.to_datetime(text, format=data.time_format, errors="coerce", utc=True)
        reject_invalid_cells(column, dates.isna(), f"does not match data.time_format {data.time_format}")
        return [_interpret_dates(dates, "%y" in data.time_format.lower(), "%z" not in data.time_format)]
    candidates = (parse_numbers(column, separator) for separator in data.decimal or ".,")
    numbers = min(candidates, key=lambda candidate: np.isnan(candidate).sum())
    if data.time_format or np.isfinite(numbers).mean() > 0.5:
        reject_invalid_cells(column, ~np.isfinite(numbers), "is not a number, but the time column is numeric")
        is_counter = data.time_format or normalize_name(column.name) in COUNTER_COLUMNS
        return [TimeInterpretation(numbers, True)] if is_counter else _interpret_numeric_times(text, numbers)
    if text.str.match(r"\d{4}-\d\d-\d\d").mean() > 0.5:
        dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if dates.notna().all() or not _interpret_date_strings(text):
            reject_invalid_cells(column, dates.isna(), "is not a date like 2024-01-31 or 2024-01-31 23:59")
            return [_interpret_dates(dates, True, not text.str.contains(r":\d\d.*[Z+-]").any())]
    interpretations = _interpret_date_strings(text)
    reason = (
        "is the first value of a column with an unrecognised time format. Set data.time_format, or data.time: false"
    )
    reject_invalid_cells(column, [not interpretations], reason)
    return interpretations


def _interpret_numeric_times(text: pd.Series, numbers: np.ndarray) -> list[TimeInterpretation]:
    """Interpret `numbers` as counters, and also as dates or times of day, as in 311224, 2359 and 12.24."""
    width, dates = text.str.len().max(), []
    if text.str.isdigit().all():
        padded_width = width + width % 2
        dates = _parse_with_formats(text.str.zfill(padded_width), DIGIT_FORMATS_BY_WIDTH.get(padded_width, []))
        if width == 8 and dates:
            return dates
    elif width <= 7:
        dates = _interpret_date_strings(text.str.replace(r"(\.\d)$", r"\g<1>0", regex=True))
    return [TimeInterpretation(numbers, not dates), *dates]


def _interpret_date_strings(text: pd.Series) -> list[TimeInterpretation]:
    """Parse `text` with each of `DATE_FIELD_ORDERS`. pandas cannot infer two-digit years or times without a date."""
    text = text.str.replace(r"[-/.,\s]+", " ", regex=True).str.replace(WEEKDAY_PATTERN, "", regex=True)
    text = text.str.replace(MONTH_NAME_PATTERN, r"\1", regex=True)
    if (colon_counts := text.str.count(":")).any():  # Some programs omit the time at midnight.
        text = text.mask(colon_counts == 0, text + " 00" + ":00" * colon_counts.max())
    date, *clock = re.split(r"(\d+:[\d:]+)", text.iloc[0], maxsplit=1)
    clock_format = _infer_clock_format(*clock) if clock else []
    fields = date.split()
    orders = [order for order in DATE_FIELD_ORDERS if len(order) == len(fields)]
    return _parse_with_formats(
        text, [" ".join([*map(_get_strptime_directive, order, fields), *clock_format]) for order in orders]
    )


def _get_strptime_directive(field: str, value: str) -> str:
    return "%y" if field == "Y" and len(value) == 2 else "%b" if field == "m" and value.isalpha() else f"%{field}"


def _infer_clock_format(clock: str, suffix: str) -> list[str]:
    """Return the `strptime` directives for `clock` and for the fractional seconds, AM/PM and zone in `suffix`."""
    has_seconds = clock.count(":") > 1
    directives = [
        "%p" if word in ("AM", "PM") else "%f" if word.isdigit() and has_seconds else "%Z"
        for word in suffix.upper().split()
    ]
    return [("%I" if "%p" in directives else "%H") + ":%M" + ":%S" * has_seconds, *directives]


def _parse_with_formats(text: pd.Series, formats: list[str]) -> list[TimeInterpretation]:
    interpretations = []
    for time_format in formats:
        has_year = "%y" in time_format.lower()
        for year in [""] if has_year else ["2001 ", "2000 "]:  # 2001 is a common year, and 2000 is a leap year.
            with suppress(ValueError, re.error):
                dates = pd.to_datetime(year + text, format="%Y " * bool(year) + time_format, utc=True)
                interpretations.append(_interpret_dates(dates, "%Y" in time_format, has_year))
    return interpretations


def _interpret_dates(dates: pd.Series, is_absolute: bool, is_local_time: bool) -> TimeInterpretation:
    is_sunday_night = (dates.dt.day_of_week == 6) & dates.dt.hour.between(1, 4)
    daylight_saving_mask = (is_sunday_night & dates.dt.month.isin([3, 4, 9, 10, 11])).to_numpy()
    seconds = (dates - dates.iloc[0]).dt.total_seconds().to_numpy()
    return TimeInterpretation(seconds, is_absolute, daylight_saving_mask if is_local_time else None)
