"""Weighted orthogonal distance regression, as an exact least-squares fit to pseudo-rows.

It minimises Σ ((y - p(X))/sy)² + ((x - X)/sx)² over the curve p and each true X. At the minimum, p
is the weighted fit to the pseudo-rows (X, y + p'(X)·(X - x)), whose variances are sy² + p'(X)²·sx².
That fit's SSR is the chi-square, and its covariance is the Gauss-Newton one. So the kernel has only
to find X and p'(X). `design_matrix` defines cells.
"""

import numpy as np

from polylsq._core.dataset import Array, Batch, Block, Dataset, Floats, Metadata
from polylsq._core.model import Model
from polylsq._core.options import EQUAL_NOISE, NoiseSpec, RowSelection
from polylsq._core.rows import MISSING_INTEGER, as_floats, concatenate_blocks, select_rows
from polylsq._core.threads import map_tasks
from polylsq._kernels import odr as kernels
from polylsq._kernels.regression.records import DROPPED
from polylsq._regression.accumulation import accumulate_dataset
from polylsq._regression.chebyshev import Curves, create_lines
from polylsq._regression.design_matrix import (
    build_design_matrix,
    get_orthonormal_terms,
    unflatten_cells,
)
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.residuals import refine_inaccurate_ssr
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells
lazy from polylsq._regression.noise.estimation import apply_noise_model

_MAX_FLOAT_TICKS = 2.0**32  # float64 resolves a millionth of a smaller integer x


def fit_orthogonally(dataset: Dataset, model: Model, threads: int | None) -> tuple[Solution, Batch]:
    """Fit rows that have `sigma_x`, starting from the ordinary fit. They are held in memory."""
    dataset = dataset.materialize(model.unmergeable_option)
    observed = accumulate_dataset(dataset, model, threads)
    ordinary = model._replace(has_x_errors=False)
    if model.origin is None:
        ordinary = ordinary._replace(origin=observed.find_lowest_x())
    rows = _PseudoRows(dataset, observed.batch, threads)
    if model.has_auto_degree:
        refit = _fit_automatic_degree(rows, observed, ordinary)
    else:
        rows.minimize(observed, ordinary, np.ones(observed.series_count, bool))
        refit = rows.fit(ordinary)
    # Rows outside `x_range` are missing among the pseudo-rows, but do not count as dropped.
    refit.equations.records[:, DROPPED] = observed.records[:, DROPPED]
    solution = Solution(
        refit.equations, model, refit.noise, refit.refined_ssr, threads,
        noise_model=refit.noise_model, second_pass_counts=rows.iteration_counts,
        observed_equations=observed.truncate(0),
    )  # fmt: skip
    return solution, observed.batch


def _fit_automatic_degree(rows: _PseudoRows, observed: NormalEquations, model: Model) -> Solution:
    """Raise each degree until its pseudo-rows select no higher one, as a robust fit does."""
    lowest, is_active = len(model.through), np.ones(observed.series_count, bool)
    degrees = np.full(observed.series_count, lowest)
    for degree in range(lowest, model.degree + 1):
        is_active = rows.minimize(observed, model._replace(degree=degree), is_active)
        has_converged = rows.iteration_counts != kernels.NOT_CONVERGED
        degrees[is_active] = degree
        solution = rows.fit(model)
        is_active &= (solution.degree > degree) | ~has_converged
        if not is_active.any():
            break
    apply_noise_model(solution, rows.get_dataset().with_batch(observed.batch), model)
    is_lower = solution.is_fitted & (solution.degree < degrees)
    for degree in np.unique(solution.degree[is_lower]).tolist():
        is_selected = is_lower & (solution.degree == degree)
        degrees[rows.minimize(observed, model._replace(degree=degree), is_selected)] = degree
    term_counts = solution.terms.univariate.count_parameters(degrees) * solution.is_fitted
    refit = rows.fit(model) if is_lower.any() else solution
    refit.apply_term_counts(solution.noise_model.fix_term_counts(term_counts))
    refine_inaccurate_ssr(refit, rows.get_dataset().with_batch(observed.batch), rows.threads)
    return refit


def build_pseudo_rows(solution: Solution, dataset: Dataset) -> Dataset:
    """The rows as the fit weighted them, block by block. `dataset` must be in memory.

    Each w is the effective sigma, divided by the fit's `sigma` if that is one number.
    """
    blocks: list[Block] = []
    for block in dataset.blocks:
        rows = _PseudoRows(dataset.with_blocks((block,)), dataset.batch, None)
        rows.project(solution.curves)
        blocks += rows.get_dataset().blocks
    return Dataset(tuple(blocks), _describe_pseudo_rows(dataset.metadata), dataset.batch)


def _describe_pseudo_rows(metadata: Metadata) -> Metadata:
    return metadata._replace(noise=NoiseSpec("sigmas"), selection=RowSelection(), sigma_x=None)


