"""The code for x as a function of y, on a range where the curve is monotonic.

The code transforms the reading to s, solves p(t) = s, and transforms t back to x. Each method gives
a t whose residual |p(t) - s| has a bound E. The error of t is then at most the width of the longest
interval over which p changes by E, which is finite even where the slope of p touches zero.
"""

import contextlib
import math
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Floats, Points
from polylsq._core.errors import DataError
from polylsq._core.model import Model
from polylsq._core.options import parse_ranges
from polylsq._core.transforms import restore_values, transform_ranges
from polylsq._core.x_axis import XAxis
from polylsq._output.codegen import transforms
from polylsq._output.codegen.listing import Bisection, Step, format_addend
from polylsq._output.formatting import format_number
from polylsq._regression.piecewise import calculus as piecewise_calculus
from polylsq._regression.piecewise.approximation import UnreachableError, search_pieces
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.piecewise.horner import build_piecewise_form, has_jumps
from polylsq._regression.polynomial import calculus
from polylsq._regression.polynomial.approximation import FunctionTarget
from polylsq._regression.polynomial.horner import (
    AffineMap,
    Argument,
    HornerForm,
    Polynomial,
    build_horner_form,
)
from polylsq._regression.solving import Solution

_NEGLIGIBLE_REVERSAL = 1e-10  # of the curve's range: the tolerance of a monotonic fit
_GRID_SIZE = 257
_APPROXIMATION_TOLERANCES = (1e-7, 1e-5, 1e-3)  # of the range of t, in the order tried
_APPROXIMATION_DEGREE, _MAX_KNOTS = 6, 17  # so that the formula fits in a cell


class Inversion(NamedTuple):
    """Code that gives t from s."""

    form: HornerForm
    error: float  # of t, in the units of the argument
    method: str
    steps: tuple[Step, ...] = ()  # applied to the value of `form`
    bisection: Bisection | None = None


