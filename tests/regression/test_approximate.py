"""`approximate`, against least squares over an interval in rational arithmetic."""

import math
import pickle
import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from flint import fmpq, fmpq_mat, fmpq_poly
from oracle import ExactFit, as_rational

import polylsq as pls

EXP = fmpq_poly([fmpq(1, math.factorial(k)) for k in range(70)])
SIN = fmpq_poly([EXP[k] * [0, 1, 0, -1][k % 4] for k in range(70)])
X = fmpq_poly([0, 1])


def solve_exact_approximation(pieces, degree):
    """Solve the continuous normal equations for pieces of the form (polynomial, a, b)."""

    def integrate(polynomial, a, b):
        return polynomial.integral()(as_rational(b)) - polynomial.integral()(as_rational(a))

    powers, low, high = range(degree + 1), pieces[0][1], pieces[-1][2]
    gram = fmpq_mat([[integrate(X ** (j + k), low, high) for k in powers] for j in powers])
    rhs = fmpq_mat([[sum(integrate(piece * X**k, a, b) for piece, a, b in pieces)] for k in powers])
    return fmpq_poly(gram.solve(rhs).entries())


def evaluate_exactly(polynomial, x):
    return np.array([float(polynomial(as_rational(at))) for at in x])


def get_best_error_and_message(*arguments, **options):
    with pytest.raises(pls.DataError, match="cannot be met") as exc_info:
        pls.approximate(*arguments, **options)
    return float(re.search(r"best found is (\S+),", str(exc_info.value))[1]), str(exc_info.value)


@pytest.mark.parametrize("degree", [0, 1, 4, 9, 25])
@pytest.mark.parametrize(
    ("function", "series", "interval"),
    [(np.exp, EXP, (0, 1)), (math.sin, SIN, (-2, 5.5)), (lambda x: x**30, X**30, (-1, 0.75))],
    ids=["exp", "sin", "power"],
)
def test_smooth_function_matches_exact_approximation(function, series, interval, degree):
    curve, x = pls.approximate(function, interval, degree), np.linspace(*interval, 201)
    exact = solve_exact_approximation([(series, *interval)], degree)
    rounding_error = 4 * math.ulp(np.abs(evaluate_exactly(series, x)).max())
    assert np.abs(curve(x) - evaluate_exactly(exact, x)).max() <= rounding_error
    max_error = np.abs(evaluate_exactly(exact - series, x)).max()
    assert max_error - rounding_error <= curve.max_error <= 1.001 * max_error + rounding_error


def test_coefficients_are_in_monomial_basis():
    exact = [float(c) for c in solve_exact_approximation([(EXP, 0, 1)], 3).coeffs()]
    np.testing.assert_allclose(pls.approximate(np.exp, (0, 1), 3).coef, exact, rtol=1e-14)
    assert pls.approximate(np.sin, (-1, 1), 5).coef[::2].tolist() == [0, 0, 0]
    shifted = pls.approximate(lambda x: x * x, (0, 4), 2, origin=1, unit=2)
    np.testing.assert_allclose(shifted.coef, [1, 4, 4], rtol=1e-15)


@pytest.mark.parametrize(
    ("function", "left", "right", "tolerance"),
    [(abs, -X, X, 1e-6), (np.sign, -(X**0), X**0, 2e-3)],
    ids=["corner", "jump"],
)
def test_nonsmooth_function_matches_exact_approximation(function, left, right, tolerance):
    """The quadrature error is O(h²) at a corner and O(h) at a jump, for step h."""
    exact, x = solve_exact_approximation([(left, -1, 0), (right, 0, 2)], 8), np.linspace(-1, 2, 101)
    assert (
        np.abs(pls.approximate(function, (-1, 2), 8)(x) - evaluate_exactly(exact, x)).max()
        < tolerance
    )


@pytest.mark.parametrize("seed", range(12))
def test_max_error_holds_between_the_nodes(seed):
    rng = np.random.default_rng(seed)
    cusp_x, power = rng.uniform(-1, 1), rng.choice([0.25, 0.5, 1, 3])

    def cusp(x):
        return np.abs(x - cusp_x) ** power + np.sin(5 * x)

    curve = pls.approximate(cusp, (-1, 1), rng.integers(0, 30))
    x = np.append(np.linspace(-1, 1, 100_001), cusp_x)
    max_error = np.abs(curve(x) - cusp(x)).max()
    assert max_error <= curve.max_error <= 1.001 * max_error


