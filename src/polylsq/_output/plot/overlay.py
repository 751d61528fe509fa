"""The fits that share one axes: their residual panel, colours and legend."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection, PolyCollection, QuadMesh
from matplotlib.colors import same_color
from matplotlib.gridspec import SubplotSpec
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox

from polylsq._output.formatting import escape_unprintable
from polylsq._output.plot.elements import BAND_COLOUR, DATA_COLOUR, create_density_colour_map
from polylsq._output.plot.options import PlotOptions

# From Okabe and Ito's palette, which colour-blind readers can distinguish.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^DPX"  # they identify the fits in greyscale
_NEUTRAL_COLOUR = "#666666"
_MIN_INCHES, _MAX_INSIDE_ENTRIES = 3.5, 8  # beyond these, a legend in the axes would hide rows
_NARROW_LEGEND = {
    "ncols": 2, "fontsize": "x-small", "handlelength": 1.4, "columnspacing": 0.8, "borderpad": 0,
    "loc": "lower right", "bbox_to_anchor": (1, 1),
}  # fmt: skip
_ATTRIBUTE = "_polylsq_overlay"  # a weak dictionary would keep the figure alive through its values


@dataclass
class DrawnFit:
    label: str | None
    color: Any
    points: Line2D
    curve: Line2D
    artists: list[Artist]


@dataclass
class Overlay:
    """The state of an axes that has one or more fits."""

    ax: Axes
    residual_ax: Axes | None = None
    options: PlotOptions = field(default_factory=PlotOptions)  # as resolved for the first fit
    area: SubplotSpec | Bbox | None = None  # of `ax`, before the residual panel took a part
    zero_line: Line2D | None = None
    x_units: str = ""
    fits: list[DrawnFit] = field(default_factory=list)

    @classmethod
    def from_axes(cls, ax: Axes) -> Overlay:
        overlay: Overlay = vars(ax).setdefault(_ATTRIBUTE, cls(ax))
        if overlay.fits and not any(fit.curve in ax.lines for fit in overlay.fits):  # cleared
            overlay._remove_residual_axes()
            overlay = vars(ax)[_ATTRIBUTE] = cls(ax)
        return overlay

    def inherit_options(self, options: PlotOptions) -> PlotOptions:
        """Take the scales and the kind of residual from an earlier fit, or a log axis."""
        if not self.fits:
            x_scale, y_scale = (
                "log" if axis.get_scale() == "log" else None
                for axis in (self.ax.xaxis, self.ax.yaxis)
            )
            return options._replace(
                x_scale=options.x_scale or x_scale, y_scale=options.y_scale or y_scale
            )
        for name in ("x_scale", "y_scale", "residuals"):
            if (value := getattr(options, name)) not in (
                None,
                first := getattr(self.options, name),
            ):
                raise ValueError(
                    f"ax already has a fit with {name}={first!r}, so {name}={value!r} cannot "
                    "apply; give it for the first fit"
                )
        return self.options._replace(color=options.color, label=options.label)

    def start_fit(self, options: PlotOptions, x_units: str) -> None:
        if self.fits and x_units != self.x_units:
            raise ValueError(f"ax shows x as {self.x_units}, and this fit needs {x_units}; omit ax")
        self.options, self.x_units = options, x_units
        if options.residuals != "none" and self.residual_ax is None:
            self.area = self.ax.get_subplotspec() or self.ax.get_position()
            self.residual_ax = _add_residual_axes(self.ax)

    def list_artists(self) -> list[Artist]:
        axes = filter(None, (self.ax, self.residual_ax))
        return [artist for ax in axes for artist in list_data_artists(ax)]

    def add_fit(self, fit: DrawnFit) -> None:
        """Register a fit that was drawn in the default colours. Several get a colour each."""
        self.fits.append(fit)
        for index, item in enumerate(self.fits):
            if item.color is None and len(self.fits) > 1:
                item.color = self._choose_colour(index)
            if item.color is not None:
                set_colour(item.artists, item.color, _MARKERS[index % len(_MARKERS)])
                item.artists = []
        if fit.label is not None:  # for a legend that the caller makes
            fit.curve.set_label(escape_unprintable(fit.label).replace("$", r"\$"))
        if self.zero_line and fit.color is not None:
            self.zero_line.set_color(_NEUTRAL_COLOUR)

    def draw_legend(self, is_outside: bool) -> None:
        entries = list(zip(*self.ax.get_legend_handles_labels(), strict=True))
        fit_entries: list[tuple[Any, str]] = []
        if len(self.fits) > 1 or self.fits[0].label is not None:
            handles = [(fit.points, fit.curve) for fit in self.fits]
            fit_entries = list(zip(handles, self._list_labels(), strict=True))
            entries = [entry for entry in entries if not any(entry[0] in pair for pair in handles)]
        counts = Counter(label for _, label in entries)
        distinct = {label: handle for handle, label in entries}
        labels = [*(label for _, label in fit_entries), *distinct]
        is_narrow = bool(fit_entries) and self.ax.bbox.width < _MIN_INCHES * self.ax.figure.dpi
        placement: dict[str, Any] = {"loc": self._choose_legend_location()}
        if is_outside or is_narrow or len(labels) > _MAX_INSIDE_ENTRIES:
            placement = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
            placement |= _NARROW_LEGEND if is_narrow else {"ncols": 3}
        all_handles = [*(handle for handle, _ in fit_entries), *distinct.values()]
        placement.setdefault("fontsize", "small")
        legend = self.ax.legend(all_handles, labels, **placement)
        for text in legend.get_texts()[: len(fit_entries)]:
            text.set_parse_math(False)
        for handle, label in zip(legend.legend_handles, labels, strict=True):
            if handle and counts[label] > 1:  # the entry describes several fits
                if isinstance(handle, Patch):
                    handle.set_alpha(np.ravel(handle.get_facecolor())[3])
                set_colour([handle], _NEUTRAL_COLOUR)

    def _remove_residual_axes(self) -> None:
        if self.residual_ax and self.residual_ax in self.ax.figure.axes:
            self.residual_ax.remove()
        if isinstance(self.area, SubplotSpec):
            self.ax.set_subplotspec(self.area)
        elif self.area is not None:
            self.ax.set_position(self.area)
        self.ax.tick_params(which="both", labelbottom=True)
        self.ax.xaxis.offsetText.set_visible(True)

    def _choose_colour(self, index: int) -> str:
        used = [fit.color for fit in self.fits if fit.color is not None]
        unused = (c for c in _COLOURS if not any(same_color(c, other) for other in used))
        return next(unused, _COLOURS[index % len(_COLOURS)])

    def _list_labels(self) -> list[str]:
        """The label of each fit. Default labels are numbered if they would be equal."""
        defaults = [str(fit.curve.get_label()) for fit in self.fits]
        return [
            escape_unprintable(fit.label)
            if fit.label is not None
            else default + f" ({number})" * (defaults.count(default) > 1)
            for number, fit, default in zip(itertools.count(1), self.fits, defaults)
        ]

    def _choose_legend_location(self) -> str:
        """Replaces Matplotlib's loc="best", which is slow for many points and ignores images."""
        points = np.concatenate([fit.curve.get_xydata() for fit in self.fits])
        x, y = (self.ax.transScale + self.ax.transLimits).transform(points).T
        clearance = {}
        for index, side in enumerate(("left", "center", "right")):
            heights = y[(np.abs(x - (0.2 + 0.3 * index)) <= 0.2) & np.isfinite(y)].clip(0, 1)
            clearance[f"upper {side}"] = 1.01 - heights.max(initial=0)  # wins a tie
            clearance[f"lower {side}"] = heights.min(initial=1)
        return max(clearance, key=clearance.__getitem__)


