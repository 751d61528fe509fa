"""Argument validation, allocation failure and bounds checks in calls to compiled kernels."""

import hashlib
import inspect
import os
import pkgutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, get_args

import faulty_kernels
import numpy as np
import pytest

from polylsq._kernels import regression, smoothing
from polylsq._kernels.jit import cache, loader
from polylsq._kernels.jit.memory import ArrayView
from polylsq._kernels.jit.signatures import CHECK_BOUNDS, ArraySpec, writes


def create_median_arguments(**overrides):
    arguments = {
        "values": np.array([[1.0, 5.0, 2.0, 8.0], [4.0, 3.0, 9.0, 0.0]]),
        "edges": np.array([[0, 1], [3, 4]]),
        "max_window_length": 3,
        "out": np.zeros((2, 2)),
    }
    return list((arguments | overrides).values())


@pytest.fixture
def create_faulty_kernel(monkeypatch):
    """Declare a kernel of `faulty_kernels`, outside the registry and the disk cache."""
    monkeypatch.setattr(loader, "_registry", {})
    monkeypatch.setattr(cache, "get_directory", lambda target: None)

    def create(function, declaration=None, **constants):
        path = f"faulty_kernels.{function.__name__}"
        return loader.Kernel(path, declaration or function, **constants)

    return create


@pytest.mark.parametrize("kernel", loader.get_kernels().values(), ids=loader.get_kernels())
def test_declaration_matches_the_compiled_function(kernel):
    parameters = inspect.signature(pkgutil.resolve_name(kernel.path)).parameters
    specs = kernel.parameters | {name: type(value) for name, value in kernel.constants.items()}
    for spec, parameter in zip(specs.values(), parameters.values(), strict=True):
        declared = ArrayView if isinstance(spec, ArraySpec) else spec
        assert declared in (get_args(parameter.annotation) or [parameter.annotation])


def test_constants_replace_or_follow_the_declared_arguments(create_faulty_kernel):
    def declare_two_digits(hundreds: int, tens: int): ...

    function = faulty_kernels.join_digits
    assert create_faulty_kernel(function, declare_two_digits, units=3)(1, 2) == 123
    assert create_faulty_kernel(function, declare_two_digits, hundreds=7, units=None)(1, 2) == 720


def test_strided_rows_and_array_subclasses_are_accepted():
    values, edges, max_window_length, _ = create_median_arguments()
    out = np.zeros((2, 5))[::-1, 1:3]
    smoothing.compute_window_medians(values.view(np.recarray), edges, max_window_length, out)
    assert out.tolist() == [[2, 5], [4, 3]]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("values", [[1.0]], TypeError, "values must be a NumPy array, not list"),
        ("out", None, TypeError, "out must be a NumPy array, not NoneType"),
        ("values", np.ones((2, 4), "f4"), TypeError, "values must have dtype float64, not float32"),
        ("values", np.ones((2, 4), np.dtype("f8").newbyteorder()), TypeError, "dtype float64"),
        ("edges", np.ones((2, 2), "i4"), TypeError, "edges must have dtype int64, not int32"),
        ("max_window_length", 2.5, TypeError, "max_window_length must be a 64-bit int, not 2.5"),
        ("max_window_length", 2**64, TypeError, "max_window_length must be a 64-bit int"),
        ("values", np.array(1.0), ValueError, r"values must have shape \(series, rows\)"),
        ("values", np.ones((2, 4, 1)), ValueError, r"values must have shape \(series, rows\)"),
        ("edges", np.ones((1, 2), "i8"), ValueError, r"edges must have shape \(2, windows\)"),
        ("out", np.ones((2, 1)), ValueError, r"out must have shape .* out.shape=\(2, 1\)"),
        ("values", np.ones((4, 2)).T, ValueError, "values must have contiguous rows"),
        ("out", np.frombuffer(bytes(32)).reshape(2, 2), ValueError, "out must be writable"),
    ],
)
def test_invalid_argument_raises(name, value, error, message):
    with pytest.raises(error, match=f"kernel {smoothing.compute_window_medians.name}: .*{message}"):
        smoothing.compute_window_medians(*create_median_arguments(**{name: value}))


def test_shape_limits_depend_on_integer_arguments():
    curves = np.zeros((1, 10))
    assert regression.differentiate_curves(curves, 3, 1.0, 0.0) == 0
    with pytest.raises(ValueError, match=r"curves must have shape .* size=4"):
        regression.differentiate_curves(curves, 4, 1.0, 0.0)


def test_optional_array_is_validated_unless_empty():
    rows, requests, bins = np.zeros((3, 4)), np.ones((1, 7)), np.zeros((1, 9))
    regression.accumulate_noise_bins(rows, np.empty(0), requests, np.empty(0), bins)
    assert bins[0, 0] == 4
    with pytest.raises(ValueError, match=r"indices must have shape \(row_count\)"):
        regression.accumulate_noise_bins(rows, np.zeros(3, np.int64), requests, np.empty(0), bins)


def test_wrong_argument_count_raises():
    with pytest.raises(TypeError, match=r"takes \(values, edges, .*\), but got 3 values"):
        smoothing.compute_window_medians(*create_median_arguments()[:3])


