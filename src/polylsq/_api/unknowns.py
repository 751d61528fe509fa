"""Unknowns: named readings of y, each with the x that a calibration gives for it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polylsq._api.deduplication import TableInputs
from polylsq._api.detection_limits import DetectionLimits
from polylsq._api.estimate import Estimate
from polylsq._api.fit import Fit
from polylsq._api.json_values import to_json_object
from polylsq._api.row_prediction import RowPrediction
from polylsq._api.saved_inputs import get_column_name
from polylsq._core.dataset import CONVENTION_OPTIONS, Array
from polylsq._core.errors import DataError
from polylsq._core.messages import Messages
from polylsq._core.rows import as_floats, to_kernel_array
from polylsq._input.columns import as_numbers
from polylsq._input.digests import InputDigest, hash_column, hash_table
from polylsq._input.files import Table, expand_paths
from polylsq._input.files.input_file import InputFile
from polylsq._input.files.options import format_option
from polylsq._input.frames import ColumnSource
from polylsq._input.keys import as_keys, convert_labels
from polylsq._output.estimates import format_band_cells
from polylsq._output.formatting import (
    format_level,
    format_number,
    format_table,
    truncate_text,
)
from polylsq._output.tables import build_series_columns, join_columns
from polylsq._regression.grouping import match_groups

_RESULT_NAMES = ["value", "stderr", "low", "high", "extrapolated", "status"]
_INHERITED_READ_OPTIONS = (*CONVENTION_OPTIONS, "encoding", "comment")
_MAX_LABEL_COLUMNS = 6
_MAX_LABEL_LENGTH = 120


class InverseKeywords(NamedTuple):
    """The options of `FileSet.predict` that apply to unknowns."""

    band: str = "prediction"
    level: float = 0.95
    replicates: Any = None
    at_sigma: Any = None
    at_weight: Any = None


class Unknowns:
    """Readings with their labels, and the x of each. `FileSet.read_unknowns` creates one."""

    __module__ = "polylsq.io"

    def __init__(
        self,
        fit: Fit,
        labels: pl.DataFrame,
        results: pl.DataFrame,
        series: Array,
        keywords: InverseKeywords,
        digests: Sequence[InputDigest] = (),
    ) -> None:
        """`series` has the index of each row's series in `fit`, or -1 if it has none."""
        self._fit, self._labels, self._results = fit, labels, results.select(_RESULT_NAMES)
        self._series, self._keywords, self._digests = series, keywords, digests
        self._notes: list[str] = []  # on what the reader skipped or assumed

    def to_polars(self) -> pl.DataFrame:
        """The columns of the readings, and then those of an `Estimate` table."""
        return join_columns(self._labels, self._results, "_input")

    def to_dict(self) -> dict[str, Any]:
        """The columns of `to_polars` as JSON-compatible lists."""
        frame = self.to_polars().with_columns(pl.selectors.temporal().dt.to_string("iso:strict"))
        return to_json_object(frame.to_dict(as_series=False))

    def __repr__(self) -> str:
        return self.to_string()

    def to_string(self, limits: DetectionLimits | None = None) -> str:
        """The table as `polylsq fit` prints it, which marks each x that is below `limits`."""
        rows = self._format_rows(np.arange(len(self._series)), limits=limits)
        width = max(len(row[-1]) for row in rows)
        table = format_table([[*row[:-1], row[-1].ljust(width)] for row in rows], len(rows[0]) - 5)
        return f"{self._format_title()}\n\n{table}"

    def _format_title(self) -> str:
        band, level, replicates, *_ = self._keywords
        title = f"{format_level(level)} {band} band"
        if np.ndim(replicates) or replicates in (None, 1):
            return title
        return f"{title}; each reading is the mean of {replicates} measurements"

    def _select_labels(self, has_keys: bool = True) -> tuple[list[str], list[str]]:
        """The non-empty columns to show and to omit. Those of the series need `has_keys`."""
        batch, metadata = self._fit._batch, self._fit._metadata
        hidden = [] if has_keys else build_series_columns(batch, np.arange(0)).columns
        names = [
            column.name
            for column in self._labels.fill_nan(None)
            if column.name not in hidden and (column.cast(pl.String).str.strip_chars() != "").any()
        ]
        used = {metadata.y_name, metadata.column_names.noise, *(metadata.column_names.by or ())}
        used.add(str(self._keywords.replicates))
        omitted = sorted(names, key=lambda name: name not in used)[_MAX_LABEL_COLUMNS:]
        return [name for name in names if name not in omitted], omitted

    def _format_rows(
        self, indices: Array, has_keys: bool = True, limits: DetectionLimits | None = None
    ) -> list[list[str]]:
        """A header and these rows, whose last five cells are the estimate and its note."""
        metadata, (names, _) = self._fit._metadata, self._select_labels(has_keys)
        header = [f"given {name}" if name == metadata.x_name else name for name in names]
        header += [metadata.x_name, "stderr", "low", "high", ""]
        rows = [[truncate_text(name, _MAX_LABEL_LENGTH) for name in header]]
        labels, results = self._labels[indices], self._results[indices]
        for label, result in zip(labels.iter_rows(named=True), results.iter_rows(), strict=True):
            rows.append([*(_format_label(label[name]) for name in names), *_format_result(*result)])
        if limits:
            notes = _compare_with_limits(results["value"].to_numpy(), self._series[indices], limits)
            for row, note in zip(rows[1:], notes, strict=True):
                row[-1] = ", ".join(filter(None, [note, row[-1]]))
        return rows


