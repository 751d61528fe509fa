"""Fits with several variables, periods and covariates, against NumPy and published results."""

import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.preprocessing import PolynomialFeatures

import polylsq as pls

ROW_COUNT = 400
SEASONAL = {"period": 2.5, "harmonics": 2, "covariates": ["z", "site"]}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    t, b, z = rng.uniform(0, 10, (3, ROW_COUNT)) + np.array([[0], [5], [100]])
    site = rng.choice(["north", "east", "south"], ROW_COUNT)
    y = 1 + t * (t - 6) / 5 + 2 * np.sin(2 * np.pi * t / 2.5 + 0.4) + z / 2 + (site == "south")
    columns = {"t": t, "b": b, "z": z, "site": site, "y": y + rng.normal(0, 0.2, ROW_COUNT)}
    return pl.DataFrame(columns | {"device": rng.integers(0, 3, ROW_COUNT)})


def build_seasonal_design(frame):
    t, site = frame["t"].to_numpy(), frame["site"].to_numpy()
    sinusoids = [f(2 * np.pi * k * t / 2.5) for k in (1, 2) for f in (np.sin, np.cos)]
    return np.column_stack(
        [t**0, t, t**2, *sinusoids, frame["z"], site == "north", site == "south"]
    )


def solve_reference(design, y):
    coef, (ssr,), *_ = np.linalg.lstsq(design, y)
    inverse = np.linalg.pinv(design)
    return coef, inverse @ inverse.T * ssr / (len(y) - len(coef))


def test_term_order_is_that_of_scikit_learn():
    x = np.random.default_rng(1).normal(size=(200, 3))
    features = PolynomialFeatures(3).fit(x)
    fit = pls.fit(x, np.sin(x.sum(axis=1)), 3)
    assert fit.terms == [name.replace(" ", "*") for name in features.get_feature_names_out()]
    assert_allclose(fit(x), features.transform(x) @ fit.coef, atol=1e-13)


def test_tensor_product_and_chosen_powers(frame):
    tensor = pls.fit(["t", "b"], "y", (2, 1), data=frame)
    assert (tensor.terms, tensor.degree) == (["1", "t", "b", "t^2", "t*b", "t^2*b"], (2, 1))
    chosen = pls.fit(["t", "b"], "y", powers=[(1, 1), (0, 0), (2, 0)], data=frame)
    assert chosen.terms == ["t*b", "1", "t^2"]


def test_covariance_and_bands_match_reference(frame):
    fit, design = pls.fit("t", "y", 2, data=frame, **SEASONAL), build_seasonal_design(frame)
    coef, cov = solve_reference(design, frame["y"].to_numpy())
    assert fit.terms[3:] == [
        *("sin(2*pi*t/2.5)", "cos(2*pi*t/2.5)", "sin(4*pi*t/2.5)", "cos(4*pi*t/2.5)"),
        *("z", "site[north]", "site[south]"),
    ]
    assert_allclose(fit.coef, coef, rtol=1e-8)
    assert_allclose(fit.cov, cov, rtol=1e-8)
    stderr = np.sqrt(np.einsum("ij,jk,ik->i", design, cov, design))
    estimate = fit.predict(frame, band="prediction")
    assert_allclose(estimate.stderr, np.hypot(stderr, fit.sigma), rtol=1e-9)
    assert_allclose(fit.residuals(data=frame), frame["y"] - design @ coef, atol=1e-10)
    band = fit.predict(frame, band="simultaneous")
    scheffe = np.sqrt(10 * stats.f.ppf(0.95, 10, fit.dof))
    assert_allclose(band.high - band.value, scheffe * stderr, rtol=1e-8)


