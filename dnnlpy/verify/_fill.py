"""Seeded arrays of small integers, in the layouts that a problem asks for."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dnnlpy as dn

from .._benchdnn.case import Case
from .._benchdnn.shapes import Shape
from .._benchdnn.tags import AxisOrder, axis_order
from .._benchdnn.values import INTEGERS, OperandEntry
from .._problems.types import BY_NAME
from ._data import BIAS, Range, narrowed, product_fill

Array = NDArray[Any]

# The filler between the rows of a matrix with a leading dimension. It fits in every type.
GAP = 85


class Filler:
    """Fills a problem's arrays; the same problem always gets the same data.

    `halvings` narrows the ranges of source and weights. Timing uses a `dense` source.
    """

    def __init__(self, case: Case, *, halvings: int = 0, dense: bool = False) -> None:
        self._rng = np.random.default_rng(zlib.crc32(str(case).encode()))
        self._halvings = halvings
        self._dense = dense

    def uniform(self, shape: Shape, type_name: str, limits: Range, order: AxisOrder) -> Array:
        return self._arrange(self._draw(shape, limits), type_name, order)

    def narrowable(self, shape: Shape, type_name: str, limits: Range, order: AxisOrder) -> Array:
        return self.uniform(shape, type_name, narrowed(limits, self._halvings), order)

    def factors(
        self,
        shapes: tuple[Shape, Shape],
        types: tuple[str, str, str],
        orders: tuple[AxisOrder, AxisOrder],
        n_acc: int,
        zero_point: Array | int = 0,
    ) -> tuple[Array, Array]:
        """A sparse source and dense weights whose sums of `n_acc` products are exact.

        The source's values lie around `zero_point`, as far as its type reaches.
        """
        src_type, weight_type, dst_type = types
        if dst_type in ("s32", "f64") and src_type not in (*INTEGERS, "f64"):
            dst_type = "f32"  # the sum has fewer digits than the result
        src_range, weight_range, density = product_fill(
            src_type, weight_type, dst_type, max(n_acc, 1), self._halvings
        )
        src = self._draw(shapes[0], src_range)
        if density < 1 and src.size and not self._dense:
            kept = self._rng.integers(round(1 / density), size=src.shape, dtype=np.uint32) == 0
            kept.flat[-1] = True  # so that a kernel which drops the last element is caught
            src[src == 0] = src_range[1]
            src *= kept
        if src_type in INTEGERS and np.any(zero_point):
            held = np.iinfo(BY_NAME[src_type])
            centre = np.clip(zero_point, held.min, held.max).astype(np.int16)
            src = np.clip(src + centre, held.min, held.max)
        weights = self.uniform(shapes[1], weight_type, weight_range, orders[1])
        return self._arrange(src, src_type, orders[0]), weights

    def operand(self, op: str, operand: OperandEntry, dst: Shape, dst_order: AxisOrder) -> Array:
        """A post-op's array. Factors are powers of two, so that their arithmetic is exact."""
        shape = tuple(size if operand.mask >> axis & 1 else 1 for axis, size in enumerate(dst))
        values = self._draw(shape, BIAS[operand.type])
        if op in ("mul", "div", "prelu"):
            least = 1 if operand.type in INTEGERS else -2
            powers = 2.0 ** self._rng.integers(least, 3, shape, np.int8).astype(np.float32)
            values = np.where(values < 0, -powers, powers)
        elif op == "select":
            values *= self._draw(shape, (0, 1))
        order = axis_order(operand.tag, len(dst)) if operand.tag else dst_order
        return self._arrange(values, operand.type, order)

    def winners(
        self, x: Array, dst: Shape, order: AxisOrder, kernel: Shape, options: dict[str, Any]
    ) -> Array:
        """The indices of a max pooling, for its backward pass."""
        outs = blank(dst, x.dtype, order), blank(dst, np.int64, order)
        dn.max_pool(x, kernel, **options, return_indices=True, out=outs, device="reference")
        return outs[1]

    def scales(self, channels: int) -> Array:
        return self._rng.choice(np.array([0.25, 0.5, 1, 2], np.float32), channels)

    def zero_points(self, channels: int) -> Array:
        return self._rng.integers(0, 4, channels, np.int32)

    def _draw(self, shape: Shape, limits: Range) -> Array:
        return self._rng.integers(*limits, shape, np.int16, endpoint=True)

    def _arrange(self, values: Array, type_name: str, order: AxisOrder) -> Array:
        array = blank(values.shape, BY_NAME[type_name], order)
        array[...] = values
        return array


class Unfilled(Filler):
    """Arrays whose memory is never touched, for calls that run nothing."""

    def uniform(self, shape: Shape, type_name: str, limits: Range, order: AxisOrder) -> Array:
        return blank(shape, BY_NAME[type_name], order)

    def factors(
        self,
        shapes: tuple[Shape, Shape],
        types: tuple[str, str, str],
        orders: tuple[AxisOrder, AxisOrder],
        n_acc: int,
        zero_point: Array | int = 0,
    ) -> tuple[Array, Array]:
        src, weights = (blank(shapes[i], BY_NAME[types[i]], orders[i]) for i in (0, 1))
        return src, weights

    def winners(
        self, x: Array, dst: Shape, order: AxisOrder, kernel: Shape, options: dict[str, Any]
    ) -> Array:
        return blank(dst, np.int64, order)


def blank(shape: Shape, dtype: Any, order: AxisOrder) -> Array:
    """Zeros whose axes lie in memory in this order."""
    return np.zeros([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def with_strides(values: Array, strides: Shape) -> Array:
    """A copy with these strides in elements, and GAP between. No strides change nothing."""
    if not strides or not values.size:
        return values
    size = 1 + sum((extent - 1) * step for extent, step in zip(values.shape, strides, strict=True))
    memory = np.full(size, GAP, values.dtype)
    steps = [step * values.itemsize for step in strides]
    spread: Array = np.ndarray(values.shape, values.dtype, memory, strides=steps)
    spread[...] = values
    return spread


def with_row_pitch(matrices: Array, pitch: int) -> Array:
    """A copy whose rows are `pitch` elements apart, with GAP between. Pitch 0 changes nothing."""
    if not pitch:
        return matrices
    rows = np.full((*matrices.shape[:-1], pitch), GAP, matrices.dtype)[..., : matrices.shape[-1]]
    rows[...] = matrices
    return rows