def _compare_with_limits(values: Array, series: Array, limits: DetectionLimits) -> list[str]:
    """`limits` are those of the whole batch, or of the one series that has these values."""
    critical, _, quantification = limits._limits[:, series if limits._batch.shape else 0]
    notes = ["below the critical value", "below the quantification limit"]
    return list(np.select([values < critical, values < quantification], notes, "").tolist())


def _format_label(value: Any) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else format_number(value, 15)
    return "" if value is None else truncate_text(str(value), _MAX_LABEL_LENGTH)


def _format_result(
    value: Any, stderr: Any, low: Any, high: Any, is_extrapolated: bool, status: str
) -> list[str]:
    error = np.nan if stderr is None else stderr
    if value is None or isinstance(value, float):
        value, low, high = (np.nan if x is None else x for x in (value, low, high))
        return format_band_cells(value, error, low, high, is_extrapolated, status)
    _, error_text, _, _, note = format_band_cells(0, error, 0, 0, is_extrapolated, status)
    return [_format_label(value), error_text, _format_label(low), _format_label(high), note]


def read_unknowns(
    fit: Fit, source: Any, standards: Any, keywords: InverseKeywords, messages: Messages
) -> Unknowns:
    """Invert the rows of files. Of a file among `standards`, only rows without an x are used."""
    fit._get_polynomial_order("inverse")
    metadata = fit._metadata
    table = _open_table(fit, source, standards)
    known_files = standards.input_files if isinstance(standards, Table) else ()
    shared_names = {
        file.name
        for file in table.input_files
        if any(file is other or _is_opened_file(file.name, other) for other in known_files)
    }
    is_unknown = _mark_unknown_rows(fit, table, shared_names) if shared_names else None
    labels, results, series = [], [], []
    for index, curve in _iterate_curves(fit):
        y = _choose_reading_column(curve, table)
        _check_header_is_not_sample(table, y, standards)
        request = RowPrediction(curve, messages, y=y, **keywords._asdict())
        frame = pl.concat(request.predict_rows(table), how="vertical_relaxed")
        frame = frame if is_unknown is None else frame.filter(is_unknown)
        columns = frame[:, : len(table.columns)]
        columns.columns = table._build_frame(columns).columns  # without the suffix "_input"
        if len(shared_names) == len(table.input_files):  # x has only codes for a missing value
            x_index = table.get_column(metadata.column_names.x or metadata.x_name).index
            columns = columns.with_columns(pl.lit(None, pl.String).alias(columns.columns[x_index]))
        indices = np.full(len(frame), index)
        if (keys := curve._batch.keys) is not None:
            cells = columns[:, [table.get_column(name).index for name in keys.columns]]
            cells = cells.with_columns(pl.col(pl.String).str.strip_chars())
            cells.columns = keys.columns
            indices = match_groups(keys, cells, None).get_group_indices()
        labels.append(columns)
        results.append(frame.select(_RESULT_NAMES))
        series.append(indices)
    notes = [] if table is standards else [f"Unknowns: {note}" for note in table.notes]
    for note in notes:
        messages.on_note(note)
    if not len(labels[0]):
        raise DataError(
            f"{table.name} holds the standards, so its unknowns are the rows with an empty "
            f"{metadata.x_name!r}, but it has none; give another file as "
            f"{messages.format_option('unknowns')}"
        )
    unknowns = _combine_results(fit, labels, results, series, keywords, hash_table(table))
    unknowns._notes = notes
    return unknowns


