"""Exported code of models with several variables, seasonal terms or covariates."""

import functools
import inspect
import itertools
import re
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from exported import (
    FUSED_FLAGS,
    UNFUSED_FLAGS,
    load_python_namespace,
    parse_stated_error,
    run_c,
    run_excel,
    run_exported,
    run_python,
)

import polylsq as pls

ROW_COUNT = 200
RNG = np.random.default_rng(14)
A, B, C, Z = RNG.uniform(-1, 1, (4, ROW_COUNT))
SITE = RNG.choice(["lab", "roof", "yard"], ROW_COUNT)
Y = np.exp(A * B) + C + np.sin(9 * A) + 2 * Z + (SITE == "roof") + RNG.normal(0, 0.1, ROW_COUNT)
SECONDS = np.round(1.7e9 + 3e7 * A).astype(np.int64)
DATES = SECONDS.astype("M8[s]")
COVARIATES = {"z": Z, "site": SITE}
TWO_PERIODS = {"period": ["year", "7h"], "harmonics": [2, 3]}

# The variables, y and the options of each fit, and the order of its derivative.
MODELS = {
    "total_degree": ({"a": 5 * A + 3, "b": 100 * B, "c": C - 40}, Y, {"degree": 4}, 0),
    "tensor": ({"a": A + 1e9, "b": 50 * B - 1e9}, Y, {"degree": (5, 2)}, 0),
    "powers": ({"a": A + 3, "b": B - 2}, Y, {"powers": [(2, 1), (0, 3), (1, 0)]}, 0),
    "auto_degree": ({"a": A, "b": B}, Y, {"covariates": COVARIATES}, 0),
    "scaled": ({"a": 1e-12 * A, "b": 1e14 * B}, Y, {"degree": 3}, 0),
    "unused_variable": ({"a": A, "b": B}, Y, {"degree": (0, 2)}, 0),
    "mixed_derivative": ({"a": A + 7, "b": B}, Y, {"degree": 4, "unit": {"a": 10}}, (1, 2)),
    "constant_derivative": ({"a": A, "b": B}, Y, {"degree": 2}, (1, 1)),
    "zero_derivative": ({"a": A, "b": B}, Y, {"degree": 1, "period": 0.7}, (0, 2)),
    "season": ({"x": 4 * A}, Y, {"degree": 0, "period": 2, "harmonics": 3}, 0),
    "inexact_period": ({"x": 30 * A + 1e9}, Y, {"degree": 2, "period": 0.7, "harmonics": 2}, 0),
    "dates": ({"t": DATES}, Y, {"degree": 2, **TWO_PERIODS}, 0),
    "date_derivative": ({"t": DATES}, Y, {"degree": 2, "unit": "day", **TWO_PERIODS}, 1),
    "second_date": ({"b": B, "t": DATES}, Y, {"degree": 2}, 0),
    "epoch": ({"t": SECONDS * 10**9 + 1}, Y, {"degree": 1, "epoch": "ns", "period": "day"}, 0),
    "covariates": ({"a": A}, Y, {"degree": 3, "covariates": {"z": Z + 1e9, "site": SITE}}, 0),
    "no_constant": ({"a": A + 2}, Y, {"powers": [1, 3], "covariates": COVARIATES}, 0),
    "covariate_derivative": ({"a": A}, Y, {"degree": 3, "covariates": COVARIATES}, 1),
    "y_offset": (
        {"a": A, "b": B}, Y + 1e9,
        {"degree": 2, "period": 0.7, "harmonics": 4, "covariates": COVARIATES}, 0,
    ),
}  # fmt: skip


@functools.cache
def build_case(name):
    """Return the curve, and random points and corners of the fitted box as a column per input."""
    variables, y, options, order = MODELS[name]
    inputs = variables | options.get("covariates", {})
    rng = np.random.default_rng(1)
    ends = [np.unique(column)[[0, -1]] for column in inputs.values()]
    corners = np.array(list(itertools.product((0, 1), repeat=len(inputs)))).T
    at = {
        key: np.concatenate([rng.choice(column, 40), pair[indices]])
        for (key, column), pair, indices in zip(inputs.items(), ends, corners, strict=True)
    }
    curve = pls.fit(variables, y, **options).derivative(order)
    return curve, at


def encode_points(name, language):
    """Convert dates as the comments of each language specify."""
    curve, at = build_case(name)
    columns = []
    for column in at.values():
        if column.dtype.kind == "M":
            seconds = column.astype(np.int64)
            column = {
                "excel": seconds / 86400 + 25569,
                "latex": (seconds - SECONDS.min()).astype(object),
            }.get(language, seconds.astype(float))
            if language == "latex" and curve.unit == "day":
                column = column * Fraction(1, 86400)
        columns.append(column)
    return tuple(columns)