def test_trend_is_the_polynomial_part(frame):
    fit = pls.fit("t", "y", 2, data=frame, errors="hc3", **SEASONAL)
    trend, at = fit.trend, np.array([1.0, 4.0, 12.0])
    assert trend.terms == ["1", "t", "t^2"]
    assert_array_equal(trend.coef, fit.coef[:3])
    assert_array_equal(trend.stderr, fit.stderr[:3])
    assert_allclose(trend.cov, fit.cov[:3, :3], rtol=1e-14)
    for order, rows in enumerate([[at**0, at, at**2], [0 * at, at**0, 2 * at]]):
        estimate, rows = trend.predict(at, order), np.transpose(rows)
        assert_allclose(estimate.value, rows @ trend.coef, rtol=1e-13)
        assert_allclose(estimate.stderr**2, np.einsum("ij,jk,ik->i", rows, trend.cov, rows))
        assert estimate.extrapolated.tolist() == [False, False, True]
    band = trend.predict(at, band="simultaneous")
    scheffe = np.sqrt(3 * stats.f.ppf(0.95, 3, fit.dof))
    assert_allclose(band.high - band.value, scheffe * band.stderr)
    assert_allclose(trend.extrema(), [-trend.coef[1] / trend.coef[2] / 2])
    areas = np.array([2, 2, 8 / 3])
    integral = trend.integral(0, 2)
    assert_allclose(
        [integral.value, integral.stderr**2], [areas @ trend.coef, areas @ trend.cov @ areas]
    )
    assert_allclose(trend.to_numpy()(at), trend(at))
    with pytest.raises(ValueError, match="band must be one of 'confidence', 'simultaneous'"):
        trend.predict(at, band="prediction")


@pytest.mark.parametrize("degree", [2, "auto"])
def test_trend_of_groups_and_of_a_surface(frame, degree):
    groups = pls.fit(["t", "b"], "y", degree, data=frame, by="device", **SEASONAL)
    single, at = groups[1], {"t": 3.0, "b": 7.0}
    assert single.trend.terms == ["1", "t", "b", "t^2", "t*b", "b^2"]
    assert_allclose(single.trend(at), single.coef[:6] @ [1, 3, 7, 9, 21, 49], rtol=1e-12)
    assert_allclose(groups.trend.predict(at).stderr[1], single.trend.predict(at).stderr)


def test_trend_of_a_plain_polynomial_is_the_fit(frame):
    fit = pls.fit("t", "y", 2, data=frame)
    assert (fit.terms, fit.seasonality) == (["1", "t", "t^2"], None)
    assert fit.trend.predict(3).stderr == fit.predict(3).stderr


def test_seasonality_matches_delta_method(frame):
    fit = pls.fit("t", "y", 2, data=frame, **SEASONAL)
    table = fit.seasonality
    assert table.select("period", "harmonic").rows() == [(2.5, 1), (2.5, 2)]
    (a, b), cov = fit.coef[3:5], fit.cov[3:5, 3:5]
    amplitude = np.hypot(a, b)
    gradients = np.array([[a, b], [-b / amplitude, a / amplitude]]) / amplitude
    errors = np.sqrt(np.diag(gradients @ cov @ gradients.T))
    expected = [amplitude, errors[0], np.arctan2(b, a), errors[1]]
    assert_allclose(table.row(0)[2:], expected, rtol=1e-12)
    assert abs(table["amplitude"][0] - 2) < 3 * errors[0]
    assert abs(table["phase"][0] - 0.4) < 3 * errors[1]
    grouped = pls.fit("t", "y", 2, data=frame, by="device", **SEASONAL)
    assert grouped.seasonality.filter(device=2).drop("device").equals(grouped[2].seasonality)


def test_phase_of_dates_starts_in_1970_for_any_origin():
    days = np.arange(19_000, 20_500)
    dates, y = days.astype("M8[D]"), np.cos(2 * np.pi * days / 365.25)
    for origin in (None, "2023-05-17"):
        fit = pls.fit(dates, y, 1, period="year", origin=origin, unit="year")
        assert_allclose(fit.coef, [0, 0, 0, 1], atol=1e-12)
    assert fit.seasonality["period"].to_list() == ["year"]
    slope = -2 * np.pi * np.sin(2 * np.pi * days[:3] / 365.25)
    assert_allclose(fit.predict(dates[:3], derivative=1).value, slope, atol=1e-11)


