"""The tests for heteroscedasticity along every input, and the choice of the most significant."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._regression.design_matrix import DesignMatrix
from polylsq._regression.diagnostics.inputs import InputRows, sort_by_input
from polylsq._regression.diagnostics.patterns import (
    LeveneTest,
    ScaleTrend,
    fit_scale_trend,
    run_levene_test,
)

_MIN_LEVEL_ROWS = 10
_MAX_LEVEL_DEVIATION = 3  # in the level's standard deviations
_NORMAL_MEDIAN = 0.6745  # of the absolute value of standard normal noise
_ROW_FIELDS = ("positions", "sigmas")  # the other fields of a test have an item for each series


def fit_scale_trends(
    design: DesignMatrix, inputs: Sequence[InputRows], e: Floats, variance_factors: Floats
) -> dict[int, ScaleTrend]:
    """A trend for the index of each numeric input."""
    return {
        index: fit_scale_trend(design, item.compute_positions(design), e, variance_factors)
        for index, item in enumerate(inputs)
        if item.spans is not None
    }


def run_levene_tests(
    design: DesignMatrix,
    inputs: Sequence[InputRows],
    e: Floats,
    variance_factors: Floats,
    is_excluded: Array,
) -> dict[int, LeveneTest]:
    """A test for the index of each input. The rows of one level are tied, so they stay together."""
    tests = {0: run_levene_test(design, e, variance_factors, is_excluded)}
    for index, item in enumerate(inputs[1:], 1):
        rows, sorted_design = sort_by_input(design, item.offsets)
        # An interval of the test may hold levels of unequal variance, and the rows of a noisy
        # level may have been mistaken for outliers.
        level_sigmas = _estimate_level_sigmas(sorted_design, e[rows]) if item.spans is None else 0
        is_outlier = is_excluded[rows] & ~(np.abs(e[rows]) < _MAX_LEVEL_DEVIATION * level_sigmas)
        test = run_levene_test(sorted_design, e[rows], variance_factors[rows], is_outlier)
        tests[index] = test._replace(sigmas=np.empty(len(e)))
        tests[index].sigmas[rows] = np.fmax(test.sigmas, level_sigmas)
    return tests


def _estimate_level_sigmas(by_level: DesignMatrix, e: Floats) -> Floats:
    """The robust standard deviation in each row's level; 0 in a small level."""
    is_first, magnitudes = by_level.mark_distinct_x(), np.abs(e)
    starts = np.flatnonzero(is_first)
    counts = np.diff(starts, append=len(e))
    medians = magnitudes[np.lexsort([magnitudes, is_first.cumsum()])[starts + counts // 2]]
    return np.where(counts >= _MIN_LEVEL_ROWS, medians / _NORMAL_MEDIAN, 0).repeat(counts)


def select_test[Test: (ScaleTrend, LeveneTest)](
    design: DesignMatrix, tests: Mapping[int, Test]
) -> tuple[Array, Test]:
    """Each series' most significant input, and its test with a Bonferroni-adjusted p-value."""
    candidates = list(tests.values())
    best = np.nan_to_num([test.p for test in candidates], nan=2).argmin(axis=0)
    selected = candidates[0]
    for rank, test in enumerate(candidates[1:], 1):
        is_best, is_best_row = best == rank, design.broadcast_rows(best == rank)
        fields: list[Any] = [
            np.where(is_best_row if name in _ROW_FIELDS else is_best, new, old)
            for name, new, old in zip(test._fields, test, selected, strict=True)
        ]
        selected = type(test)(*fields)
    p = np.minimum(selected.p * len(candidates), 1)
    return np.array(list(tests))[best], selected._replace(p=p)
