"""Window bounds, and the order statistics that robust smoothing needs.

x is sorted within each run: the rows between two `bounds`, which no window crosses. The windows of
n consecutive rows are an int64 array of shape (2, n), with the start rows and the exclusive end
rows. Neither decreases from one row to the next.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit.compiler import multiply_add_wrapping, routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, IntegerPointer


@routine
def _is_within_distance(
    x: ArrayView, left: int, right: int, max_distances: ArrayView, distance_index: int
) -> bool:
    """Return whether x[right] - x[left] is at most `max_distances[distance_index]`."""
    if x.is_integer:
        stored = x.integers
        # The difference may overflow, so compare as unsigned integers.
        sign_bit = -(2**63)
        distance = multiply_add_wrapping(stored[left], -1, stored[right])
        return distance ^ sign_bit <= max_distances.integers[distance_index] ^ sign_bit
    values, limits = x.floats, max_distances.floats
    # Allow for rounding error in x: in float64, 0.8 - 0.6 is greater than 0.2.
    rounding = min((abs(values[right]) + abs(values[left])) * 2.0**-52, limits[2])
    return values[right] - values[left] - rounding <= limits[distance_index]


@routine
def _search_window_start(
    x: ArrayView, start: int, row: int, max_distances: ArrayView, distance_index: int
) -> int:
    """Return the first row from `start` that is within the maximum distance of `row`."""
    end = row
    while start < end:
        middle = (start + end) >> 1
        if _is_within_distance(x, middle, row, max_distances, distance_index):
            end = middle
        else:
            start = middle + 1
    return start


@routine
def _search_window_end(
    x: ArrayView, row: int, end: int, max_distances: ArrayView, distance_index: int
) -> int:
    """Return the first row after `row` that is beyond the maximum distance, or `end`."""
    start = row + 1
    while start < end:
        middle = (start + end) >> 1
        if _is_within_distance(x, row, middle, max_distances, distance_index):
            start = middle + 1
        else:
            end = middle
    return start


def find_window_edges(
    x: ArrayView,
    bounds: ArrayView,
    run: int,
    first_row: int,
    window_rows: int,
    max_distances: ArrayView,
    is_trailing: int,
    out: ArrayView,
) -> int:
    """Write the window bounds of the rows from `first_row`, and return the maximum window length.

    `run` is the run that contains `first_row`. If `window_rows` is 0, windows are defined by a span
    of x. `max_distances` then holds, in the dtype of x, the maximum distance from a row to another
    in its window, and the width of a full window. For floats, a third entry limits the allowance
    for rounding error.
    """
    run_bounds = bounds.integers
    starts, ends = out.integers - first_row, out[1].integers - first_row
    row, end_row, max_length = first_row, first_row + out.column_count, 0
    while row < end_row:
        start, end = run_bounds[run], run_bounds[run + 1]
        stop = min(end, end_row)
        if window_rows:
            rows_before, last_start = (
                (window_rows - 1, end) if is_trailing else (window_rows // 2, end - window_rows)
            )
            for i in range(row, stop):
                low = max(min(i - rows_before, last_start), start)
                starts[i], ends[i] = low, i + 1 if is_trailing else min(low + window_rows, end)
            max_length = max(max_length, min(window_rows, end - start))
        elif row < stop:
            low = _search_window_start(x, start, row, max_distances, 0)
            high = _search_window_end(x, row, end, max_distances, 0)
            # Centred windows are clamped to the first and last full-width windows of the run.
            min_end = _search_window_end(x, start, end, max_distances, 1)
            max_start = _search_window_start(x, start, end - 1, max_distances, 1)
            for i in range(row, stop):
                while not _is_within_distance(x, low, i, max_distances, 0):
                    low += 1
                if is_trailing:
                    starts[i], ends[i] = low, i + 1
                else:
                    high = max(high, i + 1)
                    while high < end and _is_within_distance(x, i, high, max_distances, 0):
                        high += 1
                    starts[i], ends[i] = min(low, max_start), max(high, min_end)
                max_length = max(max_length, ends[i] - starts[i])
        row, run = stop, run + 1
    return max_length


# Running medians, in O(log n) per row, and the quantization step of y.


class MedianHeaps(NamedTuple):
    """Two min-heaps: side 0 holds the negated lower half of a window, and side 1 the upper half.

    They are interleaved: node k of a side is at index 2k + side, and k starts at 1.
    """

    keys: FloatPointer
    slots: IntegerPointer  # the slot of each node; indices 0 and 1 hold the heap sizes
    nodes: IntegerPointer  # the node of each slot; a row keeps its slot while it is in the window


@routine
def _sift_key(heaps: MedianHeaps, side: int, k: int, key: float, slot: int) -> None:
    """Fill the vacant node k with `key`, sifting it up or down to restore the heap order."""
    keys, slots, nodes = heaps
    size, node = slots[side], 2 * k + side
    while True:
        if k > 1 and key < keys[(k & -2) + side]:
            k >>= 1
        else:
            k *= 2
            if k > size:
                break
            k += keys[2 * min(k + 1, size) + side] < keys[2 * k + side]
            if keys[2 * k + side] >= key:
                break
        source = 2 * k + side
        keys[node], slots[node] = keys[source], slots[source]
        nodes[slots[source]], node = node, source
    keys[node], slots[node], nodes[slot] = key, slot, node


@routine
def _push_key(heaps: MedianHeaps, side: int, key: float, slot: int) -> None:
    heaps.slots[side] += 1
    _sift_key(heaps, side, heaps.slots[side], key, slot)


@routine
def _remove_node(heaps: MedianHeaps, node: int) -> None:
    side = node & 1
    last_node = 2 * heaps.slots[side] + side
    heaps.slots[side] -= 1
    if node != last_node:
        _sift_key(heaps, side, node >> 1, heaps.keys[last_node], heaps.slots[last_node])


@routine
def _compute_heap_median(heaps: MedianHeaps) -> float:
    """Rebalance the heaps and return their median, or NaN if they are empty."""
    keys, sizes = heaps.keys, heaps.slots
    while abs(sizes[0] - sizes[1]) > 1:
        side = int(sizes[1] > sizes[0])
        key, slot = keys[2 + side], heaps.slots[2 + side]
        _remove_node(heaps, 2 + side)
        _push_key(heaps, 1 - side, -key, slot)
    if sizes[0] == sizes[1]:
        return keys[3] / 2 - keys[2] / 2 if sizes[0] else math.nan
    return keys[3] if sizes[1] > sizes[0] else -keys[2]


def compute_window_medians(
    values: ArrayView, edges: ArrayView, max_length: int, out: ArrayView
) -> int:
    """Write the median of each window, ignoring NaN. `values` and `out` are (columns, rows)."""
    capacity = 1
    while capacity < max(max_length + 1, LANES):
        capacity *= 2
    vector_count = capacity // LANES
    heap = memory.allocate_heap(5 * vector_count)
    heaps = MedianHeaps(
        heap.floats, (heap + 2 * vector_count).integers, (heap + 4 * vector_count).integers
    )
    keys, sizes = heaps.keys, heaps.slots
    starts, ends = edges.integers, edges[1].integers
    for column in range(values.row_count):
        y, low, high = values[column].floats, 0, 0
        for i in range(edges.column_count):
            if starts[i] >= high:
                sizes[0], sizes[1], low, high = 0, 0, starts[i], starts[i]
            for row in range(low, starts[i]):
                if y[row] == y[row]:
                    _remove_node(heaps, heaps.nodes[row & (capacity - 1)])
            for row in range(high, ends[i]):
                if y[row] == y[row]:
                    is_upper = y[row] > -keys[2] if sizes[0] else sizes[1] > 0 and y[row] > keys[3]
                    _push_key(
                        heaps, int(is_upper), y[row] if is_upper else -y[row], row & (capacity - 1)
                    )
            low, high = starts[i], ends[i]
            out[column].floats[i] = _compute_heap_median(heaps)
    memory.free_heap(heap)
    return 0


def estimate_quantization_steps(
    values: ArrayView, bounds: ArrayView, is_trailing: int, out: ArrayView
) -> int:
    """Write the step to which each run's values are rounded, or 0 if there is none.

    The step is the smallest nonzero second difference, if that recurs in a tenth of the rows. With
    `is_trailing`, each row's estimate uses only the rows up to it.
    """
    run_bounds = bounds.integers
    for column in range(values.row_count):
        y, step = values[column].floats, out[column].floats
        for run in range(bounds.row_count - 1):
            older, previous, min_difference = math.nan, math.nan, math.inf
            match_count, present_count = 0, 0
            for row in range(run_bounds[run], run_bounds[run + 1]):
                if y[row] == y[row]:
                    second_difference = abs((y[row] - previous) - (previous - older))
                    if second_difference > 2.0**-48 * (abs(y[row]) + abs(previous) + abs(older)):
                        if second_difference < 0.99 * min_difference:
                            min_difference, match_count = second_difference, 0
                        match_count += second_difference < 1.01 * min_difference
                    older, previous, present_count = previous, y[row], present_count + 1
                is_quantized = match_count >= 6 and 10 * match_count >= present_count
                step[row] = min_difference if is_quantized else 0.0
            if not is_trailing:
                for row in range(run_bounds[run], run_bounds[run + 1]):
                    step[row] = step[run_bounds[run + 1] - 1]
    return 0
