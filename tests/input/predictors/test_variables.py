"""Several variables and covariates along the rows, from every container."""

import datetime as dt

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
from input_rows import assert_columns, load_dataset, read_columns

import polylsq as pls
from polylsq._core.rows import concatenate_blocks, select_rows
from polylsq._core.validity import check_rows, check_time_range
from polylsq._input import frames, levels
from polylsq._regression.grouping import select_groups, select_series

A, B, TEMP, Y = np.random.default_rng(0).normal(size=(4, 6))
SITE = ["u", "v", "u", "w", "v", "w"]
COLUMNS = {"a": A, "b": B, "temp": TEMP, "site": SITE, "y": Y}
CONTAINERS = {
    "dict": dict,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "dask": lambda columns: dd.from_pandas(pd.DataFrame(columns), 3),
    "xarray": lambda columns: xr.Dataset({name: ("row", v) for name, v in columns.items()}),
    "chunked": lambda columns: CONTAINERS["xarray"](columns).chunk(2),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_names_select_columns(container):
    data = CONTAINERS[container](COLUMNS)
    dataset = load_dataset(["b", "a"], "y", data=data, covariates=["site", "temp"])
    assert dataset.metadata.variable_names == ["b", "a"]
    assert [(p.role, p.column_name) for p in dataset.metadata.predictors] == [
        ("variable", "a"),
        ("categorical", "site"),
        ("numeric", "temp"),
    ]
    assert_columns(dataset, **COLUMNS)


@pytest.mark.parametrize(
    "convert",
    [np.asarray, np.ndarray.tolist, list, np.ma.array, pd.DataFrame, da.from_array, xr.DataArray],
)
def test_matrix_columns_are_numbered_variables(convert):
    assert_columns(load_dataset(convert(np.column_stack([A, B])), Y), x0=A, x1=B, y=Y)


@pytest.mark.parametrize("container", ["dict", "pandas", "polars", "lazy", "arrow"])
def test_frame_columns_are_variables(container):
    convert = CONTAINERS[container]
    dataset = load_dataset(convert({"a": A, "b": B}), Y, covariates=convert({"site": SITE}))
    assert_columns(dataset, a=A, b=B, site=SITE)


def test_columns_are_not_copied():
    matrix = np.column_stack([A, B])
    (block,) = load_dataset(matrix, Y, covariates={"temp": TEMP}).blocks
    assert np.shares_memory(block.predictors[0].values, matrix)
    assert block.predictors[1].values is TEMP


def test_one_variable_is_x():
    expected = pls.fit(A, Y, 2).coef
    np.testing.assert_array_equal(pls.fit({"a": A}, Y, 2).coef, expected)
    np.testing.assert_array_equal(pls.fit(["a"], "y", 2, data=COLUMNS).coef, expected)


def test_x_shaped_like_y_and_lists_of_numbers_are_values():
    matrix = np.column_stack([A, B])
    assert not load_dataset(matrix, matrix).metadata.predictors
    frame = pd.DataFrame({0: [5.0, 6.0], 1: [7.0, 8.0], "y": [1.0, 2.0]})
    assert_columns(load_dataset([0, 1], "y", data=frame), x=[0, 1])


def test_y_is_inferred_from_the_remaining_column():
    dataset = load_dataset(["a", "b"], None, data=pl.DataFrame(COLUMNS), covariates="temp")
    assert_columns(dataset, y=Y)


def test_each_variable_has_its_own_axis():
    dates = np.arange(6).astype("M8[D]")
    (block,) = (dataset := load_dataset({"t": np.arange(6), "day": dates}, Y, epoch="s")).blocks
    assert dataset.metadata.x_axis.epoch == "s"
    assert dataset.metadata.predictors[0].axis[::3] == ("date", None)
    assert (block.tick, block.predictors[0].tick) == (1e9, 86400e9)


def test_missing_values_apply_to_numbers_only():
    variables = {"a": A, "b": np.arange(6.0), "day": np.arange(6).astype("M8[D]")}
    dataset = load_dataset(variables, Y, covariates={"site": SITE}, missing_values=0)
    assert_columns(dataset, b=[np.nan, 1, 2, 3, 4, 5], day=np.arange(6), site=SITE)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["b", None, "a"], ["b", "", "a"]),
        (["b", np.nan, "a"], ["b", "", "a"]),
        (np.array([b"b", b"a", b"a"]), ["b", "a", "a"]),
        (np.ma.array(["b", "c", "a"], mask=[0, 1, 0]), ["b", "", "a"]),
        (np.array([True, False, True]), ["True", "False", "True"]),
        ([None, False, True], ["", "False", "True"]),
        (pd.Series([True, None, False], dtype="boolean"), ["True", "", "False"]),
        (pd.Series(["b", None, "a"]), ["b", "", "a"]),
        (pd.Series(["b", None, "a"], dtype=pd.ArrowDtype(pa.string())), ["b", "", "a"]),
        (pd.Categorical([10, None, 2], [2, 7, 10]), ["10", "", "2"]),
        (pd.Categorical([1.5, None, 2.0]), ["1.5", "", "2"]),
        (pl.Series(["b", None, "a"], dtype=pl.Enum(["z", "a", "b"])), ["b", "", "a"]),
        (pl.Series(["b", None, "a"], dtype=pl.Categorical), ["b", "", "a"]),
        (pa.array([7, None, 3]).dictionary_encode(), ["7", "", "3"]),
        (pa.chunked_array([["b"], [None, "a"]]), ["b", "", "a"]),
    ],
)
def test_categorical_covariates(values, expected):
    dataset = load_dataset(A[:3], Y[:3], covariates={"c": values})
    assert_columns(dataset, c=expected)
    assert sorted(dataset.blocks[0].predictors[0].levels) == sorted(set(expected) - {""})


