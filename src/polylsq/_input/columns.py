"""Validates one column of numbers or times, from any library, and converts it to NumPy.

A column is a view where possible. A long one that must be copied is converted slice by slice.
Times become int64 counts of a tick, which is their unit, such as a microsecond or a day.
"""

import functools
import numbers
import sys
from collections.abc import Callable, KeysView, Sequence, ValuesView
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

from polylsq._core.dataset import Array, ChunkedColumn, Column, Points
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.libraries import FRAME_LIBRARIES, get_library
from polylsq._core.rows import EXACT_INTEGER_LIMIT, MISSING_INTEGER, create_rounding_error
from polylsq._core.validation import is_real
from polylsq._core.validity import find_out_of_range_times
from polylsq._core.x_axis import (
    DAY,
    EPOCH_TICKS,
    NUMERIC_AXIS,
    XAxis,
    as_time,
    get_zone_name,
    is_nat,
    to_fixed_unit,
)
from polylsq._input.alignment import check_same_labels

_MIN_CHUNK_ROWS = 1 << 15  # copying this many rows is cheaper than a separate task


class ConvertedColumn(NamedTuple):
    """A column's numeric values, and the axis on which they lie."""

    values: Column
    x_axis: XAxis = NUMERIC_AXIS
    tick: float = 1.0  # for times, the nanoseconds per unit of `values`


def as_column(values: Any, name: str) -> Column:
    """Return numbers of any real dtype. A missing value is NaN, masked or `MISSING_INTEGER`."""
    column, x_axis, _ = _convert_column(values, name)
    if x_axis is not NUMERIC_AXIS:
        raise DataError(f"{name} holds dates or durations; convert them to numbers")
    return column


def as_numbers(values: Any, name: str) -> Array:
    """Return an array of any real dtype. A missing value is NaN or masked."""
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values
    array = materialize_column(as_column(values, name))
    return mask_missing_integers(array) if get_library(values) in FRAME_LIBRARIES else array


def mask_missing_integers(array: Array) -> Array:
    """Mask `MISSING_INTEGER`, which stands for null in a frame's int64 column."""
    if array.dtype == np.int64 and MISSING_INTEGER in array:
        return np.ma.masked_equal(array, MISSING_INTEGER)
    return array


def as_x(values: Any, epoch: Any, name: str = "x") -> ConvertedColumn:
    """Convert numbers or times. With `epoch`, numbers are Unix time."""
    return apply_epoch(_convert_column(values, name), epoch)


def apply_epoch(converted: ConvertedColumn, epoch: Any) -> ConvertedColumn:
    """Declare x as Unix time in the unit `epoch`, such as "ms", unless that is None."""
    if epoch is None:
        return converted
    unix_time = XAxis("date", "UTC", None, epoch)
    if converted.x_axis is NUMERIC_AXIS:
        return ConvertedColumn(converted.values, unix_time, float(EPOCH_TICKS[epoch]))
    if converted.x_axis.kind != "date" or converted.x_axis.calendar:
        raise DataError(
            f"epoch declares x as Unix time, but x holds {converted.x_axis}; omit epoch"
        )
    return converted._replace(x_axis=unix_time)


def as_points(at: Any, x_axis: XAxis, name: str = "at", variable: str = "x") -> Points:
    """Convert positions on a fit's x axis, in any shape. A time may be an ISO string."""
    if x_axis is NUMERIC_AXIS and type(at) is np.ndarray and at.dtype.kind in "fiub":
        return Points(at)
    converted = _convert_column(at, name, None if x_axis.kind == "number" else x_axis)
    if converted.x_axis is NUMERIC_AXIS:
        converted = apply_epoch(converted, x_axis.epoch)
    values = materialize_column(converted.values)
    if converted.x_axis is NUMERIC_AXIS and x_axis.kind != "number" and _is_all_missing(values):
        return Points(np.full(values.shape, MISSING_INTEGER))
    x_axis.check_compatible(converted.x_axis, name, variable)
    source_axis = converted.x_axis
    if source_axis.kind != "number":
        is_out_of_range = find_out_of_range_times(values, converted.tick, source_axis)
        if is_out_of_range is not None:
            raise source_axis.create_range_error(values.flat[is_out_of_range.argmax()], name)
    return Points(values, converted.tick)


