"""Settles what each layer left open: its algorithm, and whether a bias needs a gradient."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from ..._primitives.counting import only_counts
from ..._problems import conv
from ..._problems.gemm import Matmul
from ..._problems.quantized import QuantizedMatmul
from ..._problems.types import F32
from ..evaluate import data_of
from ..graph import Graph, Node, Value, node_of

_CONVOLUTIONS = (conv.Forward, conv.BackwardData, conv.BackwardWeights)


def choose_algorithms(graph: Graph, algorithm: str) -> Graph:
    """Weights that are all -1, 0 or 1 get the direct sum, so that counting stays exact."""
    nodes = graph.nodes()
    used = graph.uses(nodes)
    new: dict[Value, Value] = {}
    for node in nodes:  # `rewrite` would pass over a weight gradient, which has two results
        inputs = {name: new.get(value, value) for name, value in node.inputs.items()}
        if isinstance(node.operation, _CONVOLUTIONS):
            copy = node_of(_settled(node, algorithm, used), inputs)
        elif _is_linear_layer(node):
            copy = Node(replace(node.operation, algorithm=algorithm), inputs, node.results)
        else:
            copy = Node(node.operation, inputs, node.results)
        new.update((node.result(name), copy.result(name)) for name in copy.results)
    return Graph(graph.inputs, tuple(new.get(value, value) for value in graph.outputs))


def _is_linear_layer(node: Node) -> bool:
    if isinstance(node.operation, QuantizedMatmul):
        return node.operation.algorithm == "auto"
    if not isinstance(node.operation, Matmul):
        return False
    weights = node.inputs["weights"]
    return weights.is_constant and weights.dtype == node.inputs["src"].dtype == F32


def _settled(node: Node, algorithm: str, used: Container[Value]) -> Any:
    layer = node.operation
    if "grad_bias" in node.results and node.result("grad_bias") not in used:
        layer = replace(layer, with_bias=False)
    if layer.algorithm in ("direct", "winograd"):
        return layer
    weights = node.inputs.get("weights")
    if weights is not None and weights.is_constant and only_counts(data_of(weights)):
        return replace(layer, algorithm="direct")
    return replace(layer, algorithm=algorithm) if layer.algorithm == "auto" else layer
