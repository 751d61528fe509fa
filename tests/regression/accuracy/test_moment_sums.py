"""The fixed-point sums meet their error bound on every path, and reuse changes no bits."""

from fractions import Fraction

import numpy as np
import pytest
from flint import arb, ctx
from oracle import ExactFit, as_rational, assert_meets_bounds

import polylsq as pls
from polylsq._kernels.regression import records

# x is shifted only if the centre is more than 2.25 half-widths from 0, as it is for (1, 2.6).
RANGES = [
    (0, 10),
    (-1, 1),
    (-1e-9, 3),
    (1, 2.59),
    (1, 2.61),
    (-2.59, -1),
    (-2.61, -1),
    (1.7e9, 1.7e9 + 1e-3),
    (1e-310, 9e-310),
    (1e-300, 9e-300),
    (-1.7e308, 1.3e308),
]


def compute_basis_sum_error(x, degree, repeat_count):
    """The largest error of a sum of T_k(u), per row. Repeated rows keep errors from averaging."""
    rows = np.tile(x, repeat_count)
    record = pls.moments(rows, np.ones(len(rows)), degree)._equations.records[0]
    centre = 0.5 * x.min() + 0.5 * x.max()
    radius = max(x.max() - centre, centre - x.min())
    scale = float(min(1 / Fraction(radius), Fraction(2) ** 1020))
    sums = record[records.get_basis_sums_offset(degree) : records.get_distinct_offset(degree)]
    with ctx.workprec(512):
        us = [arb((as_rational(value) - as_rational(centre)) * as_rational(scale)) for value in x]
        return max(
            float(abs(sum(u.chebyshev_t(k) for u in us) * repeat_count - arb(high) - arb(low)))
            for k, (high, low) in enumerate(sums.reshape(-1, 2).tolist())
        ) / len(rows)


@pytest.mark.parametrize(("low", "high"), RANGES)
@pytest.mark.parametrize("degree", [1, 2, 5, 10, 30])
@pytest.mark.parametrize("repeat_count", [1, 2048])
def test_basis_sums_have_28_digits(low, high, degree, repeat_count):
    rng = np.random.default_rng(degree)
    for exponent in (1, 8):  # the latter clusters x at one end, where errors grow fastest
        fractions = np.append([0, 1], rng.random(6) ** exponent)
        x = low * (1 - fractions) + high * fractions
        assert compute_basis_sum_error(x, degree, repeat_count) < 0.5e-28


@pytest.mark.parametrize(("low", "high"), RANGES[:8])
@pytest.mark.parametrize("has_weights", [False, True])
def test_clustered_x_meets_the_bounds(low, high, has_weights):
    rng = np.random.default_rng(1)
    x = low + (high - low) * np.append([0, 1], rng.beta(0.1, 0.1, 600))
    y, weights = rng.normal(size=len(x)), rng.choice([0.25, 3, 7], len(x)) if has_weights else None
    assert_meets_bounds(
        pls.fit(x, y, 6, weights=weights, errors="classical"), x, y, 6, weights=weights
    )


@pytest.mark.parametrize("row", [0, 511, 512, 1000, 1023, 1024, 1026])
@pytest.mark.parametrize("column", [0, 1])
def test_dropped_row_does_not_extend_the_ranges(row, column):
    """The scan of the ranges is unmasked up to the first group of rows with a missing value."""
    table = np.random.default_rng(row).uniform(0, 1, (2, 1027))
    table[:, row] = 1e200
    table[column, row] = np.nan
    fit = pls.fit(*table, 3)
    assert fit.n_dropped == 1
    assert_meets_bounds(fit, *table, 3)


def test_overflow_in_the_missing_value_test_drops_no_rows():
    x, y = np.random.default_rng(2).normal(size=(2, 2000)) * 1e155
    assert pls.fit(x, y, 1).coef[1] == pls.fit(x / 2.0**500, y / 2.0**500, 1).coef[1]


@pytest.mark.parametrize("degree", ["auto", 0, 3])
def test_solver_reuses_a_factorization_only_for_the_same_design(degree):
    rng = np.random.default_rng(3)
    x = np.outer(np.arange(20.0), np.ones(83))
    y, weights = rng.normal(size=x.shape) + x**2, np.ones(x.shape)
    x[:, 16:24] += 64  # these two have the same Gram matrix as the others, on another domain
    x[:, 32:40] *= 2
    y[7, 50], weights[3, 66], y[:, 73] = np.nan, 0.5, np.nan
    fit = pls.fit(x, y, degree, weights=weights, errors="classical")
    for i in range(0, 83, 8):  # a batch of at most 8 series is solved as one tile
        series = slice(i, i + 8)
        part = pls.fit(
            x[:, series], y[:, series], degree, weights=weights[:, series], errors="classical"
        )
        width = part.coef.shape[1]
        np.testing.assert_allclose(fit.coef[series, :width], part.coef, rtol=3e-16)
        np.testing.assert_allclose(fit.stderr[series, :width], part.stderr, rtol=1e-14)


@pytest.mark.parametrize("degree", [20, 40])
@pytest.mark.parametrize(("low", "high"), [(0, 10), (1, 2.61)])
def test_high_degree_with_most_rows_at_one_end_meets_the_bounds(degree, low, high):
    rng = np.random.default_rng(degree)
    fractions = np.append(np.linspace(0, 1, degree + 10), np.repeat(rng.random(3) * 1e-5, 500))
    x = low + (high - low) * fractions
    y = rng.normal(size=len(x))
    assert_meets_bounds(pls.fit(x, y, degree, errors="classical"), x, y, degree)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_tasks_give_the_fit_of_the_distinct_rows(threads):
    x, y = np.random.default_rng(4).normal(size=(2, 1000))
    fit = pls.fit(np.tile(x, 8500), np.tile(y, 8500), 1, errors="classical", threads=threads)
    assert fit.n == 8_500_000
    assert ExactFit(x, y, 1).count_ulps(fit.coef).max() <= 1


@pytest.mark.parametrize("radius", [1e300, 8e307, 1.7e308])
def test_merged_moments_of_huge_x_meet_the_bounds(radius):
    rng = np.random.default_rng(13)
    x, y = np.sort(rng.uniform(-1, 1, 12)) * radius, rng.normal(size=12)
    for split in range(2, 11):
        merged = pls.moments(x[:split], y[:split], 3) + pls.moments(x[split:], y[split:], 3)
        assert_meets_bounds(merged.fit(), x, y, 3, from_moments=True)
