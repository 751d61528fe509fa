"""Data frames, their column types, and group keys."""

import datetime as dt
import subprocess
import sys
import tracemalloc
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from oracle import assert_meets_bounds

import polylsq as pls
from polylsq._core.options import DataOptions
from polylsq._input.loading import build_dataset

X = np.arange(24.0)
Y = np.round(np.random.default_rng(5).normal(size=24) + X, 2)
GROUP = np.arange(24) % 3
COLUMNS = {"t": X, "level": Y, "w": X + 1, "site": np.array(["b", "a", "c"])[GROUP].tolist()}
LIBRARIES = {
    "pandas": (pd.DataFrame, pd.DataFrame, pd.Series),
    "polars": (pl.DataFrame, pl.DataFrame, pl.Series),
    "lazy": (pl.LazyFrame, pl.DataFrame, pl.Series),
    "arrow": (pa.table, pa.Table, pa.ChunkedArray),
    "dict": (dict, pl.DataFrame, np.ndarray),
}


@pytest.mark.parametrize(("create_frame", "table", "column"), LIBRARIES.values(), ids=LIBRARIES)
def test_columns_are_selected_by_name_and_results_use_input_library(create_frame, table, column):
    data = create_frame(COLUMNS)
    f = pls.fit("t", "level", 2, data=data, weights="w")
    assert_meets_bounds(f, X, Y, 2, weights=X + 1)
    assert_array_equal(pls.fit(X, "level", 2, data=data, weights=X + 1).coef, f.coef)
    groups = pls.fit("t", "level", 1, data=data, by="site")
    assert_meets_bounds(groups["a"], X[1::3], Y[1::3], 1)
    assert isinstance(groups.table(), table)
    residuals = groups.residuals("t", "level", data=data)
    assert isinstance(residuals, column)
    assert_array_equal(np.asarray(residuals)[1::3], groups["a"].residuals(X[1::3], Y[1::3]))
    assert isinstance(groups.fitted("t", data=data), column)


DECIMALS_WITH_NULL = [None if row == 4 else Decimal(str(value)) for row, value in enumerate(Y)]
TYPED_COLUMNS = {
    "pandas nullable": pd.Series(Y, dtype="Float64").mask(X == 4),
    "pandas arrow": pd.Series(Y, dtype="double[pyarrow]").mask(X == 4),
    "pandas categories": pd.Series(Y).mask(X == 4).astype("category"),
    "pandas decimals": pd.Series(DECIMALS_WITH_NULL),
    "polars decimals": pl.Series(DECIMALS_WITH_NULL),
    "arrow decimals": pa.array(DECIMALS_WITH_NULL),
    "arrow wide decimals": pa.array(DECIMALS_WITH_NULL, pa.decimal256(50, 2)),
    "arrow dictionary": pa.array(Y, mask=X == 4).dictionary_encode(),
}


@pytest.mark.parametrize("y", TYPED_COLUMNS.values(), ids=TYPED_COLUMNS)
def test_column_types(y):
    f = pls.fit(X, y, 1)
    assert f.n_dropped == 1
    assert_meets_bounds(f, np.delete(X, 4), np.delete(Y, 4), 1)


def to_chunked_array(values, missing):
    full = pa.array(values, mask=missing)
    return pa.chunked_array([full[:7], full[7:50_000], full[:0], full[50_000:]])


@pytest.mark.parametrize("kind", [np.int64, np.uint64])
@pytest.mark.parametrize(
    "container",
    [
        to_chunked_array,
        lambda v, missing: pl.from_arrow(to_chunked_array(v, missing), rechunk=False),
        lambda v, missing: pd.Series(pd.arrays.IntegerArray(v, missing)),
    ],
)
def test_long_integer_columns_with_nulls_are_exact(container, kind):
    steps = np.arange(90_000)
    x, missing = (2**60 + steps).astype(kind), steps % 40_000 == 9
    f = pls.fit(container(x, missing), 3.0 * steps, 1, origin=2**60)
    assert (f.coef.tolist(), f.n_dropped) == ([0, 3], 3)
    assert_array_equal(np.isnan(np.asarray(f.fitted(container(x, missing)))), missing)


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_are_not_copied(create_frame):
    ticks = np.arange(200_000)
    data = create_frame({"t": ticks.astype("M8[us]"), "y": ticks / 3})
    first, second = (
        next(iter(build_dataset("t", "y", DataOptions(data)).blocks)) for _ in range(2)
    )
    assert np.shares_memory(first.x, second.x) and np.shares_memory(first.y, second.y)


