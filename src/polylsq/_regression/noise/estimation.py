"""Selects each series' degree and noise model, in a second pass over the rows.

The residuals are first reduced to a `summary`. The kernels' `layout` defines positions and
requests, and `DistributedBlocks` defines shards.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import SINGLE_SERIES, Array, Batch, Block, Dataset, Floats, Metadata
from polylsq._core.model import SANDWICH_ERRORS, Model
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._core.threads import limit_threads, map_tasks, split_range, split_segments
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression.noise import layout
from polylsq._kernels.regression.records import LANES
from polylsq._regression.chebyshev import create_lines
from polylsq._regression.covariance import add_outlier_rows
from polylsq._regression.noise.model import NoiseModel
from polylsq._regression.noise.summary import Plan, Summary, plan_rebinning, summarize_blocks
from polylsq._regression.residuals import mark_exact_fits, refine_inaccurate_ssr
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import iterate_planes, select_columns
lazy from polylsq._regression.noise.design import Design, describe_candidates

_TASK_CELLS = 2**17
_TASK_LONG_SERIES = 16
_MAX_PASSES = 3  # over the rows, including those for rebinning

# Pairs of series indices and a table. A row holds the parameters, then the covariance factor.
Results = list[tuple[Array, Floats]]


class _Job(NamedTuple):
    """The settings that every task needs. They are sent to Dask's workers."""

    metadata: Metadata
    batch: Batch
    term_count: int
    mode: int  # SELECTED, FORCED_AR1 or VARIANCE_ONLY of `layout`
    is_automatic: bool  # whether the degree is chosen too
    allows_variance_function: bool
    allows_correlation: bool


@np.errstate(all="ignore")  # a series that overflows is skipped
def apply_noise_model(solution: Solution, dataset: Dataset, model: Model) -> None:
    """Set the degree and the noise model of a least-squares solution, as `model` specifies.

    `dataset` has the fitted batch.
    """
    blocks, metadata, batch = dataset.blocks, dataset.metadata, dataset.batch
    model = model._replace(degree=solution.model.degree)  # the limit on terms may have lowered it
    mode = layout.VARIANCE_ONLY if model.errors in SANDWICH_ERRORS else layout.SELECTED
    job = _Job(
        metadata,
        batch._replace(labels=None),
        solution.terms.parameter_count,
        layout.FORCED_AR1 if model.errors == "ar1" else mode,
        model.has_auto_degree,
        metadata.noise.kind == "equal"
        or (mode == layout.VARIANCE_ONLY and not metadata.noise.is_known),
        # The cells of a grid have no order in which to assume correlation by default.
        not metadata.grid_shape or model.errors in ("auto", "ar1", "hac"),
    )
    domains = _compute_domains(solution)
    plan = _create_plan(solution, domains, job, blocks[0] if type(blocks) is tuple else None)
    results = _analyze_dataset(job, plan, dataset) if plan.row_counts.any() else []
    series_count, is_applied = solution.series_count, model.errors != "classical"
    if not results:
        noise_model = NoiseModel.create_independent(series_count, job.term_count)
        solution.set_noise_model(model, noise_model._replace(is_applied=is_applied))
        return
    series, table = (np.concatenate(parts) for parts in zip(*results, strict=True))
    parameters = table[:, : layout.PARAMETER_WIDTH]
    _restore_units(parameters, plan.requests[series], domains[series])
    matrices = np.zeros((len(series), job.term_count + layout.MAX_OUTLIERS, job.term_count))
    kernel_matrices = table[:, layout.PARAMETER_WIDTH :].reshape(len(series), -1, job.term_count)
    matrices[:, : kernel_matrices.shape[1]] = kernel_matrices
    noise_model = NoiseModel.from_rows(series_count, series, matrices, parameters)
    solution.apply_term_counts(noise_model)
    refine_inaccurate_ssr(solution, dataset, None)  # a higher degree may have too few digits of SSR

    # The kernel's results are relative to the sigma without the outliers.
    parameters = noise_model.parameters[:-1]
    ratios = parameters[:, layout.CLEAN_SIGMA] / solution.unit_sigma[series]
    if metadata.noise.is_known:
        ratios[parameters[:, layout.KIND] == layout.INDEPENDENT] = 1
        noise_ratios = parameters[:, layout.NOISE_RATIO]
        np.maximum(noise_ratios * ratios, 1, out=noise_ratios)
    noise_model.matrices[:-1] *= ratios[:, None, None]
    if job.mode != layout.SELECTED:
        noise_model.matrices[:, job.term_count :] = 0
    elif plan.design:  # the kernel has written the terms at each outlier
        deviations = parameters[:, layout.OUTLIER_DEVIATIONS : layout.OUTLIER_SQRT_WEIGHTS]
        scales = deviations / solution.unit_sigma[series, None]
        scales[np.arange(layout.MAX_OUTLIERS) >= parameters[:, [layout.OUTLIER_COUNT]]] = 0
        outlier_terms = kernel_matrices[:, job.term_count :]
        noise_model.matrices[:-1, job.term_count :] = outlier_terms * scales[..., None]
    else:
        add_outlier_rows(solution)
    solution.set_noise_model(model, noise_model._replace(is_applied=is_applied))


