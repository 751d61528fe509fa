"""Cubic splines with given knots, on synthetic rows, beside SciPy's `make_lsq_spline`."""

import functools
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl
from harness import (
    COMMAND,
    format_duration,
    format_ratio,
    measure_process,
    measure_seconds,
    measure_working_megabytes,
    print_header,
    print_row,
)
from scipy.interpolate import make_lsq_spline

import polylsq as pls

ROW_COUNT, KNOT_COUNT = 1_000_000, 50
COLUMNS = ("input", "polylsq", "memory", "SciPy's faster method", "times longer")
TEST_POINTS = np.linspace(0.01, 0.99, 197)
SCIPY_SCRIPT = """
import sys, numpy as np, polars as pl
from scipy.interpolate import make_lsq_spline
x, y = pl.read_csv(sys.argv[1]).to_numpy().T
knots = np.r_[[x[0]] * 4, np.array(sys.argv[2:], float), [x[-1]] * 4]
print(np.sum((make_lsq_spline(x, y, knots, method="norm-eq")(x) - y) ** 2))
"""


def generate_rows(row_count, *batch_shape):
    rng = np.random.default_rng(0)
    x = np.sort(rng.random(row_count))
    return x, np.ascontiguousarray((np.sin(9 * x) + rng.normal(0, 0.1, (*batch_shape, len(x)))).T)


def generate_knots(count=KNOT_COUNT):
    return np.linspace(0, 1, count + 2)[1:-1]


def fit_with_scipy(x, y, knots, method, weights=None, needs_sort=False):
    if needs_sort:
        order = np.argsort(x)
        x, y = x[order], y[order]
    roots = None if weights is None else np.sqrt(weights)
    return make_lsq_spline(x, y, np.r_[[x[0]] * 4, knots, [x[-1]] * 4], w=roots, method=method)


def print_comparison(label, call, peer, points=TEST_POINTS, methods=("norm-eq", "qr")):
    """`peer` takes a method, and returns a function of `TEST_POINTS`."""
    fit, megabytes = measure_working_megabytes(call)
    seconds, peer_seconds = measure_seconds(call, 0.5), {}
    for method in methods:
        peer_seconds[method] = measure_seconds(functools.partial(peer, method), 0.3, max_seconds=1)
    method = min(peer_seconds, key=peer_seconds.get)
    np.testing.assert_allclose(fit(points).T, peer(method)(TEST_POINTS), atol=1e-8)
    peer_text = f"{method}, {format_duration(peer_seconds[method])}"
    ratio = format_ratio(peer_seconds[method] / seconds)
    print_row(label, format_duration(seconds), f"{megabytes:.0f} MB", peer_text, ratio)


def compare_arrays(label, x, y, knots, needs_sort=False, methods=("norm-eq", "qr"), **options):
    print_comparison(
        label,
        lambda: pls.fit(x, y, 3, knots=knots, **options),
        lambda method: fit_with_scipy(x, y, knots, method, needs_sort=needs_sort, **options),
        methods=methods,
    )


def print_headline():
    print_header(f"Cubic splines (scipy {version('scipy')})", *COLUMNS)
    (x, y), knots, rng = generate_rows(ROW_COUNT), generate_knots(), np.random.default_rng(1)
    compare_arrays(f"{ROW_COUNT:,} sorted rows, {KNOT_COUNT} knots", x, y, knots)
    order = rng.permutation(ROW_COUNT)
    compare_arrays("the same, shuffled", x[order], y[order], knots, needs_sort=True)
    compare_arrays("sorted, with weights", x, y, knots, weights=rng.uniform(1, 2, ROW_COUNT))
    # The time of SciPy's QR method grows with the rows times the knots.
    compare_arrays("sorted, 10,000 knots", x, y, generate_knots(10_000), methods=["norm-eq"])
    compare_arrays("1,000 rows by 2,000 series, 8 knots", *generate_rows(1000, 2000), knots[3::6])
    compare_arrays("10,000 rows, 20 knots", *generate_rows(10_000), generate_knots(20))
    compare_arrays("100 rows, 3 knots", *generate_rows(100), generate_knots(3))


