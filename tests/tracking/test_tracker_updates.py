"""`Tracker.update` matches `track` for every supported sample type. The data are synthetic."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from flight_data import START, TIME_CONVERTERS, generate_flight
from numpy.testing import assert_allclose, assert_array_equal
from tracker_reference import feed_samples

import polylsq as pls


@pytest.mark.parametrize("axes", [(), (1,), (3,), (11,)])
@pytest.mark.parametrize("degree", [0, 2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"half_life": 6, "fractions": 0.5, "gate": 0.999},
        {"sigma": 1, "gate": 0.999, "bound": 0.1},
        {"sigma": 1, "process_noise": 0.01, "gate": 0.999, "unit": 2},
        {"window": 20},
        {"span": 20, "sigma": 1, "gate": 0.999},
    ],
    ids=str,
)
def test_sequential_updates_match_track(options, degree, axes):
    t, z = generate_flight(axes)
    track = pls.track(t, z, degree, **options)
    tracker = pls.Tracker(degree, **options)
    status, state, stderr = feed_samples(tracker, t, z)
    assert list(status) == list(track.status)
    if {"window", "span"} & set(
        options
    ):  # `Tracker` and `track` partition the window sums differently
        assert_allclose(state, track.state, rtol=1e-7, atol=1e-9)
        assert_allclose(stderr, track.stderr, rtol=1e-9)
    else:
        assert_array_equal([state, stderr], [track.state, track.stderr])
        assert_array_equal(tracker.rmse, None if track.rmse is None else track.rmse[-1])


@pytest.mark.parametrize("memory", [{}, {"half_life": 6}, {"window": 20}, {"process_noise": 1}])
def test_axes_are_independent_without_gate(memory):
    t, z = generate_flight((10,))
    sigma = np.random.default_rng(1).uniform(0.5, 2, z.shape)
    state = feed_samples(pls.Tracker(2, **memory), t, z, sigma=sigma)[1]
    for axis in (0, 9):
        single_axis = pls.track(t, z[:, axis], 2, sigma=sigma[:, axis], **memory)
        assert_allclose(state[:, axis], single_axis.state, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("size", [{"window": 9}, {"span": 7.5}])
def test_fixed_memory_equals_trailing_smooth(size):
    t, z = generate_flight()
    track = pls.track(t, z, 2, **size)
    for k in range(3):
        smooth = pls.smooth(t, z, 2, align="trailing", derivative=k, **size)
        assert_array_equal([track.state[:, k], track.stderr[:, k]], [smooth.value, smooth.stderr])


def test_update_returns_status():
    tracker = pls.Tracker(1, sigma=1, gate=0.99)
    assert (tracker.t, tracker.status, tracker.n) == (None, None, 0)
    assert np.isnan([*tracker.state, *tracker.stderr, *tracker.cov.flat]).all()
    samples = [(0, None), (0, 1), (0, 3), (1, 4), (0.5, 9), (2, np.nan), (None, 5), (3, 90), (3, 8)]
    expected = "missing starting starting accepted late missing missing outlier accepted"
    assert [tracker.update(*sample) for sample in samples] == expected.split()
    assert (tracker.t, tracker.status, tracker.n, tracker.dof) == (3, "accepted", 4, 2)
    assert_array_equal(tracker.state, [8, 2])


@pytest.mark.parametrize("memory", [{"half_life": 1}, {"span": 5}, {"window": 2}])
def test_expired_memory_restarts_track(memory):
    t, z = [0, 1, 1000, 1001, 1002], [1, 2, None, 7, 9]
    status, state, _ = feed_samples(pls.Tracker(1, **memory), t, z)
    assert list(status) == ["starting", "accepted", "missing", "starting", "accepted"]
    assert np.isnan(state[2:4]).all()
    assert_array_equal(state[4], [9, 2])


@pytest.mark.parametrize("time_type", TIME_CONVERTERS)
def test_time_types(time_type):
    seconds, z, to_time = [0, 1, 3, 4, 7], [1, 3, 4, 8, 12], TIME_CONVERTERS[time_type]
    epoch = time_type if len(time_type) < 3 else None
    tracker = pls.Tracker(2, half_life="2s", unit="min", epoch=epoch)
    feed_samples(tracker, list(map(to_time, seconds)), z)
    expected = pls.track(seconds, z, 2, half_life=2, unit=60, ahead=3)
    assert_allclose(
        tracker.predict(to_time(10), derivative=1).value, expected.state[-1, 1], rtol=1e-14
    )
    assert tracker.update(to_time(6), 0) == "late"
    assert tracker.predict(tracker.t).value == pytest.approx(tracker.state[0], rel=1e-8)


@pytest.mark.parametrize("kind", [int, np.float32, np.int8, Decimal, np.array])
def test_number_types(kind):
    tracker = pls.Tracker(1)
    for t, z in [(0, 1), (1, 3), (2, 5)]:
        tracker.update(kind(t), kind(z), sigma=kind(2))
    assert_array_equal(tracker.state, [5, 2])
    assert_allclose(tracker.stderr[1], 2**0.5)


def test_sigma_per_axis():
    tracker = pls.Tracker(0, sigma=[1, 10])
    for z in [(1, 2), [3.0, None], np.array([5.0, 4]), pd.Series([7, np.nan])]:
        tracker.update(0, z)
    assert_allclose([tracker.state[:, 0], tracker.stderr[:, 0]], [[4, 3], [0.5, 50**0.5]])
    assert list(tracker.n) == [4, 2]


def test_predict_matches_fit_and_keeps_state():
    t, z = generate_flight()
    feed_samples(tracker := pls.Tracker(2, window=30), t, z)
    at, before = np.array([[t[-40], t[-5]], [t[-1] + 3, np.nan]]), tracker.state
    for options in ({}, {"derivative": 2, "level": 0.5}, {"band": "prediction"}):
        actual, expected = (
            tracker.predict(at, **options),
            pls.fit(t[-30:], z[-30:], 2).predict(at, **options),
        )
        for name in ("value", "stderr", "low", "high", "extrapolated"):
            assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9)
    assert_array_equal(tracker.state, before)


@pytest.mark.parametrize(
    ("t", "z", "options", "message"),
    [
        (np.inf, 1.0, {}, "must be finite"),
        ("2026-01-01", 1.0, {}, "date"),
        (5.0, np.inf, {}, "z is infinite"),
        (5.0, "high", {}, "z"),
        (5.0, [1.0, 2.0], {}, "takes one number"),
        (5.0, 1.0, {"sigma": 0.0}, "sigma"),
        (5.0, 1.0, {"sigma": -1.0}, "sigma"),
        (5.0, 1.0, {"weights": 2.0}, "cannot have weights"),
        (10**400, 1.0, {}, "float64"),
        (5.0, 10**400, {}, "z"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_sample_leaves_state_unchanged(t, z, options, message):
    tracker, reference = pls.Tracker(1, sigma=2), pls.Tracker(1, sigma=2)
    for instance in (tracker, reference):
        feed_samples(instance, [0.0, 1.0], [1.0, 3.0])
    with pytest.raises((ValueError, TypeError), match=message):
        tracker.update(t, z, **options)
    assert_array_equal(
        *(np.c_[feed_samples(instance, [2.0], [4.0])[1:]] for instance in (tracker, reference))
    )


def test_invalid_first_sample_does_not_fix_sample_format():
    tracker = pls.Tracker(1, half_life=3)
    with pytest.raises(TypeError, match="must be a duration"):
        tracker.update(START, 1)
    with pytest.raises(pls.DataError):
        tracker.update(0, [1, 2], sigma=-1)
    assert tracker.update(0, 1) == "starting"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": 9}, "from 0 to 8"),
        ({"half_life": 1, "window": 5}, "give only one"),
        ({"half_life": 0}, "must be positive"),
        ({"window": 2}, "window for degree 2"),
        ({"process_noise": 1}, "give sigma too"),
        ({"process_noise": -1, "sigma": 1}, "0 or more"),
        ({"process_noise": 1, "sigma": 1, "span": 4}, "give only one"),
        ({"process_noise": 1, "sigma": 1, "fractions": 0.5}, "give only one"),
        ({"gate": 3}, "probability"),
        ({"bound": 1}, "give sigma too"),
        ({"fractions": 1.5}, "from 0 to 1"),
        ({"sigma": 0}, "positive"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        pls.track([0, 1, 2], [1, 2, 4], **options)
    with pytest.raises(ValueError, match=message):
        pls.Tracker(**options).update(0, 1)


def test_invalid_predictions_raise():
    tracker = pls.Tracker(1, process_noise=1)
    with pytest.raises(pls.DataError, match="no measurement"):
        tracker.predict(1)
    feed_samples(tracker, [0, 1], [1, 2], sigma=[1, 2])
    with pytest.raises(ValueError, match="keeps no past states"):
        tracker.predict(0.5)
    with pytest.raises(pls.DataError, match="give it for this one too"):
        tracker.predict(2, band="prediction")
    with pytest.raises(ValueError, match="from 0 to 1"):
        tracker.predict(2, derivative=2)


def test_report_shows_state():
    tracker = pls.Tracker(1, half_life=10, sigma=0.5)
    assert "no state yet" in repr(tracker)
    feed_samples(tracker, [0, 1], [1, 3])
    assert "3.00 ± 0.50" in repr(tracker)
    assert "2.00 ± 0.71" in tracker._repr_html_()


@pytest.mark.parametrize("t", [[0.0, 1.0], np.arange(2.0), np.arange(2).astype("M8[s]")])
def test_array_of_times_error_suggests_update_many(t):
    with pytest.raises(TypeError, match="use update_many"):
        pls.Tracker(1).update(t, [1.0, 2.0])
