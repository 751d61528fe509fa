"""Dask arrays and chunked xarray objects, on the default scheduler."""

import threading

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from oracle import assert_meets_bounds

import polylsq as pls

RNG = np.random.default_rng(4)
X = 1e9 + RNG.uniform(1, 50, 120)
Y = np.sin(X / 9) + RNG.normal(0, 0.1, 120)
W = RNG.choice([0.5, 1, 3], 120)
CHUNK_SIZES = (1, 0, 40, 7, 7, 7, 7, 7, 7, 7, 30)


def forbid_compute():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed"))


def create_data_array():
    values = np.random.default_rng(1).normal(size=(5, 30, 4))
    values[1, 3, 2] = np.nan
    values[3, :, 1] = values[0, :, 3] = np.arange(30) / 10  # these need the second pass
    values[4, :, 0] = np.nan
    time = pd.date_range("2020", periods=30, freq="D")
    return xr.DataArray(values, {"time": time, "lat": np.arange(5)}, ("lat", "time", "lon"), "t")


@pytest.mark.parametrize("options", [{}, {"weights": W}, {"sigma": W}, {"sigma": 0.1}])
@pytest.mark.parametrize("x", [X, da.from_array(X, 50)], ids=["x in memory", "x in other chunks"])
def test_any_chunks_meet_the_bounds(x, options):
    lazy = {name: da.from_array(v, 33) if np.ndim(v) else v for name, v in options.items()}
    assert_meets_bounds(pls.fit(x, da.from_array(Y, (CHUNK_SIZES,)), 3, **lazy), X, Y, 3, **options)


def test_second_pass_recovers_ssr_below_moment_precision():
    x = np.arange(120.0)
    y = 1 + x / 10 + x**2 / 100
    fit = pls.fit(da.from_array(x, 11), da.from_array(y, 11), 2)
    assert fit.ssr > 0
    assert_meets_bounds(fit, x, y, 2)


def test_row_selection_and_automatic_degree_match_in_memory():
    y = np.ma.array(np.where(np.arange(120) % 9, Y, -99), mask=np.arange(120) % 7 == 0)
    options = {"missing_values": -99, "x_range": (1e9 + 5, 1e9 + 45)}
    fit, expected = pls.fit(X, da.from_array(y, 13), **options), pls.fit(X, y, **options)
    assert (fit.degree, fit.n, fit.n_dropped) == (expected.degree, expected.n, expected.n_dropped)
    np.testing.assert_array_max_ulp(fit.coef, expected.coef)


def test_unknown_chunk_sizes_and_in_memory_y_meet_bounds():
    x, y = da.from_array(X, 25), da.from_array(Y, 25)
    assert_meets_bounds(pls.fit(x[y > 0], y[y > 0], 2), X[Y > 0], Y[Y > 0], 2)
    assert_meets_bounds(pls.fit(x, Y, 2), X, Y, 2)


@pytest.mark.parametrize("unit", ["ns", "s", "M"])
def test_dates_match_in_memory(unit):
    dates = np.arange(120).astype(f"M8[{unit}]")
    dates[50] = "NaT"
    fit, expected = pls.fit(da.from_array(dates, 7), da.from_array(Y, 9), 2), pls.fit(dates, Y, 2)
    assert str(fit) == str(expected)
    np.testing.assert_array_max_ulp(fit.coef, expected.coef)


