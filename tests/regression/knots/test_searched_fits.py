"""`fit` with `knot_count` on synthetic data: the rows that it searches, and its knots."""

import dask.array as da
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

X = np.linspace(0, 10, 80)
NOISE = np.random.default_rng(0).normal(0, 0.2, (3, 80))
KINK, JUMP, LINE = np.abs(X - 4) + NOISE[0], 3 * (X > 6) + NOISE[1], X + NOISE[2]


def compute_ssr(x, y, knot, weights, others):
    design = np.column_stack([x**0, x, np.maximum(x - knot, 0), *others]) * weights[:, None] ** 0.5
    return np.linalg.lstsq(design, y * weights**0.5)[1][0]


def test_knot_minimises_ssr_of_selected_weighted_rows():
    rng = np.random.default_rng(1)
    x, weights, covariate = rng.permutation(X), rng.uniform(0.1, 3, 80), rng.normal(size=80)
    y = np.abs(x - 4) + 2 * covariate + np.sin(2 * np.pi * x) + NOISE[0]
    y[3], x[4], weights[5] = np.nan, np.nan, 0
    options = {"weights": weights, "covariates": {"c": covariate}, "period": 1, "harmonics": 1}
    fit = pls.fit(x, y, 1, knot_count=1, x_range=(1, 9), **options)
    used = (x >= 1) & (x <= 9) & (weights > 0) & ~np.isnan(y)
    others = np.array([covariate, np.sin(2 * np.pi * x), np.cos(2 * np.pi * x)])[:, used]
    knots = [*fit.knots, *np.linspace(2, 8, 300)]
    ssr, *trials = (compute_ssr(x[used], y[used], knot, weights[used], others) for knot in knots)
    assert_allclose(fit.ssr, ssr, rtol=1e-10)
    assert ssr <= min(trials)


@pytest.mark.parametrize(
    "x",
    [
        X / 3 - 1,
        X * 1e-200,
        np.datetime64("2020-01-01", "us") + np.arange(80) * (10**14 + 1),
    ],
)
def test_jump_is_at_a_row_and_its_interval_is_the_gap(x):
    fit = pls.fit(x, JUMP, 0, knot_count=1)
    row = np.argmax(X > 6)
    assert fit.knots[0] == x[row]
    assert_allclose((fit.knot_intervals[0] - x[row]) / (x[1] - x[0]), [-1, 0], atol=1e-9)
    assert_allclose(fit.ssr, sum(np.var(part) * len(part) for part in np.split(JUMP, [row])))


def test_jump_between_large_integers_is_exact():
    expected = pls.fit(X, JUMP, 0, knot_count=1).ssr
    assert_allclose(pls.fit(2**60 + np.arange(80), JUMP, 0, knot_count=1).ssr, expected)


def test_weak_jump_interval_includes_the_gap_below_its_profile():
    y = 0.4 * (X > 6) + NOISE[1]
    ssr = np.array([sum(np.var(p) * len(p) for p in np.split(y, [row])) for row in range(1, 80)])
    rows = 1 + np.flatnonzero(ssr <= ssr.min() + 7.352 * 0.2**2)
    assert len(rows) > 1
    fit = pls.fit(X, y, 0, knot_count=1, sigma=0.2)
    assert_allclose(fit.knot_intervals[0], X[[rows[0] - 1, rows[-1]]])


def test_series_of_a_batch_are_independent():
    short = np.where(X < 0.3, X, np.nan)
    fits = pls.fit(X, np.column_stack([KINK, short, JUMP]), 1, knot_count=1, axis=0)
    assert list(fits.status) == ["ok", "too few points", "ok"]
    for index, y in ((0, KINK), (2, JUMP)):
        assert_allclose(fits.knot_intervals[index], pls.fit(X, y, 1, knot_count=1).knot_intervals)


def test_groups_files_and_dask_agree_with_arrays():
    table = np.column_stack([LINE, KINK])
    expected = pls.fit(X, table, knot_count="auto", axis=0)
    assert_array_equal(np.isnan(expected.knots), [[True], [False]])
    columns = {"x": np.tile(X, 2), "y": table.T.ravel(), "g": np.repeat([1, 2], 80)}
    pl.DataFrame(columns).sample(fraction=1, shuffle=True, seed=0).write_csv("rows.csv")
    for fits in (
        pls.fit("x", "y", data="rows.csv", by="g", knot_count="auto"),
        pls.fit(X, da.from_array(table, chunks=(80, 1)), knot_count="auto", axis=0),
    ):
        assert_allclose(fits.knot_intervals, expected.knot_intervals)
        assert_allclose(fits.stderr, expected.stderr)


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (3, {"knot_count": 1}, "knot_count=1 needs 2 pieces, each with 2 rows .* are 3 rows"),
        (80, {"knot_count": 2, "min_piece_rows": 30}, "lower knot_count or min_piece_rows"),
        (1, {"knot_count": "auto"}, "even one piece is underdetermined at degree 1"),
        (6, {"knot_count": 1, "loss": "huber"}, "loss='huber' needs two points"),
        (80, {"knot_count": 51}, "knot_count must be at most 50, not 51"),
    ],
)
def test_impossible_count_raises(row_count, options, message):
    with pytest.raises(ValueError, match=message):
        pls.fit(X[:row_count], KINK[:row_count], **options)


