"""The comment that states a fit's residual error, in the units of the exported code's result."""

import numpy as np

from polylsq._core.dataset import Floats, Metadata, Points, PredictorColumn
from polylsq._core.messages import format_count
from polylsq._core.model_terms import Order
from polylsq._core.transforms import restore_values
from polylsq._output.codegen import transforms
from polylsq._output.codegen.arguments import NumericInput
from polylsq._output.formatting import format_number
from polylsq._regression.inference import compute_observation_sigma
from polylsq._regression.solving import Solution
lazy from polylsq._output.codegen.inverse import Branch
lazy from polylsq._regression.piecewise.equations import PiecewiseEquations
lazy from polylsq._regression.terms.covariate import CategoricalTerm

_SAMPLE_SIZE = 1025
_MAX_RATIO = 1e6  # between errors in x; a larger one means that the slope touches zero


def describe_residuals(
    solution: Solution, metadata: Metadata, inputs: dict[int, NumericInput], order: Order
) -> str:
    """The residuals of y. A derivative has none of its own."""
    subject = " of y, not of this derivative" * bool(np.any(order))
    points, name = _sample_inputs(solution, inputs), solution.model.y_transform
    values = solution.curves.evaluate(points)[0]
    deviations = _compute_deviations(solution, metadata, points, values)
    return _format_deviations(solution, metadata, deviations, name, values, subject)


@np.errstate(all="ignore")
def describe_inverse_residuals(branch: Branch, metadata: Metadata, step: float) -> str:
    """The residuals divided by the slope. The result counts x in units of `step`."""
    solution, points = branch.solution, Points(float(branch.anchor) + branch.grid)
    deviations = _compute_deviations(solution, metadata, points, branch.values)
    deviations = deviations / np.abs(branch.slopes.evaluate(Points(branch.grid))[0] * step)
    deviations[deviations > _MAX_RATIO * np.fmin.reduce(deviations)] = np.inf
    name = solution.model.x_transform
    return _format_deviations(
        solution, metadata, deviations, name, points.values, ", as an error in x"
    )


def _sample_inputs(solution: Solution, inputs: dict[int, NumericInput]) -> Points:
    """Evenly spaced x, with the other inputs spread over their ranges and levels."""
    generator, columns = np.random.default_rng(0), {}
    for index, item in inputs.items():
        values = np.linspace(float(item.ends[0]), float(item.ends[1]), _SAMPLE_SIZE)
        columns[index] = PredictorColumn(generator.permutation(values) if index else values)
    for term in solution.terms.others:
        if isinstance(term, CategoricalTerm):
            codes = generator.integers(len(term.levels), size=_SAMPLE_SIZE)
            columns[term.index + 1] = PredictorColumn(codes, levels=term.levels)
    x, *predictors = (columns[index] for index in sorted(columns))
    return Points(np.asarray(x.values), 1.0, tuple(predictors))


@np.errstate(all="ignore")
def _compute_deviations(
    solution: Solution, metadata: Metadata, points: Points, values: Floats
) -> Floats:
    """The standard deviation of a residual at each point, on the fitted scale."""
    equations = solution.equations
    relative: Floats | float = 1.0
    if _has_row_weights(solution, metadata):
        totals = equations.totals if isinstance(equations, PiecewiseEquations) else equations
        mean_weight = totals.total_weight[0] / totals.row_counts[0]
        relative = 2 ** (-totals.weight_exponent[0] / 2) / np.sqrt(mean_weight)
    elif solution.noise.is_per_row:  # `y_transform` made one sigma into a sigma for each row
        slopes = transforms.compute_inverse_slopes(solution.model.y_transform, values)
        relative = (metadata.noise.sigma or 1.0) / slopes
    elif solution.noise.is_weighted:
        relative = np.ravel(compute_observation_sigma(solution, points))
    return np.full_like(values, solution.sigma[0] * relative)


def _has_row_weights(solution: Solution, metadata: Metadata) -> bool:
    """Whether the weights follow no rule. Errors in x give each row an effective sigma."""
    return metadata.noise.is_per_row or solution.model.has_x_errors


@np.errstate(all="ignore")
def _format_deviations(
    solution: Solution,
    metadata: Metadata,
    deviations: Floats,
    transform: str | None,
    values: Floats,
    subject: str,
) -> str:
    if np.isinf(solution.dof[0]):  # part of an approximation; see `discard_noise`
        return "The polynomial's own error is additional."
    prefix = f"Residual standard deviation{subject}:"
    if not solution.dof[0] > 0:
        return f"{prefix} unknown, with no degrees of freedom."
    deviations = deviations * transforms.compute_inverse_slopes(transform, values)
    percentages = 100 * deviations / np.abs(restore_values(transform, values))
    (low, high), (low_percentage, high_percentage) = (
        [format_number(float(reduce.reduce(array)), 2) for reduce in (np.fmin, np.fmax)]
        for array in (deviations, percentages)
    )
    text = low if low == high else f"{low} to {high} over the range"
    text = text.replace("to inf", "or more")
    if low != high and low_percentage == high_percentage:
        text += f" ({low_percentage}% of the result)"
    text += ", at the rows' mean weight" * _has_row_weights(solution, metadata)
    return f"{prefix} {text}, on {format_count(int(solution.dof[0]), 'degree')} of freedom."
