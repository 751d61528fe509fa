"""Exported code selects the right piece, and is within its stated error of a piecewise curve."""

import re

import numpy as np
import pandas as pd
import pytest
from exported import (
    FUSED_FLAGS,
    UNFUSED_FLAGS,
    join_excel_comments,
    parse_stated_error,
    run_c,
    run_exported,
    run_python,
)
from scipy.interpolate import make_lsq_spline

import polylsq as pls

TARGETS = [
    ("c", "float64"), ("c", "float32"), ("python", "float64"), ("python", "float32"),
    ("excel", None), ("latex", None),
]  # fmt: skip
each_target = pytest.mark.parametrize(("language", "dtype"), TARGETS)
X = np.linspace(-4, 10, 141)
Y = np.sin(X) + 0.05 * np.random.default_rng(1).normal(size=len(X))
KNOTS = np.array([-5 / 3, 0, 2 / 3, 4.1, 7])


def assert_within_stated_error(text, actual, expected, limit):
    assert np.abs(np.asarray(actual, float) - expected).max() <= parse_stated_error(text) <= limit


@each_target
def test_spline_agrees_with_scipy(language, dtype, tmp_path):
    spline = make_lsq_spline(X, Y, np.r_[[X[0]] * 4, KNOTS, [X[-1]] * 4])
    x = np.r_[X[::5], KNOTS, np.nextafter(KNOTS, -np.inf)]
    for order in (0, 2):
        text = pls.fit(X, Y, 3, knots=KNOTS).derivative(order).export(language, dtype=dtype)
        assert "degree 3 in 6 pieces" in text
        assert "jumps" not in text
        errors = run_exported(language, text, x, tmp_path) - spline(x, order)
        assert np.abs(errors).max() <= parse_stated_error(text) + 1e-13 <= 1e-5  # SciPy's rounding


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_c_meets_stated_error_on_random_pieces(dtype, tmp_path):
    rng, texts, points, expected = np.random.default_rng(2), [], [], []
    for index in range(30):
        degree, width = int(rng.integers(0, 6)), 10 ** rng.uniform(-12, 12)
        x = width * (rng.choice([0, -0.5, 3, 1e4]) + np.linspace(0, 1, 120))
        knots = x[20:101:20][: rng.integers(1, 6)] + width * rng.uniform(0, 0.01)
        y = rng.normal(size=120).cumsum() * 10 ** rng.uniform(-9, 9)
        fit = pls.fit(x, y, degree, knots=knots, continuity=int(rng.integers(-1, degree)))
        curve = fit.derivative(int(rng.integers(0, 2)))
        points.append(np.r_[x, knots, np.nextafter(knots, -np.inf), knots * (1 - 2e-8)])
        texts.append(curve.export("c", f"curve{index}", dtype=dtype))
        expected.append(curve(points[-1]))
    for flags in (UNFUSED_FLAGS, FUSED_FLAGS):
        results = run_c(texts, points, tmp_path, flags)
        for text, actual, values in zip(texts, results, expected, strict=True):
            assert_within_stated_error(text, actual, values, 1e-3 * np.abs(values).max() + 1e-30)


@each_target
def test_row_at_a_jump_belongs_to_the_right_piece(language, dtype, tmp_path):
    y = 10.0 * np.searchsorted(KNOTS, X, side="right")
    text = pls.fit(X, y, 0, knots=KNOTS).export(language, dtype=dtype)
    assert "jumps at its knots" in join_excel_comments(text)
    # LaTeX has the shortest decimal form of a knot, which is not exactly the float.
    at_knots = KNOTS + 1e-15 * (language == "latex")
    actual = run_exported(language, text, np.r_[at_knots, KNOTS - 1e-12], tmp_path)
    assert actual.tolist() == [10, 20, 30, 40, 50, 0, 10, 20, 30, 40]


@pytest.mark.parametrize("language", ["c", "python", "excel", "latex"])
def test_trend_of_a_group_with_searched_knots(language, tmp_path):
    x, group = np.tile(X, 2), np.repeat(["piecewise", "straight"], len(X))
    y = np.where(group == "piecewise", np.abs(x - 10 / 3), x) + np.sin(np.pi * x)
    y += 0.01 * np.random.default_rng(5).normal(size=len(x))
    fits = pls.fit(x, y, 1, knot_count="auto", period=2, by=group)
    for key, knot_count in (("piecewise", 1), ("straight", 0)):
        trend = fits[key].trend
        assert len(trend.knots) == knot_count
        text, at = trend.export(language), np.r_[X[::10], trend.knots]
        actual = run_exported(language, text, at, tmp_path)
        assert_within_stated_error(text, actual, trend(at), 1e-8)


def test_float32_takes_a_double_only_at_jumps():
    fit = pls.fit(X, Y, 1, knots=KNOTS)
    assert "float curve(float x)" in fit.export("c", dtype="float32")
    assert "float curve(double x)" in fit.derivative().export("c", dtype="float32")


