"""The rules "1/y", "1/y^2" and "auto" of `weights`."""

import json

import dask.array as da
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from scipy.signal import lfilter

import polylsq as pls
from polylsq._regression.residuals import mark_exact_fits

X = np.repeat([0.0, 1, 3, 10, 20, 40, 70, 100], 4)
SIGMA = np.hypot(0.1, 0.05 * X)
TABLE = 5 + 2 * X[:, None] + SIGMA[:, None] * np.random.default_rng(0).normal(size=(len(X), 3))
Y = TABLE[:, 0]
RULES = "1/y", "1/y^2", "auto"
Y_RULES = pytest.mark.parametrize(("rule", "power"), [("1/y", 1), ("1/y^2", 2)])


def compute_variances(fitted, x):
    s0, s1, p = fitted.variance_function.values()
    return s0**2 + s1**2 * np.abs(x) ** p


@Y_RULES
def test_y_rule_matches_weighted_least_squares(rule, power):
    fitted = pls.fit(X, Y, 1, weights=rule)
    coef, cov = np.polyfit(X, Y, 1, w=Y ** (-power / 2), cov=True)
    assert_allclose(fitted.coef, coef[::-1], rtol=1e-11)
    terms, value = np.array([50, 1]), np.polyval(coef, 50)
    variance = terms @ cov @ terms + fitted.sigma**2 * value**power
    band = fitted.predict(50, band="prediction")
    assert_allclose(band.high, value + stats.t.ppf(0.975, len(X) - 2) * variance**0.5, rtol=1e-10)


@Y_RULES
@pytest.mark.parametrize(
    "options",
    [{"degree": 2, "loss": "huber"}, {"degree": 1, "knots": [15]}, {"degree": 1, "knot_count": 1},
     {"covariates": {"c": np.arange(len(X)) % 3}}, {"by": np.arange(len(X)) % 2}, {}],
)  # fmt: skip
def test_y_rule_equals_weights_per_point(rule, power, options):
    fitted, expected = (pls.fit(X, Y, weights=w, **options) for w in (rule, Y**-power))
    assert_allclose([fitted.coef, fitted.stderr], [expected.coef, expected.stderr], rtol=1e-6)


@Y_RULES
def test_y_rule_merges_and_runs_on_dask(rule, power):
    expected = pls.fit(X, Y, 1, weights=Y**-power).stderr
    first, second = (pls.moments(X[i::2], Y[i::2], 1, weights=rule) for i in (0, 1))
    assert_allclose((first + second).fit().stderr, expected, rtol=1e-10)
    assert_allclose(pls.fit(X, da.from_array(Y, 7), 1, weights=rule).stderr, expected, rtol=1e-10)


@pytest.mark.parametrize("rule", RULES[:2])
def test_y_rule_needs_positive_y(rule):
    with pytest.raises(pls.DataError, match=r"row 2: y is -1, .*weights='auto'"):
        pls.fit([1, 2, 3, 4], [1, 2, -1, 4], 1, weights=rule)
    fitted = pls.fit(X, Y, 1, weights=rule)
    for estimate in (fitted.predict([-9, 1], band="prediction"), fitted.inverse([-1, 7])):
        assert list(estimate.status) == ["no weight for y <= 0", "ok"]
        assert np.isnan(estimate.low).tolist() == [True, False]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("options", [{}, {"knots": [15]}])
def test_inverse_limits_lie_on_the_prediction_band(rule, options):
    fitted, readings = pls.fit(X, Y, 1, weights=rule, **options), np.array([6.0, 150])
    interval = fitted.inverse(readings)
    assert_allclose(fitted.predict(interval.low, band="prediction").high, readings, rtol=1e-9)
    assert_allclose(fitted.predict(interval.high, band="prediction").low, readings, rtol=1e-9)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("options", [{}, {"degree": 1, "knots": [15], "monotonic": "increasing"}])
