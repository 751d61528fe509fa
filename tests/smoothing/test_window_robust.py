"""Robust smoothing rejects spikes and keeps other rows. Only the landing is real data."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from window_reference import build_runs, list_window_rows

from polylsq._core.sequences import Window
from polylsq._kernels import smoothing as kernels
from polylsq._regression.ordering import WindowBounds
from polylsq._smoothing.windows import fit_robust_windows, fit_windows

X = np.arange(300)
SPIKES = [0, 40, 41, 42, 43, 150, 220, 299]


def smooth_robustly(y, window=Window(31), **options):  # noqa: B008
    runs = build_runs(np.arange(len(y)), y, **options)
    return fit_robust_windows(runs, 2, window, range(1), None).value[:, :, 0].squeeze()


@pytest.mark.parametrize(
    "window", [Window(1), Window(8), Window(33, trailing=True), Window(span=9)]
)
def test_running_medians(window):
    rng = np.random.default_rng(0)
    y = np.where(rng.random(200) < 0.3, np.nan, rng.integers(-9, 9, 200))
    runs = build_runs(np.sort(rng.integers(0, 200, 200)), y, bounds=[0, 3, 120, 200])
    actual = np.empty((1, 200))
    kernels.compute_window_medians(y[None], *WindowBounds(runs, window).find(slice(0, 200)), actual)
    window_values = (y[list_window_rows(runs, window, row)] for row in range(200))
    expected = [
        np.nan if np.isnan(values).all() else np.nanmedian(values) for values in window_values
    ]
    assert_array_equal(actual[0], expected)


def test_climb_rate_of_a_landing(reference_data):
    flight = pl.read_csv(reference_data / "derived" / "noisy_landing.csv")
    runs = build_runs(flight["timestamp"], flight["altitude"], unit=60_000)

    def compute_rms_error(fit):
        rate = fit(runs, 2, Window(31), range(1, 2), None).value[:, 0, 0]
        return np.sqrt(np.mean((rate - flight["vertical_rate"].to_numpy()) ** 2))

    assert round(compute_rms_error(fit_windows)) == 1645
    assert compute_rms_error(fit_robust_windows) < 300


@pytest.mark.parametrize("spike", [5e3, 1e37])
@pytest.mark.parametrize("true_values", [0 * X, 0 * X + 7, 0.1 * X, (X - 100) ** 2 / 64])
def test_exact_data_with_spikes(true_values, spike):
    y = true_values.astype(float)
    assert_allclose(smooth_robustly(y), true_values, atol=1e-11)
    y[SPIKES] += spike
    y[100] = np.nan
    assert_allclose(smooth_robustly(y), true_values, atol=1e-11)


def test_quantization_step_is_not_rejected():
    rng = np.random.default_rng(1)
    y = 20 + 0.1 * (rng.random(3000) < 0.2)
    mean = y.mean()
    y[500] = 99
    assert smooth_robustly(y, Window(101)).mean() == pytest.approx(mean, abs=0.004)


def test_endpoints_of_high_curvature_data_are_not_rejected():
    y = np.sin(X[:, None] / 10 + np.linspace(0, 6, 30))
    plain = fit_windows(build_runs(X, y), 2, Window(31), range(1), None).value[:, :, 0]
    assert abs(smooth_robustly(y) - y).max() < 1.2 * abs(plain - y).max()


def test_trailing_window_is_causal():
    y = np.round(np.random.default_rng(2).standard_t(2, 300))
    window = Window(21, trailing=True)
    assert_allclose(smooth_robustly(y, window)[:200], smooth_robustly(y[:200], window), atol=1e-9)


def test_runs_and_columns_are_independent():
    y = np.random.default_rng(3).standard_t(2, (300, 2)) * [1, 1e6]
    y[100:] *= 1e3
    assert_allclose(
        smooth_robustly(y, bounds=[0, 100, 300])[100:, 0], smooth_robustly(y[100:, 0]), atol=1e-6
    )


def test_residuals_are_scaled_by_weights():
    rng = np.random.default_rng(4)
    noise = np.where(X % 3 == 0, 0.01, 1)
    y = noise * rng.normal(size=300)
    y[150] = 2  # 2 sigma for the adjacent rows, but 200 sigma for this row
    assert abs(smooth_robustly(y, weights=noise**-2)[150]) < 0.02


@pytest.mark.parametrize("sigma", [None, 1])
def test_simulated_coverage(sigma):
    rng = np.random.default_rng(5)
    y = rng.normal(size=200_000) + 50 * (rng.random(200_000) < 0.02)
    runs = build_runs(np.arange(len(y)), y, sigma=sigma)
    states = fit_robust_windows(runs, 2, Window(31), range(1), None)
    quantile = stats.t.ppf(0.975, np.inf if sigma else states.dof[::31, 0])
    covered = abs(states.value[::31, 0, 0]) < quantile * states.stderr[::31, 0, 0]
    assert 0.935 < covered.mean() < 0.975


@pytest.mark.parametrize("separation", [1, 2, 3, 4])
def test_two_spikes_in_a_short_window(separation):
    y = np.random.default_rng(6).normal(size=300)
    y[[100, 100 + separation]] += 100
    assert abs(smooth_robustly(y, Window(9))).max() < 4
