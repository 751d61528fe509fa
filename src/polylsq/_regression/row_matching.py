"""Checks, one block at a time, that rows are the ones that a fit was given."""

import numpy as np

from polylsq._core.dataset import Dataset, Floats
from polylsq._core.errors import DataError
from polylsq._core.rows import as_floats, select_rows
from polylsq._core.transformed_rows import transform_dataset
from polylsq._core.validity import compute_relative_sigma, find_used_rows
from polylsq._regression.chebyshev import Quantity
from polylsq._regression.grouping import match_groups
from polylsq._regression.residuals import MIN_SIGMA, estimate_rounding_error, evaluate_blocks
from polylsq._regression.solving import Solution
from polylsq._regression.weight_rules import attach_weights
lazy from polylsq._regression.odr import build_pseudo_rows

_SSR_TOLERANCE = 1e-6  # relative
_CANCELLATION = 2.0**24  # the root of an SSR that cancelled has half of the digits of y
_MIN_DIGITS = 12  # a less accurate curve does not reproduce its SSR to that tolerance


@np.errstate(all="ignore")
def describe_row_mismatch(solution: Solution, dataset: Dataset) -> str | None:
    """How the row count or SSR of `dataset`, in the caller's units, differs from the fit's."""
    is_robust = solution.model.loss != "squared"  # its sigma is not a sum over the rows
    if solution.model.is_fractional:  # SSR is that of the fit without shrinkage
        model = solution.model.without_fractions
        solution = Solution(solution.equations, model, solution.noise, solution.refined_ssr)
    solution = solution if is_robust else solution.unconstrained
    totals = np.zeros((3, solution.series_count))
    for shard, series in enumerate(dataset.shards or [np.arange(solution.series_count)]):
        subset = solution.subset(series) if dataset.shards else solution
        for block in dataset.iterate_shard(shard):
            rows = Dataset((block,), dataset.metadata, dataset.batch)
            totals[:, series] += _sum_rows(subset, rows)
    counts, squares, rounding_squares = totals
    if (differs := (counts != solution.row_counts) & solution.is_fitted).any():
        first = int(differs.argmax())
        return f"{int(counts[first]):,} rows are usable, but it used {solution.row_counts[first]:,}"
    expected = np.sqrt(solution.dof) * np.nan_to_num(solution.sigma) / _get_scales(solution)
    rounding = np.sqrt(rounding_squares) * np.where(solution.is_ssr_inaccurate, _CANCELLATION, 1)
    tolerance = _SSR_TOLERANCE * expected + rounding
    is_accurate = solution.is_fitted & (solution.digits >= _MIN_DIGITS)
    if not is_robust and (is_accurate & (np.abs(np.sqrt(squares) - expected) > tolerance)).any():
        return "they give another residual sum of squares"
    return None


def _get_scales(solution: Solution) -> Floats:
    """The unit of each series' weighted residuals, in which their squares cannot overflow."""
    return np.where(solution.sigma > MIN_SIGMA, solution.sigma, 1)


def _sum_rows(solution: Solution, rows: Dataset) -> Floats:
    """Per series: the row count, and the sums of squared weighted residuals and rounding errors."""
    rows = attach_weights(solution, transform_dataset(rows, solution.model))
    (block,) = rows.blocks
    if (noise := solution.noise).is_per_row and block.w is None:
        raise DataError(f"the fit had {noise}, so its rows need {noise.option_name} again")
    if solution.model.has_x_errors:
        if block.sigma_x is None:
            raise DataError("the fit had a sigma_x per point, so its rows need sigma_x again")
        rows = build_pseudo_rows(solution, rows)
        (block,) = rows.blocks
    noise, rounding = rows.metadata.noise, estimate_rounding_error(solution, block, is_rms=True)
    (residuals,) = next(evaluate_blocks(solution.curves, rows, Quantity.RESIDUAL))
    if rows.batch.keys is not None and block.keys is not None:
        series = match_groups(rows.batch.keys, block.keys, None).get_group_indices()
    else:
        series = np.arange(solution.series_count).reshape(residuals.shape[1:])
    selected, _ = select_rows(block, slice(None), rows.metadata)
    # Transposed, so that a column that the series share broadcasts along the rows.
    x, y, w = (
        None if column is None else np.broadcast_to(as_floats(column[:]).T, residuals.T.shape).T
        for column in (selected.x, selected.y, selected.w)
    )
    is_used = find_used_rows(noise, x, y, w, residuals) & (series >= 0)
    series = np.broadcast_to(series, residuals.shape)[is_used]
    sigmas = _get_scales(solution)[series]
    if noise.is_weighted:
        sigmas = sigmas * compute_relative_sigma(noise, np.asarray(x if w is None else w)[is_used])
    terms = None, (residuals[is_used] / sigmas) ** 2, (rounding[series] / sigmas) ** 2
    return np.array([np.bincount(series, term, solution.series_count) for term in terms])
