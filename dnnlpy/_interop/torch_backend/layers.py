"""Lowered layers as they run. A source, operand or `out` is a tensor or one of our arrays."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..._functional import layers as functions
from ..._primitives import arrays, objects
from ..._problems import types
from ..._problems.tensor import Spec, dense_strides
from ..._problems.window import Window
from ..._runtime.array import geometry
from ...post import PostOp
from .weights import PackedWeights

Shape = tuple[int, ...]


class Settings(NamedTuple):
    device: Any
    algorithm: str


def new_tensor(shape: Sequence[int], dtype: Any, layout: str) -> torch.Tensor:
    strides = dense_strides(Spec(tuple(shape), np.uint8, layout))
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


class Layer(abc.ABC):
    writes_tensor = False  # whether `out` must be a tensor, which can be sliced

    def __init__(self, **keywords: Any) -> None:
        self.keywords = keywords
        self.post_ops: list[PostOp | Callable[[Any], PostOp]] = []  # a function takes an operand

    @abc.abstractmethod
    def shape(self, src: Shape, weights: Shape) -> Shape:
        """The result's."""

    @abc.abstractmethod
    def run(self, src: Any, parameters: list[Any], operands: list[Any], out: Any) -> None: ...

    def _options(self, operands: Sequence[Any]) -> dict[str, Any]:
        rest = iter(operands)
        post_ops = [op if isinstance(op, PostOp) else op(next(rest)) for op in self.post_ops]
        return self.keywords | {"post_ops": post_ops}


class Weighted(Layer):
    """`roles` names the parameters of a call: "weight", "bias", and those of a batch norm."""

    _function: Callable[..., Any]
    _primitive: Callable[..., Any]

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.roles: list[str] = []
        self.epsilon = 0.0
        self.packed: PackedWeights | None = None

    def run(self, src: Any, parameters: list[Any], operands: list[Any], out: Any) -> None:
        def pack() -> Any:
            # The primitive holds on to its example operands, so it gets blank ones.
            blanks = [arrays.host_empty(_spec(operand)) for operand in operands]
            layout = {} if isinstance(self, Linear) else {"layout": _spec(out).layout}
            return self._primitive(src, *self._fold(parameters), **self._options(blanks), **layout)

        if self.packed:
            self.packed.get(parameters, pack)(src, *operands, out=out)
        else:
            self._function(src, *self._fold(parameters), **self._options(operands), out=out)

    def _fold(self, parameters: list[Any]) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """The weights and the bias. This is in NumPy, since PyTorch would start its threads."""
        given = {
            role: np.asarray(arrays.view(role, tensor))
            for role, tensor in zip(self.roles, parameters, strict=True)
        }
        weights = self._arranged(given["weight"])
        if "mean" not in given:
            return weights, given.get("bias")
        wide = {role: a.astype(types.F64) for role, a in given.items() if role != "weight"}
        with np.errstate(all="ignore"):  # PyTorch, too, gives NaN without a word
            scale = wide.get("gain", 1) / np.sqrt(wide["variance"] + self.epsilon)
            bias = (wide.get("bias", 0) - wide["mean"]) * scale + wide.get("shift", 0)
            summed = types.F64 if weights.dtype == types.F64 else types.F32
            factors = self._per_weight(scale.astype(summed), weights.shape)
            return weights.astype(summed, copy=False) * factors, bias.astype(summed)

    def _arranged(self, weights: NDArray[Any]) -> NDArray[Any]:
        return weights

    @abc.abstractmethod
    def _per_weight(self, scale: NDArray[Any], weights: Shape) -> NDArray[Any]:
        """A value for each of the result's channels, so that it broadcasts against the weights."""


class Convolution(Weighted):
    _function = staticmethod(functions.conv)
    _primitive = objects.Convolution

    def shape(self, src: Shape, weights: Shape) -> Shape:
        return src[0], weights[0], *_extents(src, weights[2:], self.keywords)

    def _per_weight(self, scale: NDArray[Any], weights: Shape) -> NDArray[Any]:
        return scale.reshape(-1, *[1] * (len(weights) - 1))


