"""The entry point of noise analysis: a term count, noise model and covariance for each series.

The input is the residuals of the least-squares fit. They are reduced to `cells`, a model
is chosen by an information criterion (`selection`), and the covariance of the projections on the
orthonormal terms is estimated under that model. It is returned as an upper triangular mixing matrix
M, with covariance sigma²·M'M. `layout` defines cells, requests, positions and the parameters.
"""

from math import inf, nan, sqrt

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, VectorPointer
from polylsq._kernels.regression.arrays import copy, fill
from polylsq._kernels.regression.noise import design, layout, search, selection
from polylsq._kernels.regression.noise.cells import merge_tied_rows, sort_indices
from polylsq._kernels.regression.noise.covariance import estimate_covariance
from polylsq._kernels.regression.noise.kalman import (
    KalmanWorkspace,
    create_workspace,
    get_workspace_size,
)
from polylsq._kernels.regression.noise.screening import is_clearly_independent
from polylsq._kernels.regression.noise.selection import SearchContext, SelectionOptions
from polylsq._kernels.regression.noise.series import (
    Series,
    SeriesSource,
    build_series,
    compute_ssr,
    count_between_dof,
    get_storage_size,
)
from polylsq._kernels.regression.noise.variance import has_variance_function


def analyze_series(
    rows: ArrayView, bounds: ArrayView, bins: ArrayView, requests: ArrayView, bases: ArrayView,
    out: ArrayView, indices: ArrayView, term_count: int, mode: int, is_automatic: int,
    allows_variance_function: int, allows_correlation: int, has_terms: int,
) -> int:  # fmt: skip
    """Analyse each series of `requests`, from its `bins` if any, or its `rows` within `bounds`.

    `bases` holds each series' terms as Chebyshev series, or is empty for the full basis. A series
    whose noise is not independent gets the next row of `out`, with its parameters and then its
    mixing matrix, and that row of `indices` gets the series index. Returns the number of rows
    written.

    With `has_terms`, the rows or bins hold the terms, and `bases` their orders. The mixing matrix
    then has a further row for each possible outlier, with the terms at that outlier.
    """
    row_bounds = bounds.integers
    coefficient_count, max_cells = requests.column_count - layout.CURVE, 1
    design_terms = coefficient_count if has_terms else 0
    cell_width, max_terms = design.get_cell_width(design_terms), design_terms or term_count
    for index in range(requests.row_count):
        cell_count = (
            bins.column_count // cell_width
            if bins.row_count
            else row_bounds[index + 1] - row_bounds[index]
        )
        max_cells = max(max_cells, cell_count)
    max_entries = max_cells + (max(max_cells, design_terms + 1) if has_terms else 0)
    filter_size = get_workspace_size(max_entries, max_terms)
    sums_size = max_terms * (max_terms + search.MAX_GRID_ROWS)
    storage_size = get_storage_size(max_entries, max_terms)
    cells_size = (cell_width + 1) * max_cells + design.get_design_size(max_cells, design_terms)
    heap = memory.allocate_heap(filter_size + sums_size + (storage_size + cells_size) // LANES + 2)
    kalman, sums = create_workspace(heap, max_terms), heap + filter_size
    storage = (sums + sums_size).floats
    sort_storage = sums + (sums_size + storage_size // LANES + 1)
    order, merged_cells = sort_storage.integers, sort_storage.floats + max_cells
    design_storage = merged_cells + cell_width * max_cells
    options = SelectionOptions(
        is_automatic > 0, allows_variance_function > 0, allows_correlation > 0
    )
    output_count, order_length = 0, 0

    for index in range(requests.row_count):
        request, basis = requests[index].floats, bases[index].floats
        if not request[layout.MAX_TERMS] > 0.0:
            continue
        if bins.row_count:
            cells, cell_count = bins[index].floats, max_cells
            first_row, contrast_capacity = 0, design_terms + 1
        else:
            first_row, row_count = row_bounds[index], row_bounds[index + 1] - row_bounds[index]
            # Series often share their x, so the sort starts from the previous order.
            for rank in range(row_count if row_count != order_length else 0):
                order[rank] = rank
            cells, order_length = merged_cells, row_count
            sort_indices(rows.floats + first_row, row_count, order)
            if mode != layout.FORCED_AR1 and is_clearly_independent(
                rows, first_row, row_count, order, request, coefficient_count, basis
            ):
                continue
            cell_count = merge_tied_rows(rows, first_row, row_count, order, request, merged_cells)
            contrast_capacity = min(row_count, 2 * (row_count - cell_count))
        if not cell_count:
            continue
        result = out[output_count].floats
        terms = design.create_design(
            design_terms, contrast_capacity * has_terms, rows, order, first_row, design_storage
        )
        source = SeriesSource(
            cells, cell_count, request, coefficient_count, basis, bases.row_count > 0,
            bins.row_count > 0, storage, terms,
        )  # fmt: skip
        fill(result, layout.PARAMETER_WIDTH, 0.0)
        result[layout.TERMS] = request[layout.SOLVER_TERMS]
        if is_automatic or mode == layout.SELECTED:
            selection.select_model(source, kalman, options, result)
        if mode != layout.SELECTED or _has_noise_model(result):
            _finalize_model(source, kalman, sums, mode, options, term_count, result)
            if has_terms:
                _write_outlier_terms(source, term_count, result)
            indices[output_count].integers[0] = index
            output_count += is_automatic > 0 or _has_noise_model(result)
    memory.free_heap(heap)
    return output_count


@routine
def _write_outlier_terms(source: SeriesSource, matrix_size: int, result: FloatPointer) -> None:
    design.locate_outliers(source.design, source.cells, source.cell_count, result)
    for index in range(layout.MAX_OUTLIERS):
        row = result + (layout.PARAMETER_WIDTH + (matrix_size + index) * matrix_size)
        fill(row, matrix_size, 0.0)
        copy(design.get_outlier_terms(source.design, index), source.design.term_count, row)


@routine
def _get_noise_kind(parameters: FloatPointer) -> int:
    if parameters[layout.AR_ORDER] or parameters[layout.CYCLE_COUNT]:
        return layout.AUTOCORRELATED
    return layout.HETEROSCEDASTIC if has_variance_function(parameters) else layout.INDEPENDENT


@routine
def _has_noise_model(parameters: FloatPointer) -> bool:
    return (
        _get_noise_kind(parameters) != layout.INDEPENDENT or parameters[layout.OUTLIER_COUNT] > 0.0
    )


@routine
def _set_ar1_form(
    series: Series, kalman: KalmanWorkspace, is_binned: bool, parameters: FloatPointer
) -> None:
    """Choose the form of a forced AR(1) model: its nugget, or order 2 for binned data.

    Bin means of AR(1) noise are smoother than AR(1), unless the bins are wide.
    """
    parameters[layout.MEDIAN_GAP] = search.compute_median_gap(series)
    if not is_binned:
        parameters[layout.NUGGET_KIND] = (
            layout.TIED_NUGGET if series.row_count > series.cell_count else layout.NO_NUGGET
        )
        return
    term_count, scores = int(parameters[layout.TERMS]), memory.allocate_stack(search.MAX_GRID_ROWS)
    parameters[layout.AR_ORDER] = 2.0
    smooth_score = search.search_grid(
        series, kalman, parameters, term_count, term_count, inf, scores
    )[0]
    parameters[layout.AR_ORDER], parameters[layout.NUGGET_KIND] = 1.0, layout.FREE_NUGGET
    score = search.search_grid(series, kalman, parameters, term_count, term_count, inf, scores)[0]
    if smooth_score < score:
        parameters[layout.AR_ORDER], parameters[layout.NUGGET_KIND] = 2.0, layout.NO_NUGGET


@routine
def _finalize_model(
    source: SeriesSource, kalman: KalmanWorkspace, sums: VectorPointer, mode: int,
    options: SelectionOptions, matrix_size: int, result: FloatPointer,
) -> None:  # fmt: skip
    """Estimate the covariance under the selected model, or under the one that `mode` forces."""
    parameters = memory.allocate_stack(selection.RECORD_VECTORS).floats
    mixing = result + layout.PARAMETER_WIDTH
    outlier_count, cycle_count = result[layout.OUTLIER_COUNT], result[layout.CYCLE_COUNT]
    term_count, max_terms = int(result[layout.TERMS]), int(source.request[layout.MAX_TERMS])
    if not _has_noise_model(result):  # the solver's choice is exact
        term_count = int(source.request[layout.SOLVER_TERMS])
    copy(result, layout.PARAMETER_WIDTH, parameters)
    parameters[layout.CYCLE_COUNT], parameters[layout.TERMS] = 0.0, float(term_count)
    if mode != layout.SELECTED:
        selection.clear_noise(parameters)
        parameters[layout.OUTLIER_COUNT] = 0.0
    series = build_series(source, max_terms, parameters)
    ssr, is_determined = compute_ssr(series, term_count), term_count <= series.term_count
    if mode == layout.FORCED_AR1:
        is_determined = is_determined and count_between_dof(series, term_count) > 0.5
        parameters[layout.AR_ORDER], parameters[layout.MEDIAN_GAP] = 1.0, 1.0
        if is_determined:
            _set_ar1_form(series, kalman, source.is_binned, parameters)
    elif mode == layout.SELECTED and cycle_count:
        parameters[layout.CYCLE_COUNT] = cycle_count
        series = build_series(source, max_terms, parameters)
    elif mode != layout.SELECTED and options.allows_variance_function and is_determined:
        # The caller expects heteroscedasticity, so the penalty is halved.
        score = search.score_independent(series, term_count, ssr)
        context = SearchContext(series, kalman, term_count, term_count, score, term_count)
        selection.select_variance(
            context, source.request[layout.ZERO_POSITION], 0.5, score, parameters
        )

    parameters[layout.KIND] = float(_get_noise_kind(parameters))
    parameters[layout.NOISE_RATIO] = 1.0
    parameters[layout.CLEAN_SIGMA] = sqrt(ssr / (series.row_count - term_count))
    fill(mixing, matrix_size * matrix_size, 0.0)
    if parameters[layout.KIND] and is_determined:
        estimate_covariance(
            series, source.design, kalman, ssr, parameters, sums, mixing, matrix_size
        )
    else:
        for j in range(matrix_size):
            mixing[j * matrix_size + j] = nan if parameters[layout.KIND] else 1.0
    parameters[layout.OUTLIER_COUNT], parameters[layout.CYCLE_COUNT] = outlier_count, cycle_count
    copy(parameters, layout.PARAMETER_WIDTH, result)
