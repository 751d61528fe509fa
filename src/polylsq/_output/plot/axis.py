"""An axis of numbers: the transform of the fit, a log scale, and the limits of the view."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogFormatterSciNotation

from polylsq._core.dataset import Array, Floats
from polylsq._core.transforms import TRANSFORMS, restore_values

_CLIP_SPANS = 20  # how far outside the view an unbounded band is drawn, in units of its height
_UNBOUNDED_SPANS = 0.1  # how far such a band extends the view


class NumberAxis(NamedTuple):
    """Shows the caller's units. The fit's values are on the scale of `transform`."""

    transform: str | None = None
    is_log: bool = False

    @classmethod
    def create(cls, transform: str | None, scale: str | None) -> NumberAxis:
        return cls(transform, scale == "log" if scale else transform in ("log", "log10"))

    @property
    def has_pole(self) -> bool:
        return self.transform == "reciprocal"

    def restore(self, values: Floats) -> Floats:
        return restore_values(self.transform, values)

    def restore_sigma(self, values: Floats, sigma: Floats | None) -> Floats | None:
        """Convert the standard deviations of `values`, which are on the scale of the fit."""
        if sigma is None or not self.transform:
            return sigma
        return np.asarray(sigma * np.abs(TRANSFORMS[self.transform].differentiate_inverse(values)))

    def break_at_poles(self, value: Floats, *limits: Floats) -> list[Floats]:
        """A curve and its limits, with NaN where the curve changes sign through infinity."""
        if not self.has_pole:
            return [value, *limits]
        is_gap = np.diff(np.sign(value), prepend=np.sign(value[:1])) != 0
        return [np.where(is_gap, np.nan, column) for column in (value, *limits)]

    def mark_visible(self, values: Floats) -> Array:
        return (values > 0) & (values < np.inf) if self.is_log else np.isfinite(values)

    @np.errstate(all="ignore")
    def to_uniform(self, values: Any) -> Any:
        """Map to a scale on which equal differences are equal distances along the axis."""
        return np.log10(np.maximum(values, 0)) if self.is_log else values

    def from_uniform(self, values: Any) -> Any:
        return 10.0 ** np.clip(values, -307, 307) if self.is_log else values

    def build_grid(self, low: float, high: float, point_count: int) -> Floats:
        grid = (np.geomspace if self.is_log else np.linspace)(low, high, point_count)
        if not self.transform:
            return grid
        # The curve may be steep where the transform is.
        transform = TRANSFORMS[self.transform]
        first, last = transform.apply(np.array([low, high]))
        points = self.restore(np.linspace(first, last, point_count))
        grid = np.union1d(grid, points[(low < points) & (points < high)])
        return np.asarray(grid[~transform.mark_invalid(grid)])

    def configure(self, ax: Axes, name: str) -> None:
        """Set the scale of the axis `name`, which is "x" or "y"."""
        axis: Axis = getattr(ax, f"{name}axis")
        if self.is_log != (axis.get_scale() == "log"):
            ax.set(**{f"{name}scale": "log" if self.is_log else "linear"})
            if self.is_log:
                axis.set_major_formatter(_LogFormatter())
                axis.set_minor_formatter(_LogFormatter())


LINEAR_AXIS = NumberAxis()


class _LogFormatter(LogFormatterSciNotation):
    """Writes 300 for 3×10², if every number in view is short."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        text = super().__call__(x, pos)
        limits = self.axis.get_view_interval() if self.axis else ()
        return f"{x:g}" if text and all(1e-4 < limit < 1e5 for limit in limits) else text


class VerticalView:
    """Keeps curves and bands, which may be unbounded, from flattening the rows in `y_range`."""

    def __init__(
        self, axis: NumberAxis, y_range: tuple[float, float], is_limited: bool, max_spans: float = 1
    ) -> None:
        # A bounded curve or band may extend the view by `max_spans` times its height.
        self._max_spans = max_spans
        self._axis, self._is_limited = axis, is_limited
        self._low, self._high = self._limits = tuple(axis.to_uniform(np.array(y_range)))
        self._span = self._high - self._low or abs(self._high) or 1

    def clip(self, values: Floats) -> Floats:
        """Return finite coordinates for a curve or a band's edge, and extend the view for it."""
        if not self._is_limited or np.isnan(values).all():
            return values
        positions = self._axis.to_uniform(values)
        low, high = np.nanmin(positions), np.nanmax(positions)
        below, above = (
            self._span * (self._max_spans if math.isfinite(end) else _UNBOUNDED_SPANS)
            for end in (low, high)
        )
        self._limits = (
            min(self._limits[0], max(low, self._low - below)),
            max(self._limits[1], min(high, self._high + above)),
        )
        margin = _CLIP_SPANS * self._span
        ends = self._axis.from_uniform(np.array([self._low - margin, self._high + margin]))
        return np.asarray(values.clip(*ends))

    @contextlib.contextmanager
    def limit_autoscaling(self, ax: Axes, x_range: tuple[float, float]) -> Iterator[None]:
        """Autoscale to this view, not to the artists added meanwhile. Earlier ones still count."""
        earlier_limits = ax.dataLim.frozen()
        yield
        if self._is_limited:
            ax.dataLim = earlier_limits
            y_range = self._axis.from_uniform(np.array(self._limits))
            ax.update_datalim(np.column_stack([x_range, y_range]))
        ax.autoscale_view()


def draw_markers(ax: Axes, x: Floats, y: Floats, label: str | None, **style: Any) -> None:
    """Draw markers. One that a log axis cannot show goes on the left or the bottom edge."""
    is_left, is_below = (x <= 0) & (ax.get_xscale() == "log"), (y <= 0) & (ax.get_yscale() == "log")
    for mask, transform, marker in (
        (~is_left & ~is_below, None, "o"),
        (is_left & ~is_below, ax.get_yaxis_transform(), "<"),
        (~is_left & is_below, ax.get_xaxis_transform(), "v"),
        (is_left & is_below, ax.transAxes, "v"),
    ):
        if not mask.any():
            continue
        keywords: dict[str, Any] = {"marker": marker, "ls": "", "label": label} | style
        if transform:
            keywords |= {"transform": transform, "clip_on": False, "in_layout": False}
        ax.plot(np.where(is_left, 0, x)[mask], np.where(is_below, 0, y)[mask], **keywords)
        label = None
