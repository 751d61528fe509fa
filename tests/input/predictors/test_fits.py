"""Fits from each form of input, compared with NumPy's least squares on a design matrix."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import polylsq as pls
from polylsq._input import frames

TOLERANCE = {"rtol": 0, "atol": 1e-11}  # the designs are well conditioned, and y is of order 1
A, B, TEMP, Y, Z = np.random.default_rng(0).normal(size=(5, 60))
SITE = np.array(["v", "w"] * 15 + ["u", "v", "w"] * 10)  # the reference level appears late
FRAME = pd.DataFrame({"a": A, "b": B, "temp": TEMP, "site": SITE, "y": Y, "z": Z})
FRAME = FRAME.assign(key=np.arange(60) // 3 % 2)
FRAME.loc[3, "b"], FRAME.loc[7, "temp"], FRAME.loc[9, "site"] = np.nan, np.nan, None
ROWS, COLUMNS = np.linspace(-1, 1, 6), np.linspace(0, 2, 7)
CUBE = np.random.default_rng(1).normal(size=(6, 7, 3))
CUBE[CUBE > 1.3] = np.nan
CONTAINERS = {
    "pandas": pd.DataFrame,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "dask": lambda frame: dd.from_pandas(frame, 3),
    "chunked": lambda frame: frame.to_xarray().chunk(25),
}


def solve_reference(a, b, y, *covariates):
    """Return the coefficients and residuals of a quadratic surface."""
    design = np.column_stack([np.ones(len(a)), a, b, a * a, a * b, b * b, *covariates])
    is_used = np.isfinite(design.sum(axis=1) + y)
    coef = np.linalg.lstsq(design[is_used], y[is_used])[0]
    return coef, y - design @ coef


def solve_frame(frame, y="y"):
    indicators = [np.where(frame.site.isna(), np.nan, frame.site == level) for level in "vw"]
    return solve_reference(frame.a, frame.b, frame[y].to_numpy(), frame.temp, *indicators)


def solve_image(image):
    coef, residuals = solve_reference(ROWS.repeat(7), np.tile(COLUMNS, 6), image.ravel())
    return coef, residuals.reshape(image.shape)


def fit_frame(data, y="y", **options):
    return pls.fit(["a", "b"], y, 2, data=data, covariates=["temp", "site"], **options)


@pytest.mark.parametrize("container", CONTAINERS)
def test_frame(container):
    fit = fit_frame(data := CONTAINERS[container](FRAME))
    coef, residuals = solve_frame(FRAME)
    assert fit.n == 57
    assert_allclose(fit.coef, coef, **TOLERANCE)
    assert_allclose(np.asarray(fit.residuals(data=data)), residuals, **TOLERANCE)
    assert_allclose(np.asarray(fit.fitted(data=data)), Y - residuals, **TOLERANCE)
    assert_allclose(fit(data), Y - residuals, **TOLERANCE)


@pytest.mark.parametrize("container", CONTAINERS)
def test_groups(container):
    fit = fit_frame(data := CONTAINERS[container](FRAME), by="key")
    residuals = np.asarray(fit.residuals(data=data))
    for key, group in FRAME.groupby("key"):
        coef, expected = solve_frame(group)
        assert_allclose(fit.coef[key], coef, **TOLERANCE)
        assert_allclose(residuals[group.index], expected, **TOLERANCE)
        group_residuals = np.asarray(fit[key].residuals(data=data))
        assert_allclose(group_residuals[group.index], expected, **TOLERANCE)


@pytest.mark.parametrize("container", ["pandas", "polars", "dask"])
def test_several_y(container):
    fit = fit_frame(data := CONTAINERS[container](FRAME), ["y", "z"])
    coef, residuals = zip(*(solve_frame(FRAME, name) for name in "yz"), strict=True)
    assert_allclose(fit.coef, coef, **TOLERANCE)
    assert_allclose(np.asarray(fit.residuals(data=data)).T, residuals, **TOLERANCE)


def test_several_y_from_a_file():
    FRAME.to_csv("rows.csv", index=False)
    expected = [solve_frame(FRAME, name)[0] for name in "yz"]
    assert_allclose(fit_frame("rows.csv", ["y", "z"]).coef, expected, **TOLERANCE)


def test_matrix():
    fit = pls.fit(matrix := np.column_stack([A, B]), Y, 2)
    coef, residuals = solve_reference(A, B, Y)
    assert_allclose(fit.coef, coef, **TOLERANCE)
    assert_allclose(fit.residuals(matrix, Y), residuals, **TOLERANCE)
    assert_allclose(fit.fitted(matrix), Y - residuals, **TOLERANCE)


@pytest.mark.parametrize(
    "convert",
    [np.ascontiguousarray, np.asfortranarray, np.ma.masked_invalid, lambda a: da.from_array(a, 4)],
)
def test_image(convert):
    variables, image = {"row": ROWS[:, None], "column": COLUMNS}, convert(CUBE[..., 0])
    fit = pls.fit(variables, image, 2)
    coef, residuals = solve_image(CUBE[..., 0])
    assert_allclose(fit.coef, coef, **TOLERANCE)
    actual = fit.residuals(variables, image)
    assert isinstance(actual, type(image))
    assert_allclose(np.asarray(actual), residuals, **TOLERANCE)
    assert_allclose(fit.fitted(variables), fit(variables), **TOLERANCE)


@pytest.mark.parametrize("chunks", [None, {"row": 4, "column": 3, "band": 2}])
def test_xarray_cube(chunks, monkeypatch):
    monkeypatch.setattr(frames, "_SLICE_CELLS", 50)
    field = xr.DataArray(CUBE, {"row": ROWS, "column": COLUMNS, "band": [7, 8, 9]})
    field = field.transpose("row", "band", "column")
    field = field.chunk(chunks) if chunks else field.copy(data=np.ascontiguousarray(field))
    fit = pls.fit(["row", "column"], field, 2)
    coef, residuals = zip(*(solve_image(CUBE[..., band]) for band in range(3)), strict=True)
    assert_allclose(fit.coef, coef, **TOLERANCE)
    actual = fit.residuals(["column", "row"], field)
    assert actual.dims == field.dims
    assert_allclose(actual.transpose("band", ...), residuals, **TOLERANCE)


def test_dates_as_the_second_variable():
    days = np.arange(60) ** 2 % 61
    dates = np.datetime64("2030-01-01") + days.astype("m8[D]")
    fit = pls.fit({"a": A, "day": dates}, Y, 2)
    expected = Y - solve_reference(A, days / 60, Y)[1]
    assert_allclose(fit({"day": dates.astype(str), "a": A}), expected, **TOLERANCE)
    assert_allclose(fit.fitted({"day": dates.astype("M8[ms]"), "a": A}), expected, **TOLERANCE)


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_matrix_of_one_column(convert):
    fit = pls.fit(matrix := convert(A[:, None]), Y, 1)
    assert_allclose(fit.fitted(matrix), np.polyval(np.polyfit(A, Y, 1), A), **TOLERANCE)
