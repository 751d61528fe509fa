"""Monotonic fits of synthetic data, beside SciPy's SLSQP with the slope constrained on a grid."""

import numpy as np
from harness import format_duration, format_ratio, measure_seconds, print_header, print_row
from scipy import interpolate, optimize

import polylsq as pls

ROW_COUNT, SERIES_COUNT = 10_000, 100_000
CASES = (5, 0), (9, 0), (3, 20)  # degree and knot count
GRID, CHECK_GRID = np.linspace(0, 1, 1001), np.linspace(0, 1, 200_001)
MAX_SSR_DIFFERENCE = 1e-4  # relative; the grid relaxes the constraint


def fit_with_scipy(x, y, degree, knots):
    """The problem is reduced to orthonormal unknowns, on which SLSQP converges fastest."""
    knots = np.r_[[0] * (degree + 1), knots, [1] * (degree + 1)]
    basis = interpolate.BSpline(knots, np.eye(len(knots) - degree - 1), degree)
    q, r = np.linalg.qr(basis(x))
    normals, projections = np.linalg.solve(r.T, basis(GRID, 1).T).T, q.T @ y
    result = optimize.minimize(
        lambda c: (np.sum((c - projections) ** 2) / 2, c - projections),
        projections,
        jac=True,
        method="SLSQP",
        constraints=optimize.LinearConstraint(normals, 0),
        tol=1e-10,
    )
    return interpolate.BSpline(knots, np.linalg.solve(r, result.x), degree)


def print_headline():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, ROW_COUNT)
    y = np.tanh(20 * (x - 0.5)) + rng.normal(0, 0.1, ROW_COUNT)
    print_header(
        f"An increasing fit of {ROW_COUNT:,} rows, and the lowest slope of each result",
        *("degree", "knots", "polylsq", "SLSQP takes", "slope, polylsq", "slope, SLSQP"),
    )
    for degree, knot_count in CASES:
        knots = np.linspace(0, 1, knot_count + 2)[1:-1]
        options = {"knots": knots if knot_count else None, "monotonic": "increasing"}
        f, peer = pls.fit(x, y, degree, **options), fit_with_scipy(x, y, degree, knots)
        assert abs(f.ssr / np.sum((y - peer(x)) ** 2) - 1) < MAX_SSR_DIFFERENCE
        slopes = f.derivative()(CHECK_GRID).min(), peer(CHECK_GRID, 1).min()
        assert slopes[0] >= 0
        seconds = measure_seconds(lambda: pls.fit(x, y, degree, **options))
        ratio = measure_seconds(lambda: fit_with_scipy(x, y, degree, knots)) / seconds
        times = format_duration(seconds), format_ratio(ratio)
        print_row(degree, knot_count, *times, *(f"{slope:.1g}" for slope in slopes))
    measure_batches(rng)


def measure_batches(rng):
    print_header(
        f"Cubics for {SERIES_COUNT:,} series of 100 rows",
        *("true slope", "constraint active", "unconstrained", "increasing"),
    )
    x, noise = np.linspace(0, 1, 100), rng.normal(0, 0.01, (100, SERIES_COUNT))
    for slope in (1, 0):
        y = slope * x[:, None] + noise
        is_active = pls.fit(x, y, 3, monotonic="increasing").ssr > pls.fit(x, y, 3).ssr
        times = (
            format_duration(measure_seconds(lambda: pls.fit(x, y, 3, monotonic=direction), 2))
            for direction in (None, "increasing")
        )
        print_row(slope, f"{is_active.mean():.0%}", *times)


main = print_headline
