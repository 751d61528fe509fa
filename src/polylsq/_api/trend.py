"""`Trend`: the polynomial part of a fit, with its uncertainty."""

from typing import Any

from polylsq._api.curve import FittedCurve
from polylsq._api.estimate import Estimate
from polylsq._core.dataset import Batch, Metadata
from polylsq._core.validation import check_choice
from polylsq._regression.solving import Solution
lazy from polylsq._output.formatting import Page
lazy from polylsq._output.report.gram_fit import TrendReport
lazy from polylsq._output.report.pieces import PiecewiseTrendReport
lazy from polylsq._regression.gram.trend import TrendSolution


class Trend(FittedCurve):
    """A fit without its seasonal terms and covariates, which still count in its uncertainty.

    It is the fit at 0 for each numeric covariate, and at the reference level of each category.
    """

    __module__ = "polylsq"
    __slots__ = ()

    def __init__(self, solution: Solution, metadata: Metadata, batch: Batch) -> None:
        variables = metadata.predictors[: len(solution.model.variables)]
        trend = TrendSolution(solution) if solution.terms.others else solution
        super().__init__(trend, metadata._replace(predictors=variables), batch, 0)

    def predict(
        self,
        at: Any,
        derivative: int | tuple[int, ...] = 0,
        band: str = "confidence",
        level: float = 0.95,
    ) -> Estimate:
        """As `Fit.predict`. A trend is not observed, so it has no prediction band."""
        check_choice(band, "band", ("confidence", "simultaneous"))
        return self._predict(self._convert_points(at), derivative, band, level, None)

    def __repr__(self) -> str:
        return self._build_page().format_text()

    def _repr_html_(self) -> str:
        return self._build_page().format_html()

    def _build_page(self) -> Page:
        page_type = PiecewiseTrendReport if self._solution.model.pieces else TrendReport
        return page_type(self._solution, self._metadata, self._batch)
