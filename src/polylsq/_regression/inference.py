"""Confidence intervals, hypothesis tests and data weights, computed from a solution.

Terms are the orthonormal polynomials of `Solution.variance_curves`, and a chunk is a subset of the
series. Where `group_indices` is given, it assigns each point to one series.
"""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.errors import DataError
from polylsq._core.model_terms import Order
from polylsq._core.options import Y_DEPENDENT_RULES, Y_WEIGHT_RULES, NoiseSpec
from polylsq._core.pieces import HIGH_OFFSET, LOW_OFFSET
from polylsq._core.rows import EMPTY_ARRAY, as_floats, to_kernel_array
from polylsq._core.validation import check_choice, parse_integer, parse_real
from polylsq._core.validity import check_weights, compute_relative_sigma
from polylsq._regression.chebyshev import Curves, create_lines
from polylsq._regression.distributions import compute_t_tails
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.solving import Solution
from polylsq._regression.weight_rules import compute_rule_sigma
lazy from polylsq._regression import transformed
lazy from polylsq._regression.gram.levels import mark_absent_levels
lazy from polylsq._regression.knots.bands import move_knots
lazy from polylsq._regression.monotonic_range import mark_beyond_turning_points
lazy from polylsq._regression.piecewise.variance import compute_pointwise_terms

BANDS = ("confidence", "prediction", "simultaneous")
MORE_ROOTS = "..."  # the last item of a list of roots that was truncated

Functional = Callable[[Curves], Floats]  # linear in the curve, such as its value at some points
Broadcaster = Callable[[Array], Array]  # reshapes per-series values to match a functional's result


class EstimateStatus(enum.IntEnum):
    """Why an estimate from a fitted series is absent or qualified. The codes follow `FitStatus`."""

    MISSING = len(FitStatus)
    NO_DEGREES_OF_FREEDOM = enum.auto()
    NO_GROUP = enum.auto()
    UNREACHED = enum.auto()
    FLAT = enum.auto()
    MULTIPLE_ROOTS = enum.auto()
    UNBOUNDED = enum.auto()
    SPANS_TURNING_POINT = enum.auto()
    NO_LEVEL = enum.auto()
    INSIDE_JUMP = enum.auto()
    FLAT_PIECE = enum.auto()
    BEYOND_TURNING_POINT = enum.auto()
    CLIPPED = enum.auto()
    SINGULAR = enum.auto()
    POLE = enum.auto()
    NOT_POSITIVE = enum.auto()


_STATUS_TEXTS = {status.value: status.text for status in FitStatus} | {
    EstimateStatus.MISSING: "missing",
    EstimateStatus.NO_DEGREES_OF_FREEDOM: "no degrees of freedom",
    EstimateStatus.NO_GROUP: "no such group",
    EstimateStatus.UNREACHED: "never reached",
    EstimateStatus.FLAT: "flat curve",
    EstimateStatus.MULTIPLE_ROOTS: "{count} roots: {roots}",
    EstimateStatus.UNBOUNDED: "unbounded interval",
    EstimateStatus.SPANS_TURNING_POINT: "interval spans a turning point",
    EstimateStatus.NO_LEVEL: "no such level",
    EstimateStatus.INSIDE_JUMP: "inside a jump",
    EstimateStatus.FLAT_PIECE: "flat piece",
    EstimateStatus.BEYOND_TURNING_POINT: "beyond a turning point",
    EstimateStatus.CLIPPED: "clipped at 0",
    EstimateStatus.SINGULAR: "no finite derivative",
    EstimateStatus.POLE: "spans a pole",
    EstimateStatus.NOT_POSITIVE: "no weight for y <= 0",
}


