"""Translates a kernel to LLVM bitcode, behind an entry point that validates its arguments.

The entry point is called with the GIL held, and receives the tuple of Python arguments. It reads
the array headers directly, so validation takes nanoseconds. It returns the kernel's result, or one
of the negative codes of `signatures`.
"""

import ast
import functools
import pkgutil
import sys
from types import NoneType
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils

from polylsq._kernels.jit import memory, signatures
from polylsq._kernels.jit.compiler import (
    FLOAT_TYPE,
    INTEGER_TYPE,
    STATUS_TYPE,
    emit,
    emit_call,
    get_builder,
    override_numba_settings,
    return_if,
    routine,
    use_builder,
)
from polylsq._kernels.jit.memory import ArrayHeader, ArrayView
from polylsq._kernels.jit.signatures import ArgumentCheck, ArraySpec, Constants, Parameters

_NUMBA_TYPES: dict[object, Any] = {int: types.int64, float: types.float64, NoneType: types.none}
_CONVERTERS = {int: ("PyLong_AsLongLong", INTEGER_TYPE), float: ("PyFloat_AsDouble", FLOAT_TYPE)}
_INSTRUCTIONS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv"}
_SWAPPED_BYTE_ORDER = ">" if sys.byteorder == "little" else "<"


def translate_kernel(path: str, parameters: Parameters, constants: Constants) -> bytes:
    """Return unoptimised, processor-independent bitcode with an entry point named `path`."""
    specs = parameters | {name: type(value) for name, value in constants.items()}
    numba_types = tuple(_NUMBA_TYPES.get(spec, ArrayView.numba_type) for spec in specs.values())
    entry_point = ir.Function(
        ir.Module(), ir.FunctionType(INTEGER_TYPE, [memory.ADDRESS_TYPE]), path
    )
    with override_numba_settings(), use_builder(ir.IRBuilder(entry_point.append_basic_block())):
        dispatcher = _get_dispatcher(path)
        dispatcher.compile(types.int64(*numba_types))
        compiled = dispatcher.overloads[numba_types]
        arguments = _emit_unpacking(parameters, entry_point.args[0])
        _emit_validation(parameters, arguments)
        for name, value in constants.items():
            arguments[name] = memory.ADDRESS_TYPE(None) if value is None else INTEGER_TYPE(value)
        _emit_kernel_call(compiled, list(arguments.values()))
        compiled.library._ensure_finalized()  # links in the routines that the kernel calls
        module = llvm.parse_assembly(compiled.library.get_llvm_str())
    entry_point.module.triple, entry_point.module.data_layout = module.triple, module.data_layout
    module.link_in(llvm.parse_assembly(str(entry_point.module)))

    # Whole-program optimisation removes Numba's error handling from routines that cannot fail.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != path:
            value.linkage = "internal"
    return bytes(module.as_bitcode())


@functools.cache
def _get_dispatcher(path: str) -> Any:
    """Return one dispatcher for all variants of a kernel, so that they share its LLVM IR."""
    return routine(pkgutil.resolve_name(path))


def _emit_unpacking(parameters: Parameters, argument_tuple: Any) -> dict[str, Any]:
    """Return the arguments by name: scalars as machine values, and arrays as object addresses."""
    argument_count = emit_call("PyTuple_Size", INTEGER_TYPE, argument_tuple)
    return_if(_compare(argument_count, "!=", len(parameters)), signatures.WRONG_ARGUMENT_COUNT)
    array_type = ir.GlobalVariable(
        emit.module, memory.ADDRESS_TYPE.pointee, signatures.NDARRAY_SYMBOL
    )
    arguments = {}
    for index, (name, spec) in enumerate(parameters.items()):
        value = emit_call(
            "PyTuple_GetItem", memory.ADDRESS_TYPE, argument_tuple, INTEGER_TYPE(index)
        )
        if isinstance(spec, ArraySpec):
            value_type = ArrayHeader(value).get_type()
            is_array = emit_call("PyType_IsSubtype", ir.IntType(32), value_type, array_type)
            has_wrong_type = _compare(is_array, "==", 0)
        else:
            value = emit_call(*_CONVERTERS[spec], value)
            error = emit_call("PyErr_Occurred", memory.ADDRESS_TYPE)
            has_wrong_type = cgutils.is_not_null(get_builder(), error)
        with emit.if_then(has_wrong_type, likely=False):
            emit_call("PyErr_Clear", ir.VoidType())
            emit.ret(INTEGER_TYPE(signatures.encode_argument_failure(index, ArgumentCheck.TYPE)))
        arguments[name] = value
    return arguments