class Branch:
    """A curve in one variable on a range, whose positions are offsets from the anchor."""

    def __init__(self, solution: Solution, order: int, axis: XAxis, x_range: Any = None) -> None:
        self.solution, self.order, self.axis = solution, order, axis
        self.curves = solution.differentiate(solution.curves, order).remove_anchor()
        self.slopes = self.curves.differentiate(1, 1)
        self.anchor = Fraction(solution.equations.anchor[0])
        self.exact_ends = self._limit_range(x_range)
        self.ends = np.array([Fraction(end) - self.anchor for end in self.exact_ends], float)
        module = piecewise_calculus if solution.model.pieces else calculus
        self.turning_points = self._select_inside(module.find_extrema(solution, order))
        fractions = np.sin(np.linspace(0, np.pi / 2, _GRID_SIZE)[1:-1]) ** 2
        inner = [self.ends[0] + np.ptp(self.ends) * fractions, self.turning_points]
        inner.append(self._select_inside(module.find_extrema(solution, order + 1)))
        if isinstance(self.curves, PiecewiseCurves):
            knots = self._select_inside(self.curves.starts[0, 1:, 0])
            inner += [knots, np.nextafter(knots, -np.inf)]
        self.grid = np.sort(np.concatenate([self.ends, *inner]))
        self.values = self.curves.evaluate(Points(self.grid))[0]
        self.limits = np.array([self.values.min(), self.values.max()])
        self.sign = 1 if self.values[-1] > self.values[0] else -1
        rising = self.sign * self.values
        self.reversal = float((np.maximum.accumulate(rising) - rising).max())

    def _select_inside(self, offsets: Floats) -> Floats:
        return np.extract((offsets > self.ends[0]) & (offsets < self.ends[1]), offsets)

    def _limit_range(self, x_range: Any) -> tuple[Fraction | float, ...]:
        fitted = self.solution.get_exact_x_range(0)
        if x_range is None:
            return fitted
        ranges = parse_ranges(x_range, self.axis)
        parts = transform_ranges(self.solution.model.x_transform, ranges)
        overlaps = [(max(low, fitted[0]), min(high, fitted[1])) for low, high in parts]
        overlaps = [(low, high) for low, high in overlaps if low < high]
        if len(ranges) > 1 or not overlaps:
            raise ValueError(
                "x_range must be one pair (low, high) that overlaps the fitted range of x, "
                f"not {x_range!r}"
            )
        return overlaps[0] if len(overlaps) == 1 else fitted  # two are the sides of a pole

    def check_invertible(self) -> None:
        model, remedy = self.solution.model, "give an x_range on one side of it"
        is_reversed = self.reversal > _NEGLIGIBLE_REVERSAL * np.ptp(self.limits)
        if has_jumps(self.solution, self.order) and self.solution.knot_counts[0]:
            cause, remedy = "it jumps at its knots", "export one of f.pieces"
        elif is_reversed and len(self.turning_points):
            cause = f"it turns at x = {self._format_position(self.turning_points[0])}"
        elif not np.ptp(self.limits) > 2.0**-50 * np.abs(self.limits).max():
            cause, remedy = "it is constant", "fit a higher degree"
        elif transforms.has_pole(model.y_transform, self.limits):
            cause = "y_transform='reciprocal' gives it a pole"
        elif transforms.has_pole(model.x_transform, self.ends):
            cause = "x_transform='reciprocal' has a pole at x = 0"
        elif model.y_transform == "sqrt" and self.limits[1] <= 0:
            cause, remedy = "sqrt(y) is negative throughout", "give another x_range"
        else:
            return
        raise DataError(f"inverse=True needs a monotonic curve, but {cause}; {remedy}")

    def _format_position(self, offset: float) -> str:
        position = self.anchor + Fraction(offset)
        if name := self.solution.model.x_transform:
            return format_number(float(restore_values(name, np.array(float(position)))))
        return self.axis.format_position(position)

    def bound_shift(self, residual: float) -> float:
        """The width of the longest interval over which the curve changes by `residual`."""
        (low, high), residual = self.ends, residual + 2 * self.reversal
        nodes = (np.arange(16) + 0.5) / 16  # slopes are integrated, as values would cancel
        narrow, wide = -80.0, 0.0  # binary logarithms of the fraction of the range
        while wide - narrow > 0.02:
            width = (high - low) * 2 ** (middle := (narrow + wide) / 2)
            starts = np.clip(self.grid - width * np.array([[0], [0.5], [1]]), low, high - width)
            slopes = self.slopes.evaluate(Points(starts.reshape(-1, 1) + width * nodes))[0]
            if width * (self.sign * slopes).mean(axis=1).min() >= residual:
                wide = middle
            else:
                narrow = middle
        return float(1.1 * (high - low) * 2**wide)  # the margin covers the quadrature

    def solve_offsets(self, levels: Floats) -> Floats:
        rising = np.maximum.accumulate(self.sign * self.values)
        levels = np.clip(levels, *np.sort(self.values[[0, -1]]))
        left = np.searchsorted(rising[1:-1], self.sign * levels)
        series = np.zeros(len(levels), np.int64)
        grid, values = self.grid[None], self.values[None]
        return calculus.refine_crossings(self.curves, grid, values, series, left, levels)


