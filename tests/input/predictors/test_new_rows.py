"""The rows and points that are given to an existing fit."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from input_rows import assert_columns, decode_column, load_dataset, read_columns

import polylsq as pls
from polylsq._input.points import as_model_points
from polylsq._input.reloading import reload_dataset

A, B, TEMP, Y = np.random.default_rng(0).normal(size=(4, 6))
SITE = ["1", "2", "1", "x", "2", "x"]
FRAME = pd.DataFrame({"a": A, "b": B, "temp": TEMP, "site": SITE, "y": Y}, range(10, 16))
FITTED = load_dataset(["a", "b"], "y", data=FRAME, covariates=["temp", "site"])
ROWS, COLUMNS = np.arange(4.0), np.arange(5.0) * 10
CUBE = np.random.default_rng(1).normal(size=(3, 4, 5))
FIELD = xr.DataArray(CUBE, {"band": [7, 8, 9], "row": ROWS, "column": COLUMNS}, name="y")


def reload_rows(fitted, *args, **options):
    return reload_dataset(fitted.metadata, fitted.batch, *args, **options)


def evaluate_rows(fitted, name, *args, **options):
    """Return the input `name` as a per-row result."""
    dataset, wrap_result = reload_rows(fitted, *args, **options)
    columns = read_columns(dataset)
    values = np.broadcast_to(columns[name].T, columns["y"].T.shape).T
    return wrap_result(values)


@pytest.mark.parametrize("y", [None, "y"])
@pytest.mark.parametrize("x", [None, "a", ["b", "a"], {"b": "b", "a": "a"}])
@pytest.mark.parametrize("data", [FRAME, dd.from_pandas(FRAME, 2)])
def test_predictors_default_to_their_columns(x, y, data):
    assert_columns(reload_rows(FITTED, x, y, data)[0], a=A, b=B, temp=TEMP, site=SITE)


@pytest.mark.parametrize("y", [None, Y])
@pytest.mark.parametrize(
    ("x", "covariates"),
    [
        (FRAME[FRAME.columns[::-1]], None),
        (dict(FRAME.items()), None),
        (FRAME.to_numpy()[:, :4], None),
        (np.column_stack([A, B]), {"site": SITE, "temp": TEMP}),
        ({"b": B, "a": A}, pl.from_pandas(FRAME)),
    ],
)
def test_inputs_as_values(x, y, covariates):
    dataset, _ = reload_rows(FITTED, x, y, covariates=covariates)
    assert_columns(dataset, a=A, b=B, temp=TEMP, site=SITE)


@pytest.mark.parametrize("is_file", [False, True])
def test_other_columns_pair_by_position_and_keep_their_roles(is_file):
    data = FRAME.rename(columns={"a": "a2", "site": "code"}).assign(code=[1, 2] * 3)
    data.to_csv("rows.csv", index=False)
    data = "rows.csv" if is_file else data
    dataset, _ = reload_rows(FITTED, ["a2", "b"], "y", data, covariates=["temp", "code"])
    assert_columns(dataset, a=A, b=B, temp=TEMP, site=["1", "2"] * 3)


def test_scalars_broadcast_and_results_keep_the_index():
    result = evaluate_rows(FITTED, "a", {"a": 3, "b": FRAME.b, "temp": 20, "site": "x"})
    pd.testing.assert_series_equal(result, pd.Series(3.0, FRAME.index, name="y"))


def test_batch_without_y():
    fitted = load_dataset(["a", "b"], ["y", "temp"], data=FRAME)
    result = evaluate_rows(fitted, "b", None, data=FRAME)
    pd.testing.assert_frame_equal(result, pd.DataFrame({"y": B, "temp": B}, FRAME.index))


@pytest.mark.parametrize("has_y", [False, True])
def test_results_have_the_shape_of_the_grid(has_y):
    variables, cube = {"row": ROWS[:, None], "column": COLUMNS}, CUBE.transpose(1, 2, 0)
    for y in (cube, cube[..., 0]):
        result = evaluate_rows(load_dataset(variables, y), "row", variables, y if has_y else None)
        np.testing.assert_array_equal(result, np.broadcast_to(ROWS, y.T.shape).T, strict=True)


def test_grid_wrapper_is_picklable():
    _, wrap_result = reload_rows(load_dataset(["row", "column"], FIELD), ["row", "column"], FIELD)
    restored = pickle.loads(pickle.dumps(wrap_result))
    xr.testing.assert_identical(restored(CUBE.reshape(3, 20).T), FIELD)


def test_grid_fit_accepts_scattered_rows():
    fitted = load_dataset({"a": ROWS[:, None], "b": COLUMNS}, CUBE[0])
    dataset, _ = reload_rows(fitted, FRAME, Y)
    assert dataset.metadata.grid_shape == ()
    assert_columns(dataset, a=A, b=B)


def test_xarray_results_keep_the_dimensions_of_y():
    data = FIELD.to_dataset()
    fitted = load_dataset(["column", "row"], "y", data=data)
    xr.testing.assert_identical(evaluate_rows(fitted, "y", ["row", "column"], FIELD.T), FIELD.T)
    expected = FIELD.row.broadcast_like(FIELD).rename("y")
    xr.testing.assert_identical(evaluate_rows(fitted, "row", None, data=data), expected)
    xr.testing.assert_identical(
        evaluate_rows(fitted, "row", FIELD).transpose(*FIELD.dims), expected
    )


def test_dask_grid_results_are_lazy():
    field = FIELD.chunk(row=3, column=2, band=2)
    fitted = load_dataset(["row", "column"], "y", data=field.to_dataset())
    for y, expected in (("y", FIELD), (None, 0 * FIELD)):
        dataset, wrap_result = reload_rows(fitted, None, y, field.to_dataset())
        result = wrap_result(dataset.map_rows(dict.fromkeys((0, 1), lambda block: block.y)))
        assert isinstance(result.data, da.Array)
        xr.testing.assert_identical(result.compute(), expected)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ({"a": A, "temp": A, "site": SITE}, {}, "the variable 'b' of the fit is not given"),
        ({"a": A, "b": B}, {}, "the covariate 'temp' of the fit is not given"),
        (np.ones((6, 3)), {}, "the fit has the 4 inputs"),
        (["b", "temp"], {"data": FRAME}, r"x has \['b', 'temp'\], but the fit has \['a', 'b'\]"),
        ({"A": A, "b": B}, {"data": FRAME}, "use those names"),
        (FRAME, {"covariates": {"other": A}}, r"covariates has \['other'\]"),
        (FRAME.assign(b=np.arange(6).astype("M8[s]")), {}, "the fit's 'b' holds numbers"),
        (FRAME.assign(temp=SITE), {}, "the covariate 'temp' must be real numbers"),
    ],
)
def test_mismatched_rows_raise(x, options, message):
    with pytest.raises(pls.DataError, match=message):
        reload_rows(FITTED, x, Y, **options)


def test_fit_in_one_variable_rejects_further_inputs():
    fitted = load_dataset(A, Y)
    with pytest.raises(pls.DataError, match="but x has 2 columns"):
        reload_rows(fitted, np.column_stack([A, B]), Y)
    with pytest.raises(pls.DataError, match="but the fit has none"):
        reload_rows(fitted, A, Y, covariates={"temp": TEMP})


@pytest.mark.parametrize(
    "at",
    [
        FRAME,
        pl.from_pandas(FRAME).lazy(),
        FRAME.to_xarray(),
        dict(FRAME.items()),
        FRAME.to_numpy()[:, :4],
        FRAME.to_numpy()[:, :4].tolist(),
    ],
)
def test_points_from_every_container(at):
    points = as_model_points(at, FITTED.metadata)
    actual = [points.values.tolist(), *(decode_column(c).tolist() for c in points.predictors)]
    assert actual == [A.tolist(), B.tolist(), TEMP.tolist(), SITE]


@pytest.mark.parametrize("at", [[A[0], B[0], TEMP[0], "1"], FRAME.iloc[0][::-1]])
def test_one_point(at):
    points = as_model_points(at, FITTED.metadata)
    assert [points.values, *map(decode_column, points.predictors)] == [A[0], B[0], TEMP[0], "1"]
    assert points.values.shape == ()


def test_points_broadcast_and_parse_dates():
    metadata = load_dataset({"a": A, "day": np.arange(6).astype("M8[D]")}, Y).metadata
    points = as_model_points({"day": ["1970-01-02", None], "a": ROWS[:, None]}, metadata)
    (day,) = points.predictors
    np.testing.assert_array_equal(decode_column(day) * day.tick, [[86400e9, np.nan]] * 4)
    assert points.values.shape == (4, 2)
    assert np.shares_memory(points.values, ROWS)


def test_xarray_points_broadcast_by_dimension():
    points = as_model_points(FIELD[0], load_dataset(["row", "column"], FIELD).metadata)
    expected = np.meshgrid(ROWS, COLUMNS, indexing="ij")
    np.testing.assert_array_equal([points.values, points.predictors[0].values], expected)


def test_points_of_one_variable_may_be_named():
    metadata = load_dataset("a", "y", data=FRAME).metadata
    np.testing.assert_array_equal(as_model_points({"a": A}, metadata).values, A)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"a": 1, "b": 2}, "at has no 'temp' or 'site'"),
        (3.0, "at is a scalar"),
        ([], "at has 0 in its last axis"),
        (pl.Series(A), "at has 6 in its last axis"),
        (A, "at has 6 in its last axis"),
        ({"a": A, "b": B[1:], "temp": 0, "site": "x"}, "do not broadcast"),
        ({"a": FRAME.a, "b": FRAME.b[::-1], "temp": 0, "site": "x"}, "different pandas indexes"),
    ],
)
def test_invalid_points_raise(at, message):
    with pytest.raises(pls.DataError, match=message):
        as_model_points(at, FITTED.metadata)
