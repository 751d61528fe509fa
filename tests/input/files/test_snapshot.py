"""Every pass over a file reads the same rows."""

import gc
import sys
from pathlib import Path

import polars as pl
import pytest

import polylsq as pls
from polylsq._input.files import open_table

LARGE_ROW_COUNT = 200_000


@pytest.fixture(autouse=True)
def release_earlier_snapshots():
    gc.collect()


def write_rows(path, row_count, offset=0):
    frame = pl.select(x=pl.int_range(row_count), y=pl.int_range(row_count) * 2 + offset)
    (frame.write_parquet if path.endswith("parquet") else frame.write_csv)(path)


def append_rows(path):
    with Path(path).open("a") as file:
        file.write("7,8\n9,")


def replace_by_rename(path):
    write_rows(f"new.{path}", 3, offset=5)
    Path(f"new.{path}").replace(path)


def rewrite_in_place(path):
    write_rows(path, 3, offset=5)


@pytest.mark.parametrize(
    ("path", "row_count", "change"),
    [
        ("a.csv", 10, append_rows),
        ("a.csv", 10, replace_by_rename),
        ("a.csv", 10, rewrite_in_place),
        ("a.parquet", 10, rewrite_in_place),
        ("a.csv", LARGE_ROW_COUNT, append_rows),
        ("a.csv", LARGE_ROW_COUNT, replace_by_rename),
        ("a.parquet", 10 * LARGE_ROW_COUNT, replace_by_rename),
    ],
)
def test_later_pass_reads_original_rows(path, row_count, change):
    if row_count > 10 and change is replace_by_rename and sys.platform != "linux":
        pytest.skip("only Linux keeps a large file open")
    write_rows(path, row_count)
    table = open_table(path)
    change(path)
    fit = pls.fit(data=table, degree=1)
    assert (fit.n, fit.coef.tolist()) == (row_count, [0, 2])
    assert sum(map(len, table.read_raw_blocks())) == row_count


def test_large_file_rewritten_in_place_raises():
    write_rows("a.csv", LARGE_ROW_COUNT)
    table = open_table("a.csv")
    write_rows("a.csv", LARGE_ROW_COUNT, offset=1)
    with pytest.raises(pls.DataError, match=r"a\.csv: it was overwritten"):
        pls.fit(data=table, degree=1)
