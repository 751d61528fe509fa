"""`polylsq track` on files, saved and resumed, and on a pipe that stays open. Synthetic data."""

import contextlib
import gzip
import io
import os
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
from flight_data import FLIGHT_TABLE, T, Z
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls
from polylsq.cli import pipe

OPTIONS = [
    "-x t -y east",
    "-x t -y east -y north -d 1 --sigma 1 --process-noise 0.1 --gate 0.999 --ahead 2",
    "-x t -y east --sigma-column s --half-life 5 --bound 0.2 --gate 0.99",
    "-x t -y east --weights s --fractions 1,1,0.5 --x-range 5,90",
    "-x t -y east --weights 1/x --x-range 5,90 --window 12",
    "-x date -y east --span 15s --unit min --sigma 1 --gate 0.999",
    "-x ms --epoch ms -y east --half-life 5s --ahead 500ms",
    "--step 0.1 -y east --half-life 0.7 --missing-values 3",
    "--step 10ms -y east --span 120ms",
]


def parse_csv(text):
    return pl.read_csv(io.StringIO(text), infer_schema_length=None)


def assert_frames_close(actual, expected):
    assert actual.columns == expected.columns
    for name in actual.columns:
        if expected[name].dtype.is_float():
            assert_allclose(actual[name].cast(float), expected[name], 1e-9, 1e-9, err_msg=name)
        else:
            assert actual[name].to_list() == expected[name].to_list()


@pytest.fixture
def track_file(run_cli):
    FLIGHT_TABLE.write_csv("all.csv")
    return lambda options: parse_csv(run_cli(f"track all.csv {options}").stdout)


def test_output_equals_python_track(track_file):
    rows = track_file(OPTIONS[1])
    track = pls.track(T, Z, 1, sigma=1, process_noise=0.1, gate=0.999, ahead=2)
    assert rows.select(FLIGHT_TABLE.columns).equals(pl.read_csv("all.csv"))
    assert_array_equal(rows.select("^north_state.$"), track.state[:, 1])
    assert_array_equal(rows.select("^east_stderr.$"), track.stderr[:, 0])
    assert rows["status"].to_list() == list(track.status)


@pytest.mark.parametrize(
    "options", [*OPTIONS, "-x t -y east --by key", "--step 1 -y east --by key"]
)
def test_pipe_output_matches_file_output(run_cli, track_file, options, monkeypatch):
    expected = track_file(options)
    monkeypatch.setattr(pipe, "_CHUNK_BYTES", 1000)
    result = run_cli(f"track - {options}", input=Path("all.csv").read_bytes())
    assert_frames_close(parse_csv(result.stdout), expected)


@pytest.mark.parametrize("options", OPTIONS)
def test_resumed_run_matches_single_run(run_cli, track_file, options):
    for name, part in {
        "a": FLIGHT_TABLE[:42],
        "b": FLIGHT_TABLE[42:94],
        "c": FLIGHT_TABLE[94:],
    }.items():
        part.write_csv(f"{name}.csv")
    parts = [
        run_cli(f"track a.csv {options} --save k.polylsq"),
        run_cli("track - --resume k.polylsq --save k.polylsq", input=Path("b.csv").read_bytes()),
        run_cli("track c.csv --resume k.polylsq"),
    ]
    text = parts[0].stdout + "".join(result.stdout.partition("\n")[2] for result in parts[1:])
    assert_frames_close(parse_csv(text), track_file(options))


def test_saved_tracker_is_shared_by_python_and_cli(run_cli):
    tracker = pls.Tracker(1, half_life=3, sigma=2)
    tracker.update(0, 1)
    tracker.save("k.polylsq")
    run_cli("track - --resume k.polylsq --save k.polylsq", input="t,z\n1,3\n3,4\n")
    (tracker := pls.load("k.polylsq")).update(4, 8)
    expected = pls.track([0, 1, 3, 4], [1, 3, 4, 8], 1, half_life=3, sigma=2)
    assert_array_equal([tracker.state, tracker.stderr], [expected.state[-1], expected.stderr[-1]])


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--resume k.polylsq -d 1", 2, "started with degree=2 (--degree 2)"),
        ("--resume k.polylsq --gate 0.9", 2, "started with no gate (--gate)"),
        ("--resume k.polylsq --sigma 3", 2, "cannot continue with sigma=3"),
        ("--resume k.polylsq --step 1", 2, "another even step (--step)"),
        ("--resume k.polylsq -x date", 1, "date"),
        ("--resume k.polylsq -y east -y north", 1, "but there are 2"),
        ("--resume k.polylsq --by key", 2, "one target"),
        ("--resume fit.polylsq", 1, "holds a fit"),
        ("--resume absent.polylsq --save absent.polylsq", 1, "is not a file"),
        ("-x t -y east --save fit.polylsq", 2, "will not replace it"),
        ("-x t -y east --save all.csv", 2, "needs another name"),
        (
            "--step 1 -y east --x-range 5,9 --save k.polylsq",
            2,
            "cannot be combined with an even step",
        ),
        ("-x t -y east --half-life 5s", 2, "needs dates"),
        ("-x t -y east --x-range 0,0.1", 1, "no row has a result"),
    ],
)
def test_error_leaves_files_unchanged(run_cli, track_file, options, status, message):
    track_file("-x t -y east --save k.polylsq")
    pls.fit(T, Z[:, 0], 1).save("fit.polylsq")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run_cli(f"track all.csv {options}", status).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_invalid_line_in_pipe_affects_only_its_row(run_cli):
    lines = "t,z\n0,0\n1,2\n2,4\nboom\n3,inf\n4,5,6\n\n# a comment\n1,9\n5,10\n"
    result = run_cli("track - -d 1 -x t -y z", 1, lines)
    rows = parse_csv(result.stdout)
    assert rows["status"][3:].to_list() == ["unreadable"] * 3 + ["late", "accepted"]
    assert rows["state1"][-1] == 2
    assert all(f"line {line}:" in result.stderr for line in (5, 6, 7))
    assert "line 5" in run_cli("track - -d 1 -x t -y z --missing raise", 1, lines).stderr


