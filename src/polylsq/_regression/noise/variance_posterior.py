"""The posterior distribution of a variance function, on a grid of knees and powers.

With flat priors on the coefficients and on log sigma, a candidate's likelihood is the restricted
one (Harville, 1974): det(V)^-1/2 · det(G)^-1/2 · SSR^(-dof/2), for row variances V and the Gram
matrix G of the terms. A few standards leave many candidates plausible, so the errors average over
all of them. The weights come from the posterior mean of the log knee and of the power.

A cell sums the rows of a series that have nearly the same |x|. Here x is relative to its maximum.
"""

from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.threads import map_tasks, split_range
from polylsq._regression.design_matrix import DesignMatrix
from polylsq._regression.noise.auto_weights import POWERS, AutoWeights, evaluate_power_laws

# The weights favour p = 2, which is proportional noise. The errors favour a steeper function, as
# that prior would leave them too small at the highest standard. The errors' prior, that of the
# knee and the inflation were tuned for 95% coverage on synthetic standards.
_WEIGHT_POWER_PRIORS = np.array([0.12, 0.1, 0.65, 0.08, 0.03, 0.02])
_ERROR_POWER_PRIORS = np.array([0.035, 0.05, 0.21, 0.13, 0.565, 0.01])
_KNEE_LOG_PRIORS = 0, 2, 0  # at the lowest nonzero |x|, at the highest, and at the highest knee
_INFLATION = 1.8  # variances are multiplied by 1 + _INFLATION/dof
_KNEE_COUNT = 20
_MAX_LOG_KNEE = 3.0  # the variance is then nearly constant
_LOG_KNEE_MARGIN = 5.0  # how far the knee may lie below the lowest nonzero |x|
_MIN_LOG_X = -16.0
_MAX_LOG_RATIO = 36.0  # between the variances at the highest |x| and at 0
_CELLS_PER_LOG_UNIT = 64
_MAX_REFINEMENTS = 4
_LOG_DENSITY_MARGIN = 12.0  # the grid contracts to the knees within this of the mode
_MIN_SSR_FRACTION = 1e-13  # a smaller SSR is the rounding error of its subtraction
_TASK_VALUES = 2**19


class _Cells(NamedTuple):
    """Arrays of shape (series, cells, ...), padded with zeros."""

    row_counts: Floats
    x: Floats
    products: Floats  # the unweighted sums of the products of the terms and the residual


class _Candidates(NamedTuple):
    """Arrays of shape (series, powers, knees, ...)."""

    log_densities: Floats
    variances: Floats  # at x = 0
    inverses: Floats  # of G
    shifts: Floats  # from the fitted coefficients of the terms


