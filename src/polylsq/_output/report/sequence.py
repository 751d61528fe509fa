"""The printed reports of the results of `smooth` and `track`, and of a `Tracker`."""

import math
from collections import Counter

import numpy as np

from polylsq._core.dataset import Array, Batch, Metadata
from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._core.sequences import Length, Tracking, Window
from polylsq._core.x_axis import XAxis, format_duration
from polylsq._output.estimates import format_band_cells, format_points
from polylsq._output.formatting import (
    Page,
    escape_unprintable,
    format_number,
    format_value_and_error,
    insert_ellipsis_row,
    select_head_and_tail,
    truncate_text,
)
from polylsq._output.report import messages
from polylsq._output.report.settings import format_chosen_settings, list_notes
from polylsq._output.sequence import SequenceResult
from polylsq._tracking.online import StateEstimate, TrackerConfig
lazy from polylsq._output.tables import format_series_cells

_DERIVATIVE_NAMES = ("value", "rate", "acceleration")


def get_derivative_name(order: int) -> str:
    return _DERIVATIVE_NAMES[order] if order < len(_DERIVATIVE_NAMES) else f"derivative {order}"


def format_length(length: Length, x_axis: XAxis) -> str:
    return (
        format_number(float(length), 12)
        if x_axis.kind == "number"
        else format_duration(round(length))
    )


def describe_window(rows: int | None, span: Length | None, trailing: bool, x_axis: XAxis) -> str:
    size = format_count(rows, "row") if rows else format_length(span or 0, x_axis)
    return f"{'trailing' if trailing else 'centred'} {'window' if rows else 'span'} of {size}"


def describe_smoothing(method: Window | float | str, loss: str, x_axis: XAxis) -> str:
    """`method` is a window, whose span is in the units of x, or the process noise."""
    if not isinstance(method, Window):
        parts = ["Kalman smoother"]
        if not isinstance(method, str):
            parts.append(f"process noise {format_number(method, 12)}")
    else:
        alignment = "trailing" if method.trailing else "centred"
        if method.is_automatic:
            parts = [f"automatic {alignment} window"]
        elif method.fraction:
            parts = [f"{alignment} window of {format_number(100 * method.fraction, 12)}% of rows"]
        else:
            parts = [describe_window(method.rows, method.span, method.trailing, x_axis)]
        parts += [f"{method.kernel} kernel"] * (method.kernel != "uniform")
    return ", ".join(parts + ["bisquare loss"] * (loss == "bisquare"))


def describe_tracking(tracking: Tracking, step: Length, horizon: Length, x_axis: XAxis) -> str:
    """`step` is the unit of the lengths in `tracking`."""
    parts = ["all history"]
    if tracking.half_life is not None:
        parts = [f"half-life {format_length(tracking.half_life * step, x_axis)}"]
    elif window := tracking.window:
        parts = [describe_window(window.rows, window.span and window.span * step, True, x_axis)]
    elif tracking.process_noise:
        parts = []
    for name in ("process_noise", "gate", "bound"):
        if (value := getattr(tracking, name)) is not None:
            parts.append(f"{name.replace('_', ' ')} {format_number(value, 12)}")
    if tracking.fractions:
        parts.append(f"fractions {' '.join(map(format_number, tracking.fractions))}")
    return ", ".join([*parts, f"{format_length(horizon, x_axis)} ahead"] if horizon else parts)


def describe_unit(result: SequenceResult) -> str:
    """The unit of x in the derivatives."""
    model, name = result.model, escape_unprintable(result.sorted_rows.metadata.x_name)
    return model.unit_name or (
        name if model.unit == 1 else f"{format_number(float(model.unit))} {name}"
    )


def format_title(result: SequenceResult) -> str:
    metadata = result.sorted_rows.metadata
    if result.series.labels and result.sorted_rows.y.shape[1] <= 3 and metadata.y_name == "y":
        metadata = metadata._replace(y_name=", ".join(result.get_series_labels()))
    title = f"{messages.format_variables(metadata)}, degree {result.model.degree}, {result.method}"
    if metadata.order_by:
        title += f", in order of {truncate_text(metadata.order_by.name)}"
    return title


