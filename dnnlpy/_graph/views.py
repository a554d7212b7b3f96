"""Operations that move no data: each gives another geometry to the elements of "src"."""

import abc
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._problems.tensor import Tensor, tensor_of


class Viewed(NamedTuple):
    tensor: Tensor
    offset: int = 0  # of its first element from the source's, in elements


@dataclass(frozen=True)
class View(abc.ABC):
    shape: tuple[int, ...]  # of the result

    @abc.abstractmethod
    def of_tensor(self, src: Tensor) -> Viewed | None:
        """None where no strides describe the result, and the source has to be copied first."""

    @abc.abstractmethod
    def of_array(self, src: NDArray[Any]) -> NDArray[Any]: ...

    def inverse(self, src_shape: tuple[int, ...]) -> "View | None":
        """The view that leads back, if this one keeps each element exactly once."""
        return None


@dataclass(frozen=True)
class Reshape(View):
    def of_tensor(self, src: Tensor) -> Viewed | None:
        if not src.size:
            return Viewed(Tensor(self.shape, (0,) * len(self.shape), src.dtype))
        runs = _runs(src)
        strides: list[int] = []
        left, stride = 1, 0  # what remains of the present run
        for extent in reversed(self.shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if runs and not _divides(extent, left):  # the last run holds all that is left
                return None
            strides.insert(0, stride)
            left //= extent
            stride *= extent
        return Viewed(tensor_of(self.shape, tuple(strides), src.dtype))

    def of_array(self, src: NDArray[Any]) -> NDArray[Any]:
        return src.reshape(self.shape)

    def inverse(self, src_shape: tuple[int, ...]) -> View:
        return Reshape(src_shape)


def _divides(extent: int, whole: int) -> bool:
    """Whether the division is exact in every call.

    A free size that divides only in this call does not count, which costs at most a copy.
    """
    return sizes.are_same(whole % extent, 0)


def _runs(tensor: Tensor) -> list[tuple[int, int]]:
    """The extent and stride of each run of axes that can be read as one axis."""
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(tensor.shape, tensor.strides, strict=True):
        if extent == 1:
            continue
        joins = bool(runs) and sizes.are_same(runs[-1][1], extent * stride)
        runs.append((extent * runs.pop()[0] if joins else extent, stride))
    return runs


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]

    def of_tensor(self, src: Tensor) -> Viewed:
        return Viewed(src.permute(*self.order))

    def of_array(self, src: NDArray[Any]) -> NDArray[Any]:
        return src.transpose(self.order)

    def inverse(self, src_shape: tuple[int, ...]) -> View:
        return Transpose(src_shape, tuple(map(self.order.index, range(len(self.order)))))


@dataclass(frozen=True)
class Slice(View):
    """Along each axis, element `i` is the source's `start + i * step`."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def of_tensor(self, src: Tensor) -> Viewed:
        strides = tuple(a * b for a, b in zip(src.strides, self.steps, strict=True))
        offset = sum(a * b for a, b in zip(src.strides, self.starts, strict=True))
        tensor = tensor_of(self.shape, strides, src.dtype)
        return Viewed(tensor, offset if math.prod(self.shape) else 0)

    def of_array(self, src: NDArray[Any]) -> NDArray[Any]:
        from_start = tuple(map(slice, self.starts, [None] * src.ndim, self.steps))
        return src[from_start][tuple(map(slice, self.shape))]


@dataclass(frozen=True)
class Expand(View):
    """Broadcasts the source to `shape`."""

    def of_tensor(self, src: Tensor) -> Viewed:
        return Viewed(src.broadcast(self.shape, "an expanded array"))

    def of_array(self, src: NDArray[Any]) -> NDArray[Any]:
        return np.broadcast_to(src, self.shape)


@dataclass(frozen=True)
class Frames(View):
    """The source's `axis` becomes two, whose element (i, j) is its `i * step + j`."""

    axis: int
    step: int

    def of_tensor(self, src: Tensor) -> Viewed:
        before, rest = src.strides[: self.axis], src.strides[self.axis :]
        return Viewed(tensor_of(self.shape, (*before, rest[0] * self.step, *rest), src.dtype))

    def of_array(self, src: NDArray[Any]) -> NDArray[Any]:
        every = np.lib.stride_tricks.sliding_window_view(src, self.shape[self.axis + 1], self.axis)
        picked = (*[slice(None)] * self.axis, slice(None, None, self.step))
        return np.moveaxis(every[picked], -1, self.axis + 1)
