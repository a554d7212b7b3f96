"""Operators that pick elements by their indices."""

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...._graph import ops
from ...._graph.graph import Value, constant, scalar
from ...._primitives.arrays import require_room
from ...._problems.errors import IndexRangeError
from ...._problems.tensor import Spec
from ...._problems.types import S64
from ..table import Array, operator
from .common import as_scalar, places


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, indices, axis, elements=True)


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    """A gather from the indexed axes as one, at an index that is out of range if any part is."""
    if not (
        0 <= batch_dims < indices.rank
        and 1 <= indices.shape[-1] <= x.rank - batch_dims
        and indices.shape[:batch_dims] == x.shape[:batch_dims]
    ):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    end = batch_dims + indices.shape[-1]
    count = math.prod(x.shape[:end])
    shape = indices.shape[:-1]
    flat = scalar(0, S64)
    for axis in range(batch_dims):
        flat = ops.step("add", ops.step("mul", flat, x.shape[axis]), places(shape, axis))
    for i, extent in enumerate(x.shape[batch_dims:end]):
        part = ops.cast(ops.reshape(ops.cut(indices, -1, slice(i, i + 1)), shape), S64)
        part = _from_start(part, extent)
        is_inside = ops.step("min", ops.step("ge", part, 0), ops.step("lt", part, extent))
        flat = ops.step("add", ops.step("mul", flat, extent), part)
        flat = ops.where(is_inside, ops.step("min", flat, count), scalar(count, S64))
    return ops.gather(ops.reshape(x, (count, *x.shape[end:])), flat, 0)


@operator("ScatterND", limits="the indices may not depend on the data")
def scatter_nd(
    x: Value, indices: Array, updates: Value, *, reduction: Literal["none"] = "none"
) -> Value:
    depth = indices.shape[-1] if indices.ndim else x.rank + 1
    if depth > x.rank or updates.shape != indices.shape[:-1] + x.shape[depth:]:
        raise ValueError(
            f"indices {indices.shape} and updates {updates.shape} do not fit data of {x.shape}"
        )
    return _scattered(x, list(np.moveaxis(indices, -1, 0)), updates)


@operator("ScatterElements", limits="the indices may not depend on the data")
def scatter_elements(
    x: Value, indices: Array, updates: Value, *, axis: int = 0, reduction: Literal["none"] = "none"
) -> Value:
    if indices.ndim != x.rank or updates.shape != indices.shape:
        raise ValueError(
            f"indices {indices.shape} and updates {updates.shape} do not fit data of {x.shape}"
        )
    targets: list[Array] = list(np.indices(indices.shape, sparse=True))
    targets[normalize_axis_index(axis, x.rank)] = indices
    return _scattered(x, targets, updates)


def _scattered(x: Value, targets: list[Array], updates: Value) -> Value:
    """`x[*targets] = updates`, as a gather from both. Exporters write assignments to slices so."""
    indexed = x.shape[: len(targets)]
    rest = x.shape[len(targets) :]
    counts = updates.shape[: updates.rank - len(rest)]
    kept = math.prod(indexed)
    added = math.prod(counts)
    require_room(Spec((kept + added,), S64))
    sources = np.arange(kept).reshape(indexed)
    where: Any = (*targets, ...)
    try:
        sources[where] = np.arange(kept, kept + added).reshape(counts)
    except IndexError as error:
        raise IndexRangeError(f"an index is out of range: {error}") from None
    both = ops.concat([ops.reshape(x, (kept, *rest)), ops.reshape(updates, (added, *rest))], 0)
    return ops.gather(both, constant(sources), 0)


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: Literal[0, 1] = 1) -> Value:
    diagonals = ops.step("sub", places(x.shape, -1), places(x.shape, -2))
    is_kept = ops.step("ge" if upper else "le", diagonals, as_scalar(k, "k") if k else 0)
    return ops.where(is_kept, x, scalar(0, x.dtype))


@operator("OneHot", since=9)
def one_hot(indices: Value, depth: int, values: Value, *, axis: int = -1, version: int) -> Value:
    if depth < 0 or values.shape != (2,):
        raise ValueError(f"depth is {depth}, and values of shape {values.shape} must hold two")
    axis = normalize_axis_index(axis, indices.rank + 1)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    classes = ops.cast(indices, S64)
    classes = _from_start(classes, depth) if version >= 11 else classes
    classes = ops.reshape(classes, (*shape[:axis], 1, *shape[axis + 1 :]))
    off, on = (ops.cut(values, 0, slice(i, i + 1)) for i in range(2))
    return ops.where(ops.step("eq", classes, places(shape, axis)), on, off)


def _from_start(indices: Value, extent: int) -> Value:
    """A negative index counts from the end."""
    return ops.where(ops.step("lt", indices, 0), ops.step("add", indices, extent), indices)