def test_saved_fit_needs_no_argument(rule, options):
    fitted = pls.fit(X, Y, weights=rule, **options)
    fitted.save("run.polylsq")
    loaded = pls.load("run.polylsq")
    assert loaded.to_dict() == fitted.to_dict()
    assert_array_equal(loaded.inverse([6, 150]).low, fitted.inverse([6, 150]).low)
    assert_allclose(loaded.diagnose(X, Y).leverage.sum(), len(X) - fitted.dof)
    assert loaded.plot(X, Y, band="prediction") is not None


@pytest.mark.parametrize("rule", RULES)
def test_command_line(rule, run_cli):
    pl.DataFrame({"x": X, "y": Y}).write_csv("run.csv")
    expected = pls.fit(X, Y, 1, weights=rule)
    output = run_cli(f"fit run.csv -d 1 --weights {rule} --json --save run.polylsq").stdout
    assert_allclose(json.loads(output)["stderr"], expected.stderr, rtol=1e-9)
    assert json.loads(output).get("variance_function") == pytest.approx(expected.variance_function)
    assert "95% prediction" in run_cli("predict run.polylsq --at 5 --band prediction").stdout


@pytest.mark.parametrize("rule", RULES)
def test_functions_without_the_rule_refuse_it(rule):
    for function in (pls.smooth, pls.track):
        with pytest.raises(ValueError, match="applies to fit, not to smoothing or tracking"):
            function(np.arange(len(Y)), Y, 1, weights=rule)
    with pytest.raises(ValueError, match="not to weighting"):
        pls.weighting(X, 1, 5, weights=rule)


@pytest.mark.parametrize("name", ["1/x2", "1/Y**2", "Auto"])
def test_misspelt_rule_lists_the_rules(name):
    (frame := pl.DataFrame({"x": X, "y": Y})).write_csv("run.csv")
    for inputs in ({"x": X, "y": Y}, {"data": frame}, {"data": "run.csv"}):
        with pytest.raises(ValueError, match=r"'1/x', '1/x\^2', '1/y', '1/y\^2', 'auto'"):
            pls.fit(degree=1, weights=name, **inputs)


@pytest.mark.parametrize("name", RULES)
def test_column_with_the_name_of_a_rule_stays_a_column(name):
    (frame := pl.DataFrame({"x": X, "y": Y, name: 1 + X})).write_csv("run.csv")
    for data in (frame, "run.csv"):
        fitted = pls.fit("x", "y", 1, data=data, weights=name)
        assert_allclose(fitted.coef, np.polyfit(X, Y, 1, w=np.sqrt(1 + X))[::-1], rtol=1e-10)
        assert_allclose(fitted.diagnose(data=data).leverage.sum(), 2)


@pytest.mark.parametrize(
    "options",
    [{"degree": 2}, {"powers": [0, 1, 3]}, {"degree": 1, "through": (0, 5)},
     {"degree": 1, "knots": [15]}, {"degree": 1, "covariates": {"c": np.arange(len(X)) % 3}},
     {"degree": 1, "errors": "hc3"}, {"degree": 1, "x_range": (0, 80), "missing_values": [1]}],
)  # fmt: skip
def test_auto_is_weighted_least_squares_with_the_reported_function(options):
    fitted = pls.fit(X, Y, weights="auto", **options)
    expected = pls.fit(X, Y, weights=1 / compute_variances(fitted, X), **options)
    assert fitted.n == expected.n
    assert_allclose(fitted.coef, expected.coef, rtol=1e-8)
    assert_allclose(expected.sigma, 1, rtol=1e-8)


def test_auto_applies_to_transformed_values():
    fitted = pls.fit(X**2, np.exp(Y), 1, weights="auto", x_transform="sqrt", y_transform="log")
    expected = pls.fit(X, Y, 1, weights="auto")
    assert fitted.variance_function == pytest.approx(expected.variance_function)
    assert_allclose(fitted.inverse(np.exp(50)).high, expected.inverse(50).high ** 2, rtol=1e-7)
    assert_allclose(fitted.diagnose(X**2, np.exp(Y)).leverage, expected.diagnose(X, Y).leverage)


