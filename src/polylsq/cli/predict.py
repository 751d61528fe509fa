"""`polylsq predict`, and the prediction options that `polylsq fit` shares."""

import math
import re
import shlex
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import polylsq as pls
from polylsq import io
from polylsq.cli import options
from polylsq.cli.calibration import Limits
from polylsq.cli.console import (
    exit_on_error,
    format_flag,
    parse_assignments,
    parse_number_list,
    print_json,
)
from polylsq.cli.options import Level, OptionalFloat, OptionalText, OptionalTextList, define_option
from polylsq.cli.outputs import STANDARD_OUTPUT, CommandOutputs

_REMEDIES = {  # for an option without points
    "derivative": "add --at",
    "trend": "add --at",
    "replicates": "add --inverse or --detection-limits",
    "level": "add --at or --inverse, or for detection limits use --alpha",
}
_NOISE_FLAGS = {"sigma": "--at-sigma", "weights": "--at-weight"}


def parse_derivative(text: str) -> Any:
    if not re.fullmatch(r"\s*-?\d+(\s*,\s*-?\d+)*\s*", text):
        raise ValueError(
            f"--derivative must be an integer, or one for each variable such as 1,0, not {text!r}"
        )
    return options.parse_per_variable(text)


def _parse_named_points(texts: list[str]) -> dict[str, list[Any]]:
    """Each text is one point, with a value for each input. Return the values by input."""
    points = [parse_assignments(text, "--at") for text in texts]
    for text, point in zip(texts, points, strict=True):
        if point.keys() != points[0].keys():
            raise ValueError(
                f"--at {text} and --at {texts[0]} name different inputs; give every input in each"
            )
    return {name: _parse_input_values([point[name] for point in points]) for name in points[0]}


def _parse_input_values(texts: list[str]) -> list[Any]:
    """Numbers, or else dates and levels, which are spelled as the file reader spells them."""
    numbers = list(map(io.parse_number, texts))
    if any(isinstance(n, str) for n in numbers) or any(re.fullmatch(r"0\d+", t) for t in texts):
        return [text.title() if text.lower() in ("true", "false") else text for text in texts]
    return numbers


