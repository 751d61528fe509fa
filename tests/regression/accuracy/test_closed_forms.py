"""The closed forms of the polynomial least squares article, with its misprints corrected."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from synthetic import create_rng

import polylsq as pls

T, Z = [0, 1, 3, 4, 7], [1, 3, 4, 8, 12]


def test_line_matches_worked_example():
    fit = pls.fit(T, Z, 1)
    assert_allclose(fit.coef, [9 / 10, 47 / 30], rtol=2**-52)
    assert_allclose([fit.ssr, fit.sigma**2], [107 / 30, 107 / 90], rtol=1e-13)
    at_8 = fit.predict(8)
    assert_allclose([fit(8), at_8.value], 403 / 30, rtol=1e-13)
    assert_allclose(at_8.stderr**2, 3317 / 2700, rtol=1e-13)
    # The article's weights sum to N; those of `weighting` sum to 1.
    assert_allclose(5 * pls.weighting(T, 1, 8), [-3 / 2, -2 / 3, 1, 11 / 6, 13 / 3], rtol=1e-13)


@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("tau", [-7, 3.25, 30])
def test_line_matches_sample_mean_formulas(offset, tau):
    rng, n, tau = create_rng(offset, tau), 25, offset + tau
    x = offset + rng.uniform(0, 10, n)
    y = 2 + 0.5 * (x - offset) + rng.normal(size=n)

    t, z, at = np.array([*map(Fraction, x)]), np.array([*map(Fraction, y)]), Fraction(tau)
    mean_t, mean_tt, mean_z, mean_zt, mean_zz = (
        terms.sum() / n for terms in (t, t * t, z, z * t, z * z)
    )
    t_variance = mean_tt - mean_t**2
    alpha = (mean_z * mean_tt - mean_zt * mean_t) / t_variance
    beta = (mean_zt - mean_z * mean_t) / t_variance
    ssr = n * (mean_zz - alpha * mean_z - beta * mean_zt)
    w = ((mean_tt - mean_t * t + (t - mean_t) * at) / t_variance).astype(float)
    variance_ratio = float((mean_tt - 2 * mean_t * at + at**2) / (n * t_variance))

    assert_allclose(n * pls.weighting(x, 1, tau), w, rtol=0, atol=1e-13 * np.abs(w).max())
    assert_allclose(pls.fit(x, y, 1).ssr, float(ssr), rtol=1e-13)
    for options, noise_variance in [({}, float(ssr / (n - 2))), ({"sigma": 0.5}, 0.25)]:
        fit = pls.fit(x, y, 1, **options)
        assert_allclose(fit.coef, [float(alpha), float(beta)], rtol=2**-52)
        cov = np.array([[mean_tt, -mean_t], [-mean_t, 1]]) / (n * t_variance)
        assert_allclose(fit.cov, noise_variance * cov.astype(float), rtol=1e-13)
        assert_allclose(fit.predict(tau).stderr ** 2, noise_variance * variance_ratio, rtol=2e-13)
        prediction = fit.predict(tau, band="prediction")
        assert_allclose(prediction.stderr**2, noise_variance * (1 + variance_ratio), rtol=2e-13)


def test_line_variance_is_minimal_at_centroid():
    fit = pls.fit(T, Z, 1, sigma=2)
    before, centroid, after = fit.predict([2.9, 3, 3.1]).stderr ** 2
    assert_allclose(centroid, 4 / 5, rtol=1e-13)
    assert centroid < min(before, after)


@pytest.mark.parametrize("degree", range(6))
def test_variances_on_uniform_grid_match_closed_form(degree):
    n, x = 100, np.arange(100.0)
    fit = pls.fit(x, create_rng(degree).normal(size=n), degree, sigma=1)
    k = np.arange(degree + 1)
    last_variance = 1 - np.prod((n - 1 - k) / (n + k))
    next_variance = np.prod((n + 1 + k) / (n - k)) - 1
    assert_allclose(fit.predict([99, 100]).stderr ** 2, [last_variance, next_variance], rtol=2e-13)
    assert_allclose(np.mean(fit.predict(x).stderr ** 2), (degree + 1) / n, rtol=2e-13)
