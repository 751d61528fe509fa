"""The status of a monotonic fit's extrapolation, on synthetic data."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import polylsq as pls

STATUS = "beyond a turning point"
X = np.linspace(-1, 1, 81)
NOISE = np.random.default_rng(0).normal(0, 1e-4, 81)
Y = 12 * X - X**3 + NOISE  # the turning points are at -2 and 2
AT = np.array([-9, -2.1, -1.9, 0, 1.9, 2.1, 9])
EXPECTED = np.where(np.abs(AT) > 2, STATUS, "ok")


@pytest.mark.parametrize("knots", [None, [0.1]])
@pytest.mark.parametrize("period", [None, 0.3])
@pytest.mark.parametrize(("sign", "direction"), [(1, "increasing"), (-1, "decreasing")])
def test_status_starts_at_the_turning_points(knots, period, sign, direction):
    fit = pls.fit(X, sign * Y, 3, knots=knots, period=period, monotonic=direction)
    assert_array_equal(fit.predict(AT).status, EXPECTED)
    assert_array_equal(fit.predict(AT, derivative=1).status, EXPECTED)
    if period:
        assert_array_equal(fit.trend.predict(AT).status, EXPECTED)


def test_unconstrained_fit_has_no_status():
    assert set(pls.fit(X, Y, 3).predict(AT).status) == {"ok"}


@pytest.mark.parametrize("knots", [None, [0.1]])
def test_each_series_has_its_own_turning_points(knots):
    y = np.c_[Y, X + X**3 + NOISE, X * np.nan]
    status = pls.fit(X, y, 3, knots=knots, axis=0, monotonic="increasing").predict(AT).status
    assert_array_equal(status[:2], [EXPECTED, ["ok"] * len(AT)])
    assert STATUS not in status[2]


def test_active_constraint_reverses_at_the_end_of_the_range():
    fit = pls.fit(X, (X + 0.5) ** 2, 2, monotonic="increasing")
    assert list(fit.predict([-1.001, -1, 1, 5]).status) == [STATUS, "ok", "ok", "ok"]


@pytest.mark.parametrize("knots", [None, [0.1]])
@pytest.mark.parametrize("degree", [0, 1, 2, 3])
def test_flat_curve_has_no_turning_point(degree, knots):
    fit = pls.fit(X, -Y, degree, knots=knots, monotonic="increasing")
    assert set(fit.predict(AT).status) == {"ok"}


def test_dates_with_a_covariate():
    def convert_to_dates(x):
        return np.datetime64("2024-01-01") + np.rint(40 * x).astype(int)

    rows = pl.DataFrame({"day": convert_to_dates(X), "z": np.cos(40 * X), "y": Y})
    fit = pls.fit("day", "y", 3, data=rows, covariates="z", monotonic="increasing")
    assert_array_equal(fit.predict({"day": convert_to_dates(AT), "z": 50}).status, EXPECTED)