class ConvolutionTranspose(Weighted):
    _function = staticmethod(functions.conv_transpose)
    _primitive = objects.ConvolutionTranspose

    def shape(self, src: Shape, weights: Shape) -> Shape:
        channels = weights[1] * self.keywords["groups"]
        return src[0], channels, *_extents(src, weights[2:], self.keywords)

    def _per_weight(self, scale: NDArray[Any], weights: Shape) -> NDArray[Any]:
        by_group = scale.reshape(-1, weights[1], *[1] * (len(weights) - 2))
        return by_group.repeat(weights[0] // len(by_group), axis=0)


class Linear(Weighted):
    _function = staticmethod(functions.matmul)
    _primitive = objects.Matmul
    transposed = False  # whether the weights come as (outputs, inputs)

    def shape(self, src: Shape, weights: Shape) -> Shape:
        return src[0], weights[0 if self.transposed else 1]

    def _arranged(self, weights: NDArray[Any]) -> NDArray[Any]:
        return weights.T if self.transposed else weights

    def _per_weight(self, scale: NDArray[Any], weights: Shape) -> NDArray[Any]:
        return scale


class Pooling(Layer):
    def __init__(self, pool: Callable[..., Any], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._pool = pool

    def shape(self, src: Shape, weights: Shape) -> Shape:
        return *src[:2], *_extents(src, tuple(self.keywords["kernel"]), self.keywords)

    def run(self, src: Any, parameters: list[Any], operands: list[Any], out: Any) -> None:
        self._pool(src, **self._options(operands), out=out)


class AdaptivePooling(Pooling):
    """Pools to these `extents`. With none, as a mean does, the spatial axes are pooled away."""

    def __init__(self, pool: Callable[..., Any], extents: Sequence[int], **keywords: Any) -> None:
        super().__init__(pool, **keywords)
        self._extents = tuple(extents)

    def shape(self, src: Shape, weights: Shape) -> Shape:
        return *src[:2], *self._extents

    def run(self, src: Any, parameters: list[Any], operands: list[Any], out: Any) -> None:
        if not self._extents:
            out = out.view(*out.shape, *[1] * (src.ndim - 2))
        for phase in itertools.product(*map(phases, src.shape[2:], out.shape[2:])):
            cuts, kernel, stride, padding = zip(*phase, strict=True)
            part = out[..., *cuts] if self.writes_tensor else out
            options = self._options(operands)
            self._pool(src, kernel, stride=stride, padding=padding, **options, out=part)


@functools.lru_cache(maxsize=256)
def phases(src: int, dst: int) -> list[tuple[slice, int, int, tuple[int, int]]]:
    """Adaptive windows as ordinary poolings: (their results, kernel, stride, padding).

    Window `i` reaches from `floor(i * src / dst)` to `ceil((i + 1) * src / dst)`, so the windows
    repeat, shifted, `gcd(src, dst)` times.
    """
    repeats = math.gcd(src, dst)
    period, stride = dst // repeats, src // repeats
    windows = [(i * src // dst, -(-(i + 1) * src // dst)) for i in range(period)]
    return [
        (slice(i, None, period), stop - start, stride, (-start, stop - stride))
        for i, (start, stop) in enumerate(windows)
    ]


def _extents(src: Shape, kernel: Shape, keywords: dict[str, Any]) -> list[int]:
    window = Window.parse(
        keywords["stride"], keywords["padding"], keywords.get("dilation", 1),
        keywords.get("ceil_mode", False), keywords.get("output_padding", 0),
    )  # fmt: skip
    return [axis.dst for axis in window.axes(src[2:], kernel, "output_padding" in keywords)]


def _spec(array: Any) -> Spec:
    view = geometry(arrays.view("array", array))
    return Spec(view.shape, view.dtype, view.layout)
