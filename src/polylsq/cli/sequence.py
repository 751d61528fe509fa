"""`polylsq smooth`, and the options and outputs that it shares with `polylsq track`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import polylsq as pls
from polylsq import io
from polylsq.cli import options
from polylsq.cli.console import exit_on_error, parse_number_list, print_note, print_reader_notes
from polylsq.cli.options import OptionalInt, OptionalText, OptionalTextList, define_option
from polylsq.cli.outputs import CommandOutputs


def parse_at(texts: list[str]) -> Any:
    """Text with a colon may be a grid or a time, which the library decides from the kind of x."""
    points = parse_number_list(texts)
    if "" in points:
        raise ValueError("--at has an empty item; write a list as 1,2,3")
    return points[0] if len(points) == 1 and ":" in str(points[0]) else points


YColumns = Annotated[
    OptionalTextList, define_option("-y", metavar="COL", help="The y column; may be repeated.")
]
Step = Annotated[
    OptionalText, define_option(metavar="DX", help="Instead of -x, an even step: 0.1 or 10ms.")
]
Window = Annotated[
    OptionalInt, define_option(metavar="N", help="The rows in a window, missing ones included.")
]
Span = Annotated[
    OptionalText,
    define_option(metavar="WIDTH", help="A window's full width in x: 2.5 or 5min."),
    io.parse_number,
]
Unit = Annotated[
    OptionalText,
    define_option(metavar="U", help="Derivatives are per this; for times s (default), min, h..."),
    io.parse_number,
]
Degree = Annotated[
    int, define_option("-d", "--degree", metavar="N", help="0 to 8, or with a window to 20 (2).")
]
SmoothWindow = Annotated[
    OptionalText,
    define_option(metavar="N", help="The rows in a window, or auto."),
    io.parse_number,
]
WindowFraction = Annotated[
    float | None, define_option(metavar="F", help="A window of this fraction of the valid rows.")
]
Kernel = Annotated[
    OptionalText,
    define_option(metavar="KIND", help="uniform (default), tricube (LOESS) or epanechnikov."),
]
OrderBy = Annotated[
    OptionalText,
    define_option(metavar="COL", help="Windows follow this column: a rolling regression."),
]
SmoothProcessNoise = Annotated[
    OptionalText,
    define_option(metavar="Q", help="Of the Kalman smoother: auto (default), or with --sigma, Q."),
    io.parse_number,
]
At = Annotated[
    OptionalTextList,
    define_option(
        metavar="X",
        help="Evaluate at these numbers or ISO dates, 1,2,3, or on a grid START:STOP:STEP; "
        "::STEP covers the range of x.",
    ),
    parse_at,
]
Align = Annotated[
    OptionalText,
    define_option(metavar="KIND", help="center (default), or trailing: past rows only."),
]
Derivative = Annotated[
    int, define_option(metavar="K", help="Output this derivative instead of the value.")
]
Loss = Annotated[
    str, define_option(metavar="KIND", help="squared (default), or bisquare: robust to outliers.")
]


@dataclass(frozen=True)
class SeriesData(options.DataGroup):
    """Adds a repeatable -y, and --step as an alternative to -x."""

    y: YColumns = None  # type: ignore[assignment]
    step: Step = None

    def build_xy_keywords(self) -> dict[str, Any]:
        x = self.x if self.step is None else self._parse_step()
        return {"x": x, "y": options.unwrap_single(self.y)}

    def _parse_step(self) -> Any:
        if self.x is not None:
            raise ValueError("--step and -x are mutually exclusive; give only one")
        if not isinstance(step := io.parse_number(self.step or ""), str):
            return float(step)  # an int would be a column index
        if (duration := io.parse_duration(step)) is None:
            raise ValueError(f"--step must be a number or a duration such as 10ms, not {step!r}")
        return duration


@dataclass(frozen=True)
class FitData(SeriesData):
    """Adds a repeatable -x, covariates and errors in x, which only `polylsq fit` has."""

    x: options.XColumns = None  # type: ignore[assignment]
    covariates: options.Covariates = None
    sigma_x: Annotated[
        OptionalText,
        define_option(metavar="S", help="The known standard deviation of x: 0.1, or for times 2s."),
    ] = None
    sigma_x_column: Annotated[
        OptionalText, define_option(metavar="COL", help="The standard deviation of each x.")
    ] = None

    def to_keywords(self) -> dict[str, Any]:
        if self.sigma_x is not None and self.sigma_x_column is not None:
            raise ValueError("give --sigma-x or --sigma-x-column, not both")
        sigma_x = None if self.sigma_x is None else options.parse_sigma_x(self.sigma_x)
        return super().to_keywords() | {"sigma_x": self.sigma_x_column or sigma_x}

    def build_xy_keywords(self) -> dict[str, Any]:
        x = {"x": options.unwrap_single(self.x)} if self.step is None else {}
        return super().build_xy_keywords() | x | {"covariates": self.covariates}


@dataclass(frozen=True)
class Results:
    heading = "Results"

    output: options.Output = None
    plot: options.Plot = None
    overwrite: options.Overwrite = False

    @property
    def table_path(self) -> Path | None:
        """The table's path: -o, or else standard output unless there is a plot."""
        return self.output or (None if self.plot else Path("-"))

    def create_outputs(self, inputs: Sequence[str], save: Path | None = None) -> CommandOutputs:
        return CommandOutputs(
            inputs, {"-o": self.table_path}, self.plot, False, save, self.overwrite
        )

    def write_result(
        self,
        result: Any,
        source: io.Table | io.FileSet,
        outputs: CommandOutputs,
        allows_empty: bool = False,
        has_points: bool = False,
    ) -> None:
        """Write the result of `smooth` or `track`. Unless `allows_empty`, all NaN is an error.

        With `has_points`, the result is for the points of --at and not for the input rows.
        """
        for message in result.warnings:
            print_warning(message)
        if not allows_empty:
            result.raise_if_empty()
        if self.plot:
            outputs.write_figure(self.plot, result.plot(pyplot=False))
        if path := self.table_path:
            if isinstance(source, io.FileSet):  # NetCDF has no rows to join
                outputs.write_result(path, result, source)
            elif has_points:
                outputs.write_result(path, result)
            else:
                outputs.write_rows(path, io.join_results(source, result.iter_columns()))
        print_status_counts(result.status_counts)
        for line in result.format_chosen_settings(as_flags=True):
            print_note(f"chosen: {line}")


