"""How `smooth` selects a method, and reports its settings in each output. Synthetic data."""

import io
import json
import re
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

RNG = np.random.default_rng(3)
X = np.arange(120) / 10
YS = np.sin(X)[:, None] + RNG.normal(0, [0.05, 0.1, 0.4], (120, 3))
Y = YS[:, 1]
DATES = np.datetime64("2024-03-01T00:00", "s") + np.arange(120) * 60
FRAME = pd.DataFrame({"t": DATES, "y": Y, "site": ["b", "a"] * 60, "w": RNG.uniform(1, 4, 120)})
CUBE = xr.DataArray(YS.T, {"depth": [5, 10, 20], "time": DATES}, name="temp")
SETTINGS = ("window", "sigma", "process_noise")
METHODS = [
    {},
    {"window": "auto"},
    {"window": 15},
    {"kernel": "tricube", "window_fraction": 0.3},
]


def format_flags(options):
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())


@pytest.mark.parametrize(
    ("implicit", "explicit"),
    [
        ({}, {"process_noise": "auto"}),
        ({"kernel": "tricube"}, {"kernel": "tricube", "window": "auto"}),
        ({"align": "center"}, {"window": "auto"}),
        ({"order_by": -X}, {"order_by": -X, "window": "auto"}),
    ],
)
def test_default_method(implicit, explicit):
    assert_array_equal(pls.smooth(X, Y, **implicit).value, pls.smooth(X, Y, **explicit).value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 9, "process_noise": "auto"}, "window and process_noise are mutually"),
        ({"align": "center", "process_noise": 1, "sigma": 1}, "align and process_noise are"),
        ({"window": "auto", "window_fraction": 0.3}, "window and window_fraction are mutually"),
        ({"process_noise": 1}, "give sigma too"),
        ({"process_noise": -1, "sigma": 1}, "0 or more, not -1"),
        ({"process_noise": "high"}, "a number or 'auto', not 'high'"),
        ({"degree": 9}, "from 0 to 8, not 9; for a higher degree, give window"),
        ({"window_fraction": 30}, "at most 1, not 30"),
        ({"window_fraction": 0.01}, r"\(centred window of 1% of rows\); widen it"),
        ({"window": 0.3}, "give window_fraction=0.3"),
        ({"kernel": "gaussian"}, "kernel must be one of"),
        ({"order_by": X, "at": [1]}, "at and order_by are mutually exclusive"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pls.smooth(X, Y, **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"window": 9}, [9, None, None]),
        ({"span": 2, "sigma": 0.5}, [None, 0.5, None]),
        ({"window_fraction": 0.26, "kernel": "tricube"}, [31, None, None]),
        ({"process_noise": 2, "sigma": 0.5}, [None, 0.5, 2]),
        ({"process_noise": 2, "sigma": FRAME.w}, [None, None, 2]),
    ],
)
def test_given_settings_are_reported(options, expected):
    result = pls.smooth(X, Y, **options)
    assert [getattr(result, name) for name in SETTINGS] == expected
    assert [result.to_dict()[name] for name in SETTINGS] == expected
    assert "chosen" not in repr(result)


@pytest.mark.parametrize(
    "options", [{}, {"sigma": 0.1}, {"unit": "min"}, {"window": "auto"}, {"kernel": "tricube"}]
)
def test_chosen_settings_reproduce_the_result(options, run_cli):
    result = pls.smooth(DATES, Y, **options)
    (line,) = re.findall("^chosen (.*)", repr(result), re.MULTILINE)
    chosen = {name: json.loads(value) for name, value in re.findall(r"(\w+)=([^,]+)", line)}
    repeated = pls.smooth(DATES, Y, **options | chosen)
    assert_allclose(repeated.value, result.value, atol=1e-6)  # six digits are printed
    assert_allclose(repeated.stderr, result.stderr, rtol=1e-5)

    FRAME[["t", "y"]].to_csv("data.csv", index=False)
    command = f"smooth data.csv {format_flags(options)}"
    (flags,) = re.findall("chosen: (.*)", run_cli(command).stderr)
    output = run_cli(f"{command.removesuffix('--window auto').removesuffix('--unit min')} {flags}")
    assert_allclose(pl.read_csv(io.StringIO(output.stdout))["value"], repeated.value, atol=1e-12)
    assert "chosen" not in output.stderr


