"""Further variables and covariates from table files, as blocks of a `Dataset`."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import polylsq as pls
from polylsq._api.deduplication import TableInputs
from polylsq._core.dataset import Predictor
from polylsq._core.options import DataOptions
from polylsq._input.files import open_table
from polylsq._input.files.block_cache import BlockCache
from polylsq._input.tables import build_file_dataset


def write_covariate(cells, name="table.csv"):
    rows = "".join(f"{index},{index * 7 % 11}.5,{cell}\n" for index, cell in enumerate(cells))
    Path(name).write_text(f"t,y,c\n{rows}")
    return name


def build(data, x="t", y="y", covariates=("c",), **options):
    return build_file_dataset(x, y, DataOptions(data, covariates=covariates, **options))


def read_predictor(dataset, index=0):
    """Return a predictor's values as a list, with its levels decoded."""
    values = []
    for block in dataset.blocks:
        cells, _, levels = block.predictors[index]
        values += [(*levels, None)[i] for i in cells] if levels is not None else cells[:].tolist()
    return values


def get_roles(dataset):
    return [(predictor.name, predictor.role) for predictor in dataset.metadata.predictors]


def test_variables_precede_covariates_and_y_is_the_remaining_column():
    Path("a.csv").write_text("site,a,y,b,temp,w\nN,1,5,2,20.5,1\nS,2,6,4,,3\n")
    dataset = build("a.csv", ["a", 4], None, ["site", "5"], weights="w")
    assert get_roles(dataset) == [("b", "variable"), ("site", "categorical"), ("temp", "numeric")]
    (block,) = dataset.blocks
    assert (block.x.tolist(), block.y.tolist(), block.w.tolist()) == ([1, 2], [5, 6], [1, 3])
    assert read_predictor(dataset, 0) == [2, 4]
    assert read_predictor(dataset, 1) == ["N", "S"]
    np.testing.assert_array_equal(read_predictor(dataset, 2), [20.5, np.nan])


@pytest.mark.parametrize("variable", ["day+time", "yr+mo+dom+hr"])
def test_further_variable_can_join_dates(variable):
    Path("a.csv").write_text(
        "depth,day,time,yr,mo,dom,hr,y,c\n"
        "1,31/01/2024,06:00,2024,1,31,6,1,N\n2,01/02/2024,07:00,2024,2,1,7,2,S\n"
    )
    dataset = build("a.csv", ["depth", variable])
    assert dataset.metadata.predictors[0].axis.kind == "date"
    ticks, tick, _ = next(iter(dataset.blocks)).predictors[0]
    expected = np.array(["2024-01-31T06", "2024-02-01T07"], "M8[ns]").view(np.int64)
    assert (ticks[:] * int(tick)).tolist() == expected.tolist()
    assert read_predictor(dataset, 1) == ["N", "S"]


def test_conventions_of_predictors_are_recorded():
    Path("a.csv").write_text("t;day;y;c\n1;31/01/2024;1;2,5\n2;01/02/2024;2;3,5\n")
    dataset = build("a.csv", ["t", "day"])
    assert read_predictor(dataset, 1) == [2.5, 3.5]
    options = dict(dataset.get_final_metadata().file_options.options)
    assert options == {"decimal": ",", "date_order": "dmy"}


def test_date_order_applies_to_a_further_variable():
    Path("a.csv").write_text("t,day,y\n1,01/02/2024,1\n2,03/04/2024,2\n")
    dataset = build("a.csv", ["t", "day"], covariates=None, read_options={"date_order": "mdy"})
    ticks, tick, _ = next(iter(dataset.blocks)).predictors[0]
    assert np.datetime64(int(ticks[0]) * int(tick), "ns") == np.datetime64("2024-01-02")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["TRUE", "false", "True", ""], ["True", "False", "True", None]),
        (["low", "NA", "none", "Na", " low "], ["low", None, "none", "Na", "low"]),
        (["Gen\u00e8ve", "Gene\u0300ve", "Gen\u00e8ve\0"], ["Gen\u00e8ve"] * 3),
        (["-", "+", "-"], ["-", "+", "-"]),
        (["0184", "1200", "184"], ["0184", "1200", "184"]),
        (["A", "1", "B"], ["A", "1", "B"]),
        (["10 mg", "20 mg", "10 mg"], ["10 mg", "20 mg", "10 mg"]),
    ],
)
def test_text_cells_become_levels(cells, expected):
    assert read_predictor(build(write_covariate(cells))) == expected


