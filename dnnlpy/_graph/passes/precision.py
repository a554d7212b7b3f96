"""`precision="bfloat16"`: layers multiply in bfloat16, and activations are stored in it.

A layer is a convolution, a product or an attention. An activation is the result of a layer, or a
value computed from one. Inputs, outputs, statistics, biases, and values computed only from
positions or masks stay float32.
"""

from collections import defaultdict
from dataclasses import replace

from ... import _sizes as sizes
from ..._problems import conv
from ..._problems.append import Append
from ..._problems.attention import Attention
from ..._problems.concat import Concat
from ..._problems.gemm import Brgemm, Matmul
from ..._problems.norm import LayerNorm, Softmax
from ..._problems.reduce import Moments, Reduce, Scan
from ..._problems.resample import Resample
from ..._problems.sample import Sample
from ..._problems.scatter import Scatter
from ..._problems.types import BF16, F32
from .. import ops
from ..graph import Graph, Node, Value, node_of
from ..match import steps_of
from ..views import Expand, View
from .mask_fills import holders_of_fills

_LAYERS = (conv.Forward, Matmul, Brgemm, Attention)
_FACTORS = ("src", "weights", "keys", "values")
_MIN_DEPTH = 8  # shorter sums read pixels or positions, and are no faster in bfloat16
# A small change in the argument of one of these changes its result altogether.
_SENSITIVE = frozenset(
    ["floor", "ceil", "trunc", "round", "mod", "fmod", "floor_div", "sin", "cos", "tan", "eq", "ne"]
)


def narrow_to_bfloat16(graph: Graph) -> Graph:
    nodes = graph.nodes()
    narrow = _narrow_values(graph, nodes)
    new: dict[Value, Value] = {}
    casts: dict[Value, Value] = {}

    def in_halves(value: Value) -> Value:
        if isinstance(value.operation, Expand):
            return ops.expand(in_halves(value["src"]), value.shape)
        if value not in casts:
            casts[value] = ops.cast(value, BF16)
        return casts[value]

    for node in nodes:
        inputs = {name: new.get(value, value) for name, value in node.inputs.items()}
        inputs |= {name: in_halves(inputs[name]) for name in _factors(node)}
        operation = node.operation
        if not _follows_source(node) and node.result().dtype == F32:
            dtype = BF16 if node.result() in narrow else F32
            operation = replace(operation, result=operation.result._replace(dtype=dtype))
        copy = node_of(operation, inputs)
        new.update((node.result(name), copy.result(name)) for name in node.results)
    return Graph(graph.inputs, tuple(new.get(value, value) for value in graph.outputs))


def _factors(node: Node) -> list[str]:
    """The inputs to round to bfloat16. Short sums, as in depthwise layers, have none."""
    names = [name for name in _FACTORS if name in node.inputs]
    if not _is_layer(node) or any(node.inputs[name].dtype != F32 for name in names):
        return []
    if _reads_cache_once(node):
        return []
    depth = node.inputs["src"].shape[-1]
    if isinstance(node.operation, conv.Forward):
        depth = node.inputs["src"].shape[1] // node.operation.groups
    return names if depth >= _MIN_DEPTH else []


def _reads_cache_once(node: Node) -> bool:
    """Whether it is one token's attention to a cache, which is quicker to read than to convert."""
    if not isinstance(node.operation, Attention):
        return False
    keys = node.inputs["keys"]
    while isinstance(keys.operation, View):
        keys = keys["src"]
    is_cache = isinstance(keys.operation, Append | Concat) and keys["src"].node is None
    return is_cache and sizes.are_same(node.inputs["src"].shape[-2], 1)


def _narrow_values(graph: Graph, nodes: list[Node]) -> set[Value]:
    """The float32 values to store in halves."""
    multiplied = _only_multiplied(graph, nodes)
    fills = holders_of_fills(graph, nodes)
    wide = _needed_wide(graph, nodes, fills) | fills
    narrow: set[Value] = set()
    for node in nodes:
        value = node.result()
        if _follows_source(node):
            is_narrow = node.inputs["src"] in narrow
        else:
            is_narrow = value in multiplied or (value not in wide and _is_activation(node, narrow))
        if is_narrow and value.dtype == F32 and len(node.results) == 1:
            narrow.add(value)
    return narrow


def _is_activation(node: Node, narrow: set[Value]) -> bool:
    if isinstance(node.operation, Reduce | Moments | Scan):
        return False
    is_convolution = isinstance(node.operation, conv.Forward) and node.inputs["src"].dtype == F32
    return is_convolution or bool(_factors(node)) or not narrow.isdisjoint(node.inputs.values())


def _only_multiplied(graph: Graph, nodes: list[Node]) -> set[Value]:
    """The values that all their readers would round to halves anyway."""
    answers: defaultdict[Value, list[bool]] = defaultdict(list)
    for value in graph.outputs:
        answers[value].append(False)
    for node in reversed(nodes):
        passes_on = isinstance(node.operation, View) and all(answers[node.result()])
        factors = _factors(node)
        for name, value in node.inputs.items():
            answers[value].append(passes_on or name in factors)
    return {value for value, each in answers.items() if all(each)}


def _needed_wide(graph: Graph, nodes: list[Node], fills: set[Value]) -> set[Value]:
    """The values that a reader needs in float32, and their sources back to the nearest layers."""
    uses = graph.uses(nodes)
    wide = set(graph.outputs)
    for node in reversed(nodes):
        results = [node.result(name) for name in node.results]
        if isinstance(node.operation, LayerNorm):
            src = node.inputs["src"]
            if uses[src] > 1 or _adds_a_residual(src):
                wide.add(src)  # a residual stream, whose roundings would add up
        if isinstance(node.operation, Resample) and node.inputs.get("fill") in fills:
            wide.add(node.inputs["src"])  # the fill is converted to the source's type
        if isinstance(node.operation, Sample):  # bfloat16 cannot tell pixel 256 from 257
            wide.update(value for name, value in node.inputs.items() if name != "src")
        if _is_layer(node):
            wide.update(value for name, value in node.inputs.items() if name == "mask")
        elif (
            isinstance(node.operation, Softmax | Scatter)
            or _keeps_precision(node)
            or any(value in wide or value.dtype != F32 for value in results)
            or any(step.op in _SENSITIVE for step in steps_of(node))
        ):
            wide.update(node.inputs.values())
    return wide


def _adds_a_residual(value: Value) -> bool:
    inputs = value.node.inputs if value.node else {}
    return any(name.startswith("operand") and not each.is_constant for name, each in inputs.items())


def _is_layer(node: Node) -> bool:
    return isinstance(node.operation, _LAYERS) and not _keeps_precision(node)


def _keeps_precision(node: Node) -> bool:
    return isinstance(node.operation, Matmul) and node.operation.keeps_precision


def _follows_source(node: Node) -> bool:
    """Whether its result always has the type of its source, as that of a view or a gather does."""
    return not hasattr(node.operation, "result")
