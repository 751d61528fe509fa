"""The options for detection limits, which `polylsq fit` and `polylsq predict` share."""

from dataclasses import dataclass
from typing import Annotated, Any

import polylsq as pls
from polylsq import io
from polylsq.cli import options
from polylsq.cli.options import OptionalFloat, OptionalText, define_option


@dataclass(frozen=True)
class Limits:
    heading = "Calibration"

    detection_limits: Annotated[
        bool,
        define_option(
            help="Report the critical value and the limits of detection and quantification."
        ),
    ] = False
    alpha: Annotated[
        OptionalFloat, define_option(metavar="P", help="The rate of false positives (0.05).")
    ] = None
    beta: Annotated[
        OptionalFloat, define_option(metavar="P", help="The rate of false negatives (0.05).")
    ] = None
    k: Annotated[
        OptionalText,
        define_option(
            metavar="K", help="The quantification limit, in half-widths of its interval (3)."
        ),
        io.parse_number,
    ] = None

    def validate(self) -> None:
        if not self.detection_limits and self != Limits():
            raise ValueError("--alpha, --beta and --k describe limits; add --detection-limits")

    def build_keywords(self, replicates: str | None) -> dict[str, Any]:
        """The keywords of `Fit.compute_detection_limits`."""
        keywords = options.build_keywords(self)
        del keywords["detection_limits"]
        return keywords | (
            {} if replicates is None else {"replicates": io.parse_number(replicates)}
        )

    def compute_limits(self, fit: pls.Fit, replicates: str | None) -> pls.DetectionLimits | None:
        if not self.detection_limits:
            return None
        return fit.compute_detection_limits(**self.build_keywords(replicates))
