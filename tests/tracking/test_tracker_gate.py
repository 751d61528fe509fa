"""The gate and the bands achieve their nominal probabilities. The data are synthetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from tracker_reference import compute_error_ratio, compute_expected_state, feed_samples

import polylsq as pls

MEMORIES = [{}, {"half_life": 10}, {"window": 25}, {"span": 25}]


def generate_noisy_line(n, seed=0):
    t = np.arange(float(n))
    return t, t + np.random.default_rng(seed).normal(size=n)


@pytest.mark.parametrize("memory", [*MEMORIES, {"process_noise": 0.01}])
def test_outlier_burst_is_rejected(memory):
    t = np.arange(40.0)
    z = np.r_[t[:20], 900, -40, 7000, 300, -2500, 5100, t[26:]]
    track = pls.track(t, z, 1, sigma=1, gate=0.999, **memory)
    assert list(track.status[1:]) == ["accepted"] * 19 + ["outlier"] * 6 + ["accepted"] * 14
    assert_allclose(track.state[1:, 1], 1, rtol=1e-15)


@pytest.mark.parametrize("sigma", [1, None])
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("degree", [1, 2])
def test_a_manoeuvre_restarts_the_track_from_its_readings(degree, memory, sigma):
    t, z = generate_noisy_line(80)
    z[50:] += 300 + 40 * (t[50:] - 50)
    z[52] = np.nan
    options = memory | {"sigma": sigma}
    track, restart_row = pls.track(t, z, degree, gate=0.9999, **options), 50 + degree + 4
    rejected = ["outlier"] * 2 + ["missing"] + ["outlier"] * (degree + 1)
    assert list(track.status[49:]) == ["accepted", *rejected, "reacquired"] + ["accepted"] * (
        79 - restart_row
    )
    for row in (restart_row, restart_row + 1, 74):
        expected = compute_expected_state(
            t, z, np.ones(80), range(50, row + 1), t[row], t[row], degree, options
        )
        assert compute_error_ratio(expected, track.state[row], track.stderr[row]) <= 1


@pytest.mark.parametrize("memory", MEMORIES)
def test_restart_excludes_burst_before_manoeuvre(memory):
    t, z = np.arange(70.0), np.r_[np.zeros(40), 5000, -900, 7000, np.full(27, 100.0)]
    track = pls.track(t, z, 1, sigma=1, gate=0.999, **memory)
    (restart_row,) = np.flatnonzero(track.status == "reacquired")
    assert_allclose(track.state[restart_row:], [[100, 0]] * (70 - restart_row), atol=1e-20)


def test_track_recovers_from_outlier_in_first_row():
    t, z = generate_noisy_line(30)
    z[0] = 1e6
    track = pls.track(t, z, 1, sigma=1, gate=0.999)
    assert list(track.status[6:8]) == ["reacquired", "accepted"]
    assert abs(track.state[-1, 1] - 1) < 0.1


@pytest.mark.parametrize("sigma", [1, None])
@pytest.mark.parametrize("memory", MEMORIES)
def test_an_outlier_acts_as_a_missing_reading(memory, sigma):
    t, z = generate_noisy_line(100)
    z[[30, 31, 60]] += [80, -70, 1e30]
    gated = pls.track(t, z, 2, sigma=sigma, gate=0.99999, **memory)
    assert list(np.flatnonzero(gated.status == "outlier")) == [30, 31, 60]
    ungated = pls.track(t, np.where(gated.status == "outlier", np.nan, z), 2, sigma=sigma, **memory)
    assert (abs(gated.state - ungated.state)[3:] <= 1e-9 * ungated.stderr[3:]).all()
    assert_allclose(gated.stderr, ungated.stderr, rtol=1e-9)


@pytest.mark.parametrize("axes", [1, 3, 11])
@pytest.mark.parametrize(("sigma", "rows"), [(1, 6), (None, 4), (None, 9), (None, 300)])
def test_gate_threshold_equals_quantile(sigma, rows, axes, gate=0.99):
    history = np.random.default_rng(1).normal(size=(rows, axes))
    history[:4] = [[1], [-1], [-1], [1]]
    limit = stats.chi2.ppf(gate, axes) if sigma else axes * stats.f.ppf(gate, axes, rows - 2)
    for threshold_factor, status in ((0.999, "accepted"), (1.001, "outlier")):
        tracker = pls.Tracker(1, sigma=sigma, gate=gate)
        feed_samples(tracker, range(rows), history)
        prediction = tracker.predict(rows, band="prediction")
        threshold = limit if sigma else axes * stats.f.ppf(gate, axes, tracker.dof)
        assert (
            tracker.update(
                rows,
                prediction.value + prediction.stderr * np.sqrt(threshold * threshold_factor / axes),
            )
            == status
        )


def test_rounding_error_is_not_gated():
    t = np.arange(200) / 10
    assert set(pls.track(t, 0.1 + t / 3, 1, gate=0.99).status[1:]) == {"accepted"}


@pytest.mark.parametrize("axes", [1, 3])
@pytest.mark.parametrize("sigma", [1, None])
@pytest.mark.parametrize("memory", MEMORIES[:3])
def test_false_rejection_rate_matches_gate(memory, sigma, axes, targets=20_000, rows=12):
    """Measure one row of many short tracks, because a rejection affects later rows."""
    z = np.random.default_rng(2).normal(size=(targets * rows, axes))
    by = np.repeat(np.arange(targets), rows)
    status = pls.track(1.0, z, 1, by=by, sigma=sigma, gate=0.99, **memory).status.reshape(-1, rows)
    is_clean = ~(status[:, :-1] == "outlier").any(1)
    rate = (status[is_clean, -1] == "outlier").mean()
    assert 0.007 < rate < 0.013, rate  # four standard deviations


@pytest.mark.parametrize("sigma", [2, None])
@pytest.mark.parametrize("memory", [{}, {"half_life": 3}, {"window": 7}])
def test_band_coverage_matches_level(memory, sigma, targets=10_000):
    rng = np.random.default_rng(3)
    t, tracker = np.cumsum(rng.exponential(size=16)), pls.Tracker(2, sigma=sigma, **memory)
    *z, next_reading = t[:, None] ** 2 + rng.normal(0, 2, (16, targets))
    for sample in zip(t[:-1], z, strict=True):
        tracker.update(*sample)
    for options, true_values in [
        ({"derivative": 1}, 2 * t[-1]),
        ({"band": "prediction"}, next_reading),
    ]:
        band = tracker.predict(t[-1], **options)
        covered = ((band.low < true_values) & (true_values < band.high)).mean()
        # With a half-life, the Satterthwaite approximation of dof is conservative.
        assert 0.941 < covered < (0.97 if "half_life" in memory and not sigma else 0.959)


def test_process_noise_covariance_matches_simulation(targets=4000, q=0.5, dt=0.5):
    rng = np.random.default_rng(4)
    process_covariance = q * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
    true_values, tracker = np.zeros((targets, 2)), pls.Tracker(1, sigma=1, process_noise=q)
    for k in range(30):
        true_values = true_values @ [[1, 0], [dt, 1]] + rng.multivariate_normal(
            [0, 0], process_covariance, targets
        )
        tracker.update(k * dt, true_values[:, 0] + rng.normal(size=targets) if k < 27 else None)
    assert_allclose(np.cov((tracker.state - true_values).T), tracker.cov[0], rtol=0.08)


def test_a_gated_span_with_many_equal_times_matches_a_fit_of_its_window():
    """With fewer distinct times than terms, rows are added singly instead of from summaries."""
    rng = np.random.default_rng(8)
    x = np.repeat([0.0, 1.0, 1.0 + 1e-12, 4.0, 5.0, 6.0], 40)
    y = rng.uniform(-1, 1, len(x))
    states = pls.track(x, y, 2, span=5.5, gate=0.999999, sigma=1).state
    assert np.isnan(states[:80]).all()
    for row in (130, 159, 170, 199, 205, 239):
        is_inside = x[: row + 1] > x[row] - 5.5
        expected = pls.fit(x[: row + 1][is_inside], y[: row + 1][is_inside], 2, sigma=1)(x[row])
        assert states[row, 0] == pytest.approx(expected, rel=1e-9)
