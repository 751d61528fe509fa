"""With an extreme reading, each state is accurate or `ill-conditioned`. The data are synthetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tracker_reference import compute_expected_state, feed_samples, list_memory_rows

import polylsq as pls

FILL_VALUE = 9.96921e36
SPIKES = [1e6, 1e12, 1e18, 1e22, 1e26, 1e30, FILL_VALUE, -1e100, 1e300]


def run_all_interfaces(t, z, degree, **options):
    """The statuses and states from `track`, `Tracker` and, for a fixed memory, `smooth`."""
    track = pls.track(t, z, degree, **options)
    results = [(track.status, track.state), feed_samples(pls.Tracker(degree, **options), t, z)[:2]]
    if options.keys() & {"window", "span"} and (track.status == "starting").all():
        with pytest.raises(pls.DataError, match="no row has a result"):
            pls.smooth(t, z, degree, align="trailing", **options)
    elif options.keys() & {"window", "span"}:
        smooth = pls.smooth(t, z, degree, align="trailing", **options)
        results.append((smooth.status, smooth.value[:, None]))
    return results


def test_fill_value_in_a_window_with_no_degrees_of_freedom():
    z = np.where(np.arange(20) == 12, FILL_VALUE, 1)
    for status, state in run_all_interfaces(np.arange(20), z, 2, window=3):
        assert list(np.flatnonzero(status == "ill-conditioned")) == [13, 14]
        assert_array_equal(state[2:, 0], np.r_[z[2:13], np.nan, np.nan, z[15:]])


def test_zeros_beside_a_fill_value_stay_zero():
    t, z = np.arange(20) / 7, np.where(np.arange(20) == 12, FILL_VALUE, 0)
    for _, state in run_all_interfaces(t, z, 2, window=3):
        assert_allclose(state[2:, 0], z[2:], rtol=1e-15)


@pytest.mark.parametrize("sigma", [None, 0.1])
@pytest.mark.parametrize("degree", [1, 2, 4, 8])
@pytest.mark.parametrize("memory", ["expanding", "half_life", "window", "span", "process_noise"])
def test_state_is_accurate_or_ill_conditioned(memory, degree, sigma):
    rng, row_count = np.random.default_rng([degree, len(memory), bool(sigma)]), degree + 7
    for spike in SPIKES:
        steps = [
            np.ones(row_count),
            rng.uniform(0.5, 1.5, row_count),
            rng.lognormal(0, 2, row_count),
        ]
        t, z = np.cumsum(steps[rng.integers(3)]), rng.uniform(1, 2, row_count)
        z[spike_row := rng.integers(degree + 1)] = spike
        size = degree + int(rng.choice([1, 1, 4]))
        options = {
            "expanding": {},
            "half_life": {"half_life": 4 * t[-1] / row_count},
            "window": {"window": size},
            "span": {"span": size - 0.5},
            "process_noise": {"process_noise": 0.01, "sigma": 0.1},
        }[memory]
        options = {"sigma": sigma} | options
        results = run_all_interfaces(t, z, degree, **options)
        for row in range(degree, row_count):
            rows = list_memory_rows(t, results[0][0], row, options)
            expected = compute_expected_state(
                t, z, np.ones(row_count), rows, t[row], t[row], degree, options
            )
            for index, (status, state) in enumerate(results if expected else ()):
                context = f"spike {spike}, row {row}, interface {index}"
                if status[row] == "ill-conditioned":
                    assert spike_row in rows and abs(spike) > 1e6, context
                    assert np.isnan(state[row]).all(), context
                    continue
                scale = np.fmax(abs(expected.state), np.sqrt(np.diag(expected.cov)))
                error = abs(state[row] - expected.state[: state.shape[1]])
                assert (error <= 1e-9 * scale[: state.shape[1]]).all(), context


@pytest.mark.parametrize("window", [5, 1001])
def test_centred_slope_at_a_spike_whose_weight_is_zero(window):
    x = np.arange(3.0 * window)
    y = np.where(x == window, FILL_VALUE, 1 + x / 4)
    result = pls.smooth(x, y, 2, window=window, derivative=1, sigma=1)
    assert list(np.flatnonzero(result.status != "ok")) == [window]
    assert result.status[window] == "ill-conditioned"


@pytest.mark.parametrize("memory", [{"half_life": 0.5}, {"process_noise": 1}])
def test_decaying_spike_is_not_ill_conditioned(memory):
    z = np.where(np.arange(400) == 12, FILL_VALUE, 1)
    track = pls.track(1.0, z, 2, sigma=1, **memory)
    assert set(track.status[2:]) == {"accepted"}
    assert_allclose(track.state[-1], [1, 0, 0], atol=1e-12)


@pytest.mark.parametrize("sigma", [None, 1e-6])
@pytest.mark.parametrize("memory", [{}, {"half_life": 3}, {"window": 4}, {"window": 9}])
def test_exact_data_through_zero_is_not_ill_conditioned(memory, sigma):
    t = np.arange(41.0)
    for z in ((t - 20) ** 2, np.sin(np.pi * t / 10), 0.1 * t - 2.3, 1.0 * (t == 20)):
        for _, state in run_all_interfaces(t, z, 3, sigma=sigma, **memory):
            assert np.isfinite(state[3:]).all()
