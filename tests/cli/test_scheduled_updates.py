"""A saved total loses no rows, and counts none twice, when a scheduled job updates it."""

import gzip
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import polylsq as pls

COMMAND = [sys.executable, "-c", "import polylsq.cli; polylsq.cli.main()"]
UPDATE = "fit total log.csv --save total"
LOG = "k,x,y\na,0,1\na,1,3\nb,0,2\nb,1,7\na,2,4\nb,2,9\na,3,812.5\nb,3,15\n"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def write_batch(index):
    rows = "".join(f"{x},{x * x % 7}\n" for x in range(10 * index, 10 * index + 10))
    Path(f"{index}.csv").write_text(f"x,y\n{rows}")
    return f"{index}.csv"


def start_update(index):
    arguments = [*COMMAND, "fit", "total", write_batch(index), "--save", "total"]
    return subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def assert_total_equals_log(run_cli, flags=""):
    expected = json.loads(run_cli(f"fit log.csv -d 1 {flags} --json").stdout)
    actual = json.loads(run_cli("fit total --json").stdout)
    assert (actual["n"], actual["n_dropped"]) == (expected["n"], expected["n_dropped"])
    for name in ("coef", "stderr"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-13)


def test_eight_concurrent_updates_keep_every_row(run_cli):
    run_cli(f"fit {write_batch(0)} -d 1 --save total")
    processes = [start_update(index) for index in range(1, 9)]
    assert [process.wait() for process in processes] == [0] * 8
    assert pls.load("total").n == 90
    assert not list(Path().glob(".*"))


@posix_only
def test_a_kill_during_save_keeps_every_reported_row(run_cli):
    run_cli(f"fit {write_batch(0)} -d 1 --save total")
    for index in range(1, 6):
        for leftover in Path().glob(".*"):
            if leftover.suffix != ".lock":
                leftover.unlink()
        with start_update(index) as process:
            # Odd iterations kill during the write, which starts when the temporary file appears.
            while process.poll() is None and not any(
                index % 2 == 0 or path.suffix != ".lock" for path in Path().glob(".*")
            ):
                pass
            time.sleep(random.uniform(0, 0.005 if index % 2 else 0.5))
            process.kill()
        is_saved = pls.load("total").n == 10 * index + 10
        assert is_saved or (process.returncode != 0 and pls.load("total").n == 10 * index)
        run_cli(f"fit total {index}.csv --save total", status=int(is_saved))
    assert pls.load("total").n == 60


