"""`approximate` with `knot_count="auto"` gives few continuous pieces within `max_error`."""

import functools

import numpy as np
import pytest
from scipy.optimize import linprog

import polylsq as pls

approximate = functools.partial(pls.approximate, knot_count="auto")
X = np.linspace(0, 10, 2001)
Y = np.sin(3 * X)


def compute_minimax_error(x, y, degree):
    design, ones = np.vander(x - x.mean(), degree + 1), np.ones((len(x), 1))
    constraints = np.block([[design, -ones], [-design, -ones]])
    return linprog([0] * (degree + 1) + [1], constraints, np.r_[y, -y], bounds=(None, None)).fun


@pytest.mark.parametrize("degree", [1, 2, 3, 6])
def test_table_is_within_max_error_and_continuous(degree):
    curve = approximate(X, Y, max_error=1e-3, max_degree=degree)
    knots = curve.knots
    assert curve.coef.shape == (len(knots) + 1, degree + 1)
    assert np.abs(curve(X) - Y).max() == curve.max_error <= 1e-3
    np.testing.assert_allclose(curve(knots - 1e-12), curve(knots), rtol=0, atol=1e-11)


def test_first_piece_is_as_long_as_a_linear_program_allows():
    first_knot = approximate(X, Y, max_error=1e-4).knots[0]
    # A knot may move back by 8% of a cubic piece.
    rows, more_rows = (np.flatnonzero(factor * first_knot >= X) for factor in (1, 1.1))
    assert compute_minimax_error(X[rows], Y[rows], 3) <= 1e-4
    assert compute_minimax_error(X[more_rows], Y[more_rows], 3) > 1e-4


def test_few_pieces_share_the_slack_of_the_last():
    # Three lines are within (10/3)²/8 = 1.39 of x², and two are within 3.125.
    curve = approximate(X, X**2, 1, max_error=3)
    assert len(curve.coef) == 3
    assert curve.max_error < 1.5


def test_parabola_needs_the_optimal_number_of_lines():
    # A line is within h²/8 of x² on an interval of width h, so 10 / sqrt(8 * 0.0202) are needed.
    assert len(approximate(X, X**2, 1, max_error=0.0202).coef) == 25


def test_degree_is_the_lowest_that_needs_no_more_pieces():
    assert approximate(X, np.abs(X - 4), max_error=1e-6).coef.shape == (2, 2)
    assert approximate(X, X**2, max_error=1e-6).coef.shape == (1, 3)
    assert approximate(X, X**2, 3, max_error=1e-6).coef.shape == (1, 4)


def test_report_gives_each_piece():
    lines = repr(approximate(np.arange(9), np.abs(np.arange(9) - 4), max_error=1e-9)).splitlines()
    assert [line.split(":")[0] for line in lines[2:4]] == ["x < 4", "x >= 4"]
    assert [line.split()[:2] for line in lines[5:7]] == [["pieces", "degree"], ["2", "1"]]


def test_calculus_applies_to_the_pieces():
    curve = approximate(X, Y, max_error=1e-6)
    np.testing.assert_allclose(curve.to_scipy()(X), curve(X), rtol=0, atol=1e-14)
    np.testing.assert_allclose(curve.roots()[-9:], np.arange(1, 10) * np.pi / 3, rtol=0, atol=1e-6)
    area = curve.integral(0, 10)
    assert area.value == pytest.approx((1 - np.cos(30)) / 3, abs=1e-5)
    assert area.stderr == 0
    assert curve.pieces[1].export("c").startswith("// The polynomial of degree 3.")


def test_quantisation_does_not_fragment_a_long_table():
    x = np.linspace(0, 10, 100_000)
    y = np.round(np.sin(3 * x), 4)
    curve = approximate(x, y, max_error=1e-4)
    assert np.abs(curve(x) - y).max() <= 1e-4
    assert len(curve.coef) <= 1.25 * len(approximate(x, np.sin(3 * x), max_error=5e-5).coef)


