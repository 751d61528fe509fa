"""The options, inputs and outputs of smoothers and trackers.

A step is one unit of `Runs.x`. Windows and half-lives are converted to steps.
"""

from collections.abc import Callable
from enum import IntEnum
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.errors import DataError
from polylsq._core.model_building import parse_fractional_order
from polylsq._core.options import NoiseSpec
from polylsq._core.validation import as_list, check_choice, is_real, parse_integer, parse_real
from polylsq._core.x_axis import EPOCH_TICKS, NUMERIC_AXIS, XAxis

MAX_WINDOW_DEGREE = 20
MAX_TRACKER_DEGREE = 8

type Length = Fraction | float  # a distance in x


class Runs(NamedTuple):
    """Rows sorted by x within each run. A run is a group, or all the rows.

    Values are finite or, in y and w, NaN. The arrays may be the caller's, with any strides.
    """

    x: Array  # float64, or int64 for times and large integers; none is missing
    y: Floats  # rows by columns: the series of a smooth, or the axes of a track
    w: Floats | None  # rows by 1, or like y: weights or 1/sigma²; 0 or NaN makes a row missing
    bounds: Array  # int64: the start index of each run, and the end of the last
    noise: NoiseSpec  # a single sigma is here and not in w
    unit: Length = 1  # derivatives are per this many steps of x
    is_strictly_ascending: bool = False  # if known, the search for tied x is skipped
    regressor: Array | None = None  # with `order_by`, which x then holds: the polynomial's variable

    def find_measurements(self) -> Array:
        """Return a mask of the cells of y that are not missing and have a positive weight."""
        return ~np.isnan(self.y) & (True if self.w is None else self.w > 0)


class Window(NamedTuple):
    """The extent of a local fit: one of `rows`, `span` and `fraction`, or none if automatic."""

    rows: int | None = None
    span: Length | None = None  # the full width, in steps of x
    trailing: bool = False  # whether the window ends at its row, instead of being centred on it
    kernel: str = "uniform"  # or "tricube" or "epanechnikov", for which `rows` counts valid rows
    fraction: float | None = None  # of each series' valid rows

    @property
    def is_automatic(self) -> bool:
        return self.rows is self.span is self.fraction is None


class TrackerOptions(NamedTuple):
    """Unvalidated options. Their lengths are interpreted once the x axis is known."""

    degree: Any
    half_life: Any = None
    window: Any = None
    span: Any = None
    process_noise: Any = None
    gate: Any = None
    fractions: Any = None
    bound: Any = None
    unit: Any = None


class Tracking(NamedTuple):
    """A tracker's validated options. Without `half_life` and `window`, no sample is forgotten."""

    degree: int
    half_life: Length | None = None  # in steps of x
    window: Window | None = None
    process_noise: float | None = None  # per unit of x
    gate: float | None = None  # the probability of accepting a valid measurement
    fractions: tuple[float, ...] | None = None
    bound: float | None = None  # on the highest derivative, per unit of x


class SampleFormat(NamedTuple):
    """The format of an online tracker's samples."""

    x_axis: XAxis
    noise: NoiseSpec
    shape: tuple[int, ...] = ()  # of a measurement
    even_step: Length | None = None  # if set, x is the row index times this step

    @property
    def axis_count(self) -> int:
        return self.shape[0] if self.shape else 1


class TrackerStatus(IntEnum):
    """The outcome of a tracker update."""

    STARTING = 0
    ACCEPTED = 1
    MISSING = 2
    OUTLIER = 3
    LATE = 4  # the sample is older than the newest one
    REACQUIRED = 5  # the track restarted from consistent outliers, or reverted such a restart
    ILL_CONDITIONED = 6


STATUS_NAMES = tuple(status.name.lower().replace("_", "-") for status in TrackerStatus)


class WindowStatus(IntEnum):
    """The outcome of a window fit: why it has no value, or no uncertainty."""

    OK = 0
    NO_DEGREES_OF_FREEDOM = 1
    TOO_FEW_POINTS = 2
    TOO_FEW_DISTINCT_X = 3
    ILL_CONDITIONED = 4


class Settings(NamedTuple):
    """The values that a method used, as arrays of runs by columns. None if it has no such value."""

    window: Array | None = None  # in rows
    sigma: Floats | None = None  # at weight 1
    process_noise: Floats | None = None  # per unit of x


class States(NamedTuple):
    """The result at each row of some `Runs`, NaN where there is too little data."""

    value: Floats  # rows by columns by derivatives
    stderr: Floats  # like value
    dof: Floats  # rows by columns: for Student's t, if the noise is estimated
    status: Array  # int8: a `WindowStatus` per row and column, or a `TrackerStatus` per row
    bias: Floats | None = None  # like value: the maximum under `bound`
    settings: Settings | None = None
    is_rejected: Array | None = None  # rows by columns: whether a robust loss gave the weight 0


