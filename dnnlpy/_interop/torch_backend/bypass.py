"""Calls an inference graph directly, where AOTAutograd's wrappers would only pass things on.

They apply mutations, rebuild views and subclasses, and set modes for PyTorch's operators. After a
model's run their code is in no cache, and passing through them takes a tenth of a millisecond.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node

from .stages import Stages

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Bypass:
    """`function` takes Dynamo's inputs and gives its outputs. It is None if wrappers are needed."""

    def __init__(self, module: GraphModule, examples: Sequence[Any]) -> None:
        self.function: Callable[..., Any] | None = None
        self._inputs = len(examples)
        results: Any = module.graph.output_node().args[0]
        self._is_plain = (
            not [*module.parameters(), *module.buffers()]
            and all(type(example) in _PLAIN_TENSORS for example in examples)
            and all(type(_example_of(result)) is FakeTensor for result in results)
        )

    def offer(self, graph: Graph, stages: Stages, forward: Callable[[list[Any]], Any]) -> None:
        """`forward` runs the ATen `graph` on a list of inputs."""
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        inputs, outputs = metadata.input_info, metadata.output_info
        if (
            self._is_plain
            and stages.lowered == stages.of.keys()  # so no operator depends on a mode
            and len(graph.find_nodes(op="placeholder")) == len(inputs) == self._inputs
            and len(graph.output_node().args[0]) == len(outputs)  # type: ignore[arg-type]
            and not any(each.mutates_data or each.mutates_metadata for each in inputs)
            and all(map(_is_new_tensor, outputs))
            and metadata.grad_enabled_mutation is None
        ):
            self.function = lambda *tensors: forward(list(tensors))


def _example_of(result: Any) -> Any:
    return result.meta.get("example_value") if isinstance(result, Node) else None


def _is_new_tensor(output: Any) -> bool:
    """An "unsafe" view is one of a tensor that nothing else can see."""
    return output.output_type.name in ("non_alias", "unsafe_view_alias") and not output.dynamic_dims
