"""Calls the solver of piecewise polynomials, and joins its pieces into a record for each series.

`_kernels.piecewise.solver` defines local and dense terms. A knot that was searched for is a further
parameter. The derivative of the curve with respect to it breaks one more order of continuity, so
the Gauss-Newton covariance is that of the spline with one order less.
"""

import functools
from collections.abc import Iterator

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.model import MAX_TERMS, Model
from polylsq._core.options import NoiseSpec
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import piecewise as kernels
from polylsq._kernels.gram import layout
from polylsq._kernels.regression import records
from polylsq._kernels.regression.records import COEF, SolutionLayout
from polylsq._regression.gram import solver as gram_solver
from polylsq._regression.gram.surfaces import Surfaces
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.piecewise.equations import PiecewiseEquations
from polylsq._regression.terms.piecewise import PiecewiseTerms

_TASK_PIECES = 2**11


class PiecewiseSolver:
    """After a failure, a series' count of supported terms is the index of the piece that failed."""

    def __init__(self, equations: NormalEquations, model: Model, noise: NoiseSpec) -> None:
        assert isinstance(equations, PiecewiseEquations) and model.pieces
        self.piece_solver = piece = gram_solver.create_solver(
            equations, model._replace(pieces=None, has_auto_degree=False), noise
        )
        self.pieces, self.basis = model.pieces, equations.basis
        self.model = piece.model._replace(pieces=model.pieces._replace(table=None))
        self.piece_count = count = equations.piece_count
        continuity = max(model.pieces.continuity - model.pieces.is_searched, -1)
        self.terms = terms = PiecewiseTerms(piece.terms, count, continuity)
        header_width = self.create_curves(EMPTY_ARRAY).header_width
        curve, term_count = COEF + 2 * terms.column_count, terms.parameter_count
        ssr_table = curve + header_width + 2 * count * self.basis.size
        variance_curves = ssr_table + 2 * term_count
        loadings = variance_curves + header_width + 2 * count * self.basis.size * term_count
        exponents = loadings + terms.column_count * term_count
        self.layout = SolutionLayout(
            COEF + terms.column_count, curve, ssr_table, ssr_table + term_count, variance_curves,
            loadings, exponents, exponents + terms.column_count,
        )  # fmt: skip

    def create_curves(self, records: Floats) -> PiecewiseCurves:
        return PiecewiseCurves(records, self.basis, self.piece_count)

    def check_dense_limit(self, feature: str) -> None:
        """Refuse a feature that needs the covariance of all parameters together."""
        if (count := self.terms.parameter_count) > MAX_TERMS:
            raise ValueError(
                f"{feature} is limited to {MAX_TERMS} parameters, and this spline has {count:,}; "
                "use fewer knots"
            )

    def solve(
        self, equations: NormalEquations, refined_ssr: Floats, adjustments: Floats,
        term_counts: Floats, out: Floats, threads: int | None,
    ) -> bool:  # fmt: skip
        """The factors in `adjustments` must be 1. The whole `ssr_table` holds the final SSR."""
        assert isinstance(equations, PiecewiseEquations)
        if is_dense := out.shape[1] > self.layout.variance_curves:
            self.check_dense_limit("the covariance between pieces")

        def run_task(series: Array) -> None:
            part = equations.subset(series)
            ssr, shifts = (
                table[series] if len(table) else table for table in (refined_ssr, adjustments)
            )
            shifts = shifts[:, shifts.shape[1] // 2 :] if len(shifts) else shifts
            ssr = ssr[:, -1:].copy() if len(ssr) else ssr
            pieces, projections = self._solve_partition(part, ssr, shifts, is_dense)
            out[series] = self._join_pieces(part, pieces, projections, out.shape[1])

        map_tasks(run_task, list(self._partition_series(equations)), threads)
        return bool(out[:, [records.STATUS, records.IS_SSR_INACCURATE]].any())

    def compute_local_terms(self, equations: NormalEquations) -> PiecewiseCurves:
        """A short stack whose norm at each x is the classical standard error for sigma = 1."""
        assert isinstance(equations, PiecewiseEquations)
        header_width = self.create_curves(EMPTY_ARRAY).header_width
        stack_width = 2 * self.piece_count * self.basis.size * self.terms.piece.column_count
        out = np.zeros((equations.series_count, header_width + stack_width))
        for series in self._partition_series(equations):
            part, continuity = equations.subset(series), self.terms.continuity
            pieces, _ = self._run_kernel(part, continuity, EMPTY_ARRAY, EMPTY_ARRAY, False, True)
            stack = self._join_stack(part, pieces)
            out[series, : stack.shape[1]] = stack
        return self.create_curves(out)

    def _partition_series(self, equations: PiecewiseEquations) -> Iterator[Array]:
        """Yield the indices of some series that have the same piece count and the same levels."""
        if equations.series_count == 1:
            yield np.zeros(1, np.int64)
            return
        is_fitted = self.piece_solver.mark_fitted_terms(equations)
        patterns = np.column_stack([equations.knot_counts, is_fitted])
        kinds = np.zeros(len(patterns), np.int64)
        if (patterns != patterns[:1]).any():  # sorting the patterns is slow
            kinds = np.unique(patterns, axis=0, return_inverse=True)[1].ravel()
        step = max(_TASK_PIECES // self.piece_count // records.LANES, 1) * records.LANES
        for kind in range(kinds.max(initial=-1) + 1):
            series = np.flatnonzero(kinds == kind)
            yield from (series[span] for span in split_range(len(series), step))

    def _solve_partition(
        self, equations: PiecewiseEquations, ssr: Floats, shifts: Floats, is_dense: bool
    ) -> tuple[Floats, Floats]:
        continuity = self.pieces.continuity
        if continuity == self.terms.continuity:
            return self._run_kernel(equations, continuity, ssr, shifts, is_dense, is_dense)
        fits, projections = self._run_kernel(equations, continuity, ssr, shifts, False, False)
        ssr = np.where(fits[:, 0, records.SSR, None] == 0, 0, projections[:, -1:])
        pieces, terms = self._run_kernel(
            equations, self.terms.continuity, ssr, EMPTY_ARRAY, is_dense, is_dense
        )
        offsets = self._get_piece_layout(1)
        is_fitted = pieces[..., records.STATUS] == records.OK
        for fields in (slice(offsets.stderr), slice(offsets.curve, offsets.ssr_table)):
            pieces[is_fitted, fields] = fits[is_fitted, fields]
        terms[:, -1] = projections[:, -1]
        return pieces, terms

    def _get_piece_layout(self, stack_count: int) -> SolutionLayout:
        column_count, basis = self.terms.piece.column_count, self.basis
        return layout.get_solution_layout(
            column_count, stack_count + 1, basis.input_count, basis.size
        )

    def _run_kernel(
        self, equations: PiecewiseEquations, continuity: int, ssr: Floats, shifts: Floats,
        is_dense: bool, has_terms: bool,
    ) -> tuple[Floats, Floats]:  # fmt: skip
        """Return records of shape (series, pieces, fields), and the kernel's projections."""
        basis, solver, degree = self.basis, self.piece_solver, self.model.degree
        series_count, knot_count = equations.series_count, int(equations.knot_counts[0])
        is_fitted = solver.mark_fitted_terms(equations.subset(slice(1)))[0]
        fitted = np.compress(is_fitted, solver.term_columns)
        columns = np.append(solver.reported[np.sort(fitted)], basis.size)
        term_count = len(fitted) + knot_count * (degree - continuity)
        offsets = self._get_piece_layout(term_count if is_dense else len(fitted))
        width = offsets.end if has_terms else offsets.ssr_table
        out = np.empty((series_count * (knot_count + 1), width))
        projections = np.empty((series_count, term_count + 1))
        pieces = np.ascontiguousarray(equations.piece_records[:, : knot_count + 1])
        lost_dof = knot_count * (self.pieces.is_searched and continuity == self.pieces.continuity)
        kernels.solve_pieces(
            np.ascontiguousarray(equations.totals.records), pieces.reshape(len(out), -1),
            equations.get_breakpoints(knot_count).reshape(series_count, -1), solver.settings,
            basis.kinds, solver.domains, basis.chains, solver.reported, columns,
            _build_test_points(basis.size, degree), ssr,
            np.ascontiguousarray(shifts[:, :term_count]) if len(shifts) else shifts, projections,
            out, knot_count + 1, term_count, basis.size, degree - continuity, lost_dof, is_dense,
        )  # fmt: skip
        if any(basis.levels):
            solver.clear_absent_levels(
                equations.subset(np.arange(len(out)) // (knot_count + 1)), out
            )
        return out.reshape(series_count, knot_count + 1, width), projections

    def _join_pieces(
        self, equations: PiecewiseEquations, pieces: Floats, projections: Floats, width: int
    ) -> Floats:
        offsets, (series_count, piece_count) = self.layout, pieces.shape[:2]
        term_count, column_count = projections.shape[1] - 1, self.terms.piece.column_count
        source = self._get_piece_layout(term_count)

        def copy_columns(start: int, source_start: int) -> None:
            values = pieces[..., source_start : source_start + column_count]
            out[:, start : start + piece_count * column_count] = values.reshape(series_count, -1)

        out = np.zeros((series_count, width))
        out[:, :COEF], out[:, COEF : offsets.curve] = pieces[:, 0, :COEF], np.nan
        out[:, records.DIGITS] = pieces[..., records.DIGITS].min(axis=1)
        out[:, records.IS_SSR_INACCURATE] = pieces[..., records.IS_SSR_INACCURATE].max(axis=1)
        copy_columns(COEF, COEF)
        copy_columns(offsets.stderr, source.stderr)
        surfaces = pieces[..., source.curve : source.ssr_table]
        out[:, offsets.curve : offsets.ssr_table] = self._join_surfaces(equations, surfaces)
        out[:, offsets.ssr_table : offsets.orthonormal_coefficients] = projections[:, -1:]
        if width > offsets.variance_curves:
            out[:, offsets.orthonormal_coefficients :][:, :term_count] = projections[:, :-1]
            stack = self._join_stack(equations, pieces)
            out[:, offsets.variance_curves :][:, : stack.shape[1]] = stack
            loadings = pieces[..., source.loadings : source.exponents - column_count]
            loadings = loadings.reshape(series_count, piece_count, term_count, column_count)
            shape = series_count, self.terms.parameter_count, self.piece_count, column_count
            table = out[:, offsets.loadings : offsets.exponents].reshape(shape)
            table[:, :term_count, :piece_count] = loadings.swapaxes(1, 2)
            copy_columns(offsets.exponents, source.exponents)
        self._mark_failures(equations, pieces, out)
        return out

    def _join_stack(self, equations: PiecewiseEquations, pieces: Floats) -> Floats:
        """Join the terms of the pieces, without the last, which stands for the curve."""
        first, second = self._get_piece_layout(0), self._get_piece_layout(1)
        source = self._get_piece_layout((pieces.shape[2] - first.end) // (second.end - first.end))
        stop = source.loadings - 2 * self.basis.size
        return self._join_surfaces(equations, pieces[..., source.variance_curves : stop])

    def _join_surfaces(self, equations: PiecewiseEquations, surfaces: Floats) -> Floats:
        padded = np.zeros((len(surfaces), self.piece_count, surfaces.shape[2]))
        padded[:, : surfaces.shape[1]] = surfaces
        pieces = Surfaces(padded.reshape(-1, padded.shape[2]), self.basis)
        header = surfaces[:, 0, : pieces.header_width].copy()
        header[:, : records.SCALE + 1] = equations.compute_maps()[:, 0]
        starts = equations.get_breakpoints(self.piece_count - 1)[:, :-1]
        return PiecewiseCurves.from_pieces(pieces, header, starts).records

    def _mark_failures(self, equations: PiecewiseEquations, pieces: Floats, out: Floats) -> None:
        """Give a series the status of its first empty piece, or else of its first failed one."""
        statuses = pieces[..., records.STATUS]
        is_empty = equations.piece_records[:, : pieces.shape[1], records.COUNT] == 0
        is_failed = (statuses != records.OK).any(axis=1) | is_empty.any(axis=1)
        lacks_knots = ~is_failed & (equations.knot_counts < self.pieces.required_count)
        is_failed |= lacks_knots
        if not (is_failed := is_failed | (equations.has_invalid_value != 0)).any():
            return
        index = (statuses != records.OK).argmax(axis=1)
        status = statuses[np.arange(len(index)), index]
        # The dependent B-spline ends in this piece, so later rows cannot determine it.
        last_piece = pieces[:, 0, records.SUPPORTED_TERMS] // (
            self.model.degree - self.terms.continuity
        )
        index = np.where(status == records.TOO_FEW_DISTINCT, last_piece, index)
        index = np.where(is_empty.any(axis=1), is_empty.argmax(axis=1), index)
        status = np.where(is_empty.any(axis=1) | lacks_knots, records.TOO_FEW_POINTS, status)
        status = np.where(equations.has_invalid_value != 0, records.BAD_VALUE, status)
        out[is_failed, records.SSR :] = np.nan
        out[is_failed, records.IS_SSR_INACCURATE : records.SSR] = 0, -1, -1, 0
        out[is_failed, records.STATUS] = status[is_failed]
        out[is_failed, records.SUPPORTED_TERMS] = np.minimum(index, pieces.shape[1] - 1)[is_failed]


@functools.lru_cache(maxsize=32)
def _build_test_points(size: int, degree: int) -> Floats:
    """The design rows at which accuracy is measured: Chebyshev points, and each other column."""
    other_count = size - degree - 1
    angles = np.linspace(0, np.pi, 4 * degree + 1)[:, None] * np.arange(degree + 1)
    points = np.zeros((len(angles) + other_count, size))
    points[:, 0] = 1
    points[: len(angles), 1 + other_count :] = np.cos(angles[:, 1:])
    points[len(angles) :, 1 : 1 + other_count] = np.eye(other_count)
    return points
