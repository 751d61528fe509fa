"""The regularised incomplete beta function I_x(a, b), which gives the tails of t and F.

It is x^a·y^b / B(a, b), with y = 1 - x, divided by the continued fraction BFRAC of DiDonato and
Morris (ACM Algorithm 708). Both depend on x and y through a·y - b·x, and not through 1 - x, so
the relative error does not grow with the degrees of freedom.
"""

from math import exp, inf, log, log1p, nan, pi, sqrt

from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView

_MAX_STEPS = 1_000_000  # at most about sqrt(min(a, b)) are needed
_MIN_STIRLING_ARGUMENT = 15.0  # from this argument, Stirling's series is exact in float64


@routine
def _compute_stirling_error(z: float) -> float:
    """Return log Γ(z) minus Stirling's approximation."""
    shifted, product = z, 1.0
    while shifted < _MIN_STIRLING_ARGUMENT:
        product *= shifted
        shifted += 1
    r = 1 / (shifted * shifted)
    error = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / shifted
    if shifted > z:
        error += (shifted - 0.5) * log(shifted) - (z - 0.5) * log(z) - (shifted - z) - log(product)
    return error


@routine
def _compute_deviance(count: float, mean: float, excess: float) -> float:
    """Return count·log(count/mean) + excess. `excess` is mean - count, free of cancellation."""
    ratio = excess / count
    return excess - count * (log1p(ratio) if abs(ratio) < 0.5 else log(mean / count))


@routine
def _compute_lower_tail(a: float, b: float, x: float, y: float) -> float:
    """Return I_x(a, b) for x below about a / (a + b), where the fraction converges quickly."""
    shape_sum, distance = a + b, a * y - b * x
    exponent = (
        _compute_stirling_error(shape_sum)
        - _compute_stirling_error(a)
        - _compute_stirling_error(b)
        - _compute_deviance(a, shape_sum * x, -distance)
        - _compute_deviance(b, shape_sum * y, distance)
    )
    # Lentz's method, with the ratios of successive numerators and denominators.
    fraction = numerator_ratio = a * (distance + 1) / (a + 1)
    denominator_ratio = 0.0
    for m in range(1, _MAX_STEPS):
        even_term = m * (b - m) * x / (a + (2 * m - 1))
        numerator = (a + (m - 1)) * (shape_sum + (m - 1)) * x / (a + (2 * m - 1)) * even_term
        denominator = m + even_term + (a + m) * (distance + 1 + m * (1 + y)) / (a + (2 * m + 1))
        numerator_ratio = denominator + numerator / numerator_ratio
        denominator_ratio = 1 / (denominator + numerator * denominator_ratio)
        fraction *= numerator_ratio * denominator_ratio
        if not abs(numerator_ratio * denominator_ratio - 1) > 4e-16:
            return exp(exponent) * sqrt(a / shape_sum * b / (2 * pi)) / fraction
    return nan


@routine
def evaluate_incomplete_beta(arguments: ArrayView, out: ArrayView) -> int:
    """Write I_x(a, b) for each row of `arguments`, which has a, b and the odds y / x."""
    for row in range(arguments.row_count):
        values = arguments[row].floats
        a, b, odds = values[0], values[1], values[2]
        x, y = 1 / (1 + odds), 1 / (1 + 1 / odds)
        if not (0 < a < inf and 0 < b < inf and odds >= 0):
            out.floats[row] = nan
        elif (b + 1) * x <= (a + 1) * y:
            out.floats[row] = _compute_lower_tail(a, b, x, y)
        else:
            out.floats[row] = 1 - _compute_lower_tail(b, a, y, x)
    return 0
