"""Formats other than text, and several files at once. All data is synthetic."""

import datetime as dt
import gzip
import io
import json
import random
import sys

import numpy as np
import openpyxl
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import polylsq as pls
from polylsq._input.files import expand_paths, json_tables, open_table, typed
from polylsq._output.tables import write_text

X = np.arange(40.0) / 8
Y = np.round(np.random.default_rng(0).normal(X**2), 12)
FRAME = pl.DataFrame({"t": X, "v": Y})


def build_workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


def serialize(write, *arguments):
    write(buffer := io.BytesIO(), *arguments)
    return buffer.getvalue()


CONTENT_BY_FORMAT = {
    "parquet": serialize(FRAME.write_parquet),
    "arrow": serialize(FRAME.write_ipc),
    "arrow stream": serialize(FRAME.write_ipc_stream),
    "json lines": serialize(FRAME.write_ndjson),
    "json lines, nested": "\n\n".join(json.dumps({"t": t, "a": {"v": v}}) for t, v in FRAME.rows()),
    "json records": serialize(FRAME.write_json),
    "json, utf-16": json.dumps(FRAME.to_dicts(), indent=1).encode("utf-16"),
    "json, wrapped": json.dumps({"count": 40, "result": {"rows": FRAME.to_dicts()}}),
    "json lists": json.dumps(FRAME.to_dict(as_series=False)),
    "json rows": json.dumps([FRAME.columns, *FRAME.rows()]),
    "json split": json.dumps({"columns": FRAME.columns, "data": FRAME.rows()}),
    "json by label": json.dumps({column.name: dict(enumerate(column)) for column in FRAME}),
    "npy": serialize(np.save, FRAME.to_numpy()),
    "npy, big-endian": serialize(np.save, FRAME.to_numpy(order="c").astype(">f8")),
    "npy records": serialize(np.save, FRAME.to_numpy(structured=True)),
    "xlsx": build_workbook(
        a=[["Run 7"], [], ["t", "v"], ["s", "mV"], *FRAME.rows()], b=[["a remark"]]
    ),
}
CONTENT_BY_FORMAT = {
    name: data.encode() if isinstance(data, str) else data
    for name, data in CONTENT_BY_FORMAT.items()
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="table"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if isinstance(content, pl.DataFrame):
            content = serialize(content.write_parquet)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(typed, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(typed, "_MIN_BLOCK_ROWS", 7)
    monkeypatch.setattr(typed, "_BLOCKS_PER_READ", 2)
    monkeypatch.setattr(json_tables, "CHUNK_BYTES", 256)


@pytest.mark.parametrize("file_format", CONTENT_BY_FORMAT)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_every_format_is_read_from_file_gzip_and_stdin(
    file_format, compress, read_xy, monkeypatch, small_blocks
):
    assert_array_equal(read_xy(compress(CONTENT_BY_FORMAT[file_format])), [X, Y])
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(compress(CONTENT_BY_FORMAT[file_format])))
    )
    table = open_table("-")
    row_counts = [len(rows.lines) for rows in table.read_blocks(table.columns[:1])]
    assert row_counts == [len(frame) for frame in table.read_raw_blocks()]
    assert sum(row_counts) == len(X)


@pytest.mark.parametrize(
    "file_format", ["parquet", "arrow", "json lines", "json lists", "npy", "xlsx"]
)
def test_truncated_file_raises(file_format, read_xy):
    with pytest.raises(pls.DataError, match=r"table\.txt"):
        read_xy(CONTENT_BY_FORMAT[file_format][:-9])


@pytest.mark.parametrize(
    "file_format", [name for name in CONTENT_BY_FORMAT if name.startswith(("json", "npy"))]
)
def test_random_corruption_raises_only_data_error(file_format, open_content):
    rng, error_count = random.Random(file_format), 0
    for _ in range(25):
        content, position = CONTENT_BY_FORMAT[file_format], rng.randrange(130)
        corruption = rng.choice([b"", b"[]", b"{}", b'"', b"null", b",", b"\n", b"\xff", b"[[]]"])
        try:
            table = open_content(
                content[:position] + corruption + content[position + rng.randrange(9) :]
            )
            list(table.read_blocks(table.select_x_and_y(None, None)))
        except pls.DataError:
            error_count += 1
    assert error_count


