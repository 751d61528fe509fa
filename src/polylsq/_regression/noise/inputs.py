"""Extends errors="auto" to noise that depends on a covariate or on a further variable.

Each pass sums the residuals by series and cell. A cell is one level of a category, or one interval
of a numeric input. The sums are additive, so the rows may come in any order and from any worker.
`input_variance` defines inputs and knots, and `design_matrix` defines z.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from polylsq._core.dataset import Array, Batch, Block, Dataset, Floats, Metadata, Points
from polylsq._core.rows import select_rows
from polylsq._core.threads import limit_threads, map_tasks, split_range
from polylsq._kernels.regression.noise import layout
from polylsq._regression.chebyshev import Curves
from polylsq._regression.covariance import compute_meat
from polylsq._regression.design_matrix import (
    DesignMatrix,
    build_design_matrix,
    get_orthonormal_terms,
)
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.noise import input_variance as stored
from polylsq._regression.noise.model import MIN_CLUSTERS, NoiseModel
from polylsq._regression.residuals import mark_exact_fits
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells

_ALPHA = 0.005  # of each of the two tests, per series
_OUTLIER_ALPHA = 0.01
_MIN_DOF = 20
_MIN_LOG_VARIANCE_SPREAD = 0.1  # a smaller standard deviation over the rows hardly changes a band
_MIN_DESIGN_EFFECT = 1.2  # a smaller one changes the standard errors by under 10%
_INTERVAL_COUNT = 8
_MAX_PASSES = 4
_CHUNK_VALUES = 2**22
_MAX_RESIDUAL = 4  # in the test of the variance, so that an outlier has a bounded influence
_T_INFLATION = 3.6  # over n: the bias of a log variance, plus ln((t/z)²) for a 95% interval

# The sums of a cell. r is the standardised residual, and u = |r|^(2/3), which is nearly normal.
# The fields from WEIGHT on are the weighted moments of the position p in x and the residual e.
_COUNT, _U, _UU, _RR, _WEIGHT, _P, _PP, _E, _PE, _EE, _OUTLIERS = range(11)
_FIELD_COUNT = _OUTLIERS + layout.MAX_OUTLIERS


class _Job(NamedTuple):
    """The settings that every task needs. They are sent to Dask's workers."""

    metadata: Metadata
    batch: Batch
    template: Curves
    level_keys: list[Floats | None]  # ascending, for each predictor; None if it is numeric

    @property
    def cell_slices(self) -> list[slice]:
        counts = (_INTERVAL_COUNT if keys is None else len(keys) for keys in self.level_keys)
        bounds = np.cumsum([0, *counts]).tolist()
        return list(map(slice, bounds[:-1], bounds[1:], strict=True))


class _Series(NamedTuple):
    """Each array has a row for every series."""

    terms: Floats
    curves: Floats
    sigmas: Floats
    ranges: Floats  # series by inputs by (low, span)
    parameters: Floats
    outlier_effects: Floats  # on each term, relative to sigma
    outlier_limits: Floats  # of r²


class _Rows(NamedTuple):
    design: DesignMatrix
    series: Array
    points: Points
    cells: list[Array]  # for each predictor, series·(cell count) + the row's cell
    e: Floats  # the weighted residuals over sigma
    sqrt_weights: Floats


