"""The part of a noise model that depends on inputs other than x, and its stored form.

It follows the kernel's fields in a row of `NoiseModel.parameters`, and zeros mean that it is
absent. Input 0 is x, and the others follow `Metadata.predictors`. After the header comes a list of
knots, each an input, a key and a log variance. A numeric input is interpolated between its keys.
The key of a level is a digest of its name, so it stays valid when a merge adds levels.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from polylsq._core.dataset import Array, Floats, Points, PredictorColumn
from polylsq._kernels.regression.noise.layout import PARAMETER_WIDTH

# The input whose levels are clusters, and the one on which the variance depends most clearly.
CLUSTER_INPUT, VARIANCE_INPUT, KNOTS = range(PARAMETER_WIDTH, PARAMETER_WIDTH + 3)
KNOT_WIDTH = 3


def pad_columns(table: Floats, width: int) -> Floats:
    missing_count = width - table.shape[1]
    return np.pad(table, ((0, 0), (0, missing_count))) if missing_count > 0 else table


def stack_parameters(tables: Sequence[Floats]) -> Floats:
    """Concatenate tables of parameters whose knot counts may differ."""
    width = max(table.shape[1] for table in tables)
    return np.concatenate([pad_columns(table, width) for table in tables])


def compute_level_keys(levels: Iterable[str]) -> Floats:
    """The first 48 bits of the SHA-256 of each name."""
    digests = (hashlib.sha256(name.encode(errors="surrogatepass")).digest() for name in levels)
    return np.array([int.from_bytes(digest[:6]) for digest in digests], float)


def read_keys(column: PredictorColumn) -> Floats:
    """The value of each point, or the key of its level."""
    values = np.asarray(column.values)
    if column.levels is None:
        return np.asarray(values.astype(float) * column.tick)
    keys = np.append(compute_level_keys(column.levels), -1)
    return np.asarray(keys[np.maximum(values, -1).astype(np.intp)])


def evaluate_log_variances(parameters: Floats, rows: Array, at: Points) -> Floats:
    """`rows` has the row of `parameters` for each result, and `at` broadcasts to its shape."""
    out, flat_rows = np.zeros(rows.size), rows.ravel()
    points = np.flatnonzero(parameters[flat_rows, VARIANCE_INPUT])
    if not len(points):
        return out.reshape(rows.shape)
    points = points[np.argsort(flat_rows[points], kind="stable")]
    keys = [np.broadcast_to(read_keys(column), rows.shape).ravel() for column in at.predictors]
    for span in np.split(points, np.flatnonzero(np.diff(flat_rows[points])) + 1):
        knots = parameters[flat_rows[span[0]], KNOTS:].reshape(-1, KNOT_WIDTH)
        for index, column in enumerate(at.predictors):
            _, knot_keys, log_variances = knots[knots[:, 0] == index + 1].T
            if len(knot_keys):
                order, point_keys = np.argsort(knot_keys), keys[index][span]
                values = np.interp(point_keys, knot_keys[order], log_variances[order])
                is_known = column.levels is None or np.isin(point_keys, knot_keys)
                out[span] += np.where(is_known, values, 0)
    return out.reshape(rows.shape)
