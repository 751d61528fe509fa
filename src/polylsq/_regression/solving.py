"""Solves the normal equations, and names the fields of the result.

A record is one series' row of results; `_kernels.regression.records` defines its layout. Terms are
the polynomials that are orthonormal on a series' weighted rows.
"""

import copy
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Literal, Protocol

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.model import SANDWICH_ERRORS, Model, Order
from polylsq._core.options import NoiseSpec
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._core.threads import split_range
from polylsq._kernels.regression import records
from polylsq._kernels.regression.records import (
    COEF,
    DEGREE,
    LARGE_SAMPLE_ROWS_PER_TERM,
    SolutionLayout,
)
from polylsq._regression.chebyshev import Curves
from polylsq._regression.fit_status import STATUS_TEXTS, FitStatus, mark_failed
from polylsq._regression.moments_solver import get_moments_solver
from polylsq._regression.noise.model import CLASSICAL, NoiseHistory, NoiseKind, NoiseModel
from polylsq._regression.normal_equations import NormalEquations, RecordField
from polylsq._regression.terms import ModelTerms
lazy from polylsq._regression import monotonic
lazy from polylsq._regression.gram import solver as gram_solver
lazy from polylsq._regression.noise.auto_weights import AutoWeights
lazy from polylsq._regression.piecewise.equations import PiecewiseEquations
lazy from polylsq._regression.piecewise.solver import PiecewiseSolver

ITERATIVE_DIGITS = 12  # the robust and the monotonic iterations use float64
_MIN_MEDIAN_ROWS = 100  # below this, the median residual is too imprecise for Student's t
_CHUNK_CELLS = 2**22  # the maximum float64 count in the full records of one chunk of series
_KIND_NAMES = np.array([kind.name.lower() for kind in NoiseKind], object)


class Solver(Protocol):
    """Solves one kind of normal equations for one model."""

    model: Model  # with every origin resolved
    layout: SolutionLayout

    @property
    def terms(self) -> ModelTerms: ...

    def create_curves(self, records: Floats) -> Curves: ...

    def solve(
        self, equations: NormalEquations, refined_ssr: Floats, adjustments: Floats,
        term_counts: Floats, out: Floats, threads: int | None,
    ) -> bool:  # fmt: skip
        """Fill `out`, and return whether any series failed or has an inaccurate SSR.

        `adjustments` has a factor for each projection and then a shift, which change the curve but
        not its statistics.
        """


