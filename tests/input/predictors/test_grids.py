"""Variables that span several axes of y."""

import itertools
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from input_rows import assert_columns, load_dataset

import polylsq as pls
from polylsq._core.dataset import GridColumn
from polylsq._input import frames

ROWS, COLUMNS = np.arange(4.0), np.arange(5.0) * 10
ROW_CELLS, COLUMN_CELLS = np.repeat(ROWS, 5), np.tile(COLUMNS, 4)
VARIABLES = {"row": ROWS[:, None], "column": COLUMNS}
CUBE = np.random.default_rng(0).normal(size=(4, 5, 3))
IMAGE = CUBE[..., 0].copy()
FIELD = xr.DataArray(
    CUBE, {"row": ROWS, "column": COLUMNS, "band": ["r", "g", "b"]}, name="y"
).transpose("row", "band", "column")


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 4, 1), (3, 1, 2), (3, 4, 2)])
def test_grid_column_reads_any_range(shape):
    compact = np.ma.masked_equal(np.arange(np.prod(shape)).reshape(shape), 1)
    column = GridColumn.create(compact, (3, 4, 2))
    expected = np.broadcast_to(compact.filled(-1), (3, 4, 2)).ravel()
    for start, stop in itertools.combinations_with_replacement(range(25), 2):
        assert np.ma.filled(column[start:stop], -1).tolist() == expected[start:stop].tolist()


def test_image_and_coordinates_are_not_copied():
    (block,) = (dataset := load_dataset(VARIABLES, IMAGE)).blocks
    assert dataset.metadata.grid_shape == (4, 5)
    assert np.shares_memory(block.y, IMAGE)
    assert np.shares_memory(block.x.compact, ROWS)
    assert np.shares_memory(block.predictors[0].values.compact, COLUMNS)
    assert_columns(dataset, row=ROW_CELLS, column=COLUMN_CELLS, y=IMAGE.ravel())


@pytest.mark.parametrize("copy", [False, True])
def test_meshgrid(copy):
    row, column = np.meshgrid(ROWS, COLUMNS, indexing="ij", copy=copy)
    dataset = load_dataset({"row": row, "column": column}, IMAGE)
    assert_columns(dataset, row=ROW_CELLS, column=COLUMN_CELLS)


def test_one_variable_over_a_grid():
    radius = np.hypot(ROWS[:, None], COLUMNS)
    expected = pls.fit(radius.ravel(), IMAGE.ravel(), 2).coef
    np.testing.assert_allclose(pls.fit({"r": radius}, IMAGE, 2).coef, expected, rtol=1e-14)


