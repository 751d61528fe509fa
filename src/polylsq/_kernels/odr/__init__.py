"""The kernel of orthogonal distance regression. `jit.signatures` explains the shape notation."""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.jit.loader import declare_kernel
from polylsq._kernels.jit.signatures import INT64, reads, writes

NOT_CONVERGED = -1  # in place of an iteration count


@declare_kernel("odr.newton.minimize_distances")
def minimize_distances(
    u: Annotated[Floats, reads("rows")],
    residuals: Annotated[Floats, reads("rows")],
    sigma_u: Annotated[Floats, reads("rows")],
    sigma_y: Annotated[Floats, reads("rows")],
    bounds: Annotated[Array, reads(">= series + 1", INT64)],
    curves: Annotated[Floats, reads("series, size * (terms + 1)")],
    out: Annotated[Floats, writes("2, rows")],
    iteration_counts: Annotated[Array, writes("series", INT64)],
    size: int,
    terms: int,
    /,
) -> int:
    """Write each row's shift in x and the slope there, in units of the row's standard deviations.

    A row of `curves` has Chebyshev series in u: the initial curve, to which `residuals` belong,
    and then the terms that may be added to it. Without terms, the curve is fixed.
    """
