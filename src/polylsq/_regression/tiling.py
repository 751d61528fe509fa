"""Splits a block of any shape and memory order into tasks, without copying it.

A plane is a 2-D view of a block, as rows by series, and a cell is one of its values. A tile is the
part of a plane that one task processes. A segment is the rows that a kernel processes as a unit.
The split depends only on the block, so results are identical for any thread count.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, ChunkedColumn, Column
from polylsq._core.threads import split_range
from polylsq._kernels.regression.records import LANES, MAX_BATCH_VECTORS, MAX_SEGMENT_ROWS

TASK_CELLS = 2**18  # the default tile size
# A smaller task size for input that NumPy copies first, so that the copy stays in the cache.
COPIED_CELLS = 2**16
_MIN_LARGE_TASKS = 16  # enough to balance the load of the threads


class Tile(NamedTuple):
    rows: slice
    columns: slice
    part: int  # the index of the tile along the rows


def iterate_planes(arrays: Sequence[Any]) -> Iterator[tuple[slice, list[Any]]]:
    """Yield a slice of the batch's series, and 2-D views with one column for each of them.

    The first array has the shape (rows, *batch), as do the others, unless they are None or 1-D.
    """
    row_count, *batch_shape = arrays[0].shape
    if len(batch_shape) < 2 or not arrays[0].size:
        series_count = math.prod(batch_shape)
        planes = [_reshape_to_plane(array, (row_count, series_count)) for array in arrays]
        yield slice(0, series_count), planes
        return
    # Flatten as many trailing axes as the strides allow, and loop over the others.
    for leading_count in range(len(batch_shape)):
        with contextlib.suppress(ValueError):
            shape = [*batch_shape[:leading_count], math.prod(batch_shape[leading_count:])]
            arrays = [_reshape_to_plane(array, (row_count, *shape)) for array in arrays]
            break
    # Prefer the axis with the smallest stride, and otherwise the longest.
    strides = [
        abs(s) if size >= LANES else math.inf
        for s, size in zip(arrays[0].strides[1:], shape, strict=True)
    ]
    column_axis = min(range(len(shape)), key=lambda axis: (strides[axis], -shape[axis]))
    step = math.prod(shape[column_axis + 1 :])
    for index in np.ndindex(*shape[:column_axis], 1, *shape[column_axis + 1 :]):
        first = int(np.ravel_multi_index(index, shape))
        selector = (slice(None), *index[:column_axis], slice(None), *index[column_axis + 1 :])
        views = [array[selector] if _has_series_axis(array) else array for array in arrays]
        yield slice(first, first + step * shape[column_axis], step), views


def _has_series_axis(array: Any) -> bool:
    return array is not None and array.ndim > 1


def _reshape_to_plane(array: Any, shape: tuple[int, ...]) -> Any:
    if not _has_series_axis(array) or array.shape == shape:
        return array
    return array.reshape(shape, copy=False)


def select_columns(array: Any, columns: slice) -> Any:
    return array[:, columns] if _has_series_axis(array) else array


def _is_interleaved(plane: Any) -> bool:
    """Whether the series are closer together in memory than the rows of one series."""
    has_several_series = _has_series_axis(plane) and plane.shape[1] > 1
    return has_several_series and abs(plane.strides[1]) < abs(plane.strides[0])


def get_segment_row_count(plane: Any) -> int:
    """Interleaved series get shorter segments, so that several fill the SIMD lanes together."""
    fills_lanes = _is_interleaved(plane) and plane.shape[1] > LANES // 2
    return MAX_BATCH_VECTORS if fills_lanes else MAX_SEGMENT_ROWS


def get_task_cell_count(cell_count: int, degree: int) -> int:
    """A low degree gets larger tasks, as each costs about 0.1 ms of interpreter time."""
    return max(min(cell_count // _MIN_LARGE_TASKS, 8 * TASK_CELLS // (degree + 1)), TASK_CELLS)


def split_into_tiles(plane: Column, cells: int, *others: Column | None) -> list[Tile]:
    """Return tiles of about `cells` cells, which respect the chunk boundaries of all columns."""
    row_count, series_count = len(plane), math.prod(plane.shape[1:])
    segment_rows = get_segment_row_count(plane)
    width = cells // max(min(row_count, segment_rows if _is_interleaved(plane) else cells), 1)
    width = width // LANES * LANES or width
    step = max(cells // max(min(width, series_count), 1) // segment_rows, 1) * segment_rows
    row_slices = split_rows(
        row_count, row_count if row_count * width <= cells else step, plane, *others
    )
    return [
        Tile(rows, columns, part)
        for columns in split_range(series_count, width)
        for part, rows in enumerate(row_slices)
    ]


def split_rows(row_count: int, step: int, *columns: Column | None) -> list[slice]:
    """Return slices of at most `step` rows, which also end at the columns' chunk boundaries."""
    chunked = [column for column in columns if isinstance(column, ChunkedColumn)]
    edges = [0]
    for bound in sorted({bound for column in chunked for bound in column.bounds[1:-1]}):
        if bound - edges[-1] >= 2 * MAX_SEGMENT_ROWS and bound < row_count:  # join small chunks
            edges.append(bound)
    intervals = itertools.pairwise([*edges, row_count])
    return [span for start, stop in intervals for span in split_span(start, stop, max(step, 1))]


def split_span(start: int, stop: int, step: int) -> list[slice]:
    return [slice(start + s.start, start + s.stop) for s in split_range(stop - start, step)]


@functools.lru_cache(maxsize=64)
def get_segment_bounds(row_count: int, segment_rows: int = MAX_SEGMENT_ROWS) -> Array:
    """Return the start of each segment and the end of the last. No rows give one empty segment."""
    return np.append(np.arange(0, max(row_count, 1), segment_rows), row_count)


def split_into_segments(edges: Array, segment_rows: int) -> tuple[Array, Array]:
    """Split the ranges between `edges` into segments. An empty range has one empty segment.

    Return the segments' bounds in rows, and the ranges' bounds in segments.
    """
    counts = np.maximum(-((edges[:-1] - edges[1:]) // segment_rows), 1)
    first_segments = np.append(0, counts.cumsum())
    starts = (edges[:-1] - first_segments[:-1] * segment_rows).repeat(counts)
    return np.append(starts + np.arange(len(starts)) * segment_rows, edges[-1]), first_segments


def repeat_bounds(bounds: Array, count: int) -> Array:
    """Return the bounds of `count` consecutive copies of the ranges between `bounds`."""
    return np.append(0, np.arange(count)[:, None] * bounds[-1] + bounds[1:])


def flatten_cells(values: Array, shape: tuple[int, ...]) -> Array:
    """Concatenate the series of an array that has y's `shape`, or one value per row."""
    if len(shape) == 1:
        return values
    return np.broadcast_to(np.moveaxis(values, 0, -1), (*shape[1:], shape[0])).reshape(-1)
