"""Degree selection rates and interval coverage of the automatic fit, on synthetic data."""

import itertools

import numpy as np
import pytest
from noise_examples import DILUTIONS, compute_coverage, generate_ar1, select_degrees_by_bic
from synthetic import create_rng

import polylsq as pls

TRIAL_COUNT = 1000


@pytest.fixture
def assert_rate(record_property):
    """A function that asserts bounds on a rate and records the rate for --junitxml."""

    def assert_within(rate, low, high=1):
        record_property("rate", f"{rate:.3f} in [{low:.3f}, {high}]")
        assert low <= rate <= high

    return assert_within


def add_relative_noise(truth, fraction):
    noise = create_rng("dilutions", fraction).normal(0, fraction, (len(truth), TRIAL_COUNT))
    return truth[:, None] * (1 + noise)


def test_degree_and_coverage_of_line_on_dilution_series(assert_rate):
    fit = pls.fit(DILUTIONS, add_relative_noise(DILUTIONS, 0.05))
    assert_rate(np.mean(fit.degree == 1), 0.85)
    for at in (3, 75, 750):
        assert_rate(compute_coverage(fit.predict(at), at), 0.85)


def test_degree_and_coverage_of_parabola_on_dilution_series(assert_rate):
    fit = pls.fit(DILUTIONS, add_relative_noise(DILUTIONS - DILUTIONS**2 / 4000, 0.02))
    assert_rate(np.mean(fit.degree == 2), 0.85)
    assert_rate(compute_coverage(fit.predict(750), 750 - 750**2 / 4000), 0.85)


@pytest.mark.parametrize("row", [0, -1])
def test_degree_of_cubic_with_endpoint_outlier(row, assert_rate):
    x = np.linspace(-1, 1, 22)
    y = (2 * x + 30 * x**3)[:, None] + create_rng("end", row).normal(size=(22, TRIAL_COUNT))
    y[row] += 40
    assert_rate(np.mean(pls.fit(x, y).degree == 3), 0.85)


@pytest.mark.parametrize("rho", [0.6, 0.9])
def test_degree_and_coverage_of_line_with_ar1_noise(rho, assert_rate):
    x = np.arange(200.0)
    fit = pls.fit(x, 0.1 * x[:, None] + generate_ar1(create_rng("line", rho), rho, 200, 500))
    assert_rate(np.mean(fit.degree == 1), 0.85)
    for at in (0, 100, 199):
        assert_rate(compute_coverage(fit.predict(at), 0.1 * at), 0.85)


@pytest.mark.parametrize("signal", ["strong", "moderate"])
@pytest.mark.parametrize(("degree", "row_count"), [(1, 8), (3, 30), (5, 200)])
def test_selection_rate_on_independent_noise_is_within_3_percent_of_bic(
    degree, row_count, signal, assert_rate
):
    """The highest coefficient is about 20 (strong) or 6 (moderate) standard errors."""
    x = np.linspace(-1, 1, row_count)
    term = np.polynomial.Legendre.basis(degree)(x)
    truth = (
        3
        + 2 * x * (degree > 1)
        + {"strong": 20, "moderate": 6}[signal] * term / np.linalg.norm(term)
    )
    y = truth[:, None] + create_rng(degree, signal).normal(size=(row_count, TRIAL_COUNT))
    bic_rate = np.mean(select_degrees_by_bic(x, y) == degree)
    minimum = max(bic_rate - 0.03, 0.85 * (signal == "strong"))
    assert_rate(np.mean(pls.fit(x, y).degree == degree), minimum)


@pytest.mark.parametrize("rho", [0, 0.5, 0.9])
@pytest.mark.parametrize(
    ("row_count", "spacing"),
    [*itertools.product([30, 100, 1000], ["even", "gaps"]), (50, "ties"), (500, "ties")],
)
def test_ar1_interval_covers_the_slope(row_count, rho, spacing, assert_rate):
    rng, trial_count = create_rng(row_count, rho, spacing), 400 if row_count > 100 else TRIAL_COUNT
    x = np.arange(row_count)
    if spacing == "gaps":  # a fifth of the range in one gap, and random rows of the rest
        candidates = np.delete(np.arange(2 * row_count), np.s_[row_count : row_count * 7 // 5])
        x = np.sort(rng.choice(candidates, row_count, replace=False))
    elif spacing == "ties":
        x = x.repeat(2)
    noise = generate_ar1(rng, rho, x[-1] + 1, trial_count)[x]
    if spacing == "ties":
        noise += rng.normal(0, 0.5, noise.shape)
    fit = pls.fit(x, 0.3 * x[:, None] + noise, 1, errors="ar1")
    assert_rate(compute_coverage(fit.predict(0, derivative=1), 0.3), 0.92, 0.99)


@pytest.mark.parametrize("kind", ["autocorrelated", "heteroscedastic"])
@pytest.mark.parametrize(
    ("row_count", "cluster_count"), [(4000, None), (4000, 5), (4000, 2), (200, 5), (200, 2)]
)
def test_noise_model_is_detected_on_long_and_clustered_x(
    kind, row_count, cluster_count, assert_rate
):
    rng, x = create_rng("bins", kind, cluster_count), np.linspace(0.01, 1, row_count)
    if cluster_count:  # each cluster spans 0.1% of the range
        offsets = np.linspace(0, 0.001, row_count // cluster_count)
        x = (np.linspace(0.1, 1, cluster_count)[:, None] + offsets).ravel()
    rho = (0.95 if row_count > 200 else 0.6) * (kind == "autocorrelated")
    noise = generate_ar1(rng, rho, row_count, 100)
    if kind == "heteroscedastic":
        noise *= x[:, None]
    fit = pls.fit(x, 20 * x[:, None] + noise)
    assert_rate(np.mean(fit.noise_model == kind), 0.85)
    assert_rate(np.mean(fit.degree == 1), 0.85)
    assert_rate(compute_coverage(fit.predict(1), 20), 0.85)


@pytest.mark.parametrize(
    "x", [DILUTIONS, np.arange(22.0), np.arange(300.0) // 3, np.arange(5000.0)], ids=len
)
@pytest.mark.parametrize("coefficients", [[7], [1, 2], [1, -3, 2], [0.1, 0.7, -0.3, 0.2, 0.9]])
def test_exact_data_give_their_polynomial(x, coefficients):
    y = np.polynomial.polynomial.polyval(x, coefficients)
    fit = pls.fit(x, y)
    assert (fit.degree, fit.noise_model) == (len(coefficients) - 1, "independent")
    np.testing.assert_allclose(fit(x), y, rtol=0, atol=1e-14 * abs(y).max())
