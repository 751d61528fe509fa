"""Sorting rows into runs by group and x, finding their windows, and restoring the input order.

A run is the rows of one group, or all rows, sorted by x. A tie is the set of rows in one run that
have the same x. A centred window never splits a tie. A fault is an invalid value, such as inf.

With `order_by`, that column replaces x in the runs, and the caller's x is their `regressor`.
"""

import math
import operator
from enum import IntEnum
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array, Batch, Block, Floats, Metadata, Points
from polylsq._core.errors import DataError
from polylsq._core.options import WEIGHT_RULES
from polylsq._core.rows import as_floats, compute_even_x, find_outside_range
from polylsq._core.sequences import Length, Runs, Window, to_decimal_fraction
from polylsq._core.validity import (
    check_rows,
    check_time_range,
    compute_weights,
    find_invalid_rows,
    find_missing_rows,
)
from polylsq._core.x_axis import XAxis
from polylsq._kernels import smoothing as kernels
from polylsq._kernels.regression.records import MISSING_INTEGER
from polylsq._regression.grouping import find_groups, parse_integer_keys, sort_row_indices

TASK_ROWS = 32_768  # per thread task
_MAX_RELATIVE_ROUNDING = 2.0**-10  # of a span; x with coarser rounding is treated as exact


class Omission(IntEnum):
    """Why a row has no result."""

    MISSING = 1
    OUTSIDE_X_RANGE = 2
    BAD_VALUE = 3  # anywhere in its series or group


