"""Saves launches around products with packed matrices, of which a token takes some hundreds."""

from collections import defaultdict
from dataclasses import replace

from ... import _sizes as sizes
from ..._problems.norm import LayerNorm
from ..._problems.packing import NAMES
from ..._problems.quantized import NORM_SCALE, SECOND, QuantizedMatmul
from ..._problems.types import F32
from ...codegen._arch import Arch
from ...codegen._target import Target
from ..graph import Graph, Node, Value, apply
from ..match import is_bare
from ..rewrite import IsPrivate, Renamed, rebuild, rewrite

_MAX_READERS = 3  # of a norm, each of which computes it again


def fuse_into_packed_products(graph: Graph, target: Target) -> Graph:
    """A product takes in the RMS norm before it, and for one row a gate's second product too."""
    if target.arch is not Arch.cpu:
        return graph
    return _with_norms(rewrite(graph, _paired))


def _paired(value: Value, is_private: IsPrivate) -> Value | None:
    product = value.operation
    if value.node is None or not isinstance(product, QuantizedMatmul) or product.paired:
        return None
    if value.dtype != F32 or not sizes.are_same(value.size, product.shape[1]):
        return None
    inputs = value.node.inputs
    for name, other in inputs.items():
        if name.startswith("operand") and is_private(other) and _is_twin(other, value.node):
            assert other.node
            second = {f"{SECOND}_{n}": x for n, x in other.node.inputs.items() if n in NAMES}
            kept = {n: x for n, x in inputs.items() if n != name}
            return apply(replace(product, paired=name), **kept, **second)
    return None


def _is_twin(other: Value, node: Node) -> bool:
    """Whether it is the plain product of the node's source and a matrix of the same form."""
    if other.node is None or not is_bare(other, QuantizedMatmul) or other.dtype != F32:
        return False
    forms = [
        (each.packing, each.shape, each.algorithm) for each in (other.operation, node.operation)
    ]
    types = {name: x.dtype for name, x in other.node.inputs.items()}
    wanted = {name: x.dtype for name, x in node.inputs.items() if name in (*NAMES, "src")}
    return other["src"] is node.inputs["src"] and forms[0] == forms[1] and types == wanted


def _with_norms(graph: Graph) -> Graph:
    readers: defaultdict[Value, list[bool]] = defaultdict(list)  # whether each only multiplies it
    for value in graph.outputs:
        readers[value].append(False)
    for node in graph.nodes():
        for name, value in node.inputs.items():
            readers[value].append(name == "src" and isinstance(node.operation, QuantizedMatmul))

    def visit(node: Node, renamed: Renamed) -> Value | None:
        if not isinstance(node.operation, QuantizedMatmul):
            return None
        norm = node.inputs["src"]
        if not (_is_rms_norm(norm) and all(readers[norm]) and len(readers[norm]) <= _MAX_READERS):
            return None
        assert norm.node
        own = {NORM_SCALE if name == "scale" else name: x for name, x in norm.node.inputs.items()}
        inputs = {name: renamed(value) for name, value in {**node.inputs, **own}.items()}
        return apply(replace(node.operation, norm_eps=norm.operation.eps), **inputs)

    return rebuild(graph, visit)


def _is_rms_norm(value: Value) -> bool:
    """Of float32, along the last axis, with at most a scale for each place on it."""
    if value.node is None or not is_bare(value, LayerNorm) or value.dtype != F32:
        return False
    norm, inputs = value.operation, value.node.inputs
    is_plain = not norm.centred and norm.axes == (value.rank - 1,) and "bias" not in inputs
    return is_plain and ("scale" not in inputs or inputs["scale"].shape == value.shape[-1:])
