"""`approximate` against a loop over degrees in NumPy, and the time to export the result."""

import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from harness import (
    COMMAND,
    format_duration,
    format_ratio,
    measure_process,
    measure_seconds,
    print_header,
    print_row,
)
from numpy.polynomial import Chebyshev, Legendre, Polynomial, legendre

import polylsq as pls

BASELINE_SCRIPT = """
import sys, numpy as np, pandas as pd
x, y = pd.read_csv(sys.argv[1]).to_numpy().T
for degree in range(101):
    curve = np.polynomial.Chebyshev.fit(x, y, degree)
    if np.abs(curve(x) - y).max() <= float(sys.argv[2]):
        break
print(degree)
"""
FUNCTIONS = [
    ("exp on 0 to 1", np.exp, (0, 1), 1e-9),
    ("log on 1 to 10", np.log, (1, 10), 1e-10),
    ("`math.erf` on 0 to 3, one x a call", math.erf, (0, 3), 1e-7),
    ("1/(1 + 25x²) on -1 to 1", lambda x: 1 / (1 + 25 * x * x), (-1, 1), 1e-6),
]
NODES, WEIGHTS = legendre.leggauss(128)


def approximate_function_with_numpy(function, interval, limit):
    """The Legendre series by quadrature, truncated at the first degree within `limit` on a grid."""
    function = np.vectorize(function) if function is math.erf else function
    grid, (low, high) = np.linspace(*interval, 4097), interval
    expected, y = function(grid), function(low + (high - low) * (NODES + 1) / 2)
    series = (WEIGHTS * y) @ legendre.legvander(NODES, 100) * (np.arange(101) + 0.5)
    curves = (Legendre(series[: degree + 1], interval) for degree in range(101))
    return next(curve for curve in curves if np.abs(curve(grid) - expected).max() <= limit)


def approximate_table_with_numpy(x, y, limit):
    curves = (Chebyshev.fit(x, y, degree) for degree in range(101))
    return next(curve for curve in curves if np.abs(curve(x) - y).max() <= limit)


def generate_table(n):
    x = np.linspace(0, 20, n)
    return x, 100 * np.log1p(x / 8)


def compare_with_baseline(name, limit, run_polylsq, run_baseline, x):
    curve, baseline_curve = run_polylsq(), run_baseline()
    assert curve.degree == baseline_curve.degree(), (name, curve.degree, baseline_curve.degree())
    np.testing.assert_allclose(curve(x), baseline_curve(x), rtol=0, atol=limit / 2)
    polylsq_time, baseline_time = measure_seconds(run_polylsq), measure_seconds(run_baseline)
    print_row(
        name,
        f"{limit:g}",
        curve.degree,
        format_duration(polylsq_time),
        format_duration(baseline_time),
        format_ratio(baseline_time / polylsq_time),
    )


def measure_degree_search():
    columns = "max_error", "degree", "polylsq", "NumPy", "ratio"
    print_header("The lowest degree within an error", "of", *columns)
    for name, function, interval, limit in FUNCTIONS:
        run_polylsq = lambda: pls.approximate(function, interval, max_error=limit)
        run_baseline = lambda: approximate_function_with_numpy(function, interval, limit)
        compare_with_baseline(name, limit, run_polylsq, run_baseline, np.linspace(*interval, 99))
    for n, dtype in ((400, None), (400, "float32"), (10_000, None), (1_000_000, None)):
        x, y = generate_table(n)
        run_polylsq = lambda: pls.approximate(x, y, max_error=1e-3, dtype=dtype)
        name = f"{n:,} rows" + ", with a bound on float32's rounding" * bool(dtype)
        compare_with_baseline(
            name, 1e-3, run_polylsq, lambda: approximate_table_with_numpy(x, y, 1e-3), x
        )


def measure_export():
    print_header(
        "Export to C, beside NumPy's bare powers", "degree", "polylsq", "`convert`", "ratio"
    )
    x, y = generate_table(400)
    for degree in (2, 8, 20):
        fit, baseline_curve = pls.fit(x, y, degree), Chebyshev.fit(x, y, degree)
        exec(fit.export("python"), namespace := {})
        np.testing.assert_allclose(
            namespace["curve"](x), baseline_curve.convert(kind=Polynomial)(x), atol=1e-6
        )
        polylsq_time = measure_seconds(lambda: fit.export("c"))
        baseline_time = measure_seconds(lambda: baseline_curve.convert(kind=Polynomial))
        print_row(
            degree,
            format_duration(polylsq_time),
            format_duration(baseline_time),
            format_ratio(baseline_time / polylsq_time),
        )


def measure_command():
    print_header(
        "From a CSV file, as a process", "rows", "`polylsq approximate`", "a script", "ratio"
    )
    with tempfile.TemporaryDirectory() as directory:
        for n in (400, 1_000_000):
            pl.DataFrame(generate_table(n), ["x", "y"]).write_csv(
                path := Path(directory, "table.csv")
            )
            options = "--max-error", 1e-3, "--to", "c", "--json"
            output, polylsq_time, _ = measure_process([*COMMAND, "approximate", path, *options], 3)
            degree, baseline_time, _ = measure_process(
                [sys.executable, "-c", BASELINE_SCRIPT, path, 1e-3], 3
            )
            assert json.loads(output)["degree"] == int(degree)
            print_row(
                f"{n:,}",
                format_duration(polylsq_time),
                format_duration(baseline_time),
                format_ratio(baseline_time / polylsq_time),
            )


def main():
    measure_degree_search()
    measure_export()
    measure_command()
