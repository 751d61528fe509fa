"""Degree selection rates and interval coverage, in simulation and on real data."""

import numpy as np
import statsmodels.api as sm
from harness import print_header, print_row
from numpy.polynomial.chebyshev import chebval

import polylsq as pls

TRIAL_COUNT = 4000
STANDARDS = np.array([1, 2, 5, 10, 50, 100, 500, 1000.0])
rng = np.random.default_rng(20270108)


def draw_noise(x, rho=0.0):
    """Unit normal noise whose correlation is rho to the power of the distance in x."""
    noise = rng.normal(size=(len(x), TRIAL_COUNT))
    for index, correlation in enumerate(rho ** np.diff(x), 1):
        noise[index] = correlation * noise[index - 1] + np.sqrt(1 - correlation**2) * noise[index]
    return noise


def create_cases():
    """Yield each case's name, x, true values, true degree and noise."""
    for name, truth, degree, relative_sigma in (
        ("Line on 8 standards from 1 to 1,000, noise 5% of y", STANDARDS, 1, 0.05),
        ("Parabola on those, noise 2% of y", STANDARDS - STANDARDS**2 / 4000, 2, 0.02),
    ):
        yield (
            name,
            STANDARDS,
            truth,
            degree,
            relative_sigma * truth[:, None] * draw_noise(STANDARDS),
        )
    x = np.linspace(-1, 1, 22)
    noise = draw_noise(x) + 40 * (x == 1)[:, None]
    yield "Cubic on 22 rows, the last off by 40 sigma", x, chebval(x, [0, 9, 4, 4]), 3, noise
    for row_count, rho in ((200, 0.9), (200, 0.6), (50, 0.9), (30, 0.5)):
        x = np.arange(float(row_count))
        yield (
            f"Line on {row_count} rows, AR(1) at {rho}",
            x,
            20 * x / row_count,
            1,
            draw_noise(x, rho),
        )
    x = np.arange(200.0)
    noise = draw_noise(x, 0.97) + draw_noise(x)
    yield "Line on 200 rows, AR(1) at 0.97 plus as much white noise", x, x / 10, 1, noise
    noise = draw_noise(x) + 5 * np.sin(x[:, None] / 10 + rng.uniform(0, 2 * np.pi, TRIAL_COUNT))
    yield "Line on 200 rows, with 3.2 cycles of 5 sigma", x, x / 10, 1, noise
    for name, row_count, degree in (("Line", 8, 1), ("Cubic", 30, 3), ("Quintic", 200, 5)):
        x = np.linspace(-1, 1, row_count)
        truth = chebval(x, [5] * (degree + 1))
        yield f"{name} on {row_count} rows, independent noise", x, truth, degree, draw_noise(x)


def choose_by_bic(x, y):
    """The degree selected by the criterion that assumes independent noise."""
    row_count = len(x)
    basis = np.linalg.qr(np.polynomial.chebyshev.chebvander(2 * (x - x[0]) / np.ptp(x) - 1, 10))[0]
    scores = []
    for term_count in range(1, min(11, row_count - 2) + 1):
        ssr = ((y - basis[:, :term_count] @ (basis[:, :term_count].T @ y)) ** 2).sum(axis=0)
        scores.append(
            row_count * np.log(ssr)
            + term_count * np.log(row_count) * row_count / (row_count - term_count - 1)
        )
    return np.argmin(scores, axis=0)


def measure_degrees():
    print_header(
        f"The default fit, in {TRIAL_COUNT:,} trials",
        *("Data", "Right degree", "If independent noise is assumed"),
        "95% confidence band, at its worst row",
    )
    for name, x, truth, degree, noise in create_cases():
        fit = pls.fit(x, y := truth[:, None] + noise)
        band = fit.predict(x)
        coverage = ((band.low <= truth) & (truth <= band.high)).mean(axis=0).min()
        rates = np.mean(fit.degree == degree), np.mean(choose_by_bic(x, y) == degree), coverage
        print_row(name, *(f"{rate:.0%}" for rate in rates))


def measure_slope_coverage():
    print_header(
        f"`errors='ar1'`: coverage of a slope's 95% interval, in {TRIAL_COUNT:,} trials",
        *("Rows", "Correlation", "Even steps", "A third missing"),
    )
    for row_count in (30, 100, 1000):
        for rho in (0, 0.5, 0.9):
            even = np.arange(row_count)
            gapped = np.sort(rng.choice(row_count * 3 // 2, row_count, replace=False))
            fits = (pls.fit(x, draw_noise(x, rho), 1, errors="ar1") for x in (even, gapped))
            print_row(
                f"{row_count:,}", rho, *(f"{np.mean(fit.pvalues[:, 1] > 0.05):.1%}" for fit in fits)
            )


def load_series():
    """Every time series in the data sets that statsmodels installs."""
    for name in ("macrodata", "co2", "sunspots", "nile", "danish_data", "interest_inflation",
                 "copper", "longley"):  # fmt: skip
        frame = getattr(sm.datasets, name).load_pandas().data
        for column in frame:
            if column.lower() not in ("year", "quarter", "time"):
                yield frame[column].to_numpy(float)
    yield sm.datasets.elnino.load_pandas().data.iloc[:, 1:].to_numpy().ravel()


def run_backtests():
    print_header(
        "Real series: forecasting the last fifth from the rest",
        *("Rows", "Series", "RMS error under half the range of y"),
    )
    results = []
    for y in load_series():
        x, split = np.arange(len(y)), len(y) * 4 // 5
        error = np.sqrt(np.nanmean((pls.fit(x[:split], y[:split])(x[split:]) - y[split:]) ** 2))
        results.append((len(y) >= 100, error < (np.nanmax(y) - np.nanmin(y)) / 2))
    is_long, is_accurate = np.array(results).T
    for name, is_selected in (("100 or more", is_long), ("16 to 55", ~is_long)):
        print_row(name, is_selected.sum(), is_accurate[is_selected].sum())


def main():
    measure_degrees()
    measure_slope_coverage()
    run_backtests()


print_headline = main