def _compute_domains(solution: Solution) -> Floats:
    """Each series' map from x to position, as the `layout.DOMAIN` fields."""
    equations = solution.equations
    lows = equations.anchor, equations.x_low, equations.x_low_remainder
    return np.column_stack([*lows, solution.curves.scale / 2])


def _create_plan(solution: Solution, domains: Floats, job: _Job, block: Block | None) -> Plan:
    equations, term_counts = solution.equations, solution.term_counts
    anchor, low, remainder, scale = domains.T
    sqrt_weight_scale = np.exp2(-equations.weight_exponent / 2)
    residual_scale = 1 / (solution.sigma * sqrt_weight_scale)

    curves, design = solution.curves, None
    y_scale = residual_scale * np.exp2(curves.exponent)
    if solution.model.needs_gram:
        max_terms, bases, coefficients = describe_candidates(solution)
        design = Design(solution.subset(slice(None)), coefficients.shape[1])
    else:
        max_terms = solution.max_term_counts if job.is_automatic else term_counts
        curves = curves.truncate(int(solution.degree.max(initial=0)) + 1)
        bases, coefficients = EMPTY_ARRAY, curves.coefficients
        if is_constrained := solution.terms.univariate.is_constrained:
            bases, coefficients = _get_free_terms(solution)
        coefficients = coefficients * y_scale[:, None]
        if not is_constrained:  # every fit has the constant, and a large one would cost digits
            coefficients[:, 0] = 0
    requests = np.empty((len(term_counts), layout.CURVE + coefficients.shape[1]))
    request = requests.T
    request[layout.RESIDUAL_SCALE] = residual_scale
    request[layout.SQRT_WEIGHT_SCALE] = sqrt_weight_scale
    is_number = job.metadata.x_axis.kind == "number"
    request[layout.ZERO_POSITION] = -(anchor + low) * scale if is_number else np.nan
    request[layout.SOLVER_TERMS] = term_counts
    request[layout.CURVE_OFFSET] = (curves.centre - low - remainder) * 2 * scale
    requests[:, layout.CURVE :] = coefficients

    is_noisy = ~mark_exact_fits(solution, block) & (y_scale > 0)
    is_noisy &= np.isfinite(y_scale + equations.x_high - low)
    if job.allows_variance_function and job.mode != layout.FORCED_AR1:
        is_noisy &= equations.row_counts >= layout.MIN_VARIANCE_ROWS
    elif job.mode != layout.FORCED_AR1:
        is_needed = job.is_automatic or job.mode == layout.SELECTED
        is_noisy &= is_needed & (equations.row_counts >= layout.MIN_OUTLIER_ROWS)
    request[layout.MAX_TERMS] = np.where(is_noisy, max_terms, 0)
    lines = create_lines(anchor, low, remainder, scale)
    row_counts = solution.row_counts * is_noisy
    return Plan(np.arange(len(term_counts)), row_counts, curves, lines, requests, bases, design)


