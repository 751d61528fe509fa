"""Integrals of piecewise curves, with their standard errors.

An integral is a head, from its lower limit to the next knot, then whole pieces, and then a tail.
The whole pieces are added in blocks of 1, 2, 4, ..., so it takes logarithmic time, and does not
cancel as a difference of cumulative sums would.

With classical errors, the error of piece p is its local terms times a standard normal vector z_p.
The Gram matrix is banded, so the z_p are a Markov chain: two pieces are related only through what
they share at a knot, which is the continuous derivatives and the coefficients of other terms. Those
are A·z_p on the left and B·z_(p+1) on the right, so Cov(z_p, z_(p+1)) = pinv(A)·B.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from numpy.polynomial import chebyshev

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.threads import split_range
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.gram.basis import Inputs
from polylsq._regression.gram.surfaces import Surfaces
from polylsq._regression.gram.trend import get_coefficient_pairs
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.piecewise.solver import PiecewiseSolver
from polylsq._regression.piecewise.variance import select_terms
from polylsq._regression.polynomial import calculus
from polylsq._regression.solving import Solution

_CHUNK_CELLS = 2**22
_MIN_SINGULAR_VALUE = 1e-14  # relative; the row of an absent level is zero

Sums = tuple[Floats, ...]  # arrays with an item for each of several ranges of pieces


class _Spans(NamedTuple):
    """Intervals that are each within one piece."""

    pieces: Array  # indices into `PiecewiseCurves.pieces`
    starts: Floats  # relative to the centre of the piece
    widths: Floats

    def subset(self, rows: slice) -> _Spans:
        return _Spans(self.pieces[rows], self.starts[rows], self.widths[rows])


def integrate_pieces(
    solution: Solution, order: int, start: Points, stop: Points, widths: Floats
) -> tuple[Floats, Floats]:
    """The integrals and their standard errors, shaped as `widths`: the series, then the limits."""
    curves = solution.differentiate(solution.curves, order)
    assert isinstance(curves, PiecewiseCurves)
    heads, wholes, tails, signs = _split_intervals(curves, start, stop, widths.ravel())
    head, whole, tail = (
        calculus.integrate_spans(curves.polynomials, *spans) for spans in (heads, wholes, tails)
    )
    values = signs * _add_pieces(head, whole, tail, heads, tails) / float(solution.model.unit)
    stderr = _compute_stderr(solution, order, heads, wholes, tails)
    return values.reshape(widths.shape), stderr.reshape(widths.shape)


def _split_intervals(
    curves: PiecewiseCurves, start: Points, stop: Points, widths: Floats
) -> tuple[_Spans, _Spans, _Spans, Array]:
    """Return the heads, every whole piece, the tails, and -1 where the limits were swapped.

    An interval within one piece is a head, with a tail of zero width.
    """
    pieces, series_count = curves.polynomials, len(curves.records)
    series = np.arange(series_count).repeat(start.values.size)
    knots = curves.starts.reshape(-1, 2)
    next_knots = np.roll(knots, -1, axis=0)  # it is not used for the last piece of a series
    origins = [pieces.domains, *(np.column_stack([k, pieces.scale]) for k in (knots, next_knots))]
    limits = []
    for limit in (start, stop):
        points = Points(np.tile(limit.values.ravel(), series_count), limit.tick)
        indices = curves.locate_points(points, series)
        offsets = (calculus.compute_offsets(origin, points, indices) for origin in origins)
        limits.append(np.array([indices, *offsets]))
    is_swapped = limits[0][0] > limits[1][0]
    first, from_centre, _, from_next_knot = np.where(is_swapped, limits[1], limits[0])
    last, _, from_knot, _ = np.where(is_swapped, limits[0], limits[1])
    first, last, is_split = first.astype(np.int64), last.astype(np.int64), first != last
    starts = _subtract_centres(knots, pieces)
    return (
        _Spans(first, from_centre, np.where(is_split, -from_next_knot, widths)),
        _Spans(np.arange(len(knots)), starts, (next_knots - knots).sum(axis=1)),
        _Spans(last, starts[last], np.where(is_split, from_knot, 0)),
        np.where(is_swapped, -1, 1),
    )


def _subtract_centres(positions: Floats, pieces: Curves) -> Floats:
    """`positions` has a double-double for each piece."""
    return positions[:, 0] - pieces.anchor - pieces.centre + positions[:, 1]


def _append_blocks(
    totals: Sums, blocks: Sums, heads: _Spans, tails: _Spans, join: Callable[[Sums, Sums], Sums]
) -> None:
    """Join to each of `totals` the whole pieces between its head and its tail."""
    indices, counts = heads.pieces + 1, np.maximum(tails.pieces - heads.pieces - 1, 0)
    step = max(_CHUNK_CELLS // max(1, *(array[:1].size for array in blocks)), 1)
    for level in range(int(counts.max(initial=0)).bit_length()):
        if half := (1 << level) // 2:
            blocks = join(tuple(a[:-half] for a in blocks), tuple(a[half:] for a in blocks))
        selected = np.flatnonzero(counts >> level & 1)
        for rows in (selected[span] for span in split_range(len(selected), step)):
            joined = join(tuple(a[rows] for a in totals), tuple(a[indices[rows]] for a in blocks))
            for total, values in zip(totals, joined, strict=True):
                total[rows] = values
        indices[selected] += 1 << level


def _add_pieces(head: Floats, whole: Floats, tail: Floats, heads: _Spans, tails: _Spans) -> Floats:
    total = head + tail
    _append_blocks((total,), (whole,), heads, tails, lambda left, right: (left[0] + right[0],))
    return total


def _join_chains(left: Sums, right: Sums) -> Sums:
    """The arrays are the variance of a sum over pieces and its covariance with the next z.

    A block also has its covariance with its own first z, and that of the first z with the next.
    """
    (variance, forward, *rest), (right_variance, right_forward, backward, transition) = left, right
    variance = variance + right_variance + 2 * np.vecdot(forward, backward)
    forward = np.vecmat(forward, transition) + right_forward
    if not rest:
        return variance, forward
    return variance, forward, rest[0] + np.matvec(rest[1], backward), rest[1] @ transition


def _compute_stderr(
    solution: Solution, order: int, heads: _Spans, wholes: _Spans, tails: _Spans
) -> Floats:
    if not len(heads.pieces):
        return np.empty(0)
    solver, factors = solution.solver, solution.covariance_factors
    assert isinstance(solver, PiecewiseSolver)
    local_terms = None if len(factors) else solver.compute_local_terms(solution.equations)
    terms = select_terms(solution, local_terms) if local_terms else solution.variance_curves
    # Moving a searched knot makes this derivative's antiderivative jump, which its integral misses.
    is_difference = solver.terms.continuity < order - 1 <= solver.pieces.continuity
    terms = solution.differentiate(terms, order - is_difference)
    assert isinstance(terms, PiecewiseCurves)
    stacks, exponents = _get_stacks(terms)
    if len(factors):
        stacks = factors[:, None] @ stacks
    stacks, size = stacks.reshape(len(wholes.pieces), *stacks.shape[2:]), terms.basis.size
    scales, series_scales = terms.pieces.scale, terms.scale.repeat(terms.piece_count)

    def sum_terms(spans: _Spans, nodes: Floats, weights: Floats) -> Floats:
        """Sum each term at fractions `nodes` of each span. `weights` has a row for each span."""
        out = np.empty((len(spans.pieces), stacks.shape[1]))
        for rows in split_range(len(out), max(_CHUNK_CELLS // (stacks[0].size + size**2), 1)):
            pieces, starts, widths = spans.subset(rows)
            u = (starts[:, None] + widths[:, None] * nodes) * scales[pieces, None]
            moments = np.vecmat(weights[rows], chebyshev.chebvander(u, size - 1))
            out[rows] = np.matvec(stacks[pieces], moments)
        return out

    is_split = tails.pieces > heads.pieces
    if is_difference:
        ends, is_end = np.array([0.0, 1.0]), np.ones(len(is_split))
        head = sum_terms(heads, ends, np.column_stack([-is_end, ~is_split]))
        tail = sum_terms(tails, ends[1:], is_end[:, None] * is_split[:, None])
        whole, units = np.zeros(stacks.shape[:2]), np.ones(len(head))
    else:
        nodes, weights = calculus.compute_gauss_rule(size)
        head, whole, tail = (
            sum_terms(spans, nodes, np.outer(spans.widths * series_scales[spans.pieces], weights))
            for spans in (heads, wholes, tails)
        )
        units = series_scales[heads.pieces] * float(solution.model.unit)
    if local_terms:
        transitions = _compute_transitions(local_terms, solver.terms.continuity)
        forward = np.empty_like(head)
        for rows in split_range(len(head), max(_CHUNK_CELLS // transitions[0].size, 1)):
            forward[rows] = np.vecmat(head[rows], transitions[heads.pieces[rows]])
        variances = np.vecdot(head, head)
        blocks = np.vecdot(whole, whole), np.vecmat(whole, transitions), whole, transitions
        _append_blocks((variances, forward), blocks, heads, tails, _join_chains)
        variances += np.vecdot(tail, tail + 2 * forward)
        norms = np.sqrt(np.maximum(variances, 0))
    else:
        norms = np.linalg.norm(_add_pieces(head, whole, tail, heads, tails), axis=1)
    series = heads.pieces // terms.piece_count
    mantissas, sigma_exponents = np.frexp(solution.unit_sigma[series])
    return np.asarray(np.ldexp(norms * mantissas / units, exponents[series] + sigma_exponents))


def _get_stacks(terms: PiecewiseCurves) -> tuple[Floats, Array]:
    """Coefficients of shape (series, pieces, terms, columns), and each series' binary exponent."""
    shape, pieces = (len(terms.records), terms.piece_count), terms.pieces
    piece_exponents = pieces.exponent.reshape(shape)
    exponents = np.nan_to_num(np.fmax.reduce(piece_exponents, axis=1))
    stacks = pieces.coefficients.reshape(*shape, terms.stack_count, pieces.size)
    factors = np.exp2(piece_exponents - exponents[:, None])
    return stacks * factors[..., None, None], exponents.astype(np.int32)


