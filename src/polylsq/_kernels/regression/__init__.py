"""The kernels of global least squares. `jit.signatures` explains the shape notation.

The function that each declaration names documents its parameters. `records` defines the records,
`batching` segments, `domain` ticks and `grouping` tokens.
"""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.jit.loader import declare_kernel
from polylsq._kernels.jit.signatures import FLOAT32, FLOAT64, INT64, reads, writes
from polylsq._kernels.regression import records
from polylsq._kernels.regression import records as robust_layout
from polylsq._kernels.regression.noise import layout

TEXT_PADDING = 16  # the bytes of one vector, which may extend past the last key
_UINT8 = "B"
_NUMERIC = FLOAT64 + FLOAT32 + INT64
_MATRIX_ROWS = f"(terms + {layout.MAX_OUTLIERS} * has_terms)"
_MIN_MOMENTS_WIDTH = records.get_moments_width(0)

_Column = Annotated[Array, reads("rows, series or 1", _NUMERIC, "any")]
_SingleColumn = Annotated[Array, reads("rows, 1", _NUMERIC, "any")]
_Tokens = Annotated[Array, reads("rows", INT64, "any")]
_Indices = Annotated[Array, reads("_", INT64)]
_SeriesBounds = Annotated[Array, reads(">= series + 1", INT64)]
_OptionalRecords = Annotated[Floats, reads("series, _", optional=True)]
_Requests = Annotated[Floats, reads(f"series, >= {layout.CURVE}")]


@declare_kernel("regression.moments.accumulate_moments")
def accumulate_moments(
    x: _Column,
    y: Annotated[Array, reads("rows, series", _NUMERIC, "any")],
    w: _Column,
    bounds: Annotated[Array, reads("bound_count", INT64)],
    out: Annotated[Floats, writes(f"series * (bound_count - 1), >= {_MIN_MOMENTS_WIDTH}")],
    tick: float,
    weighting: int,
    sums_residuals: int,
    /,
) -> int:
    """Write the moments of each segment of each series."""


@declare_kernel("regression.merging.merge_moments")
def merge_moments(
    moments: Annotated[Floats, writes(f"_, >= {_MIN_MOMENTS_WIDTH}")], bounds: _Indices, /
) -> int:
    """Add the records between each pair of bounds into the first of them."""


@declare_kernel("regression.solver.solve_moments")
def solve_moments(
    moments: Annotated[Floats, reads(f"series, >= {_MIN_MOMENTS_WIDTH}")],
    settings: Annotated[Floats, reads(f">= {records.UNIT_REMAINDER + 1}")],
    powers: Annotated[Array, reads("_", INT64, optional=True)],
    bases: _OptionalRecords,
    refined_ssr: _OptionalRecords,
    adjustments: _OptionalRecords,
    term_counts: Annotated[Floats, reads("series", strides="any", optional=True)],
    out: Annotated[Floats, writes(f"series, >= {records.COEF}")],
    /,
) -> int:
    """Write each series' solution. The result is nonzero if any failed or has an inaccurate SSR."""


@declare_kernel("regression.evaluation.evaluate_curves")
def evaluate_curves(
    curves: Annotated[Floats, reads(f"series, >= {records.CURVE_COEFFICIENTS} + 2 * size")],
    x: _Column,
    y: _Column,
    bounds: _Indices,
    out: Annotated[Floats, writes("rows, series", strides="any")],
    tick: float,
    size: int,
    quantity: int,
    /,
) -> int:
    """Write a column of values, residuals or norms for each curve."""


@declare_kernel("regression.evaluation.evaluate_curves_by_row")
def evaluate_curves_by_row(
    curves: Annotated[Floats, reads(f"_, >= {records.CURVE_COEFFICIENTS} + 2 * size")],
    curve_indices: Annotated[Array, reads("rows", INT64)],
    x: _SingleColumn,
    y: _SingleColumn,
    bounds: _Indices,
    out: Annotated[Floats, writes("rows, 1", strides="any")],
    tick: float,
    size: int,
    quantity: int,
    /,
) -> int:
    """Write a value, residual or norm for each row, from the curve that its index selects."""


@declare_kernel("regression.evaluation.differentiate_curves")
def differentiate_curves(
    curves: Annotated[Floats, writes(f"_, >= {records.CURVE_COEFFICIENTS} + 2 * size")],
    size: int,
    unit_high: float,
    unit_low: float,
    /,
) -> int:
    """Replace each curve by its derivative."""


@declare_kernel("regression.grouping.mark_tokens")
def mark_tokens(
    tokens: _Tokens, base: int, first_row: int, token_rows: Annotated[Array, writes("_", INT64)], /
) -> int:
    """Write the index of a row that contains each token whose entry in `token_rows` is -1."""


@declare_kernel("regression.grouping.factorize_tokens")
def factorize_tokens(
    tokens: _Tokens,
    table: Annotated[Array, writes("_, 2", INT64)],
    table_bits: int,
    progress: Annotated[Array, writes("2", INT64)],
    codes: Annotated[Array, writes("rows", INT64)],
    token_rows: Annotated[Array, writes("rows", INT64)],
    /,
) -> int:
    """Number the tokens in order of first appearance, until `table` is half full."""


