"""Finds the piece that each x lies in, or the rows of each piece if x is sorted."""

from math import inf

from polylsq._kernels.jit import memory, simd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView
from polylsq._kernels.regression import domain

_BLOCK_ROWS = 128
_SAMPLE_ROWS = 32


def locate_pieces(
    knots: ArrayView, series: ArrayView, x: ArrayView, remainders: ArrayView, out: ArrayView,
    piece_count: int,
) -> int:  # fmt: skip
    """A row of `knots` has the double-double start of each piece; the first is not read.

    It has a row for each series, or one for all. `series` is empty for a single series. A series
    index of -1 gives -1, and NaN is in the first piece.
    """
    starts, values, indices = knots.floats, x.floats, out.integers
    has_series, has_tables = series.row_count > 0, knots.row_count > 1 and series.row_count > 0
    for first in range(0, x.row_count, _BLOCK_ROWS):
        stop, length = min(first + _BLOCK_ROWS, x.row_count), piece_count
        for row in range(first, stop):
            indices[row] = max(series.integers[row], 0) * piece_count if has_tables else 0
        # A binary search without branches. Each step covers the block, so that its loads overlap.
        while length > 1:
            half = length >> 1
            for row in range(first, stop):
                indices[row] += half * (starts[2 * (indices[row] + half)] <= values[row])
            length -= half
        for row in range(first, stop):
            series_index, index = series.integers[row] if has_series else 0, indices[row]
            offset = max(series_index, 0) * piece_count if has_tables else 0
            while starts[2 * index] == values[row] and index > offset:
                remainder = remainders.floats[row] if remainders.row_count else 0.0
                if starts[2 * index + 1] <= remainder:
                    break
                index -= 1
            indices[row] = series_index * piece_count + index - offset if series_index >= 0 else -1
    return 0


def find_piece_bounds(starts: ArrayView, x: ArrayView, tick: float, out: ArrayView) -> int:
    """Search as if x were sorted, with missing values last. Return 1 if a sample disproves that."""
    row_count, bounds, highest = x.row_count, out.integers, -inf
    for row in range(0, row_count, row_count // _SAMPLE_ROWS + 1):
        value = _load_position(x, row, tick)[0]
        if value < highest:
            return 1
        highest = value if value > highest else highest
    bounds[0], bounds[starts.row_count] = 0, row_count
    for piece in range(1, starts.row_count):
        knot, low, high, step = starts[piece].floats, bounds[piece - 1], row_count, 1
        while low < high:  # the step doubles, so a short piece takes few steps
            row = low + min(step - 1, (high - low) >> 1)
            value, remainder = _load_position(x, row, tick)
            if value < knot[0] or (value == knot[0] and remainder < knot[1]):
                low, step = row + 1, min(2 * step, row_count)
            else:
                high = row
        bounds[piece] = low
    return 0


@routine
def _load_position(x: ArrayView, row: int, tick: float) -> tuple[float, float]:
    raw = memory.load_float32(x, row * x.row_stride) if x.is_float32 else x[row].floats[0]
    exact = domain.subtract_anchor(simd.splat(raw), x.is_integer, tick, simd.splat(0.0))
    return exact.hi[0], exact.lo[0]
