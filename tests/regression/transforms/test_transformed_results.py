"""Results in the caller's units, against fits of pretransformed rows and numerical calculus."""

import numpy as np
import polars as pl
import pytest
from numpy.polynomial import polynomial
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_meets_bounds
from scipy.integrate import quad
from transform_examples import AT, BACKWARD, FORWARD, LOG_LOG, PAIRS, SLOPE, X, Y

import polylsq as pls


def fit_pair(x_name, y_name, degree=2, sigma=None, **options):
    """The fit with transforms, and the fit of pretransformed rows."""
    f = pls.fit(X, Y, degree, x_transform=x_name, y_transform=y_name, sigma=sigma, **options)
    sigma = None if sigma is None else sigma * SLOPE[y_name](Y)
    if "knots" in options:
        options["knots"] = FORWARD[x_name](np.array(options["knots"]))
    return f, pls.fit(FORWARD[x_name](X), FORWARD[y_name](Y), degree, sigma=sigma, **options)


def sort_limits(name, estimate):
    return np.sort(BACKWARD[name](np.array([estimate.low, estimate.high])), axis=0)


def compute_delta_stderr(f, functional):
    """The standard error of `functional(coef)`, from central differences in the coefficients."""
    steps = np.diag(1e-3 * f.stderr)
    gradient = [(functional(f.coef + h) - functional(f.coef - h)) / (2 * h.sum()) for h in steps]
    return np.sqrt(np.einsum("j...,jk,k...", gradient, f.cov, gradient))


def differentiate_on_circle(function, x, order):
    """Cauchy's formula, which is accurate to rounding for an analytic function."""
    roots = np.exp(2j * np.pi * np.arange(32) / 32)
    samples = function(np.add.outer(x, 0.5 * roots)) / (0.5 * roots) ** order
    return samples.mean(axis=-1).real * np.prod(range(1, order + 1))


@pytest.mark.parametrize(("x_name", "y_name"), PAIRS)
@pytest.mark.parametrize("sigma", [None, 0.2])
def test_results_match_pretransformed_fit(x_name, y_name, sigma):
    f, expected = fit_pair(x_name, y_name, sigma=sigma)
    for name in ("coef", "cov", "ssr", "r2"):
        assert_allclose(getattr(f, name), getattr(expected, name), rtol=1e-10)
    at = FORWARD[x_name](AT)
    values = BACKWARD[y_name](expected(at))
    assert_allclose(f(AT), values, rtol=1e-13)
    assert_allclose(f.fitted(AT), values, rtol=1e-13)
    assert_allclose(f.residuals(X, Y), Y - f(X), atol=1e-13)

    noise = None if sigma is None else sigma * SLOPE[y_name](values)
    for band, new_sigma in (("confidence", None), ("simultaneous", None), ("prediction", noise)):
        actual, reference = f.predict(AT, 0, band), expected.predict(at, 0, band, sigma=new_sigma)
        assert_array_equal(actual.at, AT)
        assert_allclose([actual.low, actual.high], sort_limits(y_name, reference), rtol=1e-12)
        assert_allclose(actual.stderr, reference.stderr / SLOPE[y_name](values), rtol=1e-10)

    actual = f.inverse(values[1], replicates=2)
    noise = None if sigma is None else noise[1]
    reference = expected.inverse(expected(at[1]), replicates=2, sigma=noise)
    assert_allclose(actual.value, AT[1], rtol=1e-12)
    assert_allclose([actual.low, actual.high], sort_limits(x_name, reference), rtol=1e-10)
    assert_allclose(actual.stderr, reference.stderr / SLOPE[x_name](AT[1]), rtol=1e-10)


def test_steinhart_hart_matches_rational_oracle():
    ohms = np.geomspace(300, 3e5, 25)
    kelvin = 1 / polynomial.polyval(np.log(ohms), [1.1e-3, 2.3e-4, 0, 9e-8])
    kelvin += np.random.default_rng(1).normal(0, 0.01, 25)
    f = pls.fit(ohms, kelvin, powers=[0, 1, 3], x_transform="log", y_transform="reciprocal")
    expected = pls.fit(np.log(ohms), 1 / kelvin, powers=[0, 1, 3])
    assert_meets_bounds(expected, np.log(ohms), 1 / kelvin, powers=[0, 1, 3])
    assert_array_equal(f.coef, expected.coef)
    assert_array_equal(f.cov, expected.cov)


