"""The kernels of the search for knots. `jit.signatures` explains the shape notation.

`factors` describes a factor, and `width` is its number of columns: `terms` powers of x, the shared
columns and y. `free_terms` is the number of coefficients that may change at a knot.
"""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.jit import LANES
from polylsq._kernels.jit.loader import declare_kernel, declare_variant
from polylsq._kernels.jit.signatures import INT64, reads, writes

_SIZE = "width * width + 1"
_Rows = Annotated[Floats, reads("rows, width - terms + 2")]  # x, weight, shared columns, y
_Tree = Annotated[Floats, reads(f"_, {_SIZE}")]


@declare_kernel("knots.factors.build_tree")
def build_tree(
    rows: _Rows,
    tree: Annotated[Floats, writes(f"_, {_SIZE}")],
    first: int,
    last: int,
    terms: int,
    width: int,
    /,
) -> int:
    """Write the nodes from `last` - 1 down to `first`."""


@declare_kernel("knots.factors.factor_cells")
def factor_cells(
    rows: _Rows,
    tree: _Tree,
    bounds: Annotated[Array, reads("cells + 1", INT64)],
    cells: Annotated[Floats, writes(f"cells, {_SIZE}")],
    terms: int,
    width: int,
    /,
) -> int:
    """Write the factor of the rows between each pair of consecutive `bounds`."""


def _sweep_grid(
    positions: Annotated[Floats, reads("nodes")],
    cells: Annotated[Floats, reads(f"nodes - 1, {_SIZE}")],
    predecessor_counts: Annotated[Array, reads("nodes", INT64)],
    windows: Annotated[Array, reads("layers, 2", INT64)],
    lookahead: Annotated[Floats, reads(f"layers * nodes, {_SIZE}", optional=True)],
    messages: Annotated[Floats, writes(f"layers * nodes, {_SIZE}", optional=True)],
    message_tiles: Annotated[Floats, writes(f"layers * tiles, {LANES} * ({_SIZE})", optional=True)],
    piece_tiles: Annotated[Floats, writes(f"tiles, {LANES} * ({_SIZE})")],
    costs: Annotated[Floats, writes(f"layers, {LANES} * tiles")],
    parents: Annotated[Array, writes("layers, nodes", INT64)],
    first: int,
    last: int,
    free_terms: int,
    terms: int,
    width: int,
    /,
) -> int:
    """Advance the dynamic programme from the node `first` to `last`."""


def _refine_knots(
    rows: _Rows,
    tree: _Tree,
    distinct_x: Annotated[Floats, reads("distinct")],
    starts: Annotated[Array, reads("distinct + 1", INT64)],
    min_ends: Annotated[Array, reads("distinct + 1", INT64)],
    knots: Annotated[Floats, writes("_")],
    solution: Annotated[Floats, writes("width - terms")],
    fixed_knot: int,
    max_iterations: int,
    tolerance: float,
    free_terms: int,
    terms: int,
    width: int,
    /,
) -> int:
    """Move `knots` to a local minimum, and write the shared coefficients and the SSR."""


# By (terms, width). Constants let LLVM unroll the loops at low degrees, and None serves the rest.
sweep_grid = {
    (1, 2): declare_variant(_sweep_grid, "knots.grid.sweep_grid", terms=1, width=2),
    (2, 3): declare_variant(_sweep_grid, "knots.grid.sweep_grid", terms=2, width=3),
    None: declare_variant(_sweep_grid, "knots.grid.sweep_grid"),
}
refine_knots = {
    (2, 3): declare_variant(_refine_knots, "knots.refinement.refine_knots", terms=2, width=3),
    None: declare_variant(_refine_knots, "knots.refinement.refine_knots"),
}
