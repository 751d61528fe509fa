"""`Fit`: the result of a least-squares fit, or of a batch of them.

`_digests` are hashes of the files whose rows were fitted: see `deduplication.py`.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import polars as pl
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from polylsq._api import indexing
from polylsq._api.curve import FittedCurve, shape_per_series
from polylsq._api.estimate import Estimate, OptionRequiredError
from polylsq._core.dataset import SINGLE_SERIES, Array, Batch, Dataset, Floats, Metadata
from polylsq._core.errors import DataError
from polylsq._core.messages import Messages
from polylsq._core.model import MAX_TERMS, describe_unmergeable
from polylsq._core.options import ALL_WEIGHT_RULES
from polylsq._core.transformed_rows import transform_dataset
from polylsq._input.alignment import check_batch_labels, check_same_labels
from polylsq._input.arrays import parse_noise
from polylsq._input.reloading import reload_dataset
from polylsq._regression import inference
from polylsq._regression.estimation import create_fit_error
from polylsq._regression.residuals import evaluate_dataset
from polylsq._regression.solving import Solution
lazy from polylsq._api.back_calculation import back_calculate
lazy from polylsq._api.detection_limits import DetectionLimits, compute_detection_limits
lazy from polylsq._api.inverse import compute_inverse
lazy from polylsq._api.json_values import to_json_object
lazy from polylsq._api.moments import Moments
lazy from polylsq._api.report import Diagnosis, Report, build_fit_page
lazy from polylsq._api.report_file import write_report
lazy from polylsq._api.saving import save
lazy from polylsq._api.trend import Trend
lazy from polylsq._api.unknowns import InverseKeywords
lazy from polylsq._core.libraries import convert_frame
lazy from polylsq._output.model_fields import get_model_fields, get_seasonality_fields
lazy from polylsq._output.pieces import build_knot_fields
lazy from polylsq._output.seasonality import build_seasonality_table
lazy from polylsq._output.tables import build_degrees_table, build_fit_dataset, build_fit_table
lazy from polylsq._regression.diagnostics.analysis import analyze_residuals
lazy from polylsq._regression.noise.merging import get_history

_JSON_MEMBERS = (
    *("degree", "coef", "stderr", "cov", "pvalues", "origin", "unit"),
    *("n", "n_dropped", "dof", "ssr", "sigma", "r2", "digits", "status", "noise_model"),
)


class Fit(FittedCurve):
    """A least-squares polynomial and its uncertainty, or a batch of them.

    It is immutable and holds no rows. Call it for the curve's values, and print it for the
    report. In a batch, `f[i]`, or `f[key]` for groups, is one fit. A statistic is a plain number
    for one fit, and an array with the axes of the batch first for a batch.
    """

    __module__ = "polylsq"
    __slots__ = ("_digests", "_key_indices")

    def __init__(
        self, solution: Solution, metadata: Metadata, batch: Batch, digests: tuple[str, ...] = ()
    ) -> None:
        if solution.has_flagged_series and not batch.shape and solution.status[0]:
            raise create_fit_error(solution, 0, metadata)
        self._solution, self._metadata, self._batch, self._order = solution, metadata, batch, 0
        self._digests = digests
        self._key_indices: dict[tuple[Any, ...], int] | None = None

    def __getitem__(self, key: Any) -> Fit:
        if (keys := self._batch.keys) is None:
            indices = indexing.resolve_index(self._batch, key)
        else:
            self._key_indices = self._key_indices or indexing.build_key_index(keys)
            indices = np.asarray(indexing.find_key(keys, self._key_indices, key))
        return self._select_series(indices, indexing.compute_row_axis(self._batch, key))

    def __len__(self) -> int:
        if not self._batch.shape:
            raise TypeError("this is one fit, not a batch, so it has no length")
        return self._batch.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """The keys of groups, as a dict gives; otherwise the fits along the first axis."""
        return map(self.__getitem__, range(len(self))) if self.keys is None else iter(self.keys)

    @property
    def pvalues(self) -> Floats:
        """The two-sided p-value of each coefficient being zero."""
        solution = self._solution
        return self._get_columns(
            inference.compute_p_values(solution, solution.coef, solution.stderr)
        )

    @property
    def trend(self) -> Trend:
        """The polynomial part alone, without seasonal terms or covariates, with its uncertainty."""
        return Trend(self._solution, self._metadata, self._batch)

    @property
    def seasonality(self) -> Any:
        """A table with a row for each harmonic, as `amplitude * sin(angle + phase)`.

        The phase is in radians, and the angle is 0 at x = 0. It is None without a `period`.
        """
        if not self._solution.model.periods:
            return None
        table = build_seasonality_table(self._solution, self._metadata, self._batch)
        return convert_frame(table, self._metadata.library)

    @property
    def fractions(self) -> Floats | None:
        """The fraction kept of each orthogonal term, as given or as `bound` implies; else None."""
        if not self._solution.model.is_fractional:
            return None
        fractions = np.where(self._solution.is_fitted[:, None], self._solution.shrinkage, np.nan)
        return fractions.reshape(*self._batch.shape, fractions.shape[1])

    @property
    def lags(self) -> Any:
        """The maximum lag of HAC errors, given or chosen, at most n - 1; otherwise None."""
        return self._get_second_pass_counts(self._solution.model.errors == "hac")

    @property
    def noise_model(self) -> Any:
        """What the errors allow for: "independent", "heteroscedastic" or "autocorrelated" noise."""
        return self._solution.noise_kinds.reshape(self._batch.shape)[()]

    @property
    def variance_function(self) -> dict[str, Any] | None:
        """s0, s1 and p of the variance s0² + s1²·|x|^p under weights="auto"; otherwise None."""
        parameters = self._solution.variance_parameters.items()
        return {name: values.reshape(self._batch.shape)[()] for name, values in parameters} or None

    @property
    def n_outliers(self) -> Any:
        """The number of rows over 4.685 sigma from a robust fit; None for least squares."""
        return self._get_second_pass_counts(self._solution.model.loss != "squared")

    @property
    def n(self) -> Any:
        """The number of rows used."""
        return shape_per_series(self._solution.row_counts, self._batch, int)

    @property
    def n_dropped(self) -> Any:
        """The number of rows dropped for a missing value or a zero weight."""
        return shape_per_series(self._solution.dropped_counts, self._batch, int)

    @property
    def n_missing_key(self) -> int:
        """The number of rows dropped for a missing group key."""
        return self._batch.missing_key_count

    @property
    def dof(self) -> Any:
        """Degrees of freedom: the rows used, less the coefficients fitted."""
        return shape_per_series(self._solution.dof, self._batch, int)

    @property
    def ssr(self) -> Any:
        """The weighted sum of squared residuals; chi-square, if `sigma` was given."""
        return shape_per_series(self._solution.ssr, self._batch)

    @property
    def sigma(self) -> Any:
        """The noise at weight 1: `sqrt(ssr / dof)`, or the one number given.

        For a robust fit it is the median absolute residual over 0.6745, and `ssr` follows from it.
        """
        return shape_per_series(self._solution.reported_sigma, self._batch)

    @property
    def r2(self) -> Any:
        """The weighted fraction of variance explained; uncentred if there is no constant term."""
        return shape_per_series(self._solution.r2, self._batch)

    @property
    def digits(self) -> Any:
        """The number of digits of the curve that are accurate after rounding, at most 15."""
        return shape_per_series(self._solution.digits, self._batch, int)

    @property
    def status(self) -> Any:
        """For each series, "ok" or the reason that it has no fit."""
        return self._solution.status_texts.reshape(self._batch.shape)[()]

    @property
    def warnings(self) -> list[str]:
        """The warnings at the top of the report. `report` and `diagnose` check the residuals."""
        return build_fit_page(self).list_all_warnings()

    def select(self, *texts: str) -> Fit:
        """The one series whose keys, labels or indices are written as `texts`, as in the report.

        A number or a date may be written in any way that has the same value. Without `texts`, a
        single fit returns itself.
        """
        if not self._batch.shape:
            if texts:
                raise ValueError("a key (--key) selects a group, but this is one fit; leave it out")
            return self
        index = indexing.find_key_texts(self._batch, texts, self._solution.series_count)
        return self._select_series(np.asarray(index), 0)

    def predict(
        self,
        at: Any,
        derivative: int | tuple[int, ...] = 0,
        band: str = "confidence",
        level: float = 0.95,
        *,
        sigma: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Estimate:
        """The curve or a derivative (per `unit`), with its standard error and an interval.

        A "confidence" band covers the true curve at each point, a "simultaneous" band covers it
        at all points at once, and a "prediction" band covers a new observation. If the fit had a
        `sigma` or `weights` per point, the prediction band needs the same for the new points.
        """
        points = self._convert_points(at)
        if sigma is not None or weights is not None:
            check_same_labels({"at": at, "sigma": sigma, "weights": weights})
        w = self._convert_band_noise(band, sigma, weights, points.values.shape)
        return self._predict(points, derivative, band, level, w)

    def inverse(
        self,
        y0: Any,
        band: str = "prediction",
        level: float = 0.95,
        replicates: Any = 1,
        *,
        x_range: Any = None,
        sigma: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Estimate:
        """The x at which the curve gives each reading `y0`, with an interval.

        A root within the fitted range of x is preferred. Failing that, the curve is followed
        outward to its next turning point, and the result is marked `extrapolated`. With several
        roots or none, a scalar reading raises DataError, and an array item gets NaN and a `status`.

        Args:
            band: "prediction" if y0 is measured, and "confidence" if it is an exact target.
            replicates: How many measurements each y0 is the mean of.
            x_range: Take only a root in `(low, high)`.
            sigma, weights: Those of one measurement, if the fit had them per point.
        """
        return compute_inverse(self, y0, band, level, replicates, x_range, sigma, weights)

    def back_calculate(
        self, x: Any = None, y: Any = None, *, data: Any = None, by: Any = None
    ) -> Any:
        """A table of each standard's `x`, `y`, `back_calculated` x, `relative_error` and `status`.

        The rows are given as for `residuals`. Each root is on the branch of the curve that contains
        the standard's own x. The relative error is `(back_calculated - x) / x`, and is missing for
        a blank.
        """
        return back_calculate(self, x, y, data, by)

    def compute_detection_limits(
        self, alpha: float = 0.05, beta: float = 0.05, k: float = 3, replicates: int = 1
    ) -> DetectionLimits:
        """The critical value, the detection limit and the quantification limit, in x.

        Args:
            alpha: The probability of a false positive for a blank.
            beta: The probability of a false negative at the detection limit.
            k: The quantification limit divided by the half-width of its 1 - `alpha` interval.
            replicates: How many measurements the reading of a sample is the mean of.

        Raises:
            UndefinedLimitsError: x = 0 is not a blank, or the fit gives it no positive variance.
        """
        return compute_detection_limits(self, alpha, beta, k, replicates)

    def fitted(
        self, x: Any = None, *, data: Any = None, by: Any = None, covariates: Any = None
    ) -> Any:
        """The curve at each row, from that row's own series or group, shaped as y was.

        Rows of a group that this fit does not hold get NaN.
        """
        x, _ = self._resolve_columns(x, 0, data)
        return self._evaluate_rows(x, None, data, by, covariates)

    def residuals(
        self,
        x: Any = None,
        y: Any = None,
        *,
        data: Any = None,
        by: Any = None,
        covariates: Any = None,
    ) -> Any:
        """y minus its fitted value, in the shape and container of y. Missing rows stay missing."""
        return self._evaluate_rows(*self._resolve_columns(x, y, data), data, by, covariates)

    def diagnose(
        self,
        x: Any = None,
        y: Any = None,
        *,
        data: Any = None,
        by: Any = None,
        covariates: Any = None,
        sigma: Any = None,
        sigma_x: Any = None,
        weights: Any = None,
    ) -> Diagnosis:
        """Check the fit against the rows that it was made from, which are held in memory.

        A Dask array is checked one chunk at a time, and its per-row results are lazy.
        If the fit had a `sigma`, `sigma_x` or `weights` per point, give it again.
        """
        dataset, wrap_result = self._select_rows(
            x, y, data, by, sigma, weights, covariates, sigma_x
        )
        dataset = transform_dataset(dataset, self._solution.model)
        return Diagnosis(analyze_residuals(self._solution, dataset), wrap_result)

    def report(
        self,
        x: Any = None,
        y: Any = None,
        *,
        data: Any = None,
        by: Any = None,
        covariates: Any = None,
        sigma: Any = None,
        sigma_x: Any = None,
        weights: Any = None,
        diagnose: bool | None = None,
    ) -> Report:
        """The report with checks of the residuals, as `polylsq fit` prints it.

        The rows are given as for `diagnose`. By default up to a million rows are checked, and only
        warnings are shown. `diagnose=True` shows every check, for any number of rows, and
        `diagnose=False` makes none.
        """
        return Report(
            self,
            self._select_rows(x, y, data, by, sigma, weights, covariates, sigma_x),
            diagnose,
            Messages(),
        )

    def write_report(
        self,
        path: str | os.PathLike[str],
        x: Any = None,
        y: Any = None,
        *,
        data: Any = None,
        by: Any = None,
        covariates: Any = None,
        sigma: Any = None,
        sigma_x: Any = None,
        weights: Any = None,
        unknowns: Any = None,
        replicates: Any = 1,
        at_sigma: Any = None,
        at_weight: Any = None,
        level: float = 0.95,
        alpha: float = 0.05,
        beta: float = 0.05,
        k: float = 3,
        diagnose: bool | None = None,
        plot_options: dict[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write one self-contained HTML file, atomically. The rows are given as for `report`.

        Args:
            unknowns: Readings to find the x of: numbers, a dict of them by sample name, or a frame
                or a file with the fit's y column. If it is `data`, its rows without an x.
            replicates: As in `inverse`, or a column of `unknowns`. One number also applies to the
                detection limits.
            at_sigma, at_weight: The `sigma` or `weights` of the unknowns; by default their column.
            level: Of every interval and band.
            alpha, beta, k: As in `compute_detection_limits`.
            plot_options: Keywords of `plot`, such as `{"x_scale": "log"}`.
            overwrite: Replace a file at `path` that is not an earlier report.
        """
        rows = {"x": x, "y": y, "data": data, "by": by, "covariates": covariates}
        rows |= {"sigma": sigma, "sigma_x": sigma_x, "weights": weights}
        keywords = InverseKeywords("prediction", level, replicates, at_sigma, at_weight)
        write_report(
            self,
            path,
            rows,
            unknowns,
            keywords,
            (alpha, beta, k),
            diagnose,
            plot_options,
            overwrite,
        )

    def moments(self) -> Moments:
        """The moments of this fit, with its options, to add to those of other rows."""
        if option := self._solution.model.unmergeable_option:
            raise ValueError(describe_unmergeable(option))
        return self._get_all_moments()._truncate(self._solution.model)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a file for `load`, atomically. Its usual suffix is .polylsq.

        Raises:
            ValueError: `overwrite` is false, and `path` is a file that is not
                a saved fit or saved moments, or is a merged total with other inputs.
        """
        save(self, path, overwrite)

    def table(self) -> Any:
        """One row per series and piece, in the library that the data came in, or else in Polars."""
        return convert_frame(self.to_polars(), self._metadata.library)

    def to_polars(self) -> pl.DataFrame:
        """`table`, always as a Polars frame."""
        return build_fit_table(self._solution, self._metadata, self._batch)

    def to_dict(self) -> dict[str, Any]:
        """The members as JSON-compatible values at full precision, with None for NaN and infinity.

        With groups, a member that differs between them is a list in the order of `keys`.
        """
        model, metadata = self._solution.model, self._metadata
        names = _JSON_MEMBERS if self._batch.keys is None else ("n_missing_key", *_JSON_MEMBERS)
        has_cov = not model.pieces or self._solution.terms.parameter_count <= MAX_TERMS
        members = {
            name: getattr(self, name) if has_cov or name != "cov" else None for name in names
        }
        members |= {"x": metadata.x_name, "y": metadata.y_name}
        if model.is_fractional:
            members |= {"fractions": self.fractions, "bound": model.bound}
        if model.loss != "squared":
            members |= {"loss": model.loss, "n_outliers": self.n_outliers}
        if model.has_auto_weights:
            members["variance_function"] = self.variance_function
        if model.errors != "classical":
            members |= {"errors": model.errors, "lags": self.lags}
        members |= get_model_fields(self._solution, metadata)
        if model.needs_gram:
            members["terms"] = self.terms
        if model.pieces:
            members |= build_knot_fields(self._solution, metadata.x_axis, self._batch.shape)
        if model.monotonic:
            is_active = self._solution.is_constraint_active
            members["monotonic_active"] = is_active.reshape(self._batch.shape)
        if model.periods:
            labels, statistics = get_seasonality_fields(self._solution, metadata)
            members["seasonality"] = labels | {
                name: values.reshape(*self._batch.shape, values.shape[1])
                for name, values in statistics.items()
            }
        return to_json_object(members, self._batch)

    def to_xarray(self) -> Any:
        """A Dataset with the batch's dimensions and coordinates, and one of powers or terms."""
        return build_fit_dataset(self._solution, self._metadata, self._batch)

    def degrees(self) -> Any:
        """A table of SSR, AIC, BIC and the F test, for each degree up to this one."""
        model = self._solution.model
        if model.pieces:
            raise ValueError(
                "degrees compares nested polynomials, and pieces of different degrees are not "
                f"nested; fit without {'knot_count' if model.pieces.is_searched else 'knots'}"
            )
        if option := model.unmergeable_option or (
            model.monotonic and f"monotonic={model.monotonic!r}"
        ):
            raise ValueError(
                f"these criteria and F tests assume plain least squares; fit without {option}"
            )
        return convert_frame(
            build_degrees_table(self._solution, self._batch), self._metadata.library
        )

    def plot(
        self,
        x: Any = None,
        y: Any = None,
        ax: Axes | None = None,
        *,
        data: Any = None,
        by: Any = None,
        covariates: Any = None,
        sigma: Any = None,
        sigma_x: Any = None,
        weights: Any = None,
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
    ) -> Figure:
        """Draw the rows, the curve, both bands and the residuals, and return the figure.

        A batch is drawn as small multiples. If the fit had a `sigma` or `weights` per point,
        give it again for the prediction band. Up to a million rows, outliers are circled.

        A seasonal fit also shows its trend. A surface in two variables is drawn as contours beside
        a map of its residuals, and any other fit with several inputs as partial residuals for each.
        These two take no `at` and none of the last five options, and a surface takes no `band` or
        `level`.

        Args:
            ax: The axes to draw in. Fits that share one also share a legend and a residual panel.
            at: Points to forecast. The plot extends to them, and marks each with its interval.
            band, level: That interval, as in `predict`. `level` applies to every band.
            at_sigma, at_weight: The `sigma` or `weights` of new observations at `at`.
            x_scale, y_scale: "linear" or "log", which is the default under a log transform.
                A row that a log axis cannot show is marked on its edge.
            residuals: "raw", "relative", "weighted" (the default for a weighted fit), or "none".
            color, label: This fit's Matplotlib colour, and its entry in the legend, as plain text.
        """
        report = self.report(
            x, y, data=data, by=by, covariates=covariates, sigma=sigma, sigma_x=sigma_x,
            weights=weights,
        )  # fmt: skip
        return report.plot(
            ax, at=at, band=band, level=level, at_sigma=at_sigma, at_weight=at_weight,
            x_scale=x_scale, y_scale=y_scale, residuals=residuals, color=color, label=label,
        )  # fmt: skip

    def __repr__(self) -> str:
        return build_fit_page(self).format_text()

    def _repr_html_(self) -> str:
        return build_fit_page(self).format_html()

    def _get_all_moments(self) -> Moments:
        """The moments as they were summed, possibly to a higher degree than was fitted."""
        equations = self._solution.equations.with_records(
            self._solution.equations.records, self._batch
        )
        history = get_history(self._solution)
        return Moments(equations, self._solution.model, self._metadata, self._digests, history)

    def _get_second_pass_counts(self, is_applicable: bool) -> Any:
        """Each series' HAC lag or outlier count, whichever the model has."""
        counts = self._solution.second_pass_counts
        if not is_applicable or counts is None:
            return None
        return shape_per_series(counts, self._batch, int)

    def _select_series(self, indices: Array, row_axis: int) -> Fit:
        """The series at these flat indices, as a batch with the shape of `indices`."""
        metadata, names = self._metadata, self._metadata.column_names
        if isinstance(names.y, list):
            y_names = np.array(names.y)[indices].tolist() if self._batch.axis == 0 else None
            metadata = metadata._replace(column_names=names._replace(y=y_names))
        if self._batch.keys is not None:
            metadata = metadata._replace(group_keys=self._batch.keys[indices.reshape(-1)])
        batch = Batch(indices.shape, min(row_axis, indices.ndim)) if indices.ndim else SINGLE_SERIES
        return Fit(self._solution.subset(indices.reshape(-1)), metadata, batch)

    def _select_rows(
        self, x: Any, y: Any, data: Any, by: Any, sigma: Any, weights: Any, covariates: Any = None,
        sigma_x: Any = None,
    ) -> tuple[Dataset, Callable[[Floats], Any]]:  # fmt: skip
        """The rows, and a function that wraps per-row results in y's container."""
        metadata, noise = self._metadata, {"sigma": sigma, "weights": weights}
        # With `data`, a column of sigmas or weights defaults to the one that was fitted.
        if data is not None and sigma is weights is None and metadata.noise.is_per_row:
            noise[metadata.noise.option_name] = metadata.column_names.noise
        if data is not None and sigma_x is None and metadata.sigma_x:
            sigma_x = metadata.sigma_x.column_name
        noise["sigma_x"] = sigma_x
        x, y = self._resolve_columns(x, y, data)
        return reload_dataset(metadata, self._batch, x, y, data, by, **noise, covariates=covariates)

    def _resolve_columns(self, x: Any, y: Any, data: Any) -> tuple[Any, Any]:
        """With `data`, the columns default to the ones that were fitted."""
        if data is None and (x is None or y is None):
            raise TypeError("a fit holds no rows, so give x and y again, or data")
        names = self._metadata.column_names
        x, y = names.x if x is None else x, names.y if y is None else y
        if x is None or y is None:  # a column of the same name may hold other values
            role = "x" if x is None else "y"
            raise TypeError(
                f"the fit's {role} was not a column chosen by name, so give {role} again"
            )
        return x, y

    def _evaluate_rows(self, x: Any, y: Any, data: Any, by: Any, covariates: Any) -> Any:
        """The residuals or, if `y` is None, the fitted values."""
        dataset, wrap_result = reload_dataset(
            self._metadata, self._batch, x, y, data, by, covariates=covariates
        )
        return wrap_result(evaluate_dataset(self._solution, dataset, y is not None))

    def _convert_band_noise(
        self, band: str, sigma: Any, weights: Any, shape: tuple[int, ...]
    ) -> Array | None:
        noise, w = self._solution.noise, self._convert_noise(sigma, weights, shape)
        if band == "prediction" and w is None:
            w = self._get_default_sigma()
        if band == "prediction" and noise.is_per_row and w is None:
            raise OptionRequiredError(
                f"the fit had {noise}, so a prediction band needs {noise.option_name} for its own "
                "points too",
                f"give {noise.option_name}, as one number or one per point",
                noise.option_name,
            )
        if band != "prediction" and w is not None:
            raise ValueError(
                f"{noise.option_name} describes new observations; use band='prediction'"
            )
        return w

    def _get_default_sigma(self) -> Array | None:
        """The one `sigma` that was given, if a transform of y must convert it at each new point."""
        sigma = self._metadata.noise.sigma
        return np.asarray(sigma) if sigma and self._solution.model.y_transform else None

    def _convert_noise(self, sigma: Any, weights: Any, shape: tuple[int, ...]) -> Array | None:
        """The sigma or weight of new points, which must be of the kind that the fit had."""
        noise, (new_noise, w) = self._metadata.noise, parse_noise(sigma, weights)
        if new_noise.kind == "equal" or (new_noise == noise and w is None):
            return None
        if (
            not noise.is_per_row
            or new_noise.option_name != noise.option_name
            or new_noise.kind in ALL_WEIGHT_RULES
        ):
            raise ValueError(f"the fit had {noise}, so these points cannot have {new_noise}")
        w = np.asarray(new_noise.sigma) if w is None else w[:] if w.ndim else w
        if w.ndim and w.shape not in (shape, self._batch.shape + shape):
            raise DataError(f"{noise.option_name} has shape {w.shape}, but the points have {shape}")
        if w.ndim > len(shape):
            check_batch_labels(noise.option_name, weights if sigma is None else sigma, self._batch)
        return w if w.ndim <= len(shape) else w.reshape(-1, *shape)
