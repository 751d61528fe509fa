"""The kernels that bracket and refine roots. `jit.signatures` explains the shape notation."""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.jit.loader import declare_kernel
from polylsq._kernels.jit.signatures import INT64, reads, writes

# The rows of a root finder's state. NEAR is the latest iterate, and FAR the bracket's other end.
FAR, NEAR, FAR_Y, NEAR_Y, DAMPED_FAR_Y, MIN_WIDTH = range(6)


@declare_kernel("roots.brackets.advance_brackets")
def advance_brackets(
    state: Annotated[Floats, writes("6, roots")],
    rows: Annotated[Array, writes("roots", INT64)],
    x: Annotated[Floats, writes("roots")],
    y: Annotated[Floats, reads("<= roots")],
    solutions: Annotated[Floats, writes("roots")],
    step: int,
    /,
) -> int:
    """Narrow the first brackets with the values `y` at `x`, which step 0 does not read.

    Move the unfinished brackets, their `rows` and their next `x` to the front, and return their
    count. The others are written to `solutions`.
    """


@declare_kernel("roots.brackets.bracket_limits")
def bracket_limits(
    x: Annotated[Floats, reads("readings")],
    y: Annotated[Floats, reads("readings")],
    grid: Annotated[Floats, reads("readings or 1, points")],
    values: Annotated[Floats, reads("readings or 1, points")],
    half_widths: Annotated[Floats, reads("readings or 1, points")],
    is_searched: Annotated[Floats, reads("readings or 1, points")],
    out: Annotated[Floats, writes("2, 2 * readings")],
    points: int,
    /,
) -> int:
    """Write the outer and inner ends of a bracket of each lower limit, then of each upper one.

    A limit lies beyond the root `x`, and beyond every searched point whose band contains `y`.
    The outer end is NaN if no point beyond those excludes `y`.
    """
