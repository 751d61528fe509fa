"""Merges saved files with each other and with new rows.

`SavedTotal` adds the files under one model. `SavedOptions` passes their row options on to the new
rows, and rejects given options that conflict with them. A total is the sum of the files' moments.
Digests are hashes that identify the rows in it: see `deduplication.py`.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import zip_longest
from typing import Any

import numpy as np
lazy import polars as pl

from polylsq._api.deduplication import (
    Deduplicator,
    ProgressCallback,
    TableInputs,
    build_duplicate_error,
    reject_known_digests,
)
from polylsq._api.fit import Fit
from polylsq._api.functions import moments
from polylsq._api.moment_matching import (
    check_same_inputs,
    convert_knots_to_option,
    find_different_option,
)
from polylsq._api.moments import POLYNOMIAL_OPTIONS, Moments
from polylsq._api.saved_inputs import SavedInputs, build_conflict_error, get_column_name
from polylsq._api.saving import load_fit_or_moments
from polylsq._core.dataset import CONVENTION_OPTIONS, ColumnNames
from polylsq._core.errors import DataError
from polylsq._core.messages import Messages
from polylsq._core.model import Model, ModelOptions, describe_unmergeable
from polylsq._core.options import (
    ALL_WEIGHT_RULES,
    DataOptions,
    NoiseSpec,
    RowSelection,
    inherit_options,
)
from polylsq._core.transforms import TRANSFORMS
from polylsq._core.validation import as_list, parse_number
from polylsq._input.arrays import parse_noise
lazy from polylsq._input.files import Table
lazy from polylsq._output.serialization.fit_schema import compute_digest
lazy from polylsq._regression.gram import submodels


class SavedTotal:
    """The sum of the files at `paths`. `options` are the given keywords of `moments`."""

    def __init__(
        self, paths: Sequence[str], options: Mapping[str, Any], messages: Messages
    ) -> None:
        self._messages = messages
        self._digest_sources: dict[str, str] = {}
        loaded = self._load_distinct(paths)
        self._moments_by_path = {path: get_all_moments(saved) for path, saved in loaded.items()}
        self._name = ", ".join(self._moments_by_path)
        polynomial = {name: options[name] for name in POLYNOMIAL_OPTIONS if name in options}
        if len(loaded) > 1 or polynomial:
            self._check_mergeable()
        self._check_same_inputs()
        summands = self._moments_by_path.values()
        self._bases = [basis for summand in summands if (basis := summand._basis)]
        self._model = self._resolve_common_model(polynomial)
        # The highest polynomial that every file has the sums of.
        self._summed = Model(min(summand.degree for summand in summands))
        if self._bases:
            self._summed = submodels.find_common_polynomial(self._bases, self._model)
        self._total = self._add_saved_moments()
        row_options = {name: value for name, value in options.items() if name not in polynomial}
        self.options = SavedOptions(self._total, self._name, row_options, messages)
        # A fit's SSR may be from a second pass over the rows, which moments cannot repeat.
        first, *others = loaded.values()
        is_unchanged = not others and self._model == get_all_moments(first)._model.classical
        self._unchanged_fit = first if is_unchanged and isinstance(first, Fit) else None

    def get_summary(self) -> Fit | Moments:
        """The total without new rows."""
        self.options.check_unchanged()
        return self._unchanged_fit or self._total

    def add_rows(self) -> Moments:
        """The total plus the in-memory rows in the options `x`, `y` or `data`, all taken as new."""
        self._check_mergeable()
        options = self.options.resolve() | self._get_polynomial_keywords()
        total = self._add_new_rows(moments(**options), "the new data")
        # The rows have no file digest. This one stops `save` from replacing the total with a
        # result that is derived from an earlier copy of it.
        digest = compute_digest("update", total._equations.records)
        return total._replace(digests=(*total._digests, digest))

    def open_tables(
        self,
        paths: Sequence[str],
        read_options: Mapping[str, Any],
        progress: ProgressCallback | None,
    ) -> TableInputs:
        """Open data files with the given reading options, and the saved ones for the rest."""
        saved_options: dict[str, Any] = {}
        for path, summand in self._moments_by_path.items():
            for name, value in summand._metadata.file_options.options:
                is_conflict = saved_options.setdefault(name, value) != value
                if is_conflict and name in CONVENTION_OPTIONS and name not in read_options:
                    raise DataError(
                        f"{path} was read with another {name} than the other saved files; give "
                        f"{self._messages.format_option(name)} for the new rows"
                    )
        codes = self.options.selection.missing_cells
        y = get_column_name(self._total._metadata.column_names.y)
        return TableInputs(
            paths, read_options, codes, progress, self._digest_sources, saved_options.items(), y
        )

    def add_tables(self, inputs: TableInputs) -> Moments:
        """The total with the rows of `inputs` that it does not hold yet."""
        self._check_mergeable()
        options = self.options.resolve_for_files() | self._get_polynomial_keywords()
        self.options.check_columns(inputs.table)
        deduplicator = Deduplicator(
            self._total, self._name, self._digest_sources, inputs, options, self._messages.on_note
        )
        file_digests = inputs.compute_file_digests(self.options.selection.x_range)
        new_moments, partial_rows = deduplicator.sum_new_rows(file_digests)
        self.options.check_key_types(new_moments, inputs.table.name)
        renamed = self.options.inputs.rename_inputs(new_moments._metadata)
        covariates = self._model.covariates
        new_moments = new_moments._replace(
            model=new_moments._model._replace(covariates=covariates), metadata=renamed
        )
        total = self._add_new_rows(new_moments, inputs.table.name)
        equations = total._equations
        for partial_row in partial_rows:
            equations -= partial_row
        file_options = inputs.merge_read_options(new_moments._metadata.file_options)
        metadata = total._metadata._replace(file_options=file_options)
        return total._replace(equations=equations, metadata=metadata)

    def _get_polynomial_keywords(self) -> dict[str, Any]:
        """The keywords with which `moments` sums the polynomial of the total."""
        summed = self._summed
        if summed.has_auto_degree:  # so that new levels can lower it
            return {"max_degree": summed.degree}
        if summed.exponents:
            return {"powers": summed.exponents}
        knots = convert_knots_to_option(self._model, self._total._metadata.x_axis)
        return {"degree": summed.degrees or summed.degree, "knots": knots}

    def _add_new_rows(self, new_moments: Moments, name: str) -> Moments:
        with _name_mismatch(name):
            check_same_inputs(
                self._total._metadata, self._model, new_moments._metadata, new_moments._model
            )
            total = self._total + new_moments._replace(model=self._model)
        # Later updates inherit the column names and the row selection of these rows.
        # Rows that were given as values have no names, so the saved ones stay.
        names = zip(new_moments._metadata.column_names, total._metadata.column_names, strict=True)
        column_names = ColumnNames(*(saved if new is None else new for new, saved in names))
        pairs = zip(new_moments._metadata.predictors, total._metadata.predictors, strict=True)
        predictors = tuple(
            saved if new.column_name is None else saved._replace(column_name=new.column_name)
            for new, saved in pairs
        )
        metadata = total._metadata._replace(
            column_names=column_names, selection=self.options.selection, predictors=predictors
        )
        return total._replace(metadata=metadata)

    def _load_distinct(self, paths: Sequence[str]) -> dict[str, Fit | Moments]:
        loaded: dict[str, Fit | Moments] = {}
        paths_by_digests: dict[tuple[str, ...], str] = {}
        sources = self._digest_sources
        for path in paths:
            saved = load_fit_or_moments(path)
            digests = saved._digests
            if digests and (original := paths_by_digests.setdefault(digests, path)) != path:
                note = f"{path} holds the same rows as {original}, so they count once"
                self._messages.on_note(note)
                continue
            reject_known_digests(path, digests, sources)
            # Only replicate measurements, which span the same x, may share row hashes.
            for source in {sources[digest] for digest in digests if digest in sources}:
                if _get_x_range(loaded[source]) != _get_x_range(saved):
                    raise build_duplicate_error(path, source)
            sources |= dict.fromkeys(digests, path)
            loaded[path] = saved
        return loaded

    def _check_mergeable(self) -> None:
        for path, summand in self._moments_by_path.items():
            if option := summand._model.unmergeable_option:
                raise DataError(f"{path}: {describe_unmergeable(option)}")

    def _check_same_inputs(self) -> None:
        (_, first), *others = self._moments_by_path.items()
        for path, other in others:
            with _name_mismatch(path):
                check_same_inputs(first._metadata, first._model, other._metadata, other._model)

    def _resolve_common_model(self, overrides: dict[str, Any]) -> Model:
        has_pieces = any(part._model.pieces for part in self._moments_by_path.values())
        if overrides.get("degree") == "auto" and "powers" not in overrides and not has_pieces:
            max_degree = min(part._max_total_degree for part in self._moments_by_path.values())
            overrides = {"max_degree": max_degree} | overrides
        models = {}
        for path, summand in self._moments_by_path.items():
            try:
                models[path] = summand._resolve_model(ModelOptions(**{"degree": None} | overrides))
            except DataError as error:
                raise DataError(f"{path}: {error}") from None
        if self._bases:
            levels = submodels.merge_levels(self._bases)
            models = {path: submodels.limit_degree(model, levels) for path, model in models.items()}
        (first_path, model), *others = models.items()
        format_option = self._messages.format_option
        for path, other in others:
            if field := find_different_option(model, other):
                option = "degree" if field == "powers" else field
                alternative = f" or {format_option(field)}" if field == "powers" else ""
                raise DataError(
                    f"{first_path} and {path} differ in {option}; "
                    f"choose one with {format_option(option)}{alternative}"
                )
        return model

    def _add_saved_moments(self) -> Moments:
        (first_path, first), *others = self._moments_by_path.items()
        total = first._truncate(self._summed, self._model)
        for path, summand in others:
            for role in "xy":
                names = [getattr(side._metadata.column_names, role) for side in (first, summand)]
                are_names = all(isinstance(name, str) for name in names)
                if are_names and names[0].casefold() != names[1].casefold():
                    raise DataError(
                        f"{role} is {names[0]!r} in {first_path} but {names[1]!r} in {path}; "
                        "if they are one quantity, add their moments with + in Python"
                    )
            with _name_mismatch(path):
                total += summand._truncate(self._summed, self._model)
        return total


class SavedOptions:
    """Combines the row options in `overrides` with those of `total`, which messages call `name`."""

    def __init__(
        self, total: Moments, name: str, overrides: Mapping[str, Any], messages: Messages
    ) -> None:
        self._total, self._metadata, self._name, self._overrides = (
            total,
            total._metadata,
            name,
            overrides,
        )
        self._on_note, self._format_option = messages
        self._keys = total._equations.batch.keys
        saved_y = self._metadata.column_names.y
        self._y_columns = saved_y if isinstance(saved_y, list) else [saved_y]
        self._y_names = [column for column in self._y_columns if get_column_name(column)]
        if is_even_step(overrides.get("x")):
            raise ValueError(
                f"{self._format_option('step')} counts x from 0, so it cannot add rows to {name}; "
                f"give a column as {self._format_option('x')}"
            )
        self.inputs = SavedInputs(total._metadata, total._model, name, overrides, messages)
        self._check_noise()
        if (epoch := overrides.get("epoch")) and self._metadata.x_axis.epoch not in (None, epoch):
            raise self._build_conflict("epoch", f"x in {self._metadata.x_axis.epoch}")
        self.selection = self._merge_selection()

    def resolve(self, is_file: bool = False) -> dict[str, Any]:
        """The keywords with which `moments` sums new rows as the saved rows were summed."""
        metadata, noise, axis = self._metadata, self._metadata.noise, self._metadata.x_axis
        saved: dict[str, Any] = {"epoch": axis.epoch, "sigma": noise.sigma}
        if noise.kind in ALL_WEIGHT_RULES:
            saved["weights"] = noise.kind
        if is_file or "data" in self._overrides:
            saved["y"] = self._y_names[0] if len(self._y_names) == 1 else self._y_names or None
            saved["by"] = None if self._keys is None else self._keys.columns
            if noise.is_per_row:
                saved[noise.option_name] = get_column_name(metadata.column_names.noise)
        model = self._total._model
        saved |= {"x_transform": model.x_transform, "y_transform": model.y_transform}
        options = inherit_options(self._overrides, saved) | self.inputs.resolve_periods()
        if is_file:
            options |= self.inputs.resolve_file_columns()
        elif "data" in self._overrides:
            options |= self.inputs.resolve_frame_columns()
        if noise.is_per_row and options.get(noise.option_name) is None:
            raise ValueError(
                f"{self._name} had {noise}; give those of the new rows with "
                f"{self._format_option(noise.option_name)}"
            )

        def format_end(end: Any) -> Any:
            return end if axis.kind == "number" or math.isinf(end) else axis.format_position(end)

        x_range = [list(map(format_end, pair)) for pair in self.selection.x_range]
        missing_codes = self.selection.missing_cells if is_file else self.selection.missing_values
        return options | {
            "missing": "raise" if self.selection.raise_on_missing else "drop",
            "missing_values": list(missing_codes) or None,
            "x_range": x_range or None,
        }

    def resolve_for_files(self) -> dict[str, Any]:
        """As `resolve`, but raise unless a file's columns can match the total's series."""
        self._check_y_count()
        is_one_group = bool(self._metadata.column_names.by)
        is_unnamed_batch = self._total._equations.batch.shape and len(self._y_names) < 2
        if self._keys is None and (is_unnamed_batch or is_one_group):
            content = "one group of several" if is_one_group else "a batch of series"
            raise DataError(f"{self._name} holds {content}; add rows to it from arrays, in Python")
        return self.resolve(is_file=True)

    def check_columns(self, table: Table) -> None:
        """A given column may replace a saved one only if the table lacks the saved one."""
        for option, given_name, saved_name in self._pair_columns():
            column = table.get_column(given_name)
            if saved_name is None:
                continue
            try:
                saved_column = table.get_column(saved_name)
            except DataError:
                note = f"{column.name!r} in {table.name} continues {saved_name!r} in {self._name}"
                self._on_note(note)
                continue
            if saved_column != column:
                raise self._build_conflict(option, repr(saved_name))
        saved_columns = [(option, saved) for option, _, saved in self.inputs.pair_columns()]
        for option, name in saved_columns + [("y", name) for name in self._y_names]:
            if self._overrides.get(option) is None and get_column_name(name):
                check_saved_column(table, name, self._format_option(option))

    def check_key_types(self, new_moments: Moments, name: str) -> None:
        """A key that is read as text would not match the same key saved as a float or a date."""
        new_keys = new_moments._equations.batch.keys
        if self._keys is None or new_keys is None or new_keys.is_empty():
            return
        for saved_type, new_type in zip(self._keys.dtypes, new_keys.dtypes, strict=False):
            is_text = saved_type in (pl.String, pl.Enum, pl.Categorical)
            if new_type == pl.String and not (is_text or saved_type.is_integer()):
                raise DataError(
                    f"the keys of {self._name} are {saved_type}, but those of {name} are read as "
                    "text, so they might not match; add these rows from a frame, in Python"
                )

    def check_unchanged(self) -> None:
        """Without new rows, a given option cannot take effect, so it must equal the saved one."""
        self._check_y_count()
        for option, given_name, saved_name in self._pair_columns():
            if str(given_name).casefold() != (saved_name or "").casefold():
                saved_value = repr(saved_name) if saved_name else "no such column"
                raise self._build_conflict(option, saved_value)
        key_names = [] if self._keys is None else self._keys.columns
        by = [str(name).casefold() for name in as_list(self._overrides.get("by"))]
        if by and by != [name.casefold() for name in key_names]:
            raise self._build_conflict("by", f"groups by {key_names}" if key_names else "no groups")
        if self._overrides.get("epoch") not in (None, self._metadata.x_axis.epoch):
            raise self._build_conflict("epoch", f"{self._metadata.x_axis} as x")

    def _check_y_count(self) -> None:
        if len(as_list(self._overrides.get("y"))) not in (0, len(self._y_columns)):
            raise self._build_conflict("y", f"the y columns {self._y_columns}")

    def _pair_columns(self) -> list[tuple[str, Any, str | None]]:
        """For each column that was given: its option, its name and the saved name."""
        overrides, column_names = self._overrides, self._metadata.column_names
        pairs = self.inputs.pair_columns()
        pairs += [("y", *pair) for pair in zip_longest(as_list(overrides.get("y")), self._y_names)]
        if (noise := self._metadata.noise).is_per_row:
            pairs += [(noise.option_name, overrides.get(noise.option_name), column_names.noise)]
        return [
            (option, name, get_column_name(saved))
            for option, name, saved in pairs
            if name is not None
        ]

    def _check_noise(self) -> None:
        sigma, weights = self._overrides.get("sigma"), self._overrides.get("weights")
        if sigma is weights is None:
            return
        options = DataOptions(sigma=sigma, weights=weights)
        options.has_weight_column = self._metadata.noise.is_per_row
        if options.noise_column is None:
            noise, _ = parse_noise(sigma, weights)
        else:
            noise = NoiseSpec("sigmas" if weights is None else "weights")
        if noise != self._metadata.noise:
            raise build_conflict_error(str(noise), self._name, str(self._metadata.noise))

    def _merge_selection(self) -> RowSelection:
        saved, missing = self._metadata.selection, self._overrides.get("missing")
        options = DataOptions(
            missing="drop" if missing is None else missing,
            missing_values=self._overrides.get("missing_values"),
            x_range=self._overrides.get("x_range"),
        )
        requested = options.add_x_range(
            options.parse_missing(allows_text=True), self._metadata.x_axis
        )
        if requested.x_range and set(requested.x_range) != set(saved.x_range):
            raise self._build_conflict("x_range", "another range" if saved.x_range else "every x")
        for code in requested.missing_cells:
            if code not in saved.missing_cells and self._is_among_saved_values(code):
                raise DataError(
                    f"{self._name} was summed without the missing code {code}, which lies among "
                    "its values, so it may have counted as data; fit its rows again with that code"
                )
        if requested.raise_on_missing and np.any(self._total.n_dropped):
            option = self._format_option("missing", "raise")
            raise build_conflict_error(option, self._name, "rows with missing values")
        merged = saved.merge(requested._replace(x_range=saved.x_range))
        source = saved if missing is None else requested
        return merged._replace(raise_on_missing=source.raise_on_missing)

    def _is_among_saved_values(self, value: float | str) -> bool:
        """Whether `value` is a level, or lies within the range of a numeric column."""
        equations, basis = self._total._equations, self._total._basis
        levels = [level for names in (basis.levels if basis else ()) for level in names]
        if value in levels or value in map(parse_number, levels):
            return True
        if isinstance(value, str):
            return False
        model = self._total._model
        ranges = [(equations.y_low, equations.y_high)]
        transforms = [model.y_transform]
        for predictor, ends in zip(
            self._metadata.predictors, equations.get_predictor_ranges(), strict=True
        ):
            if ends is not None and predictor.axis.kind == "number":
                ranges += [(ends[:, 0, 0], ends[:, 1, 0])]
                transforms += [None]
        if self._metadata.x_axis.kind == "number":
            ranges += [(equations.anchor + equations.x_low, equations.anchor + equations.x_high)]
            transforms += [model.x_transform]
        with np.errstate(all="ignore"):  # a code outside a domain is NaN or infinite
            code = np.array(value, float)
            codes = [TRANSFORMS[name].apply(code) if name else value for name in transforms]
        pairs = zip(codes, ranges, strict=True)
        return any(((low <= code) & (code <= high)).any() for code, (low, high) in pairs)

    def _build_conflict(self, option: str, saved_value: str) -> DataError:
        return build_conflict_error(self._format_option(option), self._name, saved_value)


def is_even_step(x: Any) -> bool:
    """Whether x is the spacing of evenly spaced rows, and not a column."""
    return isinstance(x, float | timedelta | np.timedelta64)


def parse_missing_values(missing_values: Any) -> RowSelection:
    """Parse the missing codes for a file, which may be text as well as numbers."""
    return DataOptions(missing_values=missing_values).parse_missing(allows_text=True)


def check_saved_column(table: Table, name: str, option: str) -> None:
    """Raise if `table` lacks the column `name`, saying that the name is from the saved fit."""
    try:
        table.get_column(name)
    except DataError as error:
        remedy = f"the saved fit used {name!r}, so choose its replacement with {option}"
        raise DataError(f"{error}; {remedy}") from None


def get_all_moments(summary: Fit | Moments) -> Moments:
    return summary._get_all_moments() if isinstance(summary, Fit) else summary


def _get_x_range(summary: Fit | Moments) -> tuple[float, float]:
    return get_all_moments(summary)._equations.x_range


@contextlib.contextmanager
def _name_mismatch(name: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{name} does not match the other inputs: {error}") from None
