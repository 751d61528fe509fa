"""Phrases and numerical warnings that several reports share."""

import math
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Metadata, SigmaX
from polylsq._core.messages import OptionFormatter, format_count
from polylsq._core.model import MAX_TERMS, SANDWICH_ERRORS, Model, count_polynomial_terms
from polylsq._core.transforms import format_formula, restore_position, restore_range
from polylsq._core.x_axis import XAxis
from polylsq._output.formatting import Summary, escape_unprintable, format_number
from polylsq._regression.distributions import compute_f_tail
from polylsq._regression.inference import compute_chi_square_tails
from polylsq._regression.solving import Solution
lazy from polylsq._regression.gram.equations import GramEquations
lazy from polylsq._regression.gram.solver import GramSolver
lazy from polylsq._regression.piecewise.curves import PiecewiseCurves
lazy from polylsq._regression.piecewise.solver import PiecewiseSolver

_OVERFLOW_WARNING = (
    "some coefficients or covariances are too large for float64, and are infinite. The curve and "
    "its bands are valid. To avoid the overflow, choose an origin and unit near the data."
)
_UNDERFLOW_WARNING = (
    "some coefficients, standard errors or covariances are too small for float64, and have "
    "lost digits or become 0. The curve and its bands are valid. To avoid the underflow, choose a "
    "unit near the range of x, or rescale y."
)
_ZERO_SCALE_WARNING = (
    "most points lie exactly on the curve, so the robust scale and the standard errors are 0, and "
    "all other points are outliers. If y is coarsely rounded, use least squares, or give sigma."
)
_SANDWICH_WARNING = (
    "a point has leverage 1, so its residual cannot estimate the noise, and the robust standard "
    "errors are undefined. Use {}, or classical errors."
)
_COLLINEAR_DEGREE_WARNING = (
    "degree selection was limited, as the terms of a higher degree are collinear on these rows. "
    "Give a variable with few distinct values as a covariate, or give a degree for each variable."
)
_LONG_MEMORY_WARNING = (
    "the autocorrelation spans so much of the series that even HAC errors are too small. "
    "AR(1) errors allow for that: set errors to ar1."
)
_SMALLEST_NORMAL = float(np.finfo(float).tiny)
_SMALLEST_STDERR = math.sqrt(_SMALLEST_NORMAL)  # below this, a variance underflows
_DISPERSION_SIGNIFICANCE = 1e-3
_MIN_DEGREE_FOR_KNOTS = 9  # the default max_degree, less 1 as a symmetric curve has only odd terms
_LARGE_DOF = 1e6  # stands for the infinite degrees of freedom of a known sigma


def format_variables(metadata: Metadata) -> str:
    return escape_unprintable(f"{metadata.y_name} against {join_names(metadata.variable_names)}")


