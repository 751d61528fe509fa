"""Divides a table into continuous polynomial pieces, each as long as a tolerance allows.

The knots are rows. A piece starts at the value of the previous one, so it is that value plus
Σ c_k·(T_k(u) - T_k(-1)). These terms are a Haar system on the later rows, so the exchange algorithm
(Stiefel, 1959) finds the minimax coefficients. Its levelled error is a lower bound on the minimax
error, which rejects most pieces that are too long in one or two iterations.

The longest piece ends at the edge of the tolerance, which can be a poor start for the next one. A
knot therefore moves back along its piece if the next piece then ends at a later row.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from polylsq._core.dataset import Array, Floats
from polylsq._regression.polynomial.approximation import MAX_AMPLIFICATION

_MAX_BALANCED_PIECES = 20  # with more, the slack of the last piece is a small part of the total
_BALANCING_STEPS = 4
_MAX_EXCHANGES = 100
_CONVERGENCE_RATIO = 1.001  # of the maximum error to the levelled error


class Piece(NamedTuple):
    """A Chebyshev series on the x of rows `first` to `last`. The next piece may start earlier."""

    first: int
    last: int
    coef: Floats


@dataclass(frozen=True, eq=False)
class Segmenter:
    """The rows have distinct ascending x, as float64 or int64, and a positive tolerance each."""

    x: Array
    y: Floats
    tolerances: Floats
    degree: int

    @np.errstate(all="ignore")
    def find_pieces(self, max_count: int) -> list[Piece]:
        """Return at most `max_count` pieces, which end before the last row if more are needed."""
        final_row = len(self.x) - 1
        pieces = [self._find_longest(0, None, 0, final_row)]
        while pieces[-1].last < final_row and len(pieces) < max_count:
            pieces.append(self._find_next(pieces[-1]))
        return pieces

    def find_complete_pieces(self, max_count: int) -> list[Piece] | None:
        pieces = self.find_pieces(max_count)
        return pieces if pieces[-1].last == len(self.x) - 1 else None

    def balance_pieces(self, pieces: list[Piece]) -> list[Piece]:
        """Share the last piece's slack: bisect for a lower tolerance that needs no more pieces."""
        if not 1 < len(pieces) <= _MAX_BALANCED_PIECES:
            return pieces
        low, high = (1 - 1 / len(pieces)) ** (self.degree + 1), 1.0
        for _ in range(_BALANCING_STEPS):
            factor = math.sqrt(low * high)
            stricter = replace(self, tolerances=self.tolerances * factor)
            if balanced := stricter.find_complete_pieces(len(pieces)):
                pieces, high = balanced, factor
            else:
                low = factor
        return pieces

    def evaluate(self, piece: Piece, x: Array) -> Floats:
        return np.asarray(chebyshev.chebval(self._map_x(piece.first, piece.last, x), piece.coef))

    def _map_x(self, first: int, last: int, x: Array) -> Floats:
        """Map the x of rows `first` and `last` to -1 and 1, without overflow."""
        low, high = self.x[first], self.x[last]
        if x.dtype.kind == "f":
            return np.asarray((x / 2 - low / 2) / (high / 2 - low / 2) * 2 - 1)
        return np.asarray((x - low).view(np.uint64) / float(int(high) - int(low)) * 2 - 1)

    def _find_next(self, previous: Piece) -> Piece:
        length = previous.last - previous.first
        # The last zero of a smooth function's error is this fraction of the piece from its end.
        fraction = math.sin(math.pi / (4 * self.degree + 4)) ** 2
        offsets = sorted({0, int(length * fraction), int(length * 2 * fraction)})
        rows = previous.last - np.array(offsets)
        values = self.evaluate(previous, self.x[rows])
        best = self._find_longest(previous.last, values[0], previous.last, previous.last + length)
        for row, value in zip(rows[1:].tolist(), values[1:], strict=True):
            if best.last + 1 < len(self.x) and self._fit_piece(row, best.last + 1, value):
                other = self._find_longest(row, value, best.last, best.last + 1)
                best = other if other.last > best.last else best
        return best

    def _find_longest(self, first: int, value: float | None, low: int, guess: int) -> Piece:
        """The longest stable piece that starts at `value`. The search begins after row `low`."""
        piece = self._find_longest_piece(
            first, value, low, len(self.x), guess, needs_stability=False
        )
        if not self._is_stable(first, piece.last):
            piece = self._find_longest_piece(
                first, value, first, piece.last, piece.last, needs_stability=True
            )
        return piece

    def _find_longest_piece(
        self, first: int, value: float | None, low: int, high: int, guess: int,
        needs_stability: bool,
    ) -> Piece:  # fmt: skip
        """An exponential search from `guess`, then bisection, for a last row below `high`."""
        low, best = max(low, first + 1), None
        last, step = max(min(guess, high - 1), low + 1), (guess - first) // 32 + 1
        while high - low > 1:
            is_allowed = not needs_stability or self._is_stable(first, last)
            if is_allowed and (piece := self._fit_piece(first, last, value)):
                best, low, last = piece, last, last + step
            else:
                high, last = last, last - step
            step *= 2
            if not low < last < high:
                last = (low + high) // 2
        if best and best.last == len(self.x) - 1:  # it has slack, so minimise its error
            best = self._fit_piece(first, best.last, value, converges=True) or best
        return best or self._fit_piece(first, low, value) or self._connect_rows(first, value)

    def _connect_rows(self, first: int, value: float | None) -> Piece:
        """The line to the next row, which always meets the tolerance."""
        start, end = (self.y[first] if value is None else value) / 2, self.y[first + 1] / 2
        return Piece(first, first + 1, np.array([end + start, end - start]))

    def _build_design(self, first: int, last: int) -> Floats:
        """A row for each Chebyshev polynomial that the table's rows determine."""
        u = self._map_x(first, last, self.x[first : last + 1])
        design = np.empty((min(self.degree, last - first) + 1, len(u)))
        design[0], design[1] = 1, u
        for k in range(2, len(design)):
            design[k] = 2 * u * design[k - 1] - design[k - 2]
        return design

    def _is_stable(self, first: int, last: int) -> bool:
        design = self._build_design(first, last)
        grid = np.cos(np.outer(range(len(design)), np.linspace(0, np.pi, 4 * len(design))))
        try:
            terms = np.linalg.solve(np.linalg.cholesky(design @ design.T), grid)
        except np.linalg.LinAlgError:
            return False
        return bool((terms**2).sum(axis=0).max() <= MAX_AMPLIFICATION**2)

    def _fit_piece(
        self, first: int, last: int, value: float | None, converges: bool = False
    ) -> Piece | None:
        """A piece within the tolerances, if there is one. With `converges`, the minimax one."""
        design, rows = self._build_design(first, last), slice(first, last + 1)
        y, tolerances, at_start = self.y[rows], self.tolerances[rows], design[1:, 0]
        if value is not None:
            design, y, tolerances = design[1:, 1:] - at_start[:, None], y[1:], tolerances[1:]
        offset = y[0] if value is None else value
        try:
            coef = _solve_minimax(design / tolerances, (y - offset) / tolerances, converges)
        except np.linalg.LinAlgError:
            return None
        if coef is None:
            return None
        if value is not None:
            coef = np.append(-coef @ at_start, coef)
        coef[0] += offset
        return Piece(first, last, coef)