@dataclass(frozen=True)
class Prediction:
    heading = "Prediction"

    at: Annotated[
        OptionalTextList,
        define_option(
            metavar="X",
            help="Predict at these numbers or ISO dates: 1,2,3. With several inputs, at "
            "one point: counts=3,temp=20; may be repeated.",
        ),
    ] = None
    inverse: Annotated[
        OptionalTextList, define_option(metavar="Y", help="Find the x that gives each of these.")
    ] = None
    replicates: Annotated[
        OptionalText,
        define_option(metavar="N|COL", help="Each reading is the mean of N measurements."),
        io.parse_number,
    ] = None
    derivative: Annotated[
        str,
        define_option(metavar="K", help="Predict this derivative; for several variables 1,0."),
        parse_derivative,
    ] = "0"
    trend: options.Trend = False
    band: Annotated[
        OptionalText,
        define_option(
            metavar="KIND",
            help="confidence (default), prediction (default for an inverse), simultaneous.",
        ),
    ] = None
    level: Level = 0.95
    at_sigma: Annotated[
        OptionalFloat, define_option(metavar="S", help="The sigma of a new observation.")
    ] = None
    at_weight: Annotated[
        OptionalFloat, define_option(metavar="W", help="The weight of a new observation.")
    ] = None

    @property
    def has_points(self) -> bool:
        return bool(self.at or self.inverse)

    def validate(self, has_limits: bool = False) -> None:
        """Check the options for a list of points, before any data is read."""
        if has_limits and not self.inverse:  # --replicates then describes the limits alone
            replace(self, replicates=None).validate()
            return
        if not self.has_points and self != Prediction(self.at, self.inverse):
            defaults = vars(Prediction(self.at, self.inverse))
            name = next(name for name, value in vars(self).items() if value != defaults[name])
            remedy = _REMEDIES.get(name, "add --at or --inverse")
            raise ValueError(f"{format_flag(name)} describes a prediction; {remedy}")
        if self.at and self.inverse:
            raise ValueError("give --at, for y from x, or --inverse, for x from y; not both")
        if self.trend and self.inverse:
            raise ValueError("--trend goes with --at; an inverse is of the whole curve")
        if self.trend and self._band == "prediction":
            raise ValueError("a trend is not observed, so --trend takes no --band prediction")
        if self._band != "prediction" and (self.at_sigma, self.at_weight) != (None, None):
            raise ValueError(
                "--at-sigma and --at-weight describe a new observation; add --band prediction"
            )
        if parse_derivative(self.derivative) and self.inverse:
            raise ValueError("an inverse is of the curve itself, so it takes no --derivative")
        if self.replicates is not None and not self.inverse:
            raise ValueError("--replicates describes readings of y; it goes with --inverse or -y")
        flag = "--inverse" if self.inverse else "--at"
        points = parse_number_list(self.inverse) or self._parse_at()
        for point in chain(*points.values()) if isinstance(points, dict) else points:
            if point == "":
                raise ValueError(f"{flag} has an empty item; write a list as 1,2,3")
            if isinstance(point, float) and not math.isfinite(point):
                raise ValueError(f"{flag} needs finite points, not {point}")
            if self.inverse and isinstance(point, str):
                raise ValueError(f"--inverse needs numbers, not {point!r}")
        if isinstance(replicate_count := self._replicate_count, str):
            raise ValueError(f"without a file, --replicates is a number, not {replicate_count!r}")

    def evaluate(self, fit: pls.Fit, x_range: Any = None) -> pls.Estimate:
        """The estimate at the points. `x_range` selects among the roots of an inverse."""
        try:
            return (
                self._estimate_inverse(fit, x_range) if self.inverse else self._estimate_values(fit)
            )
        except pls.OptionRequiredError as error:
            if error.option in _NOISE_FLAGS:
                raise ValueError(f"{error.cause}; add {_NOISE_FLAGS[error.option]}") from None
            # The --x-range of `fit` would select rows, not a root.
            remedy = "choose one with polylsq predict SAVED --inverse Y --x-range LOW,HIGH"
            raise pls.DataError(f"{error.cause}; {remedy}") from None

    def build_plot_keywords(self, fit: pls.Fit) -> dict[str, Any]:
        """The keywords of `Report.plot`, which marks the curve's values and no derivative."""
        at = self._parse_at()
        if not at or self.trend or len(fit.input_names) > 1:
            return {}
        noise = {"at_sigma": self.at_sigma, "at_weight": self.at_weight}
        return {"at": at, "band": self._band, "level": self.level} | noise

    @property
    def _band(self) -> str:
        default = "prediction" if self.inverse else "confidence"
        return default if self.band is None else self.band

    @property
    def _replicate_count(self) -> Any:
        return 1 if self.replicates is None else io.parse_number(self.replicates)

    def _parse_at(self) -> list[Any] | dict[str, list[Any]]:
        texts = self.at or []
        has_names = any("=" in text for text in texts)
        return _parse_named_points(texts) if has_names else parse_number_list(texts)

    def _estimate_values(self, fit: pls.Fit) -> pls.Estimate:
        derivative = parse_derivative(self.derivative)
        at, noise = self._parse_at(), {"sigma": self.at_sigma, "weights": self.at_weight}
        names = (fit.trend if self.trend else fit).input_names
        if isinstance(at, list) and len(names) > 1:
            example = shlex.quote(",".join(f"{name}=VALUE" for name in names))
            raise ValueError(
                f"the fit has {len(names)} inputs, so --at needs each by name; "
                f"write --at {example}, and repeat it for each point"
            )
        x_is_time = isinstance(fit.unit, str)
        for point in at if isinstance(at, list) else ():
            if isinstance(point, str) and not x_is_time:
                raise ValueError(f"x holds numbers, so --at needs numbers, not {point!r}")
        try:
            if self.trend:
                estimate = fit.trend.predict(at, derivative, self._band, self.level)
            else:
                estimate = fit.predict(at, derivative, self._band, self.level, **noise)
        except pls.OptionRequiredError:
            raise
        except pls.DataError as error:  # the points are arguments, so this is a usage error
            raise ValueError(str(error)) from None
        # `predict` ignores other names, as it does the other columns of a frame.
        if isinstance(at, dict) and len(at) > len(names):
            owner = "trend" if self.trend else "fit"
            unknown = next(name for name in at if name not in names)
            raise ValueError(f"--at has {unknown!r}, but the {owner}'s inputs are {names}; omit it")
        return estimate

    def _estimate_inverse(self, fit: pls.Fit, x_range: Any) -> pls.Estimate:
        readings = parse_number_list(self.inverse)
        arguments = self._band, self.level, self._replicate_count
        keywords = {"x_range": x_range, "sigma": self.at_sigma, "weights": self.at_weight}
        estimate = fit.inverse(readings, *arguments, **keywords)
        if estimate.stderr.shape == (1,) and estimate.status[0] != "ok":
            fit.inverse(readings[0], *arguments, **keywords)  # raises unless it has a single root
        return estimate


