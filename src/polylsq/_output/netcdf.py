"""Writes xarray datasets as NetCDF-4 files, and converts between datasets and blocks of rows."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
lazy import netCDF4
lazy import pandas as pd
lazy import polars as pl
lazy import xarray as xr
lazy from dask.base import compute

from polylsq._core.dataset import Array
from polylsq._core.rows import MISSING_INTEGER
from polylsq._core.threads import get_default_thread_count
from polylsq._output.tables import build_column, deduplicate_names

_BLOCK_ROWS = 1 << 20
_TEXT_CHUNK_BYTES = 1 << 20
_LAZY_TEXT_BYTES = 32  # longer than any status; the longest text is unknown until computed
_MAX_CONCURRENT_CHUNKS = 8  # bounds the memory of the results that wait to be written
_MAX_NAME_BYTES = 200  # the library allows 256, and a name may get a suffix
# White space is valid in a name, but not in the list that declares the coordinates.
_INVALID_NAME_PATTERN = r"[/\s\x00-\x1f\x7f]|^[^\w\x80-\U0010ffff]|^$"


def write_dataset(dataset: Any, path: Path) -> None:
    """Write `dataset` by the conventions that xarray reads.

    `Dataset.to_netcdf` imports Dask and its scheduler, which takes longer than fitting a cube.
    """
    dataset = _rename_invalid(dataset.drop_encoding())
    auxiliary = {n: set(c.dims) for n, c in dataset.coords.items() if n not in dataset.dims}
    by_chunks: dict[Any, dict[str, Any]] = {}
    try:
        with netCDF4.Dataset(path, "w") as file:
            file.setncatts(_convert_attributes(dataset.attrs))
            for dim, size in dataset.sizes.items():
                file.createDimension(dim, size)
            for name in (*dataset.coords, *dataset.data_vars):
                variable = _encode_variable(dataset.variables[name].to_base_variable())
                coords = [n for n, dims in auxiliary.items() if dims <= set(variable.dims)]
                if coords and name in dataset.data_vars:
                    variable.attrs["coordinates"] = " ".join(coords)
                _create_variable(file, name, variable)
                by_chunks.setdefault(variable.chunks, {})[name] = variable
            for variables in by_chunks.values():
                _write_chunks(file, variables)
    except RuntimeError as error:  # how the library reports a full disk
        raise OSError(str(error)) from None


def _encode_variable(variable: Any) -> Any:
    """Convert times and booleans to numbers. The attributes tell a reader how to restore them."""
    variable.attrs = _convert_attributes(variable.attrs)
    if variable.dtype.kind == "b":
        variable.attrs["dtype"] = "bool"
        return variable.astype(np.int8)
    if variable.dtype.kind in "mM" or _has_cftime_dates(variable):
        is_duration = variable.dtype.kind == "m"
        coder = xr.coders.CFTimedeltaCoder() if is_duration else xr.coders.CFDatetimeCoder()
        variable = coder.encode(variable.compute())
        if variable.dtype == np.int64 and (variable == MISSING_INTEGER).any():  # NaT
            variable.encoding["_FillValue"] = MISSING_INTEGER
    return variable


def _create_variable(file: Any, name: str, variable: Any) -> Any:
    if variable.dtype.kind not in "fiu":
        target = _create_text_variable(file, name, variable)
    else:
        # CF allows no fill value in the coordinate of a dimension.
        can_be_nan = variable.dtype.kind == "f" and name not in variable.dims
        fill_value = np.nan if can_be_nan else variable.encoding.get("_FillValue", False)
        dtype = np.float32 if variable.dtype == np.float16 else variable.dtype.newbyteorder("=")
        target = file.createVariable(name, dtype, variable.dims, fill_value=fill_value)
    target.set_auto_maskandscale(False)
    target.set_auto_chartostring(False)
    target.setncatts(variable.attrs)
    return target


def _create_text_variable(file: Any, name: str, variable: Any) -> Any:
    """Store UTF-8 characters, which compress, unlike variable-length strings."""
    if variable.chunks:
        width, shape = _LAZY_TEXT_BYTES, variable.data.chunksize
    else:
        distinct = pd.unique(variable.to_numpy().ravel())
        width, shape = max([1, *(len(_encode_text(text)) for text in distinct)]), variable.shape
    names = [*file.dimensions, *file.variables]
    (length_dim,) = deduplicate_names([f"{name}_length"], names, "_").values()
    file.createDimension(length_dim, width)
    chunk_sizes = [max(size, 1) for size in (*shape, width)]
    chunk_sizes[0] = min(max(_TEXT_CHUNK_BYTES // math.prod(chunk_sizes[1:]), 1), chunk_sizes[0])
    target = file.createVariable(
        name, "S1", (*variable.dims, length_dim), "zlib", complevel=1, chunksizes=chunk_sizes
    )
    target.setncatts({"_Encoding": "utf-8"})
    return target


def _write_chunks(file: Any, variables: dict[str, Any]) -> None:
    """Write variables that have the same Dask chunks, or none. They share the tasks of a chunk.

    No task runs during a write, because it may read NetCDF, and the library is not thread-safe.
    """
    for index, arrays in _iterate_chunks(list(variables.values())):
        for name, values in zip(variables, arrays, strict=True):
            target, is_text = file.variables[name], values.dtype.kind not in "fiu"
            target[index] = _convert_to_characters(values, target.shape[-1]) if is_text else values


def _iterate_chunks(variables: list[Any]) -> Iterator[tuple[Any, list[Array]]]:
    """Yield the index of each chunk, and each variable's values there."""
    if not (chunks := variables[0].chunks):
        yield ..., [variable.to_numpy() for variable in variables]
        return
    bounds = (itertools.pairwise(itertools.accumulate(sizes, initial=0)) for sizes in chunks)
    indices = ((*itertools.starmap(slice, ranges), ...) for ranges in itertools.product(*bounds))
    batch_size = min(get_default_thread_count(), _MAX_CONCURRENT_CHUNKS)
    for batch in itertools.batched(indices, batch_size, strict=False):
        arrays = ([variable.data[index] for variable in variables] for index in batch)
        yield from zip(batch, compute(*arrays), strict=True)


