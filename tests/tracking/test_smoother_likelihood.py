"""Restricted maximum likelihood for the smoother's noise parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from smoother_reference import compute_deviance
from smoother_signals import measure_quality

from polylsq._core.options import NoiseSpec
from polylsq._core.sequences import Runs, WindowStatus
from polylsq._tracking.likelihood import Noise, _Likelihood, maximize_likelihood
from polylsq._tracking.series import collect_series
from polylsq._tracking.smoother import smooth_runs


def estimate_noise(runs, degree, threads):
    return maximize_likelihood(runs, degree, threads).to_settings()


def build_runs(x, y, sigma=None, w=None):
    noise = NoiseSpec("sigma", sigma) if sigma else NoiseSpec("equal" if w is None else "weights")
    return Runs(x, y.reshape(len(y), -1), w, np.array([0, len(x)]), noise)


def generate_rows(row_count, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, 10, row_count))
    x[[1, 8]] = x[[0, 7]]
    return x, np.sin(x) + rng.normal(0, noise, row_count)


def assert_local_minimum(compute, variance, process_noise, is_sigma_known):
    """A change of 1% in either parameter must raise the deviance."""
    changes = [(1, 0.99), (1, 1.01), *([] if is_sigma_known else [(0.99, 1), (1.01, 1)])]
    others = [compute(variance * a, process_noise * b) for a, b in changes]
    assert compute(variance, process_noise) < min(others)


def test_nile(reference_data):
    x, y = np.loadtxt(reference_data / "models/nile.csv", delimiter=",", skiprows=1).T
    settings = estimate_noise(build_runs(x, y), 0, 1)
    # The published values are rounded, and come from a search with limited precision.
    assert_allclose([settings.sigma**2, settings.process_noise], [[[15099]], [[1469.1]]], 1e-4)


def test_motorcycle_has_the_least_deviance(reference_data):
    x, y = np.loadtxt(reference_data / "models/motorcycle.csv", delimiter=",", skiprows=1).T
    _, sigma, process_noise = estimate_noise(build_runs(x[::3], y[::3]), 2, 1)
    assert_local_minimum(
        lambda variance, q: compute_deviance(x[::3], y[::3], variance, 2, q),
        sigma.item() ** 2,
        process_noise.item(),
        False,
    )


@pytest.mark.parametrize("degree", [0, 1, 2, 4, 8])
@pytest.mark.parametrize("noise", [1e-2, 1e-7])
@pytest.mark.parametrize("is_sigma_known", [False, True])
def test_estimate_minimises_the_exact_deviance(degree, noise, is_sigma_known):
    x, y = generate_rows(24, noise)
    w = np.random.default_rng(1).uniform(1, 5, 24)
    runs = build_runs(x, y + 1e3, noise if is_sigma_known else None, w[:, None])
    _, sigma, process_noise = estimate_noise(runs, degree, 1)
    assert_local_minimum(
        lambda variance, q: compute_deviance(x, y + 1e3, variance / w, degree, q),
        sigma.item() ** 2,
        process_noise.item(),
        is_sigma_known,
    )


@pytest.mark.parametrize("amplitude", [0.3, 1.0])
def test_search_finds_the_lower_of_two_minima(amplitude):
    x = np.arange(40.0)
    y = 5 * np.sin(x / 8) + amplitude * np.sin(x) + np.random.default_rng(0).normal(0, 0.25, 40)
    process_noise = estimate_noise(build_runs(x, y, 0.3), 2, 1).process_noise.item()
    grid = [compute_deviance(x, y, 0.09, 2, q) for q in np.logspace(-6, 1, 15)]
    assert compute_deviance(x, y, 0.09, 2, process_noise) <= min(grid)


@np.errstate(invalid="ignore", divide="ignore")
def test_search_is_global_for_clustered_x_at_a_high_degree():
    rng, series_count, row_count = np.random.default_rng(0), 20, 300
    x = np.sort(rng.random((series_count, row_count)) ** 3)
    ripple = np.sin(x * rng.uniform(60, 300, (series_count, 1)))
    y = 3 * np.sin(5 * x) + rng.uniform(0, 0.6, (series_count, 1)) * ripple
    y += rng.normal(0, 0.1, x.shape)
    runs = build_runs(x.ravel(), y.ravel())._replace(bounds=np.arange(0, x.size + 1, row_count))
    likelihood = _Likelihood(collect_series(runs, 6, 1, keeps_empty=False), None, 1)
    found = maximize_likelihood(runs, 6, 1).log_ratio + likelihood.series.log_ratio_scale[:, None]
    log_ratios = np.column_stack([found, np.linspace(*likelihood.find_range(), 127).T])
    deviance = likelihood.evaluate(np.arange(series_count), log_ratios)[0]
    assert (deviance[:, 0] <= deviance.min(1) + 1e-3).all()


def test_one_huge_weight_does_not_narrow_the_search():
    x, y = generate_rows(50)
    moderate, huge = (
        estimate_noise(build_runs(x, y, w=np.r_[np.ones(49), weight][:, None]), 2, 1)
        for weight in (1e8, 1e30)
    )
    assert_allclose(huge[1:], moderate[1:], rtol=1e-4)


def test_sigma_too_small_for_the_search_is_ill_conditioned():
    states = smooth_runs(build_runs(*generate_rows(20), 1e-200), 2, "auto", range(1), 1)
    assert (states.status == WindowStatus.ILL_CONDITIONED).all()


@pytest.mark.parametrize(("x_scale", "y_scale"), [(3e9, 7e-8), (1e-100, 1e200), (1e100, 1e-200)])
def test_result_is_independent_of_units(x_scale, y_scale):
    x, y = generate_rows(200)
    expected = smooth_runs(build_runs(x, y), 2, "auto", range(1), 1)
    actual = smooth_runs(build_runs(x * x_scale, y * y_scale), 2, "auto", range(1), 1)
    assert (abs(actual.value / y_scale - expected.value) <= 1e-9 * expected.stderr).all()
    assert_allclose(actual.stderr / y_scale, expected.stderr, rtol=1e-9)


def test_settings_reproduce_the_result():
    x, y = generate_rows(100)
    expected = smooth_runs(build_runs(x, y), 2, "auto", range(3), 1)
    _, sigma, process_noise = expected.settings
    for runs, setting in [
        (build_runs(x, y, sigma.item()), process_noise.item()),
        (build_runs(x, y), Noise.from_settings(expected.settings)),
    ]:
        assert_allclose(smooth_runs(runs, 2, setting, range(3), 1)[:2], expected[:2], rtol=1e-9)
    assert (expected.dof == 97).all()


@pytest.mark.parametrize("coefficients", [[0], [7.3], [1e9, 1], [3, -2, 0.5]])
@pytest.mark.parametrize("degree", [2, 8])
def test_exact_polynomial_has_no_noise(coefficients, degree):
    x = np.arange(200.0)
    y = np.polynomial.polynomial.polyval(x, coefficients)
    states = smooth_runs(build_runs(x, y), degree, "auto", range(1), 1)
    assert states.settings.sigma == states.settings.process_noise == 0
    assert_allclose(states.value.ravel(), y, rtol=1e-15)
    assert not states.stderr.any()


@pytest.mark.parametrize("degree", [0, 2, 8])
def test_noise_free_curve_is_interpolated(degree):
    x = np.linspace(0, 10, 100)
    states = smooth_runs(build_runs(x, np.sin(x)), degree, "auto", range(1), 1)
    assert_allclose(states.value.ravel(), np.sin(x), atol=1e-4)
    assert ((states.stderr > 0) & (states.stderr < 1e-2)).all()


def test_flat_likelihood_selects_the_polynomial():
    runs = build_runs(np.array([0.0, 1, 3]), np.array([1.0, 5, 2]))
    assert estimate_noise(runs, 1, 1).process_noise == 0


@pytest.mark.parametrize(
    ("name", "row_count", "degree"),
    [
        ("sine", 30, 2),
        ("line", 100, 2),
        ("bumps", 1000, 2),
        ("Doppler", 1000, 2),
        ("random walk", 100, 0),
    ],
)
def test_automatic_noise_is_nearly_optimal_and_its_band_covers(name, row_count, degree):
    error_ratio, coverage = measure_quality(name, row_count, max(4000 // row_count, 10), degree)
    assert error_ratio < 1.25
    assert coverage > 0.9