class Solution:
    """The least-squares solution of each series. Each field has an item for each series.

    A series that was not fitted has degree and dof -1, and NaN in the other statistics. The
    covariance factors take far more memory than the rest, so they are computed on demand.
    """

    __slots__ = (
        "_full_records",
        "_observed_equations",
        "auto_weights",
        "equations",
        "has_flagged_series",
        "history",
        "model",
        "noise",
        "noise_model",
        "origin",
        "records",
        "refined_ssr",
        "second_pass_counts",
        "shrinkage",
        "solver",
        "unconstrained_records",
    )

    dof = RecordField(records.DOF)
    ssr = RecordField(records.SSR)
    sigma = RecordField(records.SIGMA)  # estimated from the residuals, at weight 1
    r2 = RecordField(records.R2)
    digits = RecordField(records.DIGITS)  # the accurate decimal digits of the curve

    def __init__(
        self,
        equations: NormalEquations,
        model: Model,
        noise: NoiseSpec,
        refined_ssr: Floats = EMPTY_ARRAY,
        threads: int | None = None,
        depth: Literal["brief", "ssr", "full"] = "brief",
        noise_model: NoiseModel = CLASSICAL,
        second_pass_counts: Array | None = None,
        observed_equations: NormalEquations | None = None,
        auto_weights: AutoWeights | None = None,
    ) -> None:
        """Solve each series.

        With `depth="ssr"`, the records include the SSR for each count of terms, and with "full"
        the covariance factors too.
        `refined_ssr` replaces `ssr_table` where it is not NaN. `second_pass_counts` has the outlier
        counts of a robust fit, or the lags of HAC. A NaN covariance factor marks a robust fit that
        failed. `has_flagged_series` is set if a series failed or has an inaccurate SSR.
        With errors in x, `equations` are those of the pseudo-rows, and `second_pass_counts` has the
        iterations, or is negative without convergence.
        """
        if model.y_transform:
            noise = model.transform_noise(noise)
        if direction := model.monotonic:
            model = model._replace(monotonic=None)
        self.equations, self.model, self.noise = equations, model, noise
        self.auto_weights = auto_weights
        self.unconstrained_records = EMPTY_ARRAY  # set if `constrain` changes a series
        self.refined_ssr, self.second_pass_counts = refined_ssr, second_pass_counts
        self._observed_equations = observed_equations
        origin = model.origin
        self.origin = self.observed_equations.find_lowest_x() if origin is None else origin
        self.solver: Solver
        if model.pieces:
            self.solver = PiecewiseSolver(equations, model, noise)
        elif model.needs_gram:
            self.solver = gram_solver.create_solver(equations, model, noise)
            self.model = model = model._replace(degree=self.solver.model.degree)
        else:
            self.solver = get_moments_solver(model, noise, self.origin)
        layout = self.solver.layout
        width = layout.ssr_table
        if depth != "brief":
            width = layout.orthonormal_coefficients if depth == "ssr" else layout.end
        self.shrinkage, self.noise_model = EMPTY_ARRAY, noise_model
        if model.is_fractional:
            unshrunk = Solution(equations, model.without_fractions, noise, threads=threads)
            self.shrinkage = _compute_shrinkage(unshrunk, model)
            shrinkage = self.shrinkage[:, None] * np.eye(self.terms.parameter_count)
            self.noise_model = CLASSICAL._replace(sandwich=shrinkage)
        self.records, self.has_flagged_series = self._solve(width, threads)
        self._full_records = self.records if depth == "full" else None
        self.history: NoiseHistory | None = None  # earlier analysis; set in a fit from moments
        if self.noise_model is not CLASSICAL or auto_weights:
            self._update_stderr()
        if direction:
            self.constrain(direction)

    def constrain(self, direction: str | None) -> Solution:
        """Make each curve monotonic, in place. The degree and the errors must be final."""
        if direction:
            self.model = self.model._replace(monotonic=direction)
            monotonic.constrain_curves(self)
        return self

    @property
    def unconstrained(self) -> Solution:
        """The fit without `monotonic`, to which the errors and the choice of degree belong."""
        if not self.model.monotonic:
            return self
        fit = copy.copy(self)
        fit.model, fit.unconstrained_records = self.model._replace(monotonic=None), EMPTY_ARRAY
        if len(self.unconstrained_records):
            fit.records = self.unconstrained_records
        return fit

    @property
    def is_constraint_active(self) -> Array:
        """Whether `monotonic` changed each series' curve."""
        fields = slice(self.solver.layout.curve, self.solver.layout.ssr_table)
        is_changed = self.records[:, fields] != self.unconstrained.records[:, fields]
        return np.asarray(self.is_fitted & is_changed.any(axis=1))

    def _update_stderr(self) -> None:
        """Replace the solver's classical standard errors with those of the noise model."""
        noise_model = self.noise_model
        if len(noise_model.sandwich) or self.auto_weights:
            series, adjusted = np.arange(len(self.records)), self
        elif noise_model.adjusts_errors:
            series = noise_model.listed_series
            adjusted = self if len(series) == len(self.records) else self.subset(series)
        else:
            return
        for span, chunk in adjusted.iterate_chunks():
            loadings, exponents = chunk.compute_loadings()
            with np.errstate(over="ignore", under="ignore"):
                stderr = np.ldexp(np.linalg.norm(loadings, axis=1), exponents)
            self.stderr[series[span]] = np.where(np.isnan(chunk.coef), np.nan, stderr)

    def set_noise_model(self, model: Model, noise_model: NoiseModel) -> None:
        """Set both models and update `stderr`. `model` may differ from the old in `errors` only."""
        self.model, self.noise_model = model, noise_model
        self._update_stderr()

    def set_auto_weights(self, auto_weights: AutoWeights) -> None:
        """Allow for the uncertainty of the weights, and fail the series that have none."""
        self.auto_weights, self._full_records = auto_weights, None
        self.has_flagged_series |= self._mark_unweighted(self.records)
        self._update_stderr()

    def _mark_unweighted(self, out: Floats) -> bool:
        assert self.auto_weights
        failed = ~self.auto_weights.is_estimated & (out[:, records.STATUS] == records.OK)
        mark_failed(out, failed, FitStatus.TOO_FEW_FOR_WEIGHTS)
        return bool(failed.any())

    def apply_term_counts(self, noise_model: NoiseModel) -> None:
        """Re-solve the series whose automatic degree `noise_model` sets. Errors stay classical."""
        self.noise_model = noise_model._replace(is_applied=False)
        term_counts = noise_model.term_counts
        series = np.flatnonzero((term_counts != 0) & (term_counts != self.term_counts))
        if self.model.has_auto_degree and len(series):
            width = self.records.shape[1]
            self.records[series], is_flagged = self.subset(series)._solve(width, None)
            self.has_flagged_series |= is_flagged
            self._full_records = None

    def solve_all_terms(self) -> Solution:
        """Return the fit with every term that the data determine, and classical errors."""
        every_term = NoiseModel.with_term_count(self.series_count, self.terms.parameter_count)
        model = self.solver.model.classical
        return Solution(self.equations, model, self.noise, noise_model=every_term)

    def solve_adjusted(self, adjustments: Floats) -> Floats:
        """Return brief records with classical errors, for the `adjustments` of `Solver.solve`."""
        return self._solve(self.solver.layout.ssr_table, None, adjustments)[0]

    def _solve(
        self, width: int, threads: int | None, adjustments: Floats = EMPTY_ARRAY
    ) -> tuple[Floats, bool]:
        if len(self.shrinkage):
            adjustments = np.hstack([self.shrinkage, np.zeros_like(self.shrinkage)])
        model, out = self.model, np.empty((len(self.equations.records), width))
        term_counts = EMPTY_ARRAY
        if model.has_auto_degree and self.noise_model.is_analyzed:
            term_counts = self.noise_model.term_counts
        is_flagged = self.solver.solve(
            self.equations, self.refined_ssr, adjustments, term_counts, out, threads
        )
        if model.loss != "squared":
            is_flagged |= self._finalize_robust(out)
        if self.auto_weights:
            is_flagged |= self._mark_unweighted(out)
        if model.has_x_errors and self.second_pass_counts is not None:
            mark_failed(out, is_failed := self.second_pass_counts < 0, FitStatus.NOT_CONVERGED)
            is_flagged |= bool(is_failed.any())
        return out, is_flagged

    def _finalize_robust(self, out: Floats) -> bool:
        """Cap the digits, and mark failed robust fits. Return whether there are any."""
        np.minimum(out[:, records.DIGITS], ITERATIVE_DIGITS, out=out[:, records.DIGITS])
        failed = np.isnan(self.covariance_factors[:, 0, 0]) & (out[:, records.STATUS] == records.OK)
        mark_failed(out, failed, FitStatus.NOT_ROBUST)
        return bool(failed.any())

    def subset(self, series: Any) -> Solution:
        """The series at a slice or an array of indices, without solving again."""
        selected = copy.copy(self)
        selected.equations = self.equations.subset(series)
        if self._observed_equations:
            selected._observed_equations = self._observed_equations.subset(series)
        selected.records, selected._full_records = self.records[series], None
        selected.refined_ssr, selected.shrinkage, selected.unconstrained_records = (
            extra[series] if len(extra) else EMPTY_ARRAY
            for extra in (self.refined_ssr, self.shrinkage, self.unconstrained_records)
        )
        selected.noise_model = self.noise_model.subset(series)
        selected.auto_weights = self.auto_weights and self.auto_weights.subset(series)
        selected.history = self.history and self.history.subset(series)
        selected.second_pass_counts = (
            None if self.second_pass_counts is None else self.second_pass_counts[series]
        )
        return selected

    def iterate_chunks(self) -> Iterator[tuple[slice, Solution]]:
        """Yield chunks of the series, as covariance factors take far more memory than moments."""
        spans = split_range(len(self.records), max(_CHUNK_CELLS // self.solver.layout.end, 1))
        return ((span, self if len(spans) == 1 else self.subset(span)) for span in spans)

    def iterate_subset_chunks(self, series: Array) -> Iterator[tuple[slice, Solution]]:
        """Yield chunks of a subset, each with its slice of `series`; none if `series` is empty."""
        return self.subset(series).iterate_chunks() if len(series) else iter(())

    def refine(self, series: Array, ssr_table: Floats) -> None:
        """Solve `series` again with a more accurate `ssr_table`."""
        if not len(self.refined_ssr):
            self.refined_ssr = np.full((len(self.records), ssr_table.shape[1]), np.nan)
        self.refined_ssr[series], self._full_records = ssr_table, None
        self.records[series] = self.subset(series)._solve(self.records.shape[1], None)[0]
        self._update_stderr()

    def discard_noise(self) -> None:
        """Mark the residuals as approximation error, so that every standard error is 0."""
        self.sigma[:], self.dof[:] = 0, math.inf

    @property
    def terms(self) -> ModelTerms:
        """The design columns, up to the highest degree that the model allows."""
        return self.solver.terms

    @property
    def fitted_terms(self) -> ModelTerms:
        """The design columns of a single series, up to its own degree."""
        return self.terms.truncate(self.get_degree())

    def get_degree(self, series: int = 0) -> int:
        return int(self.records[series, DEGREE])

    @property
    def fitted_columns(self) -> slice | Array:
        """The columns of `coef` that a single series has: none above its own degree."""
        if self.model.pieces:
            piece_count = 1 + int(self.knot_counts[0])
            return slice(piece_count * self.terms.piece.column_count)
        if not self.model.has_auto_degree:
            return slice(None)
        terms = self.terms
        fitted_count = terms.polynomial.truncate(self.get_degree()).column_count
        if not terms.others:
            return slice(fitted_count)
        return np.delete(
            np.arange(terms.column_count), slice(fitted_count, terms.polynomial.column_count)
        )

    @property
    def knot_counts(self) -> Array:
        """The number of knots of each series of a piecewise model."""
        assert isinstance(self.equations, PiecewiseEquations)
        return self.equations.knot_counts

    @property
    def covariance_factors(self) -> Floats:
        factors = self.noise_model.covariance_factors
        if not self.auto_weights:
            return factors
        return factors @ self.auto_weights.factors if len(factors) else self.auto_weights.factors

    @property
    def coef(self) -> Floats:
        return self.records[:, COEF : self.solver.layout.stderr]

    @property
    def stderr(self) -> Floats:
        return self.records[:, self.solver.layout.stderr : self.solver.layout.curve]

    @property
    def series_count(self) -> int:
        return len(self.records)

    @property
    def status(self) -> Array:
        """The integer value of each series' `FitStatus`."""
        return self.records[:, records.STATUS].astype(np.intp)

    def get_status(self, series: int = 0) -> FitStatus:
        return FitStatus(int(self.records[series, records.STATUS]))

    @property
    def status_texts(self) -> Array:
        return np.array(list(STATUS_TEXTS.values()), object)[self.status]

    @property
    def is_fitted(self) -> Array:
        return np.asarray(self.records[:, records.STATUS] == records.OK)

    @property
    def reported_sigma(self) -> Floats:
        """The scalar `sigma` that was given, or else the estimate."""
        known_sigma = self.noise.sigma
        return np.where(self.is_fitted, known_sigma, np.nan) if known_sigma else self.sigma

    @property
    def variance_parameters(self) -> dict[str, Floats]:
        """s0, s1 and p by name under weights="auto", and otherwise nothing."""
        weights = self.auto_weights
        return weights.compute_parameters(self.sigma.copy()) if weights else {}

    @property
    def residual_exponent(self) -> Floats:
        """`projections` is in units of 2**residual_exponent, and `ssr_table` in their square."""
        return self.curves.exponent + self.equations.weight_exponent / 2

    @property
    def is_ssr_inaccurate(self) -> Array:
        """Whether cancellation left SSR with too few digits, so that it needs the residuals."""
        return np.asarray(self.records[:, records.IS_SSR_INACCURATE] != 0)

    @property
    def degree(self) -> Array:
        return self.records[:, DEGREE].astype(np.int64)

    @property
    def max_term_counts(self) -> Array:
        """How many terms the data can determine."""
        return self.records[:, records.SUPPORTED_TERMS].astype(np.int64)

    @property
    def row_counts(self) -> Array:
        return self.equations.row_counts

    @property
    def dropped_counts(self) -> Array:
        return self.equations.dropped_counts

    @property
    def observed_equations(self) -> NormalEquations:
        """Sums with the range of the observed x, which errors in x shift in `equations`."""
        return self._observed_equations or self.equations

    def get_exact_x_range(self, series: int) -> tuple[Fraction | float, Fraction | float]:
        """The lowest and the highest fitted x."""
        return self.observed_equations.get_exact_x_range(series)

    @property
    def x_offsets(self) -> Floats:
        """A row for each series: its lowest and highest x minus its anchor."""
        if (observed := self._observed_equations) is None:
            return self.equations.x_offsets
        return observed.x_offsets + (observed.anchor - self.equations.anchor)[:, None]

    @property
    def curves(self) -> Curves:
        layout = self.solver.layout
        return self.solver.create_curves(self.records[:, layout.curve : layout.ssr_table])

    def differentiate(self, curves: Curves, order: Order) -> Curves:
        """A derivative of `curves`, per unit of each variable."""
        if not order:
            return curves
        units = [variable.unit for variable in self.model.list_variables()]
        return curves.differentiate_variables(order, units)

    @property
    def ssr_table(self) -> Floats:
        """SSR with 1, 2, ... terms, in the solver's units and not clamped at 0."""
        layout = self.solver.layout
        has_table = self.records.shape[1] >= layout.orthonormal_coefficients
        source = self.records if has_table else self._get_full_records()
        return source[:, layout.ssr_table : layout.orthonormal_coefficients]

    @property
    def projections(self) -> Floats:
        """The projection of y onto each orthonormal term. Its square is the reduction in SSR."""
        layout = self.solver.layout
        return self._get_full_records()[:, layout.orthonormal_coefficients : layout.variance_curves]

    @property
    def variance_curves(self) -> Curves:
        """The orthonormal terms. Their norm is the classical standard error for sigma = 1."""
        layout = self.solver.layout
        stack = self._get_full_records()[:, layout.variance_curves : layout.loadings]
        return self.solver.create_curves(stack)

    @property
    def covariance(self) -> Floats:
        if len(self.records) == 1:  # chunking would cost as much as a small fit
            return self._compute_covariance()
        return np.concatenate([chunk._compute_covariance() for _, chunk in self.iterate_chunks()])

    def _compute_covariance(self) -> Floats:
        loadings, exponents = self.compute_loadings()
        with np.errstate(over="ignore", under="ignore"):
            mantissas = np.einsum("sjk,sjl->skl", loadings, loadings)
            covariance = np.ldexp(mantissas, exponents[:, :, None] + exponents[:, None, :])
        if self.model.needs_gram:  # the coefficients of a level or a piece that a series lacks
            is_absent = np.isnan(self.coef)
            covariance[is_absent[:, :, None] | is_absent[:, None, :]] = np.nan
        return np.asarray(covariance)

    def compute_loadings(self) -> tuple[Floats, Array]:
        """A factor L of the coefficients' covariance L'L, and each column's binary exponent."""
        layout, full_records = self.solver.layout, self._get_full_records()
        terms = self.solver.terms
        shape = (len(full_records), terms.parameter_count, terms.column_count)
        loadings = full_records[:, layout.loadings : layout.exponents].reshape(shape)
        raw_exponents = full_records[:, layout.exponents :]
        exponents = np.where(np.isfinite(raw_exponents), raw_exponents, 0).astype(np.int32)
        with np.errstate(over="ignore", invalid="ignore"):  # reports warn of non-finite errors
            factors = self.covariance_factors
            return factors @ loadings if len(factors) else loadings, exponents

    @property
    def error_dof(self) -> Floats:
        """The degrees of freedom of Student's t for each series: infinite for known errors."""
        dof, noise_model = self.dof, self.noise_model
        if self.model.has_sandwich:
            return dof
        if self.noise.is_known:
            dof = np.full_like(dof, np.inf)
        if not noise_model.adjusts_errors:
            return dof
        effective = noise_model.effective_dof
        return np.where(effective > 0, effective, dof)

    @property
    def noise_kinds(self) -> Array:
        """The name of the noise model that each series' errors allow for."""
        kinds = np.zeros(len(self.records), np.intp)
        if self.model.errors in ("ar1", "hac"):
            kinds += NoiseKind.AUTOCORRELATED
        elif self.model.errors in SANDWICH_ERRORS:
            kinds += NoiseKind.HETEROSCEDASTIC
        elif self.model.errors == "auto":
            kinds += self.noise_model.kinds
        return np.asarray(_KIND_NAMES[kinds])

    @property
    def unit_sigma(self) -> Floats:
        """The standard deviation of the noise at weight 1, on which the errors are based."""
        if self.noise.is_known:
            return np.full(len(self.records), self.noise.sigma or 1.0)
        return self.unconstrained.sigma

    @property
    def prediction_sigma(self) -> Floats:
        """The standard deviation of a new observation at weight 1, for prediction bands.

        A small-sample robust fit uses the scale of its standard errors, not the median residual.
        """
        if self.model.loss == "squared" or self.noise.is_known:
            return self.unit_sigma
        large_size = np.maximum(LARGE_SAMPLE_ROWS_PER_TERM * self.term_counts, _MIN_MEDIAN_ROWS)
        factors = np.where(self.row_counts < large_size, self.covariance_factors[:, 0, 0], 1)
        return self.unit_sigma * factors

    @property
    def term_counts(self) -> Array:
        """The number of independent parameters that were fitted."""
        if self.solver.model.needs_gram:  # a series may lack some levels
            counts = self.row_counts - self.dof
            if (pieces := self.model.pieces) and pieces.is_searched and pieces.continuity < 0:
                counts = counts - self.knot_counts  # a jump's position is in `dof`, but has no term
            return np.where(self.is_fitted, counts, 0).astype(np.int64)
        return self.terms.univariate.count_parameters(self.degree)

    def count_varying_terms(self, order: Order) -> Array:
        """The number of each series' parameters on which a derivative of this order depends."""
        if not order and self.terms is self.solver.terms:
            return self.term_counts
        degrees, indices = np.unique(np.maximum(self.degree, 0), return_inverse=True)
        terms = map(self.terms.truncate, degrees.tolist())
        counts = [part.parameter_count - part.count_vanishing_parameters(order) for part in terms]
        if not self.model.pieces:
            return np.array(counts, np.int64)[indices]
        # The count is linear in the knots, of which a series may have fewer than its batch.
        piece, max_knots = (
            self.terms.piece,
            self.terms.column_count // self.terms.piece.column_count - 1,
        )
        first = piece.parameter_count - piece.count_vanishing_parameters(order)
        per_knot = (np.array(counts)[indices] - first) // max(max_knots, 1)
        return np.asarray(first + per_knot * self.knot_counts)

    def _get_full_records(self) -> Floats:
        if self._full_records is None:
            self._full_records = self._solve(self.solver.layout.end, None)[0]
        return self._full_records


def _compute_shrinkage(unshrunk: Solution, model: Model) -> Floats:
    """`model.fractions`, or a²/(a² + C) for a highest derivative with bound a and variance C."""
    shape = unshrunk.series_count, unshrunk.terms.parameter_count
    shrinkage = np.ones(shape) * (model.fractions or 1)
    if model.fractions is None:
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            error = unshrunk.stderr[:, -1] * float(math.factorial(model.degree))
            shrinkage[:, -1] = np.nan_to_num(1 / (1 + (error / (model.bound or 0)) ** 2))
    return shrinkage
