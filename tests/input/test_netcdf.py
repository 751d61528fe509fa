"""NetCDF files as `data`: decoding, the choice of variables, several files and damaged files."""

import gzip
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from cubes import build_cube, compute_days, solve_cells, solve_lines
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls
from polylsq._input.netcdf import reading

CLASSIC_FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"]


def fit_lines(data="cube.nc", **options):
    return pls.fit("time", "sst", 1, data=data, unit="day", **options)


@pytest.fixture
def cube():
    cube = build_cube()
    cube.to_netcdf("cube.nc")
    return cube


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(reading, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(reading, "CHUNK_BYTES", 1200)


@pytest.mark.parametrize("file_format", ["NETCDF4", *CLASSIC_FORMATS])
def test_each_format_matches_numpy(file_format):
    cube = build_cube()
    cube.to_netcdf("cube.dat", format=file_format, engine="netcdf4", unlimited_dims=["time"])
    assert_allclose(fit_lines("cube.dat").coef, solve_lines(cube), rtol=1e-10)


def test_packed_values_are_decoded():
    cube = build_cube()
    encoding = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 10.0, "_FillValue": -32767}
    cube.to_netcdf("cube.nc", encoding={"sst": encoding})
    assert_allclose(fit_lines().coef, solve_lines((cube * 4).round() / 4), rtol=1e-10)


@pytest.mark.parametrize("calendar", ["noleap", "360_day"])
def test_calendar_sets_elapsed_time(calendar):
    cube = build_cube(calendar=calendar, use_cftime=True)
    cube.to_netcdf("cube.nc")
    assert_allclose(fit_lines().coef, solve_lines(cube), rtol=1e-10)


def test_months_since_a_date_are_numbers():
    months = np.arange(36.0)
    cube = build_cube().assign_coords(time=("time", months, {"units": "months since 1960-01-01"}))
    cube.to_netcdf("cube.nc")
    expected = solve_cells(np.vander(months, 2, increasing=True), cube.sst)
    assert_allclose(pls.fit(degree=1, data="cube.nc").coef, expected, rtol=1e-10)


def test_inference_ignores_bounds_projection_and_sigma():
    cube = build_cube()
    cube["error"] = cube.sst.copy(data=np.random.default_rng(1).uniform(1, 2, cube.sst.shape))
    cube["bounds"] = ("time", "ends"), np.column_stack([cube.time, cube.time])
    cube["crs"], cube.sst.attrs["grid_mapping"], cube.time.attrs["bounds"] = 0, "crs", "bounds"
    cube.to_netcdf("cube.nc", encoding={"time": {"units": "days since 2001-01-01"}})
    f = pls.fit(degree=1, data="cube.nc", sigma="ERROR", unit="day")
    assert_allclose(f.coef, solve_lines(cube, cube.error), rtol=1e-10)
    with pytest.raises(pls.DataError, match=r"choose y \(-y\) from 'sst' \(time, lat, lon\), 'err"):
        pls.fit(data="cube.nc")


def test_ambiguous_x_lists_the_choices(cube):
    cube.isel(time=0).to_netcdf("image.nc")
    with pytest.raises(pls.DataError, match=r"choose x \(-x\) from 'lat', 'lon'$"):
        pls.fit(data="image.nc")


def test_rows_are_read_again_for_residuals(cube):
    coef = solve_lines(cube)
    fitted = coef[..., 0] + coef[..., 1] * compute_days(cube)[:, None, None]
    assert_allclose(fit_lines().residuals(data="cube.nc"), cube.sst - fitted, atol=1e-11)
    assert_allclose(fit_lines().fitted(data="cube.nc"), fitted, rtol=1e-11)


def test_groups_by_date_field(cube):
    (series := cube.isel(lat=1, lon=1)).to_netcdf("series.nc")
    f = pls.fit(degree=0, data="series.nc", by="time.year")
    assert_allclose(f.coef[:, 0], series.sst.groupby("time.year").mean(), rtol=1e-13)


@pytest.mark.parametrize("code", [-99.9, netCDF4.default_fillvals["f4"]])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_undeclared_sentinel_is_rejected(code, is_chunked, request):
    if is_chunked:
        request.getfixturevalue("small_chunks")
    cube = build_cube().astype("f4")
    cube.fillna(np.float32(code)).to_netcdf("cube.nc")
    with pytest.raises(pls.DataError, match=r"cube.nc: 'sst' is .* add it to missing_values"):
        fit_lines()
    assert_allclose(fit_lines(missing_values=code).coef, solve_lines(cube), rtol=1e-10)
    assert (fit_lines(missing_values=[]).n == 36).all()


