"""How a pass makes a new graph from an old one, node by node and in the same order."""

from collections import Counter
from collections.abc import Callable

from .graph import Graph, Node, Value

Renamed = Callable[[Value], Value]
IsPrivate = Callable[[Value], bool]


def rebuild(graph: Graph, visit: Callable[[Node, Renamed], Value | None]) -> Graph:
    """Calls `visit` with each old node, and a function from old values to their new ones.

    `visit` returns the value that replaces the node's result "dst", or None to keep the node.
    """
    new: dict[Value, Value] = {}

    def renamed(value: Value) -> Value:
        return new.get(value, value)

    for node in graph.nodes():
        replacement = visit(node, renamed)
        # Most passes change little. Nodes are copied only so that they follow the new ones.
        if not new and (replacement is None or replacement is node.result()):
            continue
        if replacement is not None:
            new[node.result()] = replacement
            continue
        copy = copy_of(node, renamed)
        new.update((node.result(name), copy.result(name)) for name in node.results)
    return Graph(graph.inputs, tuple(map(renamed, graph.outputs)))


def rewrite(graph: Graph, rule: Callable[[Value, IsPrivate], Value | None]) -> Graph:
    """Calls `rule` on each node that has one result, after the node's inputs were rewritten.

    `rule` returns an equivalent value, or None to keep the node. Its second argument tells whether
    a value has only one reader. That matters for speed alone, since a value with other readers
    stays in the graph.
    """
    old_uses = graph.uses(graph.nodes())
    uses: Counter[Value] = Counter()
    has_changed = False

    def is_private(value: Value) -> bool:
        return uses[value] <= 1

    def visit(node: Node, renamed: Renamed) -> Value | None:
        nonlocal has_changed
        if len(node.results) > 1:
            return None
        old = node.result()
        value = copy_of(node, renamed).result() if has_changed else old
        value = rule(value, is_private) or value
        has_changed |= value is not old
        assert (value.shape, value.dtype) == (old.shape, old.dtype)
        # Where the rule gave an earlier value, this node has stopped being one of its readers.
        uses[value] += old_uses[old] - (value in uses)
        return value

    return rebuild(graph, visit)


def copy_of(node: Node, renamed: Renamed) -> Node:
    inputs = {name: renamed(value) for name, value in node.inputs.items()}
    return Node(node.operation, inputs, node.results)
