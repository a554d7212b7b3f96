"""The geometry of arrays, apart from their memory."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _sizes as sizes
from . import arguments, types
from .types import DType

LAYOUTS = ("plain", "channels_last")


class Tensor(NamedTuple):
    """A view of memory. Strides count elements, and are 0 on axes with one element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> str:
        """Channels-last where there are several channels and theirs is the smallest stride."""
        if len(self.shape) < 3 or self.shape[1] <= 1 or not self.strides[1]:
            return "plain"
        strides = [abs(sizes.typical(stride)) for stride in self.strides]
        return "channels_last" if strides[1] == min(filter(None, strides)) else "plain"

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that the view touches, as offsets [low, high) from its first element."""
        if not self.size:
            return 0, 0
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + 1
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def overlaps_itself(self) -> bool:
        """Whether the axes fail to nest, so that two elements may share an address."""
        reach = 0
        axes = zip(map(abs, self.strides), self.shape, strict=True)
        for stride, extent in sorted(axes, key=lambda axis: sizes.example(axis[0])):
            if extent > 1 and stride <= reach:
                return self.size > 0
            reach += stride * (extent - 1)
        return False

    def broadcast(self, shape: tuple[int, ...], name: str) -> "Tensor":
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(
            have not in (1, want) for have, want in zip(self.shape, shape[extra:], strict=True)
        ):
            raise ValueError(f"{name} has shape {self.shape}, which does not broadcast to {shape}")
        return Tensor(shape, (0,) * extra + self.strides, self.dtype)

    def insert_axes(self, *axes: int) -> "Tensor":
        """The same view, with axes of one element at these ascending places of the result."""
        shape, strides = list(self.shape), list(self.strides)
        for axis in axes:
            shape.insert(axis, 1)
            strides.insert(axis, 0)
        return Tensor(tuple(shape), tuple(strides), self.dtype)

    def split_first(self, parts: int) -> "Tensor":
        """The same view, with its first axis split into `parts` by the rest."""
        rest = self.shape[0] // parts
        strides = (self.strides[0] * rest, *self.strides)
        return Tensor((parts, rest, *self.shape[1:]), strides, self.dtype)

    def permute(self, *order: int) -> "Tensor":
        shape = tuple(self.shape[axis] for axis in order)
        return Tensor(shape, tuple(self.strides[axis] for axis in order), self.dtype)


@dataclass(frozen=True, init=False)
class Spec:
    """The shape, element type and layout of a dense array."""

    shape: tuple[int, ...]
    dtype: DType
    layout: str

    def __init__(self, shape: Any, dtype: Any, layout: str = "plain") -> None:
        object.__setattr__(self, "shape", arguments.shape("shape", shape))
        object.__setattr__(self, "dtype", types.parse(dtype, types.ALL))
        object.__setattr__(self, "layout", arguments.choice("layout", layout, LAYOUTS))
        if layout == "channels_last" and len(self.shape) < 2:
            raise ValueError(f"layout 'channels_last' needs a channel axis; shape is {self.shape}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.shape, self.dtype.name, self.layout)


Spec.__module__ = "dnnlpy"  # pickles name the public place


def with_axis(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    """A shape, or the like, with another value on one axis."""
    return (*values[:axis], value, *values[axis + 1 :])


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """As NumPy's, which takes no free size, and misreports a shape that no memory could hold."""
    rank = max(map(len, shapes))
    extents = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        first, *others = sorted([n for n in column if n != 1] or [1], key=sizes.is_free)
        if first < 0 or any(extent != first for extent in others):
            listed = " and ".join(map(str, shapes))
            raise ValueError(f"the shapes {listed} do not broadcast together")
        extents.append(first)
    return tuple(extents)


def dense_strides(spec: Spec) -> tuple[int, ...]:
    order = list(range(len(spec.shape)))
    if spec.layout == "channels_last":
        order.append(order.pop(1))
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(spec.shape[axis], 1)
    return tuple(strides)


def tensor_of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Tensor:
    return Tensor(
        shape, tuple(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)), dtype
    )


def dense(spec: Spec) -> Tensor:
    return tensor_of(spec.shape, dense_strides(spec), spec.dtype)
