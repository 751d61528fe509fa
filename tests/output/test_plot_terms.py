"""Plots of fits with several inputs or seasonal terms, checked through their artists."""

import io
from pathlib import Path

import dask.array as da
import matplotlib.dates
import numpy as np
import polars as pl
import pytest
import xarray as xr
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import polylsq as pls


def draw(fit, *rows, options=None, **keywords):
    return fit.report(*rows, **keywords).plot(pyplot=False, **options or {})


def get_line(ax, label):
    (line,) = (line for line in ax.lines if line.get_label().startswith(label))
    return line.get_xydata().T


def get_collection(ax, kind):
    (collection,) = (item for item in ax.collections if isinstance(item, kind))
    return collection


def get_band_edges(ax, label, x):
    (band,) = (item for item in ax.collections if item.get_label() == label)
    vertices = band.get_paths()[0].vertices
    heights = [vertices[vertices[:, 0] == position, 1] for position in x]
    return np.array([(values.min(), values.max()) for values in heights]).T


def solve(design, y):
    coef, (ssr,), *_ = np.linalg.lstsq(design, y)
    dof = len(y) - len(coef)
    return coef, np.linalg.inv(design.T @ design) * ssr / dof, dof


@pytest.fixture
def table():
    rng, row_count = np.random.default_rng(0), 120
    t, z = rng.uniform(0, 10, row_count), rng.normal(5, 2, row_count)
    site = rng.choice(["a", "b", "c"], row_count, p=[0.2, 0.6, 0.2])
    y = t + np.sin(np.pi * t) + 2 * z + 3 * (site == "c") + rng.uniform(-0.3, 0.3, row_count)
    return pl.DataFrame({"t": t, "z": z, "site": site, "y": y, "g": np.arange(row_count) % 3})


def build_design(t, z, site, seasonal=1):
    sinusoids = seasonal * np.sin(np.pi * t), seasonal * np.cos(np.pi * t)
    columns = np.broadcast_arrays(1.0, t, *sinusoids, z, site == "b", site == "c")
    return np.column_stack(columns)


def get_held_value(ax):
    return ax.get_title().split()[2]


@pytest.mark.parametrize("offset", [0, 1e9])
def test_partial_residuals_match_numpy(table, offset):
    table = table.with_columns(pl.col("z") + offset)
    t, z, site, y = (table[name].to_numpy() for name in ("t", "z", "site", "y"))
    z = z - offset
    design = build_design(t, z, site)
    coef, cov, dof = solve(design, y)
    f = pls.fit("t", "y", 1, data=table, period=2, covariates=["z", "site"])
    axes = draw(f, data=table).axes
    t0, z0 = float(get_held_value(axes[0])), float(get_held_value(axes[1])) - offset
    assert_allclose([t0, z0], [t.mean(), z.mean()], atol=0.05)
    assert get_held_value(axes[2]) == "b"

    components = (
        build_design(t, z0, "b"),
        build_design(t0, z, "b", seasonal=0),
        build_design(t0, z0, site, seasonal=0),
    )
    positions = t, z + offset, np.searchsorted(["a", "b", "c"], site)
    for ax, component, position, jitter in zip(
        axes, components, positions, (0, 0, 0.25), strict=True
    ):
        x, partial_residuals = get_line(ax, "partial residuals")
        assert_allclose(x, position, rtol=0, atol=jitter)
        assert_allclose(partial_residuals, y - design @ coef + component @ coef, atol=1e-10)

    x, curve = get_line(axes[1], "fit")
    rows = build_design(t0, x - offset, "b", seasonal=0)
    half_width = stats.t.ppf(0.975, dof) * np.sqrt(np.einsum("ij,jk,ik->i", rows, cov, rows))
    assert_allclose(curve, rows @ coef)
    assert_allclose(
        get_band_edges(axes[1], "95% confidence band", x), [curve - half_width, curve + half_width]
    )
    x, trend = get_line(axes[0], "without seasonal terms")
    assert_allclose(trend, build_design(x, z0, "b", seasonal=0) @ coef)
    levels = np.array(["a", "b", "c"])
    assert [label.get_text() for label in axes[2].get_xticklabels()] == list(levels)
    means = axes[2].containers[0].lines[0].get_ydata()
    assert_allclose(means.astype(float), build_design(t0, z0, levels, seasonal=0) @ coef)


def test_outlier_is_circled_on_its_marker_in_every_panel(table):
    table[7, "y"] += 30
    f = pls.fit("t", "y", 1, data=table, period=2, covariates=["z", "site"], loss="bisquare")
    for ax in draw(f, data=table).axes:
        assert_array_equal(get_line(ax, "outliers")[:, 0], get_line(ax, "partial residuals")[:, 7])


