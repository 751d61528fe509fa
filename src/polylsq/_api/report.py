"""The results that need a fit's rows: `Diagnosis` for its residuals, and `Report` for display."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from numpy.typing import ArrayLike
lazy import polars as pl
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from polylsq._api.curve import shape_per_series
from polylsq._api.json_values import to_json_object
from polylsq._core.dataset import Array, Batch, Dataset
from polylsq._core.errors import DataError
from polylsq._core.messages import Messages, format_keyword
from polylsq._core.transformed_rows import transform_dataset
from polylsq._regression.inference import check_band
from polylsq._regression.residuals import iterate_fitted_and_residuals
lazy from polylsq._api.fit import Fit
lazy from polylsq._core.libraries import convert_frame
lazy from polylsq._output.formatting import Page
lazy from polylsq._output.plot.elements import Forecast
lazy from polylsq._output.plot.fit import plot_batch, plot_fit
lazy from polylsq._output.plot.multivariate import check_plot_options, plot_multivariate
lazy from polylsq._output.plot.options import PlotOptions
lazy from polylsq._output.report.diagnostics import (
    DiagnosisReport,
    add_findings,
    get_series_statistics,
    list_findings,
)
lazy from polylsq._output.report.fit import BatchReport, FitPage
lazy from polylsq._output.report.fit import Report as SingleReport
lazy from polylsq._output.report.gram_fit import GramBatchReport, GramReport
lazy from polylsq._output.report.pieces import create_piecewise_page
lazy from polylsq._output.tables import build_series_columns, join_columns
lazy from polylsq._regression.diagnostics.analysis import analyze_residuals, run_default_diagnostics
lazy from polylsq._regression.diagnostics.sharded import Analysis
lazy from polylsq._regression.transformed import evaluate_rows


def _define_statistic(name: str, doc: str, dtype: type = float) -> Any:
    def get_statistic(self: Diagnosis) -> Any:
        return shape_per_series(self._get_statistics()[name], self._residuals.dataset.batch, dtype)

    return property(get_statistic, doc=doc)


class Diagnosis:
    """The checks of a fit against its own rows. Print it for their findings.

    Per-row members have the shape and container of y, and are missing where the row was not
    used. The others have one number for each series, which is NaN if the test does not apply.
    """

    __module__ = "polylsq"
    __slots__ = ("_residuals", "_restore")

    def __init__(self, residuals: Analysis, restore: Callable[[Any], Any]) -> None:
        # `restore` wraps per-row results in the container that y came in.
        self._residuals, self._restore = residuals, restore

    @property
    def findings(self) -> list[str]:
        """A description of each problem that was detected, with a remedy."""
        return list_findings(self._residuals)

    @property
    def residuals(self) -> Any:
        """y minus the fitted value."""
        return self._shape_like_y("design.residuals", has_units=True)

    @property
    def leverage(self) -> Any:
        """The derivative of each fitted value with respect to its own y, from 0 to 1."""
        return self._shape_like_y("leverage")

    @property
    def studentized(self) -> Any:
        """The residual over its standard error, with the noise estimated from the other rows.

        A known sigma, or that of a robust fit, is used as it is.
        """
        return self._shape_like_y("studentized")

    @property
    def cooks_distance(self) -> Any:
        """The influence of each row on the fit; near 1 is large. NaN for a robust fit."""
        return self._shape_like_y("cooks_distance")

    @property
    def loo_residuals(self) -> Any:
        """y minus the value of a fit to the other rows. NaN for a robust fit."""
        return self._shape_like_y("loo_residuals", has_units=True)

    @property
    def outliers(self) -> Any:
        """Whether each row is an outlier. About 1 series in 100 has a false positive."""
        return self._shape_like_y("outliers")

    n_outliers = _define_statistic("n_outliers", "The number of outliers.", int)
    loo_mse = _define_statistic("loo_mse", "The mean weighted square of `loo_residuals`.")
    lack_of_fit_f = _define_statistic("lack_of_fit_f", "The F ratio of lack of fit to pure error.")
    lack_of_fit_p = _define_statistic("lack_of_fit_p", "The p-value of `lack_of_fit_f`.")
    bend_p = _define_statistic("bend_p", "The p-value of the term of the next degree.")
    autocorrelation = _define_statistic("autocorrelation", "Of the residuals at lag 1, in x order.")
    durbin_watson = _define_statistic("durbin_watson", "Below 2 with positive autocorrelation.")
    autocorrelation_p = _define_statistic("autocorrelation_p", "The p-value of `durbin_watson`.")
    heteroscedasticity_p = _define_statistic(
        "heteroscedasticity_p", "An upper bound on the p-value for a constant variance along x."
    )
    period = _define_statistic("period", "Of the strongest cycle; for times, in the fit's `unit`.")
    period_share = _define_statistic("period_share", "That cycle's fraction of the variance.")
    period_p = _define_statistic("period_p", "An upper bound on that cycle's p-value.")

    def table(self) -> Any:
        """One row per series, in the library that the data came in, or else in Polars."""
        metadata, batch = self._residuals.dataset.metadata, self._residuals.dataset.batch
        statistics = pl.DataFrame(self._get_statistics())
        return convert_frame(
            join_columns(build_series_columns(batch), statistics), metadata.library
        )

    def to_dict(self) -> dict[str, Any]:
        """The statistics of each series as JSON-compatible values, as in `Fit.to_dict`."""
        shape = self._residuals.dataset.batch.shape
        statistics = self._get_statistics().items()
        return to_json_object({name: values.reshape(shape) for name, values in statistics})

    def __repr__(self) -> str:
        return DiagnosisReport(self._residuals).format_text()

    def _repr_html_(self) -> str:
        return DiagnosisReport(self._residuals).format_html()

    def _get_statistics(self) -> dict[str, Array]:
        return get_series_statistics(self._residuals)

    def _shape_like_y(self, name: str, has_units: bool = False) -> Any:
        """Wrap a per-row member in y's container, with y's xarray units only if `has_units`."""
        result = self._restore(self._residuals.get_row_values(name))
        if not has_units:
            getattr(result, "attrs", {}).pop("units", None)
        return result


class Report:
    """The report of a fit whose residuals have been checked, as `polylsq fit` prints it.

    `Fit.report` and `FileSet.report` create one. Unlike a fit, it refers to the rows.
    """

    __module__ = "polylsq"

    def __init__(
        self,
        fit: Fit,
        rows: tuple[Dataset, Callable[[Any], Any]] | None,
        diagnose: bool | None,
        messages: Messages,
    ) -> None:
        self._fit, self._format_option = fit, messages.format_option
        self._is_detailed = bool(diagnose)
        self._dataset: Dataset | None = None
        self._residuals: Analysis | None = None
        if rows is None:
            return
        dataset, self._restore = rows
        model = fit._solution.model
        if diagnose:
            self._residuals = analyze_residuals(fit._solution, transform_dataset(dataset, model))
        elif diagnose is None:
            checked = transform_dataset(dataset, model)
            self._residuals = run_default_diagnostics(fit._solution, checked, messages.on_note)
        # The analysis holds the rows in memory, so reusing them saves a pass over a file.
        if self._residuals and not model.has_transforms:
            dataset = self._residuals.dataset
        self._dataset = dataset  # in the caller's units

    @property
    def warnings(self) -> list[str]:
        """The fit's own warnings, and the findings of the checks."""
        return self._page.list_all_warnings()

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The results of the checks, or None if the residuals were not checked."""
        return Diagnosis(self._residuals, self._restore) if self._residuals else None

    def to_dict(self) -> dict[str, Any]:
        """`Fit.to_dict`, with `warnings` and any `diagnosis`: what `polylsq fit --json` prints."""
        members = self._fit.to_dict() | to_json_object({"warnings": self.warnings})
        return members | ({"diagnosis": self.diagnosis.to_dict()} if self.diagnosis else {})

    def iter_residuals(self) -> Iterator[pl.DataFrame]:
        """Yield blocks with the columns `fitted` and `residual`, and one row per input row.

        With `diagnose=True` they also have `leverage`, `studentized`, `cooks_distance` and
        `outlier`. With several y columns, each result has a column for each, as in `residual_a`.
        """
        batch, residuals = self._fit._batch, self._residuals
        if self._get_dataset().shards:
            raise ValueError(
                "a table needs every series in each block, but Dask chunks separate them; "
                "use the lazy arrays of Fit.residuals and Fit.diagnose"
            )
        solution, dataset = self._fit._solution, self._get_dataset()
        blocks = iterate_fitted_and_residuals(solution.curves, dataset)
        if solution.model.has_transforms:
            evaluate = partial(evaluate_rows, solution.model, solution.curves, dataset)
            blocks = map(evaluate, dataset.blocks)
        frames = (
            _build_frame({"fitted": fitted, "residual": residual}, batch)
            for fitted, residual in blocks
        )
        if not (residuals and self._is_detailed):
            yield from frames
            return
        influence = ("leverage", "studentized", "cooks_distance", "outlier")
        per_block = map(residuals.get_row_blocks, (*influence[:-1], "outliers"))
        for frame, *columns in zip(frames, *per_block, strict=True):
            yield frame.hstack(_build_frame(dict(zip(influence, columns, strict=True)), batch))

    def plot(
        self,
        ax: Axes | None = None,
        *,
        at: Any = None,
        band: str = "confidence",
        level: float = 0.95,
        at_sigma: ArrayLike | None = None,
        at_weight: ArrayLike | None = None,
        x_scale: str | None = None,
        y_scale: str | None = None,
        residuals: str | None = None,
        color: Any = None,
        label: str | None = None,
        pyplot: bool = True,
    ) -> Figure:
        """As `Fit.plot`. With `pyplot=False`, the figure is created without a GUI backend."""
        solution, dataset = self._fit._solution, self._get_dataset()
        options = PlotOptions(x_scale, y_scale, residuals, color, label)
        options.validate()
        if ax is not None and self._fit._batch.shape:
            raise ValueError("a batch needs a figure of its own; for one series, use f[key].plot")
        if dataset.metadata.predictors:
            check_plot_options(
                solution, band, level, options, at=at, at_sigma=at_sigma, at_weight=at_weight
            )
            return plot_multivariate(solution, dataset, ax, pyplot, self._residuals, band, level)
        forecast = self._build_forecast(at, band, level, at_sigma, at_weight)
        if not self._fit._batch.shape:
            return plot_fit(solution, dataset, ax, pyplot, self._residuals, forecast, options)
        return plot_batch(solution, dataset, pyplot, self._residuals, forecast, options)

    def __repr__(self) -> str:
        return "\n\n".join(page.format_text() for page in self._build_pages())

    def _repr_html_(self) -> str:
        return "".join(page.format_html() for page in self._build_pages())

    @cached_property
    def _page(self) -> Page:
        return build_fit_page(self._fit, self._residuals, self._format_option)

    def _build_pages(self) -> list[Page]:
        if not (self._residuals and self._is_detailed):
            return [self._page]
        diagnosis_page = DiagnosisReport(self._residuals)
        diagnosis_page.findings = ()  # already on the first page
        return [self._page, diagnosis_page]

    def _get_dataset(self) -> Dataset:
        if self._dataset is None:
            raise ValueError("a saved file holds no rows; add a data file to the inputs")
        return self._dataset

    def _build_forecast(
        self, at: Any, band: str, level: float, sigma: Any, weight: Any
    ) -> Forecast:
        check_band(band, level, 0)
        solution, has_noise = self._fit._solution, sigma is not None or weight is not None
        if at is None:
            if has_noise:
                raise ValueError("at_sigma and at_weight describe the points in at; give at too")
            return Forecast.without_points(band, level)
        if band == "prediction" and self._fit._metadata.noise.is_per_row and not has_noise:
            option = "at_sigma" if solution.noise.is_known else "at_weight"
            raise DataError(f"the fit had {solution.noise}, so band='prediction' needs {option}")
        estimate = self._fit.predict(at, 0, band, level, sigma=sigma, weights=weight)
        return Forecast.from_estimates(estimate._estimates, solution)


def build_fit_page(
    fit: Fit,
    residuals: Analysis | None = None,
    format_option: Callable[..., str] = format_keyword,
) -> Page:
    """The main page of a report, led by the findings about the noise and any `residuals`."""
    solution, metadata, batch = fit._solution, fit._metadata, fit._batch
    page: FitPage
    if solution.model.pieces:
        page = create_piecewise_page(solution, metadata, batch)
    elif batch.shape:
        batch_type = GramBatchReport if solution.model.needs_gram else BatchReport
        page = batch_type(solution, metadata, batch)
    else:
        page = (GramReport if solution.model.needs_gram else SingleReport)(solution, metadata)
    page.format_option = format_option
    add_findings(page, solution, metadata, batch, residuals, format_option)
    return page


def _build_frame(columns: Mapping[str, Array], batch: Batch) -> pl.DataFrame:
    if batch.keys is not None or not batch.shape:
        return pl.DataFrame(columns)
    if len(batch.shape) > 1:
        raise ValueError(f"a table cannot hold a batch of shape {batch.shape}; use Fit.residuals")
    y_names = build_series_columns(batch).to_series()
    return pl.DataFrame(
        {
            f"{name}_{y_name}": values[:, index]
            for index, y_name in enumerate(y_names)
            for name, values in columns.items()
        }
    )
