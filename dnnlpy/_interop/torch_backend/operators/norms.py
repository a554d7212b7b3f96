"""Batch, instance, group and layer norm, and their gradients.

A forward operator also takes `statistics`: the mean and the reciprocal deviation that an earlier
run of it gave. The backward graph uses that to compute a result again that was not saved.
"""

import math
from collections.abc import Sequence
from typing import Any

from ...._graph import ops
from ...._graph.graph import Value, apply
from ...._graph.ops import step
from ...._graph.views import Reshape
from ...._problems.epilogue import Step
from ...._problems.norm import GroupNorm, LayerNorm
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
from .reductions import moments

Axes = tuple[int, ...]
Maybe = Value | None


def _shaped(shape: Sequence[int], *values: Maybe) -> list[Any]:
    return [x and ops.reshape(wide(x), shape) for x in values]


def _affine_inputs(weight: Maybe, bias: Maybe) -> dict[str, Value]:
    return {name: x for name, x in (("scale", weight), ("bias", bias)) if x}


def _reciprocal_deviation(variance: Value, eps: float) -> Value:
    return step("rsqrt", add(variance, eps))


def _normalised(x: Value, mean: Value, rstd: Value, weight: Maybe, bias: Maybe) -> Value:
    y = mul(sub(x, mean, dtype=mean.dtype), rstd)
    y = mul(y, weight) if weight else y
    return add(y, bias) if bias else y


def _sum_of_products(x: Value, mean: Maybe, factors: Sequence[Maybe], axes: Axes) -> Value:
    """The sum of `x - mean` times the factors. It stores no product, whoever else needs one."""
    terms = [(op, y) for op, y in [("sub", mean), *(("mul", y) for y in factors)] if y]
    steps = tuple(Step(op, (f"pre{i}",)) for i, (op, _) in enumerate(terms))
    operation = Reduce(Result(math_type(x.dtype), None), (), "sum", axes, True, steps)
    return apply(operation, src=x, **{f"pre{i}": y for i, (_, y) in enumerate(terms)})


def _source_gradient(
    grad: Value, x: Value, mean: Value, rstd: Value, weight: Maybe, sums: Sequence[Value], n: int
) -> Value:
    """`sums` are those over each row, of `n` elements, of `g` and of `g * (x - mean)`.

    `g` is the gradient times the weight.
    """
    slope = div(mul(mul(sums[1], rstd), rstd), n)
    # A recomputed result starts with `x - mean`. Were that shared, it would have to be stored.
    correction = sub(mul(sub(mean, x), slope), div(sums[0], n))
    return mul(add(correction, mul(wide(grad), weight) if weight else grad), rstd)


def _channel_rows(x: Value) -> tuple[Value, Axes, list[int]]:
    """A batch norm's source, the axes of its statistics, and the shape of those.

    Instance norm is a batch norm with the batch merged into the channels. Unmerged, a source that
    is channels-last needs no copy.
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
    rstd = _reciprocal_deviation(variance, arguments[-1])
    scale = mul(rstd, weight) if weight else rstd
    shift = sub(bias, mul(mean, scale)) if bias else step("neg", mul(mean, scale))
    return add(mul(x, scale, dtype=scale.dtype), shift)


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
        return [_normalised(x, given_mean, given_rstd, weight, bias)]
    if out.used == {0}:
        return [apply(LayerNorm(ops.DEFAULT, (), axes, eps), src=x, **_affine_inputs(weight, bias))]
    mean, variance = moments(x, axes)
    rstd = _reciprocal_deviation(variance, eps)
    results = [_normalised(x, mean, rstd, weight, bias), mean, rstd]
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
        rstd = _reciprocal_deviation(variance, eps)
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
        return [_normalised(x, statistics[0], statistics[1], weight, bias)]
    if out.used == {0}:
        return [apply(LayerNorm(ops.DEFAULT, (), axes, eps), src=x, **_affine_inputs(weight, bias))]
    mean, variance = moments(x, axes)
    rstd = _reciprocal_deviation(variance, eps)
    return [_normalised(x, mean, rstd, weight, bias), mean, rstd]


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
        layer = GroupNorm(ops.DEFAULT, (), groups, eps)
        return [apply(layer, src=x, **_affine_inputs(weight, bias))]
    if not statistics:
        grouped = ops.reshape(x, (batch, groups, channels // groups, *x.shape[2:]))
        mean, variance = moments(grouped, tuple(range(2, grouped.rank)))
        statistics = mean, _reciprocal_deviation(variance, eps)
    mean, rstd = (_by_channel(x, each) for each in statistics)
    weight, bias = _shaped((1, *mean.shape[1:]), weight, bias)
    return [_normalised(x, mean, rstd, weight, bias), *statistics]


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
