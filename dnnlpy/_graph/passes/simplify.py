"""Applies identities that hold for every input, and removes repeated work."""

from itertools import pairwise
from typing import Any

from ... import _sizes as sizes
from ..._problems.concat import Concat
from .. import ops
from ..graph import Graph, Value, identity
from ..match import arguments, either_way, is_bare, number
from ..rewrite import IsPrivate, rewrite
from ..views import Reshape, Slice, Transpose
from .quantised.forms import dequantised

_POWERS = {2.0: "square", -1.0: "reciprocal"}


def simplify(graph: Graph) -> Graph:
    """Equal nodes become one, which lets the later passes compare values by identity."""
    seen: dict[tuple[Any, ...], Value] = {}

    def rule(value: Value, _: IsPrivate) -> Value:
        value = _simpler(value, seen) or value
        if value.node is None or len(value.node.results) > 1:
            return value
        return seen.setdefault(identity(value.operation, value.node.inputs), value)

    return rewrite(graph, rule)


def _simpler(value: Value, seen: dict[tuple[Any, ...], Value]) -> Value | None:
    operation = value.operation
    if isinstance(operation, Reshape):
        return ops.reshape(value["src"], value.shape)
    if isinstance(operation, Transpose):
        return ops.transpose(value["src"], operation.order)
    if is_bare(value, Concat):
        return _shorter_concat(value, seen)
    for x, factor in either_way(value, "mul"):
        if number(factor) == 1 and not dequantised(value):  # later passes look for its scale
            return ops.expand(x, value.shape)
    if (found := arguments(value, "power")) and (exponent := number(found[1])) in _POWERS:
        return ops.expand(ops.step(_POWERS[exponent], found[0]), value.shape)
    return None


def _shorter_concat(value: Value, seen: dict[tuple[Any, ...], Value]) -> Value | None:
    """Fewer and larger parts, whose producers can then write straight into the result."""
    assert value.node is not None
    axis, parts = value.operation.axis, list(value.node.inputs.values())
    if any(part.dtype != value.dtype for part in parts):
        return None
    # A DenseNet block joins the parts of an earlier concat, and one more.
    start = dict(list(value.node.inputs.items())[:-1])
    if (earlier := seen.get(identity(value.operation, start))) is not None:
        return ops.concat([earlier, parts[-1]], axis)
    joined = parts[:1]
    for _, part in pairwise(parts):
        both = _adjacent_slices(joined[-1], part, axis)
        joined[-1:] = [both] if both else [joined[-1], part]
    return ops.concat(joined, axis) if len(joined) < len(parts) else None


def _adjacent_slices(a: Value, b: Value, axis: int) -> Value | None:
    """One slice, where `b` goes on along `axis` from where `a` ends."""
    first, second = _span(a, axis), _span(b, axis)
    if first is None or second is None or a["src"] is not b["src"]:
        return None
    if not sizes.are_same(first.stop, second.start):
        return None
    return ops.cut(a["src"], axis, slice(first.start, second.stop))


def _span(value: Value, axis: int) -> slice | None:
    """What a slice takes of `axis`, if it takes all of the other axes and skips nothing."""
    cut = value.operation
    if not isinstance(cut, Slice) or any(step != 1 for step in cut.steps):
        return None
    pairs = enumerate(zip(value.shape, value["src"].shape, strict=True))
    if any(not sizes.are_same(taken, extent) for i, (taken, extent) in pairs if i != axis):
        return None
    return slice(cut.starts[axis], cut.starts[axis] + value.shape[axis])
