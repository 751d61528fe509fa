"""Fits over data files and saved files together, and the locked update of a saved total.

A total is a saved fit or saved moments to which rows are added (see `merging.py`). A summary is a
`Fit` or `Moments`.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal

import numpy as np
lazy import polars as pl

from polylsq._api import functions, saving
from polylsq._api.fit import Fit
from polylsq._api.moments import ESTIMATOR_DEFAULTS, Moments, NoFitError
from polylsq._core.dataset import Dataset, TableSource
from polylsq._core.errors import DataError
from polylsq._core.filesystem import PathName, check_writable, lock_path, write_atomically
from polylsq._core.messages import Messages, format_keyword
from polylsq._core.model import Model, describe_unmergeable
from polylsq._core.model_building import apply_estimator
from polylsq._core.options import DataOptions, ReadKeywords, normalize_axis, parse_thread_count
from polylsq._core.validation import as_list
from polylsq._input.files import Table, expand_paths
from polylsq._input.frames import is_file
from polylsq._input.loading import build_dataset
from polylsq._input.netcdf import open_netcdf
from polylsq._output.serialization.container import is_saved_file
from polylsq._regression.estimation import create_fit_error
lazy from polylsq._api.back_calculation import BackCalculation
lazy from polylsq._api.deduplication import ProgressCallback, TableInputs
lazy from polylsq._api.estimate import Estimate
lazy from polylsq._api.merging import (
    SavedTotal,
    get_all_moments,
    is_even_step,
    parse_missing_values,
)
lazy from polylsq._api.netcdf_results import build_residual_dataset
lazy from polylsq._api.report import Report
lazy from polylsq._api.report_file import ReportContent, ReportWriter, build_limit_keywords
lazy from polylsq._api.row_prediction import RowPrediction
lazy from polylsq._api.unknowns import InverseKeywords, Unknowns, convert_estimate, read_unknowns
lazy from polylsq._input.digests import hash_files, hash_table
lazy from polylsq._input.files.block_cache import BlockCache
lazy from polylsq._output.serialization.container import check_overwrite
lazy from polylsq._output.tables import format_series_names

_COLUMN_OPTIONS = ("by", "epoch", "sigma", "sigma_x", "weights")


class FileSet:
    """Data files and saved files, read as the `fit` and `predict` commands read them.

    Args:
        paths: A path, a glob, a directory or a list of them. "-" is standard input.
        for_saving: Hash the data files, so that a saved result recognises their rows later.
        progress: As in `open_table`.
        on_note: Called with each note on what was skipped or assumed.
        format_option: Gives the text by which a message names an option, from its name and, if
            there is one, its value. The default is Python's keyword syntax.
        **read_keywords: `separator`, `decimal` and the others of `polylsq.fit`.

    Attributes:
        paths, saved_paths, table_paths: All the files, the saved files and the data files.
        table: The data files as one `Table`, once `fit` has opened them; otherwise None.
        netcdf: If the data files are NetCDF, an object to pass as `data`; otherwise None.
        caches_rows: Set it before `fit` if residuals or a plot will follow. The parsed columns of
            text files are then kept in a temporary file, so that they are parsed once.
    """

    __module__ = "polylsq.io"

    def __init__(
        self,
        paths: PathName | Sequence[PathName],
        *,
        for_saving: bool = False,
        progress: ProgressCallback | None = None,
        on_note: Callable[[str], None] = lambda _: None,
        format_option: Callable[..., str] = format_keyword,
        **read_keywords: Any,
    ) -> None:
        _reject_unknown_keywords(read_keywords, ReadKeywords.__annotations__.keys())
        self.paths = expand_paths(paths)
        if not self.paths:
            raise ValueError("paths is empty; give at least one file")
        self.saved_paths = [path for path in self.paths if _is_saved_file(path)]
        self.table_paths = [path for path in self.paths if path not in self.saved_paths]
        self._for_saving, self._progress = for_saving, progress
        self._messages = Messages(on_note, format_option)
        self._read_options = _drop_none(read_keywords)
        self.table: Table | None = None
        self.netcdf = open_netcdf(self.table_paths) if self.table_paths else None
        self.caches_rows = False
        self._row_options: dict[str, Any] = {}

    def fit(self, **options: Any) -> Fit:
        """Fit all the rows, with the keywords of `polylsq.fit`.

        An option that is absent or None is inherited from the saved files. Rows that those already
        hold are skipped if they start a log, and otherwise refused.

        Raises:
            NoFitError: No series can be fitted, but the rows can be merged with more. For data
                files alone, this needs `for_saving`; otherwise the error may be a plain DataError.
        """
        summary = self._summarize_files(options)
        return _solve_any_series(summary, options.get("errors"), bool(self.saved_paths))

    def report(self, fit: Fit, *, diagnose: bool | None = None) -> Report:
        """As `Fit.report`, for the result of `self.fit` and the rows of the data files.

        If there are saved files, the residuals are not checked, because those hold no rows.
        """
        if self.saved_paths and diagnose:
            option = self._messages.format_option("diagnose")
            raise ValueError(f"a saved file holds no rows, which {option} needs")
        rows = self._select_rows(fit, self.table) if self.table else None
        if self.netcdf:
            if diagnose:
                self.netcdf.set_chunking("series")
            rows = fit._select_rows(None, None, self.netcdf, None, None, None)
        return Report(fit, rows, False if self.saved_paths else diagnose, self._messages)

    def back_calculate(self, fit: Fit) -> BackCalculation:
        """As `Fit.back_calculate`, for the result of `self.fit` and the rows of the data files."""
        if self.netcdf:
            return BackCalculation(
                fit, fit._select_rows(None, None, self.netcdf, None, None, None)[0]
            )
        if not self.table:
            raise ValueError("back_calculate needs rows; add a data file, and call fit first")
        return BackCalculation(fit, self._select_rows(fit, self.table)[0])

    def read_unknowns(
        self, fit: Fit, paths: PathName | Sequence[PathName], **options: Any
    ) -> Unknowns:
        """The x of each reading in `paths`; in one of the data files, of each row without an x.

        `options` are `band`, `level`, `replicates`, `at_sigma` and `at_weight`, as in `predict`.
        """
        _reject_unknown_keywords(options, set(InverseKeywords._fields))
        keywords = InverseKeywords(**_drop_none(options))
        return read_unknowns(fit, paths, self.table, keywords, self._messages)

    def format_report(
        self,
        report: Report,
        *,
        unknowns: Unknowns | None = None,
        estimate: Estimate | None = None,
        level: float = 0.95,
        diagnose: bool | None = None,
        alpha: float = 0.05,
        beta: float = 0.05,
        k: float = 3,
        replicates: int = 1,
        plot_options: Mapping[str, Any] | None = None,
    ) -> str:
        """The HTML that `Fit.write_report` writes, for the result of `self.report`.

        An `estimate` is listed as unknowns if it is an inverse, and otherwise as predictions.
        """
        digests = hash_files(self.paths if self.netcdf else self.saved_paths)
        digests += hash_table(self.table) if self.table else []
        tables = [unknowns] if unknowns else []
        if estimate and "y0" in estimate._estimates.queries and len(report._fit.input_names) == 1:
            keywords = InverseKeywords(estimate.band, estimate.level, replicates)
            tables, estimate = [*tables, convert_estimate(report._fit, estimate, keywords)], None
        notes = self.table.notes if self.table else ()
        content = ReportContent(
            report, digests, level, build_limit_keywords(alpha, beta, k, replicates), tables,
            estimate, notes, False if self.saved_paths else diagnose, plot_options,
        )  # fmt: skip
        return ReportWriter(content).format_html()

    def build_residual_dataset(self, report: Report) -> Any:
        """For NetCDF files, an xarray Dataset with y, `fitted` and `residual`."""
        if not self.netcdf:
            raise ValueError("the files are not NetCDF; use Report.iter_residuals")
        return build_residual_dataset(report, self.netcdf)

    def predict(
        self, fit: Fit, *, missing_values: Any = None, **options: Any
    ) -> Iterator[pl.DataFrame]:
        """Yield blocks of the rows as written, with the columns of an `Estimate` table appended.

        Each row is predicted by its own group. Nothing is read or checked before the first block
        is requested.

        Args:
            missing_values: Codes in addition to those of the fit.
            x, y: The column of x, to predict y, or the column of readings, to find x. By default
                it is the fit's x or, if the files have only the fit's y, that column.
                For several variables, x is a list of columns in the order of the fit.
            covariates: The columns of the covariates, in the order of the fit; by default its own.
            by, sigma, weights: The columns of keys and of noise; by default those of the fit.
            at_sigma, at_weight: One `sigma` or weight for every row, in place of a column.
            derivative, band, level: As in `Fit.predict`.
            trend: Predict `Fit.trend`, which needs no covariates.
            replicates, x_range: As in `Fit.inverse`. `replicates` may name a column.
        """
        request = RowPrediction(fit, self._messages, missing_values, **_drop_none(options))
        missing_codes = request.selection.missing_cells
        table = TableInputs(self.paths, self._read_options, missing_codes, self._progress).table
        with self._forward_notes(table):
            yield from request.predict_rows(table)

    def _summarize_files(self, options: Mapping[str, Any]) -> Fit | Moments:
        options = _drop_none(options)
        fit_keywords = inspect.signature(functions.fit).parameters.keys()
        _reject_unknown_keywords(options, fit_keywords - {"data", "read_keywords"})
        second_pass_option = _get_second_pass_option(options)
        if self.netcdf:
            if self.saved_paths:
                raise ValueError(
                    f"the NetCDF file {self.netcdf.name} cannot be added to {self.saved_paths[0]}; "
                    "save its fit too and merge the saved files, or fit all the files again"
                )
            options |= self._read_options | {"data": self.netcdf}
            return _fit_or_sum_moments(options, self._for_saving and not second_pass_option)
        if not self.saved_paths:
            return self._summarize_tables(options, self._for_saving and not second_pass_option)
        if second_pass_option:
            raise ValueError(f"a saved file holds no rows, which {second_pass_option} needs")
        if self._read_options and not self.table_paths:
            raise ValueError("every input is a saved file, so the options for reading do not apply")
        total = SavedTotal(self.saved_paths, _drop_estimator(options), self._messages)
        if not self.table_paths:
            parse_thread_count(options.get("threads"))
            normalize_axis(options.get("axis"), (0,))
            return total.get_summary()
        inputs = total.open_tables(self.table_paths, self._read_options, self._progress)
        with self._forward_notes(inputs.table):
            merged = total.add_tables(inputs)
        self.table, self._row_options = inputs.table, total.options.resolve_for_files()
        return merged

    def _summarize_tables(self, options: dict[str, Any], allows_moments: bool) -> Fit | Moments:
        codes = parse_missing_values(options.get("missing_values")).missing_cells
        saved_digests = () if self._for_saving else None
        inputs = TableInputs(self.paths, self._read_options, codes, self._progress, saved_digests)
        self.table, self._row_options = inputs.table, options
        is_multi_pass = self.caches_rows or _get_second_pass_option(options)
        if is_multi_pass and all(dtype == pl.String for dtype in inputs.table.get_raw_dtypes()):
            inputs.table.block_cache = BlockCache()
        with self._forward_notes(inputs.table):
            summary = _fit_or_sum_moments(options | {"data": inputs.table}, allows_moments)
        file_options = inputs.merge_read_options(summary._metadata.file_options)
        metadata = summary._metadata._replace(file_options=file_options)
        file_digests = inputs.compute_file_digests(metadata.selection.x_range)
        digests = (*file_digests, *inputs.build_row_digests())
        if isinstance(summary, Moments):
            return summary._replace(metadata=metadata, digests=digests)
        return Fit(summary._solution, metadata, summary._batch, digests)

    def _select_rows(self, fit: Fit, table: Table) -> tuple[Dataset, Callable[[Any], Any]]:
        x, y = self._row_options.get("x"), self._row_options.get("y")
        if not (is_even_step(x) or isinstance(y, list | tuple)):
            return fit._select_rows(None, None, table, None, None, None)
        x = fit._metadata.column_names.x if x is None else x
        columns: dict[str, Any] = {name: self._row_options.get(name) for name in _COLUMN_OPTIONS}
        columns["covariates"] = [
            p for p in fit._metadata.predictors if p.role != "variable"
        ] or None
        codes = list(fit._metadata.selection.missing_values) or None
        blocks = build_dataset(x, y, DataOptions(table, missing_values=codes, **columns)).blocks
        return Dataset(blocks, fit._metadata, fit._batch), np.asarray

    @contextlib.contextmanager
    def _forward_notes(self, table: Table) -> Iterator[None]:
        """Pass the reader's notes to `on_note` on exit, after an error too: they may explain it."""
        try:
            yield
        finally:
            for note in table.notes:
                self._messages.on_note(note)


