"""Window fits against published tables, worked examples and common failure cases."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from window_reference import build_runs

import polylsq as pls
from polylsq._core.options import NoiseSpec
from polylsq._core.sequences import Window
from polylsq._smoothing.windows import fit_windows


def compute_window_values(x, y, degree, window, derivative=0):
    derivatives = range(derivative, derivative + 1)
    return fit_windows(build_runs(x, y), degree, window, derivatives, None).value[:, :, 0].squeeze()


@pytest.mark.parametrize("name", ["savgol_smoothing", "savgol_derivatives"])
def test_savitzky_golay_tables(reference_data, name):
    for table in json.loads((reference_data / "published.json").read_text())[name]["published"]:
        size = table["window"]
        for degree in table["degrees"]:
            actual = compute_window_values(
                np.arange(size), np.eye(size), degree, Window(size), table["derivative"]
            )
            assert_allclose(actual[size // 2] * table["norm"], table["weights"], atol=1e-9)


def test_large_window():
    x = np.arange(201)
    assert_array_equal(compute_window_values(x, np.full(201, 5), 8, Window(201)), 5)
    assert compute_window_values(x, x == 100, 8, Window(201))[100] == pytest.approx(
        0.0301413635832673, 1e-14
    )


def test_even_window_is_not_shifted():
    x = np.arange(20)
    assert_array_equal(compute_window_values(x, 10 * x, 2, Window(6)), 10 * x)
    assert_array_equal(compute_window_values(x, x, 0, Window(2))[1:], x[1:] - 0.5)


def test_missing_value_is_interpolated():
    x = np.arange(15)
    assert_array_equal(compute_window_values(x, np.where(x == 7, np.nan, x**2), 2, Window(5)), x**2)


def test_uneven_steps():
    x = np.array([0, 1, 2, 3, 7, 8, 9, 10, 11])
    assert_array_equal(compute_window_values(x, 2 * x, 2, Window(5), 1), 2)
    assert_array_equal(compute_window_values(x, 2 * x, 2, Window(5), 2), 0)


@pytest.mark.parametrize("spike", [9.96921e36, 1e308])
def test_spike_has_no_effect_after_leaving_window(spike):
    x = np.arange(60)
    y = np.where(x == 5, spike, 1 + x / 4)
    assert_array_equal(compute_window_values(x, y, 1, Window(8, trailing=True), 1)[13:], 0.25)


def test_time_span():
    days = np.array([0, 1, 2, 5, 6])
    slopes = compute_window_values(days, 3 * days, 1, Window(span=7, trailing=True), 1)
    assert_array_equal(slopes, [np.nan, 3, 3, 3, 3])


def test_weighted_trailing_window_matches_worked_example():
    runs = build_runs([0, 1, 3, 4, 7], [1, 3, 4, 8, 12], weights=[1, 1, 2, 1, 4])
    options = 2, Window(4, trailing=True), range(3), None
    known = fit_windows(runs._replace(noise=NoiseSpec("sigmas")), *options)
    variances = np.array([0.2494252874, 0.2931992337, 0.04176245211])
    assert_allclose(known.value[-1, 0], [12.05057471, 2.203448276, 0.2091954023], 1e-8)
    assert_allclose(known.stderr[-1, 0] ** 2, variances, 1e-8)
    estimated = fit_windows(runs, *options)
    assert_allclose(estimated.stderr[-1, 0] ** 2, 4.450574713 * variances, 1e-8)
    assert estimated.dof[-1, 0] == 1


def test_optimal_fraction_one_step_ahead():
    t = np.arange(1, 6)
    runs = build_runs(t, np.eye(5), sigma=1)
    states = fit_windows(runs, 2, Window(5, trailing=True), range(1), None, ahead=1, bound=0.5)
    assert_allclose(states.value[-1, :, 0] * 15, [1, -5, -4, 4, 19])
    assert_allclose(states.stderr[-1] ** 2, 419 / 225)
    assert_allclose(states.bias[-1], 14 / 15)


@pytest.mark.parametrize("noise", [1, 1e-8])
@pytest.mark.parametrize("degree", [0, 2, 5])
@pytest.mark.parametrize("kind", ["shares", "bound", "both"])
def test_fractions_agree_with_the_batch_fit(degree, noise, kind):
    rng = np.random.default_rng(degree)
    x = np.cumsum(rng.uniform(0.5, 1.5, 40))
    y = 7 + x / 3 + noise * rng.normal(size=40)
    options = {
        "shares": {"fractions": tuple(rng.uniform(0, 1, degree + 1))},
        "bound": {"bound": 0.1 * noise},
        "both": {"fractions": (*[1.0] * degree, 0.4), "bound": 0.1 * noise},
    }[kind]
    runs = build_runs(x, y, sigma=noise, unit=2)
    states = fit_windows(runs, degree, Window(15), range(degree + 1), None, **options)
    batch = pls.fit(x[13:28], y[13:28], degree, sigma=noise, unit=2, **options)
    for derivative in range(degree + 1):
        expected = batch.predict(x[20], derivative)
        assert_allclose(
            states.value[20, 0, derivative], expected.value, 1e-14, 1e-9 * expected.stderr
        )
        assert_allclose(states.stderr[20, 0, derivative], expected.stderr, 1e-9)
        if "bound" in options:
            assert_allclose(states.bias[20, 0, derivative], expected.bias, 1e-9)


@pytest.mark.parametrize("window", [Window(7), Window(span=12.0, trailing=True)])
def test_simulated_coverage(window):
    rng = np.random.default_rng(5)
    x, weights = np.cumsum(rng.uniform(0.5, 1.5, 20)), rng.uniform(0.2, 5, (20, 1))
    y = (x**2)[:, None] + rng.normal(size=(20, 20_000)) / np.sqrt(weights)
    states = fit_windows(build_runs(x, y, weights=weights), 2, window, range(3), None)
    for row in (10, 19):
        errors = abs(states.value[row] - [x[row] ** 2, 2 * x[row], 2]) / states.stderr[row]
        covered = errors < stats.t.ppf(0.975, states.dof[row, 0])
        assert_allclose(covered.mean(axis=0), 0.95, atol=0.006)  # four standard deviations
