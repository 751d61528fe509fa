"""LOESS: local regression with a tricube kernel."""

from importlib.metadata import version

import fastlowess
import numpy as np
from harness import format_duration, format_ratio, measure_seconds, print_header, print_row
from statsmodels.nonparametric.smoothers_lowess import lowess

import polylsq as pls

CASES = (50_000, 0.3), (100, 0.3), (50_000, 15 / 50_000)  # rows and fraction
MAX_EXACT_ERROR = 1e-4  # in standard errors


def generate_series(row_count, noise=0.3):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, row_count))
    return x, np.sin(x) + rng.normal(0, noise, row_count)


def smooth_series(x, y, fraction, degree=1):
    estimate = pls.smooth(x, y, degree, kernel="tricube", window_fraction=fraction)
    return estimate.value, estimate.stderr


def list_peers(x, y, fraction):
    """Each peer's call, and whether it is exact. None computes standard errors."""
    exact = fastlowess.Lowess(fraction, iterations=0, delta=0.0, boundary_policy="noboundary")
    default = fastlowess.Lowess(fraction, iterations=0)
    return [
        (lambda: lowess(y, x, fraction, it=0, delta=0, is_sorted=True)[:, 1], True),
        (lambda: exact.fit(x, y).y, True),
        (lambda: default.fit(x, y).y, False),
    ]


def time_peer(call):
    """The minimum time and the result. A call that takes seconds runs twice."""
    results = []
    seconds = measure_seconds(lambda: results.append(call()), 0.3, max_seconds=2)
    return seconds, results[-1]


def print_headline():
    peers = ", ".join(f"{name} {version(name)}" for name in ("statsmodels", "fastlowess"))
    print_header(
        f"Degree 1: time, then how many times longer each peer takes ({peers})",
        *("rows", "window", "polylsq", "statsmodels, exact", "fastlowess, exact"),
        *("fastlowess, interpolating", "its median error, in standard errors"),
    )
    for row_count, fraction in CASES:
        x, y = generate_series(row_count)
        value, stderr = smooth_series(x, y, fraction)
        # fastlowess returns the local mean if a window is narrow compared with the range of x.
        mean = smooth_series(x, y, fraction, 0)[0]
        seconds, cells = measure_seconds(lambda: smooth_series(x, y, fraction), 0.5), []
        for call, is_exact in list_peers(x, y, fraction):
            peer_seconds, peer_value = time_peer(call)
            errors = abs(peer_value - value) / stderr
            max_error = np.minimum(errors, abs(peer_value - mean) / stderr).max()
            assert not is_exact or max_error < MAX_EXACT_ERROR, max_error
            cells.append(format_ratio(peer_seconds / seconds))
        sizes = f"{row_count:,}", f"{round(fraction * row_count):,}"
        print_row(*sizes, format_duration(seconds), *cells, f"{np.median(errors):.2g}")
    measure_scaling()


def measure_scaling():
    cases = (1, 0.3), (2, 0.3), (2, 0.0)
    labels = (f"degree {degree}, noise {noise:g}" for degree, noise in cases)
    print_header("Time per row at a fraction of 0.3", "rows", *labels)
    for row_count in (50_000, 500_000, 5_000_000):
        cells = []
        for degree, noise in cases:
            x, y = generate_series(row_count, noise)
            seconds = measure_seconds(lambda: smooth_series(x, y, 0.3, degree), 0.3, max_seconds=2)
            cells.append(f"{seconds / row_count * 1e9:.0f} ns")
        print_row(f"{row_count:,}", *cells)


main = print_headline
