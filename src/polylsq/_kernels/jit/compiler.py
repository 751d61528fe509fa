"""The Numba extension layer: vector types, primitives and routines.

Compiled code consists of three kinds of function:

- A *primitive* is straight-line arithmetic. Its Python body runs at compile time, on `Traced`
  values whose operators emit LLVM instructions, so it is always inlined and Numba never types it.
- A *routine* has loops and branches, and is compiled by Numba.
- A *kernel* is a routine that Python calls, with arrays (`ArrayView`), ints and floats. It returns
  a non-negative int.

Fast-math is never enabled: it would remove the NaN checks and the compensated sums.
"""

import contextlib
import functools
import gc
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, cast

import numba
from llvmlite import ir
from numba import _dynfunc, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import templates
from numba.extending import lower_builtin, lower_getattr, models, register_jitable, register_model

BOOLEAN_TYPE, INTEGER_TYPE, FLOAT_TYPE = ir.IntType(1), ir.IntType(64), ir.DoubleType()
STATUS_TYPE = ir.IntType(32)  # the type of the status code that every routine returns
_NUMBA_SCALAR_TYPES = {
    BOOLEAN_TYPE: types.boolean,
    INTEGER_TYPE: types.int64,
    FLOAT_TYPE: types.float64,
}
_NUMBA_OPTIONS = {"error_model": "numpy", "_nrt": False}
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "neg", "abs", "and", "or", "invert"),
    *("lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem"),
)
_builders: list[Any] = []  # a stack; it can be global, as Numba compiles under one lock


def get_builder() -> Any:
    """Return the IR builder of the function being compiled."""
    return _builders[-1]


class _ActiveBuilder:
    def __getattr__(self, name: str) -> Any:
        return getattr(get_builder(), name)


emit = _ActiveBuilder()  # `emit.add(a, b)` appends an instruction to the function being compiled


@contextlib.contextmanager
def use_builder(builder: Any) -> Iterator[None]:
    _builders.append(builder)
    try:
        yield
    finally:
        _builders.pop()


def return_if(condition: Any, code: int) -> None:
    """Emit an early return of a failure `code`, which Numba propagates through every caller."""
    with emit.if_then(condition, likely=False):
        emit.ret(emit.function.ftype.return_type(code))


