"""Fitted values and residuals of a dataset's rows, and the refinement of SSR from residuals.

SSR from moments is a difference of large sums. If it cancels, the rows are read a second time
and the residuals themselves are fitted. `tiling` defines planes, tiles and cells.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Batch, Block, ChunkedColumn, Dataset, Floats, Metadata
from polylsq._core.model import Model
from polylsq._core.options import NoiseSpec
from polylsq._core.rows import as_floats, check_exact_integers, get_kernel_columns, select_rows
from polylsq._core.threads import map_tasks, split_range
from polylsq._core.validity import check_time_range
from polylsq._regression import tiling
from polylsq._regression.accumulation import (
    accumulate_dataset,
    accumulate_groups,
    accumulate_series,
)
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.grouping import Grouping, match_groups, select_groups, select_series
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import COPIED_CELLS, TASK_CELLS, Tile
lazy from polylsq._regression.gram.accumulation import accumulate_gram_residuals
lazy from polylsq._regression.gram.surfaces import Surfaces
lazy from polylsq._regression.transformed import evaluate_rows

MIN_SIGMA = float(np.finfo(float).smallest_normal)  # smaller residuals lose digits to underflow
_FLOAT64_EPSILON = float(np.finfo(float).eps)
_MIN_Y_ERROR = 2.0**-48  # the least rounding error that is assumed, relative to the largest |y|
_MAX_X_ERROR = 1e-6  # the fraction of the range of y that the rounding of x may explain


def evaluate_dataset(solution: Solution, dataset: Dataset, residuals: bool) -> Any:
    """Fitted values or residuals in one array, which is lazy for a distributed dataset.

    The rows and the results are in the caller's units.
    """
    curves, model = solution.curves, solution.model
    template = Dataset((), dataset.metadata, dataset.batch._replace(labels=None))
    quantity = Quantity.RESIDUAL if residuals else Quantity.VALUE
    shard_curves = [curves.subset(series) for series in dataset.shards] or [curves]
    functions = [
        functools.partial(_evaluate_block, model, shard, template, quantity)
        for shard in shard_curves
    ]
    return dataset.map_rows(dict(enumerate(functions)))


def _evaluate_block(
    model: Model, curves: Curves, dataset: Dataset, quantity: Quantity, block: Block
) -> Floats:
    if model.has_transforms:
        return evaluate_rows(model, curves, dataset, block)[quantity == Quantity.RESIDUAL]
    return next(evaluate_blocks(curves, dataset.with_blocks((block,)), quantity))[0]


def iterate_fitted_and_residuals(curves: Curves, dataset: Dataset) -> Iterator[list[Floats]]:
    return evaluate_blocks(curves, dataset, Quantity.VALUE, Quantity.RESIDUAL)


def evaluate_blocks(
    curves: Curves, dataset: Dataset, *quantities: Quantity
) -> Iterator[list[Floats]]:
    """Yield an array like y for each quantity, per block. Rows of unfitted groups get NaN."""
    keys, metadata = dataset.batch.keys, dataset.metadata
    for block in dataset.blocks:
        if metadata.x_axis.epoch:
            check_time_range(block, metadata, needs_y=False)
        if keys is None or block.keys is None:
            yield [evaluate_series(curves, block, metadata, quantity) for quantity in quantities]
        else:
            grouping = match_groups(keys, block.keys, None)
            yield [
                evaluate_groups(curves, block, grouping, metadata, quantity)
                for quantity in quantities
            ]


def compute_residuals(curves: Curves, block: Block, metadata: Metadata) -> Floats:
    return evaluate_series(curves, block, metadata, Quantity.RESIDUAL)


def evaluate_series(
    curves: Curves, block: Block, metadata: Metadata, quantity: Quantity, out: Floats | None = None
) -> Floats:
    y = block.y
    if out is None:
        uses_y_layout = y.ndim > 1 and quantity != Quantity.VALUE
        out = np.empty_like(y, float, subok=False) if uses_y_layout else np.empty(y.shape)
    if type(curves) is not Curves:
        return _evaluate_surfaces(curves, block, None, metadata, quantity, out)
    if y.ndim == 1 and 0 < len(y) <= COPIED_CELLS:  # splitting into tasks would take longer
        x, y = _read_x_and_y(block._replace(w=None), slice(None), metadata, quantity)
        curves.fill(out, x, y if quantity == Quantity.RESIDUAL else x, block.tick, quantity)
        return out

    def run_task(task: tuple[Curves, list[Any], Tile]) -> None:
        selected, tables, (rows, columns, _) = task
        results, xs, ys = (tiling.select_columns(table, columns) for table in tables)
        x, y = _read_x_and_y(Block(xs, ys), rows, metadata, quantity)
        selected.subset(columns).fill(results[rows], x, y, block.tick, quantity)

    arrays = [out, block.x, y if quantity == Quantity.RESIDUAL else block.x]
    tasks = [
        (curves.subset(series), tables, tile)
        for series, tables in tiling.iterate_planes(arrays)
        for tile in tiling.split_into_tiles(tables[0], TASK_CELLS // 2, *tables[1:])
    ]
    map_tasks(run_task, tasks if out.size else [], None)
    return out


def evaluate_groups(
    curves: Curves,
    block: Block,
    grouping: Grouping,
    metadata: Metadata,
    quantity: Quantity,
    out: Floats | None = None,
) -> Floats:
    out, width = np.empty(len(block.y)) if out is None else out, curves.records.shape[1]
    if type(curves) is not Curves:
        return _evaluate_surfaces(curves, block, grouping, metadata, quantity, out)
    padded = Curves(np.vstack([curves.records, np.full(width, np.nan)]), curves.size)
    grouping = grouping._replace(ranks=grouping.ranks % len(padded.records))  # -1 is the NaN curve

    def run_task(rows: slice) -> None:
        x, y = _read_x_and_y(block._replace(w=None), rows, metadata, quantity)
        padded.fill_by_row(out[rows], grouping.get_group_indices(rows), x, y, block.tick, quantity)

    map_tasks(run_task, tiling.split_rows(len(out), COPIED_CELLS, block.x, block.y), None)
    return out


def _evaluate_surfaces(
    curves: Curves, block: Block, grouping: Grouping | None, metadata: Metadata, quantity: Quantity,
    out: Floats,
) -> Floats:  # fmt: skip
    assert isinstance(curves, Surfaces)
    curves.evaluate_block(block, grouping, metadata, quantity, [out])
    return out


def _read_x_and_y(
    block: Block, rows: slice, metadata: Metadata, quantity: Quantity
) -> tuple[Array, Array]:
    x, y, _ = get_kernel_columns(block, rows, metadata)
    if quantity == Quantity.RESIDUAL:  # Otherwise y is a placeholder.
        check_exact_integers(y, metadata.y_name)
    return x, y


def fit_least_squares(
    dataset: Dataset, model: Model, threads: int | None
) -> tuple[Solution, Batch]:
    if model.is_fractional:  # SSR is that of the fit without shrinkage
        unshrunk, batch = fit_least_squares(dataset, model.without_fractions, threads)
        return Solution(
            unshrunk.equations, model, unshrunk.noise, unshrunk.refined_ssr, threads
        ), batch
    equations = accumulate_dataset(dataset, model, threads)
    batch = equations.batch
    solution = Solution(equations, model, dataset.metadata.noise, threads=threads)
    if solution.has_flagged_series:
        refine_inaccurate_ssr(solution, dataset.with_batch(batch), threads)
    return solution, batch


def refine_inaccurate_ssr(solution: Solution, dataset: Dataset, threads: int | None) -> None:
    """Recompute each inaccurate SSR from the residuals. `dataset` has the fitted batch."""
    series = np.flatnonzero(solution.is_ssr_inaccurate)
    while len(series):
        previous = solution.subset(series)
        solution.refine(series, _compute_refined_ssr(previous, dataset, series, threads))
        # The refined SSR may select a higher degree, whose SSR is inaccurate in turn.
        has_higher_degree = solution.degree[series] > previous.degree
        series = series[has_higher_degree & solution.is_ssr_inaccurate[series]]


def _compute_refined_ssr(
    solution: Solution, dataset: Dataset, series: Array, threads: int | None
) -> Floats:
    """SSR from a fit to the residuals, which also removes the curve's rounding error."""
    curves = solution.curves
    batch = dataset.batch._replace(labels=None)
    accumulate = functools.partial(
        accumulate_gram_residuals if solution.model.needs_gram else _accumulate_residuals,
        curves.subset(slice(0)),
        dataset.metadata,
        batch,
        threads,
    )
    template = solution.equations.subset(slice(0))
    residual_moments = dataset.map_reduce(
        accumulate, template.merge_records, series, curves.records
    )
    assert residual_moments is not None
    # With an automatic degree, an ill-conditioned degree does not invalidate the lower ones.
    through = tuple((x, 0) for x, _ in solution.model.through)
    model = solution.model._replace(has_auto_degree=True, origin=solution.origin, through=through)
    equations = template.with_records(residual_moments)
    residual_fit = Solution(equations, model, NoiseSpec("sigmas"), threads=threads, depth="ssr")
    shift = residual_fit.curves.exponent - curves.exponent
    table = residual_fit.ssr_table * 4.0 ** shift[:, None]

    # An SSR below the curve's rounding error is 0. Entries for fewer terms are NaN: not refined.
    table[table <= (solution.equations.weight_bound * curves.resolution**2)[:, None]] = 0
    table[np.arange(1, table.shape[1] + 1) < solution.term_counts[:, None]] = np.nan
    return table


