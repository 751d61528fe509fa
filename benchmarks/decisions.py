"""Robust fits, sandwich errors, diagnostics and calibration, against statsmodels and SciPy."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import statsmodels.api as sm
from harness import (
    COMMAND,
    format_duration,
    format_ratio,
    measure_peak_megabytes,
    measure_process,
    measure_seconds,
    print_header,
    print_row,
)
from scipy import optimize, stats

import polylsq as pls

NORMS = {
    "huber": sm.robust.norms.HuberT,
    "bisquare": sm.robust.norms.TukeyBiweight,
}
OPTIONS = [
    {"loss": "huber"},
    {"loss": "bisquare"},
    {"errors": "hc3"},
    {"errors": "hac", "lags": 20},
]
BASELINE_SCRIPT = """
import sys, numpy as np, pandas as pd, statsmodels.api as sm
x, y = pd.read_csv(sys.argv[1]).to_numpy().T
print(sm.RLM(y, np.vander(x, 3), sm.robust.norms.TukeyBiweight()).fit().params[0])
"""


def generate_parabola(n, outlier_fraction=0.05):
    rng = np.random.default_rng(n)
    x = np.sort(rng.uniform(0, 10, n))
    y = 1 + 2 * x - 0.05 * x**2 + rng.normal(0, 0.3, n)
    return x, y + 8 * (rng.random(n) < outlier_fraction)


def compute_statsmodels_stderr(x, y, loss=None, errors=None, lags=None):
    columns = np.vander(x, 3, increasing=True)
    if loss:
        return sm.RLM(y, columns, NORMS[loss]()).fit().bse
    keywords = lags and {"maxlags": lags, "use_correction": False}
    return sm.OLS(y, columns).fit(cov_type=errors.upper(), cov_kwds=keywords).bse


def measure_estimators():
    sizes = (100, 10_000, 1_000_000)
    print_header(
        "Robust fits and sandwich errors, degree 2: times faster than statsmodels",
        "Option",
        *(f"{n:,} points" for n in sizes),
        *("Time for 1 million", "10 million, per point"),
    )
    for options in OPTIONS:
        cells = []
        for x, y in map(generate_parabola, sizes):
            run_polylsq = lambda: pls.fit(x, y, 2, **options).stderr
            run_baseline = lambda: compute_statsmodels_stderr(x, y, **options)
            np.testing.assert_allclose(run_polylsq(), run_baseline(), rtol=1e-4)  # RLM stops early
            polylsq_time = measure_seconds(run_polylsq)
            cells.append(format_ratio(measure_seconds(run_baseline) / polylsq_time))
        x, y = generate_parabola(10_000_000)
        name = ", ".join(f"`{key}={value!r}`" for key, value in options.items())
        print_row(
            name,
            *cells,
            format_duration(polylsq_time),
            f"{format_ratio(measure_seconds(run_polylsq) / polylsq_time / 10)} as long",
        )


def measure_diagnostics():
    print_header(
        "`diagnose`, degree 2",
        *("Points", "Influence", "Times faster than statsmodels"),
        *("Influence and every test", "Per point", "Peak MB"),
    )
    for n in (100, 10_000, 100_000, 1_000_000, 10_000_000):
        x, y = generate_parabola(n, outlier_fraction=0)
        run_polylsq = lambda: pls.fit(x, y, 2).diagnose(x, y).cooks_distance
        run_baseline = lambda: sm.OLS(y, np.vander(x, 3)).fit().get_influence().cooks_distance[0]
        np.testing.assert_allclose(run_polylsq(), run_baseline(), rtol=1e-6, atol=1e-15)
        run_all_tests = lambda: repr(pls.fit(x, y, 2).diagnose(x, y))
        polylsq_time = measure_seconds(run_polylsq)
        total_time = measure_seconds(run_all_tests)
        peak = measure_peak_megabytes(run_all_tests)[1]
        cells = (
            format_ratio(measure_seconds(run_baseline) / polylsq_time),
            format_duration(total_time),
            format_duration(total_time / n),
            f"{peak:.0f}",
        )
        print_row(f"{n:,}", format_duration(polylsq_time), *cells)


def invert_with_scipy(x, y, readings):
    fit = sm.OLS(y, np.vander(x, 3)).fit()
    coef, cov, t = fit.params, fit.cov_params(), stats.t.ppf(0.975, fit.df_resid)

    def compute_band_distance(at, reading, side):
        powers = np.array([at * at, at, 1])
        return powers @ coef + side * t * np.sqrt(powers @ cov @ powers + fit.scale) - reading

    return [
        [optimize.brentq(compute_band_distance, -2, 15, (y0, side)) for y0 in readings]
        for side in (0, 1, -1)
    ]


def measure_calibration():
    print_header(
        "Fit 20 standards, and invert", "Readings", "polylsq", "Times faster than `brentq`"
    )
    x, y = generate_parabola(20, outlier_fraction=0)
    for count in (1, 100, 10_000):
        readings = np.linspace(4, 14, count)
        run_polylsq = lambda: pls.fit(x, y, 2).inverse(readings)
        run_baseline = lambda: invert_with_scipy(x, y, readings)
        actual = run_polylsq()
        np.testing.assert_allclose(
            [actual.value, actual.low, actual.high], run_baseline(), rtol=1e-9
        )
        print_row(
            f"{count:,}",
            format_duration(polylsq_time := measure_seconds(run_polylsq)),
            format_ratio(measure_seconds(run_baseline) / polylsq_time),
        )


def measure_command():
    print_header(
        "`polylsq fit --loss bisquare` on a CSV file, with its checks",
        *("Rows", "polylsq", "Times faster than pandas and statsmodels"),
    )
    with tempfile.TemporaryDirectory() as directory:
        for n in (100, 1_000_000):
            x, y = generate_parabola(n)
            pl.DataFrame({"x": x, "y": y}).write_csv(path := Path(directory) / "rows.csv")
            output, polylsq_time, _ = measure_process(
                [*COMMAND, "fit", path, "-d2", "--loss=bisquare", "--json"], 3
            )
            baseline_output, baseline_time, _ = measure_process(
                [sys.executable, "-c", BASELINE_SCRIPT, path], 2
            )
            np.testing.assert_allclose(
                json.loads(output)["coef"][2], float(baseline_output), rtol=1e-4
            )
            print_row(
                f"{n:,}", format_duration(polylsq_time), format_ratio(baseline_time / polylsq_time)
            )


def print_headline():
    measure_estimators()


def main():
    print_headline()
    measure_diagnostics()
    measure_calibration()
    measure_command()
