"""The fixed-interval smoother: the state at each row, given every measurement of its series.

White noise of spectral density `process_noise` drives derivative degree + 1, and the prior is
diffuse. `_kernels.kalman.two_filter` describes the recursion.
"""

import math
from typing import Literal

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Runs, Settings, States, WindowStatus
from polylsq._core.threads import map_tasks
from polylsq._kernels import kalman as kernels
from polylsq._kernels.jit import LANES
from polylsq._kernels.kalman import fields
from polylsq._kernels.kalman.fields import BLOCK_LENGTH
from polylsq._tracking.likelihood import Noise, maximize_likelihood
from polylsq._tracking.series import (
    Series,
    collect_series,
    enumerate_parts,
    pack_tiles,
    run_filters,
)

_MIN_SEGMENT_BLOCKS = 64
_PRIOR_TOLERANCE = 1e-12  # in standard errors, and relative for the information matrix


def smooth_runs(
    runs: Runs,
    degree: int,
    process_noise: float | Literal["auto"] | Noise,
    derivatives: range,
    threads: int | None,
) -> States:
    """Smooth each series. `process_noise` is per unit, or a `Noise` with each series' sigma too.

    Unless sigma is known it is estimated, which needs a `process_noise` of "auto" or 0.
    """
    settings = None
    if isinstance(process_noise, Noise):
        noise = process_noise
    elif process_noise == "auto" or (process_noise == 0 and not runs.noise.is_known):
        noise = maximize_likelihood(runs, degree, threads, is_polynomial=process_noise == 0)
    elif runs.noise.is_known:
        ones = np.ones((len(runs.bounds) - 1, runs.y.shape[1]))
        settings = Settings(None, ones * (runs.noise.sigma or 1), ones * process_noise)
        noise = Noise.from_settings(settings)
    else:
        raise ValueError(
            f"process_noise={process_noise} needs a known measurement noise; give sigma too"
        )
    series = collect_series(runs, degree, threads, keeps_empty=True)
    counts = series.summary[fields.MEASUREMENT_COUNT]
    status = np.zeros(len(counts), np.int8)
    status[np.isnan(noise.sigma.ravel())] = WindowStatus.NO_DEGREES_OF_FREEDOM
    status[series.summary[fields.DISTINCT_COUNT] <= degree] = WindowStatus.TOO_FEW_DISTINCT_X
    status[counts <= degree] = WindowStatus.TOO_FEW_POINTS
    is_solvable = status <= WindowStatus.NO_DEGREES_OF_FREEDOM
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = np.exp(noise.log_ratio.ravel() + series.log_ratio_scale)
        scales = _compute_output_scales(series, noise.sigma.ravel(), derivatives)
    scales[~is_solvable], ratios[~is_solvable] = np.nan, 0
    blocks = _split_into_blocks(series)
    sigmas = noise.sigma.ravel() * series.sigma_scale
    checkpoints = _compute_checkpoints(series, blocks, ratios, sigmas, threads)
    value, stderr = (np.empty((len(series.nodes), len(derivatives))) for _ in range(2))
    kernel, tiles = kernels.smooth_blocks[series.variant], pack_tiles(blocks, ratios)

    def smooth_task(part: slice) -> None:
        inputs = series.nodes, *tiles.select(part), checkpoints, scales
        kernel(*inputs, value, stderr, derivatives.start, series.term_count)

    map_tasks(smooth_task, tiles.split_tasks(series.term_count), threads)

    def expand_to_rows(values: Array) -> Array:
        return np.repeat(values.reshape(noise.sigma.shape), np.diff(runs.bounds), axis=0)

    shape = *runs.y.shape[::-1], len(derivatives)
    value, stderr = (array.reshape(shape).transpose(1, 0, 2) for array in (value, stderr))
    status = expand_to_rows(status)
    if not (is_finite := np.isfinite(value) & np.isfinite(stderr)).all():
        is_failed = ~is_finite.all(2) & (status == WindowStatus.OK)
        status[is_failed] = WindowStatus.ILL_CONDITIONED
        value[is_failed] = stderr[is_failed] = np.nan
    dof = expand_to_rows(np.where(is_solvable, counts - degree - 1, np.nan))
    return States(value, stderr, dof, status, settings=settings or noise.to_settings())


