"""Automatic settings on synthetic data with duplicates, sharp peaks and gaps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

X = np.arange(300.0)
SIGNAL = 10 * np.sin(X / 20)
NOISE = np.random.default_rng(0).normal(size=len(X))
Y = SIGNAL + NOISE


@pytest.mark.parametrize(("x", "step"), [(X, 1), (X, 7), (X // 3, 1)])
def test_duplicates_do_not_change_noise_estimates(x, step):
    rows = np.sort(np.r_[np.arange(300), np.arange(0, 300, step)])
    for method in pls.smooth, pls.track:
        expected = method(x, Y, process_noise="auto")
        actual = method(x[rows], Y[rows], process_noise="auto")
        assert actual.sigma == pytest.approx(expected.sigma, rel=1e-6)
        assert actual.process_noise == pytest.approx(expected.process_noise, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{"window": "auto"}, {"kernel": "tricube"}, {"loss": "bisquare"}], ids=str
)
def test_duplicates_are_not_interpolated(options):
    signal = SIGNAL[:, None]
    y = signal + np.random.default_rng(1).normal(size=(len(X), 10))
    expected = pls.smooth(X, y, **options).value
    actual = pls.smooth(X.repeat(2), y.repeat(2, axis=0), **options).value[::2]
    assert np.std(actual - signal) < 1.1 * np.std(expected - signal)


@pytest.mark.parametrize("sigma", [0.2, 0.5, 2])
@pytest.mark.parametrize("replicate_count", [2, 20])
def test_equal_quantised_replicates_are_counted(replicate_count, sigma):
    signal = SIGNAL.repeat(replicate_count)
    y = np.round(signal + np.random.default_rng(1).normal(0, sigma, len(signal)))
    result = pls.smooth(X.repeat(replicate_count), y)
    assert result.sigma == pytest.approx(np.std(y - signal), rel=0.1)


def test_duplicates_are_found_in_each_series_separately():
    x, y = (
        X.repeat(2),
        np.column_stack([Y.repeat(2), np.round(SIGNAL.repeat(2) + np.tile(NOISE, 2))]),
    )
    expected = [pls.smooth(x, column).sigma for column in y.T]
    assert_array_equal(pls.smooth(x, y).sigma, expected)
    assert_allclose(
        pls.smooth(np.tile(x, 2), y.T.ravel(), by=np.arange(1200) // 600).sigma, expected
    )


@pytest.mark.parametrize("centre", [150, 150.3, 150.5])
def test_robust_smoother_keeps_sharp_peak(centre):
    y = Y + 200 / (1 + ((X - centre) / 1.3) ** 2)
    assert_allclose(pls.smooth(X, y, loss="bisquare").value, pls.smooth(X, y).value, atol=5)


def test_robust_smoother_rejects_spike_on_peak():
    signal = 50 * np.exp(-((X - 150) ** 2) / 18)
    result = pls.smooth(X, signal + NOISE + 60 * (X == 150), loss="bisquare")
    assert abs(result.value - signal).max() < 5


def test_automatic_window_spans_gap():
    signal = 10 * np.sin(X / 6)
    y = np.where(abs(X - 150) < 8, np.nan, signal + NOISE)
    result = pls.smooth(X, y, window="auto")
    assert np.all(pls.smooth(X, y, window=result.window, sigma=1).stderr ** 2 <= 10)
    assert np.std((result.value - signal)[~np.isnan(y)]) < 1


@pytest.mark.parametrize("degree", [1, 2])
def test_gated_track_does_not_diverge_at_sharp_manoeuvre(degree):
    signal = SIGNAL + 150 * np.exp(-((X - 150) ** 2) / 18)
    result = pls.track(X, signal + NOISE, degree, process_noise="auto", gate=0.999)
    assert np.nanmax(abs(result.state[:, 0] - signal)) < 10
    noise = {"sigma": result.sigma, "process_noise": result.process_noise}
    assert_array_equal(
        pls.track(X, signal + NOISE, degree, gate=0.999, **noise).status, result.status
    )


@pytest.mark.parametrize(("count", "warning_count"), [(5, 0), (8, 1)])
def test_consecutive_rejections_cause_warning(count, warning_count):
    y = NOISE.copy()
    y[100 : 100 + count] += 100 * (-1) ** np.arange(count)
    warnings = pls.track(X, y, 1, process_noise="auto", gate=0.9999).warnings
    assert sum(f"rejected up to {count} consecutive" in text for text in warnings) == warning_count
