"""Runs layers that differ only in their constant weights as one, such as attention's Q, K and V."""

from collections import defaultdict
from typing import Any

from ..._problems import conv
from ..._problems.concat import Concat
from ..._problems.gemm import Matmul
from .. import ops
from ..graph import Graph, Node, Value, apply, identity
from ..rewrite import Renamed, rebuild


def merge_siblings(graph: Graph) -> Graph:
    """The source is then read, staged or transformed once. Each result is a slice."""
    nodes = graph.nodes()
    # These are written straight into their place, which a slice of a shared result cannot be.
    placed = set(graph.outputs)
    placed.update(v for n in nodes if isinstance(n.operation, Concat) for v in n.inputs.values())
    families: defaultdict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in nodes:
        if _may_merge(node) and node.result() not in placed:
            families[_family(node)].append(node)
    siblings = {node: family for family in families.values() if len(family) > 1 for node in family}
    slices: dict[Node, Value] = {}

    def visit(node: Node, renamed: Renamed) -> Value | None:
        if node in siblings and node not in slices:
            slices.update(_merged(siblings[node], renamed(node.inputs["src"])))
        return slices.get(node)

    return rebuild(graph, visit)


def _may_merge(node: Node) -> bool:
    layer = node.operation
    if isinstance(layer, conv.Forward):
        is_dense = layer.groups == 1 and not layer.transposed
    else:
        is_dense = isinstance(layer, Matmul) and node.inputs["weights"].rank == 2
    own = {name: value for name, value in node.inputs.items() if name != "src"}
    if not is_dense or not own.keys() <= {"weights", "bias"}:
        return False
    columns = node.result().shape[_axes(node)[1]]
    whole_bias = "bias" not in own or own["bias"].shape == (columns,)
    return whole_bias and all(value.is_constant for value in own.values())


def _axes(node: Node) -> tuple[int, int]:
    """The axis of the columns in the weights, and in the result."""
    return (0, 1) if isinstance(node.operation, conv.Forward) else (1, -1)


def _family(node: Node) -> tuple[Any, ...]:
    rest = list(node.inputs["weights"].shape)
    del rest[_axes(node)[0]]
    types = sorted((name, value.dtype.name) for name, value in node.inputs.items())
    return identity(node.operation, {"src": node.inputs["src"]}), *rest, *types


def _merged(family: list[Node], src: Value) -> dict[Node, Value]:
    weight_axis, result_axis = _axes(family[0])
    joined = {
        name: ops.concat([node.inputs[name] for node in family], axis)
        for name, axis in (("weights", weight_axis), ("bias", 0))
        if name in family[0].inputs
    }
    whole = apply(family[0].operation, src=src, **joined)
    slices, start = {}, 0
    for node in family:
        stop = start + node.result().shape[result_axis]
        slices[node] = ops.cut(whole, result_axis, slice(start, stop))
        start = stop
    return slices
