"""The comparison of rows with those of a fit, on synthetic data."""

import dask.array as da
import numpy as np
import pytest

import polylsq as pls
from polylsq._regression.row_matching import describe_row_mismatch

RNG = np.random.default_rng(0)
X = np.repeat(np.arange(1.0, 21), 2)
Y = (5 + 3 * X) * RNG.normal(1, 0.02, 40)
SIGMA = RNG.uniform(0.5, 2, 40)
BATCH = Y[:, None] * [1, 2, 3] + RNG.normal(size=(40, 3))
OTHER_SSR = "they give another residual sum of squares"


def describe_mismatch(fit, x, y, **keywords):
    dataset = fit.report(x, y, diagnose=False, **keywords)._get_dataset()
    return describe_row_mismatch(fit._solution, dataset)


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({}, {}),
        ({"sigma": 0.5}, {}),
        ({}, {"sigma": SIGMA}),
        ({}, {"weights": SIGMA * (X != 3)}),
        *(({"weights": rule}, {}) for rule in ("1/x", "1/x^2", "1/y", "1/y^2", "auto")),
        ({"weights": "auto"}, {"by": X % 2}),
        ({"x_transform": "log", "y_transform": "log", "sigma": 0.5}, {}),
        ({"sigma": 0.5, "sigma_x": 0.2}, {}),
        ({"sigma": 0.5}, {"sigma_x": SIGMA, "by": X % 2}),
        ({"x_range": (3, 15), "missing_values": [Y[10]]}, {}),
        ({"knots": [8]}, {}),
        ({"monotonic": "decreasing"}, {}),
        ({"through": [(0, 0)]}, {}),
        ({"fractions": 0.5}, {}),
        ({"errors": "ar1"}, {}),
        ({"period": 7}, {"covariates": {"z": SIGMA}}),
    ],
)
def test_only_the_fitted_rows_match(options, columns):
    fit = pls.fit(X, Y, 1, **options, **columns)
    assert describe_mismatch(fit, X, Y, **columns) is None
    assert describe_mismatch(fit, X, Y + 0.1 * (X == 5), **columns) == OTHER_SSR
    assert "rows are usable" in describe_mismatch(fit, X, np.where(X == 5, np.nan, Y), **columns)


@pytest.mark.parametrize("weights", [None, "1/x", "auto"])
@pytest.mark.parametrize("chunks", [None, (15, 3), (15, 2)])
def test_each_series_of_a_batch_is_compared(weights, chunks):
    def convert(y):
        return y if chunks is None else da.from_array(y, chunks=chunks)

    fit = pls.fit(X, BATCH, 1, weights=weights)
    assert describe_mismatch(fit, X, convert(BATCH)) is None
    assert describe_mismatch(fit, X, convert(BATCH + np.array([0, 0, 1]))) == OTHER_SSR


@pytest.mark.parametrize("rows", [slice(None), slice(0, 3, 2)])
def test_an_exact_fit_allows_only_rounding_error(rows):
    x, y = X[rows], 0.1 + 0.3 * X[rows]
    fit = pls.fit(x, y, 1)
    assert describe_mismatch(fit, x, y) is None
    assert describe_mismatch(fit, x, y + 1e-4) == OTHER_SSR


def test_a_robust_fit_compares_the_row_count():
    fit = pls.fit(X, Y, 1, loss="huber")
    assert describe_mismatch(fit, X, Y) is None
    assert describe_mismatch(fit, X[1:], Y[1:]) == "39 rows are usable, but it used 40"


@pytest.mark.parametrize("name", ["sigma", "sigma_x"])
def test_a_column_of_sigmas_is_required_again(name):
    fit = pls.fit(X, Y, 1, **{"sigma": 1} | {name: SIGMA})
    with pytest.raises(pls.DataError, match=f"need {name} again"):
        describe_mismatch(fit, X, Y)
