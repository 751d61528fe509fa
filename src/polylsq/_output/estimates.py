"""Values with their uncertainty, as a printed table, a Polars frame or an xarray dataset.

A member is one named result array, such as `stderr`. An anchor is the offset that is subtracted
from a series' x, and a tick is the number of nanoseconds in one unit of a stored time.
"""

from __future__ import annotations  # or `Estimates` would resolve the lazy import of `Band`

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array, Batch, Coordinate, Floats, Metadata, Points
from polylsq._core.model_terms import Order
from polylsq._core.pieces import LOW_OFFSET, POSITION, POSITION_REMAINDER
from polylsq._core.rows import MISSING_INTEGER, as_floats, to_kernel_array
from polylsq._core.x_axis import NUMERIC_AXIS, XAxis
from polylsq._output.formatting import (
    Page,
    Rows,
    format_level,
    format_number,
    format_value_and_error,
    insert_ellipsis_row,
    select_head_and_tail,
    truncate_text,
)
from polylsq._regression.solving import Solution
lazy from polylsq._output.pieces import get_knot_positions, restore_knots
lazy from polylsq._output.tables import (
    build_column,
    build_dimension_names,
    build_series_columns,
    build_xarray_dataset,
    deduplicate_names,
    format_series_cells,
    join_columns,
)
lazy from polylsq._regression.inference import Band
lazy from polylsq._regression.piecewise.equations import PiecewiseEquations

_BAND_MEMBERS = ("value", "stderr", "low", "high", "extrapolated")
SCALED_MEMBERS = ("value", "low", "high")  # the members that may be times
_UNIT_BY_TICK = {1: "ns", 1e3: "us", 1e6: "ms", 1e9: "s", 6e10: "m", 36e11: "h", 864e11: "D"}


class ValueScale(NamedTuple):
    """The quantity that `SCALED_MEMBERS` measure."""

    name: str = "value"
    axis: XAxis = NUMERIC_AXIS
    tick: float = 1.0


class Estimates(NamedTuple):
    arrays: Band
    queries: dict[str, tuple[Points, XAxis]]  # the query arguments by name, all of one shape
    scale: ValueScale
    metadata: Metadata
    batch: Batch
    band: str  # the kind of interval, such as "confidence"
    level: float
    derivative: Order = 0
    has_named_inputs: bool = False  # whether the queries are the several inputs of a model

    @property
    def at(self) -> tuple[Points, XAxis]:
        return list(self.queries.values())[-1]

    def get_statuses(self) -> Array:
        return self.arrays.format_statuses()

    def get_member(self, name: str) -> Array:
        """Axis 0 is the series, and the other axes are those of the query."""
        values = self.arrays.get_arrays()[name]
        if name not in SCALED_MEMBERS:
            return values
        return convert_to_axis_type(Points(values, self.scale.tick), self.scale.axis)

    def build_frame(self) -> pl.DataFrame:
        point_count = max(self.at[0].values.size, 1)
        series, points = np.divmod(np.arange(self.arrays.value.size), point_count)
        query_columns = [
            build_points_column(name, *query).gather(points) for name, query in self.queries.items()
        ]
        results = pl.DataFrame(build_band_columns(self.arrays, self.scale))
        results = join_columns(pl.DataFrame(query_columns), results, "_input")
        return join_columns(build_series_columns(self.batch, series), results)

    def build_xarray(self) -> Any:
        name, coords = next(iter(self.queries)), {}
        dims = build_dimension_names(
            name if len(self.queries) == 1 else "at", self.at[0].values.ndim
        )
        members = _get_all_members(self.arrays) | {
            name: self.get_member(name) for name in SCALED_MEMBERS
        }
        reserved = [*members, *(dims if self.has_named_inputs else ())]
        coord_names = deduplicate_names(self.queries, reserved, "_input")
        for name, (points, axis) in self.queries.items():
            label = self.metadata.y_name if name == "y0" else self.metadata.x_name
            coord_attrs = {"long_name": name if self.has_named_inputs else label}
            coord_attrs |= {"zone": "UTC"} if axis.zone else {}
            values = convert_to_axis_type(points, axis)
            coords[coord_names[name]] = Coordinate(dims, values, coord_attrs)
        attrs = {"band": self.band, "level": self.level, "derivative": self.derivative}
        return build_xarray_dataset(members, self.batch, coords, attrs)


