"""Detects the library of a value without importing it, and builds that library's containers."""

import functools
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

FRAME_LIBRARIES = ("pandas", "polars", "pyarrow")


def get_library(value: Any) -> str:
    """Return the supported library that defines this value's type or a base class, or ""."""
    return _get_type_library(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _get_type_library(value_type: type) -> str:
    for base in value_type.__mro__:
        if (package := base.__module__.partition(".")[0]) in (*FRAME_LIBRARIES, "xarray"):
            return package
    return ""


def is_frame(value: Any) -> bool:
    return get_library(value) in FRAME_LIBRARIES and hasattr(type(value), "columns")


def is_dask_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def is_dask_frame(value: Any) -> bool:
    """Whether this is a Dask frame, Series or index."""
    module = sys.modules.get("dask.dataframe")
    return isinstance(value, (getattr(module, "DataFrame", ()), getattr(module, "Series", ())))


def get_dask_array(value: Any) -> Any:
    """Return a Dask array as it is, the Dask array of a chunked DataArray, or None."""
    if get_library(value) == "xarray" and hasattr(value, "variable") and value.chunks is not None:
        value = value.data
    return value if is_dask_array(value) else None


def is_dask_backed(value: Any) -> bool:
    return "dask" in sys.modules and (is_dask_frame(value) or get_dask_array(value) is not None)


def require_netcdf(purpose: str, error_type: type[Exception] = ValueError) -> None:
    """Raise unless the packages that read and write NetCDF are installed."""
    if absent := [package for package in ("xarray", "netCDF4") if not find_spec(package)]:
        raise error_type(f"{purpose} needs {' and '.join(absent)}: pip install 'polylsq[xarray]'")


def build_frame(columns: Mapping[Any, Any], library: str) -> Any:
    """Build a frame from columns that already have the library's type."""
    if library == "pandas":
        return pd.DataFrame(columns, copy=False)
    if library == "pyarrow":
        return pa.table(columns)
    return pl.DataFrame(columns)


def choose_installed_library(library: str) -> str:
    """Fall back to Polars: a fit may be loaded where the library of its data is not installed."""
    return library if find_spec(library) else "polars"


def convert_frame(table: pl.DataFrame, library: str) -> Any:
    """Convert the table to a pandas, Polars or Arrow frame."""
    library = choose_installed_library(library)
    if library == "pandas":
        return build_frame({column.name: _convert_to_pandas(column) for column in table}, library)
    return table.to_arrow() if library == "pyarrow" else table


def _convert_to_pandas(column: pl.Series) -> Any:
    """Convert without Polars' `to_pandas`, which requires the optional pyarrow."""
    dtype = column.dtype
    if isinstance(dtype, pl.Enum):
        return pd.Categorical(column.to_numpy(), dtype.categories.to_list(), ordered=True)
    if dtype == pl.Categorical:
        return pd.Categorical(column.to_numpy())
    if zone := getattr(dtype, "time_zone", None):
        return pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(zone)
    if dtype in (pl.Int128, pl.UInt128):
        return np.array(column.to_list(), object)
    if dtype.is_integer() and column.has_nulls():
        return pd.array(column.to_list())
    return column.to_numpy(writable=True)


def build_labelled(
    constructor: Callable[..., Any], data: Any, coords: dict[Any, Any], **options: Any
) -> Any:
    """Construct a Dataset or DataArray, and rebuild the MultiIndex of each stacked dimension.

    A fit stores stacked coordinates as plain (dims, values, attrs) tuples.
    """
    stacked = {name: levels for name in coords if (levels := _find_levels(name, coords))}
    plain = {name: coord for name, coord in coords.items() if name not in stacked}
    result = constructor(data, plain, **options)
    for levels in stacked.values():
        result = result.set_xindex(levels)
    return result


def _find_levels(dimension: Any, coords: dict[Any, Any]) -> list[Any]:
    """Return the coordinates whose values make up the tuples that label `dimension`."""
    candidates = {
        name: coord[1]
        for name, coord in coords.items()
        if isinstance(coord, tuple) and coord[0] == (dimension,)
    }
    labels = candidates.pop(dimension, ())
    if not len(labels) or not all(isinstance(label, tuple) for label in labels):
        return []
    levels = []
    for values in zip(*labels, strict=False):
        level = pd.Index(values)
        matches = [name for name, other in candidates.items() if level.equals(pd.Index(other))]
        if not matches:
            return []
        levels.append(matches[0])
        del candidates[matches[0]]
    return levels if len(levels) > 1 else []