def test_json_numbers_are_not_rounded(read_xy):
    values = np.random.default_rng(1).integers(1, 2**62, 2000).view(np.float64).tolist()
    lines = [json.dumps({"x": 2**60 + i, "y": value}) for i, value in enumerate(values)]
    for content in ("\n".join(lines), f"[{','.join(lines)}]"):
        x, y = read_xy(content)
        assert (x.tolist(), y.tolist()) == ([2**60 + i for i in range(2000)], values)


@pytest.mark.parametrize("cell", ['"ERR"', "true", "[1]", '{"a": 1}', "1 2"])
def test_json_lines_error_names_line_of_invalid_cell(cell, read_xy, monkeypatch):
    monkeypatch.setattr(json_tables, "_HEAD_BYTES", 256)
    valid_rows = '{"x": 1, "y": 2}\n' * 100
    with pytest.raises(pls.DataError, match="line 101: "):
        read_xy(f'{valid_rows}{{"x": 1, "y": {cell}}}\n{valid_rows}')


def test_point_in_native_number_is_decimal_mark(read_xy):
    rows = [["x", "y", "z"], [1.234, 2.5, "1,5"], [2.345, 3, "2,5"]]
    for content in (build_workbook(a=rows), json.dumps(rows)):
        assert_array_equal(read_xy(content, "x", "z"), [[1.234, 2.345], [1.5, 2.5]])


def test_large_integers_nanoseconds_and_zones_are_preserved(write_file):
    ticks = pl.Series([1_800_000_000_000_000_001 + k for k in range(9)] + [None])
    timestamps = ticks.cast(pl.Datetime("ns", "UTC")).dt.convert_time_zone("Asia/Tokyo")
    frame = pl.DataFrame(
        {"i": ticks, "u": ticks.cast(pl.UInt64), "t": timestamps, "y": range(0, 30, 3)}
    )
    path = write_file(frame)
    for x, unit in (("i", None), ("u", None), ("t", "ns")):
        fit = pls.fit(x, "y", 1, data=path, unit=unit)
        assert (fit.coef[1], fit.n_dropped) == (3, 1)
        assert str(fit) == str(pls.fit(x, "y", 1, data=frame, unit=unit))
    assert pl.concat(open_table(path).read_raw_blocks()).equals(frame)


def test_npy_with_pickle_or_one_dimension_raises(read_xy):
    with pytest.raises(pls.DataError, match="pickled"):
        read_xy(serialize(np.save, np.array([[1, None]], object)))
    with pytest.raises(pls.DataError, match=r"shape \(40,\)"):
        read_xy(serialize(np.save, X))


def test_sheet_selection_and_workbook_errors(read_xy, monkeypatch):
    days = [dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 3, 12, 30, 5)]
    book = build_workbook(One=[[day, 1] for day in days], Two=[[], [1, 2], [2, 4], [3, "#DIV/0!"]])
    assert read_xy(book, sheet="one")[0].tolist() == days
    with pytest.raises(pls.DataError, match=r"choose sheet \(--sheet\) from 1 'One', 2 'Two'"):
        read_xy(book)
    with pytest.raises(pls.DataError, match="sheet 'Two', row 4: '#DIV/0!'"):
        read_xy(book, sheet=2)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(pls.DataError, match=r"pip install 'polylsq\[excel\]'"):
        read_xy(book)


def test_inapplicable_options_raise(write_file):
    with pytest.raises(ValueError, match="is for text and Excel files"):
        pls.fit(data=write_file(FRAME), last_line=3)
    with pytest.raises(TypeError, match="data is not a path"):
        pls.fit(X, Y, decimal=",")
    with pytest.raises(TypeError, match="did you mean 'degree'"):
        pls.moments(X, Y, degre=2)


def test_fit_reuses_line_options_only_for_same_file(write_file):
    rows = "t,v\n01/02/2024,1\n02/02/2024,2\n03/02/2024,3\n04/02/2024,9\n"
    fit = pls.fit(degree=1, data=(path := write_file(rows)), date_order="dmy", last_line=4)
    assert fit.residuals(data=path).tolist() == [0, 0, 0]
    assert fit.residuals(data=write_file(rows, "other")).tolist() == [0, 0, 0, 5]


