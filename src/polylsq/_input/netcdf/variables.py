"""Chooses the variables of a fit in NetCDF files, and rejects undeclared sentinel values."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial, reduce
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset, Metadata
from polylsq._core.errors import DataError
from polylsq._core.libraries import require_netcdf
from polylsq._core.options import DataOptions
from polylsq._input.files.input_file import is_netcdf_file
from polylsq._input.files.options import format_option
from polylsq._input.netcdf.reading import Chunking, has_dates, open_file, read_variables
from polylsq._input.value_checks import SentinelDetector

_SLICE_CELLS = 1 << 18  # the sentinel check reads each slice several times, from the CPU cache
_DATE_FIELDS = ("year", "season", "quarter", "month", "day", "dayofyear", "dayofweek", "hour")
_DESCRIPTIVE_ATTRIBUTES = ("units", "long_name", "standard_name")

type _Checks = dict[str, SentinelDetector]  # by variable name


class NetcdfFiles:
    """NetCDF files as `data`. No file stays open, and the last variables read are kept."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = list(paths)
        self.name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
        require_netcdf(f"reading the NetCDF file {paths[0]}", DataError)
        if other := next((path for path in paths if not is_netcdf_file(path)), None):
            raise DataError(
                f"{paths[0]} is a NetCDF file, but {other} is not; give files of one kind"
            )
        with open_file(paths[0]) as dataset:
            self._schema = dataset  # only its names, shapes and attributes are used
        self.names = [*dict.fromkeys([*dataset.data_vars, *dataset.coords, *dataset.dims])]
        self._variables: Any = None
        self._chunking: Chunking = "series"
        self._y_name: str | None = None

    def has_column(self, name: str | int) -> bool:
        return name in self.names

    def set_chunking(self, chunking: Chunking) -> None:
        """Choose how later calls read a large variable."""
        if chunking != self._chunking and self._variables is not None and self._variables.chunks:
            self._variables = None
        self._chunking = chunking

    def get_attributes(self) -> dict[str, Any]:
        """The first file's global attributes, and the units and names of y with the prefix y_."""
        y_attrs = self._schema[self._y_name].attrs if self._y_name else {}
        described = {f"y_{key}": y_attrs[key] for key in _DESCRIPTIVE_ATTRIBUTES if key in y_attrs}
        return dict(self._schema.attrs) | described

    def build_dataset(
        self, x: Any, y: Any, options: DataOptions, build: Callable[..., Dataset]
    ) -> Dataset:
        """Return `build(x, y, options)` for the variables that these name, with checked values."""
        chunking: Chunking = "series" if options.needs_whole_series else "stored"
        dataset = build(*self.resolve_arguments(x, y, options, chunking))
        self.reject_sentinels(dataset, options)
        return dataset

    def resolve_arguments(
        self, x: Any, y: Any, options: DataOptions, chunking: Chunking
    ) -> tuple[Any, Any, DataOptions]:
        """Return x and y, inferred if None, and options whose `data` is an xarray Dataset."""
        self._check_options(x, y, options)
        x, y = self._match_names(x), self._match_names(y)
        options = replace(options, by=self._match_names(options.by))
        options.covariates = self._match_names(options.covariates)
        options.order_by = self._match_names(options.order_by)
        options.resolve_weights(lambda name: bool(self._find_name(name)), self.names)
        options.sigma_x = self._match_names(options.sigma_x)
        if options.noise_column is not None:
            role = "sigma" if options.weights is None else "weights"
            setattr(options, role, self._match_names(options.noise_column))
        others = _list_names(options.by, options.covariates, options.noise_column, options.order_by)
        others += _list_names(options.sigma_x)
        y = self._infer_y(_list_names(x), others) if y is None else y
        x = self._infer_x(y) if x is None else x
        self._y_name = self._get_stored_name(y) if isinstance(y, str) else None
        if options.by is not None:
            self._check_groups_apply(_list_names(x))
        self.set_chunking(chunking)
        data = self._read_variables(_list_names(x), _list_names(y, *others))
        codes = [code for code in options.missing_values or () if not isinstance(code, str)]
        return x, y, replace(options, data=data, read_options=None, missing_values=codes or None)

    def read_fitted_variables(self, metadata: Metadata, x: Any, *others: Any) -> Any:
        """Return a Dataset for an existing fit. `others` are further arguments of the call."""
        fitted_x = [p.column_name for p in metadata.predictors if p.role == "variable"]
        defaults = [p.column_name for p in metadata.predictors] + list(metadata.column_names[1:])
        defaults += [metadata.sigma_x.column_name] if metadata.sigma_x else []
        # An absent variable is reported by the caller, if it is needed.
        names = [name for name in _list_names(*others, *defaults) if self._find_name(name)]
        x_names = [name for name in _list_names(x, *fitted_x) if self._find_name(name)]
        return self._read_variables(x_names, names)

    def reject_sentinels(self, dataset: Dataset, options: DataOptions) -> None:
        """Raise if a variable has a value such as -9999 that no attribute or option declares."""
        if "" in options.parse_missing(allows_text=True).missing_texts:
            return
        scan_block = partial(_scan_for_sentinels, self.name, dataset.metadata)
        functions = dict.fromkeys(range(len(dataset.shards) or 1), scan_block)
        by_shard = dataset.map_reduce_shards(functions, _merge_checks)
        for check in reduce(_merge_checks, by_shard).values():
            check.finish()

    def _read_variables(self, x_names: list[str], others: list[str]) -> Any:
        names = [*dict.fromkeys(map(self._get_stored_name, [*x_names, *others]))]
        kept = self._variables
        is_kept = kept is not None and all(n in kept.variables or n in kept.dims for n in names)
        if not is_kept:
            stored_x_names = list(map(self._get_stored_name, x_names))
            self._variables = read_variables(self.paths, names, stored_x_names, self._chunking)
        return self._variables

    def _check_options(self, x: Any, y: Any, options: DataOptions) -> None:
        for name, value in (options.read_options or {}).items():
            if value is not None:
                raise ValueError(
                    f"{format_option(name)} is for tables, but {self.name} is NetCDF; "
                    "omit the option"
                )
        for code in options.missing_values or ():
            if isinstance(code, str) and code:
                raise ValueError(
                    f"{format_option('missing_values')} has the text {code!r}, but {self.name} "
                    "stores numbers; give only numbers"
                )
        if isinstance(x, float | timedelta | np.timedelta64):
            raise ValueError(
                f"an even step (--step) is for tables, but {self.name} is NetCDF; "
                "name a coordinate or a dimension as x (-x)"
            )
        if isinstance(y, list | tuple) and _list_names(y):
            raise ValueError(
                f"y (-y) is {list(y)}, but a NetCDF fit takes one variable; choose one"
            )

    def _check_groups_apply(self, x_names: list[str]) -> None:
        if not (x_names and self._y_name):
            return
        x_dims = self._get_dimensions(x_names)
        if other_dims := [d for d in self._schema[self._y_name].dims if d not in x_dims]:
            raise ValueError(
                f"{format_option('by')} needs one y for each x, but {self._y_name!r} already has "
                f"a separate fit for each cell of {other_dims}; omit the option"
            )

    def _get_dimensions(self, names: list[str]) -> set[str]:
        return {dim for name in names for dim in self._schema[self._get_stored_name(name)].dims}

    def _match_names(self, value: Any) -> Any:
        """Give each name in an argument the spelling of the file."""
        if isinstance(value, list | tuple) and _list_names(value):
            return [self._match_names(item) for item in value]
        if not isinstance(value, str | int):
            return value
        if name := self._find_name(str(value)):
            return name
        choices = self._format_choices(self.names) or "none in its root group"
        raise DataError(f"{self.name} has no variable {value!r}; it has {choices}")

    def _find_name(self, name: str) -> str | None:
        """An exact match, a date field such as "time.month", or the only case-insensitive match."""
        if self._get_stored_name(name) in self.names:
            return name
        matches = [other for other in self.names if other.casefold() == name.casefold()]
        return matches[0] if len(matches) == 1 else None

    def _get_stored_name(self, name: str) -> str:
        stored_name, _, field = name.partition(".")
        is_date_field = (
            field in _DATE_FIELDS and name not in self.names and stored_name in self.names
        )
        return stored_name if is_date_field and has_dates(self._schema[stored_name]) else name

    def _infer_y(self, x_names: list[str], others: list[str]) -> str:
        x_dims = self._get_dimensions(x_names)
        candidates = [
            name
            for name, variable in self._schema.data_vars.items()
            if name not in (*x_names, *others)
            and variable.dtype.kind in "fiub"
            and variable.ndim
            and x_dims <= set(variable.dims)
            and not has_dates(variable)
        ]
        return self._get_only_candidate("y", candidates, candidates or self.names)

    def _infer_x(self, y: Any) -> str:
        """The only coordinate of y that holds dates or, if y has one dimension, its coordinate."""
        if not isinstance(y, str):
            return self._get_only_candidate("x", [], self.names)
        variable = self._schema[self._get_stored_name(y)]
        coords = [name for name, c in variable.coords.items() if c.ndim or len(self.paths) > 1]
        candidates = [name for name in coords if has_dates(variable[name])]
        if not candidates and variable.ndim == 1:
            candidates = [dim for dim in variable.dims if dim in coords]
        choices = [
            name
            for name in self.names
            if name != y and set() < set(self._schema[name].dims) <= set(variable.dims)
        ]
        return self._get_only_candidate("x", candidates, choices)

    def _get_only_candidate(self, role: str, candidates: list[str], choices: list[str]) -> str:
        if len(candidates) == 1:
            return candidates[0]
        if not choices:
            raise DataError(f"{self.name} has no variable for {role} in its root group")
        raise DataError(
            f"cannot infer {role} in {self.name}; choose {role} (-{role}) from "
            f"{self._format_choices(choices)}"
        )

    def _format_choices(self, names: Sequence[str]) -> str:
        """List names such as `'sst' (time, lat, lon)`."""
        dims = [self._schema[name].dims for name in names]
        return ", ".join(
            repr(name) if name_dims in ((), (name,)) else f"{name!r} ({', '.join(name_dims)})"
            for name, name_dims in zip(names, dims, strict=True)
        )


