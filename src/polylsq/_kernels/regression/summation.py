"""Sums of products and the Chebyshev recurrence in fixed-point double-double arithmetic.

Every operand has a known bound, so adding a bias rounds it to a known grid. Sums and differences
on that grid are exact, which replaces most of the error-free transformations of general
double-double arithmetic. All errors are therefore absolute, not relative.

The basis is C_k = 2·T_k, whose recurrence C_(k+1) = C_1·C_k - C_(k-1) has no factor of 2. The high
part of each C_k is a multiple of 2**-51, and its low part is below 2**-48.
"""

from typing import NamedTuple

from llvmlite import ir

from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit import simd
from polylsq._kernels.jit.compiler import emit, emit_call, primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import domain

# A sum of `BLOCK_LENGTH` terms that starts at its bias keeps one exponent, so each rounding error
# is captured. The biases are for terms bounded by 1, 2 (one C_k) and 4 (a product of two).
BLOCK_LENGTH = 32
UNIT_BIAS = 3.0 * BLOCK_LENGTH
BASIS_BIAS, PRODUCT_BIAS = 2.0 * UNIT_BIAS, 4.0 * UNIT_BIAS

# Adding this rounds a value in [-4, 4] to a multiple of 2**-51, or in [-2, 2] to one of 2**-50.
_GRID_BIAS = 6.5
# Beyond this many half-widths from 0, x - centre is exact (Sterbenz's lemma needs 2).
_MAX_UNSHIFTED_OFFSET = 2.25


class LinearMap(NamedTuple):
    """C_1 = (x - shift)·slope + (biased_intercept - _GRID_BIAS) + intercept_remainder."""

    shift: Vector
    slope: Vector
    biased_intercept: Vector
    intercept_remainder: Vector


@primitive
def _round_to_grid(value: Vector) -> Vector:
    return (value + _GRID_BIAS) - _GRID_BIAS


@routine
def create_linear_map(low: Vector, high: Vector) -> LinearMap:
    """Return the map from x to C_1 = 2u, on the domain of the range from `low` to `high`."""
    centre, scale = domain.compute_x_centre(low, high), domain.compute_x_scale(low, high)
    is_exact = (abs(centre * scale) > _MAX_UNSHIFTED_OFFSET) | (low == high)
    shift, slope = simd.where(is_exact, centre, 0.0), 2.0 * scale
    biased_intercept = _GRID_BIAS - _round_to_grid((centre - shift) * slope)
    remainder = simd.fma(shift - centre, slope, _GRID_BIAS - biased_intercept)
    return LinearMap(shift, slope, biased_intercept, remainder)


@primitive
def map_to_basis(
    distance: Vector, slope: Vector, biased_intercept: Vector, remainder: Vector
) -> DoubleDouble:
    """Return C_1, given `distance` = x - shift and the other fields of a `LinearMap`."""
    biased = simd.fma(distance, slope, biased_intercept)
    error = simd.fma(distance, slope, biased_intercept - biased)
    return dd.create(biased - _GRID_BIAS, error + remainder)


@primitive
def advance_basis(first: DoubleDouble, current: DoubleDouble, older: DoubleDouble) -> DoubleDouble:
    """Return C_(k+1) from C_1, C_k and C_(k-1), in 9 operations, with an error near 1e-31.

    The correction is included in the rounded product, so the low part does not grow with k.
    """
    rounded = first.hi + first.lo  # omitting the product of the low parts would triple the error
    correction = simd.fma(rounded, current.lo, simd.fma(first.lo, current.hi, -older.lo))
    product = _round_to_grid(simd.fma(first.hi, current.hi, correction))
    return dd.create(product - older.hi, simd.fma(first.hi, current.hi, -product) + correction)


@primitive
def accumulate_floats(total: DoubleDouble, a: Vector, b: Vector | float) -> DoubleDouble:
    """Like `dd.accumulate_product`, for two factors that have no low part."""
    rounded = simd.fma(a, b, total.hi)
    return dd.create(rounded, total.lo + simd.fma(a, b, total.hi - rounded))


@primitive
def flush_accumulator(total: DoubleDouble, accumulator: DoubleDouble, bias: float) -> DoubleDouble:
    """Remove `bias` from the accumulator of one block, and add the result to `total`."""
    return total + dd.create(accumulator.hi - bias, accumulator.lo)


@primitive
def prevent_unrolling() -> None:
    """Keep the enclosing loop rolled, as two iterations would spill its accumulators on AVX2.

    The call emits no instruction, but LLVM may not copy a convergent call into a remainder loop.
    """
    emit_call("llvm.sideeffect", ir.VoidType()).attributes.add("convergent")


@primitive
def prevent_inlining() -> None:
    """Give the calling routine all registers. Inlined, its loops would spill their accumulators."""
    emit.function.attributes.add("noinline")
