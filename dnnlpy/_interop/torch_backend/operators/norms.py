"""Batch, instance, group and layer norm, and their gradients.

A forward operator also takes `statistics`: the mean and the reciprocal deviation that an earlier
run of it gave. The backward graph uses that to compute a result again that was not saved.
"""

import math
from collections.abc import Sequence
from typing import Any

from ...._graph import norms, ops
from ...._graph.graph import Value, apply
from ...._graph.views import Reshape
from ...._problems.epilogue import Step
from ...._problems.reduce import Reduce
from ...._problems.result import Result
from .common import (
    Expected,
    add,
    div,
    math_type,
    mul,
    require_floats,
    sub,
    times,
    total,
    translates,
    wide,
)

Axes = tuple[int, ...]
Maybe = Value | None


def _shaped(shape: Sequence[int], *values: Maybe) -> list[Any]:
    return [x and ops.reshape(wide(x), shape) for x in values]


def _sum_of_products(x: Value, mean: Maybe, factors: Sequence[Maybe], axes: Axes) -> Value:
    """The sum of `x - mean` times the factors. It is one reduction, so no product is stored."""
    terms = [(op, y) for op, y in [("sub", mean), *(("mul", y) for y in factors)] if y]
    steps = tuple(Step(op, (f"pre{i}",)) for i, (op, _) in enumerate(terms))
    operation = Reduce(Result(math_type(x.dtype), None), (), "sum", axes, True, steps)
    return apply(operation, src=x, **{f"pre{i}": y for i, (_, y) in enumerate(terms)})


def _source_gradient(
    grad: Value, x: Value, mean: Value, rstd: Value, weight: Maybe, sums: Sequence[Value], n: int
) -> Value:
    """The gradient of a norm's source, whose rows have `n` elements.

    With `g` as `grad * weight`, `sums` holds each row's sum of `g` and its sum of `g * (x - mean)`.
    """
    slope = div(mul(mul(sums[1], rstd), rstd), n)
    # This is `mean - x` on purpose. A recomputed forward result starts with `x - mean`, and a value
    # that both read would have to be stored.
    correction = sub(mul(sub(mean, x), slope), div(sums[0], n))
    return mul(add(correction, mul(wide(grad), weight) if weight else grad), rstd)


def _channel_rows(x: Value) -> tuple[Value, Axes, list[int]]:
    """A batch norm's source, the axes of its statistics, and the shape of those.

    PyTorch writes an instance norm as a batch norm with the batch merged into the channels. That
    merge is undone here, since it would copy a source that is channels-last.
    """
    require_floats(x)
    ones = [1] * (x.rank - 2)
    if isinstance(x.operation, Reshape) and x.shape[0] == 1 and x.rank > 2:
        src = x["src"]
        if src.rank == x.rank and src.shape[2:] == x.shape[2:]:
            return src, tuple(range(2, x.rank)), [*src.shape[:2], *ones]
    return x, (0, *range(2, x.rank)), [1, x.shape[1], *ones]


