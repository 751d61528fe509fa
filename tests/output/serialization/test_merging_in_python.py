"""`fit`, `update` and `FileSet` merge saved files and rows as the commands do."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from saved_examples import X, Y, write_csv

import polylsq as pls
from polylsq import io
from polylsq._input.files.duplicate_files import FileScan


@pytest.fixture(autouse=True)
def data_files(tmp_path):
    for name, rows in (("a", slice(4)), ("b", slice(4, 8)), ("c", slice(8, 12))):
        write_csv(tmp_path / f"{name}.csv", t=X[rows], v=Y[rows], s=1 + X[rows] % 3)


def read_all_files():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    "options", [{}, {"sigma": "s"}, {"weights": "s", "origin": 3}, {"x_range": (1, 10)}]
)
def test_fit_merges_saved_files_and_inherits_their_options(options):
    for name in "ab":
        pls.fit("t", "v", 2, data=f"{name}.csv", **options).save(f"{name}.polylsq")
    expected = pls.fit("t", "v", 2, data="*.csv", **options)
    inputs = ["a.polylsq", "c.csv", "b.polylsq"]
    for actual in (pls.fit(data=inputs), pls.moments(data=inputs).fit()):
        assert (actual.n, actual.coef.tolist()) == (expected.n, expected.coef.tolist())
    assert pls.fit(data=inputs, degree=1).degree == 1


@pytest.mark.parametrize(
    ("data", "options", "error_type", "message"),
    [
        (["total", "a.csv"], {}, pls.DataError, "count twice"),
        (["total", "b.csv"], {"x_range": (0, 3)}, pls.DataError, "^x_range contradicts total"),
        (["total", "b.csv"], {"y": "s"}, pls.DataError, "^y contradicts total"),
        (["total", "b.csv"], {"x": 0.5}, ValueError, "counts x from 0"),
        (["total", "b.csv"], {"loss": "huber"}, ValueError, "holds no rows"),
        ("total", {"header": 1}, ValueError, "do not apply"),
        ("total", {"axis": 1}, ValueError, "axis"),
    ],
)
def test_conflicting_input_raises(data, options, error_type, message):
    pls.update("total", "t", "v", 1, data="a.csv")
    with pytest.raises(error_type, match=message):
        pls.fit(data=data, **options)


def test_concurrent_updates_keep_every_row():
    def add_batch(index):
        x = np.arange(10 * index, 10 * index + 10)
        return pls.update("total", x, x * x % 7, 1).n

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add_batch, range(16))) == list(range(10, 161, 10))
    x = np.arange(160)
    assert_allclose(pls.load("total").coef, pls.fit(x, x * x % 7, 1).coef, rtol=1e-13)


def test_update_skips_the_saved_rows_of_a_grown_log():
    pls.update("total", "t", "v", 1, data="a.csv")
    with Path("a.csv").open("a") as log:
        log.write("20,3,1\n")
    assert pls.update("total", data=Path("a.csv")).n == 5
    before = read_all_files()
    with pytest.raises(pls.DataError, match="count twice"):
        pls.update("total", data="a.csv")
    assert read_all_files() == before


def test_a_grown_log_is_read_in_one_pass():
    pls.update("total", "t", "v", 1, data="a.csv")
    with Path("a.csv").open("a") as log:
        log.write("20,3,1\n")
    positions = []
    files = io.FileSet(["total", "a.csv"], progress=lambda *call: positions.append(call[1]))
    assert (files.fit().n, positions.count(0)) == (5, 1)


def test_a_smooth_has_the_conversions_of_an_estimate():
    days = np.datetime64("2024-01-01") + np.arange(30)
    result = pls.smooth(days, np.arange(30.0), 1, window=5)
    members = json.loads(json.dumps(result.to_dict()))
    assert (members["at"][1], members["value"]) == ("2024-01-02", result.value.tolist())
    assert result.to_polars().equals(result.table())
    assert "2024-01-15" in result.to_string() and "2024-01-15" not in repr(result)


def test_update_inherits_columns_and_selection_for_frames():
    frame = pl.DataFrame({"t": X, "v": Y, "s": 1 + X % 3, "k": [1, 2] * 6})
    options = {"by": "k", "sigma": "s", "x_range": (0, 10)}
    pls.update("total", "t", "v", 1, data=frame[:6], **options)
    actual, expected = (
        pls.update("total", data=frame[6:]),
        pls.fit("t", "v", 1, data=frame, **options),
    )
    assert (actual.n.tolist(), actual.coef.tolist()) == (
        expected.n.tolist(),
        expected.coef.tolist(),
    )


def test_update_saves_moments_until_a_fit_exists():
    assert isinstance(pls.update("total", [0], [1], 1, sigma=0.5), pls.Moments)
    fit = pls.update("total", [1], [3])
    assert (fit.coef.tolist(), fit.sigma) == ([1, 2], 0.5)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("total", {"sigma": 2}, "contradicts total"),
        ("new", {"loss": "huber"}, "no moments to merge"),
        ("a.csv", {}, "not a saved file"),
        ("absent/total", {}, "directory does not exist"),
    ],
)
def test_failed_update_changes_no_file(path, options, message):
    pls.update("total", X, Y, 1)
    before = read_all_files()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pls.update(path, X, Y, 1, **options)
    assert read_all_files() == before


def test_file_set_reports_notes_and_progress():
    pls.update("total", "t", "v", 1, data="a.csv")
    Path("copy").write_bytes(Path("total").read_bytes())
    notes, calls = [], []
    files = io.FileSet(
        ["total", "copy", "b.csv"], on_note=notes.append, progress=lambda *call: calls.append(call)
    )
    assert files.fit().n == 8
    assert notes == ["copy holds the same rows as total, so they count once"]
    size = files.table.size
    assert (calls[0], calls[-1]) == (("b.csv", 0, size), ("b.csv", size, size))


def test_no_fit_error_carries_the_moments():
    with pytest.raises(pls.NoFitError, match=r"^degree 5 needs 6") as raised:
        io.FileSet("a.csv", for_saving=True).fit(x="t", y="v", degree=5)
    restored = pickle.loads(pickle.dumps(raised.value))
    assert (str(restored), restored.moments.n) == (str(raised.value), 4)


def test_report_equals_the_command_output(run_cli):
    fit = pls.fit("t", "v", 2, data="*.csv")
    arguments = "fit a.csv b.csv c.csv -x t -y v -d 2 --diagnose"
    report = fit.report(data="*.csv", diagnose=True)
    assert run_cli(arguments).stdout == f"{report}\n"
    assert json.loads(run_cli(f"{arguments} --json").stdout) == report.to_dict()
    residuals = pl.concat(report.iter_residuals())
    assert residuals["residual"].to_list() == fit.residuals(X, Y).tolist()
    assert residuals["leverage"].to_list() == report.diagnosis.leverage.tolist()


def test_file_set_predicts_each_row():
    fit = pls.fit("t", "v", 2, data="*.csv")
    rows = pl.concat(io.FileSet("b.csv").predict(fit, level=0.9))
    assert rows.columns[:4] == ["t", "v", "s", "value"]
    assert rows["low"].to_list() == fit.predict(X[4:8], level=0.9).low.tolist()


def test_files_with_the_same_start_are_hashed_once(monkeypatch):
    shared_rows = "".join(f"{x},{x * x % 7}\n" for x in range(2000))
    for digit in "12":
        Path(f"{digit}.log").write_text(f"x,y\n{shared_rows}2000,{digit}\n")
    scanned_names, scan = [], FileScan.__init__

    def record_scan(self, file, checkpoints):
        scanned_names.append(file.name)
        scan(self, file, checkpoints)

    monkeypatch.setattr(FileScan, "__init__", record_scan)
    assert pls.update("total", data="*.log", degree=1).n == 4002
    assert scanned_names == ["1.log", "2.log"]


def test_failed_transaction_replaces_no_file():
    before = read_all_files()
    with pytest.raises(ValueError, match=r"must end in \.csv"), io.Transaction() as outputs:
        outputs.save("total", pls.fit(X, Y, 1))
        outputs.write_table("a.csv", [pl.DataFrame({"x": [1]})])
        outputs.write_table("out.txt", [])
    assert read_all_files() == before


def test_file_set_rejects_keywords_that_it_would_ignore():
    with pytest.raises(TypeError, match="unexpected keyword argument 'data'"):
        io.FileSet("a.csv").fit(data="b.csv", x="t", y="v", degree=1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'missing_values'"):
        io.FileSet("a.csv", missing_values=[-999])


def test_update_does_not_start_a_total_that_cannot_be_merged():
    x = np.arange(40.0)
    before = read_all_files()
    with pytest.raises(ValueError, match="errors='auto' depends on every row"):
        pls.update("total", x, np.sin(7 * x), 1, errors="auto")
    assert read_all_files() == before


@pytest.mark.parametrize(("code", "options"), [("off", {}), (-999, {"missing_values": -999})])
def test_open_table_accepts_a_single_missing_code(code, options):
    Path("codes.csv").write_text(f"t,v\n0,1\n1,{code}\n2,5\n3,7\n")
    table = io.open_table("codes.csv", missing_values=code)
    assert table.options.missing_values == (code,)
    assert pls.fit("t", "v", 1, data=table, **options).n == 3


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_transaction_does_not_replace_a_pipe():
    os.mkfifo("pipe.csv")
    with pytest.raises(ValueError, match="directory or a device"), io.Transaction() as outputs:
        outputs.write_table("pipe.csv", [pl.DataFrame({"t": [1]})])
    assert Path("pipe.csv").is_fifo()


def test_lock_saved_file_validates_its_arguments():
    with pytest.raises(ValueError, match="kind must be one of"), io.lock_saved_file("a", "track"):
        pass
    with pytest.raises(FileNotFoundError, match="does not exist"), io.lock_saved_file("typo/a"):
        pass
    assert not Path("typo").exists()


def test_save_does_not_discard_an_update_from_arrays():
    pls.update("total", X[:4], Y[:4], 1)
    stale = pls.load("total").moments()
    pls.update("total", X[4:8], Y[4:8])
    added = pls.moments(X[8:], Y[8:], 1)
    with pytest.raises(ValueError, match="rows would be lost"):
        (stale + added).save("total")
    (pls.load("total").moments() + added).save("total")
    assert pls.load("total").n == len(X)


def test_update_from_arrays_keeps_the_saved_column_names():
    Path("first.csv").write_text("temp,volt\n0,1\n1,3\n2,5\n3,7\n")
    Path("swapped.csv").write_text("volt,temp\n11,5\n13,6\n")
    pls.update("total.polylsq", data="first.csv", degree=1)
    pls.update("total.polylsq", [4], [9])
    assert pls.update("total.polylsq", data="swapped.csv").coef.tolist() == [1, 2]


def test_update_rejects_an_open_table():
    with pytest.raises(TypeError, match="give its paths"):
        pls.update("total.polylsq", "t", "v", 1, data=io.open_table("a.csv"))


def test_transaction_outside_a_with_block_raises():
    with pytest.raises(RuntimeError, match="with"):
        io.Transaction().save("total.polylsq", pls.fit(X, Y, 1))


@pytest.mark.parametrize("block_length", [1, 3, 4])
def test_join_results_accepts_any_block_boundaries(block_length):
    results = pl.DataFrame({"index": range(8)})
    blocks = io.join_results(io.open_table(["a.csv", "b.csv"]), results.iter_slices(block_length))
    with io.Transaction() as outputs:
        outputs.write_table("joined.csv", pl.concat(blocks))
    joined = pl.read_csv("joined.csv")
    assert_allclose(joined["t"], X[joined["index"]])
    assert len(joined) == 8


@pytest.mark.parametrize(("row_count", "message"), [(3, "fewer rows"), (5, "more rows")])
def test_join_results_rejects_another_row_count(row_count, message):
    with pytest.raises(ValueError, match=message):
        list(io.join_results(io.open_table("a.csv"), pl.DataFrame({"index": range(row_count)})))