def _check_header_is_not_sample(table: Table, y: str | int, standards: Any) -> None:
    """A first sample with text for its reading, as in "A7,failed", is taken for a header row."""
    column = table.get_column(y)
    cell = table.columns[column.index].name
    if cell != column.name and not (isinstance(standards, Table) and standards.has_column(cell)):
        raise DataError(
            f"{table.name} has {cell!r} and {column.name!r} above the same readings; if {cell!r} "
            f"is a sample's reading, add it to {format_option('missing_values')}, and otherwise "
            "delete that header row"
        )


def _open_table(fit: Fit, source: Any, standards: Any) -> Table:
    if isinstance(source, Table):
        return source
    paths, metadata = expand_paths(source), fit._metadata
    files = standards.input_files if isinstance(standards, Table) else ()
    if len(paths) == len(files) and all(map(_is_opened_file, paths, files, strict=True)):
        assert isinstance(standards, Table)
        return standards  # the same snapshot and layout; a pipe cannot be opened again
    options = {k: v for k, v in metadata.file_options.options if k in _INHERITED_READ_OPTIONS}
    # One file may come from another program, so the standards' mark only resolves its ambiguity.
    decimal = options.pop("decimal", None) if len(paths) == 1 else None
    codes = metadata.selection.missing_cells
    table = TableInputs(paths, {}, codes, None, None, options.items()).table
    for column in table.columns if decimal else ():
        if (convention := column.convention) and convention.option_name == "decimal":
            convention.value = convention.value or convention.fallback or decimal
    return table


def _is_opened_file(path: str, file: InputFile) -> bool:
    try:
        return file.name == "standard input" if path == "-" else Path(path).samefile(file.name)
    except OSError:
        return False


def _mark_unknown_rows(fit: Fit, table: Table, shared_names: set[str]) -> Array:
    metadata = fit._metadata
    column = table.get_column(metadata.column_names.x or metadata.x_name)
    return np.concatenate(
        [
            _mark_missing(fit, block.values[0]) | (block.file_name not in shared_names)
            for block in table.read_blocks([column])
        ]
    )


def _mark_missing(fit: Fit, values: Any) -> Array:
    values = np.asarray(values)
    if values.dtype.kind in "Mm":
        return np.asarray(np.isnat(values))
    return np.asarray(np.isnan(_convert_numbers(fit, values, "x")))


def _convert_numbers(fit: Fit, values: Any, name: str) -> Array:
    codes = fit._metadata.selection.missing_values
    return as_floats(to_kernel_array(as_numbers(values, name), codes))


def _iterate_curves(fit: Fit) -> Iterator[tuple[int, Fit]]:
    """The fit itself or, if it has a series for each of several y columns, each fitted series."""
    if fit._batch.keys is not None or not fit._batch.shape:
        yield 0, fit
        return
    if not isinstance(fit._metadata.column_names.y, list):
        raise ValueError(
            "a table of unknowns has a column for each series, but the fit's y was not a list of "
            "column names; give unknowns as a list of readings, or report one series"
        )
    for index in np.flatnonzero(fit._solution.is_fitted).tolist():
        yield index, fit[index]


