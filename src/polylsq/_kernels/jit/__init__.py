"""The compiler, the cache and the numerical types that all kernels use."""

LANES = 8  # float64 values in a SIMD vector
