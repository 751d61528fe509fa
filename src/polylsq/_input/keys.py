"""Converts group keys to a Polars frame in which a missing key is null or NaN."""

import contextlib
import datetime as dt
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl
lazy import pandas as pd
lazy import pyarrow as pa

from polylsq._core.errors import DataError
from polylsq._core.libraries import get_library
from polylsq._core.validation import is_real
from polylsq._core.x_axis import get_zone_name
from polylsq._input.columns import (
    convert_nullable_array,
    convert_objects,
    get_arrow_column,
    is_missing,
    is_nullable_array,
    materialize_iterator,
    round_to_nanoseconds,
)

# The non-numeric Python types for which Polars has a dtype.
_NATIVE_TYPES = (str, bytes, bool, Decimal, dt.timedelta, dt.time, dt.datetime, dt.date)


def as_keys(columns: Mapping[str, Any], row_count: int) -> pl.DataFrame:
    keys = [
        convert_labels(materialize_iterator(values), f"the key {name!r}").alias(name)
        for name, values in columns.items()
    ]
    for key in keys:
        if len(key) != row_count:
            raise DataError(
                f"the key {key.name!r} has {len(key):,} values but there are {row_count:,} rows; "
                "by needs one value per row"
            )
        if key.dtype.is_nested():
            raise DataError(f"the key {key.name!r} holds {key.dtype}; give each part as a key")
    return pl.DataFrame(keys)


def convert_labels(values: Any, name: str) -> pl.Series:
    """Convert a column of any library. `name` describes it in errors."""
    library = get_library(values)
    if isinstance(values, pl.Series):
        return _convert_object_key(values.to_list(), name) if values.dtype == pl.Object else values
    if library == "pyarrow":
        return _convert_arrow_key(values)
    if library == "pandas" and hasattr(values, "dtype"):
        return _convert_pandas_key(getattr(values, "array", values), name)
    if isinstance(values, list | tuple):
        return _convert_object_key(list(values), name)
    return _convert_numpy_key(np.asanyarray(values), name)


def _convert_arrow_key(column: Any) -> pl.Series:
    if zone := getattr(column.type, "tz", None):
        utc = _convert_arrow_key(column.cast(pa.timestamp(column.type.unit)))
        return _convert_time_zone(utc, zone)
    key = pl.Series(pl.from_arrow(column, rechunk=False))
    if getattr(column.type, "ordered", False) and key.dtype in (pl.Categorical, pl.Enum):
        chunks = getattr(column, "chunks", [column])
        levels = dict.fromkeys(level for chunk in chunks for level in chunk.dictionary.to_pylist())
        return key.cast(pl.String).cast(pl.Enum([level for level in levels if level is not None]))
    return key


def _convert_pandas_key(array: Any, name: str) -> pl.Series:
    dtype = array.dtype
    if (arrow := get_arrow_column(array)) is not None:
        return _convert_arrow_key(arrow)
    if isinstance(dtype, pd.CategoricalDtype):
        levels = convert_labels(dtype.categories, name)
        if levels.dtype == pl.String:
            levels = levels.cast(pl.Enum(levels) if dtype.ordered else pl.Categorical)
        return levels.extend_constant(None, 1).gather(array.codes)  # a missing code is -1
    if isinstance(dtype, pd.DatetimeTZDtype):
        utc = _convert_numpy_key(array.to_numpy(dtype.base), name)
        return _convert_time_zone(utc, get_zone_name(dtype.tz))
    plain = convert_nullable_array(array) if is_nullable_array(array) else np.asarray(array)
    return _convert_numpy_key(plain, name)


def _convert_numpy_key(array: Any, name: str) -> pl.Series:
    kind = array.dtype.kind
    if array.ndim != 1 or kind in "cV":
        raise DataError(
            f"{name} must be one label per row, but it is {array.dtype} with shape "
            f"{array.shape}; give several keys as a list, and names only with data"
        )
    if kind in "OT":
        return _convert_object_key(array.tolist(), name)
    dtype = array.dtype.newbyteorder("=")
    if kind == "f":
        dtype = np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    elif kind in "mM":  # Polars supports only D, ms, us and ns
        array = round_to_nanoseconds(array, name)
        unit = np.datetime_data(array.dtype)[0]
        if unit not in ("ms", "us", "ns"):
            unit = "D" if kind == "M" and unit in "YMWD" else "ms"
        dtype = np.dtype(f"{kind}8[{unit}]")
    key = pl.Series(np.require(np.asarray(array), dtype, ["C", "A"]))
    if np.ma.is_masked(array):
        return pl.select(pl.when(pl.Series(~array.mask)).then(key)).to_series()
    return key


def _convert_object_key(items: list[Any], name: str) -> pl.Series:
    if set(map(type, items)) <= {str, type(None)}:
        return pl.Series(items, dtype=pl.String)
    items = [None if is_missing(item) else item for item in items]
    examples = list({type(item): item for item in items if item is not None}.values())
    if len({_get_type_family(item) for item in examples}) > 1:
        type_names = " and ".join(sorted(type(item).__name__ for item in examples))
        raise DataError(f"{name} mixes {type_names}; convert it to one type")
    family = _get_type_family(examples[0]) if examples else str
    if family is float:
        is_integer = all(isinstance(n, int) for n in examples)
        if is_integer and any(abs(n or 0) >= 2**63 for n in items):
            return pl.Series(items, dtype=pl.Int128)  # floats would merge adjacent keys
        return _convert_numpy_key(convert_objects(items, name).values, name)
    if family in (np.datetime64, np.timedelta64):
        return _convert_numpy_key(np.array(items, family), name)
    if family is dt.datetime:
        ticks, x_axis, tick = convert_objects(items, name)  # counts of `tick` nanoseconds
        key = _convert_numpy_key(ticks[:].view("M8[ns]" if tick == 1 else "M8[us]"), name)
        return _convert_time_zone(key, x_axis.zone) if x_axis.zone else key
    if family in (tuple, list):
        raise DataError(f"{name} holds sequences; give each part as a key")
    if family in _NATIVE_TYPES:
        return pl.Series([item.item() if isinstance(item, np.generic) else item for item in items])
    return pl.Series([None if item is None else str(item) for item in items])


def _get_type_family(item: Any) -> Any:
    """Return a type that is equal for items that can share a key column: float for any number."""
    if isinstance(item, np.bool_):
        return bool
    native = next((item_type for item_type in _NATIVE_TYPES if isinstance(item, item_type)), None)
    return native or (float if is_real(item) else type(item))


def _convert_time_zone(utc: pl.Series, zone: str | None) -> pl.Series:
    zoned = utc.dt.replace_time_zone("UTC")
    with contextlib.suppress(pl.exceptions.ComputeError):  # Polars has no zone for most offsets
        zoned = zoned.dt.convert_time_zone(zone or "UTC")
    return zoned
