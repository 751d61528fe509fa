"""Converts results to values that `json.dumps` accepts."""

import math
from typing import Any

import numpy as np

from polylsq._core.dataset import Batch


def to_json_value(value: Any) -> Any:
    """Convert recursively. NaN and infinity become None, and a non-JSON type becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "fiubU":
            return to_json_value(value.tolist())
        if value.dtype.kind == "f" and not (is_finite := np.isfinite(value)).all():
            value = np.where(is_finite, value, np.array(None))
        return value.tolist()
    if isinstance(value, dict):
        return {name: to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is str else to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def to_json_object(members: dict[str, Any], batch: Batch | None = None) -> dict[str, Any]:
    """Convert `members`. If `batch` has groups, prepend their keys: a list per key column."""
    if batch is not None and batch.keys is not None:
        members = {"keys": batch.keys.to_dict(as_series=False)} | members
    return {name: to_json_value(value) for name, value in members.items()}
