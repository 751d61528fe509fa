"""Each method of summing rows by piece, against the rational oracle."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from design_oracle import as_rationals, build_sinusoids, solve_design
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls
from polylsq._core.memory import get_memory_limit
from polylsq._regression import tiling
from polylsq._regression.piecewise import accumulation

ROW_COUNT = 120
ORDERS = {
    "sorted": np.arange(ROW_COUNT),
    "shuffled": np.random.default_rng(0).permutation(ROW_COUNT),
    "rotated": np.roll(np.arange(ROW_COUNT), 50),
    # The kernel's sample of every fourth row misses this, so only the records' ranges reveal it.
    "swapped": np.array([0, 118, *range(2, 118), 1, 119]),
}


@pytest.fixture(
    params=[
        ("sorted", 2**18),
        ("swapped", 2**18),
        ("sorted", 32),
        ("shuffled", 32),
        ("rotated", 32),
    ],
    ids=str,
)
def order(request, monkeypatch):
    """Set the cell count of a tile, and return a key of `ORDERS`."""
    tile_cells = request.param[1]
    monkeypatch.setattr(tiling, "TASK_CELLS", tile_cells)
    monkeypatch.setattr(accumulation, "_SHARED_TILE_CELLS", tile_cells * 8)
    monkeypatch.setattr(accumulation, "_MIN_MERGED_TILES", 2)
    for name in ("_MIN_PIECE_ROWS", "_MIN_SHARED_CELLS", "_MERGED_VALUES"):
        monkeypatch.setattr(accumulation, name, 1)
    return request.param[0]


def generate_rows(order, *batch_shape):
    rng = np.random.default_rng(1)
    x = np.sort(rng.uniform(0, 10, ROW_COUNT))
    y = (rng.normal(size=(*batch_shape, ROW_COUNT)) + np.sin(x)).T
    return x[ORDERS[order]], y[ORDERS[order]].copy(), x[[30, 61, 90]]


def assert_matches_oracle(values, ssr, x, y, knots, weights=None, period=None):
    """Check separate quadratics, whose jumps expose a row in the wrong piece."""
    is_used = ~np.isnan(y) & ~np.isnan(x)
    x, pieces = x[is_used], np.searchsorted(knots, x[is_used], "right")
    columns = [
        as_rationals(x) ** power * as_rationals((pieces == piece).astype(int))
        for piece in range(len(knots) + 1)
        for power in range(3)
    ]
    columns += build_sinusoids(x, period) if period else []
    exact = solve_design(columns, y[is_used], None if weights is None else weights[is_used])
    assert_allclose(values[is_used], exact.fitted, rtol=0, atol=1e-13 * abs(exact.fitted).max())
    assert_allclose(ssr, exact.ssr, rtol=2e-13)


def fit_pieces(x, y, knots, **options):
    return pls.fit(x, y, 2, knots=knots, continuity=-1, **options)


class TestRowOrders:
    @pytest.mark.parametrize("period", [None, 0.7])
    def test_weights_and_missing_values(self, order, period):
        x, y, knots = generate_rows(order)
        weights = np.random.default_rng(2).uniform(0.1, 50, ROW_COUNT)
        x[[5, 64]], y[[0, 70]] = np.nan, np.nan
        fit = fit_pieces(x, y, knots, weights=weights, period=period)
        assert_matches_oracle(fit(x), fit.ssr, x, y, knots, as_rationals(weights), period)
        assert fit.n_dropped == 4

    def test_float32_strided_columns(self, order):
        x, y, _ = generate_rows(order)
        x, y = np.column_stack([x, y]).astype(np.float32).T
        exact_x = x.astype(float)
        knots = np.sort(exact_x)[[30, 61, 90]] + [0, 1e-12, -1e-12]
        fit = fit_pieces(x, y, knots)
        assert_matches_oracle(fit(exact_x), fit.ssr, exact_x, y.astype(float), knots)

    @pytest.mark.parametrize(("unit", "step"), [("ns", 1), ("ns", 10**15 + 1), ("ms", 1001)])
    def test_times_that_float64_rounds(self, order, unit, step):
        y, ticks = generate_rows(order)[1], ORDERS[order] * step
        start, knots = np.datetime64("2020-01-01T00:00:00.001", unit), np.array([30, 61, 90]) * step
        times, knot_times = (start + part.astype(f"m8[{unit}]") for part in (ticks, knots))
        fit = fit_pieces(times, y, knot_times)
        assert_matches_oracle(fit(times), fit.ssr, ticks, y, knots)

    def test_x_range_does_not_count_as_dropped(self, order):
        x, y, knots = generate_rows(order, 2)
        fit = fit_pieces(x, y, knots, x_range=(1, 9))
        y[(x < 1) | (x > 9)] = np.nan
        assert_matches_oracle(fit[1](x), fit.ssr[1], x, y[:, 1], knots)
        assert_array_equal(fit.n_dropped, 0)

    @pytest.mark.parametrize("period", [None, 0.7])
    @pytest.mark.parametrize("is_x_shared", [True, False])
    def test_batch(self, order, period, is_x_shared):
        x, y, knots = generate_rows(order, 9)
        y[::7, 3] = np.nan
        xs = x[:, None] + np.arange(9) * (0 if is_x_shared else 0.01)
        fit = fit_pieces(x if is_x_shared else xs, y, knots, period=period)
        for index in (3, 8):
            x = xs[:, index]
            assert_matches_oracle(
                fit[index](x), fit.ssr[index], x, y[:, index], knots, None, period
            )

    def test_groups(self, order):
        x, y, knots = generate_rows(order)
        keys = ORDERS[order] % 2
        fit = fit_pieces(x, y, knots, by=keys)
        for key in (0, 1):
            part = np.where(keys == key, y, np.nan)
            assert_matches_oracle(fit[key](x), fit.ssr[key], x, part, knots)

    def test_ssr_of_nearly_exact_rows(self, order):
        x, noise, knots = generate_rows(order)
        y = 1e3 * x**2 + 1e-9 * noise
        fit = fit_pieces(x, y, knots)
        assert_matches_oracle(fit(x), fit.ssr, x, y, knots)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_results_are_identical_for_any_thread_count(is_sorted):
    rng = np.random.default_rng(3)
    x = np.linspace(0, 1, 600_000) if is_sorted else rng.random(600_000)
    y, knots = rng.normal(size=len(x)), [0.2, 0.5, 0.51]
    first, second = (fit_pieces(x, y, knots, threads=threads) for threads in (1, 3))
    assert_array_equal(first.coef, second.coef)
    assert_array_equal(first.stderr, second.stderr)
    is_inside = (x >= 0.2) & (x < 0.5)
    assert_allclose(first.coef[1], np.polyfit(x[is_inside], y[is_inside], 2)[::-1], rtol=1e-9)


def test_sorted_rows_need_no_memory_for_each_row():
    x = np.linspace(0, 1, 2_000_000)
    y = np.random.default_rng(4).normal(size=len(x))
    fit_pieces(x[::1000], y[::1000], [0.5])
    tracemalloc.start()
    try:
        fit_pieces(x, y, [0.5], threads=1)
        assert tracemalloc.get_traced_memory()[1] < len(x) / 4
    finally:
        tracemalloc.stop()


def test_records_beyond_the_memory_limit_are_refused():
    x, knots = np.arange(10.0), np.linspace(1, 8, 1000)
    y = np.broadcast_to(x[:, None], (10, 50_000))
    with (
        mock.patch.object(accumulation, "get_memory_limit", return_value=8e9),
        pytest.raises(ValueError, match=r"1,000 knots for 50,000 series.* GB.*use fewer knots"),
    ):
        pls.fit(x, y, 3, knots=knots)
    assert get_memory_limit() > 2**27
