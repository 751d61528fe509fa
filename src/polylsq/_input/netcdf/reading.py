"""Reads the variables of NetCDF files, into memory or as Dask arrays, with xarray's CF decoding.

A file is open only inside `open_file`. A Dask task opens and closes its own file, so a lazy array
holds no handle, and can be sent to another process.
"""

import contextlib
import math
import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
lazy import dask.array as da
lazy import xarray as xr

from polylsq._core.cluster import get_active_client
from polylsq._core.dataset import Array
from polylsq._core.errors import DataError
from polylsq._input.netcdf.classic import check_classic_size
from polylsq._input.netcdf.valid_range import mask_invalid_values
lazy from polylsq._input.files.cluster import check_worker_access

MAX_MEMORY_BYTES = 1 << 30  # larger variables are read in chunks, if Dask is installed
CHUNK_BYTES = 128 << 20
_SMOOTH_EXPANSION = 8  # the results of a smooth are about this many times the size of y

# How to read a large variable: whole, in chunks that hold whole series, or as the file stores it.
# "smooth" is as "series", with smaller limits.
type Chunking = Literal["none", "series", "smooth", "stored"]

_LIBRARY_LOCK = threading.RLock()  # the netCDF and HDF5 libraries are not thread-safe


@contextlib.contextmanager
def open_file(name: str) -> Iterator[Any]:
    """Yield a Dataset whose values are not yet read, and whose times are still numbers."""
    path = Path(name).absolute()  # the library would interpret some relative names as URLs
    try:
        check_classic_size(path)
        with _LIBRARY_LOCK, warnings.catch_warnings():
            # These describe valid files, such as one with two fill values.
            warnings.simplefilter("ignore", xr.SerializationWarning)
            warnings.filterwarnings("ignore", r"Variable\(s\) referenced in")
            with xr.open_dataset(
                path,
                engine=xr.backends.NetCDF4BackendEntrypoint,  # a name would load every plugin
                decode_times=False,
                decode_coords="all",
                cache=False,
            ) as dataset:
                yield dataset
    except DataError:
        raise
    except MemoryError:
        raise DataError(
            f"{name} does not fit in memory; a fit reads it in chunks if Dask is installed: "
            "pip install 'polylsq[dask]'"
        ) from None
    except (OSError, RuntimeError, ValueError, TypeError, AttributeError, LookupError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise DataError(
            f"cannot read {name} as NetCDF: {reason.rstrip('.')}. "
            "If it is truncated or corrupt, copy or export it again"
        ) from None


def has_dates(variable: Any) -> bool:
    """Whether the units of a variable from `open_file` count time from a date."""
    return " since " in str(variable.attrs.get("units"))


def decode_times(dataset: Any) -> Any:
    """Decode dates and durations. Units with no fixed length, such as months, stay numbers."""
    for name, variable in list(dataset.variables.items()):
        if has_dates(variable) or "dtype" in variable.attrs:
            with contextlib.suppress(ValueError, OverflowError):
                decoded = xr.decode_cf(xr.Dataset({"values": variable.to_base_variable()}))
                dataset = dataset.assign({name: decoded["values"].variable.load()})
    return dataset


def read_variables(
    paths: Sequence[str], names: Collection[str], x_names: Sequence[str], chunking: Chunking
) -> Any:
    """Return the variables `names` and their coordinates, concatenated along the first x."""
    parts, unsplit_dims = [], []
    if uses_scheduler := chunking != "none" and get_active_client() is not None:
        check_worker_access(paths)
    # A chunk of whole series has a part from each file.
    scale = len(paths) * (_SMOOTH_EXPANSION if chunking == "smooth" else 1)
    max_bytes = CHUNK_BYTES if chunking == "stored" else max(CHUNK_BYTES // scale, 1)
    for path in paths:
        with open_file(path) as dataset:
            if absent := [n for n in names if n not in dataset.variables and n not in dataset.dims]:
                raise DataError(f"{path} has no variable {absent[0]!r}, which {paths[0]} has")
            # This also drops the coordinates with other dimensions, such as cell bounds.
            part = dataset[[name for name in names if name in dataset.variables]]
            is_large = part.nbytes * scale > MAX_MEMORY_BYTES
            # Whole series give a small cube the default diagnostics that it has in memory.
            if chunking != "stored" or not is_large:
                unsplit_dims = [dim for name in x_names for dim in dataset[name].dims or [name]]
            can_split = chunking != "none" and not set(part.dims) <= set(unsplit_dims)
            is_lazy = uses_scheduler or (is_large and can_split and find_spec("dask"))
            if is_lazy and part.data_vars:
                part = _chunk_variables(part, path, unsplit_dims, max_bytes)
            else:
                part = part.load()
            parts.append(decode_times(mask_invalid_values(part, path)))
    if len(parts) == 1:
        return parts[0]
    joined = _concatenate_files(parts, paths, x_names)
    for name, variable in list(joined.data_vars.items()):
        if variable.chunks:
            joined[name] = variable.chunk({dim: -1 for dim in unsplit_dims if dim in variable.dims})
    return joined


@dataclass(frozen=True)
class _StoredArray:
    """A decoded variable in a file, with the interface that `dask.array.from_array` requires."""

    path: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> Array:
        with open_file(self.path) as dataset:
            return np.asarray(dataset.variables[self.name][index])


def _chunk_variables(dataset: Any, path: str, unsplit_dims: Collection[Any], max_bytes: int) -> Any:
    """Make the numeric data variables that are shaped like the largest lazy, and load the rest."""
    largest = max(dataset.data_vars.variables.values(), key=lambda variable: variable.size)
    chunks = _choose_chunks(largest, unsplit_dims, max_bytes)
    dataset = dataset.copy()
    for name, variable in dataset.variables.items():
        is_numeric = variable.dtype.kind in "fiu" and not has_dates(variable)
        if name in dataset.data_vars and variable.sizes == largest.sizes and is_numeric:
            stored = _StoredArray(str(Path(path).absolute()), name, variable.shape, variable.dtype)
            meta = np.empty((0,) * variable.ndim, variable.dtype)
            chunk_shape = tuple(chunks[dim] for dim in variable.dims)
            variable.data = da.from_array(stored, chunk_shape, name=False, meta=meta)
        else:
            variable.load()
    return dataset


def _choose_chunks(variable: Any, unsplit_dims: Collection[Any], max_bytes: int) -> dict[Any, int]:
    """Keep the file's own chunks whole if possible, because reading a part decompresses all."""
    sizes = dict(variable.sizes)
    stored_sizes: dict[Any, int] = variable.encoding.get("preferred_chunks", {})
    for steps in (stored_sizes, dict.fromkeys(sizes, 1)):
        for dim in (dim for dim in variable.dims if dim not in unsplit_dims):
            excess = math.prod(sizes.values()) * variable.dtype.itemsize / max_bytes
            if excess > 1:
                step = steps.get(dim, 1)
                sizes[dim] = min(max(int(sizes[dim] / excess) // step, 1) * step, sizes[dim])
    return sizes


def _concatenate_files(parts: list[Any], paths: Sequence[str], x_names: Sequence[str]) -> Any:
    x = x_names[0] if x_names else None
    if x is None or any(x not in part.variables or part[x].ndim > 1 for part in parts):
        raise DataError(
            f"several NetCDF files are concatenated along x, so x must name a variable with one "
            f"dimension, not {x!r}; or combine them with xarray, and pass the Dataset as data"
        )
    parts = [part if part[x].ndim else _expand_scalar(part, x) for part in parts]
    (dim,) = parts[0][x].dims
    for path, part in zip(paths[1:], parts[1:], strict=True):
        if difference := _find_difference(parts[0], part, dim):
            raise DataError(
                f"{paths[0]} and {path} differ in {difference}, so they cannot be concatenated "
                f"along {x!r}; fit them separately"
            )
    _reject_repeated_x([part[x].to_numpy() for part in parts], paths, x)
    return xr.concat(parts, dim, "minimal", "minimal", "override", join="override")


def _expand_scalar(part: Any, x: str) -> Any:
    """A file with one time step may store it as a scalar."""
    return part.set_coords(x).expand_dims(x)


def _find_difference(first: Any, other: Any, dim: Any) -> str | None:
    for name in dict.fromkeys([*first.variables, *other.variables]):
        expected, actual = first.variables.get(name), other.variables.get(name)
        if expected is None or actual is None:
            return f"whether they have {name!r}"
        if {**expected.sizes, dim: 0} != {**actual.sizes, dim: 0}:
            return f"the dimensions of {name!r}"
        if dim not in expected.dims and not expected.equals(actual):
            return f"the values of {name!r}"
        if _get_units(expected) != _get_units(actual):
            return f"the units or calendar of {name!r}"
    return None


def _get_units(variable: Any) -> tuple[str, Any]:
    """Decoded times have no units, but cftime has a type for each calendar."""
    is_object = variable.dtype.kind == "O" and variable.size
    value_type = type(variable.to_numpy().flat[0]) if is_object else variable.dtype.kind in "mM"
    return str(variable.attrs.get("units")), value_type


def _reject_repeated_x(columns: list[Array], paths: Sequence[str], x: str) -> None:
    """Files that overlap in x usually hold the same observations, which would count twice."""
    distinct = [np.unique(column[column == column]) for column in columns]  # NaN is missing
    values = np.concatenate(distinct)
    file_indices = np.repeat(np.arange(len(paths)), list(map(len, distinct)))
    order = np.argsort(values, kind="stable")
    for index in np.flatnonzero(values[order[1:]] == values[order[:-1]])[:1]:
        first, second = file_indices[order[index : index + 2]]
        raise DataError(
            f"{paths[first]} and {paths[second]} both have {x!r} = {values[order[index]]}, so "
            "those rows would count twice; give files that do not overlap"
        )
