"""Log axes, residual kinds, transforms and shared axes, in figures of synthetic data."""

import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import polylsq as pls
from polylsq.cli.outputs import CommandOutputs

X = np.repeat(np.geomspace(1, 1e4, 5), 3)
Y = 2 * X * (1 + np.random.default_rng(0).normal(0, 0.05, len(X))) + 1
LOG_LOG = {"x_scale": "log", "y_scale": "log"}


@pytest.fixture
def ax():
    yield Figure().add_subplot()
    pyplot.close("all")


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_line(ax, prefix):
    (line,) = (line for line in ax.lines if line.get_label().startswith(prefix))
    return line


def get_dashed_lines(ax):
    return [line.get_data() for line in ax.lines if line.get_linestyle() == "--"]


def test_log_axis_samples_each_decade_equally(ax):
    f = pls.fit(X, Y, 1, weights="1/x^2")
    f.plot(X, Y, ax, **LOG_LOG)
    x, y = get_line(ax, "degree").get_data()
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert_allclose(np.diff(np.log10(x)), 4 / (len(x) - 1))
    assert_allclose(y, f(x))


def test_blanks_are_marked_on_the_edges_and_counted(ax):
    x, y = np.r_[0, 0, 0.5, X], np.r_[0.7, -0.2, -0.1, Y]
    figure = pls.fit(x, y, 1).plot(x, y, ax, **LOG_LOG)
    assert "3 points with x or y ≤ 0, on the edge" in get_legend_labels(ax)
    figure.draw_without_rendering()
    left, bottom, corner = (
        (line.get_transform() - ax.transAxes).transform(line.get_xydata())[0]
        for line in ax.lines
        if line.get_marker() in ("<", "v")
    )
    assert_allclose([left[0], bottom[1], *corner], 0, atol=1e-12)
    assert 0 < left[1] < 1 and 0 < bottom[0] < 1
    assert sum(len(line.get_xdata()) for line in figure.axes[1].lines[:2]) == len(x)


def test_band_below_zero_leaves_a_log_axis_without_stretching_it(ax):
    pls.fit(X, Y, 1).plot(X, Y, ax, **LOG_LOG)
    (_, low), _ = get_dashed_lines(ax)
    assert 0 < low[0] < ax.get_ylim()[0]
    assert Y.min() / 10 < ax.get_ylim()[0] < Y.min()


def test_histogram_bins_are_uniform_on_a_log_axis(ax):
    x = np.geomspace(1, 1e4, 40_000)
    y = x * np.random.default_rng(1).lognormal(0, 0.1, len(x))
    pls.fit(x, y, 1).report(x, y, diagnose=False).plot(ax, **LOG_LOG)
    assert_allclose(ax.collections[0].get_array().sum(axis=0), 100, atol=1)


@pytest.mark.parametrize("rule", ["1/x", "1/y", "1/y^2"])
def test_weighted_fit_has_weighted_residuals_and_a_prediction_band(ax, rule):
    weights = {"1/x": 1 / X, "1/y": 1 / Y, "1/y^2": Y**-2}[rule]
    f = pls.fit(X, Y, 1, weights=rule)
    residual_ax = f.plot(X, Y, ax).axes[1]
    expected = (Y - np.polyval(np.polyfit(X, Y, 1, w=weights**0.5), X)) * weights**0.5
    assert residual_ax.get_ylabel() == "weighted\nresidual"
    assert_allclose(residual_ax.lines[0].get_ydata(), expected / np.sqrt(expected @ expected / 13))
    assert_allclose(get_dashed_lines(residual_ax)[1][1], stats.t.ppf(0.975, 13))
    x, high = get_dashed_lines(ax)[1]
    assert_allclose(high, f.predict(x, band="prediction").high)


def test_automatic_weights_give_residuals_of_unit_variance(ax):
    f = pls.fit(X, Y, 1, weights="auto")
    residuals = f.plot(X, Y, ax).axes[1].lines[0].get_ydata()
    assert residuals @ residuals == pytest.approx(13)
    x, high = get_dashed_lines(ax)[1]
    assert_allclose(high, f.predict(x, band="prediction").high)


def test_relative_residuals_and_their_band_are_percentages_of_the_curve(ax):
    f = pls.fit(X, Y, 1, weights="1/x^2")
    residual_ax = f.plot(X, Y, ax, residuals="relative").axes[1]
    assert residual_ax.get_ylabel() == "relative\nresidual (%)"
    assert_allclose(residual_ax.lines[0].get_ydata(), 100 * (Y / f(X) - 1))
    x, high = get_dashed_lines(residual_ax)[1]
    assert_allclose(high, 100 * (f.predict(x, band="prediction").high / f(x) - 1))


