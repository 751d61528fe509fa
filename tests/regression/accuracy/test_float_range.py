"""Synthetic inputs at the limits of the float64 range emit no warning and drop no row."""

import re

import numpy as np
import pytest

import polylsq as pls

pytestmark = pytest.mark.filterwarnings("error")
X = np.arange(1.0, 21)
Y = np.sin(X)


@pytest.mark.parametrize("by", [None, X % 2])
@pytest.mark.parametrize(("slope", "y"), [(0, 1e8), (0, -1e300), (1e-200, 1e200)])
def test_residuals_far_larger_than_curve_are_exact(slope, y, by):
    fit = pls.fit(X, slope * X, 1, by=by)
    assert fit.residuals(X, np.full(20, y), by=by).tolist() == [y] * 20


def test_spikes_on_zero_data_give_exact_residuals():
    y = np.where(X % 7 == 0, 1e9, 0)
    fit = pls.fit(X, y, 1, loss="bisquare")
    assert fit.diagnose(X, y).residuals.tolist() == y.tolist()


def test_equation_splits_scale_factor_that_overflows():
    fit = pls.fit(X * 1e-305, Y, 1, epoch="ns", origin=0)
    match = re.search(r"u = \(t - (\S+)\)\*(\S+)\*(\S+) and", " ".join(str(fit).split()))
    centre, unit, scale = map(float, match.groups())
    assert (20e-305 / 1e9 - centre) * unit * scale == pytest.approx(1)


def test_residuals_far_above_sigma_do_not_overflow():
    y = np.where(X > 10, 1e160 * Y, Y)
    robust = pls.fit(X, y, 1, sigma=1e-200, loss="huber", by=X > 10)
    assert "sigma" in str(robust)
    sandwich = pls.fit(X, 1e160 * Y, 2, sigma=1e-200, errors="hac", through=[(0, 0)])
    assert sandwich.coef.tolist() == pls.fit(X, 1e160 * Y, 2, through=[(0, 0)]).coef.tolist()
    assert "warning" in str(sandwich).lower()