@pytest.mark.parametrize("order", [(1, 0), (0, 1), (1, 1), (2, 0), (4, 0), (0, 4)])
def test_derivative_matches_its_coefficients_and_differences(frame, order):
    unit = {"t": 2, "b": 0.5}
    fit = pls.fit(["t", "b"], "y", 3, data=frame, origin={"b": 10}, unit=unit, **SEASONAL)
    at, derivative = {"t": 3.3, "b": 8.0, "z": 104.0, "site": "east"}, fit.derivative(order)
    names = {"t": 3.3 / 2, "b": -2 / 0.5, "pi": np.pi}
    columns = [
        eval(term.replace("^", "**"), {"sin": np.sin, "cos": np.cos, **names, "t": 3.3})
        if "pi" in term
        else eval(term.replace("^", "**"), names)
        for term in derivative.terms
    ]
    assert_allclose(derivative(at), derivative.coef @ columns, rtol=1e-11)
    assert fit.predict(at, order).value == derivative(at)
    index = int(np.flatnonzero(order)[0])
    name, lower = (
        "tb"[index],
        fit.derivative(tuple(np.subtract(order, np.eye(2, dtype=int)[index]))),
    )
    above, below = (lower(at | {name: at[name] + step}) for step in (1e-5, -1e-5))
    assert_allclose(derivative(at), (above - below) / 2e-5 * unit[name], rtol=1e-6, atol=1e-8)


def test_stationary_point_far_from_the_origin():
    a, b = np.random.default_rng(2).integers(-20, 20, (2, 60))
    y = 5.0 - (a - 3) ** 2 - 2 * (b + 4) ** 2 + (a - 3) * (b + 4)
    fit = pls.fit(np.column_stack([a, b]) + 1e9, y, 2)
    assert_allclose(fit.extrema() - 1e9, [3, -4], atol=1e-6)
    assert fit(fit.extrema()) == 5
    batch = pls.fit({"a": a, "b": b}, np.column_stack([y, a + b]), 2)
    assert_allclose(batch.extrema(), [[3, -4], [np.nan, np.nan]])
    with pytest.raises(pls.DataError, match="plane or a ridge"):
        batch[1].extrema()
    with pytest.raises(ValueError, match="total degree is 3"):
        pls.fit({"a": a, "b": b}, y, 3).extrema()


def test_group_without_a_level(frame):
    device, site = pl.col("device"), pl.col("site")
    rows = frame.remove((device == 0) & (site == "east") | (device == 1) & (site == "north"))
    fit = pls.fit("t", "y", 1, data=rows, by="device", covariates="site")
    alone = [pls.fit("t", "y", 1, data=rows.filter(device=k), covariates="site") for k in (0, 1)]
    assert_array_equal(fit.coef[0], np.insert(alone[0].coef, 2, 0))
    assert_array_equal(fit.coef[1], np.insert(alone[1].coef, 2, np.nan))
    assert_allclose(fit.stderr[1], np.insert(alone[1].stderr, 2, np.nan), rtol=1e-14)
    assert fit.dof[:2].tolist() == [part.dof for part in alone]
    assert np.isnan(fit({"t": 1, "site": "east"})).tolist() == [True, False, False]


def test_level_of_dropped_rows_is_not_a_term():
    site = ["a", "b", "c", "b", "c", "b", None]
    fit = pls.fit(range(7), [np.nan, 1, 3, 2, 5, 4, 9], 1, covariates={"site": site})
    assert (fit.terms, fit.n, fit.n_dropped) == (["1", "x", "site[c]"], 5, 2)


