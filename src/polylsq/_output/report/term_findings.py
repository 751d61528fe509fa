"""Warnings about the terms of a model with several variables, periods or covariates."""

import numpy as np

from polylsq._core.dataset import Array, Batch
from polylsq._core.messages import OptionFormatter
from polylsq._output.report.inputs import get_gram_equations
from polylsq._output.tables import prefix_series_subset
from polylsq._regression.gram.aliasing import MAX_VARIANCE_INFLATION, count_resolved_harmonics
from polylsq._regression.solving import Solution


def list_term_findings(
    solution: Solution, batch: Batch, format_option: OptionFormatter
) -> list[str]:
    findings = []
    if periods := solution.model.periods:
        counts = count_resolved_harmonics(get_gram_equations(solution))
        is_unresolved = (counts < [period.harmonic_count for period in periods]).any(axis=1)
        if (mask := is_unresolved & solution.is_fitted).any():
            text = _describe_unresolved_harmonics(solution, counts[mask].min(axis=0), format_option)
            findings.append(prefix_series_subset(batch, mask, text))
    if solution.model.has_auto_degree and np.unique(solution.degree[solution.is_fitted]).size > 1:
        findings.append(_describe_mixed_degrees(solution, format_option))
    return findings


def _describe_unresolved_harmonics(
    solution: Solution, counts: Array, format_option: OptionFormatter
) -> str:
    periods, index = solution.model.periods, int(counts.argmin())
    remedy = f"Omit period {periods[index].label}"
    if counts.all():
        index = int((counts < [period.harmonic_count for period in periods]).argmax())
        remedy = f"Use at most {format_option('harmonics', ','.join(map(str, counts)))}"
    return (
        f"the rows do not resolve harmonic {counts[index] + 1} of period {periods[index].label}: "
        "they are too widely spaced, or cover too little of the cycle. The variance of the "
        f"sinusoids' coefficients is inflated over {MAX_VARIANCE_INFLATION}-fold, so the "
        f"amplitudes and the curve between rows are unreliable. {remedy}."
    )


def _describe_mixed_degrees(solution: Solution, format_option: OptionFormatter) -> str:
    degrees = solution.degree[solution.is_fitted]
    options = [format_option("degree", "1").replace("--degree", "-d")]
    if solution.model.errors == "auto":  # a given degree would change the default
        options.append(format_option("errors", "auto"))
    separator = " " if options[0].startswith("-") else ", "
    return (
        f"the series have automatic degrees from {degrees.min()} to {degrees.max()}, so their "
        "coefficients are not comparable, and a term above a series' degree is 0 with stderr 0. "
        f"To compare slopes, use {separator.join(options)}."
    )
