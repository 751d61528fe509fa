"""The diagnostics of models with several terms, and the options that they recommend."""

import re

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import polylsq as pls

RNG = np.random.default_rng(2)
A, B, Z = RNG.uniform(-1, 1, size=(3, 400))
NOISE = RNG.normal(size=400) / 10
SITE = RNG.choice(["p", "q", "r"], 400)
STEPS = np.arange(400)
DATES = np.datetime64("2020-01-01") + 3 * STEPS
DATA = {"a": A, "b": B, "z": Z, "site": SITE, "step": STEPS, "date": DATES}
DATA["fortnight"] = DATES[0] + 14 * STEPS


def list_findings(x, y, **options):
    data = DATA | {"y": y}
    return pls.fit(x, "y", data=data, **options).diagnose(data=data).findings


def create_cycle(period):
    return np.sin(2 * np.pi * STEPS / period)


@pytest.mark.parametrize("by", [None, STEPS % 2])
def test_influence_matches_statsmodels(by):
    y, weights = A * B + NOISE + 2 * (STEPS == 8), 2 + Z
    inputs = {"covariates": {"site": SITE}, "weights": weights, "by": by}
    x = {"a": A, "b": B}
    diagnosis = pls.fit(x, y, (1, 1), period=0.5, **inputs).diagnose(x, y, **inputs)
    sinusoids = np.sin(4 * np.pi * A), np.cos(4 * np.pi * A)
    design = np.c_[A**0, A, B, A * B, *sinusoids, SITE == "q", SITE == "r"]
    rows = slice(None, None, 1 if by is None else 2)
    root = np.sqrt(weights)
    expected = sm.OLS((y * root)[rows], (design * root[:, None])[rows]).fit().get_influence()
    assert_allclose(diagnosis.leverage[rows], expected.hat_matrix_diag, rtol=1e-9)
    assert_allclose(diagnosis.studentized[rows], expected.resid_studentized_external, rtol=1e-8)
    assert_allclose(diagnosis.cooks_distance[rows], expected.cooks_distance[0], rtol=1e-8)
    assert np.flatnonzero(diagnosis.outliers).tolist() == [8]


def test_replicates_are_equal_in_every_input():
    x, covariates = {"a": np.round(A), "b": np.round(B) + 1e9}, {"site": SITE}
    y, weights = np.round(A) + NOISE, 2 + Z
    inputs = {"covariates": covariates, "weights": weights}
    diagnosis = pls.fit(x, y, 1, **inputs).diagnose(x, y, **inputs)
    design = np.c_[A**0, np.round(A), np.round(B), SITE == "q", SITE == "r"]
    cells = np.unique(design, axis=0, return_inverse=True)[1]
    saturated = sm.WLS(y, np.eye(cells.max() + 1)[cells], weights).fit()
    f, p, _ = saturated.compare_f_test(sm.WLS(y, design, weights).fit())
    assert_allclose([diagnosis.lack_of_fit_f, diagnosis.lack_of_fit_p], [f, p], rtol=1e-9)


def test_curvature_p_value_is_the_adjusted_best_t_test():
    x, y = {"a": A, "b": B}, A * B / 20 + NOISE
    p_values = [
        sm.OLS(y, np.c_[A**0, A, B, term]).fit().pvalues[-1] for term in (A * A, A * B, B * B)
    ]
    assert_allclose(pls.fit(x, y, 1).diagnose(x, y).bend_p, 3 * min(p_values), rtol=1e-9)


@pytest.mark.parametrize(
    ("y", "options", "pattern"),
    [
        (B**2 + NOISE, {"degree": 1}, "curvature in b .*degree=2"),
        (A * B + NOISE, {"degree": 1}, "in the product of a and b .*degree=2"),
        (B**2 + NOISE, {"degree": (3, 1)}, r"curvature in b .*degree=\(3, 2\)"),
        (B**2 + NOISE, {"powers": [(0, 0), (0, 1)]}, r"Add \(0, 2\) to powers"),
        (Z**2 + NOISE, {"degree": 1, "covariates": "z"}, "curvature in z .*as a variable"),
        (Z**2 + NOISE, {"covariates": "z"}, "curvature in z .*as a variable"),
        (NOISE * (1.3 - B), {"degree": 1}, "variance decreases with b"),
        (NOISE * (1.3 + Z), {"degree": 1, "covariates": "z"}, "variance increases with z"),
        (NOISE * (1 + 4 * (SITE == "q")), {"degree": 1, "covariates": "site"}, "varies with site"),
    ],
)
def test_finding_names_the_input(y, options, pattern):
    (finding,) = list_findings(["a", "b"], y, **options)
    assert re.search(pattern, finding)