def test_chosen_sigma_with_weights_reproduces_the_result():
    result = pls.smooth(X, Y, weights=FRAME.w)
    assert f"compute {result.sigma:.6g} / sqrt(weight) for each row, give that as sigma" in repr(
        result
    )
    sigma = result.sigma / np.sqrt(FRAME.w)
    repeated = pls.smooth(X, Y, sigma=sigma, process_noise=result.process_noise)
    assert_allclose([repeated.value, repeated.stderr], [result.value, result.stderr], 1e-9)


def test_exact_polynomial_has_usable_settings():
    result = pls.smooth(1, np.arange(20) ** 2)
    assert result.format_chosen_settings() == ["process_noise=0"]
    assert_allclose(pls.smooth(1, np.arange(20) ** 2, process_noise=0).value, result.value)


def test_report_describes_noise_and_band():
    assert repr(pls.smooth(X, Y)).endswith(
        "noise  estimated by restricted maximum likelihood\n"
        "band   95% confidence; it covers noise and, on average, smoothing bias"
    )
    report = repr(pls.smooth(X, Y, window_fraction=0.3, kernel="tricube", at=[1, 13]))
    assert report.startswith("y against x, degree 2, centred window of 30% of rows, tricube kernel")
    assert report.count("extrapolated") == 1
    assert report.endswith("it covers noise, not lag bias")


def test_chosen_settings_of_several_series():
    grouped = pls.smooth("t", "y", data=FRAME, by="site", window="auto")
    expected = [f"site {key}: window={k}" for key, k in zip("ab", grouped.window, strict=True)]
    assert grouped.format_chosen_settings() == expected
    batch = pls.smooth(X, np.tile(YS, 3), window="auto")
    low, high = batch.window.min(), batch.window.max()
    assert batch.format_chosen_settings() == [f"window from {low} to {high}, in 9 series"]


@pytest.mark.parametrize("options", METHODS, ids=str)
def test_grouped_points_in_every_output(options, run_cli):
    keywords = {"by": "site", "weights": "w", "at": "::45min", **options}
    result = pls.smooth("t", "y", data=FRAME, **keywords)
    for index, (_, rows) in enumerate(FRAME.groupby("site")):
        single = pls.smooth(rows.t, rows.y, weights=rows.w, at=DATES[::45], **options)
        assert_allclose(result.value[index], single.value, 1e-9)
    table = result.table()
    assert list(table) == ["site", "t", "value", "stderr", "low", "high", "extrapolated", "status"]
    assert table.site.tolist() == list("aaabbb")
    assert table.extrapolated.tolist() == [True] + [False] * 5
    assert_array_equal(table.value, result.value.ravel())
    assert_array_equal(table.t, np.tile(DATES[::45], 2))
    members = json.loads(json.dumps(result.to_dict()))
    assert members["keys"] == {"site": ["a", "b"]}
    assert members["at"] == ["2024-03-01", "2024-03-01T00:45", "2024-03-01T01:30"]
    dataset, name = result.to_xarray(), "window" if options else "sigma"
    assert_array_equal(dataset.value.sel(site="b"), members["value"][1])
    assert dataset[name].sel(site="b") == members[name][1]

    FRAME.to_csv("data.csv", index=False)
    command = f"smooth data.csv -x t -y y {format_flags(keywords)}"
    output = pl.read_csv(io.StringIO(run_cli(command).stdout))
    assert output.columns == list(table)
    assert_allclose(output["value"], table.value, 1e-9)
    run_cli(f"{command} -o out.nc")
    assert_allclose(xr.load_dataset("out.nc").value, result.value, 1e-9)


def test_grouped_rows_keep_their_keys_in_xarray():
    result = pls.smooth("t", "y", data=FRAME, by="site")
    dataset = result.to_xarray()
    assert_array_equal(dataset.site, FRAME.site)
    assert dataset.sigma.sel(site_key="b") == result.sigma[1]


