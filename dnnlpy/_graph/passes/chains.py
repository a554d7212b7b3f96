"""Gives a pointwise convolution and the depthwise one after it one kernel, where that is faster."""

from ..._problems import conv
from ..._problems.chain import ConvChain, input_name
from ..._problems.problem import Conv
from ...codegen._target import Target
from ..graph import Graph, Node, Value, apply, description_of
from ..rewrite import Renamed, rebuild

_LONGEST = 3


def chain_convolutions(graph: Graph, target: Target) -> Graph:
    """In one kernel, the intermediate results stay in a core's cache. The result is the same."""
    # Generators load on first use.
    from ...codegen._cpu.convolution.chain_cuts import chain_length

    nodes = graph.nodes()
    uses = graph.uses(nodes)
    layers = [node for node in nodes if isinstance(node.operation, conv.Forward)]
    following = {
        src.node: node
        for node in layers
        if uses[src := node.inputs["src"]] == 1 and list(node.inputs.values()).count(src) == 1
    }
    chains: dict[Node, list[Node]] = {}  # by their last layers
    taken: set[Node] = set()
    for first in layers:
        run = [first]
        while len(run) < _LONGEST and run[-1] in following:
            run.append(following[run[-1]])
        if first in taken or len(run) < 2 or run[1].operation.groups == 1:
            continue
        if length := chain_length(list(map(_problem, run)), target):
            chains[run[length - 1]] = run[:length]
            taken.update(run[:length])

    def visit(node: Node, renamed: Renamed) -> Value | None:
        if node not in chains:
            return None
        inputs = {
            input_name(i, name): renamed(value)
            for i, layer in enumerate(chains[node])
            for name, value in layer.inputs.items()
            if name != "src"
        }
        operation = ConvChain(tuple(layer.operation for layer in chains[node]))
        return apply(operation, src=renamed(chains[node][0].inputs["src"]), **inputs)

    return rebuild(graph, visit)


def _problem(layer: Node) -> Conv:
    problem = description_of(layer.operation, layer.inputs).problem
    assert isinstance(problem, Conv)
    return problem
