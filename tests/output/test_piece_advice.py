"""The diagnostics of piecewise fits, and the findings that recommend knots, on synthetic data."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import polylsq as pls

X = np.linspace(0, 10, 600)
NOISE = np.random.default_rng(0).normal(size=len(X))


@pytest.mark.parametrize("knot_count", [3, 510])
def test_leverage_matches_a_hat_basis(knot_count):
    rng, x, ends = np.random.default_rng(1), np.arange(3000.0), np.linspace(0, 2999, knot_count + 2)
    y, weights = rng.normal(size=len(x)), rng.uniform(1, 2, len(x))
    design = np.sqrt(weights) * [np.interp(x, ends, row) for row in np.eye(len(ends))]
    expected = (design * np.linalg.solve(design @ design.T, design)).sum(axis=0)
    diagnosis = pls.fit(x, y, 1, knots=ends[1:-1], weights=weights).diagnose(x, y, weights=weights)
    assert_allclose(diagnosis.leverage, expected, rtol=1e-9)
    assert diagnosis.findings == []
    assert ("conservative" in str(diagnosis)) == (knot_count > 500)


def test_large_spline_reports_outliers_and_autocorrelation():
    x = np.arange(20_000.0)
    y = signal.lfilter([1], [1, -0.6], np.random.default_rng(2).normal(size=len(x)))
    y[5010] += 12
    correlation, outliers = pls.fit(x, y, 1, knots=x[30::30]).report(x, y).warnings
    assert "autocorrelated" in correlation
    assert "row 5010" in outliers.replace(",", "")


@pytest.mark.parametrize("sigma", [0.001, 0.1, 0.7])
@pytest.mark.parametrize(
    "options",
    [{"degree": 3, "knots": [3, 7]}, {"degree": 1, "knot_count": 2}, {"degree": 0, "knots": [5]}],
)
def test_remaining_curvature_recommends_more_knots(sigma, options):
    y = 2 * np.sin(X**2 / 6) + sigma * NOISE
    finding = pls.fit(X, y, **options).diagnose(X, y).findings[0]
    assert "curvature" in finding
    assert "Try more knots" in finding


@pytest.mark.parametrize("rho", [0, 0.6, 0.9])
def test_noise_does_not_recommend_more_knots(rho):
    noise = np.random.default_rng(3).normal(size=(20, len(X)))
    ys = np.abs(X - 4) + signal.lfilter([1], [1, -rho], noise)
    findings = [pls.fit(X, y, 1, knots=[4]).diagnose(X, y).findings for y in ys]
    assert sum("more knots" in "".join(texts) for texts in findings) == 0


def test_batch_names_the_series_with_too_few_knots():
    y = np.column_stack([np.nan * X, np.abs(X - 4) + NOISE, 3 * np.sin(2 * X) + NOISE])
    (finding,) = pls.fit(X, y, 1, knot_count=1).diagnose(X, y).findings
    assert finding.startswith("in 1 of 3 series (series 2), the residuals show curvature")


@pytest.mark.parametrize("degree", [3, 10, "auto"])
def test_kink_recommends_knot_count(degree, run_cli):
    y = np.abs(X - 4) + 0.01 * NOISE
    assert 'knot_count="auto"' in "".join(pls.fit(X, y, degree).report(X, y).warnings)
    pl.DataFrame({"x": X, "y": y}).write_csv("kink.csv")
    output = run_cli(f"fit kink.csv -d {degree}").stdout
    assert "--knot-count auto" in " ".join(output.split())


def test_low_degree_curvature_recommends_only_a_degree():
    y = X**2 + NOISE
    (finding,) = pls.fit(X, y, 1).diagnose(X, y).findings
    assert finding.endswith("Try a higher degree: degree=2.")


def test_automatic_count_at_its_limit_is_reported(run_cli):
    y = np.sin(2 * X) + 1e-4 * NOISE
    pl.DataFrame({"x": X, "y": y}).write_csv("smooth.csv")
    output = " ".join(run_cli("fit smooth.csv --knot-count auto").stdout.split())
    assert "auto stops at 20 knots" in output
    assert "a --knot-count above 20." in output
    assert "auto stops" not in str(pls.fit(X, np.abs(X - 4) + NOISE, knot_count="auto"))


def test_searched_piece_that_interpolates_recommends_min_piece_rows():
    x, y = X[:40], 0.01 * NOISE[:40] + np.repeat([0, 0.3, 1], [20, 1, 19])
    y[0] += 5
    warnings = pls.fit(x, y, 1, knot_count=3).report(x, y).warnings
    assert any("leverage 1" in text and "raise min_piece_rows" in text for text in warnings)
