"""Detection limits, against published values, closed forms, a reference solver and simulation."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import polylsq as pls

X = np.repeat([0.0, 1, 2, 4, 6, 8, 10], 2)
NOISE = np.random.default_rng(0).normal(size=len(X))
Y = 5 + 3 * X + 0.4 * NOISE


def get_limits(result):
    return np.array([result.critical_value, result.detection_limit, result.quantification_limit])


def solve_reference(build_design, x, y, alpha=0.05, beta=0.05, k=3, replicates=1, upper=5):
    """The three definitions, by dense least squares and Brent's method below `upper`."""
    design = np.array([build_design(value) for value in x])
    coef, (ssr,), *_ = np.linalg.lstsq(design, y)
    dof, inverse = len(x) - len(coef), np.linalg.inv(design.T @ design)
    compute_quantile = partial(stats.t.isf, df=dof)

    def compute_stderr(at):
        return np.sqrt(ssr / dof * (1 / replicates + build_design(at) @ inverse @ build_design(at)))

    def compute_signal(at):
        return abs((build_design(at) - build_design(0)) @ coef)

    def compute_slope(at):
        return (compute_signal(at + 1e-5) - compute_signal(at - 1e-5)) / 2e-5

    threshold = compute_quantile(alpha) * compute_stderr(0)
    equations = (
        lambda at: compute_signal(at) - threshold,
        lambda at: compute_signal(at) - compute_quantile(beta) * compute_stderr(at) - threshold,
        lambda at: at * compute_slope(at) - k * compute_quantile(alpha / 2) * compute_stderr(at),
    )
    return [optimize.brentq(equation, 1e-4, upper, xtol=1e-14) for equation in equations]


def test_din_32645(reference_data):
    directory = reference_data / "models"
    expected = json.loads((directory / "published.json").read_text())["din32645.csv"]
    fit = pls.fit("x", "y", 1, data=directory / "din32645.csv")
    strict, default = fit.compute_detection_limits(alpha=0.01), fit.compute_detection_limits()
    assert round(strict.critical_value, 7) == expected["critical_value_alpha_0.01"]
    assert round(strict.quantification_limit, 3) == expected["quantification_limit_alpha_0.01_k_3"]
    # The published value is within its optimiser's tolerance of the root, which is 0.0865629.
    published = expected["detection_limit_alpha_0.05_beta_0.05"]
    assert default.detection_limit == pytest.approx(published, rel=1e-4)
    assert round(default.detection_limit, 7) == 0.0865629
    half_width = stats.t.isf(0.005, fit.dof) * fit.inverse(3500, level=0.99).stderr
    assert round(half_width, 5) == expected["half_width_of_x_at_y_3500_alpha_0.01"]


@pytest.mark.parametrize("sigma", [None, 0.4])
@pytest.mark.parametrize("replicates", [1, 4])
@pytest.mark.parametrize("sign", [1, -1])
def test_line_matches_closed_forms(sigma, replicates, sign):
    line, mean, sxx = stats.linregress(X, Y), X.mean(), len(X) * X.var()
    distribution = stats.norm if sigma else stats.t(len(X) - 2)
    scale = (sigma or line.stderr * np.sqrt(sxx)) / line.slope
    base = 1 / replicates + 1 / len(X)

    def solve_quadratic(offset, factor):
        """The root of x = offset + factor·scale·sqrt(base + (x - mean)² / sxx)."""
        g = (factor * scale) ** 2 / sxx
        return max(
            np.roots([1 - g, 2 * (g * mean - offset), offset**2 - g * (base * sxx + mean**2)])
        )

    critical = distribution.isf(0.02) * scale * np.sqrt(base + mean**2 / sxx)
    detection = solve_quadratic(critical, distribution.isf(0.1))
    quantification = solve_quadratic(0, 5 * distribution.isf(0.01))
    result = pls.fit(X, sign * Y, 1, sigma=sigma).compute_detection_limits(0.02, 0.1, 5, replicates)
    assert_allclose(get_limits(result), [critical, detection, quantification], rtol=1e-10)
    assert result.status == "ok"


