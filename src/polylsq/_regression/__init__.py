"""Least-squares regression: from rows to moments, and from moments to curves and their errors."""
