"""The fixed-interval smoother with Tukey's bisquare loss, by iterative reweighting.

A row's score is its deletion residual, from the smooth of the other rows, divided by its relative
standard deviation. Unlike a plain residual, it is large even where the smooth follows a spike, and
small in a wide gap, so that rows which were wrongly rejected are accepted again.

The first weights come from `screening`. A score never exceeds the bound from there, so the
rows of a real step or peak are kept even if the smooth cannot follow them.

Automatic noise levels are estimated from the rows that are not rejected, in a separate iteration.
The result is therefore the same as if those levels had been given. Iteration counts are fixed, so
that one series cannot affect another.
"""

from typing import Literal

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.options import NoiseSpec
from polylsq._core.sequences import Runs, Settings, States
from polylsq._regression.reweighting import compute_bisquare_weights
from polylsq._tracking.likelihood import Noise, maximize_likelihood
from polylsq._tracking.screening import Screening, stack_measurements
from polylsq._tracking.smoother import smooth_runs

_CUTOFF = 4.685  # in standard deviations; 95% efficient for Gaussian noise
# Outliers that inflate sigma would mask each other, so the first iterations reject too many rows.
_STRICT_CUTOFF = 3.0
_NOISE_CUTOFFS = (_STRICT_CUTOFF,) * 3 + (_CUTOFF,) * 2  # one for each estimate of the noise
_ITERATIONS_PER_ESTIMATE, _FINAL_ITERATION_COUNT = 2, 5
_MIN_RESIDUAL_FRACTION = 1e-12  # 1 - leverage, which rounding could make negative

type ProcessNoise = float | Literal["auto"] | Noise


def smooth_runs_robustly(
    runs: Runs, degree: int, process_noise: ProcessNoise, derivatives: range, threads: int | None
) -> States:
    """`smooth_runs` with robustness weights. It also sets `is_rejected`."""
    robustness = np.ones(runs.y.shape[::-1])
    if runs.find_measurements().any():
        reweighting = _Reweighting(runs, degree, threads)
        noise = reweighting.estimate_noise() if process_noise == "auto" else process_noise
        robustness.flat[reweighting.cells] = reweighting.compute_weights(noise)
        process_noise = reweighting.unstack(noise) if isinstance(noise, Noise) else noise
    weighted = _apply_weights(runs, robustness.T)
    states = smooth_runs(weighted, degree, process_noise, derivatives, threads)
    return states._replace(is_rejected=robustness.T == 0)


def estimate_noise_robustly(runs: Runs, degree: int, threads: int | None) -> Noise:
    """`maximize_likelihood` without the rows that the robust smoother rejects."""
    if not runs.find_measurements().any():
        return maximize_likelihood(runs, degree, threads)
    reweighting = _Reweighting(runs, degree, threads)
    return reweighting.unstack(reweighting.estimate_noise())


def _apply_weights(runs: Runs, weights: Array) -> Runs:
    return runs._replace(w=weights * (1.0 if runs.w is None else runs.w))


class _Reweighting:
    """Computes the robustness weight of each stacked measurement, from 0 to 1."""

    def __init__(self, runs: Runs, degree: int, threads: int | None) -> None:
        self._column_count, self._degree, self._threads = runs.y.shape[1], degree, threads
        self._runs, self.cells = stack_measurements(runs)
        self._lengths = np.diff(self._runs.bounds)
        with np.errstate(all="ignore"):
            self._screening = screening = Screening(self._runs, threads)
            ratios = screening.deviations / (_STRICT_CUTOFF * screening.scale)
            self._initial_weights = self._convert_to_weights(ratios)

    def unstack(self, noise: Noise) -> Noise:
        return Noise(*(values.reshape(self._column_count, -1).T for values in noise))

    def estimate_noise(self) -> Noise:
        """A known sigma is estimated too at first, or outliers would all count as process noise."""
        weights, known = self._initial_weights, self._runs.noise
        runs = self._runs._replace(noise=NoiseSpec("weights"))
        max_scale = (known.sigma or 1.0) if known.is_known else np.inf
        noise = self._estimate_without_outliers(runs, weights)
        for cutoff in _NOISE_CUTOFFS:
            was_kept = weights > 0
            for _ in range(_ITERATIONS_PER_ESTIMATE):
                weights = self._update_weights(weights, noise, cutoff, max_scale)
            if (was_kept != (weights > 0)).any():
                noise = self._estimate_without_outliers(runs, weights)
        return self._estimate_without_outliers(self._runs, weights) if known.is_known else noise

    def compute_weights(self, noise: ProcessNoise) -> Floats:
        weights = self._initial_weights
        for _ in range(_FINAL_ITERATION_COUNT):
            weights = self._update_weights(weights, noise, _CUTOFF)
        return weights

    def _estimate_without_outliers(self, runs: Runs, weights: Floats) -> Noise:
        """The other rows get their full weight, because bisquare weights would bias sigma low."""
        kept = _apply_weights(runs, weights[:, None] > 0)
        return maximize_likelihood(kept, self._degree, self._threads)

    def _update_weights(
        self, weights: Floats, noise: ProcessNoise, cutoff: float, max_scale: float = np.inf
    ) -> Floats:
        runs, screening = self._runs, self._screening
        weighted = _apply_weights(runs, weights[:, None])
        states = smooth_runs(weighted, self._degree, noise, range(1), self._threads)
        sigma = np.repeat(np.asarray((states.settings or Settings()).sigma), self._lengths)
        w = 1.0 if runs.w is None else runs.w[:, 0]
        with np.errstate(all="ignore"):
            relative_variance = np.nan_to_num((states.stderr[:, 0, 0] / sigma) ** 2) * w
            fraction = np.maximum(1 - weights * relative_variance, _MIN_RESIDUAL_FRACTION)
            scores = abs(runs.y[:, 0] - states.value[:, 0, 0])
            scores *= np.sqrt(w / (fraction * (fraction + relative_variance)))
            scale = screening.estimate_scale(np.where(weights > 0, scores, np.nan))
            if cutoff == _CUTOFF:
                scale = np.fmax(scale, sigma)
            ratios = np.minimum(scores, screening.max_scores) / (
                cutoff * np.minimum(scale, max_scale)
            )
            return self._convert_to_weights(ratios)

    def _convert_to_weights(self, ratios: Floats) -> Floats:
        """A series keeps all its rows if too few would remain to estimate the noise."""
        # The scale of a short series is uncertain, so its cutoff is wider, as Student's t is.
        dof = np.maximum(self._lengths - self._degree - 1, 1)
        weights = compute_bisquare_weights(ratios / np.repeat(1 + 6 / dof, self._lengths))
        counts = np.diff(np.searchsorted(np.flatnonzero(weights), self._runs.bounds))
        weights[np.repeat(counts < self._degree + 3, self._lengths)] = 1
        return weights
