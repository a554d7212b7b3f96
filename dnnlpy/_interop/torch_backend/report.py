"""Tells the user what became of a graph."""

from collections import Counter
from dataclasses import dataclass

from torch.fx import Node

from .nodes import is_pointwise, name_of, producer
from .sizes import is_size
from .stages import Stages

_PLAIN_NAMES = {
    "_native_batch_norm_legit_no_training": "batch_norm",
    "_native_batch_norm_legit_functional": "batch_norm",
    "_native_batch_norm_legit": "batch_norm",
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "_adaptive_avg_pool3d": "adaptive_avg_pool3d",
    "_prelu_kernel": "prelu",
    "_scaled_dot_product_flash_attention_for_cpu": "attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "attention_backward",
    "addmm": "linear",
    "mm": "linear",
}


@dataclass(frozen=True)
class Report:
    """What became of one graph. Views and arithmetic on sizes are not listed."""

    kind: str  # "inference", or training's "forward" or "backward"
    lowered: tuple[str, ...]  # each layer, such as "convolution + batch_norm + relu"
    kept: tuple[str, ...]  # each operator that stays in PyTorch
    programs: int  # how many the lowered operators run as

    def __str__(self) -> str:
        lines = [f"{self.kind} graph, in {self.programs} program{'s' * (self.programs != 1)}"]
        for title, names in (("lowered", self.lowered), ("left to PyTorch", self.kept)):
            lines.append(f"  {title}: {len(names)}")
            lines += [f"  {count:5} x {name}" for name, count in Counter(names).items()]
        return "\n".join(lines)


def report_on(kind: str, stages: Stages) -> Report:
    operators = [node for node in stages.of if producer(node) is node]
    kept = [n for n in operators if n not in stages.lowered and not _is_size_arithmetic(n)]
    layers = _layers([node for node in operators if node in stages.lowered], stages)
    return Report(
        kind,
        tuple(" + ".join(map(_plain_name, layer)) for layer in layers),
        tuple(map(_plain_name, kept)),
        len({stages.of[node] for node in stages.lowered}),
    )


def _layers(nodes: list[Node], stages: Stages) -> list[list[Node]]:
    """Each operator, with the elementwise ones that follow it and alone read its result."""
    readers = Counter(read for node in stages.of for read in set(stages.reads(node)))
    layers: list[list[Node]] = []
    ending_in: dict[Node, list[Node]] = {}
    for node in nodes:
        follows = is_pointwise(node) or name_of(node) == "_native_batch_norm_legit_no_training"
        sources = (producer(read) for read in stages.reads(node) if follows and readers[read] == 1)
        last = next(
            (n for n in sources if n in ending_in and stages.of[n] == stages.of[node]), None
        )
        if last is None:
            layers.append([])
        ending_in[node] = ending_in.pop(last) if last else layers[-1]
        ending_in[node].append(node)
    return layers


def _is_size_arithmetic(node: Node) -> bool:
    is_query = name_of(node).startswith("sym_")
    return is_size(node) and (is_query or all(map(is_size, node.all_input_nodes)))


def _plain_name(node: Node) -> str:
    return _PLAIN_NAMES.get(name_of(node), name_of(node))
