"""Synthetic NetCDF cubes, and their fits by NumPy."""

import numpy as np
import xarray as xr

STEP_COUNT = 36


def build_cube(**date_options):
    """Monthly values on a 3 by 4 grid, with gaps. The first cell has no values."""
    rng = np.random.default_rng(7)
    shape = (STEP_COUNT, 3, 4)
    sst = 15 + 0.05 * np.arange(STEP_COUNT)[:, None, None] + rng.normal(size=shape)
    sst[rng.random(shape) < 0.05] = np.nan
    sst[:, 0, 0] = np.nan
    coords = {
        "time": xr.date_range("2001-01-01", periods=STEP_COUNT, freq="MS", **date_options),
        "lat": ("lat", [-10.0, 0.0, 10.0], {"units": "degrees_north"}),
        "lon": [0, 90, 180, 270],
    }
    variables = {"sst": (("time", "lat", "lon"), sst, {"units": "degC"})}
    return xr.Dataset(variables, coords, {"title": "synthetic"})


def compute_days(cube):
    times = cube.indexes["time"]
    return np.array([(time - times[0]).days for time in times], float)


def solve_cells(design, values, sigma=1.0):
    """The least-squares coefficients of each cell of `values`, whose first axis is the rows."""
    values, sigma = np.asarray(values, float), np.broadcast_to(sigma, values.shape)
    coef = np.full((*values.shape[1:], design.shape[1]), np.nan)
    for cell in np.ndindex(values.shape[1:]):
        y, scale = values[:, *cell], sigma[:, *cell]
        if (is_present := np.isfinite(y)).any():
            rows = (design / scale[:, None])[is_present]
            coef[cell] = np.linalg.lstsq(rows, (y / scale)[is_present])[0]
    return coef


def solve_lines(cube, sigma=1.0):
    """The intercept and the slope per day of each cell."""
    return solve_cells(np.vander(compute_days(cube), 2, increasing=True), cube.sst, sigma)