def _accumulate_residuals(
    template: Curves,
    metadata: Metadata,
    batch: Batch,
    threads: int | None,
    series: Array,
    curve_records: Floats,
    block: Block,
) -> Floats:
    """The moments of the residuals of `series`. Unused rows have NaN residuals."""
    curves, degree = template.with_records(curve_records), template.size - 1
    unfiltered = Metadata(metadata.noise)
    if block.keys is not None:
        rows, group_indices = select_groups(block, batch, series)
        rows = _select_used_rows(rows, slice(None), metadata)
        grouping = Grouping(group_indices, 0, np.arange(len(series)), len(series))
        residuals = evaluate_groups(curves, rows, grouping, unfiltered, Quantity.RESIDUAL)
        return accumulate_groups(
            rows._replace(y=residuals), grouping, unfiltered, degree, threads, True
        )

    row_count = len(block.y)
    if row_count > TASK_CELLS or block.y.ndim == 1:  # too long to copy at once

        def accumulate_single_series(index: int) -> Floats:
            selected = select_series(block, series[index])
            curve = curves.subset(slice(index, index + 1))

            def read_residuals(start: int, stop: int) -> Floats:
                rows = _select_used_rows(selected, slice(start, stop), metadata)
                return compute_residuals(curve, rows, unfiltered)

            y = ChunkedColumn(read_residuals, (0, row_count))
            return accumulate_series(selected._replace(y=y), unfiltered, degree, threads, True)

        return np.concatenate([accumulate_single_series(index) for index in range(len(series))])

    def accumulate_chunk(indices: slice) -> Floats:
        selected = _select_used_rows(select_series(block, series[indices]), slice(None), metadata)
        residuals = compute_residuals(curves.subset(indices), selected, unfiltered)
        return accumulate_series(selected._replace(y=residuals), unfiltered, degree, 1, True)

    chunk_series = max(TASK_CELLS // 2 // max(row_count, 1), 1)
    return np.concatenate(
        map_tasks(accumulate_chunk, split_range(len(series), chunk_series), threads)
    )


def _select_used_rows(block: Block, rows: slice, metadata: Metadata) -> Block:
    """Return `rows` as kernel arrays, with y = NaN in every row that the selection excludes."""
    selected, _ = select_rows(block, rows, metadata)
    if selected.w is None or not metadata.selection.missing_values:
        return selected
    has_weight = ~np.isnan(as_floats(selected.w[:])).T
    return selected._replace(y=np.where(has_weight, as_floats(selected.y[:]).T, np.nan).T)


@np.errstate(all="ignore")  # a series without rows has no range
def estimate_rounding_error(
    solution: Solution, block: Block | None, *, is_rms: bool = False
) -> Floats:
    """The residual size due to rounding x and y to the dtypes of `block`, or else to float64.

    It bounds the residual of every row or, with `is_rms`, the weighted RMS residual.
    """
    epsilons: list[Any] = [_get_epsilon(None if block is None else block[i]) for i in (0, 1)]
    equations = solution.equations
    if solution.noise.is_weighted and is_rms and max(epsilons) > _FLOAT64_EPSILON:
        # Rounding error is relative to each value, and the weights may select the smallest.
        epsilons = [
            np.maximum(epsilon * ratio, min(epsilon, _FLOAT64_EPSILON))
            for epsilon, ratio in zip(epsilons, equations.compute_relative_rms(), strict=True)
        ]
    x_epsilon, y_epsilon = epsilons
    anchor, low, high = equations.anchor, equations.x_low, equations.x_high
    y_low, y_high = equations.y_low, equations.y_high
    x_error = np.maximum(-(anchor + low), anchor + high) * x_epsilon / (high - low)
    error_from_x = (y_high - y_low) * np.fmin(x_error * solution.term_counts, _MAX_X_ERROR)
    error_from_y = np.maximum(-y_low, y_high) * np.maximum(_MIN_Y_ERROR, y_epsilon)
    return np.asarray(error_from_y + np.where(np.isfinite(error_from_x), error_from_x, 0))


@np.errstate(all="ignore")
def compute_rms(solution: Solution) -> Floats:
    """Each series' weighted RMS residual, in the units of y."""
    equations = solution.equations
    rms = solution.sigma * np.sqrt(equations.row_counts / equations.total_weight)
    return np.asarray(rms * np.exp2(-equations.weight_exponent / 2))


def mark_exact_fits(solution: Solution, block: Block | None) -> Array:
    """Whether each series' residuals are no more than rounding error, or are unknown."""
    limit = np.maximum(estimate_rounding_error(solution, block, is_rms=True), MIN_SIGMA)
    return np.asarray(~(compute_rms(solution) > limit))


def _get_epsilon(column: Any) -> float:
    dtype = np.dtype(float) if column is None else column[:0].dtype
    return float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0
