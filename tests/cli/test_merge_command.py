"""`polylsq fit` merges saved files with each other and with new rows."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_meets_bounds
from saved_examples import X, Y, write_csv

import polylsq as pls


@pytest.fixture(autouse=True)
def daily_files(working_directory):
    for name, rows in (("mon", slice(6)), ("tue", slice(6, 12))):
        write_csv(f"{name}.csv", t=X[rows] + 1, v=Y[rows], s=1 + X[rows] % 3, k=["07", "8"] * 3)


def run_fit_json(run_cli, arguments, **options):
    return json.loads(run_cli(f"fit {arguments} --json", **options).stdout)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("offset", "degree"), [(0, 0), (0, 3), (2000, 8), (1e12, 2), (1e12, 14)])
def test_merge_is_accurate_for_any_split_and_order(run_cli, offset, degree, weighted):
    rng = np.random.default_rng([degree, weighted])
    x, y, w = offset + np.sort(rng.uniform(0, 50, 80)), rng.normal(size=80), rng.uniform(1, 9, 80)
    split_indices = np.sort([0, 1, 40, 40, 41, *rng.integers(0, 80, 4)])
    names = []
    for i, rows in enumerate(np.split(np.arange(80), split_indices)):
        names.append(f"{i}.polylsq")
        pls.moments(x[rows], y[rows], degree, weights=w[rows] if weighted else None).save(names[-1])
    run_cli(f"fit {' '.join(rng.permutation(names))} --save all.polylsq")
    while len(names) > 1:  # merge in a random tree order, saving and loading at every step
        first, second, *others = rng.permutation(names)
        (pls.load(first).moments() + pls.load(second).moments()).save(first)
        names = [first, *others]
    for f in (pls.load("all.polylsq"), pls.load(names[0]).fit()):
        assert_meets_bounds(f, x, y, degree, from_moments=True, weights=w if weighted else None)


@pytest.mark.parametrize(
    "flags",
    [
        "-d 2",
        "--max-degree 3",
        "-d 1 --by k",
        "-d 1 --sigma 0.5 --origin 3 --unit 2",
        "-d 1 --sigma-column s",
        "--powers 0,2 --weights s",
        "-d 1 --weights 1/x^2 --x-range 2,10",
        "-d 1 --missing-values 8,ERR",
        "-d 1 --epoch ms --unit min --x-range 2,10",
    ],
)
def test_incremental_fit_equals_full_fit(run_cli, flags):
    expected = run_fit_json(run_cli, f"mon.csv tue.csv -x t -y v {flags} --no-diagnose")
    run_cli(f"fit mon.csv -x t -y v {flags} --save first")
    run_cli(f"fit tue.csv -x t -y v {flags} --save second")
    for inputs in (
        "second first",
        f"first tue.csv -x t -y v {flags}",
        "tue.csv first --save first",
    ):
        actual = run_fit_json(run_cli, inputs)
        assert actual.keys() == expected.keys()
        for name in expected.keys() - {"stderr", "cov", "pvalues", "ssr", "sigma", "r2"}:
            assert actual[name] == expected[name], name
        np.testing.assert_allclose(actual["stderr"], expected["stderr"], rtol=1e-13)
    assert run_fit_json(run_cli, "first") == actual


def test_missing_codes_and_date_origin_are_inherited(run_cli):
    run_cli(
        "fit - -d 1 --unit day --missing-values ERR,-99 --save f",
        input="2024-01-03 5\n2024-01-04 7\n",
    )
    earlier = "2024-01-01 1\n2024-01-02 3\n2024-01-05 ERR\n2024-01-06 -99\n"
    actual = run_fit_json(run_cli, "f -", input=earlier)
    assert (actual["coef"], actual["origin"], actual["n_dropped"]) == ([1, 2], "2024-01-01", 2)


def test_a_lower_degree_keeps_the_higher_moments(run_cli):
    run_cli("fit mon.csv -x t -y v -d 3 --save f")
    run_cli("fit f tue.csv -d 1 --save f")
    assert run_fit_json(run_cli, "f")["coef"] == pls.fit(X + 1, Y, 1).coef.tolist()
    assert run_fit_json(run_cli, "f -d 3")["coef"] == pls.fit(X + 1, Y, 3).coef.tolist()
    total = pls.load("f").moments() + pls.moments([20], [3], 1)
    assert_meets_bounds(total.fit(), np.r_[X + 1, 20], np.r_[Y, 3], 1, from_moments=True)


def test_duplicate_rows_are_never_counted_twice(run_cli):
    run_cli("fit mon.csv ./mon.csv -x t -y v -d 1 --save mon")
    shutil.copy("mon", "copy")
    assert run_fit_json(run_cli, "mon ./mon")["n"] == run_fit_json(run_cli, "mon copy")["n"] == 6
    assert "count once" in run_cli("fit mon copy").stderr
    run_cli("fit mon tue.csv --save total")
    run_cli("fit mon.csv tue.csv -x t -y v -d 2 --save both")
    pls.fit("t", "v", 1, data="mon.csv").save("python")
    for inputs in (
        "total copy",
        "total tue.csv",
        "both mon.csv",
        "both mon -d 1",
        "python mon.csv",
    ):
        assert "count twice" in run_cli(f"fit {inputs}", status=1).stderr
    with pytest.raises(pls.DataError, match="count twice"):
        pls.load("total").moments() + pls.load("copy").moments()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("f tue.csv -d 3", 1, "f: these moments go up to degree 2"),
        ("f tue.csv -y s", 1, "-y contradicts f, which was summed with 'v'"),
        ("f -y s", 1, "-y contradicts f"),
        ("f --by k", 1, "--by contradicts f"),
        ("f tue.csv --by k", 1, "cannot add grouped moments"),
        ("f tue.csv --sigma 2", 1, "sigma=2.0 contradicts f"),
        ("f --weights 1/x", 1, "contradicts f"),
        ("f tue.csv --x-range 0,3", 1, "--x-range contradicts f"),
        ("f tue.csv --epoch s", 1, "cannot combine numbers with dates"),
        ("f --epoch s", 1, "--epoch contradicts f"),
        ("f tue.csv --missing-values 3", 1, "may have counted as data"),
        ("f line", 1, "f and line differ in degree"),
        ("f other", 1, "y is 'v' in f but 's' in other"),
        ("f --plot out.png", 2, "holds no rows"),
        ("f --header 1", 2, "do not apply"),
        ("f tue.csv --save tue.csv", 2, "being read"),
        ("f t*.csv -o tue.csv", 2, "being read"),
        ("--save mon.csv tue.csv", 2, "not a saved file, so a save will not replace it"),
        ("f --save -", 2, "name of a file"),
        ("f -o out.csv --save out.csv", 2, "written by -o"),
    ],
)
def test_error_leaves_files_unchanged(run_cli, arguments, status, message):
    run_cli("fit mon.csv -x t -y v -d 2 --save f")
    run_cli("fit tue.csv -x t -y v -d 1 --save line")
    run_cli("fit tue.csv -x t -y s -d 2 --save other")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run_cli(f"fit {arguments}", status=status).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_renamed_column_requires_explicit_y(run_cli):
    run_cli("fit - -d 1 --save f", input="t,v\n0,1\n1,3\n")
    assert "replacement with -y" in run_cli("fit f -", input="t,level\n2,5\n", status=1).stderr
    result = run_cli("fit f - -y level --residuals -", input="t,level\n2,5\n")
    assert "'level' in standard input continues 'v' in f" in result.stderr
    assert result.stdout.splitlines() == ["t,level,fitted,residual", "2,5,5.0,0.0"]


def test_float_keys_with_text_input_raise(run_cli):
    pls.fit("t", "v", 0, data={"t": X, "v": Y, "k": X // 6 + 0.5}, by="k").save("f")
    assert "might not match" in run_cli("fit f -", input="t,v,k\n1,2,0.50\n", status=1).stderr


BLOCKING_WRITE_SCRIPT = """
import pathlib, time, polylsq.cli, polylsq._output.tables
def stall(blocks, path, kind):
    path.write_text("half")
    pathlib.Path("ready").touch()
    time.sleep(60)
polylsq._output.tables.write_table = stall
polylsq.cli.main()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_partial_output(run_cli, signal_number):
    run_cli("fit mon.csv -x t -y v -d 1 --save f")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    arguments = [
        sys.executable,
        "-c",
        BLOCKING_WRITE_SCRIPT,
        "fit",
        "f",
        "tue.csv",
        "--save",
        "f",
        "-o",
        "a.csv",
    ]
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("ready").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate()[1]
    Path("ready").unlink()
    assert process.returncode == 128 + signal_number
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
