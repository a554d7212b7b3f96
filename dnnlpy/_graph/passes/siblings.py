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
    """The merged layer reads the source once, and each old result is a slice of its result."""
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
            slices.update(_merged(siblings[node], renamed))
        return slices.get(node)

    return rebuild(graph, visit)


def _may_merge(node: Node) -> bool:
    layer = node.operation
    if isinstance(layer, conv.Forward):
        is_dense = layer.groups == 1 and not layer.transposed
    else:
        is_dense = isinstance(layer, Matmul) and node.inputs["weights"].rank == 2
    if not is_dense or not node.inputs["weights"].is_constant:
        return False
    own = _own(node)
    if isinstance(layer, conv.Forward) and any(name.startswith("operand") for name in own):
        return False
    columns = node.result().shape[_axes(node)[1]]
    vectors = (value for name, value in own.items() if name != "weights")
    return all(v.is_constant and v.shape in ((), (1,), (columns,)) for v in vectors)


def _own(node: Node) -> dict[str, Value]:
    """The inputs that are joined. Siblings share the others: a source, its zero point and scale."""
    own = {}
    for name, given in node.inputs.items():
        value = given if name == "weights" else ops.unexpanded(given)
        if not name.startswith("src") and (value.rank or value.is_constant):
            own[name] = value
    return own


def _shared(node: Node) -> dict[str, Value]:
    own = _own(node)
    others = {name: value for name, value in node.inputs.items() if name not in own}
    return {name: x if name == "src" else ops.unexpanded(x) for name, x in others.items()}


def _axes(node: Node) -> tuple[int, int]:
    """The axis of the columns in the weights, and in the result."""
    return (0, 1) if isinstance(node.operation, conv.Forward) else (1, -1)


def _family(node: Node) -> tuple[Any, ...]:
    rest = list(node.inputs["weights"].shape)
    del rest[_axes(node)[0]]
    types = sorted((name, value.dtype.name) for name, value in node.inputs.items())
    return identity(node.operation, _shared(node)), *rest, *types


def _merged(family: list[Node], renamed: Renamed) -> dict[Node, Value]:
    weight_axis, result_axis = _axes(family[0])
    inputs = {name: renamed(value) for name, value in _shared(family[0]).items()}
    inputs["weights"] = ops.concat([node.inputs["weights"] for node in family], weight_axis)
    for name in (name for name in _own(family[0]) if name != "weights"):
        vectors = [ops.expand(_own(n)[name], [n.result().shape[result_axis]]) for n in family]
        inputs[name] = ops.concat(vectors, 0)
    whole = apply(family[0].operation, **inputs)
    slices, start = {}, 0
    for node in family:
        stop = start + node.result().shape[result_axis]
        slices[node] = ops.cut(whole, result_axis, slice(start, stop))
        start = stop
    return slices