def update(
    path: PathName,
    x: Any = None,
    y: Any = None,
    degree: int | Literal["auto"] | None = None,
    *,
    data: Any = None,
    **options: Any,
) -> Fit | Moments:
    """Add rows to the total that is saved at `path`, or start one. Returns what it saved.

    The file is locked from before it is read until it is replaced, so concurrent updates lose no
    rows. It is unchanged after any error. The arguments are those of `fit`, and those not given
    are inherited from the total. If `data` names files, rows that the total already holds are
    skipped or refused; rows in memory are always added.

    Returns:
        The fit of all the rows or, while they are too few to give one, their moments.
    """
    if isinstance(data, Table):
        raise TypeError("data is an open Table; give its paths, so that no row is added twice")
    options = _drop_none(options | {"x": x, "y": y, "degree": degree})
    if second_pass_option := _get_second_pass_option(options):
        raise ValueError(describe_unmergeable(second_pass_option))
    check_writable(target := Path(path))
    with lock_path(target):
        check_overwrite(target, is_tracker=False)
        saved_paths = [str(target)] if target.exists() and target.stat().st_size else []
        result: Fit | Moments
        try:
            result = _fit_with_total(saved_paths, data, options)
        except NoFitError as error:
            result = error.moments
        # Whether errors="auto" can be merged depends on the degree, which may be inherited.
        if option := get_all_moments(result)._model.unmergeable_option:
            raise ValueError(describe_unmergeable(option))
        saving.check_replacement(result, target)
        with write_atomically(target) as temporary_path:
            saving.write_result(result, temporary_path)
    return result


