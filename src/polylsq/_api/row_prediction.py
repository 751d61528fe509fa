"""A prediction, or an inverse, for each row of a table in a file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from polylsq._core.errors import DataError
from polylsq._core.messages import Messages
from polylsq._core.options import RowSelection
from polylsq._core.validation import as_list
from polylsq._core.x_axis import NUMERIC_AXIS
from polylsq._input.files import Table
from polylsq._input.points import list_model_inputs
from polylsq._input.reloading import reload_dataset
from polylsq._output.estimates import ValueScale, build_band_columns
from polylsq._output.tables import iterate_frames, join_columns
from polylsq._regression.row_estimates import predict_rows
lazy from polylsq._api.curve import Curve
lazy from polylsq._api.fit import Fit
lazy from polylsq._api.inverse import Inversion
lazy from polylsq._api.merging import check_saved_column, parse_missing_values
lazy from polylsq._api.saved_inputs import get_column_name


def join_results(table: Table, results: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield blocks of the table's rows as written, with the columns of `results` appended.

    `results` has one row per row of `table`, in the same order. An input column that has the name
    of a result gets the suffix "_input".
    """
    input_blocks, rows = filter(len, table.read_raw_blocks()), pl.DataFrame()
    for result in iterate_frames(results):
        while len(result):  # the two sequences of blocks can have different boundaries
            if not len(rows) and not len(rows := next(input_blocks, rows)):
                raise ValueError(f"results has more rows than {table.name}")
            row_count = min(len(rows), len(result))
            yield join_columns(rows.head(row_count), result.head(row_count), "_input")
            rows, result = rows.slice(row_count), result.slice(row_count)
    if len(rows) or next(input_blocks, None) is not None:
        raise ValueError(f"results has fewer rows than {table.name}")


