"""Which of a graph's nodes must run, in what order, and how many its functions expand to."""

import graphlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx import FunctionProto, GraphProto, NodeProto

from .nodes import MAX_DEPTH, require_depth

MAX_INLINED_NODES = 1_000_000

FunctionKey = tuple[str, str, str]


def label_of(node: NodeProto) -> str:
    """How an error names a node."""
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


def function_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def needed(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that the outputs depend on, and the names of all the tensors that they need."""
    writers = defaultdict(list)
    for i, node in enumerate(nodes):
        for name in node.output:
            writers[name].append(i)
    kept: set[int] = set()
    names: set[str] = set()
    pending = list(outputs)
    while pending:
        name = pending.pop()
        if name and name not in names:
            names.add(name)
            for i in set(writers[name]) - kept:
                kept.add(i)
                pending += _names_read(nodes[i])
    return [nodes[i] for i in sorted(kept)], names


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """ONNX asks for sorted nodes, but editing tools leave them unsorted. A sorted order is kept."""
    writers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = {
        i: [writers[name] for name in _names_read(node) if name in writers]
        for i, node in enumerate(nodes)
    }
    if all(writer < i for i, earlier in needs.items() for writer in earlier):
        return list(nodes)
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        member = nodes[error.args[1][0]]
        raise ValueError(f"the graph has a cycle through {label_of(member)}") from None


def invariant_places(body: GraphProto) -> list[int]:
    """The places of the values that a loop's body passes on unchanged, among its inputs."""
    sources = {n.output[0]: n.input[0] for n in body.node if _is_identity(n)}
    places = []
    for place, (given, result) in enumerate(zip(body.input[2:], body.output[1:], strict=False), 2):
        name = result.name
        for _ in range(min(len(sources), MAX_DEPTH)):
            name = sources.get(name, name)
        places += [place] * (name == given.name)
    return places


def _is_identity(node: NodeProto) -> bool:
    return function_key(node) == ("", "Identity", "") and len(node.input) == len(node.output) == 1


def require_finite(graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """A few functions that each call the next twice would take for ever to inline."""
    sizes: dict[FunctionKey, int] = {}

    def added_by(nodes: Iterable[NodeProto], callers: tuple[FunctionKey, ...]) -> int:
        called = [key for key in map(function_key, _nested(nodes)) if key in functions]
        for key in called:
            if key in callers:
                raise ValueError(f"function {key[1]!r} is recursive: its calls form a cycle")
            require_depth(len(callers))
            if key not in sizes:
                body = functions[key].node
                sizes[key] = len(list(_nested(body))) + added_by(body, (*callers, key))
        return sum(sizes[key] for key in called)

    if functions and added_by(graph.node, ()) > MAX_INLINED_NODES:
        raise ValueError(f"the model's functions expand to over {MAX_INLINED_NODES} nodes")


def _branches(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their branches at any depth."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        pending += (inner for branch in _branches(node) for inner in branch.node)


def _names_read(node: NodeProto) -> set[str]:
    """A node's inputs, and the names that its branches take from outside."""
    names = set(node.input)
    for branch in _branches(node):
        read = {port.name for port in branch.output}.union(*map(_names_read, branch.node))
        own = {name for inner in branch.node for name in inner.output}
        names |= read - own - {each.name for each in (*branch.input, *branch.initializer)}
    return names
