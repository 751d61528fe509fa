"""CSV output that threads format. All data is synthetic."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polylsq as pls
from polylsq._api import row_results
from polylsq._output import tables
from polylsq.io import Transaction


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr(tables, "_SLICE_ROWS", 7)
    monkeypatch.setattr(tables, "_MIN_THREADED_ROWS", 4)


@pytest.mark.parametrize("flushes_blocks", [False, True])
def test_rows_are_written_in_order(flushes_blocks):
    blocks = pl.DataFrame({"index": range(200)}).iter_slices(30)
    tables.write_text(blocks, file := io.BytesIO(), flushes_blocks=flushes_blocks)
    assert file.getvalue().decode().split() == ["index", *map(str, range(200))]


def test_each_block_is_written_before_the_next_is_requested():
    file, line_counts = io.BytesIO(), []

    def generate_blocks():
        for _ in range(3):
            yield pl.DataFrame({"index": range(20)})
            line_counts.append(file.getvalue().count(b"\n"))

    tables.write_text(generate_blocks(), file)
    assert line_counts == [21, 41, 61]


@pytest.mark.parametrize("row_count", [1, 3, 20])
def test_producer_may_reuse_the_array_of_a_block(row_count):
    def generate_blocks():
        buffer = np.empty(row_count, np.int64)
        for index in range(5):
            buffer[:] = index
            yield pl.DataFrame({"index": buffer})

    with Transaction() as transaction:
        transaction.write_table("out.csv", generate_blocks())
    assert pl.read_csv("out.csv")["index"].to_list() == np.repeat(range(5), row_count).tolist()


def test_table_is_written_during_interpreter_shutdown():
    script = (
        "import atexit, polars, polylsq.io\n"
        "frame = polars.DataFrame({'index': range(5000)})\n"
        "atexit.register(polylsq.io.print_table, frame)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert process.stderr == b""
    assert process.stdout.decode().split() == ["index", *map(str, range(5000))]


@pytest.mark.parametrize("failing_index", [0, 7, 63])
def test_formatting_error_is_raised_and_leaves_no_file(monkeypatch, failing_index):
    def convert_column(column):
        if column[0] == str(failing_index):
            raise RuntimeError("conversion failed")
        return column

    monkeypatch.setattr(tables, "_convert_for_csv", convert_column)
    frame = pl.DataFrame({"index": map(str, range(70))})
    with pytest.raises(RuntimeError, match="conversion failed"), Transaction() as transaction:
        transaction.write_table("out.csv", frame)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("formula", ["=A1", "@a", "-1e", "+1+1", " =1", "\u2003=1", "\t1", "\t-1x"])
def test_one_formula_among_plain_cells_is_escaped(formula):
    cells = ["1", "-2.5", "text", "-inf", "é", "+1e5"]
    tables.write_text([pl.DataFrame({"a": [*cells, formula]})], file := io.BytesIO())
    assert file.getvalue().decode().splitlines() == ["a", *cells, f"'{formula}"]


@pytest.mark.parametrize("function", [pls.smooth, pls.track])
def test_blocks_of_columns_equal_the_whole_frame(monkeypatch, function):
    monkeypatch.setattr(row_results, "_BLOCK_ROWS", 16)
    rng = np.random.default_rng(0)
    x, y = rng.permutation(100), rng.normal(size=(100, 2))
    y[x == 40] = np.nan
    result = function(x, y, window=9)
    assert_frame_equal(pl.concat(result.iter_columns()), result.to_columns(), check_exact=True)
