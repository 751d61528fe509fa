"""Selects columns from frames of any library, and wraps per-row results in the same containers."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import narwhals as nw
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa
lazy from dask.dataframe.utils import make_meta

from polylsq._core.dataset import Array, ChunkedColumn, Column, TableSource
from polylsq._core.errors import DataError
from polylsq._core.libraries import (
    build_frame,
    get_library,
    is_dask_array,
    is_dask_backed,
    is_dask_frame,
    is_frame,
)
from polylsq._core.rows import check_exact_integers, to_kernel_array
from polylsq._input.columns import as_column, mask_missing_integers

_NARROW_FLOATS = (np.float16, np.float32)
_SLICE_CELLS = 2**21  # the target size of one slice of `StackedColumns`: 16 MB of float64
_MIN_SLICE_ROWS = 2**13  # with fewer rows, slicing each column costs more than summing it


def is_file(data: Any) -> bool:
    """Whether `data` is a path, a list of paths or an open table."""
    if data is None:
        return False
    if isinstance(data, list | tuple):
        return all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike) or issubclass(type(data), TableSource)


class ColumnSource:
    """Access by name to the columns of a frame, a mapping or an xarray object."""

    def __init__(self, data: Any) -> None:
        self.library = get_library(data)
        self._data = data
        self._frame: Any = None
        self._levels: list[Any] = []  # pandas index levels or xarray dimensions
        if self.library == "xarray":
            self.names = list(dict.fromkeys([*getattr(data, "data_vars", ()), *data.coords]))
            self._levels = list(data.dims)
        elif isinstance(data, Mapping):
            self.names = list(data)
        elif self.library == "polars" and isinstance(data, pl.DataFrame):
            # Narwhals would take several times as long as a small fit, and has the same schema API.
            self._frame, self.names = data, data.columns
        else:
            if is_dask_frame(data):  # an empty pandas frame has the same schema
                data = make_meta(data)
            self._frame = frame = _wrap_in_narwhals(data)
            is_query = hasattr(frame, "collect")
            self.names = list(frame.collect_schema() if is_query else frame.columns)
            if get_library(data) == "pandas":
                self._levels = [name for name in data.index.names if name is not None]

    def __contains__(self, name: Any) -> bool:
        if name in self.names or name in self._levels:
            return True
        if self.library != "xarray" or not isinstance(name, str):
            return False
        times, _, part = name.partition(".")  # as in "time.month"
        return times in self.names and hasattr(getattr(self._data[times], "dt", None), part)

    def select_columns(self, names: Sequence[Any]) -> dict[Any, Any]:
        """Return each column in its library's native type."""
        for name in names:
            if name not in self:
                known = _format_names(list(dict.fromkeys(self.names + self._levels)))
                raise DataError(f"data has no column {name!r}; its columns are {known}")
        frame = self._frame
        if frame is None or frame is self._data:
            return {name: self._data[name] for name in names}
        if is_dask_frame(data := self._data):
            return {
                n: data[n] if n in self.names else data[[]].map_partitions(_get_index_level, n)
                for n in names
            }
        if hasattr(frame, "collect"):  # collect once: row order may differ between runs
            frame = frame.select(list(dict.fromkeys(names))).collect()
        return {
            name: frame.get_column(name).to_native()
            if name in self.names
            else _get_index_level(data, name)
            for name in names
        }

    def combine_columns(self, columns: Mapping[Any, Any]) -> Any:
        """Combine columns from `select_columns` into a frame."""
        if is_dask_frame(self._data):
            return self._data[list(columns)]
        for column in columns.values():
            is_labelled = get_library(column) == "xarray"
            if is_labelled or is_dask_backed(column) or getattr(column, "ndim", 1) > 1:
                raise TypeError(
                    "to fit several labelled, chunked or multidimensional arrays, stack them in "
                    "one, as with to_array()"
                )
        return build_frame(columns, self.library)

    def infer_x_and_y(self, x: Any, y: Any, excluded: Sequence[Any]) -> tuple[Any, Any]:
        """Infer x or y where it is None, if the remaining columns leave one possibility."""
        roles = [role for role, value in (("x", x), ("y", y)) if value is None]
        schema = {} if self._frame is None else self._frame.collect_schema()
        candidates = [
            name
            for name, dtype in schema.items()
            if (dtype.is_numeric() or dtype.is_temporal()) and name not in excluded
        ]
        if len(candidates) != len(roles):
            choices = (candidates if len(candidates) > len(roles) else self.names) + self._levels
            raise DataError(
                f"cannot infer {' and '.join(roles)} from data; "
                f"choose from {_format_names(choices)}"
            )
        # Times and the name "x" sort first, and the name "y" last.
        candidates.sort(key=lambda name: (not schema[name].is_temporal(), name != "x", name == "y"))
        return candidates[0] if x is None else x, candidates[-1] if y is None else y


def is_table(value: Any) -> bool:
    """Whether `value` is a frame of any library, including Dask."""
    return is_frame(value) or (is_dask_frame(value) and value.ndim > 1)


def is_name(value: Any, frame: ColumnSource | None = None) -> bool:
    """Whether `value` identifies a column, instead of holding its values."""
    if isinstance(value, tuple) and frame is not None:  # a label of pandas MultiIndex columns
        return len(value) < 32 and all(map(is_name, value)) and value in frame
    return isinstance(value, str | int | np.integer) and not isinstance(value, bool)