class EstimateReport(Page):
    """Prints the first and last few rows, or every row if `all_rows` is set."""

    def __init__(self, estimates: Estimates, all_rows: bool = False) -> None:
        self.estimates, self.row_count = estimates, estimates.arrays.value.size
        self.indices = (
            np.arange(self.row_count) if all_rows else select_head_and_tail(self.row_count)
        )
        self.series, self.points = np.divmod(self.indices, max(estimates.at[0].values.size, 1))
        self.header: list[str] = []
        self.key_cells: list[list[str]] = [[]] * len(self.indices)
        if estimates.batch.shape:
            self.header, self.key_cells = format_series_cells(estimates.batch, self.series)
        self.label_column_count = len(self.header) + len(estimates.queries)

    def format_title(self) -> str:
        estimates = self.estimates
        size = f", {self.row_count:,} values" if len(self.indices) < self.row_count else ""
        return f"{format_level(estimates.level)} {estimates.band} band{size}"

    def build_rows(self) -> Rows:
        estimates, arrays = self.estimates, self.estimates.arrays
        query_cells = [
            format_points(points._replace(values=points.values.flat[self.points]), axis)
            for points, axis in estimates.queries.values()
        ]
        rows = [
            [*key, *at, *cells]
            for key, cells, *at in zip(
                self.key_cells, self._format_bands(), *query_cells, strict=True
            )
        ]
        band_header = truncate_text(estimates.scale.name), "stderr", "low", "high"
        header = [*self.header, *map(truncate_text, estimates.queries), *band_header, ""]
        for name, values in compute_bias_members(arrays).items():
            cells = [
                "" if math.isnan(v) else format_number(v, 2) for v in values.flat[self.indices]
            ]
            for row, cell in zip([header, *rows], [name, *cells], strict=True):
                row.insert(-1, cell)
        return [header, *insert_ellipsis_row(rows, self.row_count)]

    def _format_bands(self) -> list[list[str]]:
        _, axis, tick = self.estimates.scale
        band = self.estimates.arrays.map_arrays(lambda array: array.flat[self.indices])
        members, times = _get_band_members(band), {}
        if axis.kind != "number":
            times = {
                name: format_times(Points(members[name], tick), axis) for name in SCALED_MEMBERS
            }
            # Numeric placeholders, whose cells are replaced by `times` below.
            members |= dict.fromkeys(SCALED_MEMBERS, members["stderr"])
        rows = list(map(format_band_cells, *members.values(), band.format_statuses(), strict=True))
        note_width = max((len(row[-1]) for row in rows), default=0)
        for index, row in enumerate(rows):
            row[-1] = row[-1].ljust(note_width)
            for name, texts in times.items():
                row[_BAND_MEMBERS.index(name)] = texts[index] or ""
        return rows


def split_inputs(at: Points, metadata: Metadata) -> dict[str, tuple[Points, XAxis]]:
    """A query for each input of a model. Levels become strings, with None where missing."""
    queries = {metadata.x_name: (Points(at.values, at.tick), metadata.x_axis)}
    for predictor, column in zip(metadata.predictors, at.predictors, strict=False):
        values = np.asanyarray(column.values)
        if column.levels is not None:
            indices = np.maximum(values, -1).astype(np.intp)
            values = np.array([*column.levels, None], object)[indices.ravel()].reshape(values.shape)
        queries[predictor.name] = Points(values, column.tick), predictor.axis
    return queries


def format_points(points: Points, axis: XAxis) -> list[str]:
    if points.values.dtype == object:
        return [truncate_text(level or "") for level in points.values]
    if axis.kind == "number":
        return [format_number(x, 17) for x in convert_to_axis_type(points, axis).tolist()]
    return [text or "NaT" for text in format_times(points, axis)]


def build_points_column(name: str, points: Points, axis: XAxis) -> pl.Series:
    column = build_column(name, convert_to_axis_type(points, axis).reshape(-1))
    if axis.zone:
        return column.dt.replace_time_zone("UTC").dt.convert_time_zone(_get_polars_zone(axis.zone))
    return column


def build_band_columns(arrays: Band, scale: ValueScale) -> list[pl.Series]:
    return [
        build_points_column(name, Points(values.flatten(), scale.tick), scale.axis)
        if name in SCALED_MEMBERS
        else build_column(name, values.flatten())
        for name, values in _get_all_members(arrays).items()
    ]


def _get_band_members(band: Band) -> dict[str, Array]:
    arrays = band.get_arrays()
    return {name: arrays[name] for name in _BAND_MEMBERS}


def _get_all_members(arrays: Band) -> dict[str, Array]:
    return (
        _get_band_members(arrays)
        | compute_bias_members(arrays)
        | {"status": arrays.format_statuses()}
    )


def compute_bias_members(arrays: Band) -> dict[str, Array]:
    """The worst-case bias and root mean square error, if the fit has a bound."""
    bias = arrays.bias
    return {} if bias is None else {"bias": bias, "rmse": np.hypot(bias, arrays.stderr)}


def format_band_cells(
    value: float, stderr: float, low: float, high: float, is_extrapolated: bool, status: str
) -> list[str]:
    note = ", ".join(["extrapolated"] * bool(is_extrapolated) + [status] * (status != "ok"))
    if math.isnan(stderr):
        return ["" if math.isnan(value) else format_number(value, 15), "", "", "", note]
    return [
        *format_value_and_error(value, stderr),
        *(format_value_and_error(end, stderr)[0] for end in (low, high)),
        note,
    ]


def _get_polars_zone(zone: str) -> str:
    """Polars supports only whole-hour offsets, as Etc/GMT names, whose sign is reversed."""
    if zone[0] not in "+-":
        return zone
    return f"Etc/GMT{-int(zone[:3]):+d}" if zone[3:] == ":00" and int(zone[:3]) else "UTC"


