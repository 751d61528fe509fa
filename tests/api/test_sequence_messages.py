"""The warnings, notes and remedies of `smooth` and `track`. Data is synthetic unless it is read."""

import io
import re

import dask.array as da
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 6, 300)
NOISE = RNG.normal(0, 0.1, 300)
Y = np.sin(X) + NOISE
IS_SPIKE = np.isin(np.arange(300), [20, 100, 250])
SPIKED = Y + 5 * IS_SPIKE
NOISE_SCALE = 0.2 + X
HETEROSCEDASTIC = np.sin(X) + NOISE * NOISE_SCALE
DATES = np.datetime64("2020-01-01") + np.arange(300)


def read_values(output):
    return pl.read_csv(io.StringIO(output.stdout))["value"]


@pytest.mark.parametrize(
    ("x", "flags", "expected"),
    [(DATES, "", "s"), (DATES, "--unit year", "year"), (np.sort(X), "--unit 2.5", "2.5")],
)
def test_chosen_flags_include_the_unit(run_cli, x, flags, expected):
    pl.DataFrame({"x": x, "y": Y[X.argsort()]}).write_csv("rows.csv")
    for command in "track", "smooth":
        output = run_cli(f"{command} rows.csv {flags} --process-noise auto")
        (chosen,) = re.findall("chosen: (.*)", output.stderr)
        assert chosen.endswith(f" --unit {expected}")
    assert_allclose(
        read_values(run_cli(f"smooth rows.csv {chosen}")), read_values(output), atol=1e-5
    )


def test_chosen_polynomial_with_weights_is_reproducible():
    result = pls.smooth(X, X + NOISE * np.sqrt(X), weights="1/x")
    assert result.format_chosen_settings() == ["process_noise=0"]
    repeated = pls.smooth(X, X + NOISE * np.sqrt(X), weights="1/x", process_noise=0)
    assert_allclose(repeated.low, result.low)


@pytest.mark.parametrize("options", [{}, {"window": 41}, {"at": [1, 2]}, {"window": 41, "at": 1}])
def test_rejected_rows_are_reported(options):
    y = np.where(np.arange(300) == 7, np.nan, np.sin(X) + NOISE.clip(-0.2, 0.2) + 5 * IS_SPIKE)
    for values in np.stack([y, y]), da.from_array(np.stack([y, y]), (1, -1)):
        result = pls.smooth(X, values, axis=1, loss="bisquare", **options)
        assert_array_equal(result.outliers, [IS_SPIKE, IS_SPIKE])
        assert result.notes == ["the bisquare loss rejected 6 outliers"]
    assert "rejected 3 outliers" in repr(pls.smooth(X, y, loss="bisquare", **options))
    assert pls.smooth(X, y, **options).outliers is None


def test_command_reports_outliers(run_cli):
    pl.DataFrame({"x": X, "y": SPIKED}).write_csv("rows.csv")
    assert "warning: There are outliers" in run_cli("smooth rows.csv").stderr
    messages = run_cli("smooth rows.csv --loss bisquare").stderr
    assert "rejected 3 outliers" in messages
    assert "warning" not in messages


@pytest.mark.parametrize("options", [{}, {"derivative": 1}, {"at": [1, 2]}])
def test_warnings_name_their_series(options):
    y = np.stack([Y, SPIKED, HETEROSCEDASTIC, np.full(300, np.nan)])
    result = pls.smooth(X, y, axis=1, **options)
    outliers, heteroscedasticity = result.warnings
    assert re.search(r"outliers in 1 of 4 series \(\D*1\)", outliers)
    assert re.search(r"heteroscedastic in 1 of 4 series \(\D*2\)", heteroscedasticity)
    assert "WARNING: There are outliers" in repr(result)
    assert pls.smooth(X, da.from_array(y, (2, -1)), axis=1, **options).warnings == result.warnings


