"""The code for `x_transform` and `y_transform`, and the rounding error that it adds."""

import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.transforms import TRANSFORMS, restore_values
from polylsq._output.codegen.listing import Step
from polylsq._regression.polynomial.horner import (
    FLOAT32,
    FLOAT64,
    INTEGER,
    LIBRARY_ULPS,
    Argument,
    Arithmetic,
)

_CALL_ROUNDINGS = 2 * LIBRARY_ULPS


class _TransformCode(NamedTuple):
    apply: Step
    invert: Step
    slope: float  # of the inverse, divided by `scale`
    scale: str = "the result"


_CODE = {
    "log": _TransformCode(Step("log(v)", r"\ln(v)"), Step("exp(v)", r"\exp(v)"), 1),
    "log10": _TransformCode(
        Step("log10(v)", r"\log_{10}(v)"), Step("pow(10.0, v)", "10^{v}"), math.log(10)
    ),
    "reciprocal": _TransformCode(
        Step("1.0 / v", "1 / v"), Step("1.0 / v", "1 / v"), 1, "the square of the result"
    ),
    "sqrt": _TransformCode(
        Step("sqrt(v)", r"\sqrt{v}"),
        Step("pow(v, 2.0)", "v^{2}"),
        2,
        "the square root of the result",
    ),
}
_CLIPPED_SQUARE = Step("fabs(v) * fmax(v, 0.0)", r"\max(v, 0)^{2}")  # fmax alone drops NaN


def list_apply_steps(name: str | None) -> tuple[Step, ...]:
    return (_CODE[name].apply,) if name else ()


def list_invert_steps(name: str | None, is_in_domain: bool = True) -> tuple[Step, ...]:
    if name == "sqrt" and not is_in_domain:
        return (_CLIPPED_SQUARE,)
    return (_CODE[name].invert,) if name else ()


@np.errstate(all="ignore")
def compute_inverse_slopes(name: str | None, values: Floats) -> Floats:
    """The magnitude of the inverse's slope at these transformed values."""
    if not name:
        return np.ones_like(values)
    return np.abs(TRANSFORMS[name].differentiate_inverse(values))


def has_pole(name: str | None, limits: Floats) -> bool:
    return name == "reciprocal" and bool(limits.min() <= 0 <= limits.max())


def add_input_rounding(name: str | None, argument: Argument) -> Argument:
    """Let `argument` stand for the transformed value, which is computed in its type."""
    if not name:
        return argument
    x_type = argument.arithmetic
    magnitudes = np.abs(restore_values(name, np.array([argument.low, argument.high], float)))
    is_extreme = any(x and not 1e-30 < x < 1e30 for x in magnitudes)
    if x_type is INTEGER or (x_type is FLOAT32 and is_extreme):
        x_type = FLOAT64
    # A logarithm turns the relative error of its argument into an absolute one.
    is_logarithm = name.startswith("log")
    return argument._replace(
        arithmetic=x_type,
        rounding=(_CALL_ROUNDINGS if is_logarithm else 2) * x_type.roundoff,
        absolute_rounding=is_logarithm * x_type.roundoff,
    )


def bound_output_error(
    name: str | None, limits: Floats, error: float, arithmetic: Arithmetic
) -> float:
    """The error of the result, if its transformed value is within `limits` and has `error`."""
    if not name:
        return error
    ends = np.array([limits.min() - error, limits.max() + error])
    magnitude = np.abs(restore_values(name, ends)).max()
    if has_pole(name, ends) or not magnitude < arithmetic.largest:
        return math.inf
    rounding = _CALL_ROUNDINGS * arithmetic.roundoff * magnitude + arithmetic.smallest
    return float(compute_inverse_slopes(name, ends).max() * error + rounding)


def bound_scaled_error(
    name: str, magnitude: float, error: float, arithmetic: Arithmetic
) -> tuple[float, str]:
    """As `bound_output_error`, as a multiple of a function of the result, which is named."""
    rounding = _CALL_ROUNDINGS * arithmetic.roundoff
    rounding *= 1 if name.startswith("log") else magnitude
    return _CODE[name].slope * error + rounding, _CODE[name].scale