def _get_free_terms(solution: Solution) -> tuple[Floats, Floats]:
    """The Chebyshev series of each unconstrained term, and of their fitted sum."""
    bases, curves = [], []
    for _, chunk in solution.iterate_chunks():
        full_fit = chunk.solve_all_terms()
        terms = full_fit.variance_curves.coefficients.copy()
        stack = terms.reshape(len(terms), chunk.terms.parameter_count, chunk.curves.size)
        is_used = np.arange(stack.shape[1]) < chunk.term_counts[:, None]
        bases.append(terms)
        curves.append(np.einsum("sj,sjk->sk", np.where(is_used, full_fit.projections, 0), stack))
    return np.concatenate(bases), np.concatenate(curves)


def _restore_units(parameters: Floats, requests: Floats, domains: Floats) -> None:
    """Undo the scaling of √w·y and of √w that the kernel's input had."""
    sqrt_weight_scale = requests[:, layout.SQRT_WEIGHT_SCALE, None]
    residual_scale = requests[:, layout.RESIDUAL_SCALE, None]
    scale = residual_scale * sqrt_weight_scale
    parameters[:, layout.DOMAIN] = domains
    parameters[:, layout.CLEAN_SIGMA, None] /= scale
    parameters[:, layout.OUTLIER_DEVIATIONS :][:, : layout.MAX_OUTLIERS] /= scale
    parameters[:, layout.OUTLIER_SQRT_WEIGHTS :][:, : layout.MAX_OUTLIERS] /= sqrt_weight_scale
    parameters[:, layout.CYCLE_AMPLITUDES : layout.CYCLE_END] /= residual_scale


def _concatenate_results(parts: Iterable[Results]) -> Results:
    return [result for part in parts for result in part]


def _analyze_dataset(job: _Job, plan: Plan, dataset: Dataset) -> Results:
    """Analyse all planned series. A block with whole series is analysed where it is stored."""
    plan = plan if dataset.has_whole_series else plan.limit_memory()
    plans = dict(enumerate(list(map(plan.subset, dataset.shards)) or [plan]))
    plans = {shard: subplan for shard, subplan in plans.items() if subplan.row_counts.any()}
    if not dataset.has_whole_series:
        return _analyze_shards(job, plans, dataset)
    functions = {shard: functools.partial(_analyze_block, job, plans[shard]) for shard in plans}
    return _concatenate_results(dataset.map_reduce_shards(functions, operator.add))


