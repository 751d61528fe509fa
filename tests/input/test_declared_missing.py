"""Values that are missing because of a NetCDF valid range, or because they are empty strings."""

import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import polylsq as pls
from polylsq._input.netcdf import reading

STORED = np.array([10, 9, 30, 25, 101, 70, 100, 55])
PACKING = {"scale_factor": np.float32(0.1), "add_offset": np.float32(273.15)}
LIMITS = np.array([10, 100], "i2")


def write_file(dtype, attributes, stored=STORED):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("t", len(stored))
        file.createDimension("cell", 2)
        variable = file.createVariable("y", dtype, ("t", "cell"))
        variable[:] = np.column_stack([stored, stored]).astype(dtype)
        variable.setncatts(attributes)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {"valid_range": LIMITS.astype("f4")}),
        ("f4", {"valid_range": LIMITS.astype("f4"), **PACKING}),
        ("i2", {"valid_min": LIMITS[0], "valid_max": LIMITS[1]}),
        ("i2", {"valid_range": LIMITS, **PACKING}),
        ("i2", {"valid_range": LIMITS, "scale_factor": -0.1}),
        ("i2", {"valid_range": np.array([274.15, 283.15], "f4"), **PACKING}),
    ],
)
def test_values_outside_the_valid_range_are_dropped(dtype, attributes, is_lazy, monkeypatch):
    if is_lazy:
        monkeypatch.setattr(reading, "MAX_MEMORY_BYTES", 0)
    write_file(dtype, attributes)
    is_valid = (STORED >= 10) & (STORED <= 100)
    decoded = xr.load_dataset("a.nc").y.values[is_valid].astype(float)
    expected = np.polynomial.polynomial.polyfit(np.flatnonzero(is_valid), decoded, 1)
    assert_allclose(pls.fit("t", "y", 1, data="a.nc").coef, expected.T)


def test_unsigned_limits():
    limits = np.array([0, 200], "u1").view("i1")
    write_file("i1", {"_Unsigned": "true", "valid_range": limits}, np.array([1, 200, 201, 150]))
    assert pls.fit("t", "y", 1, data="a.nc").n.tolist() == [3, 3]


def test_residual_file_keeps_invalid_values_missing(run_cli):
    write_file("i2", {"valid_range": LIMITS, **PACKING})
    run_cli("fit a.nc -x t -y y -d 1 --residuals out.nc")
    output = xr.load_dataset("out.nc")
    assert output.y.count() == output.residual.count() == 12
    assert "valid_range" not in output.y.attrs | output.residual.attrs


def test_malformed_valid_range_is_refused():
    write_file("f4", {"valid_range": "10 to 100"})
    with pytest.raises(pls.DataError, match=r"'y' has valid_range.*two numbers"):
        pls.fit("t", "y", 1, data="a.nc")


@pytest.mark.parametrize("convert", [list, np.array, pl.Series, pd.Categorical])
def test_empty_string_is_a_missing_level(convert):
    fit = pls.fit(np.arange(8), STORED, 1, covariates={"site": convert(["a", "b", "a", ""] * 2)})
    assert (fit.terms, fit.n_dropped) == (["1", "x", "site[b]"], 2)
