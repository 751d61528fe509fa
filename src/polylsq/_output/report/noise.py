"""Report text for the selected noise model, and for the outliers and cycles that it detected."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Metadata, Points
from polylsq._core.messages import OptionFormatter, format_count
from polylsq._core.x_axis import UNITS
from polylsq._output.formatting import (
    Summary,
    escape_unprintable,
    format_number,
    format_to_tolerance,
)
from polylsq._output.report.cycles import Cycle, describe_cycle, mark_missing_harmonics
from polylsq._output.report.messages import allows_knots, suggest_pieces
from polylsq._regression.noise.model import MAX_OUTLIERS, MIN_CORRELATED_ROWS
from polylsq._regression.residuals import compute_rms
from polylsq._regression.solving import Solution
lazy from polylsq._output.report.piece_equation import format_rounded_position

# For each kind of warning: a mask of the affected series, and the text for a series index.
Findings = dict[str, tuple[Array, Callable[[int], str]]]

INDEPENDENT_ROWS_REMEDY = "means of correlated rows, as sigma_x assumes independent errors"
_DRIFT_WARNING = (
    "most of the variation along x looks like autocorrelated noise, not like a polynomial, so the "
    "curve does not follow it. If it is signal, {}."
)
_SHAPE_WARNING = (
    "the data follow a curve that no polynomial of low degree describes, so this fit may oscillate "
    "between rows and must not be extrapolated. {}."
)
_MIN_NOISE_RATIO_FOR_WEIGHTS = 10
MIN_CYCLE_VARIANCE_FRACTION = 0.05  # a weaker cycle is reported only if it is a missing harmonic


def describe_checks(
    solution: Solution, metadata: Metadata, has_diagnosis: bool, format_option: Callable[..., str]
) -> Summary:
    """The summary line that says whether the residuals were checked."""
    is_selected, diagnose = solution.noise_model.is_analyzed, format_option("diagnose")
    # `history` counts the rows that noise model selection analysed. A merged fit may have more.
    if solution.history is not None:
        is_selected = bool((solution.history.row_counts == solution.row_counts).all())
    if is_selected and (solution.model.has_auto_degree or solution.model.errors == "auto"):
        text = "the noise model was chosen from the residuals"
        if metadata.grid_shape and solution.model.errors not in ("auto", "ar1", "hac"):
            text = "the noise of a grid is taken to be independent"
        elif solution.row_counts.max(initial=0) < MIN_CORRELATED_ROWS:
            text = "too few rows to allow for autocorrelation"
        return [("checks", f"{text}; {diagnose} shows every test")]
    if has_diagnosis or solution.model.is_fractional:
        return []
    return [("checks", f"the residuals were not checked; {diagnose} tests them")]


def describe_errors(
    solution: Solution, metadata: Metadata, format_option: OptionFormatter
) -> Summary:
    """The summary lines for errors="auto" and errors="ar1"."""
    if solution.model.errors not in ("auto", "ar1"):
        return []
    kinds = solution.noise_kinds[solution.is_fitted]
    if solution.series_count > 1:
        counts = zip(*np.unique(kinds, return_counts=True), strict=True)
        kind_counts = ", ".join(f"{kind} in {count:,}" for kind, count in counts)
        return [("errors", f"for the noise of each: {kind_counts}")] if kind_counts else []
    noise_model = solution.noise_model
    # A nugget is a white-noise component, added to the AR process.
    order, has_nugget = int(noise_model.ar_orders[0]), noise_model.has_nugget[0]
    text = f"for {''.join(kinds)} noise"
    if solution.model.errors == "ar1":  # a long series, summed into bins of x, has a second model
        order, has_nugget = min(order, 1), noise_model.has_tied_nugget[0]
    details = [f"AR({order})" + " plus white noise" * bool(has_nugget)] if order else []
    if noise_model.has_variance_function[0]:
        details.append("a fitted variance function")
    for index, predictor in enumerate(metadata.predictors, 1):
        if index == noise_model.variance_inputs[0]:
            details.append(f"a variance that depends on {escape_unprintable(predictor.name)}")
        if index == noise_model.cluster_inputs[0]:
            details.append(f"clustered by {escape_unprintable(predictor.name)}")
    if solution.model.errors == "auto":
        counts_by_name = {
            "cycle": noise_model.cycle_counts[0],
            "outlier": noise_model.outlier_counts[0],
        }
        details += [
            format_count(int(count), name) for name, count in counts_by_name.items() if count
        ]
    if details:
        text += f" ({', '.join(details)})"
    if dof := noise_model.effective_dof[0]:
        dof_text = format_number(dof, 2) if dof < 100 else f"{dof:,.0f}"
        text += f"; {dof_text} effective degrees of freedom"
    return [("errors", text), *_describe_noise_range(solution, metadata, format_option)]


def suggest_weights(
    solution: Solution,
    metadata: Metadata,
    series: int,
    is_increasing: bool,
    format_option: OptionFormatter,
) -> str:
    """The automatic weights if they suit a variance with this trend along x, or else "weights"."""
    model = solution.model
    if metadata.x_axis.kind != "number" or model.loss != "squared" or model.is_fractional:
        return "weights"
    ends = np.abs(solution.x_offsets[series] + solution.equations.anchor[series])
    quiet_end, noisy_end = ends if is_increasing else ends[::-1]
    return format_option("weights", "auto") if noisy_end >= 2 * quiet_end else "weights"


@np.errstate(all="ignore")
def _describe_noise_range(
    solution: Solution, metadata: Metadata, format_option: OptionFormatter
) -> Summary:
    if not solution.noise_model.has_variance_function[0]:
        return []
    noise_model = solution.noise_model.shift_anchors(solution.equations.anchor)
    low, high = solution.x_offsets[0]
    ratios = noise_model.compute_noise_ratios(Points(np.linspace(low, high, 50)), None)
    if not (spread := np.max(ratios) / np.min(ratios)) >= _MIN_NOISE_RATIO_FOR_WEIGHTS:
        return []
    factor = format_number(spread, 2)
    first, last = np.ravel(ratios)[[0, -1]]
    weights = suggest_weights(solution, metadata, 0, last > first, format_option)
    return [
        ("advice", f"the noise varies {factor}-fold, so {weights} would give a more precise curve")
    ]


def _is_mostly_drift(solution: Solution) -> Array:
    """Whether autocorrelated noise absorbed most of the variation that a high degree would fit."""
    is_drift = solution.noise_model.ar_orders > 0
    is_drift &= solution.model.has_auto_degree & (solution.r2 < 0.5)
    series = np.flatnonzero(is_drift)
    for indices, subset in solution.iterate_subset_chunks(series):
        counts = np.column_stack([subset.term_counts, subset.max_term_counts])
        selected_ssr, min_ssr = np.take_along_axis(subset.ssr_table, counts - 1, axis=1).T
        is_drift[series[indices]] = min_ssr < selected_ssr / 2
    return is_drift


def describe_outliers(
    count: int, location: str, excludes_loss: bool, format_option: OptionFormatter
) -> str:
    verb, pronoun = ("is", "it") if count == 1 else ("are", "them")
    remedy = f"or use {format_option('loss', 'bisquare')} to ignore {pronoun}"
    if excludes_loss:  # a robust loss assumes independent noise, in y alone
        remedy = f"and remove {pronoun} if {pronoun if count == 1 else 'they'} {verb} wrong"
    return (
        f"{format_count(count, 'outlier')} {verb} too far from the curve to be noise ({location}). "
        f"Check {pronoun}, {remedy}."
    )


def collect_noise_findings(
    solution: Solution, metadata: Metadata, format_option: OptionFormatter
) -> Findings:
    """The findings of noise model selection that the fit's options do not allow for."""
    noise_model, model = solution.noise_model, solution.model
    if not noise_model.is_analyzed:
        return {}

    def describe_series_cycle(series: int) -> str:
        index = series, int(is_reported[series].argmax())
        amplitude, row_count = amplitudes[index], int(solution.row_counts[series])
        with np.errstate(all="ignore"):  # a damaged file may hold any amplitude
            fraction = (amplitude / compute_rms(solution)[series]) ** 2 / 2
        span = np.ptp(solution.x_offsets[series])
        cycle = Cycle(float(periods[index]), fraction, span, row_count, row_count)
        strength = f"amplitude {format_number(amplitude, 2)}"
        return describe_cycle(cycle, strength, solution, metadata, format_option)

    def describe_series_outliers(series: int) -> str:
        resolution = 0.1 / noise_model.position_scales[series] / solution.row_counts[series]
        positions = noise_model.get_outlier_x(series)
        texts = [_format_x(x, resolution, metadata, model.x_transform) for x in positions]
        location = f"near {escape_unprintable(metadata.x_name)} = {', '.join(texts)}"
        location += "; there may be more" * (len(texts) == MAX_OUTLIERS)
        excludes_loss = is_correlated[series] or model.has_x_errors
        return describe_outliers(len(texts), location, excludes_loss, format_option)

    def describe_mismatch(kind: str) -> Callable[[int], str]:
        advice = format_option("errors", "auto")
        if model.loss != "squared":
            advice = "weights" if kind == "heteroscedastic" else f"{advice} with least squares"
        if model.has_x_errors:
            advice = "other sigma" if kind == "heteroscedastic" else INDEPENDENT_ROWS_REMEDY
        return lambda _: (
            f"the residuals are {kind}, which the standard errors do not allow for. Use {advice}."
        )

    drift_remedy = "give the degree" if model.needs_gram else "use smooth"
    shape_remedy = f"Transform {escape_unprintable(metadata.x_name)} (for example, to its log)"
    if model.x_transform:
        shape_remedy = f"Try another {format_option('x_transform')}"
    if allows_knots(model):
        drift_remedy += f", or {suggest_pieces(format_option)}"
        shape_remedy += f", or {suggest_pieces(format_option)}"
    # A degree that reaches `max_degree` has its own warning, with the same advice.
    is_nonpolynomial = noise_model.has_nonpolynomial_trend & (solution.degree < model.degree)
    is_classical = model.errors == "classical"
    with np.errstate(all="ignore"):
        amplitudes, periods = noise_model.cycle_amplitudes, noise_model.cycle_periods
        min_amplitude = compute_rms(solution) * (2 * MIN_CYCLE_VARIANCE_FRACTION) ** 0.5
        is_reported = amplitudes > min_amplitude[:, None]
        is_reported |= mark_missing_harmonics(periods, solution)
    is_correlated = noise_model.ar_orders > 0
    return {
        "drift": (_is_mostly_drift(solution), lambda _: _DRIFT_WARNING.format(drift_remedy)),
        "shape": (is_nonpolynomial, lambda _: _SHAPE_WARNING.format(shape_remedy)),
        "cycle": (is_reported.any(axis=1), describe_series_cycle),
        "autocorrelation": (is_correlated & is_classical, describe_mismatch("autocorrelated")),
        "heteroscedasticity": (
            noise_model.has_variance_function & ~is_correlated & is_classical,
            describe_mismatch("heteroscedastic"),
        ),
        "outliers": (
            (noise_model.outlier_counts > 0) & (model.loss == "squared"),
            describe_series_outliers,
        ),
    }


def _format_x(x: Fraction, resolution: float, metadata: Metadata, transform: str | None) -> str:
    if transform:
        return format_rounded_position(x, resolution, metadata.x_axis, transform)
    if metadata.x_axis.kind == "number":
        return format_to_tolerance(float(x) * (abs(x) > resolution), resolution)
    step = next((ns for ns in UNITS.values() if ns <= 10 * resolution and ns <= UNITS["s"]), 1)
    return metadata.x_axis.format_position(round(x / step) * step)
