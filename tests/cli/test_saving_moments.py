"""The moments of too few rows for a fit can be saved, and merged later."""

import json
from pathlib import Path

import pytest

import polylsq as pls

ROWS = ["a,0,1\n", "a,1,3\n", "a,2,4\n", "a,3,8\n", "a,4,9\n", "a,5,ERR\n"]


@pytest.mark.parametrize("flags", ["-d 2", "", "-d 1 --by k"])
def test_single_row_parts_merge_to_the_full_fit(flags, run_cli):
    flags += " --missing-values ERR"
    for index, rows in enumerate([*ROWS[:4], "".join(ROWS[4:])]):
        Path(f"{index}.csv").write_text(f"k,x,y\n{rows}")
        assert "Saved the moments" in run_cli(f"fit {index}.csv {flags} --save {index}").stderr
    expected = json.loads(run_cli(f"fit *.csv {flags} --json").stdout)
    run_cli("fit 0 1.csv --save 0")
    assert "already holds" in run_cli("fit 0 1.csv", status=1).stderr
    merged = json.loads(run_cli("fit 0 2 3 4 --json").stdout)
    assert [merged[k] for k in ("coef", "n_dropped")] == [
        expected[k] for k in ("coef", "n_dropped")
    ]


@pytest.mark.parametrize(
    ("rows", "flags"),
    [("1,2", "--json"), ("1,2", "--at 1"), ("1,NA", ""), ("1,2\n2,3\n3,4\n4,oops", "")],
)
def test_other_errors_save_nothing(rows, flags, run_cli):
    run_cli(f"fit - -x x -y y -d 1 --save f {flags}", input=f"x,y\n{rows}\n", status=1)
    assert not list(Path().iterdir())


def test_moments_never_replace_another_fit(run_cli):
    pls.fit([0, 1], [1, 2], 1).save("f")
    assert "left as it was" in run_cli("fit - -d 1 --save f", input="1,2\n", status=1).stderr
    assert pls.load("f").n == 2


def test_predict_accepts_x_values_without_header(run_cli):
    run_cli("fit - -d 1 --save f", input="t,v\n0,1\n1,3\n")
    assert run_cli("predict f -", input="5\n").stdout.splitlines()[1].startswith("5,11.0,")