def test_levels_continue_across_slices(monkeypatch):
    monkeypatch.setattr(levels, "_SLICE_ROWS", 100)
    labels = [f"level {index // 2}" for index in range(600)]
    assert_columns(load_dataset(np.arange(600), np.ones(600), covariates={"c": labels}), c=labels)


def test_named_series_are_covariates():
    covariates = [pd.Series(TEMP, name="temp"), pl.Series("site", SITE)]
    assert_columns(load_dataset(A, Y, covariates=covariates), temp=TEMP, site=SITE)
    assert_columns(load_dataset(A, Y, covariates=covariates[0]), temp=TEMP)


def test_batch_covariates_are_along_the_rows_or_like_y():
    y, labels = np.stack([Y, -Y]), np.stack([SITE, SITE[::-1]])
    dataset = load_dataset({"a": A, "b": 2 * y}, y, axis=1, covariates={"temp": TEMP, "c": labels})
    assert_columns(dataset, y=y.T, b=2 * y.T, temp=TEMP, c=labels.T)
    series = dataset.with_blocks((select_series(dataset.blocks[0], 1),))
    assert_columns(series, y=-Y, b=-2 * Y, temp=TEMP, c=SITE[::-1])


def test_xarray_covariates_are_aligned_by_dimension():
    y = xr.DataArray(np.stack([Y, -Y]), {"t": A}, ("cell", "t"), name="y")
    dataset = load_dataset("t", y, covariates={"c": 3 * y.T, "temp": y.t.copy(data=TEMP)})
    assert_columns(dataset, c=3 * y.to_numpy().T, temp=TEMP)


def test_frame_of_several_y_in_slices(monkeypatch):
    monkeypatch.setattr(frames, "_SLICE_CELLS", 4)
    monkeypatch.setattr(frames, "_MIN_SLICE_ROWS", 1)
    dataset = load_dataset(["a", "b"], ["y", "temp"], data=pl.DataFrame(COLUMNS), covariates="site")
    assert len(list(dataset.blocks)) == 3
    assert_columns(dataset, b=B, site=SITE, y=np.column_stack([Y, TEMP]))


def test_groups_carry_predictors():
    dataset = load_dataset(["a", "b"], "y", data=COLUMNS, by="site")
    batch = dataset.batch._replace(keys=pl.DataFrame({"site": ["u", "v", "w"]}))
    rows, _ = select_groups(dataset.blocks[0], batch, np.array([1]))
    np.testing.assert_array_equal(rows.predictors[0].values, B[[1, 4]])


def test_dask_object_columns_are_typed_by_their_values():
    days = [None, None, *(dt.date(1970, 1, day) for day in range(2, 6))]
    frame = pd.DataFrame({"a": A, "day": days, "flag": [None, None, True, False, True, None]})
    with dask.config.set({"dataframe.convert-string": False}):
        data = dd.from_pandas(frame.assign(y=Y), 3)
        dataset = load_dataset(["a", "day"], "y", data=data, covariates="flag")
        columns = read_columns(dataset)
    assert dataset.metadata.predictors[0].axis.kind == "date"
    assert columns["flag"].tolist() == ["", "", "True", "False", "True", ""]
    np.testing.assert_array_equal(columns["day"] / 86400e9, [np.nan, np.nan, 1, 2, 3, 4])


def test_concatenation_uses_the_finest_tick():
    parts = [load_dataset({"a": A, "t": np.arange(6).astype(f"m8[{u}]")}, Y) for u in ("s", "ms")]
    block = concatenate_blocks(parts[0].with_blocks([part.blocks[0] for part in parts]))
    assert block.predictors[0].tick == 1e6
    assert block.predictors[0].values.tolist() == [*range(0, 6000, 1000), *range(6)]


