"""The reports of piecewise and monotonic fits. The data are synthetic, except for GISTEMP."""

import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polylsq as pls

X = np.linspace(0, 10, 401)
NOISE = np.random.default_rng(0).normal(size=len(X))
KINK = np.abs(X - 4.01) + 0.3 * NOISE
DATES = np.datetime64("2000-01-01") + 9 * np.arange(len(X))
LEVELS = np.array(["a", "<b>"])[np.arange(len(X)) % 2]
SEASONAL = KINK + np.sin(2 * np.pi * 9 * np.arange(len(X)) / 365.25)

REPORTS = {
    "searched_knot": lambda: pls.fit(X, KINK, 1, knot_count=1),
    "seasonal_pieces": lambda: pls.fit(
        DATES, SEASONAL, 1, knots=["2004-01-01"], period="year", unit="year"
    ),
    "piecewise_batch": lambda: pls.fit(
        X, np.column_stack([KINK, X + NOISE, np.nan * X]), knot_count="auto"
    ),
}


@pytest.mark.parametrize("name", REPORTS)
def test_report_matches_snapshot(name):
    snapshot_path = Path(__file__).with_name("reports") / f"{name}.txt"
    assert f"{REPORTS[name]()}\n" == snapshot_path.read_text("utf-8")


def evaluate_equations(text, x, **symbols):
    """Evaluate each printed equation where its printed condition holds."""
    symbols |= {"sin": np.sin, "cos": np.cos, "pi": np.pi}
    shared = re.search(r"^\[shared terms\] = (.*)", text, re.MULTILINE)
    values = np.full(len(x), np.nan)
    for condition, formula in re.findall(r"^(.*): +y = (.*)", text, re.MULTILINE):
        is_inside = np.array([eval(condition, {"x": item}) for item in x])
        source = formula.replace("[shared terms]", f"({shared and shared[1]})").replace("^", "**")
        values = np.where(is_inside, eval(source, {"x": x, **symbols}), values)
    return values


def parse_table(f, first_header):
    (table,) = (part for part in str(f).split("\n\n") if part.startswith(f"{first_header}  "))
    header, *rows = (re.split(r"\s{3,}", line) for line in table.splitlines())
    return dict(zip(header, zip(*rows, strict=True), strict=True))


def parse_estimates(cells):
    return np.array([cell.split(" ± ") for cell in cells], float).T


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1.7e9, 1), (0, 1e-60), (-2000, 7)])
@pytest.mark.parametrize(("degree", "continuity"), [(0, -1), (1, 0), (3, -1), (8, 7)])
def test_equations_reproduce_the_curve(offset, scale, degree, continuity):
    x = offset + scale * X
    f = pls.fit(x, KINK, degree, knots=x[[100, 170, 300]], continuity=continuity)
    assert_allclose(evaluate_equations(str(f), x), f(x), rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"knot_count": 2},
        {"knot_count": 2, "continuity": -1},
        {"knots": [4], "origin": 3, "unit": 2},
        {"knots": [4], "monotonic": "increasing"},
    ],
)
def test_equations_with_shared_terms_reproduce_the_curve(options):
    c = 1000 + np.cos(np.arange(len(X)))
    y = KINK + np.sin(5 * X) + 2 * c
    f = pls.fit(X, y, 1, period=1.25, covariates={"c": c}, **options)
    expected = f.fitted(X, covariates={"c": c})
    assert_allclose(evaluate_equations(str(f), X, c=c), expected, rtol=0, atol=1e-7)


def test_equations_of_dates_reproduce_the_curve():
    f = pls.fit(DATES, KINK, 2, knots=["2004-01-01"], unit="day")
    before, after = re.findall(r"y = (.*)", str(f).replace("^", "**"))
    t = 9.0 * np.arange(len(X))
    printed = np.where(t < 1461, eval(before, {"t": t}), eval(after, {"t": t}))
    assert_allclose(printed, f(DATES), rtol=0, atol=1e-8)
    assert "x >= 2004-01-01:" in str(f)


@pytest.mark.parametrize("errors", ["classical", "hc0"])
def test_slopes_and_changes_match_a_truncated_power_basis(errors):
    design = np.column_stack([X**0, X / 2, X >= 4, np.maximum(X - 4, 0) / 2])
    inverse = np.linalg.pinv(design)
    coef = inverse @ KINK
    squares = (KINK - design @ coef) ** 2
    variances = squares if errors == "hc0" else squares.sum() / (len(X) - 4)
    stderr = np.sqrt((inverse**2 * variances).sum(axis=1))
    f = pls.fit(X, KINK, 1, knots=[4], continuity=-1, unit=2, errors=errors)
    knots, pieces = parse_table(f, "knot"), parse_table(f, "piece")
    for cells, k in [
        (pieces["slope per 2 x"], 1),
        (knots["jump"], 2),
        (knots["change of slope"], 3),
    ]:
        value, error = parse_estimates(cells)[:, 0]
        assert value == pytest.approx(coef[k], abs=stderr[k] / 10)
        assert error == pytest.approx(stderr[k], rel=0.05)
    assert pieces["rows"] == ("160", "241")