def convert_to_axis_type(points: Points, axis: XAxis) -> Array:
    """Convert to numbers, timedelta64, datetime64 (in UTC if there is a zone) or cftime dates."""
    if points.values.dtype == object:  # the levels of a category
        return points.values
    values = to_kernel_array(points.values)
    if axis.kind == "number":
        return values
    if axis.calendar:
        dates = [
            None if ns is None else axis.to_scalar(ns)
            for ns in _convert_to_nanoseconds(points, axis)
        ]
        return np.array(dates, object).reshape(values.shape)
    dtype_code = "M8" if axis.kind == "date" else "m8"
    if values.dtype.kind == "i" and points.tick in _UNIT_BY_TICK:
        return values.view(f"{dtype_code}[{_UNIT_BY_TICK[points.tick]}]")
    # A float date has at most microsecond resolution.
    tick = 1e3 if axis.kind == "date" or np.any(np.abs(values) > 2**62 / points.tick) else 1
    ticks = np.asarray(np.rint(as_floats(values) * (points.tick / tick)))
    return np.where(np.isfinite(ticks), ticks, np.nan).astype(
        f"{dtype_code}[{_UNIT_BY_TICK[tick]}]"
    )


def choose_tick(solution: Solution, axis: XAxis) -> float:
    """The tick of computed times: 1,000 ns for its range, or 1 if a series spans under 1 hour."""
    if axis.kind == "number":
        return 1.0
    is_short = (np.diff(solution.x_offsets) < 36e11).any()
    return 1.0 if is_short and np.abs(solution.equations.anchor).max() < 2**62 else 1e3


def add_anchors(
    x: Floats, solution: Solution, group_indices: Array, axis: XAxis, tick: float | None = None
) -> Points:
    """Add each series' anchor to its offsets `x`. A time that overflows int64 is missing."""
    anchors = solution.equations.anchor[group_indices]
    if axis.kind == "number":
        return Points(anchors + x)
    return _convert_to_ticks(anchors, x, tick or choose_tick(solution, axis))


def convert_knots(solution: Solution, axis: XAxis, has_limits: bool = False) -> Array:
    """Each series' knots in the type of `axis`, or with `has_limits` their confidence limits.

    The shape is (series, knots), and then 2 for limits. A knot that a series lacks is missing.
    """
    assert isinstance(solution.equations, PiecewiseEquations)
    fields = solution.equations.knot_fields
    positions, offsets = fields[..., POSITION], fields[..., POSITION_REMAINDER]
    positions = np.where(np.isfinite(positions), positions, np.nan)
    if name := solution.model.x_transform:
        knots = restore_knots(name, get_knot_positions(solution).sum(axis=-1))
        knots = np.take_along_axis(knots, knots[..., :1].argsort(axis=1), axis=1)
        return knots[..., 1:] if has_limits else knots[..., 0]
    if has_limits:
        positions, offsets = positions[..., None], offsets[..., None] + fields[..., LOW_OFFSET:]
    return convert_positions(positions, offsets, solution, axis)


def convert_positions(positions: Floats, offsets: Floats, solution: Solution, axis: XAxis) -> Array:
    """Each position plus its offset, in the type of `axis`."""
    if axis.kind == "number":
        return np.asarray(positions + offsets)
    anchors = np.floor(positions / 2**30) * 2**30  # near each knot, so that no digit is lost
    ticks = _convert_to_ticks(anchors, positions - anchors + offsets, choose_tick(solution, axis))
    return convert_to_axis_type(ticks, axis)


def _convert_to_ticks(anchors: Floats, x: Floats, tick: float) -> Points:
    with np.errstate(invalid="ignore"):
        is_in_range = np.abs(anchors + x) < 9.2e18 * tick
        # An anchor is a multiple of 2**30, so it converts to ticks exactly, in two parts.
        quotient, remainder = np.divmod(anchors / 2**30, tick)
        ticks = quotient.astype(np.int64) * 2**30
        ticks = ticks + np.rint((remainder * 2**30 + x) / tick).astype(np.int64)
    return Points(np.where(is_in_range, ticks, MISSING_INTEGER), tick)


def _convert_to_nanoseconds(points: Points, axis: XAxis) -> list[Any]:
    """Each time as an exact Python number, or None if it is missing."""
    values = to_kernel_array(points.values).reshape(-1)
    tick, step = Fraction(points.tick), 1000 if axis.kind == "date" else 1
    present = np.isfinite(as_floats(values))
    return [
        None
        if not is_present
        else v * tick
        if isinstance(v, int)
        else step * round(Fraction(v) * tick / step)
        for v, is_present in zip(values.tolist(), present, strict=True)
    ]


def format_times(points: Points, axis: XAxis) -> list[str | None]:
    return [
        None if ns is None else axis.format_position(ns)
        for ns in _convert_to_nanoseconds(points, axis)
    ]
