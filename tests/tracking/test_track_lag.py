"""The warning that a track lags."""

import numpy as np
import polars as pl
import pytest

import polylsq as pls

T = np.cumsum(np.random.default_rng(0).exponential(1, 400))
NOISE = np.random.default_rng(1).normal(size=len(T))
MANOEUVRE = 30 * np.sin(T / 25) + NOISE
OPTIONS = [
    ({}, "limit the memory"),
    ({"half_life": 30}, "Shorten the half-life"),
    ({"window": 120}, "Shorten the window"),
    ({"span": 120, "gate": 0.999}, "Shorten the span"),
    ({"sigma": 1, "process_noise": 1e-10}, "Increase the process noise"),
    ({"ahead": 40, "unit": 60}, "limit the memory"),
    ({"weights": 1 + np.arange(len(T)) % 3}, "limit the memory"),
]


@pytest.mark.parametrize(("options", "remedy"), OPTIONS)
def test_manoeuvre_warns_with_remedy(options, remedy):
    result = pls.track(T, MANOEUVRE, **options)
    (warning,) = result.warnings
    assert remedy in warning
    assert 'process_noise="auto"' in warning
    assert repr(result).startswith("WARNING: The track lags")
    assert "The track lags" in result._repr_html_()


@pytest.mark.parametrize("options", [options for options, _ in OPTIONS])
def test_polynomial_does_not_warn(options):
    parabola = 0.001 * T**2
    with_gaps = np.where(np.sin(T / 9) > 0.5, np.nan, parabola + NOISE)
    quantised = np.round(0.02 * T + 0.1 * NOISE)
    for z in parabola + NOISE, with_gaps, quantised, 1e6 + parabola, 0 * T:
        assert pls.track(T, z, **options).warnings == []


@pytest.mark.parametrize("scale", [1e-120, 1, 1e120])
def test_bias_below_noise_is_detected_in_any_units(scale):
    t = np.arange(50_000)
    z = 0.3 * np.sin(t / 3000) + np.random.default_rng(2).normal(size=len(t))
    assert len(pls.track(t, scale * z).warnings) == 1


def test_short_memory_and_intended_bias_do_not_warn():
    assert pls.track(T, MANOEUVRE, half_life=2).warnings == []
    assert pls.track(T, MANOEUVRE, sigma=1, bound=0.05).warnings == []


def test_only_lagging_group_and_axis_are_named():
    z = np.random.default_rng(3).normal(size=(500, len(T), 2))
    keys, t = np.repeat(np.arange(500), len(T)), np.tile(T, 500)
    assert pls.track(t, z.reshape(-1, 2), by=keys).warnings == []
    z[7, :, 1] = MANOEUVRE
    (warning,) = pls.track(t, z.reshape(-1, 2), by=keys).warnings
    assert "in 1 of 1,000 series" in warning
    assert "7, axis1)" in warning


@pytest.mark.parametrize("flags", ["", "--save tracker.polylsq"])
def test_command_warns(run_cli, flags):
    pl.DataFrame({"t": T, "z": MANOEUVRE}).write_csv("rows.csv")
    assert "warning: The track lags" in run_cli(f"track rows.csv {flags}").stderr
