"""Every container and numeric type gives the same fit as its values."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from oracle import assert_meets_bounds

import polylsq as pls

X = np.arange(12.0)
Y = np.array([3.0, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])

CONTAINERS = {
    "list": np.ndarray.tolist,
    "tuple": tuple,
    "iterator": iter,
    "reversed strides": lambda v: v[::-1].copy()[::-1],
    "every third": lambda v: np.repeat(v, 3)[::3],
    "big-endian": lambda v: v.astype(">f8"),
    "unaligned": lambda v: np.frombuffer(b"\0" + v.tobytes(), offset=1),
    "record field": lambda v: np.rec.fromarrays([v.astype("i1"), v]).f1,
    "decimals": lambda v: [Decimal(item) for item in v],
    "fractions": lambda v: [Fraction(item) for item in v],
    "pandas": pd.Series,
    "pandas nullable": lambda v: pd.Series(v).astype("Int64"),
    "pandas index": pd.Index,
    "polars": pl.Series,
    "polars in chunks": lambda v: pl.concat([pl.Series(v[:5]), pl.Series(v[5:])], rechunk=False),
} | {code: lambda v, code=code: v.astype(code) for code in "efgbhilqBHILQ"}

MISSING_VALUE_INSERTERS = {
    "nan": lambda v: np.where(X == 4, np.nan, v),
    "masked": lambda v: np.ma.array(np.where(X == 4, np.inf, v), mask=X == 4),
    "masked integers": lambda v: np.ma.array(v.astype(int), mask=X == 4),
    "none": lambda v: [None if i == 4 else item for i, item in enumerate(v)],
    "pandas NA": lambda v: pd.Series(v).astype("Int64").mask(X == 4),
    "polars null": lambda v: pl.Series(v).cast(pl.Int32).scatter(4, None),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_container_matches_exact_fit(container):
    f = pls.fit(container(X), container(Y), 2, weights=container(X + 1))
    assert_meets_bounds(f, X, Y, 2, weights=X + 1)


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize(
    "insert_missing", MISSING_VALUE_INSERTERS.values(), ids=MISSING_VALUE_INSERTERS
)
def test_missing_value_in_any_column_drops_row(insert_missing, column):
    columns = [X, Y, X + 1]
    x, y, w = (insert_missing(v) if i == column else v for i, v in enumerate(columns))
    f = pls.fit(x, y, 2, weights=w)
    assert (f.n, f.n_dropped) == (11, 1)
    x, y, w = (np.delete(v, 4) for v in columns)
    assert_meets_bounds(f, x, y, 2, weights=w)


def test_integers_beyond_float64_are_exact():
    x = 1_700_000_000_000_000_001 + 3 * np.arange(12)
    assert_meets_bounds(pls.fit(x, Y, 2), x, Y, 2)


def test_missing_codes_are_compared_in_data_dtype():
    y = np.where(X == 4, -9.99, Y).astype("f4")
    f = pls.fit(X, y, 1, missing_values=[-9.99, -9999])
    assert f.n_dropped == 1
    assert_meets_bounds(f, np.delete(X, 4), np.delete(Y, 4), 1)
    assert np.isnan(f.residuals(X, y)[4])


def test_x_range_is_inclusive_and_excluded_rows_are_not_missing():
    y = np.where(X == 5, np.nan, Y)
    f = pls.fit(X, y, 1, x_range=[(None, 2), (8, 10)], missing="raise")
    rows = [0, 1, 2, 8, 9, 10]
    assert f.n_dropped == 0
    assert_meets_bounds(f, X[rows], Y[rows], 1)


def test_a_zero_weight_drops_its_row_even_if_it_is_infinite():
    f = pls.fit(X, np.where(X == 4, np.inf, Y), 1, weights=X != 4)
    assert f.n_dropped == 1
    assert_array_equal(f.coef, pls.fit(np.delete(X, 4), np.delete(Y, 4), 1).coef)


def test_inputs_are_never_changed_and_results_are_not_shared():
    x, y, w = X.copy(), np.where(X == 4, -1, Y), X + 1
    for array in (x, y, w):
        array.flags.writeable = False
    f = pls.fit(x, y, 2, weights=w, missing_values=-1, x_range=(1, 10))
    f.residuals(x, y)
    assert_array_equal([x, y, w], [X, np.where(X == 4, -1, Y), X + 1])
    before = f.coef.copy()
    f.coef[:] = 0
    assert_array_equal(f.coef, before)
    with pytest.raises(AttributeError):
        f.coef = before


def test_residuals_use_container_of_y():
    index = list("abcdefghijkl")
    y = pd.Series(Y, index, name="level")
    f = pls.fit(X, y, 1)
    expected = f.residuals(X, Y)
    pd.testing.assert_series_equal(f.residuals(X, y), pd.Series(expected, index, name="level"))
    assert f.residuals(X, pl.Series("level", Y)).equals(pl.Series("level", expected))
    assert f.residuals(X, MISSING_VALUE_INSERTERS["masked"](Y)).mask.tolist() == (X == 4).tolist()
    np.testing.assert_allclose(f.fitted(X) + expected, Y, rtol=1e-15)


def test_predictions_have_shape_of_input():
    f = pls.fit(X, Y, 2)
    assert isinstance(f(3), float)
    assert f(np.ones((2, 0, 3))).shape == (2, 0, 3)
    estimate = f.predict([[1, 20], [np.nan, -1]])
    assert estimate.extrapolated.tolist() == [[False, True], [False, True]]
    assert estimate.status.tolist() == [["ok", "ok"], ["missing", "ok"]]
    assert estimate.table()["value"][1] == f(20)