def _fit_with_total(saved_paths: list[str], data: Any, options: dict[str, Any]) -> Fit:
    if is_file(data):
        read_options = {name: options.pop(name, None) for name in ReadKeywords.__annotations__}
        files = FileSet([*saved_paths, *as_list(data)], for_saving=True, **read_options)
        return files.fit(**options)
    options = _drop_none(options | {"data": data})
    summary: Fit | Moments
    if saved_paths:
        summary = SavedTotal(saved_paths, _drop_estimator(options), Messages()).add_rows()
    else:
        summary = _fit_or_sum_moments(options, allows_moments=True)
    return _solve_any_series(summary, options.get("errors"), bool(saved_paths))


def merge_saved_inputs(arguments: Mapping[str, Any]) -> Fit | Moments | None:
    """For the arguments of `fit` or `moments`: the total, or None if `data` has no saved file."""
    options = dict(arguments)
    data, read_options = options.pop("data"), options.pop("read_keywords")
    if isinstance(data, TableSource) or not any(map(_is_saved_file, paths := expand_paths(data))):
        return None
    # A default is indistinguishable from an argument, so the saved value overrides it.
    for name, default in (("degree", "auto"), ("missing", "drop")):
        if isinstance(options[name], str) and options[name] == default:
            del options[name]
    return FileSet(paths, **read_options)._summarize_files(options)


