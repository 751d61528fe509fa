"""A synthetic target that cruises, brakes and accelerates, measured by radar with sigma 5 m.

Prints the measurements as CSV. Given a directory, saves the manual's plots there instead.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import polylsq as pls

SIGMA = 5.0


def simulate_measurements():
    """Irregular times in seconds, and ranges in metres with a dropout and six outliers."""
    rng = np.random.default_rng(7)
    t = np.round(np.cumsum(rng.uniform(0.25, 0.75, 240)), 2)

    def compute_displacement(start, stop, acceleration):
        return acceleration / 2 * (np.maximum(t - start, 0) ** 2 - np.maximum(t - stop, 0) ** 2)

    z = (
        200
        + 12 * t
        + compute_displacement(35, 45, -2.2)
        + compute_displacement(80, 86, 3)
        + rng.normal(0, SIGMA, len(t))
    )
    z[[30, 52, 53, 118, 145, 205]] += [140, -170, 120, 160, -110, -150]
    z[128:136] = np.nan
    return t, np.round(z, 1)


def save_plots(output_directory):
    t, z = simulate_measurements()
    rows = pl.DataFrame({"t": (t * 1000).round().astype("m8[ms]"), "range (m)": z})
    results = {
        "smooth": pls.smooth(data=rows, span="14s", derivative=1, loss="bisquare"),
        "track": pls.track(data=rows, degree=1, sigma=SIGMA, process_noise=2, gate=0.999),
    }
    for name, result in results.items():
        result.plot().savefig(output_directory / f"{name}.png", dpi=90)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        save_plots(Path(sys.argv[1]))
    else:
        print("t,range")
        for time, reading in zip(*simulate_measurements(), strict=True):
            print(f"{time},{'' if np.isnan(reading) else reading}")
