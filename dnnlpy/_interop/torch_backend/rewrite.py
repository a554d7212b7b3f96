"""From an ATen graph to one that calls our layers, a segment at a time."""

import operator
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from .gradients import stand_in
from .layers import Settings
from .match import Match, find_layers
from .nodes import layout_of, name_of, traced
from .segment import Buffers, Segment, Step

# Besides pointwise operators, these take any strides. Others, such as `view`, may not.
_ANY_STRIDES = {
    "_native_batch_norm_legit_no_training", "_to_copy", "cat", "constant_pad_nd", "interpolate",
    "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "replication_pad1d",
    "replication_pad2d", "replication_pad3d", "slice", "squeeze", "unsqueeze",
}  # fmt: skip
_PLAIN_NAMES = {
    "_native_batch_norm_legit_no_training": "batch_norm",
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "_adaptive_avg_pool3d": "adaptive_avg_pool3d",
    "_prelu_kernel": "prelu",
    "addmm": "linear",
    "mm": "linear",
}


@dataclass(frozen=True)
class Report:
    """What became of one graph."""

    kind: str  # "inference", or training's "forward" or "backward"
    lowered: tuple[str, ...]  # each layer, such as "convolution + batch_norm + relu"
    kept: tuple[str, ...]  # each operator that stays in PyTorch

    def __str__(self) -> str:
        lines = [f"{self.kind} graph"]
        for title, names in (("lowered", self.lowered), ("left to PyTorch", self.kept)):
            lines.append(f"  {title}: {len(names)}")
            lines += [f"  {count:5} x {name}" for name, count in Counter(names).items()]
        return "\n".join(lines)


def rewrite(
    graph: Graph, kind: str, lasting: Set[Node], settings: Settings
) -> tuple[Graph, Report]:
    rewriter = _Rewriter(graph, find_layers(graph, lasting, settings), settings)
    for node in graph.nodes:
        rewriter.add(node)
    return rewriter.graph, Report(kind, tuple(rewriter.lowered), tuple(rewriter.kept))


class _Rewriter:
    def __init__(self, graph: Graph, matches: dict[Node, Match], settings: Settings) -> None:
        self.graph = Graph()
        self.lowered: list[str] = []
        self.kept: list[str] = []
        self._matches, self._settings = matches, settings
        self._buffers = Buffers(settings.device)
        self._copies: dict[Node, Node] = {}
        self._open: dict[Node, Match] = {}  # the segment that is being gathered
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        self._any_layout: set[Node] = set()  # values whose strides cannot show in any result
        for node in reversed(graph.nodes):
            if self._is_needed(node):
                if all(map(self._ignores_layout, self._readers[node])):
                    self._any_layout.add(node)
                for read in matches[node].inputs if node in matches else node.all_input_nodes:
                    self._readers[read].append(node)

    def _is_needed(self, node: Node) -> bool:
        """One that never had a user is the output, or is there for its effect."""
        return bool(self._readers[node]) or not node.users or node.op == "placeholder"

    def _ignores_layout(self, node: Node) -> bool:
        if node in self._matches or name_of(node) == "sym_size":
            return True
        pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        takes_any = pointwise or node.target is operator.getitem or name_of(node) in _ANY_STRIDES
        return takes_any and node in self._any_layout

    def add(self, node: Node) -> None:
        """A node that needs nothing of the open segment goes ahead of it, and leaves it open."""
        if not self._is_needed(node):
            return
        if match := self._matches.get(node):
            self._open[node] = match
            self.lowered.append(" + ".join(_names(dict.fromkeys(match.nodes))))
            return
        if node.op == "output" or any(read in self._open for read in node.all_input_nodes):
            self._close()
        if replacement := stand_in(node, self._settings):
            function, inputs, keywords = replacement
            self._copies[node] = self._call(partial(function, **keywords), inputs)
            self.lowered += _names([node])
        else:
            self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)
            self.kept += _names([node])

    def _close(self) -> None:
        matches, self._open = self._open, {}
        if not matches:
            return
        reads = dict.fromkeys(read for match in matches.values() for read in match.inputs)
        inputs = [read for read in reads if read not in matches]
        places = {node: i for i, node in enumerate([*inputs, *matches])}
        parameters = {node for match in matches.values() for node in match.parameters.values()}
        leaving = [
            node
            for node, match in matches.items()
            if match.layer.writes_tensor
            or node in parameters
            or not set(self._readers[node]) <= matches.keys()
            or not self._readers[node]
        ]
        last_readers = {n: self._readers[n][0] for n in matches if n not in leaving}
        steps = []
        for node, match in matches.items():
            value = traced(node)
            free = node in self._any_layout and value.ndim > 2
            step = Step(
                match.layer,
                places[match.src],
                [places[read] for read in match.parameters.values()],
                [places[read] for read in match.operands],
                value.dtype,
                "channels_last" if free else str(layout_of(value)),
                leaves=node in leaving,
                finished=[places[read] for read, last in last_readers.items() if last is node],
            )
            steps.append(step)
        results = self._call(Segment(steps, self._buffers).run, inputs)
        for i, node in enumerate(leaving):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, i))

    def _call(self, function: Any, inputs: list[Node]) -> Node:
        def dnnlpy_call(*values: Any) -> Any:  # generated code needs a function with a name
            return function(*values)

        return self.graph.call_function(dnnlpy_call, tuple(self._copies[node] for node in inputs))


def _names(nodes: Any) -> list[str]:
    names = [name_of(node) for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
    return [_PLAIN_NAMES.get(name, name) for name in names]
