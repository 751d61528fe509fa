"""Kalman tracking with the noise levels that restricted maximum likelihood selects.

Each run and axis has its own levels, but the kernels take one process noise. Each series is
therefore divided by the root of its process noise, and its measurement noise becomes its weights.
That leaves the gate's scores unchanged.
"""

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.options import NoiseSpec
from polylsq._core.sequences import Length, Runs, States, Tracking, reduce_runs
from polylsq._tracking.divergence import find_diverged_rows
from polylsq._tracking.likelihood import Noise, maximize_likelihood
from polylsq._tracking.recursion import track_runs
lazy from polylsq._tracking.robust import estimate_noise_robustly, smooth_runs_robustly

_NEGLIGIBLE = 2.0**-44
_LOG_INCREASE, _MAX_INCREASE_COUNT = np.log(2), 20


def track_runs_automatically(
    runs: Runs, tracking: Tracking, threads: int | None, horizon: Length
) -> States:
    if tracking.gate is None:
        noise = maximize_likelihood(runs, tracking.degree, threads)
    else:
        noise = estimate_noise_robustly(runs, tracking.degree, threads)
        noise = _prevent_divergence(runs, tracking, noise, threads)
    return _track_with_noise(runs, tracking, noise, threads, horizon)


def _prevent_divergence(runs: Runs, tracking: Tracking, noise: Noise, threads: int | None) -> Noise:
    """Increase the process noise of each series whose track diverges from valid samples.

    The likelihood fits the average manoeuvre. The gate rejects a much sharper one, and the track
    then extrapolates. A series keeps its estimate if no increase prevents that.
    """
    estimate = log_ratio = noise.log_ratio
    is_valid = None
    for _ in range(_MAX_INCREASE_COUNT + 1):
        trial = noise._replace(log_ratio=log_ratio)
        states = _track_with_noise(runs, tracking, trial, threads, 0)
        is_diverged = find_diverged_rows(runs, states, noise.sigma)
        if not is_diverged.any():
            return trial
        if is_valid is None:
            smooth = smooth_runs_robustly(runs, tracking.degree, "auto", range(1), threads)
            is_valid = ~np.asarray(smooth.is_rejected)
        has_diverged = reduce_runs(np.add, 1.0 * (is_diverged & is_valid), runs.bounds) > 0
        if not has_diverged.any():
            return trial
        log_ratio = log_ratio + _LOG_INCREASE * has_diverged
    return noise._replace(log_ratio=np.where(has_diverged, estimate, log_ratio))


def _track_with_noise(
    runs: Runs, tracking: Tracking, noise: Noise, threads: int | None, horizon: Length
) -> States:
    lengths, sigma = np.diff(runs.bounds), noise.sigma
    with np.errstate(all="ignore"):
        min_sigma, min_ratio = _find_lower_limits(runs, tracking.degree)
        sigma = sigma if runs.noise.is_known else np.maximum(sigma, min_sigma)
        divisor = np.nan_to_num(sigma, nan=1.0)
        scale = np.fmax(noise.sigma * np.exp(noise.log_ratio / 2), divisor * min_ratio)
    w = np.repeat((scale / divisor) ** 2, lengths, 0) * (1 if runs.w is None else runs.w)
    scale = np.repeat(scale, lengths, 0)
    scaled = runs._replace(y=runs.y / scale, w=w, noise=NoiseSpec("sigmas"))
    states = track_runs(scaled, tracking._replace(process_noise=1.0), threads, horizon)
    for array in states.value, states.stderr:
        array *= scale[..., None]
    states.stderr[np.repeat(np.isnan(sigma), lengths, 0)] = np.nan
    states.dof[...] = np.inf
    return states._replace(settings=noise.to_settings()._replace(sigma=sigma))


def _find_lower_limits(runs: Runs, degree: int) -> tuple[Floats, Floats]:
    """Negligible values of sigma and of sqrt(process noise) / sigma, as runs by axes.

    They replace 0, which the scaling cannot represent.
    """
    is_present, bounds = runs.find_measurements(), runs.bounds
    w = np.where(is_present, 1.0 if runs.w is None else runs.w, 0)
    magnitudes = abs(runs.y) * np.sqrt(w)
    is_positive = magnitudes > 0
    # The geometric mean is insensitive to a spike.
    log_sum = reduce_runs(np.add, np.log(np.where(is_positive, magnitudes, 1)), bounds)
    counts = reduce_runs(np.add, is_positive.astype(float), bounds)
    magnitude = np.exp(np.nan_to_num(log_sum / counts))
    x = runs.x.astype(float)[:, None] / float(runs.unit)
    span = reduce_runs(np.maximum, x, bounds) - reduce_runs(np.minimum, x, bounds)
    ratio = _NEGLIGIBLE / (span ** (degree + 0.5) * np.sqrt(reduce_runs(np.add, w, bounds)))
    return _NEGLIGIBLE * magnitude, np.where(np.isfinite(ratio), ratio, 1.0)
