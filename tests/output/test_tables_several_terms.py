"""Tables, JSON, datasets and estimates of models with several inputs, on synthetic data."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import PolynomialFeatures

import polylsq as pls

RNG = np.random.default_rng(1)
A, B, Z, NOISE = RNG.normal(size=(4, 90))
GROUP = np.arange(90) % 2
SITE = np.where(GROUP == 1, RNG.choice(["q", "r"], 90), RNG.choice(["p", "q", "r"], 90))
DATES = np.datetime64("2021-03-01") + 10 * np.arange(90)
Y = A * B + Z + NOISE
DATA = {"a": A, "b": B, "z": Z, "site": SITE, "date": DATES, "group": GROUP, "y": Y}


def fit_seasonal_groups():
    options = {"period": "year", "harmonics": 2, "unit": "day", "covariates": "site"}
    return pls.fit(["date", "a"], "y", (1, 2), data=DATA, by="group", **options)


def test_automatic_degree_keeps_the_covariate_columns():
    fit = pls.fit(
        "a", "y", data=DATA | {"y": A + 3 * Z + NOISE}, covariates="z", errors="classical"
    )
    assert fit.terms == ["1", "a", "z"]
    assert_array_equal([fit.table()[f"coef[{term}]"][0] for term in fit.terms], fit.coef)
    assert fit.to_xarray().stderr.sel(term="z") == fit.stderr[2]


def test_terms_with_one_name_keep_separate_columns():
    fit = pls.fit(A, Y, 2, covariates={"x^2": Z})
    assert fit.table().select("coef[x^2]", "coef[x^2_]").row(0) == tuple(fit.coef[2:])


def test_json_describes_the_model():
    fit = fit_seasonal_groups()
    members = json.loads(json.dumps(fit.to_dict(), allow_nan=False))
    expected = {
        "x": ["date", "a"],
        "degree": [1, 2],
        "origin": {"date": "2021-03-01", "a": 0},
        "unit": {"date": "day", "a": 1},
        "period": ["year"],
        "harmonics": [2],
        "covariates": ["site"],
        "levels": {"site": ["p", "q", "r"]},
        "terms": fit.terms,
    }
    assert {name: members[name] for name in expected} == expected
    assert_allclose(members["seasonality"]["amplitude"][1][0], np.hypot(*fit.coef[1, 6:8]))


def test_dataset_has_amplitudes_and_phases():
    fit = fit_seasonal_groups()
    dataset = fit.to_xarray()
    assert dataset.coef.dims == ("group", "term")
    second = dataset.sel(harmonic=2)
    assert_allclose(second.amplitude * np.cos(second.phase), fit.coef[:, 8])
    assert json.loads(dataset.attrs["unit"]) == {"date": "day", "a": 1}


@pytest.mark.parametrize("group", [0, 1])
def test_degrees_match_nested_statsmodels_fits(group):
    fit = pls.fit(["a", "b"], "y", 3, data=DATA, covariates=["z", "site"], by="group")
    table, rows = fit.degrees().filter(group=group), group == GROUP
    others = np.c_[Z[rows], SITE[rows, None] == np.unique(SITE[rows])[1:]]
    designs = [PolynomialFeatures(d).fit_transform(np.c_[A, B][rows]) for d in range(4)]
    models = [sm.OLS(Y[rows], np.c_[design, others]).fit() for design in designs]
    expected = sm.stats.anova_lm(*models)
    assert_allclose(table.select("ssr", "f"), expected[["ssr", "F"]], rtol=1e-9)
    assert_array_equal(table["n_terms"], [len(model.params) for model in models])
    assert_allclose(np.diff(table["bic"]), np.diff([model.bic for model in models]), rtol=1e-9)
    assert_allclose(table["p"][3], models[3].compare_f_test(models[2])[1], rtol=1e-9)


def test_estimate_has_every_input():
    at = {"date": DATES[:2], "a": 9, "site": ["p", None]}
    estimate = fit_seasonal_groups().predict(at, (0, 1))
    assert_array_equal(estimate.at["date"], DATES[:2])
    assert estimate.status.tolist() == [["ok", "missing"], ["no such level", "missing"]]
    assert estimate.extrapolated[0, 0]
    assert estimate.table().columns[:5] == ["group", "date", "a", "site", "value"]
    assert estimate.table()["site"].to_list() == ["p", None] * 2
    members = json.loads(json.dumps(estimate.to_dict()))
    assert members["at"] == {"date": ["2021-03-01", "2021-03-11"], "a": [9, 9], "site": ["p", None]}
    assert members["derivative"] == [0, 1]
    assert estimate.to_xarray().a.dims == ("at",)


def test_input_named_like_a_result_is_renamed():
    estimate = pls.fit({"value": A, "at": B}, Y, 1).predict({"value": [1, 2], "at": 3})
    assert estimate.table()["value_input"].to_list() == [1, 2]
    assert_array_equal(estimate.to_xarray().value, estimate.value)


def test_unknown_level_is_refused_by_name():
    fit, at = fit_seasonal_groups(), {"date": DATES[0], "a": 0}
    with pytest.raises(pls.DataError, match=r"'site' has no level 's'.*'p', 'q', 'r'"):
        fit(at | {"site": "s"})
    with pytest.raises(pls.DataError, match=r"no level 'p'.*one of 'q', 'r'"):
        fit[1].predict(at | {"site": "p"})
