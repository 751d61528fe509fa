"""Validation of regression records that were read from a file.

The kernels check no bounds, so every record must satisfy these invariants before it reaches one.
A violation raises ValueError, with the name that the field has in the file.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polylsq._core.dataset import SINGLE_SERIES, Array, Floats
from polylsq._core.model import MAX_TERMS
from polylsq._core.pieces import KNOT_WIDTH, LOW_OFFSET, MAX_KNOTS, POSITION, Pieces
from polylsq._kernels.gram import layout as gram_layout
from polylsq._kernels.regression import records as layout
from polylsq._kernels.regression.noise import layout as noise_layout
from polylsq._regression.noise import input_variance, model
lazy from polylsq._regression.gram.basis import Basis
lazy from polylsq._regression.gram.equations import GramEquations
lazy from polylsq._regression.piecewise.accumulation import get_knot_fields
lazy from polylsq._regression.piecewise.equations import PiecewiseEquations

# Loose upper bounds on magnitudes in a moments record, whose fields `layout` defines.
_MAX_ANCHOR = 2.0**80
_MAX_NANOSECONDS = 2.0**91
_MAX_WEIGHT_EXPONENT = 2**13
# The inclusive range of each noise parameter that the kernels use as a count or an index.
_INTEGER_RANGES = {
    noise_layout.KIND: (noise_layout.INDEPENDENT, noise_layout.AUTOCORRELATED),
    noise_layout.TERMS: (layout.UNCHECKED_TERM_COUNT, MAX_TERMS),
    noise_layout.AR_ORDER: (0, 2),
    noise_layout.KNOT_COUNT: (0, noise_layout.MAX_KNOTS),
    noise_layout.OUTLIER_COUNT: (0, noise_layout.MAX_OUTLIERS),
    noise_layout.CYCLE_COUNT: (0, noise_layout.MAX_CYCLES),
}


def require_field(is_valid: Any, name: str, value: Any) -> None:
    if not is_valid:
        raise ValueError(f"invalid field {name}={value!r}")


def require_all(is_valid: Any, description: str) -> None:
    """Require an elementwise condition on an array that is too large to show in the message."""
    if not np.all(is_valid):
        raise ValueError(f"invalid {description}")


def require_array(
    array: Array, name: str, shape: tuple[int, ...], dtype: type = np.float64
) -> None:
    if array.dtype != dtype or array.shape != shape:
        raise ValueError(
            f"invalid field {name}: expected {np.dtype(dtype)} of shape {shape}, "
            f"found {array.dtype} of shape {array.shape}"
        )


def validate_moment_records(records: Floats, is_temporal: bool) -> None:
    """Check the counts and ranges in float64 `records`, whose shape is already validated."""
    counts = records[:, [layout.COUNT, layout.DROPPED]]
    require_all((counts >= 0) & (counts <= 2**53), "row counts in records")
    require_all(counts % 1 == 0, "row counts in records")
    require_all(records[:, layout.HAS_INVALID_VALUE] >= 0, "fault flags in records")

    headers = records[_mark_used_series(records), : layout.SQUARE_SUM]
    require_all(np.isfinite(headers), "ranges in records")
    require_all(headers[:, layout.X_MIN] <= headers[:, layout.X_MAX], "x range in records")
    require_all(headers[:, layout.Y_MIN] <= headers[:, layout.Y_MAX], "y range in records")
    x_limits = abs(headers[:, [layout.X_MIN, layout.X_MAX]])
    rounding_errors = abs(headers[:, [layout.X_MIN_REMAINDER, layout.X_MAX_REMAINDER]])
    require_all(rounding_errors <= np.maximum(x_limits, 1), "x range in records")
    require_all(abs(headers[:, layout.ANCHOR]) <= _MAX_ANCHOR, "x anchor in records")
    exponents = abs(headers[:, layout.W_EXPONENT])
    require_all(exponents < _MAX_WEIGHT_EXPONENT, "weight exponent in records")
    if is_temporal:
        require_all(x_limits < _MAX_NANOSECONDS, "time range in records")


def validate_gram_records(records: Floats, basis: Basis, is_temporal: Sequence[bool]) -> None:
    """Check a 2-D float64 array. `is_temporal` has an item for each variable."""
    require_array(records, "records", (len(records), basis.record_width))
    validate_moment_records(records, is_temporal[0])
    is_used = _mark_used_series(records)
    require_all(np.isfinite(records).all(axis=1)[is_used], "sums or ranges in records")
    ranges = GramEquations(records, None, basis).ranges[is_used]
    ends, remainders = ranges[..., 0], ranges[..., 1]
    description = "range of an input in records"
    require_all(ends[..., 0] <= ends[..., 1], description)
    require_all(abs(remainders) <= abs(ends) * 2.0**-52, description)
    require_all(ends[:, basis.kinds == gram_layout.SINUSOID] == [-1, 1], description)
    require_all(np.isin(ends[:, basis.kinds == gram_layout.INDICATOR], [0, 1]), description)
    require_all(abs(ends[:, np.flatnonzero(is_temporal)]) < _MAX_NANOSECONDS, description)


def validate_piecewise_records(
    records: Floats, basis: Basis, pieces: Pieces, is_temporal: Sequence[bool]
) -> None:
    """As `validate_gram_records`. The knots must be those of `pieces`, and bound the rows."""
    equations, width = PiecewiseEquations(records, None, basis), basis.record_width
    knot_count = equations.piece_count - 1
    limit = MAX_KNOTS if pieces.knot_count == "auto" else pieces.knot_count or len(pieces.knots)
    is_valid = (0 if pieces.is_searched else limit) <= knot_count <= limit
    is_valid &= records.shape[1] == 2 * width + knot_count * (width + KNOT_WIDTH)
    require_field(is_valid, "records.shape", records.shape)
    validate_gram_records(equations.totals.records, basis, is_temporal)
    validate_gram_records(equations.pieces.records, basis, is_temporal)

    fields, description = equations.knot_fields, "knots in records"
    if not pieces.is_searched:
        expected = np.broadcast_to(get_knot_fields(pieces, SINGLE_SERIES), fields.shape)
        require_all(np.array_equal(fields, expected, equal_nan=True), description)
    is_present = np.isfinite(fields[..., POSITION])
    positions, remainders, low_offsets, high_offsets = fields[is_present].T
    require_all(is_present[:, 1:] <= is_present[:, :-1], description)
    require_all(fields[..., POSITION] != -np.inf, description)
    require_all(abs(remainders) <= abs(positions) * 2.0**-52, description)
    require_all(not is_temporal[0] or abs(positions) < _MAX_NANOSECONDS, description)
    require_all(~((low_offsets > 0) | (high_offsets < 0)), "knot intervals in records")
    if is_temporal[0]:
        limits = positions + np.array([low_offsets, high_offsets])
        require_all(~(abs(limits) >= _MAX_NANOSECONDS), "knot intervals in records")
    knots = fields[..., :LOW_OFFSET]
    require_all(_mark_lower(knots[:, :-1], knots[:, 1:])[is_present[:, 1:]], description)

    counts = equations.piece_records[..., layout.COUNT]
    require_all(counts.sum(axis=1) == equations.row_counts, "row counts of the pieces in records")
    is_used = (counts > 0) & _mark_used_series(records)[:, None]
    ranges = equations.pieces.ranges[:, 0].reshape(*counts.shape, 2, 2)
    lows, highs = ranges[:, :, 0], ranges[:, :, 1]
    total_lows, total_highs = equations.ranges[:, :1, 0], equations.ranges[:, :1, 1]
    is_inside = ~(_mark_lower(lows, total_lows) | _mark_lower(total_highs, highs))
    is_inside[:, 1:] &= is_present & ~_mark_lower(lows[:, 1:], knots)
    is_inside[:, :-1] &= ~is_present | _mark_lower(highs[:, :-1], knots)
    require_all(is_inside[is_used], "x range of a piece in records")


def _mark_lower(first: Floats, second: Floats) -> Array:
    """Whether `first < second`, for double-doubles along the last axis."""
    is_tied = first[..., 0] == second[..., 0]
    return np.where(is_tied, first[..., 1] < second[..., 1], first[..., 0] < second[..., 0])


def _mark_used_series(records: Floats) -> Array:
    """The ranges of an empty series, or of one with an invalid value, are never read."""
    return np.asarray((records[:, layout.COUNT] > 0) & (records[:, layout.HAS_INVALID_VALUE] == 0))


def validate_noise_rows(
    series_count: int, series: Array, matrices: Floats, parameters: Floats
) -> None:
    """Check the arguments of `NoiseModel.from_rows`."""
    require_array(series, "noise_model.series", (series.size,), np.int64)
    gaps = np.diff(series, prepend=-1, append=series_count)
    require_all(gaps > 0, "indices in noise_model.series")

    term_count = matrices.shape[2] if matrices.ndim == 3 else 0
    require_field(0 < term_count <= MAX_TERMS, "noise_model.matrices.shape", matrices.shape)
    matrix_shape = term_count + noise_layout.MAX_OUTLIERS, term_count
    require_array(matrices, "noise_model.matrices", (len(series), *matrix_shape))
    width = noise_layout.PARAMETER_WIDTH
    if parameters.ndim == 2 and parameters.shape[1] >= input_variance.KNOTS:
        width = parameters.shape[1]
        width -= (width - input_variance.KNOTS) % input_variance.KNOT_WIDTH
    require_array(parameters, "noise_model.parameters", (len(series), width))
    input_fields = parameters[:, noise_layout.PARAMETER_WIDTH :]
    require_all(np.isfinite(input_fields), "knots in noise_model.parameters")
    require_all(np.isin(input_fields[:, :2], range(MAX_TERMS)), "inputs in noise_model.parameters")
    _validate_noise_parameters(parameters)


def validate_noise_history(history_fields: Floats, series_count: int) -> None:
    require_array(history_fields, "noise_history", (series_count, model.FIELD_COUNT))


def _validate_noise_parameters(parameters: Floats) -> None:
    for column, (low, high) in _INTEGER_RANGES.items():
        is_in_range = np.isin(parameters[:, column], range(low, high + 1))
        require_all(is_in_range, f"integer in column {column} of noise_model.parameters")

    with_cycles = parameters[parameters[:, noise_layout.CYCLE_COUNT] > 0]
    divisors = with_cycles[:, [noise_layout.CYCLE_FREQUENCIES, noise_layout.DOMAIN_SCALE]]
    require_all((divisors > 0) & np.isfinite(divisors), "cycles in noise_model.parameters")

    with_outliers = parameters[parameters[:, noise_layout.OUTLIER_COUNT] > 0]
    positions = with_outliers[:, noise_layout.OUTLIER_POSITIONS : noise_layout.OUTLIER_DEVIATIONS]
    description = "outlier positions in noise_model.parameters"
    require_all(np.isfinite(with_outliers[:, noise_layout.DOMAIN]), description)
    require_all(with_outliers[:, noise_layout.DOMAIN_SCALE] > 0, description)
    require_all(abs(positions) < 2, description)
