"""The options of a fit, by the names of their keywords, for a report that must record them."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from polylsq._core.dataset import Batch, Metadata
from polylsq._core.x_axis import NUMERIC_AXIS, XAxis
from polylsq._output.formatting import Summary, format_number
from polylsq._output.model_fields import get_model_fields
from polylsq._regression.solving import Solution

_MAX_LISTED_ITEMS = 30


def list_options(solution: Solution, metadata: Metadata, batch: Batch) -> Summary:
    """The columns, the model and the selection of rows. Options that have no value are omitted."""
    model, selection, axis = solution.model, metadata.selection, metadata.x_axis
    noise, names = metadata.noise, metadata.column_names
    fields = get_model_fields(solution, metadata)
    options: dict[str, Any] = {
        "x": fields.pop("x"),
        "y": names.y if isinstance(names.y, list) else metadata.y_name,
        "by": None if batch.keys is None else batch.keys.columns,
        "degree": f"auto, up to {model.degree}" if model.has_auto_degree else model.degree,
        "powers": model.powers,
        noise.option_name: noise.kind if noise.sigma is None else noise.sigma,
        "sigma_x": _describe_sigma_x(metadata),
        "x_transform": model.x_transform,
        "y_transform": model.y_transform,
        "through": [_format_pair(point, axis, NUMERIC_AXIS) for point in model.through],
        "loss": model.loss,
        "errors": model.errors,
        "lags": model.lags,
        "fractions": model.fractions,
        "bound": model.bound,
    }
    if noise.is_per_row:
        options[noise.option_name] = _describe_column(names.noise)
    if model.pieces:
        options["knots"] = [_format_position(knot, axis) for knot in model.pieces.knots]
    if fields["origin"] == 0 and fields["unit"] == 1:
        del fields["origin"], fields["unit"]
    options |= fields | {
        "epoch": axis.epoch,
        "x_range": [_format_pair(ends, axis, axis) for ends in selection.x_range],
        "missing_values": [code for code in selection.missing_cells if code != ""],
        **dict(metadata.file_options.options),
    }
    return [(name, text) for name, value in options.items() if (text := _format_value(value))]


def _describe_column(name: Any) -> str:
    return "one per row" + (f", from the column {name}" if name else "")


def _describe_sigma_x(metadata: Metadata) -> str | float | None:
    if metadata.sigma_x is None:
        return None
    value, column_name = metadata.sigma_x
    if value is None:
        return _describe_column(column_name)
    return value if metadata.x_axis.kind == "number" else f"{format_number(value / 1e9, 15)} s"


def _format_position(position: Fraction | float, axis: XAxis) -> str:
    if axis.kind == "number" or abs(position) == float("inf"):
        return format_number(position if isinstance(position, int) else float(position), 15)
    return axis.format_position(position)


def _format_pair(pair: Iterable[Fraction | float], *axes: XAxis) -> str:
    return f"({', '.join(map(_format_position, pair, axes, strict=True))})"


def _format_value(value: Any, is_nested: bool = False) -> str:
    if isinstance(value, dict):
        value = [f"{name}: {_format_value(item, True)}" for name, item in value.items()]
    if isinstance(value, list | tuple):
        text = ", ".join(_format_value(item, True) for item in value[:_MAX_LISTED_ITEMS])
        if len(value) > _MAX_LISTED_ITEMS:
            text += f" and {len(value) - _MAX_LISTED_ITEMS:,} more"
        return f"({text})" if is_nested else text
    if isinstance(value, float | Fraction):
        return format_number(float(value), 15)
    return "" if value is None else repr(value) if str(value).isspace() else str(value)
