"""Published tables, compared with a reference parser that is given each file's layout."""

import csv

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polylsq as pls
from polylsq._core.errors import DataError
from polylsq._input.files import open_table

NIST = ["Filip", "NoInt1", "NoInt2", "Norris", "Pontius", *(f"Wampler{k}" for k in range(1, 6))]


def read_values(table, columns):
    (rows,) = table.read_blocks(columns)
    return rows.values


@pytest.mark.parametrize("name", NIST)
def test_nist_files_give_x_and_y(name, reference_data):
    table = open_table(reference_data / "nist" / f"{name}.dat")
    expected = np.loadtxt(reference_data / "nist" / f"{name}.dat", skiprows=60, unpack=True)[::-1]
    assert_array_equal(read_values(table, table.select_x_and_y(None, None)), expected)


@pytest.mark.parametrize(
    ("name", "separator", "skipped_line_count", "number_columns"),
    [
        ("Auto.csv", ",", 1, 8),
        ("GLB.Ts+dSST.csv", ",", 2, 19),
        ("LOADCELL.DAT", " ", 25, 2),
        ("Wage.csv", ",", 1, 4),
        ("co2_mm_mlo.csv", ",", 52, 8),
        ("gapminder.tsv", "\t", 1, 4),
        ("gkd_bayern_2006_tmw.csv", ";", 9, 67),
        ("juno3_cots_GNSS.csv", ",", 1, 6),
        ("raman_hdpe.csv", ",", 1, 2),
    ],
)
def test_all_numbers_match_csv_module(
    name, separator, skipped_line_count, number_columns, reference_data
):
    path = reference_data / "real" / name
    lines = path.read_text("latin-1").splitlines()[skipped_line_count:]
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    table = open_table(path)
    columns = [column for column in table.columns if column.kind == "number"]
    assert len(columns) == number_columns
    expected = [
        [float(row[column.index].strip("?*").replace(",", ".") or "nan") for row in rows]
        for column in columns
    ]
    assert_array_equal(read_values(table, columns), expected)


def test_latin_1_names_and_quoted_dates_are_read(reference_data):
    table = open_table(reference_data / "real" / "gkd_bayern_2006_tmw.csv")
    dates, oxygen = read_values(
        table, table.select_x_and_y("datum", "O2-gelöst [mg/l] (0.0 m Tiefe)")
    )
    assert dates[-1] == np.datetime64("2016-12-06T11:00")
    assert np.isfinite(oxygen).sum() == 24


def test_header_narrower_than_rows_is_ignored(reference_data):
    table = open_table(reference_data / "real" / "co2_mm_mlo.csv")
    with pytest.raises(DataError, match="line 52 has 7 names, but the rows have 8 columns"):
        table.get_column("average")


def test_printed_lookup_table_raises(reference_data):
    with pytest.raises(DataError, match=r"type_t\.tab, line 5: .*2 cells where the table has 12"):
        pls.fit(1, 2, 1, data=reference_data / "real" / "type_t.tab")


def test_workbook_and_gzipped_json_give_reference_fits(reference_data):
    cars = pls.fit("wt", "mpg", 1, data=reference_data / "real" / "datasets.xlsx", sheet="mtcars")
    assert cars.coef == pytest.approx([37.2851, -5.3445], abs=5e-5)
    from_json, from_csv = (
        pls.fit("timestamp", "geoaltitude", 3, data=reference_data / name, epoch="ms")
        for name in ("real/noisy_landing.json.gz", "derived/noisy_landing.csv")
    )
    assert (from_json.coef.tolist(), from_json.n, from_json.n_dropped) == (
        from_csv.coef.tolist(),
        847,
        1,
    )


def test_repeated_sentinel_raises(reference_data):
    path = reference_data / "real" / "co2_mm_mlo.csv"
    with pytest.raises(DataError, match=r"'column 7' is -9\.99 in 196 rows"):
        pls.fit(3, 7, 1, data=path)
    fit = pls.fit(3, 7, 1, data=path, missing_values=-9.99)
    assert fit.coef[1] == pytest.approx(0.00386, abs=5e-6)


@pytest.mark.parametrize(
    ("name", "x", "date_format", "unit", "slope"),
    [
        ("packed_hours.txt", "MESS_DATUM", "%Y%m%d%H", "h", 1),
        ("packed_short_year.csv", "date", "%y%m%d", "day", 1),
        (
            "month_dot_year.csv",
            "Datum",
            "%m.%Y",
            "day",
            np.polyfit([0, 31, 61, 92, 123, 151], range(6), 1)[0],
        ),
    ],
)
def test_numeric_dates_need_a_format(name, x, date_format, unit, slope, reference_data):
    path = reference_data.parent / "inputs" / name
    with pytest.raises(DataError, match=f"--date-format {date_format}"):
        pls.fit(x, open_table(path).columns[-1].name, 1, data=path)
    fit = pls.fit(
        x, open_table(path).columns[-1].name, 1, data=path, date_format=date_format, unit=unit
    )
    assert fit.coef[1] == pytest.approx(slope)


@pytest.mark.parametrize(
    ("name", "options", "slope"),
    [
        ("minutes_seconds.tsv", {"date_format": "%M:%S", "unit": "min"}, 0.2),
        ("minutes_fractional_seconds.csv", {"unit": "s"}, 1),
        ("hour_24.csv", {"unit": "h"}, 1),
        ("code_7999.csv", {"missing_values": 7999}, 1),
    ],
)
def test_clock_formats_and_sentinels_give_expected_slope(name, options, slope, reference_data):
    fit = pls.fit(degree=1, data=reference_data.parent / "inputs" / name, **options)
    assert fit.coef[1] == pytest.approx(slope)
