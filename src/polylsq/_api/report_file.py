"""The HTML report of `Fit.write_report` and `polylsq fit --report`, section by section."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import polylsq
from polylsq._api.back_calculation import BackCalculation
from polylsq._api.detection_limits import (
    DetectionLimits,
    UndefinedLimitsError,
    describe_further_inputs,
)
from polylsq._api.estimate import Estimate
from polylsq._api.fit import Fit
from polylsq._api.report import Report
from polylsq._api.unknowns import InverseKeywords, Unknowns, convert_unknowns, read_unknowns
from polylsq._core.dataset import Array, Block, Dataset, GeneratedBlocks
from polylsq._core.errors import DataError
from polylsq._core.filesystem import PathName, write_atomically
from polylsq._core.messages import Messages, format_count
from polylsq._input.columns import materialize_iterator
from polylsq._input.digests import InputDigest, hash_dataset, hash_files, hash_table, shorten_paths
from polylsq._input.frames import is_file
from polylsq._input.netcdf import open_netcdf
from polylsq._input.tables import as_table
from polylsq._output.document import Document, check_report_path
from polylsq._output.estimates import EstimateReport
from polylsq._output.plot.inputs import is_surface
from polylsq._output.report.diagnostics import DiagnosisReport
from polylsq._output.report.fit import FitPage
from polylsq._output.report.messages import format_variables
from polylsq._output.report.options import list_options
from polylsq._output.report.standards import StandardsPage
from polylsq._output.tables import format_series_count, format_series_names
from polylsq._regression.diagnostics.analysis import MAX_DEFAULT_ROWS
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.grouping import iterate_series
from polylsq._regression.inference import check_band
from polylsq._regression.row_matching import describe_row_mismatch

MAX_SECTIONS = 50  # series with a section of their own
MAX_TABLE_ROWS = 1000  # of unknowns, predictions or inputs
MAX_STANDARDS = 200  # rows of one series


class ReportContent(NamedTuple):
    report: Report
    digests: Sequence[InputDigest]
    level: float
    limit_keywords: dict[str, Any]  # of `Fit.compute_detection_limits`
    unknowns: Sequence[Unknowns] = ()
    predictions: Estimate | None = None
    notes: Sequence[str] = ()  # on what the reader skipped or assumed
    diagnose: bool | None = None
    plot_options: Mapping[str, Any] | None = None  # of `Report.plot`


class ReportWriter:
    def __init__(self, content: ReportContent) -> None:
        check_band("confidence", content.level, 0)
        self._content, self._fit = content, content.report._fit
        extra_digests = (digest for table in content.unknowns for digest in table._digests)
        self._digests = list(dict.fromkeys([*content.digests, *extra_digests]))
        self._names = shorten_paths([item.name for item in self._digests if item.is_file])
        self._document = Document(f"Fit of {format_variables(self._fit._metadata)}", self._names)
        self._section_count = min(self._fit._solution.series_count, MAX_SECTIONS)

    def format_html(self) -> str:
        document, fit, report = self._document, self._fit, self._content.report
        document.add_paragraph(f"Written by polylsq {polylsq.__version__}.", "note")
        document.add_warnings(report.warnings)
        self._add_inputs()
        if fit._metadata.is_merged:
            document.add_paragraph(
                "The fit is a merged total. The plot and any standards show only the rows of the "
                "inputs above that hold rows."
            )
        document.add_heading("Model and options", 2)
        document.add_definitions(list_options(fit._solution, fit._metadata, fit._batch))
        if fit._batch.shape:
            self._add_batch()
        else:
            self._add_series(report, 0, 2)
        if predictions := self._content.predictions:
            is_short = predictions._estimates.arrays.value.size <= MAX_TABLE_ROWS
            page = EstimateReport(predictions._estimates, all_rows=is_short)
            document.add_heading("Predictions", 2)
            document.add_paragraph(page.format_title(), "caption")
            document.add_table(page.build_rows(), page.label_column_count, has_notes=True)
        return document.format_html()

    def _add_inputs(self) -> None:
        document, digests = self._document, self._digests
        document.add_heading("Inputs", 2)
        for is_file_list, caption in (
            (True, "The SHA-256 of each file, as sha256sum prints it:"),
            (False, "The SHA-256 of each column, as little-endian float64 or UTF-8 lines:"),
        ):
            if items := [item[:2] for item in digests if item.is_file == is_file_list]:
                document.add_paragraph(caption, "note caption")
                document.add_definitions(items[:MAX_TABLE_ROWS], is_code=True)
                self._add_omission(len(items), MAX_TABLE_ROWS, "input")
        unknown_notes = (note for table in self._content.unknowns for note in table._notes)
        for note in (*self._content.notes, *unknown_notes):
            document.add_paragraph(note, "note")

    def _add_omission(self, count: int, limit: int, noun: str, remedy: str = "") -> None:
        if count > limit:
            text = f"Only the first {limit:,} of {format_count(count, noun)} are shown{remedy}."
            self._document.add_paragraph(text, "note")

    def _add_batch(self) -> None:
        document, fit, report = self._document, self._fit, self._content.report
        solution, batch = fit._solution, fit._batch
        document.add_heading("Overview", 2)
        document.add_paragraph(report._page.format_title(), "caption")
        document.add_page(report._page)
        if solution.series_count > MAX_SECTIONS:
            size = format_series_count(batch, solution.series_count)
            document.add_paragraph(f"Only the first {MAX_SECTIONS} of {size} have a section.")
        names = format_series_names(batch, np.arange(self._section_count))
        for index, name in enumerate(names):
            document.add_heading(name, 2, starts_page=not solution.status[index])
            if solution.status[index]:
                document.add_warnings([f"no fit: {FitStatus(solution.status[index]).text}."])
                self._add_unknowns(partial(np.equal, index), "Unknowns", 3)
            else:
                self._add_series(self._select_report(index), index, 3)
        self._add_unknowns(
            lambda series: (series < 0) | (series >= MAX_SECTIONS), "Other unknowns", 2, True
        )

    def _select_report(self, index: int) -> Report:
        report = self._content.report
        dataset, fit = report._get_dataset(), self._fit._select_series(np.asarray(index), 0)

        def iterate_blocks() -> Iterator[Block]:
            return (block for _, block in iterate_series(dataset, self._fit._batch, [index]))

        rows = Dataset(GeneratedBlocks(iterate_blocks), dataset.metadata), np.asarray
        messages = Messages(format_option=report._format_option)
        return Report(fit, rows, self._content.diagnose, messages)

    def _add_series(self, report: Report, index: int, depth: int) -> None:
        document, fit, level = self._document, report._fit, self._content.level
        page = report._page
        assert isinstance(page, FitPage)
        if self._fit._batch.shape:
            document.add_warnings(report.warnings)
        document.add_heading("Equation and coefficients", depth)
        document.add_paragraph(page.format_title(), "caption")
        page.level = level
        try:
            document.add_page(page)
        finally:
            page.level = None  # the caller may print the same page
        # A group may have all its rows in a saved file.
        has_rows = any(len(block.y) for block in report._get_dataset().iterate_shard(0))
        if has_rows:
            self._add_plot(report)
        document.add_heading("Checks of the residuals", depth)
        if report._residuals:
            checks = DiagnosisReport(report._residuals)
            document.add_paragraph(checks.format_title(), "caption")
            document.add_page(checks)
        else:
            document.add_paragraph(f"Not made: {self._explain_missing_checks(fit)}.")
        limits = None
        if _is_calibration(fit):
            if has_rows:
                self._add_standards(report, depth)
            limits = self._add_limits(fit, depth)
        self._add_unknowns(partial(np.equal, index), "Unknowns", depth, limits=limits)

    def _add_plot(self, report: Report) -> None:
        has_bands = not is_surface(report._fit._solution)
        keywords: dict[str, Any] = {"level": self._content.level} if has_bands else {}
        figure = report.plot(pyplot=False, **keywords | dict(self._content.plot_options or {}))
        variables = format_variables(report._fit._metadata)
        self._document.add_figure(figure, f"The fit of {variables}, and its residuals")

    def _explain_missing_checks(self, fit: Fit) -> str:
        if fit._solution.model.is_fractional:
            return "the checks assume an integer degree"
        if fit._metadata.is_merged:
            return "the fit includes saved rows, which are not available"
        if self._content.diagnose is False:
            return "they were turned off"
        option = self._content.report._format_option("diagnose")
        return f"data that is this large, or distributed, is checked only with {option}"

    def _add_standards(self, report: Report, depth: int) -> None:
        document, fit, metadata = self._document, report._fit, report._fit._metadata
        document.add_heading("Back-calculated standards", depth)
        if fit.n + fit.n_dropped > MAX_DEFAULT_ROWS:
            document.add_paragraph(f"Omitted: the fit has over {MAX_DEFAULT_ROWS:,} rows.")
            return
        table = BackCalculation(fit, report._get_dataset()).to_polars().drop_nulls("x")
        page = StandardsPage(table.head(MAX_STANDARDS), metadata.x_name, metadata.y_name)
        document.add_table(page.build_rows(), 0, has_notes=True)
        self._add_omission(len(table), MAX_STANDARDS, "row")

    def _add_limits(self, fit: Fit, depth: int) -> DetectionLimits | None:
        document = self._document
        try:
            limits = fit.compute_detection_limits(**self._content.limit_keywords)
        except UndefinedLimitsError as error:
            document.add_paragraph(f"Detection limits are omitted: {error}.", "note")
            return None
        page = limits._build_page()
        document.add_heading("Detection limits", depth)
        document.add_warnings(page.list_all_warnings())
        document.add_paragraph(page.format_title(), "caption")
        document.add_page(page)
        return limits

    def _add_unknowns(
        self,
        mark_rows: Callable[[Array], Array],
        heading: str,
        depth: int,
        has_keys: bool = False,
        limits: DetectionLimits | None = None,
    ) -> None:
        """Add the unknowns whose series index `mark_rows` selects."""
        document = self._document
        selections = [(u, np.flatnonzero(mark_rows(u._series))) for u in self._content.unknowns]
        selections = [(unknowns, indices) for unknowns, indices in selections if len(indices)]
        if selections:
            document.add_heading(heading, depth)
        for unknowns, indices in selections:
            shown = indices[:MAX_TABLE_ROWS]
            rows = unknowns._format_rows(shown, has_keys, limits)
            document.add_paragraph(unknowns._format_title(), "caption")
            document.add_table(rows, len(rows[0]) - 5, has_notes=True)
            if omitted := unknowns._select_labels(has_keys)[1]:
                document.add_paragraph(f"Omitted columns: {', '.join(omitted)}.", "note")
            remedy = "; polylsq predict writes all of them"
            self._add_omission(len(indices), MAX_TABLE_ROWS, "unknown", remedy)


def _is_calibration(fit: Fit) -> bool:
    """Whether y determines a numeric x, so that the rows can be standards."""
    is_numeric = fit._metadata.x_axis.kind == "number"
    return is_numeric and not describe_further_inputs(fit) and fit._solution.get_degree() > 0


def build_limit_keywords(alpha: Any, beta: Any, k: Any, replicates: Any) -> dict[str, Any]:
    """If the unknowns differ in their replicates, the limits are those of one measurement."""
    is_constant = not (replicates is None or isinstance(replicates, str) or np.ndim(replicates))
    return {"alpha": alpha, "beta": beta, "k": k, "replicates": replicates if is_constant else 1}


def write_report(
    fit: Fit,
    path: PathName,
    rows: dict[str, Any],
    unknowns: Any,
    keywords: InverseKeywords,
    limit_options: tuple[Any, Any, Any],
    diagnose: bool | None,
    plot_options: Mapping[str, Any] | None,
    overwrite: bool,
) -> None:
    """`rows` has the arguments of `Fit.report` that give the rows."""
    check_report_path(path, overwrite)
    if unknowns is None and not keywords.at_sigma is keywords.at_weight is None:
        raise ValueError("at_sigma and at_weight describe the readings in unknowns; give it too")
    if unknowns is None and (isinstance(keywords.replicates, str) or np.ndim(keywords.replicates)):
        raise ValueError("replicates for each reading describes unknowns; give it too")
    rows = {name: materialize_iterator(value) for name, value in rows.items()}
    data, metadata, digests, notes = rows["data"], fit._metadata, [], []
    if netcdf := open_netcdf(data):
        digests = hash_files(netcdf.paths)
    elif is_file(data):  # opened once, so that the digests are of the bytes that every pass reads
        rows["data"] = as_table(data, metadata.selection.missing_cells, metadata.file_options)
        digests, notes = hash_table(rows["data"]), rows["data"].notes
    report = fit.report(**rows, diagnose=diagnose)
    _check_rows_were_fitted(report)
    tables = []
    if is_file(unknowns) and unknowns != []:
        tables = [read_unknowns(fit, unknowns, rows["data"], keywords, Messages())]
    elif unknowns is not None:
        tables = [convert_unknowns(fit, materialize_iterator(unknowns), data, keywords)]
    digests = digests or hash_dataset(report._get_dataset())
    for item in (*digests, *(digest for table in tables for digest in table._digests)):
        is_path = item.is_file and Path(item.name).exists() and Path(path).exists()
        if is_path and Path(path).samefile(item.name):
            raise ValueError(f"{path} is being read, so the report needs another name")
    content = ReportContent(
        report,
        digests,
        keywords.level,
        build_limit_keywords(*limit_options, keywords.replicates),
        tables,
        notes=notes,
        diagnose=diagnose,
        plot_options=plot_options,
    )
    text = ReportWriter(content).format_html()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def _check_rows_were_fitted(report: Report) -> None:
    """A report must not show the digests of other rows. The residual checks imply this one."""
    fit = report._fit
    if report._residuals or fit._metadata.is_merged:
        return
    if mismatch := describe_row_mismatch(fit._solution, report._get_dataset()):
        raise DataError(
            f"these are not the rows of the fit: {mismatch}; give the rows that were fitted"
        )