def reduce_runs(operation: np.ufunc, values: Floats, bounds: Array) -> Floats:
    """Reduce the values of each run. An empty run gives NaN."""
    result, has_rows = np.full((len(bounds) - 1, *values.shape[1:]), np.nan), np.diff(bounds) > 0
    result[has_rows] = operation.reduceat(values, bounds[:-1][has_rows])
    return result


def to_decimal_fraction(number: Length) -> Fraction:
    """The shortest decimal that rounds to `number`, so that 0.6 is exactly six steps of 0.1."""
    return Fraction(str(number))


def split_double_double(number: Length) -> tuple[float, float]:
    """The nearest float64 to a time or duration, and its rounding error."""
    try:
        high = float(number)
    except OverflowError:
        raise DataError("a time or duration exceeds the range of float64") from None
    if high == number:
        return high, 0.0
    return high, float(number - (int(high) if isinstance(number, int) else Fraction(high)))


def parse_tracker_sigma(sigma: Any) -> float | tuple[float, ...] | None:
    """Validate the `sigma` of a `Tracker`: one number, or one for each axis."""
    if sigma is None:
        return None
    sigmas = tuple(float(parse_real(value, "sigma")) for value in as_list(sigma))
    if min(sigmas, default=0) <= 0:
        raise DataError(f"sigma must be positive and finite, not {sigma!r}")
    return sigmas if np.ndim(sigma) else sigmas[0]


def parse_horizon(ahead: Any, x_axis: XAxis) -> Length:
    return 0 if is_real(ahead) and ahead == 0 else x_axis.parse_length(ahead, "ahead")


def infer_sample_format(
    options: TrackerOptions, sigma: float | tuple[float, ...] | None, epoch: Any
) -> SampleFormat:
    """The sample format that the options imply, for validating them before the first sample."""
    lengths = options.half_life, options.span, options.unit
    x_axis = XAxis("duration") if any(map(NUMERIC_AXIS.as_time, lengths)) else NUMERIC_AXIS
    if epoch is not None:
        check_choice(epoch, "epoch", tuple(EPOCH_TICKS))
        x_axis = XAxis("date", "UTC", None, epoch)
    if isinstance(sigma, tuple):
        return SampleFormat(x_axis, NoiseSpec("sigmas"), (len(sigma),))
    return SampleFormat(x_axis, NoiseSpec("sigmas") if sigma is None else NoiseSpec("sigma", sigma))


def build_tracking(
    options: TrackerOptions, noise: NoiseSpec, x_axis: XAxis, to_steps: Callable[[Length], Length]
) -> Tracking:
    """`to_steps` converts a length to steps of x. `process_noise` and `bound` stay per `unit`."""
    degree, half_life, rows, span, process_noise, gate, fractions, bound, _ = options
    degree = parse_integer(degree, "a tracker's degree", 0, MAX_TRACKER_DEGREE)
    option_names = [name for name, value in options._asdict().items() if value is not None]
    forgetting_options = [name for name in option_names if name in ("half_life", "window", "span")]
    if len(forgetting_options) > 1:
        raise ValueError(
            f"{' and '.join(forgetting_options)} are mutually exclusive; give only one"
        )
    if rows is not None:
        rows = parse_integer(rows, f"window for degree {degree}", degree + 1)
    if span is not None:
        span = to_steps(x_axis.parse_length(span, "span"))
    if process_noise is not None:
        conflicts = forgetting_options + [
            name for name in option_names if name in ("fractions", "bound")
        ]
        process_noise = _parse_process_noise(process_noise, noise, conflicts)
    if gate is not None and not 0 < (gate := float(parse_real(gate, "gate"))) < 1:
        raise ValueError(
            f"gate is the probability of accepting a valid measurement, such as 0.999, not {gate:g}"
        )
    if half_life is not None:
        half_life = to_steps(x_axis.parse_length(half_life, "half_life"))
    fractions, bound = parse_fractional_order(fractions, bound, degree, noise)
    window = None if rows is None and span is None else Window(rows, span, trailing=True)
    return Tracking(degree, half_life, window, process_noise, gate, fractions, bound)


def is_automatic(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _parse_process_noise(value: Any, noise: NoiseSpec, conflicts: list[str]) -> float:
    if is_automatic(value):  # `track` replaces it first
        raise ValueError(
            'process_noise="auto" needs all the rows in advance, so a Tracker, a live pipe, --save '
            "and --resume cannot use it; run track on recorded rows with it, and give the "
            "process_noise and sigma that it reports"
        )
    if isinstance(value, str):
        raise ValueError(f"process_noise must be a number or 'auto', not {value!r}")
    if (density := float(parse_real(value, "process_noise"))) < 0:
        raise ValueError(f"process_noise is a spectral density, so 0 or more, not {value!r}")
    if conflicts:
        raise ValueError(f"process_noise and {conflicts[0]} are mutually exclusive; give only one")
    if not noise.is_known:
        raise ValueError("process_noise needs a known measurement noise; give sigma too")
    return density
