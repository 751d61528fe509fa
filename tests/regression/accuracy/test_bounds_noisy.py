"""The accuracy bounds on synthetic problems: offsets, degrees, layouts, weights and sizes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ExactFit, assert_meets_bounds
from synthetic import create_rng, generate_noise_options, generate_x, generate_y

import polylsq as pls

WEIGHTING_KINDS = ["weights", "unequal weights", "one sigma", "sigmas", "1/x", "1/x^2"]


def assert_fit_is_accurate(x, y, degree, **options):
    fit = pls.fit(x, y, degree, **options)
    exact = assert_meets_bounds(fit, x, y, degree, **options)
    if exact.K < 1e6:
        assert exact.count_ulps(fit.coef).max() <= 1


@pytest.mark.parametrize("degree", range(31))
def test_degrees_up_to_30_meet_bounds(degree):
    rng = create_rng(degree)
    x = rng.choice([0, -3, 2000, 1.7e9]) + 7 * generate_x(rng, "uniform", 40 + 8 * degree)
    assert_fit_is_accurate(x, generate_y(rng, x, degree), degree)


@pytest.mark.parametrize(("degree", "offset"), [(40, 10**6), (60, 0), (100, 0)])
def test_high_degrees_meet_bounds(degree, offset):
    rng = create_rng(degree)
    # Integer x keeps the oracle fast.
    x = offset + np.round(4096 * generate_x(rng, "chebyshev", 3 * degree)) - 2048
    assert_fit_is_accurate(x, generate_y(rng, x, degree), degree)


@pytest.mark.parametrize("offset", [-0.5, 0, 1e3, -1e6, 1.7e9, 1e12, -1e12])
@pytest.mark.parametrize("degree", [1, 2, 5, 12, 20])
def test_offset_x_meets_bounds(offset, degree):
    rng = create_rng(offset, degree)
    x = offset + generate_x(rng, "uniform", 150)
    assert_fit_is_accurate(x, generate_y(rng, x, degree), degree)


@pytest.mark.parametrize("y_offset", [1, -1e3, 1e6, 1e9, 1e12, -1e15])
@pytest.mark.parametrize("kind", ["plain", "weights"])
def test_offset_y_meets_bounds(y_offset, kind):
    rng = create_rng(y_offset, kind)
    x = 10 * generate_x(rng, "uniform", 80)
    y = y_offset + generate_y(rng, x, 3, noise=0.5)
    assert_fit_is_accurate(x, y, 3, **generate_noise_options(rng, kind, 80))


@pytest.mark.parametrize("layout", ["even", "log", "clustered", "tied"])
@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("degree", [1, 4, 9, 16])
def test_x_layouts_meet_bounds(layout, offset, degree):
    rng = create_rng(layout, offset, degree)
    x = offset + 100 * generate_x(rng, layout, 120)
    assert_fit_is_accurate(x, generate_y(rng, x, degree), degree)


@pytest.mark.parametrize("kind", WEIGHTING_KINDS)
@pytest.mark.parametrize(("layout", "offset"), [("uniform", 0.1), ("log", 0), ("even", 1e12)])
@pytest.mark.parametrize("degree", [0, 1, 3, 8])
def test_weights_and_sigma_meet_bounds(kind, layout, offset, degree):
    rng = create_rng(kind, layout, degree)
    x = offset + 30 * generate_x(rng, layout, 60)
    y = generate_y(rng, x, degree)
    assert_fit_is_accurate(x, y, degree, **generate_noise_options(rng, kind, 60))


@pytest.mark.parametrize("kind", ["weights", "sigmas"])
def test_weighted_degree_30_meets_bounds(kind):
    rng = create_rng(kind)
    x = 1e12 + 500 * generate_x(rng, "uniform", 300)
    assert_fit_is_accurate(x, generate_y(rng, x, 30), 30, **generate_noise_options(rng, kind, 300))


def test_distinct_sigma_per_row_meets_bounds():
    rng = create_rng("sigma")
    x = 1e4 + generate_x(rng, "uniform", 200)
    assert_fit_is_accurate(x, generate_y(rng, x, 4), 4, sigma=10 ** rng.uniform(-2, 1, 200))


@pytest.mark.parametrize("noise", [0, 1e-14, 1e-11, 1e-8, 1e-5, 1e6])
@pytest.mark.parametrize(("true_degree", "degree"), [(1, 1), (2, 3), (4, 9), (15, 15)])
@pytest.mark.parametrize(("offset", "kind"), [(0, "plain"), (1, "1/x"), (1e12, "weights")])
def test_noise_down_to_rounding_level_meets_bounds(noise, true_degree, degree, offset, kind):
    rng = create_rng(noise, degree, offset)
    x = offset + 3 * generate_x(rng, "uniform", 70)
    y = generate_y(rng, x, true_degree, noise)
    options = generate_noise_options(rng, kind, 70)
    assert_meets_bounds(pls.fit(x, y, degree, **options), x, y, degree, **options)


@pytest.mark.parametrize("dof", [0, 1, 2])
@pytest.mark.parametrize("degree", [0, 1, 2, 5, 12])
@pytest.mark.parametrize("kind", ["plain", "weights", "one sigma"])
def test_minimal_row_count_meets_bounds(dof, degree, kind):
    rng = create_rng(dof, degree, kind)
    n = degree + 1 + dof
    x = 50 + generate_x(rng, "even", n) + rng.uniform(0, 0.01, n)
    assert_fit_is_accurate(x, rng.normal(size=n), degree, **generate_noise_options(rng, kind, n))


@pytest.mark.parametrize("n", [*range(4, 20), 31, 33, 255, 256, 257, 1023, 1025, 4097, 8193])
def test_row_counts_near_vector_and_block_lengths_meet_bounds(n):
    rng = create_rng(n)
    x = 1e6 + generate_x(rng, "uniform", n)
    assert_fit_is_accurate(x, generate_y(rng, x, 2), 2)


@pytest.mark.parametrize(
    ("n", "order", "degree", "kind", "noise"),
    [
        (40_001, "sorted", 5, "plain", 0.1),
        (41_234, "shuffled", 2, "weights", 0.1),
        (50_000, "reversed", 3, "sigmas", 0.1),
        (65_537, "sorted", 2, "plain", 0),
    ],
)
def test_large_inputs_meet_bounds(n, order, degree, kind, noise):
    rng = create_rng(n)
    x = 1.7e9 + 1e5 * generate_x(rng, "uniform", n)
    x = {"shuffled": x, "sorted": np.sort(x), "reversed": np.sort(x)[::-1]}[order]
    y = generate_y(rng, x, degree, noise)
    options = generate_noise_options(rng, kind, n)
    fit = pls.fit(x, y, degree, **options)
    exact = assert_meets_bounds(fit, x, y, degree, **options)
    assert exact.count_ulps(fit.coef).max() <= 1


def test_tied_x_runs_with_different_y_scales_meet_bounds():
    rng = create_rng("runs")
    x = np.repeat([3.1, -2.7, 0.4, 9.9], [20_000, 17_000, 5_000, 3])
    y = np.repeat([1e-9, 1e6, -3.0, 0.0], [20_000, 17_000, 5_000, 3]) * rng.normal(1, 0.1, len(x))
    assert_fit_is_accurate(x, y, 2)


def test_missing_and_zero_weight_rows_are_ignored():
    rng = create_rng("missing")
    x = 1e9 + generate_x(rng, "uniform", 700)
    y = generate_y(rng, x, 4)
    weights = rng.uniform(1, 2, 700)
    x[:9], y[:9] = 1e30, np.nan
    x[300:309], y[300:309] = np.nan, -1e30
    x[-9:], y[-9:], weights[-9:] = -1e30, 1e30, 0
    assert_fit_is_accurate(x, y, 4, weights=weights)


@pytest.mark.parametrize("derivative", [0, 1, 2, 5, 6])
@pytest.mark.parametrize(("offset", "kind"), [(0, "plain"), (1e12, "weights"), (2000, "sigmas")])
def test_derivatives_and_stderr_match_oracle(derivative, offset, kind):
    rng = create_rng(offset, kind)
    x = offset + 20 * generate_x(rng, "uniform", 90)
    y = generate_y(rng, x, 5)
    options = generate_noise_options(rng, kind, 90)
    fit, exact = pls.fit(x, y, 5, **options), ExactFit(x, y, 5, **options)
    for points in (np.linspace(1, 19, 13), np.array([-30, -5, 25, 60])):
        at = offset + points
        actual, expected = fit.predict(at, derivative=derivative), exact.value(at, derivative)
        assert_allclose(actual.value, expected, rtol=0, atol=1e-13 * np.abs(expected).max())
        assert_allclose(actual.stderr, np.sqrt(exact.variance(at, derivative)), rtol=1e-13)
