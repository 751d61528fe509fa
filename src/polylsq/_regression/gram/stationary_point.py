"""The point at which the gradient of a quadratic surface is zero."""

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._regression.gram.surfaces import Surfaces
from polylsq._regression.terms.surface import create_monomial

_MAX_CONDITION = 1e13  # of the Hessian; beyond it, the surface is a ridge to rounding error


def find_stationary_offsets(surfaces: Surfaces) -> Floats:
    """Each variable minus its anchor, by series. NaN where there is no single stationary point."""
    count = surfaces.basis.variable_count
    coefficients, unit_powers = surfaces.coefficients, np.eye(count, dtype=int)

    def get_coefficient(powers: Floats) -> Floats:
        column = surfaces.basis.column_indices.get(create_monomial(tuple(powers.tolist())))
        return np.zeros(len(coefficients)) if column is None else coefficients[:, column]

    # In the mapped variables u, the columns are u_i, u_i·u_j and T_2(u_i) = 2·u_i² - 1.
    gradient = np.array([get_coefficient(powers) for powers in unit_powers]).T
    hessian = np.array([[get_coefficient(i + j) for j in unit_powers] for i in unit_powers]).T
    hessian = np.nan_to_num(hessian) * (1 + 3 * unit_powers)
    magnitudes = np.abs(np.linalg.eigvalsh(hessian))
    is_unique = magnitudes.min(axis=1) * _MAX_CONDITION > magnitudes.max(axis=1)
    hessian[~is_unique] = unit_powers
    u = np.linalg.solve(hessian, -gradient[..., None])[..., 0]
    _, centre, scale = np.array([surfaces.get_input_domains(i) for i in range(count)]).T
    return np.where(is_unique[:, None], centre + u / scale, np.nan)