def test_strided_grid_is_read_in_bounded_memory():
    volume = np.ones((2, 1000, 1000)).transpose(0, 2, 1)
    variables = dict(zip("abc", np.ogrid[:2, :1000, :1000], strict=True))
    load_dataset(VARIABLES, IMAGE)  # imports modules
    tracemalloc.start()
    (block,) = load_dataset(variables, volume).blocks
    block.map_columns(lambda column: column[999_000:1_001_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < volume.nbytes / 50


@pytest.mark.parametrize("order", "CF")
def test_masks_noise_and_covariates(order):
    image = np.ma.masked_less(np.array(IMAGE, order=order), 0)
    covariates = {"amplifier": ["a", "a", "b", "b", "b"], "flat": IMAGE + 1}
    dataset = load_dataset(VARIABLES, image, sigma=ROWS[:, None] + 1, covariates=covariates)
    assert_columns(
        dataset,
        y=image.filled(np.nan).ravel(),
        w=ROW_CELLS + 1,
        amplifier=covariates["amplifier"] * 4,
        flat=IMAGE.ravel() + 1,
    )


def test_keys_over_a_grid():
    (block,) = load_dataset(VARIABLES, IMAGE, by={"half": COLUMNS > 15}).blocks
    assert block.keys["half"].to_list() == (COLUMN_CELLS > 15).tolist()


def test_trailing_axes_are_series():
    dataset = load_dataset(VARIABLES, CUBE, weights=CUBE**2)
    assert dataset.batch.shape == (3,)
    assert_columns(dataset, row=ROW_CELLS, y=CUBE.reshape(20, 3), w=CUBE.reshape(20, 3) ** 2)


@pytest.mark.parametrize("slice_cells", [21, 1000])
def test_xarray_dimensions(slice_cells, monkeypatch):
    monkeypatch.setattr(frames, "_SLICE_CELLS", slice_cells)
    field = FIELD.copy(data=np.ascontiguousarray(FIELD))
    dataset = load_dataset(["column", "row"], field, covariates={"c": 2 * field.T})
    assert dataset.batch.labels.dims == ("band",)
    assert list(dataset.batch.labels.coords) == ["band"]
    cells = CUBE.reshape(20, 3)
    assert_columns(dataset, row=ROW_CELLS, column=COLUMN_CELLS, y=cells, c=2 * cells)


@pytest.mark.parametrize("convert", [np.asarray, da.from_array])
def test_masked_covariate_is_broadcast_over_series(convert, monkeypatch):
    monkeypatch.setattr(frames, "_SLICE_CELLS", 21)
    covariate = np.ma.masked_less(CUBE[:, :1], 0)
    dataset = load_dataset(VARIABLES, convert(CUBE), covariates={"c": covariate})
    assert all(isinstance(block.predictors[1].values, np.ndarray) for block in dataset.blocks)
    assert_columns(dataset, c=np.repeat(covariate.filled(np.nan)[:, 0], 5, axis=0))


def test_invalid_value_names_its_cell():
    image = IMAGE.copy()
    image[1, 2] = np.inf
    with pytest.raises(pls.DataError, match=r"in cell \[1, 2\] of the grid, y is inf"):
        pls.fit({"r": ROWS[:, None] + COLUMNS}, image, 1)


def test_curvilinear_coordinates():
    coords = {"lat": (("j", "i"), IMAGE.T), "lon": (("i", "j"), -IMAGE)}
    dataset = load_dataset(["lat", "lon"], xr.DataArray(CUBE, coords, ("i", "j", "k")))
    assert_columns(dataset, lat=IMAGE.ravel(), lon=-IMAGE.ravel(), y=CUBE.reshape(20, 3))


def test_dates_with_a_zone_along_a_grid_axis():
    times = xr.date_range("1970-01-01", periods=4, freq="s", tz="UTC", unit="s")
    dataset = load_dataset(["z", "t"], xr.DataArray(IMAGE, {"t": times, "z": COLUMNS}))
    assert dataset.metadata.predictors[0].axis.zone == "UTC"
    assert_columns(dataset, t=ROW_CELLS, z=COLUMN_CELLS)


@pytest.mark.parametrize("chunks", [(2, 2), (3, 5), (4, 1)])
def test_dask_grid(chunks):
    labels = np.where(IMAGE > 0, "high", "low")
    covariates = {"sign": da.from_array(labels, 3), "flat": IMAGE + 1}
    dataset = load_dataset(VARIABLES, da.from_array(IMAGE, chunks), covariates=covariates)
    assert all(isinstance(block.x, GridColumn) for block in dataset.blocks)
    assert_columns(
        dataset,
        row=ROW_CELLS,
        column=COLUMN_CELLS,
        y=IMAGE.ravel(),
        sign=labels.ravel(),
        flat=IMAGE.ravel() + 1,
    )


def test_chunked_xarray_grid_has_shards():
    dataset = load_dataset(["row", "column"], FIELD.chunk(row=2, column=3, band=2))
    assert [shard.tolist() for shard in dataset.shards] == [[0, 1], [2]]
    last_band = dataset.with_blocks(list(dataset.iterate_shard(1)))
    assert_columns(last_band, column=COLUMN_CELLS, y=CUBE.reshape(20, 3)[:, 2:])


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ({"row": ROWS[:, None], "c": ROWS}, IMAGE, {}, r"'c' has shape \(4,\), which does not"),
        ({"row": ROWS, "c": COLUMNS}, IMAGE, {}, r"'c' has shape \(5,\) but y has \(4, 5\)"),
        (VARIABLES, [[1, 2], [1]], {}, "rows of different lengths"),
        (VARIABLES, IMAGE, {"sigma": CUBE}, "sigma has shape"),
        (VARIABLES, CUBE, {"by": IMAGE > 0}, "by needs one y per row"),
        ({"row": FIELD.row, "c": FIELD.column[::-1]}, FIELD, {}, "different coordinates"),
        ({"row": FIELD.row, "c": FIELD.column}, IMAGE, {}, "different indexes, dimensions"),
    ],
)
def test_invalid_grids_raise(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(x, y, **options)
