"""The options that style the plot of a fit, and their validation."""

from typing import Any, NamedTuple

from matplotlib.colors import is_color_like, to_rgba

from polylsq._core.validation import check_choice

_SCALES = ("linear", "log")
_RESIDUAL_KINDS = ("raw", "weighted", "relative", "none")


class PlotOptions(NamedTuple):
    """The keywords of `Report.plot`. None selects a default that depends on the fit."""

    x_scale: str | None = None
    y_scale: str | None = None
    residuals: str | None = None
    color: Any = None
    label: str | None = None

    def validate(self) -> None:
        for name, choices in zip(self._fields, (_SCALES, _SCALES, _RESIDUAL_KINDS), strict=False):
            if (value := getattr(self, name)) is not None:
                check_choice(value, name, choices)
        if self.color is not None and not (is_color_like(self.color) and to_rgba(self.color)[3]):
            raise ValueError(
                "color must be a visible Matplotlib colour, such as 'black' or '#0072b2', "
                f"not {self.color!r}"
            )
        if self.label is not None and not isinstance(self.label, str):
            raise TypeError(f"label must be a string, not {self.label!r}")

    def reject(self, layout: str, *names: str, remedy: str = "") -> None:
        """Raise if one of `names` is given, as `layout` cannot apply it."""
        for name in names:
            if (value := getattr(self, name)) is not None:
                raise ValueError(f"{name}={value!r} does not apply to {layout}; omit it{remedy}")
