"""Recasts the pooling of planes, so that the kernel's lanes run along the rows of the result.

The windows of a row that meet no padding all look alike, and so can stand in for channels. Each
sum keeps the order of its terms.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Pool
from ...._problems.tensor import Tensor, tensor_of
from ...._problems.window import Axis
from ..._plan import Place, Tensors, ceil_div
from ..shared.lanes import reading_speed

_LEAST_TERMS = 2**16  # speeding up less work would not repay a build


class PoolPart(NamedTuple):
    """A pooling problem on views of another's arrays."""

    problem: Pool
    tensors: Tensors
    places: dict[str, Place]
    along_rows: bool = False


def parts(problem: Pool, tensors: Tensors, lanes: int) -> list[PoolPart]:
    """The inner columns and the borders of the result, or else the problem as it is."""
    axis = problem.axes[-1]
    begin = sizes.maximum(ceil_div(axis.before, axis.stride), 0)
    real_end = axis.src + sizes.minimum(axis.after, 0)
    end = sizes.minimum((real_end + axis.before - axis.span) // axis.stride + 1, axis.dst)
    if not _gains(problem, tensors, end - begin, lanes) or end <= begin:
        return [PoolPart(problem, tensors, {})]
    borders = (_columns(problem, tensors, *ends) for ends in ((0, begin), (end, axis.dst)))
    inner = _as_channels(_columns(problem, tensors, begin, end))
    return [inner, *(border for border in borders if border.tensors["dst"].size)]


def _gains(problem: Pool, tensors: Tensors, columns: int, lanes: int) -> bool:
    terms = sizes.typical(tensors["dst"].size * math.prod(axis.kernel for axis in problem.axes))
    if (
        problem.backward
        or "indices" in tensors
        or terms < _LEAST_TERMS
        or sizes.typical(columns) < 1
    ):
        return False
    strides = tensors["src"].strides
    by_rows = reading_speed(columns, strides[-1] * problem.axes[-1].stride, lanes)
    by_channels = reading_speed(problem.channels, strides[1], lanes)
    stores_rows = tensors["dst"].strides[-1] == 1
    return by_rows * (1.5 if stores_rows else 1) > by_channels


def _results(problem: Pool) -> tuple[str, ...]:
    return ("dst", *problem.epilogue.operands)


def _columns(problem: Pool, tensors: Tensors, begin: int, end: int) -> PoolPart:
    axis = problem.axes[-1]
    axis = axis._replace(dst=end - begin, before=axis.before - begin * axis.stride)
    views = dict(tensors)
    places = {}
    for name in _results(problem):
        whole = tensors[name]
        views[name] = whole._replace(shape=(*whole.shape[:-1], axis.dst))
        places[name] = Place(name, begin * whole.strides[-1] * whole.dtype.itemsize)
    return PoolPart(replace(problem, axes=(*problem.axes[:-1], axis)), views, places)


def _as_channels(part: PoolPart) -> PoolPart:
    """The axes become (batch, columns, channels, *others, the elements of a window's row)."""
    problem, tensors, places, _ = part
    *others, axis = problem.axes

    def recast(tensor: Tensor, stride: int, span: int) -> Tensor:
        (batch, *middle, _), (outer, *steps, step), dtype = tensor
        shape = (batch, axis.dst, *middle, span)
        return tensor_of(shape, (outer, step * stride, *steps, step), dtype)

    src = tensors["src"]
    views = {name: recast(tensors[name], 1, 1) for name in _results(problem)}
    views["src"] = recast(src, axis.stride, axis.span)
    start = Place("src", -axis.before * src.strides[-1] * src.dtype.itemsize)
    channels = Axis(problem.channels, problem.channels, 1, 1, 1, 0, 0)
    window = axis._replace(src=axis.span, dst=1, stride=1, before=0, after=0)
    recast_problem = replace(problem, channels=axis.dst, axes=(channels, *others, window))
    return PoolPart(recast_problem, views, places | {"src": start}, along_rows=True)
