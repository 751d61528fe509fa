"""xarray input, whose dimensions are matched by name."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracle import assert_meets_bounds

import polylsq as pls

xr = pytest.importorskip("xarray")

RNG = np.random.default_rng(8)
DAYS = 19_000 + 3 * np.arange(12)
CUBE = xr.DataArray(
    RNG.normal(size=(2, 12, 3)).astype("f4"),
    {"lat": [10.0, 20.0], "time": DAYS.astype("M8[D]"), "lon": [1, 2, 3]},
    name="heat",
)
WEIGHTS = xr.DataArray(RNG.uniform(1, 2, (3, 12)), dims=("lon", "time"))


def test_each_series_is_fitted_with_weights_broadcast_by_name():
    f = pls.fit("time", CUBE, 2, weights=WEIGHTS, unit="day")
    assert f.coef.shape == (2, 3, 3)
    options = {"weights": WEIGHTS.values[2], "origin": 19_000}
    y = CUBE.values[1, :, 2]
    assert_meets_bounds(f[1, 2], DAYS, y, 2, as_input=lambda d: d.astype("M8[D]"), **options)


def test_all_forms_of_x_agree():
    expected = pls.fit(CUBE.time.values, CUBE.values, 1, axis=1).coef
    for f in (
        pls.fit("time", CUBE, 1),
        pls.fit(CUBE.time, CUBE, 1),
        pls.fit("time", "heat", 1, data=CUBE.to_dataset()),
        pls.fit(CUBE.time.values, CUBE, 1, axis="time"),
        pls.fit(CUBE.time.broadcast_like(CUBE).T, CUBE, 1, axis="time"),
    ):
        assert_array_equal(f.coef, expected)


def test_the_other_dimensions_and_their_coordinates_are_kept():
    result = pls.fit("time", CUBE, 1).to_xarray()
    xr.testing.assert_identical(result.lat, CUBE.lat)
    xr.testing.assert_identical(result.lon, CUBE.lon)


def test_residuals_accept_any_dimension_order():
    f = pls.fit("time", CUBE, 1)
    transposed = CUBE.transpose("lon", "lat", "time")
    residuals = f.residuals("time", CUBE)
    xr.testing.assert_identical(
        f.residuals("time", transposed), residuals.transpose(*transposed.dims)
    )
    for fitted in (f.fitted(CUBE.time), f.fitted("time", data=CUBE), f.fitted(CUBE.time.values)):
        xr.testing.assert_allclose(fitted + residuals, CUBE.astype(float), atol=1e-15)


def test_one_series_and_its_groups():
    series = CUBE[0, :, 0].assign_coords(half=("time", np.arange(12) // 6))
    f = pls.fit("time", series, 1)
    assert f.residuals("time", series).dims == f.fitted(series.time).dims == ("time",)
    assert f.fitted(DAYS.astype("M8[D]")[0]) == f.coef[0]
    assert pls.fit("time", series, 1, by="half").n.tolist() == [6, 6]


def test_a_zoned_coordinate_keeps_its_zone():
    times = CUBE.indexes["time"].tz_localize("Asia/Tokyo")
    cube = CUBE.assign_coords(time=times)
    f = pls.fit("time", cube, 1)
    assert f.origin == times[0]
    assert f.fitted(cube.time).indexes["time"].equals(times)


def test_mismatched_labels_raise():
    f = pls.fit("time", CUBE, 1)
    for call, message in [
        (lambda: pls.fit(CUBE.time[::-1], CUBE, 1), "different coordinates"),
        (lambda: pls.fit("time", CUBE, 1, sigma=CUBE.lat[::-1]), "different coordinates"),
        (lambda: pls.fit("time", CUBE, 1, weights=WEIGHTS.rename(lon="z")), "has only"),
        (lambda: pls.fit("depth", CUBE, 1), "no column 'depth'"),
        (lambda: f.residuals("time", CUBE[::-1]), "'lat' labels"),
        (lambda: f.residuals("time", CUBE[0]), "dimensions"),
    ]:
        with pytest.raises(pls.DataError, match=message):
            call()


def test_datetime_components_can_be_keys():
    days = np.datetime64("2020-01-28") + np.arange(9)
    y = xr.DataArray(np.arange(9.0) ** 2, {"time": days}, "time")
    f = pls.fit("time", y, 1, by="time.month")
    assert (f.keys.tolist(), f.n.tolist()) == ([1, 2], [4, 5])


@pytest.mark.parametrize("axis", [0, "lon"])
def test_axis_absent_from_x_raises(axis):
    for call in (pls.fit, pls.moments):
        with pytest.raises(ValueError, match=r"x has only the dimensions \('time',\)"):
            call("time", CUBE, 1, axis=axis)


def test_coordinate_is_broadcast_across_chunks():
    chunked = pls.fit("time", CUBE.chunk(lat=1, lon=2), 1, sigma="lat")
    assert_array_equal(chunked.stderr, pls.fit("time", CUBE, 1, sigma="lat").stderr)


@pytest.mark.parametrize("cube", [CUBE, CUBE[0, :, 0], CUBE.chunk(lat=1)])
def test_several_variables_must_be_stacked(cube):
    with pytest.raises(TypeError, match="stack them in one"):
        pls.fit("time", ["a", "b"], 1, data=xr.Dataset({"a": cube, "b": cube}))
