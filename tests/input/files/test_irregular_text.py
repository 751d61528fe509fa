"""Header blocks, footers, optional cells, summary rows and encodings."""

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import polylsq as pls
from polylsq._input.files import ReadOptions

CSV = "1,2.5\n2,-4.5\n3,6.5\n"
EXPECTED_XY = [[1, 2, 3], [2.5, -4.5, 6.5]]


@pytest.mark.parametrize(
    "block",
    [
        "depth,flow\nYYYY,10^3 cubic feet\n",
        "depth,flow\nm,l/s\n,Avg\n",
        "depth,flow\nfloat64,int32\n",
        "depth,flow\ns,0.1 degC\n",
        "depth,flow\nAvg,Avg\n",
        "depth,flow\n8n,12n\n",
        "depth,flow\n>>>Begin<<<\n",
        "depth,flow\nERROR\n",
        "Probe,\ndepth,flow\nm,l/s\n",
        "Operator,Kim\ndepth,flow\n",
        "gain,7\ndepth,flow\nm,l/s\n",
        "Serial: 7\0\0\ndepth,flow\n",
    ],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_names_are_found_in_a_header_block(block, separator, read_xy, open_content):
    content = (block + CSV).replace(",", separator)
    assert [column.name for column in open_content(content).columns] == ["depth", "flow"]
    assert_array_equal(read_xy(content, "depth", "flow"), EXPECTED_XY)


def test_years_below_another_header_row_raise(read_xy):
    content = "land,sales,sales\nname,2019,2020\nPeru,1,2\nChad,3,5\n"
    with pytest.raises(pls.DataError, match=r"--header 2.*--first-line 2"):
        read_xy(content)
    assert_array_equal(read_xy(content, "2019", "2020", header=2), [[1, 3], [2, 5]])


def test_any_header_row_selects_a_column(read_xy):
    content = "depth,flow\nTiefe,Abfluss\n" + CSV
    assert_array_equal(read_xy(content, "depth", "flow"), EXPECTED_XY)
    assert_array_equal(read_xy(content, "Tiefe", "Abfluss"), EXPECTED_XY)


def test_channel_numbers_above_units_are_names(read_xy):
    assert_array_equal(read_xy("axis,1\nsecond,Volt\n" + CSV, "axis", "1"), EXPECTED_XY)


@pytest.mark.parametrize("names", ["land,2019,2020", "land,2020,2010", ",0,1", "land,1,2"])
def test_numeric_first_row_needs_the_header_option(names, read_xy):
    content = f"{names}\nPeru,1.5,2.5\nChad,3.5,4.5\n"
    with pytest.raises(pls.DataError, match=r"line 1: .*--header 1.*--header 0"):
        read_xy(content)
    assert [len(read_xy(content, header=line)[0]) for line in (0, 1)] == [3, 2]


@pytest.mark.parametrize(
    "content", ["0,1\n1,3\n2,5\n", "A,1,2\nB,2,4\nC,3,6\n", "1990,2000\n1991,2300\n1992,2100\n"]
)
def test_first_row_that_continues_the_data_is_data(content, read_xy):
    assert len(read_xy(content)[0]) == 3


@pytest.mark.parametrize(
    "footer", ["END\n", "End,of file\n", "\0\0\0", "\n[Info]\nPoints,3\n", "Checked by Kim\n" * 60]
)
def test_footer_is_skipped(footer, read_xy, small_chunks):
    assert_array_equal(
        read_xy("t,v\n" + CSV * 20 + footer), [values * 20 for values in EXPECTED_XY]
    )


@pytest.mark.parametrize("repeat_count", [1, 60])
def test_text_between_two_tables_raises(repeat_count, read_xy, small_chunks):
    with pytest.raises(pls.DataError, match="line 4: "):
        read_xy(CSV + "Second run\n" * repeat_count + CSV)


@pytest.mark.parametrize(
    "rows",
    [
        CSV,
        CSV.strip(),
        "1,2.5\n2,-4.5,door open\n3,6.5\n",
        "1,2.5,a\n2,-4.5\n3,6.5,b\n",
        "1,2.5,a\n2,-4.5,wet, cold\n3,6.5,b\n",
    ],
)
def test_trailing_text_is_optional(rows, read_xy):
    assert_array_equal(read_xy("t,v,Comment\n" + rows, "t", "v"), EXPECTED_XY)


def test_irregular_row_affecting_used_column_raises(read_xy, open_content):
    with pytest.raises(pls.DataError, match=r"line 3: .*too short"):
        read_xy("1,2.5,a\n2,-4.5,b\n3,6")
    table = open_content("1,2,Rome\n2,3,Rome\n3,4,Paris, TX\n")
    with pytest.raises(pls.DataError, match=r"line 3: .*too long"):
        list(table.read_blocks(table.columns[:2], table.columns[2:]))


@pytest.mark.parametrize(
    "summary", ["Total,7,150", "Summe,7,150", "Mean,2,1.5", "North subtotal,7,150", "AVG,2,1.5"]
)
def test_summary_row_among_data_raises(summary, read_xy, small_chunks):
    rows = "a,1,1.25\nb,3,1.75\n" * 50
    content = f"id,x,y\n{rows}{summary}\n{rows}"
    with pytest.raises(pls.DataError, match=r"line 102: .*totals or means"):
        read_xy(content)
    assert len(read_xy(content, comment="")[0]) == 201
    assert len(read_xy(content, comment=summary[:3])[0]) == 200


ITEMS = "item,x,y\na,1,3\nb,2,5\nc,3,7\nd,4,9\n"


@pytest.mark.parametrize("repeat_count", [1, 40])
@pytest.mark.parametrize("label", ["All", '"All"', "Overall", "合計", "Итого", ""])
def test_trailing_row_of_sums_raises(label, repeat_count, read_xy, small_chunks):
    content = ITEMS + ITEMS.partition("\n")[2] * (repeat_count - 1)
    content += f"{label},{10 * repeat_count},{24 * repeat_count}\n"
    line = 4 * repeat_count + 2
    with pytest.raises(pls.DataError, match=f"line {line}: .*totals"):
        read_xy(content)
    assert len(read_xy(content, last_line=line - 1)[0]) == line - 2
    assert len(read_xy(content, last_line=line)[0]) == line - 1


@pytest.mark.parametrize("rows", ["Min,1,3\nMax,4,9\n", "max,4,9\nmin,1,3\n", "Max,4,9\n"])
def test_trailing_min_and_max_rows_raise(rows, read_xy):
    with pytest.raises(pls.DataError, match=r"line 6: .*extremes"):
        read_xy(ITEMS + rows)
    assert len(read_xy(ITEMS + rows, last_line=5)[0]) == 4


@pytest.mark.parametrize(
    "rows", ["All,5,11\n", "All,5,6\nAll,6,7\n", "all good,5,6\n", "Max,5,11\n", ",5,24\n"]
)
def test_ordinary_rows_with_ambiguous_labels_are_read(rows, read_xy):
    assert len(read_xy(ITEMS + rows)[0]) == 4 + rows.count("\n")


def test_summary_of_later_section_raises(read_xy):
    with pytest.raises(pls.DataError, match="line 6: "):
        read_xy("a,1,1\nb,2,5\nTotal,3,50\nc,4,7\nd,5,9\nTotal,6,16\ne,7,1\n", last_line=7)


def test_total_label_with_unrelated_values_is_data(read_xy):
    assert read_xy("Shell,1,4\nBP,2,5\nTotal,3,7\nEni,4,9\n")[1].tolist() == [4, 5, 7, 9]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("names", ["€,£", "°°°,é", "m²,½", "Größe,µ"])
def test_encoding_is_detected(names, encoding, open_content):
    table = open_content(f"{names}\n{CSV}".encode(encoding))
    assert [column.name for column in table.columns] == names.split(",")


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-le", "utf-32"])
def test_encoding_option_selects_codec(encoding, tmp_path, run_cli):
    path = tmp_path / "table.csv"
    path.write_text("час,ток\n1,3\n2,5\n3,7\n", encoding)
    assert pls.fit("час", "ток", 1, data=path, encoding=encoding).coef.tolist() == [1, 2]
    assert "ток" in run_cli(f"fit {path} -d 1 --encoding {encoding}").stdout


def test_wrong_encoding_names_the_option(read_xy):
    with pytest.raises(pls.DataError, match=r"cannot decode .*--encoding"):
        read_xy(f"t,°C\n{CSV}".encode("cp1252"), encoding="utf-8")
    with pytest.raises(ValueError, match="must name a text encoding"):
        ReadOptions(encoding="hex")


@pytest.mark.parametrize("date_format", ["", "%M:%S"])
def test_date_format_needs_no_year(date_format):
    assert ReadOptions(date_format=date_format).date_format == date_format


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("X,a,b\n,1,2\n,3,5\n", "'X' is empty in every row"),
        (b"CDF\x01\0\0\0\0", "NetCDF"),
        (b"\x89HDF\r\n\x1a\n\0", "NetCDF-4"),
        (('{"x":1,"y":' + '{"a":' * 1100 + "1" + "}" * 1101 + "\n") * 2, "line 1: .*nested"),
        (('{"x":1,"y":' + "[" * 1100 + "]" * 1100 + "}\n") * 2, "line 1: .*nested"),
    ],
    ids=["empty x", "NetCDF", "HDF5", "nested objects", "nested lists"],
)
def test_unreadable_file_error_states_cause(content, message, read_xy):
    with pytest.raises(pls.DataError, match=message):
        read_xy(content)


