"""Builds a `Dataset` and reads its rows back as plain arrays, for tests of the input layer."""

import numpy as np

from polylsq._core.options import DataOptions
from polylsq._core.rows import as_floats, concatenate_blocks
from polylsq._input.loading import build_dataset


def load_dataset(x, y, **options):
    return build_dataset(x, y, DataOptions(**options))


def decode_column(column):
    """Return floats, or for a categorical column the labels, with "" where one is missing."""
    if column.levels is None:
        return as_floats(np.asarray(column.values))
    return np.array([*column.levels, ""])[column.values]


def read_columns(dataset):
    """Return y, w and each input by its name."""
    block, metadata = concatenate_blocks(dataset), dataset.metadata
    columns = {metadata.x_name: as_floats(block.x), "y": as_floats(block.y)}
    if block.w is not None:
        columns["w"] = as_floats(block.w)
    for predictor, column in zip(metadata.predictors, block.predictors, strict=True):
        columns[predictor.name] = decode_column(column)
    return columns


def assert_columns(dataset, **expected):
    columns = read_columns(dataset)
    for name, values in expected.items():
        assert columns[name].shape == np.shape(values), name
        np.testing.assert_array_equal(columns[name], values, name)
