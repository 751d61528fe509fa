"""The Savitzky-Golay functions match SciPy where it is accurate, and the oracle elsewhere."""

import inspect
import json
import types
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ExactFit
from scipy import signal

from polylsq import DataError
from polylsq.dropin import savgol_coeffs, savgol_filter

MODES = ["interp", "mirror", "constant", "nearest", "wrap"]
Y = np.array([2.0, 2, 5, 2, 1, 0, 1, 4, 9])


def compute_exact_filter_value(y, window, degree, deriv, delta, i):
    start = min(max(i - (window - 1) // 2, 0), len(y) - window)
    is_inside = window // 2 <= i < len(y) - window // 2
    exact = ExactFit(np.arange(window), y[start : start + window], degree, unit=1 / Fraction(delta))
    return exact.value((window - 1) / 2 if is_inside else i - start, deriv)[()]


@pytest.mark.parametrize("function", [savgol_coeffs, savgol_filter])
def test_signature_matches_scipy(function):
    actual, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(implementation).parameters.values()]
        for implementation in (function, getattr(signal, function.__name__))
    )
    assert actual[: len(expected)] == expected  # older versions have no xp


@pytest.mark.parametrize("seed", range(10))
def test_random_coefficients_match_scipy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        window = rng.integers(1, 20)
        pos = [None, rng.integers(window), rng.uniform(0, window - 1)][rng.integers(3)]
        pos = pos if pos is None else round(pos * 8) / 8  # otherwise SciPy's arange can overrun
        degree, delta = rng.integers(min(window, 5)), rng.choice([1, 0.1, -2.5])
        arguments = window, degree, rng.integers(4), delta, pos, str(rng.choice(["conv", "dot"]))
        actual, expected = savgol_coeffs(*arguments), signal.savgol_coeffs(*arguments)
        assert_allclose(actual, expected, rtol=0, atol=1e-9 * abs(expected).max(), strict=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(4))
def test_random_filters_match_scipy(seed, mode):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        window, shape = int(rng.integers(1, 24)), [*rng.integers(1, 5, rng.integers(1, 4))]
        axis = int(rng.integers(-len(shape), len(shape)))
        shape[axis] = rng.choice([1, 2, 7, 40, 700]) + (window - 1) * (mode == "interp")
        x = rng.normal(0, 20, shape).astype(rng.choice(["f8", "f8", "f4", "i2", ">f8", "?"]))
        x = [x, np.asfortranarray(x), x[::-1], x.tolist()][rng.integers(4)]
        degree, delta = int(rng.integers(min(window, 5))), float(rng.choice([1, 0.1, -2.5]))
        arguments = x, window, degree, int(rng.integers(4)), delta, axis, mode, rng.normal()
        actual, expected = savgol_filter(*arguments), signal.savgol_filter(*arguments)
        tolerance = 1e-9 if expected.itemsize == 8 else 1e-3  # SciPy fits float32 ends in float32
        assert_allclose(
            actual, expected, rtol=0, atol=tolerance * (1 + abs(expected).max()), strict=True
        )
        assert actual.flags.c_contiguous and actual.flags.writeable


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("window", [4, 11, 301])
def test_multithreaded_filter_matches_scipy(window, dtype):
    x = np.random.default_rng(0).normal(size=300_007).astype(dtype)
    x.flags.writeable = False
    actual, expected = (
        function(x, window, 2, mode="wrap") for function in (savgol_filter, signal.savgol_filter)
    )
    assert_allclose(actual, expected, rtol=0, atol=1e-10 if dtype == "f8" else 3e-7, strict=True)


