"""Trackers against test vectors, closed forms, filterpy and common failure cases."""

import math

import numpy as np
import pytest
from filterpy.common import Q_continuous_white_noise
from filterpy.kalman import KalmanFilter
from numpy.testing import assert_allclose
from tracker_reference import feed_samples, fit_reference

import polylsq as pls

T, Z, P = [0, 1, 3, 4, 7], [1, 3, 4, 8, 12], np.array([1.0, 1, 2, 1, 4])
TEST_VECTORS = [  # the options, the state, and the diagonal of its covariance
    ({}, [12.04137529, 2.078379953, 0.1509324009], [0.2488344988, 0.1840034965, 0.01806526807]),
    (
        {"half_life": 1},
        [12.00454836, 1.68694476, -0.009589972845],
        [0.2498678873, 0.2564123755, 0.02967114204],
    ),
    (
        {"window": 4},
        [12.05057471, 2.203448276, 0.2091954023],
        [0.2494252874, 0.2931992337, 0.04176245211],
    ),
    (
        {"fractions": 0.5},
        [11.95617152, 1.848329762, 0.0754662005],
        [0.2315634634, 0.0580976483, 0.004516317],
    ),
    (
        {"half_life": 1, "fractions": 0.5},
        [12.00473473, 1.697258047, -0.004794986422],
        [0.2489545262, 0.1099460101, 0.0074177855],
    ),
    (
        {"process_noise": 0.5},
        [12.03148433, 1.494382072, -0.2162011488],
        [0.2492747008, 1.632576816, 1.19704749],
    ),
]


def create_tracker(degree, t, z, per_sample=None, **options):
    feed_samples(tracker := pls.Tracker(degree, **options), t, z, **per_sample or {})
    return tracker


@pytest.mark.parametrize(("options", "state", "variances"), TEST_VECTORS)
def test_states_match_test_vectors(options, state, variances):
    track = pls.track(T, Z, 2, sigma=P**-0.5, **options)
    tracker = create_tracker(2, T, Z, {"sigma": P**-0.5}, **options)
    memory_rows = slice(-options.get("window", 5), None)
    reference_options = {name: value for name, value in options.items() if name != "window"}
    reference = fit_reference(
        T[memory_rows], Z[memory_rows], P[memory_rows], 7, 2, sigma=1, **reference_options
    )
    assert_allclose([track.state[-1], tracker.state, reference.state], [state] * 3, rtol=1e-8)
    actual = [track.stderr[-1] ** 2, np.diag(tracker.cov), np.diag(reference.cov)]
    assert_allclose(actual, [variances] * 3, rtol=1e-8)


@pytest.mark.parametrize(
    ("options", "mean_square", "dof", "score"),
    [
        ({}, 2.296911422, 2, 19.5540748),
        ({"half_life": 1}, 3.650459791, 1.297782686, 21.55728306),
        ({"window": 4}, 4.450574713, 1, 16.6660652),
    ],
)
def test_noise_and_scores(options, mean_square, dof, score):
    tracker = create_tracker(2, T, Z, {"weights": P}, **options)
    assert_allclose([tracker.sigma**2, tracker.dof], [mean_square, dof], rtol=1e-8)
    tracker = create_tracker(2, [*T, 8], [*Z, 20], {"sigma": [*P**-0.5, 1]}, **options)
    value, variance, actual = tracker.innovation
    assert_allclose([actual, value**2 / variance], score, rtol=1e-8)


def test_linear_extrapolation():
    estimate, track = create_tracker(1, T, Z).predict(8), pls.track(T, Z, 1, ahead=1)
    assert_allclose([estimate.value, track.state[-1, 0]], 403 / 30, rtol=1e-15)
    assert_allclose([estimate.stderr**2, track.stderr[-1, 0] ** 2], 3317 / 2700, rtol=1e-14)


@pytest.mark.parametrize(
    ("memory", "fraction"), [({}, 0.9326086957), ({"half_life": 1}, 0.8369206265)]
)
def test_optimal_fraction(memory, fraction):
    full, optimal = (
        pls.track(T, Z, 2, sigma=P**-0.5, ahead=1, bound=a, **memory) for a in (None, 0.5)
    )
    assert_allclose(optimal.state[-1, 2] / full.state[-1, 2], fraction, rtol=1e-8)


@pytest.mark.parametrize("memory", [{}, {"window": 5}])
@pytest.mark.parametrize(("fraction", "mse"), [(0, 333 / 80), (None, 41 / 15), (1, 23 / 5)])
def test_optimal_fraction_has_lower_mse_than_either_degree(fraction, mse, memory):
    t, options = np.arange(1, 6), {"sigma": 1, "bound": 0.5, "fractions": fraction} | memory
    track = pls.track(t, np.eye(5), 2, ahead=1, **options)
    estimate = create_tracker(2, t, t**2 / 4, **options).predict(6)
    assert_allclose([track.rmse[-1, 0, 0] ** 2, estimate.rmse**2], mse, rtol=1e-14)
    if fraction is None:
        assert_allclose(track.state[-1, :, 0] * 15, [1, -5, -4, 4, 19], rtol=1e-14)
        assert_allclose([estimate.bias, 9 - estimate.value], 14 / 15, rtol=1e-14)
        assert_allclose(estimate.stderr**2, 419 / 225, rtol=1e-14)


