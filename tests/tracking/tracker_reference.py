"""Reference implementation of the trackers: refit the rows in memory in high precision.

Every estimate is a weighted sum of the readings. This module solves the normal equations for those
weights, and computes the covariance, bias and degrees of freedom from their definitions.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from flint import arb, arb_mat, arb_poly, ctx, fmpq

import polylsq as pls

MAX_GAP = 200 / math.log(2)  # a longer gap, in half-lives, clears the memory


class ReferenceState(NamedTuple):
    state: np.ndarray
    cov: np.ndarray  # for known or estimated noise
    bias: np.ndarray
    floor: np.ndarray  # resolution of double-double arithmetic, relative to the largest reading
    noise: float
    dof: float


def to_arb(number):
    return arb(fmpq(*Fraction(number).as_integer_ratio()))


def create_diagonal(values):
    matrix = arb_mat(len(values), len(values))
    for i, value in enumerate(values):
        matrix[i, i] = value
    return matrix


def to_float_array(matrix):
    assert all(entry.is_finite() for entry in matrix.entries()), "ctx.workprec is too low"
    return np.array([[float(entry) for entry in row] for row in matrix.tolist()])


def fit_reference(
    t, z, p, at, degree, *, sigma=None, half_life=None, process_noise=None, fractions=None,
    bound=None, unit=1,
):  # fmt: skip
    """Return the state at time `at`. `p` is each row's precision; `sigma` is the noise at p = 1."""
    with ctx.workprec(3000 if process_noise else 1500):
        u = [to_arb((Fraction(time) - Fraction(at)) / Fraction(unit)) for time in t]
        decay = [arb(2) ** ((v - u[-1]) * to_arb(unit) / to_arb(half_life or 1)) for v in u]
        decay_weights = decay if half_life else [arb(1)] * len(u)
        error_covariance, y = (
            create_diagonal([1 / to_arb(precision) for precision in p]),
            arb_mat([[to_arb(v)] for v in z]),
        )
        weights = create_diagonal(
            [
                decay_weight * to_arb(precision)
                for decay_weight, precision in zip(decay_weights, p, strict=True)
            ]
        )
        if process_noise:
            error_covariance += _compute_process_covariance(u, degree) * (
                to_arb(process_noise) / to_arb(sigma) ** 2
            )
            weights = error_covariance.inv()

        def build_design(order):
            return arb_mat([[v**k / math.factorial(k) for k in range(order + 1)] for v in u])

        def build_estimator(order):
            """Return the estimator matrix of a fit of degree `order`, padded with zero rows."""
            if order < 0:
                return arb_mat(degree + 1, len(u))
            weighted_design = build_design(order).transpose() * weights
            rows = (
                (weighted_design * build_design(order))
                .solve(weighted_design, algorithm="precond")
                .tolist()
            )
            return arb_mat(rows + [[0] * len(u)] * (degree - order))

        h = full_estimator = build_estimator(degree)
        noise, dof = _estimate_noise(
            build_design(degree) * full_estimator, weights, error_covariance, y, len(set(t)), degree
        )
        scale = to_arb(sigma) if sigma else noise
        # Readings of a target whose highest derivative is 1 and whose others are 0 at `at`.
        bias_readings = arb_mat([[row[-1]] for row in build_design(degree).tolist()])
        if fractions is None and bound is not None:
            fractions = _compute_optimal_fraction(
                build_estimator(degree - 1),
                full_estimator,
                error_covariance,
                bias_readings,
                bound,
                scale,
            )
        if fractions is not None:
            term_fractions = fractions if np.ndim(fractions) else [1] * degree + [fractions]
            terms = [
                (build_estimator(k) - build_estimator(k - 1)) * arb(f)
                for k, f in enumerate(term_fractions)
            ]
            h = sum(terms[1:], terms[0])
        unit_covariance = h * error_covariance * h.transpose()
        return ReferenceState(
            to_float_array(h * y)[:, 0],
            to_float_array(unit_covariance * scale**2)
            if scale.is_finite()
            else np.nan * to_float_array(unit_covariance),
            abs(to_float_array((h - full_estimator) * bias_readings)[:, 0]) * (bound or 0),
            1e-28 * max(map(abs, z)) * abs(to_float_array(full_estimator)).sum(1),
            float(noise),
            float(dof),
        )


def _estimate_noise(hat, weights, error_covariance, y, distinct_count, degree):
    """Return sigma and dof, from the mean and variance of SSR as a quadratic form in the noise."""
    if y.nrows() == distinct_count == degree + 1:
        return arb("nan"), arb(0)
    residual_maker = create_diagonal([1] * y.nrows()) - hat
    form = residual_maker.transpose() * weights * residual_maker
    mean = form * error_covariance
    ssr = abs((y.transpose() * form * y)[0, 0].mid())
    return (ssr / mean.trace()).sqrt(), mean.trace() ** 2 / (mean * mean).trace()


