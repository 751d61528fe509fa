"""Fits constrained with `through`, against Lagrange multipliers in rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from flint import fmpq_mat
from numpy.testing import assert_allclose
from oracle import as_rational

import polylsq as pls


def round_to_floats(numbers):
    return np.array([float(Fraction(int(n.p), int(n.q))) for n in numbers])


def build_vandermonde(x, size):
    return fmpq_mat([[as_rational(value) ** k for k in range(size)] for value in x])


def solve_constrained_reference(x, y, degree, points, at):
    """Coefficients, SSR and standard errors, then the curve and its standard error at `at`."""
    size, design = degree + 1, build_vandermonde(x, degree + 1)
    constraints = build_vandermonde([p for p, _ in points], size)
    ys = fmpq_mat([[as_rational(v)] for v in y])
    normal = (design.transpose() * design).tolist()
    top = [row + extra for row, extra in zip(normal, constraints.transpose().tolist(), strict=True)]
    inverse = fmpq_mat(top + [row + [0] * len(points) for row in constraints.tolist()]).inv()
    rhs = (design.transpose() * ys).tolist() + [[as_rational(v)] for _, v in points]
    coef = fmpq_mat((inverse * fmpq_mat(rhs)).tolist()[:size])
    ssr = sum(e * e for e in (ys - design * coef).entries())
    cov = fmpq_mat([row[:size] for row in inverse.tolist()[:size]])
    cov, rows = cov * (ssr / (len(x) - size + len(points))), build_vandermonde(at, size)
    curve_cov = rows * cov * rows.transpose()
    return (
        round_to_floats(coef.entries()),
        round_to_floats([ssr])[0],
        np.sqrt(round_to_floats(cov[k, k] for k in range(size))),
        round_to_floats((rows * coef).entries()),
        np.sqrt(round_to_floats(curve_cov[k, k] for k in range(len(at)))),
    )


@pytest.mark.parametrize("noise", [1, 1e-12])
@pytest.mark.parametrize("offset", [0, 2000, 1.7e9])
@pytest.mark.parametrize(("degree", "point_count"), [(1, 1), (2, 1), (2, 2), (5, 1), (6, 3)])
def test_constrained_fit_matches_exact_solution(degree, point_count, offset, noise):
    rng = np.random.default_rng([degree, point_count])
    x = offset + rng.uniform(0, 10, 25)
    constraint_x = offset + np.array([0.0, 11, 4.5])[:point_count]
    y = 7 + (x - offset) / 3 + noise * rng.normal(size=25)
    points = [(p, 7 + (p - offset) / 3) for p in constraint_x]
    fit, at = pls.fit(x, y, degree, through=points), offset + np.array([-1, 2.5, 12])
    coef, ssr, stderr, value, curve_stderr = solve_constrained_reference(x, y, degree, points, at)
    if noise == 1:
        assert all(abs(actual - c) <= math.ulp(c) for actual, c in zip(fit.coef, coef, strict=True))
    assert (fit.dof, fit.digits) == (25 - degree - 1 + point_count, 15)
    assert_allclose([fit.ssr, *fit.stderr], [ssr, *stderr], rtol=1e-13)
    assert_allclose(np.sqrt(np.diag(fit.cov)), stderr, rtol=1e-13)
    assert_allclose([fit(at), fit.predict(at).stderr], [value, curve_stderr], rtol=1e-13)
    assert fit(constraint_x).tolist() == [y for _, y in points]
    assert not fit.predict(constraint_x).stderr.any()


def test_through_origin_equals_fit_without_intercept():
    x, y = np.arange(1.0, 9), np.random.default_rng(0).normal(size=8)
    fit, expected = (
        pls.fit(x, y, **options)
        for options in ({"degree": 2, "through": (0, 0)}, {"powers": [1, 2]})
    )
    assert fit.coef.tolist() == expected.coef.tolist()
    assert_allclose([*fit.stderr, fit.r2], [*expected.stderr, expected.r2], rtol=1e-14)
    assert "passes through (0, 0)" in str(fit) and "WARNING" not in str(fit)


def test_through_supports_exact_data_single_row_and_automatic_degree():
    assert pls.fit([2], [7], 1, through=(1, 4)).coef.tolist() == [1, 3]
    x = np.arange(10.0)
    assert pls.fit(x, 1 + 3 * x, 4, through=(-1, -2)).coef.tolist() == [1, 3, 0, 0, 0]
    assert pls.fit(x, x**2, through=[(1, 1), (-2, 4)]).coef.tolist() == [0, 0, 1]


def test_through_supports_groups_dates_and_saved_merges(tmp_path):
    days, y = np.arange(1, 41), np.random.default_rng(1).normal(size=40)
    fit = pls.fit(days, y, 2, by=days % 2, through=(0, 5))
    odd = pls.fit(days[::2], y[::2], 2, through=(0, 5))
    assert fit[1].coef.tolist() == odd.coef.tolist()
    dates, options = np.datetime64("2024-01-01") + days, {"through": ("2024-01-01", 5)}
    pls.fit(dates[:20:2], y[:20:2], 2, **options).save(tmp_path / "old")
    rest = pls.moments(dates[20::2], y[20::2], 2, **options)
    total = (pls.load(tmp_path / "old").moments() + rest).fit()
    assert_allclose(total(dates), odd(days), rtol=1e-14)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": 1, "through": [(0, 0), (1, 1)]}, "use degree 2 or higher"),
        ({"degree": 3, "through": [(0, 0), (0, 1)]}, "two points at one x"),
        ({"degree": 3, "through": (0, 1, 2)}, "must be a point"),
        ({"degree": 3, "through": (0, math.nan)}, "finite"),
        ({"powers": [0, 2], "through": (0, 1)}, "not powers"),
        ({"degree": 2, "through": (0, 1), "fractions": 0.5}, "give only one"),
        ({"degree": 4, "through": (1, 1)}, "use degree 3 or lower"),
    ],
)
def test_invalid_through_raises(options, message):
    with pytest.raises(ValueError, match=message):
        pls.fit([1, 2, 3, 4], [1, 2, 4, 7], **options)
