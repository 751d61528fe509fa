"""Methods that run chunk by chunk on whole series give the results of the in-memory call."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

TIMES = np.datetime64("2020-01-01", "s") + np.arange(90) * np.timedelta64(86_400, "s")
CHUNKS = {"lat": 2, "lon": (1, 3), "time": -1}
# The kernels sum one series in another order than several, which changes the rounding.
TOLERANCE = {"rtol": 1e-9, "atol": 1e-12}
SMOOTH_MEMBERS = ("value", "stderr", "low", "high", "status", "extrapolated", "at")


def create_cube():
    """Synthetic series, each with another kind of residuals."""
    rng, u = np.random.default_rng(5), np.linspace(-1, 1, 90)
    values = 3 * u + rng.normal(0, 0.1, (3, 4, 90))
    values[0, 1] += 2 * u**2
    values[0, 2, [7, 40]] += 5
    values[1, 0, 60] -= 4
    values[0, 3] += rng.normal(0, 0.2, 90).cumsum()
    values[1, 1] += np.sin(30 * u)
    values[1, 2] = 3 * u + rng.normal(0, 1, 90) * (u + 1.05)
    values[1, 3] = np.nan
    values[2, 0] = np.arange(90) / 10  # its SSR is refined
    values[2, 1:, :20] = np.nan  # this chunk starts at a later date than the batch
    coords = {"lat": [10, 20, 30], "time": TIMES}
    cube = xr.DataArray(values, coords, ("lat", "lon", "time"), "sst")
    return cube.transpose("lat", "time", "lon")


CUBE = create_cube()
LAZY_CUBE = CUBE.chunk(CHUNKS)
# One chunk has no value in the first 20 rows, and so lacks the reference level.
COVARIATES = {"sensor": np.repeat([*"abc"], [20, 30, 40]), "wind": np.cos(np.arange(90) ** 2)}


def assert_same_values(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        assert_allclose(actual, expected, **TOLERANCE)
    else:
        assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "bisquare"},
        {"errors": "hac"},
        {"errors": "classical"},
        {"degree": 1, "loss": "huber"},
        {"degree": 2, "errors": "hac", "lags": 3},
        {"degree": 1, "errors": "hc3", "weights": np.linspace(1, 2, 90)},
        {"degree": 1, "errors": "ar1"},
        {"powers": [0, 2], "loss": "huber"},
        {"period": "30day", "covariates": COVARIATES},
        {"degree": 1, "period": "30day", "covariates": COVARIATES},
        {"degree": 1, "period": "30day", "covariates": COVARIATES, "loss": "bisquare"},
        {"degree": 1, "covariates": COVARIATES, "errors": "hac"},
    ],
    ids=lambda options: "-".join(map(str, options)),
)
def test_fit_matches_in_memory_fit(options):
    actual, expected = (pls.fit("time", y, unit="day", **options) for y in (LAZY_CUBE, CUBE))
    assert actual.origin == expected.origin
    for name in ("coef", "cov", "ssr", "degree", "status", "noise_model", "lags", "n_outliers"):
        assert_same_values(getattr(actual, name), getattr(expected, name))
    at = {"time": TIMES[-3:], "sensor": "c", "wind": 0.5} if "covariates" in options else TIMES[:3]
    assert_same_values(*(f.predict(at).low for f in (actual, expected)))
    assert actual.warnings == expected.warnings


def test_chosen_powers_use_the_earliest_date_of_the_batch():
    x = {"wind": COVARIATES["wind"], "time": TIMES}
    y = np.moveaxis(CUBE.values, 1, 0)
    options = {"powers": [(0, 0), (1, 0), (0, 2)], "loss": "huber", "unit": {"time": "day"}}
    actual, expected = (pls.fit(x, v, **options) for v in (da.from_array(y, (-1, 2, (1, 3))), y))
    assert_same_values(actual.coef, expected.coef)


def test_chunks_without_series_are_skipped():
    x, y = np.arange(90), CUBE.values[0]
    lazy = da.from_array(y, (-1, (1, 0, 3)))
    assert_same_values(pls.smooth(x, lazy, window=5).value, pls.smooth(x, y, window=5).value)
    assert pls.fit(x, lazy[:, :0], 1, loss="huber").coef.shape == (0, 2)


def test_single_chunk_may_hold_groups():
    x, y, by = np.arange(90), CUBE.values[0, :, 2], np.arange(90) % 3
    actual, expected = (pls.fit(x, v, 1, by=by, loss="huber") for v in (da.from_array(y), y))
    assert repr(actual) == repr(expected)
    assert repr(actual.diagnose(x, da.from_array(y), by=by)) == repr(expected.diagnose(x, y, by=by))


@pytest.mark.parametrize(
    "options",
    [{}, {"degree": 1}, {"degree": 1, "loss": "bisquare"}, {"degree": 1, "period": "30day"}],
)
def test_diagnosis_matches_in_memory_diagnosis(options):
    fit = pls.fit("time", CUBE, unit="day", **options)
    actual, expected = fit.diagnose("time", LAZY_CUBE), fit.diagnose("time", CUBE)
    assert expected.findings
    assert actual.findings == expected.findings
    for name in expected.to_dict().keys() - {"n"}:
        assert_same_values(getattr(actual, name), getattr(expected, name))
    for name in ("residuals", "leverage", "studentized", "outliers"):
        assert getattr(actual, name).chunks == LAZY_CUBE.chunks
        assert_same_values(getattr(actual, name), getattr(expected, name))


def test_report_and_plot_check_chunks_by_default():
    fit = pls.fit("time", CUBE, 1)
    actual, expected = fit.report("time", LAZY_CUBE), fit.report("time", CUBE)
    assert repr(actual) == repr(expected)
    figure = actual.plot()
    assert "outliers circled" in figure.get_suptitle()
    pyplot.close(figure)
    with pytest.raises(ValueError, match=r"lazy arrays of Fit\.residuals"):
        next(actual.iter_residuals())


@pytest.mark.parametrize(
    ("x", "options"),
    [
        ("time", {"span": "10day", "derivative": 1, "unit": "day"}),
        (0.5, {"window": 9, "loss": "bisquare", "axis": "time", "by": np.arange(90) % 2}),
        (CUBE * 0 + np.arange(90)[:, None], {"window": 7, "axis": "time", "sigma": 0.1}),
    ],
)
def test_smooth_is_lazy_and_matches_in_memory_smooth(x, options):
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
        actual = pls.smooth(x, LAZY_CUBE, **options)
        assert "not computed" in repr(actual)
        dataset = actual.to_xarray()
    expected = pls.smooth(x, CUBE, **options)
    assert actual.value.chunks == dataset["status"].chunks == LAZY_CUBE.chunks
    for name in SMOOTH_MEMBERS:
        assert_same_values(getattr(actual, name), getattr(expected, name))
    xr.testing.assert_allclose(dataset, expected.to_xarray(), **TOLERANCE)
    assert actual.status_counts == expected.status_counts
    assert actual.to_polars().equals(expected.to_polars())


def test_smooth_locates_invalid_values_in_the_whole_batch():
    y = np.ones((30, 5))
    y[20, 0], y[17, 3], y[9, 4] = np.inf, np.inf, np.nan
    lazy = da.from_array(y, (-1, 2))
    (warning,) = pls.smooth(1, lazy, window=5).warnings
    assert [warning] == pls.smooth(1, y, window=5).warnings
    with pytest.raises(pls.DataError, match=r"^row 9 of series \[4\]: y is missing"):
        pls.smooth(1, lazy, window=5, missing="raise")
    with pytest.raises(pls.DataError, match="no row has a result"):
        pls.smooth(1, lazy * np.nan, window=5).raise_if_empty()


@pytest.mark.parametrize(
    "run",
    [
        lambda y, **options: pls.fit(TIMES, y, 1, axis=1, loss="huber", **options),
        lambda y, **options: pls.smooth(TIMES, y, axis=1, window=5, **options),
    ],
)
def test_refusals_give_a_remedy(run):
    split = CUBE.chunk(time=30)
    with pytest.raises(ValueError, match=r"y.chunk\({'time': -1, 'lat': 'auto', 'lon': 'auto'}\)"):
        run(split)
    with pytest.raises(ValueError, match=r"3 chunks along axis 1; use y.rechunk\({1: -1, 0: 'a"):
        run(split.data)
    with pytest.raises(ValueError, match="omit threads"):
        run(LAZY_CUBE, threads=2)