def test_missing_and_zero_weight_rows_are_omitted(table):
    table = table.with_columns(w=pl.int_range(len(table)).sign().cast(float))
    table[1, "site"], table[2, "z"] = None, None
    f = pls.fit("t", "y", 1, data=table, covariates=["z", "site"], weights="w")
    assert_array_equal(get_line(draw(f, data=table).axes[0], "partial")[0], table["t"][3:])


def test_groups_show_their_own_rows_levels_and_status(table):
    table = table.filter((pl.col("g") == 0) | ((pl.col("g") == 1) & (pl.col("site") != "a")))
    table = pl.concat([table, table[:1].with_columns(g=pl.lit(2, pl.Int64))])
    f = pls.fit("t", "y", 1, data=table, covariates="site", by="g")
    _, second, failed = draw(f, data=table).subfigs
    rows = table.filter(g=1)
    assert_array_equal(get_line(second.axes[0], "partial")[0], rows["t"])
    assert [label.get_text() for label in second.axes[1].get_xticklabels()] == ["b", "c"]
    assert failed.axes[0].texts[0].get_text() == f.status[2]


def test_many_rows_are_drawn_as_density():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(30_000, 3))
    y = x[:, 0] ** 2 + rng.normal(size=len(x))
    axes = draw(pls.fit(x, y, 2), x, y, diagnose=False).axes
    assert [ax.images[0].get_array().sum() for ax in axes] == [len(x)] * 3


@pytest.mark.parametrize("x", ["$\\t{$", ["$\\t{$", "z\x1b"]])
def test_names_and_levels_stay_text(table, x):
    table = table.with_columns("$\\x{_\x07" + pl.col("site") + "$")
    table = table.select("t", "z", "y", pl.col("literal")).rename(
        {"t": "$\\t{$", "z": "z\x1b", "y": "$\\y{$", "literal": "$\\s{$"}
    )
    figure = draw(pls.fit(x, "$\\y{$", 1, data=table, covariates="$\\s{$"), data=table)
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_xlabel() == "$\\t{$"
    assert any("$\\x{_\\x07b$" in ax.get_title() for ax in figure.axes)


def test_scattered_surface_holds_covariates_and_omits_seasonal_terms(table):
    t, z, site, y = (table[name].to_numpy() for name in ("t", "z", "site", "y"))
    coef, *_ = solve(build_design(t, z, site), y)
    f = pls.fit(["t", "z"], "y", 1, data=table, period=2, covariates="site")
    fit_ax, residual_ax = draw(f, data=table).axes
    assert fit_ax.get_title() == "degree 1 fit,\nwithout seasonal terms\nat site = b"
    assert_array_equal(fit_ax.lines[0].get_xydata(), np.c_[t, z])

    contours = fit_ax.collections[0]
    vertices = np.concatenate([path.vertices for path in contours.get_paths()])
    lows, highs = vertices.min(axis=0), vertices.max(axis=0)
    interior = vertices[((vertices > lows + 1e-9) & (vertices < highs - 1e-9)).all(axis=1)]
    heights = build_design(*interior.T, "b", seasonal=0) @ coef
    assert len(heights) > 100
    assert_allclose(np.abs(heights[:, None] - contours.levels).min(axis=1), 0, atol=1e-9)

    points = get_collection(residual_ax, PathCollection)
    residuals = y - build_design(t, z, site) @ coef
    order = np.argsort(np.abs(residuals))
    assert_array_equal(points.get_offsets(), np.c_[t, z][order])
    assert_allclose(points.get_array(), residuals[order], atol=1e-12)
    assert points.norm(0) == 0.5


@pytest.fixture
def image():
    rows, columns = np.arange(12)[:, None], np.arange(20)
    values = rows + 0.1 * columns + np.random.default_rng(2).uniform(-1, 1, (12, 20))
    values[3], values[5:7, 2:4] = np.nan, np.nan
    return rows, columns, values


def compute_plane_residuals(rows, columns, values):
    design, is_used = np.stack(np.broadcast_arrays(1, rows, columns), -1), ~np.isnan(values)
    return values - design @ np.linalg.lstsq(design[is_used], values[is_used])[0]