def test_gistemp_report_gives_the_year_and_both_rates(reference_data):
    path = reference_data / "real" / "GLB.Ts+dSST.csv"
    data = pl.read_csv(path, skip_rows=1, null_values="***")
    f = pls.fit("Year", "J-D", 1, data=data, knot_count=1)
    assert 1965 < float(parse_table(f, "knot")["knot"][0]) < 1980
    slopes, _ = parse_estimates(parse_table(f, "piece")["slope per Year"])
    assert_allclose(slopes, [0.0036, 0.019], rtol=0.05)


def test_many_knots_are_abbreviated():
    x = np.arange(4000.0)
    f = pls.fit(x, np.sin(x), 1, knots=x[4::4])
    assert "in 1,000 pieces" in str(f)
    assert len(str(f).splitlines()) < 55
    assert f.warnings == []


def test_html_has_every_table_and_escapes_names():
    data = {"<x>": X, "y": KINK, "g": LEVELS}
    page = pls.fit("<x>", "y", 1, data=pl.DataFrame(data), knots=[4], covariates="g")._repr_html_()
    assert page.count("<table>") == 3
    assert "slope per &lt;x&gt;" in page
    assert "<x>" not in page


def test_trend_and_derivative_describe_the_pieces():
    f = pls.fit(X, KINK + np.sin(5 * X), 1, knots=[4], period=1.25)
    assert str(f.trend).startswith("trend of y against x, degree 1 in 2 pieces\n")
    assert_allclose(evaluate_equations(str(f.trend), X), f.trend(X), rtol=0, atol=1e-8)
    assert "in 2 pieces" in repr(f.derivative())


def test_saturated_spline_recommends_fewer_knots():
    (warning,) = pls.fit([0, 1, 2], [0, 1, 0], 1, knots=[1]).warnings
    assert warning.endswith("Give sigma, or use fewer knots.")


@pytest.mark.parametrize("options", [{}, {"knots": [3, 6]}, {"sigma": 1}, {"errors": "hc3"}])
def test_report_says_whether_the_constraint_is_active(options):
    def fit_monotonic(y):
        return pls.fit(X, y, 3, monotonic="increasing", **options)

    inactive, active, wrong = map(fit_monotonic, (5 * X + NOISE, NOISE, NOISE - X))
    assert "increasing; the constraint is inactive" in str(inactive)
    assert "increasing; the constraint is active" in str(active)
    assert inactive.warnings == active.warnings == []
    assert 'the data contradict monotonic="increasing"' in wrong.warnings[0]
    assert [f.to_dict()["monotonic_active"] for f in (inactive, active)] == [False, True]


def test_batch_report_counts_the_active_constraints():
    f = pls.fit(X, np.column_stack([X + NOISE, NOISE - X]), 1, monotonic="increasing")
    assert "the constraint is active in 1 of 2" in str(f)
    assert f.warnings[0].startswith("in 1 of 2 series (series 1), the data contradict")


def test_knot_among_large_integers_keeps_its_digits():
    x = np.arange(len(X))
    near, far = (pls.fit(offset + x, KINK, 1, knot_count=1) for offset in (0, 2**60))
    (text,) = re.findall(r"^x >= (.*):", str(far), re.MULTILINE)
    assert float(Fraction(text) - 2**60) == pytest.approx(near.knots[0])


@pytest.mark.parametrize("y", [KINK, np.column_stack([KINK, np.nan * X])])
@pytest.mark.parametrize(("step", "expected"), [("s", []), ("h", ["day"]), ("W", ["year"])])
def test_slopes_per_second_over_a_long_range_recommend_a_unit(y, step, expected):
    times = DATES[0] + np.arange(len(X)) * np.timedelta64(1, step)
    report = str(pls.fit(times, y, 1, knots=[times[160]]))
    assert re.findall(r'give unit="(\w+)"', report) == expected
    assert "give unit" not in str(pls.fit(times, y, 1, knots=[times[160]], unit="h"))


def test_pooled_steps_have_a_jump_of_zero():
    y = np.repeat([1000, 3000, 2000, 5000], 100) + 100 * NOISE[:400]
    report = str(pls.fit(np.arange(400), y, 0, knots=[100, 200, 300], monotonic="increasing"))
    assert float(re.search(r"^200 +(\S+) ±", report, re.MULTILINE)[1]) == 0
