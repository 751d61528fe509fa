"""SIMD vectors of eight float64 lanes, which hold eight rows of a series or eight series.

The width is the same on every processor, so results are identical. LLVM splits each vector into
the registers that the processor has.
"""

import math
from typing import Any, overload

from llvmlite import ir

from polylsq._kernels.jit import LANES
from polylsq._kernels.jit.compiler import (
    BOOLEAN_TYPE,
    FLOAT_TYPE,
    INTEGER_TYPE,
    Traced,
    emit,
    emit_call,
    get_builder,
    primitive,
)

VECTOR_TYPE = ir.VectorType(FLOAT_TYPE, LANES)
INTEGER_VECTOR_TYPE = ir.VectorType(INTEGER_TYPE, LANES)
_INDEX_TYPE = ir.IntType(32)
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_MANTISSA_SHIFT = INTEGER_VECTOR_TYPE([_MANTISSA_BITS] * LANES)
_LN_2 = math.log(2)


class Mask(Traced, llvm_type=ir.VectorType(BOOLEAN_TYPE, LANES)):
    def __and__(self, other: Mask) -> Mask:
        return Mask(emit.and_(self.value, other.value))

    def __or__(self, other: Mask) -> Mask:
        return Mask(emit.or_(self.value, other.value))

    def __invert__(self) -> Mask:
        return Mask(emit.xor(self.value, Mask.llvm_type([True] * LANES)))


def _emit_arithmetic(instruction: str, left: Any, right: Any) -> Vector:
    if isinstance(right, Traced) and not isinstance(right, Vector):
        return NotImplemented  # type: ignore[no-any-return]
    return Vector(getattr(get_builder(), instruction)(splat(left).value, splat(right).value))


def _compare(relation: str, left: Vector, right: Vector | float) -> Mask:
    return Mask(emit.fcmp_ordered(relation, left.value, splat(right).value))


