"""The one epilogue that ends every forward kernel: scales, bias, post-ops, conversion, store."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._problems.epilogue import Epilogue
from .._problems.tensor import Tensor
from ..ir import _dsl as ir
from ._plan import Tensors, strides_of
from ._types import SCALARS


class Access(NamedTuple):
    """What a kernel assumes of a tensor: its type, and the strides that are 0 or 1."""

    name: str
    scalar: ir.Scalar
    strides: tuple[int | None, ...]  # None is a kernel argument

    @classmethod
    def of(cls, name: str, tensor: Tensor, lane_axis: int) -> "Access":
        """Fixes only what pays: the stride between lanes, and being the same at every pixel."""
        axes = range(len(tensor.shape))
        strides: list[int | None] = [None for _ in axes]
        if name in _PER_CHANNEL and not any(tensor.strides[a] for a in axes if a != lane_axis):
            strides = [0 for _ in axes]
        step = tensor.strides[lane_axis] if tensor.shape[lane_axis] > 1 else 1
        strides[lane_axis] = step if step in (0, 1) else None
        return cls(name, SCALARS[tensor.dtype], tuple(strides))

    def bind(self, k: ir.Builder) -> tuple[ir.Buffer, list[ir.Expr]]:
        passed = strides_of(k, self.name, len(self.strides))
        strides = [
            argument if known is None else ir.Const(known, argument.type)
            for known, argument in zip(self.strides, passed, strict=True)
        ]
        return k.buffer(self.name, self.scalar), strides


_PER_CHANNEL = ("bias", "scale", "dst_scale", "dst_zero_point")


class Fusion(NamedTuple):
    """The part of an epilogue that is compiled in. Its `alpha`s and `beta`s are arguments."""

    steps: tuple[tuple[str, tuple[str, ...]], ...]
    math: ir.Scalar
    tensors: tuple[Access, ...]  # "dst" and the operands
    lane_axis: int

    @classmethod
    def of(cls, epilogue: Epilogue, tensors: Tensors, lane_axis: int) -> "Fusion":
        steps = tuple(
            ("leaky_relu" if step.op == "relu" and step.alpha else step.op, step.operands)
            for step in epilogue.steps
        )
        accesses = (Access.of(n, tensors[n], lane_axis) for n in ("dst", *epilogue.operands))
        return cls(steps, SCALARS[epilogue.math_type], tuple(accesses), lane_axis)

    def offsets(self, k: ir.Builder, position: Sequence[ir.Value]) -> dict[str, ir.Expr]:
        """Where an element of the result, given by all its coordinates, lies in each tensor."""
        return {access.name: ir.dot(position, access.bind(k)[1]) for access in self.tensors}

    @property
    def is_light(self) -> bool:
        """Whether it takes only a few instructions a vector, so that unrolling it is cheap."""
        dense = all(access.strides[self.lane_axis] is not None for access in self.tensors)
        cheap = all(op in ("add", "mul", "relu", "clip", "sum") for op, _ in self.steps)
        return dense and cheap and len(self.steps) <= 4 and self.math.size == 4

    @property
    def along_rows(self) -> bool:
        """Of a convolution: whether the lanes are pixels, and not channels."""
        return self.lane_axis > 1

    @property
    def varying(self) -> list[str]:
        """The tensors whose offset depends on more than the lane axis."""
        return [
            access.name
            for access in self.tensors
            if any(s != 0 for axis, s in enumerate(access.strides) if axis != self.lane_axis)
        ]

    def along_lanes(
        self, k: ir.Builder, offsets: Mapping[str, ir.Expr], distance: ir.Value
    ) -> dict[str, ir.Expr]:
        """Those offsets, moved along the lane axis. Any that is left out counts as 0."""
        return {
            access.name: offsets.get(access.name, 0) + distance * access.bind(k)[1][self.lane_axis]
            for access in self.tensors
        }

    def store(
        self,
        k: ir.Builder,
        value: ir.Expr,
        offsets: Mapping[str, ir.Expr],
        mask: ir.Expr = ir.TRUE,
        spacing: ir.Value = 1,
    ) -> None:
        """Finishes sums whose lanes lie `spacing` apart along the lane axis, and stores them."""
        lanes = value.type.lanes
        bound = {access.name: access.bind(k) for access in self.tensors}

        def operand(name: str) -> ir.Expr:
            buffer, strides = bound[name]
            stride = strides[self.lane_axis]
            if isinstance(stride, ir.Const) and stride.value == 0:
                live = mask if mask.type.lanes == 1 else ir.unequal(ir.to_bits(mask), 0)
                loaded = ir.broadcast(ir.load(buffer, offsets[name], mask=live), lanes)
            else:
                loaded = ir.load(buffer, offsets[name], lanes, stride * spacing, mask)
            return k.let(name, ir.cast(loaded, self.math))

        x = ir.cast(value, self.math)
        for i, (op, names) in enumerate(self.steps):
            if names and op != "sum":
                x = _BINARY[op](k.let("x", x), *map(operand, names))
                continue
            alpha, beta = (k.argument(f"{name}{i}", self.math) for name in ("alpha", "beta"))
            if names:
                x = x + alpha * (operand(names[0]) - beta)
            else:
                x = _ELTWISE[op](k.let("x", x), alpha, beta)
        dst, strides = bound["dst"]
        k.store(
            dst, offsets["dst"], ir.cast(x, dst.scalar), strides[self.lane_axis] * spacing, mask
        )


def parameter_values(epilogue: Epilogue) -> dict[str, float]:
    values = {}
    with np.errstate(over="ignore"):  # past float32's range, a parameter is infinite
        for i, step in enumerate(epilogue.steps):
            for name, value in (("alpha", step.alpha), ("beta", step.beta)):
                values[f"{name}{i}"] = float(epilogue.math_type.type(value))
    return values


# Comparisons are false for NaN, and each is turned so that NaN then goes through.
def _clip(x: ir.Expr, low: ir.Value, high: ir.Value) -> ir.Expr:
    return ir.select(x < low, low, ir.select(x > high, high, x))


def _soft_plus(x: ir.Expr) -> ir.Expr:
    return ir.select(x < 0, 0, x) + ir.call("log1p", ir.call("exp", -ir.call("fabs", x)))


def _logistic(x: ir.Expr) -> ir.Expr:
    return 1 / (1 + ir.call("exp", -x))


def _as_number(condition: ir.Expr, like: ir.Expr) -> ir.Expr:
    return ir.select(condition, ir.Const(1, like.type), 0)


_GELU_TANH = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is logistic(2u), which cannot cancel

_ELTWISE: dict[str, Callable[[ir.Expr, ir.Expr, ir.Expr], ir.Expr]] = {
    "abs": lambda x, a, b: ir.call("fabs", x),
    "clip": _clip,
    "elu": lambda x, a, b: ir.select(x > 0, x, a * ir.call("expm1", x)),
    "exp": lambda x, a, b: ir.call("exp", x),
    "gelu_erf": lambda x, a, b: x * 0.5 * ir.call("erfc", x * -math.sqrt(0.5)),
    "gelu_tanh": lambda x, a, b: x * _logistic(_GELU_TANH * (x + 0.044715 * x * x * x)),
    "hardsigmoid": lambda x, a, b: _clip(ir.fma(a, x, b), 0, 1),
    "hardswish": lambda x, a, b: x * _clip(ir.fma(a, x, b), 0, 1),
    "leaky_relu": lambda x, a, b: ir.select(x > 0, x, a * x),
    "linear": lambda x, a, b: ir.fma(a, x, b),
    "log": lambda x, a, b: ir.call("log", x),
    "logistic": lambda x, a, b: _logistic(x),
    "mish": lambda x, a, b: x * ir.call("tanh", _soft_plus(x)),
    "pow": lambda x, a, b: a * ir.call("pow", x, ir.broadcast(b, x.type.lanes)),
    "relu": lambda x, a, b: ir.select(x < 0, 0, x),
    "round": lambda x, a, b: ir.call("rint", x),
    "soft_relu": lambda x, a, b: _soft_plus(a * x) / a,
    "sqrt": lambda x, a, b: ir.call("sqrt", x),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: x * _logistic(a * x),
    "tanh": lambda x, a, b: ir.call("tanh", x),
}

_BINARY: dict[str, Callable[..., ir.Expr]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "max": lambda x, y: ir.select((x < y) | ir.unequal(y, y), y, x),
    "min": lambda x, y: ir.select((x > y) | ir.unequal(y, y), y, x),
    "eq": lambda x, y: _as_number(ir.equal(x, y), x),
    "ne": lambda x, y: _as_number(ir.unequal(x, y), x),
    "ge": lambda x, y: _as_number(x >= y, x),
    "gt": lambda x, y: _as_number(x > y, x),
    "le": lambda x, y: _as_number(x <= y, x),
    "lt": lambda x, y: _as_number(x < y, x),
    "prelu": lambda x, y: ir.select(x > 0, x, x * y),
    "select": lambda x, y, condition: ir.select(ir.unequal(condition, 0), x, y),
}
