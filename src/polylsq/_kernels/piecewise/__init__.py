"""The kernels of piecewise polynomials. Each piece has a Gram record: see `_kernels.gram`."""
# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.gram import layout
from polylsq._kernels.jit.loader import declare_kernel
from polylsq._kernels.jit.signatures import FLOAT32, FLOAT64, INT64, reads, writes
from polylsq._kernels.regression import records

_GRAM_WIDTH = f"{layout.RANGES} + {layout.RANGE_WIDTH} * input_count + (size + 1) * (size + 2)"


@declare_kernel("piecewise.locating.locate_pieces")
def locate_pieces(
    knots: Annotated[Floats, reads("_, 2 * piece_count")],
    series: Annotated[Array, reads("rows", INT64, optional=True)],
    x: Annotated[Floats, reads("rows")],
    remainders: Annotated[Floats, reads("rows", optional=True)],
    out: Annotated[Array, writes("rows", INT64)],
    piece_count: int,
    /,
) -> int:
    """Write each row's series index times `piece_count`, plus the index of its piece."""


@declare_kernel("piecewise.locating.find_piece_bounds")
def find_piece_bounds(
    starts: Annotated[Floats, reads("piece_count, 2")],
    x: Annotated[Array, reads("rows", FLOAT64 + FLOAT32 + INT64, "any")],
    tick: float,
    out: Annotated[Array, writes("piece_count + 1", INT64)],
    /,
) -> int:
    """Write the first row of each piece, and the row count. The result is 1 if x is unsorted."""


@declare_kernel("piecewise.conversion.convert_moments")
def convert_moments(
    moments: Annotated[Floats, reads(f"count, {records.get_moments_width(0)} + 7 * degree")],
    out: Annotated[
        Floats, writes(f"count, {layout.get_sums_offset(1)} + (degree + 2) * (degree + 3)")
    ],
    degree: int,
    /,
) -> int:
    """Write the Gram record of each moments record."""


@declare_kernel("piecewise.solver.solve_pieces")
def solve_pieces(
    totals: Annotated[Floats, reads(f"series, {_GRAM_WIDTH}")],
    pieces: Annotated[Floats, reads(f"series * piece_count, {_GRAM_WIDTH}")],
    breakpoints: Annotated[Floats, reads("series, 2 * piece_count + 2")],
    settings: Annotated[Floats, reads(f">= {records.KNOWN_SIGMA + 1}")],
    kinds: Annotated[Array, reads("input_count", INT64)],
    domains: Annotated[Floats, reads(f"input_count, {layout.DOMAIN_WIDTH}")],
    chains: Annotated[Array, reads(f"_, >= {layout.CHAIN_COLUMNS}", INT64, optional=True)],
    reported: Annotated[Array, reads("_", INT64)],
    columns: Annotated[Array, reads("_", INT64)],
    points: Annotated[Floats, reads("_, size")],
    refined_ssr: Annotated[Floats, reads("series, 1", optional=True)],
    shifts: Annotated[Floats, reads("series, term_count", optional=True)],
    projections: Annotated[Floats, writes("series, term_count + 1")],
    out: Annotated[Floats, writes(f"series * piece_count, >= {records.COEF}")],
    piece_count: int,
    term_count: int,
    size: int,
    multiplicity: int,
    lost_dof: int,
    is_dense: int,
    /,
) -> int:
    """Write a solution record for each piece of each series."""
