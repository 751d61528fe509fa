"""Runs the examples in the README and the manual. As a script, it rewrites their output.

A `pycon` block is a Python session. A `console` block has shell commands after "$ ", each followed
by its output; one that shows none must only succeed. Each page runs in a temporary directory.
A block that reads one of `REFERENCE_FILES` (outside the repository) runs only if it exists.
"""

import contextlib
import doctest
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE_FILES = [ROOT.resolve().parent / "shared" / "data" / "real" / "GLB.Ts+dSST.csv"]
CODE_BLOCK_PATTERN = re.compile(r"^```(pycon|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_python_session(block, namespace):
    transcript = ""
    for example in doctest.DocTestParser().get_examples(block):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(example.source, "<docs>", "single"), namespace)
        first, *rest = example.source.splitlines()
        transcript += "".join(
            [f">>> {first}\n", *(f"... {line}\n" for line in rest), output.getvalue()]
        )
    return transcript


def run_shell_session(block):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    transcript = ""
    for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        result = subprocess.run(
            command, shell=True, capture_output=True, text=True, env=os.environ | {"PATH": path}
        )
        assert result.returncode == 0, f"{command}\n{result.stderr}"
        transcript += f"$ {command}\n{result.stdout if expected else ''}"
    return transcript


def list_missing_files(text):
    return [path.name for path in REFERENCE_FILES if path.name in text and not path.exists()]


def regenerate_page(page):
    """Return the text of the page with each example's output regenerated."""
    namespace = {}

    def run_block(match):
        kind, block = match.groups()
        if list_missing_files(block):
            return match.group()
        # Unlike doctest, allow blank lines in the output.
        source = "".join(re.findall(r"^(?:>>>|\.\.\.) .*\n", block, re.MULTILINE))
        transcript = (
            run_python_session(source, namespace) if kind == "pycon" else run_shell_session(block)
        )
        return f"```{kind}\n{transcript}```"

    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        demo_data = subprocess.check_output(
            [sys.executable, ROOT / "examples" / "noisy_parabola.py"]
        )
        Path("data.txt").write_bytes(demo_data)
        for path in filter(Path.exists, REFERENCE_FILES):
            shutil.copyfile(path, path.name)
        return CODE_BLOCK_PATTERN.sub(run_block, page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_match_documented_output(page):
    assert regenerate_page(page) == page.read_text()
    if missing_files := list_missing_files(page.read_text()):
        pytest.skip(f"no reference data: the examples that read {missing_files} did not run")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


if __name__ == "__main__":
    for page in map(Path.resolve, map(Path, sys.argv[1:] or PAGES)):
        page.write_text(regenerate_page(page))