def _choose_reading_column(fit: Fit, table: Table) -> str | int:
    """The fit's y or, if the table or the fit has no names, the only column of numbers."""
    if len(table.columns) == 1 and not table.columns[0].is_named:
        return 1
    if name := get_column_name(fit._metadata.column_names.y):
        return name
    numeric = [column for column in table.columns if column.kind == "number"]
    if len(numeric) == 1 and not table.has_column(fit._metadata.y_name):
        return numeric[0].index + 1
    return fit._metadata.y_name


def _combine_results(
    fit: Fit,
    labels: list[pl.DataFrame],
    results: list[pl.DataFrame],
    series: list[Array],
    keywords: InverseKeywords,
    digests: Sequence[InputDigest],
) -> Unknowns:
    """Concatenate the rows of each y column, each with only its own readings, named as y is."""
    indices = np.concatenate(series)
    if fit._batch.keys is None and fit._batch.shape:
        y_names = fit._metadata.column_names.y
        labels = [
            join_columns(
                frame.drop(y_names, strict=False),
                build_series_columns(fit._batch, rows).with_columns(
                    frame.get_column(y_names[rows[0]], default=pl.Series([None] * len(rows)))
                    .cast(pl.String)
                    .alias(fit._metadata.y_name)
                ),
                "_input",
            )
            for frame, rows in zip(labels, series, strict=True)
        ]
    return Unknowns(fit, pl.concat(labels), pl.concat(results), indices, keywords, digests)


def convert_unknowns(fit: Fit, source: Any, data: Any, keywords: InverseKeywords) -> Unknowns:
    """Invert readings in memory: numbers, a mapping from names to numbers, or a frame."""
    fit._get_polynomial_order("inverse")
    is_mapping = hasattr(source, "items") and not hasattr(source, "columns")
    if is_mapping and not any(np.ndim(value) for _, value in source.items()):
        items = list(source.items())
        names, readings = [str(name) for name, _ in items], [value for _, value in items]
        return _invert_values(fit, readings, keywords, names)
    if is_mapping or hasattr(source, "columns"):
        if is_mapping:
            _check_has_reading_column(fit, source)
        elif source is not data and any(getattr(getattr(source, "index", None), "names", ())):
            source = source.reset_index(allow_duplicates=True)  # a named pandas index labels rows
        return _invert_frame(fit, ColumnSource(source), source is data, keywords)
    return _invert_values(fit, source, keywords)


def _check_has_reading_column(fit: Fit, source: Any) -> None:
    name = fit._metadata.column_names.y or fit._metadata.y_name
    if isinstance(name, str) and name not in source:
        raise DataError(
            f"unknowns has lists as values, so it is a table, but it has no column {name!r}; for "
            "readings by sample name, give the mean of each sample, and its count as replicates"
        )


def _invert_readings(fit: Fit, readings: Array, keywords: InverseKeywords) -> Estimate:
    band, level, replicates, sigma, weights = keywords
    replicates = 1 if replicates is None else replicates
    noise = fit._metadata.noise
    if noise.is_per_row and sigma is weights is None:
        option = "at_sigma" if noise.is_known else "at_weight"
        raise DataError(f"the fit had {noise}, so the unknowns need {option}")
    return fit.inverse(readings, band, level, replicates, sigma=sigma, weights=weights)


def _invert_values(
    fit: Fit, values: Any, keywords: InverseKeywords, names: list[str] | None = None
) -> Unknowns:
    readings = np.atleast_1d(_convert_numbers(fit, values, "unknowns"))
    if readings.ndim > 1 or not readings.size:
        raise ValueError(f"unknowns must be a list of readings, not of shape {readings.shape}")
    if isinstance(keywords.replicates, str):
        raise ValueError(
            f"replicates={keywords.replicates!r} names a column, but unknowns is not a table; "
            "give one number, or one for each reading"
        )
    return convert_estimate(fit, _invert_readings(fit, readings, keywords), keywords, names)


