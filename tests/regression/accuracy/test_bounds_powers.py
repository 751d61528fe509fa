"""The accuracy bounds for fits to a subset of the powers of x."""

import numpy as np
import pytest
from oracle import ExactFit, assert_meets_bounds
from synthetic import create_rng, generate_noise_options, generate_x, generate_y

import polylsq as pls

POWERS = [[0], [1], [3], [1, 2], [0, 2], [1, 3, 5], [0, 1, 2, 3], [0, 2, 4, 6, 8], [0, 1, 12]]


@pytest.mark.parametrize("powers", POWERS, ids=str)
@pytest.mark.parametrize("offset", [-4, 0, 2000, 1e9])
@pytest.mark.parametrize("kind", ["plain", "weights", "sigmas"])
def test_selected_powers_meet_bounds(powers, offset, kind):
    rng = create_rng(powers, offset, kind)
    x = offset + 10 * generate_x(rng, "uniform", 50)
    y = 5 + generate_y(rng, x, 3)
    options = {"powers": powers, **generate_noise_options(rng, kind, 50)}
    fit = pls.fit(x, y, **options)
    exact = assert_meets_bounds(fit, x, y, **options)
    assert exact.count_ulps(fit.coef).max() <= 1


@pytest.mark.parametrize("powers", [[1], [0, 2], [1, 3]], ids=str)
def test_powers_apply_after_origin_and_unit(powers):
    rng = create_rng(powers)
    x = 2000 + 20 * generate_x(rng, "uniform", 40)
    y = generate_y(rng, x, 3)
    options = {"powers": powers, "origin": 2005.3, "unit": 0.7}
    assert_meets_bounds(pls.fit(x, y, **options), x, y, **options)


@pytest.mark.parametrize("powers", [[1, 3], [1, 3, 5], [0, 1, 3, 4]], ids=str)
def test_exact_data_give_exact_coefficients(powers):
    x = np.arange(1.0, 30)
    y = 2 * x - x**3 / 4
    fit = pls.fit(x, y, powers=powers)
    assert_meets_bounds(fit, x, y, powers=powers)
    assert fit.coef.tolist() == [0, 2, 0, -0.25] + [0] * (powers[-1] - 3)


@pytest.mark.parametrize(("x", "powers"), [([2.0, 2, 2], [1]), ([1.0, 2, 1, 2], [0, 5])], ids=str)
def test_required_distinct_x_equals_term_count(x, powers):
    y = create_rng(powers).normal(size=len(x))
    assert_meets_bounds(pls.fit(x, y, powers=powers), x, y, powers=powers)


@pytest.mark.parametrize(("x", "powers"), [([-1.0, 1, -1, 1], [0, 2]), ([0.0, 0, 0], [1])], ids=str)
def test_collinear_powers_raise(x, powers):
    with pytest.raises(pls.DataError):
        pls.fit(x, np.arange(len(x)), powers=powers)


@pytest.mark.parametrize("powers", [[1], [3, 4], [9, 12]], ids=str)
@pytest.mark.parametrize("x_min", [0, 1e-3])
def test_stderr_near_origin_is_accurate_to_27_digits_of_maximum(powers, x_min):
    x, y = np.linspace(x_min, 10, 15), create_rng(powers).normal(size=15)
    stderr = pls.fit(x, y, powers=powers).predict(x).stderr
    exact = np.sqrt(ExactFit(x, y, powers=powers).variance(x))
    np.testing.assert_allclose(stderr, exact, rtol=1e-13, atol=1e-27 * exact.max())
    assert x_min or stderr[0] == 0


@pytest.mark.parametrize("powers", [[1, 2], [1, 2, 3, 4]], ids=str)
def test_offset_constant_data_without_intercept_raise(powers):
    with pytest.raises(pls.DataError, match="use fewer or other powers"):
        pls.fit(1e9 + np.arange(10.0), np.ones(10), powers=powers)


def test_odd_powers_on_constant_symmetric_data_give_zero():
    fit = pls.fit(np.arange(8.0) - 3.5, np.full(8, 3.0), powers=[1, 3])
    assert fit.coef.tolist() == [0, 0, 0, 0]
    assert fit.ssr == 72
