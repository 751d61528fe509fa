"""The hook that adds the kernels to a wheel, without the minutes that compiling them takes."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]


def test_compiler_finds_the_sources_without_pythonpath(monkeypatch):
    """pip removes an editable installation's directory from the path of an isolated build."""
    interface = SimpleNamespace(BuildHookInterface=object)
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", interface)
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    hook, calls = runpy.run_path(ROOT / "hatch_build.py")["PrecompileHook"](), []
    hook.root = ROOT
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", lambda _, **options: calls.append(options))
        hook.initialize("standard", {"force_include": {}})
    hook.finalize("standard", {}, None)
    (options,) = calls
    options["env"].pop("PYTHONPATH", None)
    code = "import importlib.util; print(importlib.util.find_spec('polylsq').origin)"
    result = subprocess.run([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE, **options)
    assert Path(result.stdout.decode().strip()).samefile(ROOT / "src/polylsq/__init__.py")
