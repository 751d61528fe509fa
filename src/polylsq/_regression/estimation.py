"""Dispatches a model to its estimator, and builds the error for a series that was not fitted."""

from functools import partial

from polylsq._core.dataset import Batch, Dataset, Metadata
from polylsq._core.errors import DataError
from polylsq._core.model import MAX_UNCHECKED_DEGREE, SANDWICH_ERRORS, Model
from polylsq._core.threads import limit_threads, reject_thread_count
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.residuals import fit_least_squares
from polylsq._regression.solving import Solution
from polylsq._regression.weight_rules import attach_y_weights
lazy from polylsq._regression.auto_weighting import fit_auto_weights
lazy from polylsq._regression.covariance import apply_sandwich
lazy from polylsq._regression.gram.errors import describe_gram_failure
lazy from polylsq._regression.knots.fitting import fit_searched_knots
lazy from polylsq._regression.noise.auto_weights import MIN_DOF
lazy from polylsq._regression.noise.estimation import apply_noise_model
lazy from polylsq._regression.noise.inputs import apply_input_noise
lazy from polylsq._regression.odr import fit_orthogonally
lazy from polylsq._regression.piecewise.errors import describe_piece_failure
lazy from polylsq._regression.robust import fit_robustly
lazy from polylsq._regression.sharded_fit import Estimator, fit_shards


def fit_model(dataset: Dataset, model: Model, threads: int | None) -> tuple[Solution, Batch]:
    """Return the solution and its batch, whose group keys are known only after the fit."""
    dataset = attach_y_weights(dataset)
    estimator = _dispatch_auto_weights if model.has_auto_weights else _dispatch_estimator
    if threads is None:
        return estimator(dataset, model, None)
    with limit_threads(threads):  # for steps that take no `threads`, such as the residuals
        return estimator(dataset, model, threads)


def _dispatch_auto_weights(
    dataset: Dataset, model: Model, threads: int | None
) -> tuple[Solution, Batch]:
    estimator = partial(fit_auto_weights, estimator=_dispatch_estimator)
    return _fit_whole_series(dataset, model, threads, estimator)


def _fit_whole_series(
    dataset: Dataset, model: Model, threads: int | None, estimator: Estimator
) -> tuple[Solution, Batch]:
    """Run an estimator that needs all rows of a series, on each shard of a distributed dataset."""
    if dataset.uses_scheduler:
        reject_thread_count(threads)
    if dataset.is_distributed:
        return fit_shards(dataset, model, estimator)
    return estimator(dataset, model, threads)


def _dispatch_estimator(
    dataset: Dataset, model: Model, threads: int | None
) -> tuple[Solution, Batch]:
    if model.has_x_errors:
        return _fit_whole_series(dataset, model, threads, fit_orthogonally)
    if model.pieces and model.pieces.is_searched and model.pieces.table is None:
        estimator = partial(fit_searched_knots, estimator=_dispatch_estimator)
        return _fit_whole_series(dataset, model, threads, estimator)
    is_robust = model.loss != "squared"
    if model.monotonic and not is_robust:  # the second passes need the least-squares residuals
        solution, batch = _dispatch_estimator(dataset, model._replace(monotonic=None), threads)
        return solution.constrain(model.monotonic), batch
    if model.errors == "classical" and not (is_robust or model.has_auto_degree):
        return fit_least_squares(dataset, model, threads)
    if dataset.uses_scheduler:
        reject_thread_count(threads)
    # The other estimators can also merge summaries of split series, in more passes.
    if dataset.is_distributed and (dataset.has_whole_series or is_robust or model.errors == "hac"):
        return fit_shards(dataset, model, _dispatch_estimator)
    if is_robust:
        return fit_robustly(dataset, model, threads)
    if model.errors == "hac":
        dataset = dataset.materialize(model.unmergeable_option)
    solution, batch = fit_least_squares(dataset, model.classical, threads)
    dataset = dataset.with_batch(batch)
    apply_noise_model(solution, dataset, model)
    if model.errors == "auto" and dataset.metadata.predictors:
        apply_input_noise(solution, dataset)
    if model.errors in SANDWICH_ERRORS:
        apply_sandwich(solution, dataset, threads)
    return solution, batch


def check_fitted(solution: Solution) -> None:
    """Raise `DataError` if a single series was not fitted."""
    if solution.get_status():
        raise create_fit_error(solution)


