"""The search for knots against pwlf on 200 synthetic problems, which takes about 20 minutes.

pwlf allows a piece with fewer than degree + 1 rows, which polylsq refuses. Where its optimum has
one, its optimiser is run again with such knots excluded, and both comparisons are reported.
"""

import numpy as np
import pwlf
from harness import print_header, print_row
from scipy.optimize import differential_evolution

import polylsq as pls

PROBLEM_COUNT, TOLERANCE = 200, 1e-6


def generate_problem(seed):
    """Return x, y, the degree and the knot count, which can differ from that of the signal."""
    rng = np.random.default_rng(seed)
    row_count = rng.choice([20, 40, 100, 300, 1000])
    knot_count, degree = 1 + seed % 4, 2 if seed % 5 == 0 else 1
    spacings = np.arange(row_count), rng.random(row_count), rng.lognormal(0, 0.8, row_count)
    x = np.sort(spacings[rng.integers(3)])
    x = (x - x[0]) / np.ptp(x)
    y = rng.normal() * x
    for knot in np.quantile(x, rng.uniform(0.1, 0.9, knot_count + rng.choice([-1, 0, 0, 0, 1]))):
        y += rng.choice([-1, 1]) * rng.choice([0.3, 2, 6]) * np.maximum(x - knot, 0) ** degree
    if rng.random() < 0.2:
        y += 0.3 * np.sin(rng.uniform(4, 20) * x)
    return x, y + rng.normal(0, rng.choice([0.003, 0.03, 0.2]), row_count), degree, knot_count


def is_feasible(x, knots, degree):
    return np.diff([0, *np.searchsorted(x, np.sort(knots)), len(x)]).min() > degree


def run_pwlf(seed):
    """Return pwlf's SSR, and its SSR with at least degree + 1 rows in each piece."""
    x, y, degree, knot_count = generate_problem(seed)
    model = pwlf.PiecewiseLinFit(x, y, degree=degree, seed=seed)
    knots = model.fit(knot_count + 1)[1:-1]
    if is_feasible(x, knots, degree):
        return model.ssr, model.ssr
    ssr, penalty = model.ssr, 2 * len(y) * y.var()
    result = differential_evolution(
        lambda knots: (
            model.fit_with_breaks_opt(knots) if is_feasible(x, knots, degree) else penalty
        ),
        [(0, 1)] * knot_count,
        popsize=50,
        tol=1e-3,
        atol=1e-4,
        rng=seed,
    )
    return ssr, result.fun


def run_polylsq(seed):
    x, y, degree, knot_count = generate_problem(seed)
    # pwlf joins the values alone, at any degree.
    options = {"continuity": 0, "min_piece_rows": degree + 1, "errors": "classical"}
    return pls.fit(x, y, degree, knot_count=knot_count, **options).ssr


def print_comparison(ssr, peer_ssr, constrained_ssr):
    is_same = peer_ssr == constrained_ssr
    title = f"The SSR against pwlf's, with a relative tolerance of {TOLERANCE:g}"
    print_header(title, "pwlf's optimum", "problems", "lower", "equal", "higher", "largest excess")
    for label, excess in {
        "has degree + 1 rows in each piece": (ssr / peer_ssr - 1)[is_same],
        "has a shorter piece": (ssr / peer_ssr - 1)[~is_same],
        "the latter, with short pieces excluded": (ssr / constrained_ssr - 1)[~is_same],
    }.items():
        counts = np.histogram(excess, [-np.inf, -TOLERANCE, TOLERANCE, np.inf])[0]
        print_row(label, len(excess), *counts, f"{excess.max():.1e}")
    assert np.all(ssr <= constrained_ssr * (1 + TOLERANCE))


def main():
    seeds = range(PROBLEM_COUNT)
    peer_results = np.array([run_pwlf(seed) for seed in seeds])
    print_comparison(np.array([run_polylsq(seed) for seed in seeds]), *peer_results.T)
