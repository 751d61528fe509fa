"""Reports match stored snapshots, and the printed equation evaluates to the fitted curve."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import polylsq as pls

X = np.arange(8.0)
Y = np.array([1.1, 2.9, 5.3, 6.9, 9.0, 11.5, 13.2, np.nan])
DAYS = np.datetime64("2024-02-26") + np.arange(8)
PERTURBATIONS = np.cos(np.arange(8 * 4000.0) ** 2).reshape(8, 4000)
KEYS = ["b"] * 8 + ["a"] * 2 + ["c", None]
GROUPED = {"x": [*X, 0, 1, 0, 0], "y": [*Y, 1, 2, 3, 4], "site": KEYS}
LONG_X = np.arange(1.0, 121)
NOISE = np.random.default_rng(3).normal(size=120)

REPORTS = {
    "sound": lambda: pls.fit(X, Y),
    "exact": lambda: pls.fit(X, 4 - 3 * X + 2 * X**2, 2),
    "wrong_sigma": lambda: pls.fit(X, Y, 1, sigma=0.01),
    "no_freedom": lambda: pls.fit(X[:3], Y[:3], 2),
    "lost_digits": lambda: pls.fit([0, 1e-9, 2e-9, 3e-9, 1], Y[:5], 2),
    "weighted_powers": lambda: pls.fit(X + 1, Y, powers=[1], weights="1/x", origin=0.5, unit=2),
    "dates": lambda: pls.fit(DAYS, Y, 1, unit="day"),
    "troubled_groups": lambda: pls.fit("x", "y", 1, data=pd.DataFrame(GROUPED), by="site"),
    "long_batch": lambda: pls.fit(DAYS, Y[:, None] + PERTURBATIONS, max_degree=2, unit="h"),
    "autocorrelated": lambda: pls.fit(LONG_X, LONG_X / 2 + lfilter([1], [1, -0.8], NOISE)),
    "heteroscedastic": lambda: pls.fit(LONG_X, LONG_X * (2 + NOISE / 10)),
    "cycle": lambda: pls.fit(LONG_X, LONG_X / 2 + 4 * np.sin(LONG_X * np.pi / 6) + NOISE),
    "outlier": lambda: pls.fit(LONG_X, LONG_X / 2 + 30 * (LONG_X == 100) + NOISE),
    "batch_estimate": lambda: pls.fit(DAYS, Y[:, None] + PERTURBATIONS, 1).predict(DAYS[[0, -1]]),
}


@pytest.mark.parametrize("name", REPORTS)
def test_report_matches_snapshot(name):
    snapshot_path = Path(__file__).with_name("reports") / f"{name}.txt"
    assert f"{REPORTS[name]()}\n" == snapshot_path.read_text("utf-8")


@pytest.mark.parametrize("offset", [0, 2000, 1.7e9, -1e12])
@pytest.mark.parametrize("degree", [1, 3, 8])
def test_the_printed_equation_reproduces_the_curve(offset, degree):
    x = offset + np.arange(21.0)
    f = pls.fit(x, (x - x[10]) ** 3 / 7 + 50 + np.cos(np.arange(21)), degree)
    (line,) = [line for line in str(f).splitlines() if line.startswith("y = ")]
    printed = eval(line[4:].replace("^", "**"), {"x": x})
    np.testing.assert_allclose(printed, f(x), rtol=0, atol=1e-8 * np.ptp(f(x)))


@pytest.mark.parametrize(
    ("x", "y", "degree"),
    [
        (X * 1e200, Y, 2),  # a coefficient and its error
        (X * 2.0**600, X**2, 2),  # a coefficient of an exact fit
        (X[:3] * 1e200, Y[:3], 2),  # zero degrees of freedom
        (X, Y * 1e-170, 1),  # only the covariance
    ],
)
def test_underflow_is_reported(x, y, degree):
    assert "too small for float64" in " ".join(str(pls.fit(x, y, degree)).split())
    batch = pls.fit(np.c_[X[: len(x)], x], np.c_[Y[: len(x)], y], degree)
    assert "(series 1), some coefficients, standard errors" in " ".join(str(batch).split())


@pytest.mark.parametrize("offset", [0, -3.5, 1.7e9])
@pytest.mark.parametrize("y", [0 * X, 0 * X + 3, 2 * X, X**2, (X - 3.5) ** 2, Y * 1e-100])
@pytest.mark.parametrize("options", [{}, {"degree": 5}, {"powers": [0, 2]}, {"sigma": 1}])
def test_true_zeros_are_not_underflow(offset, y, options):
    assert "float64" not in str(pls.fit(X + offset, y, **options))


def test_single_point_warning_suggests_more_points():
    for f in (pls.fit([1], [2], 0), pls.fit([1, 2], [2, 3], 0, by=["a", "b"])):
        assert "or use more points" in " ".join(str(f).split())


def test_names_are_escaped():
    f = pls.fit(pd.Series(X, name="<script>a</script>"), pd.Series(Y, name="b\x1b[2J"), 1)
    assert "<script>" not in f._repr_html_()
    assert "&lt;script&gt;" in f._repr_html_()
    assert "\x1b" not in str(f)


def test_html_shows_warnings_first():
    html = REPORTS["wrong_sigma"]()._repr_html_()
    assert html.index("WARNING") < html.index("y = ") < html.index("<table>")


@pytest.mark.parametrize(("unit", "seconds"), [("s", 1), ("day", 86_400), ("year", 31_557_600)])
@pytest.mark.parametrize("origin", [None, "1970-01-01"])
def test_the_printed_equation_in_t_reproduces_the_curve(unit, seconds, origin):
    dates = np.datetime64("2024-05-01T12:00:00") + 3600 * np.arange(21)
    f = pls.fit(dates, np.cos(np.arange(21) / 3), 5, unit=unit, origin=origin)
    line, definition = str(f).split("\n\n")[1].splitlines()
    start = origin or "2024-05-01T12:00"
    assert definition == f"where t is the time since {start}, with unit {unit}"
    t = (dates - np.datetime64(start)) / np.timedelta64(seconds, "s")
    np.testing.assert_allclose(eval(line[4:].replace("^", "**"), {"t": t}), f(dates), atol=1e-8)


def test_keys_are_escaped():
    f = pls.fit(X, X**2, 1, by=["<script>\x1b[2J"] * 7 + ["<img>" * 1000])
    for result in (f, f.predict(1)):
        html = result._repr_html_()
        assert "&lt;script&gt;" in html and "<script>" not in html and "<img>" not in html
        assert "\x1b" not in repr(result) and len(repr(result)) < 1000


def test_sigma_warning_accounts_for_batch_size():
    y = np.random.default_rng(5).normal(size=(8, 20_000))
    assert "WARNING" not in str(pls.fit(X, y, 1, sigma=1))
    y[:, 77] *= 100
    assert "1 of 20,000 series (series 77), the residuals are overdispersed" in str(
        pls.fit(X, y, 1, sigma=1)
    )
