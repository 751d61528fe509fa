"""Exported code, when executed, is within its stated error of the exact curve."""

import functools
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from exported import (
    FUSED_FLAGS,
    UNFUSED_FLAGS,
    parse_stated_error,
    parse_stated_range,
    run_c,
    run_excel,
    run_exported,
    run_python,
)
from oracle import ExactFit

import polylsq as pls

LANGUAGES = ["c", "python", "excel", "latex"]
X = np.linspace(0, 10, 30)
Y = np.sqrt(X + 1)


@functools.cache
def generate_random_curves():
    """Fits and derivatives at all offsets and scales, each with points and exact values."""
    rng, curves = np.random.default_rng(6), []
    for _ in range(60):
        degree, width = int(rng.integers(0, 11)), 10 ** rng.uniform(-5, 6)
        start = width * rng.choice([0, -0.5, 3, -40, 1e3, 1e6])
        u = np.append([0, 1], rng.random(38))
        shape = np.sin(rng.uniform(1, 6) * u + rng.random()) + 0.01 * rng.normal(size=40)
        x, y = start + width * u, (shape + rng.choice([0, 0, 30])) * 10 ** rng.uniform(-9, 9)
        order = int(rng.choice([0, 0, 1, 2]))
        at = np.append(x[:2], rng.uniform(x[0], x[1], 80))
        curve = pls.fit(x, y, degree).derivative(order)
        curves.append((curve, at, ExactFit(x, y, degree).value(at, order)))
    return curves


def compute_error_ratios(texts, values):
    to_fractions = np.frompyfunc(Fraction, 1, 1)  # LaTeX is evaluated without rounding
    errors = [
        float(np.abs(to_fractions(actual) - to_fractions(exact)).max())
        for actual, (*_, exact) in zip(values, generate_random_curves(), strict=True)
    ]
    return np.array(errors) / np.maximum(list(map(parse_stated_error, texts)), 5e-324)


