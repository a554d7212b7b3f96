"""Operators that compute each element by itself."""

import functools
import math
from typing import Literal

from ...._graph import ops
from ...._graph.graph import Value, scalar
from ...._problems.types import BOOL, F64, FLOATS, DType
from ..table import Translator, operator
from .common import as_scalar, float_of, widened

# The step of each operator that has no attributes.
_UNARY = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh",
    "Atan": "atan", "Atanh": "atanh", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Exp": "exp",
    "Expm1": "expm1", "Floor": "floor", "IsNaN": "isnan", "Log": "log", "Log1p": "log1p",
    "Mish": "mish", "Neg": "neg", "Reciprocal": "reciprocal", "Relu": "relu", "Round": "round",
    "Sigmoid": "logistic", "Sign": "sign", "Sin": "sin", "Sinh": "sinh", "Sqrt": "sqrt",
    "Tan": "tan", "Tanh": "tanh",
}  # fmt: skip
_OF_SEVERAL = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Sum": "add", "Max": "max",
    "Min": "min", "Equal": "eq", "Greater": "gt", "GreaterOrEqual": "ge", "Less": "lt",
    "LessOrEqual": "le", "And": "min", "Or": "max", "Xor": "ne", "BitwiseAnd": "bit_and",
    "BitwiseOr": "bit_or", "BitwiseXor": "bit_xor",
}  # fmt: skip


def _unary(step: str) -> Translator:
    def translate(x: Value) -> Value:
        return ops.step(step, x)

    return translate


def _of_several(step: str) -> Translator:
    def translate(*inputs: Value) -> Value:
        return functools.reduce(functools.partial(ops.step, step), inputs)

    return translate


for _name, _step in _UNARY.items():
    operator(_name)(_unary(_step))
for _name, _step in _OF_SEVERAL.items():
    operator(_name)(_of_several(_step))


@operator("Mean")
def mean(*inputs: Value) -> Value:
    total = functools.reduce(functools.partial(ops.step, "add"), map(widened, inputs))
    return ops.cast(ops.step("div", total, len(inputs)), inputs[0].dtype)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    return ops.step("fmod" if fmod else "mod", a, b)


@operator("Pow")
def power(x: Value, y: Value) -> Value:
    if x.dtype not in FLOATS and y.dtype in FLOATS:
        return ops.cast(ops.step("power", ops.cast(x, F64), y), x.dtype)
    return ops.step("power", x, y)


@operator("Erf")
def erf(x: Value) -> Value:
    return ops.cast(ops.step("erf", x if x.dtype in FLOATS else widened(x)), x.dtype)


@operator("Not")
def logical_not(x: Value) -> Value:
    return ops.step("eq", x, 0)


@operator("BitwiseNot")
def bitwise_not(x: Value) -> Value:
    return ops.step("sub", ops.step("neg", x), 1)


@operator("IsInf")
def is_inf(
    x: Value, *, detect_negative: Literal[0, 1] = 1, detect_positive: Literal[0, 1] = 1
) -> Value:
    if detect_negative and detect_positive:
        return ops.step("isinf", x)
    if detect_negative or detect_positive:
        return ops.step("eq", x, math.inf if detect_positive else -math.inf)
    return ops.expand(scalar(False, BOOL), x.shape)


@operator("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@operator("Cast")
def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes apply only to 8-bit floats, which are refused."""
    return ops.cast(x, to)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, like.dtype)


@operator("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    bounds = {
        step: as_scalar(bound, "a bound") if isinstance(bound, Value) else scalar(bound, x.dtype)
        for step, bound in (("max", min), ("min", max))
        if bound is not None
    }
    low = float_of(bounds["max"]) if "max" in bounds else -math.inf
    high = float_of(bounds["min"]) if "min" in bounds else math.inf
    if bounds and low is not None and high is not None and low <= high:
        return ops.step("clip", x, alpha=low, beta=high)
    for step, bound in bounds.items():
        x = ops.step(step, x, bound)
    return x


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.step("relu", x, alpha=alpha)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.step("prelu", x, ops.expand(slope, x.shape))


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.step("elu", x, alpha=alpha)


@operator("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    unscaled = ops.step("elu", widened(x), alpha=alpha)
    return ops.step("mul", unscaled, gamma, dtype=x.dtype)


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return ops.step("gelu_tanh" if approximate == "tanh" else "gelu_erf", x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.step("hardsigmoid", x, alpha=alpha, beta=beta)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return ops.step("hardswish", x, alpha=1 / 6, beta=0.5)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.step("swish", x, alpha=alpha)


@operator("Softplus")
def softplus(x: Value) -> Value:
    return ops.step("soft_relu", x, alpha=1)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return ops.step("div", x, ops.step("add", ops.step("abs", widened(x)), 1))


@operator("Dropout")
def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Literal[False] | None = None,
    *,
    seed: int = 0,
    version: int,
) -> list[Value]:
    """Outside training nothing is dropped, whatever the ratio and the seed."""
    return [x, ops.expand(scalar(1, BOOL if version >= 10 else x.dtype), x.shape)]