@pytest.mark.parametrize("convert", [pd.Categorical, lambda codes: codes.astype(str)])
@pytest.mark.parametrize("estimator", [{}, {"errors": "hc3"}, {"loss": "huber"}])
def test_missing_values_apply_to_levels(frame, convert, estimator):
    t, y, codes = frame.select("t", "y", pl.col("device").replace(0, -999)).to_numpy().T
    is_used, covariates = codes != -999, {"k": convert(codes.astype(int))}
    fit = pls.fit(t, y, 1, covariates=covariates, missing_values=-999, **estimator)
    expected = pls.fit(t[is_used], y[is_used], 1, covariates={"k": codes[is_used] - 1}, **estimator)
    assert (fit.terms, fit.n) == (["1", "x", "k[2]"], is_used.sum())
    assert_allclose([fit.coef, fit.stderr], [expected.coef, expected.stderr], rtol=1e-9)
    assert_array_equal(np.isnan(fit.residuals(t, y, covariates=covariates)), ~is_used)
    with pytest.raises(pls.DataError, match="k is missing"):
        pls.fit(t, y, 1, covariates=covariates, missing_values=-999, missing="raise")


def test_numeric_levels_sort_by_value():
    site = pl.Series(["10", "9", "100"] * 3)
    fit = pls.fit(range(9), np.arange(9.0) ** 2, 1, covariates={"site": site})
    assert fit.terms[2:] == ["site[10]", "site[100]"]


def test_one_series_never_affects_another():
    rng = np.random.default_rng(3)
    t, y = np.arange(120.0), rng.normal(size=(120, 11))
    y[rng.random(y.shape) < 0.1], y[3:, 4], y[50, 5], y[9:, 6] = np.nan, np.nan, np.inf, np.nan
    y[np.arange(120) % 12 > 0, 7] = np.nan
    fit = pls.fit(t, y, 1, period=12)
    assert fit.status[4:8].tolist() == ["too few points", "bad value", "ok", "collinear terms"]
    for series in (0, 6, 10):
        assert_array_equal(fit.coef[series], pls.fit(t, y[:, series], 1, period=12).coef)


def test_extrapolation_is_marked_in_every_numeric_input(frame):
    fit = pls.fit(["t", "b"], "y", 1, data=frame, covariates=["z", "site"])
    at = {"t": [5, 11, 5, 5], "b": [9, 9, 4, 9], "z": [105, 105, 105, 111], "site": "east"}
    assert fit.predict(at).extrapolated.tolist() == [False, True, True, True]


def test_automatic_degree_stops_at_the_limit_on_terms():
    x = np.random.default_rng(4).normal(size=(1500, 12))
    fit = pls.fit(x, x[:, 0] * x[:, 1] + np.random.default_rng(5).normal(size=1500))
    assert (fit.degree, len(fit.coef), fit.moments().degree) == (2, 91, 3)


