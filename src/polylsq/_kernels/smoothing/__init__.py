"""The kernels of local regression. `jit.signatures` explains the shape notation.

A run is the rows between two `bounds`, which no window crosses (see `windows`). The function that
each declaration names documents its parameters.
"""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.jit.loader import declare_kernel, declare_variant
from polylsq._kernels.jit.signatures import FLOAT64, INT8, INT64, UINT64, reads, writes
from polylsq._kernels.smoothing import kernel_layout, layout

_X = Annotated[Array, reads("rows", FLOAT64 + INT64)]
_Values = Annotated[Floats, reads("series, rows")]
_Bounds = Annotated[Array, reads("_", INT64)]
_Derivatives = Annotated[Floats, writes("series, derivatives, rows", strides="contiguous elements")]


@declare_kernel("smoothing.windows.find_window_edges")
def find_window_edges(
    x: _X,
    bounds: _Bounds,
    run_index: int,
    first_row: int,
    window_rows: int,
    max_distances: Annotated[Array, reads(">= 2", FLOAT64 + UINT64)],
    is_trailing: int,
    edges: Annotated[Array, writes("2, <= rows - first_row", INT64)],
    /,
) -> int:
    """Write the start and end of each row's window, and return the maximum window length."""


def _fit_windows(
    x: _X,
    y: _Values,
    w: Annotated[Floats, reads("series or 1, rows", optional=True)],
    edges: Annotated[Array, reads("2, <= rows - first_row", INT64)],
    settings: Annotated[Floats, reads(f">= {layout.SHRINKAGE + 1}")],
    value: _Derivatives,
    stderr: _Derivatives,
    bias: _Derivatives,
    dof: Annotated[Floats, writes("series, rows")],
    status: Annotated[Array, writes("series, rows", INT8)],
    first_row: int,
    max_window_length: int,
    /,
) -> int:
    """Fit windows, and return the total length of those that need a more precise kernel."""


_SWEEP = "smoothing.sweep.sweep_windows"
fit_windows_float64 = tuple(
    declare_variant(_fit_windows, _SWEEP, float64_degree=degree)
    for degree in range(layout.MAX_FLOAT64_DEGREE + 1)
)
fit_windows_double_double = declare_variant(_fit_windows, _SWEEP, float64_degree=None)
refit_windows = declare_variant(_fit_windows, "smoothing.refit.refit_windows")


@declare_kernel("smoothing.convolution.convolve_polynomial")
def convolve_polynomial(
    y: Annotated[Floats, reads("segments, length")],
    out: Annotated[Floats, writes("segments, <= length")],
    differences: Annotated[Floats, reads("2, _")],
    zero_threshold: float,
    scale: float,
    /,
) -> int:
    """Filter evenly spaced values, and return whether any result is NaN."""


@declare_kernel("smoothing.windows.compute_window_medians")
def compute_window_medians(
    values: _Values,
    edges: Annotated[Array, reads("2, windows", INT64)],
    max_window_length: int,
    out: Annotated[Floats, writes("series, windows")],
    /,
) -> int:
    """Write the median of each window, ignoring NaN."""


@declare_kernel("smoothing.windows.estimate_quantization_steps")
def estimate_quantization_steps(
    values: _Values,
    bounds: _Bounds,
    is_trailing: int,
    out: Annotated[Floats, writes("series, rows")],
    /,
) -> int:
    """Write the step that each run's values are rounded to, or 0."""


_Targets = Annotated[Array, reads("targets", FLOAT64 + INT64)]


@declare_kernel("smoothing.kernel_edges.find_kernel_edges")
def find_kernel_edges(
    x: _X,
    bounds: Annotated[Array, reads("bound_count", INT64)],
    targets: _Targets,
    target_bounds: Annotated[Array, reads("bound_count", INT64)],
    row_counts: Annotated[Array, reads("bound_count - 1", INT64, optional=True)],
    fixed_bandwidth: float,
    is_trailing: int,
    edges: Annotated[Array, writes(f"{kernel_layout.EDGE_COUNT}, targets", INT64)],
    bandwidths: Annotated[Floats, writes("2, targets")],
    /,
) -> int:
    """Write the bandwidth of each target, and the range of its samples."""


def _fit_kernel_windows(
    x: _X,
    y: Annotated[Floats, reads("1, rows")],
    w: Annotated[Floats, reads("1, rows", optional=True)],
    targets: _Targets,
    edges: Annotated[Array, reads(f"{kernel_layout.EDGE_COUNT}, targets", INT64)],
    bandwidths: Annotated[Floats, reads("2, targets")],
    settings: Annotated[Floats, reads(f"{kernel_layout.SETTING_COUNT}")],
    results: Annotated[Floats, writes("_, targets")],
    status: Annotated[Array, writes("1, targets", INT8)],
    first_target: int,
    end_target: int,
    is_trailing: int,
    /,
) -> int:
    """Fit the INACCURATE targets, and return whether any needs a more precise kernel."""


_KERNEL_SWEEP = "smoothing.kernel_sweep.sweep_kernel_windows"
# Variant 0 takes any degree.
fit_kernel_windows_float64 = tuple(
    declare_variant(_fit_kernel_windows, _KERNEL_SWEEP, float64_degree=degree)
    for degree in range(3)
)
fit_kernel_windows_double_double = declare_variant(
    _fit_kernel_windows, _KERNEL_SWEEP, float64_degree=None
)
refit_kernel_windows = declare_variant(
    _fit_kernel_windows, "smoothing.kernel_refit.refit_kernel_windows"
)
