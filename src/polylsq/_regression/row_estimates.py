"""Estimates for the rows of a dataset, each from the series of its group."""

import operator
from collections.abc import Callable, Iterator

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset
from polylsq._core.errors import DataError
from polylsq._core.model_terms import Order
from polylsq._core.options import Y_DEPENDENT_RULES
from polylsq._core.rows import MISSING_INTEGER, as_floats, select_rows
from polylsq._regression.grouping import argsort_indices, match_groups
from polylsq._regression.inference import Band, EstimateStatus, compute_checked_sigma, predict
from polylsq._regression.solving import Solution
lazy from polylsq._regression import transformed


def predict_rows(
    solution: Solution,
    dataset: Dataset,
    derivative: Order,
    band: str,
    level: float,
    w: Array | None,
) -> Iterator[Band]:
    """Yield a band with an item per row for each block. `w` applies to blocks without weights."""

    def predict_block(block: Block) -> Band:
        selected = select_rows(block, slice(None), dataset.metadata)[0]
        points, row_w = selected.points, None if selected.w is None else selected.w[:]
        x = points.values
        noise = w if row_w is None else row_w
        check_finite(block, x, "x")
        for column, predictor in zip(points.predictors, dataset.metadata.predictors, strict=True):
            check_finite(block, column.values[:], predictor.name)
        if solution.model.x_transform:  # validate here, where an error can name the line
            name = dataset.metadata.x_name
            x = transformed.transform_band_points(
                solution, points, band, name, block.format_row
            ).values
        if band == "prediction" and solution.noise.kind not in Y_DEPENDENT_RULES:
            compute_checked_sigma(solution.noise, as_floats(x), noise, block.format_row)
        if block.keys is None:
            estimates = predict(solution, points, derivative, band, level, noise)
            return estimates.map_arrays(operator.itemgetter(0))

        def estimate_rows(part: Solution, rows: Array, group_indices: Array) -> Band:
            at, noise = (
                points.map_values(operator.itemgetter(rows)),
                w if row_w is None else row_w[rows],
            )
            return predict(part, at, derivative, band, level, noise, group_indices)

        return estimate_by_group(solution, dataset, block, estimate_rows)

    return map(predict_block, dataset.blocks)


def estimate_by_group(
    solution: Solution,
    dataset: Dataset,
    block: Block,
    estimate_rows: Callable[[Solution, Array, Array], Band],
    are_times: bool = False,
) -> Band:
    """Call `estimate_rows(chunk, rows, group_indices)` for each chunk of the block's groups.

    A row whose group was not fitted gets the status NO_GROUP and NaN, or NaT with `are_times`.
    """
    keys, row_count = dataset.batch.keys, len(block.y)
    if keys is None or block.keys is None:
        return estimate_rows(solution, np.arange(row_count), np.zeros(row_count, np.int64))
    order, groups, positions = sort_by_group(
        match_groups(keys, block.keys, None).get_group_indices()
    )
    result = _create_missing_band(row_count, are_times, solution.model.bound is not None)
    outputs = result.get_arrays()
    for series, chunk in solution.iterate_subset_chunks(groups):
        span = slice(*np.searchsorted(positions, [series.start, series.stop]))
        estimates = estimate_rows(chunk, order[span], positions[span] - series.start)
        for name, values in estimates.get_arrays().items():
            outputs[name][order[span]] = values
    return result


def check_finite(block: Block, values: Array, name: str) -> None:
    if (is_infinite := np.isinf(as_floats(values))).any():
        row = block.format_row(int(is_infinite.argmax()))
        raise DataError(f"{row}: {name} is infinite; remove the row")


def sort_by_group(group_indices: Array) -> tuple[Array, Array, Array]:
    """Return the grouped rows sorted by group, the distinct groups, and each row's index there."""
    rows = np.flatnonzero(group_indices >= 0)
    rows = rows[argsort_indices(group_indices[rows])]
    group_indices = group_indices[rows]
    is_first = np.diff(group_indices, prepend=-1) > 0
    return rows, group_indices[is_first], np.cumsum(is_first) - 1


def _create_missing_band(row_count: int, are_times: bool, has_bias: bool) -> Band:
    value, low, high = np.full((3, row_count), MISSING_INTEGER if are_times else np.nan)
    stderr, bias = np.full((2, row_count), np.nan)
    is_extrapolated, status = np.zeros(row_count, bool), np.full(row_count, EstimateStatus.NO_GROUP)
    roots = np.empty(row_count, object)
    return Band(
        value, stderr, low, high, is_extrapolated, status, bias if has_bias else None, roots
    )