def _analyze_block(job: _Job, plan: Plan, block: Block) -> Results:
    if block.y.ndim == 1:
        return _analyze_shards(job, {0: plan}, Dataset((block,), job.metadata, job.batch))
    task_cells = _TASK_CELLS // 4 if plan.design else _TASK_CELLS
    width = max(task_cells // len(block.y) // LANES, 1) * LANES
    predictor_values = [predictor.values for predictor in block.predictors]
    tasks = [
        (plan.subset(series), tables, columns)
        for series, tables in iterate_planes([block.y, block.x, block.w, *predictor_values])
        for columns in split_range(tables[0].shape[1], width)
    ]

    def analyze_columns(task: tuple[Plan, list[Any], slice]) -> Results:
        subplan, tables, columns = task
        y, x, w, *others = (select_columns(table, columns) for table in tables)
        predictors = tuple(
            predictor._replace(values=values)
            for predictor, values in zip(block.predictors, others, strict=True)
        )
        subset = Dataset((Block(x, y, w, tick=block.tick, predictors=predictors),), job.metadata)
        plans = {0: subplan.subset(columns)}
        with limit_threads(1):
            return _analyze_shards(job._replace(batch=SINGLE_SERIES), plans, subset)

    return _concatenate_results(map_tasks(analyze_columns, tasks, None))


def _analyze_shards(job: _Job, plans: Mapping[int, Plan], dataset: Dataset) -> Results:
    """Analyse as many series at a time as memory allows."""
    results: Results = []
    for parts in itertools.zip_longest(*map(Plan.split, plans.values())):
        subplans = {shard: part for shard, part in zip(plans, parts, strict=True) if part}
        results += _run_passes(job, subplans, dataset)
    return results


def _run_passes(job: _Job, plans: Mapping[int, Plan], dataset: Dataset) -> Results:
    """Make one pass over the rows, and further passes for series with unbalanced bins."""
    results: Results = []
    for pass_count in range(1, _MAX_PASSES + 1):
        if dataset.uses_scheduler:
            functions = {
                shard: functools.partial(_summarize_block, job, plans[shard]) for shard in plans
            }
            summaries = dataset.map_reduce_shards(functions, Summary.merge)
        else:
            summaries = [summarize_blocks(plans[0], job.metadata, job.batch, dataset.blocks)]
        next_plans = {}
        for (shard, plan), summary in zip(plans.items(), summaries, strict=True):
            if summary.chunks:
                results += _analyze_rows(job, plan, summary)
            if len(summary.bins):
                is_postponed = np.zeros(len(summary.bins), bool)
                if pass_count < _MAX_PASSES and (rebinning := plan_rebinning(plan, summary.bins)):
                    next_plans[shard] = rebinning
                    is_postponed = rebinning.row_counts[plan.long_series] > 0
                results += _analyze_bins(job, plan, summary.bins, is_postponed)
        if not (plans := next_plans):
            break
    return results


def _summarize_block(job: _Job, plan: Plan, block: Block) -> Summary:
    return summarize_blocks(plan, job.metadata, job.batch, (block,))


def _analyze_rows(job: _Job, plan: Plan, summary: Summary) -> Results:
    rows, bounds = summary.gather_rows(len(plan.series))

    def run_task(series: slice) -> Results:
        return _run_kernel(job, plan.subset(series), rows, bounds[series.start :], EMPTY_ARRAY)

    tasks = split_segments(bounds, _TASK_CELLS)
    if plan.design:  # omit the series of other passes, for which the output would be allocated
        has_rows = np.flatnonzero(np.diff(bounds))
        plan, bounds = plan.subset(has_rows), np.append(bounds[has_rows], bounds[-1])
        tasks = split_segments(bounds, _TASK_CELLS // 4)
    return _concatenate_results(map_tasks(run_task, tasks, None))


def _analyze_bins(job: _Job, plan: Plan, bins: Floats, is_postponed: Array) -> Results:
    plan = plan.subset(plan.long_series)
    plan.requests[is_postponed, layout.MAX_TERMS] = 0

    def run_task(series: slice) -> Results:
        flat_bins = bins[series].reshape(-1, math.prod(bins.shape[1:]))
        return _run_kernel(job, plan.subset(series), EMPTY_ARRAY, EMPTY_ARRAY, flat_bins)

    tasks = split_range(len(bins), _TASK_LONG_SERIES)
    return _concatenate_results(map_tasks(run_task, tasks, None))


def _run_kernel(job: _Job, plan: Plan, rows: Floats, bounds: Array, bins: Floats) -> Results:
    has_terms = plan.design is not None
    matrix_rows = job.term_count + layout.MAX_OUTLIERS * has_terms
    out = np.empty((len(plan.series), layout.PARAMETER_WIDTH + matrix_rows * job.term_count))
    indices = np.empty(len(out), np.int64)
    inputs = rows, bounds, bins, plan.requests, plan.bases
    options = job.term_count, job.mode, job.is_automatic, job.allows_variance_function
    row_count = kernels.analyze_noise(
        *inputs, out, indices, *options, job.allows_correlation, has_terms
    )
    return [(plan.series[indices[:row_count]], out[:row_count].copy())] if row_count else []