@translates("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(out: Expected, x: Value, *arguments: Any) -> Value:
    x, _, shape = _channel_rows(x)
    weight, bias, mean, variance = _shaped(shape, *arguments[:4])
    return norms.fixed_batch_norm(x, mean, variance, arguments[-1], weight, bias)


@translates("native_batch_norm _native_batch_norm_legit_functional")
def _batch_norm(
    out: Expected, x: Value, weight: Maybe, bias: Maybe, running_mean: Maybe, running_var: Maybe,
    training: bool, momentum: float, eps: float, statistics: Sequence[Value] = (),
) -> list[Any]:  # fmt: skip
    if not training:
        y = _fixed_batch_norm(out, x, weight, bias, running_mean, running_var, eps)
        return [y, None, None, running_mean, running_var]
    x, axes, shape = _channel_rows(x)
    weight, bias, running_mean, running_var = _shaped(
        shape, weight, bias, running_mean, running_var
    )
    if statistics:
        given_mean, given_rstd = _shaped(shape, *statistics)
        return [norms.normalised(x, given_mean, given_rstd, weight, bias)]
    if out.used == {0}:
        return [norms.layer_norm(x, axes, eps, weight, bias)]
    mean, variance = norms.moments(x, axes)
    rstd = norms.reciprocal_deviation(variance, eps)
    results = [norms.normalised(x, mean, rstd, weight, bias), mean, rstd]
    if running_mean and running_var:
        n = x.size // mean.size
        unbiased = times(variance, n / (n - 1) if n > 1 else math.nan)
        for old, new in ((running_mean, mean), (running_var, unbiased)):
            results.append(add(mul(new, momentum), mul(old, 1 - momentum)))
    return results


@translates("_native_batch_norm_legit.no_stats")
def _plain_batch_norm(out: Expected, x: Value, w: Maybe, b: Maybe, *rest: Any, **named: Any) -> Any:
    return _batch_norm(out, x, w, b, None, None, *rest, **named)


@translates("native_batch_norm_backward")
def _batch_norm_backward(
    out: Expected, grad: Value, x: Value, weight: Maybe, running_mean: Maybe, running_var: Maybe,
    saved_mean: Maybe, saved_rstd: Maybe, training: bool, eps: float, _: Any,
) -> list[Value]:  # fmt: skip
    x, axes, shape = _channel_rows(x)
    grad = ops.reshape(grad, x.shape)
    if training:
        weight, mean, rstd = _shaped(shape, weight, saved_mean, saved_rstd)
    else:
        weight, mean, variance = _shaped(shape, weight, running_mean, running_var)
        rstd = norms.reciprocal_deviation(variance, eps)
    sums = _sum_of_products(grad, None, (), axes), _sum_of_products(x, mean, [grad], axes)
    if training:
        of_x = _source_gradient(grad, x, mean, rstd, None, sums, x.size // mean.size)
    else:
        of_x = mul(wide(grad), rstd)
    return [mul(of_x, weight) if weight else of_x, mul(sums[1], rstd), sums[0]]


@translates("native_layer_norm")
def layer_norm(
    out: Expected, x: Value, row: Sequence[int], weight: Maybe, bias: Maybe, eps: float,
    statistics: Sequence[Value] = (),
) -> list[Value]:  # fmt: skip
    require_floats(x)
    axes = tuple(range(x.rank - len(row), x.rank))
    if statistics:
        return [norms.normalised(x, statistics[0], statistics[1], weight, bias)]
    if out.used == {0}:
        return [norms.layer_norm(x, axes, eps, weight, bias)]
    mean, rstd = norms.statistics(x, axes, eps)
    return [norms.normalised(x, mean, rstd, weight, bias), mean, rstd]


@translates("native_layer_norm_backward")
def _layer_norm_backward(
    out: Expected, grad: Value, x: Value, row: list[int], mean: Value, rstd: Value, weight: Maybe,
    *_: Any,
) -> list[Value]:  # fmt: skip
    batch = tuple(range(x.rank - len(row)))
    axes = tuple(range(len(batch), x.rank))
    mean, rstd = _shaped(mean.shape, mean, rstd)
    sums = (
        _sum_of_products(grad, None, [weight], axes),
        _sum_of_products(x, mean, [grad, weight], axes),
    )
    return [
        _source_gradient(grad, x, mean, rstd, weight, sums, math.prod(row)),
        _sum_of_products(x, mean, [rstd, grad], batch),
        _sum_of_products(grad, None, (), batch),
    ]


def _by_channel(x: Value, of_groups: Value) -> Value:
    """A value for each of a sample's groups, repeated for the group's channels."""
    columns = ops.reshape(wide(of_groups), (x.shape[0], -1, 1))
    repeated = ops.expand(columns, (*columns.shape[:2], x.shape[1] // columns.shape[1]))
    return ops.reshape(repeated, (*x.shape[:2], *[1] * (x.rank - 2)))


@translates("native_group_norm")
def _group_norm(
    out: Expected, x: Value, weight: Maybe, bias: Maybe, batch: int, channels: int, _: int,
    groups: int, eps: float, statistics: Sequence[Value] = (),
) -> list[Value]:  # fmt: skip
    require_floats(x)
    if out.used == {0} and not statistics:
        return [norms.group_norm(x, groups, eps, weight, bias)]
    if not statistics:
        grouped = ops.reshape(x, (batch, groups, channels // groups, *x.shape[2:]))
        statistics = norms.statistics(grouped, tuple(range(2, grouped.rank)), eps)
    mean, rstd = (_by_channel(x, each) for each in statistics)
    weight, bias = _shaped((1, *mean.shape[1:]), weight, bias)
    return [norms.normalised(x, mean, rstd, weight, bias), *statistics]


@translates("native_group_norm_backward")
def _group_norm_backward(
    out: Expected, grad: Value, x: Value, mean: Value, rstd: Value, weight: Maybe, batch: int,
    channels: int, pixels: int, groups: int, _: Any,
) -> list[Value]:  # fmt: skip
    mean, rstd = (_by_channel(x, each) for each in (mean, rstd))
    (weight,) = _shaped((1, *mean.shape[1:]), weight)
    spatial = tuple(range(2, x.rank))
    sums = _sum_of_products(grad, None, (), spatial), _sum_of_products(x, mean, [grad], spatial)
    weighted = (ops.reshape(mul(s, weight) if weight else s, (batch, groups, -1)) for s in sums)
    of_groups = [_by_channel(x, total(each, [2])) for each in weighted]
    return [
        _source_gradient(grad, x, mean, rstd, weight, of_groups, pixels * channels // groups),
        total(mul(sums[1], rstd), [0]),
        total(sums[0], [0]),
    ]