def join_names(names: list[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def describe_pieces(solution: Solution) -> str:
    """The part of a title that counts the pieces."""
    if not solution.model.pieces:
        return ""
    counts = solution.knot_counts[solution.is_fitted] + 1
    if not len(counts):
        return " in pieces"
    return (
        f" in {f'{counts.min():,} to ' * bool(np.ptp(counts))}{format_count(counts.max(), 'piece')}"
    )


def allows_knots(model: Model) -> bool:
    is_single = model.powers or model.through or model.is_fractional or model.has_x_errors
    return not (model.variables or is_single)


def mark_highest_degree(solution: Solution) -> Array:
    """A mask of the series for which knots, not a higher degree, are the remedy for curvature."""
    model = solution.model
    is_high = (solution.degree >= _MIN_DEGREE_FOR_KNOTS) & allows_knots(model)
    return np.asarray(is_high | bool(model.pieces))


def suggest_pieces(format_option: OptionFormatter) -> str:
    return f"fit pieces with {format_option('knot_count', 'auto')} and a degree from 1 to 3"


def describe_other_terms(model: Model) -> str:
    """The end of a title, which names the periods and covariates."""
    parts = [
        f"period {label}" + f" ({count} harmonics)" * (count > 1)
        for _, count, label in model.periods
    ]
    if names := [covariate.name for covariate in model.covariates]:
        parts.append(f"covariate{'s' * (len(names) > 1)} {join_names(names)}")
    return escape_unprintable("".join(f", {part}" for part in parts))


def describe_sigma_x(sigma_x: SigmaX, x_axis: XAxis) -> str:
    if sigma_x.value is None:
        return "a sigma_x per point"
    if x_axis.kind == "number":
        return f"sigma_x {format_number(sigma_x.value)}"
    return f"sigma_x {format_number(sigma_x.value / 1e9)} s"


def format_range(
    name: str, axis: XAxis, low: Fraction | float, high: Fraction | float,
    transform: str | None = None,
) -> str:  # fmt: skip
    """The range of an input, with enough digits to distinguish its ends, which have `transform`."""
    if transform == "reciprocal" and low < 0 < high:
        low, high = (restore_position(transform, end) for end in (low, high))
        return f"{escape_unprintable(name)} up to {low:g} and from {high:g}"
    low, high = restore_range(transform, low, high)
    if axis.kind == "number":
        offset = low / (high - low) if high > low else math.inf
        digits = 6 + round(math.log10(abs(float(offset)) + 1)) if -1e300 < offset < 1e300 else 17
        ends = [format_number(x if isinstance(x, int) else float(x), digits) for x in (low, high)]
    else:
        ends = [axis.format_position(x) for x in (low, high)]
    return f"{escape_unprintable(name)} from {ends[0]} to {ends[1]}"


def count_spare_terms(solution: Solution, model: Model | None = None) -> int:
    """How many terms the limit would leave unused, with the polynomial of `model`.

    By default it is the fitted one. An automatic degree is lowered to meet the limit, down to 1.
    """
    terms = solution.terms
    if model is None:
        model = (
            solution.model._replace(degree=1) if solution.model.has_auto_degree else solution.model
        )
    other_count = terms.piece.column_count - terms.polynomial.column_count
    return MAX_TERMS - other_count - count_polynomial_terms(model)


def describe_constraints(solution: Solution, metadata: Metadata) -> Summary:
    """The summary line for `through`, `fractions` or `bound`."""
    model, axis = solution.model, metadata.x_axis
    if model.through:
        fixed = sorted(
            (restore_position(model.x_transform, x), restore_position(model.y_transform, y))
            for x, y in model.through
        )
        points = (f"({axis.format_position(x)}, {format_number(float(y), 17)})" for x, y in fixed)
        return [("fixed", f"passes through {', '.join(points)}")]
    if not model.is_fractional:
        return []
    text = f"the optimal fraction of the degree-{model.degree} term"
    if model.fractions and any(fraction < 1 for fraction in model.fractions[:-1]):
        fractions = (format_number(fraction, 4) for fraction in model.fractions)
        text = f"{', '.join(fractions)} of the orthogonal terms"
    elif model.fractions or len(solution.shrinkage) == 1:
        text = f"{format_number(solution.shrinkage[0, -1], 4)} of the degree-{model.degree} term"
    if model.bound is not None:
        text += f", for derivative {model.degree} within ±{format_number(model.bound)}"
    return [("order", f"keeps {text}; the standard errors exclude the bias")]


def describe_scales(
    model: Model, metadata: Metadata, subject: str = "the terms, the noise and r2"
) -> Summary:
    """The summary line that says which numbers are on the scales of the transforms."""
    if not model.has_transforms:
        return []
    x_name, *others = metadata.variable_names
    names = join_names([format_formula(model.x_transform, x_name), *others])
    scales = escape_unprintable(
        f"{format_formula(model.y_transform, metadata.y_name)} against {names}"
    )
    return [("scale", f"{subject} are those of {scales}")]


def describe_monotonicity(solution: Solution) -> Summary:
    """The summary line that says whether `monotonic` changed the curve."""
    if not (direction := solution.model.monotonic):
        return []
    is_active = solution.is_constraint_active
    if not is_active.any():
        return [("shape", f"{direction}; the constraint is inactive, so it changes nothing")]
    scope = f" in {is_active.sum():,} of {len(is_active):,}" * (len(is_active) > 1)
    text = f"the constraint is active{scope}, and the errors and checks are those without it"
    return [("shape", f"{direction}; {text}")]


@np.errstate(all="ignore")
def find_monotonicity_warnings(
    solution: Solution, format_option: OptionFormatter
) -> dict[str, Array]:
    """As `find_numerical_warnings`, for the increase in SSR that `monotonic` causes.

    For a monotonic true curve, it is at most a chi-square variable of the terms other than the
    constant, times the largest factor by which the noise model inflates a variance.
    """
    if not (direction := solution.model.monotonic):
        return {}
    series = np.flatnonzero(solution.is_constraint_active)
    p = np.ones(solution.series_count)
    for span, chunk in solution.iterate_subset_chunks(series):
        sigmas = np.array([chunk.sigma, chunk.unconstrained.sigma]) / chunk.unit_sigma
        excess, factors = (sigmas[0] ** 2 - sigmas[1] ** 2) * chunk.dof, chunk.covariance_factors
        if len(factors):
            excess /= np.linalg.norm(np.nan_to_num(factors, posinf=0, neginf=0), 2, (1, 2)) ** 2
        counts, dof = np.maximum(chunk.term_counts - 1, 1), np.minimum(chunk.error_dof, _LARGE_DOF)
        p[series[span]] = compute_f_tail(counts, dof, np.maximum(excess, 0) / counts)
    warning = (
        f"the data contradict {format_option('monotonic', direction)}: it worsens the fit by more "
        "than noise explains. Check the direction, or omit the constraint."
    )
    return {warning: p < _DISPERSION_SIGNIFICANCE / max(len(p), 1)}


def describe_estimator(solution: Solution) -> Summary:
    """The summary line for a robust loss, or for sandwich errors."""
    model, counts = solution.model, solution.second_pass_counts  # of outliers, or of HAC lags
    if model.has_x_errors:
        return [("errors", "in x and y: weighted orthogonal distance regression")]
    if counts is None:
        text = f"{model.errors.upper()}, which allow for heteroscedasticity"
        return [("errors", text)] if model.errors in SANDWICH_ERRORS else []
    counts = counts[solution.is_fitted]
    if model.loss != "squared":
        outliers = format_count(counts.sum(), "outlier")
        treatment = "downweighted" if model.loss == "huber" else "ignored"
        return [("loss", f"{model.loss}; {outliers} past 4.685 sigma {treatment}")]
    max_lags = counts.max(initial=0)
    lags = f"{counts.min()} to " if (counts < max_lags).any() else ""
    lags += format_count(max_lags, "lag") + " (chosen from the residuals)" * (model.lags is None)
    return [("errors", f"HAC, which allow for heteroscedasticity and autocorrelation; {lags}")]


def find_numerical_warnings(solution: Solution, format_option: OptionFormatter) -> dict[str, Array]:
    """Map the text of each warning to a mask of the series that it applies to."""
    model, stderr = solution.model, solution.stderr
    counts = 0 if solution.second_pass_counts is None else solution.second_pass_counts
    outlier_counts = counts if model.loss != "squared" else 0
    chosen_lags = counts if model.errors == "hac" and model.lags is None else 0
    is_saturated = solution.error_dof == 0
    can_simplify = (is_saturated & (solution.term_counts > 1) & (solution.degree > 0)).any()
    can_simplify |= bool(model.pieces)
    has_nan_stderr = (np.isnan(stderr) & ~np.isnan(solution.coef)).any(axis=1) & ~is_saturated
    has_overflow = np.isinf(solution.coef) | (stderr > math.sqrt(np.finfo(float).max))
    max_degree_warning = (
        f"degree selection stopped at max_degree={model.degree}. Increase it, or inspect the "
        "residuals: these data may not follow a polynomial."
    )
    if model.has_auto_degree and mark_highest_degree(solution).any():
        max_degree_warning += f" If they do not, {suggest_pieces(format_option)}."
    higher_model = model._replace(degree=model.degree + 1)
    if model.has_auto_degree and count_spare_terms(solution, higher_model) < 0:
        max_degree_warning = (
            f"degree selection stopped at {model.degree}, as a higher degree exceeds the limit of "
            f"{MAX_TERMS} terms. Inspect the residuals, or use fewer variables."
        )
    smaller_model = "fewer knots" if model.pieces else "a lower degree"
    sandwich_warning = _SANDWICH_WARNING.format(smaller_model)
    if any(covariate.is_categorical for covariate in model.covariates):
        sandwich_warning += " If a level has only one row, combine it with another."
    saturated_warning = (
        "the fit has no residual degrees of freedom, so its uncertainty is unknown. "
        f"Give sigma, or use {smaller_model if can_simplify else 'more points'}."
    )
    return {
        max_degree_warning: model.has_auto_degree & (solution.degree == model.degree),
        _COLLINEAR_DEGREE_WARNING: _mark_collinear_next_degree(solution),
        saturated_warning: is_saturated,
        _ZERO_SCALE_WARNING: (solution.unit_sigma == 0) & (outlier_counts > 0),
        sandwich_warning: has_nan_stderr & (model.errors != "classical"),
        _LONG_MEMORY_WARNING: chosen_lags > np.maximum(solution.row_counts / 8, 2),
        _OVERFLOW_WARNING: np.asarray(has_overflow.any(axis=1)),
        _UNDERFLOW_WARNING: _find_underflow(solution),
    }


def _mark_collinear_next_degree(solution: Solution) -> Array:
    """A mask of the series whose automatic degree collinearity limited, not the number of rows."""
    model, term_counts = solution.model, solution.term_counts
    if not (model.has_auto_degree and model.variables):
        return np.zeros(solution.series_count, bool)
    counts = np.bincount(solution.terms.column_degrees).cumsum()  # of terms, up to each degree
    # Degree 0 can be chosen because degree 1 explains nothing and degree 2 was never tried.
    next_degrees = np.minimum(np.maximum(solution.degree + 1, 2), model.degree)
    next_counts = term_counts + counts[next_degrees] - counts[solution.degree]
    return np.asarray(
        (solution.max_term_counts < next_counts) & (solution.row_counts >= 2 * next_counts)
    )


def _find_underflow(solution: Solution) -> Array:
    """A mask of the series with underflow, ignoring the true zeros of an exact polynomial."""
    magnitudes = np.abs(solution.coef)
    if not ((magnitudes < _SMALLEST_NORMAL) | (solution.stderr < _SMALLEST_STDERR)).any():
        return np.zeros(solution.series_count, bool)
    is_noisy = solution.unit_sigma[:, None] > 0
    if solution.model.needs_gram:
        is_fitted, is_leading = _mark_gram_columns(solution)
    else:
        polynomial = solution.terms.univariate
        powers = np.arange(polynomial.column_count)
        is_fitted = np.isin(powers, polynomial.parameter_degrees)
        is_fitted = is_fitted & (powers <= solution.degree[:, None])
        # The highest non-zero Chebyshev term implies a non-zero coefficient of that power.
        is_nonzero = solution.curves.coefficients != 0
        is_leading = powers == np.where(is_nonzero, powers, -1).max(axis=1, keepdims=True)
    has_underflow = (magnitudes < _SMALLEST_NORMAL) & ((magnitudes > 0) | is_leading)
    is_fixed = (solution.stderr == 0) & bool(solution.model.is_fractional or solution.model.through)
    has_underflow |= is_noisy & (solution.stderr < _SMALLEST_STDERR) & ~is_fixed
    return np.asarray((has_underflow & is_fitted).any(axis=1))


def _mark_gram_columns(solution: Solution) -> tuple[Array, Array]:
    """Masks of the columns of `coef` that were fitted, and of those that cannot be 0."""
    solver, equations, terms = solution.solver, solution.equations, solution.terms.piece
    curves, piece_count = solution.curves, 1
    if solution.model.pieces:
        assert isinstance(solver, PiecewiseSolver) and isinstance(curves, PiecewiseCurves)
        piece_count, solver, curves = solver.piece_count, solver.piece_solver, curves.pieces
    assert isinstance(solver, GramSolver) and isinstance(equations, GramEquations)
    degrees, is_fitted = (
        np.array(terms.column_degrees),
        np.zeros((solution.series_count, terms.column_count), bool),
    )
    is_fitted[:, solver.term_columns] = solver.mark_fitted_terms(equations)
    columns = [solver.basis.column_indices[monomial] for monomial in terms.monomials]
    is_nonzero = curves.coefficients[:, columns] != 0
    top_degrees = np.where(is_nonzero, degrees, 0).max(axis=1, keepdims=True)
    is_leading = is_nonzero & (degrees == top_degrees) & (degrees > 0)
    is_fitted &= degrees <= solution.degree[:, None]
    return np.tile(is_fitted, piece_count), is_leading.reshape(solution.coef.shape)


def find_dispersion_warnings(solution: Solution, evidence: str) -> dict[str, Array]:
    """As `find_numerical_warnings`, for a two-sided chi-square test of the given sigma."""
    if not solution.noise.is_known:
        return {}
    lower_p, upper_p = compute_chi_square_tails(solution)
    is_testable, significance = solution.dof > 0, _DISPERSION_SIGNIFICANCE / max(len(lower_p), 1)
    if solution.model.loss != "squared":
        # A median-based scale varies more than chi-square predicts, and outliers inflate it.
        with np.errstate(over="ignore"):
            ratio = solution.sigma / (solution.noise.sigma or 1)
        is_testable &= (ratio < 1 / 2) | (ratio > 2)
        significance **= 2
    text = f"relative to sigma{evidence}, so the standard errors are too"
    suspect = "knots" if solution.model.pieces else "degree"
    p_by_warning = {
        f"the residuals are overdispersed {text} small. Check sigma and the {suspect}.": upper_p,
        f"the residuals are underdispersed {text} large. Check sigma.": lower_p,
    }
    return {warning: is_testable & (p < significance) for warning, p in p_by_warning.items()}