@pytest.mark.parametrize("dtype", [None, "float64", "float32"])
@pytest.mark.parametrize("limit", [0.3, 1e-2, 1e-4, 3e-6])
@pytest.mark.parametrize("function", [np.exp, np.cos, np.arctan])
def test_lowest_sufficient_degree_is_selected(function, limit, dtype):
    curve = pls.approximate(function, (-1, 1), max_error=limit, dtype=dtype)
    degrees = range(curve.degree + 1)
    *lower_degree_errors, selected_error = (
        pls.approximate(function, (-1, 1), k, dtype=dtype).max_error for k in degrees
    )
    assert curve.max_error == pytest.approx(selected_error, rel=1e-6)
    assert curve.max_error <= limit < min(lower_degree_errors, default=math.inf)


@pytest.mark.parametrize("seed", range(8))
def test_table_gets_lowest_sufficient_degree(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 3, 600)
    y, limit = np.sin(2 * x) + 1e-7 * rng.normal(size=600), 10 ** rng.uniform(-5, -1)
    curve = pls.approximate(x, y, max_error=limit)
    *lower_degree_fits, exact = (ExactFit(x, y, degree) for degree in range(curve.degree + 1))
    assert exact.count_ulps(curve.coef).max() <= 1
    assert curve.max_error == np.abs(exact.value(x) - y).max() <= limit
    assert min(np.abs(candidate.value(x) - y).max() for candidate in lower_degree_fits) > limit


def test_max_error_includes_every_row_of_long_table():
    x = np.arange(1_100_000.0)
    y = 2 * x
    y[-7] += 1
    assert pls.approximate(x, y, 1).max_error == pytest.approx(1, abs=1e-5)
    assert get_best_error_and_message(x, y, max_error=0.5, max_degree=3)[0] == 1


def test_row_selection_options_apply():
    frame = pd.DataFrame({"a": [0, 1, 2, 3, 4, 5, 9], "b": [0, 1, np.nan, 9, -99, 25, 0]})
    curve = pls.approximate(data=frame, max_error=1e-9, missing_values=-99, x_range=(0, 5))
    assert (curve.coef.tolist(), curve.max_error) == ([0, 0, 1], 0)
    assert "at the table's 4 rows (2 dropped as missing)" in repr(curve)


def test_date_axis_is_supported():
    days = np.arange("2024-01-01", "2024-01-21", dtype="M8[D]")
    curve = pls.approximate(days, np.arange(20) ** 2, max_error=1e-9, unit="day")
    assert (curve.coef.tolist(), curve("2024-01-04T12:00")) == ([0, 0, 1], 12.25)


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((np.exp, (0, 1)), {"max_error": 1e-15}, "rounding in float64 limits the accuracy"),
        ((np.exp, (0, 1)), {"max_error": 1e-8, "dtype": "float32"}, "use float64"),
        ((abs, (-1, 1)), {"max_error": 1e-2, "dtype": "float64"}, "rounding in float64"),
        ((abs, (-1, 1)), {"max_error": 1e-4}, "ends at degree 100; use pieces"),
        ((np.exp, (0, 1)), {"max_error": 1e-9, "max_degree": 3}, "raise max_degree"),
        (([1, 1, 2, 2], [1, 2, 3, 4]), {"max_error": 0.1}, "too few or too uneven"),
    ],
)
def test_unreachable_max_error_reports_attainable_error(arguments, options, cause):
    best, message = get_best_error_and_message(*arguments, **options)
    assert cause in message
    curve = pls.approximate(*arguments, **options | {"max_error": best})
    assert options["max_error"] < curve.max_error <= best


def test_oscillating_curve_requires_explicit_degree():
    x = np.geomspace(1, 1000, 20)
    assert (
        "degree 13 meets it at the rows"
        in get_best_error_and_message(x, np.log(x), max_error=0.1)[1]
    )
    curve = pls.approximate(x, np.log(x), 13)
    assert curve.max_error <= 0.1 < abs(curve(900) - np.log(900))
    assert repr(curve).startswith(
        "WARNING: the rows are too few or too unevenly spaced for degree 13"
    )


