"""Encodings, line ends, compression, pipes and files of many blocks. All data is synthetic."""

import gzip
import io
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from polylsq._api.deduplication import report_progress
from polylsq._core.errors import DataError
from polylsq._input.files import open_table
from polylsq.cli import console

ROWS = "".join(f"{i},{i / 4}\n" for i in range(500))
EXPECTED_XY = [np.arange(500), np.arange(500) / 4]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_all_encodings_and_line_ends_give_same_values(
    encoding, line_end, compress, read_xy, small_chunks
):
    text = "\ufeff" * (encoding == "utf-16-be") + f"µs,°C\n{ROWS}".replace("\n", line_end)
    assert_array_equal(read_xy(compress(text.encode(encoding)), "µs", "°C"), EXPECTED_XY)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_non_ascii_key_after_ascii_blocks_is_decoded(encoding, open_content, small_chunks):
    table = open_content(("k,x\n" + " 0184 ,1\n" * 300 + ",2\nNA,3\nZürich,4\n").encode(encoding))
    key = table.get_column("k")
    keys = pl.concat(rows.keys[0] for rows in table.read_blocks([table.get_column("x")], [key]))
    assert keys.to_list() == ["0184"] * 300 + [None, "NA", "Zürich"]


def test_standard_input_can_be_read_twice(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(ROWS.encode())))
    table = open_table("-")
    assert table.name == "standard input"
    for _ in range(2):
        (rows,) = table.read_blocks(table.columns)
        assert_array_equal(rows.values, EXPECTED_XY)


def test_line_numbers_progress_and_raw_blocks_are_consistent(open_content, small_chunks):
    content = "x,x,note\n" + '1,2,"a\nb"\n\n# c\n3,4,d\n' * 100
    table = open_content(content)
    blocks = list(table.read_blocks(table.columns[:2]))
    assert len(blocks) > 5
    lines = [line for start in range(2, 502, 5) for line in (start, start + 4)]
    assert np.concatenate([rows.lines for rows in blocks]).tolist() == lines
    assert blocks[0].bytes_read < blocks[-1].bytes_read == table.size == len(content)
    frames = list(table.read_raw_blocks())
    assert [len(frame) for frame in frames] == [len(rows.lines) for rows in blocks]
    assert pl.concat(frames).rows() == [("1", "2", "a\nb"), ("3", "4", "d")] * 100
    assert frames[0].columns == ["x", "x (2)", "note"]


@pytest.mark.parametrize("separator", ", ")
@pytest.mark.parametrize("malformed_rows", ["7,a,b", "7,7,7,a,b", "7,a,b\n7,7,7,a,b", "7,x,a,b"])
def test_malformed_row_in_later_chunk_raises(separator, malformed_rows, read_xy, small_chunks):
    rows = ROWS.replace("\n", ",a,b\n") * 10
    with pytest.raises(DataError, match="line 5001: "):
        read_xy(f"{rows}{malformed_rows}\n{rows}".replace(",", separator))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"x,y\n", "no rows"),
        (np.random.default_rng(0).bytes(5000), "binary"),
        (np.arange(100.0).tobytes(), "binary"),
        (b"1,2\n" + b"3" * 2**20 + b",4\n", "line 2: the line is over 1 MB"),
        (b"1 " * 2**21, "line 1: the line is over 1 MB"),
        (gzip.compress(ROWS.encode())[:-20], "cannot read .*ended before"),
    ],
    ids=range(8),
)
def test_file_without_table_raises(content, message, read_xy):
    with pytest.raises(DataError, match=message):
        read_xy(content)


def test_empty_directory_and_missing_file_raise(tmp_path):
    with pytest.raises(DataError, match=r"the directory .* is empty"):
        open_table(tmp_path)
    with pytest.raises(DataError, match=r"cannot read .*absent\.csv: No such file"):
        open_table(tmp_path / "absent.csv")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, open_content, small_chunks, monkeypatch):
    monkeypatch.setattr(console, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    monkeypatch.setenv("TERM", "xterm")
    stderr.isatty = lambda: is_terminal
    table = open_content(ROWS)
    blocks = report_progress(console.ProgressBar(), table, table.read_blocks(table.columns))
    assert sum(len(rows.lines) for rows in blocks) == 500
    assert ("Reading" in stderr.getvalue()) == is_terminal


_INTERRUPTED_AT_IMPORT = """
import signal, sys, _polylsq_command
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(
    lambda event, args: event == "import" and args[0] == "click" and signal.raise_signal(2)
)
_polylsq_command.main()
"""


def test_interrupt_during_imports_prints_no_traceback():
    result = subprocess.run([sys.executable, "-c", _INTERRUPTED_AT_IMPORT], capture_output=True)
    assert result.returncode and not result.stderr


@pytest.mark.usefixtures("small_chunks")
def test_labelled_row_alone_in_last_chunk_is_rejected(read_xy):
    rows = "".join(f"{i},{i % 7},a\n" for i in range(100, 131))
    content = f"x,y,tag\n{rows}"
    assert len(content) == 256
    with pytest.raises(DataError, match="line 33: '115,3,median' looks like a row of totals"):
        read_xy(f"{content}115,3,median\n")


@pytest.mark.parametrize("padding", [" ", "\t", "\v", "\f", "\u00a0"])
def test_cells_are_stripped_of_any_whitespace(open_content, padding):
    table = open_content(f"x,y,tag\n1,2,a\n2,3,{padding}b\n3,5,c{padding}\n")
    assert pl.concat(table.read_raw_blocks())["tag"].to_list() == ["a", "b", "c"]
