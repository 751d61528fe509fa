"""The search for knots, their number and their confidence intervals."""
