"""Seeded synthetic problems shared by the tests."""

import zlib

import numpy as np


def create_rng(*labels):
    """A random generator whose seed depends only on the given labels."""
    return np.random.default_rng(zlib.crc32(repr(labels).encode()))


def generate_x(rng, layout, n):
    """n values of x within [0, 1], in random order."""
    match layout:
        case "uniform":
            x = rng.uniform(0, 1, n)
        case "even":
            x = np.linspace(0, 1, n)
        case "chebyshev":
            x = (1 - np.cos(np.linspace(0, np.pi, n))) / 2
        case "log":
            x = np.geomspace(1e-5, 1, n)
        case "clustered":
            x = np.resize([0, 0.3, 0.45, 0.98], n) + rng.uniform(0, 0.02, n)
        case "tied":
            x = np.resize(np.linspace(0, 1, n // 4), n)
    return rng.permutation(x)


def generate_y(rng, x, degree, noise=0.1):
    """A random polynomial of magnitude about 1 over x, plus Gaussian noise."""
    x = np.asarray(x, dtype=float)
    u = 2 * (x - x.min()) / (np.ptp(x) or 1) - 1
    curve = np.polynomial.chebyshev.chebval(u, rng.normal(size=degree + 1))
    return curve + noise * rng.normal(size=len(x))


def generate_noise_options(rng, kind, n):
    """The `weights` or `sigma` keyword argument of a fit, for one kind of weighting."""
    match kind:
        case "plain":
            return {}
        case "weights":
            return {"weights": rng.uniform(0.1, 10, n)}
        case "unequal weights":
            return {"weights": 10 ** rng.uniform(-6, 6, n)}
        case "one sigma":
            return {"sigma": 0.3}
        case "sigmas":
            # Few distinct values keep the oracle's denominators small.
            return {"sigma": rng.choice(rng.uniform(0.05, 2, 4), n)}
        case "1/x" | "1/x^2":
            return {"weights": kind}
    raise ValueError(kind)


def slice_options(options, rows):
    """The options with each per-row array restricted to `rows`."""
    return {name: value[rows] if np.ndim(value) else value for name, value in options.items()}
