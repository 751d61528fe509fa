"""Checks the residuals of an automatic Kalman smoother against its noise model.

The thresholds flag only violations that are large enough to invalidate the band.
"""

from enum import IntEnum

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Runs, Settings, States, reduce_runs
from polylsq._regression.reweighting import estimate_quantization_steps
from polylsq._tracking.likelihood import Noise
from polylsq._tracking.screening import Screening, stack_measurements
from polylsq._tracking.smoother import smooth_runs

_OUTLIER_CUTOFF = 7.0  # in robust standard deviations, from the running median
_MIN_OUTLIER_SCORE = 2.0  # low, because outliers inflate the sigma that a score is relative to
_MIN_OUTLIER_SHARE = 0.1  # of the sum of squared scores
_MAX_BLOCK_COUNT, _MIN_BLOCK_ROWS = 8, 16
_MIN_SCALE_RATIO = 3.0  # between the blocks with the most and the least noise
_MIN_LOG_RATIO = 6.5  # over the root of a block's row count; it limits false alarms in short series
_MAX_LEVERAGE = 0.9  # the mean over a series
_MIN_ROUGHNESS = 0.05  # see `_compute_roughness`
_MIN_RELATIVE_NOISE = 1e-6  # of the range of y; below it, residuals are not measurement noise


class Finding(IntEnum):
    """The first violation in a series. Each can cause the later ones."""

    NONE = 0
    OUTLIERS = 1
    INTERPOLATION = 2
    HETEROSCEDASTICITY = 3


def diagnose_smoother(runs: Runs, degree: int, states: States, threads: int | None) -> Array:
    """Return a `Finding` for each run and column. `states` supplies the settings and rejections."""
    findings = np.zeros((runs.y.shape[1], len(runs.bounds) - 1), np.int8)
    if states.is_rejected is not None:
        runs = runs._replace(y=np.where(states.is_rejected, np.nan, runs.y))
    if states.settings is None or not runs.find_measurements().any():
        return findings.T
    runs, _ = stack_measurements(runs)
    sigma, process_noise = (
        np.ones((findings.size, 1)) if values is None else values.T.reshape(-1, 1)
        for values in states.settings[1:]
    )
    counts, y = np.diff(runs.bounds), runs.y[:, 0]
    with np.errstate(all="ignore"):
        # `states` may hold a derivative, or be for other x.
        levels = Noise.from_settings(Settings(None, sigma, process_noise))
        fitted = smooth_runs(runs, degree, levels, range(1), threads)
        noise = np.repeat(sigma[:, 0], counts) / (1 if runs.w is None else np.sqrt(runs.w[:, 0]))
        leverage = (fitted.stderr[:, 0, 0] / noise) ** 2
        scores = (y - fitted.value[:, 0, 0]) / noise / np.sqrt(np.maximum(1 - leverage, 1e-12))
        mean_leverage = reduce_runs(np.add, leverage, runs.bounds) / counts
        y_range = reduce_runs(np.maximum, y, runs.bounds) - reduce_runs(np.minimum, y, runs.bounds)
        has_noise = reduce_runs(np.maximum, noise, runs.bounds) > _MIN_RELATIVE_NOISE * y_range
        has_noise &= (y_range > 0) & (mean_leverage < 0.5)
        resolution = estimate_quantization_steps(y, runs.bounds) / noise
        codes = np.zeros(len(counts), np.int8)
        codes[has_noise & _detect_heteroscedasticity(scores, resolution, runs.bounds)] = (
            Finding.HETEROSCEDASTICITY
        )
        if not runs.noise.is_known and (is_interpolated := mean_leverage > _MAX_LEVERAGE).any():
            is_interpolated &= _compute_roughness(runs) > _MIN_ROUGHNESS
            codes[is_interpolated] = Finding.INTERPOLATION
        if states.is_rejected is None:
            codes[_detect_outliers(runs, scores, degree, threads)] = Finding.OUTLIERS
    return codes.reshape(findings.shape).T


def _detect_outliers(runs: Runs, scores: Floats, degree: int, threads: int | None) -> Array:
    """Running medians distinguish a spike from a step or a peak, which the robust loss keeps."""
    screening, counts = Screening(runs, threads), np.diff(runs.bounds)
    dof = counts - degree - 1
    cutoffs = np.repeat(_OUTLIER_CUTOFF * (1 + 12 / np.maximum(dof, 1)), counts)
    is_outlier = (screening.deviations > cutoffs * screening.scale) & (
        abs(scores) > _MIN_OUTLIER_SCORE
    )
    squares = scores * scores
    outlier_sum = reduce_runs(np.add, np.where(is_outlier, squares, 0), runs.bounds)
    return np.asarray(outlier_sum > _MIN_OUTLIER_SHARE * reduce_runs(np.add, squares, runs.bounds))


def _detect_heteroscedasticity(scores: Floats, resolution: Floats, bounds: Array) -> Array:
    """Compare the upper quartiles of the scores' differences in consecutive blocks of each run.

    Differencing removes the smoothing bias, which is large around a step. `resolution` is the
    quantisation step of the scores, which is a lower limit because rounding hides smaller noise.
    """
    differences = np.maximum(abs(np.diff(scores, prepend=np.nan)), resolution)
    differences[bounds[bounds < len(scores)]] = np.nan
    counts = np.diff(bounds)
    block_counts = np.clip(counts // _MIN_BLOCK_ROWS, 1, _MAX_BLOCK_COUNT)
    runs = np.repeat(np.arange(len(counts)), block_counts)
    block_bounds = np.append(0, block_counts.cumsum())
    indices = np.arange(len(runs)) - block_bounds[runs]
    starts = bounds[runs] + indices * counts[runs] // block_counts[runs]
    scales = np.log(_compute_quantiles(differences, np.append(starts, bounds[-1]), 0.75))
    log_ratio = reduce_runs(np.maximum, scales, block_bounds)
    log_ratio -= reduce_runs(np.minimum, scales, block_bounds)
    limit = np.maximum(np.log(_MIN_SCALE_RATIO), _MIN_LOG_RATIO / np.sqrt(counts / block_counts))
    return np.asarray(log_ratio > limit)


def _compute_roughness(runs: Runs) -> Floats:
    """The median error of cubic interpolation from 4 adjacent rows, over the median change in y."""
    y, offsets = runs.y[:, 0], (-2, -1, 1, 2)
    distances = {k: (np.roll(runs.x, k) - runs.x).astype(float) for k in offsets}
    errors = y.copy()
    for k in offsets:
        factors = [distances[j] / (distances[j] - distances[k]) for j in offsets if j != k]
        errors -= np.roll(y, k) * np.prod(factors, 0)
    run_indices = np.repeat(np.arange(len(runs.bounds) - 1), np.diff(runs.bounds))
    padded = np.pad(run_indices, 2, constant_values=-1)
    errors[padded[:-4] != padded[4:]] = np.nan
    changes = np.where(np.isnan(errors), np.nan, y - np.roll(y, 1))
    error, change = (_compute_quantiles(abs(v), runs.bounds, 0.5) for v in (errors, changes))
    return error / change


def _compute_quantiles(values: Floats, bounds: Array, probability: float) -> Floats:
    """The order statistic at `probability` in each run, ignoring NaN."""
    indices = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    ordered = np.append(values[np.lexsort((values, indices))], np.nan)
    counts = np.bincount(indices[~np.isnan(values)], minlength=len(bounds) - 1)
    return ordered[np.where(counts, bounds[:-1] + (counts * probability).astype(int), -1)]