def materialize_column(column: Column) -> Array:
    return column[:] if isinstance(column, ChunkedColumn) else column


def get_shape(values: Any) -> tuple[int, ...]:
    if hasattr(values, "null_count") and not hasattr(values, "shape"):
        return (len(values),)  # NumPy would copy an Arrow column
    try:
        return tuple(np.shape(values))
    except ValueError:
        raise DataError("a list has rows of different lengths, so it is not an array") from None


def count_axes(values: Any) -> int:
    """Return the number of axes, without converting a list or computing a Dask collection."""
    if type(values) is np.ndarray:
        return values.ndim
    if isinstance(values, list | tuple):
        return 1 + (count_axes(values[0]) if values else 0)
    return int(values.ndim) if hasattr(values, "ndim") else len(get_shape(values))


def materialize_iterator(values: Any) -> Any:
    """Convert an iterator or a dict view to a list; NumPy would treat it as one object."""
    is_iterator = hasattr(values, "__next__") or isinstance(values, KeysView | ValuesView)
    return list(values) if is_iterator else values


def _convert_column(values: Any, name: str, text_axis: XAxis | None = None) -> ConvertedColumn:
    """Strings are rejected, unless `text_axis` is given to parse them as times."""
    if isinstance(values, np.ma.MaskedArray) or type(values) is np.ndarray:
        array = values
    elif (converted := _convert_series(values, name)) is not None:
        return converted
    else:
        try:
            array = np.asarray(values := materialize_iterator(values))
        except ValueError as error:
            message = f"{name} has rows of different lengths, so it is not an array"
            raise DataError(message) from error
        if isinstance(values, list | tuple):
            array = _restore_list_items(values, array, name)
    kind = array.dtype.kind
    if kind in "fiub":
        return ConvertedColumn(array)
    if kind in "mM":
        return _convert_numpy_times(array, name)
    if kind == "c":
        raise DataError(f"{name} is complex; fit its real and imaginary parts separately")
    # NumPy converts every item to a string if one is, which would hide the invalid item.
    is_text_list = kind != "O" and isinstance(values, list | tuple)
    objects = np.array(values, dtype=object) if is_text_list else array
    items = objects.ravel().tolist()
    flat = _convert_positions(items, text_axis, name) if text_axis else convert_objects(items, name)
    return flat._replace(values=materialize_column(flat.values).reshape(array.shape))


def _restore_list_items(items: Sequence[Any], array: Array, name: str) -> Array:
    """Restore what `np.asarray(items)` loses: large integers among floats, and masks.

    Also check the labels of the rows, which it ignores.
    """
    is_float = array.dtype == np.float64
    if is_float and np.fmax.reduce(np.abs(array), None, initial=0) >= EXACT_INTEGER_LIMIT:
        objects = np.array(items, dtype=object)
        if not all(issubclass(item_type, float) for item_type in set(map(type, objects.flat))):
            array = objects
    if array.ndim == 1:
        return array
    row_types = set(map(type, items))
    if array.ndim == 2 and row_types <= {list, tuple, np.ndarray}:
        return array
    check_same_labels({f"{name}[{index}]": row for index, row in enumerate(items)})
    mask = _collect_masks(items, array.ndim)
    return np.ma.array(array, mask=mask) if mask.any() else array


def _collect_masks(items: Any, ndim: int) -> Array:
    if ndim > 1 and isinstance(items, list | tuple):
        return np.array([_collect_masks(row, ndim - 1) for row in items])
    if np.ma.isMaskedArray(items):
        return np.ma.getmaskarray(items)
    return np.zeros(np.shape(items), bool)


def _is_all_missing(values: Array) -> bool:
    return bool(np.ma.filled(values != values, True).all())


def _create_resolution_error(name: str) -> DataError:
    return DataError(f"{name} has times finer than a nanosecond; round them, or give plain numbers")


def round_to_nanoseconds(times: Array, name: str) -> Array:
    """Convert units below a nanosecond, whose tick would be rounded, if no value changes."""
    if np.datetime_data(times.dtype)[0] not in ("ps", "fs", "as"):
        return times
    rounded = times.astype(f"{times.dtype.kind}8[ns]")
    if np.any((rounded.astype(times.dtype) != times) & ~np.isnat(times)):
        raise _create_resolution_error(name)
    return rounded


