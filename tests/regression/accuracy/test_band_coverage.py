"""Each band has the textbook width, and its nominal coverage on synthetic data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ExactFit
from scipy import stats
from synthetic import create_rng, generate_y

import polylsq as pls

# Few points, so that confusing the normal with Student's t is far outside the tolerance.
X = np.array([0.0, 0.5, 2, 3, 4.5, 7, 8])
RELATIVE_SIGMA = np.array([1.0, 2, 0.5, 1, 3, 1, 0.7])
WIDE_GRID = 4 + 3 * np.tan(np.linspace(-1.57, 1.57, 301))
LEVEL, TRIAL_COUNT = 0.9, 1500
COVERAGE_TOLERANCE = 4 * np.sqrt(LEVEL * (1 - LEVEL) / TRIAL_COUNT)

# Fit options, true sigma, prediction options for a new point at x = 9, and that point's sigma.
NOISE_CASES = {
    "estimated": ({}, 0.4, {}, 0.4),
    "known": ({"sigma": 0.4}, 0.4, {}, 0.4),
    "relative": ({"weights": RELATIVE_SIGMA**-2}, 0.4 * RELATIVE_SIGMA, {"weights": 1 / 16}, 1.6),
    "known per point": ({"sigma": 0.4 * RELATIVE_SIGMA}, 0.4 * RELATIVE_SIGMA, {"sigma": 1.6}, 1.6),
}


def evaluate_true_curve(x):
    return 1 - 2 * x + 0.3 * x**2


@pytest.mark.parametrize("noise", NOISE_CASES)
def test_simulated_coverage_matches_level(noise):
    options, sigma, new_options, new_sigma = NOISE_CASES[noise]
    rng = create_rng(noise)
    covered = {"confidence": 0, "slope": 0, "prediction": 0, "simultaneous": 0}
    for _ in range(TRIAL_COUNT):
        fit = pls.fit(X, evaluate_true_curve(X) + sigma * rng.normal(size=len(X)), 2, **options)
        new_y = evaluate_true_curve(9) + new_sigma * rng.normal()
        for name, band, target in [
            ("confidence", fit.predict(5, level=LEVEL), evaluate_true_curve(5)),
            ("slope", fit.predict(5, derivative=1, level=LEVEL), 1),
            ("prediction", fit.predict(9, band="prediction", level=LEVEL, **new_options), new_y),
            (
                "simultaneous",
                fit.predict(WIDE_GRID, band="simultaneous", level=LEVEL),
                evaluate_true_curve(WIDE_GRID),
            ),
        ]:
            covered[name] += np.all((band.low <= target) & (target <= band.high))
    coverage = {name: count / TRIAL_COUNT for name, count in covered.items()}
    # Scheffé's band covers every linear combination of the coefficients. A parabola's values are
    # a subset of those, so the band is conservative.
    assert coverage.pop("simultaneous") >= LEVEL - COVERAGE_TOLERANCE
    assert coverage == pytest.approx(dict.fromkeys(coverage, LEVEL), abs=COVERAGE_TOLERANCE)


@pytest.mark.parametrize("noise", ["estimated", "known"])
def test_simultaneous_band_of_line_has_nominal_coverage(noise):
    options, sigma, _, _ = NOISE_CASES[noise]
    rng, line, covered = create_rng("line", noise), 1 - 2 * WIDE_GRID, 0
    for _ in range(TRIAL_COUNT):
        fit = pls.fit(X, 1 - 2 * X + sigma * rng.normal(size=len(X)), 1, **options)
        band = fit.predict(WIDE_GRID, band="simultaneous", level=LEVEL)
        covered += np.all((band.low <= line) & (line <= band.high))
    assert covered / TRIAL_COUNT == pytest.approx(LEVEL, abs=COVERAGE_TOLERANCE)


@pytest.mark.parametrize("noise", NOISE_CASES)
@pytest.mark.parametrize("band", ["confidence", "prediction", "simultaneous"])
@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_band_width_matches_exact_variance(noise, band, level):
    options, _, new_options, new_sigma = NOISE_CASES[noise]
    y, at = generate_y(create_rng(noise), X, 2), np.array([-3, 1, 5, 9.0])
    exact, is_sigma_known = ExactFit(X, y, 2, **options), "sigma" in options
    variance = exact.variance(at)
    if band == "prediction":
        variance += (
            new_sigma**2 if is_sigma_known else exact.sigma**2 / new_options.get("weights", 1)
        )
    if band == "simultaneous":
        factor = np.sqrt(
            stats.chi2.ppf(level, 3) if is_sigma_known else 3 * stats.f.ppf(level, 3, 4)
        )
    else:
        factor = (stats.norm() if is_sigma_known else stats.t(4)).isf((1 - level) / 2)

    band_options = new_options if band == "prediction" else {}
    actual = pls.fit(X, y, 2, **options).predict(at, band=band, level=level, **band_options)
    half_width, value = factor * np.sqrt(variance), exact.value(at)
    assert_allclose(actual.stderr, np.sqrt(variance), rtol=1e-13)
    atol = 1e-13 * (np.abs(value) + half_width).max()
    assert_allclose(
        [actual.low, actual.high], [value - half_width, value + half_width], rtol=0, atol=atol
    )
    assert actual.extrapolated.tolist() == [True, False, False, True]


@pytest.mark.parametrize(("rule", "power"), [("1/x", 1), ("1/x^2", 2)])
def test_weight_rule_sets_prediction_variance(rule, power):
    x, at = X + 1, np.array([0.5, 4, 20])
    y = generate_y(create_rng(rule), x, 1)
    exact = ExactFit(x, y, 1, weights=rule)
    actual = pls.fit(x, y, 1, weights=rule).predict(at, band="prediction")
    expected = np.sqrt(exact.variance(at) + exact.sigma**2 * at**power)
    assert_allclose(actual.stderr, expected, rtol=1e-13)


@pytest.mark.parametrize("noise", NOISE_CASES)
def test_pvalues_are_two_sided(noise):
    options = NOISE_CASES[noise][0]
    y = generate_y(create_rng(noise), X, 2, noise=1)
    exact = ExactFit(X, y, 2, **options)
    distribution = stats.norm() if "sigma" in options else stats.t(4)
    statistic = np.abs(exact.coef / exact.stderr)
    # A tail probability amplifies the statistic's relative error by up to its square.
    rtol = 1e-13 * (1 + statistic.max() ** 2)
    assert_allclose(pls.fit(X, y, 2, **options).pvalues, 2 * distribution.sf(statistic), rtol=rtol)