SavedPath = Annotated[
    str, options.define_file_argument(metavar="SAVED", help="A file written by --save.")
]
Tables = Annotated[
    list[str] | None,
    options.define_file_argument("Rows to predict for, or - for standard input."),
]
RootRange = Annotated[
    OptionalTextList,
    define_option(metavar="LOW,HIGH", help="For an inverse, the range that holds the root."),
]


@dataclass(frozen=True)
class Columns:
    heading = "Columns of FILE (as in the fit, unless given)"

    x: options.XColumns = None
    y: Annotated[
        OptionalText,
        define_option("-y", metavar="COL", help="The readings, to find the x of each."),
    ] = None
    covariates: options.Covariates = None
    by: options.By = None
    sigma_column: options.SigmaColumn = None
    weights: options.Weights = None
    missing_values: options.MissingValues = None


@dataclass(frozen=True)
class Results:
    heading = "Results"

    output: options.Output = None
    json: options.Json = False
    overwrite: options.Overwrite = False


def predict(
    saved: SavedPath,
    prediction: Prediction,
    limits: Limits,
    columns: Columns,
    results: Results,
    reading: options.ReadGroup,
    files: Tables = None,
    x_range: RootRange = None,
) -> None:
    """Get y from x, or x from y, by a saved fit: at points, or for each row of a file.

    A file's rows are written out with the columns value, stderr, low, high, extrapolated and
    status added. With groups, each row is predicted by the fit of its own group.
    """
    with exit_on_error():
        limits.validate()
        if files and limits.detection_limits:
            raise ValueError(
                "--detection-limits describes the saved fit, not a file's rows; omit the file"
            )
        if bool(files) == (prediction.has_points or limits.detection_limits):
            raise ValueError(
                "give either --at or --inverse, for some points, or a file, for each of its rows"
            )
        root_range = options.parse_ranges(x_range)
        if files:
            _predict_rows(saved, files, prediction, columns, results, reading, root_range)
        elif columns != Columns() or reading != options.ReadGroup():
            raise ValueError("options about columns and reading need a file, in place of points")
        else:
            _predict_points(saved, prediction, limits, results, root_range)


def load_fit(path: str) -> pls.Fit:
    if not Path(path).is_file():
        raise pls.DataError(f"{path} is not a file; give the path of one written by --save")
    saved = pls.load(path)
    if isinstance(saved, pls.Tracker):
        raise pls.DataError(f"{path} holds a tracker, not a fit; continue it with track --resume")
    return saved.fit() if isinstance(saved, pls.Moments) else saved


def _predict_points(
    saved: str, prediction: Prediction, limits: Limits, results: Results, x_range: Any
) -> None:
    prediction.validate(limits.detection_limits)
    if x_range and not prediction.inverse:
        raise ValueError("--x-range chooses among roots; it goes with --inverse or -y")
    outputs = CommandOutputs([saved], {"-o": results.output}, None, results.json)
    fit = load_fit(saved)
    estimate = prediction.evaluate(fit, x_range) if prediction.has_points else None
    found_limits = limits.compute_limits(fit, prediction.replicates)
    with outputs:
        if results.output and estimate:
            outputs.write_result(results.output, estimate)
        elif results.output and found_limits:
            outputs.write_rows(results.output, [found_limits.to_polars()])
    if results.json:
        members = estimate.to_dict() if estimate else {}
        print_json(members | ({"detection_limits": found_limits.to_dict()} if found_limits else {}))
    else:
        sections = (result.to_string() for result in (found_limits, estimate) if result)
        outputs.print_report("\n\n".join(sections))


def _predict_rows(
    saved: str,
    files: list[str],
    prediction: Prediction,
    columns: Columns,
    results: Results,
    reading: options.ReadGroup,
    x_range: Any,
) -> None:
    if results.json:
        raise ValueError(
            "--json goes with --at or --inverse; the rows of a file are written as a table"
        )
    inputs, output = reading.build_file_set(files), results.output or STANDARD_OUTPUT
    outputs = CommandOutputs(
        [saved, *inputs.paths], {"-o": output}, None, False, overwrite=results.overwrite
    )
    codes = list(options.DataGroup(missing_values=columns.missing_values).missing_codes) or None
    keywords = options.build_keywords(prediction, replace(columns, sigma_column=None))
    keywords |= {"sigma": columns.sigma_column, "missing_values": codes, "x_range": x_range}
    keywords["x"] = options.unwrap_single(columns.x)
    rows = inputs.predict(load_fit(saved), **keywords)
    with outputs:
        outputs.write_rows(output, rows)
