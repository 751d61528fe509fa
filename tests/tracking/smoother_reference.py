"""The fixed-interval smoother as generalised least squares, in 1,024-bit ball arithmetic.

The signal is a polynomial with a flat prior, plus an integrated Wiener process that starts at the
first x. This shares no code with the package.
"""

import math

import numpy as np
from flint import arb, arb_mat, ctx

PRECISION = 1024


def compute_covariance(s, t, order_s, order_t, degree):
    """The covariance of derivative `order_s` at s and `order_t` at t, at unit process noise."""
    a, b = degree - order_s, degree - order_t
    if s > t:
        s, t, a, b = t, s, b, a
    terms = (
        math.comb(b, k) * (t - s) ** (b - k) * s ** (a + k + 1) / (a + k + 1) for k in range(b + 1)
    )
    return sum(terms) / (math.factorial(a) * math.factorial(b))


def build_system(x, y, variance, degree, process_noise):
    """Return the times, the measured rows, and the covariance matrix bordered by the design."""
    times = [arb(value) - arb(x[0].item()) for value in x.tolist()]
    rows = np.flatnonzero(~np.isnan(y)).tolist()
    variance, size = np.broadcast_to(variance, len(x)), len(rows) + degree + 1
    matrix = arb_mat(size, size)
    for i, row in enumerate(rows):
        for j, other in enumerate(rows[: i + 1]):
            covariance = compute_covariance(times[row], times[other], 0, 0, degree)
            matrix[i, j] = matrix[j, i] = covariance * process_noise
        matrix[i, i] += float(variance[row])
        for k in range(degree + 1):
            matrix[i, len(rows) + k] = matrix[len(rows) + k, i] = times[row] ** k
    return times, rows, matrix


def smooth_exactly(x, y, variance, degree, process_noise, orders):
    """Return the derivatives of `orders` and their standard errors, as rows by orders."""
    with ctx.workprec(PRECISION):
        times, rows, matrix = build_system(x, y, variance, degree, process_noise)
        targets = [(time, order) for time in times for order in orders]
        cross = arb_mat(
            [
                [compute_covariance(t, times[row], d, 0, degree) * process_noise for row in rows]
                + [math.perm(k, d) * t ** max(k - d, 0) for k in range(degree + 1)]
                for t, d in targets
            ]
        )
        gains = matrix.solve(cross.transpose(), algorithm="approx")
        results = []
        for j, (t, d) in enumerate(targets):
            explained = sum(gains[i, j] * cross[j, i] for i in range(matrix.nrows()))
            error = compute_covariance(t, t, d, d, degree) * process_noise - explained
            value = sum(gains[i, j] * float(y[row]) for i, row in enumerate(rows))
            results.append((float(value), float(error.sqrt())))
    return np.transpose(results).reshape(2, len(x), -1)


def compute_deviance(x, y, variance, degree, process_noise):
    """Return -2 times the restricted log likelihood, up to a constant."""
    with ctx.workprec(PRECISION):
        _, rows, matrix = build_system(x, y, variance, degree, process_noise)
        data = arb_mat([[value] for value in [*y[rows].tolist(), *[0] * (degree + 1)]])
        misfit = (data.transpose() * matrix.solve(data))[0, 0]
        return float(abs(matrix.det()).log() + misfit)
