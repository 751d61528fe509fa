"""Noise model selection and covariance estimation. The entry point is in `analysis`."""
