"""A model's graphs as text, after each pass."""

from collections.abc import Sequence
from typing import Any

from .._graph.pipeline import stages
from .._graph.text import graph_text
from ..codegen._arch import Arch
from ..codegen._target import Target
from .segment import Segment
from .steps import Call


class GraphTexts:
    """Watches a call, and prints each segment that it runs."""

    def __init__(self) -> None:
        self.by_pass: dict[str, list[str]] = {}
        self._seen: set[Segment] = set()

    def segment(self, segment: Segment, given: Sequence[Any], call: Call) -> None:
        if segment not in self._seen:
            self._seen.add(segment)
            target = call.device.target if call.device else Target.from_arch(Arch.cpu)
            for name, graph in stages(segment.graph(given), call.settings, target):
                self.by_pass.setdefault(name, []).append(graph_text(graph))

    def host_step(self, name: str, results: Sequence[Any], seconds: float) -> None:
        """It has no graph."""
