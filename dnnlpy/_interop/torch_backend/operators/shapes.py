"""Views, copies, joins, and tensors that are made from nothing."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from ...._graph import ops
from ...._graph.graph import Value, from_sizes
from ...._graph.tables import interleaved_places, rolled_places
from ...._problems.types import F64, FLOATS, S32, S64
from .common import Expected, Operand, axes_of, choose, number, require, translates


@translates(
    "view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze as_strided alias detach clone "
    "lift_fresh_copy _to_copy"
)
@translates("convert_element_type", "prims")
def _same_elements(out: Expected, x: Value, *_: Any) -> Value:
    """The caller gives the result its traced shape and type, and layouts are chosen later."""
    return x


@translates("as_strided_scatter")
def _overwritten(out: Expected, x: Value, source: Value, *_: Any) -> Value:
    """Like `as_strided`, it is only lowered where it covers all elements in their order."""
    return source


@translates("expand")
def _expand(out: Expected, x: Value, *_: Any) -> Value:
    return ops.expand(x, out.shape)


@translates("copy")
def _copy(out: Expected, x: Value, source: Value, *_: Any) -> Value:
    return ops.expand(ops.cast(source, out.dtype), out.shape)


translates("permute")(lambda out, x, order: ops.transpose(x, order))
translates("t")(lambda out, x: ops.transpose(x, reversed(range(x.rank))))


@translates("transpose.int")
def _transpose(out: Expected, x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order)


@translates("slice.Tensor")
def _slice(out: Expected, x: Value, dim: int, *bounds: int | None) -> Value:
    return ops.cut(x, dim, slice(*bounds))


def _only(index: int) -> slice:
    return slice(index, index + 1 or None)


translates("select.int")(lambda out, x, dim, index: ops.cut(x, dim, _only(index)))


@translates("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def _split(out: Expected, x: Value, _: Any, dim: int) -> list[Value]:
    ends = itertools.accumulate((shape[dim] for shape in out.shapes), initial=0)
    return [ops.cut(x, dim, slice(*pair)) for pair in itertools.pairwise(ends)]


@translates("unbind.int")
def _unbind(out: Expected, x: Value, dim: int) -> list[Value]:
    return [ops.cut(x, dim, _only(i)) for i in range(x.shape[dim])]


@translates("flip")
def _flip(out: Expected, x: Value, dims: list[int]) -> Value:
    for axis in axes_of(x, dims) if dims else ():
        x = ops.cut(x, axis, slice(None, None, -1))
    return x


@translates("cat")
def _cat(out: Expected, parts: list[Value], dim: int) -> Value:
    return ops.concat([ops.cast(part, out.dtype) for part in parts if part.size], dim)


@translates("stack")
def _stack(out: Expected, parts: list[Value], dim: int) -> Value:
    shape = list(out.shape)
    shape[dim] = 1
    return _cat(out, [ops.reshape(part, shape) for part in parts], dim)


@translates("repeat")
def _repeat(out: Expected, x: Value, repeats: list[int]) -> Value:
    extents = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = ops.reshape(x, itertools.chain(*((1, n) for n in extents)))
    return ops.expand(spaced, itertools.chain(*zip(repeats, extents, strict=True)))


@translates("roll")
def _roll(out: Expected, x: Value, shifts: list[int], dims: list[int]) -> Value:
    if not (dims and x.rank):
        return _roll(out, ops.reshape(x, [-1]), shifts, [0])
    totals: dict[int, int] = {}
    for shift, dim in zip(shifts, dims, strict=True):
        totals[dim % x.rank] = totals.get(dim % x.rank, 0) + shift
    extents = x.shape
    tables = {
        a: from_sizes((extents[a], 1), S32, rolled_places, extents[a], n) for a, n in totals.items()
    }
    return ops.resample(x, tables)


@translates("pixel_shuffle")
def _pixel_shuffle(out: Expected, x: Value, factor: int) -> Value:
    blocks = ops.reshape(x, (-1, out.shape[-3], factor, factor, *x.shape[-2:]))
    return ops.transpose(blocks, (0, 1, 4, 2, 5, 3))


@translates("pixel_unshuffle")
def _pixel_unshuffle(out: Expected, x: Value, factor: int) -> Value:
    blocks = ops.reshape(x, (-1, x.shape[-3], out.shape[-2], factor, out.shape[-1], factor))
    return ops.transpose(blocks, (0, 1, 3, 5, 2, 4))


@translates("channel_shuffle")
def _channel_shuffle(out: Expected, x: Value, groups: int) -> Value:
    order = np.arange(x.shape[1]).reshape(groups, -1).T
    return ops.resample(x, {1: order.reshape(-1, 1)})


def _replaced(x: Value, source: Value, dim: int, part: slice) -> Value:
    """`x` with `source` in place of a slice, which is what a write to a view becomes."""
    axis = dim % x.rank
    first, count, step = ops.picked(x.shape[axis], part)
    source = ops.reshape(ops.cast(source, x.dtype), ops.cut(x, axis, part).shape)
    if step == 1:
        before = ops.cut(x, axis, slice(first))
        after = ops.cut(x, axis, slice(first + count, None))
        return ops.concat([each for each in (before, source, after) if each.size], axis)
    picks = from_sizes(
        (x.shape[axis], 1), S32, interleaved_places, x.shape[axis], first, count, step
    )
    return ops.resample(ops.concat([x, source], axis), {axis: picks})


@translates("slice_scatter")
def _slice_scatter(out: Expected, x: Value, source: Value, dim: int, *bounds: int | None) -> Value:
    return _replaced(x, source, dim, slice(*bounds))


@translates("select_scatter")
def _select_scatter(out: Expected, x: Value, source: Value, dim: int, index: int) -> Value:
    return _replaced(x, source, dim, _only(index))


@translates("slice_backward")
def _slice_backward(out: Expected, grad: Value, _: Any, dim: int, *bounds: int) -> Value:
    return _replaced(_filled(0, out), grad, dim, slice(*bounds))


@translates("select_backward")
def _select_backward(out: Expected, grad: Value, _: Any, dim: int, index: int) -> Value:
    return _replaced(_filled(0, out), grad, dim, _only(index))


def _filled(fill: Operand, out: Expected, *_: Any) -> Value:
    element = ops.cast(fill, out.dtype) if isinstance(fill, Value) else number(fill, out.dtype)
    return ops.expand(element, out.shape)


translates("zeros zeros_like new_zeros zero")(partial(_filled, 0))
translates("empty.memory_format empty_like new_empty empty_strided new_empty_strided")(
    partial(_filled, 0)
)
translates("ones ones_like new_ones")(partial(_filled, 1))
translates("scalar_tensor")(lambda out, fill, *_: _filled(fill, out))
translates("full full_like fill.Scalar fill.Tensor")(lambda out, _, fill, *rest: _filled(fill, out))
translates("new_full")(lambda out, x, size, fill, *_: _filled(fill, out))


def _progression(out: Expected, start: float, step: float) -> Value:
    are_whole = isinstance(start, int) and isinstance(step, int)
    require(out.dtype in FLOATS or are_whole, "whole numbers")
    return ops.arange(out.shape[0], start, step, S64 if are_whole else F64)


translates("arange")(lambda out, *_: _progression(out, 0, 1))
translates("arange.start")(lambda out, start, *_: _progression(out, start, 1))
translates("arange.start_step")(lambda out, start, end, step, *_: _progression(out, start, step))


def _triangle(keeps: str, out: Expected, x: Value, diagonal: int) -> Value:
    rows = ops.reshape(ops.arange(x.shape[-2], diagonal), (-1, 1))
    return choose(ops.step(keeps, ops.arange(x.shape[-1]), rows), x, 0)


translates("tril")(partial(_triangle, "le"))
translates("triu")(partial(_triangle, "ge"))
