"""Roots, extrema, derivatives and integrals of a curve, against exact polynomial arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from flint import ctx, fmpq_poly
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ExactFit, as_rational

import polylsq as pls

X = np.linspace(0, 10, 21)


def generate_sinusoid(seed, degree, offset=0.0):
    rng = np.random.default_rng(seed)
    t = np.sort(rng.uniform(-50, 50, 30 + 8 * degree))
    return t + offset, np.sin(t * degree / 70) + rng.normal(0, 0.2, len(t))


def compute_real_roots(polynomial, x):
    with ctx.workprec(200):
        roots = [root for root, _ in polynomial.complex_roots() if root.imag == 0]
    return sorted(r for root in roots if x.min() <= (r := float(root.real)) <= x.max())


@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("degree", [1, 2, 3, 6, 12, 25])
def test_roots_and_extrema_are_correctly_rounded(degree, offset):
    x, y = generate_sinusoid(degree, degree, offset)
    fit, exact = pls.fit(x, y, degree), fmpq_poly(ExactFit(x, y, degree).rational_coef)
    assert len(fit.roots()) >= degree // 3
    assert fit.roots().tolist() == compute_real_roots(exact, x)
    assert fit.extrema().tolist() == compute_real_roots(exact.derivative(), x)
    assert_array_equal(fit.derivative().roots(), fit.extrema())


def test_all_roots_are_found_at_degree_100():
    x = np.cos(np.linspace(0, np.pi, 400))
    fit = pls.fit(x, np.cos(100 * np.arccos(x)), 100)
    assert_allclose(fit.roots(), -np.cos((np.arange(100) + 0.5) * np.pi / 100), atol=1e-13)


@pytest.mark.parametrize(
    ("y", "degree", "roots", "extrema"),
    [
        ((X - 3) ** 2, 2, [3], [3]),
        (X * (X - 10), 2, [0, 10], [5]),
        ((X - 4) ** 2 - 2.0**-40, 2, [4 - 2.0**-20, 4 + 2.0**-20], [4]),
        ((X + 1) * (X + 5), 2, [], []),
        (0 * X + 2, 3, [], []),
    ],
)
def test_double_close_and_out_of_range_roots(y, degree, roots, extrema):
    fit = pls.fit(X, y, degree)
    assert (fit.roots().tolist(), fit.extrema().tolist()) == (roots, extrema)


@pytest.mark.parametrize("power", [3, 4])
def test_multiple_root_is_reported_once(power):
    # Values have 28 digits, so a triple root is accurate to a third of that.
    fit = pls.fit(X, (X - 3) ** power, 6)
    assert fit.roots().tolist() == pytest.approx([3], abs=1e-9)
    assert fit.extrema().tolist() == pytest.approx([3] * (power == 4), abs=1e-9)


def test_roots_of_zero_curve_raise():
    with pytest.raises(pls.DataError, match="every x is a root"):
        pls.fit(X, 0 * X, 2).roots()


def test_batch_roots_are_nan_padded_per_series():
    fit = pls.fit(X, np.c_[(X - 1) * (X - 2), X - 4, X * np.nan], 2)
    assert_array_equal(fit.roots(), [[1, 2], [4, np.nan], [np.nan, np.nan]])
    assert_array_equal(fit.extrema(), [[1.5], [np.nan], [np.nan]])
    assert_array_equal(fit.derivative().degree, [1, 1, -1])
    assert_allclose(fit.integral(0, 6).value, [30, -6, np.nan], rtol=1e-14)
    with pytest.raises(TypeError, match="choose one"):
        fit.to_numpy()


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_derivatives_match_oracle(order):
    x, y = generate_sinusoid(0, 3)
    exact = ExactFit(x, y, 3, origin=2, unit=5)
    curve = pls.fit(x, y, 3, origin=2, unit=5).derivative(order)
    assert_allclose(curve(x), exact.value(x, order), rtol=1e-14)
    assert_allclose(curve.coef, np.polynomial.polynomial.polyder(exact.coef, order), rtol=1e-15)


@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("limits", [(-40, 35), (20, 20 + 2.0**-18), (70, -10)])
def test_integral_and_stderr_match_oracle(limits, offset):
    x, y = generate_sinusoid(1, 4, offset)
    a, b = (limit + offset for limit in limits)
    exact = ExactFit(x, y, 4, origin=offset)
    antiderivative = fmpq_poly(exact.rational_coef).integral()
    power_integrals = [
        float((Fraction(limits[1]) ** k - Fraction(limits[0]) ** k) / k) for k in range(1, 6)
    ]
    actual = pls.fit(x, y, 4).integral(a, b)
    expected = float(
        antiderivative(as_rational(limits[1])) - antiderivative(as_rational(limits[0]))
    )
    assert actual.value == pytest.approx(expected, rel=1e-13, abs=0)
    assert actual.stderr == pytest.approx(
        np.sqrt(power_integrals @ exact.cov @ power_integrals), rel=1e-13, abs=0
    )
    assert actual.extrapolated == (limits[0] > 50)


def test_integral_of_derivative_equals_difference():
    x, y = generate_sinusoid(2, 1)
    fit = pls.fit(x, y, 1, unit=4)
    change = fit.derivative().integral(-8, [0, 12])
    assert_allclose(change.value, fit([0, 12]) - fit(-8), rtol=1e-13)
    assert_allclose(change.stderr, fit.stderr[1] * np.array([2, 5]), rtol=1e-13)
    assert change.table().columns[:3] == ["a", "b", "value"]


def test_date_axis_accepts_and_returns_dates():
    days = np.datetime64("2024-03-01") + np.arange(21)
    fit = pls.fit(days, (2 * X - 1.5) * (2 * X - 8), 2, unit="day")
    assert_array_equal(fit.roots(), np.array(["2024-03-02T12", "2024-03-09"], "M8[us]"))
    assert_array_equal(fit.extrema(), np.array(["2024-03-05T18"], "M8[us]"))
    assert fit.integral("2024-03-01", "2024-03-04").value == pytest.approx(
        9 - 42.75 + 36, rel=1e-13
    )
    assert fit.to_numpy()(2.0) == pytest.approx(-3, rel=1e-13)


def test_root_has_nanosecond_resolution():
    times = np.datetime64("2024-03-01", "ns") + np.arange(21) * 10
    assert pls.fit(times, 20 * X - 37, 1).roots() == [times[0] + np.timedelta64(37, "ns")]


@pytest.mark.parametrize("offset", [0, 2010, 1.7e9])
def test_to_numpy_matches_curve_at_large_offset(offset):
    x, y = generate_sinusoid(3, 6, offset)
    fit = pls.fit(x, y, 6)
    for curve in (fit, fit.derivative()):
        tolerance = 4 * np.spacing(x.max()) * np.abs(curve.derivative()(x)).max()
        assert_allclose(curve.to_numpy()(x), curve(x), rtol=0, atol=tolerance)