def test_surplus_rows_validate_curve_across_gap():
    x = np.array([1, 2, 3, 4, 1000])
    assert pls.approximate(x, x**2, max_error=1e-6).coef.tolist() == [0, 0, 1]
    repeats = np.array([1, 1, 2, 2, 1000])
    assert (
        "may oscillate" in get_best_error_and_message(repeats, np.sqrt(repeats), max_error=1e-6)[1]
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x if x >= 0 else None,
        lambda x: np.sum(x * x),
        lambda x: x * np.mean(x),
        lambda x: x[:] ** 2,
        lambda x: np.multiply(x, x, out=x),
        lambda x: Fraction(x) ** 2,
        np.polynomial.Polynomial([0, 0, 1]),
    ],
    ids=["branch", "sum", "mean", "arrays only", "in place", "fraction", "object"],
)
def test_scalar_and_vectorized_functions_are_accepted(function):
    curve = pls.approximate(function, (0, 2), max_error=1e-12)
    np.testing.assert_allclose(curve.coef, [0, 0, 1], atol=1e-15)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((np.log, (0, 1), 2), {}, pls.DataError, "gives -inf at x = 0.0"),
        ((math.log, (0, 1), 2), {}, pls.DataError, "raises ValueError .* at x = 0.0"),
        ((lambda x: 1j * x, (0, 1), 2), {}, pls.DataError, "finite real value"),
        ((np.exp, (0, 99), 2), {"dtype": "float32"}, pls.DataError, "too large for float32"),
        ((np.exp, (0, 99)), {"dtype": "float32", "max_error": 1}, pls.DataError, "too large"),
        ((np.exp, (1, 0), 2), {}, ValueError, "a < b"),
        ((np.exp, (0, np.inf), 2), {}, ValueError, "finite"),
        ((np.exp,), {"degree": 2}, TypeError, "needs its interval"),
        ((np.exp, (0, 1)), {}, ValueError, "either max_error"),
        ((np.exp, (0, 1), 2), {"max_error": 1}, ValueError, "either max_error"),
        ((np.exp, (0, 1), 1e-9), {}, TypeError, "degree must be an integer"),
        ((np.exp, (0, 1), 2), {"max_degree": 4}, ValueError, "cannot go with degree"),
        ((np.exp, (0, 1)), {"max_error": 0}, ValueError, "positive"),
        ((np.exp, (0, 1), 2), {"x_range": (0, 1)}, ValueError, "for a table"),
        (([0, 1], [[0, 1], [2, 3]], 1), {}, pls.DataError, "one at a time"),
        (([0, 1], [0, np.inf], 1), {}, pls.DataError, "row 1: y is inf"),
        (([0, 1], [0, 1], 2), {}, pls.DataError, "degree 2 needs 3"),
        (([], []), {"max_error": 1}, pls.DataError, "no rows"),
    ],
)
def test_invalid_arguments_raise(arguments, options, error, message):
    with pytest.raises(error, match=message):
        pls.approximate(*arguments, **options)


def test_approximation_supports_pickle_integral_and_roots():
    curve = pickle.loads(pickle.dumps(pls.approximate(np.cos, (0, 3), max_error=1e-13)))
    area = curve.integral(0, 1)
    assert (area.value, area.stderr) == (pytest.approx(np.sin(1), abs=1e-13), 0)
    assert curve.roots() == pytest.approx([np.pi / 2], abs=1e-13)


def test_html_escapes_column_names():
    frame = pd.DataFrame({"<b>x": [0, 1, 2], "<script>": [1, 3, 5]})
    html = pls.approximate(data=frame, degree=1)._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_plot_shows_approximation_error():
    from matplotlib import pyplot

    curve = pls.approximate(np.exp, (0, 1), 3)
    figure = curve.plot(np.exp)
    pyplot.close(figure)
    x, errors = figure.axes[1].lines[0].get_data()
    np.testing.assert_allclose(errors, curve(x) - np.exp(x), atol=1e-14)
    with pytest.raises(TypeError, match="holds no rows"):
        curve.plot()


@pytest.mark.parametrize(
    ("start", "width", "size"), [(0, 1, 1), (1e9, 1, 1), (1, 1e-11, 1), (-3, 7, 1e308)]
)
@pytest.mark.parametrize("degree", [5, 14, 41])
def test_search_skips_no_sufficient_degree(start, width, size, degree):
    def peak(x):
        return size / (1 + 30 * ((x - start) / width - 0.3) ** 2)

    limit = pls.approximate(peak, (start, start + width), degree).max_error * 1.000001
    assert pls.approximate(peak, (start, start + width), max_error=limit).degree <= degree


def test_unreachable_error_suggests_pieces():
    x = np.linspace(-1, 1, 101)
    _, message = get_best_error_and_message(x, np.abs(x), max_error=1e-6, max_degree=5)
    assert "knot_count='auto' (--knot-count auto)" in message
    assert pls.approximate(x, np.abs(x), max_error=1e-6, knot_count="auto").max_error <= 1e-6
