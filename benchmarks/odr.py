"""Fits of synthetic data with errors in x, beside ODRPACK."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import odrpack
import polars as pl
from harness import format_duration, format_ratio, measure_seconds, print_header, print_row

import polylsq as pls

ROW_COUNT, SERIES_COUNT, SERIES_ROWS = 100_000, 1000, 30
COEF = [1, 2, 0.5]
MAX_DIFFERENCE = 0.05  # in standard errors; ODRPACK stops at its default tolerances


def generate_columns(shape):
    rng = np.random.default_rng(0)
    true_x = rng.uniform(-1, 1, shape)
    sigma_x, sigma = rng.uniform(0.01, 0.03, (2, *shape))
    y = np.polynomial.polynomial.polyval(true_x, COEF)
    return rng.normal(true_x, sigma_x), rng.normal(y, sigma), sigma, sigma_x


JACOBIANS = {
    "jac_beta": lambda x, beta: np.array([np.ones_like(x), x, x * x]),
    "jac_x": lambda x, beta: beta[1] + 2 * beta[2] * x,
}


def fit_with_odrpack(x, y, sigma, sigma_x, **jacobians):
    """It starts from the ordinary fit, as polylsq does."""
    return odrpack.odr_fit(
        lambda x, beta: beta[0] + x * (beta[1] + x * beta[2]),
        x,
        y,
        np.polyfit(x, y, 2, w=1 / sigma)[::-1].copy(),
        weight_x=1 / sigma_x**2,
        weight_y=1 / sigma**2,
        **jacobians,
    ).beta


def fit_arrays(x, y, sigma, sigma_x):
    return pls.fit(x, y, 2, sigma=sigma, sigma_x=sigma_x)


def fit_table(data):
    return pls.fit("x", "y", 2, data=data, sigma="sigma", sigma_x="sigma_x")


def compare_fits(label, fit, fit_peer):
    """The peer's time is the lower of those with analytic and with numerical Jacobians."""
    result, peers = fit(), (partial(fit_peer, **JACOBIANS), fit_peer)
    assert np.abs((result.coef - peers[0]()) / result.stderr).max() < MAX_DIFFERENCE
    seconds = measure_seconds(fit)
    peer_seconds = min(measure_seconds(peer, 0.5) for peer in peers)
    times = map(format_duration, (seconds, peer_seconds))
    print_row(label, *times, format_ratio(peer_seconds / seconds))


def print_headline():
    print_header("A parabola with errors in x and y", "input", "polylsq", "odrpack", "ratio")
    for row_count in (10, 100, 1000, ROW_COUNT, 10 * ROW_COUNT):
        columns = generate_columns((row_count,))
        calls = partial(fit_arrays, *columns), partial(fit_with_odrpack, *columns)
        compare_fits(f"{row_count:,} rows", *calls)
    batch = generate_columns((SERIES_COUNT, SERIES_ROWS))
    compare_fits(
        f"{SERIES_COUNT:,} series of {SERIES_ROWS} rows",
        lambda: fit_arrays(*(column.T for column in batch)),
        lambda **options: [fit_with_odrpack(*rows, **options) for rows in zip(*batch, strict=True)],
    )
    frame = pl.DataFrame(list(generate_columns((ROW_COUNT,))), ["x", "y", "sigma", "sigma_x"])
    compare_fits(
        f"a frame of {ROW_COUNT:,} rows",
        lambda: fit_table(frame),
        lambda **options: fit_with_odrpack(*map(pl.Series.to_numpy, frame), **options),
    )
    with tempfile.TemporaryDirectory() as directory:
        frame.write_csv(path := Path(directory, "rows.csv"))
        compare_fits(
            f"a CSV file of {ROW_COUNT:,} rows",
            lambda: fit_table(path),
            lambda **options: fit_with_odrpack(*map(np.asarray, pl.read_csv(path)), **options),
        )


main = print_headline
