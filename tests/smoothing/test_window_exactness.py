"""Each window's results match the exact fit of its rows. The data are synthetic."""

from fractions import Fraction

import numpy as np
import pytest
from window_reference import assert_exact, build_runs

from polylsq._core.sequences import Window, WindowStatus
from polylsq._regression.ordering import TASK_ROWS
from polylsq._smoothing.windows import fit_windows

STEP_GENERATORS = {
    "even": lambda rng, n: np.ones(n),
    "uneven": lambda rng, n: rng.exponential(size=n),
    "repeated": lambda rng, n: rng.integers(0, 3, n) * 1.0,
    "long gaps": lambda rng, n: np.where(rng.random(n) < 0.04, 1e6, 1) * rng.uniform(0.5, 1.5, n),
    "clustered": lambda rng, n: np.exp(3 * rng.normal(size=n)),
}


def generate_case(rng, steps, degree):
    """Return random runs, a window and a lead time, with occasional offsets, spikes and NaNs."""
    rows = degree + 1 + int(rng.choice([0, 1, 2, 8, 30, 100]))
    n = int(rows * rng.uniform(0.8, 5)) + 5
    x, step = np.cumsum(STEP_GENERATORS[steps](rng, n)), 1
    noise = 10.0 ** rng.choice([0, -1, -2, -3, -4, -6, -9, -12])
    y = np.sin(5 * x / x[-1]) + noise * rng.normal(size=n) + rng.choice([0, 0, 1e9])
    if rng.random() < 0.3:
        x, step = (x * 1e6).astype(np.int64) + 1_700_000_000 * 10**9, 10**6
    elif rng.random() < 0.3:
        x += 1.7e9
    y[rng.random(n) < rng.choice([0, 0, 0.03])] = 1e37
    y[rng.random(n) < rng.choice([0, 0, 0.05, 0.6])] = np.nan
    weights = [None, None, rng.integers(0, 4, n), 10.0 ** rng.integers(-12, 12, n)][rng.integers(4)]
    sigma = noise if weights is None and rng.random() < 0.4 else None
    size = {"rows": rows} if rng.random() < 0.6 else {"span": 1.03125 * rows * step}
    bounds = [0, n] if rng.random() < 0.7 else [0, n // 3, n]
    runs = build_runs(x, y, weights=weights, sigma=sigma, bounds=bounds, unit=step)
    return runs, Window(**size, trailing=rng.random() < 0.5), rng.choice([0, 0, 2.5]) * step


@pytest.mark.parametrize("steps", STEP_GENERATORS)
@pytest.mark.parametrize("degree", [0, 1, 2, 3, 4, 6, 12, 20])
def test_random_windows_match_exact_fit(steps, degree):
    for seed in range(8 if degree < 12 else 2):
        rng = np.random.default_rng([seed, degree, len(steps)])
        runs, window, ahead = generate_case(rng, steps, degree)
        rows = rng.integers(0, len(runs.x), 12 if degree < 12 else 2)
        assert_exact(runs, degree, window, rows=rows, ahead=ahead)


@pytest.mark.parametrize("noise", [1, 1e-3, 1e-5, 1e-9])
@pytest.mark.parametrize("size", [{"rows": 12}, {"rows": 700}, {"span": 40.0}])
def test_long_runs_across_tasks(noise, size):
    rng = np.random.default_rng(1)
    n = 2 * TASK_ROWS + 100
    x = 1.7e9 + np.cumsum(rng.uniform(0.5, 1.5, n))
    runs = build_runs(x, np.sin(x / 900) + noise * rng.normal(size=n))
    window = Window(**size, trailing=noise == 1e-3)
    rows = [0, 5, TASK_ROWS - 1, TASK_ROWS, 50_000, n - 1]
    states, _ = assert_exact(runs, 2, window, rows=rows)
    for threads in (1, 3):
        repeated = fit_windows(runs, 2, window, range(3), threads)
        assert all(
            a.tobytes() == b.tobytes() for a, b in zip(states[:4], repeated[:4], strict=True)
        )


@pytest.mark.parametrize("trailing", [False, True])
@pytest.mark.parametrize("size", [{"rows": 6}, {"rows": 10**30}, {"span": 4}, {"span": 10**30}])
def test_short_runs_and_columns_are_independent(size, trailing):
    rng = np.random.default_rng(2)
    lengths = [1, 9, 0, 3, 17, 2, 8]
    x = np.concatenate([np.sort(rng.integers(0, 12, n)) for n in lengths])
    y, weights = rng.normal(size=(len(x), 3)), rng.choice([0, 1, 2, np.nan, 3], (len(x), 3))
    y[5, 1] = np.nan
    for w in (None, weights, weights[:, :1]):
        runs = build_runs(x, y, weights=w, bounds=np.cumsum([0, *lengths]))
        assert_exact(runs, 1, Window(**size, trailing=trailing))


@pytest.mark.parametrize("degree", [2, 5])
@pytest.mark.parametrize(
    ("x_scale", "y_scale", "w_scale"),
    [
        (1e-150, 1, 1),
        (1e150, 1, 1),
        (1, 1e-300, 1e-60),
        (1, 1e300, 1),
        (1, 1, 1e-300),
        (1, 1, 1e300),
    ],
)
def test_extreme_scales(x_scale, y_scale, w_scale, degree):
    rng = np.random.default_rng(3)
    x, y, w = np.cumsum(rng.uniform(0.5, 1.5, 40)), rng.normal(size=40), rng.uniform(1, 2, 40)
    unscaled = fit_windows(build_runs(x, y, weights=w), degree, Window(11), range(2), 1)
    runs = build_runs(x * x_scale, y * y_scale, weights=w * w_scale)
    scaled = fit_windows(runs, degree, Window(11), range(2), 1)
    inverse_scale = np.array([1, x_scale]) / y_scale
    np.testing.assert_allclose(scaled.value * inverse_scale, unscaled.value, atol=1e-11)
    np.testing.assert_allclose(scaled.stderr * inverse_scale, unscaled.stderr, rtol=1e-10)


def test_integers_that_span_more_than_int64():
    x = np.array([-9, -8, -5, -1, 2, 6, 8, 9]) * 10**18 + np.arange(8)
    runs = build_runs(x, [1, 4, 2, 8, 5, 7, 3, 9], unit=Fraction(10**18, 3))
    for window in (Window(5), Window(span=15 * 10**18), Window(span=12 * 10**18, trailing=True)):
        assert_exact(runs, 2, window)


def test_signed_zeros_count_as_one_x():
    states, _ = assert_exact(build_runs([-0.0, 0.0, -0.0, 1.0], [1, 2, 3, 4]), 2, Window(4))
    assert (states.status == WindowStatus.TOO_FEW_DISTINCT_X).all()


def test_ill_conditioned_window_is_flagged():
    x = np.r_[np.arange(8) * 1e-100, 1.0]
    states = fit_windows(build_runs(x, np.arange(9.0) % 3), 4, Window(9), range(1), 1)
    assert (states.status == WindowStatus.ILL_CONDITIONED).all()
    assert np.isnan(states.value).all()


def test_empty_input_gives_empty_result():
    runs = build_runs([0.0], [0.0])._replace(
        x=np.empty(0), y=np.empty((0, 2)), bounds=np.zeros(2, int)
    )
    assert fit_windows(runs, 2, Window(5), range(3), None).value.shape == (0, 2, 3)


@pytest.mark.parametrize("window", [Window(9), Window(30, trailing=True), Window(span=3)])
def test_distinct_x_are_counted_through_ties_and_gaps(window):
    rng = np.random.default_rng(4)
    x = np.cumsum(rng.random(400) < 0.12) * 1.0
    y = np.where(rng.random((400, 2)) < [0.3, 0.8], np.nan, rng.normal(size=(400, 2)))
    states, _ = assert_exact(
        build_runs(x, y, bounds=[0, 150, 400]), 2, window, derivatives=range(1)
    )
    assert {WindowStatus.OK, WindowStatus.TOO_FEW_DISTINCT_X} <= set(states.status.ravel())