def _convert_to_characters(values: Array, width: int) -> Array:
    indices, distinct = pd.factorize(values.ravel())
    texts = [*map(_encode_text, distinct), b""]  # a null has the index -1
    if max(map(len, texts)) > width:
        raise ValueError(f"text in a Dask array may have at most {width} bytes; compute it first")
    characters: Array = np.array(texts, f"S{width}")[indices].view("S1")
    return characters.reshape(*values.shape, width)


def _encode_text(value: Any) -> bytes:
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text.encode(errors="backslashreplace")


def _rename_invalid(dataset: Any) -> Any:
    """Replace the characters that NetCDF forbids. The original name becomes `long_name`."""
    names = dict.fromkeys([*dataset.variables, *dataset.dims])
    for name in list(names):
        valid = re.sub(_INVALID_NAME_PATTERN, "_", str(name))
        valid = valid.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
        if valid != name:
            valid = deduplicate_names([valid], names, "_")[valid]
            names[valid] = None
            dataset = dataset.rename({name: valid})
            dataset[valid].attrs.setdefault("long_name", str(name))
    return dataset


def _convert_attributes(attrs: dict[Any, Any]) -> dict[str, Any]:
    # Names with a leading underscore, such as _NCProperties, are reserved for the library.
    return {
        str(name): _convert_attribute(value)
        for name, value in attrs.items()
        if value is not None and not str(name).startswith("_")
    }


def _convert_attribute(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value
    with contextlib.suppress(ValueError):  # a ragged list
        array = np.asarray(value)
        if array.dtype.kind in "fiuU" and array.ndim <= 1:
            return value
    return float(value) if isinstance(value, Real) else json.dumps(value, default=str)


def _has_cftime_dates(variable: Any) -> bool:
    is_object = variable.dtype.kind == "O" and variable.size > 0 and not variable.chunks
    return is_object and all(hasattr(value, "calendar") for value in variable.to_numpy().flat)


def convert_rows_to_dataset(blocks: Iterable[pl.DataFrame]) -> Any:
    """A Dataset with a variable for each column, along the dimension "row"."""
    table = pl.concat(blocks, how="vertical_relaxed")
    dim = deduplicate_names(["row"], table.columns, "_index")["row"]
    return xr.Dataset({column.name: (dim, *_convert_column(column)) for column in table})


def _convert_column(column: pl.Series) -> tuple[Array, dict[str, str]]:
    if column.dtype == pl.String:  # the cells of a text file, as written
        for dtype in (pl.Int64, pl.Float64):
            numbers = column.cast(dtype, strict=False)
            is_identifier = column.str.contains(r"^0\d").any()
            if numbers.null_count() == column.null_count() and not is_identifier:
                return numbers.to_numpy(), {}
    if column.dtype.is_nested():
        return np.array([json.dumps(cell, default=str) for cell in column.to_list()], object), {}
    if column.dtype == pl.Decimal:
        column = column.cast(pl.Float64)
    return column.to_numpy(), {"zone": "UTC"} if getattr(column.dtype, "time_zone", None) else {}


def convert_dataset_to_rows(dataset: Any) -> Iterator[pl.DataFrame]:
    """Yield blocks with a row for each cell, in C order. The coordinates are the first columns."""
    sizes = dict(max(dataset.data_vars.values(), key=lambda variable: variable.ndim).sizes)
    dataset = dataset.assign_coords({dim: dataset[dim] for dim in sizes})
    names = [*sizes, *(n for n, c in dataset.coords.items() if c.ndim and n not in sizes)]
    first_dim, *other_dims = sizes
    step = max(_BLOCK_ROWS // max(math.prod(sizes[dim] for dim in other_dims), 1), 1)
    for start in range(0, max(sizes[first_dim], 1), step):
        part = dataset.isel({first_dim: slice(start, start + step)}).compute()
        part_sizes = {dim: part.sizes[dim] for dim in sizes}
        yield pl.DataFrame(
            [_flatten_variable(name, part, part_sizes) for name in (*names, *dataset.data_vars)]
        )


def _flatten_variable(name: str, dataset: Any, sizes: dict[Any, int]) -> pl.Series:
    """Convert before broadcasting, because labels such as cftime dates convert slowly."""
    variable = dataset.variables[name]
    indices: Any = xr.Variable(variable.dims, np.arange(variable.size).reshape(variable.shape))
    column = build_column(str(name), variable.to_numpy().ravel())
    return column.gather(indices.set_dims(sizes).to_numpy().ravel())
