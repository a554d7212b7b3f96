"""Pooling and its gradients: from options and shapes to problems."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from . import types
from .arguments import Ints
from .epilogue import Step, fuse, operand_views
from .problem import Description, Pool
from .result import Result, require_shape, require_spatial
from .tensor import Tensor
from .types import F32, F64, S32, S64, DType
from .window import Axis, Window

# A 32-bit sum is divided in float32. Up to this size, that still rounds to the right integer.
_MAX_NARROW_SUM = 2**23
# The kind of a `Pool` that is "max", except that its index points at a window's last NaN.
MAX_LAST_NAN = "max_last_nan"


@dataclass(frozen=True)
class _PoolingLayer:
    kind: str
    kernel: Ints
    window: Window
    count_padding: bool
    result: Result

    def geometry(self, src: tuple[int, ...], name: str) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
        require_spatial(name, src)
        axes = self.window.axes(src[2:], self.kernel)
        return axes, (*src[:2], *(axis.dst for axis in axes))

    def sum_type(self, src: DType, axes: tuple[Axis, ...]) -> DType:
        """The type of a window's maximum or sum. For integers it is wide enough to be exact."""
        if src in types.FLOATS:
            return F64 if src == F64 else F32
        largest = math.prod(axis.kernel for axis in axes) * 256**src.itemsize
        return S32 if self.kind == "max" or largest <= _MAX_NARROW_SUM else S64


@dataclass(frozen=True)
class Forward(_PoolingLayer):
    post_ops: tuple[Step, ...]
    return_indices: bool
    src_name: str = "x"
    last_nan_wins: bool = False  # the index is that of a window's last NaN, as in PyTorch

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": self.src_name}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = inputs["src"]
        axes, shape = self.geometry(src.shape, self.src_name)
        types.require(self.src_name, src.dtype, types.SOURCES)
        summed = self.sum_type(src.dtype, axes)
        dtype = self.result.type(inputs, src.dtype)
        pooled = {S32: F32, S64: F64}.get(summed, summed) if self.kind == "avg" else summed
        epilogue = fuse(inputs, self.post_ops, pooled, dtype)
        mode = self.window.mode_for(axes)
        count_padding = self.count_padding or mode != "zeros"
        kind = MAX_LAST_NAN if self.return_indices and self.last_nan_wins else self.kind
        problem = Pool(kind, shape[0], shape[1], axes, count_padding, False, summed, epilogue, mode)
        results = {"dst": self.result.spec(shape, dtype, src)}
        if self.return_indices:
            results["indices"] = self.result.spec(shape, S64, src)
        views = {"src": src} | operand_views(epilogue, inputs, shape, channel_axis=1)
        return Description(problem, views, results)


@dataclass(frozen=True)
class Backward(_PoolingLayer):
    src_shape: tuple[int, ...]
    post_ops: tuple[Step, ...] = ()

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "grad_y"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        grad = inputs["src"]
        axes, shape = self.geometry(self.src_shape, "src_shape")
        require_shape("grad_y", grad.shape, shape)
        types.require("grad_y", grad.dtype, types.FLOATS)
        views = {"src": grad}
        if self.kind == "max":
            views["indices"] = inputs["indices"]
            require_shape("indices", views["indices"].shape, shape)
            types.require("indices", views["indices"].dtype, (S64, S32))
        summed = self.sum_type(grad.dtype, axes)
        dtype = self.result.type(inputs, grad.dtype)
        epilogue = fuse(inputs, self.post_ops, summed, dtype)
        views |= operand_views(epilogue, inputs, self.src_shape, channel_axis=1)
        problem = Pool(
            self.kind, shape[0], shape[1], tuple(axis.reversed() for axis in axes),
            self.count_padding, True, summed, epilogue,
        )  # fmt: skip
        return Description(problem, views, {"dst": self.result.spec(self.src_shape, dtype, grad)})
