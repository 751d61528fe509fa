"""Synthetic datasets as Spark, pandas and Arrow write them."""

import os
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import polylsq as pls
from polylsq._input.files import open_table


@pytest.fixture(params=["write_parquet", "write_csv"])
def dataset(request, tmp_path):
    slopes = {"year=2023/device=d00": 1, "year=2024/device=a%2Fb": 2, "_temporary/0": 50}
    slopes["year=2025/device=__HIVE_DEFAULT_PARTITION__"] = 3
    for directory, slope in slopes.items():
        (tmp_path / directory).mkdir(parents=True)
        frame = pl.DataFrame({"t": [0, 1, 2], "v": [0, slope, 2 * slope]})
        getattr(frame, request.param)(tmp_path / directory / "part-0")
    return tmp_path


def test_temporary_directories_are_skipped(dataset):
    for data in (dataset, dataset / "**" / "part-*", dataset / "*"):
        fit = pls.fit(degree=1, data=data)
        assert (fit.n, fit.coef[1]) == (9, 2)
    assert pls.fit(degree=1, data=dataset / "_temporary" / "*").coef[1] == 50


def test_partitions_become_columns(dataset):
    fit = pls.fit("t", "v", 1, data=dataset, by="device")
    assert (list(fit.keys), fit.coef[:, 1].tolist(), fit.n_missing_key) == (
        ["a/b", "d00"],
        [2, 1],
        3,
    )
    assert pls.fit("year", "v", 1, data=dataset).coef[1] == 1
    stored = pl.concat(open_table(dataset).read_raw_blocks())
    assert stored.columns == ["t", "v", "year", "device"]
    assert stored["device"].to_list() == ["d00"] * 3 + ["a/b"] * 3 + [None] * 3


@pytest.mark.parametrize("writer", ["to_parquet", "to_feather"])
@pytest.mark.parametrize("frequency", ["M", "Q-MAR", "Y", "W", "D", "h", "ns"])
def test_pandas_periods_are_read_as_dates(tmp_path, writer, frequency):
    periods = pd.Series([*pd.period_range("2024-01-01", periods=6, freq=frequency), pd.NaT])
    frame = pd.DataFrame({"p": periods, "y": np.arange(7.0) ** 2})
    getattr(frame, writer)(path := tmp_path / "table")
    actual, expected = (pls.fit("p", "y", 1, data=data) for data in (path, frame))
    assert (actual.n, actual.origin) == (6, expected.origin)
    assert actual.coef.tolist() == expected.coef.tolist()


@pytest.mark.parametrize("zone", ["+05:30", "-03:30", "+02:00", "-12:00", "+14:00", "-13:00"])
@pytest.mark.parametrize("open_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_offset_zones_leave_the_environment_unchanged(tmp_path, zone, open_writer, capfd):
    table = pa.table({"t": pa.array([0, 1, 2], pa.timestamp("s", zone)), "y": [1, 3, 5]})
    with open_writer(path := tmp_path / "table", table.schema) as writer:
        writer.write_table(table)
    environment = dict(os.environ)
    fit = pls.fit(degree=1, data=path)
    assert fit("1970-01-01T00:00:03Z") == 7
    assert dict(os.environ) == environment
    assert not capfd.readouterr().err


def test_offset_zone_without_pyarrow_raises(tmp_path, monkeypatch):
    times = pd.date_range("2024", periods=3, tz="+05:30")
    pd.DataFrame({"t": times, "y": [1, 2, 4]}).to_parquet(path := tmp_path / "table")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(pls.DataError, match=r"\+05:30.*pip install pyarrow"):
        pls.fit(degree=1, data=path)


def test_equal_files_in_different_partitions_are_not_copies(tmp_path):
    for device in "ab":
        (tmp_path / f"device={device}").mkdir()
        (tmp_path / f"device={device}/part.csv").write_text("t,v\n0,1\n1,3\n2,5\n")
    fit = pls.fit("t", "v", 1, data=tmp_path, by="device")
    np.testing.assert_allclose(fit.coef, [[1, 2], [1, 2]])
