"""The warnings and remedies of models with several terms, on synthetic data."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import PolynomialFeatures

import polylsq as pls
from polylsq.sklearn import PolynomialRegressor

MONTHS = np.arange("1990-01", "2010-01", dtype="datetime64[M]").astype("datetime64[D]")
NOISE = np.random.default_rng(0).normal(size=len(MONTHS))
INDEX = np.arange(len(MONTHS))


@pytest.mark.parametrize("harmonics", [6, 12])
def test_aliased_harmonics_lead_the_report(harmonics):
    warning = pls.fit(MONTHS, NOISE, 1, period="year", harmonics=harmonics).warnings[0]
    assert "harmonic 6 of period year" in warning
    assert warning.endswith("Use at most harmonics=5.")


def test_resolved_harmonics_have_no_warning():
    assert pls.fit(MONTHS, NOISE, 1, period="year", harmonics=5).warnings == []
    days = MONTHS + np.random.default_rng(1).integers(0, 30, len(MONTHS))
    assert pls.fit(days, NOISE, 1, period="year", harmonics=12).warnings == []


def test_only_the_group_with_unresolved_harmonics_is_named():
    x, by = np.r_[INDEX / 10, INDEX / 240], np.repeat(["long", "short"], len(INDEX))
    (warning,) = pls.fit(x, np.tile(NOISE, 2), 0, period=12, by=by).warnings
    assert "short" in warning and "long" not in warning
    assert warning.endswith("Omit period 12.")


def test_different_automatic_degrees_are_reported(run_cli):
    frame = pl.DataFrame({"t": INDEX, "flat": NOISE, "rising": NOISE + INDEX})
    frame.write_csv("rows.csv")
    fit = pls.fit("t", ["flat", "rising"], data=frame, period=12)
    assert 'use degree=1, errors="auto"' in fit.warnings[0]
    output = run_cli("fit rows.csv -x t -y flat -y rising --period 12").stdout
    assert "use -d 1 --errors auto" in " ".join(output.split())
    assert "; --diagnose shows every test" in output
    assert pls.fit("t", ["flat", "rising"], 1, data=frame, period=12, errors="auto").warnings == []


def test_constant_trend_defines_no_time_symbol():
    assert "where t " in str(pls.fit(MONTHS, NOISE, 1, period="year"))
    assert "where t " not in str(pls.fit(MONTHS, NOISE, 0, period="year"))


def test_grid_report_states_independent_noise():
    grid = dict(zip("ab", np.ogrid[:12, :20], strict=True))
    assert "grid is taken to be independent" in str(pls.fit(grid, NOISE.reshape(12, 20)))
    assert "noise model was chosen" in str(pls.fit(grid, NOISE.reshape(12, 20), errors="auto"))


def test_errors_name_a_remedy():
    with pytest.raises(ValueError, match="--period 1"):
        pls.fit(1990 + INDEX / 12, NOISE, 1, period="year")
    with pytest.raises(pls.DataError, match="'sex' has two values, so give it in covariates"):
        pls.fit({"age": INDEX, "sex": INDEX % 2}, NOISE, 2)
    seasonal = pls.fit(INDEX, INDEX + NOISE, 1, period=12)
    with pytest.raises(ValueError, match=r"fit y - y0 and use f\.trend\.roots\(\)"):
        seasonal.inverse(100)
    roots = pls.fit(INDEX, INDEX + NOISE - 100, 1, period=12).trend.roots()
    assert_allclose(seasonal.trend(roots), [100])
    x, y = np.meshgrid(np.arange(5), np.arange(4))
    for z in (x + y, (x + y).ravel()):
        with pytest.raises(pls.DataError, match="as a dict"):
            pls.fit([x, y], z, 1)
    frame = pl.DataFrame({"a": [1, 2, 3], "name": ["p", "q", "r"], "y": [1, 2, 4]})
    with pytest.raises(pls.DataError, match="give it in covariates"):
        pls.fit(["a", "name"], "y", 1, data=frame)


def test_regressor_can_follow_its_collinearity_remedy():
    X, y = load_diabetes(return_X_y=True)
    with pytest.raises(pls.DataError, match=r"'x1\^2'.*give powers") as raised:
        PolynomialRegressor().fit(X, y)
    assert "covariate" not in str(raised.value)
    features = PolynomialFeatures().fit(X)
    is_kept = features.powers_[:, 1] < 2
    model = PolynomialRegressor(powers=features.powers_[is_kept]).fit(X, y)
    expected = LinearRegression(tol=1e-14).fit(features.transform(X)[:, is_kept][:, 1:], y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-6)
    assert_allclose(model.intercept_, expected.intercept_)


@pytest.mark.parametrize("powers", [[[1]], [[1, 0]]])
def test_regressor_powers_may_omit_the_intercept(powers):
    X = np.column_stack([INDEX, NOISE])[:, : len(powers[0])]
    model = PolynomialRegressor(powers=powers).fit(X, 2 * INDEX)
    assert_allclose([model.intercept_, *model.coef_], [0, 2])
    with pytest.raises(ValueError, match="omit degree=3"):
        PolynomialRegressor(3, powers=powers).fit(X, INDEX)
