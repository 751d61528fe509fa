"""Rolling regression: windows that follow `order_by`, with x in any order."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.rolling import RollingOLS
from window_reference import assert_exact, build_runs

import polylsq as pls
from polylsq._core.sequences import Window

ROLLING = {"window": 20, "align": "trailing", "derivative": 1}


def generate_returns(row_count=120):
    rng = np.random.default_rng(0)
    market = rng.normal(0, 1, row_count)
    dates = np.datetime64("2024-01-01", "us") + np.arange(row_count) * np.timedelta64(1, "D")
    stock = 1.5 * market + rng.normal(0, 0.3, row_count)
    return pl.DataFrame({"date": dates, "market": market, "stock": stock})


def smooth_returns(data, y="stock", **options):
    return pls.smooth("market", y, 1, data=data, **{"order_by": "date", **ROLLING, **options})


def test_shuffled_rows_with_missing_values_match_rolling_ols():
    frame = generate_returns().to_pandas()
    frame.loc[[30, 31], "market"], frame.loc[50, "stock"] = np.nan, np.nan
    expected = RollingOLS(frame.stock, np.vander(frame.market, 2), 20).fit()
    table = smooth_returns(frame.sample(frac=1, random_state=0)).table().sort_index()
    rows = frame.market.notna() & (frame.index >= 19)
    assert_allclose(table.value[rows], expected.params.iloc[:, 0][rows], rtol=1e-11)
    assert_allclose(table.stderr[rows], expected.bse.iloc[:, 0][rows], rtol=1e-10)
    assert table.value[[30, 31]].isna().all() and set(table.status[[30, 31]]) == {"missing"}
    assert list(table)[:3] == ["date", "market", "stock"] and table.date.equals(frame.date)


@pytest.mark.parametrize("case", ["plain", "unix", "integers", "repeated", "spikes"])
@pytest.mark.parametrize(
    ("degree", "window"),
    [(1, Window(12, trailing=True)), (2, Window(15)), (5, Window(span=9.5))],
)
def test_unsorted_x_matches_exact_fits(case, degree, window):
    rng = np.random.default_rng(1)
    x, y = rng.normal(0, 1, (2, 70))
    y[rng.random(70) < 0.1] = np.nan
    if case == "unix":
        x += 1.7e9
    elif case == "integers":
        x = (x * 1e6).astype(np.int64) + 1_700_000_000 * 10**9
    elif case == "repeated":
        x = rng.integers(0, degree + 2, 70) * 0.1
        x[20:40] = x[20]
    elif case == "spikes":
        x[11], y[11], y[40] = 1e12, 0.5, 1e15
    runs = build_runs(np.sort(rng.integers(0, 50, 70)), y, weights=rng.uniform(0.5, 2, 70))
    assert_exact(runs._replace(regressor=x), degree, window, rows=range(0, 70, 1 + degree // 2))


def test_span_is_a_distance_in_order_by():
    frame = generate_returns()
    by_span = smooth_returns(frame, window=None, span="20d")
    assert_array_equal(by_span.value, smooth_returns(frame).value)
    assert "in order of date" in repr(by_span) and "2024-01-01" in repr(by_span)


@pytest.mark.parametrize("loss", ["squared", "bisquare"])
def test_fraction_equals_its_row_count(loss):
    frame = generate_returns().with_columns(other=pl.col("stock") ** 2)
    options = {"y": ["stock", "other"], "loss": loss, "align": "center"}
    actual = smooth_returns(frame, window=None, window_fraction=20 / 120, **options)
    assert_allclose(actual.value, smooth_returns(frame, **options).value, atol=1e-10)


def test_ties_keep_their_input_order_and_missing_order_omits_the_row():
    _, x, y = (column.to_numpy() for column in generate_returns())
    order_by = np.where(np.arange(120) == 40, np.nan, np.arange(120) // 7)
    actual, rows = pls.smooth(x, y, 1, order_by=order_by, **ROLLING), np.arange(120) != 40
    expected = pls.smooth(x[rows], y[rows], 1, order_by=range(119), **ROLLING)
    assert_array_equal(actual.value[rows], expected.value)
    assert actual.status[40] == "missing"


def test_groups_and_columns_are_independent():
    frame = generate_returns().with_columns(key=np.arange(120) % 2, other=pl.col("stock") ** 2)
    actual = smooth_returns(frame, ["stock", "other"], by="key")
    assert_allclose(actual.value[1::2, 1], smooth_returns(frame[1::2], "other").value, rtol=1e-12)
    assert actual.table()["date"].to_list() == frame["date"].to_list() * 2


def test_each_series_may_have_its_own_x():
    x, y = np.random.default_rng(2).normal(size=(2, 50, 3))
    actual = pls.smooth(x, y, 1, order_by=-np.arange(50), **ROLLING)
    expected = pls.smooth(x[::-1, 2], y[::-1, 2], 1, order_by=np.arange(50), **ROLLING)
    assert_allclose(actual.value[::-1, 2], expected.value, rtol=1e-12)


def test_files_and_xarray_match_a_frame(tmp_path):
    frame = generate_returns().sample(fraction=1, shuffle=True, seed=0)
    expected = smooth_returns(frame).value
    frame.write_csv(tmp_path / "returns.csv")
    dataset = xr.Dataset.from_dataframe(frame.to_pandas().set_index("date"))
    dataset.to_netcdf(tmp_path / "returns.nc")
    for data in (tmp_path / "returns.csv", tmp_path / "returns.nc", dataset):
        assert_array_equal(smooth_returns(data).value, expected)
    assert_array_equal(smooth_returns(dataset).to_xarray()["order_by"], frame["date"])
    cube = dataset.assign(stock=dataset.stock.expand_dims(site=2).chunk(site=1))
    assert_array_equal(smooth_returns(cube).value.compute()[1], expected)


def test_order_by_x_is_a_plain_smooth():
    frame = generate_returns()
    expected = smooth_returns(frame, order_by=None).value
    for order_by in ("market", frame["market"]):
        assert_array_equal(smooth_returns(frame, order_by=order_by).value, expected)


@pytest.mark.parametrize("align", ["center", "trailing"])
@pytest.mark.parametrize("spike", [2, 1e6])  # within the range of y, and far outside it
def test_bisquare_ignores_spikes(align, spike):
    rng = np.random.default_rng(3)
    x = rng.normal(0, 1, 1000)
    y = 3 * x + rng.normal(0, 0.1, 1000)
    options = {**ROLLING, "order_by": np.arange(1000), "window": 60, "align": align}
    clean = pls.smooth(x, y, 1, **options)
    robust = pls.smooth(x, y + spike * (rng.random(1000) < 0.05), 1, loss="bisquare", **options)
    assert np.std(robust.value[60:] - 3) < 1.3 * np.std(clean.value[60:] - 3)


def test_plot_uses_order_by_as_its_axis():
    figure = smooth_returns(generate_returns().reverse()).plot(pyplot=False)
    assert figure.axes[-1].get_xlabel() == "date"
    assert_allclose(np.diff(figure.axes[-1].lines[0].get_xdata()), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "tricube"}, "order_by needs the uniform kernel"),
        ({"window": None, "span": "2d"}, "needs dates as order_by"),
        ({"order_by": ["a", "b"], "data": {"a": [1], "b": [2]}}, "takes one column"),
        ({"x": 0.5}, "order_by needs x"),
        ({"order_by": [1, 2]}, r"order_by has shape \(2,\)"),
        ({"order_by": 1.5}, r"order_by has shape \(\)"),
        ({"order_by": list("abcd")}, "order_by"),
        ({"order_by": "date"}, "order_by is the name 'date'"),
        ({"order_by": [1, 2, np.inf, 4]}, "order_by is inf"),
        ({"order_by": [1, 2, np.nan, 4], "missing": "raise"}, "order_by is missing"),
        ({"x": [1, np.inf, 2, 3]}, "x is inf"),
        ({"x": pd.array([1, None, 2, 3]), "missing": "raise"}, "x is missing"),
        ({"y": np.ones((4, 2)), "order_by": np.ones((4, 2))}, "one value per row"),
    ],
)
def test_invalid_input_raises(options, message):
    defaults = {"x": [3, 1, 2, 5], "y": [1, 2, 3, 4], "order_by": [4, 3, 2, 1], "window": 3}
    with pytest.raises((ValueError, TypeError), match=message):
        pls.smooth(degree=1, **defaults | options)


@pytest.mark.parametrize("decimals", [0, 9])
@pytest.mark.parametrize("extent", [{"window": 21}, {"window_fraction": 0.2}, {"span": 3}])
def test_robust_fit_with_tied_order_by_is_independent_of_row_order(extent, decimals):
    rng = np.random.default_rng(0)
    x, time = rng.normal(size=120).round(decimals), np.arange(120) // 6
    y = 2 * x + rng.normal(0, 0.1, (2, 120)) + 9 * (rng.random((2, 120)) < 0.05)
    weights = rng.uniform(0.5, 2, 120)

    def smooth_rows(rows):
        options = {"order_by": time[rows], "weights": weights[rows], "loss": "bisquare", "axis": 1}
        return pls.smooth(x[rows], y[:, rows], 1, **options, **extent).value

    expected, rows = smooth_rows(slice(None)), rng.permutation(120)
    assert abs(expected - 2 * x).max() < 0.3
    assert_allclose(smooth_rows(rows), expected[:, rows], atol=1e-10)
