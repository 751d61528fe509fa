"""Synthetic files that risk a silent misread. Each must be read correctly or raise an error."""

import bz2
import gzip
import json
import lzma
import os
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import polylsq as pls

ROWS = "x,y\n1,2\n2,4\n3,6.5\n"
PACKED_DATES = [20240130, 20240131, 20240201, 20240202]


def write_files(**files):
    for name, content in files.items():
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(files)


@pytest.mark.parametrize("separator", ",; ")
@pytest.mark.parametrize("label", ["#7", "%fat", "!A"])
@pytest.mark.parametrize("row_index", [0, 1, 150, 300])
def test_comment_like_label_requires_comment_option(
    separator, label, row_index, read_xy, small_chunks
):
    rows = ["A,1,2\n"] * 300
    rows.insert(row_index, f"{label},3,4\n")
    content = "".join(["id,x,y\n", *rows]).replace(",", separator)
    with pytest.raises(pls.DataError, match=f"line {row_index + 2}: .*a row or a comment"):
        read_xy(content)
    assert [len(read_xy(content, comment=prefix)[0]) for prefix in ("", label[0])] == [301, 300]


def test_plain_comments_among_labelled_rows_are_skipped(read_xy):
    content = "#gain,1,2\nid,x,y\nA,1,2\n# B,9,9\n#see,the,log\nC,2,4\n"
    assert_array_equal(read_xy(content), [[1, 2], [2, 4]])


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "rows", [ROWS, ROWS.replace(",", "  "), 'x,y,z\n1,2,"a\nb"\n2,4,c\n3,6,d\n']
)
def test_repeated_headers_of_concatenated_files_are_skipped(line_end, rows, run_cli, small_chunks):
    result = run_cli(
        "fit - -d 1 --residuals residuals.csv", input=(rows * 50).replace("\n", line_end)
    )
    assert "49 repeated headers" in result.stderr
    assert pl.read_csv("residuals.csv")["x"].to_list() == [1, 2, 3] * 50


def test_possible_thousands_point_requires_decimal_option(read_xy):
    content = "x\ty\n1\t900\n2\t1.200\n"
    with pytest.raises(pls.DataError, match=r"line 3: .*thousands"):
        read_xy(content)
    assert read_xy(content, decimal=",")[1].tolist() == [900, 1200]
    assert read_xy(content + "3\t0.125\n")[1].tolist() == [900, 1.2, 0.125]


@pytest.mark.parametrize("writer", ["write_csv", "write_parquet", "write_ndjson"])
def test_packed_dates_require_date_column_name_or_format(writer):
    frame = pl.DataFrame({"date": PACKED_DATES, "k": PACKED_DATES, "y": range(4)})
    getattr(frame, writer)("a")
    assert pls.fit("date", "y", 1, data="a", unit="day").coef.tolist() == [0, 1]
    with pytest.raises(pls.DataError, match="--date-format %Y%m%d"):
        pls.fit("k", "y", 1, data="a")
    assert pls.fit("k", "y", 1, data="a", unit="day", date_format="%Y%m%d").coef.tolist() == [0, 1]
    getattr(frame.with_columns(date=pl.Series([*PACKED_DATES[:3], 20240230])), writer)("a")
    with pytest.raises(pls.DataError, match="'20240230' in 'date'"):
        pls.fit("date", "y", 1, data="a")


@pytest.mark.parametrize("option", [{"date_format": "%Y%m%d"}, {"date_order": "dmy"}])
def test_date_option_with_numeric_x_raises(option):
    with pytest.raises(pls.DataError, match="'k', is not read as dates"):
        pls.fit(degree=0, data=write_files(a="k,y\n20240130,1\n20240230,2\n"), **option)


def test_header_of_years_requires_header_option(run_cli):
    write_files(a="land,2019,2020,2021\nPeru,1.5,2.5,3\n")
    assert "--header 1" in run_cli("fit a", status=1).stderr


@pytest.mark.parametrize("content", ["", "\n", "x,y", "A title\n Y ; X \n\n"])
def test_file_without_rows_is_skipped_among_other_files(content, run_cli):
    write_files(a=content, b=ROWS)
    result = run_cli("fit . -d 1 --json")
    assert json.loads(result.stdout)["n"] == 3
    assert "1 file with no rows" in result.stderr
    run_cli("fit a", status=1)


@pytest.mark.parametrize("content", ["x,y\nERR,ERR\n", "x^y\n1^2\n", "Notes\n"])
def test_file_with_unparsable_rows_raises_among_other_files(content):
    with pytest.raises(pls.DataError, match="a has no rows of numbers"):
        pls.fit(degree=1, data=write_files(a=content, b=ROWS))


def test_duplicate_file_or_earlier_output_raises(run_cli):
    for copy in (ROWS, gzip.compress(ROWS.encode())):
        with pytest.raises(pls.DataError, match="b is a copy of a"):
            pls.fit(degree=1, data=write_files(a=ROWS, b=copy))
    assert "WARNING" not in str(
        pls.fit(degree=1, data=write_files(a=ROWS, b=ROWS.replace("6", "7")))
    )
    run_cli("fit . -d 1 --residuals residuals.csv")
    assert "earlier result" in run_cli("fit . -x x -y y -d 1", status=1).stderr


@pytest.mark.parametrize("writer", ["to_parquet", "to_feather"])
def test_zone_unsupported_by_polars_is_read(writer, run_cli, monkeypatch, capfd):
    variable = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR"
    monkeypatch.setenv(variable, "1")  # so that monkeypatch restores the original state
    del os.environ[variable]
    frame = pd.DataFrame({"t": pd.date_range("2024", periods=3, freq="h"), "y": [1, 2, 4]})
    getattr(frame, writer)("a")
    pls.fit(degree=1, data="a")
    assert variable not in os.environ
    frame["t"] = frame["t"].dt.tz_localize("+05:30")
    getattr(frame, writer)("a")
    assert str(pls.fit(degree=1, data="a")) == str(pls.fit(degree=1, data=frame))
    assert "2023-12-31T18:30" in run_cli("fit a -d 1 --residuals -").stdout
    assert "panick" not in capfd.readouterr().err


def test_unsupported_input_error_names_its_format(run_cli):
    for compress in (bz2.compress, lzma.compress):
        assert "not with gzip" in run_cli("fit -", input=compress(ROWS.encode()), status=1).stderr
    pls.fit([0, 1], [1, 2], 1).save("f")
    assert "saved fit" in run_cli("fit -", input=Path("f").read_bytes(), status=1).stderr


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_files(a=ROWS)
    assert pls.fit(degree=1, data="~/a").n == 3