def emit_call(name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a function of the C library."""
    module = emit.module
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return emit.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


class _TracedType(types.Type):  # type: ignore[misc]
    def __init__(self, traced: type[Traced]) -> None:
        self.traced = traced
        super().__init__(traced.__name__)


@register_model(_TracedType)
class _TracedModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: _TracedType) -> None:
        super().__init__(manager, numba_type, numba_type.traced.llvm_type)


class Traced:
    """An LLVM value. The operators and properties of a subclass work in routines too."""

    llvm_type: ClassVar[Any]
    numba_type: ClassVar[Any]

    def __init__(self, value: Any) -> None:
        self.value = value

    def __init_subclass__(cls, llvm_type: Any = None) -> None:
        super().__init_subclass__()
        if llvm_type is None:
            return
        cls.llvm_type = llvm_type
        cls.numba_type = _TracedType(cls)
        for name, member in inspect.getmembers(cls):
            if isinstance(member, property):
                lower_getattr(cls.numba_type, name)(functools.partial(_lower_property, name))


def _trace(function: Any, builder: Any, numba_types: Sequence[Any], values: Sequence[Any]) -> Any:
    def wrap_value(numba_type: Any, value: Any) -> Any:
        if numba_type == types.none:
            return None
        return numba_type.traced(value) if isinstance(numba_type, _TracedType) else value

    with use_builder(builder):
        return function(*map(wrap_value, numba_types, values, strict=True))


@functools.cache
def _infer_return_type(function: Any, numba_types: tuple[Any, ...]) -> Any:
    """Infer the return type of a primitive by tracing it with undefined values."""
    scratch = ir.Function(ir.Module(), ir.FunctionType(STATUS_TYPE, []), "scratch")
    context = numba.core.registry.cpu_target.target_context
    placeholders = [
        ir.Constant(context.get_value_type(numba_type), ir.Undefined) for numba_type in numba_types
    ]
    result = _trace(function, ir.IRBuilder(scratch.append_basic_block()), numba_types, placeholders)
    if result is None:
        return types.none
    return result.numba_type if isinstance(result, Traced) else _NUMBA_SCALAR_TYPES[result.type]


def _unwrap_result(context: Any, result: Any) -> Any:
    if result is None:
        return context.get_dummy_value()
    return result.value if isinstance(result, Traced) else result


def _lower_property(name: str, context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    result = _trace(operator.attrgetter(name), builder, [numba_type], [value])
    return _unwrap_result(context, result)


@templates.infer_getattr
class _PropertyTemplate(templates.AttributeTemplate):  # type: ignore[misc]
    key = _TracedType

    def generic_resolve(self, numba_type: _TracedType, name: str) -> Any:
        return _infer_return_type(getattr(numba_type.traced, name).fget, (numba_type,))


def _register_function(
    key: Any, function: Any, patterns: Sequence[tuple[Any, ...]], is_operator: bool
) -> None:
    """Make `key` callable in routines. An operator applies only if an operand is traced."""

    def generic(_: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        numba_types = tuple(types.unliteral(argument) for argument in arguments)
        if is_operator and _TracedType not in map(type, numba_types):
            return None
        return _infer_return_type(function, numba_types)(*numba_types)

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return _unwrap_result(context, _trace(function, builder, signature.args, values))

    template = type(key.__name__, (templates.AbstractTemplate,), {"key": key, "generic": generic})
    templates.infer_global(key, types.Function(template))
    for pattern in patterns:
        lower_builtin(key, *pattern)(lower)


def _register_operators() -> None:
    patterns = [(_TracedType, types.VarArg(types.Any)), (types.Number, _TracedType)]
    for name in _OPERATORS:
        function = abs if name == "abs" else getattr(operator, f"__{name}__")
        _register_function(function, function, patterns, is_operator=True)
        if in_place := getattr(operator, f"__i{name}__", None):
            _register_function(in_place, function, patterns, is_operator=True)


def primitive[Function: Callable[..., Any]](function: Function) -> Function:
    _register_function(function, function, [(types.VarArg(types.Any),)], is_operator=False)
    return function


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _finalize_final_module(self) -> None:
        self._finalized = True


class _RoutineCompiler(Compiler):  # type: ignore[misc]
    """Emits only LLVM IR.

    By default Numba also generates machine code for each routine and its callees, which takes a
    third of the compile time and is never run.
    """

    def __init__(self, typing_context: Any, context: Any, _: Any, *arguments: Any) -> None:
        library = _LinkOnlyLibrary(context.codegen(), "routine")
        super().__init__(typing_context, context, library, *arguments)
        self.state.targetctx = self.state.targetctx.subtarget()
        self.state.targetctx.get_executable = self._create_placeholder

    @staticmethod
    def _create_placeholder(library: Any, descriptor: Any, environment: Any) -> Any:
        module, name = descriptor.lookup_module(), descriptor.qualname
        return _dynfunc.make_function(module, name, name, 0, environment, (library,))


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    # Unlike `numba.njit`, the dispatcher ignores NUMBA_DISABLE_JIT: routines cannot run as Python.
    options = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = numba.core.registry.CPUDispatcher(
        function, targetoptions=options | _NUMBA_OPTIONS, pipeline_class=_RoutineCompiler
    )
    # Numba would compile the routine again for each constant that it is called with.
    get_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: get_template(
        tuple(map(types.unliteral, arguments)), keywords
    )
    return cast(Function, dispatcher)


def register_python_functions(*functions: Callable[..., Any]) -> None:
    """Make functions callable in routines, although their module does not import Numba."""
    for function in functions:
        register_jitable(**_NUMBA_OPTIONS)(function)


@contextlib.contextmanager
def override_numba_settings() -> Iterator[None]:
    """Disable Numba's optimiser, which would reoptimise each routine at every call level.

    Garbage collection is made less frequent, as it would rescan millions of compiler objects.
    """
    with global_compiler_lock:
        thresholds = gc.get_threshold()
        gc.set_threshold(2_000_000)
        numba.core.registry.cpu_target.target_context.refresh()  # set up with the user's settings
        config = numba.core.config
        previous_settings = config.OPT, config.DISABLE_JIT
        config.OPT, config.DISABLE_JIT = type(config.OPT)(0), False
        try:
            yield
        finally:
            config.OPT, config.DISABLE_JIT = previous_settings
            gc.set_threshold(*thresholds)


_register_operators()


@primitive
def multiply_add_wrapping(a: int, b: int, c: int) -> int:
    """Return a·b + c modulo 2**64. In Numba's own operators, signed overflow is undefined."""
    return emit.add(emit.mul(a, b), c)  # type: ignore[no-any-return]


@primitive
def always_inline() -> None:
    """Mark the calling routine to be inlined wherever it is called."""
    emit.function.attributes.add("alwaysinline")