@pytest.mark.parametrize("power", [1, 2, 3])
def test_auto_recovers_the_variance_function(power):
    rng = np.random.default_rng(power)
    x = rng.uniform(-1, 1, 20_000) ** 3 * 100
    variances = 0.25 + 0.01 * np.abs(x) ** power
    fitted = pls.fit(x, x + x**2 / 50 + rng.normal(0, np.sqrt(variances)), weights="auto")
    assert fitted.degree == 2
    assert_allclose(compute_variances(fitted, x), variances, rtol=0.1)


@pytest.mark.parametrize("degree", [1, "auto"])
def test_auto_fits_each_series_alone(degree):
    expected = [pls.fit(X, y, degree, weights="auto").inverse(50).low for y in TABLE.T]
    keys = np.tile([0, 1, 2], len(X))
    for fits in (
        pls.fit(X, TABLE, degree, weights="auto"),
        pls.fit(X, da.from_array(TABLE, (-1, 2)), degree, weights="auto"),
        pls.fit(X.repeat(3), TABLE.ravel(), degree, by=keys, weights="auto"),
    ):
        assert_allclose(fits.inverse(50).low, expected, rtol=1e-8)
        assert_allclose(fits[2].inverse(50).low, expected[2], rtol=1e-8)
        assert_array_equal(fits.to_polars()["s1"], fits.variance_function["s1"])


def test_auto_finds_a_knot():
    fitted = pls.fit(X, Y - np.maximum(X - 15, 0), knot_count=1, weights="auto")
    assert abs(fitted.knots[0] - 15) < 2
    assert 0.05 < fitted.variance_function["s0"] < 0.2


def test_auto_with_too_few_points_fails_that_series():
    with pytest.raises(pls.DataError, match=r"needs 3 more points .* found 4 points"):
        pls.fit(X[::8], Y[::8], 1, weights="auto")
    table = TABLE.copy()
    table[np.arange(len(X)) % 8 > 0, 1], table[3, 2] = np.nan, np.inf
    pls.fit(X, table, 1, weights="auto").save("run.polylsq")
    fits = pls.load("run.polylsq")
    assert list(fits.status) == ["ok", "too few points for automatic weights", "bad value"]
    assert np.isnan(fits.inverse(50).low).tolist() == [False, True, True]


def test_auto_accepts_exact_data_and_equal_blanks():
    assert_allclose(pls.fit(X, 1 + 2 * X, 1, weights="auto").coef, [1, 2])
    y = np.where(X == 0, 5, Y)
    fitted, single = pls.fit(X, y, 1, weights="auto"), pls.fit(X[3:], y[3:], 1, weights="auto")
    assert_allclose(fitted.inverse(5).stderr, single.inverse(5).stderr, rtol=0.05)


def test_auto_refuses_what_it_cannot_estimate():
    with pytest.raises(ValueError, match="weights='auto' depends on every row"):
        pls.moments(X, Y, 1, weights="auto")
    with pytest.raises(ValueError, match="excludes loss='huber'"):
        pls.fit(X, Y, 1, weights="auto", loss="huber")
    with pytest.raises(ValueError, match="not weights='auto'"):
        pls.fit(X, Y, 1, weights="auto", fractions=0.5)
    with pytest.raises(ValueError, match="needs plain numbers as x"):
        pls.fit(X.astype("M8[D]"), Y, 1, weights="auto")


@pytest.mark.parametrize("ratio", [0, 10, 30])
def test_auto_inverse_intervals_cover_at_both_ends(ratio):
    x, ends = np.linspace(0, 1, 6).repeat(6), np.array([0.0, 1.0])
    sigma, end_sigma = (np.hypot(1, ratio * at) / 1000 for at in (x, ends))
    noise = np.random.default_rng(ratio).normal(size=(len(x), 300))
    fits = pls.fit(x, x[:, None] + sigma[:, None] * noise, 1, weights="auto")
    deviates = special.ndtri((np.arange(60)[:, None] + 0.5) / 60)
    interval = fits.inverse(ends + end_sigma * deviates)
    coverage = ((interval.low <= ends) & (ends <= interval.high)).mean(axis=(0, 1))
    assert ((coverage >= 0.92) & (coverage <= 0.98)).all()


