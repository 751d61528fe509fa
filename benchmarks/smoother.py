"""The Kalman smoother: speed against smoothing splines, and the quality of automatic noise."""

from importlib.metadata import version

import numpy as np
from csaps import csaps
from harness import (
    format_duration,
    format_ratio,
    measure_peak_megabytes,
    measure_seconds,
    print_header,
    print_row,
)
from scipy.interpolate import make_smoothing_spline
from scipy.signal import whittaker_henderson
from tracking.smoother_signals import SIGNALS, measure_quality
from whittaker_eilers import WhittakerSmoother

import polylsq as pls

ROW_COUNT, NOISE, PENALTY = 1_000_000, 0.3, 1e4
FIXED_NOISE = {"sigma": NOISE, "process_noise": NOISE**2 / PENALTY}
COLUMNS = ("input", "polylsq", "peer", "times longer", "difference in standard errors")


def generate_rows(row_count, is_even=False, period=1000):
    rng = np.random.default_rng(0)
    x = np.cumsum(np.ones(row_count) if is_even else rng.uniform(0.5, 1.5, row_count))
    return x, np.sin(2 * np.pi * x / period) + rng.normal(0, NOISE, row_count)


def compute_smooth(*arguments, **options):
    result = pls.smooth(*arguments, **options)
    return result.value, result.stderr


def print_comparison(label, call, peers):
    """`peers` maps a name to a call, and a limit on its RMS difference in standard errors."""
    seconds, (value, stderr) = measure_seconds(call, 2), call()
    cells = label, format_duration(seconds)
    for name, (peer, limit) in peers.items():
        results = []
        peer_seconds = measure_seconds(lambda: results.append(peer()), max_seconds=3)
        difference = np.sqrt(np.mean(((np.asarray(results[-1]) - value) / stderr) ** 2))
        assert difference < limit, (name, difference)
        print_row(*cells, name, format_ratio(peer_seconds / seconds), f"{difference:.1g}")
        cells = "", ""


def compare_fixed_noise(row_count):
    x, y = generate_rows(row_count)
    x_list, y_list = x.tolist(), y.tolist()
    print_comparison(
        f"{row_count:,} uneven rows, given noise",
        lambda: compute_smooth(x, y, 1, **FIXED_NOISE),
        {
            # Its penalty is on divided differences, which are half of the second derivative.
            "whittaker-eilers": (
                lambda: WhittakerSmoother(4 * PENALTY, 2, row_count, x_list).smooth(y_list),
                0.1,
            ),
            "csaps": (lambda: csaps(x, y, x, smooth=1 / (1 + PENALTY)), 1e-6),
        },
    )


def compare_automatic_noise(even_count, uneven_count, period):
    x, y = generate_rows(even_count, True, period)
    print_comparison(
        f"{even_count:,} even rows, automatic noise",
        lambda: compute_smooth(x, y, 1),
        {"whittaker_henderson": (lambda: whittaker_henderson(y, lamb="reml").x, 0.1)},
    )
    x, y = generate_rows(uneven_count, False, period / 10 if uneven_count > 100 else period)
    print_comparison(
        f"{uneven_count:,} uneven rows, automatic noise",
        lambda: compute_smooth(x, y, 1),
        {"make_smoothing_spline": (lambda: make_smoothing_spline(x, y)(x), 1)},
    )


def print_headline():
    peers = ", ".join(f"{name} {version(name)}" for name in ("whittaker-eilers", "csaps", "scipy"))
    print_header(f"The smoother at degree 1 ({peers})", *COLUMNS)
    compare_fixed_noise(ROW_COUNT)
    compare_automatic_noise(ROW_COUNT, 5000, 1000)
    compare_fixed_noise(100)
    compare_automatic_noise(100, 100, 50)
    print_quality()


def print_quality():
    row_counts = 30, 100, 1000, 5000
    title = "Automatic noise: RMS error over the best fixed setting's, and coverage of the 95% band"
    print_header(title, "signal", "degree", *(f"{count:,} rows" for count in row_counts))
    for name, degree in [*((name, 2) for name in SIGNALS), ("random walk", 0)]:
        results = (measure_quality(name, n, max(4000 // n, 10), degree) for n in row_counts)
        print_row(name, degree, *(f"{ratio:.2f}, {coverage:.0%}" for ratio, coverage in results))


def measure_shapes():
    print_header("Other inputs", "input", "degree", "given noise", "automatic noise", "memory")
    for group_count, row_count in (1, 100), (1, ROW_COUNT), (10_000, 100):
        x, y = generate_rows(group_count * row_count, period=min(row_count / 2, 1000))
        by = np.repeat(np.arange(group_count), row_count) if group_count > 1 else None
        for degree in 1, 2:
            calls = [
                lambda options=options: compute_smooth(x, y, degree, by=by, **options)
                for options in (FIXED_NOISE, {})
            ]
            durations = [format_duration(measure_seconds(call, 0.5, 2)) for call in calls]
            memory = f"{measure_peak_megabytes(calls[1])[1]:.0f} MB"
            print_row(f"{group_count:,} × {row_count:,} rows", degree, *durations, memory)


def main():
    print_headline()
    measure_shapes()
