"""The polynomial part of a solution that also has seasonal terms or covariates.

It is the fit with every sinusoid and numeric covariate at 0, and every category at its reference
level. Its curves are ordinary ones, so calculus and export apply to it.
"""

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.gram import layout
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.gram.basis import Inputs, get_basis
from polylsq._regression.gram.surfaces import Surfaces
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.solving import Solution
from polylsq._regression.terms import ModelTerms
from polylsq._regression.terms.piecewise import PiecewiseTerms


class SolutionView(Solution):
    """Shares the fields of a solution, without solving again."""

    __slots__ = ()

    def __init__(self, solution: Solution) -> None:
        for name in Solution.__slots__:
            setattr(self, name, getattr(solution, name))

    @property
    def curves(self) -> Curves:
        return self.select_terms(super().curves)

    @property
    def variance_curves(self) -> Curves:
        return self.select_terms(super().variance_curves)

    def select_terms(self, curves: Curves) -> Curves:
        """Convert curves of the whole model to those of this view."""
        assert isinstance(curves, Surfaces)
        if isinstance(curves, PiecewiseCurves):
            return curves.with_pieces(self._convert_surfaces(curves.pieces))
        surfaces = self._convert_surfaces(curves)
        return surfaces if self.model.needs_gram else Curves(surfaces.records, surfaces.size)

    def _convert_surfaces(self, surfaces: Surfaces) -> Surfaces:
        return surfaces


class TrendSolution(SolutionView):
    """The statistics of the noise, and the number of orthonormal terms, are the whole fit's."""

    __slots__ = ()

    def __init__(self, solution: Solution) -> None:
        super().__init__(solution)
        self.model = solution.model._replace(periods=(), covariates=())

    @property
    def terms(self) -> ModelTerms:
        whole = self.solver.terms
        terms = ModelTerms(whole.polynomial)
        if isinstance(whole, PiecewiseTerms):
            return PiecewiseTerms(terms, whole.piece_count, whole.continuity)
        return terms

    @property
    def coef(self) -> Floats:
        return super().coef[:, self._columns]

    @property
    def stderr(self) -> Floats:
        return super().stderr[:, self._columns]

    def compute_loadings(self) -> tuple[Floats, Array]:
        loadings, exponents = super().compute_loadings()
        return loadings[..., self._columns], exponents[:, self._columns]

    @property
    def _columns(self) -> Array:
        """The polynomial's columns, which are the first of each piece."""
        terms = self.solver.terms
        columns = np.arange(terms.column_count).reshape(-1, terms.piece.column_count)
        return columns[:, : terms.polynomial.column_count].ravel()

    def _convert_surfaces(self, surfaces: Surfaces) -> Surfaces:
        basis = get_basis(self.model._replace(has_auto_degree=False), ())
        columns = [surfaces.basis.column_indices[monomial] for monomial in basis.monomials]
        series_count = len(surfaces.records)
        stack = get_coefficient_pairs(surfaces)[:, :, columns]
        if surfaces.basis.model.covariates:  # a sinusoid is not centred, so it adds no constant
            stack[:, :, 0] = _compute_constants(surfaces, columns[1:])
        header = surfaces.records[:, : layout.get_domain_offset(basis.input_count)]
        records = np.hstack(
            [header, stack.reshape(series_count, 2 * surfaces.stack_count * basis.size)]
        )
        return Surfaces(records, basis)


class DeseasonalizedSolution(SolutionView):
    """For predictions with every sinusoid at 0. Unlike the trend, it keeps the covariates."""

    __slots__ = ()

    def _convert_surfaces(self, surfaces: Surfaces) -> Surfaces:
        surfaces = surfaces.with_records(surfaces.records.copy())
        sinusoid_count = 2 * sum(period.harmonic_count for period in self.model.periods)
        get_coefficient_pairs(surfaces)[:, :, 1 : 1 + sinusoid_count] = 0  # after the constant
        return surfaces


def get_coefficient_pairs(surfaces: Surfaces) -> Floats:
    """A view of shape (series, stack, columns, 2)."""
    shape = len(surfaces.records), surfaces.stack_count, surfaces.size, 2
    return surfaces.records[:, surfaces.header_width :].reshape(shape)


def _compute_constants(surfaces: Surfaces, polynomial_columns: list[int]) -> Floats:
    """Each surface without `polynomial_columns`, where every input is 0, as a double-double."""
    constants = surfaces.scale_by_power_of_two(-surfaces.exponent)
    assert isinstance(constants, Surfaces)
    get_coefficient_pairs(constants)[:, :, polynomial_columns] = 0
    for variable in range(surfaces.basis.variable_count):
        constants.get_input_domains(variable)[:] = 0, 0, 1
    series = np.arange(len(surfaces.records))
    zeros = Inputs(np.zeros((surfaces.basis.input_count, len(series))), np.empty((0, 0)))
    pairs = np.zeros((len(series), surfaces.stack_count, 2))
    values = constants.evaluate_inputs(
        zeros, series, Quantity.VALUE, stack_count=surfaces.stack_count
    )
    pairs[..., 0] = values.T
    # Only a residual of the first surface can need more digits than float64 has.
    pairs[:, 0, 1] = -constants.evaluate_inputs(zeros, series, Quantity.RESIDUAL, values[0])[0]
    return pairs
