"""The kernels of monotonic fits. `jit.signatures` explains the shape notation."""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.jit.loader import declare_kernel
from polylsq._kernels.jit.signatures import INT64, reads, writes

MARGIN = 2.0**-47  # the least slope, relative to the sum of the magnitudes that form it


@declare_kernel("monotonic.minima.find_minima")
def find_minima(
    slopes: Annotated[Floats, reads("segments, >= 1")],
    limits: Annotated[Floats, reads("segments, 2")],
    out: Annotated[Floats, writes("segments, 2")],
    /,
) -> int:
    """Write a lower bound on each Chebyshev series, and where it is attained."""


@declare_kernel("monotonic.projection.solve_shifts")
def solve_shifts(
    slopes: Annotated[Floats, reads("series, segments * size * (terms + 1)")],
    limits: Annotated[Floats, reads("series, 2 * segments")],
    out: Annotated[Floats, writes("series, terms")],
    segments: int,
    size: int,
    /,
) -> int:
    """Write the shortest shifts that make every slope nonnegative, or NaN if there are none."""


@declare_kernel("monotonic.medians.compute_medians")
def compute_medians(
    residuals: Annotated[Floats, reads("_")],
    bounds: Annotated[Array, reads("series + 1", INT64)],
    out: Annotated[Floats, writes("series")],
    /,
) -> int:
    """Write the median absolute residual of each series, which must have rows."""
