"""Exported transforms, inverses and residual errors, against references in extended precision."""

import itertools
import re

import numpy as np
import pytest
from exported import (
    FUSED_FLAGS,
    UNFUSED_FLAGS,
    join_excel_comments,
    parse_stated_error,
    parse_stated_range,
    run_c,
    run_excel,
    run_python,
)
from numpy.testing import assert_allclose

import polylsq as pls

TRANSFORMS = {
    None: (lambda v: v, lambda t: t),
    "log": (np.log, np.exp),
    "log10": (np.log10, lambda t: 10**t),
    "reciprocal": (lambda v: 1 / v, lambda t: 1 / t),
    "sqrt": (np.sqrt, lambda t: np.maximum(t, 0) ** 2),
}
X = np.linspace(1, 9, 41)
NOISE = np.random.default_rng(5).normal(size=X.size)
Y = 2 + X + 0.1 * X**2 + 0.02 * NOISE
TARGETS = [*itertools.product(["c", "python"], ["float32", "float64"]), ("excel", None)]


def build_reference(fit, x_transform=None, y_transform=None, knots=()):
    """The curve from its `coef`, in long double. The curves here are well conditioned."""
    apply, invert = TRANSFORMS[x_transform][0], TRANSFORMS[y_transform][1]
    coef = np.atleast_2d(fit.coef).astype(np.longdouble)

    def evaluate(x):
        t = apply(np.asarray(x, np.longdouble))
        rows = coef[
            np.searchsorted(np.sort(apply(np.array(knots, float))), t.astype(float), "right")
        ]
        return invert(np.polynomial.polynomial.polyval(t, rows.T, tensor=False))

    return evaluate


def solve_by_bisection(function, y, low, high):
    sign = np.sign(np.diff(function(np.array([low, high]))))
    low, high = (np.full(len(y), end, np.longdouble) for end in (low, high))
    for _ in range(70):
        middle = (low + high) / 2
        is_below = sign * function(middle) < sign * y
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return low


def run_all(language, texts, points, directory):
    """Pairs of an index and the values of its text. C runs with and without FMA."""
    if language == "c":
        runs = (run_c(texts, points, directory, flags) for flags in (UNFUSED_FLAGS, FUSED_FLAGS))
        return [pair for values in runs for pair in enumerate(values)]
    runner = run_python if language == "python" else run_excel
    return list(enumerate(map(runner, texts, points, strict=True)))


def list_transformed_fits():
    pairs = [("log", "reciprocal"), ("log10", "log10"), ("reciprocal", "log"), ("sqrt", "sqrt")]
    pairs += [("log", None), (None, "log")]
    models = [{"degree": 1}, {"degree": 2}, {"degree": 3}, {"degree": 2, "knots": [3, 6]}]
    for (x_transform, y_transform), model in itertools.product(pairs, models):
        fit = pls.fit(X, Y + 20, **model, x_transform=x_transform, y_transform=y_transform)
        yield fit, build_reference(fit, x_transform, y_transform, model.get("knots", ()))


@pytest.mark.parametrize(("language", "dtype"), TARGETS)
def test_transformed_curve_is_within_stated_error(language, dtype, tmp_path):
    cases, x = list(list_transformed_fits()), np.linspace(1, 9, 203)
    texts = [fit.export(language, f"f{k}", dtype=dtype) for k, (fit, _) in enumerate(cases)]
    for index, values in run_all(language, texts, [x] * len(texts), tmp_path):
        stated, expected = parse_stated_error(texts[index]), cases[index][1](x)
        assert np.abs(values - expected).max() <= stated, texts[index]
        assert stated < (1e-4 if dtype == "float32" else 1e-11) * expected.max()
        assert parse_stated_range(texts[index]) == [1, 9]


@pytest.mark.parametrize(("language", "dtype"), TARGETS)
def test_inverse_is_within_stated_error(language, dtype, tmp_path):
    fits = [pls.fit(X, sign * Y, degree) for sign in (1, -1) for degree in (1, 2, 3, 5)]
    fits += [pls.fit(X, Y, 1, knots=[4]), pls.fit(X, -Y, 3, knots=[3, 6])]
    fits += [pls.fit(X, X + 1e-12 * X**2, 2)]  # the textbook root cancels
    cases = [
        (fit, build_reference(fit, knots=[] if fit.knots is None else fit.knots)) for fit in fits
    ]
    cases += list(list_transformed_fits())[:: 3 if language == "excel" else 1]
    grid = np.linspace(1, 9, 2000)
    cases = [case for case in cases if np.ptp(np.sign(np.diff(case[1](grid)))) == 0]
    assert len(cases) > 15
    texts, readings = [], []
    for index, (fit, _) in enumerate(cases):
        texts.append(fit.export(language, f"f{index}", dtype=dtype, inverse=True))
        low, high = parse_stated_range(texts[-1])
        assert_allclose([low, high], np.sort(fit([1, 9])), rtol=1e-14)
        readings.append(np.append(np.linspace(low, high, 101), [low - 0.01, high + 0.01]))
    for index, values in run_all(language, texts, readings, tmp_path):
        expected = solve_by_bisection(cases[index][1], readings[index][:-2], 1, 9)
        stated = parse_stated_error(texts[index])
        assert np.abs(values[:-2] - expected).max() <= stated, texts[index]
        is_approximate = "approximation" in texts[index]
        assert stated < (1e-2 if dtype == "float32" else 1e-4 if is_approximate else 1e-9)
        assert np.isnan(values[-2:]).all()


