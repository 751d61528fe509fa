"""Plots of piecewise fits to synthetic data, checked through their artists."""

import io

import matplotlib.dates
import numpy as np
import pytest
from numpy.testing import assert_allclose

import polylsq as pls

X = np.linspace(0, 10, 201)
NOISE = 0.2 * np.random.default_rng(0).normal(size=len(X))
KINK, STEP = np.abs(X - 4.01) + NOISE, 5.0 * (X >= 4) + NOISE
DATES = np.datetime64("2000-01-01") + 9 * np.arange(len(X))


def draw_axes(f, *rows, **keywords):
    figure = f.report(*rows, diagnose=False, **keywords).plot(pyplot=False)
    return figure.axes


def get_line(ax, label):
    (line,) = (line for line in ax.lines if line.get_label().startswith(label))
    return line.get_xydata().T


def test_kink_is_exact_and_its_interval_is_shaded():
    f = pls.fit(X, KINK, 1, knot_count=1)
    ax, _ = draw_axes(f, X, KINK)
    assert np.interp(f.knots, *get_line(ax, "degree 1 fit")) == pytest.approx(f(f.knots), abs=1e-7)
    assert_allclose(get_line(ax, "1 knot")[0], f.knots[0])
    (span,) = ax.patches
    assert_allclose(span.get_bbox().intervalx, f.knot_intervals[0])


@pytest.mark.parametrize("x", [X, 1e12 + X, DATES])
def test_jump_is_a_gap(x):
    f = pls.fit(x, STEP, 0, knots=[x[80]])
    line_x, line_y = get_line(draw_axes(f, x, STEP)[0], "degree 0 fit")
    (gap,) = np.flatnonzero(np.isnan(line_y))
    assert_allclose(line_y[:gap], STEP[:80].mean())
    assert_allclose(line_y[gap + 1 :], STEP[80:].mean())
    knot = matplotlib.dates.date2num(x[80]) if x is DATES else x[80]
    assert_allclose(line_x[[gap - 1, gap + 1]], knot, rtol=0, atol=1e-3)


def test_band_across_a_jump_does_not_flatten_the_residuals():
    _, residual_ax = draw_axes(pls.fit(X, STEP, 0, knot_count=1), X, STEP)
    assert np.abs(residual_ax.get_ylim()).max() < 3 * np.abs(NOISE).max()


def test_many_knots_are_one_line_of_ticks():
    x = np.arange(4000.0)
    ax, _ = draw_axes(pls.fit(x, np.sin(x), 1, knots=x[4::4]), x, np.sin(x))
    assert np.nanmax(get_line(ax, "999 knots")[1]) < 0.05
    assert len(ax.lines) < 10


def test_each_panel_of_a_batch_has_its_own_knots():
    y = np.column_stack([KINK, KINK[::-1], np.nan * X])
    f = pls.fit(X, y, 1, knot_count=1)
    axes = draw_axes(f, X, y)
    assert_allclose([get_line(ax, "1 knot")[0, 0] for ax in axes[:2]], f.knots[:2, 0])


def test_partial_residuals_mark_knots_only_along_x():
    covariates = {"c": np.cos(np.arange(len(X)))}
    f = pls.fit(X, STEP, 0, knots=[4], covariates=covariates)
    x_ax, c_ax = draw_axes(f, X, STEP, covariates=covariates)
    assert np.isnan(get_line(x_ax, "fit")[1]).sum() == 1
    assert not np.isnan(get_line(c_ax, "fit")).any()


@pytest.mark.parametrize("period", [1.25, 0.031])
def test_seasonal_trend_has_the_gap(period):
    ax, _ = draw_axes(pls.fit(X, STEP, 0, knots=[4], period=period), X, STEP)
    assert np.isnan(get_line(ax, "degree 0 trend")[1]).sum() == 1
    ax.figure.savefig(io.BytesIO(), dpi=20)
