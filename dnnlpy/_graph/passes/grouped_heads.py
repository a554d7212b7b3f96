"""Lets a group of heads read one head of keys and values, where a model repeats that for each."""

from ... import _sizes as sizes
from ..._problems.attention import Attention
from .. import heads, ops
from ..graph import Graph, Value
from ..rewrite import IsPrivate, rewrite
from ..views import Expand, Reshape, Transpose


def share_grouped_heads(graph: Graph) -> Graph:
    """A decoder would otherwise copy its whole cache several times for each token."""
    return rewrite(graph, _shared)


def _shared(value: Value, _: IsPrivate) -> Value | None:
    if not (value.node and isinstance(value.operation, Attention)) or value.operation.post_ops:
        return None
    others = dict(value.node.inputs)
    q, k, v = (others.pop(name) for name in ("src", "keys", "values"))
    keys, values = _unrepeated(_unswapped(k)), _unrepeated(v)
    if not (keys and values and q.rank == 4):
        return None
    if not (q.shape[:2] == k.shape[:2] == v.shape[:2] and keys.shape[1] == values.shape[1]):
        return None
    return heads.attend(value.operation, q, keys, values, **others)


def _unswapped(x: Value) -> Value:
    """Looks through two swaps of the last axes, the first of which has the other axes joined."""
    if not (_swaps_last_axes(x) and isinstance(x["src"].operation, Reshape)):
        return x
    joined = x["src"]["src"]
    if _swaps_last_axes(joined) and sizes.are_same(joined.shape[-2:], x["src"].shape[-2:]):
        return ops.reshape(joined["src"], x.shape)
    return x


def _swaps_last_axes(x: Value) -> bool:
    order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return isinstance(x.operation, Transpose) and x.operation.order == order


def _unrepeated(x: Value) -> Value | None:
    """The heads of which `x` repeats each in turn."""
    if not (x.rank == 4 and isinstance(x.operation, Reshape)):
        return None
    spread = x["src"]
    if not (isinstance(spread.operation, Expand) and spread.rank == spread["src"].rank == 5):
        return None
    batch, groups, times, *matrix = spread.shape
    if spread["src"].shape != (batch, groups, 1, *matrix):
        return None
    if x.shape != (batch, groups * times, *matrix) or not x.size:
        return None
    return ops.reshape(spread["src"], (batch, groups, *matrix))
