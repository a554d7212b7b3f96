"""Losses and their gradients."""

from ...._graph import ops
from ...._graph.graph import Value
from ...._graph.ops import step
from ...._problems.types import S64
from .common import (
    Expected,
    add,
    choose,
    converted,
    div,
    mul,
    one_minus,
    require,
    sub,
    times,
    total,
    translates,
    wide,
)

_NONE, _MEAN = 0, 1  # of ATen's `reduction`; the third is the sum


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    return ops.reduce(losses, "mean" if reduction == _MEAN else "sum", range(losses.rank))


def _error(out: Expected, x: Value, target: Value) -> Value:
    return sub(wide(converted(x, out.dtype)), converted(target, out.dtype))


@translates("mse_loss")
def _mse(out: Expected, x: Value, target: Value, reduction: int) -> Value:
    return _reduced(step("square", _error(out, x, target)), reduction)


@translates("mse_loss_backward")
def _mse_backward(out: Expected, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    return mul(times(_error(out, x, target), 2 / x.size if reduction == _MEAN else 2), grad)


@translates("binary_cross_entropy_with_logits")
def _logistic_loss(
    out: Expected, x: Value, target: Value, weight: Value | None, of_positives: Value | None,
    reduction: int,
) -> Value:  # fmt: skip
    x, target = (wide(converted(each, out.dtype)) for each in (x, target))
    surprise = step("soft_relu", step("neg", x), alpha=1)
    if of_positives:
        surprise = mul(surprise, add(mul(sub(wide(of_positives), 1), target), 1))
    losses = add(mul(one_minus(target), x), surprise)
    return _reduced(mul(losses, weight) if weight else losses, reduction)


def _classes(
    x: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[Value, Value, Value]:
    """Whether each target counts, its class or else 0, and its weight. All have the rank of `x`."""
    require(x.rank > 1, "a batch axis")
    target = ops.reshape(ops.cast(target, S64), (x.shape[0], 1, *x.shape[2:]))
    counts = step("ne", target, ignored)
    classes = choose(counts, target, 0)
    if weight is None:
        return counts, classes, ops.cast(counts, wide(x).dtype)
    return counts, classes, choose(counts, wide(ops.gather(weight, classes, 0, negative=False)), 0)


@translates("nll_loss_forward nll_loss2d_forward")
def _nll(
    out: Expected, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value]:
    counts, classes, weights = _classes(x, target, weight, ignored)
    picked = ops.gather(x, classes, 1, elements=True, negative=False)
    losses = choose(counts, step("neg", mul(weights, picked)), 0)
    if reduction == _NONE:
        return [losses, converted(0, out.dtype)]
    loss, total_weight = (total(each, range(x.rank)) for each in (losses, weights))
    return [div(loss, total_weight) if reduction == _MEAN else loss, total_weight]


@translates("nll_loss_backward nll_loss2d_backward")
def _nll_backward(
    out: Expected, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int,
    ignored: int, total_weight: Value,
) -> Value:  # fmt: skip
    counts, classes, weights = _classes(x, target, weight, ignored)
    grad = ops.reshape(wide(grad), classes.shape if reduction == _NONE else ())
    grad = div(grad, total_weight) if reduction == _MEAN else grad
    of_picked = choose(counts, step("neg", mul(weights, grad)), 0)
    every_class = ops.reshape(ops.arange(x.shape[1]), (-1, *[1] * (x.rank - 2)))
    return choose(step("eq", classes, every_class), of_picked, 0)
