"""`window="auto"`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from window_reference import build_runs, list_window_rows

import polylsq as pls
from polylsq._core.sequences import Window
from polylsq._smoothing.selection import select_windows
from polylsq._smoothing.windows import fit_with_leverages


def generate_sine(row_count, series_count=1, *, is_even=False):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, row_count) if is_even else np.sort(rng.random(row_count))
    signal = np.sin(4 * np.pi * x)[:, None]
    return x, signal + rng.normal(0, 0.2, (row_count, series_count)), signal


def select_sizes(x, y, degree=2, window=Window(), loss="squared", **options):  # noqa: B008
    return select_windows(build_runs(x, y, **options), degree, window, loss, None).ravel().tolist()


def compute_reference_score(runs, size):
    """The criterion of a line, from an explicit hat matrix."""
    count, sqrt_w = len(runs.x), np.sqrt(runs.w[:, 0])
    hat = np.zeros((count, count))
    for row in range(count):
        rows = list_window_rows(runs, Window(size), row)
        design = np.vander(runs.x[rows] - runs.x[row], 2) * sqrt_w[rows, None]
        hat[row, rows] = np.linalg.pinv(design)[1] * sqrt_w[rows]
    rss, trace = np.sum(runs.w * (runs.y - hat @ runs.y) ** 2), np.trace(hat)
    if runs.noise.is_known:
        return rss / runs.noise.sigma**2 + 2 * trace
    return np.log(rss / count) + 2 * (trace + 1) / (count - trace - 2)


@pytest.mark.parametrize("sigma", [None, 0.1, 0.5])
def test_window_minimises_the_criterion(sigma):
    x, y, _ = generate_sine(60)
    options = {"weights": np.random.default_rng(1).uniform(0.5, 2, 60), "sigma": sigma}
    runs = build_runs(x, y, **options)
    expected = min(range(3, 61, 2), key=lambda size: compute_reference_score(runs, size))
    assert select_sizes(x, y, 1, **options) == [expected]


@pytest.mark.parametrize(("row_count", "is_even"), [(30, True), (200, False), (5000, True)])
@pytest.mark.parametrize(
    "options", [{}, {"align": "trailing"}, {"sigma": 0.2}, {"kernel": "tricube"}], ids=str
)
def test_error_is_near_that_of_the_best_fixed_window(row_count, is_even, options):
    x, y, signal = generate_sine(row_count, 4 if row_count > 200 else 20, is_even=is_even)

    def compute_error(window):
        value = pls.smooth(x, y, window=window, **options).value
        return np.sqrt(np.mean((value - signal)[2:] ** 2))

    sizes = np.unique(np.geomspace(5, row_count, 25).astype(int) | 1)
    assert compute_error("auto") < 1.25 * min(map(compute_error, sizes))


@pytest.mark.parametrize("factor", [1e-200, 1e-7, 3e200])
def test_window_is_independent_of_units(factor):
    x, y, _ = generate_sine(300, 3)
    assert select_sizes(x * 1e4 + 1.7e9, (y + 1e3) * factor) == select_sizes(x, y)
    assert select_sizes(x, y * factor, sigma=0.2 * factor) == select_sizes(x, y, sigma=0.2)


@pytest.mark.parametrize(
    "options",
    [{}, {"align": "trailing"}, {"kernel": "epanechnikov"}, {"loss": "bisquare"}],
    ids=str,
)
def test_each_series_equals_a_fit_with_its_own_fixed_window(options):
    x, y, signal = generate_sine(400, 2)
    y[:, 1] -= 0.9 * signal[:, 0]
    keys = np.select([np.arange(400) < 2, np.arange(400) % 4 == 0], [0, 1], 2)
    actual = pls.smooth(x, y, window="auto", by=keys, **options)
    assert set(actual.status[:2].flat) == {"too few points"}
    for key in (1, 2):
        for column in range(2):
            series = x[keys == key], y[keys == key, column]
            size = pls.smooth(*series, window="auto", **options).window
            assert actual.window[key, column] == size
            expected = pls.smooth(*series, window=size, **options)
            assert_allclose(actual.value[keys == key, column], expected.value, atol=1e-9)
            assert_array_equal(actual.status[keys == key, column], expected.status)


@pytest.mark.parametrize("trailing", [False, True])
def test_noise_free_data(trailing):
    x, _, signal = generate_sine(200)
    y = np.column_stack([0 * x, 1e6 + x - 3 * x * x, signal])
    sizes = select_sizes(x, y, window=Window(trailing=trailing))
    assert sizes[:2] == [200, 200] and sizes[2] <= 7


def test_trailing_window_does_not_interpolate_noise():
    noise = np.random.default_rng(2).normal(size=(300, 10))
    assert min(select_sizes(np.arange(300), noise, window=Window(trailing=True))) > 50


@pytest.mark.parametrize(("row_count", "expected"), [(1, 0), (2, 0), (3, 3), (4, 4), (5, 5)])
def test_short_series_use_every_row(row_count, expected):
    x, y, _ = generate_sine(row_count)
    assert select_sizes(x, y) == [expected]


@pytest.mark.parametrize("case", ["ties", "missing", "gap"])
def test_ties_and_gaps_leave_every_measurement_fitted(case):
    x, y, signal = generate_sine(600)
    noise, x = y - signal, np.rint(30 * x) / 30 if case == "ties" else x
    signal = np.sin(4 * np.pi * x)[:, None]
    y = signal + noise
    if case != "ties":
        y[np.random.default_rng(1).random(600) < 0.7 if case == "missing" else slice(200, 400)] = (
            np.nan
        )
    errors = (pls.smooth(x, y, window="auto").value - signal)[~np.isnan(y)]
    assert np.sqrt(np.mean(errors**2)) < 0.07


@pytest.mark.parametrize("kernel", ["uniform", "tricube"])
def test_spikes_do_not_drive_a_robust_window(kernel):
    x, y, _ = generate_sine(1000, 4)
    spikes = 1e4 * (np.random.default_rng(1).random(y.shape) < 0.03)
    expected = pls.smooth(x, y, kernel=kernel).window
    actual = pls.smooth(x, y + spikes, kernel=kernel, loss="bisquare").window
    assert_allclose(actual, expected, rtol=0.35)  # four candidates


def test_robust_window_is_large_enough_to_reject_a_spike():
    x, y, signal = generate_sine(30, is_even=True)
    y[14] += 50
    result = pls.smooth(x, y, 1, window="auto", loss="bisquare")
    assert result.window >= 7 and abs(result.value - signal).max() < 1


def test_search_stops_before_windows_that_are_far_too_wide(monkeypatch):
    sizes = []

    def record_size(runs, degree, window, threads):
        sizes.append(window.rows)
        return fit_with_leverages(runs, degree, window, threads)

    monkeypatch.setattr("polylsq._smoothing.selection.fit_with_leverages", record_size)
    x, y, _ = generate_sine(2000)
    select_sizes(x, y + np.sin(200 * x)[:, None])
    assert 0 < max(sizes) < 200


def test_order_by_finds_a_drifting_slope():
    rng = np.random.default_rng(3)
    x, slope = rng.normal(size=2000), np.sin(np.arange(2000) / 150)
    y = slope * x + rng.normal(0, 0.5, 2000)

    def compute_error(window):
        result = pls.smooth(x, y, 1, order_by=np.arange(2000), window=window, derivative=1)
        return np.std(result.value - slope)

    assert compute_error("auto") < 1.25 * min(map(compute_error, range(21, 302, 20)))