def test_detection_limit_equals_critical_value_at_beta_one_half():
    result = pls.fit(X, Y, 1).compute_detection_limits(beta=0.5)
    assert result.detection_limit == pytest.approx(result.critical_value, rel=1e-13)


@pytest.mark.parametrize(
    ("options", "build_design"),
    [
        ({"degree": 2}, lambda x: x ** np.arange(3.0)),
        ({"degree": 3, "unit": 100, "origin": 4}, lambda x: x ** np.arange(4.0)),
        ({"degree": 2, "through": [(0, 0)]}, lambda x: x ** np.array([1.0, 2])),
        ({"powers": [0, 2]}, lambda x: x ** np.array([0.0, 2])),
        ({"degree": 1, "knots": [1.5]}, lambda x: np.array([1, x, max(x - 1.5, 0)])),
        ({"degree": 2, "monotonic": "increasing"}, lambda x: x ** np.arange(3.0)),
    ],
)
def test_curves_match_reference(options, build_design):
    y = np.array([3 * build_design(x).sum() for x in X]) + 0.4 * NOISE
    result = pls.fit(X, y, **options).compute_detection_limits(replicates=2)
    expected = solve_reference(build_design, X, y, replicates=2)
    assert_allclose(get_limits(result), expected, rtol=1e-8)


@pytest.mark.parametrize("factor", [1e-100, 1e-9, 1e12])
def test_limits_scale_with_x(factor):
    expected = get_limits(pls.fit(X, Y, 2).compute_detection_limits())
    result = pls.fit(X * factor, Y, 2).compute_detection_limits()
    assert_allclose(get_limits(result), expected * factor, rtol=1e-10)


def test_curve_that_turns_inside_the_range_uses_the_branch_of_the_blank():
    y = 20 * X - 3 * X**2 + 0.4 * NOISE  # it ends below the blank
    result = pls.fit(X, y, 2).compute_detection_limits()
    expected = solve_reference(lambda at: at ** np.arange(3.0), X, y, upper=1)
    assert_allclose(get_limits(result), expected, rtol=1e-8)


def test_quantification_limit_is_not_below_the_critical_value():
    y = 30 * np.maximum(X - 3, 0) + 0.4 * NOISE  # the slope is steep where the signal is still 0
    result = pls.fit(X, y, 1, knots=[3]).compute_detection_limits()
    assert 3 < result.critical_value == result.quantification_limit < result.detection_limit < 3.1


@pytest.mark.parametrize(("degree", "slope", "replicates"), [(1, 3, 1), (2, -3, 3)])
def test_simulated_error_rates(degree, slope, replicates):
    rng, count, alpha, beta = np.random.default_rng(1), 10_000, 0.05, 0.1

    def compute_response(x):
        return 5 + slope * x + 0.05 * (degree - 1) * x**2

    y = compute_response(X)[:, None] + rng.normal(0, 0.4, (len(X), count))
    fit = pls.fit(X, y, degree)
    result = fit.compute_detection_limits(alpha, beta, replicates=replicates)
    thresholds = np.polynomial.polynomial.polyval(result.critical_value, fit.coef.T, tensor=False)

    def compute_detection_rate(x):
        readings = compute_response(x) + rng.normal(0, 0.4 / np.sqrt(replicates), count)
        return np.mean(slope * (readings - thresholds) > 0)

    # The tolerances are four binomial standard errors.
    assert compute_detection_rate(0) == pytest.approx(alpha, abs=0.009)
    assert 1 - compute_detection_rate(result.detection_limit) == pytest.approx(beta, abs=0.012)


