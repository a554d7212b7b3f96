"""Keeps `nn.LSTM`, `nn.GRU` and `nn.RNN` whole for inference. Tracing would unroll their steps.

Each of ATen's operators gets a twin in our library, with the same arguments and no decomposition.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule
from torch.fx.node import map_arg

from .nodes import aten

_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ARGUMENTS = 9  # of the overload for a padded batch; that for a packed one has as many


def _states(hx: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _empty_results(x: Tensor, hx: Any, *options: Any) -> tuple[Tensor, ...]:
    """With eager mode's strides: the steps are the outermost axis in memory."""
    *_, bidirectional, batch_first = options
    states = _states(hx)
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    y = x.new_empty((steps, batch, states[0].shape[2] * (2 if bidirectional else 1)))
    return y.transpose(0, 1) if batch_first else y, *(x.new_empty(each.shape) for each in states)


def _in_pytorch(name: str, *arguments: Any) -> tuple[Tensor, ...]:
    results = zip(_empty_results(*arguments), getattr(aten, name).input(*arguments), strict=True)
    return tuple(empty.copy_(result) for empty, result in results)


def _twin(name: str) -> Any:
    schema = str(getattr(aten, name).input._schema)
    twin = torch.library.custom_op(
        f"dnnlpy::{name}",
        partial(_in_pytorch, name),
        mutates_args=(),
        schema=schema[schema.index("(") :],
    )
    twin.register_fake(_empty_results)
    return getattr(torch.ops.dnnlpy, name).default


_TWINS = {name: _twin(name) for name in _NAMES}


def _fits_twin(x: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any) -> bool:
    """It must have no projection and no dropout at work."""
    _, _, dropout, is_training, *_ = options
    states = _states(hx)
    is_projected = states[0].shape[2] != states[-1].shape[2]
    is_uniform = all(each.is_cpu and each.dtype == x.dtype for each in (x, *states, *weights))
    return is_uniform and x.is_floating_point() and not (is_projected or (is_training and dropout))


def keep_recurrences_whole(module: GraphModule) -> None:
    """Edits Dynamo's graph, before it is traced into ATen's operators."""
    if any("dual" in getattr(node.target, "__name__", "") for node in module.graph.nodes):
        return  # the graph makes tangents, as `jvp` does, and a twin would drop them
    for name, twin in _TWINS.items():
        for node in module.graph.find_nodes(op="call_function", target=getattr(torch, name)):
            given: Any = map_arg(node.args, lambda each: each.meta.get("example_value"))
            if len(given) != _ARGUMENTS or not isinstance(given[3], bool):  # a packed batch
                continue
            y = node.meta["example_value"][0]
            is_plain = type(y) is FakeTensor and y.dtype == given[0].dtype
            if is_plain and not y.requires_grad and _fits_twin(*given):
                node.target = twin
    module.recompile()


def decompose_into_twins(decompositions: Any) -> None:
    """Edits the table with which an exported program is taken apart."""

    def decompose(twin: Any, usual: Callable[..., Any], *arguments: Any) -> Any:
        return (twin if _fits_twin(*arguments) else usual)(*arguments)

    for name, twin in _TWINS.items():
        operator = getattr(aten, name).input
        decompositions[operator] = partial(decompose, twin, decompositions[operator])
