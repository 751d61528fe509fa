"""Robust fits and sandwich errors of models with sinusoids and covariates."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls


def create_problem(row_count=300):
    """Return the arguments of `fit`, the design matrix and noise-free y."""
    rng = np.random.default_rng(0)
    t, z = np.arange(row_count) / 12, rng.normal(size=row_count)
    site, phase = rng.choice(["a", "b", "c"], row_count), 2 * np.pi * t
    design = np.column_stack([t**0, t, np.sin(phase), np.cos(phase), z, site == "b", site == "c"])
    options = {"period": 1, "covariates": {"z": z, "site": site}}
    return t, options, design, design @ [1, 0.5, 2, -1, 3, 4, -2]


@pytest.mark.parametrize("errors", ["hc0", "hc1", "hc2", "hc3", "hac"])
def test_sandwich_matches_statsmodels(errors):
    t, options, design, signal = create_problem()
    y = signal + np.random.default_rng(1).normal(size=len(t)) * (1 + abs(design[:, 4]))
    lags = 6 if errors == "hac" else None
    fitted = pls.fit(t, y, 1, errors=errors, lags=lags, **options)
    settings = {"maxlags": lags, "use_correction": False} if lags else None
    reference = sm.OLS(y, design).fit(cov_type=errors.upper(), cov_kwds=settings)
    assert_allclose(fitted.cov, reference.cov_params(), rtol=1e-9)


@pytest.mark.parametrize(
    ("loss", "norm"),
    [("huber", sm.robust.norms.HuberT), ("bisquare", sm.robust.norms.TukeyBiweight)],
)
def test_automatic_robust_fit_matches_statsmodels(loss, norm):
    t, options, design, signal = create_problem(600)
    y = signal + np.random.default_rng(2).normal(size=len(t))
    y[::15] += 50
    fitted = pls.fit(t, y, loss=loss, **options)
    reference = sm.RLM(y, design, norm()).fit(tol=1e-13, conv="coefs", maxiter=500)
    assert fitted.degree == 1
    assert_allclose(fitted.coef, reference.params, rtol=1e-6)
    assert_allclose(fitted.stderr, reference.bse, rtol=1e-4)


@pytest.mark.parametrize("common_count", [2, 12])
def test_rare_levels_survive_a_cluster_of_outliers(common_count):
    rng = np.random.default_rng(3)
    x, level = rng.uniform(0, 1, 3000), rng.integers(0, common_count, 3000)
    level[-15:] = common_count + np.arange(5).repeat(3)
    y = 2 * x + 10 * level + 0.1 * rng.normal(size=3000)
    x[:450], y[:450] = 5 + x[:450] / 10, y[:450] - 30
    names = np.array([f"site{index:02}" for index in level])
    fitted = pls.fit(x, y, 1, covariates={"site": names}, loss="bisquare")
    assert_allclose(fitted.coef, [0, 2, *range(10, 10 * (common_count + 5), 10)], atol=0.25)


def test_group_needs_two_rows_for_each_of_its_own_terms():
    rng = np.random.default_rng(4)
    site = np.array([*"abcdef" * 10, *"ab" * 4, *"abc" * 2])
    group, x = np.repeat([0, 1, 2], [60, 8, 6]), rng.normal(size=74)
    y = x + rng.normal(size=74)
    fitted = pls.fit(x, y, 1, covariates={"site": site}, by=group, loss="huber")
    assert_array_equal(fitted.status, ["ok", "ok", "too few points for a robust fit"])


def test_robust_fit_with_more_terms_than_the_default_sample():
    rng = np.random.default_rng(5)
    x, level = rng.normal(size=1350), np.arange(1350) % 270
    y = x + level + 0.01 * rng.normal(size=1350)
    y[:50] += 20
    fitted = pls.fit(x, y, 1, covariates={"site": level.astype(str)}, loss="bisquare")
    assert fitted.coef[1] == pytest.approx(1, abs=0.002)
