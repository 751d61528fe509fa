"""The installed command's process: what it imports, and how it exits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import polylsq as pls

# The handler is registered after the entry point's own, as a library's would be.
PRINT_MODULES = """
import atexit, json, sys, _polylsq_command
def register_handler(event, arguments):
    if event == "import" and arguments[0] == "click":
        atexit.register(lambda: print(json.dumps(list(sys.modules))))
sys.addaudithook(register_handler)
_polylsq_command.main()
"""


@pytest.fixture
def data_file():
    x = np.linspace(0, 1, 200)
    y = x * x + np.random.default_rng(0).normal(0, 0.1, len(x))
    np.savetxt("data.csv", np.column_stack([x, y]), delimiter=",", header="x,y", comments="")
    return Path("data.csv")


def get_loaded_modules(*arguments):
    environment = os.environ | {"PYTHONUNBUFFERED": ""}  # so that the exit must flush
    command = [sys.executable, "-c", PRINT_MODULES, *arguments]
    return set(json.loads(subprocess.check_output(command, env=environment).splitlines()[-1]))


def test_fit_imports_no_unused_library(data_file):
    arguments = "fit", str(data_file), "-d", "2"
    get_loaded_modules(*arguments)  # may compile kernels, which imports Numba and SciPy
    modules = get_loaded_modules(*arguments)
    assert {"polars", "polylsq._regression.diagnostics.patterns"} <= modules
    assert modules.isdisjoint({"scipy", "numba", "matplotlib", "polars.sql", "polylsq.cli.track"})


def test_help_imports_no_numerical_library():
    assert get_loaded_modules("--help").isdisjoint({"numpy", "polars"})


def test_exit_removes_temporary_files(data_file):
    Path("temporary").mkdir()
    result = subprocess.run(
        [sys.executable, "-m", "polylsq", "fit", "-", "-d", "2", "--json"],
        input=data_file.read_bytes(),
        capture_output=True,
        env=os.environ | {"TMPDIR": str(Path("temporary").resolve())},
        check=True,
    )
    assert json.loads(result.stdout)["coef"] == pls.fit(data=data_file, degree=2).coef.tolist()
    assert not list(Path("temporary").iterdir())


def test_interrupt_exits_with_status_130(data_file, run_cli, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("polylsq.io.expand_paths", raise_interrupt)
    assert not run_cli(f"fit {data_file}", status=130).output


def test_unknown_command_suggests_a_name(run_cli):
    assert "Did you mean 'smooth'" in run_cli("smoth", status=2).output


def test_help_lists_untruncated_command_summaries(run_cli):
    commands = " ".join(run_cli("--help").output.partition("Commands:")[2].split())
    assert "and report it with its uncertainty. predict" in commands
    assert "..." not in commands


def run_with_redirection(arguments, redirection):
    command = ["sh", "-c", f'exec "$0" -m polylsq {arguments} {redirection}', sys.executable]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell and /dev/full")
class TestUnusableStandardStreams:
    @pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
    def test_standard_error_does_not_affect_the_table(self, data_file, run_cli, redirection):
        arguments = f"smooth {data_file} --window 9"
        result = run_with_redirection(arguments, redirection)
        assert (result.returncode, result.stdout) == (0, run_cli(arguments).stdout)

    def test_closed_standard_output_is_discarded(self, data_file):
        result = run_with_redirection(f"fit {data_file} -d 2 --save fit.polylsq", ">&-")
        assert (result.returncode, result.stderr) == (0, "")
        assert pls.load("fit.polylsq").degree == 2

    def test_closed_standard_input_is_empty(self):
        result = run_with_redirection("fit -", "<&-")
        assert result.returncode == 1
        assert result.stderr == "polylsq: error: standard input is empty\n"

    def test_full_standard_output_is_reported_once(self, data_file):
        result = run_with_redirection(f"fit {data_file} -d 2", ">/dev/full")
        assert result.returncode == 1
        (message,) = result.stderr.splitlines()
        assert message.startswith("polylsq: error: cannot write standard output")


PRINT_SHADOWED_NAMES = """
import importlib, pkgutil, sys, types, _polylsq_command
sys.meta_path.insert(0, _polylsq_command._LazyImportLoader)
import polars.functions
for module in pkgutil.walk_packages(polars.functions.__path__, "polars.functions."):
    importlib.import_module(module.name)
for name in polars.functions.__all__:
    if isinstance(getattr(polars.functions, name), types.ModuleType):
        print(name)
"""


def test_submodules_do_not_shadow_polars_functions():
    assert subprocess.check_output([sys.executable, "-c", PRINT_SHADOWED_NAMES], text=True) == ""
