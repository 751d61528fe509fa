"""The monotonic M-estimate, by iteratively reweighted least squares under the constraints.

Unless sigma is known, the scale is re-estimated at each step, but never falls below the sigma of
the unconstrained fit, which is the unit of shifts and residuals. Huber's loss is convex, so its fit
is found first, and is the start for the bisquare loss.
"""

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._kernels import monotonic as kernels
from polylsq._kernels.regression.records import BISQUARE_THRESHOLD, HUBER_THRESHOLD
from polylsq._regression.covariance import compute_meat
from polylsq._regression.design_matrix import DesignMatrix
from polylsq._regression.monotonic import Constraints, build_constraints, fix_knots, solve_shifts
from polylsq._regression.reweighting import compute_bisquare_weights
from polylsq._regression.robust import NORMAL_QUARTILE
from polylsq._regression.solving import Solution

_MAX_RESCALING_STEPS, _MAX_STEPS = 200, 500  # a changing scale can make the iteration cycle
_TOLERANCE = 1e-10  # of a step, relative to the shifts plus one standard error
_MIN_EIGENVALUE = 1e-8  # damps the terms that only rejected rows determine


def compute_constrained_changes(
    solution: Solution, design: DesignMatrix, direction: str
) -> tuple[Floats, Floats]:
    """Return pseudo-observations minus the curves of `solution`, and the weighted residuals.

    The pseudo-observations are the constrained curve plus a multiple of ψ(residual), so that their
    constrained least-squares fit is that curve. The multiple makes its sigma the robust scale.
    """
    sigmas, fit, loss = solution.unit_sigma, fix_knots(solution), solution.model.loss
    constraints = build_constraints(fit, direction)
    units = np.ldexp(sigmas, -solution.residual_exponent.astype(np.int32))
    constraints.slopes[..., :-1] *= units[:, None, None, None]
    row_sigmas = design.broadcast_rows(sigmas)
    residuals = design.weighted_residuals / row_sigmas
    shifts = np.nan_to_num(solve_shifts(fit, constraints))
    for stage in dict.fromkeys(("huber", loss)):
        scales = _run_irls(fit, constraints, design, residuals, stage, shifts)
    changes = design.combine_terms(shifts.T)
    residuals -= changes
    psi = residuals * _compute_weights(loss, residuals / design.broadcast_rows(scales))
    squares = design.sum_squares(psi)
    multiples = np.sqrt(solution.dof / np.where(squares, squares, np.inf))
    multiples *= np.maximum(_estimate_scales(design, residuals), solution.sigma / sigmas)
    changes = (changes + design.broadcast_rows(multiples) * psi) * row_sigmas
    sqrt_weights = 1 if design.sqrt_weights is None else design.sqrt_weights
    return changes / sqrt_weights, residuals * row_sigmas


def _estimate_scales(design: DesignMatrix, residuals: Floats) -> Floats:
    medians = np.empty(len(design.bounds) - 1)
    kernels.compute_medians(residuals, design.bounds, medians)
    return medians / NORMAL_QUARTILE


def _compute_weights(loss: str, residuals: Floats) -> Floats:
    if loss == "huber":
        return np.asarray(HUBER_THRESHOLD / np.maximum(np.abs(residuals), HUBER_THRESHOLD))
    return compute_bisquare_weights(np.minimum(np.abs(residuals) / BISQUARE_THRESHOLD, 1))


def _run_irls(
    solution: Solution, constraints: Constraints, design: DesignMatrix, start_residuals: Floats,
    loss: str, shifts: Floats,
) -> Floats:  # fmt: skip
    """Iterate `shifts` to convergence, and return the scales.

    Each step is solved in terms that are orthonormal for its weights.
    """
    scales = np.ones(len(shifts))
    series, lags = np.arange(len(shifts)), np.zeros(len(shifts), np.int64)
    for step in range(_MAX_STEPS):
        residuals = start_residuals - design.combine_terms(shifts.T)
        if step < _MAX_RESCALING_STEPS and not solution.noise.is_known:
            scales[series] = np.maximum(_estimate_scales(design, residuals)[series], 1)
        weights = _compute_weights(loss, residuals / design.broadcast_rows(scales))
        values, vectors = np.linalg.eigh(compute_meat(design, np.sqrt(weights), lags, None)[series])
        bases = vectors / np.sqrt(np.maximum(values, _MIN_EIGENVALUE))[:, None]
        gradients = design.project_values(weights * residuals).T[series]
        targets = shifts[series] + np.matvec(bases, np.vecmat(gradients, bases))
        slopes = constraints.slopes[series]
        slopes[..., -1] += np.einsum("sikj,sj->sik", slopes[..., :-1], targets)
        slopes[..., :-1] = slopes[..., :-1] @ bases[:, None]
        weighted = Constraints(slopes, constraints.limits[series])
        updated = targets + np.matvec(bases, solve_shifts(solution.subset(series), weighted))
        steps = np.linalg.norm(updated - shifts[series], axis=1)
        shifts[series] = np.nan_to_num(updated)  # the final fit reports an infeasible series
        if not len(series := series[steps > _TOLERANCE * (1 + np.linalg.norm(updated, axis=1))]):
            break
    return scales
