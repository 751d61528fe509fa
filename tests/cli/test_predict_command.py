"""The `polylsq predict` command: options, outputs and errors."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from saved_examples import TABLE, X, Y, write_csv

import polylsq as pls

ESTIMATE_FIELDS = ("value", "stderr", "low", "high", "extrapolated", "status")


def test_predictions_match_fit_command(run_cli):
    write_csv("rows.csv", x=X, y=Y, k=["a", "b"] * 6)
    flags = "--at 2,30 --band prediction --level 0.9"
    expected = json.loads(run_cli(f"fit rows.csv --by k -d 2 {flags} --json --save f").stdout)
    actual = json.loads(run_cli(f"predict f {flags} --json -o out.csv").stdout)
    assert actual == {"keys": expected["keys"]} | expected["predict"]
    assert pl.read_csv("out.csv")["value"].to_list() == np.ravel(actual["value"]).tolist()
    assert run_cli(f"predict f {flags}").stdout in run_cli(f"fit f {flags}").stdout


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--derivative 1 --band simultaneous", {"derivative": 1, "band": "simultaneous"}),
        ("--band prediction", {"band": "prediction", "weights": "w"}),
        ("--band prediction --at-weight 3", {"band": "prediction", "weights": 3}),
    ],
)
@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize("start", [0, 2**60])
def test_each_row_uses_band_of_its_group(run_cli, monkeypatch, flags, options, by, start):
    monkeypatch.setattr("polylsq._input.files.text.CHUNK_BYTES", 512)
    monkeypatch.setattr("polylsq._input.tables.COALESCED_BYTES", 2000)
    monkeypatch.setattr("polylsq._regression.solving._CHUNK_CELLS", 200)
    rng = np.random.default_rng(5)
    columns = {"k": np.arange(90) % 9, "x": start + np.arange(90), "y": rng.normal(size=90)}
    f = pls.fit("x", "y", 2, data=columns | {"w": rng.uniform(1, 2, 90)}, by=by, weights="w")
    f.save("f")
    k, x, w = rng.integers(9, size=70), start + rng.integers(-9, 99, 70), rng.uniform(1, 2, 70)
    write_csv("new.csv", w=w, x=x, k=k)
    run_cli(f"predict f new.csv {flags} -o out.parquet")
    actual = pl.read_parquet("out.parquet")
    assert actual.columns == ["w", "x", "k", *ESTIMATE_FIELDS]
    for i, row in enumerate(actual.select(ESTIMATE_FIELDS).rows()):
        row_options = options | ({"weights": w[i]} if options.get("weights") == "w" else {})
        expected = (f[k[i]] if by else f).predict(x[i], **row_options)
        assert row == tuple(getattr(expected, name) for name in ESTIMATE_FIELDS)


def test_rows_without_prediction_have_status(run_cli):
    run_cli(
        "fit - --by k -d 1 --missing-values -99 --save f",
        input="k,x,y\na,0,1\na,1,3\na,2,5\nb,0,0\n",
    )
    result = run_cli("predict f -", input="k,x\na,5\nb,1\nc,1\na,\na,-99\n")
    assert result.stdout.splitlines()[1:] == [
        "a,5,11.0,0.0,11.0,11.0,true,ok",
        "b,1,,,,,false,too few points",
        "c,1,,,,,false,no such group",
        "a,,,,,,false,missing",
        "a,-99,,,,,false,missing",
    ]


def test_dates_and_saved_moments(run_cli):
    pls.moments(np.array(["2024-01-01", "2024-01-02"], "M8[D]"), [1, 3], 1).save("m")
    result = run_cli("predict m -", input="when\n2024-01-04\n")
    assert result.stdout.splitlines()[1] == "2024-01-04,7.0,,,,true,no degrees of freedom"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("f", 2, "either --at"),
        ("f rows.csv --at 1", 2, "either --at"),
        ("f --at 1 -x x", 2, "need a file"),
        ("f rows.csv", 2, "choose one with -x"),
        ("f rows.csv -x x --json", 2, "--json goes with --at"),
        ("f rows.csv -x x -o rows.csv", 2, "being read"),
        ("f rows.csv -x x --by y", 2, "no groups"),
        ("f rows.csv -x x --band prediction", 2, "add --at-sigma"),
        ("f rows.csv -x x --sigma-column y", 2, "--band prediction"),
        ("f rows.csv -x y --band prediction --sigma-column x -o out.csv", 1, "line 2: sigma is 0"),
        ("batch rows.csv -x x", 1, "use --at"),
        ("rows.csv --at 1", 1, "not a saved file"),
        ("absent --at 1", 1, "absent"),
    ],
)
def test_invalid_arguments_fail_without_output(run_cli, arguments, status, message):
    write_csv("rows.csv", x=X, y=Y)
    pls.fit(X, Y, 1, sigma=1 + X).save("f")
    pls.fit(X, TABLE, 1).save("batch")
    result = run_cli(f"predict {arguments}", status=status)
    assert message in result.stderr
    assert (result.stdout, len(list(Path().iterdir()))) == ("", 3)
