"""Double-double arithmetic on vectors: about 31 digits, as the unevaluated sum hi + lo.

The error-free sum is Knuth's TwoSum, and the error-free product is Dekker's with a fused
multiply-add. The error of a sum is bounded relative to its operands, not to a result that cancels;
no caller needs the stronger bound.
"""

from llvmlite import ir

from polylsq._kernels.jit import simd
from polylsq._kernels.jit.compiler import Traced, emit, primitive
from polylsq._kernels.jit.simd import Mask, Vector


class DoubleDouble(Traced, llvm_type=ir.LiteralStructType([simd.VECTOR_TYPE, simd.VECTOR_TYPE])):
    @property
    def hi(self) -> Vector:
        return Vector(emit.extract_value(self.value, 0))

    @property
    def lo(self) -> Vector:
        return Vector(emit.extract_value(self.value, 1))

    def __add__(self, other: DoubleDouble | Vector | float) -> DoubleDouble:
        if isinstance(other, DoubleDouble):
            total = add_unnormalized(self, other)
            return fast_two_sum(total.hi, total.lo)
        total = two_sum(self.hi, simd.splat(other))
        return fast_two_sum(total.hi, total.lo + self.lo)

    def __neg__(self) -> DoubleDouble:
        return create(-self.hi, -self.lo)

    def __sub__(self, other: DoubleDouble | Vector) -> DoubleDouble:
        return self + -other

    def __mul__(self, other: DoubleDouble | Vector | float) -> DoubleDouble:
        product = multiply_unnormalized(self, other)
        return fast_two_sum(product.hi, product.lo)

    def __truediv__(self, other: Vector) -> DoubleDouble:
        quotient = self.hi / other
        return fast_two_sum(quotient, (simd.fma(-quotient, other, self.hi) + self.lo) / other)

    def select(self, mask: Mask, if_false: DoubleDouble) -> DoubleDouble:
        return create(
            simd.where(mask, self.hi, if_false.hi), simd.where(mask, self.lo, if_false.lo)
        )


@primitive
def create(hi: Vector | float, lo: Vector | float = 0.0) -> DoubleDouble:
    pair = emit.insert_value(DoubleDouble.llvm_type(ir.Undefined), simd.splat(hi).value, 0)
    return DoubleDouble(emit.insert_value(pair, simd.splat(lo).value, 1))


@primitive
def two_sum(a: Vector, b: Vector) -> DoubleDouble:
    """Return a + b exactly (TwoSum)."""
    total = a + b
    rounded_b = total - a
    return create(total, (a - (total - rounded_b)) + (b - rounded_b))


@primitive
def fast_two_sum(large: Vector, small: Vector) -> DoubleDouble:
    """Return large + small, which is exact if |large| >= |small| (FastTwoSum)."""
    total = large + small
    return create(total, small - (total - large))


@primitive
def add_unnormalized(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Return a + b without renormalising: the low part may be as large as an operand's."""
    total = two_sum(a.hi, b.hi)
    return create(total.hi, total.lo + (a.lo + b.lo))


def _compute_product_error(
    a: DoubleDouble, b: DoubleDouble | Vector | float, addend: Vector
) -> Vector:
    """Return a·b + addend, where `addend` nearly cancels the product."""
    if isinstance(b, DoubleDouble):
        return simd.fma(a.lo, b.hi, simd.fma(a.hi, b.lo, simd.fma(a.hi, b.hi, addend)))
    return simd.fma(a.lo, b, simd.fma(a.hi, b, addend))


@primitive
def multiply_unnormalized(a: DoubleDouble, b: DoubleDouble | Vector | float) -> DoubleDouble:
    """Return a·b without renormalising: the low part may be a few ulps of the high part."""
    rounded = a.hi * (b.hi if isinstance(b, DoubleDouble) else b)
    return create(rounded, _compute_product_error(a, b, -rounded))


@primitive
def multiply_add(
    a: DoubleDouble, b: DoubleDouble | Vector | float, c: DoubleDouble
) -> DoubleDouble:
    return multiply_unnormalized(a, b) + c


@primitive
def accumulate_product(
    total: DoubleDouble, a: DoubleDouble, b: DoubleDouble | Vector | float
) -> DoubleDouble:
    """Return total + a·b cheaply. A bias added to `total` must keep it above 2·|a·b|."""
    rounded = simd.fma(a.hi, b.hi if isinstance(b, DoubleDouble) else b, total.hi)
    return create(rounded, total.lo + _compute_product_error(a, b, total.hi - rounded))


@primitive
def scale_exactly(value: DoubleDouble, power: Vector | float) -> DoubleDouble:
    """Multiply exactly by `power`, a power of two."""
    return create(value.hi * power, value.lo * power)


@primitive
def apply_mask(mask: Mask, value: DoubleDouble) -> DoubleDouble:
    """Return `value` in the lanes of `mask`, and zero in the others."""
    return value.select(mask, create(0.0))


@primitive
def reciprocal(value: Vector) -> DoubleDouble:
    rounded = 1.0 / value
    return create(rounded, rounded * simd.fma(-rounded, value, 1.0))


@primitive
def reciprocal_sqrt(value: DoubleDouble) -> DoubleDouble:
    estimate = 1.0 / simd.sqrt(value.hi)
    square = multiply_unnormalized(multiply_unnormalized(value, estimate), estimate)
    residual = (1.0 - square.hi) - square.lo
    return fast_two_sum(estimate, estimate * residual * simd.fma(residual, 0.375, 0.5))


@primitive
def reduce_sum(value: DoubleDouble) -> DoubleDouble:
    """Return the sum over all lanes, broadcast to every lane."""
    for distance in (4, 2, 1):
        value = value + create(
            simd.swap_lanes(value.hi, distance), simd.swap_lanes(value.lo, distance)
        )
    return value


@primitive
def shift_exponent(value: DoubleDouble, exponent: Vector) -> DoubleDouble:
    """Return value·2**exponent, for any exponent."""
    return create(simd.ldexp(value.hi, exponent), simd.ldexp(value.lo, exponent))