@pytest.mark.parametrize("form", ["broadcast", "swapped", "meshgrid", "masked", "dask"])
def test_image_keeps_its_orientation_aspect_and_mask(image, form):
    rows, columns, values = image
    x, y = {"row": rows, "column": columns}, values
    if form == "swapped":
        x = {"column": columns, "row": rows}
    elif form == "meshgrid":
        x = dict(zip(("column", "row"), np.meshgrid(columns, rows), strict=True))
    elif form == "masked":
        y = np.ma.masked_equal(np.nan_to_num(values, nan=-99), -99)
    elif form == "dask":
        y = da.from_array(values, chunks=(5, 20))
    fit_ax, residual_ax = draw(pls.fit(x, y, 1), x, y).axes
    cells = get_collection(residual_ax, QuadMesh).get_array()
    assert_allclose(cells.filled(np.nan), compute_plane_residuals(*image), atol=1e-12)
    assert (fit_ax.get_xlabel(), fit_ax.get_ylabel()) == ("column", "row")
    assert (residual_ax.get_xlim(), residual_ax.get_ylim()) == ((-0.5, 19.5), (11.5, -0.5))
    assert residual_ax.get_box_aspect() == 12 / 20


def test_descending_coordinates_increase_upward(image):
    rows, columns, values = image
    coordinates = {"lat": 50.0 - rows[:, 0], "lon": 1e9 + columns}
    field = xr.DataArray(values, coordinates, name="sst")
    _, ax = draw(pls.fit(["lat", "lon"], field, 1), ["lat", "lon"], field).axes
    cells = get_collection(ax, QuadMesh).get_array()
    assert_allclose(cells.filled(np.nan), compute_plane_residuals(*image)[::-1], atol=1e-12)
    assert ax.get_ylim() == (38.5, 50.5)


def test_large_image_is_drawn_as_block_means():
    rows, columns = np.arange(4)[:, None], np.arange(1024)
    x, values = {"row": rows, "column": columns}, np.random.default_rng(3).normal(size=(4, 1024))
    _, ax = draw(pls.fit(x, values, 1), x, values).axes
    expected = compute_plane_residuals(rows, columns, values).reshape(4, 512, 2).mean(axis=2)
    assert_allclose(get_collection(ax, QuadMesh).get_array(), expected, atol=1e-12)


def test_many_scattered_points_are_drawn_as_binned_means():
    rng = np.random.default_rng(4)
    x, y = rng.random((30_000, 2)), rng.normal(size=30_000)
    residuals = compute_plane_residuals(*x.T, y)
    _, ax = draw(pls.fit(x, y, 1), x, y, diagnose=False).axes
    expected = stats.binned_statistic_2d(x[:, 1], x[:, 0], residuals, bins=100).statistic
    assert_allclose(get_collection(ax, QuadMesh).get_array().filled(np.nan), expected, atol=1e-12)


def test_stack_of_images_has_a_subfigure_for_each(image):
    rows, columns, values = image
    x, stack = {"row": rows, "column": columns}, np.stack([values, -2 * values], axis=-1)
    _, second = draw(pls.fit(x, stack, 1), x, stack).subfigs
    cells = get_collection(second.axes[1], QuadMesh).get_array()
    assert_allclose(cells.filled(np.nan), -2 * compute_plane_residuals(*image), atol=1e-12)


@pytest.mark.parametrize("level", [0.0, 7.0, 1e9])
def test_constant_surface_is_drawn(level):
    x, y = np.random.default_rng(5).random((20, 2)), np.full(20, level)
    figure = draw(pls.fit(x, y, 1), x, y)
    figure.savefig(io.BytesIO())
    levels = figure.axes[0].collections[0].levels
    assert levels[0] <= level <= levels[-1]


def test_dates_on_the_vertical_axis(table):
    times = np.datetime64("2020-01-01", "ms") + (table["t"].to_numpy() * 1e10).astype("m8[ms]")
    x = {"z": table["z"], "time": times}
    figure = draw(pls.fit(x, table["y"], 1), x, table["y"])
    figure.draw_without_rendering()
    ax = figure.axes[0]
    assert_allclose(ax.lines[0].get_ydata(), matplotlib.dates.date2num(times), rtol=1e-14)
    assert "2022" in [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.parametrize("x", ["t", ["t", "z"]])
@pytest.mark.parametrize("is_subplot", [True, False])
def test_panels_stay_within_the_given_axes(table, x, is_subplot):
    figure = Figure()
    ax = figure.add_subplot(2, 1, 2) if is_subplot else figure.add_axes((0.1, 0.1, 0.8, 0.4))
    area = ax.get_position().frozen().padded(1e-9)
    assert pls.fit(x, "y", 1, data=table, covariates="site").plot(data=table, ax=ax) is figure
    first, second = (panel.get_position() for panel in figure.axes)
    assert all(area.contains(*corner) for box in (first, second) for corner in box.corners())
    assert first.x1 < second.x0


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ("t", {"at": {"t": 1, "site": "a"}}, "partial residuals.*omit at,"),
        ("t", {"at_sigma": 1}, "omit at_sigma"),
        ("t", {"band": "prediction"}, "band='prediction' does not apply"),
        (["t", "z"], {"at_weight": 1}, "contours.*omit at_weight"),
        (["t", "z"], {"band": "simultaneous"}, "omit band='simultaneous'"),
        (["t", "z"], {"level": 0.9}, "omit level=0.9"),
    ],
)
def test_inapplicable_option_is_refused(table, x, options, message):
    with pytest.raises(ValueError, match=message):
        draw(pls.fit(x, "y", 1, data=table, covariates="site"), data=table, options=options)


