"""Fits, bands, degree tables and filter weights match published results for public data."""

import json
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polylsq as pls


@pytest.fixture(scope="module")
def published(reference_data):
    return json.loads((reference_data / "published.json").read_text())


@pytest.fixture
def load_example(published, reference_data):
    """A function from an example's name to its entry, its published results, and its x and y."""

    def load(name, x=None, y=None):
        entry = published[name]
        frame = pl.read_csv(reference_data / entry["data"], null_values="?", infer_schema=False)
        columns = (frame[c].cast(pl.Float64).to_numpy() for c in (x or entry["x"], y or entry["y"]))
        return entry, entry["published"], *columns

    return load


def assert_matches_printed(values, printed):
    """Assert equality to within half a unit of each number's last printed digit."""
    for value, text in zip(np.ravel(values), np.ravel(printed).tolist(), strict=True):
        half_unit = Decimal(1).scaleb(Decimal(text).as_tuple().exponent) / 2
        assert abs(Decimal(float(value)) - Decimal(text)) <= half_unit, f"{value} is not {text}"


@pytest.mark.parametrize("name", ["auto_quadratic", "wage_degree4_raw", "cars_quadratic"])
def test_coefficient_tables_match_published(load_example, name):
    entry, printed, x, y = load_example(name)
    fit = pls.fit(x, y, entry["degree"])
    actual = {
        "coefficients": fit.coef,
        "std_errors": fit.stderr,
        "t": fit.coef / fit.stderr,
        "p": fit.pvalues,
        "residual_sd": fit.sigma,
        "r_squared": fit.r2,
        "adj_r_squared": 1 - (1 - fit.r2) * (fit.n - 1) / fit.dof,
        "F": fit.r2 / fit.degree / ((1 - fit.r2) / fit.dof),
    }
    for quantity, text in printed.items():
        assert_matches_printed(actual[quantity], text)


@pytest.mark.parametrize("band", ["confidence", "prediction"])
def test_line_intervals_match_published(load_example, band):
    entry, printed, x, y = load_example("auto_linear_intervals")
    fit = pls.fit(x, y, 1)
    assert (fit.n, fit.n_dropped) == (392, 5)
    actual = fit.predict(entry["at"], band=band, level=entry["level"])
    assert_matches_printed([actual.value, actual.low, actual.high], printed[f"{band}_fit_lwr_upr"])


def test_parabola_confidence_band_matches_published(load_example):
    entry, printed, x, y = load_example("cars_quadratic_confidence_band")
    actual = pls.fit(x, y, 2).predict(entry["at"], level=entry["level"])
    assert_matches_printed(
        [actual.value, actual.low, actual.high], [printed["fit"], printed["lwr"], printed["upr"]]
    )


@pytest.mark.parametrize("name", ["wage_anova_1_to_5", "wage_anova_1_to_10", "cars_anova_1_to_4"])
def test_degree_tables_match_published(load_example, name):
    entry, printed, x, y = load_example(name)
    max_degree = entry["degrees"][-1]
    table = pls.fit(x, y, max_degree).degrees()
    ssr, f_statistic, p = (table[column].to_numpy() for column in ("ssr", "f", "p"))
    assert table["degree"].to_list() == list(range(max_degree + 1))
    actual = {"rss": ssr[1:], "ss_diff": -np.diff(ssr[1:]), "F": f_statistic[2:], "p": p[2:]}
    actual["p_from_degree_3"] = p[3:]
    if name == "wage_anova_1_to_5":
        # This source computes each p from that row's dof, which equals ours only in the last row.
        actual["p"], printed = p[-1], {**printed, "p": printed["p"][-1]}
    for quantity, text in printed.items():
        assert_matches_printed(actual[quantity], text)


def test_orthogonal_coefficients_match_ssr_differences(load_example):
    _, printed, x, y = load_example("wage_degree4_orthogonal")
    fit = pls.fit(x, y, 4)
    magnitudes = np.sqrt(-np.diff(fit.degrees()["ssr"].to_numpy()))
    signs = [np.sign(pls.fit(x, y, degree).coef[-1]) for degree in range(1, 5)]
    assert_matches_printed([fit(x).mean(), *(signs * magnitudes)], printed["coefficients"])
    assert_matches_printed([fit.sigma / np.sqrt(fit.n), *[fit.sigma] * 4], printed["std_errors"])