def test_notes_state_how_levels_were_read():
    table = open_table(write_covariate(["West", "NA", "west"]))
    assert read_predictor(build(table)) == ["West", None, "west"]
    assert table.notes == [
        "Read 'NA' in 'c' as missing.",
        "Read 'West' and 'west' in 'c' as different levels.",
    ]


def test_missing_values_apply_to_levels():
    dataset = build(write_covariate(["N", "ERR", "-99", "S"]), missing_values=["ERR", -99])
    assert read_predictor(dataset) == ["N", None, None, "S"]


@pytest.mark.parametrize(
    "cells",
    [["N"] * 200 + ["A"], ["1200"] * 200 + ["0184"], [""] * 300 + ["N"]],
    ids=["level", "leading zero", "after empty cells"],
)
@pytest.mark.parametrize("by", [None, "y"])
def test_level_can_first_appear_in_a_later_block(small_chunks, cells, by):
    dataset = build(write_covariate(cells), y="t" if by else "y", by=by)
    assert read_predictor(dataset) == [cell or None for cell in cells]


def test_level_can_first_appear_in_a_later_file_or_partition():
    for site, cell in (("north", "A"), ("south", "1")):
        Path(f"data/site={site}").mkdir(parents=True)
        write_covariate([cell] * 3, f"data/site={site}/a.csv")
    dataset = build("data", covariates=["c", "site"])
    assert read_predictor(dataset, 0) == ["A"] * 3 + ["1"] * 3
    assert read_predictor(dataset, 1) == ["north"] * 3 + ["south"] * 3


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "ERR", "2.5"], "line 3: the covariate 'c' has the text 'ERR' among numbers"),
        (["1"] * 300 + ["B"], "line 302: the covariate 'c' has the text 'B' among numbers"),
        (["1.5"] * 300 + ["ERR"], "line 302: 'ERR' in 'c' is not a number"),
        (["OFF"] * 300 + ["20.5"], "line 302: .* has numbers such as '20.5'"),
        (["OFF"] * 300 + [*range(30)], "line 322: .* has numbers such as '20'"),
        ([f"{n}.5 °C" for n in range(30)], "line 22: .* has numbers such as '20.5 °C'"),
        (["", "NA"], "the covariate 'c' is missing in every row"),
        (["2024-01-01", "2024-01-02"], "the covariate 'c' holds dates"),
        (["20.5", "-9999", "21.5", "22"], "'c' is -9999 in 1 row"),
        (["20240131", "20240201", "20240202"], "look like dates"),
    ],
)
def test_ambiguous_covariate_is_rejected(small_chunks, cells, message):
    with pytest.raises(pls.DataError, match=message):
        read_predictor(build(write_covariate(cells)))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["20.5", "-9999", "21.5", "22"], "'c' is -9999 in 1 row"),
        (["23:30", "23:50", "00:10"], "steps back"),
        (["N", "S"], "cannot be a variable of x; give it in covariates"),
    ],
)
def test_further_variable_is_checked_like_x(cells, message):
    with pytest.raises(pls.DataError, match=message):
        read_predictor(build(write_covariate(cells), ["t", "c"], covariates=None))


def test_time_of_day_can_be_a_variable_beside_its_date():
    Path("a.csv").write_text("date,time,y\n2024-01-01,23:00,1\n2024-01-02,01:00,2\n")
    dataset = build("a.csv", ["date", "time"], covariates=None)
    ticks, tick, _ = next(iter(dataset.blocks)).predictors[0]
    assert (ticks[:] * tick / 3600e9).tolist() == [23, 1]