def test_remedies_for_heteroscedasticity_correct_the_band():
    assert pls.smooth(X, HETEROSCEDASTIC, weights=NOISE_SCALE**-2).warnings == []
    y = np.sin(X) + np.random.default_rng(2).normal(0, 0.1, (100, 300)) * NOISE_SCALE
    points = np.array([5, 5.5])  # where the noise is largest
    local, pooled = (
        np.mean((result.low < np.sin(points)) & (np.sin(points) < result.high))
        for result in (pls.smooth(X, y, axis=1, kernel=k, at=points) for k in ("tricube", None))
    )
    assert pooled < 0.9 < local


def test_quantised_data_gets_no_warning():
    assert pls.smooth(X, np.round(3 * np.sin(X) + 2 * NOISE)).warnings == []
    assert pls.smooth(X, 1.0 * (NOISE > 0.13)).warnings == []


@pytest.mark.parametrize("row_count", [12, 40, 300])
def test_clean_data_rarely_gets_a_warning(row_count):
    x = np.linspace(0, 6, row_count)
    assert pls.smooth(x, np.sin(x)).warnings == []
    y = np.sin(x) + np.random.default_rng(1).normal(0, 0.1, (200, row_count))
    counts = re.findall(r"in (\d+) of 200", " ".join(pls.smooth(x, y, axis=1).warnings))
    assert sum(map(int, counts)) <= 4


@pytest.mark.parametrize(
    ("path", "columns", "expected", "remedy"),
    [
        ("derived/noisy_landing.csv", ("timestamp", "altitude"), "outliers", {"loss": "bisquare"}),
        ("models/motorcycle.csv", (), "heteroscedastic", {"kernel": "tricube"}),
        ("real/gapminder.tsv", ("year", "lifeExp"), "interpolates", {"sigma": 0.5}),
    ],
)
def test_published_data_gets_a_warning(reference_data, path, columns, expected, remedy):
    options = {"data": reference_data / path, "by": "country" if "gapminder" in path else None}
    assert expected in " ".join(pls.smooth(*columns, **options).warnings)
    assert expected not in " ".join(pls.smooth(*columns, **options, **remedy).warnings)


def test_zero_process_noise_gets_a_note(reference_data):
    path = reference_data / "models/nile.csv"
    assert "one polynomial of degree 2" in repr(pls.smooth(data=path))
    assert pls.smooth(data=path, degree=0).notes == []


def test_lag_advice_includes_a_lower_degree(reference_data):
    options = {"data": reference_data / "models/lake_huron.csv", "process_noise": "auto"}
    assert "0 or 1 for a rough signal" in pls.track(**options).warnings[0]
    assert pls.track(degree=1, **options).warnings == []


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (pls.smooth, {"degree": 21}, "give window=21"),
        (pls.smooth, {"degree": 11}, "give window=11"),
        (pls.smooth, {"frac": 0.3}, "give window_fraction=0.3"),
        (pls.smooth, {"span": 0.75, "kernel": "tricube"}, "give window_fraction=0.75"),
        (pls.smooth, {"sigma": "auto"}, "omit sigma"),
        (pls.track, {"sigma": "auto"}, "omit sigma"),
        (pls.track, {"loss": "bisquare"}, "give gate=0.999"),
    ],
)
def test_error_suggests_the_option(function, options, expected):
    frame = pl.DataFrame({"x": np.arange(300), "y": Y})
    frame.write_csv("rows.csv")
    for columns, data in (frame, None), ("xy", frame), ("xy", "rows.csv"):
        with pytest.raises((TypeError, ValueError), match=expected):
            function(*columns, data=data, **options)


def test_command_suggests_omitting_sigma(run_cli):
    pl.DataFrame({"x": X, "y": Y}).write_csv("rows.csv")
    assert "omit it to estimate" in run_cli("smooth rows.csv --sigma auto", status=2).stderr


def test_sigma_may_be_a_column_named_auto():
    frame = pl.DataFrame({"x": X, "y": Y, "auto": 0.1})
    assert_allclose(
        pls.smooth("x", "y", data=frame, sigma="auto").value,
        pls.smooth(X, Y, sigma=0.1).value,
        atol=1e-6,
    )