@pytest.mark.parametrize("flags", ["", "--by k"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("cut_after", ["b,2,9\n", "b,2,9", "a,3,", "a,3,8", "a,3,812."])
def test_a_grown_log_adds_only_new_rows(run_cli, cut_after, newline, flags):
    prefix = LOG[: LOG.index(cut_after) + len(cut_after)]
    Path("log.csv").write_text(prefix, newline=newline)
    run_cli(f"fit log.csv -d 1 {flags} --save total")
    for content in (LOG[:-2], LOG):
        Path("log.csv").write_text(content, newline=newline)
        run_cli(UPDATE)
        assert_total_equals_log(run_cli, flags)
    assert "count twice" in run_cli(UPDATE, status=1).stderr


@pytest.mark.parametrize(
    "encode", [lambda t: gzip.compress(t.encode()), lambda t: t.encode("utf-16")]
)
def test_a_compressed_or_utf16_log_grows(run_cli, encode):
    Path("log.csv").write_bytes(encode(LOG[:-2]))
    run_cli("fit log.csv -d 1 --save total")
    Path("log.csv").write_bytes(encode(LOG + "a,4,1\n"))
    run_cli(UPDATE)
    assert_total_equals_log(run_cli)


def test_a_grown_log_is_found_among_other_files(run_cli):
    Path("log.csv").write_text("x,y\n0,1\n1,2\n")
    run_cli(f"fit log.csv {write_batch(1)} -d 1 --save total")
    Path("log.csv").write_text("x,y\n0,1\n1,2\n2,4\n")
    run_cli(f"fit total {write_batch(2)} log.csv --save total")
    assert pls.load("total").n == 23


def test_incomplete_x_raises(run_cli):
    Path("log.csv").write_text("y,x\n1,100\n2,101\n4,1")
    run_cli("fit log.csv -d 1 --save total")
    before = Path("total").read_bytes()
    Path("log.csv").write_text("y,x\n1,100\n2,101\n4,102\n")
    assert "incomplete" in run_cli(UPDATE, status=1).stderr
    assert Path("total").read_bytes() == before


def test_reading_options_are_inherited(run_cli):
    run_cli("fit - -d 1 --decimal , --separator ; --save total", input="x;y\n1;1.000\n2;2.000,0\n")
    for x in (3, 4):
        run_cli("fit total - --save total", input=f"x;y\n{x};{x}.000\n")
    np.save("more.npy", np.array([(5, 5000.0)], [("x", float), ("y", float)]))
    run_cli("fit total more.npy --save total")
    assert pls.load("total").coef.tolist() == [0, 1000]


def test_invalid_input_leaves_total_unchanged(run_cli):
    run_cli(f"fit {write_batch(0)} -d 1 --save total")
    before = Path("total").read_bytes()
    run_cli("fit total - --save total", input="x,y\n1,2\n2,3\n3,4\n4,oops\n5,6\n", status=1)
    assert Path("total").read_bytes() == before


@posix_only
def test_sighup_saves_the_tracker():
    with subprocess.Popen(
        [*COMMAND, "track", "-", "-d", "1", "--save", "tracker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        process.stdin.write(b"t,z\n0,1\n1,3\n2,5\n")
        process.stdin.flush()
        for _ in range(4):
            process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 128 + signal.SIGHUP
    assert pls.load("tracker").n == 3


@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize("summarize", [pls.fit, pls.moments])
def test_a_log_that_python_fitted_adds_only_its_new_rows(summarize, by, run_cli):
    Path("log.csv").write_text(LOG + "a,3.5,\n")
    summarize("x", "y", 1, data="log.csv", by=by).save("total")
    for new_rows in ("a,4,9\nb,4,17\n", "b,5,21\n"):
        Path("log.csv").write_text(Path("log.csv").read_text() + new_rows)
        run_cli(UPDATE)
        expected, actual = pls.fit("x", "y", 1, data="log.csv", by=by), pls.load("total")
        np.testing.assert_array_equal(actual.n, expected.n)
        np.testing.assert_allclose(actual.moments().fit().coef, expected.coef, rtol=1e-13)


def test_different_rows_with_equal_ranges_are_not_a_grown_log(run_cli):
    pls.fit([0, 1, 2], [1, 2, 5], 1).save("total")
    Path("log.csv").write_text("x,y\n0,1\n1,3\n2,5\n3,7\n")
    run_cli(UPDATE)
    assert pls.load("total").n == 7


ROWS = "x,y\n1,2\n2,4.1\n3,6\n4,8.2\n"


@pytest.mark.parametrize(
    ("before", "after", "flags"),
    [
        (f"# Monday\n{ROWS}", f"# Tuesday\n{ROWS}5,10\n", ""),
        (f"{ROWS}# end\n", f"{ROWS}5,10\n# end\n", ""),
        (ROWS, f"{ROWS}5,10\n".replace("\n", "\r\n"), ""),
        (ROWS, f"{ROWS}5,10\nTotal,30.3\n", "--last-line 6"),
    ],
)
def test_a_log_with_other_bytes_adds_only_its_new_rows(before, after, flags, run_cli):
    Path("log.csv").write_text(before)
    run_cli("fit log.csv -d 1 --save total")
    Path("log.csv").write_text(after, newline="")
    run_cli(f"{UPDATE} {flags}")
    assert_total_equals_log(run_cli, flags)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (ROWS, ROWS.replace("1,2\n", "") + "5,10\n", "count twice"),
        (ROWS, ROWS.replace("8.2", "8.1") + "5,10\n", "count twice"),
        (ROWS, ROWS.replace("\n", "\r\n"), "count twice"),
        (ROWS + "5,10\n6,12\n", ROWS, "count twice"),
        (ROWS, ROWS + "5,7999\n", "7999"),
        (ROWS, "x,y\n5,7999\n", "7999"),
        (
            "t,y\n22:00,0\n23:00,1\n23:30,2\n",
            "t,y\n22:00,0\n23:00,1\n23:30,2\n00:30,3\n",
            "midnight",
        ),
    ],
)
def test_an_update_is_checked_against_the_saved_rows(before, after, cause, run_cli):
    Path("log.csv").write_text(before)
    run_cli("fit log.csv -d 1 --save total")
    saved_bytes = Path("total").read_bytes()
    Path("log.csv").write_text(after, newline="")
    assert cause in " ".join(run_cli(UPDATE, status=1).stderr.split())
    assert Path("total").read_bytes() == saved_bytes


@pytest.mark.parametrize("row_count", [4, 3000])
@pytest.mark.parametrize("names", ["early.csv late.csv", "late.csv early.csv"])
def test_two_snapshots_of_one_log_raise(row_count, names, run_cli):
    lines = ["x,y\n", *(f"{x},{x * x % 7}\n" for x in range(row_count + 2))]
    Path("early.csv").write_text("".join(lines[:-2]))
    Path("late.csv").write_text("".join(lines))
    assert "late.csv starts with a copy of early.csv" in run_cli(f"fit {names}", status=1).stderr


def test_a_log_in_another_partition_is_not_a_grown_log(run_cli):
    for device, row_count in (("a", 3), ("b", 6)):
        Path(f"device={device}").mkdir()
        rows = "".join(f"{x},{x * x}\n" for x in range(row_count))
        Path(f"device={device}/log.csv").write_text(f"x,y\n{rows}")
    run_cli("fit device=a -x x -y y --by device -d 1 --save total")
    run_cli("fit total device=b --save total")
    assert list(pls.load("total").n) == [3, 6]


def test_an_unchanged_log_does_not_block_a_directory(run_cli):
    names = f"{write_batch(0)} {write_batch(1)}"
    run_cli(f"fit {names} -d 1 --save total")
    Path("1.csv").write_text(Path("1.csv").read_text() + "20,3\n")
    run_cli(f"fit total {names} --save total")
    assert pls.load("total").n == 21


def test_first_line_is_kept_for_the_same_log(run_cli):
    Path("log.csv").write_text(ROWS)
    run_cli("fit log.csv -d 1 --header 1 --first-line 3 --save total")
    for row in ("5,10\n", "6,12.5\n"):
        Path("log.csv").write_text(Path("log.csv").read_text() + row)
        run_cli(UPDATE)
        assert_total_equals_log(run_cli, "--header 1 --first-line 3")


def test_a_saved_header_line_is_not_applied_to_another_layout(run_cli):
    Path("first.csv").write_text(f"a title\n{ROWS}")
    run_cli("fit first.csv -d 1 --header 2 --save total")
    run_cli(f"fit total {write_batch(1)} --save total")
    assert pls.load("total").n == 14


@pytest.mark.parametrize("totals", ["comma integers", "integers comma"])
def test_the_decimal_mark_of_any_total_applies_to_new_rows(totals, run_cli):
    Path("a.csv").write_text("x;y\n0;2,5\n1;3,5\n")
    Path("b.csv").write_text("x,y\n2,4\n3,6\n")
    Path("c.csv").write_text("x\ty\n4\t3.000\n")
    run_cli("fit a.csv -d 0 --save comma")
    run_cli("fit b.csv -d 0 --save integers")
    run_cli(f"fit {totals} c.csv --save total")
    assert pls.load("total").coef[0] == pytest.approx(3016 / 5)


def test_last_line_with_truncated_exponent_raises(run_cli):
    Path("log.csv").write_text("x,y\n1,1e-10\n2,2.001e-10\n3,3e-10\n4,6.002")
    run_cli("fit log.csv -d 1 --save total")
    Path("log.csv").write_text(Path("log.csv").read_text() + "e-10\n6,7e-10\n")
    assert "incomplete" in run_cli(UPDATE, status=1).stderr


def test_two_totals_of_one_log_are_not_added(run_cli):
    for name, content in (("early", ROWS), ("late", f"{ROWS}5,10\n")):
        Path("log.csv").write_text(content)
        run_cli(f"fit log.csv -d 1 --save {name}")
    assert "count twice" in run_cli("fit early late", status=1).stderr


def test_a_merge_can_be_repeated_after_its_log_grew(run_cli):
    run_cli(f"fit {write_batch(1)} -d 1 --save base")
    for content, row_count in ((ROWS, 14), (f"{ROWS}5,10\n", 15)):
        Path("log.csv").write_text(content)
        run_cli("fit base log.csv --save total")
        assert pls.load("total").n == row_count
    Path("log.csv").write_text(ROWS)
    assert "rows would be lost" in run_cli("fit base log.csv --save total", status=2).stderr


def test_updating_a_total_that_does_not_exist_names_the_cause(run_cli):
    Path("log.csv").write_text(ROWS)
    assert "total does not exist yet" in run_cli(UPDATE, status=2).stderr
