"""The loops of a reduction: its axes in the order of memory, merged, and padded to a fixed rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ... import _sizes as sizes
from ..._problems.reduce import row_shape
from ..._problems.tensor import Tensor, tensor_of
from .._plan import Tensors

_KEPT_AXES = 3  # a nest has at least so many, so that few problems differ in rank


class Nest(NamedTuple):
    """Views of one shape. The first `kept` axes tell the rows apart, and the rest are reduced."""

    tensors: dict[str, Tensor]
    kept: int

    @classmethod
    def of(cls, tensors: Tensors, axes: tuple[int, ...]) -> "Nest":
        """Each tensor has the shape of "src", or one element along some of its axes."""
        shape = tensors["src"].shape
        views = {name: _repeated(view, shape) for name, view in tensors.items()}
        order = memory_order(tensors["src"])
        kept = _merged(views, [axis for axis in order if axis not in axes], _KEPT_AXES)
        reduced = _merged(views, [axis for axis in order if axis in axes], 1)
        extents = tuple(extent for extent, _ in kept + reduced)
        merged = {
            name: Tensor(extents, tuple(strides[i] for _, strides in kept + reduced), view.dtype)
            for i, (name, view) in enumerate(views.items())
        }
        return cls(merged, len(kept))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors["src"].shape

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self.kept])

    @property
    def length(self) -> int:
        """The number of elements in a row."""
        return math.prod(self.shape[self.kept :])


def _repeated(view: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A free extent keeps its stride, so that it leaves no guard where it may be 1."""
    axes = zip(view.shape, view.strides, strict=True)
    return Tensor(shape, tuple(0 if sizes.are_same(n, 1) else step for n, step in axes), view.dtype)


def memory_order(src: Tensor) -> list[int]:
    """The axes that do not have exactly one element, from the largest stride to the smallest."""
    axes = [axis for axis, extent in enumerate(src.shape) if not sizes.are_same(extent, 1)]
    return sorted(axes, key=lambda axis: -abs(sizes.typical(src.strides[axis])) or -math.inf)


def one_for_each_row(src: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A dense array for a value of each row, whose axes lie in the order of the source's."""
    shape = row_shape(src.shape, axes)
    return _dense(src._replace(shape=shape), memory_order(src))


def indices_in_rows(src: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A view of no memory, in which an element's offset is its row-major index in its row."""
    return _dense(src, axes)


def _dense(like: Tensor, order: Sequence[int]) -> Tensor:
    strides = [0] * len(like.shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= like.shape[axis]
    return tensor_of(like.shape, tuple(strides), like.dtype)


def _merged(views: Tensors, axes: list[int], rank: int) -> list[tuple[int, tuple[int, ...]]]:
    """The extent of each of at least `rank` loops over these axes, and its stride in each view."""
    loops: list[tuple[int, tuple[int, ...]]] = []
    for axis in axes:
        extent = views["src"].shape[axis]
        strides = tuple(view.strides[axis] for view in views.values())
        if loops and sizes.are_same(loops[-1][1], tuple(stride * extent for stride in strides)):
            extent *= loops.pop()[0]
        loops.append((extent, strides))
    return [(1, (0,) * len(views))] * (rank - len(loops)) + loops