@dataclasses.dataclass(slots=True)
class Band:
    """Estimates with their intervals. The arrays are shaped as the series, then the points."""

    value: Floats
    stderr: Floats
    low: Floats
    high: Floats
    extrapolated: Array
    status: Array  # `FitStatus` and `EstimateStatus` codes; it broadcasts against `value`
    bias: Floats | None = None  # the worst case under the bound on the highest derivative
    roots: Array | None = None  # a tuple of formatted roots where the status is MULTIPLE_ROOTS

    def get_arrays(self) -> dict[str, Array]:
        """The fields that are not None, by name, each shaped as `value`."""
        arrays = {name: getattr(self, name) for name in self.__slots__}
        if self.status.shape != self.value.shape:
            arrays["status"] = np.broadcast_to(self.status, self.value.shape)
        return {name: array for name, array in arrays.items() if array is not None}

    def map_arrays(self, function: Callable[[Array], Array]) -> Band:
        return Band(**{name: function(array) for name, array in self.get_arrays().items()})

    def format_statuses(self) -> Array:
        """The public status string of each value."""
        codes = np.where(np.isnan(self.stderr), EstimateStatus.NO_DEGREES_OF_FREEDOM, FitStatus.OK)
        codes = np.where(np.isnan(as_floats(self.value)), EstimateStatus.MISSING, codes)
        codes = np.where(self.status == FitStatus.OK, codes, self.status)
        texts = np.array(list(_STATUS_TEXTS.values()), object)[codes]
        if self.roots is not None:
            is_ambiguous = codes == EstimateStatus.MULTIPLE_ROOTS
            texts[is_ambiguous] = list(map(format_roots, self.roots[is_ambiguous]))
        return np.asarray(texts)


def format_roots(roots: tuple[str, ...]) -> str:
    template = _STATUS_TEXTS[EstimateStatus.MULTIPLE_ROOTS]
    count = f"more than {len(roots) - 1}" if roots[-1] == MORE_ROOTS else len(roots)
    return template.format(count=count, roots=", ".join(roots))


def predict(
    solution: Solution,
    at: Points,
    derivative: Order,
    band: str,
    level: float,
    w: Array | None,
    group_indices: Array | None = None,
) -> Band:
    """Evaluate the curves or a derivative at `at`, with intervals.

    `w` has the sigma or weight of each new observation, if the fit had them per point. With
    `group_indices`, the arrays have one axis. Points, sigmas and results are in the caller's units.
    """
    check_band(band, level, derivative)
    function = (
        transformed.predict_transformed if solution.model.has_transforms else predict_polynomial
    )
    return function(solution, at, derivative, band, level, w, group_indices)


def predict_polynomial(
    solution: Solution, at: Points, derivative: Order, band: str, level: float, w: Array | None,
    group_indices: Array | None = None, compute_band: Callable[..., Band] | None = None,
) -> Band:  # fmt: skip
    """As `predict`, on the scales of any transforms."""
    compute_band = compute_band or _compute_band
    arguments = solution, to_finite_points(at, "at"), derivative, band, level, w, group_indices
    result = compute_band(*arguments)
    pieces = solution.model.pieces
    if pieces and pieces.is_searched and np.sum(derivative) > pieces.continuity:
        # Within the interval of a jump, the true value may be that of the piece on either side.
        for limit in (LOW_OFFSET, HIGH_OFFSET):
            other = compute_band(*arguments, limit)
            result.low = np.minimum(result.low, other.low)
            result.high = np.maximum(result.high, other.high)
    if solution.model.monotonic and result.extrapolated.any():
        is_beyond = mark_beyond_turning_points(solution, arguments[1], group_indices)
        is_beyond &= result.extrapolated & (result.status == FitStatus.OK)
        result.status = np.where(is_beyond, EstimateStatus.BEYOND_TURNING_POINT, result.status)
    return result


