"""Each piece of a piecewise solution, as the solution of a model without knots."""

import functools
from typing import Any

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._kernels.regression import records
from polylsq._regression.chebyshev import Curves
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.gram.trend import SolutionView
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.piecewise.equations import PiecewiseEquations
from polylsq._regression.piecewise.variance import compute_pointwise_terms
from polylsq._regression.solving import Solution
from polylsq._regression.terms import ModelTerms


class _SharedCurves:
    """Computed once for all the pieces of a solution, when one of them first needs it."""

    def __init__(self, solution: Solution) -> None:
        self.solution = solution

    @functools.cached_property
    def curves(self) -> PiecewiseCurves:
        curves = self.solution.curves
        assert isinstance(curves, PiecewiseCurves)
        return curves

    @functools.cached_property
    def error_terms(self) -> PiecewiseCurves:
        return compute_pointwise_terms(self.solution)


class PieceSolution(SolutionView):
    """Its range is the interval between its knots, and its errors are those of the whole fit."""

    __slots__ = ("_index", "_shared")

    def __init__(self, shared: _SharedCurves, index: int) -> None:
        super().__init__(solution := shared.solution)
        self._shared, self._index = shared, index
        self.model = solution.model._replace(pieces=None)
        whole = solution.equations
        assert isinstance(whole, PiecewiseEquations)
        self.equations = equations = whole.totals.with_records(whole.totals.records.copy())
        ends, knots = equations.ranges[:, 0], whole.knot_fields[..., :2]
        for side, knot in enumerate((index - 1, index)):
            if 0 <= knot < knots.shape[1]:
                is_present = np.isfinite(knots[:, knot, 0])
                ends[is_present, side] = knots[is_present, knot]
        with np.errstate(invalid="ignore"):
            equations.anchor[:] = equations.compute_maps()[:, 0, 0]
            equations.x_low[:], equations.x_high[:] = ends[..., 0].T - equations.anchor
        equations.x_low_remainder[:], equations.x_high_remainder[:] = ends[..., 1].T
        if index and (is_absent := ~np.isfinite(knots[:, index - 1, 0]) & solution.is_fitted).any():
            self.records = solution.records[:, : records.COEF].copy()
            self.records[is_absent, records.DEGREE] = -1
            self.records[is_absent, records.STATUS] = FitStatus.TOO_FEW_POINTS

    def subset(self, series: Any) -> Solution:
        return PieceSolution(_SharedCurves(self._shared.solution.subset(series)), self._index)

    @property
    def terms(self) -> ModelTerms:
        return self._shared.solution.terms.piece

    @property
    def coef(self) -> Floats:
        return self._select_columns(self._shared.solution.coef)

    @property
    def stderr(self) -> Floats:
        return self._select_columns(self._shared.solution.stderr)

    def _select_columns(self, values: Floats) -> Floats:
        column_count = self.terms.column_count
        return values[:, self._index * column_count :][:, :column_count]

    @property
    def curves(self) -> Curves:
        return self._shared.curves.get_piece(self._index)

    @property
    def variance_curves(self) -> Curves:
        """Unlike orthonormal terms, these include the covariance factor of the noise model."""
        return self._shared.error_terms.get_piece(self._index)

    @property
    def covariance_factors(self) -> Floats:
        return EMPTY_ARRAY


def split_solution(solution: Solution, piece_count: int) -> list[PieceSolution]:
    shared = _SharedCurves(solution)
    return [PieceSolution(shared, index) for index in range(piece_count)]
