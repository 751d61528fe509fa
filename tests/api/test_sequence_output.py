"""Reports and plots of `smooth` and `track` results."""

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import polylsq as pls

T = np.arange(30.0)
Z = 2 * T + np.random.default_rng(3).normal(0, 1, 30)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def get_lines_by_label(ax):
    return {line.get_label(): line for line in ax.lines}


def test_report_has_status_counts_and_first_and_last_rows():
    z = np.where(T == 9, 500, np.where(T == 12, np.nan, Z))
    text = repr(pls.track(T, z, 1, half_life=5, sigma=1, gate=0.9999, ahead=2))
    assert "half-life 5, gate 0.9999, 2 ahead" in text
    assert sorted(text.split("status ")[1].splitlines()[0].split(", ")) == [
        "1 missing",
        "1 outlier",
        "1 starting",
        "27 accepted",
    ]
    assert [line.split()[0] for line in text.splitlines()[3:14:5]] == ["0", "...", "29"]


def test_report_has_rmse_column_with_bound():
    text = repr(pls.track(T, Z, 1, window=5, sigma=1, bound=3))
    assert text.splitlines()[2].split() == ["x", "value", "rate", "rmse"]


def test_report_shows_status_of_failed_window():
    text = repr(pls.smooth([1, 2, 3, 50], [1, 4, 2, 8], 1, span=5, align="trailing"))
    assert text.splitlines()[6].split() == ["50", "too", "few", "points"]


def test_names_are_escaped(tmp_path):
    name = r"<b>$\frac$"
    result = pls.smooth("t", name, 1, window=5, data={"t": T, name: Z}, by={name: T > 9})
    assert "<b>$" not in result._repr_html_()
    result.plot().savefig(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size


def test_derivative_is_plotted_in_second_panel_sorted_by_x():
    estimate = pls.smooth(T[::-1], Z[::-1], 2, window=9, derivative=1)
    data_ax, derivative_ax = estimate.plot().axes
    assert_allclose(get_lines_by_label(data_ax)["measurements"].get_ydata(), Z)
    assert_allclose(get_lines_by_label(derivative_ax)["smooth"].get_ydata(), estimate.value[::-1])


def test_track_plot_shows_lead_times_and_outliers():
    track = pls.track(T, np.where(T == 20, 500, Z), 1, sigma=1, gate=0.9999, ahead=3)
    value, rate = track.plot().axes
    assert_allclose(get_lines_by_label(value)["track"].get_xdata(), T + 3)
    marker = get_lines_by_label(value)["above the axis"]
    assert_allclose(marker.get_xydata(), [[20, value.get_ylim()[1]]])
    assert_allclose(get_lines_by_label(rate)["track"].get_ydata(), track.state[:, 1])


def test_plot_on_given_ax_has_one_panel():
    figure, ax = pyplot.subplots()
    track = pls.track(T, Z, 2)
    assert track.plot(ax, derivative=2) is figure
    assert_allclose(get_lines_by_label(ax)["track"].get_ydata(), track.state[:, 2])
    with pytest.raises(ValueError, match="2 series need a figure"):
        pls.track(T, np.c_[Z, Z], 2).plot(ax)


def test_plot_of_many_groups_shows_subset():
    figure = pls.smooth(1, np.tile(Z, 40), 1, window=5, by=np.arange(1200) // 30).plot()
    assert len(figure.axes) == 16
    assert "16 of 40 series" in figure.get_suptitle()


def test_y_limits_include_first_rows_of_centred_smooth():
    t = np.arange(200.0)
    estimate = pls.smooth(t, 100 * np.exp(-t / 3) + np.sin(t) / 100, window=9, derivative=1)
    assert estimate.plot().axes[1].get_ylim()[0] < estimate.value.min()
