"""The losses of a classifier."""

from typing import Literal

from ...._graph import ops
from ...._graph.graph import Value, scalar
from ...._problems.result import require_shape
from ...._problems.types import S64
from ..table import operator
from .common import unrounded

Reduction = Literal["none", "sum", "mean"]


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Value:
    if x.rank < 2:
        raise ValueError(f"the input has shape {x.shape}; it needs a batch axis and a class axis")
    require_shape("the target", target.shape, (x.shape[0], *x.shape[2:]))
    wide, classes = unrounded(x), ops.cast(target, S64)
    counts = None if ignore_index is None else ops.step("ne", classes, ignore_index)

    def counted(values: Value) -> Value:
        return ops.where(counts, values, scalar(0, values.dtype)) if counts else values

    classes = counted(classes)
    picks = ops.reshape(classes, (x.shape[0], 1, *x.shape[2:]))
    losses = ops.step("neg", ops.reshape(ops.gather(wide, picks, 1, elements=True), target.shape))
    shares = ops.expand(scalar(1, wide.dtype), target.shape)
    if weight:
        require_shape("the weight", weight.shape, x.shape[1:2])
        shares = ops.gather(unrounded(weight), classes, 0)
        losses = ops.step("mul", losses, shares)
    losses = counted(losses)
    if reduction != "none":
        losses = ops.reduce(losses, "sum", range(target.rank))
    if reduction == "mean":
        losses = ops.step("div", losses, ops.reduce(counted(shares), "sum", range(target.rank)))
    return ops.cast(losses, x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> list[Value]:
    logs = ops.softmax(unrounded(scores), 1, log=True)
    loss = negative_log_likelihood(
        logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return [ops.cast(each, scores.dtype) for each in (loss, logs)]
