"""Elementwise arithmetic, comparisons and logic, with PyTorch's promotion of types."""

import math
from functools import partial
from typing import Any

import torch

from ...._graph import ops
from ...._graph.graph import Value
from ...._graph.ops import step
from ...._problems import torch_views, types
from ...._problems.types import BOOL, FLOATS, DType
from .common import (
    Expected,
    Operand,
    add,
    choose,
    converted,
    div,
    math_type,
    mul,
    number,
    one_minus,
    require,
    sub,
    times,
    translates,
    wide,
)

# ATen and `Step` have the same names for these.
_UNARY = (
    "abs neg exp expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf floor ceil trunc round "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_BINARY = {
    "mul": "mul.Tensor mul.Scalar",
    "div": "div.Tensor div.Scalar",
    "max": "maximum",
    "min": "minimum",
}
# For halves, these read a second operand of one element as float32, without rounding it to a half.
_SCALINGS = ("mul", "div", "floor_div")
_DIVISIONS = {
    "mod": "remainder.Tensor remainder.Scalar",
    "fmod": "fmod.Tensor fmod.Scalar",
    "floor_div": "floor_divide",
}
_LOGIC = {"and": "min", "or": "max", "xor": "ne"}
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal", 2: "square"}


def _is_single(x: Operand) -> bool:
    return not isinstance(x, Value) or x.size == 1


def _operand(op: str, y: Operand, dtype: DType) -> Value:
    """The second operand of a step whose result has this type."""
    if isinstance(y, Value) and y.dtype == dtype:
        return y
    return converted(y, math_type(dtype) if op in _SCALINGS and _is_single(y) else dtype)


def _one_step(op: str, out: Expected, x: Operand, *others: Operand) -> Value:
    return step(op, converted(x, out.dtype), *(_operand(op, y, out.dtype) for y in others))


def _division(op: str, out: Expected, x: Value, y: Operand) -> Value:
    # PyTorch raises for an integer that is divided by 0, which a kernel cannot.
    if out.dtype not in FLOATS:
        require(not isinstance(y, Value), "a divisor that is known")
        require(converted(y, out.dtype).data, f"a divisor that is not 0 as {out.dtype}")
    return _one_step(op, out, x, y)


def _comparison(op: str, out: Expected, x: Value, y: Operand) -> Value:
    dtype = _promoted(x, y)
    return step(op, converted(x, dtype), converted(y, dtype))


def _promoted(*arguments: Operand) -> DType:
    """In PyTorch's promotion, numbers and tensors of rank 0 have a lower priority than others."""
    examples: list[Any] = [
        torch.empty(x.shape[:1], dtype=torch_views.torch_type(x.dtype), device="meta")
        if isinstance(x, Value)
        else x
        for x in arguments
    ]
    return types.parse(torch.result_type(*examples), types.STORED)


def _logical(name: str, out: Expected, x: Operand, y: Operand) -> Value:
    return step(_LOGIC[name], converted(x, BOOL), converted(y, BOOL))


def _bitwise(name: str, out: Expected, x: Value, y: Operand) -> Value:
    return _logical(name, out, x, y) if out.dtype == BOOL else _one_step(f"bit_{name}", out, x, y)


for _op, _names in (*_BINARY.items(), *((name, name) for name in _UNARY.split())):
    translates(_names)(partial(_one_step, _op))
for _op, _names in _DIVISIONS.items():
    translates(_names)(partial(_division, _op))
for _op in ops.COMPARISONS:
    translates(f"{_op}.Tensor {_op}.Scalar")(partial(_comparison, _op))
for _op in _LOGIC:
    translates(f"logical_{_op}")(partial(_logical, _op))
    translates(f"bitwise_{_op}.Tensor bitwise_{_op}.Scalar")(partial(_bitwise, _op))


def _sum(op: str, out: Expected, x: Operand, y: Operand, alpha: float) -> Value:
    if alpha == 1:
        return _one_step(op, out, x, y)
    first, second = (wide(converted(each, out.dtype)) for each in (x, y))
    return step(op, first, mul(second, number(alpha, out.dtype)))


translates("add.Tensor add.Scalar")(partial(_sum, "add"))
translates("sub.Tensor sub.Scalar")(partial(_sum, "sub"))


@translates("rsub.Tensor rsub.Scalar")
def _rsub(out: Expected, x: Value, y: Operand, alpha: float) -> Value:
    return _sum("sub", out, y, x, alpha)


@translates("div.Tensor_mode div.Scalar_mode")
def _rounded_division(out: Expected, x: Value, y: Operand, mode: str | None) -> Value:
    if mode == "trunc" and out.dtype in FLOATS and _is_single(y):
        # Only with such a divisor is the quotient truncated before it is rounded to a half.
        return step("trunc", div(wide(converted(x, out.dtype)), _operand("div", y, out.dtype)))
    quotient = _division("floor_div" if mode == "floor" else "div", out, x, y)
    return step("trunc", quotient) if mode == "trunc" else quotient


@translates("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _pow(out: Expected, x: Operand, y: Operand) -> Value:
    base = converted(x, out.dtype)
    is_natural = not isinstance(y, Value) and y >= 0
    require(out.dtype in FLOATS or (is_natural and out.dtype != BOOL), "a known exponent")
    if y == 3:
        return mul(step("square", wide(base)), base)
    if not isinstance(y, Value) and y in _ROOTS:
        return step(_ROOTS[y], base)
    return step("power", base, _parameter(y, out.dtype))


def _parameter(x: Operand, dtype: DType) -> Value:
    return ops.cast(x, dtype) if isinstance(x, Value) else number(x, dtype)


@translates("clamp clamp.Tensor")
def _clamp(out: Expected, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = converted(x, out.dtype)
    for op, bound in (("max", low), ("min", high)):
        if bound is not None:
            x = step(op, x, _parameter(bound, out.dtype))
    return x


translates("clamp_min clamp_min.Tensor")(lambda out, x, low: _clamp(out, x, low, None))
translates("clamp_max clamp_max.Tensor")(lambda out, x, high: _clamp(out, x, None, high))


@translates("where.self")
def _where(out: Expected, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, converted(x, out.dtype), converted(y, out.dtype))


@translates("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(out: Expected, x: Value, mask: Value, fill: Operand) -> Value:
    return choose(mask, _parameter(fill, x.dtype), x)


@translates("logical_not")
def _logical_not(out: Expected, x: Value) -> Value:
    return step("eq", x, 0)


@translates("bitwise_not")
def _bitwise_not(out: Expected, x: Value) -> Value:
    return step("eq", x, 0) if x.dtype == BOOL else sub(step("neg", x), 1)


@translates("sign sgn")
def sign(out: Expected, x: Value) -> Value:
    """PyTorch gives 0 as the sign of NaN."""
    return choose(step("isnan", x), 0, step("sign", x))


translates("isnan")(lambda out, x: step("isnan", x))
translates("isinf")(lambda out, x: step("isinf", x))


@translates("nan_to_num")
def _nan_to_num(out: Expected, x: Value, nan: Any, highest: Any, lowest: Any) -> Value:
    require(x.dtype in FLOATS, "floats")
    largest = torch.finfo(torch_views.torch_type(x.dtype)).max
    replacements = [
        (step("isnan", x), nan or 0),
        (step("eq", x, math.inf), largest if highest is None else highest),
        (step("eq", x, -math.inf), -largest if lowest is None else lowest),
    ]
    for condition, replacement in replacements:
        x = choose(condition, replacement, x)
    return x


def _add_combined(op: str, out: Expected, x: Value, y: Value, z: Value, factor: float) -> Value:
    x, y, z = (wide(converted(each, out.dtype)) for each in (x, y, z))
    return add(x, step(op, times(y, factor), z))


translates("addcmul")(partial(_add_combined, "mul"))
translates("addcdiv")(partial(_add_combined, "div"))


@translates("lerp.Scalar lerp.Tensor")
def _lerp(out: Expected, start: Value, end: Value, weight: Operand) -> Value:
    """It starts from the nearer end, so that the weights 0 and 1 are exact."""
    start, end = (wide(converted(x, out.dtype)) for x in (start, end))
    # A tensor of weights is rounded to a half, and a number is not.
    share = wide(converted(weight, out.dtype if isinstance(weight, Value) else start.dtype))
    distance = sub(end, start)
    near_start = step("lt", step("abs", share), 0.5)
    return choose(
        near_start, add(start, mul(distance, share)), sub(end, mul(distance, one_minus(share)))
    )
