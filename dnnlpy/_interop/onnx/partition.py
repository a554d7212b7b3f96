"""Cuts a model into steps: segments that each run as one program, and host steps between them.

A body runs in *stages*. Each stage is some host steps, and then one segment. A node goes into the
first stage that has all its inputs. So a node whose shape depends on data comes one stage after
that data, and most models are a single segment.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..._graph.evaluate import data_of
from ..._graph.graph import Value
from ..._model.extents import Extents
from ..._model.segment import Segment
from ..._model.source import Port
from ..._model.steps import Entry, Routine, Step
from .host import ancestors, needed_on_host
from .host_steps import HostStep
from .nodes import Body, OnnxNode, Origin, Symbol
from .writer import write_body

_MAX_REPEATED = 200  # nodes behind one value, so that the work stays linear in a model's nodes


class _Stages(NamedTuple):
    """The first stage in which a value can be used in each way."""

    on_device: int  # by the segment
    by_host_steps: int
    for_shapes: int  # by the segment's translators


def steps_of(body: Body, ports: Mapping[Symbol, Port]) -> tuple[Step, list[Segment]]:
    """The body as a step, and all the segments in it. `ports` are those of its inputs."""
    model = _Model(body, ports)
    stages = _Schedule(model, body)
    if stages.is_one_segment and all(type(port) is Port for port in ports.values()):
        return model.segment(body.nodes, body.inputs, body.outputs), model.segments
    return stages.routine()[0], model.segments


class _Model:
    """What is known of the values of all of a model's bodies.

    Shape arithmetic and the preparation of weights are *repeated* in each segment that needs
    their results. Passed on as arrays, those would no longer be known while it is planned.
    """

    def __init__(self, body: Body, ports: Mapping[Symbol, Port]) -> None:
        self.extents: dict[Symbol, Extents] = defaultdict(Extents)
        self.extents.update((s, Extents(port.shape, are_free=True)) for s, port in ports.items())
        self.producers: dict[Symbol, tuple[int, OnnxNode]] = {}  # each with its place in the order
        self.repeated: dict[Symbol, int] = {}  # each with the number of nodes behind it
        self.segments: list[Segment] = []
        self._serials = itertools.count()
        self._for_shapes = ancestors(s for node in _all_nodes(body) for s in needed_on_host(node))

    def add(self, node: OnnxNode) -> None:
        self.producers.update(dict.fromkeys(node.outputs, (next(self._serials), node)))
        is_known = all(each.origin < Origin.DATA for each in node.outputs)
        if is_known or all(each.parents and each in self._for_shapes for each in node.outputs):
            behind = 1 + sum(self.repeated.get(each, 0) for each in set(node.reads))
            if behind <= _MAX_REPEATED:
                self.repeated.update(dict.fromkeys(node.outputs, behind))

    def segment(
        self, nodes: list[OnnxNode], inputs: Sequence[Symbol], outputs: Sequence[Symbol]
    ) -> Segment:
        for_shapes = ancestors((s for node in nodes for s in needed_on_host(node)), ends=inputs)
        segment = Segment(
            functools.partial(_write, Body(nodes, list(outputs), tuple(inputs))),
            [self.extents[each] for each in inputs],
            [self.extents[each] for each in outputs],
            {place for place, each in enumerate(inputs) if each in for_shapes},
        )
        self.segments.append(segment)
        return segment


def _all_nodes(body: Body) -> Iterator[OnnxNode]:
    """With those in the bodies of host steps."""
    for node in body.nodes:
        yield node
        for inner in node.bodies.values() if node.is_step else ():
            yield from _all_nodes(inner)


def _write(body: Body, given: list[Any]) -> Sequence[Value]:
    return write_body(body, dict(zip(body.inputs, given, strict=True)))


class _Schedule:
    """The stages of one body."""

    def __init__(self, model: _Model, body: Body) -> None:
        self._model = model
        self._body = body
        self._stages: dict[Symbol, _Stages] = {}  # of what the body's own nodes give
        self._host_steps: dict[int, list[Entry]] = defaultdict(list)
        for node in body.nodes:
            (self._add_host_step if node.is_step else self._add_node)(node)

    @property
    def is_one_segment(self) -> bool:
        return not (self._host_steps or any(each.on_device for each in self._stages.values()))

    def routine(self) -> tuple[Routine, list[Symbol]]:
        """It takes the body's inputs, and then the outer values that are listed with it."""
        body = self._body
        wanted: dict[int, dict[Symbol, None]] = defaultdict(dict)  # the outputs of each segment
        given: dict[Symbol, None] = dict.fromkeys(body.inputs)
        constants: dict[Hashable, Any] = {None: None}

        def want(symbols: Iterable[Any]) -> None:
            for symbol in filter(None, symbols):
                if symbol.constant:
                    constants[symbol] = data_of(symbol.constant)
                elif self._is_from_segment(symbol):
                    wanted[self._stages_of(symbol).on_device][symbol] = None
                elif symbol not in self._stages:
                    given[symbol] = None

        want(body.outputs)
        entries: list[Entry] = []
        for stage in range(max((s.on_device for s in self._stages.values()), default=0), -1, -1):
            if outputs := list(wanted[stage]):
                nodes, inputs = self._behind(outputs, stage)
                entries.append(Entry(self._model.segment(nodes, inputs, outputs), inputs, outputs))
                want(inputs)
            for entry in reversed(self._host_steps.get(stage, ())):
                entries.append(entry)
                want(entry.reads)
        routine = Routine(list(given), constants, entries[::-1], body.outputs)
        return routine, list(given)[len(body.inputs) :]

    def _stages_of(self, symbol: Symbol) -> _Stages:
        return self._stages.get(symbol) or _Stages(0, int(symbol in self._model.repeated), 0)

    def _is_from_segment(self, symbol: Symbol) -> bool:
        is_own = symbol in self._stages and symbol in self._model.producers
        return is_own or symbol in self._model.repeated

    def _add_node(self, node: OnnxNode) -> None:
        self._model.add(node)
        stage = max([
            0,
            *(self._stages_of(each).on_device for each in node.reads),
            *(self._stages_of(each).for_shapes for each in needed_on_host(node)),
        ])  # fmt: skip
        for output in node.outputs:
            is_opaque = output.origin == Origin.DATA and not output.parents
            parents = (self._stages_of(each).for_shapes for each in output.parents)
            self._stages[output] = _Stages(stage, stage + 1, max([stage + is_opaque, *parents]))

    def _add_host_step(self, node: OnnxNode) -> None:
        extents = self._model.extents
        reads = list(node.inputs)
        routines = {}
        for name, body in node.bodies.items():
            pairs = zip(body.inputs, node.inputs, strict=False)
            extents.update((inner, extents[outer]) for inner, outer in pairs if outer)
            routine, outer = _Schedule(self._model, body).routine()
            routines[name] = routine, slice(len(reads), len(reads) + len(outer))
            reads += outer
        stage = max((self._stages_of(each).by_host_steps for each in reads if each), default=0)
        self._host_steps[stage].append(Entry(HostStep(node, routines), reads, node.outputs))
        for output in node.outputs:
            self._stages[output] = _Stages(stage, stage, stage)
            extents[output] = Extents(are_free=True, fixed_axes=node.operator.fixed_axes)

    def _behind(self, outputs: list[Symbol], stage: int) -> tuple[list[OnnxNode], list[Symbol]]:
        """The nodes of the segment that gives these outputs, in order, and its inputs."""
        nodes: dict[int, OnnxNode] = {}
        inputs: dict[Symbol, None] = {}
        pending = list(outputs)
        while pending:
            symbol = pending.pop()
            is_here = self._is_from_segment(symbol) and self._stages_of(symbol).on_device == stage
            if is_here or symbol in self._model.repeated:
                serial, node = self._model.producers[symbol]
                pending += () if serial in nodes else node.reads
                nodes[serial] = node
            elif not symbol.constant:
                inputs[symbol] = None
        return [nodes[serial] for serial in sorted(nodes)], list(inputs)