@pytest.mark.parametrize(("language", "dtype"), TARGETS)
def test_inverse_holds_where_slope_is_zero(language, dtype, tmp_path):
    x = np.arange(-4.0, 5)
    y = np.append(10.0 ** np.arange(-20, 1), np.linspace(0, 16, 50))
    texts = [pls.fit(x, x**2, 2).export(language, dtype=dtype, inverse=True, x_range=(None, 0))]
    expected = [-np.sqrt(y)]
    if language != "excel":
        texts.append(pls.fit(x, x**3, 3).export(language, "root", dtype=dtype, inverse=True))
        expected.append(np.cbrt(y))
    for index, values in run_all(language, texts, [y] * len(texts), tmp_path):
        assert np.abs(values - expected[index]).max() <= parse_stated_error(texts[index]) < 0.1


def test_inverse_of_dates_returns_unix_time():
    days = np.datetime64("2024-01-01") + np.arange(41)
    text = pls.fit(days, Y, 3).export("python", inverse=True)
    fit = pls.fit(days.astype("M8[s]").astype(float), Y, 3)
    assert "The result x is the time, as Unix time in s" in text
    assert abs(run_python(text, fit(1705e6)) - 1705e6) <= parse_stated_error(text) < 1e-5


def test_inverse_of_approximation_states_its_error():
    text = pls.approximate(np.exp, (0, 1), max_error=1e-4).export("python", inverse=True)
    y = np.linspace(*parse_stated_range(text), 500)
    stated = float(re.search(r"adds up to (\S+)\.$", text, re.MULTILINE)[1])
    assert stated / 2 < np.abs(run_python(text, y) - np.log(y)).max() <= stated


@pytest.mark.parametrize(
    ("y", "model", "keywords", "message"),
    [
        ((X - 4) ** 2, {"degree": 2}, {}, "turns at x = 4.*x_range"),
        (Y, {"degree": 0}, {}, "constant"),
        (Y, {"degree": 1, "knots": [4], "continuity": -1}, {}, "jumps"),
        (Y, {"degree": 1, "period": 3}, {}, "inverse needs a polynomial alone"),
        (Y, {"degree": 1}, {"x_range": (10, 20)}, "x_range must be one pair"),
        (Y, {"degree": 1}, {"x_range": (1, 2), "inverse": False}, "give inverse=True"),
        (1 / (X - 4.1), {"degree": 1, "y_transform": "reciprocal"}, {}, "pole"),
        (np.maximum(X, 4), {"degree": 1, "knots": [4]}, {}, "flat"),
    ],
)
def test_invalid_inverse_raises(y, model, keywords, message):
    with pytest.raises(ValueError, match=message):
        pls.fit(X, y, **model).export("c", **{"inverse": True} | keywords)


@pytest.mark.parametrize(
    ("scale", "y_transform", "inverse"),
    [(1e60, None, True), (1e60, "log", False), (1e-60, "log", False)],
)
def test_values_beyond_float32_raise(scale, y_transform, inverse):
    with pytest.raises(pls.DataError, match="for float32"):
        pls.fit(X, Y * scale, 2, y_transform=y_transform).export(
            "c", dtype="float32", inverse=inverse
        )


def test_x_range_is_in_units_of_x():
    fit = pls.fit(X, np.log(X / 3) ** 2, 2, x_transform="log")
    text = fit.export("python", inverse=True, x_range=(4, 100))
    assert "The result is in 4 <= x <= 9." in text
    assert run_python(text, fit(5.0)) == pytest.approx(5, abs=1e-13)


def test_derivative_of_transformed_curve_raises():
    with pytest.raises(ValueError, match=r"derivative.*x_transform='log'"):
        pls.fit(X, Y, 2, x_transform="log").derivative().export("c")


@pytest.mark.parametrize(("transform", "power"), [("log", 1), ("reciprocal", 2), ("sqrt", 0.5)])
@pytest.mark.parametrize(("language", "dtype"), TARGETS[::2])
def test_transformed_model_states_scaled_error(transform, power, language, dtype, tmp_path):
    covariates = {"load": NOISE}
    fit = pls.fit(X, Y + 9, 2, covariates=covariates, x_transform="log", y_transform=transform)
    text, expected = fit.export(language, dtype=dtype), fit({"x": X} | covariates)
    factor = float(re.search(r"Maximum error: (\S+) times", join_excel_comments(text))[1])
    for _, values in run_all(language, [text], [(X, NOISE)], tmp_path):
        assert (np.abs(values - expected) <= factor * expected**power).all()


