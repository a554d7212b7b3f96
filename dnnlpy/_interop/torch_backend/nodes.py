"""What an ATen graph's nodes say about their arguments and their traced results."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ..._problems.tensor import Spec, dense_strides

aten: Any = torch.ops.aten
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def arguments_of(node: Node) -> dict[str, Any]:
    """By the names in the operator's schema, defaults included."""
    target: Any = node.target
    defaults = {argument.name: argument.default_value for argument in target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def name_of(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", node.target)).rpartition(".")[2]


def is_literal(value: Any) -> bool:
    """Whether it is known now, and not computed in each call as a dynamic size is."""
    return all(map(is_literal, value)) if isinstance(value, list) else not isinstance(value, Node)


def traced(node: Any) -> Any:
    """The fake tensor of a node's result, or a tuple of them."""
    return node.meta.get("val") if isinstance(node, Node) else None


def is_usable(node: Any) -> bool:
    """Whether it gives a dense float tensor on the CPU, with elements."""
    value = traced(node)
    return (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.layout == torch.strided
        and value.dtype in _FLOATS
        and not has_free_unbacked_symbols(value)
        and all(map(_example, value.shape))
    )


def same_shape(a: Any, b: Any) -> bool:
    """In every call, whatever its sizes."""
    pairs = zip(a.shape, b.shape, strict=False)
    return a.ndim == b.ndim and all(statically_known_true(m == n) for m, n in pairs)


def is_static(shape: Any) -> bool:
    return all(isinstance(extent, int) for extent in shape)


def layout_of(value: Any) -> str | None:
    """The layout that later operators were traced with, if it is one of ours."""
    shape, strides = tuple(map(_example, value.shape)), tuple(map(_example, value.stride()))
    layouts = ("plain", "channels_last")[: 1 + (len(shape) > 2)]
    dense = {layout: dense_strides(Spec(shape, "uint8", layout)) for layout in layouts}
    # PyTorch tells layouts apart even by the strides of axes with one element, so those go first.
    for ignored in (0, 1):
        for layout, own in dense.items():
            if all(n == ignored or a == b for n, a, b in zip(shape, strides, own, strict=True)):
                return layout
    return None


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def first_result(node: Node) -> Node | None:
    """The node that picks the first of several results, if the others go unused."""
    user = only_user(node)
    return user if user and user.target is operator.getitem and user.args[1] == 0 else None


def _example(size: Any) -> int:
    """A dynamic size's value in the traced call. `int` would fix it for all later calls."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)
