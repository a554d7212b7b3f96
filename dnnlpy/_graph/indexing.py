"""Scatters, and the best elements along an axis. Like `ops`, these write nodes of a graph."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._problems.errors import IndexRangeError
from .._problems.scatter import Scatter
from .._problems.top_k import TopK
from .._problems.types import S32
from . import ops
from .evaluate import data_of
from .graph import FAULT, Value, constant, node_of


def scatter(x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none") -> Value:
    """`ScatterProblem` has the meaning. The indices broadcast, but for their last axis."""
    fault = FAULT
    if not updates.size:
        return x
    if not x.size:
        raise IndexRangeError(f"there are updates, and no index fits the empty shape {x.shape}")
    depth = indices.shape[-1]
    if indices.is_constant:
        for part, extent in enumerate(x.shape[axis : axis + depth]):
            picks = data_of(ops.unexpanded(ops.cut(indices, -1, slice(part, part + 1))))
            ops.require_in_range(picks, -extent, extent)
        fault = constant(np.zeros(1, S32))  # checked indices never write it
    indices = ops.expand(indices, (*updates.shape, depth))
    operation = Scatter(axis, reduction)
    return ops.apply_or_fold(operation, src=x, indices=indices, updates=updates, fault=fault)


def top_k(x: Value, k: int, axis: int, largest: bool = True) -> list[Value]:
    """The values in order, and their indices."""
    axis = normalize_axis_index(axis, x.rank)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = ops.reshape(x, (math.prod(before), x.shape[axis], math.prod(after)))
    node = node_of(TopK(k, largest), {"src": rows})
    return [ops.reshape(node.result(name), (*before, k, *after)) for name in node.results]
