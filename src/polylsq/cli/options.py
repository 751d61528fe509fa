"""The options that commands share.

A group is a dataclass with a `heading` for the help. Each field is `Annotated[type, option]`, with
an optional third item: a function that converts the argument text to the library's value.
An option has a type alias only if several groups share it.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

from polylsq import io
from polylsq.cli.command import Declaration
from polylsq.cli.console import (
    ProgressBar,
    format_flag,
    parse_assignments,
    parse_missing_codes,
    parse_number_list,
    print_note,
)


def build_keywords(*groups: Any) -> dict[str, Any]:
    """The library's keyword arguments for the options that were given in these groups."""
    keywords = {}
    for group in groups:
        for field in dataclasses.fields(group):
            if (value := getattr(group, field.name)) is not None:
                _, _, *converter = get_args(field.type)
                keywords[field.name] = converter[0](value) if converter else value
    return keywords


def parse_sigma_x(text: str) -> Any:
    """A number, or a duration such as 2s. The library would take other text as a column name."""
    if not (
        io.is_number(text) or (text[:1] in "0123456789.+-" and io.parse_duration(text) is not None)
    ):
        raise ValueError(
            f"--sigma-x must be a number or a duration such as 2s, not {text!r}; give "
            "--sigma-x-column for a column"
        )
    return io.parse_number(text)


