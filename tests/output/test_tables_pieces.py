"""Tables, JSON and datasets of piecewise fits to synthetic data."""

import json

import numpy as np
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import polylsq as pls
from polylsq._output.netcdf import write_dataset

X = np.linspace(0, 10, 201)
NOISE = 0.2 * np.random.default_rng(0).normal(size=len(X))
KINK = np.abs(X - 4.01) + NOISE
BATCH = np.column_stack([KINK, X + NOISE, np.nan * X])
DATES = np.datetime64("2000-01-01") + 9 * np.arange(len(X))


def test_table_has_a_row_for_each_group_and_piece():
    data = pl.DataFrame({"x": X, "y": KINK, "g": np.arange(len(X)) % 2})
    table = pls.fit("x", "y", 1, data=data, by="g", knots=[4], continuity=-1).table()
    assert table["g", "piece"].rows() == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert_allclose(table["start", "end"].rows(), [(0, 4), (4, 10), (0.05, 4), (4, 9.95)])
    for row in table.iter_rows(named=True):
        rows = data.filter(pl.col("g") == row["g"], (pl.col("x") >= 4) == bool(row["piece"]))
        assert row["n"] == len(rows)
        assert_allclose([row["coef1"], row["coef0"]], np.polyfit(rows["x"], rows["y"], 1))


def test_searched_batch_has_only_the_pieces_that_exist():
    f = pls.fit(X, BATCH, knot_count="auto")
    table, members = f.to_polars(), json.loads(json.dumps(f.to_dict(), allow_nan=False))
    assert table["series", "piece"].rows() == [(0, 0), (0, 1), (1, 0), (2, 0)]
    assert table["status"][3] == "too few points"
    assert_array_equal(table["start_low", "start_high"].row(1), f.knot_intervals[0, 0])
    assert members["knots"] == [[f.knots[0, 0]], [None], [None]]
    assert members["knot_intervals"][0] == f.knot_intervals[0].tolist()
    assert (members["continuity"], members["knot_count"]) == (0, "auto")
    assert f[1].to_dict()["knots"] == []
    assert f[1].to_xarray().sizes["piece"] == len(f[1].table()) == 1


def test_dates_keep_their_type_and_zone():
    times = pl.Series("t", DATES).cast(pl.Datetime).dt.replace_time_zone("Europe/Paris")
    f = pls.fit(times, KINK, 1, knots=[times[80]])
    assert f.to_polars()["start"].to_list() == [times[0], times[80]]
    assert f.to_polars()["start"].dtype.time_zone == "Europe/Paris"
    assert f.to_dict()["knots"] == ["2001-12-21T00:00+01:00"]


@pytest.mark.parametrize("x", [X, DATES])
@pytest.mark.parametrize("y", [BATCH, KINK, X + NOISE])
def test_dataset_survives_netcdf(x, y, tmp_path):
    f = pls.fit(x, y, knot_count="auto")
    write_dataset(f.to_xarray(), tmp_path / "fit.nc")
    dataset = xr.load_dataset(tmp_path / "fit.nc")
    assert dataset["coef"].dims[-2:] == ("piece", "power")
    assert dataset.attrs["continuity"] == 0
    assert_array_equal(dataset["coef"], f.coef)
    assert_array_equal(dataset["knots"], f.knots)
    assert_array_equal(dataset["knot_intervals"], f.knot_intervals)


@pytest.mark.parametrize("knot_count", [2, 510])
def test_seasonality_and_p_values_match_a_hat_basis(knot_count):
    x = np.linspace(0, 10, 2000)
    y = x + 0.1 * np.sin(2 * np.pi * x / 0.013 + 1) + np.random.default_rng(1).normal(size=len(x))
    ends, angles = np.linspace(0, 10, knot_count + 2), 2 * np.pi * x / 0.013
    hat_functions = [np.interp(x, ends, row) for row in np.eye(len(ends))]
    design = np.column_stack([np.sin(angles), np.cos(angles), *hat_functions])
    inverse, dof = np.linalg.inv(design.T @ design), len(x) - design.shape[1]
    coef = inverse @ (design.T @ y)
    cov = inverse[:2, :2] * np.sum((y - design @ coef) ** 2) / dof
    gradient = coef[:2] / np.hypot(*coef[:2])
    f = pls.fit(x, y, 1, knots=ends[1:-1], period=0.013)
    expected = np.hypot(*coef[:2]), np.sqrt(gradient @ cov @ gradient)
    assert_allclose(f.seasonality["amplitude", "amplitude_stderr"].row(0), expected, rtol=1e-7)
    p = 2 * stats.t.sf(np.abs(coef[:2]) / np.sqrt(np.diag(cov)), dof)
    assert_allclose(f.pvalues[-1, 2:], p, rtol=1e-6)
    assert (f.to_dict()["cov"] is None) == (knot_count > 500)


@pytest.mark.parametrize("option", [{"knots": [4]}, {"knot_count": 1}, {"monotonic": "increasing"}])
def test_degrees_names_the_option_that_excludes_it(option):
    with pytest.raises(ValueError, match=f"fit without {next(iter(option))}"):
        pls.fit(X, KINK, 1, **option).degrees()