def _compute_transitions(terms: PiecewiseCurves, continuity: int) -> Floats:
    """Cov(z_p, z_(p+1)) for each piece p. That of a series' last piece is meaningless."""
    pieces, stacks = terms.pieces.with_records(terms.pieces.records.copy()), _get_stacks(terms)[0]
    shared, knots = slice(1, pieces.size - terms.basis.model.degree), terms.starts.reshape(-1, 2)
    coefficients = stacks.reshape(len(knots), *stacks.shape[2:])[..., shared].mT
    get_coefficient_pairs(pieces)[:, :, shared] = 0
    indices, inputs = np.arange(len(knots)), np.zeros((terms.basis.input_count, len(knots)))
    following = np.roll(indices, -1)
    inputs[0] = knots[following, 0]
    # At the start of a short piece the derivatives cancel, so they need double-double arithmetic.
    at = Inputs(inputs, knots[following, 1][None])
    states = [coefficients], [coefficients[following]]
    for _ in range(continuity + 1):
        mantissas = pieces.scale_by_power_of_two(-pieces.exponent)
        assert isinstance(mantissas, Surfaces)
        for state, side in zip(states, (indices, following), strict=True):
            values = mantissas.evaluate_inputs(
                at, side, Quantity.VALUE, stack_count=stacks.shape[2]
            )
            state.append((values * np.exp2(pieces.exponent[side] - pieces.exponent)).T[:, None])
        pieces = pieces.differentiate_variables(1, [1])
    left, right = (np.nan_to_num(np.hstack(state), posinf=0, neginf=0) for state in states)
    norms = np.linalg.norm(left, axis=2, keepdims=True)
    norms[norms == 0] = 1
    return np.asarray(np.linalg.pinv(left / norms, _MIN_SINGULAR_VALUE) @ (right / norms))
