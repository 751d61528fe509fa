"""`Fit.back_calculate`: the x that a calibration assigns to each of its own standards."""

import math
from typing import Any

import numpy as np
lazy import polars as pl

from polylsq._api.detection_limits import describe_further_inputs
from polylsq._api.json_values import to_json_object
from polylsq._core.dataset import Array, Batch, Block, Dataset, Floats, Points
from polylsq._core.libraries import FRAME_LIBRARIES, convert_frame, get_library
from polylsq._core.model import Model
from polylsq._core.rows import as_floats, concatenate_blocks, find_outside_range
from polylsq._core.transformed_rows import transform_dataset
from polylsq._core.transforms import TRANSFORMS, restore_values
from polylsq._input.reloading import reload_dataset
from polylsq._output.estimates import add_anchors, build_points_column
from polylsq._output.report.standards import RESULT_COLUMNS, StandardsPage
from polylsq._output.tables import build_column, build_series_columns, join_columns
from polylsq._regression.calibration.branches import create_calibration, invert_on_branches
from polylsq._regression.chebyshev import create_lines
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.grouping import match_groups
from polylsq._regression.inference import Band, EstimateStatus
from polylsq._regression.row_estimates import check_finite, sort_by_group
from polylsq._regression.solving import Solution
lazy from polylsq._api.fit import Fit

_EXCLUDED_STATUS = "outside x_range"


class BackCalculation:
    """The table of `Fit.back_calculate` for the rows of a `FileSet`, as the command prints it."""

    __module__ = "polylsq.io"
    __slots__ = ("_names", "_table")

    def __init__(self, fit: Fit, dataset: Dataset) -> None:
        _check_single_variable(fit)
        self._table = _tabulate_rows(fit, dataset)
        self._names = fit._metadata.x_name, fit._metadata.y_name

    def to_polars(self) -> pl.DataFrame:
        return self._table.clone()

    def to_dict(self) -> dict[str, Any]:
        """A JSON-compatible list for each column. Any key columns are under "keys"."""
        columns = {  # an array is converted many times faster than a list
            column.name: column.to_numpy() if column.dtype.is_float() else column.to_list()
            for column in self._table
        }
        results = {name: columns.pop(name) for name in RESULT_COLUMNS}
        return to_json_object(({"keys": columns} if columns else {}) | results)

    def to_string(self) -> str:
        """The report with every row. `repr` abbreviates a long one."""
        return StandardsPage(self._table, *self._names).format_text()

    def __repr__(self) -> str:
        return StandardsPage(self._table, *self._names, all_rows=False).format_text()


def back_calculate(fit: Fit, x: Any, y: Any, data: Any, by: Any) -> Any:
    """`build_standards_table`, in the library of the rows, or else in that of the fit."""
    table = build_standards_table(fit, x, y, data, by)
    frames = (item for item in (data, y, x) if get_library(item) in FRAME_LIBRARIES)
    source: Any = next(frames, None)
    result = convert_frame(table, get_library(source) or fit._metadata.library)
    if get_library(source) == "pandas" and hasattr(source, "iloc") and len(source) == len(table):
        result.index = source.index
    return result


def build_standards_table(fit: Fit, x: Any, y: Any, data: Any, by: Any) -> pl.DataFrame:
    _check_single_variable(fit)
    x, y = fit._resolve_columns(x, y, data)
    return _tabulate_rows(fit, reload_dataset(fit._metadata, fit._batch, x, y, data, by)[0])


def _check_single_variable(fit: Fit) -> None:
    if inputs := describe_further_inputs(fit):
        raise ValueError(
            f"back_calculate needs a curve in one variable, but the fit has {inputs}; "
            "use residuals, or fit the response to the amount alone"
        )