@pytest.mark.parametrize("lazy", [False, True])
def test_groups_meet_bounds(lazy):
    keys = np.array(list("abc"))[np.arange(120) // 45]
    x, y, by = da.from_array(X, 30), da.from_array(Y, 17), da.from_array(keys, 50) if lazy else keys
    fit = pls.fit(x, y, 1, by=by)
    for key in "abc":
        assert_meets_bounds(fit[key], X[keys == key], Y[keys == key], 1)
    np.testing.assert_array_equal(fit.fitted(x, by={"other": by}), fit.fitted(X, by=keys))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_batch_chunked_on_every_axis_meets_bounds(axis):
    x, y = np.arange(30.0), np.moveaxis(create_data_array().values, 1, axis)
    lazy = da.from_array(y, 3)
    fit = pls.fit(x, lazy, 1, axis=axis)
    for index in np.ndindex(4, 4):
        assert_meets_bounds(fit[index], x, np.moveaxis(y, axis, -1)[index], 1)
    assert fit.status[4, 0] == "too few points"
    with forbid_compute():
        residuals, fitted = fit.residuals(x, lazy), fit.fitted(da.from_array(x, 8))
    assert residuals.chunks == lazy.chunks
    np.testing.assert_array_equal(residuals.compute(), fit.residuals(x, y))
    np.testing.assert_array_equal(fitted.compute(), fit.fitted(x))


def test_data_array_keeps_labels_and_stays_lazy():
    in_memory = create_data_array()
    lazy, weights = in_memory.chunk(lat=2, time=11, lon=3), in_memory.lat + in_memory.time.dt.day
    fit = pls.fit("time", "t", 1, data=lazy.to_dataset(), weights=weights)
    expected = pls.fit("time", in_memory, 1, weights=weights)
    # Two intercepts are pure rounding error, for which the bound is 1e-26 of the data's scale.
    xr.testing.assert_allclose(fit.to_xarray(), expected.to_xarray(), rtol=1e-13, atol=1e-26)
    with forbid_compute():
        residuals = fit.residuals("time", lazy.transpose())
        fitted = fit.fitted(data=lazy.to_dataset())
    assert fitted.chunks == lazy.chunks and residuals.chunks == lazy.transpose().chunks
    xr.testing.assert_identical(residuals.compute(), fit.residuals("time", in_memory.transpose()))
    xr.testing.assert_identical(fitted.compute(), fit.fitted(in_memory.time))


def test_grouped_fitted_values_stay_lazy():
    in_memory = create_data_array()[0, :, 0]
    fit = pls.fit("time", in_memory.chunk(7), 1, by="time.weekday")
    fitted = fit.fitted("time", data=in_memory.chunk(7))
    assert fitted.chunks == in_memory.chunk(7).chunks
    xr.testing.assert_identical(fitted.compute(), fit.fitted("time", data=in_memory))


@pytest.mark.parametrize("series", [(slice(None), slice(None), slice(None)), (1, slice(None), 2)])
def test_plot_matches_in_memory(series):
    in_memory = create_data_array()[series]
    fit = pls.fit("time", in_memory, 1)
    figures = [fit.plot("time", y) for y in (in_memory, in_memory.chunk(3))]
    lines = ([line for ax in figure.axes for line in ax.lines] for figure in figures)
    # Outliers are circled only for in-memory data, so skip those markers.
    actual, expected = (
        [line.get_xydata() for line in figure_lines if line.get_mfc() != "none"]
        for figure_lines in lines
    )
    pyplot.close("all")
    np.testing.assert_equal(actual, expected)


def test_errors_name_first_global_row_and_series():
    y = Y.copy()
    y[[101, 117]] = np.inf
    with pytest.raises(pls.DataError, match=r"^row 101: y is inf"):
        pls.fit(X, da.from_array(y, 1), 1)
    table = np.ones((30, 5, 4))
    table[20, 0, 0] = table[17, 4, 3] = np.nan
    with pytest.raises(pls.DataError, match=r"^row 17 of series \[4, 3\]: y is missing"):
        pls.fit(X[:30], da.from_array(table, 3), 1, missing="raise")


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X[1:], {}, pls.DataError, "x has 119 values but y has 120"),
        (da.from_array(X.astype(str)), {}, pls.DataError, "x is a Dask array of <U"),
        (da.from_array(X * 1j), {}, pls.DataError, "x is complex"),
        (X, {"by": da.zeros(7)}, pls.DataError, "one value per row"),
        (X, {"threads": 2}, ValueError, "omit threads"),
    ],
)
def test_invalid_input_raises_without_computing(x, options, error, message):
    with forbid_compute(), pytest.raises(error, match=message):
        pls.fit(x, da.from_array(Y, 50), 1, **options)


def test_tasks_start_no_threads(monkeypatch):
    x = da.arange(2e6, chunks=10**6)
    pls.fit([0, 1], [0, 1], 1)
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    with dask.config.set(scheduler="synchronous"):
        assert pls.moments(x, x, 1).n == 2 * 10**6
