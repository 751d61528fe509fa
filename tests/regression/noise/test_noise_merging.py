"""Merging automatic fits, degree selection from moments alone, and loading version 1 files."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from archives import read_members
from noise_examples import (
    EXPECTED_MODELS,
    assert_same_fit,
    compute_coverage,
    generate_ar1,
    generate_series,
    select_degrees_by_bic,
)
from numpy.testing import assert_allclose
from synthetic import create_rng

import polylsq as pls

AT = np.array([10, 150, 290])
PARTS = {"first": slice(200), "second": slice(200, None)}


def merge_files(*names):
    return sum(pls.load(name).moments() for name in names).fit()


@pytest.mark.parametrize("kind", EXPECTED_MODELS)
def test_moments_of_an_automatic_fit_reproduce_it(kind):
    fit = pls.fit(*generate_series(kind))
    assert_same_fit(fit.moments().fit(), fit, AT, rtol=1e-12)


@pytest.mark.parametrize("kind", EXPECTED_MODELS)
def test_saved_automatic_fits_merge_in_either_order(kind, run_cli):
    x, y = generate_series(kind)
    for name, rows in PARTS.items():
        pls.fit(x[rows], y[rows]).save(name)
    fit = merge_files("first", "second")
    assert (fit.n, fit.degree, fit.noise_model) == (300, 2, EXPECTED_MODELS[kind])
    assert_allclose(fit.coef, pls.fit(x, y, 2).coef, rtol=1e-12)
    assert_same_fit(merge_files("second", "first"), fit, AT)
    for names in ("first second", "second first"):
        payload = json.loads(run_cli(f"fit {names} --json --save total").stdout)
        assert payload["noise_model"] == fit.noise_model
        assert_allclose(payload["stderr"], fit.stderr, rtol=1e-6)
        assert_same_fit(pls.load("total"), fit, AT)


def test_a_saved_automatic_fit_merges_with_new_rows(run_cli):
    x, y = generate_series("autocorrelated")
    for name, rows in PARTS.items():
        pl.DataFrame({"x": x[rows], "y": y[rows]}).write_csv(f"{name}.csv")
    run_cli("fit first.csv --save first")
    payload = json.loads(run_cli("fit first second.csv --json").stdout)
    assert (payload["n"], payload["noise_model"]) == (300, "autocorrelated")
    assert_allclose(payload["coef"], pls.fit(x, y, 2).coef, rtol=1e-12)


def test_automatic_fits_merge_by_key(run_cli):
    """Each file lacks one key that the other has."""
    keys = {
        "first": ["autocorrelated", "cycle", "outlier"],
        "second": ["autocorrelated", "heteroscedastic", "outlier"],
    }
    expected = {}
    for name, rows in PARTS.items():
        frames = []
        for kind in keys[name]:
            x, y = (column[rows] for column in generate_series(kind))
            frames.append(pl.DataFrame({"x": x, "y": y, "key": kind}))
            expected.setdefault(kind, []).append(pls.fit(x, y).moments())
        pls.fit("x", "y", data=pl.concat(frames), by="key").save(name)
    run_cli("fit second first --save total")
    for fit in (merge_files("first", "second"), merge_files("second", "first"), pls.load("total")):
        assert sorted(fit.keys) == sorted(expected)
        for kind, parts in expected.items():
            assert_same_fit(fit[kind], sum(parts).fit(), AT)


def test_merged_fits_select_true_degree_with_nominal_coverage(record_property):
    x = np.arange(400.0)
    y = 0.1 * x[:, None] + generate_ar1(create_rng("merge"), 0.8, 400, 400)
    fit = (pls.fit(x[:200], y[:200]).moments() + pls.fit(x[200:], y[200:]).moments()).fit()
    rates = np.mean(fit.degree == 1), compute_coverage(fit.predict(399), 39.9)
    record_property("rate", " and ".join(f"{rate:.3f}" for rate in rates))
    assert min(rates) >= 0.85


def test_moments_support_only_classical_and_stored_errors():
    x, y = generate_series("autocorrelated")
    moments, classical = pls.fit(x, y).moments(), pls.fit(x, y, 2)
    for fit in (moments.fit(errors="classical"), moments.fit(2)):
        assert_allclose(fit.cov, classical.cov, rtol=1e-12)
    assert_allclose(moments.fit(errors="auto").cov, pls.fit(x, y).cov, rtol=1e-12)
    for source, errors in [(moments, "ar1"), (moments, "hc3"), (pls.moments(x, y), "auto")]:
        with pytest.raises(ValueError, match="needs the residuals"):
            source.fit(errors=errors)


@pytest.mark.parametrize("degree", [5, 6, 9])
def test_moments_without_noise_model_reject_automatic_degree_above_5(degree, run_cli):
    x = np.linspace(-1, 1, 200)
    exact = np.polynomial.Chebyshev.basis(degree)(x)
    y = exact + create_rng("bare", degree).normal(0, 0.01, 200)
    assert select_degrees_by_bic(x, y[:, None]) == degree
    moments = pls.moments(x, y)
    moments.save("bare")
    if degree > 5:
        with pytest.raises(pls.DataError, match="degree"):
            moments.fit()
        assert "degree" in run_cli("fit bare", 1).stderr
    else:
        assert moments.fit().degree == degree
    assert moments.fit(degree).degree == degree
    assert pls.moments(x, exact).fit().degree == degree
    assert pls.moments(x, y, sigma=0.01).fit().degree == degree
    assert pls.fit(x, y).moments().fit().degree == degree


def test_rejected_series_of_moments_does_not_affect_others():
    x, noise = np.linspace(-1, 1, 200), create_rng("refused").normal(0, 0.01, 200)
    fit = pls.moments(x, np.c_[x**8 + noise, x + noise]).fit()
    assert fit.status[0] != "ok" and np.isnan(fit(0.5)[0]) and "degree" in fit.warnings[0]
    assert_same_fit(fit[1], pls.moments(x, x + noise).fit(), [0.5])


@pytest.mark.parametrize("name", ["automatic", "hc3", "bisquare"])
def test_version_1_files_keep_their_degree_and_errors(name):
    """The version 1 release wrote these files and expected.json from synthetic data.

    They represent the files that users have saved: never regenerate them.
    """
    directory = Path(__file__).with_name("version_1")
    expected = json.loads((directory / "expected.json").read_text())[name]
    path = directory / f"{name}.polylsq"
    assert read_members(path)[0]["version"] == 1
    pls.load(path).save("version_2.polylsq")
    for fit in (pls.load(path), pls.load("version_2.polylsq")):
        assert fit.degree == expected["degree"]
        for attribute in ("coef", "stderr", "pvalues", "sigma"):
            assert_allclose(getattr(fit, attribute), expected[attribute], rtol=1e-12)
        for band in ("confidence", "prediction"):
            assert_allclose(fit.predict(AT, band=band).high, expected[band], rtol=1e-12)
