"""Kernels that fail on request, for testing how failures are reported."""

import math

from polylsq._kernels.jit import memory
from polylsq._kernels.jit.compiler import primitive, routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer
from polylsq._kernels.jit.simd import VECTOR_TYPE, Mask, Vector, splat
from polylsq._kernels.regression.arrays import draw_random_index

DRAW_COUNT = 4
ARRAY_LOAD, ARRAY_STORE, VECTOR_LOAD, MASKED_LOAD, STACK_STORE, HEAP_STORE = range(6)


@routine
def _load_scalar(pointer: FloatPointer, index: int) -> float:
    return pointer[index]


@primitive
def _load_masked(pointer: FloatPointer, mask: Mask) -> Vector:
    return Vector(pointer.load(VECTOR_TYPE, mask))


def access_memory(array: ArrayView, mode: int, index: int) -> int:
    """Access `array`, or a workspace of two vectors, at `index`."""
    values = array.floats
    stack_memory = memory.allocate_stack(2)
    heap_memory = memory.allocate_heap(2)
    stack_memory[0], result = splat(0.0), 0.0
    if mode == ARRAY_LOAD:
        result = _load_scalar(values, index)
    elif mode == ARRAY_STORE:
        values[index] = 0.0
    elif mode == VECTOR_LOAD:
        result = array[index][0][0]
    elif mode == MASKED_LOAD:
        stack_memory.floats[1] = 1.0  # selects lane 1 only
        result = _load_masked(values + index, stack_memory[0] > 0.0)[1]
    elif mode == STACK_STORE:
        stack_memory[index] = 0.0
    else:
        heap_memory[index] = 0.0
    memory.free_heap(heap_memory)
    return int(result)


def allocate_twice(first_count: int, second_count: int) -> int:
    """Allocate two workspaces, with data-dependent indices so that LLVM elides neither."""
    first, second = memory.allocate_heap(first_count), memory.allocate_heap(second_count)
    for index in range(first_count):
        first[index] = 1.0
    second[0] = first[second_count % first_count]
    result = second[int(first[0][0]) - 1][0]
    memory.free_heap(first)
    memory.free_heap(second)
    return int(result)


def count_steps(step: int) -> int:
    return len(range(0, 9, step))  # raises if `step` is 0


def compute_gamma(value: float) -> int:
    return int(math.gamma(value))  # Numba implements this in its C runtime


def draw_indices(limit: int) -> int:
    """Overflow at compile time, and return the random indices as base-100 digits."""
    state = digits = 0
    for _ in range(DRAW_COUNT):
        state, index = draw_random_index(state, limit)
        digits = 100 * digits + index
    return digits


def join_digits(hundreds: int, tens: int, units: int | None) -> int:
    return 100 * hundreds + 10 * tens + (0 if units is None else units)