def format_status_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "no rows"


def list_warnings(result: SequenceResult) -> list[str]:
    rows = result.sorted_rows
    return list_input_warnings(rows.metadata, rows.invalid_value_error, rows.keys is not None)


def list_input_warnings(metadata: Metadata, error: DataError | None, has_keys: bool) -> list[str]:
    """`error` describes the first invalid value, if there is one."""
    warnings = list(metadata.warnings)
    if error:
        noun = "group" if has_keys else "series"
        warnings.append(escape_unprintable(f"A {noun} with a bad value has no results; {error}."))
    return warnings


class SequenceReport(Page):
    def __init__(self, result: SequenceResult, all_rows: bool = False) -> None:
        self.result, self.row_count = result, result.sorted_rows.y.size
        indices = np.arange(self.row_count) if all_rows else select_head_and_tail(self.row_count)
        rows, series_count = result.sorted_rows.y.shape
        if result.is_track:
            self.row_indices, self.series_indices = np.divmod(indices, series_count)
        else:
            self.series_indices, self.row_indices = np.divmod(indices, max(rows, 1))
        self.header: list[str] = []
        self.key_cells: list[list[str]] = [[] for _ in indices]
        if result.sorted_rows.keys is not None:
            self._add_labels(Batch(keys=result.sorted_rows.keys), self.row_indices)
        if result.series.shape:
            self._add_labels(result.series, self.series_indices)
        if (points := result.sorted_rows.order_by) and (
            column := result.sorted_rows.metadata.order_by
        ):
            self.header.append(truncate_text(column.name))
            texts = format_points(
                points._replace(values=points.values[self.row_indices]), column.axis
            )
            self.key_cells = [
                [*cells, text] for cells, text in zip(self.key_cells, texts, strict=True)
            ]
        self.label_column_count = len(self.header) + 1

    def format_title(self) -> str:
        return format_title(self.result)

    def list_result_warnings(self) -> list[str]:
        return list_warnings(self.result)

    def build_rows(self) -> list[list[str]]:
        x, metadata = self.result.sorted_rows.x, self.result.sorted_rows.metadata
        index = (self.row_indices, self.series_indices)[: x.values.ndim]
        texts = format_points(x._replace(values=x.values[index]), metadata.x_axis)
        format_cells = self._format_states if self.result.is_track else self._format_bands
        headers, cells = format_cells()
        rows = [
            [*name, at, *row] for name, at, row in zip(self.key_cells, texts, cells, strict=True)
        ]
        header = [*self.header, truncate_text(metadata.x_name), *headers, ""]
        return [header, *insert_ellipsis_row(rows, self.row_count)]

    def build_summary(self) -> list[tuple[str, str]]:
        result, noise = self.result, self.result.sorted_rows.metadata.noise
        summary = [("status", format_status_counts(result.count_statuses()))]
        batch, settings = result.sorted_rows.batch, result.settings
        chosen = {name: settings[name] for name in result.chosen_names}
        lines = format_chosen_settings(chosen, batch, noise, result.model)
        summary += [("chosen", line) for line in lines]
        if not result.is_track:
            notes = list_notes(chosen, result.model.degree, result.count_outliers())
            summary += [("note", note) for note in notes]
        is_kalman = "process_noise" in settings
        estimate = (
            "estimated by restricted maximum likelihood" if is_kalman else "estimated at each row"
        )
        summary.append(("noise", f"known: {noise}" if noise.is_known else estimate))
        if not result.is_track:
            coverage = (
                "noise and, on average, smoothing bias" if is_kalman else "noise, not lag bias"
            )
            level = format_number(100 * result.level, 12)
            summary.append(("band", f"{level}% confidence; it covers {coverage}"))
        if result.derivative or (result.is_track and result.model.degree):
            has_default_unit = result.model.unit == 1 and not result.model.unit_name
            prefix = "unit of " if has_default_unit else ""
            summary.append(("unit", f"derivatives are per {prefix}{describe_unit(result)}"))
        return summary

    def _format_bands(self) -> tuple[list[str], list[list[str]]]:
        result, rows, series = self.result, self.row_indices, self.series_indices
        value, stderr = (result.get_array(name)[rows, series, 0] for name in ("value", "stderr"))
        half_width = result.compute_half_width(rows)[np.arange(len(rows)), series, 0]
        statuses = [result.status_names[code] for code in result.status_codes[rows, series]]
        bands = zip(value, stderr, value - half_width, value + half_width, strict=True)
        flags = result.is_extrapolated[rows, series] if result.has_points else [False] * len(rows)
        cells = [
            format_band_cells(*band, is_extrapolated, status)
            for band, is_extrapolated, status in zip(bands, flags, statuses, strict=True)
        ]
        name = f"derivative {result.derivative}" if result.derivative else "value"
        return [name, "stderr", "low", "high"], cells

    def _format_states(self) -> tuple[list[str], list[list[str]]]:
        result, rows, series = self.result, self.row_indices, self.series_indices
        value, stderr = (result.get_array(name)[rows, series] for name in ("value", "stderr"))
        codes = result.status_codes[rows, 0]
        cells = [
            [*map(format_with_error, values, errors, strict=True), result.status_names[code]]
            for values, errors, code in zip(value, stderr, codes, strict=True)
        ]
        headers = [get_derivative_name(k) for k in range(result.model.degree + 1)]
        if "rmse" not in result.array_names:
            return headers, cells
        for row, rmse in zip(cells, result.get_array("rmse")[rows, series, 0], strict=True):
            row.insert(-1, "" if math.isnan(rmse) else format_number(rmse, 2))
        return [*headers, "rmse"], cells

    def _add_labels(self, batch: Batch, series: Array) -> None:
        header, names = format_series_cells(batch, series)
        self.header += ["axis"] if self.result.is_track and header == ["series"] else header
        self.key_cells = [[*old, *new] for old, new in zip(self.key_cells, names, strict=True)]