def test_sentinel_outside_x_range_is_ignored():
    cube = build_cube()
    cube.sst[-2:] = -9999
    cube.to_netcdf("cube.nc")
    f = fit_lines(x_range=(None, "2003-10-01"))
    assert_allclose(f.coef, solve_lines(cube.isel(time=slice(34))), rtol=1e-10)
    with pytest.raises(pls.DataError, match="-9999 in 24 rows"):
        pls.smooth(data="cube.nc", window=5)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_files_are_concatenated_along_x(is_chunked, request):
    if is_chunked:
        request.getfixturevalue("small_chunks")
    cube = build_cube()
    for year, part in cube.groupby("time.year"):
        part.to_netcdf(f"{year}.nc")
    assert_allclose(fit_lines("*.nc").coef, solve_lines(cube), rtol=1e-10)
    assert fit_lines("*.nc").residuals(data="*.nc").shape == cube.sst.shape


def test_files_with_scalar_time_are_stacked():
    cube = build_cube().isel(time=slice(5))
    for index in range(5):
        cube.isel(time=index).to_netcdf(f"{index}.nc")
    assert_allclose(pls.fit(degree=1, data=".", unit="day").coef, solve_lines(cube), rtol=1e-10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cube: cube, "both have 'time' = 2001-01-01"),
        (lambda cube: cube.assign_coords(lat=[1, 2, 3]), "differ in the values of 'lat'"),
        (lambda cube: cube.isel(lon=[0]), "differ in the dimensions of"),
        (lambda cube: cube.rename(sst="t"), "other.nc has no variable 'sst'"),
        (lambda cube: cube.assign(sst=cube.sst.assign_attrs(units="K")), "units .* of 'sst'"),
        (lambda cube: cube.convert_calendar("noleap"), "calendar of 'time'"),
    ],
)
def test_mismatched_files_are_rejected(cube, change, message):
    change(cube).to_netcdf("other.nc")
    with pytest.raises(pls.DataError, match=message):
        fit_lines(["cube.nc", "other.nc"])


def test_other_kinds_of_file_are_rejected(cube):
    Path("rows.csv").write_text("time,sst\n1,2\n")
    Path("cube.nc.gz").write_bytes(gzip.compress(Path("cube.nc").read_bytes()))
    for data in (["cube.nc", "rows.csv"], ["rows.csv", "cube.nc"], "cube.nc.gz"):
        with pytest.raises(pls.DataError, match=r"cube\.nc.* is a NetCDF"):
            fit_lines(data)


def test_large_cube_is_read_in_chunks(cube, small_chunks, monkeypatch):
    sizes, read = [], reading._StoredArray.__getitem__

    def record_read(self, index):
        sizes.append((values := read(self, index)).nbytes)
        return values

    monkeypatch.setattr(reading._StoredArray, "__getitem__", record_read)
    assert_allclose(fit_lines().coef, solve_lines(cube), rtol=1e-10)
    assert 0 < max(sizes) <= reading.CHUNK_BYTES


@pytest.mark.parametrize("file_count", [1, 3])
@pytest.mark.parametrize(("chunking", "expected"), [("series", (36, 1, 4)), ("stored", (12, 3, 4))])
def test_chunks_hold_whole_series_or_stored_chunks(small_chunks, file_count, chunking, expected):
    paths, encoding = [f"{i}.nc" for i in range(file_count)], {"sst": {"chunksizes": (4, 3, 4)}}
    for path, rows in zip(paths, np.split(np.arange(36), file_count), strict=True):
        build_cube().isel(time=rows).to_netcdf(path, encoding=encoding)
    sst = reading.read_variables(paths, ["time", "sst"], ["time"], chunking).sst
    assert sst.data.chunksize == expected
    xr.testing.assert_identical(sst.compute(), build_cube().sst)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_file_is_closed_after_reading(cube, is_chunked, request):
    if is_chunked:
        request.getfixturevalue("small_chunks")
    residuals = fit_lines().residuals(data="cube.nc")
    expected = residuals.to_numpy()
    netCDF4.Dataset("cube.nc", "a").close()  # HDF5 refuses this while the file is open
    assert_array_equal(residuals, expected)


@pytest.mark.parametrize("file_format", ["NETCDF4", *CLASSIC_FORMATS])
@pytest.mark.parametrize("unlimited_dims", [[], ["time"]])
def test_truncated_file_is_rejected(file_format, unlimited_dims):
    build_cube().to_netcdf(
        "cube.nc", format=file_format, engine="netcdf4", unlimited_dims=unlimited_dims
    )
    content = Path("cube.nc").read_bytes()
    for size in (9, 100, len(content) // 2, len(content) - 1):
        Path("short.nc").write_bytes(content[:size])
        with pytest.raises(pls.DataError, match=r"cannot read short\.nc as NetCDF: .* truncated"):
            fit_lines("short.nc")


def test_corrupt_compressed_values_are_rejected():
    values = np.random.default_rng(2).normal(size=20_000)
    xr.Dataset({"y": ("x", values)}).to_netcdf("a.nc", encoding={"y": {"zlib": True}})
    content = bytearray(Path("a.nc").read_bytes())
    content[80_000:80_100] = bytes(100)
    Path("a.nc").write_bytes(content)
    with pytest.raises(pls.DataError, match=r"cannot read a\.nc as NetCDF"):
        pls.fit("x", "y", 1, data="a.nc")
