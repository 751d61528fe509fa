"""Selects the method of `smooth` from its options, and applies it to rows in memory.

A run is the sorted rows of one group: see `Runs` in `_core/sequences.py`.
"""

from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from polylsq._core.dataset import Batch, Block, Metadata, Points
from polylsq._core.model import Model
from polylsq._core.sequences import (
    MAX_TRACKER_DEGREE,
    MAX_WINDOW_DEGREE,
    Length,
    Runs,
    Settings,
    States,
    Window,
)
from polylsq._core.validation import check_choice, parse_integer, parse_real
from polylsq._output.report.empty import create_empty_error, explain_empty_result
from polylsq._output.report.sequence import describe_smoothing
from polylsq._output.sequence import SequenceResult
from polylsq._regression.ordering import SortedRows, sort_rows
lazy from polylsq._api.point_rows import build_point_rows, find_extrapolated_points, unstack_points
lazy from polylsq._input.smooth_points import align_points
lazy from polylsq._smoothing.points import MergedRows, fit_sized_windows_at, fit_windows_at
lazy from polylsq._smoothing.selection import fit_automatic_windows
lazy from polylsq._smoothing.windows import fit_robust_windows, fit_windows
lazy from polylsq._tracking.robust import smooth_runs_robustly
lazy from polylsq._tracking.smoother import smooth_runs

KERNELS = ("uniform", "tricube", "epanechnikov")

type Method = Window | float | Literal["auto"]  # local regression, or the process noise


class MethodOptions(NamedTuple):
    """The unvalidated options that select a method. None means not given."""

    window: Any
    span: Any
    window_fraction: Any
    kernel: Any
    align: Any
    order_by: Any
    process_noise: Any


def parse_degree(degree: Any, has_extent: bool) -> int:
    """Other libraries take the window as the third argument, so a high degree may be one."""
    try:
        return parse_integer(degree, "degree", 0, MAX_WINDOW_DEGREE)
    except ValueError as error:
        if has_extent or degree < 0:
            raise
        raise ValueError(f"{error}; for a window of {degree} rows, give window={degree}") from None


def parse_method(options: MethodOptions, degree: int, has_sigma: bool) -> Method:
    """A window's `span` is returned unparsed, because its type depends on the x axis."""
    names = [name for name, value in options._asdict().items() if value is not None]
    if names in ([], ["process_noise"]):
        return _parse_process_noise(options.process_noise, degree, has_sigma)
    extents = [name for name in names if name in ("window", "span", "window_fraction")]
    if "process_noise" in names:
        raise ValueError(
            f"{names[0]} and process_noise are mutually exclusive: {names[0]} selects local "
            "regression, and process_noise the Kalman smoother; give only one"
        )
    if len(extents) > 1:
        raise ValueError(f"{' and '.join(extents)} are mutually exclusive; give only one")
    rows, span, fraction, kernel, align = options[:5]
    check_choice(kernel := "uniform" if kernel is None else kernel, "kernel", KERNELS)
    check_choice("center" if align is None else align, "align", ("center", "trailing"))
    if options.order_by is not None and kernel != "uniform":
        raise ValueError(f"order_by needs the uniform kernel, not kernel={kernel!r}; omit kernel")
    if fraction is not None:
        fraction = float(parse_real(fraction, "window_fraction"))
        if not 0 < fraction <= 1:
            raise ValueError(
                f"window_fraction must be above 0 and at most 1, not {fraction:g}; "
                "for a number of rows, give window"
            )
    return Window(_parse_window(rows, degree), span, align == "trailing", kernel, fraction)


def _parse_window(window: Any, degree: int) -> int | None:
    if window is None or (isinstance(window, str) and window == "auto"):
        return None
    if isinstance(window, str | timedelta | np.timedelta64):
        raise TypeError(
            f"window is a number of rows or 'auto'; for a width in x, give span={window!r}"
        )
    if isinstance(window, float) and 0 < window < 1:
        raise TypeError(
            f"window is a number of rows; for a fraction of them, give window_fraction={window!r}"
        )
    return parse_integer(window, f"window for degree {degree}", degree + 1)


def _parse_process_noise(value: Any, degree: int, has_sigma: bool) -> float | Literal["auto"]:
    if degree > MAX_TRACKER_DEGREE:
        raise ValueError(
            f"the Kalman smoother's degree must be from 0 to {MAX_TRACKER_DEGREE}, not {degree}; "
            f"for a higher degree, give window; for a window of {degree} rows, give window={degree}"
        )
    if value is None or (isinstance(value, str) and value == "auto"):
        return "auto"
    if isinstance(value, str):
        raise ValueError(f"process_noise must be a number or 'auto', not {value!r}")
    if (density := float(parse_real(value, "process_noise"))) < 0:
        raise ValueError(f"process_noise is a spectral density, so 0 or more, not {value!r}")
    if density and not has_sigma:
        raise ValueError("process_noise needs a known measurement noise; give sigma too")
    return density