def compute_impulse_response(n, dt, degree, **options):
    """Return the gains and variances after `n` even steps."""
    track = pls.track(np.arange(n) * dt, np.arange(n) == n - 1, degree, sigma=1, **options)
    return track.state[-1], track.stderr[-1] ** 2


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("m", range(9))
def test_closed_forms_of_even_steps(m, is_fixed, n=23, dt=0.25):
    rows, memory = (3 * n, {"window": n}) if is_fixed else (n, {})
    gains, variances = compute_impulse_response(rows, dt, m, **memory)
    ahead, k = compute_impulse_response(rows, dt, m, ahead=dt, **memory)[1][0], np.arange(m + 1)
    numerator = math.factorial(2 * m) * math.factorial(2 * m + 1) / math.factorial(m) ** 2
    assert_allclose(variances[0], 1 - np.prod((n - 1 - k) / (n + k)), rtol=1e-12)
    assert_allclose(ahead, np.prod((n + 1 + k) / (n - k)) - 1, rtol=1e-12)
    assert_allclose(
        variances[m], numerator / dt ** (2 * m) / math.prod(range(n - m, n + m + 1)), 1e-12
    )
    if m == 1:
        assert_allclose(gains * n * (n + 1), [2 * (2 * n - 1), 6 / dt], rtol=1e-12)
    if m == 2:
        expected = [3 * (3 * n * n - 3 * n + 2), 18 * (2 * n - 1) / dt, 60 / dt**2]
        assert_allclose(gains * n * (n + 1) * (n + 2), expected, rtol=1e-12)
        rate = 12 * (16 * n * n - 30 * n + 11) / (n * (n * n - 1) * (n * n - 4) * dt**2)
        assert_allclose(variances[1], rate, rtol=1e-12)


@pytest.mark.parametrize("m", range(4))
def test_closed_forms_of_steady_fading(m, h=0.9, dt=0.25):
    gains, variances = compute_impulse_response(1000, dt, m, half_life=-dt / math.log2(h))
    expected_variance = math.comb(2 * m, m) * ((1 - h) / (1 + h)) ** (2 * m + 1) / dt ** (2 * m)
    assert_allclose(variances[m], expected_variance, rtol=1e-12)
    if m < 3:
        assert_allclose(variances[0], [0.0526315789, 0.1261116781, 0.1991919548][m], rtol=1e-8)
    if m == 1:
        assert_allclose(gains, [1 - h * h, (1 - h) ** 2 / dt], rtol=1e-12)
    if m == 2:
        expected = [1 - h**3, 1.5 * (1 + h) * (1 - h) ** 2 / dt, (1 - h) ** 3 / dt**2]
        assert_allclose(gains, expected, rtol=1e-12)
        rate = (1 - h) ** 3 * (13 + 50 * h + 49 * h * h) / (2 * (1 + h) ** 5 * dt**2)
        assert_allclose(variances[1], rate, rtol=1e-12)


@pytest.mark.parametrize("q", [0, 0.01, 30])
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_matches_filterpy_kalman_filter(degree, q, sigma=2.0):
    rng, terms = np.random.default_rng(degree), degree + 1
    steps = rng.exponential(size=80)
    t = np.cumsum(steps)
    z = 20 * np.sin(t / 5) + rng.normal(0, sigma, 80)
    z[[20, 21, 22, 50]] = np.nan
    tracker = pls.Tracker(degree, sigma=sigma, process_noise=q)
    kalman = KalmanFilter(terms, 1)
    # A large P approximates a diffuse prior, and limits filterpy to about six digits.
    kalman.P, kalman.R, kalman.H = 1e8 * np.eye(terms), sigma**2, np.eye(1, terms)
    track = pls.track(t, z, degree, sigma=sigma, process_noise=q)
    for row, dt in enumerate(steps):
        transition = sum(np.eye(terms, k=k) * dt**k / math.factorial(k) for k in range(terms))
        kalman.predict(F=transition, Q=Q_continuous_white_noise(terms, dt, q))
        kalman.update(None if np.isnan(z[row]) else z[row])
        tracker.update(t[row], z[row])
        if row >= 12:
            assert_allclose(track.state[row], kalman.x[:, 0], rtol=1e-6, atol=1e-6)
            assert_allclose(tracker.cov, kalman.P, rtol=1e-6)
    assert_allclose(tracker.innovation[:2], [kalman.y.item(), kalman.S.item()], rtol=1e-6)


def test_update_does_not_mutate_returned_states():
    tracker, states = pls.Tracker(1), []
    for t, z in enumerate([2, 4, 6, 8]):
        tracker.update(t, z)
        states.append(tracker.state)
    assert [state[0] for state in states[1:]] == [4, 6, 8]


def generate_batch_and_online_states(t, z, degree, **options):
    yield pls.track(t, z, degree, **options).state
    yield feed_samples(pls.Tracker(degree, **options), t, z)[1]


def test_spike_has_no_effect_after_leaving_window():
    x = np.arange(60)
    for state in generate_batch_and_online_states(
        x, np.where(x == 5, 9.96921e36, 1 + x / 4), 1, window=8
    ):
        assert (state[13:, 1] == 0.25).all()


def test_span_is_measured_in_time():
    days = np.array([0, 1, 2, 5, 6])
    for state in generate_batch_and_online_states(
        np.datetime64("2026-01-01") + days, 3 * days, 1, span="7day", unit="day"
    ):
        assert (state[1:, 1] == 3).all()


@pytest.mark.parametrize("memory", [{}, {"half_life": 5}, {"window": 5}])
def test_exact_polynomials_at_epoch_times_with_a_gap(memory):
    k = np.arange(50)
    for state in generate_batch_and_online_states(
        1.8e9 + k, np.where(k == 7, np.nan, (k - 20) ** 2), 2, **memory
    ):
        assert np.isnan(state[:2]).all()
        assert_allclose(state[2:], np.c_[(k - 20) ** 2, 2 * (k - 20), 0 * k + 2][2:], 1e-15, 1e-25)
