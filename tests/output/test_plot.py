"""`Fit.plot`, checked through the artists of the figure."""

import io

import cftime
import matplotlib.dates
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import polylsq as pls


@pytest.fixture
def ax():
    return Figure().add_subplot()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_points_curve_bands_and_residuals(ax):
    x, y = np.arange(9.0), np.array([1, 3, 2, 6, np.nan, 5, 9, 8, 12])
    f = pls.fit(x, y, 2)
    data_ax, residual_ax = f.plot(x, y, ax).axes
    assert get_legend_labels(data_ax) == [
        "8 points",
        "degree 2 fit",
        "95% confidence band",
        "95% prediction band",
    ]
    curve = data_ax.lines[1]
    np.testing.assert_array_equal(curve.get_ydata(), f(curve.get_xdata()))
    np.testing.assert_array_equal(residual_ax.lines[0].get_ydata(), np.delete(f.residuals(x, y), 4))


def test_large_input_is_drawn_as_density_with_outliers(ax):
    x = np.linspace(0, 1, 200_000)
    y = x + np.random.default_rng(1).normal(0, 0.01, len(x))
    y[50_000] = 3
    pls.fit(x, y, 1).plot(x, y, ax)
    assert ax.images[0].get_array().sum() == len(x)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0.25, 3]], atol=0.01)


def test_prediction_band_is_omitted_without_row_weights(ax):
    x, y = [1, 2, 3, 4], [1, 3, 2, 6]
    pls.fit(x, y, 1, weights=y).plot(x, y, ax)
    assert "95% prediction band" not in get_legend_labels(ax)


def test_names_are_not_parsed_as_mathtext(ax):
    x, y = pd.Series([1, 2, 3], name=r"$\nonsense{$"), pd.Series([1, 3, 2], name="cost in $")
    figure = pls.fit(x, y, 1).plot(x, y, ax)
    figure.savefig(io.BytesIO())
    assert figure.axes[1].get_xlabel() == x.name


def get_tick_labels(figure):
    figure.draw_without_rendering()
    return [label.get_text() for label in figure.axes[1].get_xticklabels()]


def test_date_ticks_use_time_zone(ax):
    t, y = (
        pd.Series(
            pd.date_range("2024-05-01 09:00", periods=6, freq="h", tz="Asia/Tokyo"), name="t"
        ),
        np.arange(6) ** 2,
    )
    figure = pls.fit(t, y, 1).plot(t, y, ax)
    assert "12:00" in get_tick_labels(figure)
    assert figure.axes[1].get_xlabel() == "t (Asia/Tokyo)"
    np.testing.assert_allclose(ax.lines[0].get_xdata(), matplotlib.dates.date2num(t), rtol=1e-13)


def test_date_ticks_use_calendar(ax):
    t, y = [cftime.Datetime360Day(2000 + k, 1, 1) for k in range(41)], np.cos(np.arange(41))
    figure = pls.fit(t, y, 1).plot(t, y, ax)
    tick_positions = dict(zip(get_tick_labels(figure), figure.axes[1].get_xticks(), strict=True))
    assert tick_positions["2040"] == pytest.approx(ax.lines[0].get_xdata()[-1])


@pytest.mark.parametrize(
    ("t", "unit", "label"),
    [
        (np.arange(5).astype("m8[h]"), "h", "x (h)"),
        (np.datetime64("2024-05-01", "ns") + np.arange(5), "ns", "x (ns since 2024-05-01)"),
    ],
)
def test_durations_and_instants_are_drawn_in_the_unit(ax, t, unit, label):
    y = [1, 3, 2, 6, 5]
    figure = pls.fit(t, y, 1, unit=unit).plot(t, y, ax)
    assert figure.axes[1].get_xlabel() == label
    np.testing.assert_allclose(ax.lines[0].get_xdata(), range(5))


@pytest.fixture
def headless_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def test_large_batch_plots_subset_with_count_in_title(headless_backend):
    x, y = np.arange(9.0), np.random.default_rng(2).normal(size=(9, 1000))
    f = pls.fit(x, y, 2)
    figure = f.plot(x, y)
    assert figure.get_suptitle().startswith("16 of 1,000 series")
    points, curve = figure.axes[-1].lines
    assert figure.axes[-1].get_title() == "series 999"
    np.testing.assert_array_equal(points.get_ydata(), y[:, 999])
    np.testing.assert_allclose(curve.get_ydata(), f[999](curve.get_xdata()), rtol=1e-13)


def test_a_failed_group_shows_its_rows_and_status(headless_backend):
    x, y, keys = [0, 1, 2, 3], [1, 3, 2, 6], [r"$\nonsense{$"] * 3 + ["b"]
    figure = pls.fit(x, y, 1, by=keys).plot(x, y, by=keys)
    figure.savefig(io.BytesIO())
    assert [ax.get_title() for ax in figure.axes] == [keys[0], "b"]
    assert [text.get_text() for text in figure.axes[1].texts] == ["too few points"]
    assert figure.axes[1].lines[0].get_xydata().tolist() == [[3, 6]]
