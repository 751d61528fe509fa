"""Converts rows to the scaled nodes of the fixed-interval smoother; see `fields`."""

import math

from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit import memory, simd
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer
from polylsq._kernels.kalman import fields

Rows = tuple[ArrayView, ArrayView, ArrayView]  # x, y, w


@routine
def _load_cell(array: ArrayView, row: int, column: int) -> float:
    always_inline()
    offset = row * array.row_stride + column * array.column_stride
    return memory.get_pointer(array, offset).floats[0]


@routine
def _compute_distance(x: ArrayView, first: int, last: int) -> tuple[float, float]:
    """Return x[last] - x[first] and its rounding error. Integers are split to avoid overflow."""
    always_inline()
    if x.is_integer:
        low, high = x[first].integers[0], x[last].integers[0]
        a, b = float((high >> 11) - (low >> 11)) * 2048.0, float((high & 2047) - (low & 2047))
    else:
        a, b = x[last].floats[0], -x[first].floats[0]
    distance = dd.two_sum(simd.splat(a), simd.splat(b))
    return distance.hi[0], distance.lo[0]


@routine
def _choose_scale(magnitude: float) -> float:
    """Return the power of two that scales `magnitude` to about 1."""
    exponent = simd.get_exponent(simd.splat(magnitude if magnitude > 0.0 else 1.0))
    return simd.make_power_of_two(simd.maximum(simd.minimum(-exponent, 1000.0), -1000.0))[0]


@routine
def _choose_scales(rows: Rows, start: int, end: int, column: int, summary: FloatPointer) -> None:
    x, y, w = rows
    count, first, last = 0, start, start
    min_y, max_y, max_weight = math.inf, -math.inf, 0.0
    for row in range(start, end):
        value, weight = _load_cell(y, row, column), _load_cell(w, row, column)
        if value == value and weight > 0.0:
            first, last, count = first if count else row, row, count + 1
            min_y, max_y, max_weight = min(min_y, value), max(max_y, value), max(max_weight, weight)
    span = _compute_distance(x, first, last)[0] if count else 0.0
    x_scale, y_scale = _choose_scale(span / max(count, 1)), _choose_scale(max(max_y, -min_y))
    summary[fields.X_SCALE], summary[fields.Y_SCALE] = x_scale, y_scale
    summary[fields.WEIGHT_SCALE] = _choose_scale(max_weight)
    summary[fields.MEASUREMENT_COUNT], summary[fields.SPAN] = float(count), span * x_scale
    summary[fields.Y_RANGE] = max_y * y_scale - min_y * y_scale if count else 0.0


@routine
def _write_nodes(
    rows: Rows, start: int, end: int, column: int, summary: FloatPointer, node: FloatPointer,
    term_count: int, keeps_empty: bool,
) -> None:  # fmt: skip
    x, y, w = rows
    x_scale, y_scale = summary[fields.X_SCALE], summary[fields.Y_SCALE]
    weight_scale = summary[fields.WEIGHT_SCALE]
    recent_rows = memory.allocate_stack(2).integers  # a ring of the last 16 measured x
    distinct_count, total_weight, pure_error, min_span = 0, 0.0, 0.0, math.inf
    previous, row, min_weight = start, start, math.inf
    while row < end:
        # The mean is held as an offset from the first measurement, so a large level cancels.
        first, origin, offset, tie_weight = row, 0.0, 0.0, 0.0
        while row < end and (row == first or _compute_distance(x, first, row)[0] == 0.0):
            value = _load_cell(y, row, column) * y_scale
            weight = _load_cell(w, row, column) * weight_scale
            row += 1
            if not (value == value and weight > 0.0):
                continue
            if tie_weight == 0.0:
                origin = value
            else:
                deviation, gain = value - origin - offset, weight / (tie_weight + weight)
                pure_error += tie_weight * gain * deviation * deviation
                offset += gain * deviation
            tie_weight += weight
        if tie_weight > 0.0:
            if distinct_count >= term_count:
                earlier = recent_rows[(distinct_count - term_count) & 15]
                min_span = min(min_span, _compute_distance(x, earlier, first)[0])
            recent_rows[distinct_count & 15], min_weight = first, min(min_weight, tie_weight)
            distinct_count, total_weight = distinct_count + 1, total_weight + tie_weight
        elif not keeps_empty:
            continue
        if distinct_count == 1 and not keeps_empty:
            previous = first
        step, step_low = _compute_distance(x, previous, first)
        node[fields.STEP], node[fields.STEP_LOW] = step * x_scale, step_low * x_scale
        node[fields.WEIGHT], node[fields.MEAN], node[fields.MEAN_LOW] = tie_weight, origin, offset
        size = fields.NODE_WIDTH * (row - first if keeps_empty else 1)
        for k in range(fields.NODE_WIDTH, size):
            node[k] = 0.0
        node, previous = node + size, first
    summary[fields.DISTINCT_COUNT] = float(distinct_count)
    summary[fields.TOTAL_WEIGHT], summary[fields.PURE_ERROR] = total_weight, pure_error
    summary[fields.MIN_SPAN], summary[fields.MIN_WEIGHT] = min_span * x_scale, min_weight


def collect_nodes(
    x: ArrayView, y: ArrayView, w: ArrayView, bounds: ArrayView, nodes: ArrayView,
    summaries: ArrayView, first_series: int, term_count: int, keeps_empty: int,
) -> int:  # fmt: skip
    """Write the nodes and the summary of each series from `first_series`, in run-major order."""
    rows = x, y, w
    for index in range(summaries.row_count):
        run, column = divmod(first_series + index, y.column_count)
        start, end = bounds[run].integers[0], bounds[run + 1].integers[0]
        summary, node = summaries[index].floats, nodes[column * y.row_count + start].floats
        _choose_scales(rows, start, end, column, summary)
        _write_nodes(rows, start, end, column, summary, node, term_count, keeps_empty > 0)
    return 0
