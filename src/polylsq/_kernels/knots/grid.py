"""Dynamic programming over a grid of knot positions, in either direction.

Layer k has the best way to end k pieces at each node, and layer 0 is the first node alone. The
lanes hold eight candidates for the previous knot.

Without `messages`, the pieces are independent and the result is exact. With them, each node keeps
only the message of its best predecessor, which is a heuristic. `lookahead`, the messages of a sweep
in the opposite direction, makes that choice depend on the SSR of the whole series.
"""

import math

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, VectorPointer
from polylsq._kernels.knots.factors import (
    EMPTY_PIVOT,
    add_factor,
    clear_factor,
    copy_factor,
    merge_factor,
)


@routine
def _store_lane(tile: VectorPointer, lane: int, factor: FloatPointer, width: int) -> None:
    always_inline()
    for k in range(width * width + 1):
        tile.floats[k * LANES + lane] = factor[k]


@routine
def _load_lane(factor: FloatPointer, tile: VectorPointer, lane: int, width: int) -> None:
    always_inline()
    for k in range(width * width + 1):
        factor[k] = tile.floats[k * LANES + lane]


def sweep_grid(
    positions: ArrayView, cells: ArrayView, predecessor_counts: ArrayView, windows: ArrayView,
    lookahead: ArrayView, messages: ArrayView, message_tiles: ArrayView, piece_tiles: ArrayView,
    costs: ArrayView, parents: ArrayView, first: int, last: int, free_terms: int, terms: int,
    width: int,
) -> int:  # fmt: skip
    """Advance from the node `first` to `last`. `costs` is infinite for nodes not yet reached.

    Each layer is limited to the range of nodes in `windows`, whose bounds must not descend.
    """
    shape, size, ssr_index = (terms, width), width * width + 1, width * width - 1
    node_count, layer_count, tile_count = (
        positions.row_count,
        costs.row_count,
        piece_tiles.row_count,
    )
    workspace = memory.allocate_heap(3 * size + width)
    trial, factor, message = workspace, (workspace + size).floats, (workspace + 2 * size).floats
    row = workspace + 3 * size
    is_coupled, has_lookahead = messages.row_count > 0, lookahead.row_count > 0
    for node in range(first, last):
        position, (node_tile, node_lane) = positions.floats[node], divmod(node, LANES)
        first_layer = 1
        while first_layer < layer_count and windows[first_layer].integers[1] <= node:
            first_layer += 1
        if node > 0:
            cell, first_row = cells[node - 1].floats, 0
            while first_row < width - 1 and cell[first_row * (width + 1)] <= 2 * EMPTY_PIVOT:
                first_row += 1  # a cell with one distinct x has only a constant term
            for tile in range(windows[first_layer - 1].integers[0] // LANES, -(-node // LANES)):
                add_factor(piece_tiles[tile], cell, first_row, True, row, shape)
        clear_factor(factor, position, width)
        if node_lane == 0:
            copy_factor(piece_tiles[node_tile], factor, width)
        _store_lane(piece_tiles[node_tile], node_lane, factor, width)
        if node == 0:
            costs.floats[0] = 0.0
            if is_coupled:
                copy_factor(message_tiles[0], factor, width)

        for layer in range(first_layer, layer_count):
            if node < windows[layer].integers[0]:
                break
            start, end = windows[layer - 1].integers[0], windows[layer - 1].integers[1]
            end = min(end, predecessor_counts.integers[node])
            opposite = factor
            if has_lookahead:
                opposite = lookahead[(layer_count - layer + 1) * node_count - 1 - node].floats
                end = end if opposite[ssr_index] < math.inf else 0
            best, best_nodes = simd.splat(math.inf), simd.splat(0.0)
            for tile in range(start // LANES, -(-end // LANES) if start < end else 0):
                previous = costs[layer - 1][tile]
                nodes = simd.get_lane_indices() + float(tile * LANES)
                if is_coupled:
                    copy_factor(trial, piece_tiles[tile], width)
                    incoming = message_tiles[(layer - 1) * tile_count + tile]
                    add_factor(trial, incoming, free_terms, False, row, shape)
                    if has_lookahead:
                        add_factor(trial, opposite, free_terms, True, row, shape)
                    cost = simd.where(previous < math.inf, trial[ssr_index], math.inf)
                else:
                    cost = previous + piece_tiles[tile][ssr_index]
                is_better = (cost < best) & (nodes < float(end))
                best = simd.where(is_better, cost, best)
                best_nodes = simd.where(is_better, nodes, best_nodes)
            lowest = simd.reduce_min(best)
            parent = int(simd.reduce_min(simd.where(best <= lowest, best_nodes, math.inf))[0])
            costs[layer].floats[node], parents[layer].integers[node] = lowest[0], parent
            if not is_coupled:
                continue
            outgoing = messages[layer * node_count + node].floats
            clear_factor(outgoing, position, width)
            if lowest[0] < math.inf:
                tile, lane = divmod(parent, LANES)
                _load_lane(message, piece_tiles[tile], lane, width)
                merge_factor(outgoing, message, 0, row.floats, shape)
                _load_lane(message, message_tiles[(layer - 1) * tile_count + tile], lane, width)
                merge_factor(outgoing, message, free_terms, row.floats, shape)
            else:
                outgoing[ssr_index] = math.inf
            outgoing_tile = message_tiles[layer * tile_count + node_tile]
            if node_lane == 0 or node == windows[layer].integers[0]:
                copy_factor(outgoing_tile, factor, width)
            _store_lane(outgoing_tile, node_lane, outgoing, width)
    memory.free_heap(workspace)
    return 0