def _list_names(*arguments: Any) -> list[str]:
    """The names in arguments that are each a name, a list or mapping of names, or values."""
    names: list[str] = []
    for argument in arguments:
        items = list(argument.values()) if isinstance(argument, Mapping) else argument
        items = items if isinstance(items, list | tuple) else [items]
        names += [item for item in items if isinstance(item, str)]
    return names


def _round_codes(codes: Sequence[float], dtype: np.dtype[Any]) -> list[Any]:
    """Round each code as the values were, because `SentinelDetector` compares them as text."""
    with np.errstate(over="ignore"):
        return [dtype.type(code) if dtype.kind == "f" else code for code in codes]


def _scan_for_sentinels(source: str, metadata: Metadata, block: Block) -> _Checks:
    checks: _Checks = {}
    for name, values in _iterate_selected_values(block, metadata):
        if name not in checks:
            codes = _round_codes(metadata.selection.missing_values, values.dtype)
            checks[name] = SentinelDetector(source, name, codes)
        checks[name].update(values.ravel("K"))
    return checks


def _merge_checks(first: _Checks, second: _Checks) -> _Checks:
    merged = second | copy.deepcopy(first)  # a scheduler may reuse the inputs of a task
    for name in first.keys() & second.keys():
        merged[name].merge(second[name])
    return merged


def _iterate_selected_values(block: Block, metadata: Metadata) -> Iterator[tuple[str, Array]]:
    """Yield slices of y and of each numeric input, by name, without the rows outside `x_range`."""
    columns = {metadata.y_name: block.y}
    if metadata.x_axis.kind == "number":
        columns[metadata.x_name] = block.x
    for predictor, column in zip(metadata.predictors, block.predictors, strict=True):
        if predictor.role != "categorical" and predictor.axis.kind == "number":
            columns[predictor.name] = column.values
    step = max(_SLICE_CELLS // max(math.prod(block.y.shape[1:]), 1), 1)
    for start in range(0, len(block.y), step):
        rows, is_selected = slice(start, start + step), None
        if ranges := metadata.selection.x_range:
            x = block.x[rows] * float(block.tick)
            is_selected = np.any([(x >= float(a)) & (x <= float(b)) for a, b in ranges], axis=0)
        for name, column_values in columns.items():
            values = column_values[rows]
            if is_selected is not None:  # x may be shaped like y, beside a 1-D input
                series_axes = tuple(range(values.ndim, is_selected.ndim))
                values = values[is_selected.any(series_axes)]
            yield name, values
