"""Kernel compilation and the on-disk cache of compiled kernels."""

import os

import numba
import pytest
from subprocesses import run_python

from polylsq._kernels.jit import cache

# These tests compile with an empty cache, so they use one of the smallest kernels.
DEFINE_CALL = (
    "import numpy as np; from polylsq._kernels.regression import differentiate_curves;"
    "call_kernel = lambda: differentiate_curves(np.zeros((1, 6)), 1, 1.0, 0.0);"
)
CALL_KERNEL = DEFINE_CALL + "call_kernel();"
PRINT_WAS_COMPILED = "import sys; print('numba' in sys.modules)"


def test_cache_avoids_importing_numba_and_is_rebuilt_if_corrupt(tmp_path):
    assert run_python(CALL_KERNEL + PRINT_WAS_COMPILED, POLYLSQ_CACHE_DIR=tmp_path) == "True"
    assert run_python(CALL_KERNEL + PRINT_WAS_COMPILED, POLYLSQ_CACHE_DIR=tmp_path) == "False"
    (entry,) = tmp_path.glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert run_python(CALL_KERNEL + PRINT_WAS_COMPILED, POLYLSQ_CACHE_DIR=tmp_path) == "True"


def test_fit_works_without_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()  # even root cannot create a directory below a file
    code = "import polylsq; print(polylsq.fit([0, 1, 2], [1, 3, 6], 1).coef[1])"
    assert run_python(code, POLYLSQ_CACHE_DIR=tmp_path / "file") == "2.5"


def test_bounds_checked_build_is_cached_separately(tmp_path):
    outputs = [
        run_python(
            CALL_KERNEL + PRINT_WAS_COMPILED,
            POLYLSQ_CACHE_DIR=tmp_path,
            POLYLSQ_CHECK_BOUNDS=setting,
        )
        for setting in (0, 1, 0, 1)
    ]
    assert outputs == ["True", "True", "False", "False"]


def test_kernels_compile_with_the_numba_jit_disabled(tmp_path):
    assert (
        run_python(
            CALL_KERNEL + PRINT_WAS_COMPILED, POLYLSQ_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1
        )
        == "True"
    )


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="this system has no POSIX permissions")
def test_a_cache_that_others_can_write_is_not_loaded(tmp_path):
    run_python("import os; os.umask(0);" + CALL_KERNEL, POLYLSQ_CACHE_DIR=tmp_path)
    (entry,) = tmp_path.glob("*/*")
    assert (entry.parent.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert run_python(CALL_KERNEL + PRINT_WAS_COMPILED, POLYLSQ_CACHE_DIR=tmp_path) == "True"
    assert run_python(CALL_KERNEL + PRINT_WAS_COMPILED, POLYLSQ_CACHE_DIR=tmp_path) == "False"
    entry.parent.chmod(0o777)
    assert run_python(CALL_KERNEL + PRINT_WAS_COMPILED, POLYLSQ_CACHE_DIR=tmp_path) == "True"


def test_the_cache_is_keyed_on_the_numba_version(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYLSQ_CACHE_DIR", str(tmp_path))
    installed_directory = cache.get_directory.__wrapped__("target")
    (tmp_path / "numba").mkdir()
    (tmp_path / "numba/__init__.py").touch()
    (tmp_path / "numba/_version.py").write_text("version = '99'")
    assert numba.__version__.encode() in cache._identify_numba()
    monkeypatch.syspath_prepend(tmp_path)
    assert cache.get_directory.__wrapped__("target") != installed_directory


def test_the_cache_is_bypassed_once_the_sources_change(tmp_path, monkeypatch):
    key = cache.Key("kernel", (cache.__name__,), signature=None)
    cache.write_entry(tmp_path, key, b"original")
    with monkeypatch.context() as patch:
        patch.setitem(cache._SOURCES_AT_IMPORT, cache.__file__, (0, 0))
        cache.write_entry(tmp_path, key, b"stale")
        assert cache.read_entry(tmp_path, key) is None
    assert cache.read_entry(tmp_path, key) == b"original"


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="this system has no password database")
def test_kernels_run_without_a_home_directory():
    code = (
        "import os, pwd; os.environ.clear(); pwd.getpwuid = {}.__getitem__;"
        "from polylsq._kernels.jit.cache import get_directory; print(get_directory('target'));"
    )
    assert run_python(code + CALL_KERNEL) == "None"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_fork_waits_for_compilation_in_another_thread(tmp_path):
    code = (
        f"{DEFINE_CALL} import os, signal, sys, threading, time\n"
        "threading.Thread(target=call_kernel).start()\n"
        "while 'numba' not in sys.modules: time.sleep(0.001)\n"
        "if os.fork(): raise SystemExit(bool(os.wait()[1]))\n"
        "signal.alarm(90); print(call_kernel() == 0)"
    )
    assert run_python(code, POLYLSQ_CACHE_DIR=tmp_path) == "True"
