"""The build hook that adds precompiled kernels to a wheel."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMPILER_PACKAGES = ("llvmlite", "numba", "numpy")


class PrecompileHook(BuildHookInterface):
    def dependencies(self):
        requirements = self.metadata.core.dependencies_complex
        return [text for text, parsed in requirements.items() if parsed.name in COMPILER_PACKAGES]

    def initialize(self, version, build_data):
        if version == "editable":  # its sources will change, so it compiles on first use
            return
        self.output_directory = tempfile.TemporaryDirectory()
        # The builder's own settings, such as POLYLSQ_CHECK_BOUNDS, must not affect the wheel.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("NUMBA_", "POLYLSQ_"))
        }
        # `-m` imports from the working directory. pip would remove the sources from PYTHONPATH
        # if they are also installed as editable.
        environment.pop("PYTHONSAFEPATH", None)
        subprocess.run(
            [sys.executable, "-m", "polylsq._kernels.jit.precompile", self.output_directory.name],
            cwd=Path(self.root, "src"),
            env=environment,
            check=True,
        )
        build_data["force_include"][self.output_directory.name] = "polylsq/_kernels/precompiled"
        build_data.update(infer_tag=True, pure_python=False)

    def finalize(self, version, build_data, artifact_path):
        if version != "editable":
            self.output_directory.cleanup()
