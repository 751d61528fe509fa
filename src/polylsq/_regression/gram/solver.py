"""Calls the Gram solver, with the terms that each series can have.

`_kernels.gram.solver` defines terms and basis records. The terms are in the order of the basis, so
that the models of lower degree are nested in those of higher degree.
"""

import decimal
import functools
import math
from decimal import Decimal

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.model import Model
from polylsq._core.options import NoiseSpec
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import gram as kernels
from polylsq._kernels.gram import layout
from polylsq._kernels.regression import records
from polylsq._regression.chebyshev import split_double_double, to_decimal
from polylsq._regression.gram.basis import Basis, find_divisors
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.gram.surfaces import Surfaces
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.terms import build_terms, polynomial
from polylsq._regression.terms.base import InputKind, Monomial
from polylsq._regression.terms.covariate import CategoricalTerm

_TASK_VALUES = 2**17  # of the basis records of one task


class GramSolver:
    """The arguments of the solver that all series share. Get instances from `create_solver`."""

    def __init__(self, model: Model, noise: NoiseSpec, basis: Basis) -> None:
        self.model, self.basis = model, basis
        self.terms = terms = build_terms(model, basis.levels)
        monomials = terms.monomials
        self.reported = np.full(terms.column_count, -1)
        for column in terms.active_columns:
            self.reported[column] = basis.column_indices[monomials[column]]
        # The index in `coef` of each term, in the solver's order.
        self.term_columns = sorted(terms.active_columns, key=self.reported.__getitem__)
        self._monomials = [monomials[column] for column in self.term_columns]
        polynomial_count = terms.polynomial.column_count
        self._degrees = np.array([
            sum(power for _, power in monomials[column]) * (column < polynomial_count)
            for column in self.term_columns
        ], float)  # fmt: skip
        sigma = (noise.sigma or 1.0) if noise.is_known else math.nan
        self.settings = np.array([model.degree, model.has_auto_degree, sigma])
        self.domains = np.array([
            [*split_double_double(origin), *split_double_double(unit)]
            for origin, unit in terms.domains
        ])  # fmt: skip
        self.layout = layout.get_solution_layout(
            terms.column_count, len(self._monomials), basis.input_count, basis.size
        )
        # For each categorical covariate, its inputs and its coefficients.
        self._categories = [
            ([basis.input_indices[item] for item in term.inputs], columns)
            for term, columns in terms.get_column_slices()
            if isinstance(term, CategoricalTerm) and term.levels
        ]
        # A term that lacks a divisor is a combination of basis columns that depends on the data.
        present = set(self._monomials)
        self._mixed_terms = [
            index
            for index, monomial in enumerate(self._monomials)
            if not find_divisors([monomial]) <= present
        ]

    def create_curves(self, records: Floats) -> Surfaces:
        return Surfaces(records, self.basis)

    def mark_fitted_terms(self, equations: GramEquations) -> Array:
        """For each series and term, false for its reference level and the levels that it lacks."""
        is_fitted = np.ones((equations.series_count, self.terms.column_count), bool)
        is_present = equations.mark_present_levels() if self._categories else is_fitted
        for inputs, columns in self._categories:
            levels = is_present[:, inputs]
            is_fitted[:, columns] = (levels & (levels.cumsum(axis=1) > 1))[:, 1:]
        return is_fitted[:, self.term_columns]

    def solve(
        self,
        equations: NormalEquations,
        refined_ssr: Floats,
        adjustments: Floats,
        term_counts: Floats,
        out: Floats,
        threads: int | None,
    ) -> bool:
        """Fill `out`, and return whether any series failed or has an inaccurate SSR."""
        assert isinstance(equations, GramEquations)

        def run_task(span: slice) -> int:
            part = equations.subset(span)
            options = refined_ssr[span], adjustments[span], term_counts[span]
            flag_count = self._run_kernel(part, self.settings, out[span], *options)
            if self.model.has_auto_degree:
                flag_count += self._reject_collinear_variables(part, out[span])
            if self._categories:
                self.clear_absent_levels(part, out[span])
            return flag_count

        record_size = len(self._monomials) * self.basis.size
        step = max(_TASK_VALUES // record_size // records.LANES, 1) * records.LANES
        return any(map_tasks(run_task, split_range(len(out), step) if len(out) else [], threads))

    def _run_kernel(
        self, equations: GramEquations, settings: Floats, out: Floats,
        refined_ssr: Floats = EMPTY_ARRAY, adjustments: Floats = EMPTY_ARRAY,
        term_counts: Floats = EMPTY_ARRAY,
    ) -> int:  # fmt: skip
        basis = self.basis
        return kernels.solve_gram(
            equations.records, settings, basis.kinds, self.domains, basis.chains, self.reported,
            *self._build_basis_records(equations), refined_ssr, adjustments, term_counts, out,
            len(self._monomials), basis.size,
        )  # fmt: skip

    def _reject_collinear_variables(self, equations: GramEquations, out: Floats) -> int:
        """Fail the series whose linear terms are collinear, and return their number.

        An automatic degree would be 0 for them, however y depends on the other variables.
        """
        linear_counts = self.mark_fitted_terms(equations)[:, self._degrees <= 1].sum(axis=1)
        ranges = equations.ranges[:, : self.basis.variable_count]
        series = np.flatnonzero(
            (out[:, records.STATUS] == records.OK)
            & (out[:, records.SUPPORTED_TERMS] < linear_counts)
            & (equations.row_counts >= linear_counts)
            & (ranges[:, :, 0] != ranges[:, :, 1]).any(axis=(1, 2))
        )
        if len(series):  # with a fixed degree, the kernel identifies the dependent term
            settings, failed = self.settings.copy(), out[series]
            settings[records.AUTOMATIC] = False
            self._run_kernel(equations.subset(series), settings, failed)
            failed[:, records.STATUS] = layout.COLLINEAR
            out[series] = failed
        return len(series)

    def clear_absent_levels(self, equations: GramEquations, out: Floats) -> None:
        is_present = equations.mark_present_levels()
        for inputs, columns in self._categories:
            for offset in (records.COEF, self.layout.stderr):
                out[:, offset:][:, columns][~is_present[:, inputs[1:]]] = np.nan

    def _build_basis_records(self, equations: GramEquations) -> tuple[Floats, Array]:
        """Return the distinct basis records, and the index of each series' record."""
        term_count, size = len(self._monomials), self.basis.size
        if self._mixed_terms:
            is_fitted = self.mark_fitted_terms(equations)
            indices = np.arange(equations.series_count)
        elif self._categories:
            patterns = self.mark_fitted_terms(equations)
            is_fitted, indices = np.unique(patterns, axis=0, return_inverse=True)
        else:
            is_fitted = np.ones((1, term_count), bool)
            indices = np.zeros(equations.series_count, np.int64)
        terms = np.zeros((len(is_fitted), term_count, size, 2))
        terms[:, np.arange(term_count), self.reported[self.term_columns], 0] = 1
        if self._mixed_terms:
            self._write_mixed_terms(equations, terms)
        degrees = np.where(is_fitted, self._degrees, np.nan)
        if not is_fitted.all():
            order = np.arange(len(terms))[:, None], np.argsort(~is_fitted, axis=1, kind="stable")
            terms[~is_fitted] = 0
            terms, degrees = terms[order], degrees[order]
        return np.hstack([degrees, terms.reshape(len(terms), -1)]), indices.reshape(-1)

    def _write_mixed_terms(self, equations: GramEquations, terms: Floats) -> None:
        """Orthonormalise the terms that lack a divisor, as `terms.polynomial` does for `powers`."""
        basis, numeric_terms = self.basis, []
        for index in self._mixed_terms:
            kind = next(iter(self._monomials[index]))[0].kind
            if kind == InputKind.NUMERIC:
                numeric_terms.append(index)
            elif kind == InputKind.INDICATOR:  # it is (1 + u)/2, and a sinusoid is u
                terms[:, index, 0, 0] = 1
        if not numeric_terms:
            return
        monomials = [self._monomials[index] for index in numeric_terms]
        unmixed = set(self._monomials) - {self._monomials[index] for index in self._mixed_terms}
        support = sorted(find_divisors(monomials) - unmixed, key=basis.column_indices.__getitem__)
        factors = list(dict.fromkeys(factor for m in basis.monomials for factor, _ in m))
        factors = [factor for factor in factors if any(factor in dict(m) for m in monomials)]
        inputs = [basis.input_indices[factor] for factor in factors]
        domains = equations.compute_maps()[:, inputs].reshape(equations.series_count, -1)
        distinct, domain_indices = polynomial.find_distinct_domains(domains)
        degree = max(sum(power for _, power in monomial) for monomial in monomials)
        with decimal.localcontext(decimal.Context(prec=100)) as context:
            roots = [
                polynomial.map_root(to_decimal(self.terms.domains[index][0]), distinct[:, 3 * i :])
                for i, index in enumerate(inputs)
            ]
            decades = polynomial.set_precision(context, roots, degree)
            powers = {
                factor: polynomial.build_newton_basis([root] * degree, degree + 1)
                for factor, root in zip(factors, roots, strict=True)
            }

            def expand(monomial: Monomial, column: Monomial) -> Array:
                orders, coefficient = dict(column), np.full(len(distinct), Decimal(1))
                for factor, power in monomial:
                    coefficient = coefficient * powers[factor][power][:, orders.pop(factor, 0)]
                return np.asarray(coefficient * (not orders))

            rows = [np.stack([expand(m, column) for column in support], axis=1) for m in monomials]
            pairs = polynomial.round_to_pairs(
                np.stack(polynomial.orthonormalize_rows(rows), axis=1)
            )
        is_out_of_range = decades * min(len(support) - len(rows), degree) > polynomial.MAX_DECADES
        pairs[is_out_of_range, -1] = np.nan
        columns = [basis.column_indices[column] for column in support]
        terms[:, np.array(numeric_terms)[:, None], columns] = pairs[domain_indices]


def create_solver(equations: NormalEquations, model: Model, noise: NoiseSpec) -> GramSolver:
    """Resolve each origin that is the earliest date, and limit an automatic degree to the sums."""
    assert isinstance(equations, GramEquations)
    variables = tuple(
        variable._replace(origin=equations.find_lowest_input(index))
        if variable.origin is None
        else variable
        for index, variable in enumerate(model.variables, 1)
    )
    origin = equations.find_lowest_x() if model.origin is None else model.origin
    degree = min(model.degree, equations.degree)
    model = model._replace(degree=degree, origin=origin, variables=variables)
    return _get_solver(model, noise, equations.basis)


_get_solver = functools.lru_cache(maxsize=32)(GramSolver)