def test_selected_predictors_are_kernel_arrays():
    dataset = load_dataset(A, Y, covariates={"n": np.arange(6, dtype=np.int16), "site": SITE})
    rows, _ = select_rows(dataset.blocks[0], slice(2, 4), dataset.metadata)
    assert [column.values.dtype for column in rows.predictors] == [np.float64, np.int64]
    assert rows.predictors[0].values.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("covariate", "missing", "message"),
    [
        ([1, 2, np.inf], "drop", "row 2: c is inf"),
        ([1, np.nan, 3], "raise", "row 1: c is missing"),
        (["u", None, "v"], "raise", "row 1: c is missing"),
    ],
)
def test_rejected_row_names_the_predictor(covariate, missing, message):
    dataset = load_dataset(A[:3], Y[:3], covariates={"c": covariate}, missing=missing)
    with pytest.raises(pls.DataError, match=message):
        check_rows(dataset.blocks[0], dataset.metadata)


def test_infinite_y_beside_a_missing_predictor_is_dropped():
    dataset = load_dataset([1, 2], [np.inf, -np.inf], covariates={"c": [None, "u"]})
    with pytest.raises(pls.DataError, match="row 1: y is -inf"):
        check_rows(dataset.blocks[0], dataset.metadata)


def test_time_range_of_a_further_variable_is_checked():
    dataset = load_dataset({"a": A[:2], "day": np.array([0, 2**40], "M8[D]")}, Y[:2])
    with pytest.raises(pls.DataError, match="row 1: day is a time of over 30 million years"):
        check_time_range(dataset.blocks[0], dataset.metadata)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (["a", "a"], {}, "'a' is used twice in x"),
        (["a", "y"], {}, "'y' is used in y and x"),
        ("a", {"covariates": "a"}, "'a' is used in x and covariates"),
        ("a", {"covariates": "site", "by": "site"}, "'site' is used in by and covariates"),
        ({"c": A}, {"covariates": {"c": B}}, "2 variables or covariates have the name 'c'"),
        (["a", "nope"], {}, "no column 'nope'"),
        (["a", "site"], {}, "the variable 'site' must be real numbers"),
        ({}, {}, "from 1 to 20 variables, not 0"),
        (np.ones((6, 21)), {}, "from 1 to 20 variables, not 21"),
        (np.ones((2, 6)), {}, "x has 2 rows but y has 6"),
        ([[1, 2]] * 5 + [[1]], {}, "rows of different lengths"),
        ({"a": A, "b": None}, {}, "the variable 'b' is None"),
        ({"a": A, "b": B[1:]}, {}, r"the variable 'b' has shape \(5,\)"),
        ("a", {"covariates": TEMP}, "not an unnamed ndarray"),
        ("a", {"covariates": {"c": np.arange(6).astype("M8[D]")}}, "covariate 'c' holds dates"),
        ("a", {"covariates": {"c": ["u", 1] * 3}}, "covariate 'c' mixes int and str"),
        ("a", {"covariates": {"c": pd.Series(B, range(1, 7))}}, "different pandas indexes"),
    ],
)
def test_invalid_inputs_raise(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load_dataset(x, "y", data=pd.DataFrame(COLUMNS), **options)


def test_covariate_name_needs_data():
    with pytest.raises(TypeError, match="the covariate 'temp' is the name 'temp', so give"):
        load_dataset(A, Y, covariates="temp")


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize(
    ("function", "options"),
    [(pls.smooth, {"window": 3}), (pls.track, {"window": 3}), (pls.approximate, {})],
)
def test_functions_of_one_x_reject_several_variables(function, options, is_file):
    pl.DataFrame(COLUMNS).write_csv("rows.csv")
    with pytest.raises(pls.DataError, match=r"one variable as x, but was given 2: \['a', 'b'\]"):
        function(["a", "b"], "y", degree=1, data="rows.csv" if is_file else COLUMNS, **options)


@pytest.mark.parametrize("convert", [pd.Index, np.array, tuple])
def test_names_in_other_sequences(convert):
    dataset = load_dataset(convert(["a", "b"]), "y", data=COLUMNS, covariates=convert(["site"]))
    assert_columns(dataset, a=A, b=B, site=SITE)


def test_names_without_data_suggest_it():
    with pytest.raises(pls.DataError, match="if it lists column names, give data"):
        load_dataset(["a", "b"], Y)


def test_bytes_that_are_not_utf8_are_escaped():
    dataset = load_dataset(A[:3], Y[:3], covariates={"c": [b"\xff", None, b"a"]})
    assert_columns(dataset, c=["\\xff", "", "a"])


def test_sparse_matrix_raises():
    with pytest.raises(TypeError, match="x is a sparse matrix"):
        load_dataset(scipy.sparse.eye_array(6), Y)
