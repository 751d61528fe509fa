"""Savitzky-Golay filters: evenly spaced windows without gaps, which all share one set of weights.

The weight of index j is Σ q_k(at)·q_k(j), over the solver's orthonormal polynomials. The sum uses
250-digit decimals, because the finite differences of a long window cancel catastrophically.
"""

import decimal
import functools
import math
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebval

from polylsq._core.dataset import Array, Block, Dataset, Floats, Metadata
from polylsq._core.model import Model
from polylsq._core.options import NoiseSpec
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import smoothing as kernels
from polylsq._kernels.regression.records import CURVE_COEFFICIENTS, LANES, RESOLUTION
from polylsq._regression.accumulation import accumulate_dataset
from polylsq._regression.chebyshev import Curves
from polylsq._regression.estimation import check_fitted
from polylsq._regression.solving import Solution

_DECIMAL_CONTEXT = decimal.Context(250, decimal.ROUND_HALF_EVEN, -999_999, 999_999, traps=[])
_LANE_ROWS = 128  # the target length of a segment: the outputs that one SIMD lane computes
_TASK_ROWS = 2**17
_OVERFLOW_SCALE = 2.0**500  # exceeds the ratio of any window's sums to its values


class SavgolFilter(NamedTuple):
    """The filter weights as finite differences, which the kernel takes."""

    window: int
    differences: Floats  # double-doubles, with a row for each end of the window
    rounding_error: float  # relative to the magnitude of the sums
    scale: float  # the power of two that was factored out of the weights


@functools.lru_cache(maxsize=256)
def compute_savgol_curve(
    window: int, degree: int, derivative: int, step: float, at: float
) -> Curves:
    """The weight as a polynomial in the index, for `derivative` at index `at`."""
    positions = np.arange(float(window))
    dataset = Dataset((Block(positions, positions),), Metadata())
    solution = Solution(
        accumulate_dataset(dataset, Model(degree), None), Model(degree), NoiseSpec("sigma", 1.0)
    )
    check_fitted(solution)
    terms = solution.variance_curves
    derivatives = terms.differentiate(derivative, 1 / Fraction(step) if derivative else 1)
    curve = Curves(terms.records[:, : CURVE_COEFFICIENTS + 2 * terms.size].copy(), terms.size)
    curve.exponent[0] += derivatives.exponent[0]
    with decimal.localcontext(_DECIMAL_CONTEXT):
        coefficients = _evaluate_decimal(derivatives, [at])[:, 0] @ _get_decimal_coefficients(terms)
        curve.records[0, CURVE_COEFFICIENTS:] = _to_double_doubles(coefficients)
    return curve


@functools.lru_cache(maxsize=256)
def build_centred_filter(window: int, degree: int, derivative: int, step: float) -> SavgolFilter:
    degree -= (degree - derivative) % 2  # a term of the other parity is zero at the centre
    curve = compute_savgol_curve(window, degree, derivative, step, (window - 1) / 2)
    with decimal.localcontext(_DECIMAL_CONTEXT):
        # Normalise the weights, so that their magnitude cannot overflow the kernel's sums.
        exponent = int(np.frexp(np.abs(curve.coefficients).max())[1])
        values = _evaluate_decimal(curve, range(degree + 1))[0] / Decimal(2) ** exponent
        forward = _to_double_doubles(np.diff(values, k)[0] for k in range(degree + 1))
    differences = np.array([forward, (-1) ** derivative * forward])
    scale = math.ldexp(1, int(curve.exponent[0]) + exponent)
    return SavgolFilter(window, differences, RESOLUTION * window, scale)


def _get_decimal_coefficients(curves: Curves) -> Array:
    """The Chebyshev coefficients of the first record, with one row per curve."""
    parts = np.array([*map(Decimal, curves.records[0, CURVE_COEFFICIENTS:].tolist())])
    return np.asarray(parts[::2] + parts[1::2]).reshape(-1, curves.size)


def _evaluate_decimal(curves: Curves, at: Iterable[float]) -> Array:
    """The first record's values without its exponent, with shape (curves, positions)."""
    centre, scale = Decimal(curves.centre[0]), Decimal(curves.scale[0])
    mapped: Any = np.array([(Decimal(position) - centre) * scale for position in at])
    return np.asarray(chebval(mapped, _get_decimal_coefficients(curves).T))


def _to_double_doubles(numbers: Iterable[Decimal]) -> Floats:
    return np.array([(high := float(n), float(n - Decimal(high))) for n in numbers]).reshape(-1)


def apply_filter(weights: SavgolFilter, y: Array, out: Array) -> None:
    """Set `out[i]` to the result of the window that starts at `y[i]`. Both must be contiguous."""
    window, output_count = weights.window, len(out)
    segment_length = window * math.ceil(min(_LANE_ROWS, output_count // LANES + 1) / window)
    task_length = LANES * segment_length * max(1, _TASK_ROWS // (LANES * segment_length))

    def filter_task(rows: slice) -> None:
        inputs = y[rows.start : rows.stop + window - 1].astype(np.float64, copy=False)
        results = out[rows] if out.dtype == np.float64 else np.empty(rows.stop - rows.start)
        has_nan = _run_kernel(weights, inputs, results, segment_length)
        if has_nan and np.isfinite(inputs[abs(inputs) > _OVERFLOW_SCALE]).any():
            rescaled = np.empty_like(results)  # the sums of huge values may have overflowed
            _run_kernel(weights, inputs / _OVERFLOW_SCALE, rescaled, segment_length)
            np.multiply(rescaled, _OVERFLOW_SCALE, out=results, where=np.isnan(results))
        if out.dtype != np.float64:
            out[rows] = results

    if output_count:
        map_tasks(filter_task, split_range(output_count, task_length), None)


def _run_kernel(weights: SavgolFilter, y: Floats, out: Floats, segment_length: int) -> bool:
    """Filter one segment per SIMD lane, then the remainder. Return whether any result is NaN."""
    window, settings = weights[0], weights[1:]
    kernel, segment_count = kernels.convolve_polynomial, len(out) // segment_length
    segmented_count, has_nan = segment_count * segment_length, 0
    if segment_count:
        shape = segment_count, segment_length + window - 1
        rows = np.ndarray(shape, y.dtype, y, strides=(8 * segment_length, 8))
        has_nan = kernel(rows, out[:segmented_count].reshape(-1, segment_length), *settings)
    if segmented_count < len(out):
        has_nan |= kernel(y[None, segmented_count:], out[None, segmented_count:], *settings)
    return bool(has_nan)
