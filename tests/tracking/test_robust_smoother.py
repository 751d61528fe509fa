"""The Kalman smoother with `loss="bisquare"`, against the plain smoother on the valid rows."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polylsq as pls

T = np.arange(400.0)
SINE = 30 * np.sin(T / 25)
NOISE = np.random.default_rng(0).normal(size=(4, len(T)))
PEAK = 50 * np.exp(-((T - 200) ** 2) / 18)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def generate_spikes(probability):
    rng = np.random.default_rng(1)
    sizes = rng.uniform(10, 100, NOISE.shape) * rng.choice([-1, 1], NOISE.shape)
    return sizes * (rng.random(NOISE.shape) < probability)


def smooth_robustly(x, y, *arguments, **options):
    return pls.smooth(x, y, *arguments, loss="bisquare", **options)


CASES = {
    "clean": (SINE, 0),
    "spikes": (SINE, generate_spikes(0.1)),
    "spikes on a steep curve": (100 * SINE, generate_spikes(0.05)),
    "bursts": (SINE, 20.0 * (abs(T - 50) < 5) - 40.0 * (abs(T - 200) < 7)),
    "spikes at the ends": (SINE, 50.0 * np.isin(T, [0, 1, 399])),
    "fill value": (SINE, 1e30 * (T == 77)),
    "step": (50.0 * (T > 200), 0),
    "peak": (PEAK, 0),
    "corner": (3 * abs(T - 200), 0),
}


@pytest.mark.parametrize("case", CASES)
def test_error_is_close_to_that_without_outliers(case):
    signal, outliers = CASES[case]
    is_outlier = np.broadcast_to(outliers != 0, NOISE.shape)
    result = smooth_robustly(T, signal + NOISE + outliers, axis=1)
    expected = pls.smooth(T, np.where(is_outlier, np.nan, signal + NOISE), axis=1)
    assert compute_rms(result.value - signal) < 1.1 * compute_rms(expected.value - signal)
    assert np.mean((result.low < signal) & (signal < result.high)) > 0.9
    assert_allclose(result.sigma, expected.sigma, rtol=0.05)
    assert np.count_nonzero(is_outlier != result._result.states.is_rejected.T) <= 2


@pytest.mark.parametrize("signal", [SINE, PEAK, 0.1 * T, 0 * T])
def test_noise_free_signal_is_recovered(signal):
    assert_allclose(smooth_robustly(T, signal + 40 * (T == 77)).value, signal, atol=1e-3)


def test_quantised_signal_keeps_its_rows():
    y = np.round(T / 40 + 0.15 * NOISE[0])
    result = smooth_robustly(T, y + 40 * (T == 77))
    assert np.flatnonzero(result._result.states.is_rejected).tolist() == [77]
    assert compute_rms(result.value - T / 40) < 0.1


def test_short_clean_series_keep_their_coverage():
    y = np.random.default_rng(2).normal(size=(300, 10))
    results = smooth_robustly(T[:10], y, axis=1), pls.smooth(T[:10], y, axis=1)
    robust, plain = (np.mean((r.low < 0) & (r.high > 0)) for r in results)
    assert robust > plain - 0.015


def test_result_is_independent_of_order_units_points_and_other_series():
    x, y = T // 2, SINE + NOISE + generate_spikes(0.05)
    expected = smooth_robustly(x, y[0])
    assert_allclose(smooth_robustly(x, y, axis=1, threads=2).value[0], expected.value, rtol=1e-14)
    order = np.random.default_rng(3).permutation(len(x))
    assert_allclose(smooth_robustly(x[order], y[0, order]).value, expected.value[order], atol=1e-7)
    assert_allclose(
        smooth_robustly(1.8e9 + 60 * x, y[0] * 1e-9).value * 1e9, expected.value, atol=1e-4
    )
    assert_allclose(smooth_robustly(x, y[0], at=T / 2).value[::2], expected.value[::2], atol=1e-7)


def test_chosen_noise_reproduces_result():
    y, weights = SINE + NOISE[0] + generate_spikes(0.05)[0], 1 + T % 3
    expected = smooth_robustly(T, y, weights=weights)
    sigma = expected.sigma / np.sqrt(weights)
    result = smooth_robustly(T, y, sigma=sigma, process_noise=expected.process_noise)
    assert_allclose(result.value, expected.value, atol=1e-7)
    assert_allclose(result.stderr, expected.stderr, rtol=1e-7)


def test_series_with_too_few_rows_fail_alone():
    y = np.full((3, len(T)), np.nan)
    y[1, :2], y[2] = 1, NOISE[0]
    statuses = smooth_robustly(T, y, axis=1).status
    assert [set(row) for row in statuses] == [{"too few points"}, {"too few points"}, {"ok"}]


@pytest.mark.parametrize("degree", [1, 2])
def test_landing_vertical_rate_needs_no_tuning(reference_data, degree):
    rows = pl.read_csv(reference_data / "derived/noisy_landing.csv")
    options = {"data": rows, "epoch": "ms", "unit": "min", "derivative": 1}
    rate = smooth_robustly("timestamp", "altitude", degree, **options).value
    assert compute_rms(rate - rows["vertical_rate"].to_numpy()) < 200


def test_landing_outliers_are_not_process_noise_if_sigma_is_given(reference_data):
    rows = pl.read_csv(reference_data / "derived/noisy_landing.csv")
    options = {"data": rows, "epoch": "ms", "unit": "min", "derivative": 1, "sigma": 25}
    rate = smooth_robustly("timestamp", "altitude", **options).value
    assert compute_rms(rate - rows["vertical_rate"].to_numpy()) < 300


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1, 1e-200), (1, 1e200), (2.0**250, 1)])
def test_process_noise_may_exceed_the_range_of_float64(x_scale, y_scale):
    y = SINE + NOISE[0] + generate_spikes(0.05)[0]
    actual = smooth_robustly(T * x_scale, y * y_scale).value / y_scale
    assert_allclose(actual, smooth_robustly(T, y).value, atol=1e-8)