def _convert_numpy_times(times: Array, name: str, zone: str | None = None) -> ConvertedColumn:
    times = round_to_nanoseconds(times, name)
    try:
        times, tick = to_fixed_unit(times)
    except ValueError as error:
        raise DataError(f"{name}: {error}") from None
    ticks = np.asarray(times).view(np.dtype(np.int64).newbyteorder(times.dtype.byteorder))
    if isinstance(times, np.ma.MaskedArray):
        ticks = np.ma.array(ticks, mask=times.mask)
    x_axis = XAxis("date", zone) if times.dtype.kind == "M" else XAxis("duration")
    return ConvertedColumn(ticks, x_axis, float(tick))


def _convert_series(series: Any, name: str) -> ConvertedColumn | None:
    """Return None for a column that should be converted by NumPy or item by item."""
    library = get_library(series)
    if library == "pandas" and hasattr(series, "dtype"):
        if isinstance(dtype := series.dtype, np.dtype) and dtype.kind in "fiub":
            return ConvertedColumn(series.to_numpy())
        return _convert_pandas(getattr(series, "array", series), name)
    if library == "xarray" and getattr(series, "ndim", 0) == 1:
        # NumPy has no zones, categories or nullable integers, so xarray uses pandas' dtypes.
        is_numpy = isinstance(series.dtype, np.dtype)
        return None if is_numpy else _convert_pandas(series.to_index().array, name)
    if library == "polars" and hasattr(series, "dtype"):
        return _convert_polars(series, name)
    if library == "pyarrow" and hasattr(series, "null_count"):
        return _convert_arrow(series, name)
    return None


def get_arrow_column(array: Any) -> Any:
    """Return the Arrow column that backs a pandas array, or None."""
    is_arrow = getattr(array.dtype, "storage", None) == "pyarrow"
    return array.__arrow_array__() if is_arrow else None


def is_nullable_array(array: Any) -> bool:
    """Whether a pandas array stores numbers or booleans with a separate mask."""
    arrays = pd.arrays
    return isinstance(array, arrays.IntegerArray | arrays.FloatingArray | arrays.BooleanArray)


def convert_nullable_array(array: Any) -> Array:
    dtype = array.dtype.numpy_dtype
    return _mask_missing(array.to_numpy(dtype, na_value=dtype.type(0)), array.isna())


