"""Robust fits, as exact least-squares fits to the pseudo-observations of the robust kernel.

A pseudo-observation replaces y so that least squares reproduces the robust curve.
"""

from collections.abc import Sequence

import numpy as np

from polylsq._core.dataset import Array, Batch, Block, Dataset, Floats
from polylsq._core.model import Model
from polylsq._core.options import RowSelection
from polylsq._core.rows import EMPTY_ARRAY, as_floats, convert_block
from polylsq._core.threads import map_tasks
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression import records as layout
from polylsq._regression.accumulation import accumulate_dataset
from polylsq._regression.chebyshev import Quantity
from polylsq._regression.design_matrix import (
    DesignMatrix,
    build_design_matrix,
    get_orthonormal_terms,
    unflatten_cells,
)
from polylsq._regression.noise.estimation import apply_noise_model
from polylsq._regression.residuals import evaluate_blocks, fit_least_squares, mark_exact_fits
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells
lazy from polylsq._regression.monotonic import find_violations, fix_knots
lazy from polylsq._regression.monotonic_robust import compute_constrained_changes

# A robust fit counts rows beyond this many sigmas as outliers.
OUTLIER_LIMIT = layout.BISQUARE_THRESHOLD
NORMAL_QUARTILE = 0.6744897501960817  # the median absolute residual at a sigma of 1
_LOSSES = {"huber": layout.HUBER, "bisquare": layout.BISQUARE}


def fit_robustly(dataset: Dataset, model: Model, threads: int | None) -> tuple[Solution, Batch]:
    """Fit with `model.loss`. An automatic degree rises until the refit selects no higher one.

    The degree is then selected again from the pseudo-observations, jointly with a noise model.
    """
    dataset = dataset.materialize(model.unmergeable_option)
    direction, model = model.monotonic, model._replace(monotonic=None)
    equations = accumulate_dataset(dataset, model, threads)
    batch, model = equations.batch, model._replace(degree=min(model.degree, equations.degree))
    observations, classical_model = _PseudoObservations(dataset, batch, threads), model.classical
    statistics = np.full((equations.series_count, layout.STATISTICS_WIDTH), np.nan)

    def refit_series(degree: int, is_selected: Array) -> Array:
        """Return which of the selected series have enough rows for this degree."""
        fixed_model = classical_model._replace(degree=degree, has_auto_degree=False)
        initial_fit = Solution(equations, fixed_model, dataset.metadata.noise, threads=threads)
        has_enough_rows = initial_fit.row_counts >= 2 * initial_fit.term_counts
        is_fitted = is_selected & initial_fit.is_fitted & has_enough_rows
        updated = observations.update_y(initial_fit, is_fitted, _LOSSES[model.loss])
        statistics[is_fitted] = updated[is_fitted]
        return np.asarray(is_fitted)

    is_active = np.ones(equations.series_count, bool)
    for degree in range(
        len(model.through) if model.has_auto_degree else model.degree, model.degree + 1
    ):
        is_active = refit_series(degree, is_active)
        solution = observations.fit(classical_model)
        is_active &= solution.degree > degree
        if not is_active.any():
            break
    if model.has_auto_degree:
        previous_degrees = solution.degree
        apply_noise_model(solution, observations.get_dataset().with_batch(batch), classical_model)
        degrees, noise_model = solution.degree, solution.noise_model
        if (is_changed := degrees != previous_degrees).any():
            for degree in np.unique(degrees[is_changed]).tolist():
                refit_series(degree, is_changed & (degrees == degree))
            solution = observations.fit(classical_model)
            solution.apply_term_counts(noise_model)
    identity = np.eye(solution.terms.parameter_count)
    factors = statistics[:, layout.ERROR_FACTOR, None, None] * identity
    outlier_counts = np.nan_to_num(statistics[:, layout.OUTLIER_COUNT]).astype(np.int64)
    noise_model = solution.noise_model._replace(sandwich=factors)
    inputs = solution.equations, model, solution.noise, solution.refined_ssr, threads
    solution = Solution(*inputs, noise_model=noise_model, second_pass_counts=outlier_counts)
    if direction:
        solution = observations.refit_monotonic(solution, direction)
    return solution, batch


