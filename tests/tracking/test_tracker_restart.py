"""Manoeuvres restart a gated tracker, and outliers do not. Only the landing is real data."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from tracker_reference import compute_error_ratio, compute_expected_state

import polylsq as pls

MEMORIES = [{}, {"half_life": 10}, {"window": 40}, {"span": 40}, {"process_noise": 1e-3}]


def generate_line(seed, row_count, outlier_rate=0.0):
    """Unit noise on a slope of 1, with isolated outliers of 8 to 40 sigma from row 10 on."""
    rng = np.random.default_rng(seed)
    t = np.arange(float(row_count))
    is_outlier = (rng.random(row_count) < outlier_rate) & (t >= 10)
    errors = is_outlier * rng.choice([-1, 1], row_count) * rng.uniform(8, 40, row_count)
    return t, t + rng.normal(size=row_count) + errors


def run_gated_track(t, z, memory):
    return pls.track(t, z, 1, sigma=1, gate=0.9999, **memory)


def assert_state_fits_rows(track, t, z, rows, memory):
    last = rows[-1]
    rows = [row for row in rows if last - row < memory.get("window", memory.get("span", np.inf))]
    expected = compute_expected_state(
        t, z, np.ones(len(t)), rows, t[last], t[last], 1, memory | {"sigma": 1}
    )
    assert compute_error_ratio(expected, track.state[last], track.stderr[last]) <= 1


def test_vertical_rate_of_a_landing(reference_data):
    flight = pl.read_csv(reference_data / "derived" / "noisy_landing.csv")
    t = flight["timestamp"] / 1000
    track = pls.track(t, flight["altitude"], 1, sigma=55, process_noise=1, gate=0.999)
    errors = 60 * track.state[1:, 1] - flight["vertical_rate"].to_numpy()[1:]
    assert np.sqrt(np.mean(errors**2)) < 250


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("outlier_count", [0, 1, 4, 9])
def test_each_recent_outlier_delays_a_restart_up_to_a_limit(memory, outlier_count):
    t, z = generate_line(0, 130)
    z[10:14] += [50, -70, 90, -30]  # too old to count
    z[95 : 95 - 2 * outlier_count : -2] -= 40
    z[100:] += 25
    restarts = np.flatnonzero(run_gated_track(t, z, memory).status == "reacquired")
    assert list(restarts) == [104 + min(outlier_count, 5)]


@pytest.mark.parametrize("memory", MEMORIES)
def test_consistent_burst_among_outliers_is_rejected(memory):
    t, z = generate_line(1, 100)
    z[[40, 47, 52, 58]] += [12, 20, 9, 15]
    z[65:73] += 14 - 0.5 * np.arange(8)
    track = run_gated_track(t, z, memory)
    assert list(track.status[65:]) == ["outlier"] * 8 + ["accepted"] * 27


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("length", [5, 8, 20])
def test_restart_is_reverted_when_the_burst_ends(memory, length):
    t, z = generate_line(2, 120)
    end = 60 + length
    z[50] += 99
    z[60:end] += 15 + 0.5 * np.arange(length)
    z[end : end + 2] += [99, -99]
    track = run_gated_track(t, z, memory)
    assert list(np.flatnonzero(track.status == "reacquired")) == [65, end + 2] * (length > 5)
    for row in (end + 2, end + 9):
        rows = [*range(50), *range(51, 60), *range(end + 2, row + 1)]
        assert_state_fits_rows(track, t, z, rows, memory)


@pytest.mark.parametrize("memory", MEMORIES)
def test_outlier_at_previous_level_reverts_for_one_row(memory):
    t, z = generate_line(3, 90)
    z[60:] += 30 * (t[60:] != 70)
    track = run_gated_track(t, z, memory)
    assert list(np.flatnonzero(track.status == "reacquired")) == [64, 70, 71]
    assert_state_fits_rows(track, t, z, [*range(60, 70), *range(71, 80)], memory)


@pytest.mark.parametrize("memory", MEMORIES)
def test_confirmed_candidate_skips_outlier(memory):
    t, z = generate_line(4, 90)
    z[[45, 50, 55, 66]] -= 60
    z[60:] += 30
    track = run_gated_track(t, z, memory)
    assert list(np.flatnonzero(track.status == "reacquired")) == [69]
    assert_state_fits_rows(track, t, z, [*range(60, 66), *range(67, 75)], memory)


@pytest.mark.parametrize("memory", MEMORIES)
def test_confirmed_candidate_survives_outlier_accepted_by_track(memory):
    t, z = generate_line(8, 90)
    z[[45, 50, 55]] -= 60
    z[60:] += 30 * (t[60:] != 66)
    track = run_gated_track(t, z, memory)
    (restart,) = np.flatnonzero(track.status == "reacquired")
    assert restart == 71
    assert_state_fits_rows(track, t, z, [*range(60, 66), *range(67, 75)], memory)


@pytest.mark.parametrize("memory", [{"window": 8}, {"span": 8}])
def test_candidate_replaces_track_when_short_window_expires(memory):
    t, z = generate_line(9, 80)
    z[[30, 35, 40, 45, 50]] -= 200
    z[60:] += 200
    track = run_gated_track(t, z, memory)
    assert list(track.status[60:69]) == ["outlier"] * 7 + ["reacquired", "accepted"]
    assert_state_fits_rows(track, t, z, range(60, 68), memory)


def test_fallback_expires():
    t, z = generate_line(5, 120)
    z[40:80] += 30
    assert list(np.flatnonzero(run_gated_track(t, z, {}).status == "reacquired")) == [44, 84]


def test_fallback_that_has_left_the_window_is_not_restored():
    t, z = generate_line(6, 70)
    z[40:] += 60 * (t[40:] != 50)
    assert run_gated_track(t, z, {"window": 10}).status[50] == "outlier"


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("rate_change", [0, 3])
def test_manoeuvres_are_reacquired_among_outliers(memory, rate_change):
    delays = []
    for seed in range(100, 140):
        t, z = generate_line(seed, 200, outlier_rate=0.1)
        shift = (t >= 100) * (50 + rate_change * (t - 100))
        track = run_gated_track(t, z + shift, memory)
        assert "reacquired" not in track.status[:100]
        delays.append(np.argmax(track.status == "reacquired") - 100)
        assert abs(track.state[-1, 0] - (t + shift)[-1]) < 3
    assert min(delays) >= 4
    assert np.median(delays) < 16


@pytest.mark.parametrize("memory", MEMORIES)
def test_saved_tracker_keeps_its_fallback_and_its_outlier_history(memory):
    t, z = generate_line(7, 110)
    z[[30, 35]] += 50
    z[45:56] += 20
    z[75:] -= 40
    track, tracker = run_gated_track(t, z, memory), pls.Tracker(1, sigma=1, gate=0.9999, **memory)
    assert (track.status == "reacquired").sum() == 3
    for row, sample in enumerate(zip(t, z, strict=True)):
        assert tracker.update(*sample) == track.status[row]
        assert_array_equal(tracker.state, track.state[row])
        tracker.save("tracker.polylsq")
        tracker = pickle.loads(pickle.dumps(pls.load("tracker.polylsq")))
