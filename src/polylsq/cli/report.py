"""The options of `polylsq fit` for a file of unknowns and an HTML report."""

from dataclasses import dataclass, replace
from typing import Annotated

import polylsq as pls
from polylsq import io
from polylsq.cli import options
from polylsq.cli.calibration import Limits
from polylsq.cli.options import OptionalPath, OptionalText, define_option
from polylsq.cli.predict import Prediction

_READING_OPTIONS = ("replicates", "band", "level", "at_sigma", "at_weight")


@dataclass(frozen=True)
class Reporting:
    heading = Limits.heading

    unknowns: Annotated[
        OptionalText,
        define_option(
            metavar="FILE",
            help="Find the x of each reading in this file; in an input, of each row without an x.",
        ),
    ] = None
    report: Annotated[
        OptionalPath,
        define_option(metavar="OUT.html", help="Write a self-contained report for a reviewer."),
    ] = None

    @property
    def unknown_paths(self) -> list[str]:
        return [] if self.unknowns is None else io.expand_paths(self.unknowns)

    def validate(self, prediction: Prediction, limits: Limits) -> None:
        """Validate the other groups, less the options that the unknowns or the report use."""
        if not self.report:
            limits.validate()
        if self.unknowns and prediction.at:
            raise ValueError("give --at, for y from x, or --unknowns, for x from y; not both")
        if self.unknowns and (prediction.trend or prediction.derivative != Prediction().derivative):
            raise ValueError("--unknowns inverts the curve itself; omit --derivative and --trend")
        if self.unknowns and not prediction.inverse:
            defaults = {name: getattr(Prediction(), name) for name in _READING_OPTIONS}
            prediction = replace(prediction, **defaults)
        elif self.report and not prediction.has_points:
            prediction = replace(prediction, level=Prediction().level)
        prediction.validate(limits.detection_limits or bool(self.report))

    def get_constant_replicates(self, prediction: Prediction) -> str | None:
        """--replicates for the detection limits, unless it names a column of the unknowns."""
        text = prediction.replicates
        return None if self.unknowns and text and isinstance(io.parse_number(text), str) else text

    def read_unknowns(
        self, inputs: io.FileSet, fit: pls.Fit, prediction: Prediction
    ) -> io.Unknowns | None:
        if self.unknowns is None:
            return None
        keywords = options.build_keywords(prediction)
        keywords = {name: keywords[name] for name in _READING_OPTIONS if name in keywords}
        return inputs.read_unknowns(fit, self.unknown_paths, **keywords)