def _compute_band(
    solution: Solution, at: Points, derivative: Order, band: str, level: float, w: Array | None,
    group_indices: Array | None, knot_limit: int | None = None,
) -> Band:  # fmt: skip
    """With `knot_limit`, the pieces change at that end of each knot's interval."""

    def compute_stderr(chunk: Solution) -> Floats:
        basis = ErrorBasis.from_solution(chunk, derivative)
        if knot_limit is not None:
            basis = basis._replace(terms=move_knots(basis.terms, chunk.equations, knot_limit))
        return basis.compute_stderr(at, group_indices)

    curves = solution.differentiate(solution.curves, derivative)
    if knot_limit is not None:
        curves = move_knots(curves, solution.equations, knot_limit)
    value = curves.evaluate(at, group_indices)
    chunks = (
        [chunk for _, chunk in solution.iterate_chunks()] if group_indices is None else [solution]
    )
    stderr = _concatenate_chunks(list(map(compute_stderr, chunks)))
    broadcast = functools.partial(broadcast_series, at=at, group_indices=group_indices)
    with np.errstate(invalid="ignore", over="ignore"):
        scale = stderr
        if band == "prediction":
            ratios = compute_observation_sigma(solution, at, group_indices, w)
            noise = broadcast(solution.prediction_sigma) * ratios
            scale = np.hypot(stderr, noise * broadcast(compute_quantile_ratios(solution, level)))
            stderr = np.hypot(stderr, noise) if solution.noise_model.adjusts_errors else scale
        half_width = scale * broadcast(compute_band_quantiles(solution, derivative, band, level))
        low, high = value - half_width, value + half_width
    is_extrapolated = mark_extrapolated(solution.observed_equations, at, group_indices)
    is_extrapolated = is_extrapolated & ~np.isnan(value)
    functional = operator.methodcaller("evaluate", at, group_indices)
    biases = [compute_max_bias(chunk, derivative, functional, broadcast) for chunk in chunks]
    bias = None if solution.model.bound is None else _concatenate_chunks(biases)
    status = broadcast(solution.status)
    if band == "prediction" and solution.noise.kind in Y_WEIGHT_RULES:
        status = np.where(value <= 0, EstimateStatus.NOT_POSITIVE, status)
    if solution.model.covariates and at.predictors:
        is_absent = mark_absent_levels(solution.equations, at, group_indices)
        status = np.where(is_absent & (status == FitStatus.OK), EstimateStatus.NO_LEVEL, status)
    return Band(value, stderr, low, high, is_extrapolated, status, bias)


def check_band(band: str, level: float, derivative: Order, bands: tuple[str, ...] = BANDS) -> None:
    check_choice(band, "band", bands)
    check_level(level)
    if band == "prediction" and derivative:
        raise ValueError(
            f"derivative={derivative} is not observed, so it has no prediction band; "
            "use band='confidence'"
        )


def to_finite_points(points: Points, name: str) -> Points:
    """Convert the values to a kernel array. Raise `DataError` if any is infinite."""
    points = points.map_values(to_kernel_array)
    for values in (points.values, *(column.values for column in points.predictors)):
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and np.isinf(values).any():
            raise DataError(f"{name} has an infinite value; give finite points")
    return points


def broadcast_series(per_series: Array, at: Points, group_indices: Array | None) -> Array:
    """Reshape per-series values so that they broadcast against values at the points."""
    if group_indices is None:
        return per_series.reshape(-1, *[1] * at.values.ndim)
    return per_series[group_indices]


def concatenate_bands(parts: list[Band], shape: tuple[int, ...]) -> Band:
    """Concatenate the bands of a solution's chunks, and reshape each array to `shape`."""
    arrays = [part.get_arrays() for part in parts]
    joined = {name: _concatenate_chunks([part[name] for part in arrays]) for name in arrays[0]}
    return Band(**{name: array.reshape(shape) for name, array in joined.items()})


