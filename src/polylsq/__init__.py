"""Exact, fast polynomial least squares: a fitted curve and its uncertainty, from noisy samples."""

lazy from polylsq._api.approximate import Approximation, approximate
lazy from polylsq._api.curve import Curve
lazy from polylsq._api.detection_limits import DetectionLimits, UndefinedLimitsError
lazy from polylsq._api.estimate import Estimate, OptionRequiredError
lazy from polylsq._api.file_set import update
lazy from polylsq._api.fit import Fit
lazy from polylsq._api.functions import fit, moments, weighting
lazy from polylsq._api.moments import Moments, NoFitError
lazy from polylsq._api.report import Diagnosis, Report
lazy from polylsq._api.saving import load
lazy from polylsq._api.smooth import smooth
lazy from polylsq._api.track import Track, track
lazy from polylsq._api.tracker import Tracker
lazy from polylsq._api.trend import Trend
lazy from polylsq._core.errors import DataError

__version__ = "0.1.0"
__all__ = [
    "Approximation",
    "Curve",
    "DataError",
    "DetectionLimits",
    "Diagnosis",
    "Estimate",
    "Fit",
    "Moments",
    "NoFitError",
    "OptionRequiredError",
    "Report",
    "Track",
    "Tracker",
    "Trend",
    "UndefinedLimitsError",
    "approximate",
    "fit",
    "load",
    "moments",
    "smooth",
    "track",
    "update",
    "weighting",
]