def test_rows_may_be_unsorted_repeated_and_missing():
    order = np.random.default_rng(0).permutation(2 * len(X))
    x, y = np.r_[X, X][order], np.r_[Y - 0.004, Y + 0.004][order]
    curve = approximate(np.r_[x, 11], np.r_[y, np.nan], max_error=0.01)
    assert np.abs(curve(x) - y).max() <= 0.01
    assert (curve.to_dict()["n"], curve.to_dict()["n_dropped"]) == (4002, 1)
    assert "4,002 rows (1 dropped as missing)" in repr(curve)


def test_pieces_do_not_oscillate_in_a_gap():
    x = np.r_[np.linspace(0, 0.01, 30), np.linspace(10, 10.01, 30)]
    y = x + np.random.default_rng(1).uniform(-0.01, 0.01, 60)
    assert np.abs(approximate(x, y, 5, max_error=0.011)(X) - X).max() < 0.15


@pytest.mark.parametrize("row_count", [2, 3, 5, 40])
def test_noise_is_interpolated(row_count):
    x, y = np.random.default_rng(row_count).normal(size=(2, row_count))
    assert np.abs(approximate(x, y, max_error=1e-6)(x) - y).max() <= 1e-6


@pytest.mark.parametrize(
    "x",
    [
        np.datetime64("2020-01-01") + np.arange(2001),
        np.datetime64("2020-01-01", "ns") + 1_000_003 * np.arange(2001),
        2**62 + 1001 * np.arange(2001),
        X.astype(np.float32),
        X * 1e-200,
        (X - 5) * 3e307,
    ],
    ids=["days", "nanoseconds", "int64", "float32", "tiny", "huge"],
)
def test_type_and_scale_of_x_do_not_matter(x):
    curve = approximate(x, Y, max_error=1e-3)
    assert np.abs(curve(x) - Y).max() <= curve.max_error <= 1e-3
    assert len(curve.coef) == len(approximate(X, Y, max_error=1e-3).coef)


@pytest.mark.parametrize(
    ("function", "limit"), [(np.sqrt, 1e-5), (np.exp, 1e-10), (lambda x: abs(x - 0.3), 1e-4)]
)
def test_function_is_within_max_error_between_the_nodes(function, limit):
    curve = approximate(function, (0, 1), max_error=limit)
    x = np.r_[np.linspace(0, 1, 100_001), np.geomspace(1e-14, 1, 100_000)]
    assert np.abs(curve(x) - function(x)).max() <= curve.max_error <= limit


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([0, 1, 1, 2], [0, 1, 2, 3]), {"max_error": 0.1}, "the rows at x = 1.0 differ by 1;"),
        ((X, Y), {"max_error": 1e-17}, "rounding in float64 limits"),
        ((X, X), {"max_error": 1e-8, "dtype": "float32"}, "best found is .*; use float64"),
        ((np.floor, (0.5, 1.5)), {"max_error": 0.01}, r"jumps or is too steep near x = 0\.99"),
    ],
)
def test_unreachable_max_error_raises(arguments, options, message):
    with pytest.raises(pls.DataError, match=f"cannot be met: .*{message}"):
        approximate(*arguments, **options)


def test_one_distinct_x_raises():
    with pytest.raises(pls.DataError, match="found 1; omit knot_count"):
        approximate([1, 1], [2, 2], max_error=0.1)


def test_knot_limit_raises(monkeypatch):
    monkeypatch.setattr("polylsq._regression.piecewise.approximation.MAX_KNOTS", 5)
    with pytest.raises(pls.DataError, match="5 knots, the limit, reach only x = "):
        approximate(X, Y, max_error=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"knot_count": 3}, "knot_count must be 'auto', not 3"),
        ({"max_error": None, "degree": 2}, "give max_error"),
        ({"max_degree": 11}, "max_degree with knot_count must be from 1 to 10, not 11"),
        ({"degree": 0}, "degree with knot_count must be from 1 to 10, not 0"),
        ({"degree": 2, "max_degree": 3}, "not both"),
        ({"knots": [1]}, "knots is an option of fit"),
        ({"continuity": 1}, "continuity is an option of fit"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        approximate(X, Y, **{"max_error": 0.1} | options)