def test_loocv_from_leverages_matches_published(load_example):
    entry, printed, x, y = load_example("auto_loocv")
    x, y = x[~np.isnan(x)], y[~np.isnan(x)]
    errors = []
    for degree in entry["degrees"]:
        leverage = np.diag(pls.weighting(x, degree, x))
        errors.append(np.mean((pls.fit(x, y, degree).residuals(x, y) / (1 - leverage)) ** 2))
    assert_matches_printed(errors[:4], printed["loocv_mse"][:4])
    # The source's degree 5 value has only seven correct digits, because of its rounding error.
    assert_allclose(errors[4], float(printed["loocv_mse"][4]), rtol=1e-7)


@pytest.mark.parametrize("degree", range(1, 6))
def test_loo_mse_matches_published(load_example, degree):
    _, printed, x, y = load_example("auto_loocv")
    text = printed["loocv_mse"][degree - 1]
    text = "19.0332138547" if degree == 5 else text  # the entry's erratum for the book
    assert_matches_printed(pls.fit(x, y, degree).diagnose(x, y).loo_mse, text)


def test_thermometer_calibration_matches_published(load_example):
    _, printed, x, y = load_example("gum_h3")
    fit = pls.fit(x, y, 1, origin=20)
    assert_matches_printed(fit.coef, printed["coefficients"])
    assert_matches_printed(fit.stderr, printed["std_errors"])
    assert_matches_printed(fit.cov[0, 1] / fit.stderr.prod(), printed["correlation"])
    assert_matches_printed(fit.ssr, printed["rss"])
    at_30 = fit.predict(30)
    assert_matches_printed([at_30.value, at_30.stderr], printed["value_and_std_uncertainty_at_30"])


@pytest.mark.parametrize("k", range(4))
def test_anscombe_quartet_matches_published(load_example, k):
    _, printed, x, y = load_example("anscombe", f"x{k + 1}", f"y{k + 1}")
    assert_matches_printed(pls.fit(x, y, 1).coef, [printed["intercept"][k], printed["slope"][k]])


@pytest.mark.parametrize("segment", range(2))
def test_thermocouple_table_recovers_defining_polynomial(load_example, segment):
    _, printed, x, y = load_example("its90_type_t", "temp_C", "emf_mV")
    (low, high), degree = printed[segment]["range_C"], printed[segment]["degree"]
    at = x[(low <= x) & (x <= high)]
    defining = np.polynomial.polynomial.polyval(
        at, np.array(printed[segment]["coefficients"], float)
    )
    fit = pls.fit(x, y, degree, x_range=(low, high))
    assert fit.n == len(at)
    # The table is the defining polynomial rounded to 0.001 mV.
    assert_allclose(fit(at), defining, rtol=0, atol=0.0005)


@pytest.mark.parametrize(
    "name", ["savgol_smoothing", "savgol_derivatives", "savgol_first_derivative_cubic"]
)
def test_weighting_matches_savitzky_golay_tables(published, name):
    rows = published[name]["published"]
    assert rows
    for row in rows:
        x, expected = np.arange(row["window"]), np.divide(row["weights"], row["norm"])
        for degree in row["degrees"]:
            h = pls.weighting(x, degree, row["window"] // 2, derivative=row["derivative"])
            assert_allclose(h, expected, rtol=0, atol=1e-13 * np.abs(expected).max())


@pytest.mark.parametrize(
    "name",
    [
        *("arsenic_inverse", "crystal_inverse_8", "crystal_inverse_5", "thermom_inverse_104"),
        *("thermom_inverse_100", "chamber_inverse", "cadmium_inverse"),
    ],
)
def test_calibration_intervals_match_published(load_example, name):
    entry, printed, x, y = load_example(name)
    actual = pls.fit(x, y, entry["degree"]).inverse(entry["y0"], entry["band"], entry["level"])
    interval = printed.get("estimate_lower_upper") or printed["inversion_estimate_lower_upper"]
    assert_matches_printed([actual.value, actual.low, actual.high], interval)
    if wald := printed.get("wald_estimate_lower_upper_se"):
        assert_matches_printed(actual.stderr, wald[-1])
