"""The root finder and the grid search that inverses, extrema and detection limits share."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls
from polylsq._regression.polynomial import calculus
from polylsq._regression.polynomial.inverse import TASK_READINGS


@pytest.mark.parametrize("power", [1, 3, 9])
@pytest.mark.parametrize("ends", [(-7.0, 10.0), (10.0, -7.0)])
def test_roots_that_are_floats_are_found_exactly(power, ends):
    expected = np.array([-3.3, -1e-3, 0.1, 1 / 3, np.nextafter(10, 0), 10, -7])

    def evaluate(x, rows=slice(None)):
        offsets = x - expected[rows]
        return offsets + offsets**power

    far, near = (np.full(len(expected), end) for end in ends)
    roots = calculus.refine_roots(evaluate, (far, near), (evaluate(far), evaluate(near)))
    assert_array_equal(roots, expected)


def test_a_step_function_is_bracketed_by_adjacent_floats():
    def evaluate(x, rows=None):
        return np.where(x < 0.7, -1e-300, 1.0)

    ends = np.ones(1), np.zeros(1)
    roots = calculus.refine_roots(evaluate, ends, tuple(map(evaluate, ends)))
    assert_array_equal(roots, [np.nextafter(0.7, 0)])


@pytest.mark.parametrize("table_count", [1, 2])
def test_search_rows_counts_items_and_ignores_nan(table_count):
    table = np.tile([1, 2, 2, 5, np.nan], (table_count, 1))
    x = np.array([-np.inf, 1, 2, 3, np.inf, np.nan])
    assert_array_equal(calculus.search_rows(table, np.zeros(6, int), x), [0, 1, 3, 3, 4, 0])


def test_back_calculation_spans_several_tasks():
    x = np.linspace(1, 2, 2 * TASK_READINGS + 5)
    y = 3 * x + np.random.default_rng(0).normal(0, 0.01, len(x))
    slope, intercept = np.polyfit(x, y, 1)
    table = pls.fit(x, y, 1).back_calculate(x, y)
    assert_allclose(table["back_calculated"], (y - intercept) / slope, rtol=1e-12)


def test_back_calculation_of_a_frame_avoids_slow_imports():
    script = """
import sys, polars as pl, polylsq
frame = pl.DataFrame({"x": [1, 2, 3, 4], "y": [2.1, 3.9, 6.2, 7.9]})
polylsq.fit("x", "y", 1, data=frame).back_calculate("x", "y", data=frame)
print(sorted({"narwhals", "scipy.special"} & sys.modules.keys()))
"""
    for _ in range(2):  # the first run may compile kernels, which imports more
        output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "[]"
