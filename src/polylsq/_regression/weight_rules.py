"""Applies the rules of `weights` to fitted rows and to new observations.

The kernels derive the weights of "1/x" and "1/x^2" from x. The other rules give each block a
column w: y itself, or for "auto" the relative standard deviation of the variance function.
"""

import math

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset, Floats
from polylsq._core.options import WEIGHT_RULES, Y_WEIGHT_RULES
from polylsq._core.rows import as_floats, convert_block
from polylsq._core.validity import compute_relative_sigma
from polylsq._regression.grouping import match_groups
lazy from polylsq._regression.noise.auto_weights import evaluate_functions
lazy from polylsq._regression.solving import Solution


def attach_y_weights(dataset: Dataset) -> Dataset:
    """Under "1/y" and "1/y^2", give each block its y as w."""
    if dataset.metadata.noise.kind not in Y_WEIGHT_RULES:
        return dataset
    return dataset.transform_blocks(_use_y_as_w, dataset.metadata)


def _use_y_as_w(block: Block) -> Block:
    # A robust fit replaces y with pseudo-observations, which must keep the original weights.
    return block._replace(w=block.y) if block.w is None else block


def attach_weights(solution: Solution, dataset: Dataset) -> Dataset:
    """Give the rows of a fit the w that its rule gave them. `dataset` has the fitted batch."""
    if solution.auto_weights:
        return attach_function_weights(solution.auto_weights.function, dataset)
    return attach_y_weights(dataset)


def attach_function_weights(functions: Floats, dataset: Dataset) -> Dataset:
    """Give each row the relative sigma of its series' variance function."""
    metadata, keys = dataset.metadata, dataset.batch.keys
    functions = functions if len(functions) else np.ones((1, 3))  # no row has a group

    def attach_sigma(block: Block) -> Block:
        block = convert_block(block, metadata)
        x, shape = as_floats(block.x[:]), block.y.shape
        if keys is not None and block.keys is not None:
            series = match_groups(keys, block.keys, None).get_group_indices()
        else:
            series = np.arange(math.prod(shape[1:])).reshape(shape[1:])
            x = np.broadcast_to(x.T, shape[::-1]).T
        variances = evaluate_functions(functions, np.maximum(series, 0), x)  # -1 is in no group
        # NaN would make a row missing, and so hide why its series failed.
        return block._replace(w=np.sqrt(np.where(np.isfinite(variances), variances, 1)))

    selection = metadata.selection._replace(missing_values=())  # w may equal one of them
    return dataset.transform_blocks(attach_sigma, metadata._replace(selection=selection))


def compute_rule_sigma(
    solution: Solution, x: Floats, curve: Floats, series: Array
) -> Floats | float:
    """A new observation's standard deviation under the fit's rule, relative to that at weight 1.

    `curve` is the fitted value at x, and `series` the index of its series. The three broadcast.
    It is defined for every x, so that a search may pass points where the rule gives no weight.
    """
    noise = solution.noise
    if noise.kind in WEIGHT_RULES:
        return compute_relative_sigma(noise, np.abs(x))
    if noise.kind in Y_WEIGHT_RULES:
        return compute_relative_sigma(noise, np.maximum(curve, 0))
    return solution.auto_weights.predict_sigma(series, x) if solution.auto_weights else 1.0