def test_relative_residual_at_a_root_is_counted_as_undefined(ax):
    x, y = [0, 1, 2, 3], [0.1, 1.1, 1.9, 3.1]
    figure = pls.fit(x, y, 1, through=[(0, 0)]).plot(x, y, ax, residuals="relative")
    assert [text.get_text() for text in figure.axes[1].texts] == ["undefined for 1 point"]


def test_residual_panel_can_be_omitted(ax):
    assert pls.fit(X, Y, 1).plot(X, Y, ax, residuals="none").axes == [ax]
    assert ax.get_xlabel() == "x"


def test_fits_share_a_legend_a_residual_panel_and_limits(ax):
    labels = ["_first", r"$\nonsense{$"]
    ax.axhline(5, label="threshold")
    pls.fit(X, Y, 1).plot(X, Y, ax, label=labels[0], **LOG_LOG)
    figure = pls.fit(100 * X, Y / 100, 1).plot(100 * X, Y / 100, ax, label=labels[1])
    figure.savefig(io.BytesIO(), format="svg")
    entries = get_legend_labels(ax)
    assert entries[:5] == [*labels, "threshold", "95% confidence band", "95% prediction band"]
    assert len(figure.axes) == 2 and len(set(entries)) == len(entries)
    assert ax.get_xlim()[0] < 1 and ax.get_xlim()[1] > 1e6
    assert ax.get_ylim()[0] < Y.min() / 100 and ax.get_ylim()[1] > Y.max()
    assert len({to_hex(get_line(ax, "_first").get_color()), to_hex(ax.lines[-1].get_color())}) == 2
    ax.legend()
    figure.draw_without_rendering()


def test_default_colour_differs_from_a_given_one(ax):
    pls.fit(X, Y, 1).plot(X, Y, ax)
    pls.fit(X, Y, 2).plot(X, Y, ax, color="#0072b2")
    assert to_hex(get_line(ax, "degree 2").get_color()) == "#0072b2"
    assert to_hex(get_line(ax, "degree 1").get_color()) == "#d55e00"
    assert get_legend_labels(ax)[:2] == ["degree 1 fit", "degree 2 fit"]


def test_conflict_with_an_earlier_fit_raises_until_the_axes_are_cleared(ax):
    f = pls.fit(X, Y, 1)
    f.plot(X, Y, ax)
    with pytest.raises(ValueError, match="already has a fit with residuals='raw'"):
        f.plot(X, Y, ax, residuals="relative")
    days = np.datetime64("2024-01-01") + np.arange(len(Y))
    with pytest.raises(ValueError, match="ax shows x as numbers"):
        pls.fit(days, Y, 1).plot(days, Y, ax)
    ax.clear()
    _, residual_ax = f.plot(X, Y, ax, residuals="relative").axes
    assert residual_ax.get_ylabel() == "relative\nresidual (%)"
    ax.clear()
    assert f.plot(X, Y, ax, residuals="none").axes == [ax]


@pytest.mark.parametrize("transform", ["log", "log10", "reciprocal", "sqrt"])
def test_transformed_fit_is_drawn_in_the_units_of_the_caller(ax, transform):
    x = np.linspace(2, 9, 30)
    y = 3 + x + np.random.default_rng(2).normal(0, 0.1, 30)
    f = pls.fit(x, y, 1, knots=[4, 7], sigma=0.1, x_transform=transform, y_transform=transform)
    residual_ax = f.plot(x, y, ax, at=[10], band="prediction", residuals="raw").axes[1]
    assert {ax.get_xscale(), ax.get_yscale()} == {"log" if "log" in transform else "linear"}
    assert_allclose(ax.lines[0].get_data(), [x, y])
    assert_allclose(residual_ax.lines[0].get_ydata(), y - f(x), atol=1e-13)
    grid, curve = get_line(ax, "degree").get_data()
    assert_allclose(curve, f(grid))
    grid, high = get_dashed_lines(ax)[1]
    assert_allclose(high, f.predict(grid, band="prediction").high)
    assert_allclose(get_line(ax, "2 knots").get_xdata()[::3], [4, 7])
    assert_allclose(np.array(ax.containers[0][0].get_data(), float), [[10], f([10])])


def test_curve_is_not_joined_across_a_pole(ax):
    x = np.linspace(1, 8, 9)
    y = 1 / (1 - 0.11 * x + np.random.default_rng(3).normal(0, 0.02, 9))
    pls.fit(x, y, 1, y_transform="reciprocal").plot(x, y, ax, at=[12])
    curve = get_line(ax, "degree").get_ydata()
    assert np.nanmin(curve) < 0 < np.nanmin(curve[1:] * curve[:-1])
    assert np.ptp(ax.get_ylim()) < 10 * y.max()
    assert np.nanmax(get_dashed_lines(ax)[1][1]) > ax.get_ylim()[1]