def estimate_posterior(
    design: DesignMatrix, x: Floats, sigma: Floats, term_counts: Array, dof: Floats
) -> AutoWeights:
    """`x` has an item for each row of `design`. A series without residuals gets equal weights."""
    series_count, size = len(sigma), len(design.z)
    result = AutoWeights.create_constant(series_count, size)
    row_series = np.arange(series_count).repeat(np.diff(design.bounds))
    x_scales = np.zeros(series_count)
    np.maximum.at(x_scales, row_series, np.abs(x))
    is_noisy = (sigma > 0) & (dof > 0) & (x_scales > 0)
    max_cells = min(np.diff(design.bounds).max(initial=1), 2 - _MIN_LOG_X * _CELLS_PER_LOG_UNIT)
    candidate_count, product_count = _KNEE_COUNT * len(POWERS), (size + 1) ** 2
    series_values = candidate_count * (max_cells + product_count) + max_cells * product_count
    noisy_series = np.flatnonzero(is_noisy)

    def run_task(span: slice) -> None:
        series = noisy_series[span]
        rows = np.arange(design.bounds[series[0]], design.bounds[series[-1] + 1])
        rows = rows[is_noisy[row_series[rows]]]
        indices = row_series[rows]
        sqrt_weights = 1 if design.sqrt_weights is None else design.sqrt_weights[rows]
        is_term = np.arange(size)[:, None] < term_counts[indices]
        terms = np.where(is_term, design.z[:, rows] / sqrt_weights, 0)
        columns = [*terms, design.residuals[rows] / sigma[indices]]
        relative_x = np.abs(x[rows]) / x_scales[indices]
        with np.errstate(all="ignore"):
            cells = _sum_cells(np.searchsorted(series, indices), relative_x, columns)
            cell_dof = dof[series] - (np.diff(design.bounds)[series] - cells.row_counts.sum(axis=1))
            part = _summarize_posterior(
                cells, term_counts[series], cell_dof.clip(1), x_scales[series]
            )
        for table, values in zip(result, part, strict=True):
            table[series] = values

    task_series = max(int(_TASK_VALUES // series_values), 1)
    map_tasks(run_task, split_range(len(noisy_series), task_series) if is_noisy.any() else [], None)
    return result


def _sum_cells(series: Array, x: Floats, columns: list[Floats]) -> _Cells:
    bins = np.round(-np.log(x).clip(2 * _MIN_LOG_X) * _CELLS_PER_LOG_UNIT).astype(np.int64)
    keys, row_cells = np.unique(series << 32 | bins, return_inverse=True)
    cell_series = keys >> 32
    ranks = np.arange(len(keys)) - np.searchsorted(cell_series, cell_series)
    shape = cell_series[-1] + 1, ranks.max() + 1
    indices = np.ravel_multi_index((cell_series, ranks), shape)[row_cells]

    def sum_rows(values: Floats | None) -> Floats:
        return np.bincount(indices, values, shape[0] * shape[1]).reshape(shape).astype(float)

    products = np.empty((*shape, len(columns), len(columns)))
    for i, j in zip(*np.triu_indices(len(columns)), strict=True):
        products[..., i, j] = products[..., j, i] = sum_rows(columns[i] * columns[j])
    row_counts = sum_rows(None)
    counts = np.maximum(row_counts, 1)
    cell_x = sum_rows(x) / counts
    # Equal blanks are rounded or censored readings. They count as one, or they would imply s0 = 0.
    square_sums = products[..., -1, -1]
    within_ssr = square_sums - sum_rows(columns[-1]) ** 2 / counts
    divisors = np.where((cell_x == 0) & (within_ssr <= 1e-12 * square_sums), counts, 1)
    return _Cells(row_counts / divisors, cell_x, products / divisors[..., None, None])


def _score_candidates(
    cells: _Cells, log_knees: Floats, term_counts: Array, dof: Floats
) -> _Candidates:
    """Refit each series under each candidate. `log_knees` has a row for each series."""
    series_count, cell_count, size = *cells.x.shape, cells.products.shape[-1] - 1
    positions = cells.x[:, None, None] * np.exp(-log_knees)[:, None, :, None]
    variances = evaluate_power_laws(POWERS, np.arange(len(POWERS))[:, None, None], positions)
    weights = (1 / variances).reshape(series_count, -1, cell_count)
    sums = weights @ cells.products.reshape(series_count, cell_count, -1)
    sums = sums.reshape(*variances.shape[:3], size + 1, size + 1)
    gram, projections, total = sums[..., :-1, :-1], sums[..., :-1, -1], sums[..., -1, -1]
    diagonal = np.einsum("...ii->...i", gram)
    diagonal *= 1 + _MIN_SSR_FRACTION  # no matrix is then singular
    diagonal += (np.arange(size) >= term_counts[:, None])[:, None, None]
    inverses = np.linalg.inv(gram)
    shifts = np.einsum("...ij,...j->...i", inverses, projections)
    ssr = total - np.einsum("...i,...i", shifts, projections)
    dof = dof[:, None, None]
    deviances = np.einsum("spkc,sc->spk", np.log(variances), cells.row_counts)
    deviances += np.linalg.slogdet(gram)[1] + dof * np.log(ssr)
    is_valid = (ssr > 10 * _MIN_SSR_FRACTION * total) & np.isfinite(deviances)
    is_valid &= -POWERS[:, None] * log_knees[:, None] <= _MAX_LOG_RATIO
    return _Candidates(
        np.where(is_valid, -deviances / 2, -np.inf),
        np.where(is_valid, ssr / dof, 0),
        inverses,
        shifts,
    )


def _search_knees(cells: _Cells, term_counts: Array, dof: Floats) -> tuple[Floats, _Candidates]:
    """Return a grid of log knees that resolves each posterior, and its scores with their prior."""
    lowest_x = np.log(np.min(cells.x, axis=1, where=cells.x > 0, initial=1)).clip(_MIN_LOG_X)
    low, high = lowest_x - _LOG_KNEE_MARGIN, np.full(len(dof), _MAX_LOG_KNEE)
    for _ in range(_MAX_REFINEMENTS):
        step = (high - low) / _KNEE_COUNT
        log_knees = low[:, None] + step[:, None] * (np.arange(_KNEE_COUNT) + 0.5)
        candidates = _score_candidates(cells, log_knees, term_counts, dof)
        fractions = np.where(
            log_knees < 0, log_knees / np.maximum(-lowest_x, 1)[:, None], log_knees / _MAX_LOG_KNEE
        )
        log_densities = candidates.log_densities
        log_densities += np.interp(fractions, (-1, 0, 1), _KNEE_LOG_PRIORS)[:, None]
        log_densities -= log_densities.max(axis=(1, 2), keepdims=True)
        is_plausible = (log_densities > -_LOG_DENSITY_MARGIN).any(axis=1)
        is_coarse = is_plausible.any(axis=1) & (is_plausible.sum(axis=1) < _KNEE_COUNT // 3)
        if not is_coarse.any():
            break
        first = np.min(log_knees, axis=1, where=is_plausible, initial=np.inf) - step
        last = np.max(log_knees, axis=1, where=is_plausible, initial=-np.inf) + step
        low = np.where(is_coarse, np.maximum(low, first), low)
        high = np.where(is_coarse, np.minimum(high, last), high)
    return log_knees, candidates


def _summarize_posterior(
    cells: _Cells, term_counts: Array, dof: Floats, x_scales: Floats
) -> AutoWeights:
    log_knees, (log_densities, variances, inverses, shifts) = _search_knees(cells, term_counts, dof)

    def compute_masses(power_priors: Floats) -> Floats:
        masses = np.exp(log_densities) * power_priors[:, None]
        return np.asarray(masses / masses.sum(axis=(1, 2), keepdims=True))

    masses = compute_masses(_WEIGHT_POWER_PRIORS)
    knees = np.exp(np.einsum("spk,sk->s", masses, log_knees)) * x_scales
    function = np.column_stack([np.ones(len(dof)), knees, masses.sum(axis=2) @ POWERS])

    # The candidates of one power add up to a single function.
    masses = compute_masses(_ERROR_POWER_PRIORS)
    variances *= masses * (1 + _INFLATION / dof)[:, None, None]
    scales = variances.sum(axis=2)
    slopes = (variances * np.exp(-POWERS[:, None] * log_knees[:, None])).sum(axis=2)
    knees = np.where(scales > 0, (scales / slopes) ** (1 / POWERS), np.inf) * x_scales[:, None]
    components = np.stack(np.broadcast_arrays(scales, knees, POWERS), axis=-1)

    covariances = np.einsum("spk,spkij->sij", variances, inverses)
    covariances += np.einsum("spki,spkj->sij", masses[..., None] * shifts, shifts)
    values, vectors = np.linalg.eigh(np.nan_to_num(covariances))
    factors = (vectors * np.sqrt(values.clip(0))[:, None]) @ vectors.swapaxes(1, 2)
    return AutoWeights(function, components, factors)
