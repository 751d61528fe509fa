"""Fits with weights="auto": alternates weighted fits with estimates of the variance function."""

import numpy as np

from polylsq._core.dataset import Array, Batch, Dataset
from polylsq._core.model import MAX_TERMS, Model
from polylsq._core.options import EQUAL_NOISE
from polylsq._core.rows import as_floats, get_kernel_columns
from polylsq._regression.design_matrix import build_design_matrix, get_orthonormal_terms
from polylsq._regression.noise.auto_weights import KNEE, MIN_DOF, POWER, AutoWeights
from polylsq._regression.noise.variance_posterior import estimate_posterior
from polylsq._regression.residuals import mark_exact_fits
from polylsq._regression.sharded_fit import Estimator
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells
from polylsq._regression.weight_rules import attach_function_weights

# The posterior depends on the weights only through the degree and the knots that they select.
_MAX_REFITS = 4
_TOLERANCE = 0.01  # of the log knee and the power


def fit_auto_weights(
    dataset: Dataset, model: Model, threads: int | None, estimator: Estimator
) -> tuple[Solution, Batch]:
    """`dataset` must not be distributed."""
    dataset, free_model = (
        dataset.materialize(model.unmergeable_option),
        model._replace(monotonic=None),
    )
    unweighted = Dataset(
        dataset.blocks, dataset.metadata._replace(noise=EQUAL_NOISE), dataset.batch
    )
    solution, batch = estimator(unweighted, free_model, threads)
    # Decided once: a weighted RMS, which blanks dominate, may be below even float64's limit.
    is_exact = mark_exact_fits(solution, next(iter(dataset.blocks), None))
    function = _estimate_weights(solution, unweighted.with_batch(batch), is_exact).function
    for refit_count in range(1, _MAX_REFITS + 1):
        weighted = attach_function_weights(function, dataset.with_batch(batch))
        solution, _ = estimator(weighted.with_batch(dataset.batch), free_model, threads)
        estimate = _estimate_weights(solution, weighted, is_exact)
        is_close = np.isclose(estimate.function[:, KNEE], function[:, KNEE], _TOLERANCE, 0)
        is_close &= np.isclose(estimate.function[:, POWER], function[:, POWER], 0, _TOLERANCE)
        if is_close.all() or refit_count == _MAX_REFITS:
            break
        function = np.where(is_close[:, None], function, estimate.function)
    function[solution.dof < MIN_DOF] = np.nan
    factors = np.tile(np.eye(solution.terms.parameter_count), (len(function), 1, 1))
    size = estimate.factors.shape[1]
    factors[:, :size, :size] = estimate.factors
    solution.set_auto_weights(AutoWeights(function, estimate.components, factors))
    return solution.constrain(model.monotonic), batch


@np.errstate(invalid="ignore")  # of series that failed
def _estimate_weights(solution: Solution, dataset: Dataset, is_exact: Array) -> AutoWeights:
    if (term_count := int(solution.term_counts.max(initial=1))) > MAX_TERMS:
        raise ValueError(
            f"weights='auto' is limited to {MAX_TERMS} parameters, and this model has "
            f"{term_count:,}; use fewer knots, or give a weight per point"
        )
    blocks, metadata = list(dataset.blocks), dataset.metadata
    if not (blocks and solution.is_fitted.any()):
        return AutoWeights.create_constant(solution.series_count, term_count)
    terms = get_orthonormal_terms(solution).truncate_stack(term_count)
    design = build_design_matrix(blocks, metadata, dataset.batch, terms, solution.curves)
    columns = (get_kernel_columns(block, slice(None), metadata) for block in blocks)
    x = np.concatenate([flatten_cells(as_floats(x), y.shape) for x, y, _ in columns])
    x = x if design.cells is None else x[design.cells]
    sigma = np.where(is_exact, 0, solution.sigma)
    return estimate_posterior(design, x, sigma, solution.term_counts, solution.dof)