def test_batch_reports_each_failure_alone():
    noise = NOISE - np.polyval(np.polyfit(X, NOISE, 1), X)
    two_rows = np.where(np.isin(np.arange(len(X)), [0, 5]), Y, np.nan)
    columns = {
        "ok": Y,
        "no quantification limit": 0.36 * X + noise,
        "no detection or quantification limit; above the calibrated range": 0.05 * X + noise,
        "above the calibrated range": 0.47 * X + noise,
        "no degrees of freedom": two_rows,
        "no variance for a blank": 2 * X,
        "too few points": np.full(len(X), np.nan),
    }
    result = pls.fit(X, np.array(list(columns.values())).T, 1).compute_detection_limits()
    assert result.status.tolist() == list(columns)
    assert np.isfinite(get_limits(result)).sum(axis=0).tolist() == [3, 2, 1, 3, 0, 0, 0]
    expected = get_limits(pls.fit(X, Y, 1).compute_detection_limits())
    assert_allclose(get_limits(result)[:, 0], expected, rtol=1e-12)
    assert "in 1 of 7 series (series 1), no quantification limit exists" in repr(result)
    assert result.to_dict()["detection_limit"][2] is None


def test_absent_limit_of_one_fit_is_nan_with_a_warning():
    result = pls.fit(X, NOISE, 1).compute_detection_limits(0.01, 0.01)
    assert np.isnan(result.detection_limit)
    assert repr(result).startswith("WARNING: no detection or quantification limit exists")
    assert pls.fit(X, NOISE, 0).compute_detection_limits().status == "flat curve"


def test_turning_point_between_blank_and_standards_gives_no_limits():
    result = pls.fit(X + 5, (X + 2) ** 2 + 0.1 * NOISE, 2).compute_detection_limits()
    assert result.status == "turning point below the calibrated range"
    assert np.isnan(get_limits(result)).all()


def test_groups_have_a_table_in_the_library_of_the_data():
    frame = pd.DataFrame({"x": [*X, *X], "y": [*Y, *(Y + X)], "run": np.repeat(["<a>", "b"], 14)})
    result = pls.fit("x", "y", 1, data=frame, by="run").compute_detection_limits()
    table = result.table().set_index("run")
    expected = get_limits(pls.fit(X, Y + X, 1).compute_detection_limits())
    assert_allclose(table.loc["b"].iloc[:3].astype(float), expected, rtol=1e-12)
    assert result.to_dict()["keys"] == {"run": ["<a>", "b"]}
    assert "&lt;a&gt;" in result._repr_html_()


def test_printed_form():
    assert repr(pls.fit(X, Y, 1).compute_detection_limits()) == (
        "Limits of x (alpha = 0.05, beta = 0.05, k = 3, replicates = 1)\n\n"
        "limit                       x\n"
        "critical value         0.2159\n"
        "detection limit        0.4298\n"
        "quantification limit   0.7791"
    )


@pytest.mark.parametrize(
    "options",
    [{"weights": "1/x"}, {"weights": "1/y^2"}, {"weights": X + 1}, {"sigma": X + 1}],
)
def test_weights_without_blank_variance_are_refused(options):
    with pytest.raises(pls.UndefinedLimitsError, match='weights="auto"'):
        pls.fit(X + 1, Y, 1, **options).compute_detection_limits()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X.astype("M8[D]"), {}, "holds dates"),
        (X + 1, {"x_transform": "log"}, "x_transform='log'"),
        (X + 1, {"x_transform": "reciprocal"}, "x_transform='reciprocal'"),
        (X, {"covariates": {"age": NOISE**2}}, r"the inputs \['x', 'age'\]"),
        (X, {"period": 7}, "a period"),
        (-X, {}, "no standard has x > 0"),
    ],
)
def test_fit_without_a_blank_is_refused(x, options, message):
    with pytest.raises(pls.UndefinedLimitsError, match=message):
        pls.fit(x, Y, 1, **options).compute_detection_limits()


@pytest.mark.parametrize(
    ("name", "value"),
    [("alpha", 0), ("alpha", 0.95), ("alpha", "a"), ("beta", 0.6), ("k", 0.33), ("replicates", 0)],
)
def test_invalid_option_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} must be .*{value}"):
        pls.fit(X, Y, 1).compute_detection_limits(**{name: value})


