"""An option removes a finding only if it corrects the cause, and all output formats agree."""

import json
import re

import numpy as np
import polars as pl
import pytest
from noise_examples import EXPECTED_MODELS, generate_ar1, generate_series
from synthetic import create_rng

import polylsq as pls

NOT_CHECKED = "the residuals were not checked; diagnose tests them"
KEYWORDS = {
    "autocorrelated": "autocorrelated",
    "heteroscedastic": "heteroscedastic",
    "outlier": "1 outlier",
    "cycle": "have a cycle",
}


def get_findings(x, y, degree=2, **options):
    return pls.fit(x, y, degree, **options).diagnose(x, y).findings


def parse_advice(finding):
    """Each option that a finding names, as keyword arguments."""
    pairs = re.findall(r'(\w+)=("[^"]+"|\d+)', finding)
    return [{option: json.loads(value)} for option, value in pairs]


@pytest.mark.parametrize("row_count", [300, 5000])
@pytest.mark.parametrize("kind", ["autocorrelated", "heteroscedastic", "outlier"])
def test_each_advised_option_removes_its_finding(kind, row_count):
    x, y = generate_series(kind, row_count)
    (finding,) = get_findings(x, y)
    assert KEYWORDS[kind] in finding and parse_advice(finding)
    for options in parse_advice(finding):
        assert get_findings(x, y, **options) == [], options


@pytest.mark.parametrize("kind", ["independent", "autocorrelated"])
def test_advised_degree_removes_curvature_finding(kind):
    x, y = generate_series(kind)
    (finding,) = get_findings(x, y, 1)
    (options,) = parse_advice(finding)
    assert options == {"degree": 2 if kind == "independent" else "auto"}
    assert get_findings(x, y, **options) == []


def test_subtracting_the_cycle_removes_its_finding():
    x, y = generate_series("cycle")
    (finding,) = get_findings(x, y)
    period = float(re.search(r"period of about ([\d.]+)", finding)[1])
    assert period == pytest.approx(15, rel=0.01)
    assert get_findings(x[::15] + 7, y.reshape(-1, 15).mean(axis=1)) == []
    assert get_findings(x, y - 3 * np.sin(2 * np.pi * x / 15)) == []


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("autocorrelated", {"errors": "hc3"}),
        ("autocorrelated", {"loss": "huber"}),
        ("autocorrelated", {"degree": 6}),
        ("autocorrelated", {"errors": "hac", "lags": 1}),
        ("heteroscedastic", {"errors": "ar1"}),
        ("heteroscedastic", {"loss": "bisquare"}),
        ("outlier", {"errors": "hc3"}),
        ("outlier", {"errors": "ar1"}),
        ("outlier", {"degree": "auto"}),
        ("cycle", {"loss": "bisquare"}),
        ("cycle", {"degree": "auto"}),
    ],
    ids=str,
)
def test_unrelated_option_keeps_finding(kind, options):
    findings = get_findings(*generate_series(kind), **options)
    assert any(KEYWORDS[kind] in finding for finding in findings), findings


@pytest.mark.parametrize("tie_count", [1, 4])
@pytest.mark.parametrize("rho", [0.6, 0.9, 0.98])
def test_autocorrelation_never_suggests_higher_degree(rho, tie_count):
    x = np.arange(200.0) // tie_count
    for noise in generate_ar1(create_rng("advice", rho), rho, 200, 40).T:
        findings = get_findings(x, 0.5 * x + noise, 1)
        assert findings and not any("higher degree" in finding for finding in findings), findings


def write_series_csv(kind):
    x, y = generate_series(kind)
    pl.DataFrame({"x": x, "y": y}).write_csv("rows.csv")


@pytest.mark.parametrize("kind", ["independent", "autocorrelated", "heteroscedastic"])
def test_python_and_command_line_reports_are_equal(kind, run_cli):
    write_series_csv(kind)
    fit = pls.fit(data="rows.csv")
    expected = f"{fit}\n".replace("; diagnose", "; --diagnose")
    expected = expected.replace('weights="auto"', "--weights auto")
    assert fit.warnings == [] and run_cli("fit rows.csv").stdout == expected


@pytest.mark.parametrize("kind", EXPECTED_MODELS)
def test_warnings_start_report_and_match_json(kind, run_cli):
    write_series_csv(kind)
    fit = pls.fit(data="rows.csv")
    assert len(fit.warnings) == (kind in ("outlier", "cycle"))
    assert " ".join(str(fit).split()).startswith("".join(f"WARNING: {w}" for w in fit.warnings))
    payload = json.loads(run_cli("fit rows.csv --json --no-diagnose").stdout)
    expected = [warning.replace('loss="bisquare"', "--loss bisquare") for warning in fit.warnings]
    expected = [warning.replace("period=", "--period ") for warning in expected]
    assert (payload["warnings"], payload["noise_model"]) == (expected, fit.noise_model)
    diagnosed = json.loads(run_cli("fit rows.csv --json").stdout)["warnings"]
    assert [KEYWORDS[kind] in warning for warning in diagnosed] == [True] * len(expected)


def test_report_notes_unchecked_residuals(run_cli):
    write_series_csv("independent")
    x, y = generate_series("independent")
    for fit in (pls.fit(x, y, 2), pls.fit(x, y, 2, errors="hc3"), pls.moments(x, y).fit()):
        assert NOT_CHECKED in str(fit) and NOT_CHECKED in fit._repr_html_() and fit.warnings == []
    for fit in (pls.fit(x, y), pls.fit(x, y, 2, errors="auto")):
        assert NOT_CHECKED not in str(fit)
    assert "not checked" not in run_cli("fit rows.csv -d 2").stdout
    assert "not checked; --diagnose tests them" in run_cli("fit rows.csv -d 2 --no-diagnose").stdout


@pytest.mark.parametrize("unrelated_amplitude", [0, 0.3])
def test_weak_harmonic_of_fitted_period_is_reported(unrelated_amplitude):
    """Each cycle has less than 5% of the residual variance."""
    x = np.arange(1200.0)
    y = 3 * np.sin(2 * np.pi * x / 12) + 0.2 * np.sin(2 * np.pi * x / 6)
    y += unrelated_amplitude * np.sin(2 * np.pi * x / 4.7)
    y += 1.2 * generate_ar1(create_rng("harmonic"), 0.9, len(x))[:, 0]
    (warning,) = pls.fit(x, y, period=12).warnings
    assert parse_advice(warning) == [{"harmonics": 2}]
    assert pls.fit(x, y, period=12, harmonics=2).warnings == []


@pytest.mark.parametrize("options", [{"degree": "auto"}, {"errors": "ar1"}, {}], ids=str)
def test_outlier_in_autocorrelated_noise_does_not_suggest_loss(options):
    x, y = generate_series("autocorrelated")
    y[150] += 7
    findings = get_findings(x, y, **options)
    assert any("1 outlier" in finding for finding in findings), findings
    assert not any("bisquare" in finding for finding in findings + pls.fit(x, y).warnings)
