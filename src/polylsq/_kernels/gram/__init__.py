"""The kernels of models with several variables, covariates or seasonal terms.

`layout` defines inputs, the basis and the records. `inputs` has a row for each input and a column
for each row of data. `remainders` has the rounding errors of the first few inputs, if they are
times or integers.
"""
# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.gram import layout
from polylsq._kernels.jit.loader import declare_kernel
from polylsq._kernels.jit.signatures import FLOAT32, FLOAT64, INT64, reads, writes
from polylsq._kernels.regression import records

_Inputs = Annotated[Floats, reads("input_count, rows")]
_Remainders = Annotated[Floats, reads("<= input_count, rows", optional=True)]
_OptionalColumn = Annotated[Floats, reads("rows", optional=True)]
_FloatColumn = Annotated[Array, reads("rows", FLOAT64 + FLOAT32, "any")]
_Kinds = Annotated[Array, reads("input_count", INT64)]
_Recipe = Annotated[Array, reads(f"size, {layout.RECIPE_WIDTH}", INT64)]
_Chains = Annotated[Array, reads(f"_, >= {layout.CHAIN_COLUMNS}", INT64, optional=True)]
_Pairs = Annotated[Array, reads(f"_, {layout.PAIR_WIDTH}", INT64)]
_Identities = Annotated[Floats, reads(f"_, {layout.IDENTITY_WIDTH}", optional=True)]
_GRAM_WIDTH = f"{layout.RANGES} + {layout.RANGE_WIDTH} * input_count + (size + 1) * (size + 2)"


@declare_kernel("gram.inputs.convert_positions")
def convert_positions(
    x: Annotated[Array, reads("rows", FLOAT64 + INT64)],
    tick: float,
    rounded: Annotated[Floats, writes("rows")],
    remainders: Annotated[Floats, writes("rows")],
    /,
) -> int:
    """Write x·tick as a double-double."""


@declare_kernel("gram.inputs.write_sinusoids")
def write_sinusoids(
    x: Annotated[Floats, reads("rows")],
    remainders: _OptionalColumn,
    period: Annotated[Floats, reads("4")],
    out: Annotated[Floats, writes("_, rows")],
    /,
) -> int:
    """Write the sine and then the cosine of each harmonic to the rows of `out`."""


@declare_kernel("gram.inputs.compute_maps")
def compute_maps(
    ranges: Annotated[Floats, reads(f"count, {layout.RANGE_WIDTH}")],
    out: Annotated[Floats, writes("count, 3")],
    /,
) -> int:
    """Write the anchor, centre and scale of each range."""


@declare_kernel("gram.accumulation.accumulate_gram")
def accumulate_gram(
    inputs: _Inputs,
    remainders: _Remainders,
    y: Annotated[Floats, reads("rows")],
    w: _OptionalColumn,
    bounds: Annotated[Array, reads("segments + 1", INT64)],
    kinds: _Kinds,
    recipe: _Recipe,
    pairs: _Pairs,
    identities: _Identities,
    out: Annotated[Floats, writes(f"segments, {_GRAM_WIDTH}")],
    design: Annotated[Floats, writes("2 * size, rows", optional=True)],
    weighting: int,
    /,
) -> int:
    """Write a Gram record for the rows between each two bounds."""


@declare_kernel("gram.accumulation.accumulate_points")
def accumulate_points(
    a: _FloatColumn,
    b: _FloatColumn,
    c: _FloatColumn,
    y: _FloatColumn,
    bounds: Annotated[Array, reads("segments + 1", INT64)],
    kinds: _Kinds,
    recipe: _Recipe,
    pairs: _Pairs,
    identities: _Identities,
    input_buffer: Annotated[Floats, writes("input_count, capacity")],
    y_buffer: Annotated[Floats, writes("capacity")],
    empty: Annotated[Floats, reads("0")],
    out: Annotated[Floats, writes(f"segments, {_GRAM_WIDTH}")],
    /,
) -> int:
    """Write a Gram record for each segment, which must fit the buffers in whole vectors."""