def test_subtotal_labelled_in_a_covariate_is_rejected():
    Path("a.csv").write_text("t,y,c\n1,2,N\n2,5,N\n3,7,Total\n4,1,S\n5,3,S\n")
    with pytest.raises(pls.DataError, match=r"line 4: .* is a row of totals"):
        read_predictor(build("a.csv"))


def test_level_named_average_is_not_a_row_of_means():
    rng = np.random.default_rng(0)
    cells = rng.choice(["poor", "average", "good"], 500).tolist()
    frame = pl.DataFrame({"t": range(500), "y": rng.integers(1, 9, 500), "c": cells})
    frame.write_csv("a.csv")
    assert read_predictor(build("a.csv")) == cells
    sections = [f"{t},1,N\n{t},3,S\n{t},2,Average\n" for t in range(9)]
    Path("a.csv").write_text(f"t,y,c\n{''.join(sections)}")
    with pytest.raises(pls.DataError, match=r"line 4: .* is a row of totals or means"):
        read_predictor(build("a.csv"))


def test_stored_types_decide_the_role():
    frame = pl.DataFrame(
        {"t": [1, 2, 3], "y": [1.0, 2.0, 4.0], "count": [1, None, 2], "flag": [True, None, False]}
        | {"code": [" 1", "NA", ""], "dose": pl.Series(["0.5", "1", "0.5"], dtype=pl.Categorical)}
    )
    frame.write_parquet("a.parquet")
    dataset = build("a.parquet", covariates=frame.columns[2:])
    assert [role for _, role in get_roles(dataset)] == ["numeric"] + ["categorical"] * 3
    assert read_predictor(dataset, 1) == ["True", None, "False"]
    assert read_predictor(dataset, 2) == ["1", "NA", None]
    assert read_predictor(dataset, 3) == ["0.5", "1", "0.5"]


def test_json_cells_decide_the_role():
    records = [{"t": t, "y": t, "temp": t + 0.5, "on": bool(t)} for t in range(2)]
    Path("a.json").write_text(json.dumps(records))
    dataset = build("a.json", covariates=["temp", "on"])
    assert read_predictor(dataset, 0) == [0.5, 1.5]
    assert read_predictor(dataset, 1) == ["False", "True"]


def test_fitted_role_overrides_the_cells():
    dataset = build(write_covariate(["1", "2.5"]), covariates=[Predictor("c", "categorical")])
    assert read_predictor(dataset) == ["1", "2.5"]
    with pytest.raises(pls.DataError, match="'N' in 'c' is not a number"):
        read_predictor(build(write_covariate("NS"), covariates=[Predictor("c", "numeric")]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": ["t", 1]}, "'t' is given twice in x"),
        ({"covariates": ["c", "C"]}, "'c' is given twice in covariates"),
        ({"covariates": ["y"]}, "in both y and covariates"),
        ({"by": "c"}, "in both by and covariates"),
        ({"x": []}, "x is an empty list"),
    ],
)
def test_repeated_column_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        build(write_covariate("NS"), **options)


def test_second_pass_reads_predictors_from_the_cache(monkeypatch):
    table = open_table(write_covariate("NSN"))
    table.block_cache = BlockCache()
    dataset = build(table)
    assert read_predictor(dataset) == list("NSN")
    monkeypatch.setattr(table, "read_blocks", None)
    assert read_predictor(dataset) == list("NSN")


@pytest.mark.parametrize(("first", "second"), [("NSN", "NSS"), ("123", "124")])
def test_row_digests_depend_on_predictors(first, second):
    def compute_row_digests(cells):
        inputs = TableInputs([write_covariate(cells)], {}, (), None, ())
        read_predictor(build(inputs.table))
        return {digest for digest in inputs.build_row_digests() if digest.startswith("rows:")}

    assert compute_row_digests(first) == compute_row_digests(first)
    assert compute_row_digests(first).isdisjoint(compute_row_digests(second))