def test_no_valid_rows_raises(table):
    f = pls.fit(["t", "z"], "y", 1, data=table)
    with pytest.raises(pls.DataError, match="no rows to plot"):
        draw(f, data=table.with_columns(z=np.nan))


def build_seasonal_design(x, period, harmonic_count):
    angles = 2 * np.pi * x[:, None] * np.arange(1, harmonic_count + 1) / period
    return np.c_[np.ones(len(x)), x, np.sin(angles), np.cos(angles)]


def create_seasonal_rows(span):
    rng = np.random.default_rng(6)
    x = rng.uniform(0, span, 300)
    return x, x / span + np.sin(2 * np.pi * x) + rng.uniform(-0.1, 0.1, len(x))


def test_seasonal_curve_trend_and_forecast():
    x, y = create_seasonal_rows(60)
    coef, cov, dof = solve(build_seasonal_design(x, 1, 5), y)
    f = pls.fit(x, y, 1, period=1, harmonics=5)
    ax, residual_ax = draw(f, x, y, options={"at": 80.25}).axes
    grid, curve = get_line(ax, "seasonal fit")
    assert np.diff(grid).max() < 1 / 5 / 15 and grid[-1] == 80.25
    assert_allclose(curve, build_seasonal_design(grid, 1, 5) @ coef, atol=1e-11)
    assert_allclose(ax.containers[0].lines[0].get_xydata(), [[80.25, curve[-1]]])
    assert_allclose(
        residual_ax.lines[0].get_ydata(), y - build_seasonal_design(x, 1, 5) @ coef, atol=1e-11
    )
    grid, trend = get_line(ax, "degree 1 trend")
    assert_allclose(trend, coef[0] + coef[1] * grid, atol=1e-11)
    half_width = stats.t.ppf(0.975, dof) * np.sqrt(
        cov[0, 0] + 2 * cov[0, 1] * 80.25 + cov[1, 1] * 80.25**2
    )
    assert_allclose(ax.collections[2].get_paths()[0].vertices[:, 1].max(), trend[-1] + half_width)


@pytest.mark.parametrize("span", [1000, 1e6])
def test_unresolved_cycles_are_drawn_as_their_envelope(span):
    x, y = create_seasonal_rows(span)
    coef, *_ = solve(build_seasonal_design(x, 1, 1), y)
    grid, curve = get_line(draw(pls.fit(x, y, 1, period=1), x, y).axes[0], "envelope")
    (gap,) = np.flatnonzero(np.isnan(grid))
    deviations = np.delete(curve - coef[0] - coef[1] * grid, gap)
    # A sampled peak is within 2% of the amplitude, and the trend changes by 0.003 in a bin.
    assert_allclose(deviations, np.repeat([-1, 1], gap) * np.hypot(*coef[2:]), atol=0.025)


def test_weighted_prediction_band_follows_the_cycles():
    x, y = create_seasonal_rows(100)
    weights = np.full(len(x), 2.0)
    f = pls.fit(x, y, 1, period=1, weights=weights)
    grid, low = get_line(draw(f, x, y, weights=weights).axes[0], "95% prediction band")
    assert np.diff(grid).max() < 1 / 15
    assert_allclose(low, f.predict(grid, band="prediction", weights=2).low)


def test_seasonal_batch_has_a_trend_in_each_panel():
    x, y = create_seasonal_rows(5)
    coef, *_ = solve(build_seasonal_design(x, 1, 1), y)
    axes = draw(pls.fit(x, np.c_[y, -y], 1, period=1), x, np.c_[y, -y]).axes
    for ax, sign in zip(axes, (1, -1), strict=True):
        grid, trend = get_line(ax, "degree 1 trend")
        assert_allclose(trend, sign * (coef[0] + coef[1] * grid), atol=1e-12)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--period 2 --at t=12", "forecast, 95% confidence interval"),
        ("-x z --at t=1,z=2 --level 0.9", "residuals of 120 points"),
        ("--covariate site --at t=1,site=a --band prediction", "held at b in other panels"),
    ],
)
def test_command_draws_each_layout(table, run_cli, flags, text):
    table.write_csv("rows.csv")
    run_cli(f"fit rows.csv -x t -y y -d 1 {flags} --plot out.svg")
    assert text in Path("out.svg").read_text()
