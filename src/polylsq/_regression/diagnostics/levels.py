"""The test for autocorrelation within the levels of a categorical covariate, as in panel data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._regression.design_matrix import DesignMatrix
from polylsq._regression.diagnostics import patterns
from polylsq._regression.diagnostics.inputs import InputRows, sort_by_input

# Over the autocorrelation along x, as curvature and cycles also appear within levels.
_MIN_EXCESS = 0.1
_MIN_SCALE = 1e-8  # relative to sigma; smaller residuals are rounding error


class LevelCorrelation(NamedTuple):
    """For each series, the category within whose levels the residuals are most autocorrelated."""

    inputs: Array  # 0 if none is significant
    level_counts: Floats
    statistics: dict[str, Floats]  # those of `run_durbin_watson_test`


def run_level_correlation_test(
    design: DesignMatrix, inputs: Sequence[InputRows], e: Floats, dof: Floats
) -> LevelCorrelation:
    result = LevelCorrelation(np.zeros(len(dof), np.intp), np.zeros(len(dof)), {})
    categories = [index for index, item in enumerate(inputs) if item.spans is None]
    if not categories or not len(e):
        return result
    best = np.maximum(patterns.compute_tie_averaged_correlation(design, e), 0) + _MIN_EXCESS
    for index in categories:
        rows, by_level = sort_by_input(design, inputs[index].offsets)  # stable, so x ascends
        is_first, residuals = by_level.mark_distinct_x(), e[rows]
        # Each level gets unit variance, or else the noisiest would decide the test alone.
        levels = is_first.cumsum() - 1
        scales = np.sqrt(np.bincount(levels, residuals**2) / np.bincount(levels))[levels]
        standardized = np.where(scales > _MIN_SCALE, residuals / scales, 0)
        is_new = is_first | (np.diff(design.x_offsets[rows], prepend=0) != 0)
        ordered = by_level._replace(z=design.z[:, rows], sorted_x=is_new.cumsum(dtype=float))
        test = patterns.run_durbin_watson_test(ordered, standardized, dof)
        test["autocorrelation_p"] = np.minimum(test["autocorrelation_p"] * len(categories), 1)
        # The reported value omits the pairs of rows that span two levels.
        later, earlier = residuals * ~is_first, np.roll(residuals, 1) * ~is_first
        norms = np.sqrt(design.sum_squares(later) * design.sum_squares(earlier))
        test["autocorrelation"] = design.dot_by_series(later, earlier) / norms
        correlation = patterns.compute_tie_averaged_correlation(ordered, standardized)
        is_best = (correlation > best) & (test["autocorrelation_p"] < patterns.DEFAULT_ALPHA)
        best = np.where(is_best, correlation, best)
        result.inputs[is_best] = index
        result.level_counts[is_best] = design.sum_by_series(is_first)[is_best]
        for name, values in test.items():
            result.statistics[name] = np.where(is_best, values, result.statistics.get(name, np.nan))
    return result
