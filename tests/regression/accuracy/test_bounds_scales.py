"""The accuracy bounds at extreme magnitudes, and with `origin` and `unit`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_meets_bounds
from synthetic import create_rng, generate_noise_options, generate_x, generate_y

import polylsq as pls


@pytest.mark.parametrize("x_scale", [1e-150, 1, 1e150])
@pytest.mark.parametrize("y_scale", [1e-150, 1, 1e150])
@pytest.mark.parametrize("degree", [1, 2, 4])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_extreme_x_and_y_scales_meet_bounds(x_scale, y_scale, degree, noise):
    rng = create_rng(x_scale, y_scale, degree)
    x = x_scale * (1 + generate_x(rng, "uniform", 40))
    y = y_scale * generate_y(rng, x, degree, noise)
    assert_meets_bounds(pls.fit(x, y, degree), x, y, degree)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
@pytest.mark.parametrize("kind", ["weights", "one sigma", "sigmas"])
@pytest.mark.parametrize("scale_y", [False, True])
def test_extreme_weight_and_sigma_scales_meet_bounds(scale, kind, scale_y):
    rng = create_rng(scale, kind)
    x = generate_x(rng, "uniform", 40)
    y = generate_y(rng, x, 2) * (scale if scale_y else 1)
    options = {name: scale * value for name, value in generate_noise_options(rng, kind, 40).items()}
    assert_meets_bounds(pls.fit(x, y, 2, **options), x, y, 2, **options)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
@pytest.mark.parametrize("rule", ["1/x", "1/x^2"])
def test_weight_rules_at_extreme_x_meet_bounds(scale, rule):
    rng = create_rng(scale, rule)
    x = scale * (0.1 + generate_x(rng, "uniform", 30))
    y = generate_y(rng, x, 1)
    assert_meets_bounds(pls.fit(x, y, 1, weights=rule), x, y, 1, weights=rule)


@pytest.mark.parametrize(("degree", "attribute"), [(14, "cov"), (30, "coef")])
def test_overflow_gives_infinity_and_curve_stays_accurate(degree, attribute):
    rng = create_rng(degree)
    x = 1e12 + generate_x(rng, "chebyshev", 200)
    y = generate_y(rng, x, degree)
    fit = pls.fit(x, y, degree)
    assert_meets_bounds(fit, x, y, degree)
    assert np.isinf(getattr(fit, attribute)).any()


@pytest.mark.parametrize(
    ("offset", "origin", "unit"),
    [
        (2000, 2010, 1),
        (2000, 0, 10),
        (0, 0.1, 0.3),
        (0, -1e12, 7),
        (1.7e9, 1.7e9, 86400),
        (1e12, 1e12 + 3.3, 1e-3),
    ],
)
@pytest.mark.parametrize("degree", [1, 6])
@pytest.mark.parametrize("kind", ["plain", "sigmas", "1/x"])
def test_origin_and_unit_meet_bounds(offset, origin, unit, degree, kind):
    rng = create_rng(offset, origin, degree)
    x = offset + 20 * generate_x(rng, "uniform", 50)
    y = generate_y(rng, x, degree)
    options = {"origin": origin, "unit": unit, **generate_noise_options(rng, kind, 50)}
    fit = pls.fit(x, y, degree, **options)
    exact = assert_meets_bounds(fit, x, y, degree, **options)
    assert exact.count_ulps(fit.coef).max() <= 1

    slope, expected = fit.predict(x, derivative=1), exact.value(x, 1)
    assert_allclose(slope.value, expected, rtol=0, atol=1e-13 * np.abs(expected).max())
    assert_allclose(slope.stderr, np.sqrt(exact.variance(x, 1)), rtol=1e-13)


@pytest.mark.parametrize("degree", [1, 3])
def test_integer_origin_is_subtracted_before_float_conversion(degree):
    rng = create_rng(degree)
    origin, ticks = 1_800_000_000_000_000_001, rng.integers(0, 1000, 60)
    x, y = origin + ticks, generate_y(rng, ticks, degree)
    assert_meets_bounds(pls.fit(x, y, degree, origin=origin), x, y, degree, origin=origin)
