"""The default fit, which selects its degree and noise model, against a fit of degree 10."""

import numpy as np
import statsmodels.api as sm
from harness import (
    format_duration,
    format_ratio,
    measure_peak_megabytes,
    measure_seconds,
    measure_time_ratio,
    print_header,
    print_row,
)
from scipy.signal import lfilter

import polylsq as pls

NOISE_KINDS = ("independent", "heteroscedastic", "autocorrelated")
# The shape of y, and whether the rows are shuffled.
HEADLINE_CASES = {
    "100": ((100,), False),
    "1 million": ((1_000_000,), False),
    "100 by 10,000 series": ((100, 10_000), False),
}
OTHER_CASES = {
    "10,000": ((10_000,), False),
    "10 million, sorted": ((10_000_000,), False),
    "10 million, shuffled": ((10_000_000,), True),
    "100 by 100,000 series": ((100, 100_000), False),
}


def create_data(shape, noise_kind, is_shuffled=False):
    """A synthetic parabola."""
    rng = np.random.default_rng(shape[0])
    x, noise = np.linspace(0, 10, shape[0]), rng.normal(size=shape)
    column = x.reshape(-1, *[1] * (len(shape) - 1))
    if noise_kind == "heteroscedastic":
        noise *= 0.1 + 0.2 * column
    elif noise_kind == "autocorrelated":
        noise = lfilter([0.44], [1, -0.9], noise, axis=0)
    order = rng.permutation(len(x)) if is_shuffled else slice(None)
    return x[order], np.ascontiguousarray((1 + 2 * column - column**2 + noise)[order])


def check_fit(fit, noise_kind):
    assert np.mean(fit.degree == 2) > 0.85 and np.mean(fit.noise_model == noise_kind) > 0.85


def measure_cost(cases):
    print_header(
        "The default fit: time, and its ratio to that of a fit of degree 10",
        *("Rows", *(f"{kind.capitalize()} noise" for kind in NOISE_KINDS), "Peak MB"),
    )
    for name, (shape, is_shuffled) in cases.items():
        cells, peaks = [], []
        for noise_kind in NOISE_KINDS:
            x, y = create_data(shape, noise_kind, is_shuffled)
            automatic, fixed = lambda: pls.fit(x, y), lambda: pls.fit(x, y, 10)
            fit, peak = measure_peak_megabytes(automatic)
            check_fit(fit, noise_kind)
            peaks.append(peak)
            time = measure_seconds(automatic)
            cost = (
                measure_time_ratio(automatic, fixed) if time < 1 else time / measure_seconds(fixed)
            )
            cells.append(f"{format_duration(time)}, {format_ratio(cost)}")
        print_row(name, *cells, f"{max(peaks):.0f}")


def compare_ar1():
    print_header(
        "`errors='ar1'` at degree 2", "Rows", "polylsq", "Times faster than statsmodels' `GLSAR`"
    )
    for row_count in (100, 10_000, 1_000_000):
        x, y = create_data((row_count,), "autocorrelated")
        run_polylsq = lambda: pls.fit(x, y, 2, errors="ar1").stderr
        run_baseline = lambda: (
            sm.GLSAR(y, np.vander(x, 3, increasing=True), 1).iterative_fit(10).bse
        )
        # GLSAR takes its estimate of rho as exact, which gives smaller errors on few rows.
        np.testing.assert_allclose(
            run_baseline(), run_polylsq(), rtol=0.7 if row_count == 100 else 0.15
        )
        print_row(
            f"{row_count:,}",
            format_duration(time := measure_seconds(run_polylsq)),
            format_ratio(measure_seconds(run_baseline) / time),
        )


def print_headline():
    measure_cost(HEADLINE_CASES)


def main():
    measure_cost(HEADLINE_CASES | OTHER_CASES)
    compare_ar1()