def list_data_artists(ax: Axes) -> list[Artist]:
    return [*ax.lines, *ax.collections, *ax.images, *ax.patches]


def set_colour(artists: Iterable[Artist], color: Any, marker: str = "o") -> None:
    """Give artists one colour. Rows get `marker`, which is open unless it is a circle."""
    for artist in artists:
        if isinstance(artist, AxesImage | QuadMesh):
            artist.set_cmap(create_density_colour_map(color))
            artist.set_alpha(0.45)  # the curve, and the rows of other fits, must show
        elif isinstance(artist, Line2D):
            is_row = artist.get_marker() == "o" and same_color(artist.get_color(), DATA_COLOUR)
            artist.set(color=color, markeredgecolor=color)
            if is_row and marker != "o":  # open markers do not hide the same rows of another fit
                artist.set(marker=marker, markerfacecolor="none", markeredgewidth=0.8)
            elif artist.get_markerfacecolor() != "none":
                artist.set_markerfacecolor(color)
        elif isinstance(artist, Collection | Patch):
            if isinstance(artist, PolyCollection) and same_color(
                tuple(np.ravel(artist.get_facecolor())[:3]), BAND_COLOUR
            ):
                artist.set_alpha(0.07)  # the confidence band now has the same hue
            artist.set_color(color)


def _add_residual_axes(ax: Axes) -> Axes:
    """Shrink `ax`, and return new axes in the lowest quarter of its area."""
    if (grid_cell := ax.get_subplotspec()) is None:
        left, bottom, width, height = ax.get_position().bounds
        ax.set_position((left, bottom + 0.28 * height, width, 0.72 * height))
        return ax.figure.add_axes((left, bottom, width, 0.25 * height), sharex=ax)
    panels = grid_cell.subgridspec(2, 1, height_ratios=[3, 1], hspace=0.03)
    ax.set_subplotspec(panels[0])
    return ax.figure.add_subplot(panels[1], sharex=ax)
