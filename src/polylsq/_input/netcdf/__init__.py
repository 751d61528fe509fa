"""Reads NetCDF files as an xarray Dataset, which then takes the same path as one in memory.

`variables` chooses and checks the variables of a fit, `reading` loads them, and `classic` detects
a truncated NetCDF-3 file. This module only detects the format, so it imports none of them eagerly.
"""

from typing import Any

from polylsq._core.dataset import TableSource
from polylsq._input.frames import is_file
lazy from polylsq._input.files.input_file import expand_paths, is_netcdf_file
lazy from polylsq._input.netcdf.variables import NetcdfFiles


def open_netcdf(data: Any) -> NetcdfFiles | None:
    """Return None unless `data` names NetCDF files. The first file determines the format."""
    if not is_file(data):
        return None
    if isinstance(data, TableSource):
        return None if hasattr(data, "read_blocks") else data  # type: ignore[return-value]
    paths = expand_paths(data)
    return NetcdfFiles(paths) if paths and is_netcdf_file(paths[0]) else None
