"""Describes why a model with several terms has no fit."""

import numpy as np

from polylsq._core.dataset import Metadata
from polylsq._core.messages import format_count
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.gram.solver import GramSolver
from polylsq._regression.solving import Solution
from polylsq._regression.terms.base import InputKind

_MIN_RELATIVE_WEIGHT = 1e-6  # of a term in a dependence; a smaller one is rounding error
_MAX_NAMED_TERMS = 8


def describe_gram_failure(
    solution: Solution, series: int, metadata: Metadata, dropped_text: str
) -> str | None:
    """Return None for a status whose message does not depend on the terms."""
    solver, equations = solution.solver, solution.equations.subset([series])
    assert isinstance(solver, GramSolver) and isinstance(equations, GramEquations)
    status, row_count = solution.get_status(series), int(equations.row_counts[0])
    if status == FitStatus.COLLINEAR:
        names = [metadata.x_name, *(variable.name for variable in solution.model.variables)]
        return _describe_collinearity(
            solver, equations, int(solution.max_term_counts[series]), names
        )
    if status not in (FitStatus.TOO_FEW_POINTS, FitStatus.TOO_FEW_TO_CHOOSE):
        return None
    found = f"found {row_count}{dropped_text}"
    if solution.model.has_auto_degree:
        return f"there are too few points to choose a degree: {found}; give the degree"
    term_count = solver.mark_fitted_terms(equations).sum()
    return (
        f"the model has {term_count} terms and needs as many points, {found}; "
        "use a lower degree, or fewer terms"
    )


def _describe_collinearity(
    solver: GramSolver, equations: GramEquations, term_index: int, variable_names: list[str]
) -> str:
    """Name the term at `term_index` of one series, and the earlier terms that determine it."""
    basis, terms = solver.basis, solver.terms
    is_fitted = solver.mark_fitted_terms(equations)[0]
    *earlier, dependent = np.compress(is_fitted, solver.term_columns)[: term_index + 1].tolist()
    names, monomials = terms.format_columns(*variable_names), terms.monomials
    columns = [basis.column_indices[monomials[column]] for column in (*earlier, dependent)]
    matrix = equations.get_matrix(0)[np.ix_(columns, columns)]
    weights = np.abs(np.linalg.lstsq(matrix[:-1, :-1], matrix[:-1, -1])[0])
    limit = _MIN_RELATIVE_WEIGHT * max(weights.max(initial=0), 1)
    partners = sorted(c for c, weight in zip(earlier, weights, strict=True) if weight > limit)
    partner_names = [repr(names[column]) for column in partners if names[column] != "1"]
    if len(partner_names) > _MAX_NAMED_TERMS:
        rest = format_count(len(partner_names) - _MAX_NAMED_TERMS, "other term")
        partner_names[_MAX_NAMED_TERMS:] = [rest]
    cause = f"{names[dependent]!r} is constant on these rows, or nearly so"
    if partner_names:
        listed = " and ".join(filter(None, [", ".join(partner_names[:-1]), partner_names[-1]]))
        cause = f"{names[dependent]!r} is a linear function of {listed} on these rows, or nearly so"
    elif any(power > 1 for _, power in monomials[dependent]):
        cause = f"{names[dependent]!r} takes too few distinct values on these rows"
    monomial = monomials[dependent]
    if any(factor.kind == InputKind.SINUSOID for factor, _ in monomial):
        remedy = "use fewer harmonics, or a period that the rows resolve"
    elif dependent >= terms.polynomial.column_count:
        remedy = "omit a covariate"
    elif sum(power for _, power in monomial) > 1:
        remedy = "use a lower degree, or omit the term with powers"
        (factor, power), *other_factors = monomial
        has_no_other_input = all(monomials[c] <= {(factor, 1)} for c in partners)
        if power == 2 and not other_factors and has_no_other_input and len(variable_names) > 1:
            name = variable_names[basis.input_indices[factor]]
            remedy = f"{name!r} has two values, so give it in covariates (--covariate), or {remedy}"
    else:
        remedy = "omit a variable or a covariate" if terms.others else "omit a variable"
    return f"the terms are collinear: {cause}; {remedy}"
