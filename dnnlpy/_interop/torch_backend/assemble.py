"""Makes the function that runs a graph: calls of its pieces, and PyTorch's operators between."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from .dropout import dropout_mask
from .nodes import producer, traced
from .openmp import MAX_SERIAL_ELEMENTS, on_one_thread
from .piece import Outline, Piece
from .saving import HAS_ANY_LAYOUT
from .sizes import Sizes, Symbol, is_size, symbols_in
from .stages import Stages


def assemble(
    module: GraphModule, stages: Stages, lasting: Set[Node], new_piece: Callable[[Outline], Piece]
) -> Callable[[list[Any]], Any]:
    """The function empties its list of inputs, so that each is freed after its last use."""
    assembler = _Assembler(module.graph, stages, lasting, new_piece)
    by_stage: defaultdict[int, list[Node]] = defaultdict(list)
    for node, stage in stages.of.items():
        by_stage[stage].append(node)
    for _, nodes in sorted(by_stage.items()):
        for node in nodes:
            if node not in stages.lowered:
                copy = assembler.copy(node)
                if stages.lowered and _is_small(node, stages):
                    copy.target = on_one_thread(node.target)  # type: ignore[arg-type]
        assembler.add_piece([node for node in nodes if node in stages.lowered])
    assembler.copy(module.graph.output_node())
    assembler.graph.set_codegen(_BoxedCodeGen())
    return GraphModule(module, assembler.graph).forward


def _is_small(node: Node, stages: Stages) -> bool:
    """Whether it is one of ATen's operators, or dropout's mask, on few elements."""
    if getattr(node.target, "namespace", None) != "aten" and node.target is not dropout_mask:
        return False
    elements = stages.lowering.elements([node, *node.all_input_nodes])
    return elements is not None and elements <= MAX_SERIAL_ELEMENTS


class _Assembler:
    def __init__(
        self, old: Graph, stages: Stages, lasting: Set[Node], new_piece: Callable[[Outline], Piece]
    ) -> None:
        self.graph = Graph()
        self._stages = stages
        self._lasting = lasting
        self._new_piece = new_piece
        self._order = {node: i for i, node in enumerate(old.nodes)}
        self._copies = {n: self.graph.node_copy(n) for n in old.find_nodes(op="placeholder")}
        self._symbols = {
            symbol: self.graph.call_method(method, (self._copies[node], axis))
            if method
            else self._copies[node]
            for symbol, (node, method, axis, _) in stages.lowering.symbols.items()
        }
        # The tensors that leave their piece, and whether PyTorch is to see their strides.
        self._leaving: dict[Node, bool] = {}
        for node in (*stages.of, old.output_node()):
            for read in filter(stages.lowered.__contains__, stages.reads(node)):
                if node not in stages.lowered:
                    is_free = node.op == "output" and read.meta.get(HAS_ANY_LAYOUT, False)
                    self._leaving[read] = self._leaving.get(read) or not is_free
                elif stages.of[node] != stages.of[read]:
                    self._leaving.setdefault(read, False)

    def copy(self, node: Node) -> Node:
        """The node in the new graph, where PyTorch computes it unless a piece has done so."""
        if node in self._stages.sizes and node not in self._copies:
            symbols = list(symbols_in([node]))
            size = functools.partial(_size, traced(node), symbols)
            self._copies[node] = self._call(size, *map(self._symbols.get, symbols))
        if node not in self._copies:
            for read in node.all_input_nodes:
                self.copy(read)
            self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)
        return self._copies[node]

    def add_piece(self, own: list[Node]) -> None:
        results = {node: self._leaving[node] for node in own if node in self._leaving}
        if not results:
            return
        nodes, inputs = self._with_views(own)
        numbers = [read for node in nodes for read in node.all_input_nodes if is_size(read)]
        outline = Outline(
            nodes,
            list(symbols_in([*nodes, *inputs, *numbers])),
            [node for node in inputs if node not in self._lasting],
            [node for node in inputs if node in self._lasting],
            results,
        )
        call = self._call(
            self._new_piece(outline).run,
            tuple(map(self._symbols.get, outline.symbols)),
            tuple(map(self.copy, outline.arguments)),
            tuple(map(self.copy, outline.weights)),
        )
        for i, node in enumerate(results):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, i))

    def _with_views(self, own: list[Node]) -> tuple[list[Node], list[Node]]:
        """The nodes and the views that they read, and the tensors that all of those read."""
        nodes, inputs, pending = set(own), set(), list(own)
        while pending:
            for read in pending.pop().all_input_nodes:
                if read in self._stages.views and read not in nodes:
                    nodes.add(read)
                    pending.append(read)
                elif read not in nodes and not is_size(read):
                    inputs.add(read)
        assert all(producer(node) in nodes for node in nodes)
        position = self._order.__getitem__
        return sorted(nodes, key=position), sorted(inputs, key=position)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Node:
        def dnnlpy_call(*values: Any) -> Any:  # generated code needs a function with a name
            return function(*values)

        return self.graph.call_function(dnnlpy_call, arguments)


def _size(size: Any, symbols: Sequence[Symbol], *values: int) -> Any:
    return Sizes(dict(zip(symbols, values, strict=True))).of(size)
