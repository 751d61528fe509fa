"""The finding of a cycle in the residuals, with the `period` or `harmonics` that would fit it.

Two periods are compared by the number of their cycles over the range of x, as the precision of
that number depends only on the noise and the number of rows.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats, Metadata
from polylsq._core.messages import OptionFormatter
from polylsq._core.transforms import format_formula
from polylsq._core.x_axis import UNITS, XAxis
from polylsq._output.formatting import escape_unprintable, format_number
from polylsq._output.report import messages
from polylsq._regression.solving import Solution

_NAMED_PERIODS = ("year", "week", "day", "h", "min", "s")
_NAMED_TOLERANCE = 0.2  # cycles; the phase of a natural cycle drifts more than noise explains
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.03, 0.25
_SAME_PERIOD_CYCLES = 1.5  # a peak this close to a fitted harmonic is a side lobe of it
_MAX_ADDED_HARMONICS = 6
_MANUAL_REMEDY = "Subtract the cycle, or average y over each period."


class Cycle(NamedTuple):
    """A cycle in the residuals of one series. Times are in nanoseconds."""

    period: float
    variance_fraction: float
    span: float  # the range of x
    row_count: int
    distinct_count: int  # of x

    @property
    def tolerance(self) -> float:
        """About four standard errors of the number of cycles (Rife and Boorstyn, 1974)."""
        fraction = min(self.variance_fraction, 1)
        stderr = math.sqrt(3 * (1 - fraction) / (fraction * self.row_count)) / math.pi
        return min(_MIN_TOLERANCE + 4 * stderr, _MAX_TOLERANCE)

    def compute_distance(self, period: float) -> float:
        return abs(self.span / self.period - self.span / period)


def mark_missing_harmonics(periods: Floats, solution: Solution) -> Array:
    """Whether `harmonics` could add each of `periods`, which has a row for each series."""
    is_missing = np.zeros(periods.shape, bool)
    for length, count, _ in solution.model.periods:
        spans = np.ptp(solution.x_offsets, axis=1, keepdims=True)
        harmonics = np.rint(float(length) / periods)
        is_near = np.abs(spans / periods - spans * harmonics / float(length)) < _MAX_TOLERANCE
        is_missing |= is_near & (harmonics > count) & (harmonics <= count + _MAX_ADDED_HARMONICS)
    return is_missing


def describe_cycle(
    cycle: Cycle,
    strength: str,
    solution: Solution,
    metadata: Metadata,
    format_option: OptionFormatter,
) -> str:
    name = escape_unprintable(format_formula(solution.model.x_transform, metadata.x_name))
    length = f"{format_number(cycle.period, 3)} in {name}"
    if metadata.x_axis.kind != "number":
        unit = _choose_unit(cycle.period)
        length = f"{format_number(cycle.period / UNITS[unit], 3)} {unit}{'s' * (unit == 'day')}"
    return (
        f"the residuals have a cycle with a period of about {length} ({strength}), which biases "
        f"the coefficients. {_suggest_remedy(cycle, solution, metadata.x_axis, format_option)}"
    )


def _choose_unit(period: float) -> str:
    return next((name for name, ns in UNITS.items() if period >= 2 * ns and name != "week"), "ns")


def _suggest_remedy(
    cycle: Cycle, solution: Solution, axis: XAxis, format_option: OptionFormatter
) -> str:
    model = solution.model
    spare_count = messages.count_spare_terms(solution)
    # At the Nyquist frequency, the sine and the cosine are collinear.
    is_resolved = cycle.span / cycle.period < (cycle.distinct_count - 1) / 2 - _MAX_TOLERANCE
    excludes_period = (
        model.through or model.is_fractional or model.x_transform or model.has_x_errors
    )
    if excludes_period or spare_count < 2 or not is_resolved:
        return _MANUAL_REMEDY
    counts = [period.harmonic_count for period in model.periods]
    name = next(_iterate_compatible_names(cycle, axis), None)
    for index, (length, count, label) in enumerate(model.periods):
        harmonic = max(round(length / cycle.period), 1)
        distance = cycle.compute_distance(float(length / harmonic))
        if harmonic <= count and distance < _SAME_PERIOD_CYCLES:
            return (
                f"The fit has period {label}, so check that value; or else the amplitude or phase "
                "changes, so fit a narrower range."
            )
        can_add = 0 < harmonic - count <= min(_MAX_ADDED_HARMONICS, spare_count // 2)
        if can_add and not name and distance < _MAX_TOLERANCE:
            counts[index] = harmonic
            option = format_option("harmonics", ",".join(map(str, counts)))
            return f"It is harmonic {harmonic} of period {label}, so use {option}."
    labels = [period.label.replace(" ", "") for period in model.periods]
    options = format_option("period", ",".join([*labels, name or _round_period(cycle, axis)]))
    if any(count > 1 for count in counts):
        options += f" and {format_option('harmonics', ','.join(map(str, [*counts, 1])))}"
    return f"Fit it with {options}."


def _iterate_compatible_names(cycle: Cycle, axis: XAxis) -> Iterator[str]:
    for name in _NAMED_PERIODS if axis.kind != "number" else ():
        distance = cycle.compute_distance(float(axis.parse_length(name, "period")))
        if distance < max(cycle.tolerance, _NAMED_TOLERANCE):
            yield name


def _round_period(cycle: Cycle, axis: XAxis) -> str:
    """The period with the fewest digits that the estimate is compatible with."""
    unit = "" if axis.kind == "number" else _choose_unit(cycle.period)
    scale = UNITS.get(unit, 1)
    for digits in range(1, 18):
        text = format_number(cycle.period / scale, digits)
        if cycle.compute_distance(float(text) * scale) < cycle.tolerance:
            break
    return text + unit
