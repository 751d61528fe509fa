"""Noise-free polynomial data give that polynomial, and zero coefficients are exactly 0."""

import numpy as np
import pytest
from oracle import assert_meets_bounds
from synthetic import create_rng, generate_noise_options

import polylsq as pls


@pytest.mark.parametrize("offset", [0, 2000, 1_800_000_000, 10**12])
@pytest.mark.parametrize(
    ("true_degree", "degree"), [(0, 0), (0, 4), (1, 1), (1, 6), (2, 3), (3, 12), (5, 5), (4, 30)]
)
@pytest.mark.parametrize("kind", ["plain", "weights"])
def test_polynomial_is_recovered_and_zero_padded(offset, true_degree, degree, kind):
    rng = create_rng(offset, true_degree, degree)
    k = rng.choice(np.arange(-100, 101), 120, replace=False)
    x, y = float(offset) + k, np.polyval(rng.integers(1, 9, true_degree + 1), k) / 8
    options = generate_noise_options(rng, kind, 120)
    fit = pls.fit(x, y, degree, **options)
    exact = assert_meets_bounds(fit, x, y, degree, **options)
    assert exact.count_ulps(fit.coef).max() <= 1
    true_degree_fit = pls.fit(x, y, true_degree, **options)
    assert fit.coef.tolist() == true_degree_fit.coef.tolist() + [0] * (degree - true_degree)


@pytest.mark.parametrize(
    "coef", [[0, 3], [0, 0, 1], [5, 0, -2], [0, 1, 0, -7], [1, 0, 0, 0, 0, 0.5]], ids=str
)
@pytest.mark.parametrize("start", [-9, 1, 300])
@pytest.mark.parametrize("extra_degrees", [0, 3])
def test_absent_terms_are_zero(coef, start, extra_degrees):
    x = start + np.arange(23.0)
    y = np.polynomial.polynomial.polyval(x, coef)
    degree = len(coef) - 1 + extra_degrees
    fit = pls.fit(x, y, degree)
    assert_meets_bounds(fit, x, y, degree)
    assert fit.coef.tolist() == coef + [0] * extra_degrees


def test_unrepresentable_coefficients_give_zero_ssr():
    k = np.arange(1.0, 40)
    x, y = 3 * k, k * (k + 7)
    fit = pls.fit(x, y, 4)
    assert_meets_bounds(fit, x, y, 4)
    assert fit.ssr == 0


@pytest.mark.parametrize("sign", [1, -1], ids=["even", "odd"])
@pytest.mark.parametrize("degree", [1, 2, 7, 14])
def test_symmetric_data_have_zero_terms_of_opposite_parity(sign, degree):
    rng = create_rng(sign, degree)
    half_x, half_y = rng.uniform(0, 5, 40), rng.normal(size=40)
    x, y = np.r_[half_x, -half_x], np.r_[half_y, sign * half_y]
    fit = pls.fit(x, y, degree)
    assert_meets_bounds(fit, x, y, degree)
    assert not fit.coef[(sign + 1) // 2 :: 2].any()


def test_cancelling_noise_gives_exact_line():
    x = np.repeat(1e9 + np.arange(15.0), 2)
    y = 3 * (x - 1e9) + np.tile([0.25, -0.25], 15)
    fit = pls.fit(x, y, 4)
    assert_meets_bounds(fit, x, y, 4)
    assert fit.coef.tolist() == [-3e9, 3, 0, 0, 0]


@pytest.mark.parametrize("level", [0, 0.1, -1e150, 1e-150])
@pytest.mark.parametrize("kind", ["plain", "weights", "sigmas"])
def test_constant_y_gives_exact_constant(level, kind):
    rng = create_rng(level, kind)
    x, y = rng.uniform(5, 6, 30), np.full(30, float(level))
    options = generate_noise_options(rng, kind, 30)
    fit = pls.fit(x, y, 3, **options)
    assert_meets_bounds(fit, x, y, 3, **options)
    assert fit.coef.tolist() == [level, 0, 0, 0]


def test_single_distinct_x_fits_degree_0():
    x, y = np.full(9, 4.2), create_rng("mean").normal(size=9)
    assert_meets_bounds(pls.fit(x, y, 0), x, y, 0)