@each_target
def test_dates_with_a_season_covariates_and_a_jump(language, dtype, tmp_path):
    rng, hours = np.random.default_rng(3), np.arange(200)
    times = np.datetime64("2024-03-01T00:20") + hours * np.timedelta64(1, "h")
    covariates = {"load": hours + 9 * rng.normal(size=200), "site": np.resize(["a", "b", "c"], 200)}
    y = np.sin(hours * np.pi / 12) + 5 * (hours >= 80) + 0.1 * covariates["load"] + hours % 3
    fit = pls.fit(
        {"time": times}, y, 2, knots=times[[80, 140]], continuity=-1, period="1d",
        covariates=covariates,
    )  # fmt: skip
    x = times.astype("M8[s]").astype(float)
    if language == "excel":
        x = (times - np.datetime64("1899-12-30")) / np.timedelta64(1, "D")
    elif language == "latex":
        x = x - x[0]
    rows = np.r_[0:200:20, 79, 139]
    columns = {"time": times[rows]} | {name: values[rows] for name, values in covariates.items()}
    inputs = x[rows], columns["load"], columns["site"]
    for curve in (fit, fit.derivative()):
        text = curve.export(language, dtype=dtype)
        actual = run_exported(language, text, inputs, tmp_path)
        assert_within_stated_error(text, actual, curve(columns), 1e-3)


@pytest.mark.parametrize("language", ["c", "python"])
def test_integers_above_2_to_the_53_select_their_piece_exactly(language, tmp_path):
    x = 1_700_000_000_000_000_001 + np.arange(100)
    y = np.where(np.arange(100) < 50, 1.0, 200.0) + np.arange(100)
    text = pls.fit(x, y, 1, knots=[x[50]], continuity=-1).export(language)
    assert_within_stated_error(text, run_exported(language, text, x, tmp_path), y, 1e-12)


def test_many_pieces_are_a_table_and_exceed_excel(tmp_path):
    x = np.linspace(0, 100, 4000)
    fit = pls.fit(x, np.sin(x), 3, knots=np.arange(1, 300) / 3)
    for language in ("c", "python"):
        text = fit.export(language)
        assert len(text.splitlines()) < 300 + 200
        assert_within_stated_error(text, run_exported(language, text, x, tmp_path), fit(x), 1e-13)
    with pytest.raises(pls.DataError, match="8,192 characters; use fewer knots or another"):
        fit.export("excel")


def test_python_takes_scalars_and_series_and_propagates_nan():
    for degree in (0, 2):
        fit = pls.fit(X, Y, degree, knots=KNOTS)
        text = fit.export("python")
        assert run_python(text, 3) == pytest.approx(fit(3))
        np.testing.assert_allclose(run_python(text, pd.Series([1, np.nan])), [fit(1), np.nan])


@pytest.mark.parametrize("language", ["c", "python"])
def test_columns_may_have_the_names_of_tables(language, tmp_path):
    names = ["knots", "piece", "coef", "curve_coef", "last"]
    columns = dict(zip(names, np.random.default_rng(4).normal(size=(5, len(X))), strict=True))
    fit = pls.fit({"middle": X}, Y, 1, knots=KNOTS, covariates=columns)
    text = fit.export(language)
    actual = run_exported(language, text, (X, *columns.values()), tmp_path)
    assert_within_stated_error(text, actual, fit({"middle": X} | columns), 1e-13)


def test_knots_that_excel_cannot_distinguish_are_refused():
    x = 1e15 + np.arange(30.0)
    with pytest.raises(pls.DataError, match="too close to distinguish in Excel"):
        pls.fit(x, np.arange(30), 0, knots=x[[10, 12]]).export("excel")


def test_type_t_thermocouple_is_one_float32_function(reference_data, tmp_path):
    table = pd.read_csv(reference_data / "derived" / "type_t.csv").query("temp_C >= -200")
    assert table.temp_C.tolist() == list(range(-200, 401))
    curve = pls.approximate(
        "emf_mV", "temp_C", data=table, max_error=0.05, knot_count="auto", dtype="float32"
    )
    text = curve.export("c", "type_t")
    assert "float type_t(float x)" in text
    assert curve.coef.shape == (5, 4)
    for flags in (UNFUSED_FLAGS, FUSED_FLAGS):
        (degrees,) = run_c([text], [table.emf_mV], tmp_path, flags)
        assert np.abs(degrees - table.temp_C).max() <= curve.max_error <= 0.05

    # Also check between the rows, with the reference functions that generated the table.
    published = (reference_data / "real" / "type_t.tab").read_text("latin-1")
    cold, hot = (
        np.array(re.split(header, published)[1].split()[:size], float)[::-1]
        for header, size in ((r" 0\.000, 14", 15), (r"400\.000,  8", 9))
    )
    degrees = np.linspace(-200, 400, 6001)
    emf = np.where(degrees < 0, np.polyval(cold, degrees), np.polyval(hot, degrees))
    assert np.abs(run_c([text], [emf], tmp_path)[0] - degrees).max() <= 0.05


@each_target
def test_synthetic_thermocouple_meets_max_error(language, dtype, tmp_path):
    degrees = np.arange(-200, 401)
    emf = np.round(0.07 * np.hypot(degrees + 270, 300) - 28.25, 3)
    curve = pls.approximate(emf, degrees, max_error=0.05, knot_count="auto", dtype=dtype)
    text = curve.export(language)
    assert 2 <= len(curve.coef) <= 8
    assert_within_stated_error(text, run_exported(language, text, emf, tmp_path), degrees, 0.05)