def get_name(values: Any, default: str) -> str:
    name = None if is_dask_array(values) else getattr(values, "name", None)  # Dask's is a graph key
    return name if isinstance(name, str) and name else default


def is_xarray(value: Any) -> bool:
    return get_library(value) == "xarray"


def _get_index_level(frame: Any, name: Any) -> Any:
    return pd.Series(frame.index.get_level_values(name), frame.index, name=name, copy=False)


@dataclass(frozen=True)
class StackedColumns(ChunkedColumn):
    """Several series that are copied into one array, one slice of rows at a time."""

    series_shape: tuple[int, ...]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.series_shape)


def as_matrix(frame: Any, missing_values: tuple[float, ...]) -> Column:
    """Return a frame's columns as a matrix. Only a pandas frame can give one without a copy.

    Stacking may widen a float32 column, whose -99.9 would then differ from that missing value.
    So `missing_values` are applied to such columns first.
    """
    if get_library(frame) == "pandas":
        dtypes = set(frame.dtypes)
        is_plain = all(isinstance(t, np.dtype) and t.kind in "fiub" for t in dtypes)
        if (
            len(dtypes) == 1
            and is_plain
            and (len(frame) <= _MIN_SLICE_ROWS or _is_single_array(frame))
        ):
            return np.asarray(frame)
    source = ColumnSource(frame)
    columns = [
        as_column(v, f"column {name!r}") for name, v in source.select_columns(source.names).items()
    ]
    if not columns:
        raise DataError("the frame has no columns; give one for each series")

    def read_rows(start: int, stop: int) -> Array:
        arrays = [mask_missing_integers(column[start:stop]) for column in columns]
        if missing_values:
            arrays = [
                to_kernel_array(a, missing_values) if a.dtype in _NARROW_FLOATS else a
                for a in arrays
            ]
        if np.result_type(*{array.dtype for array in arrays}).kind == "f":
            for name, array in zip(source.names, arrays, strict=True):
                if array.dtype.kind in "iu":
                    check_exact_integers(to_kernel_array(array, missing_values), f"column {name!r}")
        stack = np.ma.stack if any(map(np.ma.is_masked, arrays)) else np.stack
        return np.asanyarray(stack(arrays)).T

    return stack_series(read_rows, len(columns[0]), (len(columns),), _MIN_SLICE_ROWS)


def stack_series(
    read_rows: Callable[[int, int], Array],
    row_count: int,
    series_shape: tuple[int, ...],
    min_slice_rows: int = 1,
) -> Column:
    """Return all rows if they fit in one slice, and otherwise `StackedColumns`."""
    step = max(_SLICE_CELLS // max(math.prod(series_shape), 1), min_slice_rows)
    if row_count <= step:
        return read_rows(0, row_count)
    return StackedColumns(read_rows, [*range(0, row_count, step), row_count], series_shape)


def _is_single_array(frame: Any) -> bool:
    return bool(np.may_share_memory(np.asarray(frame.iloc[:1]), frame.iloc[:1, 0].to_numpy()))


def _wrap_in_narwhals(data: Any) -> Any:
    if get_library(data) == "pyarrow" and is_frame(data):  # Narwhals rejects a RecordBatch
        data = pa.table(data) if isinstance(data, pa.RecordBatch) else data
    try:
        return nw.from_native(data)
    except nw.exceptions.DuplicateError:
        raise DataError("the frame has several columns of one name; rename them") from None
    except TypeError:
        raise TypeError(
            "data must be a pandas, Polars, Arrow or Dask frame, an xarray Dataset, a dict, a "
            f"path or a list of paths alone, not this {type(data).__name__}"
        ) from None


def _format_names(names: Sequence[Any], max_count: int = 80) -> str:
    rest = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + rest


def wrap_like(values: Array, original: Any, name: str | None = None) -> Any:
    """Wrap `values` in a container like `original`, of the same shape. `name` renames it."""
    library = get_library(original)
    if library != "xarray" and is_dask_backed(values):
        return values
    if library == "xarray":
        attrs = {key: value for key, value in original.attrs.items() if key == "units" and not name}
        return type(original)(values, original.coords, original.dims, name or original.name, attrs)
    if library == "pandas" and hasattr(original, "iloc"):
        if is_frame(original):
            return pd.DataFrame(values, original.index, original.columns, copy=False)
        return pd.Series(values, original.index, name=name or original.name, copy=False)
    if is_frame(original):
        return wrap_in_frame(values, ColumnSource(original).names, library)
    if library in ("polars", "pyarrow") and values.ndim == 1:
        column = _build_column(values, name or getattr(original, "name", ""), library)
        return pa.chunked_array([column]) if hasattr(original, "chunks") else column
    if isinstance(original, np.ma.MaskedArray):
        return np.ma.masked_where(np.isnan(values), values, copy=False)
    return values[()]


def wrap_in_frame(values: Array, names: list[Any], library: str, rows: Any = None) -> Any:
    """Build a frame with one column for each name. With pandas, it has the index of `rows`."""
    if library == "pandas":
        return pd.DataFrame(values, rows.index if hasattr(rows, "iloc") else None, names)
    columns = {name: _build_column(values[:, i], name, library) for i, name in enumerate(names)}
    return build_frame(columns, library)


def _build_column(values: Array, name: str, library: str) -> Any:
    """Convert NaN to null, which marks a missing value in Polars and Arrow."""
    if library == "pyarrow":
        return pa.array(values, mask=np.isnan(values))
    return pl.Series(name, values, nan_to_null=True)