class Vector(Traced, llvm_type=VECTOR_TYPE):
    def __add__(self, other: Vector | float) -> Vector:
        return _emit_arithmetic("fadd", self, other)

    def __sub__(self, other: Vector | float) -> Vector:
        return _emit_arithmetic("fsub", self, other)

    def __rsub__(self, other: float) -> Vector:
        return _emit_arithmetic("fsub", other, self)

    def __mul__(self, other: Vector | float) -> Vector:
        return _emit_arithmetic("fmul", self, other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return _emit_arithmetic("fdiv", self, other)

    def __rtruediv__(self, other: float) -> Vector:
        return _emit_arithmetic("fdiv", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Vector:
        return Vector(emit.fneg(self.value))

    def __abs__(self) -> Vector:
        return _call_intrinsic("fabs", self)

    def __lt__(self, other: Vector | float) -> Mask:
        return _compare("<", self, other)

    def __le__(self, other: Vector | float) -> Mask:
        return _compare("<=", self, other)

    def __gt__(self, other: Vector | float) -> Mask:
        return _compare(">", self, other)

    def __ge__(self, other: Vector | float) -> Mask:
        return _compare(">=", self, other)

    def __eq__(self, other: Vector | float) -> Mask:  # type: ignore[override]
        return _compare("==", self, other)

    def __ne__(self, other: Vector | float) -> Mask:  # type: ignore[override]
        return ~_compare("==", self, other)

    def __getitem__(self, lane: int) -> float:
        return emit.extract_element(self.value, lane)  # type: ignore[no-any-return]


def shuffle(value: Any, order: list[int], second: Any = None) -> Any:
    """Return the lanes at the indices `order`. Indices from LANES select from `second`."""
    return emit.shuffle_vector(value, second or value, ir.VectorType(_INDEX_TYPE, LANES)(order))


def pack_lanes(scalars: list[Any]) -> Any:
    """Return the LLVM vector of eight scalars of any one type."""
    vector = ir.VectorType(scalars[0].type, LANES)(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = emit.insert_element(vector, scalar, _INDEX_TYPE(lane))
    return vector


def get_bits(value: Vector) -> Any:
    return emit.bitcast(value.value, INTEGER_VECTOR_TYPE)


def splat_integer(value: int) -> Any:
    return INTEGER_VECTOR_TYPE([value] * LANES)


@primitive
def splat(value: Vector | float) -> Vector:
    """Broadcast a scalar to every lane."""
    if isinstance(value, Vector):
        return value
    if isinstance(value, int | float):
        return Vector(VECTOR_TYPE([float(value)] * LANES))
    scalar = value if value.type == FLOAT_TYPE else emit.sitofp(value, FLOAT_TYPE)
    first = emit.insert_element(VECTOR_TYPE(ir.Undefined), scalar, _INDEX_TYPE(0))
    return Vector(shuffle(first, [0] * LANES))


@overload
def where(mask: Mask, if_true: Vector | float, if_false: Vector | float) -> Vector: ...
@overload
def where[Value: Traced](mask: Mask, if_true: Value, if_false: Value) -> Value: ...
@primitive
def where(mask: Mask, if_true: Any, if_false: Any) -> Any:
    if hasattr(if_true, "select"):
        return if_true.select(mask, if_false)
    return Vector(emit.select(mask.value, splat(if_true).value, splat(if_false).value))


@primitive
def any_lane(mask: Mask) -> bool:
    bits = emit.bitcast(mask.value, ir.IntType(LANES))
    return emit.icmp_unsigned("!=", bits, bits.type(0))  # type: ignore[no-any-return]


@primitive
def is_not_nan(value: Vector) -> Mask:
    return _compare("ord", value, value)


@primitive
def get_lane_indices() -> Vector:
    return Vector(VECTOR_TYPE([float(lane) for lane in range(LANES)]))


@primitive
def mask_lane_range(start: int, end: int) -> Mask:
    return (get_lane_indices() >= start) & (get_lane_indices() < end)


def _call_intrinsic(name: str, *arguments: Vector | float) -> Vector:
    values = [splat(argument).value for argument in arguments]
    return Vector(emit_call(f"llvm.{name}.v{LANES}f64", VECTOR_TYPE, *values))


@primitive
def fma(a: Vector | float, b: Vector | float, c: Vector | float) -> Vector:
    """Return a·b + c, rounded once."""
    return _call_intrinsic("fma", a, b, c)


@primitive
def sqrt(value: Vector) -> Vector:
    return _call_intrinsic("sqrt", value)


@primitive
def floor(value: Vector) -> Vector:
    return _call_intrinsic("floor", value)


@primitive
def log(value: Vector) -> Vector:
    return _call_intrinsic("log", value)


@primitive
def minimum(candidate: Vector, current: Vector | float) -> Vector:
    """Return the lane-wise minimum, or `current` where `candidate` is NaN."""
    return where(candidate < current, candidate, current)


@primitive
def maximum(candidate: Vector, current: Vector | float) -> Vector:
    """Return the lane-wise maximum, or `current` where `candidate` is NaN."""
    return where(candidate > current, candidate, current)


def swap_lanes(value: Vector, distance: int) -> Vector:
    """Swap lane k with lane k XOR `distance`. Distances 4, 2 and 1 form a butterfly reduction."""
    return Vector(shuffle(value.value, [lane ^ distance for lane in range(LANES)]))


def transpose_vectors(square: list[Vector]) -> list[Vector]:
    """Transpose eight vectors: lane j of vector i becomes lane i of vector j."""
    rows = [vector.value for vector in square]
    for distance in (1, 2, 4):
        low = [LANES + k - distance if k & distance else k for k in range(LANES)]
        high = [k + distance for k in low]
        rows = [
            shuffle(rows[i & ~distance], high if i & distance else low, rows[i | distance])
            for i in range(LANES)
        ]
    return [Vector(row) for row in rows]


@primitive
def reduce_min(value: Vector) -> Vector:
    """Return the minimum over all lanes, broadcast to every lane."""
    for distance in (4, 2, 1):
        value = minimum(swap_lanes(value, distance), value)
    return value


@primitive
def reduce_max(value: Vector) -> Vector:
    return -reduce_min(-value)


@primitive
def get_exponent(value: Vector) -> Vector:
    """Return e such that |value| / 2**e is in [1/2, 1). Zero has the lowest exponent of all."""
    is_tiny = abs(value) < 2.0**-1000
    normal = abs(where(is_tiny, value * 2.0**100, value))
    biased = Vector(emit.sitofp(emit.lshr(get_bits(normal), _MANTISSA_SHIFT), VECTOR_TYPE))
    return biased - where(is_tiny, _EXPONENT_BIAS + 99, _EXPONENT_BIAS - 1)


@primitive
def make_power_of_two(exponent: Vector) -> Vector:
    """Return 2**exponent for exponents up to 1023, and 0 for those below -1022."""
    # Adding 2**52 leaves the biased exponent in the lowest bits.
    biased = maximum(exponent, -_EXPONENT_BIAS) + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS)
    return Vector(emit.bitcast(emit.shl(get_bits(biased), _MANTISSA_SHIFT), VECTOR_TYPE))


@primitive
def ldexp(value: Vector, exponent: Vector) -> Vector:
    """Return value·2**exponent for any exponent, with no intermediate overflow or underflow."""
    for _ in range(3):
        step = minimum(maximum(exponent, -1000.0), 1000.0)
        value, exponent = value * make_power_of_two(step), exponent - step
    return value


@primitive
def hypot(a: Vector, b: Vector) -> Vector:
    large, small = maximum(abs(a), abs(b)), minimum(abs(b), abs(a))
    ratio = where(small == large, 1.0, small / large)
    return large * sqrt(fma(ratio, ratio, 1.0))


def split_integers(bits: Vector) -> tuple[Vector, Vector]:
    """Return the upper and lower 32 bits of int64 values, as two floats that sum to the value.

    AVX2 cannot convert 64-bit integers, so each half is placed in the mantissa of a large bias,
    which is then subtracted. The 2**63 flips the sign bit.
    """

    def convert_half(half: Any, bias: float) -> Vector:
        return Vector(emit.bitcast(emit.xor(half, get_bits(splat(bias))), VECTOR_TYPE)) - bias

    upper = emit.lshr(get_bits(bits), splat_integer(32))
    lower = emit.and_(get_bits(bits), splat_integer(2**32 - 1))
    return convert_half(upper, 2.0**84 + 2.0**63), convert_half(lower, 2.0**52)


# The vector exp and log have about 13 digits. LLVM's intrinsics call the C library once per lane,
# which is several times slower.


def _reduce_exponent(x: Vector) -> tuple[Vector, Vector]:
    """Return the power of two s and the small p such that exp(x) = s·(1 + p)."""
    x = maximum(x, -700.0)
    exponent = floor(fma(x, 1 / _LN_2, 0.5))
    remainder, taylor_sum = fma(exponent, -_LN_2, x), splat(0.0)
    for order in range(11, 0, -1):
        taylor_sum = fma(taylor_sum, remainder, 1 / math.factorial(order))
    return make_power_of_two(exponent), taylor_sum * remainder


@primitive
def vector_exp(x: Vector) -> Vector:
    """Return exp(x), for x below 700."""
    scale, reduced_expm1 = _reduce_exponent(x)
    return fma(scale, reduced_expm1, scale)


@primitive
def vector_expm1(x: Vector) -> Vector:
    """Return exp(x) - 1, without cancellation near 0."""
    scale, reduced_expm1 = _reduce_exponent(x)
    return fma(scale, reduced_expm1, scale - 1.0)


@primitive
def vector_log(x: Vector) -> Vector:
    """Return log(x), or NaN unless x is positive."""
    exponent = get_exponent(x * math.sqrt(0.5))
    mantissa = x * make_power_of_two(-exponent)
    ratio, taylor_sum = (mantissa - 1.0) / (mantissa + 1.0), splat(0.0)
    for order in range(17, 0, -2):
        taylor_sum = fma(taylor_sum, ratio * ratio, 2 / order)
    return where(x > 0.0, fma(exponent, _LN_2, taylor_sum * ratio), math.nan)