class SortedRows(NamedTuple):
    """Rows sorted into runs. Series that each have their own x are stacked, one run per series."""

    runs: Runs
    order: Array | None  # the input index of each sorted row; None for the identity
    omitted: Array | None  # per input row and column: 0 or an `Omission`
    x: Points  # in input order, as are y and keys
    y: Floats  # rows by series
    keys: pl.DataFrame | None
    metadata: Metadata
    batch: Batch  # with groups, its keys are those of the runs
    step: Fraction  # the length of one step of the runs' x; for times, in nanoseconds
    invalid_value_error: DataError | None = None  # describes the first invalid value in a batch
    order_by: Points | None = None  # in input order

    def to_steps(self, length: Length) -> Length:
        return length if self.step == 1 else to_decimal_fraction(length) / self.step

    def replace_x_with_order_by(self) -> SortedRows:
        """Return the rows with the column that they are sorted by as their x."""
        if self.order_by is None or (column := self.metadata.order_by) is None:
            return self
        metadata = self.metadata._replace(x_name=column.name, x_axis=column.axis)
        return self._replace(x=self.order_by, metadata=metadata, step=Fraction(self.order_by.tick))

    def restore_order(self, values: Array, fill: float = np.nan) -> Array:
        """Map (sorted rows, columns, ...) to (input rows, series, ...)."""
        if self.order is not None:
            restored = np.full((self.y.size // self.runs.y.shape[1], *values.shape[1:]), fill)
            restored = restored.astype(values.dtype, copy=False)
            restored[self.order] = values
            values = restored
        if self.order_by is not None and self.omitted is not None:  # a missing x stays in its run
            values = values.copy()
            values[(self.omitted == Omission.MISSING).any(1)] = fill
        return self._unstack_series(values)

    def restore_statuses(self, codes: Array) -> Array:
        """As `restore_order`, with the negated `Omission` for a row that has no result."""
        codes = self.restore_order(codes, 0)
        if self.omitted is None:
            return codes
        omitted = self._unstack_series(self.omitted)[:, : codes.shape[1]]
        return np.where(omitted, -omitted, codes)

    def get_row_indices(self, run: int) -> Array:
        """The input index of each row in a run."""
        rows = np.arange(*self.runs.bounds[run : run + 2])
        return (rows if self.order is None else self.order[rows]) % max(len(self.y), 1)

    def find_extrapolated(self) -> Array:
        """Whether each input row is outside the range of x that has measurements."""
        x, y, _, bounds = self.runs[:4]
        is_outside = np.ones(y.shape, bool)
        for column, is_present in enumerate(self.runs.find_measurements().T):
            if len(rows := np.flatnonzero(is_present)):
                splits, sizes = np.searchsorted(rows, bounds), np.diff(bounds)
                ends = (splits[:-1], splits[1:] - 1)
                low, high = (np.repeat(x[rows.take(end, mode="clip")], sizes) for end in ends)
                is_outside[:, column] = (x < low) | (x > high)
        return self.restore_order(is_outside, False)

    def _unstack_series(self, values: Array) -> Array:
        if self.x.values.ndim == 1:
            return values
        return values.reshape(*self.y.shape[::-1], *values.shape[2:]).swapaxes(0, 1)


def sort_rows(
    block: Block,
    metadata: Metadata,
    batch: Batch,
    threads: int | None = None,
    *,
    even_step: Length | None = None,
    columns_are_axes: bool = False,
) -> SortedRows:
    """Sort a concatenated block stably. Rows that are already sorted are not copied.

    With `even_step`, x is the row index within each group. With `columns_are_axes`, y's columns are
    the axes of one track, so a fault in one column invalidates all.
    """
    row_count, column_count, group_indices = len(block.y), math.prod(block.y.shape[1:]), None
    if not column_count:
        raise DataError(f"{metadata.y_name} has no series; its shape is {block.y.shape}")
    if block.keys is not None:
        keys = parse_integer_keys(block.keys) if batch.keys_are_text else block.keys
        grouping, group_keys = find_groups(keys, threads)
        group_indices, block = grouping.get_group_indices(), block._replace(keys=keys)
        batch = batch._replace(keys=group_keys, keys_are_text=False)
    x, step = block.x[:], Fraction(block.tick)
    if even_step is not None:
        x, step = (
            _compute_indices_in_groups(row_count, group_indices),
            to_decimal_fraction(even_step),
        )
        points = compute_even_x(x, even_step, metadata.x_axis)
        block = block._replace(x=points.values, tick=points.tick)
    input_x = Points(block.x[:], block.tick)
    x = x if x.dtype.kind == "i" else as_floats(x)
    y = input_y = as_floats(block.y[:]).reshape(row_count, column_count)
    w = None if block.w is None else as_floats(block.w[:])
    w = None if w is None else w.reshape(row_count, column_count if w.ndim > 1 else 1)
    if metadata.noise.kind in WEIGHT_RULES:
        w = as_floats(input_x.values).reshape(row_count, column_count if x.ndim > 1 else 1)
    is_outside = None
    if metadata.selection.x_range:
        is_outside = find_outside_range(input_x.values, block.tick, metadata.selection)
    group_count = 1 if batch.keys is None else len(batch.keys)
    order_by = _get_order_by(block, metadata)
    if x.ndim > 1:
        if columns_are_axes or group_indices is not None:
            subject = "axes" if columns_are_axes else "series of a group"
            raise DataError(f"the {subject} share one x per row, but x has shape {x.shape}")
        input_x = input_x._replace(values=x.reshape(row_count, column_count))
        x, y, w, is_outside = (
            _stack_series(array, row_count, column_count) for array in (x, y, w, is_outside)
        )
        x, is_outside = x[:, 0], None if is_outside is None else is_outside[:, 0]
        group_indices, group_count = np.repeat(np.arange(column_count), row_count), column_count
    regressor, regressors = None, []  # the latter holds it as a column of floats
    if order_by is not None:
        regressor, regressors = x, [as_floats(x)[:, None]]
        x = order_by.values if input_x.values.ndim == 1 else np.tile(order_by.values, column_count)
    if metadata.selection.raise_on_missing:
        is_missing = _find_missing(x, y, w, group_indices, is_outside, *regressors)
        if error := _find_first_fault(block, metadata, is_missing, missing_only=True):
            raise error

    is_strict = group_indices is None and _is_ascending(x, np.greater)
    is_sorted = is_strict or (group_indices is None and _is_ascending(x, np.greater_equal))
    if (metadata.x_axis.kind != "number" or order_by) and even_step is None:
        check_time_range(block, metadata, needs_y=False)
    omitted = None
    if is_outside is not None or not is_sorted:
        is_missing = ~np.isfinite(as_floats(x))
        is_missing |= False if group_indices is None else group_indices < 0
        omitted = is_missing.astype(np.int8) * np.int8(Omission.MISSING)
        omitted[False if is_outside is None else is_outside] = Omission.OUTSIDE_X_RANGE
        omitted = omitted if omitted.any() else None
    order = None if omitted is None else np.flatnonzero(omitted == 0)
    order = order if is_sorted else sort_row_indices(order, group_indices, x)
    if regressors and (is_missing := ~np.isfinite(regressors[0][:, 0])).any():
        omitted = np.maximum(
            is_missing * np.int8(Omission.MISSING), 0 if omitted is None else omitted
        )
    if omitted is not None:
        input_x = _convert_missing_integers(input_x, metadata.x_axis)
        order_by = order_by and _convert_missing_integers(order_by, metadata.window_axis)
    omitted = None if omitted is None else np.repeat(omitted[:, None], y.shape[1], 1)

    invalid_value_error = None
    unchecked_x = None if is_sorted else as_floats(x)[:, None]  # sorted x is known to be finite
    if (faults := find_invalid_rows(metadata.noise, unchecked_x, y, w, *regressors)) is not None:
        faults[False if is_outside is None else is_outside] = False
        faults[False if group_indices is None else group_indices < 0] = False
        invalid_value_error = _find_first_fault(block, metadata, np.asarray(faults.any(1)))
        if invalid_value_error and batch.keys is None and (columns_are_axes or not batch.shape):
            raise invalid_value_error
        is_failed = _propagate_faults(faults, group_indices, group_count, columns_are_axes)
        omitted = np.where(
            is_failed, np.int8(Omission.BAD_VALUE), 0 if omitted is None else omitted
        )
        y = np.where(np.isfinite(y) & ~is_failed, y, np.nan)
    w = None if w is None else compute_weights(metadata.noise, w)
    if regressor is not None:
        y = y if omitted is None else np.where(omitted, np.nan, y)
        regressor = regressor if order is None else regressor[order]

    if order is not None:
        x, y, w = x[order], y.take(order, 0), None if w is None else w.take(order, 0)
    bounds = np.array([0, len(x)])
    if group_indices is not None:
        sorted_groups = group_indices if order is None else group_indices[order]
        bounds = np.searchsorted(sorted_groups, np.arange(group_count + 1))
    runs = Runs(
        x, y, w, bounds, metadata.noise, is_strictly_ascending=is_strict, regressor=regressor
    )
    return SortedRows(
        runs,
        order,
        omitted,
        input_x,
        input_y,
        block.keys,
        metadata,
        batch,
        step,
        invalid_value_error,
        order_by,
    )


def _get_order_by(block: Block, metadata: Metadata) -> Points | None:
    if metadata.order_by is None:
        return None
    values, tick = block.predictors[0].values[:], block.predictors[0].tick
    if values.ndim > 1:
        raise DataError(f"order_by has shape {values.shape}; give one value per row for all series")
    return Points(values if values.dtype.kind == "i" else as_floats(values), tick)


def _convert_missing_integers(points: Points, axis: XAxis) -> Points:
    """Integers have no NaN, so they become floats if any is missing."""
    values = points.values
    if axis.kind == "number" and values.dtype.kind == "i" and (values == MISSING_INTEGER).any():
        return points._replace(values=as_floats(values))
    return points


def _stack_series(values: Array | None, row_count: int, column_count: int) -> Any:
    if values is None:
        return None
    table = values.reshape(row_count, math.prod(values.shape[1:]))
    return np.broadcast_to(table, (row_count, column_count)).T.reshape(-1, 1)


def _compute_indices_in_groups(row_count: int, group_indices: Array | None) -> Array:
    indices = np.arange(row_count)
    if group_indices is not None:
        order = np.argsort(group_indices, kind="stable")
        indices[order] = indices - np.searchsorted(group_indices[order], group_indices[order])
    return indices


def _is_ascending(x: Array, compare: np.ufunc) -> bool:
    """Whether x is ordered and finite. NaN fails every comparison; a missing time sorts first."""
    ends = as_floats(x[[0, -1]] if len(x) else x)
    return bool(np.isfinite(ends).all() and compare(x[1:], x[:-1]).all())


def _find_missing(
    x: Array,
    y: Floats,
    w: Floats | None,
    group_indices: Array | None,
    is_outside: Array | None,
    *regressors: Floats,
) -> Array:
    is_missing = find_missing_rows(as_floats(x)[:, None], y, w, *regressors).any(1)
    is_missing &= True if is_outside is None else ~is_outside
    return np.asarray(is_missing | (False if group_indices is None else group_indices < 0))


def _propagate_faults(
    faults: Array, group_indices: Array | None, group_count: int, columns_are_axes: bool
) -> Array:
    """Extend each fault to all the rows of its series."""
    group_indices = np.zeros(len(faults), np.int64) if group_indices is None else group_indices
    # The extra group is for rows with no key.
    has_fault = np.zeros((group_count + 1, faults.shape[1]), bool)
    rows, columns = np.nonzero(faults)
    has_fault[group_indices[rows], slice(None) if columns_are_axes else columns] = True
    return np.asarray(has_fault[group_indices])


def _find_first_fault(
    block: Block, metadata: Metadata, is_faulty: Array, missing_only: bool = False
) -> DataError | None:
    """The error that `fit` gives for the first faulty row."""
    if not is_faulty.any():
        return None
    row = int(np.argmax(is_faulty)) % len(block.y)
    single_row = block.map_columns(operator.itemgetter(slice(row, row + 1)))._replace(
        locate_row=lambda _: block.locate_row(row),
        keys=None if block.keys is None else block.keys[row : row + 1],
    )
    try:
        check_rows(single_row, metadata, missing_only)
    except DataError as error:
        return DataError(str(error), location=error.location and error.location._replace(row=row))
    return None


class WindowBounds:
    """Finds the range of rows in each row's window."""

    def __init__(self, runs: Runs, window: Window) -> None:
        self._positions = np.ascontiguousarray(runs.x)
        # The variable of the polynomial.
        self.x = self._positions if runs.regressor is None else np.ascontiguousarray(runs.regressor)
        self._run_bounds = np.ascontiguousarray(runs.bounds, np.int64)
        self._window_rows = min(window.rows or 0, len(self.x))
        self._is_trailing = int(window.trailing)
        self._distances = _compute_distances(window, runs.x.dtype.kind != "f")
        self.ties = None if window.trailing else find_ties(runs)
        self._widened_bounds: Array | None = None
        if self.ties and self._window_rows:  # a span depends on x alone, so it never splits a tie
            self._widened_bounds = widen_to_ties(self.find(slice(0, len(self.x)))[0], self.ties)
        if runs.regressor is not None:  # tied rows share a window, but not a result
            self.ties = None

    def find(self, rows: slice) -> tuple[Array, int]:
        """The start and end indices of the windows of `rows`, and an upper bound on length."""
        if self._widened_bounds is not None:
            bounds = np.ascontiguousarray(self._widened_bounds[:, rows])
            return bounds, int((bounds[1] - bounds[0]).max(initial=0))
        bounds = np.empty((2, rows.stop - rows.start), np.int64)
        run = int(self._run_bounds.searchsorted(rows.start, "right")) - 1
        options = self._window_rows, self._distances, self._is_trailing
        max_length = kernels.find_window_edges(
            self._positions, self._run_bounds, run, rows.start, *options, bounds
        )
        return bounds, max_length

    def split_tasks(self) -> list[slice]:
        """Row slices for threads. Each reads a window beyond its rows, so is at least two long."""
        tasks, start, end = [], 0, len(self.x)
        while start < end:
            stop = start + TASK_ROWS
            if stop < end:
                stop = max(stop, start + 2 * self.find(slice(stop, stop + 1))[1])
            tasks.append(slice(start, min(stop, end)))
            start = stop
        return tasks


def widen_to_ties(bounds: Array, ties: Ties) -> Array:
    """Give each tie the union of its rows' windows, extended to whole ties at both ends."""
    starts, ends = bounds[0, ties.bounds[:-1]], bounds[1, ties.bounds[1:] - 1]
    return np.stack([ties.get_starts(starts), ties.get_ends(ends - 1)]).take(ties.indices, 1)


def _compute_distances(window: Window, is_integer: bool) -> Array:
    """The maximum distance in x from a row to another in its window, and across the window."""
    if window.span is None:
        return np.zeros(2)
    if not is_integer:
        span = float(window.span)
        if window.trailing:  # excludes a row that is exactly `span` old, as a tracker does
            return np.array([math.nextafter(span, 0), span, 0])
        return np.array([span / 2, span, span * _MAX_RELATIVE_ROUNDING])
    steps = Fraction(min(window.span, 2**65))
    distance = math.ceil(steps) - 1 if window.trailing else steps // 2
    return np.array([min(size, 2**64 - 1) for size in (distance, math.floor(steps))], np.uint64)


class Ties(NamedTuple):
    """The partition of the rows into ties. A row with a unique x is a tie of size 1."""

    indices: Array  # of each row's tie
    bounds: Array  # the first row of each tie, and the end of the last

    def get_starts(self, rows: Array | slice) -> Array:
        return np.asarray(self.bounds[self.indices[rows]])

    def get_ends(self, rows: Array | slice) -> Array:
        return np.asarray(self.bounds[self.indices[rows] + 1])


def find_ties(runs: Runs) -> Ties | None:
    """Return the ties of all runs, or None if no run repeats an x."""
    if runs.is_strictly_ascending:
        return None
    is_start = np.ones(len(runs.x) + 1, bool)
    np.not_equal(runs.x[1:], runs.x[:-1], out=is_start[1:-1])
    is_start[runs.bounds] = True
    return None if is_start.all() else Ties(is_start[:-1].cumsum() - 1, np.flatnonzero(is_start))
