"""`--scheduler` gives the results and the refusals of a local run. All data are synthetic."""

import socket
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import polylsq as pls
from polylsq import io
from polylsq._input.files.text import TextTable
from polylsq._input.netcdf.reading import _StoredArray

CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    # Without a dashboard the scheduler still serves HTTP: bind it to a free loopback port.
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def address():
    """The address of a cluster with one worker process, whose working directory is another."""
    with LocalCluster(n_workers=1, threads_per_worker=2, **CLUSTER_OPTIONS) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def compare_runs(run_cli, address, monkeypatch):
    """A function that runs a command locally and on the cluster, and compares what it prints."""

    read_blocks = TextTable.read_blocks

    def read_sample(table, values, keys=()):
        assert len(values) < 2, "the client may sample a covariate, but not read x and y"
        return read_blocks(table, values, keys)

    def compare(arguments, status=0):
        expected = run_cli(arguments, status)
        with monkeypatch.context() as patch:  # only the worker's process can read rows
            patch.setattr(_StoredArray, "__getitem__", lambda *_: pytest.fail("read here"))
            patch.setattr(TextTable, "read_blocks", read_sample)
            actual = run_cli(f"{arguments} --scheduler {address}", status)
        assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)
        return actual.output

    return compare


def write_logs(count=3):
    rng = np.random.default_rng(3)
    for index in range(count):
        t = 40.0 * index + np.arange(40)
        columns = {"t": t, "v": 2 + t / 9 + rng.normal(size=40), "site": rng.choice([*"ab"], 40)}
        pd.DataFrame(columns).to_csv(f"log{index}.csv", index=False)


def write_cubes():
    times = pd.date_range("2000-01-01", periods=60, freq="MS")
    values = np.random.default_rng(4).normal(size=(60, 3, 2)) + np.arange(60)[:, None, None] / 9
    values[7, 1, 1] = 40
    cube = xr.Dataset({"sst": (("time", "lat", "lon"), values)}, {"time": times})
    cube.isel(time=slice(25)).to_netcdf("cube0.nc")
    cube.isel(time=slice(25, None)).to_netcdf("cube1.nc")
    return cube


@pytest.mark.parametrize(
    "command",
    [
        "fit log*.csv",
        "fit log0.csv -d 1 --json",
        "fit log*.csv --by site -d 1 --errors hc3",
        "fit log*.csv -d 1 --loss huber --diagnose",
        "fit log*.csv -x t -y v -d 1 --period 12 --covariate site --json",
        "smooth log*.csv --window 7",
    ],
)
def test_tables_give_the_local_result(compare_runs, command):
    write_logs()
    with Path("log0.csv").open("a") as file:
        file.write("End of the log\n")
    assert "Skipped the text" in compare_runs(command)


@pytest.mark.parametrize(
    ("first", "second", "status", "message"),
    [
        ("1,1\n2,2\n3,4\n", "4,-9999\n5,-9999\n", 1, "-9999 in 2 rows, far from its other values"),
        ("1,-1\n2,20\n3,-1\n", "4,-1\n5,40\n", 1, "is otherwise non-negative"),
        ("1,1\n2,2\n3,4\n", "4,1\n5,inf\n", 1, "b.csv, line 3"),
        ("202311,1\n202312,2\n", "202401,3\n202402,5\n", 1, "look like dates"),
        ("23:58,1\n23:59,2\n", "00:00,3\n00:01,5\n", 1, "past midnight"),
        ("01/02/2024,1\n02/02/2024,2\n", "13/02/2024,3\n14/02/2024,5\n", 0, "2024-02-01"),
        ("01/02/2024,1\n02/02/2024,2\n", "03/02/2024,3\n04/02/2024,5\n", 1, "date_order"),
    ],
)
def test_checks_span_files(compare_runs, first, second, status, message):
    Path("a.csv").write_text(f"time,v\n{first}")
    Path("b.csv").write_text(f"time,v\n{second}")
    assert message in compare_runs("fit a.csv b.csv -d 1", status)


def test_levels_are_checked_across_files(compare_runs):
    Path("a.csv").write_text("t,v,site\n1,1,a\n2,2,b\n3,4,a\n4,3,b\n")
    Path("b.csv").write_text("t,v,site\n5,1,c\n6,2,a\n7,4,NA\n8,4,c\n")
    command = "fit a.csv b.csv -x t -y v -d 1 --covariate site"
    assert "Read 'NA' in 'site' as missing" in compare_runs(f"{command} --json")
    with Path("b.csv").open("a") as file:
        file.write("9,5,2.5\n")
    assert "b.csv" in compare_runs(command, 1)