def test_pandas_table_orientation_is_read(read_xy):
    frame = pd.DataFrame({"t": EXPECTED_XY[0], "v": EXPECTED_XY[1]})
    assert_array_equal(read_xy(frame.to_json(orient="table")), EXPECTED_XY)
    assert_array_equal(read_xy(frame.set_index("t").to_json(orient="table")), EXPECTED_XY)


@pytest.mark.parametrize(
    ("name", "x", "y", "expected"),
    [
        ("toa5.dat", "RECORD", "AirTC_Avg", [10, 1]),
        ("unlisted_units.csv", "Year", "Extent", [-2016, 1]),
        ("channel_header.csv", "x-axis", "2", [0, 5]),
        ("width_row.rdb", "datetime", "flow", [1, 1 / 3600]),
        ("optional_comment.lvm", "X_Value", "Voltage", [1, 2]),
        ("nul_in_preamble.txt", "Wave", "Signal", [-599, 2]),
        ("text_footer.txt", None, None, [-599, 2]),
    ],
)
def test_instrument_exports_give_expected_coefficients(name, x, y, expected, reference_data):
    fit = pls.fit(x, y, 1, data=reference_data.parent / "inputs" / name)
    assert fit.coef == pytest.approx(expected, rel=1e-12)


def test_average_label_on_value_equal_to_sum_is_data(tmp_path):
    path = tmp_path / "ratings.csv"
    path.write_text("x,y,quality\n0,0,poor\n1,3,good\n2,4,good\n3,7,average\n4,9,good\n")
    assert pls.fit("x", "y", 1, data=path).n == 5
