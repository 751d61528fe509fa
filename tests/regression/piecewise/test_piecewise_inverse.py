"""Inverse prediction on piecewise curves."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import polylsq as pls

X = np.arange(1, 401) / 40


def add_noise(y, sigma=0.1, seed=0):
    return y + sigma * np.random.default_rng(seed).normal(size=np.shape(y))


@pytest.mark.parametrize("band", ["prediction", "confidence"])
@pytest.mark.parametrize(
    "options",
    [
        {"knots": [3, 6]},
        {"knots": np.arange(1, 40) / 4, "degree": 1},
        {"knots": [3, 6], "degree": 1, "continuity": -1},
        {"knots": [3, 6], "errors": "hc3"},
        {"knots": [3, 6], "errors": "auto"},
        {"knots": [3, 6], "weights": "1/x"},
        {"knots": [3, 6], "loss": "huber"},
        {"knots": [2, 4, 6, 8], "monotonic": "increasing"},
        {"knot_count": 2},
        {"knot_count": 2, "continuity": -1},
    ],
    ids=lambda options: "-".join(options),
)
def test_interval_spans_the_x_whose_band_contains_the_reading(options, band):
    fit = pls.fit(X, add_noise(X + 0.9 * np.sin(X), 0.03 + 0.02 * X), **options)
    readings, grid = np.linspace(1.5, 8.5, 57), np.linspace(X[0], X[-1], 20_001)
    result, bands = fit.inverse(readings, band), fit.predict(grid, band=band)
    rows = np.flatnonzero(np.isfinite(result.low + result.high))
    assert len(rows) > 35
    assert_allclose(fit(result.value[rows]), readings[rows], rtol=1e-13)
    for row in rows:
        contained = grid[(bands.low <= readings[row]) & (readings[row] <= bands.high)]
        limits = np.clip([result.low[row], result.high[row]], X[0], X[-1])
        assert_allclose(limits, contained[[0, -1]], atol=6e-4)


def test_no_knots_give_the_inverse_of_one_polynomial():
    y, readings = add_noise((X - 3) ** 2, 2), np.linspace(-5, 90, 96)
    expected = pls.fit(X, y, 2).inverse(readings)
    result = pls.fit(X, y, 2, knot_count=0).inverse(readings)
    assert_array_equal(result.status, expected.status)
    for name in ("value", "stderr", "low", "high", "extrapolated"):
        assert_allclose(getattr(result, name), getattr(expected, name), rtol=1e-10)


def test_jumps_and_flat_pieces_have_a_status():
    y = np.where(X < 6, np.minimum(X, 3), X)
    fit = pls.fit(X, y, 1, knots=[3, 6], continuity=-1)
    result = fit.inverse([-2, 1, 3, 4, 6, 20])
    assert result.status.tolist() == ["ok", "ok", "flat piece", "inside a jump", "ok", "ok"]
    assert_allclose(result.value, [-2, 1, np.nan, np.nan, 6, 20])
    assert_array_equal(result.extrapolated, [True, False, False, False, False, True])
    assert fit.inverse([3, 4], x_range=(4, 5)).status.tolist() == ["flat piece", "never reached"]
    with pytest.raises(pls.DataError, match="jumps past 4 at a knot"):
        fit.inverse(4)
    with pytest.raises(pls.DataError, match="flat at 3 on a whole piece"):
        fit.inverse(3)
    steps = pls.fit(X, np.where(X < 6, 1, 2), 0, knots=[6])
    assert steps.inverse([1, 1.5, 3]).status.tolist() == [
        "flat piece",
        "inside a jump",
        "flat curve",
    ]


def test_roots_are_listed_once_and_up_to_a_limit():
    fit = pls.fit(X, np.abs(X - 4), 1, knots=[2, 4])
    assert fit.inverse([2, fit(4), -1]).status.tolist() == ["2 roots: 2, 6", "ok", "never reached"]
    fit = pls.fit(X, np.sin(10 * X), knots=np.arange(1, 100) / 10)
    status = fit.inverse([0.5]).status[0]
    assert status.startswith("more than 10 roots: 0.05") and status.endswith(", ...")
    assert_allclose(fit.inverse(0, x_range=(9.3, 9.5)).value, 3 * np.pi, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "series_count", "max_coverage"),
    [({"knots": [4]}, 800, 0.975), ({"knot_count": 1}, 100, 1)],
)
@pytest.mark.parametrize("band", ["prediction", "confidence"])
def test_intervals_cover_the_true_x(options, series_count, max_coverage, band):
    def compute_truth(x):
        return x + 2 * np.maximum(x - 4, 0)

    x, true_x = X[::10], np.array([2, 3.9, 4, 4.1, 8])
    fit = pls.fit(x, add_noise(np.tile(compute_truth(x), (series_count, 1)).T, 0.3), 1, **options)
    readings = np.tile(compute_truth(true_x), (40, 1))
    if band == "prediction":  # quantiles of the noise, in place of a sample of it
        readings += 0.3 * stats.norm.ppf((np.arange(40) + 0.5) / 40)[:, None]
    result = fit.inverse(readings if band == "prediction" else readings[:1], band)
    coverage = ((result.low <= true_x) & (true_x <= result.high)).mean(axis=(0, 1))
    assert (coverage > 0.92).all() and (coverage <= max_coverage).all()


def test_rows_of_a_file_use_their_own_group_and_sigma(run_cli, working_directory):
    frames = [
        pl.DataFrame({"x": X, "y": add_noise(k * X + np.sin(X) / 2), "key": k, "s": 0.1})
        for k in (1, 2)
    ]
    fit = pls.fit("x", "y", data=pl.concat(frames), by="key", sigma="s", knots=[3, 6])
    fit.save("f.polylsq")
    readings = pl.DataFrame({"y": [4.0, 5, 6], "key": [2, 1, 2], "s": [0.1, 0.5, 0.2]})
    readings.write_csv("readings.csv")
    output = pl.read_csv(run_cli("predict f.polylsq readings.csv -y y").stdout.encode())
    expected = [fit[key].inverse(y, sigma=sigma).high for y, key, sigma in readings.rows()]
    assert_allclose(output["high"], expected, rtol=1e-12)
