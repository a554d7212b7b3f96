"""Sorts a graph's operators into as few pieces as the operators that stay in PyTorch allow.

Stage `i` is some of PyTorch's operators followed by piece `i`. Views and sizes belong to no stage.
They cost nothing, so whoever reads one computes it.
"""

from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from .nodes import is_view, producer
from .sizes import is_size, symbols_in
from .writer import Lowering


class Stages:
    def __init__(self, graph: Graph) -> None:
        self.lowering = Lowering(graph)
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        self.sizes = {n for n in calls if is_size(n) and self._is_known(n)}
        self.views = {n for n in calls if is_view(n) and self.lowering.takes(n)}
        rest = [node for node in calls if node not in self.sizes and node not in self.views]
        self.lowered = {node for node in rest if self.lowering.takes(node)}
        self.of: dict[Node, int] = {}  # in the graph's order
        writes_in_place = any(map(_writes_in_place, rest))
        self._place_early(rest, writes_in_place)
        if not writes_in_place:
            self._delay_lowered()

    def base(self, node: Node) -> Node:
        """The tensor that a node is a view of, or else the node."""
        while node in self.views:
            node = node.all_input_nodes[0]
        return node

    def reads(self, node: Node) -> list[Node]:
        """The tensors and unknown sizes that a node needs, seen through views."""
        return [self.base(read) for read in node.all_input_nodes if read not in self.sizes]

    def _is_known(self, size: Node) -> bool:
        """`item` of a constant is traced as its number, but the graph may assert on that later."""
        return self.lowering.knows(symbols_in([size])) and bool(size.users)

    def _place_early(self, nodes: list[Node], keeps_order: bool) -> None:
        """Operators with effects, such as drawing random numbers, keep their order."""
        last_ordered: list[Node] = []
        for node in nodes:
            is_kept = node not in self.lowered
            is_ordered = keeps_order or (is_kept and _has_effects(node))
            before = [*self.reads(node), *(last_ordered if is_ordered else ())]
            earliest = (self.of.get(n, 0) + (is_kept and n in self.lowered) for n in before)
            self.of[node] = max(earliest, default=0)
            if is_ordered:
                last_ordered = [node]

    def _delay_lowered(self) -> None:
        """Moves each node to its last possible piece, so that few tensors cross pieces."""
        deadlines: defaultdict[Node, list[int]] = defaultdict(list)
        for node in reversed(self.of):
            if node in self.lowered and producer(node) is node:
                self.of[node] = min(deadlines[node], default=self.of[node])
            is_pick = producer(node) is not node
            if is_pick and node in self.lowered:
                deadlines[producer(node)] += deadlines[node]
                continue
            for read in self.reads(node):
                deadlines[read].append(self.of[node] - (node not in self.lowered))
        for node in self.of:
            self.of[node] = self.of[producer(node)] if node in self.lowered else self.of[node]


def _writes_in_place(node: Node) -> bool:
    schema: Any = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def _has_effects(node: Node) -> bool:
    """Only ATen's operators are known to declare theirs."""
    if producer(node) is not node:
        return False
    return getattr(node.target, "namespace", None) != "aten" or node.is_impure()
