"""The settings that `smooth` chose, as the options that reproduce its result."""

lazy import shlex

import numpy as np

from polylsq._core.dataset import Array, Batch
from polylsq._core.messages import format_count, format_keyword
from polylsq._core.model import Model
from polylsq._core.options import NoiseSpec
from polylsq._output.formatting import format_number
lazy from polylsq._output.tables import format_series_names

_MAX_LISTED_SERIES = 8


def format_chosen_settings(
    chosen: dict[str, Array], batch: Batch, noise: NoiseSpec, model: Model, as_flags: bool = False
) -> list[str]:
    """A line for each series, or the ranges over many. The arrays have axes (groups, series)."""
    if not chosen:
        return []
    is_valid = np.all([np.isfinite(values) for values in chosen.values()], axis=0)
    if "window" in chosen:
        is_valid &= chosen["window"] > 0
    if not is_valid.any():
        return []
    unit_option = _get_unit_option(model) if "process_noise" in chosen else {}
    if is_valid.size > _MAX_LISTED_SERIES:
        ranges = (
            f"{name} from {format_number(values[is_valid].min().item())} "
            f"to {format_number(values[is_valid].max().item())}"
            for name, values in chosen.items()
        )
        suffix = f" with {format_keyword('unit', unit_option['unit'])}" if unit_option else ""
        return [f"{', '.join(ranges)}{suffix}, in {np.count_nonzero(is_valid):,} series"]
    groups, series = np.nonzero(is_valid)
    lines = []
    for index, label in enumerate(format_series_labels(batch, groups, series)):
        cell = groups[index], series[index]
        options = {name: format_number(values[cell].item()) for name, values in chosen.items()}
        prefix = f"{label}: " if label else ""
        lines.append(prefix + _format_options(options | unit_option, noise, as_flags))
    return lines


def format_series_labels(batch: Batch, groups: Array, series: Array) -> list[str]:
    """The key and the label of each pair of indices; empty if the result has one series."""
    names = [] if batch.keys is None else [format_series_names(batch, groups)]
    names += [format_series_names(batch._replace(keys=None), series)] if batch.shape else []
    return [", ".join(part[index] for part in names) for index in range(len(groups))]


def list_notes(chosen: dict[str, Array], degree: int, outlier_count: int | None) -> list[str]:
    """Properties of a result that are not faults. `outlier_count` needs a robust loss."""
    notes = []
    if outlier_count is not None:
        notes.append(f"the bisquare loss rejected {format_count(outlier_count, 'outlier')}")
    if "process_noise" in chosen and (count := np.count_nonzero(chosen["process_noise"] == 0)):
        total = chosen["process_noise"].size
        scope = f" in {count:,} of {total:,} series" * (total > 1)
        notes.append(
            f"process_noise is 0{scope}, so the result is one polynomial of degree {degree}"
            + "; for level shifts, try degree 0" * (degree > 0)
        )
    return notes


def _get_unit_option(model: Model) -> dict[str, str]:
    if model.unit_name or model.unit != 1:
        return {"unit": model.unit_name or str(float(model.unit)).removesuffix(".0")}
    return {}


def _format_options(options: dict[str, str], noise: NoiseSpec, as_flags: bool) -> str:
    if options.get("sigma") == "0":  # an exact polynomial, for which sigma cannot be given
        del options["sigma"]
    if noise.is_weighted and options.get("process_noise") == "0":  # which needs no sigma
        options.pop("sigma", None)
    if "sigma" in options and noise.is_weighted:  # sigma and weights are mutually exclusive
        sigma = options.pop("sigma")
        weights, column = ("--weights", "--sigma-column") if as_flags else ("weights", "sigma")
        return (
            f"sigma is {sigma} at weight 1. To reuse it, compute {sigma} / sqrt(weight) for each "
            f"row, give that as {column} instead of {weights}, and add "
            + _format_options(options, noise, as_flags)
        )
    if as_flags:
        return " ".join(f"--{k.replace('_', '-')} {shlex.quote(v)}" for k, v in options.items())
    return ", ".join(format_keyword(name, value) for name, value in options.items())
