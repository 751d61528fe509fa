"""Searches each series for its knots, and then fits the model with those knots."""

import numpy as np

from polylsq._core.dataset import Batch, Dataset, Floats
from polylsq._core.model import Model
from polylsq._core.pieces import KNOT_WIDTH, KnotTable
from polylsq._regression.chebyshev import split_double_double
from polylsq._regression.knots.rows import build_baseline_model, iterate_series_rows, merge_blocks
from polylsq._regression.knots.search import MAX_SEARCHED_KNOTS
from polylsq._regression.knots.selection import Selection, select_knots
from polylsq._regression.piecewise.equations import ABSENT_KNOT
from polylsq._regression.residuals import fit_least_squares
from polylsq._regression.sharded_fit import Estimator
from polylsq._regression.solving import Solution
lazy from polylsq._regression.knots.outliers import select_knots_robustly


def fit_searched_knots(
    dataset: Dataset, model: Model, threads: int | None, estimator: Estimator
) -> tuple[Solution, Batch]:
    """Run `estimator` with a table of the knots found. `dataset` must not be distributed."""
    assert model.pieces
    if (knot_count := model.pieces.required_count) > MAX_SEARCHED_KNOTS:
        raise ValueError(
            f"knot_count must be at most {MAX_SEARCHED_KNOTS}, not {knot_count}; "
            "for more, give their positions as knots"
        )
    dataset = dataset.materialize(model.unmergeable_option)
    pieces = model.pieces._replace(table=_search_dataset(dataset, model, threads))
    solution, batch = estimator(dataset, model._replace(pieces=pieces), threads)
    solution.model = solution.model._replace(pieces=model.pieces)
    return solution, batch


def _search_dataset(dataset: Dataset, model: Model, threads: int | None) -> KnotTable:
    pieces, is_time = model.pieces, dataset.metadata.x_axis.kind != "number"
    assert pieces
    baseline, batch = fit_least_squares(dataset, build_baseline_model(model), threads)
    dataset = merge_blocks(dataset.with_batch(batch))
    (block,) = dataset.blocks
    select = select_knots if model.loss == "squared" else select_knots_robustly
    found = {
        series: _describe_knots(selection, model, block.tick, is_time)
        for series, rows in iterate_series_rows(dataset, baseline)
        if (selection := select(rows, model.degree, pieces))
    }
    # The solver fails a series that has fewer knots than a given count.
    knot_count = max([pieces.required_count, *map(len, found.values())])
    fields = np.full((baseline.series_count, knot_count, KNOT_WIDTH), ABSENT_KNOT)
    for series, knots in found.items():
        fields[series, : len(knots)] = knots
    return KnotTable(fields, batch.keys)


def _describe_knots(selection: Selection, model: Model, tick: float, is_time: bool) -> Floats:
    """The fields of each knot in a `KnotTable`."""
    assert model.pieces
    rows, knots = selection.rows, selection.candidate.knots
    lows, highs = selection.compute_intervals(model, model.pieces).T
    if model.pieces.continuity < 0:  # the data cannot locate a jump between two rows
        lows = rows.x[(np.searchsorted(rows.x, lows) - 1).clip(0)]
    positions = [split_double_double(rows.restore_position(knot, tick, is_time)) for knot in knots]
    return np.column_stack([np.reshape(positions, (-1, 2)), lows - knots, highs - knots])
