"""Tests of the table reader on common file formats and CSV dialects."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import headsweep
from headsweep import InputError
from headsweep_trainers.regressor.series import read_series
from headsweep_trainers.regressor.settings import Data
from headsweep_trainers.regressor.windows import Windows
from samples import write_sweep

CLEAN_TABLE = pd.DataFrame(
    {
        "episode": np.repeat([2, 10, 11], 14),
        "date": np.tile(pd.date_range("2024-01-25", periods=14), 3),
        "state": np.arange(42) / 4,
        "action": np.arange(42) * -1.5,
    }
)
CSV_TEXT = CLEAN_TABLE.to_csv(index=False)


def read_table(path, **settings):
    series = read_series(Data(path=str(path), **settings))
    return np.hstack(list(series.columns.values())).tolist(), series.episode_ends.tolist(), series.episode_names


EXPECTED = (CLEAN_TABLE[["state", "action"]].to_numpy().tolist(), [14, 28, 42], [2, 10, 11])
VARIANTS = {
    "clean": CSV_TEXT,
    "semicolons": CLEAN_TABLE.to_csv(index=False, sep=";"),
    "decimal commas": CLEAN_TABLE.to_csv(index=False, sep=";", decimal=","),
    "tabs": CLEAN_TABLE.to_csv(index=False, sep="\t"),
    "BOM and CRLF": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "blank rows": "\n" + CSV_TEXT.replace("\n10,", "\n\n,,,\n10,") + "\n\n",
    "title": "Rig 4, exported\n\n" + CSV_TEXT,
    "letter case and spaces": CSV_TEXT.upper().replace(",", " , "),
    "index column": CLEAN_TABLE.to_csv(),
    "episodes out of order": CLEAN_TABLE.sort_values("episode", ascending=False, kind="stable").to_csv(index=False),
    "interleaved": CLEAN_TABLE.sort_values("date").to_csv(index=False),
    "newest first": CLEAN_TABLE[::-1].to_csv(index=False, date_format="%d.%m.%Y"),
    "shuffled": CLEAN_TABLE.sample(frac=1, random_state=0).to_csv(index=False, date_format="%m/%d/%Y"),
    "packed dates": CLEAN_TABLE.to_csv(index=False, date_format="%d%m%Y"),
    "date and time apart": CLEAN_TABLE.assign(
        date="2024-01-25", time=CLEAN_TABLE.index.map(lambda n: f"{n % 14:02}:00")
    )[::-1].to_csv(),
    "trailing commas": CSV_TEXT.replace("\n", ",,\n").replace("action,,", "action"),
    "midnight left out": CLEAN_TABLE.assign(date=np.tile(pd.date_range("2024-01-25 20:00", periods=14, freq="h"), 3))
    .to_csv(date_format="%d.%m.%Y %H:%M")
    .replace(" 00:00", ""),
    "minus signs": CSV_TEXT.replace(",-", ",\u2212"),
    "short years": CLEAN_TABLE.to_csv(index=False, date_format="%m/%d/%y"),
    "month names": CLEAN_TABLE.to_csv(index=False, date_format="%d %b %Y"),
    "weekday and full month names": CLEAN_TABLE[::-1].to_csv(date_format="%A, %B %d, %Y"),
    "fractional seconds and time zone": CLEAN_TABLE[::-1].to_csv(date_format="%d/%m/%Y %I:%M:%S.%f %p UTC"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_table_variant_parses_to_reference_table(tmp_path, name):
    (tmp_path / "t.csv").write_bytes(VARIANTS[name].encode())
    assert read_table(tmp_path / "t.csv") == EXPECTED


def test_parquet_and_lerobot_formats_load(tmp_path):
    CLEAN_TABLE.to_parquet(tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet") == EXPECTED
    (tmp_path / "data/chunk-000").mkdir(parents=True)
    for episode, rows in CLEAN_TABLE.groupby("episode"):
        columns = {
            "observation.state": rows[["state"]].to_numpy().tolist(),
            "action": rows[["action"]].to_numpy().tolist(),
        }
        frame = pd.DataFrame(columns | {"episode_index": episode, "frame_index": range(14)})
        frame[::-1].to_parquet(tmp_path / f"data/chunk-000/episode_{episode}.parquet", index=False)
    assert read_table(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (
            CSV_TEXT.replace("\n2,2024-01-27", "\n,2024-01-27"),
            {},
            r"t\.csv, line 4, column episode: the value is missing",
        ),
        ("Title\n\n" + CSV_TEXT.replace(",0.5,", ",5 kg,"), {}, r"line 6, column state: '5 kg' is not a finite number"),
        (CSV_TEXT, {"observations": ["stat"]}, r"t\.csv has no column stat\. Did you mean state"),
        (CSV_TEXT, {"targets": ["date"]}, "line 2, column date"),
        (CSV_TEXT.replace(",0.5,", ",0,5,"), {}, "line 4"),
        ('state,action\n"1,250",1\n"2,500",2', {}, "'1,250' has an ambiguous decimal separator"),
        (
            "date,state,action\n01/02/2024,1,1\n01/01/2024,1,1\n03/01/2024,1,1\n02/01/2024,1,1",
            {},
            "day and month order is ambiguous in values such as '01/02/2024'.*data.time_format",
        ),
        (CSV_TEXT.replace("episode", "run"), {}, "data.episode"),
        (CSV_TEXT.encode("utf-16").decode("latin-1"), {}, "data.encoding.*utf-16"),
        ("time,state,action\n23:58,1,1\n23:59,2,2\n00:00,3,3", {}, "year or date is missing or ambiguous"),
        ("date,store,state,action\n2024-01-01,a,1,1\n2024-01-01,b,9,9\n2024-01-02,a,2,2", {}, "several series"),
        ("state;action\n999;1\n1.001;2", {}, "line 3, column state.*ambiguous decimal separator"),
        ("state\taction\n85\t1\n1.250\t2\n12.000\t3", {}, "ambiguous decimal separator. Set data.decimal"),
        ("state;action\n950;1\n990;2\n1,020;3", {}, "ambiguous decimal separator"),
        ("episode,state,action\nZoé,1,1\nZoë,2,2", {}, "not UTF-8 text.*data.encoding: cp1252"),
        ("episode,state,action\nrun,1,1\nRun,2,2\nrun,3,3", {}, "line 3, column episode: 'Run' differs.*letter case"),
        ("time,state,action\n01/31/2024 10:00 -0500,1,1", {}, "unrecognised time format.*data.time_format"),
        ("", {}, "empty"),
        ("state,action\n", {}, "no rows"),
        ("state,state,action\n1,2,3", {}, "two columns named state"),
    ],
)
def test_invalid_table_error_includes_cause(tmp_path, text, settings, message):
    (tmp_path / "t.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t.csv", **settings)


def test_vector_length_error_reports_row_and_column(tmp_path):
    pd.DataFrame({"state": [[1, 2], [3]], "action": [1, 2]}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match=r"t\.parquet, row 2, column state.*shape"):
        read_table(tmp_path / "t.parquet")


def write_table(directory, text, name="t.csv", encoding="utf-8"):
    (directory / name).write_bytes(text.encode(encoding))
    return directory / name


def test_reader_handles_gzip_excel_utf16_and_zip_files(tmp_path):
    CLEAN_TABLE.to_csv(tmp_path / "t.csv.gz", sep=";", decimal=",")
    CLEAN_TABLE.assign(unused="#DIV/0!")[::-1].to_excel(tmp_path / "t.xlsx", startrow=2)
    assert read_table(tmp_path / "t.csv.gz") == read_table(tmp_path / "t.xlsx") == EXPECTED
    assert read_table(write_table(tmp_path, VARIANTS["tabs"], encoding="utf-16"), encoding="utf-16") == EXPECTED
    with pytest.raises(InputError, match="Unzip it"):
        read_table(write_table(tmp_path, "", "t.zarr.zip"))


def test_settings_suggested_by_errors_resolve_them(tmp_path):
    path = write_table(tmp_path, "state;action\n85;1\n1.250;2\n12.000;3")
    assert [row[0] for row in read_table(path, decimal=",")[0]] == [85, 1250, 12000]
    assert [row[0] for row in read_table(path, decimal=".")[0]] == [85, 1.25, 12]
    path = write_table(tmp_path, "episode,state,action\nZoé,1,1\nZoë,2,2", encoding="cp1252")
    assert read_table(path, encoding="cp1252")[2] == ["Zoé", "Zoë"]
    path = write_table(tmp_path, "date,state,action\nFeb-14,3,0\nJan-14,2,0\nDec-13,1,0")
    assert [row[0] for row in read_table(path, time_format="%b-%y")[0]] == [1, 2, 3]


def test_unused_parquet_columns_are_not_read(tmp_path):
    from pyarrow import parquet

    CLEAN_TABLE.assign(image=[b"frame" * 9] * 42).to_parquet(path := tmp_path / "t.parquet", use_dictionary=False)
    with path.open("r+b") as file:
        file.seek(parquet.read_metadata(path).row_group(0).column(4).data_page_offset)
        file.write(b"\xff" * 20)
    with pytest.raises(OSError):
        pd.read_parquet(path)
    assert read_table(path) == EXPECTED


def read_windows(path, **settings):
    data = Data(path=str(path), history=2, horizon=2, **settings)
    windows = Windows(read_series(data), data)
    batch = windows[windows.find_window_steps(windows.episode_spans, "input")]
    return np.hstack(
        [batch["observations"][:, :, 0], batch["targets"][:, 1:, 0]]
    ).tolist(), windows.describe_exclusions()


def test_windows_exclude_gaps_and_missing_rows(tmp_path):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta([*range(40), *range(340, 400)], "D")
    table = pd.DataFrame({"date": days, "state": range(100), "action": range(100)}).astype(str)
    table.loc[7, "state"], table.loc[60, "action"] = "NA", ""
    table.to_csv(path := tmp_path / "t.csv", index=False)
    expected = [[t, t + 1, t + 2] for t in range(98) if t not in (5, 6, 7, 38, 39, 58, 59, 60)]
    assert read_windows(path)[0] == expected
    assert len(read_windows(path, max_gap=None)[0]) == len(expected) + 2


def test_episode_shorter_than_window_is_counted(tmp_path):
    path = write_table(tmp_path, CSV_TEXT.replace("11,2024-02-07", "111,2024-02-07"))
    assert read_windows(path)[1] == ["Windows exclude 1 episode(s) of under 3 steps."]


def test_check_reports_rows_excluded_from_windows(tmp_path, capsys):
    days = pd.date_range("2024-01-01", periods=400).delete(slice(40, 340))
    pd.DataFrame({"date": days, "state": [None, *range(99)], "action": range(100)}).to_csv(tmp_path / "t.csv")
    parameters = {"num_layers": 1, "embedding_dim": 6}
    headsweep.check(
        write_sweep(tmp_path, trainer="regressor", data={"path": "t.csv", "horizon": 2}, parameters=parameters)
    )
    assert "1 row(s) with a missing value and 1 gap(s)" in capsys.readouterr().err


@pytest.mark.parametrize("step", ["1h", "15min"])
@pytest.mark.parametrize("day", ["2024-03-30", "2024-10-26"])
@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M", "%Y-%m-%dT%H:%M%z"])
def test_daylight_saving_change_creates_no_gap_and_preserves_row_order(tmp_path, step, day, form):
    times = pd.date_range(f"{day} 20:00", periods=60, freq=step, tz="Europe/Berlin").strftime(form)
    pd.DataFrame({"time": times, "state": range(60), "action": range(60)}).to_csv(tmp_path / "t.csv")
    assert read_windows(tmp_path / "t.csv") == ([[t, t + 1, t + 2] for t in range(58)], [])


TIME_FORMATS = {
    "MS": ["%b-%y", "%b %y", "%m/%y", "%m.%y", "%Y-%m", "%B %Y", "%Y%m", "%d/%m/%Y", "%m/%d/%Y", "%y-%b"],
    "D": ["%d%m%y", "%d-%b", "%d.%m", "%Y%m%d", "%d%m%Y", "%d.%m.%Y", "%m/%d/%y", "%Y-%m-%d", "%a, %d %b %Y"],
    "17min": ["%H%M", "%H:%M", "%I:%M %p", "%d/%m/%y %H:%M", "%Y-%m-%d %H:%M:%S", "%m/%d/%Y %I:%M %p"],
}


@settings(max_examples=100)
@given(
    st.sampled_from([(step, form) for step, forms in TIME_FORMATS.items() for form in forms]),
    st.datetimes(pd.Timestamp("1995-01-01"), pd.Timestamp("2030-01-01")),
    st.integers(20, 60),
    st.sampled_from(["in order", "in order", "newest first", "shuffled"]),
    st.sampled_from([",", ";", "\t", "|"]),
    st.sampled_from(["{:.0f}", "{:,.0f}", "{:.3f}", "{:,.2f}", "{:e}"]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
)
def test_any_dialect_round_trips_or_is_rejected_with_its_cause(
    tmp_path, clock, start, rows, order, separator, number, uses_decimal_comma, encoding
):
    # In a comma-separated file, 1.005 is parsed as a decimal fraction, so this combination cannot round-trip.
    assume((separator, number, uses_decimal_comma) != (",", "{:,.0f}", True))
    texts = [number.format(850 + 9.125 * row) for row in range(rows)]
    values = [float(text.replace(",", "")) for text in texts]
    texts = [text.translate(str.maketrans(".,", ",.")) for text in texts] if uses_decimal_comma else texts
    dates = pd.date_range(start.replace(second=0, microsecond=0), periods=rows, freq=clock[0]).strftime(clock[1])
    table = pd.DataFrame({"date": dates, "state": texts, "action": texts, "°C": 1})
    table = {"in order": table, "newest first": table[::-1], "shuffled": table.sample(frac=1, random_state=0)}[order]
    table.to_csv(path := tmp_path / "t.csv", sep=separator, index=False, encoding=encoding)
    has_year = "%y" in clock[1].lower()
    correct_settings = {"encoding": encoding, "decimal": "," if uses_decimal_comma else "."} | (
        {"time_format": clock[1]} if has_year else {}
    )
    provided_settings = {}
    while True:
        try:
            assert [row[0] for row in read_table(path, **provided_settings)[0]] == values
            return
        except InputError as error:
            requested_keys = [
                key for key in correct_settings if f"data.{key}" in str(error) and key not in provided_settings
            ]
            if not requested_keys:
                assert not has_year and "the row order is undefined" in str(error)
                return
            provided_settings[requested_keys[0]] = correct_settings[requested_keys[0]]
