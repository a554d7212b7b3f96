"""Layers with their activations, and the forms of GELU. The graph's passes fuse them again."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

from ....._graph import ops
from ....._graph.graph import Value, apply, scalar
from ....._problems.gemm import Matmul
from ....._problems.result import Result, require_shape
from ...schemas import MICROSOFT
from ...signatures import Floats, with_attributes_of
from ...table import operator
from .. import arithmetic
from ..common import unrounded
from ..layers import SPATIAL, convolution
from ..products import gemm

Activation = Literal[
    "", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu",
    "ScaledTanh", "Selu", "Sigmoid", "Silu", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
]  # fmt: skip

# The parameters after `x` have the names that FusedGemm uses, and the order that FusedConv does.
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Clip": lambda x, min, max: arithmetic.clip(x, min, max, version=11),
    "Elu": arithmetic.elu,
    "HardSigmoid": arithmetic.hard_sigmoid,
    "HardSwish": arithmetic.hard_swish,
    "LeakyRelu": arithmetic.leaky_relu,
    "ParametricSoftplus": lambda x, alpha, beta: _between(arithmetic.softplus, x, alpha, beta),
    "Relu": lambda x: ops.step("relu", x),
    "ScaledTanh": lambda x, alpha, beta: _between(_ACTIVATIONS["Tanh"], x, alpha, beta),
    "Selu": arithmetic.selu,
    "Sigmoid": lambda x: ops.step("logistic", x),
    "Silu": arithmetic.swish,
    "Softplus": arithmetic.softplus,
    "Softsign": arithmetic.softsign,
    "Tanh": lambda x: ops.step("tanh", x),
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(
        ops.step("gt", x, alpha), x, scalar(0, x.dtype)
    ),
}


def _between(function: Callable[[Value], Value], x: Value, outer: float, inner: float) -> Value:
    return ops.step("mul", function(ops.step("mul", unrounded(x), inner)), outer, dtype=x.dtype)


def _activated(x: Value, name: str, listed: Sequence[float] = (), **named: float | None) -> Value:
    function = _ACTIVATIONS[name]
    _, *parameters = inspect.signature(function).parameters
    if len(listed) > len(parameters):
        raise ValueError(f"activation_params has {len(listed)} values, too many for {name!r}")
    given = {each: value for each in parameters if (value := named.get(each)) is not None}
    return function(x, **given, **dict(zip(parameters, listed, strict=False)))


@operator("FusedConv", MICROSOFT, **SPATIAL)
@with_attributes_of(convolution)
def fused_convolution(
    x: Floats,
    w: Floats,
    b: Floats | None = None,
    z: Floats | None = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    y = convolution(x, w, b, **attributes)
    if z:
        require_shape("Z", z.shape, y.shape)
        y = ops.step("add", y, z)
    return _activated(y, activation, activation_params)


@operator("FusedGemm", MICROSOFT)
@with_attributes_of(gemm)
def fused_gemm(
    a: Floats,
    b: Floats,
    c: Floats | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    y = gemm(a, b, c, **attributes)
    return _activated(
        y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma
    )


@operator("FusedMatMul", MICROSOFT)
@operator("TransposeMatMul", MICROSOFT)  # its earlier name
def fused_matmul(
    a: Floats,
    b: Floats,
    *,
    alpha: float = 1.0,
    transA: Literal[0, 1] = 0,
    transB: Literal[0, 1] = 0,
    transBatchA: Literal[0, 1] = 0,
    transBatchB: Literal[0, 1] = 0,
) -> Value:
    a, b = _transposed(a, transA, transBatchA), _transposed(b, transB, transBatchB)
    if alpha == 1:
        return ops.matmul(a, b)
    wide = Result(unrounded(a).dtype, None)  # only the scaled product must fit a half
    return ops.step("mul", apply(Matmul(wide, ()), src=a, weights=b), alpha, dtype=a.dtype)


def _transposed(x: Value, swaps: int, rows_come_first: int) -> Value:
    """A vector stays as it is."""
    if rows_come_first and x.rank > 2:
        x = ops.transpose(x, [*range(1, x.rank - 1), 0, -1])
    return ops.swap_last_axes(x) if swaps and x.rank > 1 else x


@operator("Gelu", MICROSOFT)
def gelu(x: Floats) -> Value:
    return arithmetic.gelu(x)


@operator("BiasGelu", MICROSOFT)
def bias_gelu(x: Floats, bias: Floats) -> Value:
    return ops.step("gelu_erf", _biased(x, bias), dtype=x.dtype)


@operator("FastGelu", MICROSOFT)
def fast_gelu(x: Floats, bias: Floats | None = None) -> Value:
    return ops.step("gelu_tanh", _biased(x, bias) if bias else x, dtype=x.dtype)


@operator("GemmFastGelu", MICROSOFT)
def gemm_fast_gelu(x: Floats, w: Floats, bias: Floats | None = None) -> Value:
    return fast_gelu(ops.matmul(x, w), bias)


@operator("QuickGelu", MICROSOFT)
def quick_gelu(x: Floats, *, alpha: float = 1.702) -> Value:
    return arithmetic.swish(x, alpha=alpha)


@operator("BiasSplitGelu", MICROSOFT)
def bias_split_gelu(x: Floats, bias: Floats) -> Value:
    """The second half of the features gates the first."""
    total = _biased(x, bias)
    half, odd = divmod(x.shape[-1], 2)
    if odd:
        raise ValueError(f"the last axis of shape {x.shape} cannot be split in half")
    gate = ops.step("gelu_erf", ops.cut(total, -1, slice(half, None)))
    return ops.step("mul", ops.cut(total, -1, slice(half)), gate, dtype=x.dtype)


@operator("BiasAdd", MICROSOFT)
def bias_add(x: Floats, bias: Floats, skip: Floats) -> Value:
    require_shape("skip", skip.shape, x.shape)
    return ops.step("add", _biased(x, bias), skip, dtype=x.dtype)


def _biased(x: Value, bias: Value) -> Value:
    require_shape("bias", bias.shape, x.shape[-1:])
    return ops.step("add", unrounded(x), bias)
