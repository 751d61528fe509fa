"""Matplotlib figures of fits, smooths and tracks."""
