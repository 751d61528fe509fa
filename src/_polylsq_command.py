"""The command's entry point. It is outside the package, to run before its slow imports.

Imports and the interpreter's teardown are most of a small job. The remedies affect the whole
process, so they are here and not in the library.
"""

import atexit
import gc
import os
import signal
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
lazy from collections.abc import Sequence

# The imports in these packages become lazy. Polars and `scipy.special` would otherwise load
# hundreds of modules that no command uses, such as database clients and `numpy.f2py`.
_LAZY_PREFIXES = (
    *("click.", "llvmlite.binding.", "polars.", "polylsq."),
    *("scipy.special.", "scipy.linalg.", "scipy._lib."),
    *("importlib.resources.", "logging.", "zipfile."),
)
# Numba reads the globals of a kernel directly, which does not resolve a lazy import.
_EAGER_PREFIX = "polylsq._kernels."
# Each of these modules has the name of a function that its package re-exports. Importing it binds
# that name to the module, which another thread could read before a lazy import rebinds it.
_SHADOWING_PREFIXES = tuple(
    f"polars.functions.{name}." for name in ("col", "escape_regex", "len", "lit", "range", "repeat")
)


class _LazyModules:
    def __contains__(self, name: str) -> bool:
        return not f"{name}.".startswith(_SHADOWING_PREFIXES)


class _LazyImportLoader(SourceFileLoader):
    """Sets `__lazy_modules__`, as `sys.set_lazy_imports` cannot leave other packages unchanged."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not f"{name}.".startswith(_LAZY_PREFIXES) or f"{name}.".startswith(_EAGER_PREFIX):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = _LazyModules()
        super().exec_module(module)


def _exit_without_teardown() -> None:
    """Skip freeing every module and object."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)


def main() -> None:
    # Nothing is written yet, so Ctrl-C may end the process at once, with no traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(200_000)  # the collector would traverse the imported objects repeatedly
    # BLAS only gets small matrices here, and its idle threads spin while the imports run.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _LazyImportLoader)
    has_succeeded = False
    # Registered first, so that it runs after every other exit handler.
    atexit.register(lambda: _exit_without_teardown() if has_succeeded else gc.freeze())
    from polylsq import cli

    signal.signal(signal.SIGINT, handler)
    try:
        cli.main()
    except SystemExit as system_exit:
        has_succeeded = not system_exit.code
        raise