@pytest.mark.parametrize("name", ["cadmium", "toluene"])
def test_auto_follows_the_replicates_of_real_standards(name, reference_data):
    x, y = pl.read_csv(reference_data / "models" / f"rl95_{name}.csv").to_numpy().T
    fitted = pls.fit(x, y, 1, weights="auto")
    ratios = y.reshape(-1, 4).var(axis=1, ddof=1) / compute_variances(fitted, x[::4])
    low, high = stats.chi2.ppf([0.025, 0.975], 3) / 3
    assert ((low < ratios) & (ratios < high)).all()
    assert "s0^2 + s1^2*|x|^p, with s0" in str(fitted)
    assert 'weights="auto"' in str(pls.fit(x, y, 1).diagnose(x, y).findings)


def test_automatic_weights_resolve_blanks_below_the_rounding_of_float32():
    x = np.repeat([0, 1, 1e2, 1e4, 1e6, 1e7], 4).astype(np.float32)
    y = (x + np.random.default_rng(0).normal(0, np.hypot(0.01, 0.02 * x))).astype(np.float32)
    actual, expected = (
        pls.fit(x.astype(dtype), y.astype(dtype), 1, weights="auto") for dtype in ("f4", "f8")
    )
    assert expected.stderr[0] < 0.1
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-6)


WIDE_X = np.geomspace(1, 1e7, 120).astype(np.float32)


@pytest.mark.parametrize("weights", ["1/x^2", "1/y^2", WIDE_X.astype(float) ** -2])
@pytest.mark.parametrize(
    "options", [{}, {"degree": 1, "errors": "auto"}, {"knots": [3e6]}, {"knot_count": "auto"}]
)
def test_weighted_float32_noise_is_not_rounding_error(weights, options):
    noise = lfilter([1], [1, -0.7], np.random.default_rng(0).normal(0, 0.02, len(WIDE_X)))
    y = (WIDE_X * (1 + noise)).astype(np.float32)
    actual, expected = (
        pls.fit(WIDE_X.astype(dtype), y.astype(dtype), weights=weights, **options)
        for dtype in ("f4", "f8")
    )
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"knots": [3e6]}])
@pytest.mark.parametrize("offset", [0, 1e8])
def test_rounding_error_follows_the_weighted_rms(options, offset):
    y, weights = (offset - 3 * WIDE_X).astype(np.float32), WIDE_X.astype(float) ** -2
    equations = pls.fit(WIDE_X, y, 1, weights=weights, **options)._solution.equations
    x_ratio, y_ratio = (
        np.sqrt(np.average(values.astype(float) ** 2, weights=weights)) / abs(values).max()
        for values in (WIDE_X, y)
    )
    actual = np.ravel(equations.compute_relative_rms())
    assert_allclose(actual[0], x_ratio, atol=2e-8)
    assert_allclose(actual[1], 1 if offset else y_ratio, rtol=1e-6)


def test_robust_diagnosis_finds_an_outlier_below_the_rounding_of_the_largest_y():
    y = (WIDE_X * np.random.default_rng(0).normal(1, 0.02, len(WIDE_X))).astype(np.float32)
    y[3] *= 1.3
    diagnosis = pls.fit(WIDE_X, y, 1, weights="1/x^2", loss="huber").diagnose(WIDE_X, y)
    assert np.flatnonzero(diagnosis.outliers).tolist() == [3]


def test_weighted_float32_line_is_exact():
    x = WIDE_X
    y = (np.pi * x.astype(float)).astype(np.float32)
    fitted = pls.fit(x, y, 1, weights="1/x^2")
    assert mark_exact_fits(fitted._solution, (x, y)).all()
    assert not fitted.diagnose(x, y).outliers.any()


def test_weighted_float32_knot_is_found_below_the_rounding_of_the_largest_y():
    noise = np.random.default_rng(0).normal(0, 0.02, len(WIDE_X))
    y = (WIDE_X * (1 + noise) + 0.5 * np.maximum(WIDE_X - 10, 0)).astype(np.float32)
    assert_allclose(pls.fit(WIDE_X, y, weights="1/x^2", knot_count="auto").knots, [10], rtol=0.1)