@pytest.mark.parametrize(("x_name", "y_name"), PAIRS)
def test_derivatives_and_integrals_match_numerical_calculus(x_name, y_name):
    f, _ = fit_pair(x_name, y_name)

    def create_curve(coef):
        return lambda x: BACKWARD[y_name](polynomial.polyval(FORWARD[x_name](x), coef))

    for order in (1, 2, 4):

        def differentiate(coef, order=order):
            return differentiate_on_circle(create_curve(coef), AT, order)

        estimate = f.predict(AT, order)
        assert_allclose(estimate.value, differentiate(f.coef), rtol=1e-7, atol=1e-11)
        assert_array_equal(f.derivative(order)(AT), estimate.value)
        if order < 4:
            assert_allclose(estimate.stderr, compute_delta_stderr(f, differentiate), rtol=1e-4)

    def integrate(coef):
        return quad(create_curve(coef), 11, 2.5, epsrel=1e-13)[0]

    integral = f.integral(11, 2.5)
    assert_allclose(integral.value, integrate(f.coef), rtol=1e-12)
    assert_allclose(integral.stderr, compute_delta_stderr(f, integrate), rtol=1e-4)
    assert_allclose(f.derivative().integral(3, 9).value, f(9) - f(3), rtol=1e-13)


@pytest.mark.parametrize("options", [{"errors": "hc3"}, {"loss": "huber"}, {"knots": [5, 8]}])
def test_derivative_errors_follow_the_covariance(options):
    """For y = p(ln x), the derivative is linear in p."""
    f, expected = fit_pair("log", None, **options)
    for band in ("confidence", "simultaneous"):
        actual, reference = f.predict(AT, 1, band), expected.predict(np.log(AT), 1, band)
        for name in ("value", "stderr", "low", "high"):
            assert_allclose(getattr(actual, name), getattr(reference, name) / AT, rtol=1e-10)


def test_origin_and_unit_change_only_the_coefficients():
    plain, f = (pls.fit(X, Y, 2, **LOG_LOG, **extra) for extra in ({}, {"origin": 1, "unit": 5}))
    assert_allclose(f.coef, pls.fit(np.log(X), np.log(Y), 2, origin=1, unit=5).coef)
    for compute in (
        lambda f: f.predict(AT, 2),
        lambda f: f.inverse(15),
        lambda f: f.integral(3, 7),
    ):
        assert_allclose(compute(f).value, compute(plain).value, rtol=1e-10)
        assert_allclose(compute(f).stderr, compute(plain).stderr, rtol=1e-10)


def test_exponential_decay_in_dates_is_per_unit():
    start = np.datetime64("2024-01-01")
    days = start + np.arange(30)
    f = pls.fit(days, 8 * np.exp(-0.1 * np.arange(30)), 1, unit="day", y_transform="log")
    assert_allclose(f.predict(days[10], 1).value, -0.8 / np.e)
    assert_allclose(f.integral(days[0], days[10]).value, 80 * (1 - 1 / np.e))
    assert abs(f.inverse(8 / np.e).value - days[10]) < np.timedelta64(1, "ms")


def test_mixed_derivative_of_a_surface():
    a, b = np.random.default_rng(2).uniform(0, 1, (2, 40))
    f = pls.fit({"a": a, "b": b}, np.exp(a * b + a), 2, y_transform="log", sigma=0.1)
    estimate = f.predict({"a": 0.5, "b": 0.25}, (1, 1))
    assert_allclose(estimate.value, np.exp(0.625) * (1 + 0.5 * 1.25))
    assert estimate.stderr > 0


def test_seasonal_terms_covariates_and_trend():
    covariates = {"c": np.random.default_rng(3).normal(size=len(X))}
    f, expected = fit_pair(None, "log", 1, period=3, covariates=covariates)
    at, shifted = ({"x": AT + step, "c": 0.3} for step in (0, 1e-6))
    assert_allclose(f(at), np.exp(expected(at)))
    assert_allclose(f.predict(at, 1).value, (f(shifted) - f(at)) / 1e-6, rtol=1e-5)
    assert_allclose(f.trend.predict(AT).low, np.exp(expected.trend.predict(AT).low))
    assert_allclose(f.trend.integral(3, 5).value, quad(f.trend, 3, 5)[0])
    residuals = f.residuals(X, Y, covariates=covariates)
    assert_allclose(residuals, Y - f({"x": X} | covariates), atol=1e-13)


@pytest.mark.parametrize("x_name", ["log", "log10", "reciprocal", "sqrt"])
def test_knots_and_through_are_in_caller_units(x_name):
    options = {"x_transform": x_name, "y_transform": "log"}
    f = pls.fit(X, Y, 2, knots=[10, 3.3], **options)
    expected = pls.fit(FORWARD[x_name](X), np.log(Y), 2, knots=FORWARD[x_name](np.array([10, 3.3])))
    assert_allclose(f.coef, expected.coef)
    assert f.knots.tolist() == f.to_dict()["knots"] == [3.3, 10]
    assert sorted(f.table()["start", "end"].rows()) == [(2, 3.3), (3.3, 10), (10, 12)]
    assert_allclose(f.pieces[1](5), f(5))
    assert_allclose(f.inverse(f(AT)).value, AT)
    assert_allclose(f.integral(11, 2).value, quad(f, 11, 2, points=f.knots)[0], rtol=1e-12)
    assert_allclose(f.integral(4, 9).stderr, f.pieces[1].integral(4, 9).stderr)
    fixed = pls.fit(X, Y, 2, through=(3, 11), **options)
    assert_allclose(fixed(3), 11, rtol=1e-14)
    assert "passes through (3.0, 11)" in repr(fixed)


