"""Synthetic signals on [0, 1], and the quality of the automatic smoother on them."""

import numpy as np

import polylsq as pls

NOISE = 0.3
BUMPS = (0.2, 0.03, 2), (0.5, 0.08, 1), (0.8, 0.02, 1.5)  # centre, width, height
SIGNALS = {
    "sine": lambda x, rng: np.sin(4 * np.pi * x),
    "bumps": lambda x, rng: sum(h * np.exp(-(((x - c) / w) ** 2) / 2) for c, w, h in BUMPS),
    "Doppler": lambda x, rng: 3 * np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.15)),
    "line": lambda x, rng: 2 * x,
    "random walk": lambda x, rng: np.cumsum(rng.normal(0, 2 * np.diff(x, prepend=0) ** 0.5), 1),
}


def measure_quality(name, row_count, series_count, degree=2):
    """Return the RMS error over that of the best fixed process noise, and the band's coverage.

    Half of the series have even x, and half have uniformly random x.
    """
    rng = np.random.default_rng(row_count)
    x = np.sort(rng.random((series_count, row_count)))
    x[::2] = np.linspace(0, 1, row_count)
    truth = SIGNALS[name](x, rng).ravel()
    inputs = x.ravel(), truth + rng.normal(0, NOISE, x.size), degree
    groups = np.repeat(np.arange(series_count), row_count)
    automatic = pls.smooth(*inputs, by=groups)
    fixed = (
        pls.smooth(*inputs, by=groups, sigma=1, process_noise=process_noise)
        for process_noise in [0, *np.logspace(0, 3 * (2 * degree + 1), 31)]
    )
    best_error = min(np.linalg.norm(result.value - truth) for result in fixed)
    coverage = np.mean((automatic.low <= truth) & (truth <= automatic.high))
    return np.linalg.norm(automatic.value - truth) / best_error, coverage
