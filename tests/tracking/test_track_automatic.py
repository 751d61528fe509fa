"""`track` with `process_noise="auto"`."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

RNG = np.random.default_rng(0)
T = 0.5 * np.arange(1500)
SIGMA, DENSITY = 3.0, 0.2
# A simulation of the model at degree 1, in steps ten times finer than those of the samples.
POSITION = (0.05 * np.cumsum(np.cumsum(RNG.normal(0, (0.05 * DENSITY) ** 0.5, 15_000))))[::10]
Z = POSITION + RNG.normal(0, SIGMA, len(T))


def track_automatically(t, z, degree=1, **options):
    return pls.track(t, z, degree, process_noise="auto", **options)


def test_simulated_noise_levels_are_recovered():
    result = track_automatically(T, Z)
    assert result.sigma == pytest.approx(SIGMA, rel=0.05)
    assert result.process_noise == pytest.approx(DENSITY, rel=0.3)
    assert 0.92 < np.mean(abs(result.state[:, 0] - POSITION) < 1.96 * result.stderr[:, 0]) < 0.98
    assert result.warnings == []
    assert "automatic process noise" in repr(result)
    assert "restricted maximum likelihood" in repr(result)
    assert track_automatically(T, Z, sigma=2.5).sigma == 2.5


@pytest.mark.parametrize("options", [{}, {"gate": 0.99, "ahead": 2, "unit": 60}])
@pytest.mark.parametrize("degree", [0, 1, 4])
@pytest.mark.parametrize("z", [Z, Z - POSITION])
def test_chosen_noise_reproduces_result(z, degree, options):
    result = track_automatically(T, z, degree, **options)
    noise = {"sigma": result.sigma, "process_noise": result.process_noise}
    expected = pls.track(T, z, degree, **noise, **options)
    assert_array_equal(result.status, expected.status)
    assert_allclose(result.stderr, expected.stderr, rtol=1e-9)
    assert np.nanmax(abs(result.state - expected.state) / expected.stderr) < 1e-9


def test_groups_and_axes_have_their_own_noise():
    single = track_automatically(T, Z)
    z = np.concatenate([np.outer(Z, [1, 1e-6]), np.outer(Z, [1e3, 5]), [[1, 1]]])
    result = track_automatically(np.r_[T, T, 0], z, by=np.arange(len(z)) // len(T))
    scales = np.array([[1, 1e-6], [1e3, 5], [np.nan, np.nan]])
    assert_allclose(result.sigma, single.sigma * scales, rtol=1e-5)
    assert_allclose(result.process_noise, single.process_noise * scales**2, rtol=1e-4)
    assert_allclose(result.state[: len(T), 1] * 1e6, single.state, atol=1e-3)
    assert result.status[-1] == "starting"


def test_spikes_do_not_drive_estimate_with_gate():
    is_spike = np.arange(len(T)) % 50 == 25
    expected = track_automatically(T, np.where(is_spike, np.nan, Z))
    result = track_automatically(T, Z + 500 * is_spike, gate=0.9999)
    assert result.sigma == pytest.approx(expected.sigma, rel=0.01)
    assert result.process_noise == pytest.approx(expected.process_noise, rel=0.05)
    assert set(result.status[is_spike]) == {"outlier"}


@pytest.mark.parametrize("slope", [0, 2, 0.1])
def test_exact_line_is_tracked_through_spike(slope):
    result = track_automatically(T, slope * T + 9 * (T == 100), gate=0.999)
    assert_allclose(result.state[1:, 1], slope, atol=1e-9)
    assert T[result.status == "outlier"].tolist() == [100]


def test_unknown_noise_gives_no_standard_error():
    result = track_automatically([0, 1], [1, 3])
    assert_allclose(result.state[1], [3, 2])
    assert np.isnan(result.stderr).all()
    assert track_automatically([], [], gate=0.99).state.shape == (0, 2)


def test_given_settings_are_reported():
    result = pls.track(T, Z, window=9, sigma=2)
    assert (result.window, result.sigma, result.process_noise) == (9, 2, None)
    assert result.format_chosen_settings() == []


def test_invalid_combinations_raise():
    with pytest.raises(ValueError, match="process_noise and half_life are mutually exclusive"):
        track_automatically(T, Z, half_life=3)
    with pytest.raises(ValueError, match="a number or 'auto', not 'best'"):
        pls.track(T, Z, process_noise="best")
    with pytest.raises(ValueError, match="run track on recorded rows"):
        pls.Tracker(process_noise="auto")


def test_command_prints_flags_that_reproduce_it(run_cli):
    pl.DataFrame({"t": T, "z": Z}).write_csv("rows.csv")
    messages = run_cli("track rows.csv -d 1 --process-noise auto -o automatic.csv").stderr
    run_cli(f"track rows.csv -d 1 {messages.split('chosen: ')[1].splitlines()[0]} -o given.csv")
    automatic, given = (pl.read_csv(f"{name}.csv")["state0"] for name in ("automatic", "given"))
    assert_allclose(automatic, given, atol=1e-4)


@pytest.mark.parametrize("arguments", ["-", "rows.csv --save tracker.polylsq"])
def test_pipe_and_saving_are_refused(run_cli, arguments):
    pl.DataFrame({"t": T, "z": Z}).write_csv("rows.csv")
    result = run_cli(f"track {arguments} --process-noise auto", input=b"t,z\n0,1\n", status=2)
    assert "a live pipe, --save and --resume cannot use it" in result.stderr


@pytest.mark.parametrize("gate", [None, 0.999])
@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_state_is_independent_of_units_of_z(factor, gate):
    expected = track_automatically(T, Z, gate=gate).state
    assert_allclose(
        track_automatically(T, factor * Z, gate=gate).state / factor, expected, atol=1e-3
    )