def _compute_output_scales(series: Series, sigma: Floats, derivatives: range) -> Floats:
    """Return the factors that convert coefficients, then their errors, to the caller's units."""
    unit = series.summary[fields.X_SCALE, :, None] * series.unit
    factors = unit ** np.array(derivatives) * [math.factorial(order) for order in derivatives]
    noise = sigma * np.sqrt(series.summary[fields.WEIGHT_SCALE])
    return np.hstack([factors / series.summary[fields.Y_SCALE, :, None], factors * noise[:, None]])


def _split_cursors(cursors: Array, block_counts: Array) -> Array:
    """Split each cursor into consecutive parts of at most its `block_counts` blocks."""
    counts = -(-cursors[:, fields.LENGTH] // (block_counts * BLOCK_LENGTH))
    parts, sizes = np.repeat(cursors, counts, axis=0), np.repeat(block_counts, counts)
    offsets = enumerate_parts(counts) * sizes
    parts[:, fields.CHECKPOINT] += offsets * parts[:, fields.DIRECTION]
    parts[:, fields.ORIGIN] += offsets * BLOCK_LENGTH * parts[:, fields.DIRECTION]
    remainders = parts[:, fields.LENGTH] - offsets * BLOCK_LENGTH
    parts[:, fields.LENGTH] = np.minimum(remainders, sizes * BLOCK_LENGTH)
    return parts


def _split_into_blocks(series: Series) -> Array:
    indices = np.arange(len(series.lengths))
    blocks = _split_cursors(series.create_cursors(indices), np.ones_like(indices))
    blocks[:, fields.CHECKPOINT] = np.arange(len(blocks))
    return blocks


def _compute_checkpoints(
    series: Series, blocks: Array, ratios: Floats, sigmas: Floats, threads: int | None
) -> Floats:
    """Return the factor with which the forward filter enters each block, then the backward one.

    A long series is split into segments, to fill the lanes. Each starts from a diffuse prior, and
    is repeated while its predecessor changes its prior. Two sweeps suffice if the filter forgets
    its prior within a segment. Otherwise each sweep finishes one segment.
    """
    checkpoints = np.zeros((2 * len(blocks), fields.get_factor_size(series.term_count)))
    block_counts = -(-series.lengths // BLOCK_LENGTH)
    if not (is_long := block_counts > 1).any():
        return checkpoints
    ends, counts = block_counts.cumsum()[is_long], block_counts[is_long]
    forward, backward = blocks[ends - counts], blocks[ends - 1]
    backward[:, fields.ORIGIN] += BLOCK_LENGTH - 1
    backward[:, fields.DIRECTION] = -1
    backward[:, fields.CHECKPOINT] += len(blocks)
    cursors, counts = np.vstack([forward, backward]), np.tile(counts - 1, 2)
    cursors[:, fields.LENGTH] = counts * BLOCK_LENGTH
    pending = segments = _split_cursors(
        cursors, np.maximum(-(-counts // LANES), _MIN_SEGMENT_BLOCKS)
    )
    indices, sigmas = segments[:, fields.CHECKPOINT], sigmas[segments[:, fields.SERIES]]
    priors = checkpoints[indices]
    while len(pending):
        run_filters(series, pack_tiles(pending, ratios), threads, checkpoints)
        is_changed = _find_changed_factors(priors, checkpoints[indices], sigmas, series.term_count)
        pending, priors[is_changed] = segments[is_changed], checkpoints[indices[is_changed]]
    return checkpoints


def _find_changed_factors(old: Floats, new: Floats, sigmas: Floats, term_count: int) -> Array:
    """Return a mask of the factors that differ by more than the tolerance."""
    old, new = (array.reshape(-1, term_count, term_count + 1, 2) for array in (old, new))
    with np.errstate(all="ignore"):
        scales = abs(new[..., 0])
        scales[:, :, -1] = np.nan_to_num(sigmas[:, None] / np.sqrt(scales.diagonal(0, 1, 2)))
        return np.any(abs((new - old).sum(-1)) > _PRIOR_TOLERANCE * scales, axis=(1, 2))
