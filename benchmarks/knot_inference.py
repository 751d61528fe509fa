"""How often the automatic knot count is right, and intervals and bands cover the truth."""

import itertools

import numpy as np
from harness import print_header, print_row
from scipy import signal

import polylsq as pls

SERIES_COUNT, ROW_COUNT, KNOT = 400, 100, 0.6
# The first seed of each part. No constant of the criterion was chosen with these seeds.
SHORT_LINE_SEED, LONG_LINE_SEED, KNOT_SEED = 7100, 7105, 7107
CORRELATIONS = 0, 0.6
MIN_NO_KNOT_RATES = 0.95, 0.85
MIN_CORRELATED_ROWS = 30


def simulate_fits(seed, truth, correlation, degree, knot_count):
    """Fit `truth` plus stationary AR(1) noise of variance 1, with the default `errors="auto"`."""
    innovations = np.random.default_rng(seed).normal(size=(len(truth) + 50, SERIES_COUNT))
    noise = signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations, axis=0)
    x, y = np.linspace(0, 1, len(truth)), truth[:, None] + noise[50:]
    return pls.fit(x, y, degree, knot_count=knot_count, errors="auto", axis=0)


def measure_count_rate(seed, truth, correlation, degree, expected_count):
    knots = simulate_fits(seed, truth, correlation, degree, "auto").knots
    return np.mean(np.isfinite(knots).sum(axis=1) == expected_count)


def measure_coverage(seed, x, truth, correlation, degree):
    """Return the coverage of the knot's interval, and the mean coverage of the band."""
    fits = simulate_fits(seed, truth, correlation, degree, 1)
    (low, high), band = fits.knot_intervals[:, 0].T, fits.predict(x)
    is_in_band = (band.low <= truth) & (truth <= band.high)
    return np.mean((low <= KNOT) & (high >= KNOT)), is_in_band.mean()


def print_rates(truth, row_count, measure, rates):
    cells = ("" if rate is None else f"{rate:.1%}" for rate in rates)
    print_row(truth, f"{row_count:,}", measure, *cells)


def print_title(title):
    title += f", in {SERIES_COUNT} synthetic series per cell"
    print_header(title, "truth", "rows", "measure", "independent noise", "AR(1) noise of 0.6")


def print_no_knot_rates(row_count, seeds):
    line, rates = np.linspace(0, 3, row_count), [None, None]
    for index, correlation in enumerate(CORRELATIONS):
        if not correlation or row_count >= MIN_CORRELATED_ROWS:
            rates[index] = measure_count_rate(next(seeds), line, correlation, 1, 0)
            assert rates[index] >= MIN_NO_KNOT_RATES[index], (row_count, rates)
    print_rates("straight line", row_count, '`"auto"` finds no knot', rates)


def print_headline():
    print_title("Searched knots")
    seeds = itertools.count(SHORT_LINE_SEED)
    for row_count in 12, 30, 100:
        print_no_knot_rates(row_count, seeds)
    seeds = itertools.count(KNOT_SEED)
    x = np.linspace(0, 1, ROW_COUNT)
    for name, truth, degree in (
        ("kink", 10 * np.maximum(x - KNOT, 0), 1),
        ("jump", 2 * (x > KNOT), 0),
    ):
        rates = [measure_count_rate(next(seeds), truth, value, degree, 1) for value in CORRELATIONS]
        print_rates(name, ROW_COUNT, '`"auto"` finds exactly one knot', rates)
        results = [measure_coverage(next(seeds), x, truth, value, degree) for value in CORRELATIONS]
        knot_rates, band_rates = zip(*results, strict=True)
        print_rates(name, ROW_COUNT, "coverage of the 95% knot interval", knot_rates)
        print_rates(name, ROW_COUNT, "mean coverage of the 95% band", band_rates)


def main():
    print_headline()
    print_title("Long straight lines")  # these take several minutes
    print_no_knot_rates(2000, itertools.count(LONG_LINE_SEED))