@declare_kernel("gram.shared_design.accumulate_series")
def accumulate_shared_design(
    y: Annotated[Array, reads("rows, series", FLOAT64 + FLOAT32 + INT64, "any")],
    design: Annotated[Floats, reads("rows, 2 * size")],
    shared: Annotated[Floats, reads(f"1, {_GRAM_WIDTH}")],
    inputs: _Inputs,
    remainders: _Remainders,
    orders: Annotated[Array, reads("input_count + 1, _", INT64)],
    kinds: _Kinds,
    chains: _Chains,
    pairs: _Pairs,
    identities: _Identities,
    out: Annotated[Floats, writes(f"series, {_GRAM_WIDTH}")],
    size: int,
    /,
) -> int:
    """Write the record of each series, or a NaN count if it needs `accumulate_gram`."""


@declare_kernel("gram.lines.combine_lines")
def combine_lines(
    moments: Annotated[Floats, reads(f"rows, >= {records.get_moments_width(0)}")],
    total: Annotated[Floats, reads(f"1, >= {records.get_moments_width(0)}")],
    inputs: _Inputs,
    remainders: _Remainders,
    counts: Annotated[Floats, reads("rows")],
    kinds: _Kinds,
    recipe: _Recipe,
    orders: Annotated[Array, reads("size", INT64)],
    out: Annotated[Floats, writes(f"1, {_GRAM_WIDTH}")],
    variable: int,
    /,
) -> int:
    """Write the Gram record of a grid, from the moments of its lines."""


@declare_kernel("gram.lines.evaluate_lines")
def evaluate_lines(
    surface: Annotated[Floats, reads("1, >= 3 * input_count + 1 + 2 * size")],
    inputs: _Inputs,
    remainders: _Remainders,
    positions: Annotated[Floats, reads("input_count, length")],
    position_remainders: Annotated[Floats, reads("<= input_count, length", optional=True)],
    y: Annotated[Floats, reads("rows, length", optional=True)],
    recipe: _Recipe,
    orders: Annotated[Array, reads("size", INT64)],
    out: Annotated[Floats, writes("rows, length")],
    variable: int,
    /,
) -> int:
    """Write the values of a surface on the lines of a grid, or the residuals if `y` is given."""


@declare_kernel("gram.merging.merge_gram")
def merge_gram(
    sums: Annotated[Floats, writes(f"_, {_GRAM_WIDTH}")],
    targets: Annotated[Array, reads("pairs", INT64)],
    sources: Annotated[Array, reads("pairs", INT64)],
    chains: _Chains,
    input_count: int,
    size: int,
    /,
) -> int:
    """Add each record in `sources` to its record in `targets`."""


@declare_kernel("gram.solver.solve_gram")
def solve_gram(
    sums: Annotated[Floats, reads(f"series, {_GRAM_WIDTH}")],
    settings: Annotated[Floats, reads(f">= {records.KNOWN_SIGMA + 1}")],
    kinds: _Kinds,
    domains: Annotated[Floats, reads(f"input_count, {layout.DOMAIN_WIDTH}")],
    chains: _Chains,
    reported: Annotated[Array, reads("_", INT64)],
    bases: Annotated[Floats, reads("_, term_count * (2 * size + 1)")],
    basis_indices: Annotated[Array, reads("series", INT64)],
    refined_ssr: Annotated[Floats, reads("series, term_count", optional=True)],
    adjustments: Annotated[Floats, reads("series, 2 * term_count", optional=True)],
    term_counts: Annotated[Floats, reads("series", strides="any", optional=True)],
    out: Annotated[Floats, writes(f"series, >= {records.COEF}")],
    term_count: int,
    size: int,
    /,
) -> int:
    """Write each series' solution. The result is nonzero if any failed or has an inaccurate SSR."""


@declare_kernel("gram.evaluation.evaluate_surfaces")
def evaluate_surfaces(
    surfaces: Annotated[Floats, reads("_, >= 3 * input_count + 1 + 2 * size")],
    series: Annotated[Array, reads("rows", INT64, optional=True)],
    inputs: _Inputs,
    remainders: _Remainders,
    y: _OptionalColumn,
    recipe: _Recipe,
    out: Annotated[Floats, writes("_, rows")],
    quantity: int,
    /,
) -> int:
    """Write the values, the residual or the norm of each row's stack of surfaces."""


@declare_kernel("gram.evaluation.differentiate_surfaces")
def differentiate_surfaces(
    surfaces: Annotated[Floats, writes("_, >= 3 * input_count + 1 + 2 * size")],
    chains: _Chains,
    rotations: Annotated[Floats, reads("_, 3", optional=True)],
    variable: int,
    input_count: int,
    size: int,
    unit_high: float,
    unit_low: float,
    /,
) -> int:
    """Replace each surface by its derivative with respect to one variable."""
