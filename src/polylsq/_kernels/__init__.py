"""Numerical kernels, written in Python and compiled by Numba.

The `__init__` modules of `regression`, `smoothing` and `tracking` declare the kernels that Python
calls. Neither they nor the record layouts import Numba. `jit.compiler` defines kernels,
routines and primitives, and `jit.simd` defines vectors and lanes.
"""
