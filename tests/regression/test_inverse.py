"""Inverse prediction: the x for a measured y, and its interval."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ExactFit
from scipy import stats

import polylsq as pls

X = np.linspace(1, 11, 21)


def generate_standards(seed=0, noise=0.1):
    return 1 + 2 * X - 0.05 * X**2 + np.random.default_rng(seed).normal(0, noise, len(X))


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
@pytest.mark.parametrize("noise", [0.1, 1e-6])
@pytest.mark.parametrize("weights", [None, "1/x", "1/x^2"])
def test_interval_ends_are_where_exact_band_equals_y0(degree, noise, weights):
    y, readings = generate_standards(degree, noise), np.array([4.0, 9.5, 15.0])
    power = [None, "1/x", "1/x^2"].index(weights)
    exact = ExactFit(X, y, degree, weights=X**-power)
    estimate = pls.fit(X, y, degree, weights=weights).inverse(readings, level=0.9, replicates=3)

    def compute_stderr(x):
        return np.sqrt(exact.variance(x) + exact.sigma**2 * x**power / 3)

    t = stats.t.ppf(0.95, exact.dof)
    assert_allclose(exact.value(estimate.value), readings, rtol=1e-15)
    assert_allclose(
        exact.value(estimate.low) + t * compute_stderr(estimate.low), readings, rtol=1e-14
    )
    assert_allclose(
        exact.value(estimate.high) - t * compute_stderr(estimate.high), readings, rtol=1e-14
    )
    assert_allclose(
        estimate.stderr, compute_stderr(estimate.value) / exact.value(estimate.value, 1), rtol=1e-9
    )


def test_x_offset_only_shifts_result():
    unshifted, shifted = (
        pls.fit(X + offset, generate_standards(), 2).inverse(9) for offset in (0, 1.7e9)
    )
    for name in ("value", "low", "high"):
        assert getattr(shifted, name) == getattr(unshifted, name) + 1.7e9


def test_extrapolated_unreachable_and_missing_y0_are_flagged():
    estimate = pls.fit(X, generate_standards(), 2).inverse([0, 9, 18, 30, np.nan])
    assert estimate.extrapolated.tolist() == [True, False, True, False, False]
    assert estimate.status.tolist() == ["ok", "ok", "ok", "never reached", "missing"]
    assert estimate.value[0] < 1 < 11 < estimate.value[2] < 20


def test_range_endpoints_are_not_extrapolated():
    fit = pls.fit(X, generate_standards(), 2)
    estimate = fit.inverse(fit(X[[0, -1]]))
    assert (estimate.value.tolist(), estimate.extrapolated.tolist()) == ([1, 11], [False, False])


def test_two_roots_are_listed_and_x_range_selects_one():
    fit = pls.fit(X, (X - 3) * (X - 7), 2, sigma=0.1)
    with pytest.raises(pls.DataError, match="2 roots: 3, 7; choose one with x_range"):
        fit.inverse(0)
    assert fit.inverse([0, 21]).status.tolist() == ["2 roots: 3, 7", "ok"]
    chosen = fit.inverse(0, x_range=(5, None))
    assert 6.9 < chosen.low < chosen.value == 7 < chosen.high < 7.1
    assert fit.inverse(21, x_range=(None, 5)).value == 0
    with pytest.raises(pls.DataError, match="within x_range"):
        fit.inverse(0, x_range=(4, 5))
    with pytest.raises(pls.DataError, match="turning point before"):
        fit.inverse(-5)


def test_interval_includes_every_consistent_x_in_range():
    # At x = 11 the curve is again within the noise of y0, but does not reach it.
    fit = pls.fit(X, (X - 6.2) ** 2, 2, sigma=0.5)
    estimate = fit.inverse(23.5)
    assert estimate.low < estimate.value < 1.5
    assert estimate.high > 11


def test_insignificant_slope_gives_unbounded_interval():
    estimate = pls.fit(X, np.resize([1, -1, 0.5], 21), 1).inverse(0.1)
    assert (estimate.low, estimate.high, estimate.status) == (-np.inf, np.inf, "unbounded interval")


def test_inverse_of_constant_curve_raises():
    with pytest.raises(pls.DataError, match="flat"):
        pls.fit(X, 0 * X + 2, 1).inverse(2)


def test_zero_dof_gives_root_without_interval():
    estimate = pls.fit([0, 2], [1, 5], 1).inverse(2)
    assert (estimate.value, estimate.status) == (0.5, "no degrees of freedom")
    assert np.isnan([estimate.stderr, estimate.low, estimate.high]).all()


def test_per_row_sigma_fit_requires_sigma():
    fit = pls.fit(X, generate_standards(), 2, sigma=np.full(21, 0.1))
    with pytest.raises(pls.DataError, match="give sigma"):
        fit.inverse(9)
    expected = pls.fit(X, generate_standards(), 2, sigma=0.1).inverse([9, 9], replicates=[1, 4])
    assert_allclose(fit.inverse([9, 9], sigma=[0.1, 0.05]).high, expected.high, rtol=1e-14)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicates": 0}, "at least 1"),
        ({"replicates": 2.5}, "whole"),
        ({"replicates": [1, 2, 3]}, "shape"),
        ({"replicates": 2, "band": "confidence"}, "band='prediction'"),
        ({"band": "wide"}, "one of"),
        ({"level": 95}, "between 0 and 1"),
        ({"y0": np.inf}, "infinite"),
    ],
)
def test_invalid_inverse_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        pls.fit(X, generate_standards(), 2).inverse(**{"y0": [8, 9]} | options)


def test_batch_inverse_matches_separate_fits():
    ys = np.c_[generate_standards(1), X * np.nan, 20 - generate_standards(2)]
    estimate = pls.fit(X, ys, 2).inverse([[5, 9]])
    assert estimate.status[1].tolist() == [["too few points"] * 2]
    for series in (0, 2):
        separate = pls.fit(X, ys[:, series], 2).inverse([[5, 9]])
        assert_array_equal(estimate.value[series], separate.value)
        assert_allclose(estimate.low[series], separate.low, rtol=1e-14)


def test_inverse_on_date_axis_returns_dates():
    days = np.datetime64("2024-03-01") + np.arange(21)
    dated = pls.fit(days, generate_standards(), 1, unit="day").inverse(40, "confidence")
    numeric = pls.fit(np.arange(21), generate_standards(), 1).inverse(40, "confidence")
    for name in ("value", "low", "high"):
        elapsed = (getattr(dated, name) - days[0]) / np.timedelta64(1, "D")
        assert elapsed == pytest.approx(getattr(numeric, name), abs=1e-11)
    assert dated.stderr == pytest.approx(numeric.stderr, rel=1e-13)
    assert str(dated.value)[:10] in repr(dated)
    assert dated.extrapolated


@pytest.mark.parametrize("weights", [None, "1/x^2"])
def test_intervals_cover_true_x(weights):
    rng, trial_count = np.random.default_rng(5), 20_000
    x = np.append(X, 4.2)[:, None]
    noise = rng.normal(0, 0.03, (len(x), trial_count)) * (x if weights else 5)
    y = 1 + 2 * x - 0.05 * x**2 + noise
    # Subtracting each trial's unknown y from its standards lets y0 = 0 serve all trials.
    estimate = pls.fit(X, y[:-1] - y[-1], 2, weights=weights).inverse(0)
    assert np.mean((estimate.low <= 4.2) & (estimate.high >= 4.2)) == pytest.approx(0.95, abs=0.005)
