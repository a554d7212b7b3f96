"""Moves elementwise steps above reshapes and transposes, to the layer that they can fuse with."""

from collections.abc import Mapping

from ..._problems.tensor import Spec, dense
from .. import ops
from ..graph import Graph, Value, apply
from ..rewrite import IsPrivate, rewrite
from ..views import Reshape, Transpose
from .fuse import is_plain_map, takes_post_ops

_MAX_VIEWS = 4  # so that a long run of views and steps takes linear time


def lift_above_views(graph: Graph) -> Graph:
    """`f(view(x), y)` becomes `view(f(x, inverse(y)))`."""
    return rewrite(graph, _lifted)


def _lifted(value: Value, is_private: IsPrivate) -> Value | None:
    if value.node is None or not is_plain_map(value.node) or not value.size:
        return None
    for trunk in value.node.inputs.values():
        views = _views_of_a_layer(trunk, is_private) if trunk.has_shape_of(value) else []
        if views and (inputs := _before_views(value.node.inputs, views)):
            lifted = apply(value.operation, **inputs)
            for viewed in reversed(views):
                lifted = apply(viewed.operation, src=lifted)
            return lifted
    return None


def _views_of_a_layer(value: Value, is_private: IsPrivate) -> list[Value]:
    """The views from `value` back to a layer that can take a step, if there is such a layer."""
    views: list[Value] = []
    while isinstance(value.operation, Reshape | Transpose) and is_private(value):
        if len(views) == _MAX_VIEWS:
            return []
        views.append(value)
        value = value["src"]
    if value.node is None or value.is_constant or not is_private(value):
        return []
    return views if takes_post_ops(value.node) or is_plain_map(value.node) else []


def _before_views(inputs: Mapping[str, Value], views: list[Value]) -> dict[str, Value] | None:
    moved = dict(inputs)
    for viewed in views:
        for name, value in moved.items():
            before = viewed["src"] if value is viewed else _before_view(value, viewed)
            if before is None:
                return None
            moved[name] = before
    return moved | {"src": ops.expand(moved["src"], views[-1]["src"].shape)}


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
    return ops.reshape(operand, extents)
