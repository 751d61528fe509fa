"""Sums a batch whose series share every input and weight, such as the cells of a data cube.

`_kernels.gram.shared_design` describes the method, and the series that it does not handle.
"""

from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Block, Floats, Metadata
from polylsq._core.rows import to_kernel_array
from polylsq._kernels import gram as kernels
from polylsq._kernels.regression import records as layout
from polylsq._regression.gram import cells
from polylsq._regression.gram.basis import Basis, Inputs
from polylsq._regression.gram.plan import get_plan

_MIN_SERIES = 5  # fewer would leave most lanes idle
_DESIGN_VALUES = 2**15  # of one chunk, so that its design stays in the L2 cache
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 2**9, 2**12


def has_shared_design(block: Block) -> bool:
    columns = [block.x, block.w, *(predictor.values for predictor in block.predictors)]
    return np.prod(block.y.shape[1:]) >= _MIN_SERIES and all(  # type: ignore[return-value]
        column is None or column.ndim == 1 for column in columns
    )


def get_chunk_row_count(basis: Basis) -> int:
    return min(max(_DESIGN_VALUES // basis.size, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)


class SharedDesign(NamedTuple):
    """One chunk of rows, as summed for a series that has no missing value."""

    basis: Basis
    columns: Floats  # a row of double-doubles for each row of data, times √w
    record: Floats
    inputs: Inputs
    orders: Array  # the used rows, sorted by each input and then by weight
    excluded_count: int  # by `x_range`

    @classmethod
    def create(cls, plane: Block, rows: slice, metadata: Metadata, basis: Basis) -> SharedDesign:
        placeholder = plane._replace(y=np.broadcast_to(np.nan, len(plane.y)))
        chunk = cells.read_cells(placeholder, rows, metadata, basis)
        is_excluded = np.zeros(len(chunk.y), bool)
        is_excluded = is_excluded if chunk.is_excluded is None else chunk.is_excluded
        chunk = chunk._replace(y=np.where(is_excluded, np.nan, 0.0))
        design = np.zeros((2 * basis.size, len(chunk.y)))
        record = cells.sum_cells(chunk, np.array([0, len(chunk.y)]), metadata, basis, design)
        used = np.flatnonzero(design[0])
        high_parts = np.vstack([chunk.inputs.values, design[0]])[:, used]
        low_parts = np.zeros_like(high_parts)
        if remainder_count := len(chunk.inputs.remainders):
            low_parts[:remainder_count] = chunk.inputs.remainders[:, used]
        orders = used[np.lexsort((low_parts, high_parts))].astype(np.int64, order="C")
        excluded_count = int(np.count_nonzero(is_excluded))
        return cls(basis, design.T.copy(), record, chunk.inputs, orders, excluded_count)

    def accumulate(self, y: Array, metadata: Metadata) -> Floats:
        """Return a record for each column of y. Its count is NaN if it needs the general kernel."""
        basis = self.basis
        out = np.empty((y.shape[1], basis.record_width))
        if not self.orders.size:  # no row is used, or a value is invalid
            out[:, layout.COUNT] = np.nan
            return out
        kernels.accumulate_shared_design(
            to_kernel_array(y, metadata.selection.missing_values), self.columns, self.record,
            *self.inputs, self.orders, basis.kinds, basis.chains, *get_plan(basis, len(y)), out,
            basis.size,
        )  # fmt: skip
        if self.excluded_count:
            out[:, layout.DROPPED] -= self.excluded_count
        return out
