"""A saved total supplies its variables, covariates and periods to the files that are added."""

import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from several_inputs_examples import OPTIONS, ROWS, assert_same_fit

import polylsq as pls

FLAGS = "-x a -x b -y y --period 1.5 --harmonics 2 --covariate z --covariate site"
UPDATE = "fit total.polylsq new.csv --save total.polylsq"
OLD, NEW = ROWS.filter(pl.col("site") != "east"), ROWS.filter(pl.col("site") == "east")


def fit_rows(rows=ROWS, degree=2, **options):
    return pls.fit(["a", "b"], "y", degree, data=rows, **OPTIONS | options)


@pytest.fixture
def saved_total():
    """A total that lacks the first level, and a file with the rows of that level."""
    fit_rows(OLD).save("total.polylsq")
    NEW.write_csv("new.csv")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("-d 2", {}),
        ("-d 2,1 --by device", {"degree": (2, 1), "by": "device"}),
        ("--max-degree 3 --errors classical", {"degree": "auto", "max_degree": 3}),
    ],
)
def test_later_file_adds_the_reference_level(run_cli, flags, options):
    OLD.write_csv("old.csv")
    NEW.select(reversed(NEW.columns)).write_csv("new.csv")
    run_cli(f"fit old.csv {FLAGS} {flags} --save total.polylsq")
    run_cli(UPDATE)
    assert_same_fit(pls.load("total.polylsq"), fit_rows(errors="classical", **options))
    assert "count twice" in run_cli(UPDATE, 1).stderr


@pytest.mark.parametrize("flags", [FLAGS, "--covariate site --covariate Z", "--period 1.5"])
def test_options_that_agree_are_accepted(run_cli, saved_total, flags):
    run_cli(f"fit total.polylsq {flags}")
    run_cli(f"{UPDATE} {flags}")
    assert_same_fit(pls.load("total.polylsq"), fit_rows())


@pytest.mark.parametrize("files", ["total.polylsq", "total.polylsq new.csv"])
@pytest.mark.parametrize(
    "flags",
    [
        *("-x b -x a", "-x a", "-x a -x w", "--covariate z", "--covariate w --covariate site"),
        *("--period 2", "--period 1.5 --period 4", "--harmonics 1"),
    ],
)
def test_conflicting_option_is_named(saved_total, run_cli, files, flags):
    assert (
        f"{flags.split()[0]} contradicts total.polylsq" in run_cli(f"fit {files} {flags}", 1).stderr
    )


@pytest.mark.parametrize("options", [{"period": 2}, {"covariates": "z"}, {"x": ["a", "b"]}])
def test_input_that_the_total_lacks_raises(options):
    pls.fit("a", "y", 1, data=OLD).save("total.polylsq")
    NEW.write_csv("new.csv")
    with pytest.raises(pls.DataError, match=f"{min(options)} contradicts"):
        pls.fit(data=["total.polylsq", "new.csv"], **options)


def test_renamed_columns_continue_the_saved_ones(run_cli, saved_total):
    renamed = NEW.rename({"a": "A", "b": "c", "site": "station"})
    renamed[:30].write_csv("new.csv")
    assert "choose its replacement with -x" in run_cli(UPDATE, 1).stderr
    result = run_cli(f"{UPDATE} -x a -x c --covariate z --covariate station")
    assert "'station' in new.csv continues 'site'" in result.stderr
    renamed[30:50].write_csv("new.csv")
    run_cli(UPDATE)
    assert_same_fit(pls.update("total.polylsq", data=renamed[50:]), fit_rows())


def test_later_numeric_levels_stay_categorical(saved_total):
    new = NEW.with_columns(site=pl.lit("7"))
    new.write_csv("new.csv")
    assert_same_fit(pls.fit(data=["total.polylsq", "new.csv"]), fit_rows(pl.concat([OLD, new])))


def test_inputs_without_columns_must_be_named():
    pls.fit({"a": OLD["a"], "b": OLD["b"]}, OLD["y"], 1).save("total.polylsq")
    NEW.write_csv("new.csv")
    paths = ["total.polylsq", "new.csv"]
    with pytest.raises(ValueError, match=r"give the columns of \['a', 'b'\] with x"):
        pls.fit(y="y", data=paths)
    with pytest.raises(pls.DataError, match="x contradicts"):
        pls.fit(["b", "a"], "y", data=paths)
    assert_same_fit(pls.fit(["a", "b"], "y", data=paths), pls.fit(["a", "b"], "y", 1, data=ROWS))