def test_saved_total_does_not_count_rows_twice(run_cli, address):
    write_logs()
    run_cli(f"fit log0.csv log1.csv -d 1 --save total.polylsq --scheduler {address}")
    update = f"fit total.polylsq --save total.polylsq --scheduler {address}"
    assert "count twice" in run_cli(f"{update} log1.csv", 1).stderr
    run_cli(f"{update} log1.csv log2.csv")
    expected = pls.fit(data="log*.csv", degree=1)
    assert pls.load("total.polylsq").n == expected.n == 120
    np.testing.assert_allclose(pls.load("total.polylsq").coef, expected.coef, 1e-14)
    assert "nothing to read" in run_cli(update, 2).stderr


def test_cubes_give_the_local_result(compare_runs):
    cube = write_cubes()
    assert "outlier" in compare_runs("fit cube*.nc -d 1")
    compare_runs("fit cube*.nc --loss bisquare --diagnose")
    compare_runs("fit cube*.nc --period year --covariate time.season --errors hac")
    compare_runs("smooth cube*.nc --window 9 -o smooth.nc")
    with xr.open_dataset("smooth.nc") as actual:
        expected = pls.smooth("time", "sst", data="cube*.nc", window=9)
        np.testing.assert_array_equal(actual["value"], expected.value)
    cube.where(cube.sst < 30, -9999).to_netcdf("gaps.nc")
    assert "-9999 in 1 row" in compare_runs("fit gaps.nc -d 1", 1)


def test_worker_reads_the_bytes_that_the_client_opened(address):
    write_logs(1)
    table, text = io.open_table("log0.csv"), Path("log0.csv").read_text()
    with io.connect_scheduler(address):
        Path("log0.csv").write_text(f"{text}40,7,a\n")
        assert pls.fit(data=table, degree=1).n == 40
        with pytest.raises(ValueError, match="omit threads"):
            pls.fit(data=table, degree=1, threads=2)
        Path("log0.csv").write_text(text.replace("a", "c"))
        with pytest.raises(pls.DataError, match=r"on a worker .* has other contents"):
            pls.fit(data=table, degree=1)
        Path("log0.csv").unlink()
        with pytest.raises(pls.DataError, match=r"on a worker .* cannot read .* same absolute"):
            pls.fit(data=table, degree=1)


def test_worker_without_polylsq_is_reported(run_cli, address):
    write_logs(1)
    hide = (
        "import sys; sys.modules['hidden'] = sys.modules['polylsq']; sys.modules['polylsq'] = None"
    )
    with Client(address, set_as_default=False) as client:
        client.run(exec, f"import polylsq; {hide}", {})
        try:
            assert "lacks polylsq" in run_cli(f"fit log0.csv --scheduler {address}", 1).stderr
        finally:
            client.run(exec, "import sys; sys.modules['polylsq'] = sys.modules.pop('hidden')", {})


def test_unusable_cluster_is_reported():
    with socket.socket() as reserved:  # bound, so that nothing else listens on this port
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"cannot connect to .* at {address}"):
            io.connect_scheduler(address, timeout=0.2).__enter__()
    with (
        LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as cluster,
        pytest.raises(ConnectionError, match="has no workers"),
    ):
        io.connect_scheduler(cluster.scheduler_address, timeout=1).__enter__()


def test_invalid_options_are_refused(run_cli, address, monkeypatch):
    option = f"--scheduler {address}"
    assert "pipe" in run_cli(f"fit - -d 1 {option}", 2, "1,2\n2,3\n3,5\n").stderr
    assert "--threads 2 is not used" in run_cli(f"fit a.csv --threads 2 {option}", 2).stderr
    assert "tcp://HOST:PORT" in run_cli("fit a.csv --scheduler ''", 2).stderr
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "polylsq[dask]" in run_cli(f"fit a.csv {option}", 2).stderr


@pytest.mark.parametrize(
    "options", ["--knots 30,70", "-d 2 --knots 50 --monotonic increasing", "--knot-count 1"]
)
def test_piecewise_fit_matches_local_run(compare_runs, options):
    x = np.arange(100.0)
    frame = pd.DataFrame({"x": x, "y": abs(x - 40) + np.random.default_rng(0).normal(size=100)})
    frame[:45].to_csv("first.csv", index=False)
    frame[45:].to_csv("second.csv", index=False)
    assert "knot" in compare_runs(f"fit first.csv second.csv -x x -y y {options} --at 60")
