"""Flattens a grid to rows. A grid is the two or more axes of y that the variables span.

Its cells in C order are the rows, and the other axes of y are series.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
lazy import dask.array as da

from polylsq._core.dataset import Array, Column, GridColumn, Labels, read_grid_cells
from polylsq._core.errors import DataError
from polylsq._core.libraries import is_dask_array, is_dask_backed, is_dask_frame
from polylsq._input.arguments import (
    InputColumns,
    check_aligned,
    check_data_array,
    get_series_labels,
)
from polylsq._input.columns import count_axes, get_shape, materialize_column
from polylsq._input.frames import is_xarray, stack_series, wrap_like


@dataclass(frozen=True)
class Grid:
    y: Any  # in the caller's container
    axes: tuple[int, ...]  # those of y that the grid spans, then the others
    shape: tuple[int, ...]
    series_shape: tuple[int, ...]

    @classmethod
    def create(cls, y: Any, grid_axes: tuple[int, ...], series_axes: Any = None) -> Grid:
        """The series are in the order of `series_axes`, which defaults to their order in y."""
        shape = get_shape(y)
        if series_axes is None:
            series_axes = [axis for axis in range(len(shape)) if axis not in grid_axes]
        grid_shape, series_shape = (
            tuple(shape[a] for a in axes) for axes in (grid_axes, series_axes)
        )
        return cls(y, (*grid_axes, *series_axes), grid_shape, series_shape)

    @property
    def labels(self) -> Labels | None:
        if not is_xarray(self.y):
            return None
        dims = tuple(self.y.dims[axis] for axis in self.axes)
        labels = get_series_labels(self.y, dims[: len(self.shape)])
        return labels._replace(dims=dims[len(self.shape) :])

    def flatten(self, values: Any, source: Any, name: str) -> Column:
        """Return a column that is 1-D along the rows, or has the series after them.

        `values` is the converted form of the caller's `source`.
        """
        compact = self._orient_axes(materialize_column(values), source, name)
        shape = (self.shape + self.series_shape)[: compact.ndim]
        row_count, series_shape = math.prod(self.shape), shape[len(self.shape) :]
        if is_dask_array(compact) or (series_shape and is_dask_backed(self.y)):
            return cast(Array, self._flatten_chunks(_broadcast_lazily(compact, shape)))
        if not series_shape and (compact.shape != shape or 0 in compact.strides):
            # Undo a broadcast, such as that of `np.meshgrid(copy=False)`.
            if not np.ma.isMaskedArray(compact):
                compact = compact[tuple(slice(None if step else 1) for step in compact.strides)]
            if source is not self.y:
                return GridColumn.create(compact, self.shape)
        full = broadcast_array(compact, shape)
        if _can_merge_axes(full, len(self.shape)):
            return full.reshape(row_count, *series_shape)
        read_rows = partial(read_grid_cells, full, self.shape)
        if series_shape:
            return stack_series(read_rows, row_count, series_shape)
        return GridColumn.create(full, self.shape)

    def flatten_key(self, key: Any) -> Any:
        if is_dask_backed(key):
            return self.flatten(key.data if is_xarray(key) else key, key, "by")
        values = np.array(key, object) if isinstance(key, list | tuple) else np.asanyarray(key)
        return materialize_column(self.flatten(values, key, "by"))

    def wrap_rows(self, values: Any) -> Any:
        """Return per-row results in the shape and container of y."""
        cells = values.reshape(self.shape + self.series_shape)
        return wrap_like(cells.transpose(tuple(np.argsort(self.axes).tolist())), self.y)

    def _orient_axes(self, values: Any, source: Any, name: str) -> Any:
        """Return a view with the axes of the grid, and those of the series if it spans any."""
        ndim = len(self.shape)
        if is_xarray(source) and is_xarray(self.y):
            check_aligned(source, name, self.y)
            dims = [self.y.dims[axis] for axis in self.axes]
            dims = dims[:ndim] if set(source.dims) <= set(dims[:ndim]) else dims
            values = values.transpose([source.dims.index(d) for d in dims if d in source.dims])
            return values[(*(slice(None) if dim in source.dims else None for dim in dims), ...)]
        shape = values.shape
        if self.series_shape and values.ndim == len(self.axes):
            values = values.transpose(self.axes)
        else:
            values = values[(None,) * (ndim - values.ndim) + (...,)]
        expected = self.shape + self.series_shape if values.ndim > ndim else self.shape
        if values.ndim != len(expected) or not _can_broadcast(values.shape, expected):
            raise DataError(
                f"{name} has shape {shape}, which does not broadcast to the grid {self.shape} of "
                f"y; give an array that does, such as rows[:, None] for the first of two axes"
            )
        return values

    def _flatten_chunks(self, array: Any) -> Any:
        """Rechunk to whole slices of the first axis, with about as many cells as a chunk of y."""
        ndim, y = len(self.shape), self.y.data if is_xarray(self.y) else self.y
        chunks = [y.chunks[axis] for axis in self.axes]
        if any(len(sizes) > 1 for sizes in chunks[1:ndim]):
            cell_count = math.prod(map(max, chunks[:ndim]))
            step = max(cell_count // math.prod(self.shape[1:]), 1)
            # Subdivide the chunks of y, so that a new chunk reads only one row of them.
            chunks[0] = tuple(min(step, n - i) for n in chunks[0] for i in range(0, n, step))
        array = array.rechunk((chunks[0], *self.shape[1:], *chunks[ndim:])[: array.ndim])
        row_chunks = tuple(size * math.prod(self.shape[1:]) for size in chunks[0])
        return array.map_blocks(
            partial(_merge_axes, ndim),
            drop_axis=tuple(range(1, ndim)),
            chunks=(row_chunks, *array.chunks[ndim:]),
            meta=np.empty((0,) * (array.ndim - ndim + 1), array.dtype),
        )


def _broadcast_lazily(values: Any, shape: tuple[int, ...]) -> Any:
    array = values if is_dask_array(values) else da.from_array(values, name=False)
    if array.shape == shape or not np.ma.isMaskedArray(da.utils.meta_from_array(array)):
        return da.broadcast_to(array, shape)
    parts = da.ma.getdata(array), da.ma.getmaskarray(array)
    return da.ma.masked_array(*(da.broadcast_to(part, shape) for part in parts))


def _merge_axes(ndim: int, chunk: Any) -> Any:
    return chunk.reshape(math.prod(chunk.shape[:ndim]), *chunk.shape[ndim:])


def _can_merge_axes(array: Any, ndim: int) -> bool:
    """Whether the first `ndim` axes can be viewed as one."""
    shape = (math.prod(array.shape[:ndim]), *array.shape[ndim:])
    try:
        np.asarray(array).reshape(shape, copy=False)
    except ValueError:
        return False
    return True


def _can_broadcast(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return all(size in (1, expected) for size, expected in zip(shape, target, strict=True))


def broadcast_array(values: Any, shape: tuple[int, ...]) -> Array:
    """Like `np.broadcast_to`, which would drop a mask."""
    if values.shape == shape:
        return cast(Array, values)
    data = np.broadcast_to(values, shape)
    if np.ma.is_masked(values):
        return np.ma.masked_array(data, np.broadcast_to(values.mask, shape))
    return data


def slice_grid_column(column: GridColumn, rows: slice) -> GridColumn:
    """Select `rows`, which must be whole slices of the first axis, without a copy."""
    slice_shape = column.grid_shape[1:]
    first, end = (row // max(math.prod(slice_shape), 1) for row in (rows.start, rows.stop))
    compact = column.compact[first:end] if len(column.compact) > 1 else column.compact
    return GridColumn.create(compact, (end - first, *slice_shape))


def find_row_axes(columns: InputColumns) -> Any:
    """Return the `Grid` that the variables span, or else the row axis or None for the default."""
    y = columns.y
    variables = [columns.x, *(p.values for p in columns.predictors if p.role == "variable")]
    if is_dask_frame(y):
        return None
    if is_xarray(y) and any(map(is_xarray, variables)):
        check_data_array(y)
        dims = {dim for values in variables if is_xarray(values) for dim in values.dims}
        axes = tuple(axis for axis, dim in enumerate(y.dims) if dim in dims)
    else:
        axes = tuple(range(min(max(map(count_axes, variables)), count_axes(y))))
    return Grid.create(y, axes) if len(axes) > 1 else axes[0] if axes else None