def parse_sigma(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(
            f"--sigma must be a number, not {text!r}; omit it to estimate the noise, or give "
            "--sigma-column for a column"
        ) from None


def define_option(*flags: str, metavar: str | None = None, help: str) -> Declaration:
    """Without `flags`, the flag is derived from the parameter's name."""
    return Declaration(flags, metavar, help)


def define_file_argument(help: str, metavar: str = "FILE") -> Declaration:
    return Declaration((), metavar, help, is_argument=True)


OptionalText = str | None
OptionalTextList = list[str] | None
OptionalInt = int | None
OptionalFloat = float | None

Files = Annotated[
    list[str], define_file_argument("Tables, saved files, globs, directories, or - for stdin.")
]
Tables = Annotated[list[str], define_file_argument("Tables, globs, directories, or - for stdin.")]

X = Annotated[
    OptionalText,
    define_option("-x", metavar="COL", help="The x column: a name, or a number from 1."),
]
Y = Annotated[OptionalText, define_option("-y", metavar="COL", help="The y column.")]
By = Annotated[
    OptionalTextList,
    define_option(metavar="COL", help="Process each group separately; may be repeated."),
]
XColumns = Annotated[
    OptionalTextList,
    define_option(
        "-x",
        metavar="COL",
        help="The x column: a name, or a number from 1. Repeat for several variables.",
    ),
]
Covariates = Annotated[
    OptionalTextList,
    define_option(
        "--covariate",
        metavar="COL",
        help="A column of numbers or levels to adjust for; may be repeated.",
    ),
]
Epoch = Annotated[
    OptionalText, define_option(metavar="s|ms|us|ns", help="x is Unix time, in this unit.")
]
SigmaColumn = Annotated[
    OptionalText, define_option(metavar="COL", help="The standard deviation of each y.")
]
Weights = Annotated[
    OptionalText,
    define_option(
        metavar="RULE|COL", help="1/x, 1/x^2, a column of weights, or for fit 1/y, 1/y^2 or auto."
    ),
]
Transform = Annotated[
    OptionalText,
    define_option(metavar="NAME", help="Fit on this scale: log, log10, reciprocal or sqrt."),
    str.lower,
]
Missing = Annotated[
    OptionalText, define_option(metavar="drop|raise", help="How to handle missing values.")
]
MissingValues = Annotated[
    OptionalTextList, define_option(metavar="CODES", help="Codes for missing: -99,-98,ERR.")
]


def unwrap_single(items: Sequence[Any] | None) -> Any:
    """The only item of a repeatable option, or else all of them. None if there are none."""
    return items[0] if items and len(items) == 1 else items or None


def parse_numbers(texts: OptionalTextList) -> Any:
    """One item as a scalar, and several as a list."""
    return unwrap_single(parse_number_list(texts))


def parse_per_variable(text: str) -> Any:
    """One value, or for text such as 3,1 a tuple with one for each variable."""
    return unwrap_single(tuple(parse_number_list([text])))


def _parse_powers(texts: list[str]) -> list[Any]:
    """An item such as 2:1 is a term with a power of each variable."""
    return [
        tuple(map(io.parse_number, item.split(":")))
        if isinstance(item, str) and ":" in item
        else item
        for item in parse_number_list(texts)
    ]


def _parse_by_name(flag: str, texts: list[str]) -> Any:
    """One value, or a dict from NAME=VALUE pairs."""
    if all("=" in text for text in texts):
        pairs = parse_assignments(",".join(texts), flag)
        return {name: io.parse_number(value) for name, value in pairs.items()}
    if len(texts) > 1:
        raise ValueError(
            f"{flag} takes one value, but is given {len(texts)} times; for several variables, "
            "write each as NAME=VALUE"
        )
    return io.parse_number(texts[0])


def _parse_pairs(texts: OptionalTextList) -> list[list[Any]]:
    return [parse_number_list([text]) for text in texts or ()]


def parse_ranges(texts: OptionalTextList) -> Any:
    """Parse each LOW,HIGH. An empty end becomes None, which means unbounded."""
    return [[None if end == "" else end for end in pair] for pair in _parse_pairs(texts)] or None


XRange = Annotated[
    OptionalTextList,
    define_option(metavar="LOW,HIGH", help="Use only these x; may be repeated."),
    parse_ranges,
]


@dataclass(frozen=True)
class DataGroup:
    heading = "Columns and rows"

    x: X = None
    y: Y = None
    by: By = None
    epoch: Epoch = None
    sigma: Annotated[
        OptionalText,
        define_option(metavar="S", help="The known standard deviation of y."),
        parse_sigma,
    ] = None
    sigma_column: SigmaColumn = None
    weights: Weights = None
    missing: Missing = None
    missing_values: MissingValues = None
    x_range: XRange = None

    @property
    def missing_codes(self) -> tuple[Any, ...]:
        texts = self.missing_values or ()
        return tuple(code for text in texts for code in parse_missing_codes(text))

    def build_xy_keywords(self) -> dict[str, Any]:
        """The keywords that select x and y."""
        return {"x": self.x, "y": self.y}

    def to_keywords(self) -> dict[str, Any]:
        """A keyword for each option. `missing_values` has only the numeric codes."""
        if self.sigma is not None and self.sigma_column is not None:
            raise ValueError("give --sigma or --sigma-column, not both")
        parsed = build_keywords(self)
        keywords = {field.name: parsed.get(field.name) for field in dataclasses.fields(DataGroup)}
        del keywords["sigma_column"]
        keywords["sigma"] = self.sigma_column or parsed.get("sigma")
        keywords["missing"] = parsed.get("missing", "drop")
        numeric_codes = [code for code in self.missing_codes if not isinstance(code, str)]
        return keywords | {"missing_values": numeric_codes or None} | self.build_xy_keywords()


Fractions = Annotated[
    OptionalTextList,
    define_option(metavar="F", help="The fraction to keep of the top term, or of each: 1,1,0.5."),
    parse_numbers,
]
Bound = Annotated[
    OptionalFloat, define_option(metavar="A", help="The maximum magnitude of the top derivative.")
]
Origin = Annotated[
    OptionalText,
    define_option(metavar="X", help="Report powers of (x - origin)/unit."),
    io.parse_number,
]
Unit = Annotated[
    OptionalText,
    define_option(metavar="U", help="A number; for times s (default), h, day, year..."),
    io.parse_number,
]


@dataclass(frozen=True)
class Polynomial:
    heading = "The polynomial"

    degree: Annotated[
        OptionalText,
        define_option(
            "-d",
            "--degree",
            metavar="N",
            help="0 to 100, auto (default), or one for each variable: 3,1.",
        ),
        parse_per_variable,
    ] = None
    max_degree: Annotated[
        OptionalInt, define_option(metavar="N", help="The highest degree for auto (10).")
    ] = None
    powers: Annotated[
        OptionalTextList,
        define_option(
            metavar="K,K", help="Fit only these powers: 1,2, or for two variables 0:0,1:0,1:1."
        ),
        _parse_powers,
    ] = None
    period: Annotated[
        OptionalTextList,
        define_option(metavar="P", help="Add a cycle along x: 12, 24h or year; may be repeated."),
        parse_numbers,
    ] = None
    harmonics: Annotated[
        OptionalTextList,
        define_option(metavar="N", help="The number of harmonics (1), or one per period: 4,2."),
        parse_numbers,
    ] = None
    x_transform: Transform = None
    y_transform: Transform = None
    through: Annotated[
        OptionalTextList,
        define_option(metavar="X,Y", help="A point to pass through; may be repeated."),
        _parse_pairs,
    ] = None
    fractions: Fractions = None
    bound: Bound = None
    origin: Annotated[
        OptionalTextList,
        define_option(
            metavar="X", help="Report powers of (x - origin)/unit. By variable: temp=20."
        ),
        functools.partial(_parse_by_name, "--origin"),
    ] = None
    unit: Annotated[
        OptionalTextList,
        define_option(
            metavar="U",
            help="A number; for times s (default), h, day, year... By variable: time=day.",
        ),
        functools.partial(_parse_by_name, "--unit"),
    ] = None


def _parse_knots(texts: list[str]) -> Any:
    """A comma separates knots, so digits that could only be a decimal or a group are refused."""
    if texts == ["auto"]:
        raise ValueError("--knots gives positions; to search for them, give --knot-count auto")
    for text in texts:
        if not all(map(str.strip, text.split(","))):
            raise ValueError(f"--knots {text!r} has an empty item; write a list as 25,40,60")
        if re.search(r"\d,0\d+(\.\d*)?(,|$)", text):
            raise ValueError(
                f"--knots {text} could be one number or several; write each with a decimal point "
                "and no thousands separator or leading zero"
            )
    return parse_number_list(texts)


@dataclass(frozen=True)
class Shape:
    heading = "Piecewise and monotonic curves"

    knots: Annotated[
        OptionalTextList,
        define_option(
            metavar="X,X",
            help="Join pieces, cubic without -d, at these numbers or ISO dates; may be repeated.",
        ),
        _parse_knots,
    ] = None
    knot_count: Annotated[
        OptionalText,
        define_option(
            metavar="N", help="Search for N knots, or auto. The pieces are linear without -d."
        ),
        io.parse_number,
    ] = None
    continuity: Annotated[
        OptionalInt,
        define_option(
            metavar="K", help="The highest continuous derivative (degree - 1); -1 allows jumps."
        ),
    ] = None
    min_piece_rows: Annotated[
        OptionalInt, define_option(metavar="N", help="The fewest rows in a searched piece.")
    ] = None
    monotonic: Annotated[
        OptionalText,
        define_option(metavar="DIRECTION", help="increasing or decreasing, over the range of x."),
        str.lower,
    ] = None


@dataclass(frozen=True)
class Estimator:
    heading = "Robust fitting and standard errors"

    loss: Annotated[
        OptionalText,
        define_option(metavar="huber|bisquare", help="Downweight, or ignore, outliers in y."),
        str.lower,
    ] = None
    errors: Annotated[
        OptionalText,
        define_option(
            metavar="KIND",
            help="auto (default without -d), classical (default with -d), ar1, hc0 to hc3, or hac.",
        ),
        str.lower,
    ] = None
    lags: Annotated[
        OptionalInt, define_option(metavar="N", help="The maximum lag for hac, in rows.")
    ] = None


@dataclass(frozen=True)
class ReadGroup:
    heading = "Reading the file (auto-detected unless given)"

    separator: Annotated[
        OptionalText,
        define_option(metavar="CHAR", help="The delimiter: a character, tab or space."),
    ] = None
    decimal: Annotated[
        OptionalText, define_option(metavar=".|,", help="The decimal separator.")
    ] = None
    header: Annotated[
        OptionalInt, define_option(metavar="LINE", help="The line of column names; 0 for none.")
    ] = None
    first_line: Annotated[
        OptionalInt, define_option(metavar="LINE", help="The first line of data.")
    ] = None
    last_line: Annotated[
        OptionalInt, define_option(metavar="LINE", help="The last line to read.")
    ] = None
    comment: Annotated[
        OptionalText, define_option(metavar="TEXT", help="The prefix of comment lines.")
    ] = None
    date_order: Annotated[
        OptionalText, define_option(metavar="dmy|mdy|ymd", help="How to read 01/02/03.")
    ] = None
    date_format: Annotated[
        OptionalText, define_option(metavar="FORMAT", help="For unusual dates, such as %Y%m%d.")
    ] = None
    encoding: Annotated[
        OptionalText, define_option(metavar="NAME", help="The text encoding, such as cp1251.")
    ] = None
    sheet: Annotated[
        OptionalText,
        define_option(metavar="NAME", help="A workbook's sheet, or its number from 1."),
    ] = None

    def open_table(self, files: Sequence[str], missing_values: tuple[Any, ...]) -> io.Table:
        return io.open_table(
            files, missing_values=missing_values, progress=ProgressBar(), **asdict(self)
        )

    def build_file_set(self, files: Sequence[str], for_saving: bool = False) -> io.FileSet:
        return io.FileSet(
            files,
            for_saving=for_saving,
            progress=ProgressBar(),
            on_note=print_note,
            format_option=format_flag,
            **asdict(self),
        )


OptionalPath = Path | None
Output = Annotated[
    OptionalPath,
    define_option(
        "-o", "--output", metavar="TABLE", help="Write .csv, .tsv, .parquet or .nc; - is stdout."
    ),
]
Residuals = Annotated[
    OptionalPath, define_option(metavar="TABLE", help="Write the rows, with fitted and residual.")
]
Plot = Annotated[OptionalPath, define_option(metavar="OUT", help="Draw to a .png, .svg or .pdf.")]
Save = Annotated[
    OptionalPath,
    define_option(metavar="OUT", help="Save the fit, to predict or to add rows later."),
]
Overwrite = Annotated[
    bool, define_option("--overwrite", help="Replace a file that would otherwise be protected.")
]
Json = Annotated[bool, define_option("--json", help="Print one JSON object, at full precision.")]
Trend = Annotated[
    bool, define_option("--trend", help="Use the polynomial without seasonal terms or covariates.")
]
Level = Annotated[float, define_option(metavar="P", help="The band's confidence level (0.95).")]
Threads = Annotated[OptionalInt, define_option(metavar="N", help="The maximum thread count.")]
Scheduler = Annotated[
    OptionalText,
    define_option(metavar="ADDRESS", help="Read the files on this Dask cluster: tcp://HOST:PORT."),
]


def connect_scheduler(address: str | None, threads: int | None) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    if threads is not None:
        raise ValueError(
            f"--threads {threads} is not used with --scheduler; omit it, and set the thread count "
            "of the cluster's workers"
        )
    return io.connect_scheduler(address)