def create_fit_error(
    solution: Solution, series: int = 0, metadata: Metadata | None = None
) -> DataError:
    model, equations, status = solution.model, solution.equations, solution.get_status(series)
    max_term_count = int(solution.max_term_counts[series])
    row_count, dropped = int(equations.row_counts[series]), int(equations.dropped_counts[series])
    subject = (
        f"powers {list(model.powers)} need" if model.powers else f"degree {model.degree} needs"
    )
    if model.powers:
        advice = "use fewer or other powers"
    elif model.through:
        subject = f"degree {model.degree} through the given points needs"
        lower_degree_text = f"degree {max_term_count - 1 + len(model.through)} or lower"
        advice = (
            f"use {lower_degree_text}"
            if max_term_count
            else "add rows at other x than those points"
        )
    else:
        advice = f"use degree {max_term_count - 1}" + (" or lower" if max_term_count > 1 else "")
    zero_weights = " or zero weights" if solution.noise.kind == "weights" else ""
    dropped_text = (
        f" after dropping {dropped:,} with missing values{zero_weights}" if dropped else ""
    )

    if status == FitStatus.BAD_VALUE:
        return DataError("a value is infinite, or a weight or sigma is out of range; remove it")
    if status == FitStatus.NOT_MONOTONIC:
        return DataError(_describe_monotonic_failure(model))
    if status == FitStatus.TOO_FEW_FOR_WEIGHTS:
        return DataError(
            f"weights='auto' needs {MIN_DOF} more points than the curve has parameters, and found "
            f"{row_count} points{dropped_text}; add replicates, give a lower degree, or give "
            "another rule such as '1/x^2'"
        )
    if status == FitStatus.NOT_CONVERGED:
        return DataError(
            "the fit with sigma_x did not converge: the rows do not determine a curve of this "
            "degree within their errors in x; check sigma_x, or use a lower degree"
        )
    if row_count == 0:
        return DataError(f"there are no rows to fit{dropped_text}; check the input and any x_range")
    describe_failure = describe_piece_failure if model.pieces else describe_gram_failure
    if model.needs_gram and (
        message := describe_failure(solution, series, metadata or Metadata(), dropped_text)
    ):
        return DataError(message)
    if status == FitStatus.TOO_FEW_TO_CHOOSE:
        return DataError(
            f"choosing a degree needs 5 points, found {row_count}{dropped_text}; "
            "give the degree, or sigma"
        )
    if status == FitStatus.UNCHECKED_DEGREE:
        return DataError(
            f"the moments suggest a degree above {MAX_UNCHECKED_DEGREE}, which autocorrelated or "
            "heteroscedastic noise also causes, and there are no residuals to test; give the "
            "degree, or fit the rows themselves"
        )
    if status == FitStatus.NOT_ROBUST:
        return DataError(_describe_robust_failure(solution, row_count, dropped_text))
    if status == FitStatus.ILL_CONDITIONED:
        return DataError(
            f"{subject} better-conditioned data: {describe_ill_conditioning(solution, series)}, "
            f"so fewer than 3 digits would be accurate; {advice}"
        )
    counts = equations.distinct_x_counts
    return DataError(
        f"{subject} {solution.terms.parameter_count} distinct x values, found {counts[series]}"
        f"{dropped_text}; {advice}"
    )


def _describe_monotonic_failure(model: Model) -> str:
    if len(model.through) > 1:
        return (
            f"monotonic={model.monotonic!r} finds no strictly {model.monotonic} curve of this "
            "degree through the points of through; check their order, or give a higher degree"
        )
    return (
        f"monotonic={model.monotonic!r} is ill-conditioned at degree {model.degree}: x is too "
        "clustered or too sparse; use a lower degree"
    )


def _describe_robust_failure(solution: Solution, row_count: int, dropped_text: str) -> str:
    model = solution.model
    if row_count < (
        required_count := 2 if model.has_auto_degree else 2 * solution.terms.parameter_count
    ):
        return (
            f"loss={model.loss!r} needs two points for each coefficient, so "
            f"{required_count}, and found {row_count}{dropped_text}; "
            "use a lower degree, or loss='squared'"
        )
    cause = "most rows are one point, repeated, and the others do not agree with it"
    if solution.noise.is_known:
        cause = f"too few rows are within sigma of one curve, or {cause}"
    return f"loss={model.loss!r} finds no fit: {cause}; use loss='squared'"


def describe_ill_conditioning(solution: Solution, series: int = 0) -> str:
    equations = solution.equations.subset([series])
    if solution.model.needs_gram:
        return "the terms are nearly collinear on these rows"
    if solution.model.powers:
        return "these powers are nearly collinear on these rows"
    if solution.model.through:
        return "too few x differ from those of through, or its points are far from the data"
    if equations.weight_bound[0] > 2 * equations.total_weight[0]:
        return "the weights are very unequal, or x is too clustered for this degree"
    return "x is too clustered or too sparse for this degree"
