"""Callable wrappers of the kernels, each of which is compiled or loaded at its first call.

Importing Numba and reading its own cache takes several times as long as a small fit. Object code
is therefore shipped in the wheel or cached on disk, and is linked with llvmlite alone.

A call passes the argument tuple to the compiled entry point, which validates it, releases the GIL
and runs the kernel. A negative result is a failure code, which the wrapper raises as an exception.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any
lazy import pkgutil

import numpy as np
lazy import llvmlite.binding as llvm

from polylsq import _kernels
from polylsq._kernels.jit import cache, signatures, targets
from polylsq._kernels.jit.signatures import ArgumentCheck, ArraySpec, Parameters
lazy from polylsq._kernels.jit.entry_point import translate_kernel

_NOTEBOOK_PACKAGES = ("ipykernel", "marimo")  # these replace sys.stderr with their own class
_PROTOTYPE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)
_registry: dict[str, Kernel[...]] = {}
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child must not inherit an acquired LLVM or Numba lock
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Kernel[**Arguments = ...]:
    """The compiled function at the dotted `path`, with the signature of `declaration`.

    Each of `constants` replaces the declared argument of that name, or else follows the declared
    ones. LLVM specialises the kernel for an int, and Numba drops the branches that None excludes.
    """

    def __init__(
        self, path: str, declaration: Callable[Arguments, int], **constants: int | None
    ) -> None:
        self.path, self._declaration, self.constants = path, declaration, constants
        self.module_name = path.rpartition(".")[0]
        suffix = "".join(f",{name}={value}" for name, value in constants.items())
        self.name = path.removeprefix(f"{_kernels.__name__}.") + suffix
        self._engine: Any = None  # owns the machine code
        _registry[self.name] = self

    def __call__(self, *arguments: Arguments.args, **_: Arguments.kwargs) -> int:
        result: int = self._function(arguments)
        if result < 0:
            raise self._create_error(result, arguments)
        return result

    @functools.cached_property
    def parameters(self) -> Parameters:
        return {
            name: annotation if annotation in (int, float) else annotation.__metadata__[0]
            for name, annotation in self._declaration.__annotations__.items()
            if name != "return"
        }

    @property
    def key(self) -> cache.Key:
        return cache.Key(self.name, (__name__, self.module_name), self.parameters)

    def translate(self) -> bytes:
        return translate_kernel(self.path, self.parameters, self.constants)

    @functools.cached_property
    def _function(self) -> Any:
        with _lock:
            self._engine = self._engine or self._create_engine()
            return _PROTOTYPE(self._engine.get_function_address(self.path))

    def _create_engine(self) -> Any:
        host = targets.detect_host()
        code = self._read_precompiled(host) or self._read_or_compile(host)
        _register_symbols()
        # An engine must be created with a module. Removing it avoids starting the code generator.
        module = llvm.parse_assembly("")
        engine = llvm.create_mcjit_compiler(module, host.create_machine())
        engine.remove_module(module)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine

    def _read_precompiled(self, host: targets.Target) -> bytes | None:
        target = targets.select_wheel_target(host)
        return cache.read_precompiled(target.cpu, self.key) if target else None

    def _read_or_compile(self, host: targets.Target) -> bytes:
        features = sorted(host.features.items())
        directory = cache.get_directory(f"{host.cpu} {features} {llvm.llvm_version_info}")
        if not (code := cache.read_entry(directory, self.key)):
            _print_notice(f"polylsq: first use, compiling the {self.name} kernel")
            code = host.generate_code(self.translate())
            cache.write_entry(directory, self.key, code)
        return code

    def _create_error(self, code: int, arguments: Sequence[Any]) -> Exception:
        if code == signatures.WRONG_ARGUMENT_COUNT:
            names = ", ".join(self.parameters)
            return TypeError(f"kernel {self.name} takes ({names}), but got {len(arguments)} values")
        values = dict(zip(self.parameters, arguments, strict=True))
        summary = ", ".join(
            f"{name}.shape={value.shape}" if isinstance(value, np.ndarray) else f"{name}={value!r}"
            for name, value in values.items()
        )
        if code == signatures.OUT_OF_MEMORY:
            return MemoryError(f"kernel {self.name} could not allocate its workspace ({summary})")
        if code == signatures.OUT_OF_BOUNDS:
            return IndexError(f"kernel {self.name} accessed memory out of bounds ({summary})")
        if code == signatures.RAISED_EXCEPTION:
            return RuntimeError(f"kernel {self.name} raised an exception ({summary})")

        index, check = signatures.decode_argument_failure(code)
        name, spec = list(self.parameters.items())[index]
        subject, value = f"kernel {self.name}: {name}", values[name]
        if not isinstance(spec, ArraySpec):
            return TypeError(f"{subject} must be a 64-bit {spec.__name__}, not {value!r}")
        match check:
            case ArgumentCheck.TYPE:
                return TypeError(f"{subject} must be a NumPy array, not {type(value).__name__}")
            case ArgumentCheck.DTYPE:
                expected = " or ".join(dict.fromkeys(np.dtype(char).name for char in spec.dtypes))
                return TypeError(f"{subject} must have dtype {expected}, not {value.dtype}")
            case ArgumentCheck.SHAPE:
                return ValueError(f"{subject} must have shape ({spec.shape}), but {summary}")
            case ArgumentCheck.STRIDES:
                return ValueError(
                    f"{subject} must have {spec.strides}, but has strides {value.strides}"
                )
            case ArgumentCheck.WRITABLE:
                return ValueError(f"{subject} must be writable, but is read-only")


def declare_kernel[**Arguments](
    path: str,
) -> Callable[[Callable[Arguments, int]], Kernel[Arguments]]:
    """Turn a function with an annotated signature and no body into the wrapper of a kernel."""
    return lambda declaration: Kernel(f"{_kernels.__name__}.{path}", declaration)


def declare_variant[**Arguments](
    declaration: Callable[Arguments, int], path: str, **constants: int | None
) -> Kernel[Arguments]:
    """Return the wrapper of one of several kernels that share a `declaration`."""
    return Kernel(f"{_kernels.__name__}.{path}", declaration, **constants)


def get_kernels() -> dict[str, Kernel[...]]:
    """Return every kernel by name, without compiling any."""
    for module in pkgutil.walk_packages(_kernels.__path__, f"{_kernels.__name__}."):
        if module.ispkg:  # declarations are in `__init__` modules; the others import Numba
            importlib.import_module(module.name)
    return dict(_registry)


def _print_notice(message: str) -> None:
    """Print to standard error if it is a terminal or a notebook, and not a pipe or a file."""
    is_notebook = type(sys.stderr).__module__.partition(".")[0] in _NOTEBOOK_PACKAGES
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None or closed
        if is_notebook or sys.stderr.isatty():
            print(message, file=sys.stderr, flush=True)


@functools.cache
def _register_symbols() -> None:
    for name in signatures.PYTHON_FUNCTIONS:
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    llvm.add_symbol(signatures.NDARRAY_SYMBOL, id(np.ndarray))