@pytest.mark.parametrize("flags", [UNFUSED_FLAGS, FUSED_FLAGS], ids=["plain", "fused"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_c_meets_stated_error_on_random_curves(dtype, flags, tmp_path):
    curves, points, _ = zip(*generate_random_curves(), strict=True)
    texts = [curve.export("c", f"curve{k}", dtype=dtype) for k, curve in enumerate(curves)]
    ratios = compute_error_ratios(texts, run_c(texts, points, tmp_path, flags))
    assert ratios.max() <= 1
    assert np.median(ratios) > 0.1  # the bound is not too loose


@pytest.mark.parametrize(
    ("language", "dtype"),
    [("python", "float64"), ("python", "float32"), ("excel", None), ("latex", None)],
)
def test_other_languages_meet_stated_error_on_random_curves(language, dtype):
    curves, points, _ = zip(*generate_random_curves(), strict=True)
    texts = [curve.export(language, dtype=dtype) for curve in curves]
    values = [run_exported(language, text, x, None) for text, x in zip(texts, points, strict=True)]
    assert compute_error_ratios(texts, values).max() <= 1
    assert not dtype or all(array.dtype == dtype for array in values)
    assert list(map(parse_stated_range, texts)) == [list(x[:2]) for x in points]


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize(
    ("x", "y", "degree"),
    [
        (np.arange(2000, 2021), (np.arange(-10, 11) ** 3) / 7 + 50, 3),
        (1_800_000_000 + np.arange(50), (np.arange(50) - 20) ** 2, 2),
        (X - 5, (X - 5) ** 3, 5),
        (X - 5, -((X - 5) ** 2), 2),
        (X, 0 * X, 2),
        (X * 1e-150, Y * 1e150, 4),
        (X * 1e150, Y * 1e-150, 4),
    ],
    ids=["years", "epoch", "odd", "leading minus", "zero", "tiny x", "huge x"],
)
def test_edge_case_curves_meet_stated_error(language, x, y, degree, tmp_path):
    text = pls.fit(x, y, degree).export(language)
    errors = run_exported(language, text, x, tmp_path) - ExactFit(x, y, degree).value(x)
    assert np.abs(errors).max() <= parse_stated_error(text) <= 1e-5 * np.ptp(y) + 1e-300


@pytest.mark.parametrize(
    "options", [{"powers": [1, 3]}, {"degree": 3, "through": [(0, 1)]}, {"loss": "huber"}, {}]
)
def test_every_fit_type_meets_stated_error(options):
    fit = pls.fit(X, Y + np.cos(9 * X) / 50, **options)
    text = fit.export("python")
    assert np.abs(run_python(text, X) - fit(X)).max() <= parse_stated_error(text) < 1e-13


@pytest.mark.parametrize("language", ["c", "python"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_nanoseconds_stay_integers(language, dtype, tmp_path):
    steps = np.arange(30) * 1001
    ns = 1_700_000_000_000_000_001 + steps
    text = pls.fit(ns, Y, 3, epoch="ns").export(language, dtype=dtype)
    errors = run_exported(language, text, ns, tmp_path) - ExactFit(steps, Y, 3).value(steps)
    assert np.abs(errors).max() <= parse_stated_error(text) < 1e-6


@pytest.mark.parametrize(
    ("language", "first", "step", "description"),
    [
        ("c", 1_704_063_600, 3600, "Unix time in s"),
        ("python", 1_704_063_600, 3600, "Unix time in s"),
        ("excel", 45_291 + 23 / 24, 1 / 24, "Excel date (1900 system) in UTC"),
        ("latex", 0, 1, "units of h since 2024-01-01T00:00+01:00"),
    ],
)
@pytest.mark.parametrize("order", [0, 1])
def test_dates_use_convention_of_target_language(
    language, first, step, description, order, tmp_path
):
    hours = np.arange(30)
    timestamps = pd.date_range("2024-01-01", periods=30, freq="h", tz="Europe/Paris")
    text = pls.fit(timestamps, Y, 3, unit="h").derivative(order).export(language)
    exact = ExactFit(hours, Y, 3).value(hours, order)
    errors = run_exported(language, text, first + step * hours, tmp_path) - exact
    assert np.abs(errors).max() <= parse_stated_error(text) < 1e-8
    assert description in text.replace('")+N("', " ")


@pytest.mark.parametrize(("language", "step"), [("python", 1), ("excel", 1 / 1440)])
def test_durations_use_convention_of_target_language(language, step):
    minutes = np.arange(30)
    text = pls.fit(minutes.astype("m8[m]"), Y, 2, unit="min").export(language)
    errors = run_exported(language, text, step * minutes, None) - ExactFit(minutes, Y, 2).value(
        minutes
    )
    assert np.abs(errors).max() <= parse_stated_error(text) < 1e-12


def test_python_code_accepts_scalar():
    for dtype in ("float64", "float32"):
        text = pls.fit(X, 2 * X + 1, 1).export("python", dtype=dtype)
        assert run_python(text, 3) == pytest.approx(7, abs=parse_stated_error(text))


def test_excel_formula_reads_given_cell():
    text = pls.fit([0, 1, 2], [1, 3, 5], 1).export("excel", cell="$c$7")
    assert run_excel(text, [1.5], row=7, column=3) == 4


@pytest.mark.parametrize(
    ("language", "dtype", "limit"),
    [
        *((language, None, 1e-11) for language in LANGUAGES),
        ("c", "float32", 2e-6),
        ("python", "float32", 2e-6),
    ],
)
def test_code_of_an_approximation_meets_max_error(language, dtype, limit, tmp_path):
    curve, x = pls.approximate(np.log, (1, 3), max_error=limit, dtype=dtype), np.linspace(1, 3, 999)
    text = curve.export(language)
    errors = run_exported(language, text, x, tmp_path) - np.log(x)
    assert np.abs(errors).max() <= parse_stated_error(text) <= limit


def test_float32_thermocouple_code_meets_max_error(reference_data, tmp_path):
    table = pd.read_csv(reference_data / "derived" / "type_t.csv").query("temp_C >= 0")
    assert table.temp_C.tolist() == list(range(401))
    curve = pls.approximate("emf_mV", "temp_C", data=table, max_error=0.05, dtype="float32")
    text = curve.export("c", "type_t")
    assert "float type_t(float x)" in text
    for flags in (UNFUSED_FLAGS, FUSED_FLAGS):
        (degrees,) = run_c([text], [table.emf_mV], tmp_path, flags)
        assert np.abs(degrees - table.temp_C).max() <= curve.max_error <= 0.05
    assert curve.degree == 5

    # Also check between the rows, with the reference function that generated the table.
    published = (reference_data / "real" / "type_t.tab").read_text("latin-1")
    coef = np.array(published.split("400.000,  8")[1].split()[:9], float)
    degrees = np.linspace(0, 400, 4001)
    (actual,) = run_c([text], [np.polyval(coef[::-1], degrees)], tmp_path)
    assert np.abs(actual - degrees).max() <= 0.05
