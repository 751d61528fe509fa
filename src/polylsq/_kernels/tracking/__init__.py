"""The kernels of the recursive filters. `jit.signatures` explains the shape notation.

`layout` describes the `state`, `ring` and `settings` arrays.
"""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.jit import LANES
from polylsq._kernels.jit.loader import declare_kernel, declare_variant
from polylsq._kernels.jit.signatures import FLOAT64, INT8, INT64, reads, writes
from polylsq._kernels.tracking import layout

_STATE_WIDTH = f">= {LANES * layout.get_row_vectors(1)}"
_STATE_SHAPE = f"1 + (axes + {LANES - 1}) // {LANES} * {layout.GROUP_ROWS}, {_STATE_WIDTH}"

_Ring = Annotated[Floats, writes("_, _", optional=True)]
_Settings = Annotated[Floats, reads(f">= {layout.SHRINKAGE + 1}")]
_Times = Annotated[Array, reads("rows, 1 or 2", FLOAT64 + INT64, "any")]  # 2 for double-doubles
_States = Annotated[Floats, writes("rows, axes, _", strides="contiguous elements", optional=True)]
_Dof = Annotated[Floats, writes("rows, axes", strides="contiguous elements", optional=True)]


def _track_rows(
    state: Annotated[Floats, writes(_STATE_SHAPE)],
    ring: _Ring,
    settings: _Settings,
    gate_limits: Annotated[Floats, reads(f"axes, {layout.GATE_STEPS + 2}", optional=True)],
    x: _Times,
    y: Annotated[Floats, reads("rows, axes", strides="any")],
    w: Annotated[Floats, reads("rows, axes or 1", strides="any")],
    bounds: Annotated[Array, reads("_", INT64, "any", optional=True)],
    value: _States,
    stderr: _States,
    dof: _Dof,
    bias: _States,
    statuses: Annotated[Array, writes("rows", INT8, "any", optional=True)],
    /,
) -> int:
    """Update `state` with each row and write its results. Returns the status of the last row."""


# A constant term count lets LLVM unroll the loops, and a scalar variant computes only lane 0 (see
# `lanes`). The results are bit-identical.
_TRACK = "tracking.tracker.track_rows"
track_linear = declare_variant(_track_rows, _TRACK, ring=None, fixed_terms=2, is_scalar=1)
track_quadratic = declare_variant(_track_rows, _TRACK, ring=None, fixed_terms=3, is_scalar=1)
track_any_degree = declare_variant(_track_rows, _TRACK, ring=None, fixed_terms=None, is_scalar=1)
track_axes = declare_variant(_track_rows, _TRACK, ring=None, fixed_terms=None, is_scalar=None)
track_window = declare_variant(_track_rows, _TRACK, fixed_terms=None, is_scalar=None)


@declare_kernel("tracking.tracker.predict_states")
def predict_states(
    state: Annotated[Floats, reads(_STATE_SHAPE)],
    settings: _Settings,
    at: _Times,
    value: _States,
    stderr: _States,
    dof: _Dof,
    bias: _States,
    cov: Annotated[
        Floats, writes("rows, axes, _, _", strides="contiguous elements", optional=True)
    ],
    statistics: Annotated[
        Floats, writes(f"axes, {layout.STATISTICS_WIDTH}", strides="contiguous elements")
    ],
    /,
) -> int:
    """Write the predicted state at each time."""


@declare_kernel("tracking.window.restore_derived_fields")
def restore_derived_fields(
    state: Annotated[Floats, writes(f"_, {_STATE_WIDTH}")], ring: _Ring, settings: _Settings, /
) -> int:
    """Recompute the parts of `state` and `ring` that a saved tracker omits."""