def print_warning(message: str) -> None:
    print_note(f"warning: {message}")


def print_status_counts(counts: Counter[str]) -> None:
    summary = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    print_note(f"status: {summary or 'no rows'}")


@dataclass(frozen=True)
class Smoothing:
    heading = "Smoothing"

    degree: Degree = 2
    process_noise: SmoothProcessNoise = None
    window: SmoothWindow = None
    span: Span = None
    window_fraction: WindowFraction = None
    kernel: Kernel = None
    align: Align = None
    order_by: OrderBy = None
    at: At = None
    derivative: Derivative = 0
    unit: Unit = None
    loss: Loss = "squared"
    level: options.Level = 0.95


def smooth(
    files: options.Tables,
    data: SeriesData,
    smoothing: Smoothing,
    results: Results,
    read_group: options.ReadGroup,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Smooth or differentiate a column. It needs no option, and prints the settings it chose.

    The default is a Kalman smoother. --window, --span or --window-fraction selects local
    regression, whose band covers noise but not the bias of a window that is too wide. The rows
    are written with the columns value, stderr, low, high and status added.
    """
    with exit_on_error(), options.connect_scheduler(scheduler, threads):
        files = io.expand_paths(files)
        outputs = results.create_outputs(files)
        keywords = data.to_keywords() | options.build_keywords(smoothing)
        source: io.Table | io.FileSet = read_group.build_file_set(files)
        if isinstance(source, io.FileSet) and source.netcdf:
            keywords |= options.build_keywords(read_group)
            keywords["missing_values"] = list(data.missing_codes) or None
            result = pls.smooth(data=source.netcdf, threads=threads, **keywords)
        else:
            source = read_group.open_table(files, data.missing_codes)
            with print_reader_notes(source):
                result = pls.smooth(data=source, threads=threads, **keywords)
        with outputs:
            results.write_result(result, source, outputs, has_points=bool(smoothing.at))
            for note in result.notes:
                print_note(f"note: {note}")
