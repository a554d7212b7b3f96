"""Operators that update elements by their indices."""

import math
from typing import Literal

from numpy.lib.array_utils import normalize_axis_index

from ...._graph import indexing, ops
from ...._graph.graph import Value, scalar
from ...._problems.types import BOOL, FLOATS, S64
from ..table import operator
from .common import along, places, unrounded

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    depth = int(indices.shape[-1]) if indices.rank else x.rank + 1
    if depth > x.rank or updates.shape != indices.shape[:-1] + x.shape[depth:]:
        raise _misfit(x, indices, updates)
    count, rest = math.prod(indices.shape[:-1]), x.shape[depth:]
    indices = ops.reshape(indices, (count, *[1] * len(rest), depth))
    return _scatter(x, indices, ops.reshape(updates, (count, *rest)), 0, reduction)


@operator("Scatter", since=9)
@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    if indices.rank != x.rank or updates.shape != indices.shape:
        raise _misfit(x, indices, updates)
    axis = normalize_axis_index(axis, x.rank)
    return _scatter(x, ops.reshape(indices, (*indices.shape, 1)), updates, axis, reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = normalize_axis_index(axis, cache.rank)
    room, others = cache.shape[axis], cache.shape[:axis] + cache.shape[axis + 1 :]
    fits = update.rank == cache.rank and update.shape[:axis] + update.shape[axis + 1 :] == others
    if not axis or not fits or update.shape[axis] > room:
        raise ValueError(f"an update of {update.shape} does not fit axis {axis} of {cache.shape}")
    indices = places(update.shape, axis)
    if write_indices is not None:
        starts = ops.cast(along(write_indices, 0, cache, "write_indices"), S64)
        if mode == "circular":
            indices = ops.step("mod", ops.step("add", ops.step("mod", starts, room), indices), room)
        else:  # here a negative index does not count from the end, and is out of range
            starts = ops.where(ops.step("lt", starts, 0), scalar(room, S64), starts)
            indices = ops.step("add", starts, indices)
    return indexing.scatter(cache, ops.reshape(indices, (*indices.shape, 1)), update, axis)


def _misfit(x: Value, indices: Value, updates: Value) -> ValueError:
    return ValueError(
        f"indices {indices.shape} and updates {updates.shape} do not fit data of {x.shape}"
    )


def _scatter(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    def scattered(x: Value, updates: Value, reduction: str) -> Value:
        return indexing.scatter(x, indices, updates, axis, reduction)

    if reduction in ("add", "mul"):
        return ops.cast(scattered(unrounded(x), unrounded(updates), reduction), x.dtype)
    if reduction != "mean":
        return scattered(x, updates, reduction)
    if x.dtype == BOOL:
        raise ValueError("booleans have no mean")
    one = scalar(1, S64)
    counts = scattered(ops.expand(one, x.shape), ops.expand(one, updates.shape), "add")
    if x.dtype in FLOATS:
        total = scattered(unrounded(x), unrounded(updates), "add")
        return ops.step("div", total, ops.cast(counts, total.dtype), dtype=x.dtype)
    total = scattered(ops.cast(x, S64), ops.cast(updates, S64), "add")
    return ops.cast(ops.step("floor_div", total, counts), x.dtype)
