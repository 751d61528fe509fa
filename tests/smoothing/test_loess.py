"""Tricube and Epanechnikov windows, and windows of a fraction, on synthetic and published data."""

from fractions import Fraction

import numpy as np
import pytest
from loess_reference import assert_matches_reference, fit_reference
from numpy.testing import assert_allclose, assert_array_equal
from window_reference import build_runs

import polylsq as pls
from polylsq._core.sequences import Window, WindowStatus
from polylsq._kernels import smoothing as kernels
from polylsq._smoothing.windows import fit_robust_windows, fit_windows, fit_with_leverages

KERNELS = ["tricube", "epanechnikov"]
FIT_FUNCTIONS = [fit_windows, fit_robust_windows]


def generate_series(row_count, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.random(row_count))
    return x, np.sin(6 * x) + rng.normal(0, noise, row_count)


def select_rows(row_count, count=12):
    return np.linspace(0, row_count - 1, count).astype(int)


def assert_same_states(actual, expected, actual_rows=slice(None), expected_rows=slice(None)):
    for left, right in zip(actual[:4], expected[:4], strict=True):
        assert_array_equal(left[actual_rows], right[expected_rows])


def read_columns(path):
    return np.loadtxt(path, delimiter=",", skiprows=1).T


def test_nist_loess_example(reference_data):
    x, y, expected = read_columns(reference_data / "models" / "nist_loess.csv")
    value = pls.smooth(x, y, 1, kernel="tricube", window=7).value
    assert_allclose(value, expected, rtol=0, atol=5e-5)  # the table has 7 digits


