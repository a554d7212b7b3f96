"""Chooses what the forward graph saves for the backward one.

The joint graph is edited before PyTorch splits it, and PyTorch then saves whatever the backward
nodes read. Only nodes that are lowered are edited, since PyTorch could not run them afterwards.
"""

from typing import Any

from torch._functorch.partitioners import default_partition
from torch.fx import Graph, GraphModule, Node

from .nodes import arguments_of, is_pointwise, is_view, name_of, picks, producer, traced
from .sizes import is_size
from .writer import Lowering

HAS_ANY_LAYOUT = "dnnlpy_has_any_layout"  # in `meta`: only our programs read this saved tensor

# Arguments of backward operators that their translations do not read.
_UNREAD = {
    "max_pool2d_with_indices_backward": ("self",),
    "max_pool3d_with_indices_backward": ("self",),
    "avg_pool2d_backward": ("self",),
    "avg_pool3d_backward": ("self",),
    "_scaled_dot_product_flash_attention_for_cpu_backward": ("logsumexp",),
}
_RUNNING_STATISTICS = ("running_mean", "running_var")
_NORMS = (
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "native_group_norm",
    "native_layer_norm",
)


def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    lowering = Lowering(joint.graph)
    nodes = list(joint.graph.nodes)
    ends = (i for i, n in enumerate(nodes) if n.meta.get("partitioner_tag") == "is_forward")
    first_backward = max(ends, default=len(nodes)) + 1
    backward = [node for node in nodes[first_backward:] if lowering.takes(node)]
    for node in backward:
        _drop_arguments(node, _unread_arguments(node))
    if not any("recompute" in node.meta for node in nodes):  # or the user has chosen already
        _Recomputation(joint.graph, set(nodes[:first_backward]), lowering).serve(backward)
    forward_module, backward_module = default_partition(joint, inputs, **options)
    _free_layouts(forward_module.graph, backward_module.graph, options["num_fwd_outputs"])
    return forward_module, backward_module


def _unread_arguments(node: Node) -> tuple[str, ...]:
    if name_of(node) == "native_batch_norm_backward":
        return _RUNNING_STATISTICS if arguments_of(node)["train"] else ("save_mean", "save_invstd")
    return _UNREAD.get(name_of(node), ())


def _drop_arguments(node: Node, names: tuple[str, ...]) -> None:
    for i, name in enumerate(arguments_of(node) if names else ()):
        if name in names:
            node.update_arg(i, None)


class _Recomputation:
    """Computes a tensor again in the backward graph, if one pass over a saved tensor gives it.

    So a norm's result and the activation after it are not saved, and neither is any view.
    """

    def __init__(self, graph: Graph, forward: set[Node], lowering: Lowering) -> None:
        self._graph = graph
        self._forward = forward
        self._lowering = lowering
        self._copies: dict[Node, Node] = {}
        # The tensors that are saved unless they are cheap.
        self._needed = {node for node in forward if not forward.issuperset(node.users)}
        for node in reversed(graph.nodes):
            if node in self._needed and is_view(node):
                self._needed.add(node.all_input_nodes[0])
        self._cheap: set[Node] = set()
        for node in graph.nodes:
            if node in forward and lowering.takes(node) and self._is_cheap(node):
                self._cheap.add(node)

    def serve(self, readers: list[Node]) -> None:
        """Each copy stands right before its first reader, so that it takes memory only briefly."""
        for reader in readers:
            with self._graph.inserting_before(reader):
                for read in reader.all_input_nodes:
                    reader.replace_input_with(read, self._again(read, reader))

    def _is_cheap(self, node: Node) -> bool:
        if is_view(node):
            return True
        if name_of(producer(node)) in _NORMS:
            statistics = [picks(producer(node)).get(i) for i in (1, 2)]
            are_exact = all(s in self._needed and s and traced(s).itemsize > 2 for s in statistics)
            return are_exact and node is picks(producer(node)).get(0)
        sources = [read for read in node.all_input_nodes if not is_size(read)]
        return is_pointwise(node) and len(sources) == 1 and self._is_at_hand(sources[0])

    def _is_at_hand(self, node: Node) -> bool:
        if node in self._cheap and is_view(node):
            return self._is_at_hand(node.all_input_nodes[0])
        return node in self._cheap or node in self._needed

    def _again(self, node: Node, reader: Node) -> Node:
        if node not in self._cheap:
            return node
        if node not in self._copies:
            source = producer(node)
            if name_of(source) in _NORMS:
                norm = self._copy(source, reader)
                _drop_arguments(norm, _RUNNING_STATISTICS)
                norm.update_kwarg("statistics", (picks(source)[1], picks(source)[2]))
                self._copies[node] = self._copy(node, reader)
                self._copies[node].replace_input_with(source, norm)
            else:
                self._copies[node] = self._copy(node, reader)
        return self._copies[node]

    def _copy(self, node: Node, reader: Node) -> Node:
        copy = self._graph.node_copy(node, lambda read: self._again(read, reader))
        copy.meta["partitioner_tag"] = reader.meta.get("partitioner_tag")
        return copy


def _free_layouts(forward: Graph, backward: Graph, visible_outputs: int) -> None:
    """Lets a saved tensor keep the layout that suits its kernel, if PyTorch never looks at it."""
    lowering = Lowering(backward)
    outputs: Any = forward.output_node().args[0]
    visible = {_base(node) for node in outputs[:visible_outputs] if isinstance(node, Node)}
    shown = {
        _base(read).name
        for node in backward.nodes
        if not (lowering.takes(node) or is_size(node))
        for read in node.all_input_nodes
    }
    saved = outputs[visible_outputs:]
    visible.update(_base(node) for node in saved if is_view(node))
    for node in saved:
        node.meta[HAS_ANY_LAYOUT] = node not in visible and node.name not in shown


def _base(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node
