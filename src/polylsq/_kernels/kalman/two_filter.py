"""The two-filter smoother and its likelihood, on the recursion of `update`.

With a diffuse prior the model is reversible in time. The backward filter is therefore the forward
one on mirrored x, where the odd coefficients change sign. At each node, the forward posterior and
the backward prior are independent, so their factors are combined by rotating one into the other.

`filter_nodes` stores a checkpoint per block. `smooth_blocks` repeats both filters within eight
blocks at a time, so that no factor is stored per row. `fields` defines the arrays.
"""

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import always_inline, register_python_functions, routine
from polylsq._kernels.jit.memory import (
    ArrayView,
    DoubleDoublePointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.kalman import fields
from polylsq._kernels.kalman.fields import BLOCK_LENGTH, NODE_WIDTH, get_factor_size
from polylsq._kernels.tracking import update
from polylsq._kernels.tracking.unrolling import get_term_count, unroll_loops
from polylsq._kernels.tracking.update import MIN_FAST_COSINE

register_python_functions(get_factor_size)

# The likelihood tolerates larger errors than the states, which halves its cost near interpolation.
_MIN_LIKELIHOOD_COSINE = 2.0**-24


@routine
def _load_block(
    nodes: ArrayView, cursor: IntegerPointer, first: int, count: int, block: VectorPointer,
    lane: int,
) -> None:  # fmt: skip
    """Copy `count` nodes of a cursor, from its position `first`, to one lane of `block`."""
    direction, start, end = cursor[fields.DIRECTION], cursor[fields.START], cursor[fields.END]
    origin, lag = cursor[fields.ORIGIN] + first * direction, 1 if direction < 0 else 0
    for k in range(count):
        index, target = origin + k * direction, (block + k * NODE_WIDTH).floats + lane
        node = nodes.floats + index * NODE_WIDTH
        is_inside, has_step = start <= index < end, start <= index + lag < end
        for field in range(fields.MEAN):
            target[field * LANES] = node[field + lag * NODE_WIDTH] if has_step else 0.0
        for field in range(fields.MEAN, NODE_WIDTH):
            target[field * LANES] = node[field] if is_inside else 0.0


@routine
def _predict_state(
    posterior: DoubleDoublePointer, prior: DoubleDoublePointer, node: VectorPointer, ratio: Vector,
    term_count: int,
) -> None:  # fmt: skip
    """Advance by the step of `node`. `ratio` is the process noise over the variance at weight 1."""
    always_inline()
    step = dd.create(node[fields.STEP], node[fields.STEP_LOW])
    update.shift_factor(posterior, prior, step, term_count)
    update.add_process_noise(prior, step.hi, ratio, term_count)


@routine
def _apply_measurement(
    prior: DoubleDoublePointer, posterior: DoubleDoublePointer, node: VectorPointer,
    row: DoubleDoublePointer, rotations: VectorPointer, min_cosine: float, term_count: int,
) -> Vector:  # fmt: skip
    """Apply the measurement update, and return the weight of the innovation `row[term_count]`."""
    always_inline()
    mean, weight = dd.two_sum(node[fields.MEAN], node[fields.MEAN_LOW]), node[fields.WEIGHT]
    return update.add_measurement(
        prior, posterior, mean, dd.create(weight), term_count, row, rotations, min_cosine
    )


@routine
def _filter_block(
    block: VectorPointer, count: int, ratio: Vector, state: VectorPointer, stride: int,
    min_cosine: float, term_count: int,
) -> None:  # fmt: skip
    """Update `state` with each node. Each posterior is `stride` vectors after the previous one."""
    prior = memory.allocate_stack(get_factor_size(term_count)).double_doubles
    row = memory.allocate_stack(2 * term_count + 2).double_doubles
    rotations = memory.allocate_stack(2 * term_count)
    factor, product, ssr = state + fields.FACTOR, simd.splat(1.0), simd.splat(0.0)
    for k in range(count):
        node = block + k * NODE_WIDTH
        _predict_state(factor.double_doubles, prior, node, ratio, term_count)
        factor += stride
        weight = _apply_measurement(
            prior, factor.double_doubles, node, row, rotations, min_cosine, term_count
        )
        # The weight is exactly 0 at an empty node, and while the prior is diffuse.
        innovation = simd.where(weight > 0.0, row[term_count].hi, 0.0)
        ssr = simd.fma(weight * innovation, innovation, ssr)
        product *= simd.where(weight > 0.0, weight, 1.0)
        if k + 1 == count or simd.any_lane((product < 1e-80) | (product > 1e80)):
            state[fields.LOG_DETERMINANT] -= simd.log(product)
            product = simd.splat(1.0)
    state[fields.SSR] += ssr


@routine
def _find_max_length(cursors: ArrayView, first_cursor: int) -> int:
    length = 0
    for lane in range(LANES):
        length = max(length, cursors[first_cursor + lane].integers[fields.LENGTH])
    return length


def filter_nodes(
    nodes: ArrayView, cursors: ArrayView, ratios: ArrayView, states: ArrayView,
    checkpoints: ArrayView, first: int, last: int, terms: int, fixed_terms: int | None,
) -> int:  # fmt: skip
    """Advance the state of each tile from the position `first` of its cursors to `last`.

    Unless `checkpoints` is empty, it receives the factor with which a filter enters each block.
    """
    term_count = get_term_count(terms, fixed_terms)
    min_cosine = MIN_FAST_COSINE if checkpoints.row_count else _MIN_LIKELIHOOD_COSINE
    block = memory.allocate_heap(BLOCK_LENGTH * NODE_WIDTH)
    for tile in range(states.row_count):
        state, end = states[tile], min(last, _find_max_length(cursors, tile * LANES))
        for position in range(first, end, BLOCK_LENGTH):
            count = min(BLOCK_LENGTH, end - position)
            for lane in range(LANES):
                cursor = cursors[tile * LANES + lane].integers
                _load_block(nodes, cursor, position, count, block, lane)
            _filter_block(block, count, ratios[tile][0], state, 0, min_cosine, term_count)
            for lane in range(LANES if checkpoints.row_count else 0):
                cursor = cursors[tile * LANES + lane].integers
                if position < cursor[fields.LENGTH]:
                    offset = (position // BLOCK_LENGTH + 1) * cursor[fields.DIRECTION]
                    checkpoint = checkpoints[cursor[fields.CHECKPOINT] + offset].floats
                    for k in range(get_factor_size(term_count)):
                        checkpoint[k] = state.floats[(fields.FACTOR + k) * LANES + lane]
    memory.free_heap(block)
    return 0


@routine
def _merge_mirrored(
    factor: DoubleDoublePointer, mirrored: DoubleDoublePointer, row: DoubleDoublePointer,
    rotations: VectorPointer, term_count: int,
) -> None:  # fmt: skip
    """Add the information of a backward filter to `factor`."""
    unroll_loops(term_count)
    for i in range(term_count):
        source = mirrored + i * (term_count + 1)
        for k in range(term_count):
            entry = source[k] if k > i else dd.create(1.0 if k == i else 0.0)
            row[k] = -entry if k & 1 else entry
        row[term_count] = source[term_count]
        update.add_row(factor, factor, row, source[i], term_count, rotations)


@routine
def _solve_coefficient(
    factor: DoubleDoublePointer, order: int, row: DoubleDoublePointer, term_count: int
) -> tuple[Vector, Vector]:
    """Return coefficient `order` and its standard error, from that row of the inverse of U."""
    always_inline()
    value, variance = dd.create(0.0), simd.splat(0.0)
    for k in range(order, term_count):
        entry = dd.create(1.0 if k == order else 0.0)
        for i in range(order, k):
            entry = dd.multiply_add(-row[i], factor[i * (term_count + 1) + k], entry)
        row[k] = entry
        value = dd.multiply_add(entry, factor[k * (term_count + 1) + term_count], value)
        variance += entry.hi / factor[k * (term_count + 2)].hi * entry.hi
    return value.hi, simd.sqrt(variance)


def smooth_blocks(
    nodes: ArrayView, cursors: ArrayView, ratios: ArrayView, checkpoints: ArrayView,
    scales: ArrayView, value: ArrayView, stderr: ArrayView, first_order: int, terms: int,
    fixed_terms: int | None,
) -> int:  # fmt: skip
    """Write the derivatives from `first_order` at the nodes of each cursor, which is one block.

    The backward checkpoints are the second half of `checkpoints`. For each series, `scales` has a
    factor for each column of `value`, and then for each of `stderr`.
    """
    term_count, order_count = get_term_count(terms, fixed_terms), value.column_count
    size = get_factor_size(term_count)
    block = memory.allocate_heap((BLOCK_LENGTH + 1) * NODE_WIDTH)
    state = memory.allocate_heap(fields.FACTOR + (BLOCK_LENGTH + 1) * size)
    backward, prior = memory.allocate_stack(size), memory.allocate_stack(size).double_doubles
    row = memory.allocate_stack(2 * term_count + 2).double_doubles
    rotations = memory.allocate_stack(2 * term_count)
    for tile in range(ratios.row_count):
        count, ratio = _find_max_length(cursors, tile * LANES), ratios[tile][0]
        state[fields.SSR] = state[fields.LOG_DETERMINANT] = 0.0
        for lane in range(LANES):
            cursor = cursors[tile * LANES + lane].integers
            _load_block(nodes, cursor, 0, count + 1, block, lane)
            before = checkpoints[cursor[fields.CHECKPOINT]].floats
            after = checkpoints[cursor[fields.CHECKPOINT] + checkpoints.row_count // 2].floats
            for k in range(size):
                state.floats[(fields.FACTOR + k) * LANES + lane] = before[k]
                backward.floats[k * LANES + lane] = after[k]
        _filter_block(block, count, ratio, state, size, MIN_FAST_COSINE, term_count)
        for k in range(count - 1, -1, -1):
            node = block + k * NODE_WIDTH
            factor = (state + (fields.FACTOR + (k + 1) * size)).double_doubles
            _predict_state(backward.double_doubles, prior, node + NODE_WIDTH, ratio, term_count)
            _apply_measurement(
                prior, backward.double_doubles, node, row, rotations, MIN_FAST_COSINE, term_count
            )
            _merge_mirrored(factor, prior, row, rotations, term_count)
            for column in range(order_count):
                values, errors = _solve_coefficient(factor, first_order + column, row, term_count)
                for lane in range(LANES):
                    cursor = cursors[tile * LANES + lane].integers
                    if k < cursor[fields.LENGTH]:
                        index = (cursor[fields.ORIGIN] + k) * order_count + column
                        scale = scales[cursor[fields.SERIES]].floats + column
                        value.floats[index] = values[lane] * scale[0]
                        stderr.floats[index] = errors[lane] * scale[order_count]
    memory.free_heap(state)
    memory.free_heap(block)
    return 0
