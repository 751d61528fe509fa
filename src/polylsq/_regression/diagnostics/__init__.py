"""Tests of the assumptions of a fit, computed from its residuals."""
