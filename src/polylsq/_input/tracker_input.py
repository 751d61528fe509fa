"""The input options that a tracker saves, so that it can resume without repeating them.

The saved file stores them under their command-line names, as the text that follows each flag.
The tracker's own keywords for x and y are `t` and `z`.
"""

import math
from collections.abc import Mapping
from typing import Any

from polylsq._core.dataset import CONVENTION_OPTIONS, Metadata
from polylsq._core.errors import DataError
from polylsq._core.options import WEIGHT_RULES, inherit_options
from polylsq._core.sequences import Length, parse_horizon
from polylsq._core.validation import as_list, parse_number
from polylsq._core.x_axis import NUMERIC_AXIS, XAxis
lazy from polylsq._input.files import ReadOptions
lazy from polylsq._input.files.numbers import parse_missing_codes

type SavedOptions = tuple[tuple[str, Any], ...]

# A new value for one field of a set discards the saved values of the others.
_EXCLUSIVE_FIELDS = ({"x", "step"}, {"sigma", "sigma_column", "weights"})
_TEXT_LIST_FIELDS = ("y", "missing_values", "x_range")
_TEXT_FIELDS = ("x", "step", "epoch", "sigma_column", "weights", "missing")


def decode_input_options(saved: SavedOptions, has_columns: bool) -> dict[str, Any]:
    """Return keywords for `Tracker.update_many`, with column names only if `has_columns`."""
    fields = _validate_fields(saved)
    options = {name: fields.get(name) for name in ("epoch", "sigma", "missing", "ahead")}
    if "step" in fields:
        options["t"] = _parse_step(fields["step"])
    elif has_columns:
        options["t"] = fields.get("x")
    if has_columns and (names := fields.get("y")):
        options["z"] = names if len(names) > 1 else names[0]
    if has_columns and "sigma_column" in fields:
        options["sigma"] = fields["sigma_column"]
    if has_columns or fields.get("weights") in WEIGHT_RULES:
        options["weights"] = fields.get("weights")
    codes = decode_read_options(saved).get("missing_values", ())
    options["missing_values"] = [code for code in codes if not isinstance(code, str)] or None
    options["x_range"] = [
        [parse_number(end) if end.strip() else None for end in pair.split(",")]
        for pair in fields.get("x_range", ())
    ] or None
    return {name: value for name, value in options.items() if value is not None}


def decode_read_options(saved: SavedOptions) -> dict[str, Any]:
    """Return keywords for `polylsq.io.open_table`."""
    fields = _validate_fields(saved)
    options: dict[str, Any] = {n: str(fields[n]) for n in CONVENTION_OPTIONS if n in fields}
    if texts := fields.get("missing_values"):  # version 1 stores each argument unsplit
        codes = [code for text in texts for code in parse_missing_codes(text)]
        options["missing_values"] = tuple(dict.fromkeys(codes))
    return options


def build_read_options(
    saved: SavedOptions, missing_values: Any, overrides: Mapping[str, Any]
) -> ReadOptions:
    """Return the saved options for reading a file, updated with `overrides`."""
    # The code "" is the reader's form of `missing_values=[]`.
    codes = None if missing_values is None else tuple(as_list(missing_values)) or ("",)
    options = inherit_options({**overrides, "missing_values": codes}, decode_read_options(saved))
    return ReadOptions(**{name: value for name, value in options.items() if value is not None})


def encode_input_options(
    keywords: Mapping[str, Any],
    saved: SavedOptions,
    metadata: Metadata,
    even_step: Length | None,
    is_file: bool,
) -> SavedOptions:
    """Return `saved`, updated with the validated `keywords` that are not arrays."""

    def get_column_name(value: Any) -> str | None:
        """An integer is a position in a file, but a label in a frame, so only a file's is saved."""
        return str(value) if isinstance(value, str | int if is_file else str) else None

    x_axis, noise = metadata.x_axis, metadata.noise
    fields = {name: keywords.get(name) for name in ("epoch", "missing", *CONVENTION_OPTIONS)}
    if even_step is None:
        fields["x"] = get_column_name(keywords["t"])
    else:
        fields["step"] = str(_encode_length(even_step, x_axis))
    z = keywords["z"]
    names = [z] if not isinstance(z, list | tuple) else z
    if all(map(get_column_name, names)):
        fields["y"] = list(map(str, names)) or None
    if noise.kind == "sigma":
        fields["sigma"] = noise.sigma
    for field, name in (("sigma_column", "sigma"), ("weights", "weights")):
        fields[field] = keywords[name] if isinstance(keywords[name], str) else None
    if (codes := keywords["missing_values"]) is not None:
        fields["missing_values"] = list(map(str, as_list(codes))) or [""]
    if keywords["x_range"] is not None:
        fields["x_range"] = [
            ",".join(_format_range_end(end, x_axis) for end in pair)
            for pair in metadata.selection.x_range
        ]
    if keywords["ahead"] is not None:
        horizon = parse_horizon(keywords["ahead"], x_axis)
        fields["ahead"] = _encode_length(horizon, x_axis) if horizon else 0
    merged = inherit_options(fields, dict(saved), _EXCLUSIVE_FIELDS)
    return tuple((name, value) for name, value in merged.items() if value is not None)


def _validate_fields(saved: SavedOptions) -> dict[str, Any]:
    fields = {name: value for name, value in saved if value is not None}
    for name, value in fields.items():
        if name in _TEXT_LIST_FIELDS:
            is_valid = isinstance(value, list) and all(isinstance(item, str) for item in value)
        elif name == "sigma":
            is_valid = isinstance(value, float)
        else:
            is_valid = name not in _TEXT_FIELDS or isinstance(value, str)
        if not is_valid:
            raise DataError(f"the saved tracker is damaged: invalid field {name}={value!r}")
    return fields


def _encode_length(length: Length, x_axis: XAxis) -> float | str:
    return float(length) if x_axis.kind == "number" else f"{round(length)}ns"


def _format_range_end(end: Any, x_axis: XAxis) -> str:
    if abs(end) == math.inf:
        return ""
    if x_axis.kind != "number":
        return x_axis.format_position(end)
    return str(end if isinstance(end, int) else float(end))


def _parse_step(text: str) -> Any:
    if not isinstance(step := parse_number(text), str):
        return float(step)  # an int would be read as a column number
    if (time := NUMERIC_AXIS.as_time(step)) is None or time.kind != "duration":
        raise DataError(f"the saved tracker is damaged: invalid field step={text!r}")
    return XAxis("duration").to_scalar(time.ns)
