"""Forecasts on a plot, read back from the figure. The data are synthetic."""

import matplotlib.dates
import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import polylsq as pls
from polylsq.cli.outputs import CommandOutputs

X = np.arange(1.0, 13)
Y = X**2 / 10 + np.random.default_rng(0).normal(0, 0.5, 12)
AT = [-3, 6.5, 20]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def figures(monkeypatch):
    """The figures that the command line writes."""
    written = []
    monkeypatch.setattr(CommandOutputs, "write_figure", lambda *args: written.append(args[-1]))
    return written


def assert_forecast(ax, x, expected):
    ((markers, _, (bars,)),) = ax.containers
    assert_allclose(np.array(markers.get_data(), float), [x, expected.value], rtol=1e-12)
    interval_limits = np.array(bars.get_segments())[..., 1].T
    assert_allclose(interval_limits, [expected.low, expected.high], rtol=1e-12)
    assert ax.get_xlim()[0] < min(x) and max(x) < ax.get_xlim()[1]
    band = np.concatenate([path.vertices for path in ax.collections[0].get_paths()])
    assert_allclose(band[:, 0].max(), max(x), rtol=1e-12)


@pytest.mark.parametrize("band", ["confidence", "prediction", "simultaneous"])
def test_curve_and_bands_extend_to_the_points(band):
    f = pls.fit(X, Y, 2)
    data_ax, residual_ax = f.plot(X, Y, at=AT, band=band, level=0.8).axes
    assert_forecast(data_ax, AT, f.predict(AT, band=band, level=0.8))
    assert data_ax.lines[1].get_xdata()[[0, -1]].tolist() == [-3, 20]
    assert f"80% {band} band" in data_ax.get_legend_handles_labels()[1]
    assert np.ptp(residual_ax.get_ylim()) < 4


def test_forecast_on_date_axis():
    days, at = np.datetime64("2024-01-01") + X.astype(int), np.datetime64("2024-02-01T12")
    f = pls.fit(days, Y, 1)
    ax = f.plot(days, Y, at=str(at)).axes[0]
    assert_forecast(ax, [matplotlib.dates.date2num(at)], f.predict([at]))


def test_noise_per_point_is_required_for_a_prediction_interval():
    f = pls.fit(X, Y, 2, sigma=X / 10)
    ax = f.plot(X, Y, sigma=X / 10, at=AT, band="prediction", at_sigma=2).axes[0]
    assert_forecast(ax, AT, f.predict(AT, band="prediction", sigma=2))
    with pytest.raises(pls.DataError, match="at_sigma"):
        f.plot(X, Y, at=AT, band="prediction")
    with pytest.raises(ValueError, match="give at too"):
        f.plot(X, Y, at_sigma=2)


def test_weight_rule_with_a_point_below_zero():
    f = pls.fit(X, Y, 2, weights="1/x")
    assert_forecast(f.plot(X, Y, at=AT).axes[0], AT, f.predict(AT))


@pytest.mark.parametrize("derivative", [0, 1])
def test_command_marks_values_of_the_curve(run_cli, figures, derivative):
    pl.DataFrame({"x": X, "y": Y}).write_csv("rows.csv")
    run_cli(f"fit rows.csv -d 2 --at 20 --level 0.9 --derivative {derivative} --plot fit.png")
    assert_forecast(figures[0].axes[0], [20], pls.fit(X, Y, 2).predict([20], level=0.9))


def test_command_marks_each_group(run_cli, figures):
    frame = pl.DataFrame({"x": [*X, *X, 1], "y": [*Y, *-Y, 1], "k": [*"b" * 12, *"c" * 12, "a"]})
    frame.write_csv("rows.csv")
    run_cli("fit rows.csv -d 2 --by k --at 15,20 --band prediction --plot fit.png")
    failed, *panels = figures[0].axes
    assert not failed.containers
    for ax, y in zip(panels, (Y, -Y), strict=True):
        assert_forecast(ax, [15, 20], pls.fit(X, y, 2).predict([15, 20], band="prediction"))