@np.errstate(all="ignore")  # a statistic that is undefined is never significant
def apply_input_noise(solution: Solution, dataset: Dataset) -> None:
    """Update the noise model that `apply_noise_model` set. `dataset` has the fitted batch."""
    is_eligible = solution.is_fitted & (solution.dof >= _MIN_DOF) & ~mark_exact_fits(solution, None)
    if solution.noise.is_known or not is_eligible.any():
        return
    job, state = _create_job(solution, dataset)
    sums = _sum_rows(_sum_cells, job, state, dataset)
    cluster_inputs, cluster_dof = _select_clusters(job, sums, is_eligible)
    # Autocorrelation invalidates the test of the variance.
    is_eligible &= (solution.noise_model.ar_orders == 0) & (cluster_inputs == 0)
    sums = _fit_variances(job, state, dataset, sums, is_eligible)
    parameters = state.parameters
    parameters[:, stored.CLUSTER_INPUT] = cluster_inputs
    is_changed = (cluster_inputs > 0) | (parameters[:, stored.VARIANCE_INPUT] > 0)
    if not is_changed.any():
        return

    noise_model, term_count = solution.noise_model, state.outlier_effects.shape[1]
    is_listed = is_changed | (noise_model.indices >= 0)
    matrices = noise_model.matrices[noise_model.indices[is_listed]]
    table_rows = is_listed.cumsum() - 1
    sum_scores = functools.partial(_sum_scores, bool(cluster_inputs.any()))
    scores = _sum_rows(sum_scores, job, state, dataset)
    for series in np.flatnonzero(is_changed):
        fields, matrix = parameters[series], matrices[table_rows[series]]
        size, dof = solution.term_counts[series], fields[layout.EFFECTIVE_DOF]
        covariance, new_dof = scores[series, :size, :size], solution.dof[series]
        if index := cluster_inputs[series]:
            cells, new_dof = job.cell_slices[index - 1], cluster_dof[series]
            level_sums = scores[series, term_count:, :size].reshape(2, -1, size)[:, cells]
            covariance = _cluster_covariance(covariance, level_sums[0], level_sums[1], new_dof)
        if fields[layout.AR_ORDER] or fields[layout.CYCLE_COUNT]:
            covariance = _bound_covariances(covariance, matrix[:, :size].T @ matrix[:, :size])
            new_dof = min(new_dof, dof or new_dof)
        if not np.isfinite(covariance).all():
            continue
        _write_factor(matrix, covariance)
        fields[layout.KIND] = max(fields[layout.KIND], layout.HETEROSCEDASTIC)
        fields[layout.KIND] = layout.AUTOCORRELATED if index else fields[layout.KIND]
        fields[layout.EFFECTIVE_DOF] = new_dof if new_dof < solution.dof[series] else 0
        fields[layout.TERMS] = size
        if fields[stored.VARIANCE_INPUT]:
            _retain_outliers(fields, sums[series, :, _OUTLIERS:].any(axis=0))
    listed = np.flatnonzero(is_listed)
    updated = NoiseModel.from_rows(len(is_listed), listed, matrices, parameters[listed])
    solution.set_noise_model(solution.model, updated)


def _create_job(solution: Solution, dataset: Dataset) -> tuple[_Job, _Series]:
    equations, noise_model = solution.equations, solution.noise_model
    assert isinstance(equations, GramEquations)
    levels = [()] * len(solution.model.variables) + list(equations.basis.levels)
    ranges = np.zeros((solution.series_count, 1 + len(levels), 2))
    ranges[:, 0, 0] = equations.anchor + equations.x_low
    ranges[:, 0, 1] = equations.x_high - equations.x_low
    level_keys: list[Floats | None] = []
    for index, ends in enumerate(equations.get_predictor_ranges()):
        if ends is None:
            level_keys.append(np.sort(stored.compute_level_keys(levels[index])))
        else:
            level_keys.append(None)
            ranges[:, index + 1] = np.column_stack([ends[:, 0, 0], ends[:, 1, 0] - ends[:, 0, 0]])
    term_count = int(solution.term_counts.max())
    terms, curves = get_orthonormal_terms(solution).truncate_stack(term_count), solution.curves
    batch = dataset.batch._replace(labels=None)
    effects = noise_model.matrices[:, -layout.MAX_OUTLIERS :, :term_count].sum(axis=1)
    return _Job(dataset.metadata, batch, curves.subset(slice(0)), level_keys), _Series(
        terms.records,
        curves.records,
        np.where(solution.sigma > 0, solution.sigma, 1),
        ranges,
        _allocate_knots(noise_model, level_keys),
        effects[noise_model.indices],
        2 * np.log(solution.row_counts / _OUTLIER_ALPHA),
    )


def _allocate_knots(noise_model: NoiseModel, level_keys: list[Floats | None]) -> Floats:
    """The parameters of each series, with an unused knot for each cell."""
    cell_count = sum(_INTERVAL_COUNT if keys is None else len(keys) for keys in level_keys)
    width = stored.KNOTS + stored.KNOT_WIDTH * cell_count
    return stored.pad_columns(noise_model.parameters[noise_model.indices], width)


type _Summation = Callable[[_Job, _Series, _Rows], Floats]


def _sum_rows(function: _Summation, job: _Job, state: _Series, dataset: Dataset) -> Floats:
    """Make one pass over the rows."""
    accumulate = functools.partial(_sum_block, function, job)
    series = np.arange(len(state.sigmas))
    return np.asarray(dataset.map_reduce(accumulate, operator.add, series, *state))


