"""Applies the CF attributes valid_range, valid_min and valid_max, which xarray ignores."""

from typing import Any

import numpy as np

from polylsq._core.errors import DataError

_ATTRIBUTE_ENDS = {"valid_min": (0,), "valid_max": (1,), "valid_range": (0, 1)}


def mask_invalid_values(dataset: Any, path: str) -> Any:
    """Replace the values outside each variable's valid range by NaN. Lazy variables stay lazy."""
    for name, variable in list(dataset.variables.items()):
        has_limits = variable.attrs.keys() & _ATTRIBUTE_ENDS.keys()
        # CF allows no missing values in the coordinate of a dimension.
        if not has_limits or name in dataset.dims or variable.dtype.kind not in "fiu":
            continue
        low, high = _decode_limits(variable, f"{path}: the variable {name!r}")
        is_invalid = (variable < low) | (variable > high)
        masked = variable.copy(deep=False)
        if variable.chunks or is_invalid.any():  # integers become floats only if necessary
            masked = variable.where(~is_invalid)
        # The limits would be wrong for unpacked values and for residuals, in an output file.
        masked.attrs = {k: v for k, v in variable.attrs.items() if k not in _ATTRIBUTE_ENDS}
        dataset = dataset.assign({name: masked})
    return dataset


def _decode_limits(variable: Any, label: str) -> list[Any]:
    """Return the lowest and the highest valid value, in the units of the decoded values."""
    limits: list[Any] = [-np.inf, np.inf]
    for attribute, ends in _ATTRIBUTE_ENDS.items():
        if attribute not in variable.attrs:
            continue
        values = np.ravel(variable.attrs[attribute])
        if values.dtype.kind == "i" and variable.encoding.get("_Unsigned") == "true":
            values = values.view(f"u{values.itemsize}")
        if values.dtype.kind not in "fiu" or len(values) != len(ends) or values[0] > values[-1]:
            expected = "two numbers in ascending order" if len(ends) == 2 else "one number"
            raise DataError(
                f"{label} has {attribute} = {values.tolist()}, which is not {expected}; correct "
                "the attribute, or open the file with xarray and pass the Dataset as data"
            )
        for end, value in zip(ends, values, strict=True):
            limit, is_reversed = _decode_limit(value, 1 if end else -1, variable)
            limits[end ^ is_reversed] = limit
    return limits


def _decode_limit(value: Any, direction: int, variable: Any) -> tuple[Any, bool]:
    """Return the decoded limit, and whether a negative scale makes it the opposite end."""
    encoding = variable.encoding
    stored_dtype = np.dtype(encoding.get("dtype", variable.dtype))
    packing = [encoding[key] for key in ("scale_factor", "add_offset") if key in encoding]
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    if packing and stored_dtype.kind in "iu":
        # Half a step of margin absorbs the rounding of the decoded values.
        if isinstance(value, np.floating) and value.dtype == np.asarray(packing[0]).dtype:
            return np.float64(value) + direction * abs(scale) / 2, False  # already unpacked
        return (np.float64(value) + direction / 2) * scale + offset, bool(scale < 0)
    if variable.dtype.kind != "f":
        return value, False
    with np.errstate(over="ignore"):  # round as the values were rounded
        limit = np.array(value, stored_dtype if stored_dtype.kind == "f" else None)
        limit = limit.astype(variable.dtype)
        limit *= scale
        limit += offset
    return limit[()], bool(scale < 0)
