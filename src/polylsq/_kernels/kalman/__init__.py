"""The kernels of the fixed-interval smoother. `jit.signatures` explains the shape notation."""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.jit import LANES
from polylsq._kernels.jit.loader import declare_kernel, declare_variant
from polylsq._kernels.jit.signatures import FLOAT64, INT64, reads, writes
from polylsq._kernels.kalman import fields

_FACTOR_SIZE = "2 * terms * (terms + 1)"
_Nodes = Annotated[Floats, reads(f"cells, {fields.NODE_WIDTH}", strides="contiguous elements")]
_Cursors = Annotated[Array, reads(f"tiles * {LANES}, {fields.CURSOR_WIDTH}", INT64)]
_Ratios = Annotated[Floats, reads(f"tiles, {LANES}")]
_Results = Annotated[Floats, writes("cells, orders", strides="contiguous elements")]


@declare_kernel("kalman.nodes.collect_nodes")
def collect_nodes(
    x: Annotated[Array, reads("rows", FLOAT64 + INT64, "any")],
    y: Annotated[Floats, reads("rows, columns", strides="any")],
    w: Annotated[Floats, reads("rows, columns or 1", strides="any")],
    bounds: Annotated[Array, reads("_", INT64, "any")],
    nodes: Annotated[
        Floats, writes(f"rows * columns, {fields.NODE_WIDTH}", strides="contiguous elements")
    ],
    summaries: Annotated[Floats, writes(f"_, {fields.SUMMARY_WIDTH}")],
    first_series: int,
    term_count: int,
    keeps_empty: int,
    /,
) -> int:
    """Write the nodes and the summary of each series from `first_series`."""


def _filter_nodes(
    nodes: _Nodes,
    cursors: _Cursors,
    ratios: _Ratios,
    states: Annotated[Floats, writes(f"tiles, {LANES} * ({fields.FACTOR} + {_FACTOR_SIZE})")],
    checkpoints: Annotated[Floats, writes(f"_, {_FACTOR_SIZE}", optional=True)],
    first: int,
    last: int,
    terms: int,
    /,
) -> int:
    """Advance the state of each tile from the position `first` of its cursors to `last`."""


def _smooth_blocks(
    nodes: _Nodes,
    cursors: _Cursors,
    ratios: _Ratios,
    checkpoints: Annotated[Floats, reads(f"_, {_FACTOR_SIZE}")],
    scales: Annotated[Floats, reads("_, 2 * orders")],
    value: _Results,
    stderr: _Results,
    first_order: int,
    terms: int,
    /,
) -> int:
    """Write the smoothed derivatives at the nodes of each cursor."""


# By term count. A constant one lets LLVM unroll the loops, and None serves every other.
filter_nodes = {
    terms: declare_variant(_filter_nodes, "kalman.two_filter.filter_nodes", fixed_terms=terms)
    for terms in (2, 3, None)
}
smooth_blocks = {
    terms: declare_variant(_smooth_blocks, "kalman.two_filter.smooth_blocks", fixed_terms=terms)
    for terms in (2, 3, None)
}
