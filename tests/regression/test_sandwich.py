"""Sandwich covariance estimators: HC0 to HC3 and HAC."""

from pathlib import Path

import dask.array as da
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.signal import lfilter

import polylsq as pls

RNG = np.random.default_rng(0)
X = np.sort(RNG.choice(640, 150, replace=False) + 64) / 64
Y = 1 + X - 0.2 * X**2 + lfilter([1], [1, -0.5], RNG.normal(size=150)) * X / 10
W = RNG.uniform(0.5, 4, 150)
ERROR_OPTIONS = [{"errors": f"hc{k}"} for k in range(4)] + [
    {"errors": "hac", "lags": k} for k in (0, 6)
]
parametrize_errors = pytest.mark.parametrize("kind", ERROR_OPTIONS, ids=str)


def fit_statsmodels_ols(kind, design, weights=1.0):
    lags = {"maxlags": kind["lags"], "use_correction": False} if "lags" in kind else None
    sqrt_weights = np.sqrt(weights) * np.ones(150)
    model = sm.OLS(Y * sqrt_weights, design * sqrt_weights[:, None])
    return model.fit(cov_type=kind["errors"].upper(), cov_kwds=lags, use_t=True)


@parametrize_errors
@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("noise", [{}, {"weights": W}, {"sigma": W**-0.5}])
def test_covariance_and_bands_match_statsmodels(kind, offset, noise):
    expected = fit_statsmodels_ols(kind, np.vander(X, 3, increasing=True), W if noise else 1)
    fit = pls.fit(X + offset, Y, 2, origin=offset, **kind, **noise)
    assert_allclose(fit.cov, expected.cov_params(), rtol=1e-10)
    assert_allclose(fit.pvalues, expected.pvalues, rtol=1e-7)
    for rows, actual in [
        ([1, 12, 144], fit.predict(offset + 12)),
        ([0, 1, 24], fit.predict(offset + 12, derivative=1)),
        ([3, 4.5, 9], fit.integral(offset, offset + 3)),
    ]:
        assert_allclose([actual.low, actual.high], expected.t_test(rows).conf_int()[0], rtol=1e-10)


@parametrize_errors
def test_selected_powers_match_statsmodels(kind):
    fit = pls.fit(X, Y, powers=[1, 3], **kind)
    assert_allclose(
        fit.stderr[[1, 3]], fit_statsmodels_ols(kind, np.column_stack([X, X**3])).bse, rtol=1e-10
    )


def test_inverse_interval_uses_hac_band():
    fit = pls.fit(X, Y, 2, errors="hac")
    x = fit.inverse(-5, band="confidence")
    assert_allclose([fit.predict(x.low).low, fit.predict(x.high).high], -5, rtol=1e-12)


def test_lags_follow_x_order_and_are_reported():
    order = RNG.permutation(150)
    fit, shuffled = (pls.fit(X[rows], Y[rows], 2, errors="hac") for rows in (slice(None), order))
    assert_allclose(shuffled.cov, fit.cov, rtol=1e-12)
    assert_array_equal(pls.fit(X, Y, 2, errors="hac", lags=fit.lags).cov, fit.cov)
    assert f"{fit.lags} lags (chosen" in repr(fit) and fit.lags > 2


@pytest.mark.parametrize("kind", [*ERROR_OPTIONS[1::2], {"errors": "hac"}], ids=str)
def test_batches_groups_and_files_match_separate_fits(kind, tmp_path):
    table = np.column_stack([Y, np.where(np.arange(150) % 7, Y[::-1], np.nan), Y * np.nan])
    separate = [pls.fit(X, y, 2, **kind).cov for y in table.T[:2]]
    rows = pl.DataFrame({"x": X.repeat(3), "y": table.ravel(), "key": [0, 1, 2] * 150})
    rows.write_csv(path := tmp_path / "rows.csv")
    grouped = (pls.fit("x", "y", 2, data=data, by="key", **kind) for data in (rows, path))
    for fit in (pls.fit(X, table, 2, **kind), *grouped):
        assert_allclose(fit.cov[:2], separate, rtol=1e-11)
        assert np.isnan(fit.stderr[2]).all()
        fit.save(saved := tmp_path / "f.polylsq")
        assert_array_equal(pls.load(saved).cov, fit.cov)


def test_dask_supports_hc_and_rejects_hac():
    x, y = da.from_array(X, 40), da.from_array(Y, 40)
    assert_allclose(pls.fit(x, y, 2, errors="hc3").cov, pls.fit(X, Y, 2, errors="hc3").cov, 1e-12)
    with pytest.raises(ValueError, match="compute"):
        pls.fit(x, y, 2, errors="hac")


@pytest.mark.parametrize("errors", ["hc3", "hac"])
def test_result_is_independent_of_thread_count(errors):
    x, y = RNG.normal(size=(2, 300_000))
    serial, parallel = (pls.fit(x, y, 2, errors=errors, threads=threads) for threads in (1, 2))
    assert_array_equal(serial.cov, parallel.cov)


def test_unit_leverage_row_gives_nan_stderr():
    fit = pls.fit([1, 1, 1, 5], [1, 2, 4, 9], 1, errors="hc3")
    assert np.isnan(fit.stderr).all() and "WARNING" in repr(fit)


@pytest.mark.parametrize("n", [100, 1000])
@pytest.mark.parametrize("rho", [0, 0.5, 0.9])
def test_documented_hac_coverage_matches_simulation(n, rho):
    white = stats.norm.rvs(size=(n + 100, 10_000), random_state=1)
    x, y = np.arange(n), lfilter([1], [1, -rho], white, axis=0)[100:]
    slopes = (
        pls.fit(x, y, 1, errors=errors).predict(0, derivative=1) for errors in ("classical", "hac")
    )
    cells = " | ".join(f"{np.mean((slope.low < 0) & (slope.high > 0)):.0%}" for slope in slopes)
    manual = Path(__file__).parents[2] / "docs" / "benchmarks.md"
    assert f"| {n:,} | {rho} | {cells} |" in manual.read_text(encoding="utf-8")


def test_series_too_short_for_its_autocorrelation_warns():
    walk = np.random.default_rng(1).normal(size=150).cumsum().cumsum()
    assert "even HAC errors are too small" in repr(pls.fit(X, walk, 1, errors="hac"))


def test_invalid_error_options_raise():
    with pytest.raises(ValueError, match="hac"):
        pls.fit(X, Y, 2, lags=3)
    with pytest.raises(ValueError, match="hc3"):
        pls.fit(X, Y, 2, errors="hc4")
    with pytest.raises(ValueError, match="no moments to merge"):
        pls.fit(X, Y, 2, errors="hc1").moments()