@pytest.mark.parametrize(
    ("name", "invert"), [("log", np.exp), ("reciprocal", np.reciprocal), ("sqrt", np.square)]
)
def test_transform_of_y_gives_the_limits_of_the_transformed_response(name, invert):
    result = pls.fit(X, invert(Y), 1, y_transform=name).compute_detection_limits()
    expected = solve_reference(lambda x: np.array([1, x]), X, Y)
    assert_allclose(get_limits(result), expected, rtol=1e-8)


def test_square_root_of_x_gives_limits_in_x():
    result = pls.fit(X**2, Y, 1, x_transform="sqrt").compute_detection_limits()
    # The relative error of x is twice that of its square root.
    expected = solve_reference(lambda x: np.array([1, x]), X, Y, k=6)
    assert_allclose(get_limits(result), np.square(expected), rtol=1e-8)


def assert_definitions_hold(fit):
    """Check the limits of an increasing curve against its bands and its inverse."""
    result = fit.compute_detection_limits()
    threshold = fit.predict(0, band="prediction", level=0.9).high
    assert fit(result.critical_value) == pytest.approx(threshold, rel=1e-10)
    low = fit.predict(result.detection_limit, band="prediction", level=0.9).low
    assert low == pytest.approx(threshold, rel=1e-10)
    return result


def test_one_sigma_is_converted_by_a_transform_of_y():
    fit = pls.fit(X, np.exp(2 + X / 3) + 0.4 * NOISE, 1, sigma=0.4, y_transform="log")
    limit = assert_definitions_hold(fit).quantification_limit
    assert 3 * stats.norm.isf(0.025) * fit.inverse(fit(limit)).stderr == pytest.approx(limit)


@pytest.mark.parametrize("options", [{"weights": "auto"}, {"errors": "auto"}])
def test_variance_function_gives_the_noise_of_a_blank(options):
    x = np.repeat([0.0, 1, 2, 5, 10, 20, 50, 100], 20)
    y = 2 * x + np.random.default_rng(2).normal(0, np.hypot(0.3, 0.1 * x))
    result = assert_definitions_hold(pls.fit(x, y, 1, **options))
    assert result.critical_value < pls.fit(x, y, 1).compute_detection_limits().critical_value / 2


def test_simulated_error_rates_with_automatic_weights():
    rng, count = np.random.default_rng(1), 3000

    def draw_response(x, shape=None):
        return 1 + 2 * x + rng.normal(0, np.hypot(0.3, 0.1 * x), shape)

    x = np.repeat([0.0, 1, 2, 5, 10, 20, 50, 100], 6)
    fit = pls.fit(x, draw_response(x[:, None], (len(x), count)), 1, weights="auto")
    result = fit.compute_detection_limits()
    thresholds = fit.coef[:, 0] + fit.coef[:, 1] * result.critical_value
    # The tolerance is four binomial standard errors.
    assert np.mean(draw_response(0, count) > thresholds) == pytest.approx(0.05, abs=0.016)
    missed = draw_response(result.detection_limit) < thresholds
    assert np.mean(missed) == pytest.approx(0.05, abs=0.016)


@pytest.mark.parametrize("name", ["rl95_cadmium.csv", "rl95_toluene.csv"])
def test_automatic_weights_follow_the_scatter_of_the_lowest_standards(reference_data, name):
    x, y = pd.read_csv(reference_data / "models" / name).to_numpy().T
    fit = pls.fit(x, y, 1, weights="auto")
    result = assert_definitions_hold(fit)
    # t·sqrt(1 + 1/4) is 1.9 for a known variance, and equal weights give a ratio of 6 or more.
    assert 1.5 < result.critical_value * fit.coef[1] / y[x == x.min()].std(ddof=1) < 3


def test_errors_in_x_give_limits_for_a_sample_with_an_exact_x():
    assert_definitions_hold(pls.fit(X, Y, 2, sigma=0.4, sigma_x=0.1))
