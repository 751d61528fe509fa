"""Fractional order in `fit`: a blend of integer degrees, with its worst-case bias."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ExactFit

import polylsq as pls


def generate_parabola(seed, offset=0.0, n=30):
    rng = np.random.default_rng(seed)
    u = rng.uniform(-3, 5, n)
    return offset + u, 50 + u - u**2 / 3 + rng.normal(size=n), rng.choice([0.5, 1, 2], n)


@pytest.mark.parametrize("offset", [0, 2000, 1.7e9])
@pytest.mark.parametrize("degree", [1, 2, 5])
def test_fraction_blends_adjacent_degrees(offset, degree):
    x, y, sigma = generate_parabola(degree, offset)
    low, high = (ExactFit(x, y, d, sigma=sigma) for d in (degree - 1, degree))
    fit, at = pls.fit(x, y, degree, sigma=sigma, fractions=0.25), offset + np.array([-4.0, 1, 7])
    blend = [
        float(Fraction(int(c.p), int(c.q)))
        for c in (
            (3 * a + b) / 4
            for a, b in zip([*low.rational_coef, 0], high.rational_coef, strict=True)
        )
    ]
    assert_allclose(fit.coef, blend, rtol=2.3e-16)
    assert (fit.ssr, fit.dof) == (pytest.approx(high.ssr, rel=1e-14), high.dof)
    cov = np.pad(low.cov, (0, 1))
    assert_allclose(fit.cov, cov + (high.cov - cov) / 16, rtol=1e-12)
    assert_allclose(fit.stderr**2, np.diag(fit.cov), rtol=1e-14)
    for k in (0, 1):
        estimate, lower_variance = fit.predict(at, k), low.variance(at, k)
        assert_allclose(
            estimate.value, 0.75 * low.value(at, k) + 0.25 * high.value(at, k), rtol=1e-13
        )
        assert_allclose(
            estimate.stderr**2,
            lower_variance + (high.variance(at, k) - lower_variance) / 16,
            rtol=1e-13,
        )
        assert estimate.bias is estimate.rmse is None


def test_per_term_fractions_blend_all_degrees():
    x, y, _ = generate_parabola(1)
    fractions, at = [0.9, 0.7, 0.2], np.array([-1.0, 6])
    curves = [0, *(ExactFit(x, y, d).value(at) for d in range(3))]
    expected = sum(fraction * (curves[d + 1] - curves[d]) for d, fraction in enumerate(fractions))
    assert_allclose(pls.fit(x, y, 2, fractions=fractions)(at), expected, rtol=1e-14)
    assert_allclose(pls.weighting(x, 2, at, fractions=fractions) @ y, expected, rtol=1e-13)


def test_optimal_fraction_matches_worked_example():
    t = np.arange(1.0, 6)
    fit = pls.fit(t, t**2 / 4, 2, sigma=1, bound=0.5)
    estimate = fit.predict(6)
    assert_allclose(fit.fractions, [1, 1, 7 / 15], rtol=1e-14)
    assert_allclose(
        [estimate.stderr**2, estimate.bias, estimate.rmse**2],
        [419 / 225, 14 / 15, 41 / 15],
        rtol=1e-14,
    )
    assert_allclose(estimate.value - 9, -14 / 15, rtol=1e-14)
    h = pls.weighting(t, 2, 6, sigma=1, bound=0.5)
    assert_allclose(h, np.array([1, -5, -4, 4, 19]) / 15, rtol=1e-13)
    integer_order = [
        pls.fit(t, t, 2, sigma=1, bound=0.5, fractions=fraction).predict(6) for fraction in (0, 1)
    ]
    assert_allclose(
        [estimate.rmse**2 for estimate in integer_order], [333 / 80, 23 / 5], rtol=1e-14
    )
    assert "bias" in str(estimate) and {"bias", "rmse"} < set(estimate.table().columns)
    assert "keeps 0.4667 of the degree-2 term" in str(fit)


def test_bound_is_per_unit_and_fraction_is_per_group():
    x, y, _ = generate_parabola(2)
    key = np.append(np.repeat([0, 1], [20, 9]), 2)
    fit = pls.fit(x, y, 2, by=key, sigma=2, bound=0.1)
    for k in (0, 1):
        per_minute = pls.fit(x[key == k], y[key == k], 2, sigma=2, bound=0.1 * 60**2, unit=60)
        assert_allclose(fit.fractions[k], per_minute.fractions, rtol=1e-13)
        assert_allclose(fit.predict(6).rmse[k], per_minute.predict(6).rmse, rtol=1e-13)
        assert_allclose(fit[k].stderr, fit.stderr[k])
    assert np.isnan(fit.fractions[2]).all() and np.isnan(fit.predict(6).bias[2])


def test_fractions_apply_to_moments_and_keep_ssr_accurate():
    x, y, _ = generate_parabola(3)
    total = pls.moments(x[:9], y[:9], 3) + pls.moments(x[9:], y[9:], 3)
    assert_allclose(total.fit(2, fractions=0.5).coef, pls.fit(x, y, 2, fractions=0.5).coef, 1e-15)
    assert_allclose(pls.fit(x, x**2 / 3, 2, fractions=0.5).ssr, ExactFit(x, x**2 / 3, 2).ssr, 1e-13)
    assert "WARNING" not in str(pls.fit(x, y, 2, fractions=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fractions": 0.5}, "give the degree"),
        ({"fractions": 0.5, "powers": [1, 2]}, "not powers"),
        ({"degree": 2, "fractions": 1.5}, "from 0 to 1"),
        ({"degree": 2, "fractions": [1, 0.5]}, "3 numbers"),
        ({"degree": 2, "bound": 1}, "give sigma"),
        ({"degree": 2, "bound": -1, "sigma": 1}, "limits the magnitude"),
        ({"degree": 1, "bound": 1, "sigma": 1, "fractions": [0.5, 0.5]}, "lower term"),
    ],
)
def test_invalid_fraction_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        pls.fit(*generate_parabola(0)[:2], **options)


def test_saved_fit_keeps_fraction_after_merge(tmp_path):
    x, y, _ = generate_parabola(4)
    options = {"sigma": 1, "bound": 0.1}
    pls.fit(x[:20], y[:20], 2, **options).save(tmp_path / "old")
    total = pls.load(tmp_path / "old").moments() + pls.moments(x[20:], y[20:], 2, **options)
    assert_allclose(total.fit().coef, pls.fit(x, y, 2, **options).coef, rtol=1e-14)


@pytest.mark.parametrize(
    "stored", [{"bound": 0.5}, {"fractions": 0.2}, {"bound": 1, "fractions": 0}]
)
@pytest.mark.parametrize("overrides", [{"bound": 2}, {"fractions": 0.7}])
def test_moments_fit_overrides_only_given_option(stored, overrides):
    t, z = [1, 2, 3, 4, 5], [0.9, 0.4, 2.6, 3.5, 6.8]
    actual = pls.moments(t, z, 2, sigma=1, **stored).fit(**overrides)
    expected = pls.fit(t, z, 2, sigma=1, **stored | overrides)
    assert actual.predict(6).table().equals(expected.predict(6).table())
