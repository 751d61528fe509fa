"""The series of some `Runs` as scaled nodes, and the filters that the smoother runs over them.

`_kernels.kalman.fields` defines nodes, cursors and tiles. Series are numbered in run-major order.
A ratio is the process noise over the variance of a measurement of weight 1, both after scaling.
"""

from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Runs
from polylsq._core.threads import map_tasks, raise_if_cancelled, split_segments
from polylsq._kernels import kalman as kernels
from polylsq._kernels.jit import LANES
from polylsq._kernels.kalman import fields

_NO_CHECKPOINTS = np.empty((0, 1))
_NODES_PER_TASK = 2**17
_WORK_PER_TASK = 2**15  # steps of a tile, times the squared term count
_WORK_PER_CALL = 2**19  # Python handles Ctrl-C only between kernel calls


class Series(NamedTuple):
    nodes: Floats
    summary: Floats  # fields by series
    starts: Array  # the index of each series' first node
    lengths: Array
    term_count: int
    unit: float  # in steps of x

    @property
    def variant(self) -> int | None:
        """The key of the kernels for this term count."""
        return self.term_count if self.term_count in kernels.filter_nodes else None

    @property
    def sigma_scale(self) -> Floats:
        """The factor that scales the noise at weight 1."""
        scale: Floats = self.summary[fields.Y_SCALE] * np.sqrt(self.summary[fields.WEIGHT_SCALE])
        return scale

    @property
    def log_ratio_scale(self) -> Floats:
        """The logarithm of the factor that scales a ratio that is per `unit`."""
        log_unit: Floats = np.log(self.summary[fields.X_SCALE] * self.unit)
        log_weight: Floats = np.log(self.summary[fields.WEIGHT_SCALE])
        return (1 - 2 * self.term_count) * log_unit - log_weight

    def create_cursors(self, indices: Array) -> Array:
        """Return a forward cursor over each of the series at `indices`."""
        cursors = np.zeros((len(indices), fields.CURSOR_WIDTH), np.int64)
        starts, lengths = self.starts[indices], self.lengths[indices]
        cursors[:, fields.ORIGIN] = cursors[:, fields.START] = starts
        cursors[:, fields.LENGTH], cursors[:, fields.END] = lengths, starts + lengths
        cursors[:, fields.DIRECTION], cursors[:, fields.SERIES] = 1, indices
        return cursors


def collect_series(runs: Runs, degree: int, threads: int | None, *, keeps_empty: bool) -> Series:
    """With `keeps_empty` there is a node for each row, and otherwise for each measured x."""
    row_count, column_count = runs.y.shape
    w = np.broadcast_to(1.0, row_count) if runs.w is None else runs.w
    starts = (runs.bounds[:-1, None] + np.arange(column_count) * row_count).ravel()
    lengths = np.repeat(runs.bounds[1:] - runs.bounds[:-1], column_count)
    nodes = np.empty((runs.y.size, fields.NODE_WIDTH))
    summaries = np.empty((len(starts), fields.SUMMARY_WIDTH))

    def collect_task(part: slice) -> None:
        outputs = nodes, summaries[part]
        kernels.collect_nodes(
            runs.x, runs.y, w, runs.bounds, *outputs, part.start, degree + 1, int(keeps_empty)
        )

    map_tasks(collect_task, _split_work(lengths, _NODES_PER_TASK), threads)
    if not keeps_empty:
        lengths = summaries[:, fields.DISTINCT_COUNT].astype(np.int64)
    return Series(nodes, summaries.T, starts, lengths, degree + 1, float(runs.unit))


def enumerate_parts(counts: Array) -> Array:
    """Concatenate `arange(count)` for each of `counts`."""
    starts: Array = np.repeat(counts.cumsum() - counts, counts)
    return np.arange(len(starts)) - starts


def _split_work(costs: Array, task_cost: int) -> list[slice]:
    return split_segments(np.concatenate([[0], costs.cumsum()]), task_cost)


class Tiles(NamedTuple):
    cursors: Array  # LANES for each tile
    ratios: Floats  # tiles by lanes

    def get_lengths(self) -> Array:
        lengths: Array = self.cursors[:, fields.LENGTH].reshape(-1, LANES).max(1)
        return lengths

    def select(self, part: slice) -> Tiles:
        return Tiles(self.cursors[part.start * LANES : part.stop * LANES], self.ratios[part])

    def split_tasks(self, term_count: int) -> list[slice]:
        return _split_work(self.get_lengths(), _WORK_PER_TASK // term_count**2)


def pack_tiles(cursors: Array, ratios: Floats) -> Tiles:
    """Group cursors of similar length. `ratios` is by series. Unused lanes get empty cursors."""
    tiled = np.zeros((-(-len(cursors) // LANES) * LANES, fields.CURSOR_WIDTH), np.int64)
    tiled[: len(cursors)] = cursors[np.argsort(-cursors[:, fields.LENGTH], kind="stable")]
    tiled[len(cursors) :, fields.SERIES] = tiled[-LANES:][:1, fields.SERIES]
    return Tiles(tiled, ratios[tiled[:, fields.SERIES]].reshape(-1, LANES))


def run_filters(
    series: Series, tiles: Tiles, threads: int | None, checkpoints: Floats = _NO_CHECKPOINTS
) -> tuple[Floats, Floats]:
    """Filter from each cursor's checkpoint or a diffuse prior, and return sums of e²/F and log F.

    e is an innovation, and F is its variance over that of a measurement of weight 1.
    """
    kernel, term_count = kernels.filter_nodes[series.variant], series.term_count
    width = fields.FACTOR + fields.get_factor_size(term_count)
    call_length = _WORK_PER_CALL // term_count**2 // fields.BLOCK_LENGTH * fields.BLOCK_LENGTH
    sums = np.empty((len(tiles.ratios), fields.FACTOR, LANES))
    priors = checkpoints[tiles.cursors[:, fields.CHECKPOINT]] if len(checkpoints) else None

    def filter_task(part: slice) -> None:
        task = tiles.select(part)
        states = np.zeros((len(task.ratios), width * LANES))
        if priors is not None:
            factors = priors.reshape(len(sums), LANES, -1)[part].transpose(0, 2, 1)
            states.reshape(-1, width, LANES)[:, fields.FACTOR :] = factors
        for first in range(0, task.cursors[:, fields.LENGTH].max(initial=0), call_length):
            raise_if_cancelled()
            kernel(series.nodes, *task, states, checkpoints, first, first + call_length, term_count)
        sums[part] = states.reshape(-1, width, LANES)[:, : fields.FACTOR]

    map_tasks(filter_task, tiles.split_tasks(term_count), threads)
    return sums[:, fields.SSR], sums[:, fields.LOG_DETERMINANT]
