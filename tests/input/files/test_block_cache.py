"""Later passes over a text file load the blocks of the first. All data is synthetic."""

import tempfile
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polylsq import io
from polylsq._input.files import block_cache, open_table, text

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Writes rows.csv, and returns a list that gains an item for each pass that parses it."""
    rows = (f"{i},{i * i % 17},{'ab'[i % 2]}\n" + "# note\n" * (i == 50) for i in range(200))
    Path("rows.csv").write_text("x,y,key\n" + "".join(rows))
    calls, read_blocks = [], text.TextTable.read_blocks
    monkeypatch.setattr(
        text.TextTable, "read_blocks", lambda *args: calls.append(args) or read_blocks(*args)
    )
    return calls


def compute_residuals(caches_rows, **options):
    files = io.FileSet("rows.csv")
    files.caches_rows = caches_rows
    report = files.report(files.fit(degree=1, **options), diagnose=False)
    return pl.concat(report.iter_residuals())


@pytest.mark.parametrize("options", [{}, {"by": "key"}, {"loss": "huber"}])
def test_text_is_parsed_once(passes, options):
    actual = compute_residuals(True, **options)
    assert len(passes) == 1
    assert_frame_equal(actual, compute_residuals(False, **options), check_exact=True)


@pytest.mark.parametrize("fault", ["limit", "directory", "write"])
def test_text_is_parsed_again_if_blocks_cannot_be_stored(passes, monkeypatch, fault):
    expected = compute_residuals(True)
    if fault == "limit":
        monkeypatch.setattr(block_cache, "MAX_CACHE_BYTES", 2000)
    elif fault == "directory":
        monkeypatch.setattr(tempfile, "tempdir", "absent")
    else:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("rows.csv").open("rb"))  # noqa: SIM115
    passes.clear()
    assert_frame_equal(compute_residuals(True), expected, check_exact=True)
    assert len(passes) == 2


def test_incomplete_pass_is_not_reused():
    table, cache = open_table("rows.csv"), block_cache.BlockCache()
    next(cache.read_blocks(table, table.columns[:2], []))
    assert sum(len(rows.lines) for rows in cache.read_blocks(table, table.columns[:2], [])) == 200


def test_other_columns_are_read_from_the_table():
    table, cache = open_table("rows.csv"), block_cache.BlockCache()
    list(cache.read_blocks(table, table.columns[:1], []))
    assert next(cache.read_blocks(table, table.columns[1:2], [])).values[0][3] == 9
