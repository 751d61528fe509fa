"""The automatic number of knots and the coverage of intervals, on synthetic and real series."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, interpolate, signal

import polylsq as pls
from polylsq._regression.knots import likelihood


def simulate_noise(row_count, series_count, correlation=0.0):
    innovations = np.random.default_rng(0).normal(size=(row_count + 50, series_count))
    return signal.lfilter([1], [1, -correlation], innovations, axis=0)[50:]


def count_knots(x, y, degree, **options):
    return np.isfinite(pls.fit(x, y, degree, knot_count="auto", axis=0, **options).knots).sum(-1)


@pytest.mark.parametrize(("correlation", "min_rate"), [(0, 0.95), (0.6, 0.85)])
@pytest.mark.parametrize("degree", [0, 1])
def test_straight_lines_get_no_knot(degree, correlation, min_rate):
    x = np.arange(60.0)
    y = degree * x[:, None] + simulate_noise(60, 20, correlation)
    assert np.mean(count_knots(x, y, degree) == 0) >= min_rate


@pytest.mark.parametrize("degree", [0, 1])
def test_an_outlier_neither_adds_nor_hides_a_knot(degree):
    x = np.linspace(0, 1, 60)
    y = simulate_noise(60, 4) + np.outer((x > 0.6) * (8 * x - 4.8) ** degree, [0, 0, 6, 6])
    y[[0, 20, 20, -1], range(4)] += [30, 30, 1e12, 30]
    assert_array_equal(count_knots(x, y, degree), [0, 0, 1, 1])


def test_many_jumps_are_not_taken_for_autocorrelation():
    x = np.arange(600)
    assert count_knots(x, 3 * (x // 40 % 2) + simulate_noise(600, 1)[:, 0], 0) == 14


def test_noise_proportional_to_a_steep_line_gets_no_knot():
    x = np.arange(1.0, 41)[:, None]
    assert not count_knots(x[:, 0], x * (1 + 1e-3 * simulate_noise(40, 12)), 1).any()


def test_rounded_noise_gets_no_knot():
    assert not count_knots(np.arange(300), np.round(0.28 * simulate_noise(300, 8)), 1).any()


@pytest.mark.parametrize(("degree", "continuity"), [(0, -1), (1, 0), (1, -1), (2, 0), (3, 2)])
def test_noise_free_data_give_the_exact_count(degree, continuity):
    x, knots = np.linspace(0, 10, 70), np.array([2.2, 5.5, 7.7])
    y = x**degree + [2, -3, 1.5] @ ((x > knots[:, None]) * (x - knots[:, None]) ** (continuity + 1))
    fit = pls.fit(x, y, degree, knot_count="auto", continuity=continuity)
    assert_allclose(fit.knots, x[x.searchsorted(knots)] if continuity < 0 else knots, atol=1e-6)


@pytest.mark.parametrize(("correlation", "errors"), [(0, "classical"), (0.6, "auto")])
@pytest.mark.parametrize("degree", [0, 1])
def test_intervals_and_bands_cover_the_truth(degree, correlation, errors):
    x = np.linspace(0, 1, 200)
    truth = 2 * (x > 0.6) * (5 * x - 3) ** degree
    y = truth[:, None] + simulate_noise(200, 100, correlation)
    fits = pls.fit(x, y, degree, knot_count=1, errors=errors, axis=0)
    (low, high), band = fits.knot_intervals[:, 0].T, fits.predict(x)
    assert np.mean((low <= 0.6) & (high >= 0.6)) >= 0.9
    assert np.median(high - low) < 0.4
    assert np.mean((band.low <= truth) & (truth <= band.high)) >= 0.9


def test_splines_match_scipy():
    x, knots = np.linspace(0, 1, 30), np.array([0.2, 0.2, 0.7])
    expected = interpolate.BSpline.design_matrix(x, np.r_[[0] * 4, knots, [1] * 4], 3).toarray()
    assert_allclose(likelihood.evaluate_splines(x, knots, 3).T, expected, atol=1e-15)


@pytest.mark.parametrize("row_count", [57, 10_000])
def test_spectral_bins_match_the_cosine_transform(row_count):
    columns, grid = (
        simulate_noise(row_count, 1, 0.9).T,
        likelihood.create_correlation_grid(row_count),
    )
    expected = np.add.reduceat(fft.dct(columns[0], norm="ortho") ** 2, grid.bounds[:-1])
    energies = grid.compute_grams(likelihood.Columns(columns)).ravel()
    assert_allclose(energies.sum(), expected.sum())
    # A long series is averaged first, which preserves only the low frequencies.
    tolerance = 1e-12 if row_count == 57 else 0.02
    assert_allclose(energies[:30].cumsum()[5:], expected[:30].cumsum()[5:], rtol=tolerance)


@pytest.mark.parametrize("degree", [1, 3, 8])  # the splines of degree 1 need only one pass
def test_piece_fit_matches_scipy(degree):
    rng, knots = np.random.default_rng(degree), np.array([0.3, 0.6])
    x, y = np.linspace(0, 1, 200), rng.normal(size=200)
    rows = SimpleNamespace(x=x, y=y, others=(), apply_weights=np.asarray)
    fit = likelihood.fit_pieces(rows, knots, degree, degree - 1)
    spline = interpolate.make_lsq_spline(x, y, np.pad([0, *knots, 1], degree, "edge"), degree)
    assert_allclose(fit.terms @ fit.terms.T, np.eye(degree + 3), atol=1e-14)
    assert_allclose(fit.residuals, y - spline(x), atol=1e-12)


def test_nile_has_one_jump(reference_data):
    fit = pls.fit("year", "volume", 0, data=reference_data / "models/nile.csv", knot_count="auto")
    assert_array_equal(fit.knots, [1871 + 28])


def test_warming_rate_changes_near_1970(reference_data):
    path = reference_data / "real/GLB.Ts+dSST.csv"
    year, anomaly = np.genfromtxt(path, delimiter=",", skip_header=2)[:, [0, 13]].T
    ((low, high),) = pls.fit(year, anomaly, knot_count="auto").knot_intervals
    assert 1950 < low < 1970 < high < 2000


def test_motorcycle_has_three_kinks(reference_data):
    fit = pls.fit(
        "times", "accel", data=reference_data / "models/motorcycle.csv", knot_count="auto"
    )
    assert_allclose(fit.knots, [14, 21, 30], atol=1)


@pytest.mark.parametrize("country", ["Zimbabwe", "Lesotho", "South Africa", "Kenya", "Namibia"])
def test_a_short_decline_is_not_taken_for_outliers(reference_data, country):
    rows = pl.read_csv(reference_data / "real/gapminder.tsv", separator="\t")
    fit = pls.fit("year", "lifeExp", data=rows.filter(country=country), knot_count="auto")
    assert_allclose(fit.knots, [1987], atol=6)


def test_an_unmodelled_cycle_neither_adds_nor_hides_a_knot():
    x = np.arange(1000)
    cycle = 3 * np.sin(x * np.pi / 26) + np.sin(x * np.pi / 13)
    trends = np.outer(np.maximum(x - 400, 0), [0, 0, 0, 0.015, 0.015, 0.015])
    y = trends + cycle[:, None] + 0.2 * simulate_noise(1000, 6)
    assert_array_equal(count_knots(x, y, 1), [0, 0, 0, 1, 1, 1])


def test_co2_accelerates_without_a_period(reference_data):
    fit = pls.fit("date", "co2", data=reference_data / "models/co2_weekly.csv", knot_count="auto")
    assert len(fit.knots) >= 1