def assert_within_bound(name, text, values, relative_limit):
    curve, at = build_case(name)
    expected, bound = curve(at), parse_stated_error(text)
    assert values.shape == expected.shape
    assert np.abs(values.astype(float) - expected).max() <= bound, name
    assert bound <= relative_limit * np.abs(expected).max() + 1e-30, name


@pytest.mark.parametrize("flags", [UNFUSED_FLAGS, FUSED_FLAGS])
@pytest.mark.parametrize(("dtype", "limit"), [("float64", 1e-12), ("float32", 1e-4)])
def test_c_is_within_stated_error(dtype, limit, flags, tmp_path):
    texts = [build_case(name)[0].export("c", name, dtype=dtype) for name in MODELS]
    results = run_c(texts, [encode_points(name, "c") for name in MODELS], tmp_path, flags)
    for name, text, values in zip(MODELS, texts, results, strict=True):
        # The bound for a time allows for rounding it to float64, which is 2e-7 s.
        is_time = "Unix time" in text
        assert_within_bound(name, text, values, max(limit, 1e-9 * is_time))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("language", "dtype", "limit"),
    [
        ("python", "float64", 1e-9),
        ("python", "float32", 1e-4),
        ("excel", None, 1e-4),
        ("latex", None, 1e-7),
    ],
)
def test_other_languages_are_within_stated_error(name, language, dtype, limit, tmp_path):
    text = build_case(name)[0].export(language, dtype=dtype)
    values = run_exported(language, text, encode_points(name, language), tmp_path)
    assert_within_bound(name, text, values, limit)
    assert dtype is None or values.dtype == dtype


def test_phase_at_unix_time_matches_generating_function():
    def generate(seconds):
        return 3 * np.sin(2 * np.pi * (seconds % 86400) / 86400 + 1)

    text = pls.fit(SECONDS, generate(SECONDS), 0, period=86400).export("python")
    assert np.abs(run_python(text, SECONDS + 0.25) - generate(SECONDS + 0.25)).max() < 2e-14
    assert parse_stated_error(text) < 5e-14


@pytest.mark.parametrize("language", ["c", "python", "excel", "latex"])
@pytest.mark.parametrize("variables", [{"a": A}, {"a": A, "b": B}])
def test_trend_takes_only_variables(language, variables, tmp_path):
    trend = pls.fit(variables, Y, 2, period=0.7, covariates=COVARIATES).trend
    text = trend.export(language)
    values = run_exported(language, text, tuple(variables.values()), tmp_path)
    assert np.abs(values - trend(variables)).max() <= parse_stated_error(text)
    assert "trend alone" in text


@pytest.mark.parametrize("language", ["c", "python", "excel"])
@pytest.mark.parametrize("absent", [["lab"], ["roof"], ["lab", "yard"]])
@pytest.mark.parametrize("order", [0, 1])
def test_level_that_group_lacks_gives_nan(language, absent, order, tmp_path):
    rows = pl.DataFrame({"a": A, "site": SITE, "y": Y, "group": B > 0})
    rows = rows.filter(~(pl.col("group") & pl.col("site").is_in(absent)))
    curve = pls.fit("a", "y", 2, data=rows, by="group", covariates="site")[True].derivative(order)
    at = {"a": np.full(6, 0.5), "site": np.array(["lab", "roof", "yard", "LAB", "r*", ""])}
    text = curve.export(language)
    values = run_exported(language, text, tuple(at.values()), tmp_path)
    is_known = np.isin(at["site"], rows.filter("group")["site"])
    assert np.isnan(values).tolist() == (~is_known).tolist()
    expected = curve({name: column[is_known] for name, column in at.items()})
    assert np.abs(values[is_known] - expected).max() <= parse_stated_error(text)


def test_c_level_codes_do_not_start_at_zero(tmp_path):
    text = pls.fit(A, Y, 1, covariates={"site": SITE}).export("c")
    values = run_c([text], [([0.0] * 5, [0, 1, 2, 3, 4])], tmp_path)[0]
    assert np.isnan(values).tolist() == [True, False, False, False, True]


@pytest.mark.parametrize("language", ["c", "python", "excel"])
def test_boolean_and_integer_levels_stand_for_themselves(language, tmp_path):
    is_open, batch = B > 0, np.array([-1, 0, 7])[np.arange(ROW_COUNT) % 3]
    at = {"x": A, "is_open": is_open, "batch": batch.astype(str)}
    fit = pls.fit(A, Y, 1, covariates={"is_open": is_open, "batch": at["batch"]})
    text = fit.export(language)
    points = A, is_open.astype(int) if language == "c" else is_open, batch
    values = run_exported(language, text, points, tmp_path)
    assert np.abs(values - fit(at)).max() <= parse_stated_error(text)


