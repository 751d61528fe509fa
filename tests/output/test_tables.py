"""Fits and estimates as tables and as xarray data sets."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import polylsq as pls

X = np.arange(6.0)
CUBE = np.random.default_rng(3).normal(size=(6, 2, 3))
ROWS = {"k": list("bbbbaaaac"), "x": [0, 1, 2, 3, 0, 1, 2, 3, 0], "y": [1, 3, 4, 8, 0, 2, 1, 5, 7]}
RESULT_COLUMNS = ["n", "degree", "coef0", "coef1", "stderr0", "stderr1", "sigma", "r2", "status"]


def create_labelled_cube():
    coords = {
        "time": pd.date_range("2020-01-01", periods=6),
        "lat": ("lat", [10.5, 20.5], {"units": "degrees_north"}),
        "height": (("lat", "lon"), np.arange(6).reshape(2, 3)),
    }
    return xr.DataArray(CUBE, coords, ("time", "lat", "lon"), "heat")


def test_single_fit_table_has_one_row():
    f = pls.fit(X, 2 * X + CUBE[:, 0, 0] / 100)
    table = f.table()
    assert table.columns == RESULT_COLUMNS
    assert table.rows() == [(6, 1, *f.coef, *f.stderr, f.sigma, f.r2, "ok")]


@pytest.mark.parametrize("frame", [pl.DataFrame, pd.DataFrame])
def test_group_table_is_sorted_and_uses_input_library(frame):
    f = pls.fit("x", "y", 1, data=frame(ROWS), by="k")
    table = f.table()
    assert isinstance(table, frame) and isinstance(f.predict(1).table(), frame)
    assert list(table.columns) == ["k", *RESULT_COLUMNS]
    assert list(table["k"]) == ["a", "b", "c"]
    assert list(table["status"]) == ["ok", "ok", "too few points"]
    assert list(table["degree"]) == [1, 1, -1]
    assert_array_equal(table["coef1"], f.coef[:, 1])


def test_keys_named_like_results_are_kept():
    frame = pl.DataFrame(ROWS).with_columns(n="k", n_key=pl.lit(7), value="k")
    f = pls.fit("x", "y", 1, data=frame, by=["n", "n_key", "value"])
    assert f.table().row(0)[:4] == ("a", 7, "a", 4)
    assert f.table().columns[:4] == ["n_key_key", "n_key", "value", "n"]
    assert f.predict(0).table()["value_key"].to_list() == ["a", "b", "c"]
    assert f.to_xarray()["n_key_key"].values.tolist() == ["a", "b", "c"]


def test_a_plain_batch_has_index_columns():
    f = pls.fit(X, CUBE, 1)
    row = f.table().row(5, named=True)
    assert (row["series0"], row["series1"], row["coef1"]) == (1, 2, f.coef[1, 2, 1])
    assert f.to_xarray().coef.dims == ("series0", "series1", "power")


def test_labels_appear_in_table_and_dataset():
    f = pls.fit("time", create_labelled_cube(), 1, unit="day")
    assert f.table().select("lat", "lon", "height").row(4) == (20.5, 1, 4)
    dataset = f.to_xarray()
    assert_array_equal(dataset.coef.sel(lat=20.5, power=1), f.coef[1, :, 1])
    assert dataset.lat.attrs == {"units": "degrees_north"}
    assert dataset.height.dims == ("lat", "lon")
    assert (dataset.attrs["origin"], dataset.attrs["unit"]) == ("2020-01-01", "day")


def test_estimate_has_batch_axes_before_point_axes():
    f, at = (
        pls.fit("time", create_labelled_cube(), 1),
        np.array(["2020-01-02", "2020-03-01"], "M8[D]"),
    )
    estimate = f.predict(at)
    assert estimate.value.shape == estimate.status.shape == estimate.extrapolated.shape == (2, 3, 2)
    assert_array_equal(estimate.at, at)
    assert_array_equal(estimate.to_xarray().high.sel(at="2020-03-01"), estimate.high[..., 1])
    row = estimate.table().row(3, named=True)
    assert (row["lon"], str(row["at"].date()), row["low"]) == (
        1,
        "2020-03-01",
        estimate.low[0, 1, 1],
    )


def test_estimate_status_explains_nan():
    estimate = pls.fit("x", "y", 1, data=pl.DataFrame(ROWS), by="k").predict([1, np.nan])
    assert estimate.status.tolist() == [["ok", "missing"]] * 2 + [["too few points"] * 2]
    assert estimate.table()["status"].to_list() == estimate.status.ravel().tolist()
    assert pls.fit([0, 1], [0, 1], 1).predict(0.5).status == "no degrees of freedom"


def test_a_table_of_estimates_keeps_the_zone():
    t = pd.Series(pd.date_range("2024-03-29", periods=6, tz="Europe/Paris"))
    at = pls.fit(t, X, 1).predict(t).table()["at"]
    assert [str(date) for date in at] == [str(date) for date in t]


def test_empty_prediction_gives_empty_table():
    estimate = pls.fit(X, CUBE, 1).predict([])
    assert estimate.table().shape == (0, 9)
    assert "stderr" in repr(estimate)


def test_a_missing_xarray_names_the_extra(monkeypatch):
    f = pls.fit(X, CUBE, 1)
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match=r"pip install 'polylsq\[xarray\]'"):
        f.to_xarray()
