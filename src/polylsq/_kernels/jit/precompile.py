"""Compiles the kernels for a wheel: `python -m <this module> OUTPUT_DIRECTORY [KERNEL ...]`.

Numba translates each kernel once, and LLVM then generates code for each target. Both stages run
in one process pool.
"""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from polylsq._kernels.jit import cache, loader, targets

# Each worker imports Numba and translates the shared routines again, so more workers gain little.
_MAX_WORKERS = 8


def precompile_kernels(output_directory: Path, names: Sequence[str] = ()) -> None:
    """Write the kernels in `names`, or else all, to one subdirectory per target."""
    kernels, wheel_targets = loader.get_kernels(), targets.get_wheel_targets()
    if not wheel_targets:
        return
    # The kernels of a module share routines, which a worker translates only once.
    names_by_module: dict[str, list[str]] = {}
    for name in names or kernels:
        names_by_module.setdefault(kernels[name].module_name, []).append(name)

    worker_count = min(os.process_cpu_count() or 1, _MAX_WORKERS)
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        translations = [
            pool.submit(_translate_kernels, group) for group in names_by_module.values()
        ]
        compilations = [
            (output_directory / target.cpu, name, pool.submit(target.generate_code, bitcode))
            for translation in as_completed(translations)
            for name, bitcode in translation.result().items()
            for target in wheel_targets
        ]
        for directory, name, compilation in compilations:
            directory.mkdir(parents=True, exist_ok=True)
            filename, contents = cache.encode_entry(kernels[name].key, compilation.result())
            (directory / filename).write_bytes(contents)


def _translate_kernels(names: list[str]) -> dict[str, bytes]:
    kernels = loader.get_kernels()
    return {name: kernels[name].translate() for name in names}


if __name__ == "__main__":
    precompile_kernels(Path(sys.argv[1]), sys.argv[2:])