def solve_total(summary: Fit | Moments, errors: Any) -> Fit:
    if isinstance(summary, Fit) and errors in (None, summary._solution.model.errors):
        return summary
    return summary.moments().fit(errors=errors)


def _solve_any_series(summary: Fit | Moments, errors: Any, is_merged: bool) -> Fit:
    """Solve `summary`. Unlike `fit`, also raise if every series of a batch fails."""
    try:
        result = solve_total(summary, errors if is_merged else None)
        solution = result._solution
        if not solution.series_count:
            raise DataError("no row has a key, so there are no groups to fit; check by (--by)")
        if solution.status.all():
            (name,) = format_series_names(result._batch, np.arange(1))
            raise DataError(f"no group could be fitted; for {name}, {create_fit_error(solution)}")
    except DataError as error:
        total = get_all_moments(summary)
        if not np.any(total.n) or total._model.unmergeable_option:
            raise
        raise NoFitError(str(error), total) from None
    return result


def _reject_unknown_keywords(keywords: Mapping[str, Any], valid_names: Set[str]) -> None:
    if unknown := keywords.keys() - valid_names:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def _is_saved_file(path: str) -> bool:
    try:
        return is_saved_file(path)
    except OSError:
        return False  # the reader reports an unreadable file, as a DataError


def _fit_or_sum_moments(options: Mapping[str, Any], allows_moments: bool) -> Fit | Moments:
    """Fit the rows. With `allows_moments`, return their moments if they give no fit."""
    try:
        return functions.fit(**options)
    except DataError:
        if not allows_moments:
            raise
    return functions.moments(**_drop_estimator(options))  # an invalid row is refused again


def _get_second_pass_option(options: Mapping[str, Any]) -> str:
    """The option that prevents merging, if any. This also validates the estimator options."""
    if (knot_count := options.get("knot_count")) is not None:
        return f"knot_count={knot_count!r}"
    if options.get("sigma_x") is not None:
        return "sigma_x"
    estimator = {name: options.get(name, value) for name, value in ESTIMATOR_DEFAULTS.items()}
    return apply_estimator(Model(0, has_auto_degree=True), *estimator.values()).unmergeable_option


def _drop_estimator(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ESTIMATOR_DEFAULTS}


def _drop_none(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
