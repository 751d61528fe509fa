"""Arithmetic that is generic over the lane count, so that one axis uses scalar instructions.

An axis is one tracked column of y, and occupies one lane of the `state` array (see `layout`).
The routines of this package take their types from the `state` array. Viewed as a `ScalarArray`, it
yields scalar counterparts of the vector types, which load, compute and store only lane 0. The
memory layout and every rounding are the same, so the results are bit-identical.

An operation is scalar if any operand is. A vector operand then contributes its lane 0, which suits
broadcast constants. The functions of `simd` and `double_double` accept only vectors, so generic
routines call the wrappers at the end of this module.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba.extending import lower_cast

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import (
    BOOLEAN_TYPE,
    FLOAT_TYPE,
    INTEGER_TYPE,
    emit,
    emit_call,
    get_builder,
    primitive,
    use_builder,
)
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.tracking import layout


class Scalar(Vector, llvm_type=FLOAT_TYPE):
    def __getitem__(self, lane: int) -> float:
        return self.value  # type: ignore[no-any-return]


class ScalarMask(Mask, llvm_type=BOOLEAN_TYPE):
    pass


class ScalarDoubleDouble(DoubleDouble, llvm_type=ir.LiteralStructType([FLOAT_TYPE] * 2)):
    @property
    def hi(self) -> Vector:
        return Scalar(emit.extract_value(self.value, 0))

    @property
    def lo(self) -> Vector:
        return Scalar(emit.extract_value(self.value, 1))


class ScalarPointer(VectorPointer, llvm_type=VectorPointer.llvm_type):
    def __getitem__(self, index: int) -> Vector:
        return Scalar((self + index).load(FLOAT_TYPE))

    def __setitem__(self, index: int, value: Vector | float) -> None:
        (self + index).store(_extract_first_lane(get_builder(), simd.splat(value).value))

    @property
    def double_doubles(self) -> DoubleDoublePointer:
        return ScalarDoubleDoublePointer(self.value)


class ScalarDoubleDoublePointer(DoubleDoublePointer, llvm_type=VectorPointer.llvm_type):
    def __getitem__(self, index: int) -> DoubleDouble:
        parts = ScalarPointer((self + index).value)
        return create(parts[0], parts[1])

    def __setitem__(self, index: int, value: DoubleDouble) -> None:
        parts = ScalarPointer((self + index).value)
        parts[0], parts[1] = value.hi, value.lo


class ScalarArray(ArrayView, llvm_type=ArrayView.llvm_type):
    """The first axis of a tracker's state."""

    def __getitem__(self, row: int) -> VectorPointer:
        return ScalarPointer(super().__getitem__(row).value)

    @property
    def row_count(self) -> int:
        """The row count, limited to one axis group so that LLVM removes the loops over groups."""
        return _limit_count(super().row_count, 1 + layout.GROUP_ROWS)


def _limit_count(count: int, limit: int) -> int:
    return emit_call("llvm.smin.i64", INTEGER_TYPE, count, INTEGER_TYPE(limit))  # type: ignore[no-any-return]


_SCALAR_CLASSES: dict[Any, Any] = {
    Vector: Scalar,
    Mask: ScalarMask,
    DoubleDouble: ScalarDoubleDouble,
}
_VECTOR_CLASSES = {scalar: vector for vector, scalar in _SCALAR_CLASSES.items()}


def _extract_first_lane(builder: Any, operand: Any) -> Any:
    """Return the scalar form of an LLVM vector, double-double or vector type; else `operand`."""
    if isinstance(operand, ir.VectorType):
        return operand.element
    if isinstance(llvm_type := getattr(operand, "type", None), ir.VectorType):
        return builder.extract_element(operand, INTEGER_TYPE(0))
    if llvm_type != DoubleDouble.llvm_type:
        return operand
    pair = ScalarDoubleDouble.llvm_type(ir.Undefined)
    for index in range(2):
        part = _extract_first_lane(builder, builder.extract_value(operand, index))
        pair = builder.insert_value(pair, part, index)
    return pair


