"""Runs Python code in a new interpreter."""

import os
import subprocess
import sys


def run_python(code, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
