"""Diagnostic statistics, against statsmodels and against explicit refits."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ExactFit
from scipy import stats
from statsmodels.stats.stattools import durbin_watson

import polylsq as pls

RNG = np.random.default_rng(3)
X = RNG.integers(0, 25, 60) / 4  # unsorted, with repeats, and exact after any offset used here
Y = 1 + X - 0.2 * X**2 + RNG.normal(0, 0.3, 60)
W = RNG.uniform(0.5, 4, 60)
ROW_ATTRIBUTES = (
    "residuals",
    "leverage",
    "studentized",
    "cooks_distance",
    "loo_residuals",
    "outliers",
)
SERIES_ATTRIBUTES = ("loo_mse", "lack_of_fit_p", "autocorrelation_p", "durbin_watson", "period_p")


def assert_same_diagnosis(actual, expected, rows=slice(None), series=(), expected_rows=slice(None)):
    for name in ROW_ATTRIBUTES:
        actual_values, expected_values = (
            np.asarray(getattr(diagnosis, name), float) for diagnosis in (actual, expected)
        )
        assert_allclose(
            actual_values[rows], expected_values[expected_rows], rtol=1e-9, atol=1e-12, err_msg=name
        )
    for name in SERIES_ATTRIBUTES:
        actual_values = np.asarray(getattr(actual, name))[series]
        assert_allclose(actual_values, getattr(expected, name), rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("weights", [None, W])
@pytest.mark.parametrize("degree", [0, 2, 4])
def test_influence_matches_statsmodels(offset, weights, degree):
    sqrt_weights = np.sqrt(np.ones(60) if weights is None else weights)
    expected = sm.OLS(Y * sqrt_weights, np.vander(X - 3, degree + 1) * sqrt_weights[:, None]).fit()
    influence = expected.get_influence()
    fit = pls.fit(X + offset, Y, degree, weights=weights)
    diagnosis = fit.diagnose(X + offset, Y, weights=weights)
    assert_allclose(diagnosis.leverage, influence.hat_matrix_diag, rtol=1e-11)
    assert_allclose(diagnosis.studentized, influence.resid_studentized_external, rtol=1e-9)
    assert_allclose(diagnosis.cooks_distance, influence.cooks_distance[0], rtol=1e-9)
    assert_allclose(diagnosis.loo_mse, influence.ess_press / 60, rtol=1e-11)
    sorted_residuals = expected.resid[np.argsort(X, kind="stable")]
    assert_allclose(diagnosis.durbin_watson, durbin_watson(sorted_residuals), rtol=1e-11)
    assert_allclose(
        diagnosis.autocorrelation,
        sorted_residuals[1:] @ sorted_residuals[:-1] / expected.ssr,
        rtol=1e-9,
    )


@pytest.mark.parametrize(
    "options", [{"degree": 2}, {"powers": [1, 3]}, {"degree": 2, "through": [(0, 1)]}, {}]
)
def test_loo_residuals_match_refits(options):
    diagnosis = (fit := pls.fit(X, Y, **options)).diagnose(X, Y)
    options = options or {"degree": fit.degree}
    refits = [pls.fit(np.delete(X, i), np.delete(Y, i), **options) for i in range(60)]
    assert_allclose(
        diagnosis.loo_residuals,
        Y - [refit(x) for refit, x in zip(refits, X, strict=True)],
        atol=1e-13,
    )


def test_studentized_residuals_use_known_sigma():
    sigmas, exact = W**-0.5, ExactFit(X, Y, 2, weights=W)
    diagnosis = pls.fit(X, Y, 2, sigma=sigmas).diagnose(X, Y, sigma=sigmas)
    expected = (Y - exact.value(X)) / np.sqrt(sigmas**2 - exact.variance(X) / exact.sigma**2)
    assert_allclose(diagnosis.studentized, expected, rtol=1e-11)
    scalar_sigma = pls.fit(X, Y, 2, sigma=0.5).diagnose(X, Y)
    assert_allclose(
        scalar_sigma.studentized,
        scalar_sigma.residuals / 0.5 / np.sqrt(1 - scalar_sigma.leverage),
        rtol=1e-13,
    )


def test_lack_of_fit_matches_f_test_against_group_means():
    means = sm.WLS(Y, np.unique(X) == X[:, None], W).fit()
    f_statistic, p, _ = means.compare_f_test(sm.WLS(Y, np.vander(X, 2), W).fit())
    diagnosis = pls.fit(X, Y, 1, weights=W).diagnose(X, Y, weights=W)
    assert_allclose([diagnosis.lack_of_fit_f, diagnosis.lack_of_fit_p], [f_statistic, p], rtol=1e-9)


@pytest.mark.parametrize("copies", [1, 2])
def test_lack_of_fit_requires_distinct_replicates(copies):
    x, y = np.arange(60.0).repeat(copies), Y.repeat(copies)
    assert np.isnan(pls.fit(x, y, 1).diagnose(x, y).lack_of_fit_p)


def test_load_cell_line_has_lack_of_fit(reference_data):
    path = reference_data / "real/LOADCELL.DAT"
    line, parabola = (pls.fit("X", "Y", k, data=path).diagnose(data=path) for k in (1, 2))
    assert line.lack_of_fit_p == pytest.approx(3e-16, abs=0.5e-16)
    assert parabola.lack_of_fit_p == pytest.approx(0.94, abs=0.005)
    assert "lack of fit" in line.findings[0] and parabola.findings == []


def test_p_values_are_uniform_under_null():
    x, y = np.arange(24) // 2, np.random.default_rng(1).normal(size=(24, 5000))
    diagnosis = pls.fit(x, y, 3).diagnose(x, y)
    for p in (diagnosis.lack_of_fit_p, diagnosis.autocorrelation_p):
        assert stats.kstest(p, "uniform").pvalue > 0.001


def test_excluded_rows_are_nan():
    y, w, used = Y.copy(), W.copy(), (X <= 5) & (np.arange(60) > 2)
    y[0], y[1], w[2] = np.nan, -99, 0
    diagnosis = pls.fit(X, y, 2, weights=w, missing_values=[-99], x_range=(0, 5)).diagnose(
        X, y, weights=w
    )
    rows = X[used], Y[used]
    assert_same_diagnosis(
        diagnosis, pls.fit(*rows, 2, weights=W[used]).diagnose(*rows, weights=W[used]), used
    )
    assert np.isnan(diagnosis.leverage[~used]).all() and not diagnosis.outliers[~used].any()


def test_batch_diagnosis_matches_separate_diagnoses():
    table = np.stack([Y, np.where(X > 4, np.nan, Y[::-1]), Y * np.nan, 2 * X])
    table[0, 7] += 9
    diagnosis = pls.fit(X, table, 2, axis=1).diagnose(X, table)
    for i in (0, 1, 3):
        assert_same_diagnosis(diagnosis, pls.fit(X, table[i], 2).diagnose(X, table[i]), i, i)
    assert diagnosis.n_outliers.tolist() == [1, 0, 0, 0] and np.isnan(diagnosis.leverage[2]).all()
    assert "1 of 4 series" in diagnosis.findings[-1] and "(row 7)" in diagnosis.findings[-1]


@pytest.mark.parametrize("source", ["pandas", "polars", "file"])
def test_group_diagnosis_matches_separate_diagnoses(source, tmp_path):
    keys = np.array(["b", "a"] * 29 + ["c", "a"])
    data = pl.DataFrame({"x": X, "y": Y, "w": W, "key": keys})
    data.write_csv(path := tmp_path / "rows.csv")
    data = {"pandas": data.to_pandas(), "polars": data, "file": path}[source]
    diagnosis = pls.fit("x", "y", 2, data=data, by="key", weights="w").diagnose(data=data)
    for index, key in enumerate("ab"):
        x, y, w = (column[keys == key] for column in (X, Y, W))
        assert_same_diagnosis(
            diagnosis, pls.fit(x, y, 2, weights=w).diagnose(x, y, weights=w), keys == key, index
        )
    assert list(diagnosis.table()["key"]) == ["a", "b", "c"] and list(diagnosis.table()["n"]) == [
        30,
        29,
        0,
    ]


def test_row_results_keep_input_container():
    y = pd.Series(Y, index=np.arange(60)[::-1])
    assert_array_equal(pls.fit(X, y, 2).diagnose(X, y).outliers.index, y.index)
    cube = xr.DataArray(np.stack([Y, -Y]), {"t": X}, ("cell", "t"), attrs={"units": "K"})
    diagnosis = pls.fit("t", cube, 2).diagnose("t", cube)
    assert (diagnosis.residuals.attrs, diagnosis.leverage.attrs, diagnosis.leverage.dims) == (
        cube.attrs,
        {},
        cube.dims,
    )


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_diagnosis_is_invariant_to_y_scale(scale):
    plain, scaled = (pls.fit(X, y, 2).diagnose(X, y) for y in (Y, Y * scale))
    for name in ("studentized", "cooks_distance", "lack_of_fit_p", "autocorrelation_p"):
        assert_allclose(getattr(scaled, name), getattr(plain, name), rtol=1e-9)


@pytest.mark.parametrize(("x", "y"), [(X, 0.1 * X + 0.3), ([1, 2], [3, 5]), (X, 0 * X)])
def test_noise_free_fit_has_no_findings(x, y):
    diagnosis = pls.fit(x, y, 1).diagnose(x, y)
    assert (
        diagnosis.findings == []
        and np.isnan(diagnosis.studentized).all()
        and "no noise" in repr(diagnosis)
    )


def test_unit_leverage_row_has_nan_influence():
    x, y = np.append(np.ones(9), 5), Y[:10]
    diagnosis = pls.fit(x, y, 1).diagnose(x, y)
    assert np.isnan(
        [diagnosis.studentized[-1], diagnosis.loo_residuals[-1], diagnosis.loo_mse]
    ).all()
    assert np.isfinite(diagnosis.studentized[:-1]).all()


def test_mismatched_or_unsupported_input_raises():
    fit = pls.fit(X, Y, 2)
    with pytest.raises(pls.DataError, match="59 rows are usable, not 60"):
        fit.diagnose(X[1:], Y[1:])
    with pytest.raises(pls.DataError, match="another SSR"):
        fit.diagnose(X, Y[::-1])
    with pytest.raises(pls.DataError, match="needs weights again"):
        pls.fit(X, Y, 2, weights=W).diagnose(X, Y)
    with pytest.raises(ValueError, match="integer degree"):
        pls.fit(X, Y, 2, fractions=0.5).diagnose(X, Y)
    with pytest.raises(ValueError, match="rechunk"):
        fit.diagnose(X, da.from_array(Y, 7))
