"""`sigma_x` from every kind of input, and with the other features of a fit."""

import json
import re

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    true_x = rng.uniform(1, 10, 90)
    sx, sy = rng.uniform(0.1, 0.3, (2, 90))
    y = rng.normal(1 + true_x + 0.2 * true_x**2, sy)
    return pl.DataFrame(
        {"x": rng.normal(true_x, sx), "y": y, "sx": sx, "sy": sy, "lab": list("abc") * 30}
    )


def fit_arrays(frame, degree=2, **options):
    x, y, sx, sy = frame.select("x", "y", "sx", "sy").to_numpy().T
    return pls.fit(x, y, degree, **{"sigma": sy, "sigma_x": sx} | options)


def fit_columns(data, degree=2, **options):
    return pls.fit("x", "y", degree, data=data, **{"sigma": "sy", "sigma_x": "sx"} | options)


def assert_same_fit(actual, expected, rtol=1e-9):
    assert_allclose(actual.coef, expected.coef, rtol=rtol)
    assert_allclose(actual.cov, expected.cov, rtol=rtol)
    assert_allclose(actual.ssr, expected.ssr, rtol=rtol)
    assert_array_equal(actual.n, expected.n)


@pytest.mark.parametrize("kind", ["polars", "pandas", "arrow", "xarray", "csv", "files", "netcdf"])
def test_columns_by_name(frame, kind):
    frame.write_csv("all.csv")
    frame[:40].write_parquet("a.parquet")
    frame[40:].write_parquet("b.parquet")
    dataset = xr.Dataset({name: ("row", frame[name].to_numpy()) for name in frame.columns[:4]})
    if kind == "netcdf":
        dataset.to_netcdf("all.nc")
    data = {
        "polars": frame,
        "pandas": frame.to_pandas(),
        "arrow": frame.to_arrow(),
        "xarray": dataset,
        "csv": "all.csv",
        "files": "*.parquet",
        "netcdf": "all.nc",
    }[kind]
    result = fit_columns(data)
    assert_same_fit(result, fit_arrays(frame))
    assert_allclose(np.sum(np.asarray(result.diagnose(data=data).leverage)), 3)
    assert_same_fit(fit_columns(data, sigma_x=0.2), fit_arrays(frame, sigma_x=np.full(90, 0.2)))


@pytest.mark.parametrize("degree", [2, "auto"])
def test_groups_equal_separate_fits(frame, degree):
    frame.write_csv("all.csv")
    for data in (frame, "all.csv"):
        result = fit_columns(data, degree, by="lab")
        for key in "abc":
            assert_same_fit(result[key], fit_arrays(frame.filter(lab=key)))
        assert_allclose(np.nansum(np.asarray(result["b"].diagnose(data=data).leverage)), 3)


def test_batches_and_dask_chunks_equal_separate_fits(frame):
    x, y, sx, sy = (frame[name].to_numpy().reshape(30, 3) for name in frame.columns[:4])
    result = pls.fit(x.T, y.T, 2, axis=1, sigma=sy.T, sigma_x=sx.T)
    for index, key in enumerate("abc"):
        assert_same_fit(result[index], fit_arrays(frame.filter(lab=key)))
    lazy_y = da.from_array(y, (30, 2))
    chunked = pls.fit(x, lazy_y, 2, sigma=sy, sigma_x=da.from_array(sx, 7))
    assert_same_fit(chunked, result)
    assert str(chunked) == str(result)
    assert_allclose(chunked.diagnose(x, lazy_y, sigma=sy, sigma_x=sx).leverage.sum(), 9)
    with pytest.raises((ValueError, pls.DataError), match=r"sigma_x.*rechunk"):
        pls.fit(x, lazy_y.rechunk(10), 2, sigma=0.1, sigma_x=0.2)


def test_one_sigma_equals_a_constant_column(frame):
    result, expected = fit_arrays(frame, sigma=0.2), fit_arrays(frame, sigma=np.full(90, 0.2))
    assert_same_fit(result, expected)
    assert result.sigma == 0.2
    band, curve = result.predict(5, band="prediction"), result.predict(5)
    assert_allclose(band.stderr, np.hypot(curve.stderr, 0.2))
    inverse = result.inverse(result(5))
    assert_allclose([inverse.value, inverse.stderr], [5, band.stderr / result.derivative()(5)])


