"""The `at` of `smooth`: a list of points or a regular grid, in the same steps as the rows' x."""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Points
from polylsq._core.errors import DataError
from polylsq._core.rows import (
    EXACT_INTEGER_LIMIT,
    as_floats,
    check_exact_integers,
    to_kernel_array,
)
from polylsq._core.sequences import to_decimal_fraction
from polylsq._core.validation import parse_number
from polylsq._core.x_axis import DAY, EPOCH_TICKS, XAxis
from polylsq._input.columns import as_points, materialize_iterator

_MAX_GRID_POINTS = 100_000_000

type RangeGetter = Callable[[], tuple[Fraction, Fraction]]  # the lowest and highest x in use


def parse_points(at: Any, x_axis: XAxis, get_x_range: RangeGetter) -> Points:
    """Return finite float64 or int64 positions, with one axis or none."""
    if _is_grid_text(at, x_axis):
        at = _parse_grid_text(at, x_axis)
    if isinstance(at, slice):
        return _build_grid(at, x_axis, get_x_range)
    if isinstance(at, list) and (grids := [item for item in at if _is_grid_text(item, x_axis)]):
        raise ValueError(f"at has {grids[0]!r} in a list; give either points or a single grid")
    points = as_points(materialize_iterator(at), x_axis)
    if points.values.ndim > 1:
        raise ValueError(
            f"at must be one point or a list of points, but its shape is {points.values.shape}; "
            "every series is evaluated at the same points"
        )
    values = to_kernel_array(points.values)
    if not (is_finite := np.isfinite(as_floats(values))).all():
        raise ValueError(f"at is missing or infinite at index {is_finite.argmin()}; remove it")
    return Points(values.astype(np.int64 if values.dtype.kind == "i" else np.float64), points.tick)


def _is_grid_text(value: Any, x_axis: XAxis) -> bool:
    has_colon = isinstance(value, str) and ":" in value
    return has_colon and (x_axis.kind == "number" or not x_axis.as_time(value))


def _parse_grid_text(text: str, x_axis: XAxis) -> slice:
    """A time of day has colons too, so every split into three fields is tried."""
    fields, grids, invalid_grids = text.split(":"), [], []
    for i, j in itertools.combinations(range(1, min(len(fields), 13)), 2):
        texts = (":".join(part).strip() for part in (fields[:i], fields[i:j], fields[j:]))
        grid = slice(*(parse_number(part) if part else None for part in texts))
        try:
            _parse_grid(grid, x_axis)
        except ValueError, TypeError:
            if len(fields) == 3:
                raise
            if all(end is None or x_axis.as_time(end) for end in (grid.start, grid.stop)):
                invalid_grids.append(grid)
        else:
            grids.append(grid)
    if invalid_grids and not grids:  # its error is more specific, such as a missing time zone
        _parse_grid(invalid_grids[-1], x_axis)
    if len(grids) != 1:
        step = "0.5" if x_axis.kind == "number" else "5min"
        raise ValueError(
            f"at must be points or a grid START:STOP:STEP, not {text!r}; "
            f"'::{step}' is a grid over the range of x"
        )
    return grids[0]


def _parse_grid(grid: slice, x_axis: XAxis) -> tuple[Fraction | None, Fraction | None, Fraction]:
    if grid.step is None:
        raise ValueError("the grid in at has no step; give START:STOP:STEP")
    start, stop = (
        None
        if end is None
        else to_decimal_fraction(x_axis.parse_position(end, f"the {name} of at"))
        for name, end in (("start", grid.start), ("stop", grid.stop))
    )
    return start, stop, to_decimal_fraction(x_axis.parse_length(grid.step, "the step of at"))


def _build_grid(grid: slice, x_axis: XAxis, get_x_range: RangeGetter) -> Points:
    """The stop is inclusive. Without a start, the points are multiples of the step."""
    start, stop, step = _parse_grid(grid, x_axis)
    if start is None or stop is None:
        low, high = get_x_range()
        start = math.ceil(low / step) * step if start is None else start
        stop = high if stop is None else stop
    if not 0 < (count := (stop - start) // step + 1) <= _MAX_GRID_POINTS:
        first, last = (x_axis.format_position(end) for end in (start, stop))
        raise ValueError(
            f"the grid in at, from {first} to {last} in steps of {grid.step}, has "
            f"{max(count, 0):,} points; it needs from 1 to {_MAX_GRID_POINTS:,}"
        )
    denominator = math.lcm(start.denominator, step.denominator)
    magnitude = max(abs(start), abs(stop), step, Fraction(1))
    if x_axis.kind == "number" and (denominator > 1 or magnitude >= 2**62):
        if magnitude * denominator >= EXACT_INTEGER_LIMIT // 2:
            return Points(float(start) + np.arange(count) * float(step))
        # One division gives the float that is nearest to each decimal.
        numerators = int(start * denominator) + np.arange(count) * int(step * denominator)
        return Points(numerators / denominator)
    ticks = [1] if x_axis.kind == "number" else [DAY, *EPOCH_TICKS.values()]
    tick = next((tick for tick in ticks if start % tick == step % tick == 0), 1)
    if magnitude / tick >= 2**63 or step < 1:
        raise ValueError(f"the step of at, {grid.step}, is too small for its times; increase it")
    return Points(round(start / tick) + np.arange(count) * round(step / tick), float(tick))


def align_points(x: Array, step: Fraction, points: Points) -> tuple[Array, Array, Fraction]:
    """Return x and the points in one dtype, and the length of one step of both.

    `step` is the length of one step of the given x.
    """
    at, ratio = points.values.reshape(-1), Fraction(points.tick) / step
    if at.dtype.kind == "f" and x.dtype.kind == "i":
        # A decimal such as 0.3 is three steps of 0.1, although the floats differ.
        scaled = at * ratio.numerator / float(ratio.denominator)
        tolerance = 0 if ratio == 1 else 2.0**-51
        is_integer = abs(scaled - np.rint(scaled)) <= tolerance * abs(scaled)
        at, ratio = np.where(is_integer, np.rint(scaled), scaled), Fraction(1)
        if is_integer.all() and abs(at).max(initial=0) < 2**63:
            at = at.astype(np.int64)
    if at.dtype.kind == "f":
        check_exact_integers(x, "at has a non-integer point, and x")
        return as_floats(x), at * ratio.numerator / float(ratio.denominator), step
    if x.dtype.kind == "f":
        if ratio.numerator == 1 and ratio.denominator < 2**63:  # avoids rounding twice
            quotient, remainder = np.divmod(at, ratio.denominator)
            return x, quotient + remainder / ratio.denominator, step
        return x, at * float(ratio), step
    if not (divisor := int(np.gcd.reduce(at))):
        return x, at, step
    at, ratio = at // divisor, ratio * divisor
    limits = (max(-int(a.min(initial=0)), int(a.max(initial=1))) for a in (x, at))
    if (
        max(map(math.prod, zip(limits, (ratio.denominator, abs(ratio.numerator)), strict=True)))
        < 2**63
    ):
        return x * ratio.denominator, at * ratio.numerator, step / ratio.denominator
    if abs(x).max(initial=0) > EXACT_INTEGER_LIMIT:
        raise DataError("x and at overflow int64 at their common resolution; round x, or at")
    return as_floats(x), at * float(ratio), step
