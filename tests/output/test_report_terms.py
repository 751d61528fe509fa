"""The report's table lists the terms of its equation, with enough digits."""

import re

import numpy as np
import pytest
from numpy.polynomial import chebyshev
from numpy.testing import assert_allclose

import polylsq as pls
from polylsq._output.formatting import format_coefficient

YEARS = np.arange(1960.0, 2021)
Y = 350 + 1.5 * (YEARS - 1990) + np.random.default_rng(0).normal(size=61)  # synthetic


def parse_table(f):
    lines = str(f).split("\n\n")[2].splitlines()[1:]
    return [re.split(r"\s{3,}", line) for line in lines]


def assert_table(f, coef, stderr):
    """Compare at the printed precision: three digits of `coef`, and two of `stderr`."""
    actual = np.array([row[1:3] for row in parse_table(f)], float).T
    assert_allclose(actual[0], coef, rtol=5e-3)
    assert_allclose(actual[1], stderr, rtol=5e-2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"errors": "hc3"},
        {"errors": "hac"},
        {"loss": "bisquare"},
        {"sigma": 2},
        {"weights": "1/x"},
        {"fractions": 0.5},
        {"through": [(1990, 350)]},
        {"through": [(1970, 320)]},
        {"origin": -500, "unit": 10},
    ],
)
def test_centred_table_equals_that_of_the_named_origin(options):
    f = pls.fit(YEARS, Y, 5, **options)
    assert "; origin=1990" + " with unit=1" * ("unit" in options) + " gives" in str(f)
    expected = pls.fit(YEARS, Y, 5, **options | {"origin": 1990, "unit": 1})
    assert "origin=" not in str(expected)
    assert parse_table(f) == parse_table(expected)
    assert parse_table(f)[2][0] == "(x - 1990)^2"


@pytest.mark.parametrize("start", [np.datetime64("2024-01-01"), np.timedelta64(20_000, "D")])
def test_named_origin_of_times_gives_the_table(start):
    times = start + np.arange(61)
    origin = "1970-01-01" if start.dtype.kind == "M" else None
    f = pls.fit(times, Y, 4, origin=origin, unit="day")
    assert parse_table(f)[1][0].startswith("(t - ")
    expected = pls.fit(times, Y, 4, origin=re.search(r'origin="(.*)"', str(f))[1], unit="day")
    assert [row[1:] for row in parse_table(f)] == [row[1:] for row in parse_table(expected)]


def test_selected_powers_are_expanded_without_naming_an_origin():
    f = pls.fit(YEARS, Y, powers=[0, 2, 3, 4, 5, 6])
    assert "origin=" not in str(f) and "coef is in powers of x" in str(f)
    taylor = [f.predict(1990, derivative=k) for k in range(7)]
    factorials = np.cumprod([1, 1, 2, 3, 4, 5, 6])
    assert_table(f, *np.array([[term.value, term.stderr] for term in taylor]).T / factorials)


def test_chebyshev_table_matches_direct_least_squares():
    x, y = np.cos(np.linspace(0, np.pi, 200)), np.random.default_rng(1).normal(size=200)
    f = pls.fit(x, y, 40)
    assert parse_table(f)[40][0] == "T40(u)" and "to_numpy()" in str(f)
    inverse = np.linalg.pinv(chebyshev.chebvander(x, 40))
    assert_table(f, inverse @ y, f.sigma * np.linalg.norm(inverse, axis=1))


def test_exact_fit_shows_no_rounding_noise():
    f = pls.fit(YEARS + 1e6, (YEARS - 1990) ** 3 / 8 + 50, 3)
    assert [row[1] for row in parse_table(f)] == ["50", "0", "0", "0.125"]


def test_co2_equation_and_table_agree(reference_data):
    rows = np.genfromtxt(reference_data / "real" / "co2_mm_mlo.csv", delimiter=",", usecols=(2, 3))
    f = pls.fit(*rows.T, 10)
    name, value, *_ = parse_table(f)[1]
    printed = re.search(rf"([\d.]+)\*{re.escape(name)} ", str(f))[1]
    assert name == "(x - 1990)" and float(value) == pytest.approx(float(printed), rel=5e-3)


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.0123456, 0.16, ("0.0123", "0.16")),
        (-0.45678, 0.16, ("-0.457", "0.16")),
        (1234.5, 56_000, ("1230", "56000")),
        (0.99996, 3, ("1.00", "3.0")),
        (3e-9, 0.2, ("3.00e-09", "0.20")),
        (2.3456e8, 9e9, ("2.35e+08", "9.0e+09")),
        (2.001234, 0.00039, ("2.00123", "0.00039")),
        (4.0, 0.0, ("4", "0")),
    ],
)
def test_coefficient_has_at_least_three_digits(value, error, expected):
    assert format_coefficient(value, error) == expected


@pytest.mark.parametrize("y", [Y, np.c_[Y, Y]])
def test_single_and_batch_reports_show_three_digits(y):
    assert re.search(r" 0\.00123\s", str(pls.fit(YEARS, y - Y.mean() + 0.00123, 0)))


@pytest.mark.parametrize("y", [Y[:12], Y[:24].reshape(12, 2)])
def test_digit_count_appears_only_when_digits_are_lost(y):
    for loss in ("squared", "huber"):
        assert "digits" not in str(pls.fit(YEARS[:12], y, 2, loss=loss))
    assert "accurate digits" in str(pls.fit([*np.arange(11) * 1e-10, 1], y, 2))
