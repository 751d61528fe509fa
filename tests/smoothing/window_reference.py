"""Reference implementation of window fits: list each window's rows and fit them exactly."""

import copy
import math
from fractions import Fraction

import numpy as np
from oracle import ExactFit

from polylsq._core.options import NoiseSpec
from polylsq._core.sequences import Runs, WindowStatus
from polylsq._smoothing.windows import fit_windows


def build_runs(x, y, *, weights=None, sigma=None, bounds=None, unit=1):
    x, y = np.asarray(x), np.asarray(y, float).reshape(len(x), -1)
    w = None if weights is None else np.asarray(weights, float).reshape(len(x), -1)
    noise = NoiseSpec("sigma", sigma) if sigma else NoiseSpec("equal" if w is None else "weights")
    return Runs(x, y, w, np.array([0, len(x)] if bounds is None else bounds), noise, unit)


def list_window_rows(runs, window, row):
    run = np.searchsorted(runs.bounds, row, "right")
    start, end = map(int, runs.bounds[run - 1 : run + 1])
    if window.rows:
        if window.trailing:
            return list(range(max(start, row + 1 - window.rows), row + 1))
        rows, covered = np.arange(start, end), set()
        for tied_row in rows[runs.x[rows] == runs.x[row]].tolist():
            low = max(start, min(tied_row - window.rows // 2, end - window.rows))
            covered.update(runs.x[low : min(low + window.rows, end)].tolist())
        return rows[np.isin(runs.x[rows], list(covered))].tolist()
    x = dict(enumerate(map(Fraction, runs.x[start:end].tolist()), start))
    span = Fraction(window.span)
    if window.trailing:
        return [i for i in range(start, row + 1) if x[row] - span < x[i]]
    low = max(x[start], min(x[row] - span / 2, x[end - 1] - span))
    return [i for i in x if low <= x[i] <= low + span]


def assert_exact(runs, degree, window, *, rows=None, ahead=0, derivatives=None):
    """Compare `rows` (default: all) with exact fits. Return the states and maximum error ratio."""
    __tracebackhide__ = True
    derivatives = derivatives or range(min(degree, 2) + 1)
    states = fit_windows(runs, degree, window, derivatives, None, ahead=ahead)
    max_ratio = 0.0
    fitted = runs if runs.regressor is None else runs._replace(x=runs.regressor)
    for row in range(len(runs.x)) if rows is None else map(int, rows):
        window_rows = list_window_rows(runs, window, row)
        for column in range(runs.y.shape[1]):
            error = _compute_error_ratio(
                fitted, degree, window_rows, row, column, states, ahead, derivatives
            )
            assert error <= 1, f"row {row}, column {column}: {error:.3g} times the allowed error"
            max_ratio = max(max_ratio, error)
    return states, max_ratio


def _compute_error_ratio(runs, degree, window_rows, row, column, states, ahead, derivatives):
    x, y = runs.x[window_rows], runs.y[window_rows, column]
    w = np.ones(len(x)) if runs.w is None else runs.w[window_rows, min(column, runs.w.shape[1] - 1)]
    is_used = ~np.isnan(y) & (w > 0)
    x, y, w = x[is_used], y[is_used], w[is_used]
    value, stderr, dof, status = (part[row, column] for part in states[:4])
    if len(set(x.tolist())) <= degree:
        expected_status = (
            WindowStatus.TOO_FEW_POINTS if len(x) <= degree else WindowStatus.TOO_FEW_DISTINCT_X
        )
        assert status == expected_status, (row, status)
        assert np.isnan([*value, *stderr, dof]).all()
        return 0.0

    origin = runs.x[row].item()
    exact = ExactFit(x, y, degree, weights=w, origin=origin, unit=runs.unit)
    exact.known_noise = runs.noise.is_known
    unit_noise = copy.copy(exact)
    unit_noise.known_noise = True
    has_noise = exact.known_noise or exact.dof > 0
    at, max_ratio = np.array([Fraction(origin) + Fraction(ahead)]), 0.0
    unit_errors = [math.sqrt(w.max() * unit_noise.variance(at, d)[0]) for d in derivatives]
    min_magnitude = abs(y[y != 0]).min(initial=math.inf)
    if status == WindowStatus.ILL_CONDITIONED:  # valid only if a spike cancels in some result
        magnitudes = [abs(exact.value(at, d)[0]) for d in derivatives]
        assert max(min_magnitude, min(np.divide(magnitudes, unit_errors))) < 1e-19 * abs(y).max(), (
            row
        )
        assert np.isnan([*value, *stderr, dof]).all()
        return 0.0
    assert status == (WindowStatus.OK if has_noise else WindowStatus.NO_DEGREES_OF_FREEDOM), (
        row,
        status,
    )
    assert dof == exact.dof
    for k, derivative in enumerate(derivatives):
        expected = exact.value(at, derivative)[0]
        expected_stderr = math.sqrt(exact.variance(at, derivative)[0]) * (runs.noise.sigma or 1)
        # The resolution of double-double arithmetic, relative to the window's largest y.
        floor = 1e-28 * abs(y).max() * unit_errors[k]
        tolerance = max(1e-9 * expected_stderr if has_noise else 0, 4 * math.ulp(expected), floor)
        if has_noise:
            max_ratio = max(max_ratio, abs(stderr[k] - expected_stderr) / tolerance)
            assert not np.isnan(stderr[k])
        else:
            assert np.isnan(stderr[k])
        assert not np.isnan(value[k])
        # A spike raises `floor`, so cap the tolerance at the scale of the other readings.
        tolerance = min(
            tolerance,
            1e-9 * np.nanmax([expected_stderr, abs(expected), min_magnitude * unit_errors[k]]),
        )
        max_ratio = max(max_ratio, abs(value[k] - expected) / tolerance)
    return max_ratio
