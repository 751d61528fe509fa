"""Computes inputs from x: its exact value, its sinusoids, and the map of its range.

The phase is reduced in double-double arithmetic, so a sinusoid is as accurate far from x = 0 as
near it. The error is about 1e-22 times the harmonic number before the one rounding to float64.
"""

import math
from fractions import Fraction

from polylsq._kernels.gram.columns import load_vector, store_vector, write_map
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import primitive
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import domain

_TAYLOR_TERMS, _EXACT_TAYLOR_TERMS = 11, 5  # the others are below 1e-7, so float64 suffices
_SINUSOID_ERROR = 2.0**-70
_MAX_REDUCTIONS = 21  # each removes 50 bits, and the quotient of two floats has 1024


def convert_positions(x: ArrayView, tick: float, rounded: ArrayView, remainders: ArrayView) -> int:
    row_count = x.row_count
    for start in range(0, row_count, LANES):
        raw = load_vector(x, 0, start, row_count)
        exact = domain.subtract_anchor(raw, x.is_integer, tick, simd.splat(0.0))
        store_vector(rounded, 0, start, row_count, exact.hi)
        store_vector(remainders, 0, start, row_count, exact.lo)
    return 0


def compute_maps(ranges: ArrayView, out: ArrayView) -> int:
    ends, input_map = memory.allocate_stack(4), memory.allocate_stack(3)
    rows = memory.allocate_stack(1).integers
    for first_row in range(0, ranges.row_count, LANES):
        lane_count = memory.select_tile_rows(ranges, first_row, rows)
        memory.load_tile(ranges, rows, lane_count, ends)
        write_map(ends.double_doubles, input_map)
        memory.store_tile(out, rows, lane_count, input_map)
    return 0


def write_sinusoids(x: ArrayView, remainders: ArrayView, period: ArrayView, out: ArrayView) -> int:
    """`period` holds the period and then 2π over it, both as double-doubles."""
    length = dd.create(period.floats[0], period.floats[1])
    frequency = dd.create(period.floats[2], period.floats[3])
    quarter, row_count = dd.scale_exactly(length, 0.25), x.row_count
    for start in range(0, row_count, LANES):
        position = dd.create(load_vector(x, 0, start, row_count))
        if remainders.row_count:
            position = dd.create(position.hi, load_vector(remainders, 0, start, row_count))
        # An infinite x gets a finite value, so that its row is rejected and not dropped.
        position = dd.apply_mask(abs(position.hi) < math.inf, position)
        for _ in range(_MAX_REDUCTIONS):
            if not simd.any_lane(abs(position.hi) > 2.0**40 * length.hi):
                break
            position = _subtract_multiple(position, length, _round_quotient(position, length))
        quarters = _round_quotient(position, quarter)
        angle = _subtract_multiple(position, quarter, quarters) * frequency
        square = angle * angle
        sine, cosine = _sum_sine_series(square) * angle, _sum_cosine_series(square)
        quadrant = quarters - 4.0 * simd.floor(0.25 * quarters)
        is_odd = (quadrant == 1.0) | (quadrant == 3.0)
        sine, cosine = simd.where(is_odd, cosine, sine), simd.where(is_odd, -sine, cosine)
        sign = simd.where(quadrant >= 2.0, -1.0, 1.0)
        first_sine, first_cosine = dd.scale_exactly(sine, sign), dd.scale_exactly(cosine, sign)
        sine, cosine = first_sine, first_cosine
        for harmonic in range(out.row_count // 2):
            if harmonic:
                sine, cosine = (
                    dd.multiply_add(sine, first_cosine, cosine * first_sine),
                    dd.multiply_add(cosine, first_cosine, -(sine * first_sine)),
                )
            error = harmonic * _SINUSOID_ERROR
            store_vector(out, 2 * harmonic, start, row_count, _round_to_zero(sine.hi, error))
            store_vector(out, 2 * harmonic + 1, start, row_count, _round_to_zero(cosine.hi, error))
    return 0


@primitive
def _round_to_zero(value: Vector, error: float) -> Vector:
    return simd.where(abs(value) <= error, 0.0, value)


@primitive
def _round_quotient(x: DoubleDouble, length: DoubleDouble) -> Vector:
    return simd.floor(x.hi / length.hi + 0.5)


@primitive
def _subtract_multiple(x: DoubleDouble, length: DoubleDouble, count: Vector) -> DoubleDouble:
    """Return x - count·length. The high parts cancel exactly, so the error is relative to it."""
    product = count * length.hi
    difference = dd.two_sum(x.hi - product, -simd.fma(count, length.hi, -product))
    return difference + x.lo - dd.create(count) * length.lo


def _sum_taylor_series(square: DoubleDouble, first_order: int) -> DoubleDouble:
    """Return Σ (-square)^k / (2k + first_order)!, for an angle of at most π/4."""
    coefficients = [
        Fraction((-1) ** k, math.factorial(2 * k + first_order)) for k in range(_TAYLOR_TERMS)
    ]
    tail = simd.splat(0.0)
    for coefficient in reversed(coefficients[_EXACT_TAYLOR_TERMS:]):
        tail = simd.fma(tail, square.hi, float(coefficient))
    total = dd.create(tail)
    for coefficient in reversed(coefficients[:_EXACT_TAYLOR_TERMS]):
        high = float(coefficient)
        total = dd.multiply_add(total, square, dd.create(high, float(coefficient - Fraction(high))))
    return total


@primitive
def _sum_sine_series(square: DoubleDouble) -> DoubleDouble:
    return _sum_taylor_series(square, 1)


@primitive
def _sum_cosine_series(square: DoubleDouble) -> DoubleDouble:
    return _sum_taylor_series(square, 0)
