"""The options of `polylsq fit` that style its plot."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from polylsq.cli.console import format_flag
from polylsq.cli.options import OptionalText, build_keywords, define_option


@dataclass(frozen=True)
class PlotStyle:
    heading = "Plot"

    x_scale: Annotated[
        OptionalText,
        define_option(metavar="linear|log", help="The x axis; log under a log transform."),
    ] = None
    y_scale: Annotated[
        OptionalText,
        define_option(metavar="linear|log", help="The y axis; log under a log transform."),
    ] = None
    plot_residuals: Annotated[
        OptionalText,
        define_option(metavar="KIND", help="The residual panel: raw, weighted, relative or none."),
    ] = None
    color: Annotated[
        OptionalText,
        define_option(metavar="COLOR", help="The fit's colour, such as black or '#0072b2'."),
    ] = None
    label: Annotated[
        OptionalText,
        define_option(metavar="TEXT", help="The fit's name in the legend."),
    ] = None

    def validate(self, plot: Path | None, residual_table: Path | None) -> None:
        if str(residual_table) in ("raw", "weighted", "relative", "none"):
            raise ValueError(
                f"--residuals names a table to write; use --plot-residuals {residual_table}"
            )
        if not plot and (name := next(iter(build_keywords(self)), None)):
            raise ValueError(f"{format_flag(name)} applies to a plot; add --plot fit.png")

    def to_keywords(self) -> dict[str, Any]:
        """The keywords of `Report.plot`. The flag --residuals belongs to the table."""
        given = build_keywords(self)
        return {name.removeprefix("plot_"): value for name, value in given.items()}