class Smoother(NamedTuple):
    """The validated options of `smooth`, which apply to any rows in memory."""

    model: Model
    method: Method  # a span is in the units of x, and not yet in steps
    derivative: int
    loss: str
    level: float
    even_step: Length | None
    threads: int | None

    def sort_rows(self, block: Block, metadata: Metadata, batch: Batch) -> SortedRows:
        return sort_rows(block, metadata, batch, self.threads, even_step=self.even_step)

    def smooth_rows(
        self, rows: SortedRows, points: Points | None = None, index: Any = None
    ) -> SequenceResult:
        """Evaluate the smooth at each row or, if they are given, at `points`."""
        method, noise = self.method, rows.metadata.noise
        description = describe_smoothing(method, self.loss, rows.metadata.window_axis)
        chosen_names: tuple[str, ...] = ()
        if isinstance(method, Window):
            chosen_names = ("window",) * method.is_automatic
        elif method == "auto" or not noise.is_known:
            chosen_names = ("sigma",) * (not noise.is_known) + ("process_noise",)
        create_result = partial(
            SequenceResult,
            model=self.model,
            method=description,
            derivative=self.derivative,
            level=self.level,
            chosen_names=chosen_names,
        )
        if points is None:
            states = self._fit_runs(*self._convert_to_steps(rows))
            return create_result(rows, self._add_given_settings(states, rows.runs), index=index)
        x, at, step = align_points(rows.runs.x, rows.step, points)
        aligned = rows._replace(runs=rows.runs._replace(x=x), step=step)
        order = np.argsort(at, kind="stable")
        merged = MergedRows(aligned.runs, at[order])
        states = self._add_given_settings(self._fit_points(rows, aligned, merged), rows.runs)
        point_rows = build_point_rows(rows, points, order)
        is_outside = find_extrapolated_points(aligned, merged)
        value, stderr, dof, status, is_outside = (
            unstack_points(rows, array) for array in (*states[:4], is_outside)
        )
        states = states._replace(value=value, stderr=stderr, dof=dof, status=status)
        return create_result(
            point_rows, states, measured_rows=rows, is_point_extrapolated=is_outside
        )

    def check_any_value(self, result: SequenceResult) -> None:
        """Raise a DataError if there are rows, and no window has enough measurements."""
        rows = result.measured_rows or result.sorted_rows
        if not len(rows.y) or not np.isnan(result.states.value).all():
            return
        if result.has_points:  # the points may just be too far from the rows
            self.check_any_value(self.smooth_rows(rows))
        elif "ill-conditioned" not in (counts := result.count_statuses()):
            raise create_empty_error(counts, self.explain_empty_result(result))

    def explain_empty_result(self, result: SequenceResult) -> str:
        span = self.method.span if isinstance(self.method, Window) else None
        explanation = explain_empty_result(result, span)
        if (
            span
            and span < 1
            and isinstance(self.method, Window)
            and self.method.kernel != "uniform"
        ):
            explanation += (
                f"; span is a width in x, so for a fraction of the rows, as in R's loess, give "
                f"window_fraction={float(span):g}"
            )
        return explanation

    @property
    def _derivatives(self) -> range:
        return range(self.derivative, self.derivative + 1)

    def _convert_to_steps(self, rows: SortedRows) -> tuple[Runs, Method]:
        method = self.method
        if isinstance(method, Window):
            to_steps = rows.replace_x_with_order_by().to_steps
            method = method._replace(span=method.span and to_steps(method.span))
        return rows.runs._replace(unit=rows.to_steps(self.model.unit)), method

    def _fit_runs(self, runs: Runs, method: Method) -> States:
        degree, is_robust = self.model.degree, self.loss == "bisquare"
        derivatives = self._derivatives
        if not isinstance(method, Window):
            smooth_function = smooth_runs_robustly if is_robust else smooth_runs
            return smooth_function(runs, degree, method, derivatives, self.threads)
        if method.is_automatic:
            return fit_automatic_windows(runs, degree, method, derivatives, self.loss, self.threads)
        fit_function = fit_robust_windows if is_robust else fit_windows
        return fit_function(runs, degree, method, derivatives, self.threads)

    def _fit_points(self, rows: SortedRows, aligned: SortedRows, merged: MergedRows) -> States:
        """`aligned` is `rows` with x in the steps of the points."""
        runs, method = self._convert_to_steps(aligned)
        if not isinstance(method, Window):
            return merged.select_points(self._fit_runs(merged.insert_points(runs), method))
        arguments = runs, self.model.degree, method, self._derivatives, self.threads
        is_robust = self.loss == "bisquare"
        if not method.is_automatic:
            return fit_windows_at(*arguments, points=merged.points, is_robust=is_robust)
        at_rows = self._fit_runs(*self._convert_to_steps(rows))
        assert at_rows.settings is not None and at_rows.settings.window is not None
        states = fit_sized_windows_at(
            *arguments, points=merged.points, is_robust=is_robust, sizes=at_rows.settings.window
        )
        return states._replace(settings=at_rows.settings, is_rejected=at_rows.is_rejected)

    def _add_given_settings(self, states: States, runs: Runs) -> States:
        method, settings = self.method, states.settings or Settings()
        shape = len(runs.bounds) - 1, runs.y.shape[1]
        if isinstance(method, Window):
            window = np.full(shape, method.rows) if method.rows else settings.window
            settings = Settings(window)  # the noise is estimated in each window
        elif method != "auto":
            settings = settings._replace(process_noise=np.full(shape, method))
        if runs.noise.is_known:
            sigma = runs.noise.sigma
            settings = settings._replace(sigma=None if sigma is None else np.full(shape, sigma))
        return states._replace(settings=settings)
