"""Sentinel values, date-like numbers and per-file conventions, in synthetic files."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import polylsq as pls


def write_table(x, y=None, name="x", path="a.tsv"):
    rows = zip(x, range(len(x)) if y is None else y, strict=True)
    Path(path).write_text(f"{name}\tv\n" + "".join(f"{a}\t{b}\n" for a, b in rows))
    return path


def fit_slope(data, x=1, **options):
    return pls.fit(x, "v", 1, data=data, **options).coef[1]


@pytest.mark.parametrize("sentinel", [-9999, -999.25, -99.9, 7999, 32767, 1e20, 9.96921e36])
def test_undeclared_sentinel_raises(sentinel):
    path = write_table(range(6), [0, 1, sentinel, 3, 4, 5])
    with pytest.raises(pls.DataError, match="--missing-values"):
        fit_slope(path)
    assert fit_slope(path, missing_values=sentinel) == 1
    assert pls.fit(degree=1, data=path, missing_values=[]).n == 6
    assert pls.fit(degree=1, data=path, x_range=(3, 5)).n == 3


@pytest.mark.parametrize(
    ("function", "options"), [(pls.moments, {}), (pls.smooth, {"window": 3}), (pls.track, {})]
)
def test_column_of_only_sentinels_raises(function, options):
    path = write_table(range(5), [-9999] * 5)
    with pytest.raises(pls.DataError, match="-9999 in 5 rows, and has no other value"):
        function("x", "v", 1, data=path, **options)
    assert function("x", "v", 1, data=path, missing_values=[], **options) is not None


@pytest.mark.parametrize("arguments", ["fit", "smooth --window 3", "track"])
def test_empty_missing_values_flag_allows_sentinels(arguments, run_cli):
    write_table(range(5), [0, 1, -9999, 3, 4])
    assert "-9999 in 1 row" in run_cli(f"{arguments} a.tsv -d 1", status=1).stderr
    run_cli(f"{arguments} a.tsv -d 1 --missing-values=")


def test_merge_inherits_sentinel_setting_from_saved_fit(run_cli):
    write_table(range(5))
    write_table(range(5, 9), [-9999] * 4, path="b.tsv")
    run_cli("fit a.tsv -d 1 --save strict.polylsq")
    run_cli("fit strict.polylsq b.tsv", status=1)
    run_cli("fit a.tsv -d 1 --missing-values= --save lenient.polylsq")
    assert json.loads(run_cli("fit lenient.polylsq b.tsv --json").stdout)["n"] == 9


@pytest.mark.parametrize(
    ("sentinel", "others"), [(-1, [28, 30, 0, 25, 31]), (-0.99, [0.1, 0.25, 0.0, 0.4, 0.2])]
)
def test_undeclared_sole_negative_value_raises(sentinel, others, small_chunks):
    path = write_table(range(90), [sentinel] * 40 + others * 10)
    with pytest.raises(
        pls.DataError, match=f"{sentinel} in 40 rows, and is otherwise non-negative"
    ):
        fit_slope(path)
    assert pls.fit(degree=1, data=path, missing_values=sentinel).n == 50
    assert pls.fit(degree=1, data=path, missing_values=[]).n == 90


@pytest.mark.parametrize(
    "values",
    [
        [-1, 1] * 20,
        [-1] * 20 + [0, 1],
        [-1, 5] * 20,
        [-0.99, 0, 0.99] * 5,
        [8, 5, 2, 0, -1, -1, -1, 1, 4, 9],
        [8, -1, -1, -1, -0.5, 9],
        [8, -1, -1, -1, -2, 9],
        [1e18, 1e19, 1e20],
    ],
)
def test_signed_and_large_values_are_not_sentinels(values):
    assert pls.fit(degree=1, data=write_table(range(len(values)), values)).n == len(values)


def test_empty_string_in_missing_values_allows_other_sentinels():
    path = write_table(range(6), [0, 1, -9999, 3, 7999, 5])
    with pytest.raises(pls.DataError, match="7999 in 1 row"):
        fit_slope(path, missing_values=-9999)
    assert pls.fit(degree=1, data=path, missing_values=[-9999, ""]).n == 5


@pytest.mark.parametrize(
    "values",
    [
        range(1000),
        range(-999, 0),
        range(200_001, 200_100),
        range(1_801_011_200, 1_801_011_300),
        range(30_000, 40_000, 100),
        range(100_000, 101_000),
        [1, 10, 100, 999],
        [-99, 1, 101, 201],
        [1e30, 2e30, 3e30],
        [1.2001, 1.2005, 1.2010, 1.2020],
        [round(2000 + k / 12, 2) for k in range(30)],
    ],
)
def test_ordinary_numbers_are_accepted(values):
    name = "rate" if values[0] == 1.2001 else "time"
    assert fit_slope(write_table(values, values, name)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "date_format", "step"),
    [
        ("k", "%Y%m%d%H", timedelta(hours=7)),
        ("date", "%y%m%d", timedelta(days=1)),
        ("date", "%d%m%Y", timedelta(days=1)),
        ("date", "%Y%j", timedelta(days=1)),
        ("time", "%H%M%S", timedelta(seconds=1)),
    ],
)
def test_numeric_dates_without_date_format_raise(name, date_format, step):
    start = datetime(2022, 12, 29, 9, 59, 57)
    path = write_table([(start + k * step).strftime(date_format) for k in range(6)], name=name)
    with pytest.raises(pls.DataError, match=f"--date-format {date_format}"):
        fit_slope(path)
    assert fit_slope(path, date_format=date_format, unit=step) == pytest.approx(1)
    assert pls.fit(degree=1, data=path, date_format="").n == 6


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("k", [202311, 202312, 202401], "--date-format %Y%m"),
        ("Datum", ["11.2022", "12.2022", "01.2023"], "--date-format %m.%Y"),
        ("month", ["2022.11", "2022.12", "2023.01"], "--date-format %Y.%m"),
        ("date", [45301, 45302.5, 45303], "spreadsheet's dates"),
        ("t", ["23:59", "NA", "00:01"], "line 4: .*past midnight"),
        ("t", ["59:58.5", "59:59.5", "00:00.5"], "past the hour"),
    ],
)
def test_empty_date_format_disables_date_checks(name, cells, message, run_cli):
    path = write_table(cells, name=name)
    with pytest.raises(pls.DataError, match=message):
        fit_slope(path)
    assert "--date-format ''" in run_cli("track a.tsv -d 0", status=1).stderr
    result = run_cli("fit a.tsv -d 1 --date-format= --json")
    assert json.loads(result.stdout)["n"] == len(cells) - cells.count("NA")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("freq_hz", range(200_001, 200_005)),
        ("population", [199805, 200110, 201203, 202511]),
        ("week", range(202301, 202330)),
        ("time", [950, 955, 960, 965]),
        ("time", [0, 100, 200]),
        ("time", range(0, 2000, 50)),
        ("time", [1, 2, 5, 10, 20, 50, 100, 200]),
        ("count", [950, 955, 1000, 1005]),
    ],
)
def test_numbers_without_evidence_of_dates_are_read(name, values):
    assert fit_slope(write_table(values, values, name)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("month", [200001, 200002, 200003], r"--date-format %Y%m\)"),
        ("k", [202301, 202307, 202401, 202407], r"--date-format %Y%m\)"),
        ("time", ["0950", "0955", "1000", "1005"], r"--date-format %H%M\)"),
        ("time", ["2350", "2355", "0000", "0005"], r"--date-format %H%M\)"),
        ("yymm", [2311, 2312, 2401, 2402], r"--date-format %y%m\)"),
        ("week", [202351, 202352, 202401, 202402], "a year and a week"),
        ("date", [202351, 202352, 202401, 202402], "a year and a week"),
        ("quarter", [20233, 20234, 20241, 20242], "a year and a quarter"),
    ],
)
def test_packed_times_without_date_format_raise(name, cells, message):
    path = write_table(cells, name=name)
    with pytest.raises(pls.DataError, match=message):
        fit_slope(path)
    assert pls.fit(degree=1, data=path, date_format="").n == len(cells)


def test_suggested_short_date_formats_are_accepted():
    path = write_table(["0950", "0955", "1000", "1005"], name="time")
    assert fit_slope(path, date_format="%H%M", unit="5min") == pytest.approx(1)
    path = write_table([2312, 2401, 2402], name="yymm")
    assert fit_slope(path, date_format="%y%m", unit="day") == pytest.approx(1 / 31)


def test_clock_wraparound_is_checked_per_group(small_chunks):
    rows = "t,v,k\n" + "".join(f"{h}:00,{h},{k}\n" for k in "abc" for h in range(24))
    Path("a.csv").write_text(rows)
    assert pls.fit("t", "v", 1, data="a.csv", by="k").n.tolist() == [24] * 3
    Path("a.csv").write_text(rows + "0:00,24,a\n")
    with pytest.raises(pls.DataError, match=r"line 74: .*past midnight"):
        pls.fit("t", "v", 1, data="a.csv", by="k")


def test_unrelated_times_beside_daily_dates_are_ignored():
    Path("a.csv").write_text("date,sunrise,v\n2024-01-01,8:06,0\n2024-01-02,8:05,1\n")
    assert fit_slope("a.csv", "date", unit="day") == 1


@pytest.mark.parametrize(
    ("cells", "date_format", "unit"),
    [
        (["10:00:00,250", "10:00:00,5", "10:00:00,750"], "%H:%M:%S,%f", "250ms"),
        ([f"2024-01-01 10:00:00,{k}" for k in (250, 5, 750000)], "%Y-%m-%d %H:%M:%S,%f", "250ms"),
        (["0:00", "0:30", "1:00"], "%M:%S", "30s"),
        (["2024-03-31 01 +0100", "2024-03-31 03 +0200"], "%Y-%m-%d %H %z", "h"),
        (["2024-03-31 01:00 UTC", "2024-03-31 02:00 GMT"], "%Y-%m-%d %H:%M %Z", "h"),
        (["31-Dec-99", "01-Jan-00"], None, "day"),
        (["01-Jan-60", "02-Jan-60"], "%d-%b-%y", "day"),
        (["59:59.5", "60:00.5", "60:01.5"], None, "s"),
        (["2024-01-31 23:00", "2024-01-31 24:00", "2024-02-01 01:00"], None, "h"),
        (["2024-01-30T24:00:00Z", "2024-01-31T01:00:00Z", "2024-01-31T02:00:00Z"], None, "h"),
    ],
)
def test_dates_one_unit_apart_give_unit_slope(cells, date_format, unit):
    assert fit_slope(write_table(cells), date_format=date_format, unit=unit) == pytest.approx(1)


@pytest.mark.parametrize(
    ("cells", "date_format", "message"),
    [
        (["2024-03-31 01:00 CET", "2024-03-31 03:00 CEST"], "%Y-%m-%d %H:%M %Z", "abbreviation"),
        (["2024-01-31 09:00 EST", "2024-01-31 10:00 EST"], None, "abbreviation"),
        ([f"01-Jan-{year}" for year in range(60, 80)], None, "century"),
        ([f"01-Jan-{year}" for year in range(60, 80)], "%d-%b-%y", "century"),
        (["01/13/2024", "01/14/2024"], "%d/%m/%Y", "does not match"),
        (["2024-01-31 23:00", "2024-01-31 24:30"], None, "not a valid date"),
    ],
)
def test_invalid_date_error_states_cause(cells, date_format, message):
    with pytest.raises(pls.DataError, match=message):
        fit_slope(write_table(cells), date_format=date_format)


@pytest.mark.parametrize("date_format", ["dd/mm/yyyy", "%d/%m", "%Y%Q", "%Y%Y", "%Y-%V"])
def test_invalid_date_format_raises_value_error(date_format):
    with pytest.raises(ValueError, match=r"^date_format"):
        fit_slope(write_table([1, 2]), date_format=date_format)


@pytest.mark.parametrize("writer", ["write_csv", "write_parquet"])
def test_year_month_and_day_columns_are_joined(writer):
    frame = pl.DataFrame(
        {"Y": [2024, 2024, None, 2024], "M": [2, 2, 3, 3], "D": [28, 29, 1, 2], "H": [0, 6, 0, 18]}
    ).with_columns(v=pl.Series([0, 30, 1, 90]))
    getattr(frame, writer)("a")
    fit = pls.fit("Y+M+D+H", degree=1, data="a", unit="h")
    assert (fit.coef.tolist(), fit.n_dropped) == ([0, 1], 1)
    assert np.nanmax(np.abs(fit.residuals(data="a"))) == 0
    getattr(frame.with_columns(Y=2023), writer)("a")
    with pytest.raises(pls.DataError, match="past the end of its month"):
        fit_slope("a", "Y+M+D")


@pytest.mark.parametrize("step", [1, -1])
def test_files_share_decimal_mark_and_date_order(step):
    paths = [
        write_table(["30/01/2024", "31/01/2024"], ["1.000,0", "2.000,0"]),
        write_table(["01/02/2024", "02/02/2024"], ["3.000", "4.000"], path="b.tsv"),
    ]
    fit = pls.fit(degree=1, data=paths[::step], unit="day")
    assert fit.coef.tolist() == [1000, 1000]
    assert dict(fit._metadata.file_options.options) == {"decimal": ",", "date_order": "dmy"}
    assert fit.residuals(data="b.tsv").tolist() == [0, 0]


@pytest.mark.parametrize(
    ("date", "value", "name"),
    [("01/31/2024", "1,5", "date_order"), ("31/01/2024", "1.5", "decimal")],
)
def test_conflicting_conventions_across_files_raise(date, value, name):
    paths = [write_table(["30/01/2024"], ["2,5"]), write_table([date], [value], path="b.tsv")]
    with pytest.raises(pls.DataError, match=f"need the same {name}"):
        fit_slope(paths)


def test_repeated_99_among_similar_values_is_not_sentinel(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("x,y\n0,99\n1,99\n2,95\n3,96\n4,95.5\n5,95\n")
    assert pls.fit(degree=1, data=path).n == 6
