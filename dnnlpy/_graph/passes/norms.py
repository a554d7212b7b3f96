"""Recognises layer, RMS and group norms that an exporter wrote out in pieces."""

from collections.abc import Iterator

from ..._problems.norm import GroupNorm, LayerNorm
from ..._problems.types import F32, F64
from .. import ops
from ..graph import Graph, Value, apply
from ..match import arguments, either_way, is_bare, number, power_of, reduced_axes, shifted
from ..rewrite import IsPrivate, rewrite
from ..views import Reshape


def recognise_norms(graph: Graph) -> Graph:
    """The weights and biases stay steps of their own, which are fused later."""
    return rewrite(graph, lambda value, private: _layer_norm(value) or _group_norm(value, private))


def _layer_norm(value: Value) -> Value | None:
    """`d / sqrt(mean(d * d) + eps)`, where `d` is `x - mean(x)`, or for RMS norm any array."""
    if value.dtype not in (F32, F64):  # in halves, the pieces round and overflow on the way
        return None
    for deviation, radicand in _divisions_by_a_root(value):
        variance, eps = shifted(radicand) or (radicand, 0.0)
        axes = reduced_axes(variance, "mean")
        if not axes or not eps >= 0 or deviation.shape != value.shape:
            continue
        if power_of(variance["src"], 2) is not deviation or variance["src"].shape != value.shape:
            continue
        x, mean = arguments(deviation, "sub") or (deviation, None)
        is_centred = mean and reduced_axes(mean, "mean") == axes and mean["src"] is x
        if is_centred and x.shape == value.shape:
            return apply(LayerNorm(ops.DEFAULT, (), axes, eps), src=x)
        return apply(LayerNorm(ops.DEFAULT, (), axes, eps, centred=False), src=deviation)
    return None


def _divisions_by_a_root(value: Value) -> Iterator[tuple[Value, Value]]:
    """Each `a` and `b` for which the value is `a / sqrt(b)`."""
    quotients = [arguments(value, "div")]
    for a, factor in either_way(value, "mul"):
        if found := arguments(factor, "rsqrt"):
            yield a, found[0]
        elif found := arguments(factor, "reciprocal"):
            quotients.append((a, found[0]))
        elif (found := arguments(factor, "div")) and number(found[0]) == 1:
            quotients.append((a, found[1]))
    for a, root in filter(None, quotients):
        if found := arguments(root, "sqrt"):
            yield a, found[0]


def _group_norm(value: Value, is_private: IsPrivate) -> Value | None:
    """An instance norm of `x` reshaped to (N, groups, the rest), and reshaped back."""
    if not isinstance(value.operation, Reshape) or not is_bare(norm := value["src"], GroupNorm):
        return None
    assert norm.node is not None
    grouped, groups = norm["src"], norm.operation.groups
    if not (is_private(norm) and isinstance(grouped.operation, Reshape)):
        return None
    x = grouped["src"]
    if x.shape != value.shape or x.rank < 2 or grouped.shape[:2] != (x.shape[0], groups):
        return None
    if x.shape[1] % groups:
        return None

    def for_each_channel(of_groups: Value) -> Value:
        members = ops.expand(ops.reshape(of_groups, (-1, 1)), (groups, x.shape[1] // groups))
        return ops.reshape(members, (x.shape[1],))

    affine = {name: for_each_channel(v) for name, v in norm.node.inputs.items() if name != "src"}
    return apply(norm.operation, src=x, **affine)