def test_setting_does_not_replace_a_coordinate():
    result = pls.smooth("time", CUBE.rename(depth="sigma"))
    assert_array_equal(result.to_xarray().sigma, CUBE.depth)
    assert_array_equal(result.to_xarray().sigma_used, result.sigma)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"at": "::25min"},
        {"at": DATES[7]},
        {"by": FRAME.site},
        {"by": FRAME.site, "at": DATES[:2]},
    ],
    ids=lambda keywords: ",".join(keywords),
)
@pytest.mark.parametrize("options", METHODS, ids=str)
def test_dask_result_is_lazy_and_equal(options, keywords):
    expected = pls.smooth(DATES, YS.T, axis=1, **options, **keywords)
    result = pls.smooth(DATES, da.from_array(YS.T, (2, -1)), axis=1, **options, **keywords)
    assert isinstance(result.window if options else result.process_noise, da.Array)
    assert isinstance(result.value, da.Array)
    xr.testing.assert_identical(result.to_xarray().compute(), expected.to_xarray())
    assert result.format_chosen_settings() == expected.format_chosen_settings()
    assert result.to_dict() == expected.to_dict()


def test_one_point_of_one_dask_series():
    result, expected = (pls.smooth(X, y, at=3.25) for y in (da.from_array(Y, -1), Y))
    assert result.value.compute() == expected.value
    xr.testing.assert_identical(result.to_xarray().compute(), expected.to_xarray())


@pytest.mark.parametrize("options", METHODS, ids=str)
def test_netcdf_command_with_points(options, run_cli):
    CUBE.to_netcdf("cube.nc")
    flags = f"{format_flags(options)} --at 2024-03-01T00:30:30,2024-03-01T00:10"
    output = run_cli(f"smooth cube.nc -x time -y temp {flags} -o out.nc")
    at = np.array(["2024-03-01T00:30:30", "2024-03-01T00:10"], "M8[s]")
    expected = pls.smooth("time", CUBE, at=at, **options)
    xr.testing.assert_allclose(xr.load_dataset("out.nc"), expected.to_xarray())
    assert re.findall("chosen: (.*)", output.stderr) == expected.format_chosen_settings(
        as_flags=True
    )


def test_plot_shows_measurements_and_points(run_cli):
    result = pls.smooth(X, Y, at=[14, 2, 5])
    (ax,) = result.plot(pyplot=False).axes
    lines = {line.get_label(): line for line in ax.lines}
    assert_array_equal(lines["measurements"].get_ydata(), Y)
    assert_array_equal(lines["smooth"].get_xdata(), [2, 5, 14])
    assert_array_equal(lines["smooth"].get_ydata(), result.value[[1, 2, 0]])
    FRAME.to_csv("data.csv", index=False)
    run_cli("smooth data.csv -x t -y y --by site --at ::1min --derivative 1 --plot out.png")
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("at", [None, [60]])
@pytest.mark.parametrize("y", [Y, YS, da.from_array(YS, (-1, 2))], ids=["one", "batch", "dask"])
def test_span_below_the_spacing_is_refused(y, at):
    with pytest.raises(pls.DataError, match=r"span is 2, but the median spacing of the rows is 60"):
        pls.smooth(np.arange(120) * 60, y, span=2, at=at)


def test_ill_conditioned_smooth_keeps_its_statuses():
    result = pls.smooth(1, [1, 1e37, 1, 1], window=3, align="trailing")
    assert result.status_counts == {"too few points": 2, "ill-conditioned": 2}
    with pytest.raises(pls.DataError, match="fill value in missing_values"):
        result.raise_if_empty()


def test_empty_smooth_is_refused_by_the_command(run_cli):
    FRAME.to_csv("data.csv", index=False)
    output = run_cli("smooth data.csv -x t -y y --span 2s", status=1)
    assert re.search("span is 2 s, .* is 1 min .* give a span of 6 min", output.stderr)
    assert run_cli("smooth data.csv -x t -y y --span 6min").stderr.endswith("120 ok\n")


@pytest.mark.parametrize("options", METHODS, ids=str)
def test_only_a_smooth_without_any_valid_series_is_refused(options):
    with pytest.raises(pls.DataError, match="every y is missing"):
        pls.smooth(X, Y * np.nan, **options)
    result = pls.smooth(X, np.column_stack([Y * np.nan, Y]), **options)
    assert result.status_counts == {"ok": 120, "too few points": 120}
    assert len(result.format_chosen_settings()) <= 1
