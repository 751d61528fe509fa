"""Piecewise polynomials with known knots: their sums, solver, curves and errors."""