def test_kernel_releases_the_gil():
    length = 2_000_000
    values, out = np.arange(float(length))[None], np.full((1, length), -1.0)
    edges = np.stack([np.arange(length), np.minimum(np.arange(length) + 99, length)])
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(smoothing.compute_window_medians, values, edges, 99, out)
        while out[0, 0] < 0 and not future.done():
            time.sleep(0.001)
        was_running = out[0, -1] < 0
    assert was_running
    assert future.result() == 0


@pytest.mark.parametrize("max_window_length", [2**55, 2**61])  # the second overflows in bytes
def test_allocation_failure_raises_memory_error(max_window_length):
    kernel = smoothing.compute_window_medians
    with pytest.raises(MemoryError, match=f"kernel {kernel.name} could not allocate"):
        kernel(*create_median_arguments(max_window_length=max_window_length))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/statm")
def test_allocation_failure_frees_earlier_allocations(create_faulty_kernel):
    def get_virtual_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")

    kernel, vector_count = create_faulty_kernel(faulty_kernels.allocate_twice), 2**20  # 64 MiB
    assert kernel(vector_count, 1) == 1
    initial_bytes = get_virtual_bytes()
    for _ in range(20):
        with pytest.raises(MemoryError):
            kernel(vector_count, 2**55)
    assert get_virtual_bytes() - initial_bytes < 5 * 64 * vector_count


def test_exception_in_kernel_raises_runtime_error(create_faulty_kernel):
    kernel = create_faulty_kernel(faulty_kernels.count_steps)
    assert kernel(2) == 5
    with pytest.raises(RuntimeError, match=r"count_steps raised an exception \(step=0\)"):
        kernel(0)


def test_kernel_that_needs_the_numba_runtime_is_rejected(create_faulty_kernel):
    with pytest.raises(TypeError, match="needs Numba's runtime"):
        create_faulty_kernel(faulty_kernels.compute_gamma)(4.0)


def declare_access_memory(
    array: Annotated[np.ndarray, writes("_", strides="any")], mode: int, index: int
): ...


@pytest.mark.skipif(CHECK_BOUNDS, reason="this process already uses the bounds-checked build")
def test_environment_variable_selects_the_bounds_checked_build():
    node_id = f"{__file__}::{test_out_of_bounds_access_raises_index_error.__name__}"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", node_id]
    environment = os.environ | {"POLYLSQ_CHECK_BOUNDS": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "1 passed" in process.stdout, process.stdout


@pytest.mark.skipif(not CHECK_BOUNDS, reason="needs POLYLSQ_CHECK_BOUNDS=1")
def test_out_of_bounds_access_raises_index_error(create_faulty_kernel):
    kernel = create_faulty_kernel(faulty_kernels.access_memory, declare_access_memory)
    view = np.ones(40)[10:20]
    for array, mode, min_index, max_index in [
        (view, faulty_kernels.ARRAY_LOAD, 0, 9),
        (view[::-1], faulty_kernels.ARRAY_LOAD, -9, 0),
        (view, faulty_kernels.ARRAY_STORE, 0, 9),
        (view, faulty_kernels.VECTOR_LOAD, 0, 2),
        (view, faulty_kernels.MASKED_LOAD, -1, 8),
        (view, faulty_kernels.STACK_STORE, 0, 1),
        (view, faulty_kernels.HEAP_STORE, 0, 1),
    ]:
        kernel(array, mode, min_index)
        kernel(array, mode, max_index)
        for index in (min_index - 1, max_index + 1):
            with pytest.raises(IndexError, match=r"kernel faulty_kernels\.access_memory accessed"):
                kernel(array, mode, index)
    with pytest.raises(IndexError):
        kernel(view[:0], faulty_kernels.ARRAY_LOAD, 0)


@pytest.mark.parametrize(
    "statement",
    [
        "from polylsq._kernels.inner.leaf import value",
        "lazy from polylsq._kernels.inner import leaf as alias",
        "from polylsq._kernels.inner import (\n    other,\n    leaf,\n)",
        "from polylsq._kernels.inner import other, \\\n    leaf",
        "import polylsq._kernels.inner.leaf",
        "from .inner import leaf",
        "def function():\n    from .inner.other import value",
    ],
)
def test_cache_key_covers_every_form_of_import(statement, tmp_path):
    sources = {
        "top.py": statement,
        "unrelated.py": "UNRELATED = 1",
        "inner/__init__.py": "PACKAGE = 1",
        "inner/other.py": "from . import leaf",
        "inner/leaf.py": "value = 1",
    }
    (tmp_path / "inner").mkdir()
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    digests = cache._hash_dependencies(("package.top",), tuple(cache._stat_sources(tmp_path)))
    dependencies = {
        name
        for name, source in sources.items()
        if hashlib.sha256(source.encode()).digest() in digests
    }
    assert {"top.py", "inner/__init__.py", "inner/leaf.py"} <= dependencies
    assert "unrelated.py" not in dependencies


def test_random_indices_wrap_around_when_the_seed_is_a_constant(create_faulty_kernel):
    state = expected = 0
    for _ in range(faulty_kernels.DRAW_COUNT):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        expected = 100 * expected + (state >> 16) % 2**47 % 97
    assert create_faulty_kernel(faulty_kernels.draw_indices)(97) == expected
