"""The fields that describe a model with several terms, in JSON and in xarray attributes."""

import json
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Metadata
from polylsq._core.model_terms import Period
from polylsq._regression.solving import Solution
lazy from polylsq._regression.gram.seasonality import compute_seasonality
lazy from polylsq._regression.terms.covariate import CategoricalTerm

Columns = dict[str, Array]


def get_domain_fields(solution: Solution, metadata: Metadata) -> dict[str, Any]:
    """`x`, `origin` and `unit`. For several variables they are a list and two dicts."""
    origins, units = {}, {}
    variables = solution.solver.model.list_variables(metadata.x_name)
    for (name, origin, unit, unit_name), axis in zip(
        variables, metadata.variable_axes, strict=True
    ):
        convert = axis.to_scalar if axis.kind == "number" else axis.format_position
        origins[name], units[name] = convert(origin or 0), unit_name or unit
    if len(variables) > 1:
        return {"x": list(origins), "origin": origins, "unit": units}
    return {"x": name, "origin": origins[name], "unit": units[name]}


def get_model_fields(solution: Solution, metadata: Metadata) -> dict[str, Any]:
    """The domain, and the options that add, divide or constrain terms."""
    model, fields = solution.model, get_domain_fields(solution, metadata)
    if model.degrees:
        fields["degree"] = list(model.degrees)
    if model.exponents:
        fields["powers"] = list(map(list, model.exponents))
    if model.periods:
        fields["period"] = [get_period_value(period, metadata) for period in model.periods]
        fields["harmonics"] = [period.harmonic_count for period in model.periods]
    if model.covariates:
        fields["covariates"] = [covariate.name for covariate in model.covariates]
    if pieces := model.pieces:
        fields["continuity"] = pieces.continuity
        fields |= {"knot_count": pieces.knot_count} if pieces.is_searched else {}
    if model.monotonic:
        fields["monotonic"] = model.monotonic
    transforms = {"x_transform": model.x_transform, "y_transform": model.y_transform}
    fields |= {option: name for option, name in transforms.items() if name}
    if sigma_x := metadata.sigma_x:
        unit = float(model.unit) if model.unit_name else 1  # a duration is given in `unit`
        fields["sigma_x"] = "per point" if sigma_x.value is None else sigma_x.value / unit
    if categories := [t for t in solution.terms.others if isinstance(t, CategoricalTerm)]:
        fields["levels"] = {term.name: list(term.levels) for term in categories}
    return fields


def get_period_value(period: Period, metadata: Metadata) -> str | float:
    """A period of times is given by its name."""
    return float(period.length) if metadata.x_axis.kind == "number" else period.label


def get_seasonality_fields(solution: Solution, metadata: Metadata) -> tuple[Columns, Columns]:
    """The period and number of each harmonic, and its statistics with a row for each series."""
    statistics = compute_seasonality(solution)._asdict()
    periods, harmonics = zip(*statistics.pop("harmonics"), strict=True)
    values = [get_period_value(period, metadata) for period in periods]
    return {"period": np.array(values), "harmonic": np.array(harmonics)}, statistics


def to_attributes(fields: dict[str, Any]) -> dict[str, Any]:
    """NetCDF attributes cannot nest, so a list or a dict becomes JSON text."""
    return {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for name, value in fields.items()
    }
