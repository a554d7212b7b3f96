"""Operators that pick elements by their indices."""

import math
from typing import Literal

from numpy.lib.array_utils import normalize_axis_index

from ...._graph import indexing, ops
from ...._graph.graph import Value, scalar
from ...._problems.types import S64
from ..table import operator
from .common import along, as_scalar, places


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


@operator("TopK")
def top_k(
    x: Value, k: int, *, axis: int = -1, largest: Literal[0, 1] = 1, sorted: Literal[0, 1] = 1
) -> list[Value]:
    """The results are always sorted."""
    return indexing.top_k(x, k, axis, bool(largest))


@operator("ReverseSequence", since=10)
def reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    if batch_axis == time_axis:
        raise ValueError(f"batch_axis and time_axis are both {time_axis}")
    times = places(x.shape, time_axis)
    lengths = ops.cast(along(lengths, batch_axis, x, "sequence_lens"), S64)
    # A negative length becomes one that is too long, so that the gather reports it too.
    lengths = ops.where(ops.step("lt", lengths, 0), scalar(x.shape[time_axis] + 1, S64), lengths)
    mirrored = ops.step("sub", ops.step("sub", lengths, 1), times)
    picks = ops.where(ops.step("lt", times, lengths), mirrored, times)
    return ops.gather(x, ops.expand(picks, x.shape), time_axis, elements=True)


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