@dataclass(frozen=True)
class RowPrediction:
    """One call of `FileSet.predict`, whose keywords are the fields after `messages`."""

    fit: Fit
    messages: Messages
    missing_values: Any = None
    x: str | int | Sequence[str | int] | None = None
    y: str | int | None = None
    covariates: Any = None
    by: Any = None
    sigma: str | None = None
    weights: str | None = None
    at_sigma: float | None = None
    at_weight: float | None = None
    derivative: int | tuple[int, ...] = 0
    trend: bool = False
    band: str | None = None
    level: float = 0.95
    replicates: Any = None
    x_range: Any = None

    def __post_init__(self) -> None:
        if self.x is not None and self.y is not None:
            x, y = self._format_options("x", "y")
            raise ValueError(f"give {x}, for y from x, or {y}, for x from y; not both")
        if self.trend:
            self._check_trend_options()
        if self.y is not None and self.fit._metadata.predictors:
            raise ValueError(
                f"{self.messages.format_option('y')} asks for x from y, but the fit has the other "
                f"inputs {[p.name for p in self.fit._metadata.predictors]}; omit it to predict y"
            )
        if self.fit._batch.shape and self.fit._batch.keys is None:
            at = self.messages.format_option("at")
            raise DataError(f"the fit is a batch of series, so a row has no single curve; use {at}")

    @property
    def selection(self) -> RowSelection:
        """The fit's row selection, with the given missing codes added."""
        return self.fit._metadata.selection.merge(parse_missing_values(self.missing_values))

    def predict_rows(self, table: Table) -> Iterator[pl.DataFrame]:
        fit, curve = self.fit, self._curve
        column, is_inverse = self._select_column(table)
        default_band = "prediction" if is_inverse else "confidence"
        band = default_band if self.band is None else self.band
        self._check_options(band, is_inverse)
        metadata, count_column = curve._metadata._replace(selection=self.selection), None
        if is_inverse:  # the values to invert are loaded as x, and their replicate counts as y
            metadata = metadata._replace(x_axis=NUMERIC_AXIS)
            count_column = get_column_name(self.replicates)
        by = self.by or (None if fit._batch.keys is None else fit._batch.keys.columns)
        sigma, weights = self._select_noise_columns(band)
        rows, _ = reload_dataset(
            metadata, fit._batch, column, count_column, table, by, sigma, weights, self.covariates
        )
        noise, scale = fit._convert_noise(self.at_sigma, self.at_weight, ()), ValueScale()
        if noise is None and band == "prediction":
            noise = fit._get_default_sigma()
        if is_inverse:
            inversion = Inversion(fit, band, self.level, self.x_range)
            replicates = 1 if self.replicates is None else self.replicates
            bands = inversion.invert_rows(rows, noise, None if count_column else replicates)
            scale = inversion.scale
        else:
            order = fit._parse_order(self.derivative, "derivative")
            bands = predict_rows(curve._solution, rows, order, band, self.level, noise)
        return join_results(
            table, (pl.DataFrame(build_band_columns(arrays, scale)) for arrays in bands)
        )

    @property
    def _curve(self) -> Curve:
        return self.fit.trend if self.trend else self.fit

    def _check_trend_options(self) -> None:
        trend = self.messages.format_option("trend")
        for name in ("y", "covariates"):
            if getattr(self, name) is not None:
                option = self.messages.format_option(name)
                raise ValueError(f"{trend} predicts y from the variables alone; omit {option}")
        if self.band == "prediction":
            band = self.messages.format_option("band", "prediction")
            raise ValueError(f"a trend is not observed, so {trend} takes no {band}")

    @property
    def _has_constant_noise(self) -> bool:
        return self.at_sigma is not None or self.at_weight is not None

    def _select_column(self, table: Table) -> tuple[Any, bool]:
        """The column or columns of x, and whether it instead holds values of y to invert."""
        if self._curve._metadata.predictors:
            self._check_saved_inputs(table)
            return as_list(self.x) or None, False
        if self.x is not None:
            return self.x, False
        if self.y is not None:
            return self.y, True
        column_names = self.fit._metadata.column_names
        x, y = get_column_name(column_names.x), get_column_name(column_names.y)
        has_one_column = len(table.columns) == 1
        if has_one_column and not table.columns[0].is_named:
            return 1, False
        if y and not self.trend and table.has_column(y) and not (x and table.has_column(x)):
            self.messages.on_note(
                f"{table.name} has {y!r}, the fit's y, so each value is the x that gives it"
            )
            return y, True
        x_option, y_option = self._format_options("x", "y")
        if x:
            check_saved_column(table, x, x_option)
        elif not has_one_column:
            raise ValueError(
                "the fit's x was not a column chosen by name; "
                f"choose one with {x_option} or {y_option}"
            )
        return x or 1, False

    def _check_saved_inputs(self, table: Table) -> None:
        """Require the fitted column of each input for which no replacement is given."""
        for name, role, _, column_name in list_model_inputs(self._curve._metadata):
            option_name = "x" if role == "variable" else "covariates"
            if getattr(self, option_name) is not None:
                continue
            option = f"{self.messages.format_option(option_name)}, once for each in the fit's order"
            if (column := get_column_name(column_name)) is None:
                raise ValueError(
                    f"the fit's {name!r} was not a column chosen by name; use {option}"
                )
            check_saved_column(table, column, option)

    def _check_options(self, band: str, is_inverse: bool) -> None:
        if band != "prediction" and self._has_constant_noise:
            constants = " and ".join(self._format_options("at_sigma", "at_weight"))
            prediction = self.messages.format_option("band", "prediction")
            raise ValueError(f"{constants} describe a new observation; add {prediction}")
        if is_inverse and self.derivative:
            derivative = self.messages.format_option("derivative")
            raise ValueError(f"an inverse is of the curve itself, so it takes no {derivative}")
        for name in () if is_inverse else ("replicates", "x_range"):
            if getattr(self, name) is not None:
                option, inverse, y = self._format_options(name, "inverse", "y")
                raise ValueError(f"{option} goes with {inverse} or {y}, to find x from y")

    def _select_noise_columns(self, band: str) -> tuple[str | None, str | None]:
        """The column of sigmas and the column of weights, for a prediction band."""
        noise = self.fit._metadata.noise
        needs_column = band == "prediction" and not self._has_constant_noise
        if self.sigma or self.weights:
            if not needs_column:
                columns = " and ".join(self._format_options("sigma", "weights"))
                constants = " or ".join(self._format_options("at_sigma", "at_weight"))
                prediction = self.messages.format_option("band", "prediction")
                raise ValueError(
                    f"{columns} describe new observations; give them with {prediction}, "
                    f"and without {constants}"
                )
            return self.sigma, self.weights
        if needs_column and (column := get_column_name(self.fit._metadata.column_names.noise)):
            return (column, None) if noise.is_known else (None, column)
        if needs_column and noise.is_per_row:
            constant_name = "at_sigma" if noise.is_known else "at_weight"
            constant, column = self._format_options(constant_name, noise.option_name)
            raise ValueError(
                f"the fit had {noise}, so a prediction band needs the same for each row; "
                f"add {constant}, or name a column with {column}"
            )
        return None, None

    def _format_options(self, *names: str) -> list[str]:
        return [self.messages.format_option(name) for name in names]
