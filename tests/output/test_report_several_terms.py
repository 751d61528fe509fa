"""The reports of models with several variables, periods and covariates, on synthetic data."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polylsq as pls

RNG = np.random.default_rng(0)
A, B, Z, NOISE = RNG.normal(size=(4, 240))
SITE = RNG.choice(["north", "south", "west"], 240)
DEVICE = np.arange(240) % 3
DATES = np.datetime64("2020-01-01") + 9 * np.arange(240)
CYCLE = np.sin(2 * np.pi * DATES.astype(float) / 365.25)
Y = 5 + A * B + 2 * Z + (SITE == "south") + NOISE / 10
DATA = {"a": A, "b": B, "z": Z, "site": SITE, "date": DATES, "device": DEVICE, "y": Y}
SEASONAL = DATA | {"y": np.arange(240) / 100 + 3 * CYCLE + NOISE / 10}
UNBALANCED = DATA | {"site": np.where((DEVICE == 1) & (SITE == "north"), "west", SITE)}
YEARLY = {"period": "year", "unit": "year"}

REPORTS = {
    "surface": lambda: pls.fit(["a", "b"], "y", 2, data=DATA, covariates=["z", "site"]),
    "seasonal": lambda: pls.fit("date", "y", 1, data=SEASONAL, **YEARLY),
    "seasonal_groups": lambda: pls.fit("date", "y", 1, data=SEASONAL, by="device", **YEARLY),
    "seasonal_trend": lambda: pls.fit("date", "y", 1, data=SEASONAL, **YEARLY).trend,
    "distant_surface": lambda: pls.fit({"a": A + 1e9, "b (mm)": B}, Y - 2 * Z, (1, 1)),
    "absent_level": lambda: pls.fit(
        "z", "y", 1, data=UNBALANCED, covariates="site", by="device"
    ).predict({"z": [0, 9], "site": "north"}),
}


@pytest.mark.parametrize("name", REPORTS)
def test_report_matches_snapshot(name):
    snapshot_path = Path(__file__).with_name("reports") / f"{name}.txt"
    assert f"{REPORTS[name]()}\n" == snapshot_path.read_text("utf-8")


def parse_table(fit):
    lines = str(fit).split("\n\n")[2].splitlines()
    return [re.split(r"\s{3,}", line) for line in lines[1:]]


def evaluate_printed(fit, values):
    """Evaluate the equation or, if the report has none, the table's precise coefficients."""
    text = str(fit).split("\n\n")[1].splitlines()[0].partition(" = ")[2]
    if text.startswith("the sum"):
        text = " + ".join(f"{row[-1]}*{row[0]}" for row in parse_table(fit))
    text = re.sub(r"site\[(\w+)\]", r"(site == '\1')", text.replace("^", "**"))
    return eval(text, {"sin": np.sin, "cos": np.cos, "pi": np.pi} | values)


@pytest.mark.parametrize("offset", [0, 2000, 1e9])
@pytest.mark.parametrize(
    "options",
    [
        {"degree": 1},
        {"degree": 4},
        {"degree": (3, 1), "origin": {"b": 0.5}, "unit": 2},
        {"powers": [(2, 1), (0, 1), (1, 0)]},
        {"degree": 1, "period": [0.7, 3], "harmonics": [2, 1]},
        {"degree": "auto", "errors": "classical"},
    ],
)
@pytest.mark.parametrize("covariates", [None, ["z", "site"]])
def test_printed_equation_reproduces_the_fit(offset, options, covariates):
    values = {"a": A + offset, "b": B - offset, "z": Z + offset, "site": SITE}
    y = Y + np.sin(2 * np.pi * A / 0.7)
    fit = pls.fit(["a", "b"], "y", data=values | {"y": y}, covariates=covariates, **options)
    expected = fit(values)
    assert_allclose(evaluate_printed(fit, values), expected, rtol=0, atol=1e-8 * np.ptp(expected))


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_scales_are_printed_in_a_unit_and_reported(scale):
    values = {"a": A * scale, "b": B}
    fit = pls.fit(values, Y, 2)
    assert_allclose(evaluate_printed(fit, values), fit(values), rtol=0, atol=1e-7)
    assert f"too {'small' if scale > 1 else 'large'} for float64" in fit.warnings[0]


def test_equation_in_dates_reproduces_the_fit():
    fit = pls.fit("date", "y", 3, data=SEASONAL, period="year", unit="day", origin="1900-01-01")
    days = DATES.astype(float)
    values = {"t": days + 25567, "x": days, "year": 365.25}
    assert_allclose(evaluate_printed(fit, values), fit(DATES), rtol=0, atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"errors": "hc3"}, {"loss": "huber"}])
def test_centred_table_matches_a_fit_with_the_printed_origin(options):
    x, options = {"a": A + 1e9, "b": B}, options | {"covariates": {"site": SITE}}
    fit = pls.fit(x, Y, 2, **options)
    origin = eval(re.search(r"origin=(\{.*\})", str(fit))[1])
    centred = pls.fit(x, Y, 2, origin=origin, **options)
    assert [row[:3] for row in parse_table(fit)] == [row[:3] for row in parse_table(centred)]


def test_terms_that_cancel_are_not_printed_as_an_equation():
    x = np.cos(np.linspace(0, np.pi, 240))
    fit = pls.fit(x, NOISE, 40, covariates={"z": Z})
    assert "do not sum them" in str(fit)
    assert len(parse_table(fit)) == 42


def test_group_report_names_its_own_reference_level():
    groups = pls.fit("z", "y", 1, data=UNBALANCED, covariates="site", by="device", errors="hc3")
    assert [row[0] for row in parse_table(groups[1])] == ["1", "z", "site[west]"]
    assert "the reference is south" in str(groups[1])
    assert "the reference is north, or in 1 series" in str(groups)
    assert groups.warnings == groups[1].warnings == []


def test_degree_limited_by_a_two_valued_variable_is_reported():
    y = A * A + A + NOISE / 10
    assert "higher degree are collinear" in pls.fit({"a": A, "b": 1.0 * (B > 0)}, y).warnings[0]
    assert pls.fit({"a": A, "b": B}, y).warnings == []


def test_exact_fit_has_no_warning():
    a, b = np.arange(5.0)[:, None], np.arange(4.0)
    fit = pls.fit({"a": a, "b": b}, 1 + 2 * a * b, 2)
    assert "y = 1 + 2*a*b\n" in str(fit) and fit.warnings == []


def test_batch_without_a_fit_is_printed():
    fit = pls.fit("a", "y", 90, data=DATA, by="device", covariates="site", period=2)
    assert "0 of 3 groups fitted" in str(fit)


def test_names_and_levels_are_escaped():
    covariates = {"<b>\x1b": np.where(Z > 0, "<script>\x1b", "z<i>\x1b"), "sin": Z}
    for by in (None, DEVICE):
        fit = pls.fit({"<a>\x1b": A, "b": B}, Y, 1, covariates=covariates, period=2, by=by)
        estimate = fit.predict({"<a>\x1b": A, "b": B} | covariates)
        for result in (fit, fit.trend, estimate):
            assert "\x1b" not in str(result)
            assert not re.search("<(script|a|i)>", result._repr_html_())


def test_derivative_is_printed():
    derivative = pls.fit(["a", "b"], "y", 2, data=DATA).derivative((0, 1))
    assert repr(derivative) == "<Curve: derivative (0, 1) of y against a and b>"