@pytest.mark.parametrize(
    ("window", "degree"), [(3, 2), (11, 2), (12, 5), (201, 8), (1001, 4), (5000, 3), (31, 12)]
)
def test_filter_is_within_one_ulp(window, degree):
    rng = np.random.default_rng(window)
    n = 3 * window + 5
    for deriv, delta, offset in [(0, 1, 0), (0, 1, 1e9), (1, 0.1, 1e9), (2, 1e4, 0)]:
        y = offset + rng.normal(size=n)
        actual = savgol_filter(y, window, degree, deriv, delta)
        for i in [0, window // 2, n - 1, *rng.integers(window, 2 * window, 2)]:
            expected = compute_exact_filter_value(y, window, degree, deriv, delta, i)
            assert abs(actual[i] - expected) <= np.spacing(abs(expected))


@pytest.mark.parametrize("window", [21, 60, 1001])
def test_maximum_degree_matches_oracle(window):
    y = 1 + np.random.default_rng(0).normal(0, 0.1, 3 * window)
    actual = savgol_filter(y, window, 20)
    for i in [0, *range(window, 2 * window, window // 7)]:
        assert actual[i] == pytest.approx(
            compute_exact_filter_value(y, window, 20, 0, 1, i), rel=1e-15, abs=0
        )


@pytest.mark.parametrize(
    ("window", "degree", "deriv", "pos"),
    [(5, 2, 1, 2), (201, 8, 0, 100), (60, 25, 2, 3), (9, 4, 3, 8.5)],
)
def test_coefficients_are_within_one_ulp(window, degree, deriv, pos):
    actual, indices = savgol_coeffs(window, degree, deriv, 0.1, pos, "dot"), np.arange(window)
    for j in range(0, window, 1 + window // 8):
        exact = ExactFit(indices, 1.0 * (indices == j), degree, unit=1 / Fraction(0.1))
        expected = exact.value(pos, deriv)[()]
        assert abs(actual[j] - expected) <= np.spacing(abs(expected))


@pytest.mark.parametrize("name", ["savgol_smoothing", "savgol_derivatives"])
def test_coefficients_match_published_tables(reference_data, name):
    published = json.loads((reference_data / "published.json").read_text())
    for table in published[name]["published"]:
        for degree in table["degrees"]:
            actual = savgol_coeffs(table["window"], degree, table["derivative"], use="dot")
            assert_array_equal(actual, np.divide(table["weights"], table["norm"]))


@pytest.mark.parametrize("window", [5, 101, 1001])
def test_polynomial_is_reproduced_exactly(window):
    t = np.arange(-1500.0, 1500)
    assert_array_equal(savgol_filter(t**3 - 4 * t, window, 3), t**3 - 4 * t)
    assert_array_equal(savgol_filter(t**2, window, 2, 1, 0.5), 4 * t)
    assert_array_equal(savgol_filter(t, window, 4, 2), 0)
    assert_array_equal(savgol_filter(t * 0 + 0.1, window, 4, 1, mode="mirror"), 0)


@pytest.mark.parametrize("scale", [2.0**-900, 2.0**1020])
def test_extreme_magnitudes_scale_exactly(scale):
    y = np.random.default_rng(0).uniform(1, 2, 900)
    assert_array_equal(savgol_filter(y * scale, 101, 4), savgol_filter(y, 101, 4) * scale)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("window", [7, 8])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e200])
def test_invalid_value_affects_only_its_windows(invalid_value, window, mode):
    clean = np.random.default_rng(0).normal(size=(3, 90))
    indices = [40, 41, 70] if mode == "interp" else [0, 40, 89]
    x, marked = clean.copy(), clean.copy()
    x[1, indices], marked[1, indices] = invalid_value, np.nan
    is_affected = np.isnan(signal.savgol_filter(marked, window, 2, mode=mode))
    actual, expected = (savgol_filter(y, window, 2, mode=mode) for y in (x, clean))
    assert_array_equal(actual[~is_affected], expected[~is_affected])
    assert_array_equal(np.isnan(actual), is_affected & (invalid_value != 1e200))


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_interp_mode_rejects_nonfinite_value_near_edge(invalid_value):
    with pytest.raises(DataError, match="infs or NaNs"):
        savgol_filter(np.append(Y, [invalid_value, 1, 1, 1]), 5, 2)


@pytest.mark.parametrize(
    ("error_type", "name", "arguments", "options"),
    [
        (ValueError, "savgol_coeffs", (5, 5), {}),
        (ValueError, "savgol_coeffs", (0, 0), {}),
        (ValueError, "savgol_coeffs", (-3, 1), {}),
        (ValueError, "savgol_coeffs", (5, 2, -1), {}),
        (ValueError, "savgol_coeffs", (5, 2), {"pos": 5}),
        (ValueError, "savgol_coeffs", (5, 2), {"pos": -0.1}),
        (ValueError, "savgol_coeffs", (5, 2), {"use": "both"}),
        (ValueError, "savgol_coeffs", (5, 2, 1, np.nan), {}),
        (TypeError, "savgol_coeffs", ("5", 2), {}),
        (TypeError, "savgol_coeffs", (5, 2.5), {}),
        (ZeroDivisionError, "savgol_coeffs", (5, 2, 1, 0.0), {}),
        (ValueError, "savgol_filter", (Y, 5, 2), {"mode": "reflect"}),
        (ValueError, "savgol_filter", (Y, 11, 2), {}),
        (ValueError, "savgol_filter", (Y, 3, 3), {}),
        (ValueError, "savgol_filter", (Y, 3, -1), {}),
        (ValueError, "savgol_filter", ([], 3, 1), {}),
        (ValueError, "savgol_filter", (["a"] * 5, 3, 1), {}),
        (TypeError, "savgol_filter", (Y, 5.5, 2), {}),
        (IndexError, "savgol_filter", (Y, 5, 2), {"axis": 1}),
        (IndexError, "savgol_filter", (3.0, 1, 0), {}),
        (np.exceptions.AxisError, "savgol_filter", (Y, 5, 2), {"axis": 1, "mode": "wrap"}),
    ],
)
def test_exception_types_match_scipy(error_type, name, arguments, options):
    for function in (getattr(signal, name), globals()[name]):
        with pytest.raises(error_type):
            function(*arguments, **options)


def test_unusual_arguments_match_scipy():
    for arguments, options in [
        ((Y, 5.0, 2), {"mode": "nearest"}),
        ((Y, np.array(5), np.uint8(2), np.int64(1), np.float32(0.5)), {}),
        ((Y, 5, 2, 0, 0.0), {}),
        ((Y, 5, 2), {"mode": "constant", "cval": np.nan}),
        ((np.empty((0, 3)), 5, 2), {"mode": "mirror"}),
        ((np.empty((3, 0)), 5, 2), {"mode": "wrap"}),
    ]:
        expected = signal.savgol_filter(*arguments, **options)
        assert_allclose(savgol_filter(*arguments, **options), expected, atol=1e-13, strict=True)
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_array_equal(savgol_filter(Y + 1j, 5, 2), savgol_filter(Y, 5, 2))


def test_xp_accepts_only_numpy():
    assert_array_equal(savgol_coeffs(5, 2, xp=np, device="cpu"), savgol_coeffs(5, 2))
    with pytest.raises(TypeError, match="xp can only be NumPy"):
        savgol_coeffs(5, 2, xp=types.SimpleNamespace(empty=bytearray))
    with pytest.raises(ValueError, match="cpu"):
        savgol_coeffs(5, 2, device="gpu")


def test_polyorder_above_limit_raises():
    with pytest.raises(ValueError, match="polyorder must be from 0 to 20"):
        savgol_filter(np.zeros(99), 51, 21)
    with pytest.raises(DataError, match="fewer than 3 digits"):
        savgol_coeffs(101, 100)


def test_mutating_coefficients_does_not_affect_later_calls():
    savgol_coeffs(5, 2, use="dot")[:] = 0
    assert_array_equal(savgol_coeffs(5, 2, use="dot"), np.array([-3, 12, 17, 12, -3]) / 35)
