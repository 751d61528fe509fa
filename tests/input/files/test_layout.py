"""Detection of the dialect, header and columns in synthetic text files."""

import pytest
from numpy.testing import assert_array_equal

from polylsq._core.errors import DataError
from polylsq._input.files import ReadOptions

EXPECTED_XY = [[1, 2, 3], [2.5, -4.5, 6.5]]
CSV = "1,2.5\n2,-4.5\n3,6.5\n"
ALIGNED = CSV.replace(",", "  ")

VALID_FILES = {
    "commas": "t,v\n" + CSV,
    "tabs": "t\tv\n" + CSV.replace(",", "\t"),
    "aligning tabs": "t\tv\n1\t\t2.5\n2\t-4.5\n3\t\t6.5\n",
    "comma and tab": ("t,v\n" + CSV).replace(",", ",\t"),
    "comma and space": "site, t, v\nA, 1, 2.5\nB, 2, -4.5\nC, 3, 6.5\n",
    "aligned": "   t     v\n   1   2.5  \n   2  -4.5\n\t3 6.5 \n",
    "semicolons": "t;v\n1;2,5\n2;-4,5\n3;6,5\n",
    "spaces and decimal commas": "t v\n1 2,5\n2 -4,5\n3 6,5\n",
    "markdown": "| t | v |\n|---|---|\n| 1 | 2.5 |\n| 2 | -4.5 |\n| 3 | 6.5 |\n",
    "rule": "t  v\n-------\n" + ALIGNED + "-------\n",
    "quoted": '"t","v"\n"1","2.5"\n"2", "-4.5"\n3,6.5',
    "blank rows": "\nt,v\n\n1,2.5\n  \n2,-4.5\n,\n3,6.5\n\n,\n",
    "trailing separators": "t,v,\n1,2.5,\n2,-4.5,\n3,6.5\n",
    "stray spaces and case": " T , V \n" + CSV.replace(",", " , "),
    "commented header": "# t v\n" + ALIGNED,
    "remarks": "t v\n1 2.5 # warm\n2 -4.5\n3 6.5\n",
    "text with spaces": "site  t  v\nNew York  1  2.5\nOslo  2  -4.5\nLa Paz  3  6.5\n",
    "quoted text with spaces": 'site t v\n"New York" 1 2.5\nOslo 2 -4.5\nRome 3 6.5\n',
    "text over two lines": 't,v,note\n1,2.5,"a\n9,9,b"\n2,-4.5,5" pipe\n3,6.5,"c, d"\n',
}


@pytest.mark.parametrize("content", VALID_FILES.values(), ids=VALID_FILES)
def test_clean_files_read_without_notes(content, read_xy, open_content):
    assert_array_equal(read_xy(content, "t", "v"), EXPECTED_XY)
    assert_array_equal(read_xy(content), EXPECTED_XY)
    assert open_content(content).notes == []


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Run 5,\n,\nt,v\n" + CSV, "Skipped line 1 above the data; the header is line 3."),
        ("# a\n# b\nt,v\n" + CSV, "Skipped lines 1 to 2 above the data; the header is line 3."),
        ("Measured on 3 May\n" + ALIGNED, "Skipped line 1 above the data."),
        ("t,v\ns,m/s\n" + CSV, "Skipped the units on line 2."),
        ("t v\n[s] (furlongs)\n" + ALIGNED, "Skipped the units on line 2."),
        ("t,v\n1,2.5\n#9,9\n2,-4.5\n% b\n3,6.5\n", "Skipped 2 comments among the rows"),
    ],
    ids=range(6),
)
def test_skipped_lines_are_noted_once(content, note, open_content):
    table = open_content(content)
    for _ in range(2):
        (rows,) = table.read_blocks(table.select_x_and_y(None, None))
    assert_array_equal(rows.values, EXPECTED_XY)
    assert [actual[: len(note)] for actual in table.notes] == [note]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (CSV, ["column 1", "column 2"]),
        ("Time (s) Speed (m/s)\n" + ALIGNED, ["Time (s)", "Speed (m/s)"]),
        ("Sensor A   Sensor 2\n" + ALIGNED, ["Sensor A", "Sensor 2"]),
        ("Data: y x\n" + ALIGNED, ["y", "x"]),
        ("# time speed\n# [s] [m/s]\n" + ALIGNED, ["time", "speed"]),
    ],
)
def test_column_names_are_parsed_from_header(content, names, open_content):
    assert [column.name for column in open_content(content).columns] == names


