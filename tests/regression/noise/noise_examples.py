"""Synthetic series for each noise model, and assertions shared by the noise model tests."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from synthetic import create_rng

DILUTIONS = np.array([1.0, 2, 5, 10, 50, 100, 500, 1000])
EXPECTED_MODELS = {
    "independent": "independent",
    "autocorrelated": "autocorrelated",
    "heteroscedastic": "heteroscedastic",
    "outlier": "independent",
    "cycle": "autocorrelated",
}


def generate_ar1(rng, rho, row_count, series_count=1):
    """Stationary AR(1) noise of variance 1, with a column for each series."""
    innovations = rng.normal(size=(row_count, series_count))
    innovations[1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], innovations, axis=0)


def generate_series(kind, row_count=300):
    """A parabola at x = 1, 2, ... with one kind of noise."""
    rng, x = create_rng("series", kind, row_count), np.arange(1.0, row_count + 1)
    u, noise = x / row_count, rng.normal(size=row_count)
    if kind == "autocorrelated":
        noise = generate_ar1(rng, np.exp(-60 / row_count), row_count)[:, 0]
    elif kind == "heteroscedastic":
        noise *= 0.05 + 2 * u
    elif kind == "outlier":
        noise[-1] += 80
    elif kind == "cycle":
        noise += 3 * np.sin(2 * np.pi * 20 * u)
    return x, 5 + 20 * u + 60 * u**2 + noise


def compute_coverage(estimate, truth):
    return np.mean((estimate.low <= truth) & (truth <= estimate.high))


def select_degrees_by_bic(x, y):
    """The degree of each column of y by the criterion that assumes independent, equal noise."""
    row_count = len(x)
    term_counts = np.arange(1, min(11, row_count - 2) + 1)
    u = 2 * (x - x.min()) / np.ptp(x) - 1
    basis = np.linalg.qr(np.polynomial.chebyshev.chebvander(u, term_counts[-1] - 1)).Q
    ssr = [((y - basis[:, :k] @ (basis[:, :k].T @ y)) ** 2).sum(axis=0) for k in term_counts]
    penalties = term_counts * np.log(row_count) * row_count / (row_count - term_counts - 1)
    return (row_count * np.log(ssr) + penalties[:, None]).argmin(axis=0)


def assert_same_fit(actual, expected, at, rtol=1e-6):
    """The noise analysis is in float64, so the bands get a wider tolerance than the curve."""
    assert (actual.degree, actual.noise_model) == (expected.degree, expected.noise_model)
    assert_allclose(actual(at), expected(at), rtol=1e-11)
    for band in ("confidence", "prediction"):
        first, second = (fit.predict(at, band=band) for fit in (actual, expected))
        assert_allclose(first.high - first.low, second.high - second.low, rtol=rtol)


def assert_identical_fit(actual, expected):
    for name in ("degree", "noise_model", "coef", "cov", "pvalues"):
        assert_array_equal(getattr(actual, name), getattr(expected, name))