def test_variance_function_of_x_does_not_hide_another_input():
    y = NOISE * (1.6 + A) * np.exp(1.5 * B)
    fitted = pls.fit(["a", "b"], "y", 1, data=DATA | {"y": y}, errors="auto")
    assert "a variance that depends on b" in " ".join(str(fitted).split())
    assert "variance increases with b" in list_findings(["a", "b"], y, degree=1)[0]


def test_degree_past_the_limit_on_terms_is_not_recommended():
    x = RNG.uniform(-1, 1, size=(600, 13))
    y = 5 * x[:, 4] ** 3 + RNG.normal(size=600) / 10
    (finding,) = pls.fit(x, y, 2).diagnose(x, y).findings
    assert "curvature in x4" in finding and "exceeds 500 terms" in finding


def test_autocorrelation_follows_the_first_variable_except_on_a_grid():
    y = lfilter([1], [1, -0.7], NOISE)
    (finding,) = list_findings(["step", "b"], y, degree=1)
    assert "autocorrelated" in finding
    assert not any("autocorrelated" in f for f in list_findings(["b", "step"], y, degree=1))
    x, image = {"row": STEPS[:20, None], "column": STEPS[:20]}, y.reshape(20, 20)
    diagnosis = pls.fit(x, image, 1).diagnose(x, image)
    assert np.isnan([diagnosis.autocorrelation_p, diagnosis.period_p]).all()
    assert diagnosis.leverage.shape == (20, 20)


def test_p_values_are_calibrated_on_independent_noise():
    rng, by = np.random.default_rng(3), np.arange(1000).repeat(60)
    x, y = rng.random((60_000, 3)), rng.normal(size=60_000)
    inputs = {"by": by, "covariates": {"z": rng.normal(size=60_000)}}
    diagnosis = pls.fit(x, y, 1, period=0.2, **inputs).diagnose(x, y, **inputs)
    for name in ("bend_p", "autocorrelation_p", "heteroscedasticity_p", "period_p"):
        assert np.mean(getattr(diagnosis, name) < 0.05) < 0.07  # three standard errors above 5%
    assert np.mean(diagnosis.n_outliers > 0) < 0.025


@pytest.mark.parametrize(
    ("x", "period", "options", "expected"),
    [
        ("step", 12, {}, "period=12."),
        ("step", 37.3, {}, "period=37.3."),
        ("fortnight", 365.25 / 14, {}, 'period="year".'),
        ("date", 7 / 3, {}, 'period="week".'),
        ("date", 29.5 / 3, {}, 'period="29.5day".'),
        ("step", 10, {"period": 30}, "harmonic 3 of period 30, so use harmonics=3."),
        ("step", 10, {"period": [7, 20]}, "use harmonics=(1, 2)."),
        ("step", 17, {"period": 50, "harmonics": 2}, "period=(50, 17) and harmonics=(2, 1)."),
        ("step", 2, {}, "average y over each period."),
        ("step", 12, {"through": (0, 0)}, "average y over each period."),
    ],
)
def test_cycle_finding_recommends_an_option_that_removes_it(x, period, options, expected):
    y = np.cos(2 * np.pi * STEPS / period) + NOISE
    (finding,) = list_findings(x, y, degree=1, **options)
    assert finding.endswith(expected)
    if "=" in expected:
        keywords = ", ".join(re.findall(r"\w+=(?:\(.*?\)|\S*[^\s.])", expected))
        assert list_findings(x, y, degree=1, **options | eval(f"dict({keywords})")) == []


def test_inexact_period_is_not_recommended_again():
    findings = list_findings("step", create_cycle(20) + NOISE, degree=1, period=20.5)
    assert "The fit has period 20.5, so check that value" in findings[0]


def test_annual_cycle_of_enso_is_recommended(reference_data):
    y, months = np.loadtxt(reference_data / "models/ENSO.dat", skiprows=60).T
    assert pls.fit(months, y).warnings[0].endswith("period=12.")
    assert pls.fit(months, y, 0).diagnose(months, y).findings[0].endswith("period=12.")