LEVELS = [
    "a", "A", "a*", "a?", "a b", "a_b", '"', '"""', "'", "*/", "end\\", "??/", "two\nlines",
    "=1+1", "é", "水", "$_%{^~", "None", "1e5", "long" * 80, "\u202e",
]  # fmt: skip
NAMES = ["lambda", "int", "sin", "np", "curve", "y", "u y", "u_y", "水", "2 é", 'a\n*/"""\\', "NAN"]


@functools.cache
def build_text_case():
    rng = np.random.default_rng(2)
    at = dict(zip(NAMES, rng.uniform(-1, 1, (len(NAMES), ROW_COUNT)), strict=True))
    at["level"] = np.resize(LEVELS, ROW_COUNT)
    variables, covariates = (dict(list(at.items())[span]) for span in (slice(6), slice(6, None)))
    return pls.fit(variables, Y, 1, period=0.7, covariates=covariates), at


@pytest.mark.parametrize("language", ["c", "python", "excel"])
def test_names_and_levels_stay_text(language, tmp_path):
    fit, at = build_text_case()
    at = {name: column[: len(LEVELS)] for name, column in at.items()}
    text, points = fit.export(language), list(at.values())
    if language == "c":  # the comments have escape sequences in place of unprintable characters
        points[-1] = [level.replace("\n", r"\n").replace("\u202e", r"\u202e") for level in LEVELS]
    values = run_exported(language, text, tuple(points), tmp_path)
    assert np.abs(values - fit(at)).max() <= parse_stated_error(text)
    if language == "excel":
        assert max(map(len, re.findall(r'"((?:[^"]|"")*)"', text))) <= 255
        assert text.isprintable()


def test_valid_column_names_are_python_keyword_arguments():
    function = load_python_namespace(build_text_case()[0].export("python"))["curve"]
    assert list(inspect.signature(function).parameters) == [
        "lambda_2", "int", "sin", "np_2", "curve_2", "y", "u_y_2", "u_y", "x9", "x_2_e", "a", "NAN",
        "level",
    ]  # fmt: skip
    assert np.isnan(function(*[0.0] * len(NAMES), None))
    assert function(*[0.0] * (len(NAMES) - 1), np.zeros((3, 1)), ["a", "None"]).shape == (3, 2)


def test_latex_escapes_names_and_levels():
    text = build_text_case()[0].export("latex")
    assert r"\text{\$\_\%\{\textasciicircum{}\textasciitilde{}}" in text
    assert r"\text{end\textbackslash{}}" in text
    assert r"\text{two\textbackslash{}nlines}" in text
    assert r"\text{1e5}" in text
    assert r"x_{8} &\text{ is u\_y}" in text


def test_excel_cells_are_consecutive_or_listed():
    fit = pls.fit({"a": A, "b": B}, 1 + 2 * A + 3 * B, 1)
    consecutive = fit.export("excel", cell="$z7")
    assert "$AA7 is 'b'" in consecutive
    assert run_excel(consecutive, ([0.5], [1.0]), row=7, column=26) == pytest.approx(5)
    listed = fit.export("excel", cell=["C2", "B2"])
    assert run_excel(listed, ([1.0], [0.5]), column=2) == pytest.approx(5)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (["A2"], r"a cell for each input of \['a', 'b'\]"),
        (["A2", "$A$2"], "a different cell"),
        (["A2", "B2+1"], "one cell of a sheet"),
        ("XFD1", "too few columns"),
    ],
)
def test_invalid_cells_raise(cell, message):
    with pytest.raises(ValueError, match=message):
        build_case("powers")[0].export("excel", cell=cell)


@pytest.mark.parametrize(
    ("x", "y", "options", "language", "dtype", "message"),
    [
        ({"a": A, "b": B}, Y * 1e40, {}, "c", "float32", "too large for float32"),
        ({"a": A, "b": B}, Y, {"degree": (22, 1)}, "c", "float32", "rounding error of up to"),
        (A * 1e3 + 1e14, Y, {"period": 7}, "excel", None, "period of x is too narrow"),
        (A * 1e9, A + 1e-6 * B, {"period": 7}, "excel", None, "too many cycles"),
        (A, Y, {"covariates": {"k": np.char.add(SITE, "k" * 2000)}}, "excel", None, "8,192"),
    ],
)
def test_unusable_export_raises(x, y, options, language, dtype, message):
    fit = pls.fit(x, y, **{"degree": 1} | options)
    with pytest.raises(pls.DataError, match=message):
        fit.export(language, dtype=dtype)
