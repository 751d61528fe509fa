"""The curves that bound a band within the confidence intervals of knots that were searched for."""

import numpy as np

from polylsq._core.pieces import LOW_OFFSET
from polylsq._regression.chebyshev import Curves
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.piecewise.equations import PiecewiseEquations

_OPEN_END = 1 - 2.0**-30  # the row at the low limit of a jump belongs to the piece on its left


def move_knots(curves: Curves, equations: NormalEquations, limit: int) -> PiecewiseCurves:
    """The same pieces, extended so that they change at one `limit` of each knot's interval."""
    assert isinstance(curves, PiecewiseCurves) and isinstance(equations, PiecewiseEquations)
    moved = curves.with_records(curves.records.copy())
    offsets = equations.knot_fields[..., limit] * (_OPEN_END if limit == LOW_OFFSET else 1)
    is_present, knots = np.isfinite(offsets), moved.starts[:, 1:]
    high, low = knots[is_present].T
    low = low + offsets[is_present]
    rounded = high + low
    knots[is_present] = np.column_stack([rounded, high - rounded + low])
    return moved