def format_with_error(value: float, error: float) -> str:
    if math.isnan(error):
        return "" if math.isnan(value) else format_number(value)
    return " ± ".join(format_value_and_error(value, error))


class TrackerReport(Page):
    def __init__(
        self, config: TrackerConfig, estimate: StateEstimate, time: str | None, status: str | None
    ) -> None:
        self.config, self.estimate, self.time, self.status = config, estimate, time, status
        self.label_column_count = len(config.shape)

    def format_title(self) -> str:
        config = self.config
        method = describe_tracking(config.tracking, config.tick, 0, config.x_axis)
        return f"Tracker of degree {config.degree}, {method}"

    def build_rows(self) -> list[list[str]]:
        values, errors = self.estimate.value[0], self.estimate.stderr[0]
        if self.time is None or np.isnan(values).all():
            return [["no state yet: too few measurements"]]
        rows = [
            [str(k)] * self.label_column_count
            + [*map(format_with_error, values[k], errors[k], strict=True)]
            for k in select_head_and_tail(len(values))
        ]
        names = map(get_derivative_name, range(self.config.degree + 1))
        return [
            ["axis"] * self.label_column_count + list(names),
            *insert_ellipsis_row(rows, len(values)),
        ]

    def build_summary(self) -> list[tuple[str, str]]:
        if self.time is None:
            return []
        noise, model = self.config.noise, self.config.model
        summary = [
            ("time", f"{self.time}; the last sample was {self.status}"),
            (
                "in use",
                format_count(int(self.estimate.measurement_count.max()), "measurement"),
            ),
            ("noise", f"known: {noise}" if noise.is_known else "estimated"),
        ]
        if model.degree and (model.unit_name or model.unit != 1):
            unit = model.unit_name or format_number(float(model.unit))
            summary.append(("unit", f"derivatives are per {unit}"))
        return summary