def test_saved_files_with_other_terms_give_their_common_submodel():
    fit_rows(OLD, (3, 1)).save("old.polylsq")
    fit_rows(NEW[:50], 2).save("new.polylsq")
    NEW[50:].write_csv("new.csv")
    paths = ["old.polylsq", "new.csv", "new.polylsq"]
    with pytest.raises(pls.DataError, match="differ in degree"):
        pls.fit(data=paths)
    assert_same_fit(pls.fit(degree=(1, 1), data=paths), fit_rows(degree=(1, 1)))
    powers = [(2, 0), (1, 1)]
    assert_same_fit(pls.fit(powers=powers, data=paths), fit_rows(degree="auto", powers=powers))
    fit_rows(NEW, covariates="z").save("new.polylsq")
    with pytest.raises(pls.DataError, match=r"new\.polylsq does not match .* covariates"):
        pls.fit(data=paths)


def test_period_of_dates_is_inherited():
    days = pl.int_range(len(ROWS)).mul(3).cast(pl.Date)
    rows, options = ROWS.select("y", time=days), {"period": ["year", "week"], "harmonics": [2, 1]}
    pls.update("total.polylsq", "time", "y", 1, data=rows[100:], **options)
    pls.update("total.polylsq", data=rows[50:100])
    rows[:50].write_csv("new.csv")
    actual = pls.update("total.polylsq", data="new.csv", period=["365.25 days", "7 days"])
    assert_same_fit(actual, pls.fit("time", "y", 1, data=rows, **options))


def test_update_refuses_arrays_with_other_inputs(saved_total):
    with pytest.raises(pls.DataError, match=r"the new data does not match .* covariates"):
        pls.update("total.polylsq", {"a": NEW["a"], "b": NEW["b"]}, NEW["y"])


@pytest.mark.parametrize("code", ["west", 100])
def test_missing_code_among_saved_covariates_raises(code):
    fit_rows(OLD.with_columns(pl.col("z") + 100)).save("total.polylsq")
    NEW.write_csv("new.csv")
    with pytest.raises(pls.DataError, match=f"without the missing code {code}"):
        pls.fit(data=["total.polylsq", "new.csv"], missing_values=[code])


@pytest.mark.parametrize("cut_length", [0, 1, 3])
def test_grown_log_counts_each_row_once(run_cli, cut_length):
    """Cutting the last line shortens its y, so that the update subtracts that row."""
    Path("new.csv").write_text(OLD.write_csv()[: -cut_length or None])
    run_cli(f"fit new.csv {FLAGS} -d 2 --by device --save total.polylsq")
    pl.concat([OLD, NEW]).write_csv("new.csv")
    run_cli(UPDATE)
    assert_same_fit(pls.load("total.polylsq"), fit_rows(by="device"))


def test_log_is_recognised_by_its_sums(saved_total):
    pl.concat([OLD, NEW]).write_csv("new.csv")
    assert_same_fit(pls.update("total.polylsq", data="new.csv"), fit_rows())


@pytest.mark.parametrize("last_column", ["site", "z", "b"])
def test_incomplete_input_in_a_log_raises(run_cli, last_column):
    rows = pl.concat([OLD, NEW]).select(pl.exclude(last_column), last_column)
    Path("new.csv").write_text(rows[: len(OLD)].write_csv()[:-3])
    run_cli(f"fit new.csv {FLAGS} -d 2 --save total.polylsq")
    rows.write_csv("new.csv")
    assert "was incomplete" in run_cli(UPDATE, 1).stderr


def test_row_saved_without_its_level_is_completed(run_cli):
    rows = pl.concat([OLD, NEW]).select(pl.exclude("site"), "site")
    text = rows[: len(OLD) + 1].write_csv()
    Path("new.csv").write_text(text.removesuffix("east\n"))
    run_cli(f"fit new.csv {FLAGS} -d 2 --save total.polylsq")
    rows.write_csv("new.csv")
    run_cli(UPDATE)
    assert_same_fit(total := pls.load("total.polylsq"), fit_rows())
    assert total.n_dropped == 0


def test_other_pairing_of_y_is_not_taken_for_the_saved_rows(saved_total):
    OLD.with_columns(pl.col("y").reverse()).write_csv("new.csv")
    assert pls.update("total.polylsq", data="new.csv").n == 2 * len(OLD)


def test_predict_reads_the_saved_inputs(run_cli, saved_total):
    run_cli(UPDATE)
    predicted = pl.read_csv(io.StringIO(run_cli("predict total.polylsq new.csv").stdout))
    assert_allclose(predicted["value"], fit_rows()(NEW), rtol=1e-14)
    assert_array_equal(predicted["status"], np.full(len(NEW), "ok"))
