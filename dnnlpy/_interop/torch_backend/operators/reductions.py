"""Sums, extremes, moments and softmax."""

import math
from functools import partial
from typing import Any

from ...._graph import norms, ops
from ...._graph.graph import Value, apply
from ...._graph.ops import step
from ...._problems.reduce import Reduce, Scan
from ...._problems.result import Result
from ...._problems.types import BOOL
from .common import (
    Expected,
    axes_of,
    choose,
    div,
    math_type,
    mul,
    require,
    sub,
    times,
    total,
    translates,
    wide,
)

Dims = int | list[int] | None


def _reduced(kind: str, x: Value, dims: Dims, keepdim: bool) -> Value:
    return ops.reduce(x if x.rank else ops.reshape(x, [1]), kind, axes_of(x, dims), keepdim)


def _in_result_type(
    kind: str, out: Expected, x: Value, dims: Dims = None, keepdim: bool = False, *_: Any
) -> Value:
    """PyTorch converts the elements to the result's type first, or for a half mean to float32."""
    if x.dtype != out.dtype:
        x = ops.cast(x, math_type(out.dtype) if kind == "mean" else out.dtype)
    return _reduced(kind, ops.for_sums(x) if kind in ("sum", "prod") else x, dims, keepdim)


def _of_all(kind: str, out: Expected, x: Value, *_: Any) -> Value:
    return _in_result_type(kind, out, x)


def _extreme(kind: str, out: Expected, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [_reduced(each, x, dim, keepdim) for each in (kind, f"arg{kind}")]


def _truth(kind: str, out: Expected, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    truths = ops.cast(x, BOOL)
    return truths if dims == [] else _reduced(kind, truths, dims, keepdim)


for _kind, _names in {
    "sum": "sum.dim_IntList",
    "mean": "mean.dim",
    "prod": "prod.dim_int",
    "max": "amax",
    "min": "amin",
}.items():
    translates(_names)(partial(_in_result_type, _kind))
    translates(_kind)(partial(_of_all, _kind))
for _kind, _name in (("max", "any"), ("min", "all")):
    translates(f"{_kind}.dim")(partial(_extreme, _kind))
    translates(f"{_name} {_name}.dim {_name}.dims")(partial(_truth, _kind))
translates("argmax")(lambda out, *arguments: _reduced("argmax", *arguments))
translates("argmin")(lambda out, *arguments: _reduced("argmin", *arguments))


@translates("cumsum")
def _cumsum(out: Expected, x: Value, dim: int, _: Any) -> Value:
    x = ops.for_sums(ops.cast(x, out.dtype))
    return apply(Scan(dim % x.rank), src=x) if x.rank else x


def _unbiasing(count: int, correction: float | None) -> float:
    """The factor that corrects the biased variance of `count` elements."""
    freedom = count - (1 if correction is None else correction)
    return count / freedom if freedom > 0 else math.inf


@translates("var_mean.correction")
def _var_mean(out: Expected, x: Value, dims: Dims, correction: Any, _: bool) -> list[Value]:
    mean, variance = norms.moments(x, axes_of(x, dims))
    return [times(variance, _unbiasing(x.size // mean.size, correction)), mean]


@translates("std_mean.correction")
def _std_mean(out: Expected, x: Value, dims: Dims, correction: Any, _: bool) -> list[Value]:
    """The deviation is a reduction of its own, since float32 may hold it and not its square."""
    result = Result(math_type(x.dtype), None)
    deviation, mean = (
        apply(Reduce(result, (), kind, axes_of(x, dims), True), src=x)
        for kind in ("deviation", "mean")
    )
    return [times(deviation, math.sqrt(_unbiasing(x.size // mean.size, correction))), mean]


translates("var.correction")(lambda *arguments: _var_mean(*arguments)[0])
translates("std.correction")(lambda *arguments: _std_mean(*arguments)[0])


@translates("linalg_vector_norm")
def _vector_norm(out: Expected, x: Value, order: float, dims: Dims, keepdim: bool, _: Any) -> Value:
    require(order in (1, 2, math.inf), "the order 1, 2 or infinity")
    return norms.vector_norm(wide(ops.cast(x, out.dtype)), order, axes_of(x, dims), keepdim)


@translates("_weight_norm_interface")
def _weight_norm(out: Expected, v: Value, g: Value, dim: int) -> list[Value]:
    others = tuple(axis for axis in range(v.rank) if axis != dim % v.rank)
    norm = norms.vector_norm(wide(v), 2, others, keepdims=True)
    return [mul(v, div(wide(g), norm)), norm]


@translates("logsumexp")
def _logsumexp(out: Expected, x: Value, dims: Dims, keepdim: bool) -> Value:
    return norms.logsumexp(wide(ops.cast(x, out.dtype)), axes_of(x, dims), keepdim)


def _softmax(log: bool, out: Expected, x: Value, dim: int, *_: Any) -> Value:
    return ops.softmax(ops.reshape(ops.cast(x, out.dtype), x.shape or [1]), dim, log)


translates("_softmax")(partial(_softmax, False))
translates("_log_softmax")(partial(_softmax, True))


def safe_softmax(x: Value, axis: int) -> Value:
    """A row that is -inf throughout gives zeros."""
    is_masked = step("eq", ops.reduce(x, "max", [axis], keepdims=True), -math.inf)
    return choose(is_masked, 0, ops.softmax(x, axis))


translates("_safe_softmax")(lambda out, x, dim, _: safe_softmax(ops.cast(x, out.dtype), dim))


@translates("_softmax_backward_data")
def _softmax_backward(out: Expected, grad: Value, y: Value, dim: int, _: Any) -> Value:
    grad = wide(grad)
    return mul(sub(grad, total(mul(grad, y), axes_of(y, dim))), y)


@translates("_log_softmax_backward_data")
def _log_softmax_backward(out: Expected, grad: Value, y: Value, dim: int, _: Any) -> Value:
    grad = wide(grad)
    return sub(grad, mul(step("exp", wide(y)), total(grad, axes_of(y, dim))))