def test_interval_without_degrees_of_freedom_is_the_whole_range():
    assert_array_equal(pls.fit(X[:4], KINK[:4], knot_count=1).knot_intervals, [X[[0, 3]]])


@pytest.mark.parametrize("loss", ["huber", "bisquare"])
@pytest.mark.parametrize(("clean", "degree"), [(KINK, 1), (JUMP, 0)])
def test_outliers_do_not_attract_a_knot(loss, clean, degree):
    y = clean.copy()
    y[5::9] += 30
    y[-3:] = 100
    expected = pls.fit(X, clean, degree, knot_count=1).knots
    assert abs(pls.fit(X, y, degree, knot_count=1).knots - expected) > 1
    assert_allclose(pls.fit(X, y, degree, knot_count=1, loss=loss).knots, expected, atol=0.1)


def test_monotonic_applies_at_the_knots_found():
    fit = pls.fit(X, KINK, 1, knot_count=1, monotonic="increasing")
    assert_array_equal(fit.knots, pls.fit(X, KINK, 1, knot_count=1).knots)
    assert np.diff(fit(X)).min() > -1e-12


def test_band_covers_both_pieces_only_within_the_interval_of_a_jump():
    fit = pls.fit(X, JUMP, 0, knot_count=1)
    (low, high), sides = fit.knot_intervals[0], fit.predict([0.0, 10.0])
    band = fit.predict([low, (low + high) / 2, high])
    assert_allclose(band.low, sides.low[[0, 0, 1]])
    assert_allclose(band.high, sides.high[[0, 1, 1]])


def test_band_of_a_continuous_knot_is_widened_only_for_the_slope():
    fit = pls.fit(X, KINK, 1, knot_count=1)
    at = fit.knot_intervals[0] @ [[0.9, 0.1], [0.1, 0.9]]
    values, slopes = fit.predict(at), fit.predict(at, derivative=1)
    assert_allclose(values.high - values.value, values.value - values.low)
    assert (slopes.low < -0.9).all() and (slopes.high > 0.9).all()


@pytest.mark.parametrize(
    "options",
    [{"loss": "huber"}, {"monotonic": "increasing"}, {"loss": "huber", "monotonic": "decreasing"}],
)
def test_series_with_fewer_knots_than_its_batch_equals_its_own_fit(options):
    zigzag = np.interp(X, [0, 3, 5, 7, 10], [0, 8, 2, 9, 1]) + NOISE[1]
    series = [KINK, zigzag, -LINE]
    fits = pls.fit(X, np.column_stack(series), knot_count="auto", **options)
    assert_array_equal(np.isfinite(fits.knots).sum(axis=1), [1, 3, 0])
    for index, y in enumerate(series):
        actual, expected = fits[index], pls.fit(X, y, knot_count="auto", **options)
        assert_allclose(actual(X), expected(X), atol=1e-8)
        assert_allclose(actual.predict(X).stderr, expected.predict(X).stderr, rtol=1e-8)


@pytest.mark.parametrize("options", [{}, {"loss": "bisquare"}])
def test_search_is_independent_of_order_of_tied_rows(options):
    rng = np.random.default_rng(2)
    x = np.arange(30.0).repeat(4)
    y = np.abs(x - 12) / 3 + rng.normal(0, 0.3, len(x))
    expected = pls.fit(x, y, 0, knot_count="auto", **options)
    for order in (np.lexsort((y, x)), rng.permutation(len(x))):
        actual = pls.fit(x[order], y[order], 0, knot_count="auto", **options)
        assert_array_equal(actual.knots, expected.knots)
        assert_allclose(actual.knot_intervals, expected.knot_intervals)


@pytest.mark.parametrize("min_piece_rows", [2**63 - 1, 10**30])
def test_huge_min_piece_rows_allows_no_knot(min_piece_rows):
    assert not len(pls.fit(X, KINK, knot_count="auto", min_piece_rows=min_piece_rows).knots)
    with pytest.raises(pls.DataError, match="lower knot_count or min_piece_rows"):
        pls.fit(X, KINK, knot_count=1, min_piece_rows=min_piece_rows)


@pytest.mark.parametrize(("y", "ssr"), [([0, 1, 0, 9, 5], 2 / 3), ([0, 1, 9, 5], 0)])
def test_search_without_degrees_of_freedom_keeps_ssr_and_has_no_errors(y, ssr):
    fit = pls.fit(np.arange(len(y)), y, 1, knot_count=1, continuity=-1)
    assert_allclose([fit.ssr, fit.r2], [ssr, 1 - ssr / np.var(y) / len(y)])
    assert fit.dof == 0 and np.isnan(fit.sigma) and np.isnan(fit.stderr).all()