def _compute_optimal_fraction(low, high, error_covariance, bias_readings, bound, sigma):
    """Minimize the value's worst-case mean square error, which is quadratic in the fraction."""
    low, step = (arb_mat(h.tolist()[:1]) for h in (low, high - low))
    squared_bias = ((step * bias_readings)[0, 0] * to_arb(bound) / sigma) ** 2
    cross, variance = ((h * error_covariance * step.transpose())[0, 0] for h in (low, step))
    fraction = ((squared_bias - cross) / (squared_bias + variance)).mid()
    return min(max(fraction, arb(0)), arb(1))


def _compute_process_covariance(u, degree):
    """Return the covariance that unit process noise adds to the readings, relative to time 0."""

    def compute_covariance(a, b):
        area = ((arb_poly([a, -1]) * arb_poly([b, -1])) ** degree).integral()
        return -area(a.max(b)) / math.factorial(degree) ** 2

    return arb_mat([[compute_covariance(a, b) for a in u] for b in u])


def list_memory_rows(t, statuses, row, options):
    """Return the indices of the rows in memory at `row`, including missing readings."""
    rows = [i for i in range(row + 1) if statuses[i] != "late"]
    if window := options.get("window"):
        rows = rows[-window:]
    if span := options.get("span"):
        rows = [i for i in rows if Fraction(t[row]) - Fraction(t[i]) < Fraction(span)]
    return [i for i in rows if statuses[i] != "outlier"]


def compute_expected_state(t, z, p, rows, now, at, degree, options):
    """Return the `ReferenceState` at `at`, or None if `rows` has too few distinct times."""
    rows = [i for i in rows if z[i] == z[i] and p[i] > 0]
    if half_life := options.get("half_life"):
        ends = [*(t[i] for i in rows[1:]), now]
        for i, end in list(zip(rows, ends, strict=False)):
            if end - t[i] > MAX_GAP * half_life:
                rows = [later for later in rows if later > i]
    if len({t[i] for i in rows}) <= degree:
        return None
    fit_options = {
        name: value for name, value in options.items() if name not in ("window", "span", "gate")
    }
    return fit_reference(
        *([column[i] for i in rows] for column in (t, z, p)), at, degree, **fit_options
    )


def compute_error_ratio(expected, state, stderr, bias=None):
    """Return the maximum ratio of error to tolerance (1e-9 standard errors, or 4 ulp)."""
    if expected is None:
        assert np.isnan([state, stderr]).all()
        return 0.0
    expected_stderr = np.sqrt(np.diag(expected.cov))
    if np.isnan([state, stderr]).all():  # NaN is valid only if a spike cancels in the state
        return float((abs(expected.state) / expected.floor).min() / 1e9)
    assert not np.isnan(state).any()
    assert np.array_equal(np.isnan(stderr), np.isnan(expected_stderr))
    tolerance = np.fmax(
        1e-9 * expected_stderr, np.maximum(4 * np.spacing(abs(expected.state)), expected.floor)
    )
    error_ratios = [
        abs(state - expected.state) / tolerance,
        abs(stderr - expected_stderr) / tolerance,
    ]
    if bias is not None:
        error_ratios.append(abs(bias - expected.bias) / np.maximum(tolerance, 1e-9 * expected.bias))
    return np.nanmax(error_ratios)


def assert_exact(t, z, degree, *, rows=None, ahead=0, weights=None, **options):
    """Compare `rows` (default: all) with the reference and return the track. `t` is sorted."""
    __tracebackhide__ = True
    track = pls.track(t, z, degree, ahead=ahead, weights=weights, **options)
    t, z = np.asarray(t).tolist(), np.asarray(z, float).tolist()
    p = [1] * len(t) if weights is None else np.asarray(weights).tolist()
    if np.ndim(options.get("sigma")):
        p, options["sigma"] = [1 / Fraction(sigma) ** 2 for sigma in options["sigma"].tolist()], 1
    for row in range(len(t)) if rows is None else map(int, rows):
        memory_rows, at = (
            list_memory_rows(t, track.status, row, options),
            Fraction(t[row]) + Fraction(ahead),
        )
        expected = compute_expected_state(t, z, p, memory_rows, t[row], at, degree, options)
        bias = None if track.bias is None else track.bias[row]
        error = compute_error_ratio(expected, track.state[row], track.stderr[row], bias)
        assert error <= 1, f"row {row}: {error:.3g} times the allowed error"
    return track


def feed_samples(tracker, t, z, **per_sample):
    """Update `tracker` with each sample. Return the statuses, states and standard errors."""
    results = []
    for i, sample in enumerate(zip(t, z, strict=True)):
        keywords = {name: values[i] for name, values in per_sample.items()}
        results.append((tracker.update(*sample, **keywords), tracker.state, tracker.stderr))
    return [np.array(column) for column in zip(*results, strict=True)]
