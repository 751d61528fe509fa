"""Refits INACCURATE kernel-weighted windows from their samples, in the Newton basis of `refit`."""

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.smoothing import kernel_layout, layout, normal_equations
from polylsq._kernels.smoothing.kernel_solver import (
    KernelSums,
    Scales,
    compute_kernel_weight,
    write_estimates,
)
from polylsq._kernels.smoothing.kernel_tables import gather_lanes
from polylsq._kernels.smoothing.precision import decode_x, subtract_x
from polylsq._kernels.smoothing.refit import (
    FIELD_COUNT,
    WEIGHT,
    RowIndex,
    WindowBatch,
    X,
    accumulate_system,
    add_interpolant,
    compute_offset,
    gather_windows,
    index_present_rows,
    subtract_interpolant,
)


@routine
def _multiply_weights(
    windows: WindowBatch, target: DoubleDouble, bandwidth: DoubleDouble, power: int
) -> tuple[DoubleDouble, Vector]:
    """Multiply the weights by the kernel weights l, and return Σl and Σl².

    Each l is taken as the exact ratio of the new weight to the old, because Σl - tr(A⁻¹B) cancels.
    """
    kernel_sum, squared_sum = dd.create(0.0), simd.splat(0.0)
    for i in range(windows.length):
        fields = windows.fields + FIELD_COUNT * i
        offset, old = subtract_x(fields, fields[X], target), fields[WEIGHT].hi
        weight = compute_kernel_weight(offset, bandwidth, power)
        new = simd.where(old > 0.0, old * weight, 0.0)
        ratio = dd.apply_mask(old > 0.0, dd.create(new) / old)
        fields[WEIGHT] = dd.create(new, simd.sqrt(new))
        kernel_sum, squared_sum = kernel_sum + ratio, simd.fma(ratio.hi, ratio.hi, squared_sum)
    return kernel_sum, squared_sum


def refit_kernel_windows(
    x: ArrayView, y: ArrayView, w: ArrayView, target_x: ArrayView, edges: ArrayView,
    bandwidths: ArrayView, options: ArrayView, results: ArrayView, status: ArrayView,
    first_target: int, end_target: int, _: int,
) -> int:  # fmt: skip
    """Refit each window whose status is INACCURATE. The arguments are as in `kernel_sweep`."""
    settings, series = options.floats, normal_equations.get_series(x, y, w, 0)
    degree, power = int(settings[kernel_layout.DEGREE]), int(settings[kernel_layout.POWER])
    starts, ends = edges[kernel_layout.START].integers, edges[kernel_layout.END].integers
    low, high, max_length, dim = starts[first_target], 0, 1, degree + 2
    for i in range(first_target, end_target):
        low, high = min(low, starts[i]), max(high, ends[i])
        max_length = max(max_length, ends[i] - starts[i])
    workspace = memory.allocate_stack(normal_equations.get_system_size(degree))
    system = normal_equations.create_system(workspace, workspace.double_doubles, degree)
    squared = memory.allocate_stack(2 * dim * dim).double_doubles
    squared_system = normal_equations.NormalSystem(degree, squared, system[2], system[3])
    nodes = memory.allocate_stack(2 * dim).double_doubles
    interpolant = memory.allocate_stack(2 * dim).double_doubles
    errors, ones = memory.allocate_stack(2 * dim), memory.allocate_stack(dim)
    pending, lane_results = memory.allocate_stack(1).integers, memory.allocate_stack(2 * dim)
    for k in range(dim):
        ones[k] = 1.0
    heap = memory.allocate_heap(2 * FIELD_COUNT * max_length)
    index_memory = memory.allocate_heap(2 * (high - low + 1) // LANES + 1)
    index = RowIndex(index_memory.integers, index_memory.integers + (high - low + 1 - low))
    index_present_rows(series, low, high, index)

    target = first_target
    while True:
        lane_count = 0
        while target < end_target and lane_count < LANES:
            if memory.load_int8(status, 0, target) == layout.INACCURATE:
                pending[lane_count] = target
                lane_count += 1
            target += 1
        if not lane_count:
            break
        for lane in range(lane_count, LANES):
            pending[lane] = pending[0]
        position = decode_x(x, gather_lanes(target_x.floats, pending))
        bandwidth = dd.create(
            gather_lanes(bandwidths.floats, pending), gather_lanes(bandwidths[1].floats, pending)
        )

        windows = gather_windows(series, index, starts, ends, pending, heap)
        _multiply_weights(windows, position, bandwidth, power)
        subtract_interpolant(windows, degree, nodes, interpolant)
        accumulate_system(windows, nodes, system)
        kernel_sum, squared_sum = _multiply_weights(windows, position, bandwidth, power)
        accumulate_system(windows, nodes, squared_system)
        error = normal_equations.compute_sum_error(nodes, windows.row_count)
        for j in range(dim):
            errors[j] = error * system.matrix[j * dim + j].hi
            errors[dim + j] = error * squared[j * dim + j].hi
        factorization = normal_equations.factorize_system(system)
        add_interpolant(system, interpolant)
        for k in range(degree + 1):
            nodes[k] = compute_offset(windows, position, nodes[k])
        sums = KernelSums(
            squared, windows.row_count, kernel_sum, squared_sum,
            errors, errors + dim, error * kernel_sum.hi,
        )  # fmt: skip
        scales = Scales(windows.x_scale, windows.y_scale, windows.sqrt_weight_scale)
        statuses = write_estimates(
            system, factorization, sums, settings, nodes, scales, True, ones, lane_results
        )
        for lane in range(lane_count):
            memory.store_status(status, 0, pending[lane], int(statuses[lane]))
            for k in range(results.row_count):
                results[k].floats[pending[lane]] = lane_results[k][lane]
    memory.free_heap(heap)
    memory.free_heap(index_memory)
    return 0
