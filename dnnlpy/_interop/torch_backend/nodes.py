"""What an ATen graph's nodes say about their arguments and their traced results."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

aten: Any = torch.ops.aten
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


def arguments_of(node: Node) -> dict[str, Any]:
    """By the names in the operator's schema, in its order, defaults included."""
    target: Any = node.target
    defaults = {argument.name: argument.default_value for argument in target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def name_of(node: Node) -> str:
    """Without its library and overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def traced(node: Node) -> Any:
    """The fake tensor of a node's result, a sequence of them, or a number."""
    return node.meta.get("val")


def traced_results(node: Node) -> list[Any]:
    results = traced(node)
    return list(results) if isinstance(results, tuple | list) else [results]


def producer(node: Node) -> Node:
    """The node itself, or the operator of whose several results it picks one."""
    found: Any = node.args[0] if node.target is operator.getitem else node
    return found if isinstance(found, Node) else node


def picks(node: Node) -> dict[Any, Node]:
    """The nodes that pick one of a node's several results, by the result's number."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


def is_view(node: Node) -> bool:
    source = producer(node)
    return getattr(source.target, "is_view", False) or name_of(source) in _UNDECLARED_VIEWS


def is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or name_of(node) in ("_to_copy", "_prelu_kernel", "hardswish")


def reads_storage(node: Node) -> bool:
    """Whether it is an `as_strided` or its scatter that does more than a reshape would."""
    if node.op != "call_function" or not name_of(node).startswith("as_strided"):
        return False
    given: Any = map_arg(arguments_of(node), traced)
    base, offset = given["self"], given["storage_offset"]
    if offset is not None and not statically_known_true(offset == base.storage_offset()):
        return True
    old, new = _long_axes(base.shape, base.stride()), _long_axes(given["size"], given["stride"])
    if len(old) == len(new) and statically_known_true(sym_eq(old, new)):
        return False
    same_count = statically_known_true(math.prod(given["size"]) == base.numel())
    return not (same_count and _is_row_major(old) and _is_row_major(new))


def _long_axes(shape: Any, strides: Any) -> list[tuple[Any, Any]]:
    return [
        (n, s) for n, s in zip(shape, strides, strict=True) if not statically_known_true(n == 1)
    ]


def _is_row_major(axes: list[tuple[Any, Any]]) -> bool:
    steps = [extent * stride for extent, stride in axes[1:]] + [1]
    return all(statically_known_true(a[1] == step) for a, step in zip(axes, steps, strict=False))
