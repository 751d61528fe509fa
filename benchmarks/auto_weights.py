"""How often 95% inverse intervals under weights="auto" contain the true x."""

import itertools

import numpy as np
from harness import print_header, print_row
from scipy import special

import polylsq as pls

SERIES_COUNT, CHUNK_SERIES = 1000, 25
FIRST_SEED = 8200  # no constant of the estimator was chosen with these seeds
DESIGNS = (6, 1), (10, 1), (6, 2), (8, 3), (6, 6)  # levels and replicates
RATIOS = 0, 3, 10, 30, 100  # s1/s0
TOP_SIGMA = 0.03
ENDS = np.array([0.0, 1.0])
MIN_COVERAGE = 0.9


def measure_coverage(seed, x, ratio):
    """The coverage at each end. Each chunk of fits inverts its own share of the readings."""

    def compute_sigma(at):
        return TOP_SIGMA * np.hypot(1, ratio * at) / np.hypot(1, ratio)

    rng = np.random.default_rng(seed)
    y = x[:, None] + compute_sigma(x)[:, None] * rng.normal(size=(len(x), SERIES_COUNT))
    fits = pls.fit(x, y, 1, weights="auto")
    deviates = rng.permutation(special.ndtri((np.arange(SERIES_COUNT) + 0.5) / SERIES_COUNT))
    readings, rates = ENDS + compute_sigma(ENDS) * deviates[:, None], []
    for start in range(0, SERIES_COUNT, CHUNK_SERIES):
        chunk = slice(start, start + CHUNK_SERIES)
        interval = fits[chunk].inverse(readings[chunk])
        rates.append(((interval.low <= ENDS) & (interval.high >= ENDS)).mean(axis=(0, 1)))
    return np.mean(rates, axis=0)


def format_rate(rate):
    return f"{100 * rate:.1f}" if 0.92 <= round(rate, 3) <= 0.98 else f"**{100 * rate:.1f}**"


def print_headline():
    title = "Coverage in percent, at the blank and at the highest standard"
    print_header(title, "spacing", "levels", "replicates", *(f"s1/s0 = {r}" for r in RATIOS))
    seeds = itertools.count(FIRST_SEED)
    for spacing, (level_count, replicates) in itertools.product(("linear", "geometric"), DESIGNS):
        levels = np.linspace(0, 1, level_count)
        if spacing == "geometric":
            levels[1:] = np.geomspace(0.01, 1, level_count - 1)
        rates = [measure_coverage(next(seeds), levels.repeat(replicates), r) for r in RATIOS]
        assert np.min(rates) >= MIN_COVERAGE, rates
        cells = (", ".join(map(format_rate, pair)) for pair in rates)
        print_row(spacing, level_count, replicates, *cells)


def main():
    print_headline()