@pytest.mark.parametrize(("unit", "count"), [("D", 1), ("s", 1), ("ns", 10**7)])
def test_dates_with_durations(frame, unit, count):
    ticks = (frame["x"].to_numpy() * 10).round().astype(np.int64)
    sigma_ticks = (frame["sx"].to_numpy() * 10).round().astype(np.int64)
    step = np.timedelta64(count, unit)
    dates, y = np.datetime64("2024-03-01", unit) + ticks * step, frame["y"]
    for sigma_x in (2, sigma_ticks):
        result = pls.fit(dates, y, 2, sigma=0.2, sigma_x=sigma_x * step, unit=step)
        expected = pls.fit(ticks - ticks.min(), y, 2, sigma=0.2, sigma_x=sigma_x)
        assert_same_fit(result, expected, 1e-7)
        assert result.origin == dates.min()
        ends = np.repeat([dates.min(), dates.max()], 2) + np.array([-1, 0, 0, 1], f"m8[{unit}]")
        assert result.predict(ends).extrapolated.tolist() == [True, False, False, True]
        result.save("dates.polylsq")
        assert str(pls.load("dates.polylsq")) == str(result)
    with pytest.raises(pls.DataError, match="sigma_x must hold durations"):
        pls.fit(dates, y, 2, sigma=0.2, sigma_x=sigma_ticks)


def test_unix_time_takes_numbers_in_its_unit_or_durations(frame):
    data = frame.with_columns(pl.col("x") + 1.7e9)
    expected = fit_arrays(data, origin=data["x"].min())
    assert_same_fit(fit_columns(data, epoch="s"), expected, 1e-5)
    assert_same_fit(*(fit_columns(data, epoch="s", sigma_x=value) for value in ("200ms", 0.2)))


def test_missing_sigma_x_drops_the_row(frame):
    data = frame.with_columns(frame["sx"].clone().scatter([3], None).scatter([7], -9999))
    result = fit_columns(data, missing_values=-9999)
    assert_same_fit(result, fit_arrays(data.filter(pl.col("sx") > 0)))
    assert result.n_dropped == 2
    assert result.diagnose(data=data).studentized.is_null().sum() == 2
    with pytest.raises(pls.DataError, match="row 3: sigma_x is missing"):
        fit_columns(data, missing="raise")


def test_x_range_and_extrapolation_refer_to_the_observed_x(frame):
    result = fit_arrays(frame, x_range=(3, 8))
    inside = frame.filter(pl.col("x").is_between(3, 8))
    assert_same_fit(result, fit_arrays(inside))
    assert result.n_dropped == 0
    low, high = inside["x"].min(), inside["x"].max()
    at = [low - 1e-9, low, high, high + 1e-9]
    assert result.predict(at).extrapolated.tolist() == [True, False, False, True]
    inverse = result.inverse(result([low - 1e-6, low + 1e-6]), "confidence")
    assert inverse.extrapolated.tolist() == [True, False]


def test_invalid_sigma_x_names_its_line_or_fails_its_group(frame):
    frame.with_columns(frame["sx"].clone().scatter([4], -1)).write_csv("all.csv")
    with pytest.raises(pls.DataError, match="line 6: sigma_x is -1; it must be finite"):
        fit_columns("all.csv")
    assert fit_columns("all.csv", by="lab").status.tolist() == ["ok", "bad value", "ok"]


def test_sqrt_cannot_convert_sigma_x_at_zero():
    x, options = np.arange(6.0), {"sigma": 0.1, "x_transform": "sqrt"}
    with pytest.raises(pls.DataError, match=r"row 0: .* cannot convert sigma_x"):
        pls.fit(x, np.sqrt(x), 1, sigma_x=0.1, **options)
    sigma_x = np.column_stack([0.1 + 0 * x, 0.1 * x])
    result = pls.fit(x, np.sqrt(np.column_stack([x, x])), 1, sigma_x=sigma_x, **options)
    assert result.status.tolist() == ["bad value", "ok"]


def test_vertical_line_is_refused():
    x, y = np.array([-1, 1, -1, 1.0]), np.array([-5, -5, 5, 5.0])
    with pytest.raises(pls.DataError, match="sigma_x did not converge"):
        pls.fit(x, y, 1, sigma=1, sigma_x=1)
    pls.fit(x, np.column_stack([y, x]), 1, sigma=1, sigma_x=1).save("batch.polylsq")
    result = pls.load("batch.polylsq")
    assert result.status.tolist() == ["not converged", "ok"]
    assert np.isnan(result.coef[0]).all()
    assert result.predict(0).status.tolist() == ["not converged", "ok"]


