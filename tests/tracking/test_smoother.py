"""The fixed-interval smoother against generalised least squares and other libraries."""

import numpy as np
import pytest
from filterpy.kalman import KalmanFilter
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import make_smoothing_spline
from smoother_reference import smooth_exactly

import polylsq as pls
from polylsq._core.options import NoiseSpec
from polylsq._core.sequences import Runs, WindowStatus
from polylsq._tracking import series, smoother
from polylsq._tracking.smoother import smooth_runs

UNIT_SIGMA = NoiseSpec("sigma", 1.0)


def generate_rows(row_count, missing_fraction=0.0, seed=0):
    """Synthetic rows with uneven x, ties, a gap, and missing y at both ends."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, row_count, row_count))
    x[row_count // 2 :] += row_count
    x[[3, 10, 11]] = x[[2, 9, 9]]
    y = 10 * np.sin(x / 9) + rng.normal(size=row_count)
    y[12:][rng.random(row_count - 12) < missing_fraction] = np.nan
    y[[0, 1, -1]] = np.nan
    return x, y


def smooth_series(x, y, degree, process_noise, w=None, noise=UNIT_SIGMA, unit=1, threads=1):
    runs = Runs(x, y.reshape(len(y), -1), w, np.array([0, len(x)]), noise, unit)
    return smooth_runs(runs, degree, process_noise, range(degree + 1), threads)


def assert_exact(states, x, y, variance, degree, process_noise):
    """The bound is 1e-9 of a standard error, plus the rounding of the result."""
    orders = sorted({0, degree})
    value, stderr = smooth_exactly(x, y, variance, degree, process_noise, orders)
    errors = abs(states.value[:, 0, orders] - value)
    assert (errors <= 1e-9 * stderr + 2 * np.spacing(abs(value))).all()
    assert_allclose(states.stderr[:, 0, orders], stderr, rtol=1e-9)
    assert not states.status.any()


@pytest.mark.parametrize("degree", range(9))
@pytest.mark.parametrize("process_noise", [0, 1e-15, 1e-2, 1e12])
def test_matches_generalised_least_squares(degree, process_noise):
    x, y = generate_rows(26, 0.2, degree)
    w = 10 ** np.random.default_rng(1).uniform(-3, 3, len(x))
    states = smooth_series(x, y, degree, process_noise, w[:, None], NoiseSpec("sigmas"))
    assert_exact(states, x, y, 1 / w, degree, process_noise)


@pytest.mark.parametrize("degree", [1, 3])
def test_several_blocks_match_generalised_least_squares(degree):
    x, y = generate_rows(270, 0.97)
    assert_exact(smooth_series(x, y, degree, 1e-7), x, y, 1, degree, 1e-7)


@pytest.mark.parametrize("is_integer", [False, True])
def test_unix_times_and_large_level_and_trend(is_integer):
    x, y = generate_rows(30)
    y += 1e12 + 1e5 * x
    x = (x * 1e9).astype(np.int64) + 1_800_000_000 * 10**9 if is_integer else x + 1.8e9
    process_noise = 1e-47 if is_integer else 1e-2
    assert_exact(smooth_series(x, y, 2, process_noise), x, y, 1, 2, process_noise)


def test_integer_x_may_span_more_than_int64():
    x, y = np.array([-(2**63), -(2**62) - 1, 2**62 + 5, 2**63 - 1]), np.array([1.0, 3, 2, 5])
    assert_exact(smooth_series(x, y, 1, 1e-56), x, y, 1, 1, 1e-56)


def test_degree_one_is_the_smoothing_spline():
    rng = np.random.default_rng(0)
    x, w = np.cumsum(rng.uniform(0.5, 1.5, 700)), rng.uniform(0.5, 2, 700)
    y = np.sin(x / 20) + rng.normal(size=700)
    spline = make_smoothing_spline(x, y, w, lam=50.0)
    states = smooth_series(x, y, 1, 1 / 50, w[:, None], NoiseSpec("sigmas"))
    expected = np.column_stack([spline(x), spline(x, 1)])
    assert (abs(states.value[:, 0] - expected) <= 1e-9 * states.stderr[:, 0]).all()


def test_matches_filterpy():
    y = np.cumsum(np.random.default_rng(0).normal(size=200))
    kalman = KalmanFilter(2, 1)
    kalman.F, kalman.H = np.array([[1.0, 1], [0, 1]]), np.array([[1.0, 0]])
    kalman.Q, kalman.P = 0.3 * np.array([[1 / 3, 1 / 2], [1 / 2, 1]]), np.eye(2) * 1e5
    means, covariances, *_ = kalman.rts_smoother(*kalman.batch_filter(y)[:2])
    states = smooth_series(np.arange(200), y, 1, 0.3)
    # The prior of filterpy is only approximately diffuse, which affects the first rows.
    for rows, tolerance in (slice(50), 1e-4), (slice(50, None), 1e-10):
        assert_allclose(states.value[rows, 0], means[rows, :, 0], atol=tolerance, rtol=0)
        stderr = np.sqrt(covariances[rows].diagonal(0, 1, 2))
        assert_allclose(states.stderr[rows, 0], stderr, rtol=tolerance)


@pytest.mark.parametrize("noise", [UNIT_SIGMA, NoiseSpec()])
def test_zero_process_noise_is_the_global_fit_of_a_long_series(noise):
    x, y = generate_rows(20_000)
    y += 1e3 * x
    expected = pls.fit(x, y, 2, sigma=noise.sigma, errors="classical").predict(x)
    states = smooth_series(x, y, 2, 0, noise=noise)
    errors = abs(states.value[:, 0, 0] - expected.value)
    assert (errors <= 1e-9 * expected.stderr + 2 * np.spacing(expected.value)).all()
    assert_allclose(states.stderr[:, 0, 0], expected.stderr, rtol=1e-9)


@pytest.mark.parametrize("process_noise", [1e-14, 1e-9, 1e-3])
@pytest.mark.parametrize("is_even", [False, True])
def test_segments_match_a_single_pass(process_noise, is_even, monkeypatch):
    x, y = generate_rows(10_000, 0 if is_even else 0.1)
    x = np.arange(len(x)) if is_even else x
    monkeypatch.setattr(smoother, "_MIN_SEGMENT_BLOCKS", 1000)
    expected = smooth_series(x, y, 1, process_noise)
    monkeypatch.setattr(smoother, "_MIN_SEGMENT_BLOCKS", 1)
    actual = smooth_series(x, y, 1, process_noise)
    assert (abs(actual.value - expected.value) <= 1e-10 * expected.stderr).all()
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-10)


def test_threads_and_call_length_do_not_change_the_result(monkeypatch):
    x, y = generate_rows(40_000, 0.1)
    expected = smooth_series(x, y, 1, "auto", threads=2)
    monkeypatch.setattr(series, "_WORK_PER_CALL", 2**12)
    assert_array_equal(smooth_series(x, y, 1, "auto")[:2], expected[:2])


@pytest.mark.parametrize("process_noise", [0.1, "auto"])
@pytest.mark.parametrize("degree", [1, 4])
def test_series_do_not_affect_each_other(degree, process_noise):
    rng, bounds = np.random.default_rng(0), np.array([0, 40, 40, 43, 343, 400])
    x, w = np.cumsum(rng.exponential(size=400)), 10 ** rng.uniform(-2, 2, (400, 3))
    y = np.sin(x[:, None] / [3, 10, 30]) * [5, 1e6, 1e-6] + rng.normal(size=(400, 3))
    y[rng.random(y.shape) < 0.2] = np.nan
    runs, orders = Runs(x, y, w, bounds, NoiseSpec("sigmas")), range(degree + 1)
    states = smooth_runs(runs, degree, process_noise, orders, 2)
    for rows in map(slice, bounds[[0, 2, 3, 4]], bounds[[1, 3, 4, 5]], strict=True):
        for column in range(3):
            inputs = x[rows], y[rows, column], degree, process_noise, w[rows, column, None]
            alone = smooth_series(*inputs, runs.noise)
            for actual, expected in zip(states[:4], alone[:4], strict=True):
                assert_array_equal(actual[rows, column], expected[:, 0])


def test_missing_rows_do_not_change_the_others():
    x, y = generate_rows(400, 0.5)
    x[0], x[-1], is_present = -1e9, 1e9, ~np.isnan(y)
    states = smooth_series(x, y, 2, "auto", noise=NoiseSpec())
    expected = smooth_series(x[is_present], y[is_present], 2, "auto", noise=NoiseSpec())
    assert states.settings == expected.settings
    assert (abs(states.value[is_present] - expected.value) <= 1e-9 * expected.stderr).all()
    assert_array_equal(states.value[9], states.value[11])  # tied rows


def test_derivatives_and_process_noise_are_per_unit():
    x, y = generate_rows(50)
    expected, actual = smooth_series(x, y, 2, 0.1), smooth_series(x * 60, y, 2, 0.1, unit=60)
    assert_allclose(actual[:2], expected[:2], rtol=1e-9)


@pytest.mark.parametrize(
    ("x", "y", "status"),
    [
        ([0, 1, 2], [np.nan] * 3, WindowStatus.TOO_FEW_POINTS),
        ([0, 1, 2], [1, np.nan, np.nan], WindowStatus.TOO_FEW_POINTS),
        ([0, 0, 2], [1, 2, np.nan], WindowStatus.TOO_FEW_DISTINCT_X),
        ([0, 1, 2], [1, 2, np.nan], WindowStatus.NO_DEGREES_OF_FREEDOM),
    ],
)
def test_too_little_data_has_a_status(x, y, status):
    states = smooth_series(np.array(x), np.array(y, float), 1, "auto", noise=NoiseSpec())
    assert (states.status == status).all()
    assert np.isnan(states.stderr).all()
    has_value = status == WindowStatus.NO_DEGREES_OF_FREEDOM
    assert_allclose(states.value[:, 0, 0], [1, 2, 3] if has_value else np.nan)


@pytest.mark.parametrize("bounds", [[0], [0, 0]])
@pytest.mark.parametrize("process_noise", [1.0, "auto"])
def test_no_rows(bounds, process_noise):
    runs = Runs(np.empty(0), np.empty((0, 2)), None, np.array(bounds), UNIT_SIGMA)
    states = smooth_runs(runs, 1, process_noise, range(1), None)
    assert states.value.shape == (0, 2, 1)
    assert states.settings.sigma.shape == (len(bounds) - 1, 2)


def test_process_noise_without_sigma_raises():
    with pytest.raises(ValueError, match="process_noise=2 needs a known measurement noise"):
        smooth_series(*generate_rows(20), 1, 2, noise=NoiseSpec())