def _solve_minimax(design: Floats, y: Floats, converges: bool) -> Floats | None:
    """Coefficients with |y - coef·design| <= 1, or None."""
    size, row_count = design.shape
    if row_count == size:
        return np.asarray(np.linalg.solve(design.T, y), float)
    spare_count = row_count - size - 1
    reference = [
        k + round(spare_count * math.sin(math.pi / 2 * (k + 1) / (size + 1)) ** 2)
        for k in range(size + 1)
    ]
    system, best = np.ones((size + 1, size + 1)), None
    system[1::2, -1] = -1
    for _ in range(_MAX_EXCHANGES):
        system[:, :-1] = design[:, reference].T
        solution = np.linalg.solve(system, y[reference])
        coef, level = solution[:-1], float(solution[-1])
        if not abs(level) <= 1:
            break
        errors = y - coef @ design
        worst = int(np.abs(errors).argmax())
        if (error := abs(errors[worst])) <= 1:
            best = coef
            if not converges or error <= _CONVERGENCE_RATIO * abs(level):
                break
        if worst in reference:  # only rounding error is left
            break
        # Replace the neighbour whose error has the same sign, so that the signs still alternate.
        index = sum(row < worst for row in reference)
        index -= (errors[worst] > 0) != ((level > 0) == (index % 2 == 0))
        if index < 0:
            reference = [worst, *reference[:-1]]
        elif index > size:
            reference = [*reference[1:], worst]
        else:
            reference[index] = worst
    return best
