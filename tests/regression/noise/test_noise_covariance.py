"""With many rows, the covariance approaches C X'SX C for the true S, where C = (X'WX)⁻¹."""

import functools

import numpy as np
import pytest
from synthetic import create_rng

import polylsq as pls

TRIAL_COUNT = 40


def simulate_dense(x, noise_covariance, weights=None):
    """x, a column of y for each trial, the weights, and the true covariance of a parabola."""
    row_count = len(x)
    design = np.vander(x, 3, increasing=True)
    weighted = design if weights is None else design * weights[:, None]
    estimator = np.linalg.solve(weighted.T @ design, weighted.T)
    expected = estimator @ noise_covariance @ estimator.T
    innovations = create_rng("dense", row_count).normal(size=(row_count, TRIAL_COUNT))
    y = (1 + x)[:, None] + np.linalg.cholesky(noise_covariance) @ innovations
    return x, y, weights, expected


def assert_approaches_dense_covariance(x, y, weights, expected, errors):
    """The mean over trials is within 15%, on the scale of each pair of standard errors."""
    actual = pls.fit(x, y, 2, errors=errors, weights=weights).cov.mean(axis=0)
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    np.testing.assert_allclose(actual / scale, expected / scale, rtol=0, atol=0.15)


@functools.cache
def simulate_autocorrelated(row_count, spacing):
    x, weights = np.linspace(0, 1, row_count), None
    if spacing == "random":
        x = create_rng("x").uniform(0, 1, row_count)
    elif spacing == "tied":
        x = np.linspace(0, 1, row_count // 3).repeat(3)
    covariance = np.exp(-abs(x[:, None] - x) * 300) + np.eye(row_count) * (spacing == "tied")
    if spacing == "weighted":
        weights = 1 / (0.2 + x) ** 2
        covariance /= np.sqrt(np.outer(weights, weights))
    return simulate_dense(x, covariance, weights)


@pytest.mark.parametrize("errors", ["ar1", "auto"])
@pytest.mark.parametrize("spacing", ["even", "random", "tied", "weighted"])
@pytest.mark.parametrize("row_count", [1200, 2400], ids=["rows", "bins"])
def test_autocorrelated_covariance_matches_dense_reference(row_count, spacing, errors):
    assert_approaches_dense_covariance(*simulate_autocorrelated(row_count, spacing), errors)


@pytest.mark.parametrize(("floor", "power"), [(0, 1), (0, 2), (0.05, 2)])
@pytest.mark.parametrize("row_count", [1200, 2400], ids=["rows", "bins"])
def test_heteroscedastic_covariance_matches_dense_reference(row_count, floor, power):
    x = np.linspace(0.02, 1, row_count)
    assert_approaches_dense_covariance(*simulate_dense(x, np.diag(floor + x**power)), "auto")