@pytest.mark.parametrize("header", ["", "t,v\n", "A title\nt,v\n"])
@pytest.mark.parametrize(
    "malformed_row", ["0,1.5x", "about 0,1.5", "0", "0,1,5", "<0,1.5y", "#REF!,1"]
)
@pytest.mark.parametrize("separator", ", ")
def test_malformed_first_row_raises(header, malformed_row, separator, read_xy):
    line = header.count("\n") + 1
    with pytest.raises(DataError, match=f"line {line}: "):
        read_xy(f"{header}{malformed_row}\n{CSV}".replace(",", separator))


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ("nm,7\n" + CSV, "line 1: .*--header 1", {"header": 1}),
        ("Run 5\n" + ALIGNED, "line 1: .*--first-line 2", {"first_line": 2}),
        (CSV + "4", "line 4: .*too short.*--last-line 3", {"last_line": 3}),
        (CSV + "4,5,6\n", "line 4: .*too long", {"last_line": 3}),
        (CSV + "4,5\0\0\0", "line 4: .*not a number", {"last_line": 3}),
        (CSV + '4,"5\n6,7\n', "line 4: a quote", {"last_line": 3}),
        (CSV.replace("\n", ",a\n") + "6,4.5,Total\n", "line 4: .*totals", {"last_line": 3}),
        (CSV.replace(",", "^"), "no rows of numbers.*--separator", {"separator": "^"}),
        ("@ a b c\n" + CSV.replace("3,", "@ d\n3,"), "line 4: ", {"comment": "@"}),
    ],
)
def test_layout_error_is_resolved_by_option(content, message, options, read_xy):
    with pytest.raises(DataError, match=message):
        read_xy(content)
    assert_array_equal(read_xy(content, **options), EXPECTED_XY)


def test_long_preamble_of_table_width_is_skipped(read_xy):
    assert_array_equal(read_xy("gain,7\n" * 200 + "t,v\n" + CSV * 99, "t", "v")[0], [1, 2, 3] * 99)


def test_decimal_commas_between_spaces_are_not_separators(read_xy):
    assert_array_equal(read_xy("0,5 1,5\n2,5 3,5\n"), [[0.5, 2.5], [1.5, 3.5]])


def test_leading_rows_of_missing_values_are_rows(read_xy):
    assert_array_equal(read_xy("t,v\nNA,NA\n" + CSV)[0], [float("nan"), 1, 2, 3])


def test_columns_are_selected_by_name_or_number(open_content):
    table = open_content("a,A,3,name,a b\n1,2,3,p,4\n", header=1)
    assert [table.get_column(c).index for c in ("a", "A", "3", 2, "4", " A  B ")] == [
        0,
        1,
        2,
        1,
        3,
        4,
    ]
    reserved = dict.fromkeys(table.columns[:2], "by")
    assert [c.name for c in table.select_x_and_y("3", None, reserved)] == ["3", "a b"]
    with pytest.raises(DataError, match=r"no column 'z'.* 4 'name' \(text\)"):
        table.get_column("z")
    with pytest.raises(ValueError, match="counted from 1, so there is no column 0"):
        table.get_column(0)
    with pytest.raises(DataError, match="several columns named"):
        table.get_column(" a")
    with pytest.raises(DataError, match=r"4 columns that could be x or y.* 5 'a b'"):
        table.select_x_and_y(None, None)
    with pytest.raises(DataError, match="too few columns"):
        open_content("a\n1\n2\n").select_x_and_y(None, None)


@pytest.mark.parametrize("content", ["y,x\n1,2\n", "x,day\n1,2024-01-02\n"])
def test_x_is_inferred_from_names_and_dates(content, open_content):
    assert [column.index for column in open_content(content).select_x_and_y(None, None)] == [1, 0]


def test_column_with_leading_empty_cells_is_detected(open_content):
    table = open_content("a,b,c\n" + "1,2,\n" * 500 + "1,2,2024-01-02\n")
    assert (table.columns[2].kind, table.columns[2].is_empty) == ("date", False)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"separator": "ab"}, ValueError),
        ({"decimal": ";"}, ValueError),
        ({"header": -1}, ValueError),
        ({"header": True}, TypeError),
        ({"header": 3, "first_line": 2}, ValueError),
        ({"date_order": "day"}, ValueError),
        ({"missing_values": "NA"}, TypeError),
    ],
)
def test_invalid_options_raise_usage_errors(options, error):
    with pytest.raises(error) as raised:
        ReadOptions(**options)
    assert raised.type is error


@pytest.mark.parametrize("cell", ["n.d.", "ND", "<LOD", "< LOQ", "BLQ", "N/F", "Not detected"])
@pytest.mark.parametrize("row_count", [1, 2])
def test_leading_non_detects_are_not_the_header(cell, row_count, open_content):
    table = open_content("sample,area\n" + f"A,{cell}\n" * row_count + "C,40\nD,400\n")
    assert [column.name for column in table.columns] == ["sample", "area"]
    with pytest.raises(DataError, match=r"line 2: .* missing_values"):
        list(table.read_blocks([table.get_column("area")]))


@pytest.mark.parametrize("name", ["Nd", "<T>"])
def test_name_that_resembles_a_non_detect_is_the_header(name, open_content):
    assert open_content(f"run,seven\nsample,{name}\nC,40\nD,400\n").columns[1].name == name


def test_trailing_non_detect_is_not_a_footer(open_content):
    table = open_content("sample,area\nA,30\nB,40\nC,n.d.\n")
    with pytest.raises(DataError, match=r"line 4: .* missing_values"):
        list(table.read_blocks([table.get_column("area")]))