@declare_kernel("regression.text_keys.find_byte_ranges")
def find_byte_ranges(
    text: Annotated[Array, reads("_", _UINT8)],
    lengths: _Indices,
    minima: Annotated[Array, writes("width", _UINT8)],
    maxima: Annotated[Array, writes("width", _UINT8)],
    /,
) -> int:
    """Update the range of the keys' bytes at each index. The byte arrays need `TEXT_PADDING`."""


@declare_kernel("regression.text_keys.encode_text")
def encode_text(
    text: Annotated[Array, reads("_", _UINT8)],
    lengths: Annotated[Array, reads("rows", INT64)],
    digits: Annotated[Array, reads("_, 3", INT64)],
    tokens: Annotated[Array, writes("rows", INT64)],
    /,
) -> int:
    """Write each key as a mixed-radix number."""


@declare_kernel("regression.grouping.count_bins")
def count_bins(
    tokens: _Tokens,
    base: int,
    ranks: _Indices,
    shift: int,
    counts: Annotated[Array, writes("_", INT64)],
    /,
) -> int:
    """Count the rows in each bin of 2**shift groups."""


@declare_kernel("regression.grouping.fill_bins")
def fill_bins(
    tokens: _Tokens,
    base: int,
    ranks: _Indices,
    shift: int,
    offsets: Annotated[Array, writes("_", INT64)],
    x: Annotated[Array, reads("rows, 1", FLOAT64 + INT64, "any")],
    y: Annotated[Floats, reads("rows, 1", strides="any")],
    w: Annotated[Floats, reads("rows, 1", strides="any")],
    has_weights: int,
    out: Annotated[Floats, writes("_, >= 2 + has_weights", strides="any")],
    /,
) -> int:
    """Copy each row to the next offset of its bin."""


@declare_kernel("regression.robust.compute_pseudo_observations")
def compute_pseudo_observations(
    design: Annotated[Floats, reads("terms, rows")],
    y: Annotated[Floats, reads("rows")],
    root_weights: Annotated[Floats, reads("rows", optional=True)],
    bounds: _SeriesBounds,
    out: Annotated[Floats, writes("rows")],
    statistics: Annotated[Floats, writes(f"series, {robust_layout.STATISTICS_WIDTH}")],
    loss: int,
    sigma: float,
    has_constant: int,
    has_levels: int,
    /,
) -> int:
    """Write the pseudo-observations and statistics of each series' robust fit."""


@declare_kernel("regression.robust.compute_sandwich_meat")
def compute_sandwich_meat(
    design: Annotated[Floats, reads("terms, rows")],
    residuals: Annotated[Floats, reads("rows")],
    bounds: _SeriesBounds,
    lags: Annotated[Array, reads("series", INT64, "any")],
    out: Annotated[Floats, writes("series, terms * terms")],
    /,
) -> int:
    """Write the lower triangle of the middle matrix of each series' sandwich covariance."""


@declare_kernel("regression.incomplete_beta.evaluate_incomplete_beta")
def evaluate_incomplete_beta(
    arguments: Annotated[Floats, reads("count, 3")],
    out: Annotated[Floats, writes("count")],
    /,
) -> int:
    """Write I_x(a, b) for each row of `arguments`: a, b and the odds (1 - x) / x."""


@declare_kernel("regression.noise.analysis.analyze_series")
def analyze_noise(
    rows: Annotated[Floats, reads("_, _", optional=True)],
    bounds: Annotated[Array, reads(">= series + 1", INT64, optional=True)],
    bins: _OptionalRecords,
    requests: _Requests,
    bases: _OptionalRecords,
    out: Annotated[Floats, writes(f"series, {layout.PARAMETER_WIDTH} + {_MATRIX_ROWS} * terms")],
    indices: Annotated[Array, writes("series", INT64)],
    terms: int,
    mode: int,
    is_automatic: int,
    allows_variance_function: int,
    allows_correlation: int,
    has_terms: int,
    /,
) -> int:
    """Estimate each series' noise model, and return the count of rows written to `out`."""


@declare_kernel("regression.noise.cells.accumulate_bins")
def accumulate_noise_bins(
    rows: Annotated[Floats, reads("_, row_count")],
    indices: Annotated[Array, reads("row_count", INT64, optional=True)],
    requests: _Requests,
    edges: _OptionalRecords,
    bins: Annotated[Floats, writes(f"series, >= {layout.CELL_WIDTH}")],
    /,
) -> int:
    """Add each row to a bin of its series."""


@declare_kernel("regression.noise.variance.evaluate_variances")
def evaluate_variances(
    parameters: Annotated[Floats, reads(f"_, >= {layout.PARAMETER_WIDTH}")],
    indices: Annotated[Array, reads("count", INT64)],
    positions: Annotated[Floats, reads("count")],
    out: Annotated[Floats, writes("*count", strides="contiguous elements")],
    /,
) -> int:
    """Write the variance at each position, from the row of `parameters` that its index selects."""
