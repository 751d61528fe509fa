"""The result of weights="auto": each series' variance function, and its uncertainty.

A function is the noise kernels' power law with its origin at x = 0, stored as three numbers:
scale·(1 + |x/knee|^power). It is relative to the fit's sigma², so that sigma is s0.
"""

from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression.noise import layout

SCALE, KNEE, POWER, FUNCTION_WIDTH = range(4)
POWERS = np.array([1.0, 1.5, 2.0, 2.5, 3.0, 4.0])  # the candidates, each with one component
MIN_DOF = 3  # one for each of s0, s1 and p
_MAX_POSITION = 1e60  # the kernel's exponential must not overflow


def evaluate_power_laws(powers: Floats, indices: Array, positions: Floats) -> Floats:
    """1 + |position|^power, where `indices` selects the power and broadcasts with `positions`."""
    parameters = np.zeros((len(powers), layout.PARAMETER_WIDTH))
    parameters[:, layout.POWER] = powers
    indices, positions = np.broadcast_arrays(indices, np.minimum(np.abs(positions), _MAX_POSITION))
    variances = np.empty(positions.size)
    kernels.evaluate_variances(parameters, indices.flatten(), positions.flatten(), variances)
    return np.where(np.isnan(positions), np.nan, variances.reshape(positions.shape))


def evaluate_functions(functions: Floats, series: Array, x: Floats) -> Floats:
    """The variance at x. `functions` has a row for each series, which `series` selects."""
    scales, knees, powers = functions.T
    with np.errstate(over="ignore", invalid="ignore"):
        variances = evaluate_power_laws(np.nan_to_num(powers), series, x / knees[series])
        return np.asarray(scales[series] * variances)


class AutoWeights(NamedTuple):
    """Each array has a row for each series, and NaN for one with too few rows."""

    function: Floats  # it gave the weights; its scale is 1
    components: Floats  # functions whose sum is the posterior mean of the variance
    factors: Floats  # the symmetric root of the posterior covariance of the terms, over sigma

    @classmethod
    def create_constant(cls, series_count: int, term_count: int) -> AutoWeights:
        return cls(
            np.tile([1.0, np.inf, 2.0], (series_count, 1)),
            np.tile([1 / len(POWERS), np.inf, 2.0], (series_count, len(POWERS), 1)),
            np.tile(np.eye(term_count), (series_count, 1, 1)),
        )

    def subset(self, series: Any) -> AutoWeights:
        return AutoWeights(*(table[series] for table in self))

    @property
    def is_estimated(self) -> Array:
        return np.asarray(~np.isnan(self.function[:, SCALE]))

    @property
    def is_valid(self) -> bool:
        """Whether every number is in its range, which excludes series without an estimate."""
        functions = np.concatenate([self.function[:, None], self.components], axis=1)
        scales, knees, powers = functions.T
        is_in_range = (scales >= 0) & (scales < np.inf) & (knees > 0)
        is_in_range &= np.abs(powers - powers.clip(POWERS[0], POWERS[-1])) < 1e-9  # a rounded mean
        has_variance = (scales[0] == 1) & (scales[1:] > 0).any(axis=0)
        return bool(is_in_range.all() and has_variance.all() and np.isfinite(self.factors).all())

    def compute_parameters(self, sigma: Floats) -> dict[str, Floats]:
        """s0, s1 and p of the variance s0² + s1²·|x|^p, for the fit's `sigma`."""
        _, knees, powers = self.function.T
        with np.errstate(over="ignore", under="ignore"):
            return {"s0": sigma, "s1": sigma * knees ** (-powers / 2), "p": powers + 0 * sigma}

    def predict_sigma(self, series: Array, x: Floats) -> Floats:
        """A new observation's standard deviation over sigma, with the function's uncertainty."""
        parts = (evaluate_functions(part, series, x) for part in self.components.swapaxes(0, 1))
        return np.asarray(np.sqrt(sum(parts)))