def test_compressed_pipe_is_read_in_full(run_cli):
    result = run_cli("track - -d 1", input=gzip.compress(b"t,z\n1,2\n0,0\n2,4\n"))
    assert parse_csv(result.stdout)["status"].to_list() == ["accepted", "starting", "accepted"]


def test_pipe_input_writes_table_and_plot(run_cli, track_file):
    expected = track_file(OPTIONS[1])
    run_cli(f"track - {OPTIONS[1]} -o out.parquet --plot out.svg", input=FLIGHT_TABLE.write_csv())
    assert pl.read_parquet("out.parquet")["east_state1"][2:].equals(expected["east_state1"][2:])
    assert "outlier" in Path("out.svg").read_text()


@contextlib.contextmanager
def start_track_process(options):
    """Yield the process and a function that writes to its stdin and returns the last reply."""
    arguments = [sys.executable, "-m", "polylsq", "track", "-", *options.split()]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(arguments, text=True, **pipes) as process:
        lines = queue.Queue()
        reader = threading.Thread(target=lambda: list(map(lines.put, process.stdout)))
        reader.start()

        def send_text(text, count=1):
            process.stdin.write(text)
            process.stdin.flush()
            return [lines.get(timeout=120).rstrip() for _ in range(count)][-1]

        try:
            yield process, send_text
        finally:
            process.kill()
            reader.join()


@pytest.mark.parametrize(
    ("header", "line"), [("t,z\n", "{},{}\r\n"), ("", "{} {}\n"), ("", '{{"t": {}, "z": {}}}\n')]
)
def test_each_line_is_output_before_next_is_read(header, line):
    with start_track_process("-d 1 --sigma 1") as (process, send_text):
        assert send_text(header + line.format(0, 1), 2) == "0,1,,,,,starting"
        assert send_text(line.format(1, 3.5) + line.format(2, 6)[:3]).startswith(
            "1,3.5,3.5,2.5,1.0"
        )
        assert send_text(line.format(2, 6)[3:]).startswith("2,6,6.0,2.5,")
        assert send_text(line.format(1, 0)) == "1,0,,,,,late"
        process.stdin.close()
        assert process.wait(60) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_tracker_without_incomplete_line(signal_number):
    with start_track_process("-d 1 --save k.polylsq") as (process, send_text):
        send_text("t,z\n0,1\n1,3\n2,5", 3)
        process.send_signal(signal_number)
        assert process.wait(60) == 128 + signal_number
        assert "Traceback" not in process.stderr.read()
    assert_array_equal(pls.load("k.polylsq").state, [3, 2])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot signal one thread")
def test_signal_on_another_thread_interrupts_read(monkeypatch):
    has_ended, timed_out = threading.Event(), threading.Event()

    def signal_this_thread(writer):
        has_ended.wait(0.2)
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        if not has_ended.wait(20):
            timed_out.set()
            writer.close()

    descriptors = os.pipe()
    with os.fdopen(descriptors[0]) as reader, os.fdopen(descriptors[1], "wb", 0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        writer.write(b"0,1\n")
        with pytest.raises(SystemExit), (input_pipe := pipe.Pipe()).handle_signals():
            chunks = input_pipe.read_chunks()
            assert next(chunks) == b"0,1\n"
            threading.Thread(target=signal_this_thread, args=[writer]).start()
            list(chunks)
        has_ended.set()
    assert not timed_out.is_set()


@pytest.mark.parametrize(("delay", "is_deferred"), [(0.001, True), (2, False)])
def test_immediately_repeated_signal_counts_once(delay, is_deferred, monkeypatch):
    monkeypatch.setattr(pipe, "time", SimpleNamespace(monotonic=iter([0, delay]).__next__))
    finished = False
    with pytest.raises(SystemExit), pipe.Pipe().handle_signals():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        finished = True
    assert finished == is_deferred


def test_tracker_is_saved_when_stdout_closes():
    command = [sys.executable, "-m", "polylsq", "track", "-", "-d", "1", "--save", "k.polylsq"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(b"t,z\n0,1\n1,3\n")
        assert [process.stdout.readline() for _ in range(3)][-1].startswith(b"1,3,")
        process.stdout.close()
        process.stdin.write(b"2,5\n")
        assert process.wait(60) == 1
        assert not process.stderr.read()
    assert_array_equal(pls.load("k.polylsq").state, [5, 2])
