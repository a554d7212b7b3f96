"""Softmax, layer norm and group norm: from options and shapes to problems."""

from collections.abc import Mapping
from dataclasses import dataclass

from .elementwise import map_operands, stored_type
from .epilogue import Chain, Epilogue, fuse, per_channel
from .problem import Description
from .reduce import OnRows, Reduction, converted_to, float_type, source
from .result import Result
from .tensor import Tensor, tensor_of
from .types import FLOATS

_AFFINE = {"scale": "weight", "bias": "bias"}  # the optional inputs, and what callers call them


@dataclass(frozen=True)
class _Normalisation(OnRows):
    result: Result
    post_ops: Chain

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x", **_AFFINE}

    def _epilogue(self, inputs: Mapping[str, Tensor]) -> Epilogue:
        src = inputs["src"].dtype
        dtype = stored_type(self.result, inputs, src if src in FLOATS else float_type(src))
        return fuse(inputs, self.post_ops, float_type(src), dtype)

    def _description(
        self, inputs: Mapping[str, Tensor], kind: str, axes: tuple[int, ...], eps: float = 0.0
    ) -> Description:
        src = source(inputs, axes)
        epilogue = self._epilogue(inputs)
        affine = {
            name: inputs[name].broadcast(src.shape, label)
            for name, label in _AFFINE.items()
            if name in inputs
        }
        views = map_operands(epilogue, {**inputs, **affine}, src.shape)
        problem = Reduction(kind, axes, converted_to(float_type(src.dtype)), epilogue, eps)
        spec = self.result.spec(src.shape, epilogue.dst_type, src)
        return Description(problem, {"src": src, **views}, {"dst": spec})


@dataclass(frozen=True)
class Softmax(_Normalisation):
    axis: int
    log: bool

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        return self._description(inputs, "log_softmax" if self.log else "softmax", (self.axis,))


@dataclass(frozen=True)
class LayerNorm(_Normalisation):
    """RMS norm unless `centred`. The optional "scale" and "bias" broadcast to the result."""

    axes: tuple[int, ...]
    eps: float
    centred: bool = True

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        kind = "norm" if self.centred else "rms_norm"
        return self._description(inputs, kind, self.axes, self.eps)


@dataclass(frozen=True)
class GroupNorm(_Normalisation):
    """Of (N, C, *spatial). The optional "scale" and "bias" hold a value for each channel.

    Its problem is a layer norm of views whose channel axis is split into the groups.
    """

    groups: int
    eps: float

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        shape = inputs["src"].shape
        if len(shape) < 2:
            raise ValueError(f"x has shape {shape}; it must have a batch axis and a channel axis")
        if shape[1] % self.groups:
            raise ValueError(f"groups={self.groups} must divide the {shape[1]} channels of x")
        affine = {
            name: per_channel(inputs[name], shape[1], label).insert_axes(*range(1, len(shape) - 1))
            for name, label in _AFFINE.items()
            if name in inputs
        }
        whole = self._description({**inputs, **affine}, "norm", ())
        views = {name: self._grouped(view) for name, view in whole.inputs.items()}
        prologue = converted_to(float_type(inputs["src"].dtype))
        axes = tuple(range(2, len(shape) + 1))
        problem = Reduction("norm", axes, prologue, self._epilogue(inputs), self.eps)
        return Description(problem, views, whole.results, {"dst": self._grouped})

    def _grouped(self, view: Tensor) -> Tensor:
        batch, channels, *spatial = view.shape
        members = channels // self.groups
        strides = (view.strides[0], view.strides[1] * members, *view.strides[1:])
        return tensor_of((batch, self.groups, members, *spatial), strides, view.dtype)
