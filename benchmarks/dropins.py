"""The drop-in functions and the scikit-learn regressor, against the originals."""

import itertools
import warnings

import numpy as np
from harness import (
    count_correct_digits,
    format_duration,
    format_ratio,
    measure_seconds,
    measure_time_ratio,
    print_header,
    print_row,
)
from oracle import ExactFit
from scipy import signal
from single import generate_parabola
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from polylsq import dropin
from polylsq.sklearn import PolynomialRegressor

MILLION = 1_000_000


def measure_speedup(run_baseline, run_polylsq, tolerance=1e-6):
    """Check that the results agree, then format the baseline's time over polylsq's."""
    results = [
        result if isinstance(result, tuple) else (result,)
        for result in (run_polylsq(), run_baseline())
    ]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance * np.abs(expected).max()
        )
    return format_ratio(measure_time_ratio(run_baseline, run_polylsq, 0.1))


def measure_polyfit():
    print_header(
        "`polyfit`, degree 2 unless stated: time, then how many times longer NumPy takes",
        *("points", "polylsq", "plain", "degree 1", "degree 5", "`w`", "`cov`", "`full`", "8 y"),
    )
    for n in (10, 30, 100, 1000, 10_000, MILLION):
        (x, y, w), distinct = generate_parabola(n)
        assert ExactFit(*distinct[:2], 2).count_ulps(dropin.polyfit(x, y, 2)[::-1]).max() <= 1
        overrides = [{}, {"deg": 1}, {"deg": 5}, {"w": w}, {"cov": True}, {"full": True}]
        overrides.append({"y": np.outer(y, np.arange(1, 9))})
        ratios = []
        for override in overrides:
            arguments = {"x": x, "y": y, "deg": 2} | override
            ratios.append(
                measure_speedup(
                    lambda: np.polyfit(**arguments), lambda: dropin.polyfit(**arguments)
                )
            )
        print_row(
            f"{n:,}",
            format_duration(measure_seconds(lambda: dropin.polyfit(x, y, 2), 0.1)),
            *ratios,
        )


def measure_savgol():
    # After a large array is freed, glibc reuses its pages. Page faults would triple SciPy's time.
    np.empty(3 * MILLION)
    print_header("`savgol_filter`, degree 2 unless stated", "input", "window", "polylsq", "SciPy")
    y = np.random.default_rng(0).normal(size=MILLION)
    cases = [
        ("100 points", y[:100], 11, {}),
        ("10,000 points", y[:10_000], 101, {}),
        *(("a million points", y, window, {}) for window in (5, 11, 101, 1001)),
        ("the same, degree 4", y, 11, {"polyorder": 4}),
        ("the same, `deriv=1`", y, 11, {"deriv": 1}),
        ('the same, `mode="mirror"`', y, 11, {"mode": "mirror"}),
        ("the same, float32", y.astype(np.float32), 11, {}),
        ("1,000 by 1,000", y.reshape(1000, -1), 11, {}),
        ("the same, `axis=0`", y.reshape(1000, -1), 11, {"axis": 0}),
        ("20,000 by 50", y.reshape(-1, 50), 11, {}),
    ]
    for name, x, window, override in cases:
        arguments = {"x": x, "window_length": window, "polyorder": 2} | override
        run_polylsq = lambda: dropin.savgol_filter(**arguments)
        baseline = measure_speedup(lambda: signal.savgol_filter(**arguments), run_polylsq, 1e-5)
        print_row(name, window, format_duration(measure_seconds(run_polylsq, 0.2)), baseline)

    print_header("`savgol_coeffs(101, 4)`", "arguments", "polylsq", "SciPy")
    for name, steps in [("as before", itertools.repeat(1)), ("new", itertools.count(1))]:
        baseline = measure_seconds(lambda: signal.savgol_coeffs(101, 4, 1, next(steps)), 0.1)
        polylsq_time = measure_seconds(lambda: dropin.savgol_coeffs(101, 4, 1, next(steps)), 0.1)
        print_row(name, format_duration(polylsq_time), format_ratio(baseline / polylsq_time))


def measure_accuracy():
    print_header("Correct digits", "job", "polylsq", "NumPy or SciPy")
    rng = np.random.default_rng(0)
    x, y = 1.8e9 + rng.uniform(0, 3600, 1001), rng.normal(size=1001)
    expected = ExactFit(x, y, 3).coef[::-1]
    with warnings.catch_warnings(action="ignore"):
        digits = [
            count_correct_digits(fit(x, y, 3), expected) for fit in (dropin.polyfit, np.polyfit)
        ]
    print_row("`polyfit`, degree 3, an hour of Unix times", *(f"{d:.0f}" for d in digits))
    for window, degree in [(11, 2), (101, 6), (201, 8)]:
        expected = ExactFit(np.arange(window), y[:window], degree).value(window // 2)
        digits = [
            count_correct_digits(module.savgol_filter(y, window, degree)[window // 2], expected)
            for module in (dropin, signal)
        ]
        print_row(
            f"`savgol_filter`, window {window}, degree {degree}", *(f"{d:.0f}" for d in digits)
        )


def measure_regressor():
    print_header(
        "`PolynomialRegressor(3)`, fit and predict",
        *("points", "polylsq", "`PolynomialFeatures` and `LinearRegression`"),
    )
    pipeline = make_pipeline(PolynomialFeatures(3, include_bias=False), LinearRegression())
    for n in (100, 10_000, MILLION):
        (x, y, _), _ = generate_parabola(n)
        features = x[:, None]
        run_polylsq = lambda: PolynomialRegressor(3).fit(features, y).predict(features)
        run_baseline = lambda: pipeline.fit(features, y).predict(features)
        print_row(
            f"{n:,}",
            format_duration(measure_seconds(run_polylsq, 0.2)),
            measure_speedup(run_baseline, run_polylsq),
        )


def main():
    measure_polyfit()
    measure_savgol()
    measure_accuracy()
    measure_regressor()