def compare_containers():
    print_header(f"Other inputs of {ROW_COUNT:,} sorted rows, {KNOT_COUNT} knots", *COLUMNS)
    (x, y), knots = generate_rows(ROW_COUNT), generate_knots()
    frame, methods = pl.DataFrame({"x": x, "y": y}), ["norm-eq"]
    for name, data in (("a Polars frame", frame), ("a pandas frame", frame.to_pandas())):
        print_comparison(
            name,
            lambda: pls.fit("x", "y", 3, data=data, knots=knots),
            lambda method: fit_with_scipy(*(data[c].to_numpy() for c in "xy"), knots, method),
            methods=methods,
        )
    singles = np.linspace(0, 1, ROW_COUNT, dtype=np.float32), y.astype(np.float32)  # without ties
    compare_arrays("float32", *singles, knots, methods=methods)
    times, knot_times, test_times = (
        np.datetime64("2020", "ns") + (values * 1e17).astype("m8[ns]")
        for values in (x, knots, TEST_POINTS)
    )
    print_comparison(
        "dates (SciPy gets floats)",
        lambda: pls.fit(times, y, 3, knots=knot_times),
        functools.partial(fit_with_scipy, x, y, knots),
        test_times,
        methods,
    )
    groups = frame.with_columns(key=np.random.default_rng(2).integers(100, size=ROW_COUNT))

    def fit_groups_with_scipy(method):
        parts = (part[:, :2].to_numpy().T for _, part in sorted(groups.group_by("key")))
        splines = [fit_with_scipy(*part, knots, method) for part in parts]
        return lambda points: np.column_stack([spline(points) for spline in splines])

    print_comparison(
        "100 interleaved groups",
        lambda: pls.fit("x", "y", 3, data=groups, by="key", knots=knots),
        fit_groups_with_scipy,
    )
    with tempfile.TemporaryDirectory() as directory:
        frame.write_csv(path := Path(directory, "rows.csv"))
        print_comparison(
            "a CSV file (Polars reads it for SciPy)",
            lambda: pls.fit("x", "y", 3, data=path, knots=knots),
            lambda method: fit_with_scipy(*pl.read_csv(path).to_numpy().T, knots, method),
            methods=methods,
        )
        compare_command(path, list(map(str, knots)))


def compare_command(path, knots):
    arguments = ["fit", path, "-x", "x", "-y", "y", "-d", "3", "--knots", ",".join(knots), "--json"]
    output, seconds, megabytes = measure_process([*COMMAND, *arguments], rounds=3)
    peer_ssr, peer_seconds, _ = measure_process(
        [sys.executable, "-c", SCIPY_SCRIPT, path, *knots], rounds=3
    )
    np.testing.assert_allclose(json.loads(output)["ssr"], float(peer_ssr), rtol=1e-9)
    print_row(
        "the command on that file, whole process", format_duration(seconds), f"{megabytes:.0f} MB",
        f"norm-eq, {format_duration(peer_seconds)}", format_ratio(peer_seconds / seconds),
    )  # fmt: skip


def measure_estimators():
    print_header(f"Estimators on {ROW_COUNT:,} rows, {KNOT_COUNT} knots", "fit", "time", "memory")
    (x, y), knots = generate_rows(ROW_COUNT), generate_knots()
    cases = {
        "no degree, which analyses the noise": {},
        "a period": {"degree": 3, "period": 0.001},
        'loss="bisquare"': {"degree": 3, "loss": "bisquare"},
    }
    for label, options in cases.items():
        call = functools.partial(pls.fit, x, y, knots=knots, **options)
        fit, megabytes = measure_working_megabytes(call)
        np.testing.assert_allclose(fit(TEST_POINTS), np.sin(9 * TEST_POINTS), atol=0.01)
        seconds = measure_seconds(call, 0.3, max_seconds=1)
        print_row(label, format_duration(seconds), f"{megabytes:.0f} MB")


def measure_scaling():
    print_header("Growth", "order", "rows", "time per row", "memory")
    for row_count in (ROW_COUNT, 10 * ROW_COUNT):
        (x, y), order = generate_rows(row_count), np.random.default_rng(1).permutation(row_count)
        for label, rows in (("sorted", (x, y)), ("shuffled", (x[order], y[order]))):
            call = functools.partial(pls.fit, *rows, 3, knots=generate_knots())
            megabytes, seconds = measure_working_megabytes(call)[1], measure_seconds(call, 0.3)
            time_per_row = f"{seconds / row_count * 1e9:.2f} ns"
            print_row(label, f"{row_count:,}", time_per_row, f"{megabytes:.0f} MB")


def main():
    print_headline()
    compare_containers()
    measure_estimators()
    measure_scaling()