def parse_deviations(text):
    numbers = re.search(r"Residual standard deviation.*?: (\S*\d)(?: to (\S*\d))?", text).groups()
    return [float(number or numbers[0]) for number in numbers]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"sigma": 7.0},
        {"sigma": 300 * X},
        {"weights": 1e-9 * X, "knots": [5]},
        {"weights": X, "covariates": {"load": np.cos(X)}},
        {"weights": "1/x^2"},
        {"weights": "1/y"},
        {"y_transform": "log"},
        {"y_transform": "log", "sigma": 3.0},
    ],
)
def test_residual_error_is_in_units_of_result(keywords):
    fit = pls.fit(X, Y, 2, **keywords)
    fitted = fit({"x": X} | keywords["covariates"] if "covariates" in keywords else X)
    residuals, weights, scales = Y - fitted, np.ones_like(X), np.ones_like(X)
    rule = keywords.get("weights", keywords.get("sigma", 1.0) ** -2)
    if isinstance(rule, str):
        weights, scales = (X**-2, X) if rule == "1/x^2" else (1 / Y, np.sqrt(fitted))
    elif np.ndim(rule):
        weights = rule / rule.mean()
    elif "y_transform" in keywords:
        residuals = np.log(Y / fitted)
        weights, scales = (Y**2, scales) if "sigma" in keywords else (weights, fitted)
    expected = np.sqrt(weights @ residuals**2 / fit.dof) * scales
    for language in ("c", "python", "excel", "latex"):
        stated = parse_deviations(join_excel_comments(fit.export(language)))
        assert stated == [float(f"{end:.1e}") for end in (expected.min(), expected.max())]


def test_residual_error_of_inverse_is_in_units_of_x():
    y = 5 * np.log(X) + 0.1 * NOISE
    fit = pls.fit(X, y, 1, x_transform="log")
    stated = parse_deviations(fit.export("c", inverse=True))
    assert stated == [float(f"{fit.sigma * x / fit.coef[1]:.1e}") for x in (1, 9)]
    assert "deviation: unknown" in pls.fit([0, 1], [0, 1], 1).export("c")


def test_residual_error_includes_errors_in_x():
    x = X + 0.1 * np.random.default_rng(6).normal(size=X.size)
    fit = pls.fit(x, 3 * X + 0.02 * NOISE, 1, sigma=0.02, sigma_x=0.1)
    expected = np.sqrt(np.sum((3 * X + 0.02 * NOISE - fit(x)) ** 2) / fit.dof)
    assert parse_deviations(fit.export("c")) == [float(f"{expected:.1e}")] * 2


def parse_table(text):
    rows = re.findall(r"\$([^$]*)\$ & \$([^$]*)\$ & \$([^$]*)\$ \\\\", text)
    return [
        (name, *(re.sub(r" \\times 10\^\{(.*)\}", r"e\1", cell) for cell in cells))
        for name, *cells in rows
    ]


def test_latex_table_rounds_coefficients_to_their_errors():
    fit = pls.fit(X, Y, 2, origin=5)
    names, values, errors = zip(*parse_table(fit.export("latex")), strict=True)
    assert names == ("1", "(x - 5)", "(x - 5)^{2}")
    assert list(map(float, errors)) == [float(f"{error:.1e}") for error in fit.stderr]
    for value, error, expected in zip(values, errors, fit.coef, strict=True):
        assert value == f"{expected:.{len(error.partition('.')[2])}f}"


def test_latex_table_lists_pieces_and_escapes_levels():
    site = np.resize(["a", r"b_%&\x"], X.size)
    fit = pls.fit(X, Y, 1, knots=[4], period=3, covariates={"site": site})
    names, values, errors = zip(*parse_table(fit.export("latex")), strict=True)
    level = r"[x_{2} = \mbox{b\_\%\&\textbackslash{}x}]"
    assert names[:4] + names[6:] == ("1", "x_{1}", "1", "x_{1}", level)
    assert names[4] == r"\sin(2\pi x_{1} / (3))"
    coef, stderr = (np.append(a[:, :2], a[0, 2:]) for a in (fit.coef, fit.stderr))
    assert_allclose(np.array(errors, float), stderr, rtol=0.05)
    assert (np.abs(np.array(values, float) - coef) <= 0.05 * stderr).all()
    line = pls.fit(X, Y, 1, knots=[4])
    assert parse_table(line.pieces[1].export("latex")) == parse_table(line.export("latex"))[2:]
