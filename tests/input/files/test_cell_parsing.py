"""Numbers, dates and missing cells in synthetic files."""

from datetime import UTC, datetime

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polylsq as pls
from polylsq._core.errors import DataError


def format_table(cells, separator="\t"):
    return f"i{separator}v\n" + "".join(f"{i}{separator}{c}\n" for i, c in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([".5", "2.", "+3", "-.18", "1e3", "1.5D+03"], [0.5, 2, 3, -0.18, 1000, 1500]),
        (["1,234.5", "1,234", "\u22127"], [1234.5, 1234, -7]),
        (["1.234,5", "1.234", "0,25"], [1234.5, 1234, 0.25]),
        (["1\u00a0234,5", "1 234", "1'234"], [1234.5, 1234, 1234]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1", "inf", "-Infinity"], [1, np.inf, -np.inf]),
        (["1", "", "NA", "n/a", "NaN", "null", "?", "***", "-", "#N/A"], [1] + [np.nan] * 9),
    ],
)
def test_number_formats_are_parsed(cells, expected, read_xy):
    assert_array_equal(read_xy(format_table(cells), 1, 2)[1], expected)


@pytest.mark.parametrize("first", ["0.5", "NA"], ids=["parsed with the file", "parsed from text"])
def test_numbers_are_correctly_rounded(first, read_xy):
    rng = np.random.default_rng(1)
    cells = [f"{rng.integers(10**18)}.{rng.integers(10**18)}e{e}" for e in range(-340, 280)]
    cells += ["9007199254740993", "9007199254740993.00000000000000000001"]
    assert read_xy(format_table([first, *cells]))[1][1:].tolist() == [float(cell) for cell in cells]


def test_large_integers_are_exact(read_xy):
    epochs = read_xy(format_table([1700000000000000001, "NA", 1700000000000000003]))[1]
    assert epochs.tolist() == [1700000000000000001, -(2**63), 1700000000000000003]


@pytest.mark.parametrize(("separator", "cell"), [("\t", "1,234"), (",", '"1,234"'), (";", "1.234")])
def test_ambiguous_number_requires_decimal_option(separator, cell, read_xy):
    content = format_table([7, cell], separator)
    with pytest.raises(DataError, match=r"line 3: .*thousands.*--decimal"):
        read_xy(content)
    mark, other = ",." if "," in cell else ".,"
    assert read_xy(content, decimal=mark)[1][1] == 1.234
    assert read_xy(content, decimal=other)[1][1] == 1234


def test_decimal_mark_is_inferred_from_other_column_or_later_row(read_xy, small_chunks):
    assert read_xy("0,5;1.234\n1,5;2.345\n")[1].tolist() == [1234, 2345]
    assert read_xy(format_table(["1.234"] * 300 + ["0,5"], ";"))[1].tolist() == [1234] * 300 + [0.5]


@pytest.mark.parametrize("cell", ["oops", "1.5.2", "12,34", "1 2", "<0.5", "1e", "#DIV/0!"])
def test_text_among_numbers_raises_unless_declared_missing(cell, read_xy):
    content = format_table([0.5, 1.5, cell, 2.5])
    with pytest.raises(DataError, match=r"table.txt, line 4: .* in 'v' is not a number"):
        read_xy(content)
    assert_array_equal(read_xy(content, missing_values=(cell,))[1], [0.5, 1.5, np.nan, 2.5])


def test_reader_applies_only_string_missing_values(read_xy):
    assert read_xy(format_table([1, -99]), missing_values=(-99,))[1].tolist() == [1, -99]
    assert_array_equal(read_xy(format_table([1, -99]), missing_values=("-99",))[1], [1, np.nan])


@pytest.mark.parametrize(
    ("cell", "expected", "zone"),
    [
        *[
            (cell, "2024-01-31", None)
            for cell in (
                *("2024-01-31", "2024/1/31", "31/01/2024", "1/31/2024", "31.01.2024"),
                *("31 Jan 2024", "31-JAN-24", "January 31, 2024", "Wed, 31 Jan 2024", "31Jan2024"),
            )
        ],
        ("2024-02", "2024-02-01", None),
        ("1500-01-31 9:05", "1500-01-31T09:05", None),
        ("1/31/2024 12:05:06 AM", "2024-01-31T00:05:06", None),
        ("2024-01-31 09:05:06,25", "2024-01-31T09:05:06.25", None),
        ("2024-01-31T09:05:06.123456789", "2024-01-31T09:05:06.123456789", None),
        ("2024-01-31T09:05:06Z", "2024-01-31T09:05:06", "UTC"),
        ("2024-01-31 09:05:06 UTC", "2024-01-31T09:05:06", "UTC"),
        ("2024-01-31 09:05:06.5+05:30", "2024-01-31T03:35:06.5", "+05:30"),
        ("2024-01-31 09:05 -0100", "2024-01-31T10:05", "-01:00"),
    ],
)
def test_date_formats_are_parsed(cell, expected, zone, read_xy, open_content):
    content = format_table([cell, "NA"])
    assert_array_equal(read_xy(content)[0], np.array([np.datetime64(expected), None], "datetime64"))
    assert open_content(content).get_column("v").zone == zone


