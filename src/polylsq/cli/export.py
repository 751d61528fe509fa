"""`polylsq export` and `polylsq approximate`, the commands that print code."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

import polylsq as pls
from polylsq import io
from polylsq.cli import options
from polylsq.cli.console import exit_on_error, print_json, print_note, print_reader_notes
from polylsq.cli.options import (
    OptionalFloat,
    OptionalInt,
    OptionalText,
    OptionalTextList,
    define_option,
)
from polylsq.cli.outputs import CommandOutputs
from polylsq.cli.predict import SavedPath, load_fit, parse_derivative

Key = Annotated[
    OptionalTextList,
    define_option("--key", metavar="KEY", help="The group or series; once for each --by column."),
]
Derivative = Annotated[
    str, define_option(metavar="K", help="Export this derivative; for several variables 1,0.")
]
Inverse = Annotated[bool, define_option("--inverse", help="Export x as a function of y.")]
InverseRange = Annotated[
    OptionalTextList,
    define_option("--x-range", metavar="LOW,HIGH", help="With --inverse, invert only these x."),
]


@dataclass(frozen=True)
class CodeOptions:
    heading = "The code"

    to: Annotated[
        OptionalText, define_option(metavar="LANGUAGE", help="c, python, excel or latex.")
    ] = None
    name: Annotated[
        OptionalText, define_option("--name", metavar="NAME", help="The function's name (curve).")
    ] = None
    dtype: Annotated[
        OptionalText,
        define_option(metavar="TYPE", help="The code's arithmetic: float64 or float32."),
    ] = None
    cell: Annotated[
        OptionalText,
        define_option(
            "--cell", metavar="CELL", help="For excel, the first input's cell (A2), or each: A2,C2."
        ),
    ] = None

    def validate(self) -> None:
        if self.to is None:
            raise ValueError("choose a language with --to: c, python, excel or latex")
        io.check_export_options(self.to, self._function_name, dtype=self.dtype, cell=self._cells)

    def export_curve(self, curve: pls.Curve, **keywords: Any) -> str:
        text = curve.export(
            str(self.to), self._function_name, dtype=self.dtype, cell=self._cells, **keywords
        )
        return text.removesuffix("\n")

    @property
    def _cells(self) -> str | list[str] | None:
        return (
            self.cell.replace(" ", "").split(",") if self.cell and "," in self.cell else self.cell
        )

    @property
    def _function_name(self) -> str:
        return "curve" if self.name is None else self.name


def export(
    saved: SavedPath,
    code: CodeOptions,
    key: Key = None,
    derivative: Derivative = "0",
    trend: options.Trend = False,
    inverse: Inverse = False,
    x_range: InverseRange = None,
) -> None:
    """Print a saved fit as C, Python, an Excel formula or LaTeX.

    It is in Horner form on a centred variable, and states its valid range, its rounding error and
    the fit's residual error.
    """
    with exit_on_error():
        code.validate()
        order = parse_derivative(derivative)
        if "-" in derivative:
            raise ValueError(f"--derivative must be at least 0, not {derivative}")
        fit = load_fit(saved).select(*key or ())
        curve = (fit.trend if trend else fit).derivative(order)
        ranges = options.parse_ranges(x_range)
        io.print_text(code.export_curve(curve, inverse=inverse, x_range=ranges))


@dataclass(frozen=True)
class Columns:
    heading = options.DataGroup.heading

    x: options.X = None
    y: options.Y = None
    epoch: options.Epoch = None
    missing: options.Missing = None
    missing_values: options.MissingValues = None
    x_range: options.XRange = None


@dataclass(frozen=True)
class Polynomial:
    heading = options.Polynomial.heading

    max_error: Annotated[
        OptionalFloat, define_option(metavar="E", help="Use the lowest degree within this error.")
    ] = None
    degree: Annotated[
        OptionalInt, define_option("-d", "--degree", metavar="N", help="In place of --max-error.")
    ] = None
    max_degree: Annotated[
        OptionalInt,
        define_option(metavar="N", help="The highest degree to try (100; 3 for pieces)."),
    ] = None
    knot_count: Annotated[
        OptionalText,
        define_option(metavar="auto", help="Use pieces, each as long as --max-error allows."),
    ] = None
    origin: options.Origin = None
    unit: options.Unit = None


@dataclass(frozen=True)
class Results:
    heading = "Results"

    plot: options.Plot = None
    json: options.Json = False


def approximate(
    files: options.Tables,
    columns: Columns,
    polynomial: Polynomial,
    code: CodeOptions,
    results: Results,
    reading: options.ReadGroup,
    threads: options.Threads = None,
) -> None:
    """Replace a table by the polynomial of lowest degree that is within --max-error at every row.

    With --knot-count auto, use continuous pieces of a low degree. With --to, print code in place of
    the report. It meets the error too, including its rounding; --dtype float32 makes it do so in
    single precision.
    """
    with exit_on_error():
        has_pieces = polynomial.knot_count is not None
        if not has_pieces and (polynomial.max_error is None) == (polynomial.degree is None):
            raise ValueError(
                "give either --max-error, for the lowest degree within it, or --degree"
            )
        if replace(code, dtype=None) != CodeOptions():
            code.validate()
        files, data = io.expand_paths(files), options.DataGroup(**asdict(columns))
        outputs = CommandOutputs(files, {}, results.plot, results.json)
        data_keywords = data.to_keywords()
        keywords = {name: data_keywords[name] for name in asdict(columns)}
        keywords |= options.build_keywords(polynomial)
        dtype = "float64" if code.dtype is None and code.to in ("c", "python") else code.dtype
        table = reading.open_table(files, data.missing_codes)
        with print_reader_notes(table), outputs:
            curve = pls.approximate(data=table, dtype=dtype, threads=threads, **keywords)
            source = code.export_curve(curve) if code.to else None
            if results.plot:
                outputs.write_figure(results.plot, curve.plot(data=table, pyplot=False))
        if not (results.json or source):
            io.print_text(curve)
            return
        members = curve.to_dict()
        for warning in curve.warnings:
            print_note(f"warning: {warning}")
        if dropped_count := members["n_dropped"]:
            print_note(f"rows dropped as missing: {dropped_count:,}")
        if results.json:
            print_json(members | ({"code": source} if source else {}))
        else:
            io.print_text(source)
