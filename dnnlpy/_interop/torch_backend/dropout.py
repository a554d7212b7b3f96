"""Takes dropout apart. PyTorch draws its mask, so the random numbers are those of eager mode.

The mask depends on no tensor's elements. It is drawn before the program runs, so dropout does not
split a program in two.
"""

from typing import Any

import torch
from torch.fx import Graph

from .nodes import aten, picks, traced
from .sizes import find_symbols, symbols_in


def dropout_mask(shape: list[int], strides: list[int], kept_share: float) -> torch.Tensor:
    mask = torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu")
    return mask.bernoulli_(kept_share)


def split_dropout(graph: Graph) -> None:
    symbols = find_symbols(graph).keys()
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, share, is_training = node.args
        example = traced(node)[1]
        if is_training is False or not isinstance(share, float) or not example.is_cpu:
            continue
        if not symbols_in([node]) <= symbols:
            continue
        with graph.inserting_before(node):
            shape = [_size_node(graph, size) for size in example.shape]
            strides = [_size_node(graph, size) for size in example.stride()]
            mask = graph.call_function(dropout_mask, (shape, strides, 1 - share))
            scale = 1 / (1 - share) if share < 1 else 0.0
            masked = graph.call_function(aten.native_dropout_backward.default, (x, mask, scale))
        for i, pick in picks(node).items():
            replacement = (masked, mask)[i]
            replacement.meta.update(pick.meta)
            pick.replace_all_uses_with(replacement)
            graph.erase_node(pick)
        masked.meta["val"], mask.meta["val"] = traced(node)
        graph.erase_node(node)


def _size_node(graph: Graph, size: Any) -> Any:
    """A known size is computed from its traced expression, so its node needs no argument."""
    if isinstance(size, int):
        return size
    node = graph.call_function(torch.sym_int)
    node.meta["val"] = size
    return node
