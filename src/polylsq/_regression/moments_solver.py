"""Calls the solver of a polynomial in one variable, whose equations are moments."""

import functools
import math
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.model import Model
from polylsq._core.options import EQUAL_NOISE, NoiseSpec
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression import records
from polylsq._kernels.regression.records import COEF
from polylsq._regression.chebyshev import Curves, split_double_double
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.terms import build_terms

_TASK_SERIES = 8192  # series per thread task


class MomentsSolver:
    """The `Solver` of a polynomial in one variable."""

    def __init__(self, model: Model, noise: NoiseSpec, origin: Fraction | float) -> None:
        self.model = model._replace(origin=origin)
        self.terms = terms = build_terms(self.model)
        polynomial = terms.univariate
        sigma = (noise.sigma or 1.0) if noise.is_known else math.nan
        domain = *split_double_double(polynomial.origin), *split_double_double(polynomial.unit)
        self._settings = np.array([polynomial.degree, model.has_auto_degree, sigma, *domain])
        degrees = polynomial.parameter_degrees if polynomial.is_constrained else ()
        self._basis_degrees = np.array(degrees, np.int64)  # empty for the full Chebyshev basis
        self.layout = records.get_solution_layout(terms.column_count, terms.parameter_count)

    def create_curves(self, records: Floats) -> Curves:
        return Curves(records, self.model.degree + 1)

    def solve(
        self, equations: NormalEquations, refined_ssr: Floats, adjustments: Floats,
        term_counts: Floats, out: Floats, threads: int | None,
    ) -> bool:  # fmt: skip
        moments, bases = equations.records, EMPTY_ARRAY
        if len(self._basis_degrees) and len(moments):
            bases = self.terms.univariate.build_basis(_compute_domains(equations))
        shared = self._settings, self._basis_degrees
        per_series = bases, refined_ssr, adjustments, term_counts, out
        if len(moments) <= _TASK_SERIES:
            is_flagged = kernels.solve_moments(moments, *shared, *per_series) > 0
        else:
            run_task = functools.partial(self._solve_span, moments, per_series)
            is_flagged = any(map_tasks(run_task, split_range(len(moments), _TASK_SERIES), threads))
        if self.model.through and (constant := self.terms.univariate.fixed_constant) is not None:
            self._fix_constant(out, constant)
        return is_flagged

    def _solve_span(self, moments: Floats, per_series: tuple[Array, ...], span: slice) -> int:
        arrays = (array[span] for array in per_series)
        return kernels.solve_moments(moments[span], self._settings, self._basis_degrees, *arrays)

    def _fix_constant(self, out: Floats, value: float) -> None:
        """A point of `through` at the origin fixes the constant, so it has zero variance."""
        layout, is_fitted = self.layout, out[:, records.STATUS] == records.OK
        out[is_fitted, COEF], out[is_fitted, layout.stderr] = value, 0
        out[is_fitted, layout.loadings : layout.exponents : self.terms.column_count] = 0


get_moments_solver = functools.lru_cache(maxsize=256)(MomentsSolver)


def _compute_domains(equations: NormalEquations) -> Floats:
    """The `Curves.domains` that the kernel chooses, from the fit of a constant."""
    solver = get_moments_solver(Model(0), EQUAL_NOISE, 0)
    out = np.empty((equations.series_count, solver.layout.ssr_table))
    solver.solve(equations, EMPTY_ARRAY, EMPTY_ARRAY, EMPTY_ARRAY, out, None)
    return solver.create_curves(out[:, solver.layout.curve :]).domains
