"""Smoothing: a parabola over the window of every row, with its standard error."""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds
import polars_ols  # noqa: F401, as it adds `least_squares` to Polars' expressions
from harness import (
    COMMAND,
    format_duration,
    format_ratio,
    measure_peak_megabytes,
    measure_process,
    measure_seconds,
    measure_time_ratio,
    print_header,
    print_row,
)
from oracle import ExactFit
from statsmodels.nonparametric.smoothers_lowess import lowess
from statsmodels.regression.rolling import RollingOLS

import polylsq as pls

MILLION = 1_000_000

BASELINE_SCRIPT = """
import sys, polars as pl, polars_ds
x = pl.col("x")
fit = polars_ds.rolling_lin_reg(x, (x * x).alias("xx"), target="y", window_size=101, add_bias=True)
pl.read_csv(sys.argv[1]).with_columns(value=fit.struct["pred"]).write_csv(sys.argv[2])
"""


def generate_sinusoid(n, noise=0.1):
    """A low-frequency sinusoid, at irregular steps with mean 1."""
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.uniform(0.5, 1.5, n))
    return x, np.sin(x / 3000) + rng.normal(0, noise, n)


def compute_max_error(x, y, window, values, rows):
    """The largest trailing-window error at `rows`: in standard errors, and over the tolerance."""
    errors = []
    for i in rows:
        window_rows = slice(i + 1 - window, i + 1)
        exact, at = ExactFit(x[window_rows], y[window_rows], 2, origin=x[i].item()), x[i : i + 1]
        expected, stderr = exact.value(at)[0], math.sqrt(exact.variance(at)[0])
        error = abs(values[i] - expected)
        errors.append((error / stderr, error / max(1e-9 * stderr, 4 * math.ulp(expected))))
    return np.max(errors, axis=0)


def check_smooth(x, y, window, rows):
    actual = pls.smooth(x, y, 2, window=window, align="trailing").value
    error, tolerance_ratio = compute_max_error(x, y, window, actual, rows)
    assert tolerance_ratio <= 1, tolerance_ratio
    return error


def smooth_with_polars_ds(frame, window, by=None):
    x = pl.col("x")
    fit = polars_ds.rolling_lin_reg(
        x, (x * x).alias("xx"), target="y", window_size=window, add_bias=True
    ).struct["pred"]
    return frame.select(fit.over(by) if by else fit).to_series().to_numpy()


def smooth_with_statsmodels(x, y, window):
    powers = np.vander(x, 3, True)
    fit = RollingOLS(y, powers, window).fit()
    variance = np.einsum("ij,ijk,ik->i", powers, fit.cov_params(), powers)
    return (powers * fit.params).sum(1), variance


