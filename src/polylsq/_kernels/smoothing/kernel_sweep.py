"""Fits kernel-weighted windows at a cost per target that is independent of the window length.

The lanes are a group of eight consecutive targets. The samples that all of them have on the same
side come from `kernel_tables`, and the few others are summed directly, as is all of a short window.
A block is a set of groups that share tables. It is narrow compared with its windows, because the
rounding error grows with the distance from a target to the origin of the tables.

Only targets with the status INACCURATE are fitted, and they keep it if they need more precision.
`kernel_layout` defines the arrays, and `precision` defines `like`.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import always_inline, primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, IntegerPointer, VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector, splat, where
from polylsq._kernels.smoothing import kernel_layout, kernel_tables, layout, normal_equations
from polylsq._kernels.smoothing.kernel_layout import CENTRE, END, SERIES, START
from polylsq._kernels.smoothing.kernel_solver import (
    KernelSums,
    Scales,
    compute_kernel_weight,
    write_estimates,
)
from polylsq._kernels.smoothing.kernel_tables import Origin, Sequences, Table, gather_lanes
from polylsq._kernels.smoothing.normal_equations import POWER_SUMS, SQUARE_SUM, NormalSystem, Series
from polylsq._kernels.smoothing.precision import (
    Number,
    NumberPointer,
    decode_x,
    fma_number,
    invert_number,
    is_double_double,
    make_number,
    round_number,
    subtract_x,
    subtract_y,
)

_MIN_TABLE_ROWS = 80  # direct sums are faster for a shorter window
_MAX_BLOCK_WIDTH = 1 / 3  # relative to the distance from a target to its farthest sample


class Targets(NamedTuple):
    x: ArrayView
    edges: ArrayView
    status: ArrayView
    end: int


class Group(NamedTuple):
    """Up to eight targets of one series. The ranges cover those that are to be fitted."""

    end: int
    mask: Mask  # the targets to fit
    first: int  # the first of them, or `end`
    last: int
    min_start: int
    max_start: int
    min_end: int
    max_end: int


class Block(NamedTuple):
    end: int  # of its targets
    origin: Origin
    tables: tuple[Table, Table, Table, Table]  # backward and forward, for the left and the right


class Fit(NamedTuple):
    """The model, and the sums of a group in powers of u = (x - target)/bandwidth.

    `moments` are those of `normal_equations` at the weights l·w, then Σl²·w·u^k, Σl and Σl².
    """

    degree: int
    power: int
    exponent: int
    x: DoubleDouble
    y_origin: Vector
    bandwidth: DoubleDouble
    scale: Number  # 1/bandwidth
    starts: Vector
    ends: Vector
    moments: NumberPointer
    errors: VectorPointer  # from the tables: the three of `KernelSums`


@primitive
def _select_precision(workspace: VectorPointer, float64_degree: int | None) -> NumberPointer:
    return workspace.double_doubles if float64_degree is None else workspace


@routine
def _find_group(targets: Targets, first_target: int) -> Group:
    edges, end = targets.edges, min(first_target + LANES, targets.end)
    while edges[SERIES].integers[end - 1] != edges[SERIES].integers[first_target]:
        end -= 1
    first, last, mask = end, end, simd.mask_lane_range(0, 0)
    min_start, max_start, min_end, max_end = 2**62, 0, 2**62, 0
    for i in range(first_target, end):
        if memory.load_int8(targets.status, 0, i) == layout.INACCURATE:
            start, stop = edges[START].integers[i], edges[END].integers[i]
            min_start, max_start = min(min_start, start), max(max_start, start)
            min_end, max_end = min(min_end, stop), max(max_end, stop)
            first, last = min(first, i), i
            mask |= simd.get_lane_indices() == i - first_target
    return Group(end, mask, first, last, min_start, max_start, min_end, max_end)


@routine
def _load_x(x: ArrayView, index: int) -> DoubleDouble:
    always_inline()
    return decode_x(x, splat(x.floats[index]))


@routine
def _measure_distance(x: ArrayView, row: int, origin: DoubleDouble) -> Vector:
    always_inline()
    offset: Vector = subtract_x(x[0], _load_x(x, row), origin)
    return abs(offset)


@routine
def _plan_block(series: Series, targets: Targets, first_target: int, is_trailing: int) -> Block:
    """Plan the tables from `first_target`. The block is empty if its first group is too wide."""
    group, centres = _find_group(targets, first_target), targets.edges[CENTRE].integers
    first, last, end, left_x = (
        group.first,
        group.last,
        first_target,
        _load_x(targets.x, group.first),
    )
    min_start, max_start, min_end, max_end = group[4:]
    reach = splat(math.inf)
    while True:
        if group.first < group.end:
            x = _load_x(targets.x, group.last)
            start, stop = max(max_start, group.max_start), min(min_end, group.min_end)
            if start >= stop or start > centres[first]:
                break
            if stop < centres[group.last] and not is_trailing:
                break
            group_reach = simd.maximum(
                _measure_distance(series.x, group.max_start, x),
                _measure_distance(series.x, group.min_end - 1, x),
            )
            width = _measure_distance(targets.x, group.last, left_x)
            if width[0] > min(reach[0], group_reach[0]) * _MAX_BLOCK_WIDTH:
                break
            min_start, max_end = min(min_start, group.min_start), max(max_end, group.max_end)
            max_start, min_end, last = start, stop, group.last
            reach = simd.minimum(group_reach, reach)
        end = group.end
        series_indices = targets.edges[SERIES].integers
        if end == targets.end or series_indices[end] != series_indices[first]:
            break
        group = _find_group(targets, end)

    middle, width = first, _measure_distance(targets.x, last, left_x)
    while middle < last and _measure_distance(targets.x, middle + 1, left_x)[0] <= width[0] / 2:
        middle += 1
    # Every window contains the origin of y, so an outlier affects no window that excludes it.
    y_origin = series.y[min(max(centres[middle], max_start), min_end - 1)]
    scale = where(reach > 0.0, simd.make_power_of_two(-simd.get_exponent(reach)), 1.0)
    left, right = centres[first], centres[last]
    if is_trailing:  # there are no samples on the right
        min_end = max_end = right
    a = kernel_tables.plan_table(left, -1, left - max_start, left - min_start, 0)
    b = kernel_tables.plan_table(left, 1, 0, right - left, a.end_offset)
    c = kernel_tables.plan_table(right, -1, 0, 0 if is_trailing else right - left, b.end_offset)
    d = kernel_tables.plan_table(right, 1, min_end - right, max_end - right, c.end_offset)
    return Block(end, Origin(_load_x(targets.x, middle), scale, splat(y_origin)), (a, b, c, d))


@routine
def _add_samples(series: Series, fit: Fit, low: int, high: int, sample: NumberPointer) -> None:
    """Add the samples from `low` to `high` to the windows that contain them."""
    degree, moments = fit.degree, fit.moments
    size = normal_equations.get_moments_size(degree)
    squared, totals = moments + size, moments + (size + 2 * degree + 1)
    for row in range(low, high):
        offset = subtract_x(fit.errors.double_doubles, _load_x(series.x, row), fit.x)
        u = make_number(moments, offset.hi, offset.lo) * fit.scale
        is_inside = (fit.starts <= row) & (fit.ends > row)
        weight = where(is_inside, compute_kernel_weight(offset, fit.bandwidth, fit.power), 0.0)
        v = subtract_y(moments, splat(series.y[row]), fit.y_origin)
        w = weight * series.w[row] if series.is_weighted else weight
        normal_equations.write_sample_moments(sample, degree, u, v, w)
        normal_equations.add_moments(moments, degree, moments, sample)
        for k in range(2 * degree + 1):
            squared[k] = fma_number(sample[POWER_SUMS + degree + 1 + k], weight, squared[k])
        totals[0] = totals[0] + weight
        totals[1] = fma_number(make_number(moments, weight), weight, totals[1])


@routine
def _add_range(
    series: Series, fit: Fit, sequences: Sequences, origin: Origin,
    sums: NumberPointer, low: int, high: int, side: int, workspace: NumberPointer,
) -> None:  # fmt: skip
    """Add the power `sums` of the samples from `low` to `high`. `side` is 1 on the right."""
    degree, power, exponent, moments, errors = *fit[:3], fit.moments, fit.errors
    linear, quadratic, unweighted, field_count = sequences
    shift = subtract_x(moments, origin.x, fit.x) * origin.scale
    scale = fit.scale * (1.0 / origin.scale)

    # No term of the expansion exceeds that of a sample at u = reach with every sign positive.
    distance = simd.maximum(
        _measure_distance(series.x, low, origin.x), _measure_distance(series.x, high - 1, origin.x)
    )
    reach = simd.fma(distance, origin.scale, abs(round_number(shift))) * round_number(scale)
    amplification = simd.fma(reach, reach, 1.0)
    if power == 3:
        base = simd.fma(reach * reach, reach, 1.0)
        amplification = base * base * base
    relative_error = normal_equations.compute_sum_error(moments, splat(0.0)) * amplification
    error = relative_error * round_number(sums[0])
    for k in range(degree + 1):
        errors[k] += error
        errors[degree + 2 + k] += error * amplification
        error *= reach * reach
    errors[degree + 1] += relative_error * round_number(sums[quadratic])
    errors[2 * degree + 4] += relative_error * (high - low)

    slope = scale if side else -scale
    kernel = kernel_tables.expand_kernel(moments, slope, shift * slope, power)
    starts = 0, linear, quadratic, unweighted, field_count
    for k in range(4):
        length = starts[k + 1] - starts[k]
        kernel_tables.apply_kernel(sums + starts[k], length, kernel, power, exponent)
    moments[SQUARE_SUM] = moments[SQUARE_SUM] + sums[quadratic]
    powers, size = moments + (POWER_SUMS + degree + 1), 2 * degree + 1
    kernel_tables.add_shifted_sums(
        moments + POWER_SUMS, sums + linear, degree + 1, shift, scale, workspace
    )
    for order in range(2):  # the weights l, and then l²
        if order:
            kernel_tables.apply_kernel(sums, linear - power * exponent, kernel, power, exponent)
            length = field_count - unweighted - power * exponent
            kernel_tables.apply_kernel(sums + unweighted, length, kernel, power, exponent)
        kernel_tables.add_shifted_sums(powers + order * size, sums, size, shift, scale, workspace)
        total = sums[unweighted if series.is_weighted else 0]
        powers[2 * size + order] = powers[2 * size + order] + total


@routine
def _build_system(
    system: NormalSystem, squared: NumberPointer, fit: Fit, direct_row_count: int
) -> KernelSums:
    degree, dim, moments, errors = fit.degree, fit.degree + 2, fit.moments, fit.errors
    powers, size = moments + (POWER_SUMS + degree + 1), 2 * degree + 1
    for j in range(degree + 1):
        system.matrix[(dim - 1) * dim + j] = moments[POWER_SUMS + j]
        for k in range(j + 1):
            system.matrix[j * dim + k], squared[j * dim + k] = powers[j + k], powers[size + j + k]
    system.matrix[dim * dim - 1] = moments[SQUARE_SUM]
    sum_error = normal_equations.compute_sum_error(moments, splat(direct_row_count))
    for j in range(dim):
        errors[j] += sum_error * abs(round_number(system.matrix[j * dim + j]))
    for j in range(dim - 1):
        errors[dim + j] += sum_error * abs(round_number(squared[j * dim + j]))
    square_sum = round_number(moments[SQUARE_SUM])
    has_underflow = (square_sum < 1e-200) & (errors[dim - 1] + abs(square_sum) != 0.0)
    errors[0] = where(has_underflow, math.inf, errors[0])
    kernel_sum, squared_sum = powers[2 * size], round_number(powers[2 * size + 1])
    kernel_sum_error = simd.fma(sum_error, round_number(kernel_sum), errors[2 * dim])
    row_count = fit.ends - fit.starts
    return KernelSums(
        squared, row_count, kernel_sum, squared_sum, errors, errors + dim, kernel_sum_error
    )


@routine
def _gather_y_origins(
    series: Series, edges: ArrayView, group: Group, target: int, rows: IntegerPointer
) -> Vector:
    """Return the y of a sample in each window, next to its target."""
    for lane in range(LANES):
        i = min(target + lane, group.last)
        rows[lane] = max(min(edges[CENTRE].integers[i], edges[END].integers[i] - 1), 0)
    return gather_lanes(series.y, rows)


def sweep_kernel_windows(
    x: ArrayView, y: ArrayView, w: ArrayView, target_x: ArrayView, edges: ArrayView,
    bandwidths: ArrayView, options: ArrayView, results: ArrayView, status: ArrayView,
    first_target: int, end_target: int, is_trailing: int, float64_degree: int | None,
) -> int:  # fmt: skip
    """Fit in float64, or in double-double if `float64_degree` is None.

    A positive `float64_degree` is the degree, as a constant that unrolls the loops. Returns whether
    any target is still INACCURATE.
    """
    settings, like = options.floats, _select_precision(x[0], float64_degree)
    degree = int(settings[kernel_layout.DEGREE])
    if float64_degree is not None:
        degree = float64_degree or degree
    power, exponent = int(settings[kernel_layout.POWER]), int(settings[kernel_layout.EXPONENT])
    series = normal_equations.get_series(x, y, w, 0)
    targets, centres = Targets(target_x, edges, status, end_target), edges[CENTRE].integers
    sequences = kernel_tables.locate_sequences(degree, power * exponent, series.is_weighted)
    field_count, width = sequences.field_count, 2 if is_double_double(like) else 1
    moment_count = normal_equations.get_moments_size(degree) + 2 * degree + 3

    workspace = memory.allocate_stack(normal_equations.get_system_size(degree))
    system = normal_equations.create_system(
        workspace, _select_precision(workspace, float64_degree), degree
    )
    squared = _select_precision(memory.allocate_stack(width * (degree + 2) ** 2), float64_degree)
    moments = _select_precision(memory.allocate_stack(width * moment_count), float64_degree)
    sample = _select_precision(memory.allocate_stack(width * moment_count), float64_degree)
    offsets = _select_precision(memory.allocate_stack(width * (degree + 1)), float64_degree)
    sums_memory = memory.allocate_stack(width * kernel_tables.get_workspace_size(sequences))
    sums, rows = _select_precision(sums_memory, float64_degree), memory.allocate_stack(1).integers
    errors, ones = memory.allocate_stack(2 * degree + 5), memory.allocate_stack(degree + 1)
    lane_results, zero = memory.allocate_stack(results.row_count), make_number(like, 0.0)
    for k in range(degree + 1):
        offsets[k], ones[k] = zero, 1.0
    heap, tile_capacity = memory.allocate_heap(1), 0
    empty = kernel_tables.plan_table(0, 1, 0, 0, 0)
    origin = Origin(decode_x(x, splat(0.0)), splat(1.0), splat(0.0))
    block, target, has_inaccurate = Block(0, origin, (empty, empty, empty, empty)), first_target, 0

    while target < end_target:
        group = _find_group(targets, target)
        if group.first == group.end:
            target = group.end
            continue
        if target >= block.end and group.min_end - group.max_start >= _MIN_TABLE_ROWS:
            block = _plan_block(series, targets, target, is_trailing)
            if target < block.end:
                if block.tables[3].end_offset > tile_capacity:
                    tile_capacity = block.tables[3].end_offset * 3 // 2
                    memory.free_heap(heap)
                    heap = memory.allocate_heap(tile_capacity * field_count * width)
                tiles = _select_precision(heap, float64_degree)
                for table in block.tables:
                    kernel_tables.fill_table(
                        series, sequences, block.origin, table, tiles, sums, rows
                    )

        mask, has_tables, y_origin = group.mask, target < block.end, block.origin.y
        if not has_tables:
            y_origin = _gather_y_origins(series, edges, group, target, rows)
        bandwidth = dd.create(
            where(mask, memory.load_masked(mask, bandwidths.floats + target), 1.0),
            memory.load_masked(mask, bandwidths[1].floats + target),
        )
        fit = Fit(
            degree, power, exponent,
            decode_x(x, memory.load_masked(mask, target_x.floats + target)),
            y_origin, bandwidth, invert_number(make_number(like, bandwidth.hi, bandwidth.lo)),
            memory.load_masked_integers(mask, edges[START].integers + target),
            memory.load_masked_integers(mask, edges[END].integers + target),
            moments, errors,
        )  # fmt: skip
        for field in range(moment_count):
            moments[field] = zero
        for k in range(2 * degree + 5):
            errors[k] = 0.0

        row, direct_row_count = group.min_start, 0
        for side in range(3):  # the left, the right, and the samples that remain
            low = high = group.max_end
            if side < 2:
                if not has_tables or (side and is_trailing):
                    continue
                low = centres[group.last] if side else group.max_start
                high = group.min_end if side else centres[group.first]
                for field in range(field_count):
                    sums[field] = zero
                tiles = _select_precision(heap, float64_degree)
                low = kernel_tables.add_entry(sums, field_count, block.tables[2 * side], tiles, low)
                forward = block.tables[2 * side + 1]
                high = kernel_tables.add_entry(sums, field_count, forward, tiles, high)
                if low == high:
                    continue
                _add_range(series, fit, sequences, block.origin, sums, low, high, side, sample)
            _add_samples(series, fit, row, low, sample)
            row, direct_row_count = high, direct_row_count + low - row

        kernel_sums = _build_system(system, squared, fit, direct_row_count)
        factorization = normal_equations.factorize_system(system)
        coefficients = system.matrix + (degree + 1) * (degree + 2)
        coefficients[0] = coefficients[0] + y_origin
        scales = Scales(round_number(fit.scale), splat(1.0), splat(1.0))
        statuses = write_estimates(
            system, factorization, kernel_sums, settings, offsets, scales, False, ones, lane_results
        )
        for k in range(results.row_count):
            memory.store_masked(mask, results[k].floats + target, lane_results[k])
        memory.store_masked_statuses(mask, status, 0, target, statuses)
        has_inaccurate |= simd.any_lane(mask & (statuses == layout.INACCURATE))
        target = group.end
    memory.free_heap(heap)
    return has_inaccurate