MONTHS = 2000 + np.arange(60) / 12
VALUES = np.random.default_rng(6).normal(size=(3, 60))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (
            {"c": VALUES[1], "f": 1.8 * VALUES[1] + 32},
            {"degree": 1},
            "'f' is a linear function of 'c' on these rows",
        ),
        (
            {"a": VALUES[1], "b": VALUES[2], "total": VALUES[1] + VALUES[2]},
            {"degree": 1},
            "'total' is a linear function of 'a' and 'b'",
        ),
        (MONTHS, {"degree": 1, "covariates": {"z": np.full(60, 7.0)}}, "'z' is constant"),
        (MONTHS, {"degree": 1, "period": 1, "harmonics": 6}, "'sin(12*pi*x)' is constant"),
        (MONTHS, {"degree": 1, "period": [1, 1 / 11]}, "is a linear function of 'sin(2*pi*x)'"),
        ({"a": MONTHS, "b": VALUES[1] > 0}, {"degree": 2}, "'b^2' "),
        (
            MONTHS,
            {"degree": 1, "covariates": {"s": VALUES[1] > 0, "t": VALUES[1] <= 0}},
            "'t[True]' is a linear function of 's[True]'",
        ),
    ],
)
def test_collinear_terms_are_refused_by_name(x, options, message):
    with pytest.raises(pls.DataError, match="collinear.*" + re.escape(message)):
        pls.fit(x, VALUES[0], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": (1, 2, 3)}, "one item for each variable of ['a', 'b']"),
        ({"powers": [0, 1]}, "a tuple for each term"),
        ({"powers": [(0, 1), (0, 1)]}, "each term once"),
        ({"degree": 2, "powers": [(0, 1)]}, "powers replaces degree"),
        ({"degree": (1, 1), "powers": [(0, 1)]}, "powers replaces degree"),
        ({"degree": 40}, "861 terms, and the limit is 500"),
        ({"powers": [(50, 50)]}, "monomials that divide them exceed the limit"),
        ({"degree": 10}, "66 terms and needs as many points, found 60"),
        ({"degree": 1, "harmonics": 2}, "give period too"),
        ({"degree": 1, "period": 0}, "period must be positive"),
        ({"degree": 1, "period": "year"}, "needs dates as x"),
        ({"degree": 1, "period": [1, 2], "harmonics": [1, 2, 3]}, "one for each of the 2 periods"),
        ({"degree": 1, "period": [12, 6], "harmonics": 2}, "harmonic 2 of period 12 is harmonic 1"),
        ({"degree": 1, "origin": {"c": 1}}, "origin names 'c'"),
        ({"degree": 1, "through": (0, 0)}, "excludes several variables"),
        ({"degree": 1, "fractions": 0.5}, "excludes several variables"),
    ],
)
def test_invalid_model_is_refused(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        pls.fit({"a": MONTHS, "b": VALUES[1]}, VALUES[0], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": {2: 1, 3: 2}}, "period is matched by position"),
        ({"period": {2, 3}, "harmonics": [1, 2]}, "period is matched by position"),
        ({"period": [5, 3.1], "harmonics": {5: 2, 3: 1}}, "harmonics is matched by position"),
        ({"powers": pl.DataFrame({"a": [0, 1], "b": [2, 1]})}, "powers is matched by position"),
        ({"powers": [{1, 0}, (0, 0)]}, "each of powers is matched by position"),
        ({"origin": (1, 2)}, "a dict by ['a', 'b']"),
    ],
)
def test_option_whose_order_is_ambiguous_is_refused(options, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        pls.fit({"a": MONTHS, "b": VALUES[1]}, VALUES[0], **options)


def test_labelled_derivative_is_not_paired_by_position():
    fit = pls.fit({"a": MONTHS, "b": VALUES[1]}, VALUES[0], np.array(2))
    with pytest.raises(TypeError, match="order is matched by position"):
        fit.derivative(pd.Series({"b": 1, "a": 0}))


def test_number_for_a_later_date_variable_is_refused_by_name():
    fit = pls.fit({"a": VALUES[1], "t": np.arange(60).astype("datetime64[D]")}, VALUES[0], 1)
    with pytest.raises(pls.DataError, match="the fit's 't' holds dates"):
        fit({"a": 0, "t": 5.0})


@pytest.mark.parametrize("estimator", [{}, {"errors": "hc1"}, {"loss": "huber"}])
@pytest.mark.parametrize(
    ("x", "covariates", "message"),
    [
        ({"a": VALUES[1], "b": np.ones(60)}, None, "'b' is constant"),
        ({"a": VALUES[1], "b": 2 * VALUES[1]}, None, "'b' is a linear function of 'a'"),
        (VALUES[1], {"z": 2 * VALUES[1]}, "'x' is a linear function of 'z'"),
    ],
)
def test_automatic_degree_refuses_collinear_linear_terms(x, covariates, message, estimator):
    with pytest.raises(pls.DataError, match=message):
        pls.fit(x, 50 * VALUES[1] + VALUES[0], covariates=covariates, **estimator)


@pytest.mark.parametrize("estimator", [{}, {"errors": "hc1"}, {"loss": "huber"}])
def test_automatic_degree_fails_only_the_collinear_group(frame, estimator):
    frame = frame.with_columns(b=pl.col("b") * (pl.col("device") != 1))
    fit = pls.fit(["t", "b"], "y", data=frame, by="device", max_degree=3, **SEASONAL, **estimator)
    assert fit.status.tolist() == ["ok", "collinear terms", "ok"]
    assert fit.degree.tolist() == [2, -1, 2]
    assert np.isnan(fit.coef[1]).all()


def test_automatic_degree_is_zero_for_a_constant_x():
    fit = pls.fit(np.ones(60), VALUES[0], covariates={"z": VALUES[1]})
    assert_allclose(fit.coef, np.polyfit(VALUES[1], VALUES[0], 1)[::-1])


def test_too_many_levels_are_refused_by_name():
    labels = np.arange(600).astype(str)
    with pytest.raises(pls.DataError, match="covariate 'serial' has at least 600 levels"):
        pls.fit(np.arange(600), np.zeros(600), 1, covariates={"serial": labels})


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("roots", ()), ("extrema", ()), ("integral", (0, 1)), ("to_numpy", ()), ("inverse", (1,))],
)
def test_calculus_of_one_polynomial_is_refused_for_other_models(method, arguments):
    with pytest.raises(ValueError, match=f"{method} needs a polynomial alone.*a period"):
        getattr(pls.fit(MONTHS, VALUES[0], 1, period=1), method)(*arguments)
    with pytest.raises(ValueError, match=f"{method} needs one variable"):
        getattr(pls.fit(VALUES[1:].T, VALUES[0], 1, period=1), method)(*arguments)