class _PseudoRows:
    """The observed rows, and each cell's shift in x and slope, as the kernel writes them."""

    def __init__(self, dataset: Dataset, batch: Batch, threads: int | None) -> None:
        """`batch` has the fitted groups."""
        metadata, block = dataset.metadata, concatenate_blocks(dataset)
        self.block = select_rows(block, slice(None), metadata)[0]._replace(keys=block.keys)
        self.noise, self.input_batch, self.batch = metadata.noise, dataset.batch, batch
        self.metadata = _describe_pseudo_rows(metadata)
        self.threads, shape = threads, block.y.shape
        sigma_y = np.full(len(block.y), self.noise.sigma) if block.w is None else block.w[:]
        sigma_x = np.zeros(len(block.y)) if block.sigma_x is None else block.sigma_x[:]
        self.sigma_x, self.sigma_y, self.y = (
            np.ascontiguousarray(flatten_cells(as_floats(column), shape))
            for column in (sigma_x, sigma_y, self.block.y[:])
        )
        self.projections = np.zeros((2, len(self.y)))
        self.iteration_counts = np.zeros(np.prod(batch.shape, dtype=int), np.int64)

    def minimize(self, observed: NormalEquations, model: Model, is_selected: Array) -> Array:
        """Fit the selected series at `model.degree`. Return those that have an ordinary fit."""
        model = model._replace(has_auto_degree=False)
        initial_fit = Solution(observed, model, self.noise, threads=self.threads)
        is_selected = is_selected & initial_fit.is_fitted
        if is_selected.any():
            curves = initial_fit.curves
            curves.records[~is_selected] = np.nan
            terms = _get_coefficients(get_orthonormal_terms(initial_fit)) * (self.noise.sigma or 1)
            self.iteration_counts[is_selected] = self.project(curves, terms)[is_selected]
        return np.asarray(is_selected)

    @np.errstate(all="ignore")
    def project(self, curves: Curves, terms: Floats | None = None) -> Array:
        """Update the series whose curves are not NaN, and return the iteration counts."""
        lines = create_lines(curves.anchor, curves.centre, 0.0, curves.scale)
        block, metadata = self.block._replace(w=None), Metadata(EQUAL_NOISE)
        design = build_design_matrix([block], metadata, self.batch, lines, curves)
        cells = slice(None) if design.cells is None else design.cells
        sigma_u = self.sigma_x[cells] * design.broadcast_rows(curves.scale)
        inputs = design.z[0], design.residuals, sigma_u, self.sigma_y[cells]
        table = _get_coefficients(curves)
        table = table if terms is None else np.hstack([table, terms])
        out, counts = np.empty((2, len(sigma_u))), np.empty(len(table), np.int64)
        sizes = curves.size, table.shape[1] // curves.size - 1

        def run_task(series: slice) -> None:
            bounds = design.bounds[series.start :]
            kernels.minimize_distances(*inputs, bounds, table[series], out, counts[series], *sizes)

        map_tasks(run_task, design.split_tasks(), self.threads)
        if (is_failed := counts == kernels.NOT_CONVERGED).any():
            out[:, is_failed.repeat(np.diff(design.bounds))] = 0
        self.projections[:, cells] = out
        return counts

    @np.errstate(all="ignore")
    def get_dataset(self) -> Dataset:
        block, (shifts, slopes) = self.block, self.projections
        x = flatten_cells(block.x[:], block.y.shape)
        is_shifted = shifts != 0  # an unused row may have any sigma
        distances = np.where(is_shifted, shifts * self.sigma_x, 0)
        x, tick, distances = _shift_x(x, block.tick, distances)
        y = np.where(
            is_shifted, self.y + slopes * self.sigma_y * (distances / self.sigma_x), self.y
        )
        sigma = np.sqrt(1 + slopes * slopes) * (self.sigma_y / (self.noise.sigma or 1))
        columns = (unflatten_cells(cells, [block])[0] for cells in (x, y, sigma))
        pseudo_rows = Block(*columns, tick=tick, keys=block.keys)  # type: ignore[misc, arg-type]
        return Dataset((pseudo_rows,), self.metadata, self.input_batch)

    def fit(self, model: Model) -> Solution:
        dataset = self.get_dataset()
        equations = accumulate_dataset(dataset, model, self.threads)
        solution = Solution(equations, model, self.noise, threads=self.threads)
        if solution.has_flagged_series:
            refine_inaccurate_ssr(solution, dataset.with_batch(self.batch), self.threads)
        return solution


def _get_coefficients(curves: Curves) -> Floats:
    exponents = np.nan_to_num(curves.exponent).astype(np.int32)
    return np.asarray(np.ldexp(curves.coefficients, exponents[:, None]))


def _shift_x(x: Array, tick: float, distances: Floats) -> tuple[Array, float, Floats]:
    """Return x + distances, its tick, and the distances as they were rounded.

    Large integers, such as times, stay integers, with the finest tick that int64 allows.
    """
    floats, ticks = as_floats(x), distances / tick
    if x.dtype.kind == "i":
        magnitude = np.fmax.reduce(np.abs(floats) + np.abs(ticks), initial=0)
        if _MAX_FLOAT_TICKS < magnitude < 2.0**63:
            factor = 2 ** max(62 - int(np.frexp(magnitude)[1]), 0)
            steps = np.rint(ticks * factor)
            shifted = np.where(x == MISSING_INTEGER, x, x * factor + steps.astype(np.int64))
            return shifted, tick / factor, steps * (tick / factor)
    shifted = floats + ticks
    return shifted, tick, (shifted - floats) * tick
