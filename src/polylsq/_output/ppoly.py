"""Converts a curve to SciPy's piecewise polynomial."""

import math
from fractions import Fraction

import numpy as np
lazy from scipy.interpolate import PPoly

from polylsq._core.dataset import Points
from polylsq._core.x_axis import XAxis
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.solving import Solution


def build_ppoly(solution: Solution, order: int, axis: XAxis) -> PPoly:
    """Derivative `order` of one series. Each piece is expanded about its rounded breakpoint."""
    curves = solution.curves.differentiate(order, solution.model.unit)
    positions = list(map(Fraction, solution.get_exact_x_range(0)))
    if isinstance(curves, PiecewiseCurves):
        knots = curves.starts[0, 1 : 1 + solution.knot_counts[0]].tolist()
        positions[1:1] = (Fraction(high) + Fraction(low) for high, low in knots)
        curves = curves.polynomials
    origin, unit = Fraction(0), Fraction(1)
    if axis.kind != "number":
        origin, unit = Fraction(solution.origin), Fraction(solution.model.unit)
    breakpoints = [float((position - origin) / unit) for position in positions]
    offsets = [
        float(origin + Fraction(breakpoint) * unit - curves.get_exact_centre(index))
        for index, breakpoint in enumerate(breakpoints[:-1])
    ]
    curves, at, indices = curves.remove_centre(), Points(np.array(offsets)), np.arange(len(offsets))
    coefficients = [
        curves.differentiate(power, unit).evaluate(at, indices) / math.factorial(power)
        for power in range(max(solution.get_degree() - order, 0), -1, -1)
    ]
    return PPoly(np.array(coefficients), breakpoints)
