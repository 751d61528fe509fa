"""With many terms IRLS reuses its Gram matrix, and must still solve the estimating equations."""

import numpy as np
import pytest
from scipy.interpolate import BSpline
from scipy.stats import norm

import polylsq as pls


@pytest.mark.parametrize("loss", ["huber", "bisquare"])
@pytest.mark.parametrize("row_count", [400, 5000])
def test_spline_solves_the_estimating_equations(loss, row_count):
    rng = np.random.default_rng(row_count)
    x, knots = rng.random(row_count), np.linspace(0, 1, 22)[1:-1]
    y = np.sin(9 * x) + 0.1 * rng.standard_t(2, row_count)
    residuals = y - pls.fit(x, y, 3, knots=knots, loss=loss)(x)
    scores = residuals / (np.median(abs(residuals)) / norm.ppf(0.75))
    psi = scores * np.maximum(1 - (scores / 4.685) ** 2, 0) ** 2
    psi = scores.clip(-1.345, 1.345) if loss == "huber" else psi
    design = BSpline.design_matrix(x, np.r_[[0] * 4, knots, [1] * 4], 3)
    np.testing.assert_allclose(design.T @ psi / design.sum(axis=0), 0, atol=1e-11)
