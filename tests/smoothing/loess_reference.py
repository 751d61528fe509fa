"""Reference implementation of kernel-weighted windows, in 120-digit decimal arithmetic."""

import math
from decimal import Decimal, localcontext
from typing import NamedTuple

import numpy as np

from polylsq._core.sequences import WindowStatus
from polylsq._smoothing.windows import fit_windows

to_decimals = np.frompyfunc(Decimal, 1, 1)


class ReferenceFit(NamedTuple):
    status: WindowStatus
    value: list = ()  # of each derivative
    stderr: list = ()
    dof: float = math.nan  # Satterthwaite's
    leverage: float = math.nan  # at the weight 1


def invert_matrix(matrix):
    size = len(matrix)
    rows = np.hstack([matrix, to_decimals(np.eye(size))])
    for j in range(size):
        rows[j] /= rows[j, j]
        for k in set(range(size)) - {j}:
            rows[k] -= rows[k, j] * rows[j]
    return rows[:, size:]


def fit_reference(runs, degree, window, row, column=0):
    with localcontext(prec=120):
        return _fit_reference(runs, degree, window, row, column)


def _fit_reference(runs, degree, window, row, column):
    run = np.searchsorted(runs.bounds, row, "right")
    rows = np.arange(*runs.bounds[run - 1 : run + 1])
    weights = np.broadcast_to(1.0 if runs.w is None else runs.w, runs.y.shape)[:, column]
    rows = rows[~np.isnan(runs.y[rows, column]) & (weights[rows] > 0)]
    count = math.floor(window.fraction * len(rows) + 1e-7) if window.fraction else window.rows
    rows = rows[rows <= row] if window.trailing else rows
    offsets = to_decimals(runs.x[rows].astype(object)) - Decimal(runs.x[row].item())
    if window.span:
        bandwidth = Decimal(window.span) / (1 if window.trailing else 2)
    else:
        bandwidth = max(sorted(abs(offsets))[:count], default=0)
    if bandwidth == 0 and min(len(rows), count) > 1:
        return ReferenceFit(WindowStatus.TOO_FEW_DISTINCT_X)
    is_inside = abs(offsets) < bandwidth
    rows, u = rows[is_inside], offsets[is_inside] / (bandwidth or 1)
    if len(rows) <= degree:
        return ReferenceFit(WindowStatus.TOO_FEW_POINTS)
    if len(set(u)) <= degree:
        return ReferenceFit(WindowStatus.TOO_FEW_DISTINCT_X)

    kernel = (1 - abs(u) ** 3) ** 3 if window.kernel == "tricube" else 1 - u * u
    y, w = to_decimals(runs.y[rows, column]), to_decimals(weights[rows])
    design = np.stack([u**k if k else u * 0 + 1 for k in range(degree + 1)], 1)
    a, b, c = ((design.T * (w * kernel**power)) @ design for power in (1, 2, 3))
    inverse = invert_matrix(a)
    coefficients, ratio = inverse @ (design.T @ (w * kernel * y)), inverse @ b
    dof, variance = 0, Decimal("NaN")
    if len(rows) > degree + 1:
        divisor = kernel.sum() - ratio.trace()
        spread = (kernel**2).sum() - 2 * (inverse @ c).trace() + (ratio @ ratio).trace()
        dof = divisor**2 / spread
        variance = (w * kernel * (y - design @ coefficients) ** 2).sum() / divisor
    if runs.noise.is_known:
        variance = Decimal(runs.noise.sigma or 1) ** 2
    factors = [math.factorial(k) * (Decimal(runs.unit) / bandwidth) ** k for k in range(degree + 1)]
    deviations = [(variance * entry).sqrt() for entry in (ratio @ inverse).diagonal()]
    return ReferenceFit(
        WindowStatus.NO_DEGREES_OF_FREEDOM if variance.is_nan() else WindowStatus.OK,
        (coefficients * factors).astype(float),
        (np.array(deviations) * factors).astype(float),
        float(dof),
        float(inverse[0, 0]),
    )


def assert_matches_reference(runs, degree, window, rows=None):
    """Compare `rows` (default: all) to 1e-9 standard errors. Return the largest error ratio."""
    __tracebackhide__ = True
    count, max_ratio = min(degree, 2) + 1, 0.0
    states = fit_windows(runs, degree, window, range(count), None)
    for row in range(len(runs.x)) if rows is None else rows:
        for column in range(runs.y.shape[1]):
            expected = fit_reference(runs, degree, window, row, column)
            value, stderr, dof, status = (part[row, column] for part in states[:4])
            assert status == expected.status, (row, column, status, expected.status)
            if status > WindowStatus.NO_DEGREES_OF_FREEDOM:
                assert np.isnan([*value, *stderr, dof]).all()
                continue
            expected_value, expected_stderr = expected.value[:count], expected.stderr[:count]
            tolerance = np.fmax(1e-9 * expected_stderr, 4 * np.spacing(abs(expected_value)))
            ratios = abs(value - expected_value) / np.maximum(tolerance, 1e-100)
            if status == WindowStatus.OK:
                ratios = np.maximum(ratios, abs(stderr - expected_stderr) / tolerance)
            else:
                assert np.isnan(stderr).all()
            assert ratios.max() <= 1, f"row {row}, column {column}: error ratios {ratios}"
            assert dof <= expected.dof * (1 + 1e-6), (row, column, dof, expected.dof)
            max_ratio = max(max_ratio, ratios.max())
    return max_ratio
