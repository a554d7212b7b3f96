"""Stand-ins for the ATen operators that only training needs. Their results are new tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..._functional import layers as functions
from .layers import Settings, new_tensor
from .match import MAX_POOLS, conv_keywords, pool_keywords
from .nodes import arguments_of, aten, is_usable, layout_of, traced

# A function of ours, the nodes that it takes, and its keywords.
StandIn = tuple[Callable[..., Any], list[Node], dict[str, Any]]


def stand_in(node: Node, settings: Settings) -> StandIn | None:
    if node.target not in _OPERATORS:
        return None
    function, names, rank = _OPERATORS[node.target]
    given, results = arguments_of(node), traced(node)
    inputs = [given[name] for name in names]
    results = results if isinstance(results, tuple | list) else [results]
    if not all(is_usable(given[name]) for name in names if name != "indices"):
        return None
    if rank and traced(inputs[0]).ndim != rank + 2:
        return None
    layouts = ["plain" if value is None else layout_of(value) for value in results]
    keywords = pool_keywords(given) if rank else conv_keywords(given)
    if keywords is None or None in layouts:
        return None
    if not rank:
        keywords["wanted"] = given["output_mask"]
    return function, inputs, keywords | {"layouts": layouts, "device": settings.device}


def _conv_backward(
    grad: Tensor, x: Tensor, w: Tensor, *, wanted: list[bool], layouts: list[str], **layer: Any
) -> list[Tensor | None]:
    transposed = "output_padding" in layer
    grads: list[Tensor | None] = [None] * 3
    if wanted[0]:
        data = (
            functions.conv_transpose_backward_data if transposed else functions.conv_backward_data
        )
        grads[0] = data(grad, w, x.shape, **layer, out=new_tensor(x.shape, x.dtype, layouts[0]))
    if wanted[1] or wanted[2]:
        weights = functions.conv_backward_weights
        if transposed:
            weights = functions.conv_transpose_backward_weights
        out = new_tensor(w.shape, w.dtype, layouts[1]), w.new_empty(grad.shape[1])
        grads[1:] = weights(x, grad, w.shape, **layer, out=out)
    return [result if want else None for result, want in zip(grads, wanted, strict=True)]


def _max_pool_with_indices(x: Tensor, *, layouts: list[str], **layer: Any) -> Any:
    return functions.max_pool(x, **layer, return_indices=True, layout=layouts[0])


def _max_pool_backward(
    grad: Tensor, x: Tensor, indices: Tensor, *, layouts: list[str], **layer: Any
) -> Any:
    return functions.max_pool_backward(grad, indices, x.shape, **layer, layout=layouts[0])


def _avg_pool_backward(grad: Tensor, x: Tensor, *, layouts: list[str], **layer: Any) -> Any:
    return functions.avg_pool_backward(grad, x.shape, **layer, layout=layouts[0])


# The stand-in, the arguments that it takes, and a pooling's number of spatial axes.
_POOLED = ("grad_output", "self")
_OPERATORS: dict[Any, tuple[Callable[..., Any], tuple[str, ...], int]] = {
    aten.convolution_backward.default: (_conv_backward, ("grad_output", "input", "weight"), 0),
    aten.max_pool2d_with_indices_backward.default: (_max_pool_backward, (*_POOLED, "indices"), 2),
    aten.max_pool3d_with_indices_backward.default: (_max_pool_backward, (*_POOLED, "indices"), 3),
    aten.avg_pool2d_backward.default: (_avg_pool_backward, _POOLED, 2),
    aten.avg_pool3d_backward.default: (_avg_pool_backward, _POOLED, 3),
    **{pool: (_max_pool_with_indices, ("self",), rank) for pool, rank in MAX_POOLS.items()},
}