@pytest.mark.parametrize("x_name", ["log", "reciprocal"])
def test_searched_knots_are_restored(x_name):
    t = FORWARD[x_name](X)
    y = np.abs(t - FORWARD[x_name](5.1)) + np.random.default_rng(4).normal(0, 0.002, len(X))
    f, expected = pls.fit(X, y, knot_count=1, x_transform=x_name), pls.fit(t, y, knot_count=1)
    assert_allclose(f.knots, BACKWARD[x_name](expected.knots))
    assert_allclose(f.knot_intervals, np.sort(BACKWARD[x_name](expected.knot_intervals)))
    assert_allclose(f.extrema(), f.knots)
    row = f.table().drop_nans("start_low").row(0, named=True)
    assert_allclose(
        [row["start"], row["start_low"], row["start_high"]], [*f.knots, *f.knot_intervals[0]]
    )


@pytest.mark.parametrize("x_name", ["log", "reciprocal"])
def test_roots_and_extrema(x_name):
    t, (first, last) = FORWARD[x_name](X), FORWARD[x_name](np.array([3.0, 8.0]))
    y, vertex = (t - first) * (t - last), BACKWARD[x_name]((first + last) / 2)
    assert_allclose(pls.fit(X, y, 2, x_transform=x_name).roots(), [3, 8])
    f = pls.fit(X, np.exp(y), 2, x_transform=x_name, y_transform="log")
    assert f.roots().size == 0
    assert_allclose([f.extrema(), f.derivative().roots()], [[vertex]] * 2)
    assert f.inverse([1.0]).status[0] == "2 roots: 3, 8"
    assert_allclose(f.inverse(1, x_range=(-1, 4)).value, 3)
    assert_allclose(f.inverse(1, x_range=(4, None)).value, 8)


@pytest.mark.parametrize("x_name", [None, "reciprocal"])
@pytest.mark.parametrize("y_name", ["log", "reciprocal"])
@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_monotonic_direction_is_in_caller_units(x_name, y_name, loss):
    y, grid = Y - 1.2 * np.maximum(X - 5, 0) ** 1.3, np.linspace(2, 12, 200)
    f = pls.fit(X, y, 5, x_transform=x_name, y_transform=y_name, monotonic="increasing", loss=loss)
    assert np.diff(f(grid)).min() > -1e-9
    assert f.to_dict()["monotonic_active"]
    assert f(12) > f(2) + 4
    assert f.to_dict()["monotonic"] == "increasing"


def test_band_is_unbounded_across_a_pole():
    for sign in (1, -1):
        f = pls.fit([1, 2, 3, 4], sign / np.array([4, 3.1, 1.9, 1]), 1, y_transform="reciprocal")
        estimate = f.predict([2, 4.9])
        assert estimate.status.tolist() == ["ok", "unbounded interval"]
        near, far = (estimate.low[1], estimate.high[1])[::sign]
        assert 0 < sign * near < sign * estimate.value[1] < sign * far == np.inf
        assert f.integral(1, [4, 6]).status.tolist() == ["ok", "spans a pole"]
        assert np.isnan([f.integral(1, 6).value, f.derivative().integral(1, 6).value]).all()


def test_sqrt_is_clipped_at_zero():
    f = pls.fit([1, 2, 3, 4], np.square([4, 3.1, 1.9, 1]), 1, y_transform="sqrt")
    estimate = f.predict([2, 4.9, 9])
    assert estimate.status.tolist() == ["ok", "clipped at 0", "clipped at 0"]
    assert estimate.low[1] == estimate.value[2] == f(9) == 0 < estimate.value[1]
    assert_allclose(f.integral(1, 9).value, f.coef.sum() ** 3 / -3 / f.coef[1], rtol=1e-11)
    g = pls.fit([0, 1, 4, 9], [1, 2.1, 2.9, 4], 1, x_transform="sqrt")
    assert g.inverse([0, 1.1]).status.tolist() == ["never reached", "clipped at 0"]
    assert g.predict(0, 1).status == "no finite derivative"


