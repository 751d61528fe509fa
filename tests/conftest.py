"""Fixtures shared by all test directories.

pytest puts this directory on the import path, so any test can import `oracle` or `synthetic`.
"""

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from polylsq.cli import app


@pytest.fixture(scope="session")
def reference_data():
    """The directory of reference data sets, which is outside the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("no reference data: there is no shared/data directory beside the checkout")
    return directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in an empty temporary directory, so that relative paths cannot collide."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli():
    """A function that runs the command line in this process and checks its exit status."""

    def run(arguments, status=0, input=None):
        result = CliRunner().invoke(app, shlex.split(arguments), input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
