"""Exact least squares for a spline, in truncated powers. It shares no code with polylsq."""

import math

import numpy as np
from design_oracle import ExactDesign, as_rationals
from flint import arb, fmpq, fmpq_mat
from oracle import as_rational


def solve_spline(x, y, degree, knots, continuity, weights=None, others=()):
    """The coefficients are flat: each piece's powers of x, and then those of the columns `others`.

    The maxima in the bounds are over the rows and 4·degree + 1 points of each piece.
    """
    x, y, knots = as_rationals(x), as_rationals(y), list(as_rationals(knots))
    weights = np.full(len(y), fmpq(1)) if weights is None else as_rationals(weights)
    # Each function is (x - start)**power in the pieces from `first` on.
    functions = [(0, min(x), power) for power in range(degree + 1)]
    for index, knot in enumerate(knots):
        functions += [(index + 1, knot, power) for power in range(continuity + 1, degree + 1)]

    def build_row(value, piece, extra_columns):
        return [
            (value - start) ** p * int(piece >= first) for first, start, p in functions
        ] + extra_columns

    rows = [
        build_row(value, sum(value >= knot for knot in knots), [column[i] for column in others])
        for i, value in enumerate(x)
    ]
    ends, grid = [min(x), *knots, max(x)], list(rows)
    for piece in range(len(knots) + 1):
        for angle in np.linspace(0, np.pi, 4 * degree + 1):
            fraction = as_rational(round(512 + 512 * math.cos(angle)) / 1024)
            value = ends[piece] + (ends[piece + 1] - ends[piece]) * fraction
            grid.append(build_row(value, piece, [column[0] for column in others]))
    expansion = []
    for piece in range(len(knots) + 1):
        for k in range(degree + 1):
            expansion.append([
                math.comb(p, k) * (-start) ** (p - k) if piece >= first and p >= k else 0
                for first, start, p in functions
            ] + [0] * len(others))  # fmt: skip
        expansion += np.eye(len(rows[0]), dtype=int)[len(functions) :].tolist()

    design, points, expansion = fmpq_mat(rows), fmpq_mat(grid), fmpq_mat(expansion)
    weighted = fmpq_mat([[v * w for v in row] for row, w in zip(rows, weights, strict=True)])
    inverse = (weighted.transpose() * design).inv()
    unknowns = inverse * (weighted.transpose() * fmpq_mat([[value] for value in y]))
    curve = np.array((points * unknowns).entries(), object)
    ssr = sum(weights * (y - curve[: len(y)]) ** 2)
    influence, variance = inverse * points.transpose(), ssr / max(len(y) - len(rows[0]), 1)
    covariance = expansion * inverse * expansion.transpose()
    weight_bound, columns = len(y) * max(weights), range(expansion.nrows())
    y_range = max(max(y) - min(y), max(curve) - min(curve))
    variances = (np.array(influence.tolist(), object) * np.array(grid, object).T).sum(axis=0)
    return ExactDesign(
        (expansion * unknowns).entries(),
        np.array([float(arb(covariance[k, k] * variance).sqrt()) for k in columns]),
        float(ssr),
        np.array([float(value) for value in curve[: len(y)]]),
        np.array([
            float(weight_bound * y_range * max(map(abs, row)))
            for row in (expansion * influence).tolist()
        ]),
        float(weight_bound * max(variances)),
        1e-26 * float(weight_bound * y_range**2),
    )  # fmt: skip
