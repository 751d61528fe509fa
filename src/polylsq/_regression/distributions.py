"""The tail probabilities that every report needs.

`scipy.special` has them, but importing it takes longer than all the work of a small fit.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from polylsq._core.dataset import Array, Floats
from polylsq._kernels import regression as kernels


def compute_beta_cdf(a: ArrayLike, b: ArrayLike, odds: ArrayLike) -> Floats:
    """The Beta(a, b) CDF at x, where `odds` is (1 - x) / x. NaN for invalid arguments."""
    arguments = np.empty((*np.broadcast(a, b, odds).shape, 3))
    arguments[..., 0], arguments[..., 1], arguments[..., 2] = a, b, odds
    out = np.empty(arguments.shape[:-1])
    kernels.evaluate_incomplete_beta(arguments.reshape(-1, 3), out.reshape(-1))
    return out


@np.errstate(all="ignore")
def compute_f_tail(numerator_dof: Array | int, denominator_dof: Floats, f: Floats) -> Floats:
    """The upper tail probability of the F distribution at `f`."""
    odds = f * (numerator_dof / denominator_dof)
    return compute_beta_cdf(denominator_dof / 2, numerator_dof / 2, odds)


@np.errstate(all="ignore")
def compute_t_tails(dof: Floats, t: Floats) -> Floats:
    """The two-sided tail probability of Student's t, which is normal for infinite `dof`."""
    tails = compute_f_tail(1, dof, t * t)
    is_normal = np.broadcast_to(dof == math.inf, tails.shape)
    tails[is_normal] = compute_normal_tails(np.broadcast_to(t, tails.shape)[is_normal])
    return tails


def compute_normal_tails(z: Floats) -> Floats:
    """The two-sided tail probability of the standard normal, for a vector `z`."""
    return np.fromiter(map(math.erfc, (np.abs(z) * math.sqrt(0.5)).tolist()), float, len(z))
