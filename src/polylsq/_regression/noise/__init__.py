"""Noise models: their estimation from residuals, and their use in merged fits."""