def _convert_pandas(array: Any, name: str) -> ConvertedColumn | None:
    if (arrow := get_arrow_column(array)) is not None:
        return _convert_arrow(arrow, name)
    dtype = array.dtype
    if isinstance(dtype, pd.DatetimeTZDtype):
        return _convert_numpy_times(array.to_numpy(dtype.base), name, get_zone_name(dtype.tz))
    if isinstance(dtype, pd.PeriodDtype):
        return _convert_numpy_times(array.to_timestamp().to_numpy(), name)
    if isinstance(dtype, pd.CategoricalDtype):
        if dtype.categories.dtype.kind not in "fiumM":
            return None
        levels = pd.array(dtype.categories)  # nullable, so that integers stay exact
        return _convert_pandas(levels.take(array.codes, allow_fill=True), name)
    if isinstance(array, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
        return _convert_numpy_times(array.to_numpy(), name)
    if not is_nullable_array(array):
        return None
    fill_value = _get_fill_value(dtype.kind == "f", dtype.numpy_dtype == np.int64)

    def read_rows(start: int, stop: int) -> Array:
        if fill_value is None:
            return convert_nullable_array(array[start:stop])
        return np.asarray(array[start:stop].to_numpy(dtype.numpy_dtype, na_value=fill_value))

    return ConvertedColumn(_build_chunked_column(read_rows, [len(array)]))


def _convert_arrow(column: Any, name: str) -> ConvertedColumn | None:
    dtype = column.type
    if pa.types.is_dictionary(dtype):
        return _convert_arrow(column.cast(dtype.value_type), name)
    if pa.types.is_timestamp(dtype) or pa.types.is_duration(dtype):
        # Cast to integers: Polars would copy seconds, and rejects some offsets as time zones.
        ticks = _convert_arrow(column.cast(pa.int64()), name)
        assert ticks is not None
        x_axis = XAxis("date", dtype.tz) if pa.types.is_timestamp(dtype) else XAxis("duration")
        return ConvertedColumn(ticks.values, x_axis, float(EPOCH_TICKS[dtype.unit]))
    if pa.types.is_primitive(dtype) or pa.types.is_decimal128(dtype):
        return _convert_polars(pl.from_arrow(column, rechunk=False), name)
    return None


def _convert_polars(series: Any, name: str) -> ConvertedColumn | None:
    dtype, x_axis, tick = series.dtype, NUMERIC_AXIS, 1
    # The usual case comes first, because comparing Polars dtypes is slow.
    if type(dtype) in (pl.Float64, pl.Int64) and series.n_chunks() == 1 and not series.has_nulls():
        return ConvertedColumn(series.to_numpy())
    if dtype.is_temporal():
        is_date = dtype in (pl.Date, pl.Datetime)
        x_axis = XAxis("date" if is_date else "duration", getattr(dtype, "time_zone", None))
        tick = DAY if dtype == pl.Date else EPOCH_TICKS[getattr(dtype, "time_unit", "ns")]
        series = series.to_physical()
    elif dtype in (pl.Int128, pl.UInt128) or (dtype.is_decimal() and dtype.scale == 0):
        as_int64 = series.cast(pl.Int64, strict=False)
        is_exact = as_int64.null_count() == series.null_count()
        series = as_int64 if is_exact else _cast_exactly(series, name)
    elif not dtype.is_numeric() and dtype != pl.Boolean:
        return None
    stored_dtype = series.dtype
    target_dtype = pl.Int64 if dtype == pl.Date else stored_dtype
    if stored_dtype.is_decimal() or stored_dtype == pl.Boolean:
        target_dtype = pl.Float64
    is_converted = target_dtype != stored_dtype
    # By default Polars rounds large integers with nulls to floats, and converts floats slowly.
    fill_value = _get_fill_value(target_dtype.is_float(), target_dtype == pl.Int64)

    def read_rows(start: int, stop: int) -> Array:
        rows = series.slice(start, stop - start)
        if is_converted:
            rows = rows.cast(target_dtype)
        if rows.has_nulls():
            if fill_value is not None:  # zip_with is a third faster than fill_null
                fill_series = pl.Series([fill_value], dtype=target_dtype)
                rows = rows.zip_with(rows.is_not_null(), fill_series)
            elif target_dtype == pl.UInt64:
                return _mask_missing(rows.fill_null(0).to_numpy(), rows.is_null().to_numpy())
        return np.asarray(rows.to_numpy())

    lengths = series.chunk_lengths()
    if len(lengths) > 1 and len(series) < len(lengths) * 1024:
        series, lengths = series.rechunk(), [len(series)]  # each slice would traverse every chunk
    is_view = len(lengths) == 1 and not is_converted and not series.has_nulls()
    values = series.to_numpy() if is_view else _build_chunked_column(read_rows, lengths)
    return ConvertedColumn(values, x_axis, float(tick))


def _get_fill_value(is_float: bool, is_int64: bool) -> float | None:
    """Return the value that stands for null, or None if the dtype has none."""
    return np.nan if is_float else MISSING_INTEGER if is_int64 else None


def _cast_exactly(integers: Any, name: str) -> Any:
    """Cast to Float64, and raise if that rounds a value."""
    integers = integers.to_physical()
    floats = integers.cast(pl.Float64)
    is_inexact = floats.cast(integers.dtype, strict=False).ne_missing(integers)
    if is_inexact.any():
        raise create_rounding_error(name, integers.filter(is_inexact)[0])
    return floats


def _mask_missing(values: Array, missing: Array) -> Array:
    return np.ma.array(values, mask=missing) if missing.any() else values


def _build_chunked_column(read_rows: Callable[[int, int], Array], lengths: Sequence[int]) -> Column:
    """`lengths` are those of the source's chunks, which are merged up to `_MIN_CHUNK_ROWS`."""
    row_count, bounds = sum(lengths), [0]
    if row_count <= _MIN_CHUNK_ROWS:
        return read_rows(0, row_count)
    for end in accumulate(lengths):
        if end - bounds[-1] >= _MIN_CHUNK_ROWS or bounds[-1] < end == row_count:
            bounds.append(end)
    return ChunkedColumn(read_rows, bounds)


def is_missing(item: Any) -> bool:
    if isinstance(item, float | np.floating):
        return bool(item != item)
    not_available = getattr(sys.modules.get("pandas"), "NA", None)
    return item is None or item is not_available or item is np.ma.masked or is_nat(item)


def convert_objects(items: list[Any], name: str) -> ConvertedColumn:
    """Convert Python objects: to times if the first non-missing item is one, else to numbers."""
    missing = [is_missing(item) for item in items]
    if not all(missing) and as_time(items[missing.index(False)]):
        return _convert_time_objects(items, missing, name)
    present = [0 if is_absent else item for item, is_absent in zip(items, missing, strict=True)]
    for row, item in enumerate(present):
        if not is_real(item) and not isinstance(item, np.bool_):
            raise _create_item_error(name, "real numbers", row, item)
    if all(isinstance(v, numbers.Integral) and abs(int(v)) < 2**63 for v in present):
        return ConvertedColumn(np.ma.array(present, np.int64, mask=missing))
    try:
        floats = np.ma.array(present, np.float64, mask=missing)
    except OverflowError as error:
        raise DataError(f"{name} has a number too large for float64; rescale it") from error
    values = floats.data
    large_rows = np.flatnonzero(np.isfinite(values) & (np.abs(values) >= EXACT_INTEGER_LIMIT))
    inexact = [present[row] for row in large_rows if int(present[row]) != int(values[row])]
    if not inexact:
        return ConvertedColumn(floats)
    if np.isfinite(values).all() and all(v == int(v) and abs(int(v)) < 2**63 for v in present):
        return ConvertedColumn(np.ma.array([int(v) for v in present], np.int64, mask=missing))
    raise create_rounding_error(name, inexact[0])


def _convert_positions(items: list[Any], x_axis: XAxis, name: str) -> ConvertedColumn:
    """Convert times in any form that `origin` accepts, including strings."""
    times_ns = [None if is_missing(item) else x_axis.parse_position(item, name) for item in items]
    return _convert_to_ticks(times_ns, x_axis, name)


def _convert_time_objects(items: list[Any], missing: list[bool], name: str) -> ConvertedColumn:
    times_ns: list[Any] = [None] * len(items)
    axis_fields: dict[Any, None] = {}  # an ordered set
    for row, item in enumerate(items):
        if not missing[row]:
            if (time := as_time(item)) is None:
                raise _create_item_error(name, "all dates or all durations", row, item)
            times_ns[row], axis_fields[time[1:]] = time.ns, None
    x_axis = functools.reduce(XAxis.merge, (XAxis(*fields) for fields in axis_fields))
    return _convert_to_ticks(times_ns, x_axis, name)


def _convert_to_ticks(times_ns: list[Any], x_axis: XAxis, name: str) -> ConvertedColumn:
    if not x_axis.epoch and any(ns and ns % 1 for ns in times_ns):
        raise _create_resolution_error(name)
    times_ns = [ns and round(ns) for ns in times_ns]  # float Unix time is coarser than 1 ns
    tick = 1 if any(ns and ns % 1000 for ns in times_ns) else 1000
    try:
        ticks = np.array(
            [MISSING_INTEGER if ns is None else ns // tick for ns in times_ns], np.int64
        )
    except OverflowError:
        raise DataError(
            f"{name} has times too far from 1970 for their resolution; round them to microseconds"
        ) from None
    return ConvertedColumn(ticks, x_axis, float(tick))


def _create_item_error(name: str, expected: str, row: int, item: Any) -> DataError:
    actual, hint = f"a {type(item).__name__}", ""
    if isinstance(item, str | bytes):
        actual, hint = "text", "; convert it to numbers"
        if name == "x" or name.startswith("the variable"):
            hint += ", or to dates with pandas.to_datetime or numpy.array(x, 'datetime64')"
            hint += "; if it lists column names, give data" if name == "x" and not row else ""
            hint += "; if it holds levels, give it in covariates" if name != "x" else ""
    location = RowLocation(row)
    message = f"{name} must be {expected}, but {location} is {actual}: {item!r:.60}{hint}"
    return DataError(message, location=location)
