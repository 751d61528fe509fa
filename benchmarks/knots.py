"""The search for knots: speed against pwlf, and its growth with the rows and the knots."""

import time
from importlib.metadata import version

import numpy as np
import pwlf
from harness import format_duration, format_ratio, measure_seconds, print_header, print_row

import polylsq as pls

NOISE = 0.05


def generate_rows(row_count, knot_count, has_jumps=False):
    """Return synthetic x and y, and the SSR of the true curve."""
    rng = np.random.default_rng(0)
    x = np.sort(rng.random(row_count))
    knots = (np.arange(knot_count) + rng.uniform(0.7, 1.3, knot_count)) / (knot_count + 1)
    values = np.arange(knot_count + 2) % 2 * rng.uniform(0.5, 1, knot_count + 2)
    curve = values[knots.searchsorted(x)] if has_jumps else np.interp(x, [0, *knots, 1], values)
    noise = rng.normal(0, NOISE, row_count)
    return x, curve + noise, noise @ noise


def measure_search(row_count, knot_count, degree=1, **options):
    x, y, true_ssr = generate_rows(row_count, knot_count, options.get("continuity") == -1)
    results = []
    call = lambda: results.append(pls.fit(x, y, degree, knot_count=knot_count, **options).ssr)
    seconds = measure_seconds(call, 0.5, 2)
    assert results[-1] <= true_ssr
    return seconds, results[-1]


def print_headline():
    title = f"A search for three knots, with intervals (pwlf {version('pwlf')})"
    print_header(title, "rows", "polylsq", "per row", "pwlf", "times longer")
    for row_count in 100, 20_000, 200_000, 2_000_000:
        seconds, ssr = measure_search(row_count, 3)
        peer_cells = "", ""
        if row_count <= 20_000:
            model = pwlf.PiecewiseLinFit(*generate_rows(row_count, 3)[:2], seed=0)
            start = time.perf_counter()
            model.fit(4)
            peer_seconds = time.perf_counter() - start
            assert ssr <= model.ssr * (1 + 1e-6)
            peer_cells = format_duration(peer_seconds), format_ratio(peer_seconds / seconds)
        durations = format_duration(seconds), format_duration(seconds / row_count)
        print_row(f"{row_count:,}", *durations, *peer_cells)


def main():
    print_headline()
    print_header("Other searches", "rows", "knots", "model", "time")
    for row_count, knot_count in (20_000, 10), (20_000, 50):
        seconds = measure_search(row_count, knot_count, min_piece_rows=10)[0]
        print_row(f"{row_count:,}", knot_count, "continuous lines", format_duration(seconds))
    for row_count in 100, 20_000, 2_000_000:
        seconds = measure_search(row_count, 3, 0, continuity=-1)[0]
        print_row(f"{row_count:,}", 3, "levels with jumps", format_duration(seconds))
