"""Rounding errors must not decide a robustness weight, or results would depend on the unit of y."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polylsq as pls

TRAILING = {"align": "trailing", "window_fraction": 0.2}


@pytest.mark.parametrize("options", [{}, TRAILING, {**TRAILING, "kernel": "tricube"}])
@pytest.mark.parametrize(("scale", "offset"), [(1e100, 0), (1e-100, 0), (1, 1000)])
def test_result_with_tied_x_is_equivariant_in_y(options, scale, offset):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 6, 120))
    y = np.sin(x) + rng.normal(0, 0.05, 120)
    y[[7, 50]] += 3
    y[[0, 20, 21, 90]] = np.nan
    x, weights = np.round(x * 8) / 8, rng.uniform(0.5, 2, 120)
    weights[[3, 40]] = 0
    expected, actual = (
        pls.smooth(x, values, weights=weights, loss="bisquare", **options).value
        for values in (y, y * scale + offset)
    )
    assert_allclose((actual - offset) / scale, expected, atol=1e-8)