def _tabulate_rows(fit: Fit, dataset: Dataset) -> pl.DataFrame:
    """A row for each standard. Groups keep the order of the rows, and a batch is by series."""
    solution, metadata, batch = fit._solution, fit._metadata, fit._batch
    block, series = _flatten_rows(dataset, model := solution.model)
    points, readings, axis = block.points, as_floats(block.y[:]), metadata.x_axis
    nominal = as_floats(points.values)
    roots, offsets, codes = _invert_rows(solution, series, points, readings)
    values = add_anchors(roots, solution, series, axis)
    with np.errstate(all="ignore"):
        differences = roots - offsets
        if model.x_transform:
            if model.x_transform == "sqrt":
                codes[values.values < 0] = EstimateStatus.CLIPPED
            values = Points(restore_values(model.x_transform, values.values))
            differences = values.values - nominal
        errors = np.where((nominal != 0) & (axis.kind == "number"), differences / nominal, np.nan)
    status = Band(roots, roots, roots, roots, codes, codes).format_statuses()
    if metadata.selection.x_range:
        is_excluded = find_outside_range(points.values, points.tick, metadata.selection)
        is_excluded &= np.isin(codes, (FitStatus.OK, FitStatus.BAD_VALUE))
        status[is_excluded] = _EXCLUDED_STATUS
    columns = [
        build_points_column("x", points, axis),
        build_column("y", readings),
        build_points_column("back_calculated", values, axis),
        build_column("relative_error", errors),
        build_column("status", status).cast(pl.String),
    ]
    has_other_keys = block.keys is not None and (series < 0).any()
    keys = block.keys if has_other_keys else build_series_columns(batch, series)
    assert keys is not None
    table = join_columns(keys, pl.DataFrame(columns).fill_nan(None))
    if metadata.group_keys is not None and batch.keys is None:  # other groups' rows are masked
        table = table.filter(~(np.isnan(nominal) & np.isnan(readings)))
    return table


def _flatten_rows(dataset: Dataset, model: Model) -> tuple[Block, Array]:
    """All rows as one block of vectors, and the series of each; -1 for a group without a fit."""
    batch, metadata = dataset.batch, dataset.metadata
    parts, series_parts = [], []
    series_count = math.prod(batch.shape) if batch.keys is None else 1
    for index, shard in enumerate(dataset.shards or [np.arange(series_count)]):
        block = concatenate_blocks(Dataset(dataset.iterate_shard(index), metadata, batch))
        x, y = block.x[:], block.y[:]
        x = np.broadcast_to(x.T, y.T.shape).T
        for values, name in ((x, "x"), (y, "y")):
            magnitudes = np.abs(as_floats(values)).reshape(len(y), len(shard))
            check_finite(block, np.fmax.reduce(magnitudes, 1, initial=0), name)
        if not batch.shape:  # raises for a fitted row outside the domain of a transform
            transform_dataset(dataset.with_blocks((block,)), model)
        if batch.keys is not None and block.keys is not None:
            return block, match_groups(batch.keys, block.keys, None).get_group_indices()
        x, y = (values.reshape(len(y), len(shard)).T.ravel() for values in (x, y))
        parts.append(Block(x, y, tick=block.tick))
        series_parts.append(shard.repeat(len(block.y)))
    block = concatenate_blocks(Dataset(parts, metadata, Batch()))
    series = np.concatenate(series_parts)
    order = np.argsort(series, kind="stable")
    return block.map_columns(lambda values: values[order]), series[order]


def _invert_rows(
    solution: Solution, series: Array, points: Points, readings: Floats
) -> tuple[Floats, Floats, Array]:
    """Each row's root and nominal x, both minus the anchor of its series, and its status code.

    The first two are on the scale of any transform of x.
    """
    roots, offsets = np.full((2, len(series)), np.nan)
    codes = np.where(series < 0, EstimateStatus.NO_GROUP, solution.status[series])
    is_missing = np.isnan(as_floats(points.values)) | np.isnan(readings)
    codes[is_missing & (codes == FitStatus.OK)] = EstimateStatus.MISSING
    if name := solution.model.x_transform:
        points = Points(_transform_column(name, as_floats(points.values), codes))
    if name := solution.model.y_transform:
        readings = _transform_column(name, readings, codes)
    order, groups, positions = sort_by_group(np.where(codes == FitStatus.OK, series, -1))
    for span, chunk in solution.iterate_subset_chunks(groups):
        selected = slice(*np.searchsorted(positions, [span.start, span.stop]))
        rows, indices = order[selected], positions[selected] - span.start
        with np.errstate(all="ignore"):
            calibration = create_calibration(chunk)
            lines = create_lines(calibration.anchors, np.zeros(chunk.series_count), 0.0)
            offsets[rows] = lines.evaluate(Points(points.values[rows], points.tick), indices)
            roots[rows], codes[rows] = invert_on_branches(
                calibration, indices, offsets[rows], readings[rows]
            )
    return roots, offsets, codes


@np.errstate(all="ignore")
def _transform_column(name: str, values: Floats, codes: Array) -> Floats:
    """Transform `values`, and mark those outside the domain in `codes`."""
    codes[TRANSFORMS[name].mark_invalid(values) & (codes == FitStatus.OK)] = FitStatus.BAD_VALUE
    return TRANSFORMS[name].apply(values)