def convert_estimate(
    fit: Fit, estimate: Estimate, keywords: InverseKeywords, names: list[str] | None = None
) -> Unknowns:
    """The unknowns of an inverse, which has every reading for every series."""
    readings = np.ravel(estimate.at)
    series, rows = np.divmod(np.arange(fit._solution.series_count * len(readings)), len(readings))
    columns = {"sample": pl.Series(names)} if names else {}
    if np.ndim(keywords.replicates):
        columns["replicates"] = pl.Series(np.asarray(keywords.replicates))
    frame = pl.DataFrame({fit._metadata.y_name: readings})
    frame = join_columns(pl.DataFrame(columns), frame, "_input")[rows] if columns else frame[rows]
    labels = join_columns(build_series_columns(fit._batch, series), frame)
    return Unknowns(fit, labels, estimate.to_polars(), series, keywords)


def _invert_frame(
    fit: Fit, source: ColumnSource, has_standards: bool, keywords: InverseKeywords
) -> Unknowns:
    metadata, noise = fit._metadata, fit._metadata.noise
    columns = source.select_columns(source.names)
    frame = pl.DataFrame(
        [convert_labels(values, str(name)).alias(str(name)) for name, values in columns.items()]
    )

    def get_column(name: Any) -> Any:
        return source.select_columns([name])[name]

    is_unknown = np.ones(len(frame), bool)
    if has_standards:
        is_unknown = _mark_missing(fit, get_column(metadata.column_names.x or metadata.x_name))
    if not is_unknown.any():
        raise DataError(
            f"unknowns has no rows{f' with a missing {metadata.x_name!r}' * has_standards}; "
            "give other readings, or omit it"
        )
    per_row = {"replicates": keywords.replicates}
    per_row |= {"at_sigma": keywords.at_sigma, "at_weight": keywords.at_weight}
    if noise.is_per_row and keywords.at_sigma is keywords.at_weight is None:
        per_row["at_sigma" if noise.is_known else "at_weight"] = metadata.column_names.noise
    for name, value in per_row.items():
        if isinstance(value, str) or np.ndim(value):
            values = get_column(value) if isinstance(value, str) else value
            per_row[name] = _convert_numbers(fit, values, name)
            if per_row[name].shape != is_unknown.shape:
                raise DataError(f"{name} has {len(values)} values, but unknowns has {len(frame)}")
    curves: Any = [(index, curve, is_unknown) for index, curve in _iterate_curves(fit)]
    keys = metadata.group_keys if fit._batch.keys is None else fit._batch.keys
    if keys is not None and (fit._batch.shape or all(name in source for name in keys.columns)):
        row_keys = as_keys(source.select_columns(keys.columns), len(frame))
        groups = match_groups(keys, row_keys, None).get_group_indices()
        if len(unmatched := np.flatnonzero(is_unknown & (groups < 0))) and fit._batch.shape:
            raise DataError(
                f"row {unmatched[0]} of unknowns has the key {row_keys.row(unmatched[0])}, which "
                "the fit does not have; remove the row, or add standards for it"
            )
        curves = [
            (index, _select_group(fit, index), is_unknown & (groups == index))
            for index in np.unique(groups[is_unknown & (groups >= 0)]).tolist()
        ]
        if not curves:
            raise DataError(f"unknowns has no row with the fit's key {keys.row(0)}; omit it")
    labels, results, series, all_readings = [], [], [], {}
    for index, curve, mask in curves:
        name = curve._metadata.column_names.y or curve._metadata.y_name
        all_readings[name] = readings = _convert_numbers(fit, get_column(name), "unknowns")
        selected = {key: value[mask] if np.ndim(value) else value for key, value in per_row.items()}
        estimate = _invert_readings(curve, readings[mask], keywords._replace(**selected))
        labels.append(frame.filter(mask))
        results.append(estimate.to_polars().select(_RESULT_NAMES))
        series.append(np.full(mask.sum(), index))
    digests = [hash_column(f"unknowns: {name}", y) for name, y in all_readings.items()]
    return _combine_results(fit, labels, results, series, keywords, digests)


def _select_group(fit: Fit, index: int) -> Fit:
    """A batch of one group, which unlike a single fit may have failed."""
    return fit._select_series(np.array([index]), 0) if fit._batch.shape else fit
