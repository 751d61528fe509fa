"""Addition, subtraction, truncation and fields of NormalEquations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls
from polylsq._core.model import Model
from polylsq._core.options import EQUAL_NOISE
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.solving import Solution

X = np.linspace(0, 10, 40)
Y = np.cos(X)
KEYS = np.arange(40) % 2


def accumulate(rows=slice(None), degree=3, is_grouped=False):
    fit = pls.fit(X[rows], Y[rows], degree, by=KEYS[rows] if is_grouped else None)
    return fit._solution.equations


def solve(equations):
    return Solution(equations, Model(equations.degree), EQUAL_NOISE)


def assert_same_solution(actual, expected):
    assert_array_equal(actual.row_counts, expected.row_counts)
    assert_allclose(solve(actual).coef, solve(expected).coef, rtol=1e-14)
    assert_allclose(solve(actual).ssr, solve(expected).ssr, rtol=1e-14)


def test_fields_describe_the_rows():
    equations = pls.fit([1, 2, 2, 5, 7], [3, -1, 4, 0, np.nan], 1)._solution.equations
    assert (equations.degree, equations.series_count, equations.input_row_count) == (1, 1, 5)
    assert (equations.row_counts[0], equations.dropped_counts[0]) == (4, 1)
    assert (equations.x_range, equations.y_range) == ((1, 5), (-1, 4))
    assert equations.has_invalid_rows


@pytest.mark.parametrize("is_grouped", [False, True])
def test_sum_equals_one_pass(is_grouped):
    first, second = (accumulate(rows, 3, is_grouped) for rows in (slice(15), slice(15, None)))
    total = accumulate(is_grouped=is_grouped)
    assert_same_solution(first + second, total)
    assert (first + second).has_same_rows(total)
    assert not first.has_same_rows(total)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_subtraction_removes_rows(is_grouped):
    difference = accumulate(is_grouped=is_grouped) - accumulate(slice(10, 20), 3, is_grouped)
    assert_same_solution(difference, accumulate(np.r_[:10, 20:40], 3, is_grouped))


@pytest.mark.parametrize("degree", range(4))
def test_truncation_equals_a_lower_degree(degree):
    assert_same_solution(accumulate().truncate(degree), accumulate(degree=degree))


def test_subset_selects_a_series():
    assert_same_solution(accumulate(is_grouped=True).subset([1]), accumulate(slice(1, None, 2)))


def test_each_series_has_its_own_status():
    y = np.column_stack([Y, np.where(X > 0, np.nan, Y), np.where(X > 9, np.inf, Y)])
    solution = pls.fit(X, y, 2)._solution
    expected = [FitStatus.OK, FitStatus.TOO_FEW_POINTS, FitStatus.BAD_VALUE]
    assert_array_equal(solution.status, expected)
    assert_array_equal(solution.status_texts, ["ok", "too few points", "bad value"])
    assert_array_equal(solution.degree, [2, -1, -1])
