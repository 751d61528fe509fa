"""Conversion between the public result classes and saved files.

Digests are described in `deduplication.py`, and `NoiseHistory` in `_regression/noise/model.py`.
"""

import os
from pathlib import Path

import numpy as np

from polylsq._api.fit import Fit
from polylsq._api.moments import Moments
from polylsq._api.tracker import Tracker, restore_tracker
from polylsq._core.errors import DataError
from polylsq._core.filesystem import check_writable, lock_path, write_atomically
lazy from polylsq._core.rows import EMPTY_ARRAY
lazy from polylsq._output.serialization.container import (
    check_overwrite,
    read_archive,
    write_archive,
)
lazy from polylsq._output.serialization.fit_schema import (
    SavedFit,
    SavedMoments,
    add_records_digest,
    pack_noise_model,
    unpack_noise_model,
)
lazy from polylsq._output.serialization.model_schema import SavedBasis
lazy from polylsq._output.serialization.tracker_schema import SavedTracker
lazy from polylsq._regression.noise.model import NoiseHistory
lazy from polylsq._regression.normal_equations import NormalEquations
lazy from polylsq._regression.solving import Solution


def load(path: str | os.PathLike[str]) -> Fit | Moments | Tracker:
    """Load the result that `save` or `--save` wrote, bit for bit. No code in the file is executed.

    Raises:
        DataError: The file is not a saved file, is damaged, or needs a newer polylsq.
    """
    saved = read_archive(path)
    if isinstance(saved, SavedTracker):
        return restore_tracker(saved)
    return _unpack_fit(saved) if isinstance(saved, SavedFit) else _unpack_moments(saved)


def load_fit_or_moments(path: str | os.PathLike[str]) -> Fit | Moments:
    """Like `load`, but raise DataError for a tracker."""
    if isinstance(result := load(path), Tracker):
        raise DataError(f"{path} holds a tracker, not a fit; continue it with track --resume")
    return result


def save(result: Fit | Moments | Tracker, path: str | os.PathLike[str], overwrite: bool) -> None:
    """Write `result` to `path` atomically, while holding the lock on `path`."""
    check_writable(target := Path(path))
    with lock_path(path):
        if not overwrite:
            check_replacement(result, target)
        with write_atomically(path) as temporary_path:
            write_result(result, temporary_path)


def check_replacement(result: Fit | Moments | Tracker, path: Path) -> None:
    """Raise ValueError if saving `result` to `path` needs `overwrite`."""
    if isinstance(result, Tracker):
        check_overwrite(path, is_tracker=True)
    else:
        row_count = int(np.sum(result.n) + np.sum(result.n_dropped))
        check_overwrite(path, is_tracker=False, digests=result._digests, row_count=row_count)


def write_result(result: Fit | Moments | Tracker, path: Path) -> None:
    """Write directly to `path`. The caller is responsible for locking and atomic replacement."""
    if isinstance(result, Tracker):
        write_archive(path, result._build_saved_state())
    elif isinstance(result, Fit):
        write_archive(path, _pack_fit(result))
    else:
        write_archive(path, _pack_moments(result))


def _pack_moments(moments: Moments) -> SavedMoments:
    history, basis = moments._history, moments._basis
    saved = SavedMoments(
        records=moments._equations.records,
        model=moments._model,
        metadata=moments._metadata,
        batch=moments._equations.batch,
        digests=moments._digests,
        noise_model=pack_noise_model(history.noise_model) if history else None,
        noise_history=history.fields if history else None,
        basis=SavedBasis.pack(basis) if basis else None,
    )
    return add_records_digest(saved)


def _pack_fit(fit: Fit) -> SavedFit:
    solution, observed = fit._solution, fit._solution.observed_equations
    return SavedFit(
        moments=_pack_moments(fit._get_all_moments()),
        origin=solution.origin,
        variable_origins=tuple(v.origin or 0 for v in solution.solver.model.variables),
        refined_ssr=solution.refined_ssr if len(solution.refined_ssr) else None,
        sandwich=solution.noise_model.sandwich if solution.model.has_sandwich else None,
        second_pass_counts=solution.second_pass_counts,
        observed_records=observed.records if solution.model.has_x_errors else None,
        auto_weights=solution.auto_weights,
        noise_model=pack_noise_model(solution.noise_model) if solution.history else None,
    )


def _unpack_history(saved: SavedMoments) -> NoiseHistory | None:
    if saved.noise_history is None:
        return None
    noise_model = unpack_noise_model(saved.noise_model, len(saved.records))
    return NoiseHistory(noise_model, saved.noise_history)


def _unpack_moments(saved: SavedMoments) -> Moments:
    equations = saved.unpack_equations(saved.batch)
    return Moments(equations, saved.model, saved.metadata, saved.digests, _unpack_history(saved))


def _unpack_fit(saved: SavedFit) -> Fit:
    moments, observed = saved.moments, saved.observed_records
    noise_model = unpack_noise_model(saved.get_noise_model(), len(moments.records))
    if saved.sandwich is not None:
        noise_model = noise_model._replace(sandwich=saved.sandwich)
    solution = Solution(
        moments.unpack_equations(),
        saved.get_solved_model(),
        moments.metadata.noise,
        EMPTY_ARRAY if saved.refined_ssr is None else saved.refined_ssr,
        noise_model=noise_model,
        second_pass_counts=saved.second_pass_counts,
        observed_equations=None if observed is None else NormalEquations(observed),
        auto_weights=saved.auto_weights,
    )
    is_from_moments = saved.noise_model is not None or not noise_model.is_analyzed
    if is_from_moments:
        solution.history = _unpack_history(moments)
    solution.model = moments.model  # with unresolved origins, so that a merge chooses them again
    return Fit(solution, moments.metadata, moments.batch, moments.digests)