def test_inverse_does_not_cross_the_pole_of_x():
    """A reading above the asymptote of a Michaelis-Menten curve has a root only at negative x."""
    f = pls.fit(X, 10 * X / (3 + X), 1, x_transform="reciprocal", y_transform="reciprocal")
    assert f.inverse([5, 11]).status.tolist() == ["ok", "never reached"]
    assert_allclose(f.inverse(11, x_range=(None, 0)).value, -33)


def test_data_may_straddle_the_pole():
    x = np.array([-4, -2, -1, 1, 2, 5.0])
    f = pls.fit(x, 3 + 2 / x, 1, x_transform="reciprocal")
    assert_allclose(f.coef, [3, 2])
    assert f.predict([-9, 0.5, 2]).extrapolated.tolist() == [False, True, False]
    assert_allclose(f.inverse([2, 4]).value, [-2, 2])
    assert "x up to -1 and from 1" in repr(f)
    with pytest.raises(pls.DataError, match="opposite signs"):
        f.integral(-1, 1)


@pytest.mark.parametrize("is_known", [False, True])
def test_intervals_cover_at_their_level(is_known):
    """With 4,000 series, 0.015 is over four standard errors of a coverage of 0.95."""
    noise, x = (
        np.random.default_rng(5).normal(size=(13, 4000)),
        np.append(np.geomspace(1, 9, 12), 4),
    )
    truth = 5 * x[:, None] ** 1.5
    y = truth + 0.1 * noise if is_known else truth * np.exp(0.05 * noise)
    f = pls.fit(x[:-1], y[:-1], 1, sigma=0.1 if is_known else None, **LOG_LOG)
    for estimate, expected in (
        (f.predict(4), 40),
        (f.predict(4, band="prediction"), y[-1]),
        (f.predict(4, 1), 15),
        (f.predict(4, 2), 1.875),
        (f.integral(1, 4), 62),
        (f.inverse(40, "confidence"), 4),
    ):
        assert abs(np.mean((estimate.low < expected) & (expected < estimate.high)) - 0.95) < 0.015


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.to_numpy(), "to_numpy needs a polynomial.*x_transform='log'"),
        (lambda f: f.to_scipy(), "to_scipy needs a polynomial"),
        (lambda f: f.derivative().coef, "coef of a derivative"),
        (lambda f: f.derivative(2).roots(), "roots of derivative 2"),
        (lambda f: f.derivative().extrema(), "extrema of derivative 1"),
        (lambda f: f.predict(3, 11), "at most 10, not 11"),
        (lambda f: f([1, -2]), "point 1: at is -2, but x_transform='log' needs.*positive"),
        (lambda f: f.predict(0), "^at is 0"),
        (lambda f: f.integral(0, 1), "a is 0"),
        (lambda f: f.inverse([9, 0]), "reading 1: the reading is 0, but y_transform='log'"),
        (lambda f: f.inverse(9, x_range=(-2, -1)), "has no x that is positive"),
    ],
)
def test_undefined_results_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(pls.fit(X, Y, 2, **LOG_LOG))


def test_report_prints_transforms_and_caller_ranges():
    options = {"x_transform": "log", "y_transform": "reciprocal"}
    f = pls.fit("R", "T", data=pl.DataFrame({"R": X, "T": Y}), powers=[0, 1, 3], **options)
    for text in (repr(f), f._repr_html_()):
        assert "1/T = " in text and "*ln(R)^3" in text and "R from 2 to 12" in text
    assert options.items() <= f.to_dict().items()


@pytest.mark.parametrize("x_name", ["log", "reciprocal"])
@pytest.mark.parametrize("options", [{}, {"origin": 0.3}, {"covariates": {"c": X % 1}}])
def test_printed_equation_reproduces_the_curve(x_name, options):
    f = pls.fit(X, Y, 3, x_transform=x_name, y_transform="log", **options)
    (line,) = (line for line in repr(f).splitlines() if line.startswith("ln(y) = "))
    values = eval(line[8:].replace("^", "**"), {"ln": np.log, "x": X, "c": X % 1})
    assert_allclose(np.exp(values), f.fitted(X, covariates=options.get("covariates")), rtol=1e-8)


@pytest.mark.parametrize("options", [{}, {"knots": [7]}])
@pytest.mark.parametrize("y", [Y, np.c_[Y, Y]])
def test_trend_names_the_scale_of_its_terms(y, options):
    f = pls.fit(X, y, 1, y_transform="log", period=3, **options)
    assert repr(f.trend).endswith("the terms are those of ln(y) against x")


def test_point_without_weight_is_named_in_the_units_of_x():
    f = pls.fit(X, Y, 1, x_transform="log", weights="1/x")
    with pytest.raises(pls.DataError, match=r"point 1: x is 0\.5, .* applies to ln\(x\)"):
        f.predict([3, 0.5], band="prediction")
