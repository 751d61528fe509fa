"""The contract between Python and compiled code: argument specifications and failure codes.

An array parameter is declared as `Annotated[Floats, reads("series, 2 * size")]`. The shape has
one entry per axis, and a 1-D array is accepted as a single column.

    rows            a dimension, defined by the first required array that has it as an entry
    2 * size + 1    an expression of dimensions and of the kernel's integer parameters
    >= rows         a lower limit; `<=` gives an upper limit
    series or 1     alternatives
    _               any length
    *rows           as the only entry: any shape with this number of elements

Array contents, such as indices, are checked only by the bounds-checked build.
"""

import enum
import os
from typing import Literal, NamedTuple

import numpy as np

CHECK_BOUNDS = os.environ.get("POLYLSQ_CHECK_BOUNDS", "0") not in ("", "0")

# Sets of dtypes, as NumPy type characters. Two C types can be 64-bit integers.
FLOAT64, FLOAT32, INT8 = "d", "f", "b"
INT64 = "q" + np.dtype(np.int64).char
UINT64 = INT64.upper()

# Kernels return non-negative results. These codes avoid Numba's own statuses, -3 to 1.
RAISED_EXCEPTION, OUT_OF_MEMORY, OUT_OF_BOUNDS, WRONG_ARGUMENT_COUNT = -10, -11, -12, -13
_FIRST_ARGUMENT_FAILURE = -100

# The functions of Python's stable ABI that entry points call, and the symbol of `numpy.ndarray`.
PYTHON_FUNCTIONS = (
    *("PyTuple_Size", "PyTuple_GetItem", "PyLong_AsLongLong", "PyFloat_AsDouble"),
    *("PyType_IsSubtype", "PyErr_Occurred", "PyErr_Clear"),
    *("PyEval_SaveThread", "PyEval_RestoreThread"),
)
NDARRAY_SYMBOL = "polylsq_ndarray_type"

type Strides = Literal["contiguous elements", "contiguous rows", "any"]


class ArraySpec(NamedTuple):
    shape: str
    dtypes: str
    strides: Strides
    is_written: bool
    is_optional: bool  # an array with no rows is accepted, whatever its dtype and other axes


type Parameters = dict[str, ArraySpec | type[int] | type[float]]
type Constants = dict[str, int | None]  # arguments that are fixed at compile time, by name


def reads(
    shape: str, dtypes: str = FLOAT64, strides: Strides = "contiguous rows", optional: bool = False
) -> ArraySpec:
    """Specify an array that the kernel only reads."""
    return ArraySpec(shape, dtypes, strides, False, optional)


def writes(
    shape: str, dtypes: str = FLOAT64, strides: Strides = "contiguous rows", optional: bool = False
) -> ArraySpec:
    """Specify an array that the kernel writes, and may also read."""
    return ArraySpec(shape, dtypes, strides, True, optional)


class ArgumentCheck(enum.IntEnum):
    TYPE = 0
    DTYPE = 1
    SHAPE = 2
    STRIDES = 3
    WRITABLE = 4


def encode_argument_failure(index: int, check: ArgumentCheck) -> int:
    return _FIRST_ARGUMENT_FAILURE - (index * len(ArgumentCheck) + check)


def decode_argument_failure(code: int) -> tuple[int, ArgumentCheck]:
    index, check = divmod(_FIRST_ARGUMENT_FAILURE - code, len(ArgumentCheck))
    return index, ArgumentCheck(check)
