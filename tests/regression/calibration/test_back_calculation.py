"""Back-calculated standards, against closed-form inverses."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import polylsq as pls

X = np.arange(12.0)
NOISE = np.random.default_rng(0).normal(0, 0.1, len(X))
Y = 5 + 3 * X + NOISE


def invert_line(x, y, weights=None):
    slope, intercept = np.polyfit(x, y, 1, w=None if weights is None else np.sqrt(weights))
    return (y - intercept) / slope


def test_table_has_relative_errors_except_for_a_blank():
    table, expected = pls.fit(X, Y, 1).back_calculate(X, Y), invert_line(X, Y)
    assert table.columns == ["x", "y", "back_calculated", "relative_error", "status"]
    assert_allclose(table[:, :3], np.c_[X, Y, expected], rtol=1e-11)
    assert_allclose(table["relative_error"][1:], expected[1:] / X[1:] - 1, atol=1e-13)
    assert table["relative_error"][0] is None
    assert set(table["status"]) == {"ok"}


@pytest.mark.parametrize(
    "options", [{"weights": "1/x^2"}, {"weights": (X + 1) ** -2}, {"sigma": X + 1}]
)
def test_weights_are_not_needed_again(options):
    table = pls.fit(X + 1, Y, 1, **options).back_calculate(X + 1, Y)
    assert_allclose(table["back_calculated"], invert_line(X + 1, Y, (X + 1) ** -2), rtol=1e-12)


def test_root_is_on_the_branch_of_the_standard():
    y = -((X - 5.1) ** 2) + NOISE
    y[5] = 1  # above the maximum
    a, b, c = np.polyfit(X, y, 2)
    with np.errstate(invalid="ignore"):
        distances = np.sqrt(b * b - 4 * a * (c - y)) / abs(2 * a)
    vertex, table = -b / (2 * a), pls.fit(X, y, 2).back_calculate(X, y)
    assert_allclose(table["back_calculated"], vertex + np.sign(X - vertex) * distances, atol=1e-11)
    assert table["status"].to_list() == ["ok"] * 5 + ["never reached"] + ["ok"] * 6


def test_standard_at_a_turning_point_uses_the_branch_of_the_data():
    for x in (X, -X):
        fit = pls.fit(x, x**2, powers=[0, 2])
        assert fit.back_calculate([0], [4])["back_calculated"][0] == pytest.approx(2 * x[1])


@pytest.mark.parametrize("continuity", [0, -1])
def test_each_of_many_pieces_is_its_own_branch(continuity):
    x = np.arange(120.0)
    y = np.abs((x + 0.5) % 8 - 4) if continuity == 0 else (x + 0.5) % 4
    fit = pls.fit(x, y, 1, knots=np.arange(3.5, 119, 4), continuity=continuity)
    table = fit.back_calculate(x, y + 0.25)
    assert_allclose(table["back_calculated"], x + 0.25 / fit.derivative()(x), atol=1e-11)


def test_jump_and_flat_piece_have_a_status():
    fit = pls.fit(X, np.where(X < 4, 0, np.where(X < 8, X, X + 10)), 1, knots=[4, 8], continuity=-1)
    table = fit.back_calculate([1, 7, 7, 8, 1], [0, 12, 19, 18, -1])
    assert table["status"].to_list() == ["flat piece", "inside a jump", "ok", "ok", "never reached"]
    assert_allclose(table["back_calculated"], [np.nan, np.nan, 9, 8, np.nan])


def test_monotonic_fit_has_one_branch():
    y = (X - 5.5) ** 3 - 8 * X
    fit = pls.fit(X, y, 3, monotonic="increasing")
    table = fit.back_calculate(X, y)
    assert_allclose(fit(table["back_calculated"]), y, atol=1e-10)


def test_large_offset_keeps_the_relative_error_accurate():
    x = 10**9 + X.astype(np.int64)
    errors = pls.fit(x, Y, 1).back_calculate(x, Y)["relative_error"]
    assert_allclose(errors, (invert_line(X, Y) - X) / x, rtol=0, atol=np.finfo(float).eps)


def test_dates_have_no_relative_error():
    dates = X.astype("M8[D]")
    table = pls.fit(dates, Y, 1).back_calculate(dates, Y)
    days = table["back_calculated"].dt.epoch("us") / 864e8
    assert_allclose(days, invert_line(X, Y), atol=1e-10)
    assert table["relative_error"].null_count() == len(X)


def test_rows_that_were_not_fitted_have_a_status():
    y = np.where(X == 3, np.nan, Y)
    table = pls.fit(X, y, 1, weights="1/x", x_range=(1, None)).back_calculate(X, y)
    assert table["status"][:4].to_list() == ["outside x_range", "ok", "ok", "missing"]
    assert table["back_calculated"][:4].is_null().to_list() == [False, False, False, True]


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_groups_keep_the_order_and_the_library_of_the_rows(create_frame):
    frame = create_frame({"dose": X, "area": Y, "status": ["b", "a"] * 6})
    fit = pls.fit("dose", "area", 1, data=frame, by="status")
    table = fit.back_calculate(data=frame)
    assert type(table) is type(frame)
    assert np.asarray(table["status_key"]).tolist() == ["b", "a"] * 6
    expected = invert_line(X[1::2], Y[1::2])
    assert_allclose(np.asarray(table["back_calculated"])[1::2], expected, rtol=1e-12)
    assert_allclose(fit["a"].back_calculate(data=frame)["back_calculated"], expected, rtol=1e-12)


def test_group_without_a_fit_has_a_status():
    fit = pls.fit(X, Y, 1, by=[1] * 11 + [2])
    table = fit.back_calculate([1, 1, 1], [8, 8, 8], by=[3, 2, 1])
    assert table[:, 0].to_list() == [3, 2, 1]
    assert table["status"].to_list() == ["no such group", "too few points", "ok"]


def test_pandas_index_is_kept():
    x, y = (pd.Series(values, index=list("abcdefghijkl")) for values in (X, Y))
    assert pls.fit(X, Y, 1).back_calculate(x, y).index.equals(y.index)


@pytest.mark.parametrize(
    "wrap",
    [
        np.asarray,
        lambda y: xr.DataArray(y, dims=("dose", "row", "column")),
        lambda y: da.from_array(y, chunks=(5, 2, 1)),
    ],
)
def test_batch_is_ordered_by_series(wrap):
    y = X[:, None] + np.random.default_rng(1).normal(0, 0.1, (len(X), 6))
    batch = wrap(y.reshape(-1, 2, 3))
    table = pls.fit(X, batch, 1).back_calculate(X, batch)
    expected = np.concatenate([invert_line(X, column) for column in y.T])
    assert_allclose(table["back_calculated"], expected, atol=1e-12)
    assert table[len(X), :2].row(0) == (0, 1)


def test_no_rows_give_an_empty_table():
    assert pls.fit(X, Y, 1).back_calculate([], []).shape == (0, 5)


def test_invalid_calls_are_refused():
    with pytest.raises(pls.DataError, match="row 1: y is infinite"):
        pls.fit(X, Y, 1).back_calculate([1, 2], [1, np.inf])
    with pytest.raises(ValueError, match=r"back_calculate needs .* the inputs \['x', 'age'\]"):
        pls.fit(X, Y, 1, covariates={"age": NOISE**2}).back_calculate(X, Y)


@pytest.mark.parametrize(
    ("name", "apply", "invert"),
    [
        ("log", np.log, np.exp),
        ("reciprocal", np.reciprocal, np.reciprocal),
        ("sqrt", np.sqrt, np.square),
    ],
)
def test_transforms_give_the_units_of_the_caller(name, apply, invert):
    x = X + 1
    table = pls.fit(x, Y, 1, x_transform=name, y_transform=name).back_calculate(x, Y)
    expected = invert(invert_line(apply(x), apply(Y)))
    assert table["x"].to_list() == x.tolist() and table["y"].to_list() == Y.tolist()
    assert_allclose(table["back_calculated"], expected, rtol=1e-11)
    assert_allclose(table["relative_error"], expected / x - 1, atol=1e-11)


def test_value_outside_the_domain_of_a_transform():
    fit = pls.fit(X, Y, 1, x_transform="log", y_transform="log", x_range=(1, None))
    assert fit.back_calculate(X, Y).row(0)[2:] == (None, None, "outside x_range")
    with pytest.raises(pls.DataError, match="row 1: y is -1, but y_transform='log'"):
        fit.back_calculate([1, 2], [1, -1])
    groups = pls.fit(X, Y, 1, y_transform="log", by=X % 2)
    table = groups.back_calculate([1, 2], [1, -1], by=[0.0, 1.0])
    assert table["status"].to_list() == ["ok", "bad value"]
    table = pls.fit(X, Y, 1, x_transform="sqrt").back_calculate([1], [-50])
    assert table.row(0)[2:] == (0, -1, "clipped at 0")


@pytest.mark.parametrize("rule", ["1/y", "1/y^2", "auto"])
def test_rules_that_depend_on_y(rule):
    fit = pls.fit(X, Y, 1, weights=rule)
    expected = (Y - fit.coef[0]) / fit.coef[1]
    assert_allclose(fit.back_calculate(X, Y)["back_calculated"], expected, atol=1e-12)
