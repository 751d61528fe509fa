"""The commands with NetCDF inputs and outputs."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xarray as xr
from cubes import build_cube, compute_days, solve_cells, solve_lines
from numpy.testing import assert_allclose, assert_array_equal

from polylsq import io
from polylsq._core import libraries
from polylsq._input.netcdf import reading

FIT = "fit cube.nc -d 1 --unit day"
DAYS_PER_YEAR = 365.25


@pytest.fixture(autouse=True)
def cube(working_directory):
    cube = build_cube()
    cube.to_netcdf("cube.nc")
    return cube


def test_fit_keeps_coordinates_and_attributes(run_cli, cube):
    report = json.loads(run_cli(f"{FIT} -o trend.nc --json --plot fit.png").stdout)
    trend = xr.load_dataset("trend.nc")
    assert_allclose(trend.coef, solve_lines(cube), rtol=1e-10)
    assert_array_equal(trend.coef, np.array(report["coef"], float))
    xr.testing.assert_identical(trend.lat, cube.lat)
    assert trend.status.values[0].tolist() == ["too few points", "ok", "ok", "ok"]
    expected = {"title": "synthetic", "y_units": "degC", "origin": "2001-01-01", "unit": "day"}
    assert expected.items() <= trend.attrs.items()
    assert Path("fit.png").read_bytes().startswith(b"\x89PNG")


def test_cube_fit_as_table(run_cli, cube):
    run_cli(f"{FIT} -o trend.csv")
    table = pl.read_csv("trend.csv")
    assert table.select("lat", "lon").row(5) == (0, 90)
    assert_allclose(table["coef1"], solve_lines(cube)[..., 1].ravel(), rtol=1e-10)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_residuals_are_a_cube(run_cli, monkeypatch, calendar, is_chunked):
    if is_chunked:
        monkeypatch.setattr(reading, "MAX_MEMORY_BYTES", 0)
        monkeypatch.setattr(reading, "CHUNK_BYTES", 1200)
    cube = build_cube(calendar=calendar)
    cube.transpose("lon", "time", "lat").to_netcdf("cube.nc")
    run_cli(f"{FIT} --residuals out.nc")
    coef = solve_lines(cube)
    fitted = coef[..., 0] + coef[..., 1] * compute_days(cube)[:, None, None]
    output = xr.load_dataset("out.nc")
    assert output.residual.dims == ("lon", "time", "lat")
    output = output.transpose("time", "lat", "lon")
    xr.testing.assert_identical(output.sst, cube.sst)
    assert_allclose(output.fitted, fitted, rtol=1e-11)
    assert_allclose(output.residual, cube.sst - fitted, atol=1e-11)
    assert output.residual.units == output.fitted.units == "degC"


def test_residual_table_has_a_row_for_each_cell(run_cli, monkeypatch):
    monkeypatch.setattr("polylsq._output.netcdf._BLOCK_ROWS", 100)
    run_cli(f"{FIT} --diagnose --residuals out.nc")
    run_cli(f"{FIT} --diagnose --residuals out.parquet")
    expected = xr.load_dataset("out.nc").to_dataframe(["time", "lat", "lon"]).reset_index()
    actual = pl.read_parquet("out.parquet")
    assert actual.columns == list(expected)
    assert expected["outlier"].dtype == bool
    for column in actual:
        assert_array_equal(column, expected[column.name])


def test_prediction_from_saved_cube_fit(run_cli, cube):
    run_cli(f"{FIT} --save fit.polylsq")
    run_cli("predict fit.polylsq --at 2001-01-11,2005-01-01 -o out.nc")
    output, coef = xr.load_dataset("out.nc"), solve_lines(cube)
    assert_allclose(output.value, coef[..., :1] + coef[..., 1:] * [10, 1461], rtol=1e-10)
    assert_array_equal(output["at"], np.array(["2001-01-11", "2005-01-01"], "M8[D]"))
    assert output.extrapolated.values[1, 1].tolist() == [False, True]
    assert "cannot be added" in run_cli("fit fit.polylsq cube.nc", status=2).stderr


@pytest.mark.parametrize("is_chunked", [False, True])
def test_smooth_is_a_cube(run_cli, cube, monkeypatch, is_chunked):
    if is_chunked:
        monkeypatch.setattr(reading, "MAX_MEMORY_BYTES", 0)
        monkeypatch.setattr(reading, "CHUNK_BYTES", 8 * 1200)
    run_cli("smooth cube.nc -d 0 --window 5 -o out.nc")
    output = xr.load_dataset("out.nc")
    expected = cube.sst.rolling(time=5, center=True, min_periods=1).mean()
    xr.testing.assert_allclose(output.value[2:-2], expected[2:-2], rtol=1e-12)
    assert output.status.encoding["chunksizes"][1] == (1 if is_chunked else 3)
    assert set(output.status.values.flat) == {"ok", "too few points"}


def test_groups_of_a_table(run_cli):
    rows = [
        f"{key},{x // 3},{x},{slope * x}" for key, slope in (("é", 2), ("b", 3)) for x in range(6)
    ]
    Path("rows.csv").write_text("\n".join(["km/h,half,x,y", *rows, ""]), "utf-8")
    run_cli("fit rows.csv -d 1 --by km/h --by half -o out.nc --residuals rows.nc")
    output, residuals = xr.load_dataset("out.nc"), xr.load_dataset("rows.nc")
    assert output.coords["km_h"].values.tolist() == ["b", "b", "é", "é"]
    assert output.km_h.long_name == "km/h"
    assert_allclose(output.coef.sel(power=1), [3, 3, 2, 2])
    assert_allclose(residuals.fitted, residuals.y, atol=1e-14)


def test_single_fit_of_a_table(run_cli):
    run_cli("fit - -d 1 -o out.nc", input="x,y\n0,1\n1,3\n2,5\n")
    output = xr.load_dataset("out.nc")
    assert (output.coef.values.tolist(), output.status.item()) == ([1, 2], "ok")


def test_table_types_and_nulls_are_written():
    columns = {
        "date": np.array(["2020-01-01", "NaT"], "M8[us]"),
        "duration": np.array([1500, "NaT"], "m8[ms]"),
        "text": ["007", None],
        "number": ["1.5", None],
    }
    with io.Transaction() as transaction:
        transaction.write_table("out.nc", [pl.DataFrame(columns)])
    output = xr.load_dataset("out.nc")
    for name, expected in (columns | {"text": ["007", ""], "number": [1.5, np.nan]}).items():
        assert_array_equal(output[name], expected)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("fit cube.nc --separator ,", 2, "separator (--separator) is for tables"),
        ("smooth cube.nc --window 5 --header 1", 2, "header (--header) is for tables"),
        ("fit cube.nc --step 2", 2, "(--step) is for tables"),
        ("fit cube.nc --missing-values ERR", 2, "has the text 'ERR'"),
        ("fit cube.nc -y sst -y lat", 2, "takes one variable"),
        ("fit cube.nc -y salt", 1, "no variable 'salt'; it has 'sst' (time, lat, lon), 'time'"),
        ("fit cube.nc --by time.month", 2, "by (--by)"),
        ("track cube.nc --window 5", 1, "only fit and smooth read NetCDF"),
        ("fit cube.nc -o cube.nc --overwrite", 2, "cube.nc is being read"),
    ],
)
def test_unsupported_option_is_named(run_cli, arguments, status, message):
    assert message in run_cli(arguments, status).stderr


def test_data_file_is_replaced_only_with_overwrite(run_cli, cube):
    cube.to_netcdf("other.nc")
    assert "would replace data" in run_cli(f"{FIT} -o other.nc", status=2).stderr
    run_cli(f"{FIT} -o other.nc --overwrite")
    run_cli(f"{FIT} -o other.nc")  # an earlier result is not protected
    assert "coef" in xr.load_dataset("other.nc")


def test_failed_write_keeps_previous_output(run_cli, monkeypatch):
    def raise_library_error(*_):
        raise RuntimeError("NetCDF: HDF error")

    Path("out.nc").write_bytes(b"previous")
    monkeypatch.setattr("polylsq._output.netcdf._write_chunks", raise_library_error)
    assert "cannot write out.nc" in run_cli(f"{FIT} -o out.nc", status=1).stderr
    assert Path("out.nc").read_bytes() == b"previous"
    assert sorted(path.name for path in Path().iterdir()) == ["cube.nc", "out.nc"]


@pytest.mark.parametrize(("arguments", "status"), [(FIT, 1), ("fit - -o out.nc", 2)])
def test_missing_extra_is_named(run_cli, monkeypatch, arguments, status):
    monkeypatch.setattr(libraries, "find_spec", lambda name: name != "netCDF4")
    assert "needs netCDF4: pip install 'polylsq[xarray]'" in run_cli(arguments, status).stderr


def test_trend_under_annual_cycle(run_cli, cube):
    run_cli("fit cube.nc -y sst -x time -d 1 --period year --unit day -o out.nc --residuals r.nc")
    days = compute_days(cube)
    phase = 2 * np.pi * (cube.time.values.astype("M8[D]").astype(float)) / DAYS_PER_YEAR
    design = np.column_stack([np.ones(len(days)), days, np.sin(phase), np.cos(phase)])
    expected = solve_cells(design, cube.sst)
    assert_allclose(xr.load_dataset("out.nc").coef, expected, rtol=1e-9)
    fitted = np.einsum("tk,ijk->tij", design, expected)
    assert_allclose(xr.load_dataset("r.nc").residual, cube.sst - fitted, atol=1e-10)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_surface_for_each_time(run_cli, cube, monkeypatch, is_chunked):
    if is_chunked:
        monkeypatch.setattr(reading, "MAX_MEMORY_BYTES", 0)
        monkeypatch.setattr(reading, "CHUNK_BYTES", 1200)
    run_cli("fit cube.nc -x lat -x lon -d 1 -o out.nc --residuals r.nc")
    cells = cube.sst.stack(cell=["lat", "lon"]).T
    design = np.column_stack([np.ones(12), cells.lat, cells.lon])
    expected, output = solve_cells(design, cells), xr.load_dataset("out.nc")
    assert_allclose(output.coef, expected, rtol=1e-9)
    assert_array_equal(output.time, cube.time)
    fitted = (expected @ design.T).reshape(cube.sst.shape)
    assert_allclose(xr.load_dataset("r.nc").fitted, fitted, rtol=1e-10)


def test_covariate_is_a_variable(run_cli, cube):
    cube["index"] = "time", np.random.default_rng(3).normal(size=cube.sizes["time"])
    cube.to_netcdf("cube.nc")
    run_cli(f"{FIT} --covariate index -o out.nc --residuals r.nc")
    design = np.column_stack([np.ones(36), compute_days(cube), cube["index"]])
    assert_allclose(xr.load_dataset("out.nc").coef, solve_cells(design, cube.sst), rtol=1e-9)
