"""The elements of a plot of one series: x scale, scatter, bands and forecasts."""

import datetime
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
lazy from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgb

from polylsq._core.dataset import Array, Block, Dataset, Floats, Metadata, Points
from polylsq._core.model import Model
from polylsq._core.options import Y_WEIGHT_RULES
from polylsq._core.rows import as_floats, select_rows, to_kernel_array
from polylsq._core.transformed_rows import transform_dataset
from polylsq._core.validity import find_invalid_weights, find_used_rows
from polylsq._core.x_axis import DAY, parse_time_zone
from polylsq._output.estimates import Estimates
from polylsq._output.formatting import escape_unprintable
from polylsq._output.plot.axis import LINEAR_AXIS, NumberAxis, draw_markers
from polylsq._output.plot.envelope import compute_envelope, get_bin_width
from polylsq._output.plot.knots import NO_KNOTS, Knots
from polylsq._regression.residuals import compute_residuals
from polylsq._regression.solving import Solution
from polylsq._regression.weight_rules import attach_weights
lazy from polylsq._regression.odr import build_pseudo_rows

CURVE_COLOUR, BAND_COLOUR, _OUTLIER_COLOUR = "#c8401e", "#e8a04a", "#7a1fa2"
DATA_COLOUR = "#3b6ea5"
CURVE_POINTS = 500
_CHUNK_ROWS = 2**18
MAX_MARKERS = 20_000  # more points are drawn as a histogram
_YEARS_2_TO_9998 = (-718_000 * DAY, 2_932_000 * DAY)  # within Matplotlib's range of dates
_MIN_DATE_SPAN = 1e9  # nanoseconds; Matplotlib's dates are float days


class PlotRows(NamedTuple):
    x: Floats  # offsets, from `compute_x_offsets`
    y: Floats
    residual: Floats
    w: Floats | None  # the sigma or weight of each row
    sigma_x: Floats | None = None
    distance: Floats | None = None  # with sigma_x: the signed distance from the curve, in sigmas


def prepare_rows(solution: Solution, samples: Dataset) -> Dataset:
    """Convert the caller's rows to the scales of the fit, with the weights of its rule."""
    return attach_weights(solution, transform_dataset(samples, solution.model))


def iterate_plot_rows(
    block: Block, solution: Solution, metadata: Metadata, with_residuals: bool
) -> Iterator[PlotRows]:
    """Yield the valid rows of one series in chunks. Residuals are 0 unless `with_residuals`."""
    for chunk in iterate_chunks(block, metadata):
        rows, is_plotted = read_plot_rows(chunk, solution, metadata, with_residuals)
        if is_plotted.all():
            yield rows
        elif is_plotted.any():
            yield PlotRows._make(None if column is None else column[is_plotted] for column in rows)


