"""Fits each shard of a distributed dataset in memory, and joins the solutions.

A `Solution` is determined by its equations, refined SSR, noise model and second-pass counts. These
are concatenated and solved again, so that all series report their coefficients about one origin.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from polylsq._core.dataset import Batch, Dataset, Floats
from polylsq._core.model import Model
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._core.shards import Shards
from polylsq._regression.noise.auto_weights import AutoWeights
from polylsq._regression.noise.model import CLASSICAL, NoiseModel
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.residuals import fit_least_squares
from polylsq._regression.solving import Solution

type Estimator = Callable[..., tuple[Solution, Batch]]  # takes a dataset, `model` and `threads`


def fit_shards(dataset: Dataset, model: Model, estimator: Estimator) -> tuple[Solution, Batch]:
    """Run `estimator`, which may require its rows in memory, where each shard is stored."""
    shards = Shards(dataset, model.unmergeable_option)
    results = shards.map(partial(estimator, model=_resolve_origins(dataset, model), threads=None))
    # Groups are never split into shards, so the only shard has found all their keys.
    batch = dataset.batch if dataset.batch.keys is None else results[0][1]
    parts = [solution for solution, _ in results]
    return _join_solutions(parts, shards, model, batch), batch


def _resolve_origins(dataset: Dataset, model: Model) -> Model:
    """With chosen powers, the curve depends on each origin, which defaults to the earliest date."""
    has_default_origin = any(variable.origin is None for variable in model.list_variables())
    if not (has_default_origin and (model.powers or model.exponents) and dataset.shards):
        return model
    resolved = fit_least_squares(dataset, model.classical, None)[0].solver.model
    return model._replace(origin=resolved.origin, variables=resolved.variables)


def _join_solutions(
    parts: Sequence[Solution], shards: Shards, model: Model, batch: Batch
) -> Solution:
    first, order = parts[0], shards.batch_order
    equations = type(first.equations).concatenate([part.equations for part in parts]).subset(order)
    equations.batch = batch
    # A shard has fewer terms than the batch if it lacks a level of a covariate.
    terms = Solution(equations.subset(slice(1)), model.classical, first.noise).terms
    term_count = terms.parameter_count
    refined_ssr = EMPTY_ARRAY
    if any(len(part.refined_ssr) for part in parts):
        refined_ssr = shards.join([_resize_refined_ssr(part, term_count) for part in parts])
    noise_models = [_resize_noise_model(part.noise_model, term_count) for part in parts]
    counts = [part.second_pass_counts for part in parts if part.second_pass_counts is not None]
    observed = None
    if model.has_x_errors:
        observed = NormalEquations.concatenate([p.observed_equations for p in parts]).subset(order)
    return Solution(
        equations,
        model,
        first.noise,
        refined_ssr,
        noise_model=_concatenate_noise_models(noise_models).subset(order),
        second_pass_counts=shards.join(counts) if counts else None,
        observed_equations=observed,
        auto_weights=_join_auto_weights(parts, shards, term_count),
    )


def _join_auto_weights(
    parts: Sequence[Solution], shards: Shards, term_count: int
) -> AutoWeights | None:
    tables = [
        weights._replace(factors=_resize_factors(weights.factors, term_count))
        for part in parts
        if (weights := part.auto_weights)
    ]
    return AutoWeights(*map(shards.join, zip(*tables, strict=True))) if tables else None


def _resize_refined_ssr(part: Solution, term_count: int) -> Floats:
    """NaN marks an SSR that was not refined."""
    table = np.full((part.series_count, term_count), np.nan)
    if len(part.refined_ssr):
        table[:, : part.refined_ssr.shape[1]] = part.refined_ssr[:, :term_count]
    return table


def _resize_noise_model(noise_model: NoiseModel, term_count: int) -> NoiseModel:
    return noise_model._replace(
        matrices=_resize_factors(noise_model.matrices, term_count),
        sandwich=_resize_factors(noise_model.sandwich, term_count),
    )


def _resize_factors(factors: Floats, term_count: int) -> Floats:
    """Append zeros, as the terms that a series lacks are its last. Outliers keep the last rows."""
    if not len(factors) or (old_count := factors.shape[2]) == term_count:
        return factors
    outlier_rows, size = factors[:, old_count:], min(old_count, term_count)
    resized = np.zeros((len(factors), term_count + outlier_rows.shape[1], term_count))
    resized[:, :size, :size] = factors[:, :size, :size]
    resized[:, term_count:, :size] = outlier_rows[..., :size]
    return resized


def _concatenate_noise_models(parts: Sequence[NoiseModel]) -> NoiseModel:
    joined = CLASSICAL
    if analyzed := [part for part in parts if part.is_analyzed]:
        series, matrices, parameters = zip(*(part.get_rows() for part in analyzed), strict=True)
        *offsets, series_count = np.cumsum([0, *(len(part.indices) for part in analyzed)])
        listed_series = list(map(np.add, series, offsets, strict=True))
        rows = zip(listed_series, matrices, parameters, strict=True)
        joined = NoiseModel.from_parts(series_count, rows)
        joined = joined._replace(is_applied=analyzed[0].is_applied)
    sandwiches = [part.sandwich for part in parts if part.sandwich.ndim == 3]
    return joined._replace(sandwich=np.concatenate(sandwiches)) if sandwiches else joined
