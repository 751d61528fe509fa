"""Recursive filters: state estimates from the samples up to each time."""
