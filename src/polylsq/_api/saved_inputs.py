"""Matches the columns of new rows with the variables and covariates of a saved total."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from polylsq._api.moment_matching import are_same_periods, describe_periods
from polylsq._core.dataset import Metadata, Predictor
from polylsq._core.errors import DataError
from polylsq._core.messages import Messages
from polylsq._core.model import Model
from polylsq._core.model_terms import parse_periods
from polylsq._core.validation import as_list
from polylsq._core.x_axis import Time
from polylsq._input.points import list_model_inputs


class SavedInputs:
    """The inputs of the total that messages call `name`, with the options in `overrides`."""

    def __init__(
        self, metadata: Metadata, model: Model, name: str, overrides: Mapping[str, Any],
        messages: Messages,
    ) -> None:  # fmt: skip
        self._metadata, self._periods, self._name = metadata, model.periods, name
        self._overrides, self._format_option = overrides, messages.format_option
        inputs, variable_count = list_model_inputs(metadata), 1 + len(model.variables)
        self._inputs = {"x": inputs[:variable_count], "covariates": inputs[variable_count:]}
        self._check_periods()

    def resolve_periods(self) -> dict[str, Any]:
        """The keywords `period` and `harmonics`."""
        is_numeric = self._metadata.x_axis.kind == "number"
        lengths = [
            p.length if is_numeric else Time(Fraction(p.length), "duration") for p in self._periods
        ]
        harmonics = [period.harmonic_count for period in self._periods]
        return {"period": lengths or None, "harmonics": harmonics or None}

    def resolve_frame_columns(self) -> dict[str, Any]:
        """The keywords x and `covariates` for a frame, where they were not given."""
        keywords: dict[str, Any] = {}
        for option, inputs in self._inputs.items():
            if self._overrides.get(option) is None and inputs:
                columns = self._get_saved_columns(option)
                names = [item.name for item in inputs]
                keywords[option] = (
                    columns[0]
                    if self._is_plain_x(option)
                    else dict(zip(names, columns, strict=True))
                )
        return keywords

    def resolve_file_columns(self) -> dict[str, Any]:
        """The keywords x and `covariates` for a file. A `Predictor` keeps its saved role."""
        x, covariates = (
            self._get_given_columns(option) or self._get_saved_columns(option)
            for option in self._inputs
        )
        pairs = zip(self._inputs["covariates"], covariates, strict=True)
        return {
            "x": x[0] if len(x) == 1 else x,
            "covariates": [item._replace(column_name=column) for item, column in pairs] or None,
        }

    def pair_columns(self) -> list[tuple[str, Any, Any]]:
        """For each input: its option, the column that was given or None, and the saved column."""
        return [
            (option, given, item.column_name)
            for option, inputs in self._inputs.items()
            for given, item in zip(
                self._get_given_columns(option) or [None] * len(inputs), inputs, strict=True
            )
        ]

    def rename_inputs(self, metadata: Metadata) -> Metadata:
        """Give the saved names to the inputs of rows that were read from the resolved columns."""
        pairs = zip(metadata.predictors, self._metadata.predictors, strict=True)
        predictors = tuple(new._replace(name=saved.name) for new, saved in pairs)
        return metadata._replace(x_name=self._metadata.x_name, predictors=predictors)

    def _is_plain_x(self, option: str) -> bool:
        return option == "x" and len(self._inputs["x"]) == 1

    def _get_saved_columns(self, option: str) -> list[Any]:
        """A single x may be None, which lets the reader choose it."""
        inputs = self._inputs[option]
        columns = [get_column_name(item.column_name) for item in inputs]
        if None in columns and not self._is_plain_x(option):
            raise ValueError(
                f"{inputs[columns.index(None)].name!r} in {self._name} was not a column chosen by "
                f"name; give the columns of {[item.name for item in inputs]} with "
                f"{self._format_option(option)}"
            )
        return columns

    def _get_given_columns(self, option: str) -> list[Any]:
        """The given columns in the saved order. One with an unknown name keeps its position."""
        inputs, given = self._inputs[option], as_list(self._overrides.get(option))
        if not given:
            return []
        if isinstance(self._overrides[option], Mapping | np.ndarray):
            raise TypeError(f"data names files, so {option} must be the names of columns")
        indices = [_find_input(column, inputs) for column in given]
        if len(given) == len(inputs):
            if all(index in (None, position) for position, index in enumerate(indices)):
                return given
            # Variables are not reordered, as a tuple `degree` or `powers` follows their order.
            if option == "covariates" and set(indices) == set(range(len(inputs))):
                return [given[indices.index(index)] for index in range(len(inputs))]
        saved = f"{option}={[item.name for item in inputs]}" if inputs else f"no {option}"
        raise build_conflict_error(self._format_option(option), self._name, saved)

    def _check_periods(self) -> None:
        given = {name: self._overrides.get(name) for name in ("period", "harmonics")}
        saved = self.resolve_periods()
        for option, value in given.items():
            if value is None:
                continue
            options = saved | {option: value}
            is_comparable = self._periods and (
                option == "harmonics" or len(as_list(value)) == len(self._periods)
            )
            if not is_comparable or not are_same_periods(
                parse_periods(options["period"], options["harmonics"], self._metadata.x_axis),
                self._periods,
            ):
                description = describe_periods(self._periods)
                raise build_conflict_error(self._format_option(option), self._name, description)


def _find_input(column: Any, inputs: Sequence[Predictor]) -> int | None:
    """The index of the input with this name or column, preferring the same letter case."""
    for normalize in (str, str.casefold):
        for index, item in enumerate(inputs):
            names = item.name, get_column_name(item.column_name) or item.name
            if normalize(str(column)) in map(normalize, names):
                return index
    return None


def get_column_name(column: Any) -> str | None:
    """`column` if it is text, else None: an integer is a pandas label but a file position."""
    return column if isinstance(column, str) else None


def build_conflict_error(option: str, name: str, saved_value: str) -> DataError:
    return DataError(
        f"{option} contradicts {name}, which was summed with {saved_value}; "
        "omit the option, or fit all the rows again"
    )
