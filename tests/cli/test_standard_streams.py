"""Standard streams: simulated Windows pipes, and escaping on a terminal."""

import errno
import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

import polylsq as pls
from polylsq.cli import app
from polylsq.cli.outputs import CommandOutputs
from polylsq.cli.pipe import Pipe
from polylsq.io import print_text


class WindowsPipeReader(io.BufferedReader):
    def seekable(self):
        return True

    def seek(self, *_):
        return 0


class ClosedWindowsPipe(io.BytesIO):
    def write(self, data):
        if data:
            raise OSError(errno.EINVAL, "Invalid argument")
        return 0


def open_windows_pipe(content):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, content)
    os.close(write_descriptor)
    return WindowsPipeReader(io.FileIO(read_descriptor))


def test_a_pipe_that_claims_to_be_seekable_loses_no_input(monkeypatch):
    with open_windows_pipe(b"0,1\n") as stream:
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=stream))
        pipe = Pipe()
        assert pipe.peek() == b"".join(pipe.read_chunks()) == b"0,1\n"


def test_einval_is_a_closed_pipe_and_the_tracker_is_saved(monkeypatch):
    pipe = open_windows_pipe(b"t,z\n0,1\n1,3\n2,5\n")
    with io.TextIOWrapper(pipe) as stdin, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(sys, "stdout", io.TextIOWrapper(ClosedWindowsPipe()))
        patch.setattr(sys, "stderr", errors := io.StringIO())
        with pytest.raises(BrokenPipeError):
            print_text("report")
        with pytest.raises(SystemExit):
            app(["track", "-", "--save", "tracker"])
    assert "error" not in errors.getvalue()
    assert isinstance(pls.load("tracker"), pls.Tracker)


@pytest.mark.parametrize(("is_terminal", "escape"), [(True, "\\x1b"), (False, "\x1b")])
def test_control_characters_are_escaped_only_on_a_terminal(monkeypatch, is_terminal, escape):
    stdout = SimpleNamespace(buffer=io.BytesIO(), isatty=lambda: is_terminal)
    monkeypatch.setattr(sys, "stdout", stdout)
    frame = pl.DataFrame({"a\x1b[2J": ["é\x1b[0m"]})
    CommandOutputs([], {}, None, False).write_rows(Path("-"), [frame])
    assert stdout.buffer.getvalue().decode() == f"a{escape}[2J\né{escape}[0m\n"