def _sum_block(function: _Summation, job: _Job, series: Array, *arguments: Any) -> Floats:
    state, block = _Series(*arguments[:-1]), arguments[-1]
    chunk_cells = _CHUNK_VALUES // (state.outlier_effects.shape[1] + _FIELD_COUNT)
    step = max(chunk_cells // math.prod(block.y.shape[1:]), 32)
    step = step if block.keys is None else max(step, 16 * len(series))

    @np.errstate(all="ignore")  # the error state is per thread
    def run_task(rows: slice) -> Floats:
        part = block.map_columns(operator.itemgetter(rows))
        part = part._replace(keys=None if block.keys is None else block.keys[rows])
        with limit_threads(1):
            return function(job, state, _read_rows(job, state, part))

    chunks = split_range(len(block.y), step)
    sums = (sum(map_tasks(run_task, chunks[span], None)) for span in split_range(len(chunks), 4))
    return np.asarray(sum(sums))


def _read_rows(job: _Job, state: _Series, block: Block) -> _Rows:
    terms, curves = map(job.template.with_records, (state.terms, state.curves))
    design = build_design_matrix([block], job.metadata, job.batch, terms, curves)
    used = slice(None) if design.cells is None else design.cells
    selected = select_rows(block, slice(None), job.metadata)[0]
    points = selected.points.map_values(lambda v: flatten_cells(v[:], block.y.shape)[used])
    series = np.arange(len(state.sigmas)).repeat(np.diff(design.bounds))
    cells, slices = [], job.cell_slices
    for index, (column, keys) in enumerate(zip(points.predictors, job.level_keys, strict=True)):
        values, (low, span) = stored.read_keys(column), state.ranges[series, index + 1].T
        if keys is None:
            positions = np.nan_to_num((values - low) / span * _INTERVAL_COUNT)
            indices = positions.clip(0, _INTERVAL_COUNT - 1).astype(np.intp)
        else:
            indices = np.searchsorted(keys, values).clip(max=len(keys) - 1)
        cells.append(series * slices[-1].stop + slices[index].start + indices)
    e = design.weighted_residuals / state.sigmas[series]
    sqrt_weights = np.ones(len(e)) if design.sqrt_weights is None else design.sqrt_weights
    return _Rows(design, series, points, cells, e, sqrt_weights)


def _sum_by_cell(job: _Job, rows: _Rows, columns: Any) -> Floats:
    """Series by cells by columns."""
    shape = len(rows.design.bounds) - 1, job.cell_slices[-1].stop
    sums = [
        sum(np.bincount(cells, column, math.prod(shape)) for cells in rows.cells)
        for column in columns
    ]
    return np.stack(sums, axis=-1).reshape(*shape, -1).astype(float)


def _sum_cells(job: _Job, state: _Series, rows: _Rows) -> Floats:
    design, series, parameters = rows.design, rows.series, state.parameters
    # An outlier shifts every residual of its level, so these are from the fit without outliers.
    e = rows.e + design.combine_terms(state.outlier_effects.T)
    # Only the parameters are needed for the ratios.
    noise_model = NoiseModel(np.arange(len(parameters)), np.empty(0), parameters)
    factors = design.compute_variance_factors(design.compute_leverage())
    squares = (e / noise_model.compute_noise_ratios(rows.points, series)) ** 2 / factors
    deviations = parameters[:, layout.OUTLIER_DEVIATIONS : layout.OUTLIER_SQRT_WEIGHTS]
    deviations = np.abs(deviations / state.sigmas[:, None])[series].T
    is_outlier = np.abs(np.abs(e) - deviations) < 0.02 * deviations
    is_outlier &= squares > state.outlier_limits[series]
    is_used = np.isfinite(squares) & ~is_outlier.any(axis=0)
    squares, e = np.where(is_used, squares, 0), np.where(is_used, e, 0)
    u = np.cbrt(np.minimum(squares, _MAX_RESIDUAL**2))
    low, span = state.ranges[series, 0].T
    root = rows.sqrt_weights * is_used
    p = root * (rows.points.values.astype(float) * rows.points.tick - low) / span
    moments = root * root, root * p, p * p, root * e, p * e, e * e
    return _sum_by_cell(job, rows, [is_used, u, u * u, squares, *moments, *is_outlier])


def _sum_scores(has_clusters: bool, job: _Job, state: _Series, rows: _Rows) -> Floats:
    """For each series, the rows of the HC3 meat, then Σz·e and Σz·√w for each cell."""
    design = rows.design
    factors = design.compute_variance_factors(design.compute_leverage())
    e = np.where(np.isnan(factors), 1, rows.e / factors)  # leverage 1 leaves no residual
    parts = [compute_meat(design, e, np.zeros(len(state.sigmas), np.int64), 1)]
    if has_clusters:
        parts += [_sum_by_cell(job, rows, design.z * v) for v in (rows.e, rows.sqrt_weights)]
    return np.concatenate(parts, axis=1)


def _select_clusters(job: _Job, sums: Floats, is_eligible: Array) -> tuple[Array, Floats]:
    """The input whose levels have correlated residuals, or 0, and its degrees of freedom.

    Such residuals have a slope along x in each level. For independent noise, whatever its variance
    in a level, the fraction of the level's sum of squares that the slope explains is beta.
    """
    inputs, dof, best_p = np.zeros(len(sums), np.intp), np.zeros(len(sums)), np.ones(len(sums))
    limit = _ALPHA / max(sum(keys is not None for keys in job.level_keys), 1)
    for index, cells in enumerate(job.cell_slices):
        if job.level_keys[index] is None:
            continue
        n, _, _, _, weight, p, pp, e, pe, ee = np.moveaxis(sums[:, cells, :_OUTLIERS], -1, 0)
        sxx, sxy, syy = pp - p * p / weight, pe - p * e / weight, ee - e * e / weight
        is_used = (n >= 3) & (sxx > 1e-9 * pp) & (syy > 0)
        sxx, count = np.where(is_used, sxx, 0), is_used.sum(axis=1)
        statistic = np.where(is_used, (n - 1) * sxy**2 / (sxx * syy), 0).sum(axis=1)
        scale = np.where(is_used, (n - 2) / (n + 1), 0).sum(axis=1) / count  # variance over 2·mean
        p_values = special.chdtrc(count / scale, statistic / scale)
        effective_count = sxx.sum(axis=1) ** 2 / (sxx**2).sum(axis=1)
        is_best = is_eligible & (p_values < np.minimum(best_p, limit))
        is_best &= (effective_count > MIN_CLUSTERS - 0.5) & (statistic > _MIN_DESIGN_EFFECT * count)
        inputs[is_best], dof[is_best] = index + 1, effective_count[is_best] - 1
        best_p[is_best] = p_values[is_best]
    return inputs, dof


def _select_variance_inputs(job: _Job, sums: Floats) -> Array:
    """The input on which each series' variance depends most significantly, or 0."""
    scores = [np.full(len(sums), -special.ndtri(_ALPHA / len(job.level_keys)))]
    for keys, cells in zip(job.level_keys, job.cell_slices, strict=True):
        n, u, uu, rr = np.moveaxis(sums[:, cells, :_WEIGHT], -1, 0)
        total = n.sum(axis=1, keepdims=True)
        mean = u.sum(axis=1, keepdims=True) / total
        variance, excess = uu.sum(axis=1) / total[:, 0] - mean[:, 0] ** 2, u - n * mean
        # The residuals of a small level are correlated, as they sum to 0.
        inflation = 1 if keys is None else 1 + 1 / np.maximum(n - 1, 1)
        statistic = np.nansum(excess**2 / n / inflation, axis=1) / variance
        dof = (n > 0).sum(axis=1) - 1
        # Wilson and Hilferty's normal score, as p-values would underflow and tie.
        score = (np.cbrt(statistic / dof) - 1 + 2 / (9 * dof)) / np.sqrt(2 / (9 * dof))
        if keys is None:  # a test for a trend has more power
            ranks = np.arange(_INTERVAL_COUNT)
            ranks = ranks - (n * ranks).sum(axis=1, keepdims=True) / total
            trend = (excess * ranks).sum(axis=1) / np.sqrt((n * ranks**2).sum(axis=1) * variance)
            score = np.fmax(score, np.abs(trend) - 0.25) - 0.2  # for two tails, and two tests
        logs = np.log(rr / n / (rr.sum(axis=1, keepdims=True) / total))
        is_large = np.nansum(n * logs**2 / total, axis=1) > _MIN_LOG_VARIANCE_SPREAD**2
        scores.append(np.where(is_large & np.isfinite(score), score, 0))
    return np.asarray(np.argmax(scores, axis=0))


def _fit_variances(
    job: _Job, state: _Series, dataset: Dataset, sums: Floats, is_eligible: Array
) -> Floats:
    """Fit one input's knots per pass, in `state.parameters`. Return the sums of the last pass."""
    parameters, previous = state.parameters, np.zeros(len(sums), np.intp)
    for pass_count in range(1, _MAX_PASSES + 1):
        selected = _select_variance_inputs(job, sums) * is_eligible
        # The last input is fitted again, now with any rows that were mistaken for outliers.
        inputs = np.where(selected > 0, selected, previous)
        is_first = parameters[:, stored.VARIANCE_INPUT] == 0
        parameters[is_first, stored.VARIANCE_INPUT] = inputs[is_first]
        knots = parameters[:, stored.KNOTS :].reshape(len(sums), -1, stored.KNOT_WIDTH)
        for index, (keys, cells) in enumerate(zip(job.level_keys, job.cell_slices, strict=True), 1):
            series = np.flatnonzero(inputs == index)
            if keys is None:
                low, span = state.ranges[series, index].T[..., None]
                keys = low + span * (np.arange(_INTERVAL_COUNT) + 0.5) / _INTERVAL_COUNT
            n, rr = sums[series, cells, _COUNT], sums[series, cells, _RR]
            logs = knots[series, cells, 2] + np.log(np.maximum(rr / n, 1e-12))
            # A small cell is shrunk towards the pooled variance, and widened for its uncertainty.
            logs = np.where(n > 0, (logs * n + _T_INFLATION) / (n + 1), 0)
            columns = np.broadcast_arrays(index * (n > 0), keys, logs)
            knots[series, cells] = np.stack(columns, axis=-1)
        parameters[:, stored.KNOTS :] = knots.reshape(len(sums), -1)
        # A series stops on its own evidence, so its result does not depend on the batch.
        previous, is_eligible = selected, selected > 0
        if pass_count == _MAX_PASSES or not selected.any():
            break
        new_sums = _sum_rows(_sum_cells, job, state, dataset)
        sums = np.where(is_eligible[:, None, None], new_sums, sums)
    return sums


def _bound_covariances(first: Floats, second: Floats) -> Floats:
    """A covariance that is at least as large as both, in every direction."""
    values, vectors = np.linalg.eigh(np.nan_to_num(second - first))
    return np.asarray(first + (vectors * np.maximum(values, 0)) @ vectors.T)


def _cluster_covariance(hc3: Floats, scores: Floats, level_terms: Floats, dof: float) -> Floats:
    """The covariance clustered by level, and at least `hc3`.

    The residuals of a level sum to 0, so they say nothing about the variance of its mean. Those
    directions get the largest design effect of the others.
    """
    clustered = scores.T @ scores * (dof + 1) / dof
    values, vectors = np.linalg.eigh(clustered)
    design_effect = values[-1] / (vectors[:, -1] @ hc3 @ vectors[:, -1])
    directions = np.nan_to_num(level_terms / np.linalg.norm(level_terms, axis=1, keepdims=True))
    projection = directions.T @ directions
    level_covariance = projection @ hc3 @ projection * design_effect
    return _bound_covariances(hc3, clustered + level_covariance)


def _write_factor(matrix: Floats, covariance: Floats) -> None:
    """The terms that only a merge can add keep their variance, or get that of the last term."""
    size, term_count = len(covariance), matrix.shape[1]
    stderr = np.maximum(np.linalg.norm(matrix[:term_count], axis=0), np.sqrt(covariance[-1, -1]))
    values, vectors = np.linalg.eigh(covariance)
    matrix[:] = np.eye(*matrix.shape) * stderr
    matrix[:size, :size] = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T


def _retain_outliers(fields: Floats, is_retained: Array) -> None:
    is_retained = is_retained & (np.arange(layout.MAX_OUTLIERS) < fields[layout.OUTLIER_COUNT])
    outliers = fields[layout.OUTLIER_POSITIONS : layout.CYCLE_FREQUENCIES].reshape(3, -1)
    outliers[:] = (outliers * is_retained)[:, np.argsort(~is_retained, kind="stable")]
    fields[layout.OUTLIER_COUNT] = is_retained.sum()