def _emit_kernel_call(compiled: Any, arguments: list[Any]) -> None:
    context, signature = compiled.target_context, compiled.signature
    values = [
        ArrayView.from_object(value).value if numba_type == ArrayView.numba_type else value
        for numba_type, value in zip(signature.args, arguments, strict=True)
    ]
    function_type = context.call_conv.get_function_type(signature.return_type, signature.args)
    function = ir.Function(emit.module, function_type, compiled.fndesc.llvm_func_name)
    thread_state = emit_call("PyEval_SaveThread", memory.ADDRESS_TYPE)
    status, result = context.call_conv.call_function(
        get_builder(), function, signature.return_type, signature.args, values
    )
    emit_call("PyEval_RestoreThread", ir.VoidType(), thread_state)
    is_numba_code = emit.icmp_signed(">", status.code, STATUS_TYPE(signatures.RAISED_EXCEPTION))
    code = emit.select(is_numba_code, STATUS_TYPE(signatures.RAISED_EXCEPTION), status.code)
    emit.ret(emit.select(status.is_ok, result, emit.sext(code, INTEGER_TYPE)))


def _emit_validation(parameters: Parameters, arguments: dict[str, Any]) -> None:
    specs = {name: spec for name, spec in parameters.items() if isinstance(spec, ArraySpec)}
    headers = {name: ArrayHeader(arguments[name]) for name in specs}
    dimensions = {name: arguments[name] for name, spec in parameters.items() if spec is int}

    def emit_check(name: str, check: ArgumentCheck, condition: Any) -> None:
        code = signatures.encode_argument_failure(list(parameters).index(name), check)
        return_if(emit.not_(condition), code)

    lengths = {}
    for name, spec in specs.items():
        header = headers[name]
        emit_check(name, ArgumentCheck.SHAPE, _compare(header.get_ndim(), ">=", 1))
        lengths[name] = _get_axis_lengths(spec, header)
        for entry, length in lengths[name]:
            if entry.isidentifier() and not spec.is_optional:
                dimensions.setdefault(entry, length)

    for name, spec in specs.items():
        header = headers[name]
        is_present = _compare(header.get_length(0), ">", 0 if spec.is_optional else -1)
        with emit.if_then(is_present):
            emit_check(name, ArgumentCheck.DTYPE, _has_dtype(spec, header))
            emit_check(name, ArgumentCheck.SHAPE, _has_ndim(spec, header))
            for entry, length in lengths[name]:
                emit_check(name, ArgumentCheck.SHAPE, _matches_entry(entry, length, dimensions))
            if spec.strides != "any":
                emit_check(name, ArgumentCheck.STRIDES, _has_strides(spec, header))
            if spec.is_written:
                emit_check(name, ArgumentCheck.WRITABLE, header.has_flag(memory.WRITEABLE))


def _compare(left: Any, relation: str, right: Any) -> Any:
    return emit.icmp_signed(relation, left, left.type(right) if isinstance(right, int) else right)


def _get_axis_lengths(spec: ArraySpec, header: ArrayHeader) -> list[tuple[str, Any]]:
    """Pair each constrained entry of the declared shape with the array's actual length."""
    if spec.shape.startswith("*"):
        return [(spec.shape[1:], header.compute_size())]
    entries = enumerate(spec.shape.split(", "))
    return [(entry, header.get_length(axis)) for axis, entry in entries if entry != "_"]


def _has_dtype(spec: ArraySpec, header: ArrayHeader) -> Any:
    is_native = _compare(header.get_byte_order(), "!=", ord(_SWAPPED_BYTE_ORDER))
    return emit.and_(is_native, functools.reduce(emit.or_, map(header.has_dtype, spec.dtypes)))


def _has_ndim(spec: ArraySpec, header: ArrayHeader) -> Any:
    axis_count = len(spec.shape.split(", "))
    if spec.shape.startswith("*"):
        return _compare(header.get_ndim(), ">=", 1)
    return _compare(header.get_ndim(), "<=" if axis_count == 2 else "==", axis_count)


def _has_strides(spec: ArraySpec, header: ArrayHeader) -> Any:
    is_contiguous = header.has_flag(memory.C_CONTIGUOUS)
    if spec.strides == "contiguous elements":
        return is_contiguous
    last_axis = spec.shape.count(", ")
    has_unit_stride = _compare(header.get_stride(last_axis), "==", header.get_item_size())
    has_one_column = _compare(header.get_length(last_axis), "<=", 1)
    return emit.or_(is_contiguous, emit.or_(has_unit_stride, has_one_column))


def _matches_entry(entry: str, length: Any, dimensions: dict[str, Any]) -> Any:
    """Emit whether `length` satisfies one `entry` of a shape, in the notation of `signatures`."""
    matches = []
    for alternative in entry.split(" or "):
        relation, expression = "==", alternative
        if alternative.startswith((">= ", "<= ")):
            relation, expression = alternative.split(" ", 1)
        expected = _emit_expression(ast.parse(expression, mode="eval").body, dimensions)
        matches.append(_compare(length, relation, expected))
    return functools.reduce(emit.or_, matches)


def _emit_expression(node: ast.expr, dimensions: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(int(value)):
            return INTEGER_TYPE(value)
        case ast.Name(name) if name in dimensions:
            return dimensions[name]
        case ast.BinOp(left, operator, right):
            operands = _emit_expression(left, dimensions), _emit_expression(right, dimensions)
            return getattr(get_builder(), _INSTRUCTIONS[type(operator)])(*operands)
    raise ValueError(f"invalid shape entry {ast.unparse(node)!r}; dimensions: {list(dimensions)}")