class _ScalarBuilder:
    """An IR builder that emits the scalar form of each lane-wise vector instruction."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return lambda *operands: getattr(self._builder, name)(*self._narrow_operands(operands))

    @property
    def module(self) -> Any:
        """A scratch module for the declarations of vector intrinsics, which `call` replaces."""
        return ir.Module()

    def call(self, intrinsic: Any, operands: Any) -> Any:
        name = intrinsic.name.replace(f".v{LANES}", ".")
        with use_builder(self._builder):
            return emit_call(name, FLOAT_TYPE, *self._narrow_operands(operands))

    # A broadcast is an insertion and a shuffle.
    def insert_element(self, _vector: Any, scalar: Any, _lane: Any) -> Any:
        return scalar

    def shuffle_vector(self, scalar: Any, *_: Any) -> Any:
        return scalar

    def _narrow_operands(self, operands: Any) -> list[Any]:
        return [_extract_first_lane(self._builder, operand) for operand in operands]


def _make_generic[Function: Callable[..., Any]](function: Function) -> Function:
    """Extend a lane-wise primitive to scalar operands."""

    @functools.wraps(function)
    def trace_function(*operands: Any) -> Any:
        if _VECTOR_CLASSES.keys().isdisjoint(map(type, operands)):
            return function(*operands)
        vector_operands = [
            _VECTOR_CLASSES[type(operand)](operand.value)
            if type(operand) in _VECTOR_CLASSES
            else operand
            for operand in operands
        ]
        with use_builder(_ScalarBuilder(get_builder())):
            result = function(*vector_operands)
        return _SCALAR_CLASSES[type(result)](result.value)

    return cast(Function, trace_function)


def _register_scalar_class(vector: Any, scalar: Any) -> None:
    """Define the operators of `scalar`, and make it the type of a variable that may hold either."""
    binary = "add", "sub", "mul", "truediv", "and", "or"
    for name in (*binary, "neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
        function = _make_generic(getattr(operator, f"__{name}__"))
        setattr(scalar, f"__{name}__", function)
        if name in binary:
            setattr(scalar, f"__r{name}__", lambda right, left, f=function: f(left, right))
    source, target = vector.numba_type, scalar.numba_type
    target.unify = lambda _, other: target if other == source else None
    lower_cast(source, target)(
        lambda _context, builder, _source, _target, value: _extract_first_lane(builder, value)
    )


for _classes in _SCALAR_CLASSES.items():
    _register_scalar_class(*_classes)


@primitive
def select_lanes(state: ArrayView, is_scalar: int | None) -> ArrayView:
    """Return `state` as a `ScalarArray`, unless `is_scalar` is None."""
    return state if is_scalar is None else ScalarArray(state.value)


@primitive
def as_vector_pointer(pointer: VectorPointer) -> VectorPointer:
    return VectorPointer(pointer.value)


def _is_scalar(pointer: VectorPointer | DoubleDoublePointer) -> bool:
    return isinstance(pointer, ScalarPointer | ScalarDoubleDoublePointer)


@primitive
def broadcast(like: VectorPointer, value: float) -> Vector:
    """Return `value` in each lane that `like` accesses."""
    vector = simd.splat(value)
    return Scalar(_extract_first_lane(get_builder(), vector.value)) if _is_scalar(like) else vector


@primitive
def count_axes(state: ArrayView, axis_count: int) -> int:
    """Return `axis_count`, as a constant if `state` is scalar."""
    return INTEGER_TYPE(1) if isinstance(state, ScalarArray) else axis_count


@primitive
def count_lanes(like: VectorPointer, axis_count: int) -> int:
    """Return `axis_count`, limited to the number of lanes that `like` accesses."""
    return _limit_count(axis_count, 1 if _is_scalar(like) else LANES)


@primitive
def allocate_stack(like: VectorPointer | DoubleDoublePointer, vector_count: int) -> VectorPointer:
    """Like `memory.allocate_stack`, for the lanes that `like` accesses."""
    workspace = memory.allocate_stack(vector_count)
    return ScalarPointer(workspace.value) if _is_scalar(like) else workspace


@primitive
def any_lane(mask: Mask) -> bool:
    return mask.value if isinstance(mask, ScalarMask) else simd.any_lane(mask)


fma = primitive(_make_generic(simd.fma))
get_exponent = primitive(_make_generic(simd.get_exponent))
make_power_of_two = primitive(_make_generic(simd.make_power_of_two))
maximum = primitive(_make_generic(simd.maximum))
minimum = primitive(_make_generic(simd.minimum))
sqrt = primitive(_make_generic(simd.sqrt))
where = primitive(_make_generic(simd.where))

add_unnormalized = primitive(_make_generic(dd.add_unnormalized))
apply_mask = primitive(_make_generic(dd.apply_mask))
create = primitive(_make_generic(dd.create))
multiply_add = primitive(_make_generic(dd.multiply_add))
multiply_unnormalized = primitive(_make_generic(dd.multiply_unnormalized))
scale_exactly = primitive(_make_generic(dd.scale_exactly))
two_sum = primitive(_make_generic(dd.two_sum))
