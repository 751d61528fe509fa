"""Synthetic data, and reference transforms that share no code with the package."""

import itertools

import numpy as np

FORWARD = {
    None: lambda v: v,
    "log": np.log,
    "log10": np.log10,
    "reciprocal": lambda v: 1 / v,
    "sqrt": np.sqrt,
}
BACKWARD = {
    None: lambda t: t,
    "log": np.exp,
    "log10": lambda t: 10**t,
    "reciprocal": lambda t: 1 / t,
    "sqrt": np.square,
}
SLOPE = {
    None: np.ones_like,
    "log": lambda v: 1 / v,
    "log10": lambda v: np.log10(np.e) / v,
    "reciprocal": lambda v: 1 / v**2,
    "sqrt": lambda v: 0.5 / np.sqrt(v),
}
PAIRS = list(itertools.product(FORWARD, repeat=2))[1:]
LOG_LOG = {"x_transform": "log", "y_transform": "log"}

X = np.linspace(2, 12, 41)
Y = (4 + 3 * X**0.8) * np.exp(np.random.default_rng(0).normal(0, 0.01, len(X)))
AT = np.array([2.6, 5.1, 11.2])