def build_inversion(branch: Branch, x: Argument, reading: Argument, language: str) -> Inversion:
    """`x` has the range of the branch. `reading` stands for s."""
    solution, arithmetic = branch.solution, x.arithmetic
    if solution.model.pieces:  # every piece is listed, so each needs its own range
        low, high = ((Fraction(end) - x.zero) / x.step for end in solution.get_exact_x_range(0))
        whole = {0: x._replace(low=low, high=high)}
        form = build_piecewise_form(solution, branch.order, whole, arithmetic)
    else:
        form = build_horner_form(solution, branch.order, x, arithmetic)
    if math.isinf(form.error):
        return Inversion(form, math.inf, "")
    is_explicit = not form.pieces and 2 <= len(form.polynomial.coef) <= 3
    if language == "excel" and not is_explicit:
        return _approximate_inverse(branch, x, reading)
    residual = form.error + float(reading.max_rounding)
    if is_explicit:
        inversion, added_residual = _build_closed_form(form, x)
        residual += added_residual
    else:
        step_count = round(-math.log2(arithmetic.roundoff or 1))
        first, last = (arithmetic.format_literal(Decimal(float(end))) for end in (x.low, x.high))
        method = f"by {step_count} steps of bisection" if step_count else "as an implicit equation"
        bisection = Bisection(first, last, step_count, branch.sign > 0)
        inversion = Inversion(form, 0.0, method, (), bisection)
    # This covers the last operations of a closed form, or the width of the final bracket.
    rounding = 4 * arithmetic.roundoff * float(max(abs(x.low), abs(x.high)) + x.high - x.low)
    return inversion._replace(error=branch.bound_shift(residual) / float(x.step) + rounding)


def _build_closed_form(form: HornerForm, x: Argument) -> tuple[Inversion, float]:
    """Solve a0 + a1·u + a2·u² = s. Also return the residual that the formula's rounding adds.

    With d = (s - a0)/a1 and k = a2/a1, u = d/(1/2 + sqrt(1/4 + k·d)). This root is on the same side
    of the vertex as the centre, and its denominator does not cancel.
    """
    arithmetic, mapping = x.arithmetic, form.mappings[0]
    texts = [None if a is None else str(a) for a in form.polynomial.coef[::-1]]
    _, a1, *a2 = (Decimal(arithmetic.parse_literal(text or "0")) for text in texts)
    scale = mapping.parse_literals(x)[1]
    if not a1:
        return Inversion(form, math.inf, ""), math.inf
    exact = [1 / (a1 * scale), *(a * scale / a1 for a in a2)]
    literals = list(map(arithmetic.format_literal, exact))
    literal_error = max(
        abs(float(Decimal(arithmetic.parse_literal(text)) / value - 1))
        for text, value in zip(literals, exact, strict=True)
    )
    line = Polynomial(0, [literals[0], None if a2 else mapping.centre])
    inverse = form._replace(mappings={0: AffineMap(texts[0])}, polynomial=line)
    steps: tuple[Step, ...] = ()
    if a2:
        product, centre = format_addend(literals[1]), format_addend(mapping.centre)
        code = f"v / (0.5 + sqrt(fmax(0.25{product} * v, 0.0))){centre}"
        steps = (Step(code, rf"v / (0.5 + \sqrt{{0.25{product}\,v}}){centre}"),)
    residual = (8 * arithmetic.roundoff + 4 * literal_error) * form.value_range
    return Inversion(inverse, 0.0, "in closed form", steps), residual


def _approximate_inverse(branch: Branch, x: Argument, reading: Argument) -> Inversion:
    """Continuous pieces, for a language without loops."""

    def solve_positions(levels: Floats) -> Floats:
        start = float((branch.anchor - x.zero) / x.step)
        return start + branch.solve_offsets(levels) / float(x.step)

    arithmetic = x.arithmetic
    for tolerance in _APPROXIMATION_TOLERANCES:
        target = FunctionTarget(solve_positions, float(reading.low), float(reading.high), None)
        limit, model = tolerance * float(x.high - x.low), Model(_APPROXIMATION_DEGREE)
        with contextlib.suppress(UnreachableError):
            best = search_pieces(target, model, 3, limit, lambda _: 0.0)
            if best.solution.knot_counts[0] <= _MAX_KNOTS:
                form = build_piecewise_form(best.solution, 0, {0: reading}, arithmetic)
                error = 1.1 * best.error + form.error + branch.bound_shift(0) / float(x.step)
                return Inversion(form, error, "by a polynomial approximation")
    raise DataError(
        f"inverse=True needs more than {_MAX_KNOTS + 1} pieces in Excel, because the curve is "
        "nearly flat somewhere or has many kinks; narrow x_range, or choose c or python"
    )