def iterate_chunks(block: Block, metadata: Metadata) -> Iterator[Block]:
    for start in range(0, len(block.y), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        sigma_x = None if block.sigma_x is None else block.sigma_x[rows]
        yield select_rows(block, rows, metadata)[0]._replace(sigma_x=sigma_x)


def read_plot_rows(
    chunk: Block, solution: Solution, metadata: Metadata, with_residuals: bool
) -> tuple[PlotRows, Array]:
    """Return every row of a chunk, and a mask of the valid ones."""
    x = compute_x_offsets(np.asarray(chunk.x), chunk.tick, solution, metadata)
    y, w = as_floats(np.asarray(chunk.y)), None
    residual = (
        compute_residuals(solution.curves, chunk, metadata) if with_residuals else np.zeros(len(x))
    )
    is_plotted = np.isfinite(x) & np.isfinite(y) & np.isfinite(residual)
    if chunk.w is not None:
        w = as_floats(np.asarray(chunk.w))
        is_plotted &= find_used_rows(metadata.noise, x, y, w)
        is_invalid = find_invalid_weights(metadata.noise, w)
        if metadata.noise.kind in Y_WEIGHT_RULES:  # the row lacks only a weighted residual
            w = np.where(is_invalid, np.nan, w)
        else:
            is_plotted &= ~is_invalid
    sigma_x, distance = None if chunk.sigma_x is None else np.asarray(chunk.sigma_x), None
    if with_residuals and sigma_x is not None and (w is not None or not solution.noise.is_per_row):
        pseudo_rows = build_pseudo_rows(solution, Dataset((chunk,), metadata))
        (block,) = pseudo_rows.blocks
        distance = compute_residuals(solution.curves, block, pseudo_rows.metadata)
        distance /= np.asarray(block.w) * solution.unit_sigma[0]
    return PlotRows(x, y, residual, w, sigma_x, distance), is_plotted


def circle_outliers(ax: Axes, x: Floats, y: Floats, label: str | None = None) -> None:
    size = 10 if len(x) <= 100 else 5
    draw_markers(ax, x, y, label, ms=size, mfc="none", c=_OUTLIER_COLOUR, zorder=5)


def draw_band(
    ax: Axes, band: str, x: Floats, low: Floats, high: Floats, label: str | None, width: float = 1
) -> None:
    if np.isnan(low).all():
        return
    if band != "prediction":
        ax.fill_between(x, low, high, color=CURVE_COLOUR, alpha=0.25, lw=0, label=label, zorder=3)
    else:
        ax.fill_between(x, low, high, color=BAND_COLOUR, alpha=0.18, lw=0, zorder=0)
        ax.plot(x, low, color=BAND_COLOUR, lw=width, ls="--", label=label, zorder=3)
        ax.plot(x, high, color=BAND_COLOUR, lw=width, ls="--", zorder=3)


class ScaleReference(NamedTuple):
    """Replaces the `Solution` in `XScale` for a smooth or track, which has no single fit."""

    origin: Fraction | float
    model: Model
    knots: Knots = NO_KNOTS


def compute_x_offsets(
    x: Array, tick: float, solution: Solution | ScaleReference, metadata: Metadata
) -> Floats:
    """Convert times to nanoseconds from the origin, for precision. Numbers are not shifted.

    `tick` is the number of nanoseconds in one unit of `x`.
    """
    if metadata.x_axis.kind == "number":
        return as_floats(x)
    start = round(Fraction(solution.origin) / Fraction(tick))
    if x.dtype.kind != "i" or abs(start) >= 2**62:
        return as_floats(x) * tick - float(solution.origin)
    remainder = float(start * Fraction(tick) - Fraction(solution.origin))
    return np.where(np.isnan(as_floats(x)), np.nan, (x - start) * tick + remainder)


class XScale:
    """Maps x offsets to the axis. Dates that Matplotlib cannot show become elapsed time.

    Offsets of numbers are in the caller's units, even if the fit transformed them.
    """

    def __init__(
        self,
        solution: Solution | ScaleReference,
        metadata: Metadata,
        low: float,
        high: float,
        number_axis: NumberAxis = LINEAR_AXIS,
    ) -> None:
        self.number_axis = number_axis
        self.axis, self.label = metadata.x_axis, escape_unprintable(metadata.x_name)
        self.origin = 0 if self.axis.kind == "number" else solution.origin
        self.ends = (float(self.origin) + low, float(self.origin) + high)
        self.span = high - low
        self.knots = (
            Knots.from_solution(solution, self.axis.kind != "number")
            if isinstance(solution, Solution)
            else solution.knots
        ).restore(number_axis)
        self.envelope_width = get_bin_width(solution.model, self.span)
        self.shift, self.step, self.shows_dates = 0.0, 1.0, False
        unit = solution.model.unit_name
        if self.axis.kind == "duration":
            self.shift, self.step = float(self.origin), float(solution.model.unit)
            self.label += f" ({unit})"
        elif self.axis.kind == "date" and self._can_show_dates():
            epoch = float(dates.date2num(np.datetime64(0, "s"))) * DAY  # type: ignore[no-untyped-call]
            self.shift = float(self.origin) + (0 if self.axis.calendar else epoch)
            self.step, self.shows_dates = DAY, True
            if note := self.axis.zone or (self.axis.calendar and f"{self.axis.calendar} calendar"):
                self.label += f" ({note})"
        elif self.axis.kind == "date":
            self.step = float(solution.model.unit)
            self.label += f" ({unit} since {self.axis.format_position(self.origin)})"

    @property
    def units(self) -> str:
        """A description that is equal for two scales if they can share an axis."""
        if self.shows_dates:
            return f"dates of the {self.axis.calendar or 'standard'} calendar"
        return (
            "numbers" if self.axis.kind == "number" else self.label[self.label.rindex("(") + 1 : -1]
        )

    def transform_x(self, offsets: Any) -> Any:
        """The Matplotlib coordinates of offsets from `compute_x_offsets`."""
        return offsets if self.axis.kind == "number" else (offsets + self.shift) / self.step

    def transform_band(
        self, offsets: Floats, low: Floats, high: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The coordinates of a band, or of its envelope if it has too many cycles to draw."""
        offsets, low, high = compute_envelope(offsets, low, high, self.envelope_width)
        if not self.envelope_width:
            offsets, low, high = self._insert_gaps(offsets, low, high)
        return self.transform_x(offsets), low, high

    def transform_curve(self, offsets: Floats, *curves: Floats) -> list[Floats]:
        """The coordinates of curves at the same `offsets`, with a gap at each jump."""
        offsets, *columns = self._insert_gaps(offsets, *curves)
        return [self.transform_x(offsets), *columns]

    def resolve_knots(self, grid: Floats) -> Floats:
        """Add the offsets that a curve needs for its kinks and jumps to be exact."""
        fraction = 1e-12 if self.number_axis.is_log else 1e-9
        resolution = max(fraction * self.span, 2 * math.ulp(max(map(abs, self.ends))))
        return self.knots.refine_grid(grid, max(resolution, self.axis.kind == "date"))

    def convert_to_points(self, offsets: Floats) -> Points:
        """The positions at which to evaluate the curve."""
        # Integer nanoseconds keep the precision of a span under 1,000 s, if they fit in int64.
        is_short = self.span < 1e12 and max(map(abs, self.ends)) < 2**62
        if self.axis.kind == "date" and is_short and abs(float(self.origin)) < 2**62:
            return Points(round(self.origin) + np.rint(offsets).astype(np.int64))
        return Points(offsets + float(self.origin))

    def set_x_ticks(self, ax: Axes, max_ticks: int) -> None:
        self.set_ticks(ax.xaxis, max_ticks)

    def set_ticks(self, axis: Axis, max_ticks: int) -> None:
        if self.number_axis.is_log:
            return
        if not self.shows_dates:
            axis.set_major_locator(ticker.MaxNLocator(max_ticks + 1, steps=[1, 2, 2.5, 5, 10]))
        elif self.axis.calendar:
            ticks = self._build_calendar_ticks(max_ticks)
            axis.set_ticks([ns / DAY for ns in ticks], list(ticks.values()))
        else:
            zone = parse_time_zone(self.axis.zone or "UTC")
            axis.axis_date(zone)
            locator = dates.AutoDateLocator(zone, minticks=max_ticks // 2, maxticks=max_ticks + 2)  # type: ignore[no-untyped-call]
            axis.set_major_locator(locator)
            axis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))  # type: ignore[no-untyped-call]

    def _insert_gaps(self, offsets: Floats, *columns: Floats) -> list[Floats]:
        """Insert NaN at each jump and at a pole, in ascending `offsets` and in each column."""
        jumps = self.knots.positions if self.knots.has_jumps else np.empty(0)
        poles = [0] if self.number_axis.has_pole and self.ends[0] < 0 < self.ends[1] else []
        indices = np.searchsorted(offsets, [*jumps, *poles])
        return [np.insert(column, indices, np.nan) for column in (offsets, *columns)]

    def _can_show_dates(self) -> bool:
        low, high = self.ends
        if self.axis.calendar:
            return self.span >= 3 * DAY
        margin = self.span / 10
        is_in_range = _YEARS_2_TO_9998[0] < low - margin and high + margin < _YEARS_2_TO_9998[1]
        return is_in_range and not 0 < self.span < _MIN_DATE_SPAN

    def _build_calendar_ticks(self, max_ticks: int) -> dict[float, str]:
        """Tick labels by position, at year, month or day starts of a non-standard calendar."""
        first, last = (self.axis.to_scalar(round(end)) for end in self.ends)
        start = first.replace(month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
        months = [12 * date.year + date.month - 1 for date in (first, last)]
        if last.year - first.year >= 3:
            years = ticker.MaxNLocator(max_ticks, steps=[1, 2, 5, 10], integer=True)
            tick_years = map(int, years.tick_values(first.year, last.year))
            labels = {
                start.replace(year=y): f"{y:04}" for y in tick_years if first.year <= y <= last.year
            }
        elif months[1] - months[0] >= 3:
            step = next(
                k for k in (1, 2, 3, 6, 12, 24) if (months[1] - months[0]) / k <= max_ticks - 1
            )
            pairs = [divmod(m, 12) for m in range(months[0], months[1] + 1) if m % step == 0]
            labels = {start.replace(year=y, month=m + 1): f"{y:04}-{m + 1:02}" for y, m in pairs}
        else:
            start, span = start.replace(month=first.month, day=first.day), (last - first).days + 1
            steps = range(0, span + 1, -(-span // max(max_ticks - 3, 2)))
            days = [start + datetime.timedelta(days=k) for k in steps]
            labels = {day: day.strftime("%Y-%m-%d") for day in days}
        ticks = {float(self.axis.parse_position(date, "x")): text for date, text in labels.items()}
        low, high = self.ends[0] - self.span / 20, self.ends[1] + self.span / 20
        return {ns: text for ns, text in ticks.items() if low <= ns <= high}


class Scatter:
    """Draws markers, or a 2-D histogram of many points. Blocks accumulate in bounded memory."""

    def __init__(
        self,
        point_count: int,
        x_range: tuple[float, float],
        y_range: tuple[float, float],
        height: int,  # in histogram bins, as is width
        width: int = 400,
        axes: tuple[NumberAxis, NumberAxis] = (LINEAR_AXIS, LINEAR_AXIS),
    ) -> None:
        self.point_count, self.axes = point_count, axes
        # The ranges are uniform along the axes, and so are the bins.
        self.x_range = widen_empty_range(*map(axes[0].to_uniform, x_range))
        self.y_range = widen_empty_range(*map(axes[1].to_uniform, y_range))
        self.points: list[tuple[Floats, Floats]] = []
        self.histogram = np.zeros((height, width), np.int64) if point_count > MAX_MARKERS else None

    def add(self, x: Floats, y: Floats) -> None:
        if self.histogram is None:
            self.points.append((x, y))
            return
        height, width = self.histogram.shape
        x, y = self.axes[0].to_uniform(x), self.axes[1].to_uniform(y)
        bins = _find_bins(y, self.y_range, height) * width + _find_bins(x, self.x_range, width)
        self.histogram += np.bincount(bins, minlength=self.histogram.size).reshape(height, width)

    def draw(self, ax: Axes, label: str | None = None, zoom: float = 1) -> Line2D:
        x, y = np.concatenate([np.empty((2, 0)), *self.points], axis=1)
        if self.histogram is None:
            log_count = np.log10(max(self.point_count, 1))
            size = zoom * float(np.interp(log_count, [1, 2, 4], [6, 4.5, 2]))
            alpha = float(np.interp(log_count, [2, 4], [0.9, 0.4]))
            return ax.plot(
                x, y, "o", ms=size, mew=0, c=DATA_COLOUR, alpha=alpha, label=label, zorder=2
            )[0]
        self._draw_histogram(ax, self.histogram)
        label = label and f"{label} (darker is denser)"
        x, y = self._from_uniform(*self._find_isolated_bins(self.histogram))
        return ax.plot(x, y, "o", ms=3.5 * zoom, mew=0, color=DATA_COLOUR, label=label)[0]

    def _draw_histogram(self, ax: Axes, histogram: Array) -> None:
        counts, norm = np.ma.masked_equal(histogram, 0), LogNorm(1, max(int(histogram.max()), 2))
        style: dict[str, Any] = {"cmap": create_density_colour_map(), "norm": norm, "zorder": 1}
        image: Artist
        if any(axis.is_log for axis in self.axes):  # an image's pixels are uniform in the data
            height, width = histogram.shape
            edges = np.linspace(*self.x_range, width + 1), np.linspace(*self.y_range, height + 1)
            image = ax.pcolormesh(*self._from_uniform(*edges), counts, rasterized=True, **style)
        else:
            style |= {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
            image = ax.imshow(counts, extent=(*self.x_range, *self.y_range), **style)
        image.sticky_edges.x.clear()
        image.sticky_edges.y.clear()

    def _from_uniform(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        return self.axes[0].from_uniform(x), self.axes[1].from_uniform(y)

    def _find_isolated_bins(self, histogram: Array) -> tuple[Floats, Floats]:
        """The centres of bins with few occupied neighbours. One pixel would hide an outlier."""
        neighbours = np.lib.stride_tricks.sliding_window_view(np.pad(histogram > 0, 3), (7, 7)).sum(
            (2, 3)
        )
        rows, columns = np.nonzero((histogram > 0) & (neighbours <= 3))
        height, width = histogram.shape
        x = np.interp(columns + 0.5, [0, width], self.x_range)
        return x, np.interp(rows + 0.5, [0, height], self.y_range)


def create_density_colour_map(color: Any = DATA_COLOUR) -> LinearSegmentedColormap:
    rgb = np.array(to_rgb(color))
    return LinearSegmentedColormap.from_list("density", [0.45 + 0.55 * rgb, rgb, 0.45 * rgb])


def widen_empty_range(low: float, high: float) -> tuple[float, float]:
    margin = 0 if high > low else abs(low) / 100 or 1
    return low - margin, high + margin


def _find_bins(values: Floats, limits: tuple[float, float], bin_count: int) -> Array:
    position = values - limits[0]
    position *= bin_count / (limits[1] - limits[0])
    return position.astype(np.intp).clip(0, bin_count - 1)


class Forecast(NamedTuple):
    """Predictions to draw, at offsets `x`. The other arrays have shape (series, points)."""

    band: str
    level: float
    x: Floats
    value: Floats
    low: Floats
    high: Floats

    @classmethod
    def from_estimates(cls, estimates: Estimates, solution: Solution) -> Forecast:
        points, arrays = estimates.at[0], estimates.arrays
        ticks = to_kernel_array(points.values).reshape(-1)
        x = compute_x_offsets(ticks, points.tick, solution, estimates.metadata)
        is_present = ~np.isnan(x)
        value_and_limits = (
            values.reshape(len(values), len(x))[:, is_present]
            for values in (arrays.value, arrays.low, arrays.high)
        )
        return cls(estimates.band, estimates.level, x[is_present], *value_and_limits)

    @classmethod
    def without_points(cls, band: str = "confidence", level: float = 0.95) -> Forecast:
        return cls(band, level, np.empty(0), *np.empty((3, 0, 0)))

    @property
    def curve_band(self) -> str:
        """The band that is drawn for the curve itself, as opposed to new observations."""
        return "confidence" if self.band == "prediction" else self.band

    def build_grid(self, axis: NumberAxis, low: float, high: float) -> Floats:
        """A grid over [low, high] and every forecast. A distant one does not coarsen that range."""
        grid = axis.build_grid(low, high, CURVE_POINTS)
        if not len(self.x):
            return grid
        ends = min(low, self.x.min()), max(high, self.x.max())
        return np.union1d(grid, axis.build_grid(*ends, CURVE_POINTS))