def test_path_expansion_skips_duplicate_and_hidden_files(write_file, tmp_path):
    a, b, _ = (write_file("1,2", name) for name in ("a[1].csv", "in/b.polylsq", ".hidden"))
    (tmp_path / "link.csv").hardlink_to(a)
    (tmp_path / "in" / "up").symlink_to(tmp_path)
    assert expand_paths([a, tmp_path, tmp_path / "*.csv", tmp_path / "in/../a[1].csv"]) == [
        str(a),
        str(b),
    ]
    with pytest.raises(pls.DataError, match=r"pls\.load"):
        open_table(tmp_path)
    with pytest.raises(pls.DataError, match="no file matches"):
        open_table(tmp_path / "*.tsv")


def test_files_match_columns_by_name_and_groups_by_text(write_file):
    a = write_file("device,x,y\n0184,0,1\n0184,1,3\n7,0,0\n", "a.csv")
    b = write_file(
        pl.DataFrame({"Y": [5, 1], "X ": [2, 1], "device": ["0184", "7"], "more": 1}), "b"
    )
    c = write_file(pl.DataFrame({"x": [2], "y": [2], "device": [7.0]}), "c")
    fit = pls.fit("x", "y", 1, data=[a, b, c], by="device")
    assert (fit.keys.tolist(), fit.coef.tolist()) == (["0184", "7"], [[1, 2], [0, 1]])
    assert fit.n.tolist() == [3, 3]
    rows = pl.concat(open_table([a, b]).read_raw_blocks()).rows()
    assert rows[2:4] == [("7", "0", "0", None), ("0184", "2", "5", 1)]


def test_files_may_differ_in_time_resolution(write_file):
    a = write_file("t,y,k\n1970-01-02,0,a\n1970-01-03,1,a\n", "a")
    b = write_file(pl.DataFrame({"t": [dt.date(1970, 1, 4)], "y": 2, "k": "a"}), "b")
    c = write_file("t,y,k\n,5,a\n", "c")
    fit = pls.fit("t", "y", 1, data=[a, b, c], by="k", unit="day")["a"]
    assert (fit.coef.tolist(), fit.n_dropped) == ([0, 1], 1)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("x,z\n1,2\n", "second has no column to match 'y'"),
        ("1,2\n3,5\n", "second has no column to match 'x'"),
        ("x,y\n2024-01-01,2\n", "numbers in .*first but dates without a time zone in .*second"),
        ("x,y\n1,2\n2,oops\n", "second, line 3: 'oops'"),
        ("x,y\n1,2\n2,inf\n", "second, line 3"),
    ],
)
def test_error_in_multi_file_input_names_the_file(second, message, write_file):
    with pytest.raises(pls.DataError, match=message):
        pls.fit(
            "x", "y", 1, data=[write_file("x,y\n1,2\n2,3\n", "first"), write_file(second, "second")]
        )


@pytest.mark.parametrize("sentinel", [-9999, -99.9, 9999, 9.96921e36])
def test_sentinel_in_parquet_raises(sentinel, write_file, small_blocks):
    path = write_file(pl.DataFrame({"x": X, "y": np.where(X % 2 == 1, sentinel, Y)}))
    with pytest.raises(pls.DataError, match=r"'y' is \S+ in 2 rows"):
        pls.fit(degree=1, data=path)
    assert "WARNING" not in str(pls.fit(degree=1, data=path, missing_values=sentinel))


def test_99_among_similar_values_gives_no_warning(write_file):
    path = write_file(pl.DataFrame({"x": range(100), "y": [99, 98, 90, 95] * 25}))
    assert "WARNING" not in str(pls.fit(degree=1, data=path))


@pytest.mark.parametrize("document", ["[]", "{}", "[[]]", '[["a", "b"]]', '[{"x": 1, "y": 2}, 3]'])
def test_json_without_table_raises(document, open_content):
    with pytest.raises(pls.DataError, match="holds no table"):
        open_content(document)


def test_duration_list_and_binary_columns_are_written_as_csv(write_file):
    frame = pl.DataFrame({"span": [dt.timedelta(1)], "list": [[1, 2]], "bytes": [b"a"]})
    write_text(open_table(write_file(frame)).read_raw_blocks(), buffer := io.BytesIO())
    assert buffer.getvalue() == b'span,list,bytes\nP1D,"[1, 2]",61\n'
