"""Covariances that allow for heteroscedasticity (HC0 to HC3), autocorrelation (HAC) or outliers.

The bread of the sandwich estimator is I for orthonormal terms, so their covariance is its meat.
`design_matrix` defines the terms. Here e is the weighted residuals divided by sigma.
"""

import functools
import operator

import numpy as np

from polylsq._core.dataset import Array, Batch, Block, Dataset, Floats, Metadata, Points
from polylsq._core.model import Model
from polylsq._core.threads import limit_threads, map_tasks, split_range
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression.noise import layout
from polylsq._regression.chebyshev import Curves
from polylsq._regression.design_matrix import (
    DesignMatrix,
    build_design_matrix,
    get_orthonormal_terms,
)
from polylsq._regression.inference import create_offset_lines
from polylsq._regression.noise.model import locate_outliers
from polylsq._regression.solving import Solution

_CHUNK_CELLS = 2**16
_LEVERAGE_POWERS = {"hc0": 0, "hc1": 0, "hc2": 0.5, "hc3": 1}  # e is divided by (1 - h)**power


@np.errstate(all="ignore")  # a series that overflows gets NaN errors
def apply_sandwich(solution: Solution, dataset: Dataset, threads: int | None) -> None:
    """Set the covariance that `solution.model.errors` names. `dataset` has the fitted batch."""
    metadata, batch, model = dataset.metadata, dataset.batch, solution.model
    terms, curves, dof = get_orthonormal_terms(solution), solution.curves, solution.dof
    # Residuals are divided by sigma, as their squares may overflow.
    sigmas = np.where(solution.sigma > 0, solution.sigma, 1)
    lags: Array | None = None
    if model.errors == "hac":
        sort_lines = create_offset_lines(solution.equations)
        design = build_design_matrix(
            list(dataset.blocks), metadata, batch, terms, curves, sort_lines
        )
        e = design.weighted_residuals / design.broadcast_rows(sigmas)
        requested_lags = (
            _select_lags(design, e, solution.term_counts) if model.lags is None else model.lags
        )
        lags = np.clip(requested_lags, 0, np.maximum(solution.row_counts - 1, 0)).astype(np.int64)
        meat = compute_meat(design, e, lags, threads)
    else:
        unlabelled = batch._replace(labels=None)
        accumulate = functools.partial(
            _accumulate_block_meat, model, curves.subset(slice(0)), metadata, unlabelled, threads
        )
        per_series = np.arange(len(dof)), terms.records, curves.records, sigmas
        meat_sum = dataset.map_reduce(accumulate, operator.add, *per_series) if len(dof) else None
        term_count = solution.terms.parameter_count
        meat = np.zeros((len(dof), term_count, term_count)) if meat_sum is None else meat_sum
        if model.errors == "hc1":
            meat *= (solution.row_counts / np.maximum(dof, 1))[:, None, None]

    is_defined = (dof > 0) & np.isfinite(meat).all(axis=(1, 2))
    eigenvalues, eigenvectors = np.linalg.eigh(np.where(is_defined[:, None, None], meat, 0))
    scales = np.where(solution.unit_sigma > 0, sigmas / solution.unit_sigma, 0)
    roots = np.sqrt(np.maximum(eigenvalues, 0)) * np.where(is_defined, scales, np.nan)[:, None]
    factors = roots[..., None] * eigenvectors.swapaxes(1, 2)
    solution.second_pass_counts = lags
    solution.set_noise_model(model, solution.noise_model._replace(sandwich=factors))


def _select_lags(design: DesignMatrix, e: Floats, term_counts: Array) -> Floats:
    """Andrews's (1991) bandwidth for AR(1) noise, with rho corrected for the bias of fitting."""
    n = np.maximum(np.diff(design.bounds), 1)
    rho = np.nan_to_num(design.sum_lag_products(e) / design.sum_squares(e))
    rho = np.minimum(np.abs(rho + (term_counts * (1 + rho) + 2 * rho) / n), 1 - 1e-9)
    bandwidth = 1.1447 * np.cbrt(n * (2 * rho / (1 - rho**2)) ** 2)
    return np.asarray(np.minimum(np.floor(bandwidth), n // 4))


def compute_meat(design: DesignMatrix, e: Floats, lags: Array, threads: int | None) -> Floats:
    term_count, kernel = len(design.z), kernels.compute_sandwich_meat
    out = np.empty((len(lags), term_count * term_count))

    def run_task(series: slice) -> None:
        kernel(design.z, e, design.bounds[series.start :], lags[series], out[series])

    map_tasks(run_task, design.split_tasks(), threads)
    return out.reshape(-1, term_count, term_count)


def _accumulate_block_meat(
    model: Model,
    template: Curves,
    metadata: Metadata,
    batch: Batch,
    threads: int | None,
    series: Array,
    term_records: Floats,
    curve_records: Floats,
    sigmas: Floats,
    block: Block,
) -> Floats:
    """Rows are processed in chunks, so that memory use does not grow with the row count."""
    terms, curves = map(template.with_records, (term_records, curve_records))
    if block.y.ndim == 1:
        chunk_rows = max(_CHUNK_CELLS, 16 * len(series))
    else:
        chunk_rows = max(_CHUNK_CELLS // len(series), 32)

    @np.errstate(all="ignore")  # the error state is per thread
    def run_task(rows: slice) -> Floats:
        part = block.map_columns(operator.itemgetter(rows))
        part = part._replace(keys=None if block.keys is None else block.keys[rows])
        with limit_threads(1):
            design = build_design_matrix([part], metadata, batch, terms, curves)
        e = design.weighted_residuals / design.broadcast_rows(sigmas)
        if power := _LEVERAGE_POWERS[model.errors]:
            e /= design.compute_variance_factors(design.compute_leverage()) ** power
        return compute_meat(design, e, np.zeros(len(series), np.int64), 1)

    chunks = split_range(len(block.y), chunk_rows)
    sums = (
        sum(map_tasks(run_task, chunks[span], threads)) for span in split_range(len(chunks), 32)
    )
    return np.asarray(sum(sums))


def compute_outlier_effects(solution: Solution, parameters: Floats) -> Floats:
    """Each outlier's contribution to each term's projection: series by outliers by terms."""
    x = locate_outliers(parameters, solution.curves.anchor)
    at, group_indices = Points(x.ravel()), np.arange(len(x)).repeat(layout.MAX_OUTLIERS)
    terms = [
        term.evaluate(at, group_indices)
        for term in solution.variance_curves.remove_anchor().unstack()
    ]
    deviations, sqrt_weights = (
        parameters[:, start : start + layout.MAX_OUTLIERS, None]
        for start in (layout.OUTLIER_DEVIATIONS, layout.OUTLIER_SQRT_WEIGHTS)
    )
    is_present = np.arange(layout.MAX_OUTLIERS) < parameters[:, [layout.OUTLIER_COUNT]]
    effects = np.stack(terms, axis=-1).reshape(*x.shape, len(terms)) * sqrt_weights * deviations
    return np.where(is_present[..., None], effects, 0)


def add_outlier_rows(solution: Solution) -> None:
    """Write the last rows of the covariance factors: each outlier adds an error of its size."""
    noise_model = solution.noise_model
    series = np.flatnonzero(noise_model.outlier_counts)
    for span, chunk in solution.iterate_subset_chunks(series):
        rows = noise_model.indices[series[span]]
        effects = compute_outlier_effects(chunk, noise_model.parameters[rows])
        effects /= chunk.unit_sigma[:, None, None]
        noise_model.matrices[rows, -layout.MAX_OUTLIERS :] = effects
