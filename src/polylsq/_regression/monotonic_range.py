"""Where a monotonic curve reverses, as the constraint applies only within the range of x."""

import numpy as np

from polylsq._core.dataset import Array, Points
from polylsq._regression.chebyshev import create_lines
from polylsq._regression.gram.trend import TrendSolution
from polylsq._regression.piecewise.calculus import PiecewiseProfile
from polylsq._regression.polynomial.calculus import find_turning_points
from polylsq._regression.solving import Solution


def mark_beyond_turning_points(
    solution: Solution, at: Points, group_indices: Array | None
) -> Array:
    """Whether the trend has a turning point between the fitted range and each point."""
    trend = TrendSolution(solution) if solution.terms.others else solution
    if solution.model.pieces:
        turning_x = PiecewiseProfile(trend, 0).piece_turning_points
    else:
        turning_x = find_turning_points(trend.curves.remove_anchor())
    # A turning point at an end of the range may be rounded to just inside it.
    with np.errstate(invalid="ignore"):  # an empty series has infinite ends
        middle = solution.x_offsets.mean(axis=1, keepdims=True)
    low = turning_x.max(axis=1, where=turning_x < middle, initial=-np.inf)
    high = turning_x.min(axis=1, where=turning_x > middle, initial=np.inf)
    x, anchor = Points(at.values, at.tick), solution.equations.anchor
    past_low, past_high = (
        create_lines(anchor, np.where(np.isinf(end), np.nan, end), 0.0).evaluate(x, group_indices)
        for end in (low, high)
    )
    return (past_low < 0) | (past_high > 0)