def _concatenate_chunks(parts: list[Any]) -> Floats:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class ErrorBasis(NamedTuple):
    """The standard error of a curve is scale·|M·q(x)|, for stacked terms q and a factor M."""

    terms: Curves
    covariance_factors: Floats  # empty for M = I
    scales: Floats

    @classmethod
    def from_solution(
        cls, solution: Solution, derivative: Order, is_pointwise: bool = True
    ) -> ErrorBasis:
        """`compute_functional_stderr` across several pieces needs `is_pointwise=False`."""
        # Apply sigma's exponent first, as the error for sigma = 1 may overflow.
        mantissa, exponent = np.frexp(solution.unit_sigma)
        if solution.model.pieces and is_pointwise:
            stack = solution.differentiate(compute_pointwise_terms(solution), derivative)
            return cls(stack.scale_by_power_of_two(exponent), EMPTY_ARRAY, mantissa)
        terms = solution.differentiate(solution.variance_curves, derivative)
        factors = solution.covariance_factors
        if len(factors) and solution.model.has_auto_degree:  # usually some terms are unused
            term_count = int(solution.term_counts.max(initial=1))
            terms, factors = terms.truncate_stack(term_count), factors[:, :, :term_count]
            factors = factors[:, factors.any(axis=(0, 2))] if factors.any() else factors
        return cls(terms.scale_by_power_of_two(exponent), factors, mantissa)

    def compute_stderr(self, at: Points, group_indices: Array | None = None) -> Floats:
        """The standard error of the curve's values."""
        broadcast = functools.partial(broadcast_series, at=at, group_indices=group_indices)
        if len(self.covariance_factors):
            return self.compute_functional_stderr(
                lambda term: term.evaluate(at, group_indices), broadcast
            )
        stderr = self.terms.evaluate_norms(at, group_indices)
        with np.errstate(invalid="ignore", over="ignore"):
            stderr *= broadcast(self.scales)
        return stderr

    def compute_functional_stderr(self, functional: Functional, broadcast: Broadcaster) -> Floats:
        """The standard error of a functional. M multiplies values, as coefficients could cancel."""
        terms = [functional(term) for term in self.terms.unstack()]
        norms = np.zeros_like(terms[0])
        components: Iterable[Any] = terms
        if len(self.covariance_factors):
            rows = self.covariance_factors.swapaxes(0, 1)
            components = (
                sum(broadcast(row[:, j]) * term for j, term in enumerate(terms)) for row in rows
            )
        with np.errstate(invalid="ignore", over="ignore"):
            for component in components:
                np.hypot(norms, component, out=norms)
            return norms * broadcast(self.scales)


def compute_max_bias(
    solution: Solution, derivative: Order, functional: Functional, broadcast: Broadcaster
) -> Floats | None:
    """The bias from shrinking the highest term, if its constant derivative equals the bound."""
    if (model := solution.model).bound is None:
        return None
    highest_term = solution.variance_curves.unstack()[-1]
    highest_derivative = highest_term.differentiate(model.degree, model.unit).remove_centre()
    constant = highest_derivative.evaluate(Points(np.zeros(())))
    unit_bias = functional(solution.differentiate(highest_term, derivative)) / broadcast(constant)
    return np.asarray(broadcast(1 - solution.shrinkage[:, -1]) * model.bound * np.abs(unit_bias))


def create_offset_lines(equations: NormalEquations) -> Curves:
    """For each series, x minus the lowest fitted x."""
    return create_lines(equations.anchor, equations.x_low, equations.x_low_remainder)


def mark_extrapolated(
    equations: NormalEquations, at: Points, group_indices: Array | None = None
) -> Array:
    """Whether each point is outside the fitted range of each series, in any numeric input."""
    is_outside = _mark_outside_x_range(equations, at, group_indices)
    for column, ends in zip(at.predictors, equations.get_predictor_ranges(), strict=False):
        if ends is not None:
            points = Points(np.asarray(column.values), column.tick)
            past_low, past_high = (
                create_lines(end[:, 0], end[:, 1], 0.0).evaluate(points, group_indices)
                for end in ends.swapaxes(0, 1)
            )
            is_outside |= (past_low < 0) | (past_high > 0)
    return is_outside


def _mark_outside_x_range(
    equations: NormalEquations, at: Points, group_indices: Array | None
) -> Array:
    low_end = equations.x_low, equations.x_low_remainder
    ends = low_end, (equations.x_high, equations.x_high_remainder)
    if at.tick == 1 and equations.has_float_range:
        low, high = (broadcast_series(end, at, group_indices) for end, _ in ends)
        return np.asarray((at.values < low) | (at.values > high))
    # Only the kernel can subtract an anchor and a remainder exactly.
    past_low, past_high = (
        create_lines(equations.anchor, *end).evaluate(at, group_indices) for end in ends
    )
    return (past_low < 0) | (past_high > 0)


def compute_observation_sigma(
    solution: Solution, at: Points, group_indices: Array | None = None, w: Array | None = None
) -> Any:
    """A new observation's standard deviation, divided by `solution.prediction_sigma`.

    It covers every weighting and noise model, and broadcasts against the curve's values at `at`.
    It is NaN where a rule of y meets a curve that is not positive.
    """
    noise, x = solution.noise, as_floats(at.values)
    ratios = solution.noise_model.compute_noise_ratios(at, group_indices)
    if noise.kind not in Y_DEPENDENT_RULES:
        return ratios * compute_checked_sigma(noise, x, w)
    series = broadcast_series(np.arange(solution.series_count), at, group_indices)
    sigma = compute_rule_sigma(solution, x, solution.curves.evaluate(at, group_indices), series)
    return ratios * np.where(sigma > 0, sigma, np.nan)


