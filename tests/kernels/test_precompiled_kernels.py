"""The kernels that a wheel contains: their instructions, their selection and their validity."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from subprocesses import run_python

import polylsq
from polylsq._kernels import regression
from polylsq._kernels.jit import cache, loader, targets
from polylsq._kernels.jit.targets import Target

KERNEL = regression.differentiate_curves  # one of the smallest that use vectors
RUN_KERNEL = (
    "import sys, numpy as np; from polylsq._kernels.regression import differentiate_curves;"
    "curves = np.random.default_rng(0).normal(size=(3, 24));"
    "differentiate_curves(curves, 8, 0.3, 1e-18);"
    "print('numba' in sys.modules, curves.tobytes().hex())"
)
X86_TRIPLE = "x86_64-unknown-linux-gnu"
# The feature lists of the x86-64 psABI, independent of those in `targets`.
NEHALEM = "cmov cx16 sahf popcnt crc32 sse3 ssse3 sse4.1 sse4.2"
HASWELL = NEHALEM + " avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
SKYLAKE = HASWELL + " avx512f avx512bw avx512cd avx512dq avx512vl"
SCALAR_LOOP = """
define void @square_values(ptr %values, i64 %count) {
entry:
  br label %loop
loop:
  %index = phi i64 [0, %entry], [%next, %loop]
  %address = getelementptr double, ptr %values, i64 %index
  %value = load double, ptr %address
  %square = fmul double %value, %value
  store double %square, ptr %address
  %next = add i64 %index, 1
  %is_last = icmp eq i64 %next, %count
  br i1 %is_last, label %exit, label %loop
exit:
  ret void
}
"""

requires_objdump = pytest.mark.skipif(not shutil.which("objdump"), reason="objdump is missing")
requires_x86 = pytest.mark.skipif(
    not llvm.get_process_triple().startswith("x86_64"), reason="this processor is not x86-64"
)
requires_wheel_target = pytest.mark.skipif(
    targets.select_wheel_target(targets.detect_host()) is None,
    reason="wheels contain no code for this processor",
)


def select_cpu(monkeypatch, triple, enabled, disabled=""):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    features = dict.fromkeys(enabled.split(), True) | dict.fromkeys(disabled.split(), False)
    target = targets.select_wheel_target(Target("host", features))
    return target and target.cpu


@pytest.mark.parametrize(
    ("triple", "enabled", "disabled", "expected"),
    [
        (X86_TRIPLE, "", "", None),
        (X86_TRIPLE, NEHALEM, "", None),
        (X86_TRIPLE, HASWELL, "", "x86-64-v3"),
        (X86_TRIPLE, HASWELL, "avx512f", "x86-64-v3"),
        (X86_TRIPLE, SKYLAKE + " avx512vbmi", "", "x86-64-v4"),
        # An operating system that does not save the 512-bit registers.
        (X86_TRIPLE, SKYLAKE, SKYLAKE.removeprefix(HASWELL), "x86-64-v3"),
        # Xeon Phi has only part of x86-64-v4, and would lose AVX-512 with x86-64-v3.
        (X86_TRIPLE, HASWELL + " avx512f avx512cd", "", None),
        ("x86_64-pc-windows-msvc", SKYLAKE, "", "x86-64-v4"),
        ("aarch64-unknown-linux-gnu", "neon sve", "", "generic"),
        ("arm64-apple-darwin25.0.0", "", "", "generic"),
        ("i686-pc-linux-gnu", HASWELL, "", None),
        ("powerpc64le-unknown-linux-gnu", "", "", None),
    ],
)
def test_target_selection(monkeypatch, triple, enabled, disabled, expected):
    assert select_cpu(monkeypatch, triple, enabled, disabled) == expected


@pytest.mark.parametrize(("features", "cpu"), [(HASWELL, "x86-64-v3"), (SKYLAKE, "x86-64-v4")])
def test_target_is_rejected_if_any_feature_is_missing(monkeypatch, features, cpu):
    for missing in features.split():
        assert select_cpu(monkeypatch, X86_TRIPLE, features, missing) != cpu, missing


@pytest.fixture(scope="module")
def built_package(tmp_path_factory):
    """A copy of the package with one precompiled kernel, as a wheel installs it."""
    package = tmp_path_factory.mktemp("site") / "polylsq"
    ignored = shutil.ignore_patterns("__pycache__", "precompiled")
    shutil.copytree(Path(polylsq.__file__).parent, package, ignore=ignored)
    run_python(
        "from pathlib import Path; from polylsq._kernels.jit.precompile import precompile_kernels;"
        f"precompile_kernels(Path({str(package / '_kernels/precompiled')!r}), [{KERNEL.name!r}])",
        POLYLSQ_CHECK_BOUNDS=0,
    )
    return package


@pytest.fixture
def package(built_package, tmp_path):
    return shutil.copytree(built_package, tmp_path / "site/polylsq")


def run_kernel(package, setup="", **environment):
    """Return whether the kernel was compiled, and its result."""
    defaults = {"POLYLSQ_CACHE_DIR": "cache", "POLYLSQ_CHECK_BOUNDS": 0}
    output = run_python(setup + RUN_KERNEL, PYTHONPATH=package.parent, **defaults | environment)
    was_compiled, result = output.split()
    return was_compiled == "True", result


@requires_wheel_target
def test_precompiled_kernel_needs_no_cache_and_matches_the_host_compiled_one(package):
    for entry in package.glob("_kernels/precompiled/*/*"):
        entry.chmod(0o666)  # an installation need not be private
    was_compiled, result = run_kernel(package)
    assert not was_compiled
    assert not Path("cache").exists()
    shutil.rmtree(package / "_kernels/precompiled")
    assert run_kernel(package) == (True, result)


@requires_wheel_target
def test_precompiled_kernel_is_ignored_after_its_source_is_edited(package):
    with (package / "_kernels/smoothing/sweep.py").open("a") as unrelated_source:
        unrelated_source.write("# edited\n")
    assert not run_kernel(package)[0]
    with (package / "_kernels/jit/simd.py").open("a") as imported_source:
        imported_source.write("# edited\n")
    assert run_kernel(package)[0]


def test_precompiled_kernel_is_ignored_with_bounds_checks(package):
    assert run_kernel(package, POLYLSQ_CHECK_BOUNDS=1)[0]


@requires_x86
def test_precompiled_kernel_is_ignored_on_an_unsuitable_processor(package):
    setup = (
        "from polylsq._kernels.jit.targets import detect_host;"
        "detect_host().features['movbe'] = False;"
    )
    assert run_kernel(package, setup)[0]


@requires_wheel_target
def test_precompiled_kernel_is_ignored_if_corrupt_or_for_another_layout(package, monkeypatch):
    monkeypatch.setattr(cache, "_PRECOMPILED_ROOT", package / "_kernels/precompiled")
    monkeypatch.setattr(cache, "CHECK_BOUNDS", False)
    entry = next(package.glob("_kernels/precompiled/*/*"))
    assert cache.read_precompiled(entry.parent.name, KERNEL.key)
    with monkeypatch.context() as patch:  # a free-threaded build has a larger object header
        patch.setattr(cache, "object", int, raising=False)
        assert cache.read_precompiled(entry.parent.name, KERNEL.key) is None
    entry.write_bytes(entry.read_bytes()[:-9])
    assert cache.read_precompiled(entry.parent.name, KERNEL.key) is None


def disassemble_code(code):
    Path("kernel.o").write_bytes(code)
    return subprocess.check_output(["objdump", "-d", "kernel.o"], text=True)


@requires_x86
@requires_objdump
def test_scalar_loops_are_vectorised_with_the_widest_registers():
    module = llvm.parse_assembly(SCALAR_LOOP)
    module.triple = llvm.get_process_triple()
    avx2_code, avx512_code = (
        disassemble_code(target.generate_code(module.as_bitcode()))
        for target in targets.get_wheel_targets()
    )
    assert "%ymm" in avx2_code and "%zmm" not in avx2_code
    assert "%zmm" in avx512_code


@requires_x86
@requires_objdump
def test_only_the_avx512_target_contains_avx512_instructions(built_package):
    avx2_code, avx512_code = (
        disassemble_code(entry.read_bytes()[cache._DIGEST_SIZE :])
        for entry in sorted(built_package.glob("_kernels/precompiled/x86-64-v[34]/*"))
    )
    evex_instruction = re.compile(r":\s+62( [0-9a-f]{2})+\s+[vk]")
    assert re.search(r"vfn?m(add|sub)\d+pd\s.*%ymm", avx2_code)
    assert re.search(r"vfn?m(add|sub)\d+pd\s.*%zmm", avx512_code)
    assert evex_instruction.search(avx512_code)
    assert not evex_instruction.search(avx2_code)
    assert not re.search(r"%zmm|%k\d", avx2_code)


def test_bitcode_names_no_processor():
    assert not re.search(r"target-(cpu|features)", str(llvm.parse_bitcode(KERNEL.translate())))


def test_kernels_are_declared_only_where_the_registry_finds_them():
    root = Path(polylsq.__file__).parent
    declaring_files = {
        path
        for path in root.rglob("*.py")
        if re.search(r"\bdeclare_(kernel|variant)\b", path.read_text(encoding="utf-8"))
    }
    assert declaring_files - set(root.glob("_kernels/**/__init__.py")) == {Path(loader.__file__)}


@pytest.mark.parametrize(
    ("module", "is_terminal", "expected"),
    [
        ("io", True, "compiling\n"),
        ("io", False, ""),
        ("ipykernel.iostream", False, "compiling\n"),
        ("marimo._messaging.streams", False, "compiling\n"),
    ],
)
def test_notice_is_printed_only_to_terminals_and_notebooks(
    monkeypatch, capsys, module, is_terminal, expected
):
    members = {"__module__": module, "isatty": lambda _: is_terminal}
    stream = type("Stream", (io.StringIO,), members)()
    monkeypatch.setattr(sys, "stderr", stream)
    loader._print_notice("compiling")
    assert (stream.getvalue(), capsys.readouterr().out) == (expected, "")


def test_notice_is_dropped_if_standard_error_is_absent_or_closed(monkeypatch, capsys):
    closed_stream = io.StringIO()
    closed_stream.close()
    for stream in (None, closed_stream):
        monkeypatch.setattr(sys, "stderr", stream)
        loader._print_notice("compiling")
    assert capsys.readouterr().out == ""