@pytest.mark.parametrize("header", ["", "time v\n"])
def test_timestamp_is_one_cell_in_aligned_text(header, read_xy):
    times, values = read_xy(header + "2024-01-31 09:00:00 -12\n2024-01-31 9:30:00 7\n")
    assert_array_equal(times, np.array(["2024-01-31T09:00", "2024-01-31T09:30"], "datetime64"))
    assert values.tolist() == [-12, 7]


def test_time_unit_is_constant_across_date_formats(open_content, small_chunks):
    table = open_content(format_table(["2024-01-31"] * 100 + ["2024-02-01 00:00:00.5"]))
    blocks = [rows.values[0] for rows in table.read_blocks([table.get_column("v")])]
    assert {str(block.dtype) for block in blocks} == {"datetime64[us]"}
    assert blocks[-1][-1] == np.datetime64("2024-02-01T00:00:00.5")


@pytest.mark.parametrize("seed", range(12))
def test_decimals_and_zones_may_differ_from_those_of_the_first_date(seed, read_xy):
    rng = np.random.default_rng(seed)
    decimals = rng.choice(["", ".5", ".125", ".250", ".1255", ".000001"], 40)
    zones = rng.choice(["Z", "+01:00", "+02:00", "-01:00", "+01:30", "+01"], 40)
    cells = [f"2024-03-31T01:59:{k:02}{decimals[k]}{zones[k]}" for k in range(40)]
    expected = [datetime.fromisoformat(cell).astimezone(UTC).replace(tzinfo=None) for cell in cells]
    assert read_xy(format_table(cells))[0].tolist() == expected


def test_date_order_is_inferred_from_later_chunk(read_xy, small_chunks):
    assert read_xy(format_table(["01/02/2024"] * 300 + ["13/02/2024"]))[0][0] == np.datetime64(
        "2024-02-01"
    )


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("01/02/2024", {"date_order": "dmy"}),
        ("2/1/24", {"date_order": "mdy"}),
        ("24-02-01", {"date_order": "ymd"}),
    ],
)
def test_ambiguous_date_requires_date_order(cell, options, read_xy):
    with pytest.raises(DataError, match=r"line 2: .*--date-order"):
        read_xy(format_table([cell]))
    assert read_xy(format_table([cell]), **options)[0][0] == np.datetime64("2024-02-01")


@pytest.mark.parametrize(("cell", "date_format"), [("20240201", "%Y%m%d"), ("2024:032", "%Y:%j")])
def test_date_format_option_is_applied(cell, date_format, read_xy):
    assert read_xy(format_table([cell]), date_format=date_format)[0][0] == np.datetime64(
        "2024-02-01"
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2024-01-31 09:00", "2024-01-31 09:00Z"], "has a time zone"),
        (["2024-01-31 09:00+01:00", "2024-01-31 09:00"], "has no time zone"),
        (["2024-01-31", "2024-02-30"], "is not a valid date"),
        (["2024-01-31", "24-01-31"], "which part is the year"),
        (["2024-01-31 09:00", "2024-01-31 09:00 EST"], "time zone abbreviation"),
        (["31/01/2024", "01/31/2024", "30/01/2024"], "in the order dmy"),
        (["2024-01-31 09:00:00.123456789", "1500-01-31 09:00:00.1"], "is not a valid date"),
    ],
)
def test_invalid_date_error_names_line_and_cause(cells, message, read_xy):
    with pytest.raises(DataError, match=f"line 3: .*{message}"):
        read_xy(format_table(cells))


def test_clock_times_are_read_as_durations(read_xy):
    times = read_xy(
        format_table(["12:30:05", "0:00:01.25", "25:00", "12:01 AM", "1:00:00 PM", ""])
    )[0]
    assert_array_equal(times / np.timedelta64(1, "s"), [45005, 1.25, 90000, 60, 46800, np.nan])


def test_date_and_time_columns_are_combined(open_content):
    table = open_content("Date,Time,v\n2024-01-31,22:00,0\n2024-01-31,23:00,1\n2024-02-01,1:00,3\n")
    fit = pls.fit("date+time", degree=1, data=table, unit="h")
    assert (fit.coef.tolist(), fit.residuals(data=table).tolist()) == ([0, 1], [0, 0, 0])
    assert "WARNING" not in str(fit)
    with pytest.raises(DataError, match=r"-x Date\+Time"):
        pls.fit("Date", "v", 1, data=table)


@pytest.mark.parametrize("row", ["2024-:1-31 10:00:00 1 2", "2024-01-31 1:02 3"])
def test_malformed_timestamp_row_in_aligned_text_raises(row, read_xy):
    valid_rows = "2024-01-31 10:00:00 1 2\n" * 9
    with pytest.raises(DataError, match="line 10: "):
        read_xy(f"{valid_rows}{row}\n{valid_rows}", 2, 3)


def test_decimal_mark_inferred_late_applies_to_prefetched_chunks(read_xy, small_chunks):
    content = "x\ty\n" + "1\t2\n" * 200 + "1\t2,5\n" + "1\t2\n" * 70 + "1\t1.234\n" * 99
    assert read_xy(content)[1][-1] == 1234