def test_a_batch_is_not_copied():
    cube = np.ma.array(np.zeros((40, 50, 600), "f4"), mask=False)
    tracemalloc.start()
    dataset = build_dataset(np.arange(50), cube, DataOptions(axis=-2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cube.nbytes / 20
    assert (dataset.batch.shape, dataset.batch.axis) == ((40, 600), 1)


def create_keys(*labels):
    """Return keys for three groups, with the first row's key missing."""
    return [None, *(labels[group] for group in GROUP[1:])]


TEXT_KEYS, INTEGER_KEYS = create_keys("a", "b", "c"), create_keys(2**60, 2**60 + 1, 2**60 + 2)
TIME_KEYS = create_keys(*(dt.datetime(2024, 1, day) for day in (1, 2, 3)))
KEYS = {
    "text": TEXT_KEYS,
    "integers": INTEGER_KEYS,
    "huge integers": create_keys(2**70, 2**70 + 1, 2**70 + 2),
    "floats": np.array(create_keys(0.5, 1, 2), float),
    "masked": np.ma.array(GROUP.astype(">i2"), mask=X == 0),
    "times": TIME_KEYS,
    "numpy times": np.array(TIME_KEYS, "M8[s]"),
    "decimals": create_keys(*map(Decimal, ("0.1", "0.25", "3"))),
    "uuids": create_keys(*(uuid.UUID(int=k) for k in range(3))),
    "pandas text": pd.Series(TEXT_KEYS),
    "pandas python text": pd.Series(TEXT_KEYS, dtype="string[python]"),
    "pandas categories": pd.Series(TEXT_KEYS, dtype="category"),
    "pandas integer categories": pd.Categorical.from_codes(np.where(X, GROUP, -1), [1, 5, 9]),
    "pandas bins": pd.cut(np.where(X, GROUP, np.nan), [-1, 0, 1, 10]),
    "pandas nullable": pd.Series(INTEGER_KEYS, dtype="Int64"),
    "pandas zoned": pd.Series(TIME_KEYS).dt.tz_localize("+05:30"),
    "pandas periods": pd.Series(TIME_KEYS).dt.to_period("D"),
    "polars enum": pl.Series(TEXT_KEYS, dtype=pl.Enum(["a", "b", "c"])),
    "arrow dictionary": pa.array(TEXT_KEYS).dictionary_encode(),
    "two keys": [TEXT_KEYS, GROUP == 1],
    "frame": pd.DataFrame({"site": TEXT_KEYS, "unit": GROUP}),
}


@pytest.mark.parametrize("by", KEYS.values(), ids=KEYS)
def test_keys_of_any_type(by):
    f = pls.fit(X, Y, 1, by=by)
    rows = [(group == GROUP) & (X > 0) for group in range(3)]
    assert_array_equal(f.coef, [pls.fit(X[used], Y[used], 1).coef for used in rows])
    assert np.isnan(f.residuals(X, Y, by=by)).tolist() == (X == 0).tolist()
    assert len(pls.fit(X, pd.Series(Y), 1, by=by).table()) == 3


def test_keys_of_new_rows_are_matched_by_name():
    data = pl.DataFrame({"t": X, "y": Y, "a": GROUP % 2, "b": X // 12})
    f = pls.fit("t", "y", 1, data=data, by=["a", "b"])
    expected = f.fitted("t", data=data)
    assert f.fitted("t", data=data, by=["b", "a"]).equals(expected)
    assert_array_equal(f.fitted(X, by=[GROUP % 2, X // 12]), expected)
    with pytest.raises(ValueError, match="give by"):
        f.fitted(X)
    with pytest.raises(ValueError, match="no groups"):
        pls.fit(X, Y, 1).fitted(X, by=GROUP)


def test_an_index_can_be_named_and_two_columns_need_no_names():
    data = pd.DataFrame(COLUMNS).drop(columns="w")
    expected = pls.fit(X, Y, 1)
    assert_array_equal(pls.fit(None, None, 1, data=data).coef, expected.coef)
    indexed = data.set_index(["site", "t"])
    f = pls.fit("t", "level", 1, data=indexed)
    fitted = pd.Series(expected(X), indexed.index, name="level")
    pd.testing.assert_series_equal(f.fitted("t", data=indexed), fitted)


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_as_y_is_a_batch(create_frame):
    y = create_frame({"p": Y, "q": [None, *range(1, 24)]})
    f = pls.fit(X, y, 1)
    assert (f.n.tolist(), f.coef[1].tolist()) == ([24, 23], [0, 1])
    assert type(f.residuals(X, y)) is type(f.fitted(X)) is type(y)
    assert_array_equal(pls.fit(X, ["p", "q"], 1, data=y).coef, f.coef)
    with pytest.raises(pls.DataError, match="labels are not the fit's"):
        f.residuals(X, create_frame({"q": Y, "p": Y}))


def test_groups_in_a_file(tmp_path):
    pl.DataFrame(COLUMNS).write_csv(path := tmp_path / "levels.csv")
    f = pls.fit("t", "level", 1, data=path, by="site", sigma="w")
    assert_meets_bounds(f["a"], X[1::3], Y[1::3], 1, sigma=X[1::3] + 1)
    assert_array_equal(f.fitted("t", data=path)[1::3], f["a"](X[1::3]))


@pytest.mark.parametrize("role", ["x", "y", "sigma", "weights", "by"])
def test_mismatched_indexes_raise(role):
    arguments = {"x": "t", "y": "level", role: pd.Series(X + 1)[::-1]}
    with pytest.raises(pls.DataError, match=f"data and {role} have different pandas indexes"):
        pls.fit(degree=1, data=pd.DataFrame(COLUMNS), **arguments)


@pytest.mark.parametrize(
    ("x", "y", "options", "error", "message"),
    [
        (pd.Series(X), pd.Series(Y)[::-1], {}, pls.DataError, "different pandas indexes"),
        ("t", "level", {}, TypeError, "as data"),
        ("t", "level", {"data": X}, TypeError, "data must be"),
        ("time", "level", {"data": COLUMNS}, pls.DataError, "no column 'time'; its columns are"),
        ("t", "level", {"data": COLUMNS, "by": ["site", "z"]}, pls.DataError, "no column 'z'"),
        (None, None, {"data": pl.DataFrame(COLUMNS)}, pls.DataError, "'t', 'level', 'w'"),
        ("t", "site", {"data": pl.DataFrame(COLUMNS)}, pls.DataError, "row 0 is text"),
        (X, Y, {"by": GROUP[1:]}, pls.DataError, "one value per row"),
        (X, Y, {"by": ["1", 1] * 12}, pls.DataError, "mixes int and str"),
        (X, np.ones((24, 2)), {"by": GROUP}, ValueError, "one y per row"),
        (X, np.ones((2, 24)), {}, pls.DataError, "another axis"),
        (X, Y, {"axis": 1}, ValueError, "axis must be"),
    ],
)
def test_invalid_frame_input_raises(x, y, options, error, message):
    with pytest.raises(error, match=message):
        pls.fit(x, y, 1, **options)


def test_pandas_does_not_need_pyarrow():
    script = """if True:
        import sys
        sys.modules["pyarrow"] = None
        import pandas as pd, polylsq as pls
        data = pd.DataFrame({"x": range(6), "y": range(6), "k": list("aaabbb")})
        data["c"] = data.k.astype("category")
        table = pls.fit("x", "y", 1, data=data, by=["k", "c"]).table()
        assert list(table.k) == list(table.c) == ["a", "b"]
    """
    subprocess.run([sys.executable, "-c", script], check=True)


SIZES = ["small", "medium", "large"]
SIZE_KEYS = np.array(SIZES)[GROUP].tolist()
ORDERED = {
    "pandas": pd.Categorical(SIZE_KEYS, ["unused", *SIZES], ordered=True),
    "polars": pl.Series(SIZE_KEYS, dtype=pl.Enum(SIZES)),
    "arrow": pa.DictionaryArray.from_arrays(GROUP, SIZES, ordered=True),
}


@pytest.mark.parametrize("key", ORDERED.values(), ids=ORDERED)
def test_ordered_categories_keep_their_order(key):
    f, expected = pls.fit(X, Y, 1, by=key), pls.fit(X, Y, 1, by=GROUP)
    assert list(f.keys) == list(map(str, f.table()["key"])) == SIZES
    assert_array_equal(f.coef, expected.coef)
    assert_array_equal(f["large"].coef, expected[2].coef)
    assert_array_equal(f.residuals(X, Y, by=SIZE_KEYS), expected.residuals(X, Y, by=GROUP))
    parts = [pls.moments(X[s], Y[s], 1, by=key[s]) for s in (slice(2, None), slice(2))]
    assert list(sum(parts).keys) == SIZES
    assert [size for size, _ in pls.fit(X, Y, 1, by=[key, GROUP]).keys] == SIZES


def test_data_does_not_replace_columns_given_as_values():
    data = pd.DataFrame({"x": X, "y": Y, "g": GROUP})
    with pytest.raises(TypeError, match="give x again"):
        pls.fit(data.x * 2, "y", 1, data=data).residuals(data=data)
    with pytest.raises(TypeError, match="give y again"):
        pls.fit("x", -Y, 1, data=data).residuals(data=data)
    with pytest.raises(ValueError, match="give by"):
        pls.fit("x", "y", 1, data=data, by=data.g % 2).residuals(data=data)


@pytest.mark.parametrize("names", [[0, 1, 2], [("a", "x"), ("a", "y"), ("b", "g")]])
def test_non_string_column_labels_are_reused(names):
    data = pd.DataFrame(dict(zip(names, (X, Y, GROUP), strict=True)))
    f = pls.fit(*names[:2], 1, data=data, by=names[2])
    assert_array_equal(f.residuals(data=data), pls.fit(X, Y, 1, by=GROUP).residuals(X, Y, by=GROUP))


def test_multiple_y_column_names_are_reused():
    data = pa.RecordBatch.from_pydict(COLUMNS)
    f = pls.fit("t", ["w", "level"], 1, data=data)
    expected = pls.fit(X, Y, 1).residuals(X, Y)
    assert_array_equal(f.residuals(data=data)["level"], expected)
    assert_array_equal(f["level"].residuals(data=data), expected)
    with pytest.raises(ValueError, match="twice"):
        pls.fit("t", ["w", "w"], 1, data=data)


def test_duplicate_column_names_and_text_codes_are_reused(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("v,v,v\n0,1,7\n1,3,7\n2,broken,7\n3,8,7\n")
    f = pls.fit(1, 2, 1, data=path, by=3, missing_values="broken")
    x, y = [0, 1, 2, 3], [1, 3, np.nan, 8]
    assert_array_equal(f.residuals(data=path), pls.fit(x, y, 1).residuals(x, y))
    assert_array_equal(f.fitted(data=path), pls.fit(x, y, 1)(x))


def test_reordered_index_raises_and_index_levels_are_keys():
    y = pd.Series(Y)
    with pytest.raises(pls.DataError, match="different pandas indexes"):
        pls.fit(y.index, y.sort_values(), 1)
    assert_array_equal(pls.fit(y.index + 1, y, 1).coef, pls.fit(X + 1, Y, 1).coef)
    levels = pd.MultiIndex.from_arrays([GROUP, -GROUP], names=["a", "b"])
    assert list(pls.fit(X, Y, 1, by=levels).keys) == [(0, 0), (1, -1), (2, -2)]
    with pytest.raises(pls.DataError, match="one label per row"):
        pls.fit(X, Y, 1, by=pd.Grouper(key="a"))


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_keys_differing_by_one_nanosecond_are_distinct(zone):
    times = pd.Series(np.datetime64("2024-01-01", "ns") + GROUP).dt.tz_localize(zone)
    expected = pls.fit(X, Y, 1, by=GROUP)
    for by in (times, list(times), [times, X * 0]):
        f = pls.fit(X, Y, 1, by=by)
        assert_array_equal([f[key].coef for key in f], expected.coef)
    assert_array_equal([pls.fit(X, Y, 1, by=times)[t].coef for t in times[:3]], expected.coef)


def test_incompatible_key_types_raise():
    for fit_keys, row_keys in (
        (GROUP + 2**60, GROUP + 2.0**60),
        (GROUP.astype("M8[s]"), GROUP.astype("m8[s]")),
    ):
        with pytest.raises(pls.DataError, match="to one type"):
            pls.fit(X, Y, 1, by=fit_keys).residuals(X, Y, by=row_keys)


def test_part_of_a_batch_keeps_the_axis_of_x():
    cube = np.random.default_rng(0).normal(size=(24, 24, 24))
    f = pls.fit(X, cube, 1, axis=1)
    full = f.residuals(X, cube)
    for index, cells in ((np.s_[:2], np.s_[:2]), (3, 3), (np.s_[..., 3], np.s_[..., 3])):
        assert_array_equal(f[index].residuals(X, cube[cells]), full[cells])


@pytest.mark.parametrize(
    "create_frame", [pl.DataFrame, pa.table, lambda c: pd.DataFrame(c, copy=False)]
)
def test_a_tall_frame_of_series_is_read_in_slices(create_frame):
    x, names = np.arange(2.0**20), list("abcdefgh")
    table = np.random.default_rng(1).normal(size=(len(names), len(x)))
    table[0], table[2, -5] = 3 * x + 1, np.nan
    frame = create_frame({name: column.copy() for name, column in zip(names, table, strict=True)})
    expected = pls.fit(x, table.T, 1, weights=x + 1)
    tracemalloc.start()
    f = pls.fit(x, frame, 1, weights=x + 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes * 0.75
    assert_array_equal(f.n, expected.n)
    np.testing.assert_array_max_ulp(f.coef, expected.coef, 1)
    assert f["a"].ssr == expected[0].ssr
    np.testing.assert_allclose(f.residuals(x, frame)["b"], table[1] - f["b"](x), atol=1e-14)
    with pytest.raises(pls.DataError, match=r"1,?048,?571"):
        pls.fit(x, frame, 1, missing="raise")


def test_series_is_selected_by_multiindex_label():
    f = pls.fit(X, pd.DataFrame({("a", "x"): X, ("a", "y"): Y}), 1)
    assert_array_equal(f["a", "y"].coef, f[1].coef)


def test_missing_code_matches_in_mixed_float32_and_float64_columns():
    from dask.dataframe import from_pandas

    coded = np.where(X == 5, -99.9, Y)
    frame = pd.DataFrame({"t": X, "narrow": coded.astype("f4"), "wide": coded})
    columns, options = ("t", ["narrow", "wide"], 1), {"missing_values": -99.9}
    for data in (frame, pl.from_pandas(frame), from_pandas(frame, npartitions=2)):
        f = pls.fit(*columns, data=data, **options)
        assert f.n_dropped.tolist() == [1, 1]
        assert np.isnan(np.asarray(f.residuals(data=data))[5]).all()
    assert pls.smooth(*columns, data=frame, window=5, **options).value.min() > -5


def test_array_argument_with_file_data_raises(tmp_path):
    pl.DataFrame(COLUMNS).write_csv(path := tmp_path / "rows.csv")
    for arguments in ({"y": Y}, {"y": "level", "by": GROUP}):
        with pytest.raises(TypeError, match="read the file into a frame"):
            pls.fit("t", data=path, **arguments)