@pytest.fixture(scope="module")
def published(reference_data):
    return json.loads((reference_data / "models" / "published.json").read_text())


def test_longley_matches_certified_values(reference_data, published):
    names = ["GNPDEFL", "GNP", "UNEMP", "ARMED", "POP", "YEAR"]
    fit = pls.fit(names, "TOTEMP", 1, data=reference_data / "models" / "longley.csv")
    for name in ("coef", "stderr", "sigma", "r2", "ssr"):
        assert_allclose(getattr(fit, name), published["longley.csv"][name], rtol=1e-14)


def test_chemical_reaction_matches_published_surface(reference_data, published):
    rows = pl.read_csv(reference_data / "models" / "chemreact.csv").cast({"block": pl.String})
    coding = {"origin": {"time": 85, "temp": 175}, "unit": 5}
    fit = pls.fit(["time", "temp"], "yield", 2, data=rows, covariates="block", **coding)
    expected, order = published["chemreact.csv"], [0, 6, 1, 2, 4, 3, 5]
    assert_allclose(fit.coef[order], expected["coef"], atol=5e-7)
    assert_allclose(fit.stderr[order], expected["stderr"], atol=5e-7)
    assert_allclose(fit.extrema(), expected["stationary_point"], atol=5e-5)


def test_enso_matches_certified_values(reference_data):
    lines = (reference_data / "models" / "ENSO.dat").read_text().splitlines()
    b = {int(line.split()[0][1]): float(line.split()[4]) for line in lines[40:49]}
    y, x = np.loadtxt(lines[60:]).T
    fit = pls.fit(x, y, 0, period=[12, b[4], b[7]])
    # The periods are certified to 11 digits, and their rounding moves the other values.
    assert_allclose(fit.coef, [b[k] for k in (1, 3, 2, 6, 5, 9, 8)], atol=2e-9)
    assert_allclose(fit.ssr, 788.53978668, rtol=1e-11)


def test_part_whose_category_is_always_missing_adds_no_rows(frame):
    options = {"covariates": ["site", "z", "flag"]}
    rows = frame.with_columns(flag=pl.col("b") > 9)
    blank = pls.moments(
        "t", "y", 1, data=rows.with_columns(site=pl.lit(None, pl.String)), **options
    )
    assert (blank.n, blank.n_dropped) == (0, ROW_COUNT)
    whole = pls.moments("t", "y", 1, data=rows, **options)
    assert_array_equal((blank + whole).fit().coef, whole.fit().coef)
    with pytest.raises(pls.DataError, match="no rows to fit"):
        blank.fit()