def test_repeated_x_cannot_raise_the_degree():
    x, y = np.repeat([0, 1.0], 4), np.array([0, 0.1, 0.2, 0.3, 2, 2.1, 2.3, 2.2])
    with pytest.raises(pls.DataError, match="3 distinct x values, found 2"):
        pls.fit(x, y, 2, sigma=0.1, sigma_x=0.1)
    assert pls.fit(x, y, sigma=0.01, sigma_x=0.01).degree == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": None}, "sigma_x needs sigma"),
        ({"sigma": None, "weights": "1/x"}, "give sigma in place of weights"),
        ({"sigma_x": -1}, "sigma_x must be finite and at least 0, not -1"),
        ({"sigma_x": np.nan}, "sigma_x must be finite"),
        ({"sigma_x": "2s"}, "sigma_x is the duration"),
        ({"sigma_x": [1, 2]}, r"sigma_x has shape \(2,\)"),
        ({"sigma_x": "absent"}, "absent"),
        ({"knots": [5]}, "excludes knots"),
        ({"knot_count": 1}, "excludes knot_count"),
        ({"monotonic": "increasing"}, "excludes monotonic"),
        ({"covariates": "lab"}, "excludes covariates"),
        ({"period": 3}, "excludes period"),
        ({"loss": "huber"}, "excludes loss='huber'"),
        ({"errors": "hac"}, "excludes errors='hac'"),
        ({"fractions": 0.5}, "excludes fractions"),
    ],
)
def test_refusals(frame, options, message):
    with pytest.raises(ValueError, match=message):
        fit_columns(frame, **options)


@pytest.mark.parametrize("options", [{}, {"degree": "auto"}, {"by": "lab"}, {"y_transform": "log"}])
def test_saved_fit_loads_but_does_not_merge(frame, options):
    result = fit_columns(frame, **options)
    result.save("fit.polylsq")
    loaded = pls.load("fit.polylsq")
    assert loaded.to_dict() == result.to_dict()
    assert str(loaded.report(data=frame)) == str(result.report(data=frame))
    frame.write_csv("all.csv")
    with pytest.raises(ValueError, match="sigma_x"):
        loaded.moments()
    with pytest.raises(ValueError, match="sigma_x depends on every row"):
        pls.moments("x", "y", 2, data=frame, sigma=0.2, sigma_x=0.2)
    with pytest.raises(ValueError, match="sigma_x"):
        pls.fit(data=["fit.polylsq", "all.csv"])
    with pytest.raises(ValueError, match="sigma_x"):
        pls.update("total.polylsq", "x", "y", 2, data=frame, sigma=0.2, sigma_x=0.2)


def test_diagnosis_uses_the_effective_sigma(frame):
    x, y, sx, sy = frame.select("x", "y", "sx", "sy").to_numpy().T
    line = fit_arrays(frame, 1)
    diagnosis = line.diagnose(x, y, sigma=sy, sigma_x=sx)
    scale = np.hypot(sy, line.coef[1] * sx) * np.sqrt(1 - diagnosis.leverage)
    assert_allclose(diagnosis.studentized, (y - line(x)) / scale, atol=1e-9)
    assert diagnosis.bend_p < 1e-6
    result = fit_arrays(frame)
    diagnosis = result.diagnose(x, y, sigma=sy, sigma_x=sx)
    assert diagnosis.findings == []
    assert_allclose(diagnosis.residuals, y - result(x), atol=1e-12)
    with pytest.raises(pls.DataError, match="needs sigma_x again"):
        result.diagnose(x, y, sigma=sy)
    with pytest.raises(ValueError, match="sigma_x differs"):
        result.diagnose(x, y, sigma=sy, sigma_x=0.2)
    with pytest.raises(ValueError, match="the fit had no sigma_x"):
        pls.fit(x, y, 2).diagnose(x, y, sigma_x=0.2)


@pytest.mark.parametrize("degree", [1, "auto"])
def test_advice_names_no_option_that_sigma_x_excludes(degree):
    rng = np.random.default_rng(1)
    x, noise = np.linspace(0, 10, 300), rng.normal(0, 0.1, 300)
    for errors in (np.where(x == 10, 3, noise), noise * x, noise.cumsum(), noise + np.sin(9 * x)):
        result = pls.fit(x, x + errors, degree, sigma=0.1, sigma_x=0.01)
        warnings = " ".join(result.warnings + result.report(x, x + errors).warnings)
        assert warnings
        assert not re.search("loss=|errors=|period=|knot_count=|weights=", warnings)


def test_command_line(frame, run_cli):
    frame.write_csv("all.csv")
    command = "fit all.csv -x x -y y -d 2 --sigma-column sy"
    outputs = "--diagnose --residuals rows.csv --plot fit.png --save fit.polylsq --json"
    members = json.loads(run_cli(f"{command} --sigma-x-column sx {outputs}").stdout)
    assert_allclose(members["coef"], fit_arrays(frame).coef)
    assert members["sigma_x"] == "per point"
    rows = pd.read_csv("rows.csv")
    assert_allclose((rows.studentized**2 * (1 - rows.leverage)).sum(), members["ssr"])
    report = run_cli(f"{command} --sigma-x 0.2").stdout
    assert "a sigma per point and sigma_x 0.2, as given" in report
    assert "orthogonal distance regression" in report
    assert "--sigma-x-column" in run_cli(f"{command} --sigma-x sx", 2).output
    assert "not both" in run_cli(f"{command} --sigma-x 1 --sigma-x-column sx", 2).output