def test_r_lowess_without_iterations(reference_data):
    x, y, expected, _ = read_columns(reference_data / "models" / "r_lowess_iter.csv")
    value = pls.smooth(x, y, 1, kernel="tricube", window_fraction=2 / 3).value
    assert_allclose(value, expected, rtol=0, atol=1e-7)  # y is rounded to 8 decimals


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("is_trailing", [False, True])
@pytest.mark.parametrize(
    ("degree", "rows"), [(0, 2), (1, 3), (1, 15), (2, 5), (0, 300), (1, 300), (2, 400), (3, 300)]
)
def test_nearest_rows_match_reference(kernel, is_trailing, degree, rows):
    runs = build_runs(*generate_series(700, degree))
    window = Window(rows, trailing=is_trailing, kernel=kernel)
    assert_matches_reference(runs, degree, window, [1, 2, *select_rows(700, 7)])


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_match_reference(seed):
    """Groups, ties, weights, columns with different gaps, and times as floats and integers."""
    rng = np.random.default_rng(seed)
    lengths = [0, 3, 40, 700]
    steps = np.concatenate([np.sort(rng.integers(0, 2 * n + 1, n)) for n in lengths])
    origin, step = [(1_800_000_000 * 10**9, 10**9 + 1), (1.8e9, 0.125), (0.0, 2.0**-300)][seed % 3]
    y = np.sin(steps / 200)[:, None] + rng.normal(1e6, 0.1, (len(steps), 2))
    y[rng.random(y.shape) < [0.05, 0.3]] = np.nan
    weights = rng.lognormal(0, 2, y.shape) * (rng.random(y.shape) > 0.05) if seed & 1 else None
    sigma, bounds = 0.1 if seed % 5 == 0 else None, np.cumsum([0, *lengths])
    runs = build_runs(
        origin + steps * step, y, weights=weights, sigma=sigma, bounds=bounds, unit=step
    )
    extent = [{"rows": 12}, {"fraction": 0.5}, {"span": 700 * step}, {"span": 9 * step}][seed % 4]
    window = Window(trailing=seed % 7 > 4, kernel=KERNELS[seed // 2 % 2], **extent)
    assert_matches_reference(runs, seed // 4 + seed % 2, window, [1, 9, *select_rows(743, 8)])


HARD_X = {
    "two clusters": lambda x: x * 1e-4 + (x > 0.5),
    "nested clusters": lambda x: np.round(x * 3) + x * 1e-9,
    "geometric": lambda x: 10 ** (x * 30),
    "one distant row": lambda x: np.append(x[:-1], 1e4),
    "whole int64 range": lambda x: ((2 * x - 1) * 9.2e18).astype(np.int64),
}


@pytest.mark.parametrize("name", HARD_X)
@pytest.mark.parametrize("rows", [9, 330])
def test_clustered_x_matches_reference(name, rows):
    x, y = generate_series(600)
    window = Window(rows, kernel="tricube")
    assert_matches_reference(build_runs(HARD_X[name](x), y), 2, window, select_rows(600, 8))


@pytest.mark.parametrize(("degree", "rows"), [(6, 250), (14, 40)])
def test_high_degree_matches_reference(degree, rows):
    runs = build_runs(*generate_series(400))
    assert_matches_reference(runs, degree, Window(rows, kernel="tricube"), [0, 150, 399])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_y_matches_reference(scale):
    x, y = generate_series(400)
    assert_matches_reference(build_runs(x, y * scale), 1, Window(250, kernel="tricube"), [0, 200])


@pytest.mark.parametrize("sigma", [None, 0.1])
@pytest.mark.parametrize("rows", [15, 300])
def test_departed_spike_leaves_no_error(rows, sigma):
    x, y = generate_series(1200)
    y[500] = 1e36
    runs, window = build_runs(x, y, sigma=sigma), Window(rows, kernel="tricube")
    is_affected = abs(fit_windows(runs, 1, window, range(1), None).value.ravel()) > 10
    first, last = np.flatnonzero(is_affected)[[0, -1]]
    assert_matches_reference(runs, 1, window, [first - 9, first - 1, last + 1, last + 9, 1199])


def test_missing_rows_outside_the_data_match_reference():
    x, y = generate_series(500)
    x, y = np.r_[-100, -0.2, x, 1.01, 50], np.r_[np.nan, np.nan, y, np.nan, np.nan]
    assert_matches_reference(build_runs(x, y), 2, Window(300, kernel="tricube"), [0, 1, 502, 503])


@pytest.mark.parametrize("noise", [0, 1e-9, 0.1])
@pytest.mark.parametrize("shape", ["line", "constant", "two clusters", "lognormal"])
def test_long_windows_need_no_refit(monkeypatch, shape, noise):
    """A refit of every window would take quadratic time."""
    rng, refit_calls = np.random.default_rng(0), []
    x = np.sort(rng.lognormal(size=6000) if shape == "lognormal" else rng.random(6000))
    x += 100 * (x > 0.5) * (shape == "two clusters")
    y = 3 + 0.1 * x * (shape != "constant") + rng.normal(0, noise, len(x))
    monkeypatch.setattr(kernels, "refit_kernel_windows", lambda *a: refit_calls.append(a))
    states = fit_windows(build_runs(x, y), 2, Window(kernel="tricube", fraction=0.6), range(2), 1)
    assert not refit_calls
    assert not states.status.any()


def test_statuses():
    x, y = [0, 0, 0, 0, 5, 6, 8, 20, 20, 21], np.arange(10.0) ** 2
    states = fit_windows(build_runs(x, y), 1, Window(3, kernel="tricube"), range(1), None)
    assert states.status[0] == WindowStatus.TOO_FEW_DISTINCT_X  # the bandwidth is 0
    assert states.status[4] == WindowStatus.NO_DEGREES_OF_FREEDOM
    assert states.status[7] == WindowStatus.TOO_FEW_DISTINCT_X
    assert states.status[9] == WindowStatus.TOO_FEW_POINTS
    assert_matches_reference(build_runs(x, y), 1, Window(3, kernel="tricube"))


def test_rounding_of_x_gives_no_weight_to_the_farthest_rows():
    y, window = generate_series(50)[1], Window(5, kernel="epanechnikov")
    exact = fit_windows(build_runs(np.arange(50), y), 2, window, range(1), None)
    rounded = fit_windows(build_runs(np.arange(50) * 0.1, y), 2, window, range(1), None)
    assert_array_equal(rounded.status, exact.status)
    assert_allclose(rounded.value, exact.value, atol=1e-13)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("rows", "min_ratio"), [(15, 0.8), (100, 0.98)])
def test_dof_is_close_to_satterthwaite(kernel, rows, min_ratio):
    runs, window = build_runs(*generate_series(200)), Window(rows, kernel=kernel)
    dof = fit_windows(runs, 1, window, range(1), None).dof[::40, 0]
    ratios = dof / [fit_reference(runs, 1, window, row).dof for row in range(0, 200, 40)]
    assert min_ratio < ratios.min() <= ratios.max() <= 1


@pytest.mark.parametrize("kernel", [*KERNELS, "uniform"])
def test_leverage_is_the_response_to_a_unit_impulse(kernel):
    x, _ = generate_series(40)
    weights, window = np.random.default_rng(0).lognormal(size=40), Window(11, kernel=kernel)
    runs = build_runs(np.round(x, 2), np.eye(40), weights=weights, sigma=1.0)
    value, leverage = fit_with_leverages(runs, 2, window, None)
    assert_allclose(leverage[:, 0], value.diagonal(), rtol=1e-9)


@pytest.mark.parametrize("fit", FIT_FUNCTIONS)
@pytest.mark.parametrize("rows", [12, 300])
def test_missing_rows_and_tie_order_do_not_change_results(fit, rows):
    rng, (x, y) = np.random.default_rng(0), generate_series(800)
    x, y[::50] = np.round(x, 3), 30
    window = Window(rows, kernel="tricube")
    expected = fit(build_runs(x, y), 1, window, range(2), None)
    all_x, all_y = np.r_[x, x[::7], rng.uniform(-1, 2, 85)], np.r_[y, np.full(200, np.nan)]
    order = np.lexsort([rng.random(1000), all_x])
    actual = fit(build_runs(all_x[order], all_y[order]), 1, window, range(2), None)
    indices = order.argsort()
    assert_same_states(actual, expected, indices[:800])
    assert_same_states(actual, expected, indices[800:915], slice(None, None, 7))


@pytest.mark.parametrize("fit", FIT_FUNCTIONS)
def test_results_do_not_depend_on_threads_or_other_groups(fit):
    (x, y), window = generate_series(20_000), Window(kernel="tricube", fraction=0.1)
    expected = fit(build_runs(x, y), 1, window, range(1), 1)
    runs = build_runs(np.r_[x[:1003], x], np.r_[y[:1003] * 1e9, y], bounds=[0, 1003, 21_003])
    assert_same_states(fit(runs, 1, window, range(1), 2), expected, slice(1003, None))


@pytest.mark.parametrize("kernel", [*KERNELS, "uniform"])
@pytest.mark.parametrize("extent", [{"rows": 61}, {"fraction": 0.1}, {"span": 0.1}])
def test_bisquare_rejects_spikes_in_their_original_rows(kernel, extent):
    x, y = generate_series(600)
    x, y = np.round(x, 2), np.stack([y, y], 1)
    is_spike = np.random.default_rng(1).random(y.shape) < 0.03
    y[is_spike], y[5::40, 1] = 1e36, np.nan
    states = fit_robust_windows(build_runs(x, y), 1, Window(kernel=kernel, **extent), range(1), 1)
    assert_array_equal(states.is_rejected, y == 1e36)
    assert abs(states.value[..., 0] - np.sin(6 * x)[:, None]).max() < 0.15


@pytest.mark.parametrize("fit", FIT_FUNCTIONS)
@pytest.mark.parametrize("is_trailing", [False, True])
def test_uniform_fraction_counts_the_valid_rows_of_each_series(fit, is_trailing):
    x, y = generate_series(160)
    x, y, bounds = np.round(x, 2), np.stack([y, y], 1), [0, 100, 160]
    y[::2, 1] = np.nan
    window = Window(trailing=is_trailing, fraction=0.29)
    states = fit(build_runs(x, y, bounds=bounds), 1, window, range(1), None)
    assert states.settings.window.tolist() == [[29, 14], [17, 8]]
    for (run, column), count in np.ndenumerate(states.settings.window):
        rows = np.arange(*bounds[run : run + 2])
        rows = rows[~np.isnan(y[rows, column])]
        fixed = Window(int(count), trailing=is_trailing)
        expected = fit(build_runs(x[rows], y[rows, column]), 1, fixed, range(1), None)
        assert_allclose(states.value[rows, column], expected.value[:, 0], atol=1e-11)
        assert_allclose(states.stderr[rows, column], expected.stderr[:, 0], atol=1e-11)


@pytest.mark.parametrize("kernel", ["tricube", "uniform"])
def test_row_counts_give_each_series_its_own_window(kernel):
    x, y = generate_series(100)
    runs, counts = build_runs(x, np.stack([y, y], 1), bounds=[0, 60, 100]), [[9, 20], [30, 500]]
    runs.y[::9, 1] = np.nan
    states = fit_windows(runs, 1, Window(kernel=kernel), range(1), 1, row_counts=np.array(counts))
    for (run, column), count in np.ndenumerate(counts):
        expected = fit_windows(runs, 1, Window(int(count), kernel=kernel), range(1), 1)
        cells = slice(*runs.bounds[run : run + 2]), column
        assert_allclose(states.value[cells], expected.value[cells], atol=1e-11)


@pytest.mark.parametrize("fit", FIT_FUNCTIONS)
@pytest.mark.parametrize("kernel", ["tricube", "uniform"])
@pytest.mark.parametrize("row_count", [0, 5])
def test_series_without_measurements_have_a_status(fit, kernel, row_count):
    runs = build_runs(np.arange(5.0), np.full(5, np.nan), unit=Fraction(1, 3))
    runs = runs._replace(x=runs.x[:row_count], y=runs.y[:row_count], bounds=np.r_[0, 0, row_count])
    states = fit(runs, 1, Window(kernel=kernel, fraction=0.5), range(1), None)
    assert states.status.tolist() == [[WindowStatus.TOO_FEW_POINTS]] * row_count