def compute_checked_sigma(
    noise: NoiseSpec,
    x: Floats,
    w: Array | None,
    format_point: Callable[[int], str] = "point {}".format,
) -> Any:
    """Each point's standard deviation, in units of the noise at weight 1."""
    if not noise.is_weighted:
        return 1.0
    values = x if w is None else np.broadcast_arrays(as_floats(to_kernel_array(w)), x)[0]
    check_weights(noise, values, format_point)
    return compute_relative_sigma(noise, values)


def check_level(level: Any) -> None:
    if not 0 < parse_real(level, "level") < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}")


def compute_t_quantiles(dof: Floats, level: float) -> Floats:
    """Two-sided critical values of Student's t, which is normal for infinite `dof`."""
    distinct = np.unique(dof)  # each quantile is expensive
    return np.asarray(-special.stdtrit(distinct, (1 - level) / 2)[np.searchsorted(distinct, dof)])


def compute_band_quantiles(
    solution: Solution, derivative: Order, band: str, level: float
) -> Floats:
    dof = solution.error_dof
    if band != "simultaneous":
        return compute_t_quantiles(dof, level)
    # Scheffé's bound, over the terms that do not vanish in the derivative.
    term_counts = np.maximum(solution.count_varying_terms(derivative), 1)
    is_sigma_known, squared_quantiles = np.isinf(dof), np.empty(len(dof))
    squared_quantiles[is_sigma_known] = special.chdtri(term_counts[is_sigma_known], 1 - level)
    counts = term_counts[~is_sigma_known]
    squared_quantiles[~is_sigma_known] = counts * special.fdtri(counts, dof[~is_sigma_known], level)
    return np.asarray(np.sqrt(squared_quantiles))


def compute_quantile_ratios(solution: Solution, level: float) -> Floats:
    """The t quantile of a new observation's noise, divided by that of the curve.

    A noise model can leave the curve's variance far less certain than that of the noise itself.
    """
    if not solution.noise_model.adjusts_errors:
        return np.ones(solution.series_count)
    curve_dof = solution.error_dof
    noise_dof = np.maximum(solution.dof, curve_dof)
    return compute_t_quantiles(noise_dof, level) / compute_t_quantiles(curve_dof, level)


def compute_p_values(solution: Solution, coef: Floats, stderr: Floats) -> Floats:
    """Two-sided, for each coefficient being zero; NaN where the standard error is 0."""
    with np.errstate(all="ignore"):
        score = np.atleast_2d(np.where(stderr > 0, coef / stderr, np.nan))
    return compute_t_tails(solution.error_dof[:, None], score)


def compute_data_weights(
    solution: Solution, x: Points, w: Array | None, at: Points, derivative: int
) -> Floats:
    """Each y_i's weight in the estimate at `at`: w_i·Σ q_j(at)·q_j(x_i), for orthonormal q_j."""
    parse_integer(derivative, "derivative", 0)
    polynomials = solution.variance_curves.unstack()
    at_points = [
        q.differentiate(derivative, solution.model.unit).evaluate(at)[0] for q in polynomials
    ]
    with np.errstate(invalid="ignore", divide="ignore"):
        noise = compute_checked_sigma(solution.noise, as_floats(to_kernel_array(x.values)), w)
        at_data = np.nan_to_num([q.evaluate(x)[0] / noise / noise for q in polynomials])
    shrinkage = solution.shrinkage[0] if len(solution.shrinkage) else 1
    return np.asarray(np.stack(at_points, axis=-1) * shrinkage @ at_data)


def compute_chi_square_tails(solution: Solution) -> tuple[Floats, Floats]:
    """The lower and upper tail probabilities of SSR, if sigma and the degree are correct."""
    dof, chi_square = solution.dof, solution.ssr
    return special.chdtr(dof, chi_square), special.chdtrc(dof, chi_square)