@pytest.mark.parametrize("transform", [None, "log"])
def test_errors_in_x_give_error_bars_and_orthogonal_residuals(ax, transform):
    noise = {"sigma": Y / 20, "sigma_x": X / 10}
    f = pls.fit(X, Y, 1, x_transform=transform, y_transform=transform, **noise)
    residuals = f.plot(X, Y, ax, **noise).axes[1].lines[0].get_ydata()
    horizontal, vertical = (np.array(bars.get_segments()) for bars in ax.collections[:2])
    assert_allclose(horizontal[..., 0], np.outer(X, [0.9, 1.1]))
    assert_allclose(vertical[..., 1], np.outer(Y, [0.95, 1.05]))
    x, y, sigma_x, sigma_y = (*np.log([X, Y]), 0.1, 0.05) if transform else (X, Y, X / 10, Y / 20)
    intercept, slope = f.coef
    assert_allclose(residuals, (y - intercept - slope * x) / np.hypot(sigma_y, slope * sigma_x))


def test_partial_residuals_are_in_the_units_of_the_caller(ax):
    z = np.random.default_rng(4).normal(size=len(X))
    y = 3 * X**2 * np.exp(z)
    f = pls.fit(X, y, 1, covariates={"z": z}, x_transform="log", y_transform="log")
    f.plot(X, y, ax, covariates={"z": z})
    x, partial = ax.lines[0].get_data()
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert_allclose([x, partial], [X, 3 * X**2 * np.exp(z.mean().round(2))])


def test_batch_has_log_axes_and_a_colour(ax):
    y = np.column_stack([Y, -Y])
    first, second = pls.fit(X, y, 1).plot(X, y, color="black", **LOG_LOG).axes
    assert first.get_yscale() == "log"
    assert {to_hex(line.get_color()) for line in first.lines} == {"#000000"}
    assert second.texts[0].get_text().startswith("no positive y")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({}, {"x_scale": "ln"}, "x_scale must be one of 'linear', 'log'"),
        ({}, {"residuals": "scaled"}, "residuals must be one of"),
        ({}, {"color": "blu"}, "color must be"),
        ({}, {"x_scale": "log", "at": [0]}, "at has 0"),
        ({"y": -Y}, {"y_scale": "log"}, "needs a positive y"),
        ({"y": X}, {"residuals": "weighted"}, "the fit is exact"),
        ({"weights": X}, {"residuals": "weighted"}, "needs weights again"),
        ({"x": np.arange(15).astype("M8[D]")}, {"x_scale": "log"}, "x holds dates"),
        ({"y": np.c_[Y, Y]}, {"label": "a"}, "label='a' does not apply to the small multiples"),
        ({"y": np.c_[Y, Y]}, {"residuals": "raw"}, "residuals='raw' does not apply"),
        ({"x": {"a": X, "b": np.arange(15)}}, {"y_scale": "log"}, "y_scale='log'.*contours"),
    ],
)
def test_invalid_option_raises_without_leaving_a_figure(model, options, message):
    model, figure_numbers = {"x": X, "y": Y} | model, pyplot.get_fignums()
    f = pls.fit(degree=1, **model)
    with pytest.raises(ValueError, match=message):
        f.plot(model["x"], model["y"], **options)
    assert pyplot.get_fignums() == figure_numbers


def test_command_passes_the_options(run_cli, monkeypatch):
    figures = []
    monkeypatch.setattr(CommandOutputs, "write_figure", lambda *args: figures.append(args[-1]))
    pl.DataFrame({"x": X, "y": Y}).write_csv("rows.csv")
    flags = "--x-scale log --y-scale log --plot-residuals relative --color red --label run"
    run_cli(f"fit rows.csv -d 1 --plot fit.png {flags}")
    ax, residual_ax = figures[0].axes
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert residual_ax.get_ylabel() == "relative\nresidual (%)"
    assert get_line(ax, "run").get_color() == "red"


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--x-scale log", "add --plot"), ("--residuals weighted", "use --plot-residuals weighted")],
)
def test_command_rejects_a_misplaced_option(run_cli, flags, message):
    assert message in run_cli(f"fit rows.csv {flags}", status=2).output


def test_command_embeds_truetype_fonts_in_pdf(run_cli):
    pl.DataFrame({"x": X, "y": Y}).write_csv("rows.csv")
    run_cli("fit rows.csv -d 1 --plot fit.pdf")
    content = Path("fit.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content


@pytest.mark.parametrize("rule", ["1/y", "1/y^2"])
def test_extra_rows_without_a_weight_are_drawn_and_counted(ax, rule):
    x, y = np.r_[X, 1, 2], np.r_[Y, 0, -2]
    residual_ax = pls.fit(X, Y, 1, weights=rule).plot(x, y, ax).axes[1]
    assert any(np.array_equal(line.get_ydata(), y) for line in ax.lines)
    assert [text.get_text() for text in residual_ax.texts] == ["undefined for 2 points"]
    assert 2 < residual_ax.get_ylim()[1] < 10
