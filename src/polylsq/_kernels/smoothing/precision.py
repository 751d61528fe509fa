"""Primitives that let one routine work in float64 or in double-double.

A generic routine is compiled once for each type of `NumberPointer`. The `like` parameter of a
primitive is such a pointer, and only selects the precision.
"""

from typing import Any

from llvmlite import ir

from polylsq._kernels.jit import LANES, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import emit, primitive
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, FloatPointer, IntegerPointer
from polylsq._kernels.jit.simd import Mask, Vector

Number = Any  # a float64 vector or a double-double vector
NumberPointer = Any  # a pointer to either type


@primitive
def is_double_double(like: NumberPointer) -> bool:
    return ir.IntType(1)(isinstance(like, DoubleDoublePointer))  # type: ignore[no-any-return]


@primitive
def make_number(like: NumberPointer, hi: Vector | float, lo: Vector | float = 0.0) -> Number:
    return dd.create(hi, lo) if isinstance(like, DoubleDoublePointer) else simd.splat(hi)


@primitive
def round_number(value: Number) -> Vector:
    return value.hi if isinstance(value, DoubleDouble) else value


@primitive
def fma_number(a: Number, b: Number, c: Number) -> Number:
    return dd.multiply_add(a, b, c) if isinstance(a, DoubleDouble) else simd.fma(a, b, c)


@primitive
def invert_number(value: Number) -> Number:
    estimate = 1.0 / round_number(value)
    if not isinstance(value, DoubleDouble):
        return estimate
    product = dd.multiply_unnormalized(value, estimate)
    return dd.fast_two_sum(estimate, estimate * ((1.0 - product.hi) - product.lo))


@primitive
def decode_x(x: ArrayView, stored: Vector) -> DoubleDouble:
    """Split the stored bits of x into two parts whose differences `subtract_x` takes exactly."""
    high, low = simd.split_integers(stored)
    return dd.create(
        Vector(emit.select(x.is_integer, high.value, stored.value)),
        Vector(emit.select(x.is_integer, low.value, simd.splat(0.0).value)),
    )


@primitive
def subtract_x(like: NumberPointer, a: DoubleDouble, b: DoubleDouble) -> Number:
    """Return a - b for results of `decode_x`. Integer halves subtract exactly; floats have lo 0."""
    if not isinstance(like, DoubleDoublePointer):
        return (a.hi - b.hi) + (a.lo - b.lo)
    high = dd.two_sum(a.hi, -b.hi)
    return dd.two_sum(high.hi, high.lo + (a.lo - b.lo))


@primitive
def subtract_y(like: NumberPointer, a: Vector, b: Vector) -> Number:
    return dd.two_sum(a, -b) if isinstance(like, DoubleDoublePointer) else a - b


def _permute_lanes(value: Number, order: list[int]) -> Number:
    """Return the lanes in the given `order`, with zero for an index that is out of range."""
    if isinstance(value, DoubleDouble):
        return dd.create(_permute_lanes(value.hi, order), _permute_lanes(value.lo, order))
    indices = [k if 0 <= k < LANES else LANES for k in order]
    return Vector(simd.shuffle(value.value, indices, simd.splat(0.0).value))


def _scan_lanes(value: Number, carry: Number, direction: int) -> Number:
    for step in (1, 2, 4):
        value = value + _permute_lanes(value, [k - direction * step for k in range(LANES)])
    return value + _permute_lanes(carry, [LANES - 1 if direction > 0 else 0] * LANES)


@primitive
def scan_forward(value: Number, carry: Number) -> Number:
    """Return prefix sums across the lanes, continuing from the last lane of `carry`."""
    return _scan_lanes(value, carry, 1)


@primitive
def scan_backward(value: Number, carry: Number) -> Number:
    """Return suffix sums across the lanes, continuing from the first lane of `carry`."""
    return _scan_lanes(value, carry, -1)


# A table stores each field as a plane: `stride` consecutive floats, one for each row. A
# double-double field has two planes, for its high and low parts.


def _get_planes(
    like: NumberPointer, table: FloatPointer, stride: int, field: int
) -> list[FloatPointer]:
    if not isinstance(like, DoubleDoublePointer):
        return [table + emit.mul(field, stride)]
    first_plane = table + emit.mul(emit.add(field, field), stride)
    return [first_plane, first_plane + stride]


@primitive
def store_field(like: NumberPointer, table: FloatPointer, stride: int, field: int) -> None:
    """Store `like[field]` in eight consecutive entries of the table."""
    value = like[field]
    parts = [value.hi, value.lo] if isinstance(value, DoubleDouble) else [value]
    for plane, part in zip(_get_planes(like, table, stride, field), parts, strict=True):
        plane.store(part.value)


@primitive
def load_field(like: NumberPointer, table: FloatPointer, stride: int, field: int) -> Number:
    planes = _get_planes(like, table, stride, field)
    return make_number(like, *(Vector(plane.load(simd.VECTOR_TYPE)) for plane in planes))


@primitive
def gather_field(
    like: NumberPointer, table: FloatPointer, stride: int, field: int, indices: IntegerPointer
) -> Number:
    planes = _get_planes(like, table, stride, field)
    parts = [simd.pack_lanes([plane[indices[lane]] for lane in range(LANES)]) for plane in planes]
    return make_number(like, *map(Vector, parts))


@primitive
def mask_number(mask: Mask, value: Number) -> Number:
    """Return `value` in the lanes of `mask`, and zero in the others."""
    return simd.where(mask, value, dd.create(0.0) if isinstance(value, DoubleDouble) else 0.0)
