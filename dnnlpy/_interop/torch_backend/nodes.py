"""What an ATen graph's nodes say about their arguments and their traced results."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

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


def keeps_elements(node: Node) -> bool:
    """Whether an `as_strided` only changes the strides of axes that have one element."""
    source: Any = node.args[0]
    old, new = traced(source), traced(node)
    if old.ndim != new.ndim or not statically_known_true(sym_eq(old.shape, new.shape)):
        return False
    strides = zip(old.shape, old.stride(), new.stride(), strict=True)
    return statically_known_true(old.storage_offset() == new.storage_offset()) and all(
        statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in strides
    )