def compare_with_baselines(cases):
    print_header(
        "Trailing windows at uneven x: time, then how many times longer each peer takes",
        *("points", "window", "noise", "polylsq", "with `low`, `high`", "polars-ds", "statsmodels"),
    )
    errors = []
    for n, window, noise in cases:
        x, y = generate_sinusoid(n, noise)
        frame, subset_size = pl.DataFrame({"x": x, "y": y}), min(n, 10_000)
        run_polylsq = lambda: pls.smooth(x, y, 2, window=window, align="trailing")
        baselines = (
            lambda: smooth_with_polars_ds(frame, window),
            lambda: smooth_with_statsmodels(x[:subset_size], y[:subset_size], window),
        )
        late_rows = np.linspace(n // 2, n - 1, 5).astype(int)
        polylsq_error = check_smooth(x, y, window, late_rows)
        first, baseline_values = run_polylsq().value[window - 1], baselines[0]()
        for actual in (
            baseline_values,
            baselines[1]()[0],
        ):  # before their rounding errors accumulate
            np.testing.assert_allclose(actual[window - 1], first, atol=1e-6)
        if n == MILLION and noise == 0.1:
            errors.append(
                (
                    window,
                    polylsq_error,
                    compute_max_error(x, y, window, baseline_values, late_rows)[0],
                )
            )
        measured = measure_seconds(lambda: run_polylsq().stderr, 0.5)
        band_time = measure_seconds(lambda: run_polylsq().low, 0.3)
        speedups = (
            measure_seconds(baselines[0], 0.3) / measured,
            measure_seconds(baselines[1], 0.3) * n / subset_size / measured,
        )
        print_row(
            f"{n:,}",
            window,
            f"{noise:g}",
            format_duration(measured),
            format_duration(band_time),
            *map(format_ratio, speedups),
        )
    print_header(
        "Error late in a million points, in standard errors", "window", "polylsq", "polars-ds"
    )
    for window, *measured in errors:
        print_row(window, *(f"{error:.0e}" for error in measured))


def compare_rolling_regression(row_counts, window=60):
    print_header(
        f"A rolling slope on unsorted x, window of {window}: how many times longer each peer takes",
        *("points", "polylsq", "polars-ols, no standard errors", "statsmodels"),
    )
    options = {"window": window, "align": "trailing", "order_by": "date", "derivative": 1}
    coefficients = pl.col("y").least_squares.rolling_ols(
        pl.col("x"), window_size=window, add_intercept=True, mode="coefficients"
    )
    for n in row_counts:
        x, noise = np.random.default_rng(0).normal(size=(2, n))
        y, subset_size = 1.5 * x + noise, min(n, 10_000)
        frame = pl.DataFrame({"date": np.arange(n).astype("M8[ms]"), "x": x, "y": y})
        run_polylsq = lambda: pls.smooth("x", "y", 1, data=frame, **options)
        run_polars_ols = lambda: frame.select(coefficients).to_series().struct["x"].to_numpy()
        run_statsmodels = lambda: RollingOLS(
            y[:subset_size], np.vander(x[:subset_size], 2), window
        ).fit()
        actual, expected, rows = run_polylsq(), run_statsmodels(), slice(window, subset_size)
        np.testing.assert_allclose(actual.value[window:], run_polars_ols()[window:], atol=1e-8)
        np.testing.assert_allclose(actual.value[rows], expected.params[rows, 0], rtol=1e-9)
        np.testing.assert_allclose(actual.stderr[rows], expected.bse[rows, 0], rtol=1e-9)
        measured = measure_seconds(lambda: run_polylsq().stderr, 0.5)
        baseline_times = (
            measure_seconds(run_polars_ols, 0.3),
            measure_seconds(lambda: run_statsmodels().bse, 0.3) * n / subset_size,
        )
        speedups = (format_ratio(time / measured) for time in baseline_times)
        print_row(f"{n:,}", format_duration(measured), *speedups)


def measure_selection_error(row_counts):
    """Five synthetic signals at even and uneven x, each with 20 draws of noise."""
    signals = (
        lambda t: np.sin(4 * np.pi * t),
        lambda t: 2 * np.exp(-(((t - 0.5) / 0.07) ** 2)) + t,
        lambda t: np.sin(12 * t * t + 1),
        lambda t: 2 * np.sqrt(t * (1 - t)) * np.sin(2.1 * np.pi / (t + 0.25)),
        lambda t: np.exp(2 * t) / 3,
    )
    methods = {"uniform": {}, "trailing": {"align": "trailing"}, "tricube": {"kernel": "tricube"}}
    print_header(
        '`window="auto"`: RMS error relative to the best fixed window, median and worst of 10',
        *("points", *methods),
    )

    def compute_ratio(x, signal, noise, options):
        sizes = np.unique(np.geomspace(5, len(x), 20).astype(int) | 1).tolist()
        fits = (pls.smooth(x, signal + noise, window=w, **options) for w in ["auto", *sizes])
        errors = [np.sqrt(np.mean((fit.value - signal)[3:] ** 2)) for fit in fits]
        return errors[0] / np.nanmin(errors[1:])

    for n in row_counts:
        rng, cells = np.random.default_rng(0), []
        grids, noise = (np.linspace(0, 1, n), np.sort(rng.random(n))), rng.normal(0, 0.2, (n, 20))
        for options in methods.values():
            ratios = [
                compute_ratio(x, f(x)[:, None], noise, options) for x in grids for f in signals
            ]
            cells.append(f"{np.median(ratios):.2f}, {max(ratios):.2f}")
        print_row(f"{n:,}", *cells)


def measure_options_and_inputs():
    x, y = generate_sinusoid(MILLION)
    rng = np.random.default_rng(1)
    run_default = lambda: pls.smooth(x, y, 2, window=101)
    y_with_nan = np.where(rng.random(MILLION) < 0.05, np.nan, y)
    outages = np.where(x // 50_000 % 2, np.nan, y)
    dates = (x * 1e9 + 1.8e18).astype("M8[ns]")
    weights, order = rng.uniform(0.5, 2, MILLION), rng.permutation(MILLION)
    shuffled = x[order], y[order]
    frame = pl.DataFrame({"x": x, "y": y, "key": rng.integers(0, 1000, MILLION)})
    pandas = frame.to_pandas()
    calls = {
        "even step": lambda: pls.smooth(1, y, 2, window=101),
        "`span`": lambda: pls.smooth(x, y, 2, span=101),
        "dates, `span`": lambda: pls.smooth(dates, y, 2, span="101s"),
        "second derivative": lambda: pls.smooth(x, y, 2, window=101, derivative=2),
        "`weights`": lambda: pls.smooth(x, y, 2, window=101, weights=weights),
        "5% NaN": lambda: pls.smooth(x, y_with_nan, 2, window=101),
        "long outages, window 10,001": lambda: pls.smooth(x, outages, 2, window=10_001),
        "shuffled rows": lambda: pls.smooth(*shuffled, 2, window=101),
        "1,000 series": lambda: pls.smooth(x[:1000], y.reshape(1000, -1), 2, window=101),
        "Polars": lambda: pls.smooth("x", "y", 2, window=101, data=frame),
        "pandas": lambda: pls.smooth("x", "y", 2, window=101, data=pandas),
        "1,000 interleaved groups": lambda: pls.smooth("x", "y", window=101, data=frame, by="key"),
        **{f"degree {d}": lambda d=d: pls.smooth(x, y, d, window=101) for d in (4, 6)},
        '`window="auto"`': lambda: pls.smooth(x, y, 2, window="auto"),
        '`loss="bisquare"`': lambda: pls.smooth(x, y, 2, window=101, loss="bisquare"),
    }
    print_header(
        "A million points, centred window of 101: time over the plain smooth's", "input", "time"
    )
    for name, call in calls.items():
        print_row(
            name,
            format_ratio(
                measure_time_ratio(lambda: call().stderr, lambda: run_default().stderr, 0.3)
            ),
        )

    print_header("Groups and spikes, per point", "job", "polylsq", "peer", "longer")
    grouped = lambda: pls.smooth("x", "y", window=101, align="trailing", data=frame, by="key")
    polylsq_time = measure_seconds(lambda: grouped().table(), 0.3)
    baseline_time = measure_seconds(lambda: smooth_with_polars_ds(frame, 101, "key"), 0.3)
    print_row(
        "1,000 groups, as a table",
        format_duration(polylsq_time),
        "polars-ds",
        format_ratio(baseline_time / polylsq_time),
    )
    spiked, subset_size = y + 50 * (rng.random(MILLION) < 0.01), 5000
    robust = lambda: pls.smooth(x, spiked, 1, window=101, loss="bisquare").value
    run_lowess = lambda: lowess(
        spiked[:subset_size], x[:subset_size], 101 / subset_size, it=3, return_sorted=False
    )
    for actual in (robust(), run_lowess()):
        assert abs(actual - np.sin(x[: len(actual)] / 3000)).max() < 0.15
    polylsq_time = measure_seconds(robust, 0.3)
    baseline_time = measure_seconds(run_lowess, 0.3) * MILLION / subset_size
    print_row(
        "a robust line",
        format_duration(polylsq_time),
        "statsmodels `lowess`",
        format_ratio(baseline_time / polylsq_time),
    )


def measure_scaling():
    print_header("Growth, per point", "points", "window", "time", "memory, results included")
    windows = [(MILLION, window) for window in (11, 101, 1001, 10_001, 100_001)]
    for n, window in [(MILLION // 10, 101), *windows, (10 * MILLION, 101)]:
        x, y = generate_sinusoid(n)
        call = lambda: pls.smooth(x, y, 2, window=window).stderr
        time, megabytes = measure_seconds(call, 0.4), measure_peak_megabytes(call)[1]
        print_row(
            f"{n:,}", f"{window:,}", f"{time / n * 1e9:.0f} ns", f"{megabytes / n * 1e6:.0f} bytes"
        )


def measure_long_run_error():
    x, y = generate_sinusoid(100 * MILLION)
    x += 1.8e9
    y[MILLION // 2 :: MILLION] = 1e37
    print_header(
        "After 100 million steps at Unix times, with a spike of 1e37 in each million",
        *("window", "worst error of 100 late windows, in standard errors"),
    )
    for window in (11, 1001):
        just_after_spike = len(x) - MILLION // 2 + window + np.arange(50)
        rows = [*just_after_spike, *range(len(x) - 50, len(x))]
        print_row(window, f"{check_smooth(x, y, window, rows):.0e}")


def measure_commands():
    print_header(
        "Whole processes, CSV to CSV",
        *("rows", "`polylsq smooth`, five new columns", "memory", "polars-ds script, one"),
    )
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "in.csv"), Path(directory, "out.csv")
        command = [*COMMAND, "smooth", source, "--window", 101, "--align", "trailing", "-o", target]
        for n in (MILLION, 1000):
            x, y = generate_sinusoid(n)
            pl.DataFrame({"x": x, "y": y}).write_csv(source)
            _, polylsq_time, megabytes = measure_process(command, 3)
            assert compute_max_error(x, y, 101, pl.read_csv(target)["value"], [n - 1])[1] <= 1
            baseline_time = measure_process(
                [sys.executable, "-c", BASELINE_SCRIPT, source, target], 3
            )[1]
            print_row(
                f"{n:,}",
                format_duration(polylsq_time),
                f"{megabytes:.0f} MB",
                format_ratio(baseline_time / polylsq_time),
            )


def print_headline():
    compare_with_baselines([(100, 11, 0.1), (MILLION, 101, 0.1)])
    compare_rolling_regression([1000, MILLION])
    measure_selection_error([30, 100, 1000])


def main():
    large_cases = [(MILLION, window, 0.1) for window in (11, 101, 1001)]
    compare_with_baselines([(100, 11, 0.1), (10_000, 101, 0.1), *large_cases, (MILLION, 101, 1e-9)])
    compare_rolling_regression([1000, 100_000, MILLION])
    measure_selection_error([30, 100, 1000, 5000])
    measure_options_and_inputs()
    measure_scaling()
    measure_long_run_error()
    measure_commands()
