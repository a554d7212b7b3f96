"""Moves elementwise steps above reshapes and transposes, to the layer that they can fuse with."""

import math

from ..._problems.tensor import Spec, dense
from .. import ops
from ..graph import Graph, Value, apply
from ..rewrite import IsPrivate, rewrite
from ..views import Reshape, Transpose
from .fuse import is_plain_map, takes_post_ops


def lift_above_views(graph: Graph) -> Graph:
    """`f(view(x), y)` becomes `view(f(x, inverse(y)))`."""
    return rewrite(graph, _lifted)


def _lifted(value: Value, is_private: IsPrivate) -> Value | None:
    if value.node is None or not is_plain_map(value.node) or not value.size:
        return None
    for viewed in value.node.inputs.values():
        if viewed.shape != value.shape or not _is_view_of_a_layer(viewed, is_private):
            continue
        inputs = {
            name: viewed["src"] if each is viewed else _before_view(each, viewed)
            for name, each in value.node.inputs.items()
        }
        moved = {name: each for name, each in inputs.items() if each is not None}
        if len(moved) == len(inputs):
            moved["src"] = ops.expand(moved["src"], viewed["src"].shape)
            inner = apply(value.operation, **moved)
            return apply(viewed.operation, src=_lifted(inner, is_private) or inner)
    return None


def _is_view_of_a_layer(value: Value, is_private: IsPrivate) -> bool:
    source = value
    while isinstance(source.operation, Reshape | Transpose) and is_private(source):
        source = source["src"]
    if source is value or source.node is None or source.is_constant or not is_private(source):
        return False
    return takes_post_ops(source.node) or is_plain_map(source.node)


def _before_view(operand: Value, viewed: Value) -> Value | None:
    """An operand that broadcasts to a view, as one that broadcasts to the view's source."""
    operand, view, shape = ops.unexpanded(operand), viewed.operation, viewed["src"].shape
    if isinstance(view, Transpose):
        aligned = ops.reshape(operand, (1,) * (viewed.rank - operand.rank) + operand.shape)
        return ops.transpose(aligned, map(view.order.index, range(viewed.rank)))
    repeated = dense(Spec(operand.shape, operand.dtype)).broadcast(viewed.shape, "an operand")
    if (found := Reshape(shape).of_tensor(repeated)) is None:
        return None
    extents = [n if stride else 1 for n, stride in zip(shape, found.tensor.strides, strict=True)]
    assert math.prod(extents) == operand.size
    return ops.reshape(operand, extents)