class _PseudoObservations:
    """The fitted rows, and a copy of y that is overwritten with pseudo-observations."""

    def __init__(self, dataset: Dataset, batch: Batch, threads: int | None) -> None:
        blocks, metadata, self.input_batch = dataset.blocks, dataset.metadata, dataset.batch
        self.blocks: Sequence[Block] = [convert_block(block, metadata) for block in blocks]
        # Missing-value codes are now NaN, and a pseudo-observation may equal a code.
        selection = RowSelection(x_range=metadata.selection.x_range)
        self.metadata = metadata._replace(selection=selection)
        self.batch, self.threads = batch, threads
        ys = (flatten_cells(as_floats(block.y[:]), block.y.shape) for block in self.blocks)
        self.y = np.concatenate([EMPTY_ARRAY, *ys])

    def get_dataset(self, y: Floats | None = None) -> Dataset:
        ys = unflatten_cells(self.y if y is None else y, self.blocks)
        blocks = tuple(block._replace(y=part) for block, part in zip(self.blocks, ys, strict=True))
        return Dataset(blocks, self.metadata, self.input_batch)

    def fit(self, model: Model, y: Floats | None = None) -> Solution:
        return fit_least_squares(self.get_dataset(y), model, self.threads)[0]

    def update_y(self, initial_fit: Solution, is_selected: Array, loss: int) -> Floats:
        """Replace y in the selected series, and return the kernel's statistics."""
        statistics, model = np.zeros((len(is_selected), layout.STATISTICS_WIDTH)), initial_fit.model
        if not is_selected.any():
            return statistics
        terms = get_orthonormal_terms(initial_fit)
        terms.records[~is_selected] = np.nan
        # With `through`, y is measured from a curve through those points that is independent of y.
        baseline = self.fit(model, np.where(np.isnan(self.y), np.nan, 0)) if model.through else None
        baseline_curves = baseline.curves if baseline else None
        design = build_design_matrix(self.blocks, self.metadata, self.batch, terms, baseline_curves)
        cells = slice(None) if design.cells is None else design.cells
        pseudo_y, kernel = np.empty(len(design.residuals)), kernels.compute_pseudo_observations
        inputs = (
            design.z,
            design.residuals,
            EMPTY_ARRAY if design.sqrt_weights is None else design.sqrt_weights,
        )
        sigma = float(initial_fit.noise.sigma or 1) if initial_fit.noise.is_known else 0.0
        has_levels = any(covariate.is_categorical for covariate in model.covariates)
        has_constant = initial_fit.terms.polynomial.has_free_constant

        def run_task(series: slice) -> None:
            bounds, out = design.bounds[series.start :], statistics[series]
            kernel(*inputs, bounds, pseudo_y, out, loss, sigma, has_constant, has_levels)

        map_tasks(run_task, design.split_tasks(), self.threads)
        self.y[cells] = pseudo_y + self._evaluate_cells(baseline)[cells] if baseline else pseudo_y
        if (statistics[:, layout.IS_EXACT] * statistics[:, layout.OUTLIER_COUNT]).any():
            self._fill_exact_fits(design, model, statistics)
        return statistics

    def refit_monotonic(self, solution: Solution, direction: str) -> Solution:
        """Return the constrained robust fit, with the degree and the errors of `solution`."""
        series = find_violations(solution, direction)
        series = series[~mark_exact_fits(solution.subset(series), None)]  # these have no scale
        if not len(series):
            return solution.constrain(direction)
        fit = solution.subset(series)
        terms = get_orthonormal_terms(fix_knots(solution))
        terms.records[~np.isin(np.arange(solution.series_count), series)] = np.nan
        design = build_design_matrix(self.blocks, self.metadata, self.batch, terms, solution.curves)
        design = design._replace(bounds=np.append(design.bounds[series], design.bounds[-1]))
        changes, residuals = compute_constrained_changes(fit, design, direction)
        cells = slice(None) if design.cells is None else design.cells
        self.y[cells] = self._evaluate_cells(solution)[cells] + changes
        model, noise_model, counts = (
            solution.model,
            solution.noise_model,
            solution.second_pass_counts,
        )
        if model.has_auto_degree:
            noise_model = noise_model.fix_term_counts(solution.term_counts)
        refit = self.fit(model.classical)
        inputs = refit.equations, model, refit.noise, refit.refined_ssr
        refit = Solution(*inputs, noise_model=noise_model, second_pass_counts=counts)
        sigmas = refit.unit_sigma[series]
        assert counts is not None
        limits = OUTLIER_LIMIT * design.broadcast_rows(sigmas)
        counts[series] = design.sum_by_series(np.abs(residuals) > limits)
        ratios = fit.unit_sigma / np.where(sigmas, sigmas, np.inf)
        noise_model.sandwich[series] *= ratios[:, None, None]  # keeps the covariance of `solution`
        refit.set_noise_model(model, noise_model)
        return refit.constrain(direction)

    def _fill_exact_fits(self, design: DesignMatrix, model: Model, statistics: Floats) -> None:
        """Where most rows lie exactly on one curve, replace the others (now NaN) by its values."""
        cells = np.arange(len(self.y)) if design.cells is None else design.cells
        missing_cells, inlier_fit = cells[np.isnan(self.y[cells])], self.fit(model)
        self.y[missing_cells] = np.nan_to_num(self._evaluate_cells(inlier_fit)[missing_cells])
        statistics[~inlier_fit.is_fitted, layout.ERROR_FACTOR] = np.nan

    def _evaluate_cells(self, solution: Solution) -> Floats:
        dataset = Dataset(self.blocks, self.metadata, self.batch)
        blocks = evaluate_blocks(solution.curves, dataset, Quantity.VALUE)
        return np.concatenate([flatten_cells(values, values.shape) for (values,) in blocks])
