"""`DataOptions`, `Dataset`, row validity, weight conversion and group keys."""

import operator

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls
from polylsq._core.dataset import Block, Dataset, Metadata
from polylsq._core.errors import RowLocation
from polylsq._core.keys import compute_group_row_indices, match_keys
from polylsq._core.options import DataOptions, NoiseSpec
from polylsq._core.rows import MISSING_INTEGER
from polylsq._core.validity import (
    compute_relative_sigma,
    compute_weights,
    find_invalid_rows,
    find_used_rows,
)
from polylsq._input.loading import build_dataset
from polylsq._kernels.regression import records
from polylsq.io import open_table

WEIGHTED_KINDS = ["sigmas", "weights", "1/x", "1/x^2"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"missing": "keep"}, "missing must be one of"),
        ({"epoch": "days"}, "epoch must be one of"),
        ({"sigma": 1, "weights": "1/x"}, "not both"),
    ],
)
def test_invalid_options_raise_without_data(keywords, message):
    with pytest.raises(ValueError, match=message):
        DataOptions(**keywords)


def test_missing_values_from_an_iterator_apply_to_every_y_column(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("x,a,b\n0,0,0\n1,1,-5\n2,-5,4\n3,3,6\n4,4,8\n")
    result = pls.fit("x", ["a", "b"], 1, data=path, missing_values=iter([-5]))
    assert_array_equal(result.n, [4, 4])


def test_map_reduce_merges_blocks_pairwise_in_order():
    blocks = [Block(np.array([index]), np.array([index])) for index in range(5)]
    total = Dataset(blocks, Metadata()).map_reduce(lambda block: str(block.x[0]), "({}+{})".format)
    assert total == "(((0+1)+(2+3))+4)"
    assert Dataset([], Metadata()).map_reduce(len, operator.add) is None


def test_map_reduce_gives_each_shard_its_own_series():
    y = np.arange(60.0).reshape(10, 6)
    chunked = pytest.importorskip("dask.array").from_array(y, (4, 2))
    series, factors = np.array([5, 0, 3]), np.array([1.0, 10.0, 100.0])

    def sum_series(indices, scales, block):
        return block.y[:, indices].sum(axis=0) * scales

    for values in (y, chunked):
        dataset = build_dataset(np.arange(10), values, DataOptions())
        total = dataset.map_reduce(sum_series, operator.add, series, factors)
        assert_array_equal(total, y[:, series].sum(axis=0) * factors)


def test_file_dataset_has_conventions_and_warnings_after_a_pass(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("x;y\n1;1,5\n2;2,5\n3;3,25\n4;4,5\n\nMeasured with the second probe\n")
    table = open_table(path)
    dataset = build_dataset("x", "y", DataOptions(data=table))
    assert dataset.map_reduce(lambda block: len(block.y), operator.add) == 4
    assert dict(dataset.get_final_metadata().file_options.options) == {"decimal": ","}
    (warning,) = table.notes
    assert "Skipped the text below the data" in warning


@pytest.mark.parametrize("kind", WEIGHTED_KINDS)
def test_weight_is_the_inverse_square_of_relative_sigma(kind):
    values = np.array([0.25, 1.0, 9.0])
    sigmas = compute_relative_sigma(NoiseSpec(kind), values)
    assert_allclose(compute_weights(NoiseSpec(kind), values), sigmas**-2, rtol=1e-15)


@pytest.mark.parametrize("kind", WEIGHTED_KINDS)
@pytest.mark.parametrize("value", [2.0, 0.0, -1.0, np.nan, np.inf])
@pytest.mark.parametrize("first_y", [1.0, np.nan, np.inf])
def test_row_validity_agrees_with_the_kernels(kind, value, first_y):
    noise, values = NoiseSpec(kind), np.array([value, 3, 4, 5, 6])
    x, w = (np.arange(5.0), values) if noise.is_per_row else (values, None)
    y = np.array([first_y, 2, 4, 3, 7])
    keywords = {noise.option_name: kind if w is None else w}
    is_invalid = find_invalid_rows(noise, x, y, w)
    if is_invalid is not None and is_invalid.any():
        with pytest.raises(pls.DataError, match=r"^row 0: "):
            pls.fit(x, y, 1, **keywords)
    else:
        assert pls.fit(x, y, 1, **keywords).n == find_used_rows(noise, x, y, w).sum()


def test_missing_integer_is_nat_here_and_in_the_kernels():
    assert MISSING_INTEGER == records.MISSING_INTEGER == np.datetime64("NaT", "s").view(np.int64)


def test_keys_match_across_types_and_never_when_missing():
    known = pl.DataFrame({"site": [7, 8], "depth": [0.0, np.nan]})
    rows = pl.DataFrame({"index": ["7", "7", "8", None], "depth": [-0.0, 1.0, np.nan, 0.0]})
    assert_array_equal(match_keys(rows, known), [True, False, False, False])


def test_rows_are_numbered_within_their_groups():
    keys = pl.DataFrame({"^a.*$": ["p", "q", "p", "p"], "b": [1, 1, 1, 2]})
    assert_array_equal(compute_group_row_indices(keys), [0, 0, 1, 0])


def test_dask_error_offsets_the_row_and_not_a_column_name():
    y = np.arange(20.0)
    y[13] = np.inf
    chunked = pytest.importorskip("dask.array").from_array(y, 5)
    with pytest.raises(pls.DataError, match=r"^row 13: row 3 is inf") as raised:
        pls.fit(np.arange(20), pytest.importorskip("xarray").DataArray(chunked, name="row 3"), 1)
    assert raised.value.location.row == 13


def test_block_locates_a_row_in_its_file(tmp_path):
    path = tmp_path / "a, b.csv"
    path.write_text("x,y\n1,2\n2,4\n3,7\n")
    (block,) = build_dataset("x", "y", DataOptions(data=path)).blocks
    assert block.locate_row(1) == RowLocation(3, source=str(path), noun="line")
    assert block.format_row(1) == f"{path}, line 3"


def test_error_names_the_option_that_uses_each_column(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("a,b,s\n1,2,1\n2,4,1\n3,7,1\n")
    with pytest.raises(pls.DataError, match="'s' is used for sigma"):
        pls.fit(None, ["a", "b"], 1, data=path, sigma="s")


def test_fit_of_several_columns_keeps_its_read_options(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("x,a,b\n1,2,1\n2,4,3\n3,7,4\n4,9,9\n5,90,70\n")
    fit = pls.fit("x", ["a", "b"], 1, data=path, last_line=5)
    assert len(fit[0].residuals("x", "a", data=path)) == 4
