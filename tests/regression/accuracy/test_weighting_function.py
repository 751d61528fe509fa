"""The weighting function: each sample's coefficient in an estimate, which is independent of y."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ExactFit
from synthetic import create_rng, generate_noise_options, generate_x, generate_y

import polylsq as pls


@pytest.mark.parametrize(("degree", "derivative"), [(0, 0), (1, 0), (1, 2), (3, 1), (8, 0), (8, 3)])
@pytest.mark.parametrize("offset", [1, 1e12])
@pytest.mark.parametrize("kind", ["plain", "weights", "1/x^2"])
def test_weight_equals_fit_to_unit_impulse(degree, derivative, offset, kind):
    rng = create_rng(degree, offset, kind)
    x, at = offset + 10 * generate_x(rng, "uniform", 16), offset + np.array([-2, 0.5, 6, 13])
    options = generate_noise_options(rng, kind, 16)
    columns = [ExactFit(x, y, degree, **options).value(at, derivative) for y in np.eye(16)]
    h = pls.weighting(x, degree, at, derivative=derivative, **options)
    for actual, expected in zip(h, np.transpose(columns), strict=True):
        assert_allclose(actual, expected, rtol=0, atol=1e-13 * np.abs(expected).max())


def test_weights_reproduce_curve_and_variance():
    rng = create_rng("variance")
    x, sigma = 2000 + 20 * generate_x(rng, "uniform", 50), 2.0 ** rng.integers(-2, 2, 50)
    y, at = generate_y(rng, x, 4), np.linspace(1995, 2025, 7)
    h = pls.weighting(x, 4, at, weights=sigma**-2)
    estimate = pls.fit(x, y, 4, sigma=sigma).predict(at)
    assert np.all(np.abs(h @ y - estimate.value) <= 1e-13 * np.abs(h) @ np.abs(y))
    assert_allclose(np.sqrt(h**2 @ sigma**2), estimate.stderr, rtol=1e-13)


def test_zero_weight_row_keeps_its_index_with_zero_coefficient():
    h = pls.weighting([0, 50, 1, 2], 1, 1, weights=[1, 0, 1, 1])
    assert_allclose(h, [1 / 3, 0, 1 / 3, 1 / 3], rtol=1e-13)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (2, 3)], ids=str)
def test_samples_are_on_last_axis(shape):
    assert pls.weighting(np.arange(7), 2, np.ones(shape)).shape == (*shape, 7)
