"""Traced graphs in a description.

A *graph* is a list of nodes. A *case* says which graph serves which calls: it has their types and
shapes, and the conditions on their sizes that tracing has assumed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from .. import _sizes as sizes
from .._graph.evaluate import data_of
from .._graph.graph import SMALL, Node, Value, nodes_behind
from .._graph.resampling import rule_form
from .._model.recording import Inputs, Recording
from .._primitives.arrays import require_room
from .._problems import types
from .._problems.errors import UnsupportedError
from .._problems.tensor import Spec
from .._runtime.machine import memory_bytes
from . import tables
from .container import Tensors
from .expressions import ForeignSizeError, Writer, evaluated, resolved
from .fields import element, integer, item, typed
from .operations import OPERATIONS
from .options import extent, number

_NAMES = {row.options.kind: name for name, row in OPERATIONS.items()}


class Graphs:
    """Collects recordings. Those that differ only in their conditions share a graph."""

    def __init__(self) -> None:
        self.cases: list[dict[str, Any]] = []
        self.graphs: list[dict[str, Any]] = []
        self.tensors = Tensors()
        self._places: dict[Value, int] = {}
        self._by_content: dict[Any, Value] = {}

    def add(self, recording: Recording) -> dict[str, Any]:
        """Gives its case."""
        case = _case_field(recording)
        graph = _GraphWriter(recording.inputs, self._place).graph(recording.outputs)
        if graph not in self.graphs:
            # What would not open again is refused now.
            replayed(graph, recording.example(), list(self.tensors.places))
            self.graphs.append(graph)
        case["graph"] = self.graphs.index(graph)
        if case not in self.cases:
            self.cases.append(case)
        return case

    def _place(self, value: Value) -> int:
        """Each trace may make its own copy of an array, and the file needs only one."""
        if value not in self._places:
            same = value
            if value.size > SMALL:
                content = np.ascontiguousarray(data_of(value)).reshape(-1).view(types.U8)
                key = value.shape, value.dtype, xxhash.xxh3_128_digest(content.data)
                same = self._by_content.setdefault(key, value)
            self._places[value] = self.tensors.add(same)
        return self._places[value]


def _case_field(recording: Recording) -> dict[str, Any]:
    writer = Writer(recording.inputs)
    arguments = {
        name: [x.dtype.name, writer.field(x.shape)] if isinstance(x, Value) else repr(x)
        for name, x in recording.inputs.items()
    }
    conditions = []
    for guard in recording.guards:
        # What fits this machine's memory says nothing of the graph, nor do its inputs' strides.
        bound = guard.arguments[0] if guard.op == "less" else None
        if type(bound) is not int or bound != memory_bytes():
            try:
                conditions.append([writer.field(guard), writer.field(guard.example)])
            except ForeignSizeError:
                continue
    resizes = []
    for function, given, form in recording.decisions:
        if function is not rule_form:
            raise UnsupportedError("the model has a condition on its sizes that cannot be saved")
        resizes.append(writer.field((*given, form)))
    return {
        "arguments": arguments, "sizes": writer.entries, "conditions": conditions,
        "resizes": resizes,
    }  # fmt: skip


def serves(case: Any, inputs: Inputs) -> bool:
    """Where sizes are free, this leaves guards."""
    arguments = case["arguments"]
    if arguments.keys() != inputs.keys():
        return False
    arrays = {name: x for name, x in inputs.items() if isinstance(x, Value)}
    for name, given in inputs.items():
        stated = arguments[name]
        found = (given.dtype.name, given.rank) if name in arrays else repr(given)
        if found != (stated if type(stated) is str else (stated[0], len(stated[1]))):
            return False
    if (numbers := evaluated(case["sizes"], arrays)) is None:
        return False
    shapes = (
        zip(x.shape, resolved(arguments[n][1], numbers), strict=True) for n, x in arrays.items()
    )
    if not all(a == b for pairs in shapes for a, b in pairs):
        return False
    if not all(number(a) == number(b) for a, b in resolved(case["conditions"], numbers)):
        return False
    return all(
        list(sizes.decided(rule_form, tables.rule(rule), extent(length))) == form
        for rule, length, form in resolved(case["resizes"], numbers)
    )


class _GraphWriter:
    """A value is an input's name, -1 minus a tensor's place, or [a node's place, a result]."""

    def __init__(self, inputs: Inputs, place_of: Callable[[Value], int]) -> None:
        self._writer = Writer(inputs)
        self._place_of = place_of
        self._nodes: list[Any] = []
        self._places: dict[Node, int] = {}
        self._names: dict[Value, Any] = {x: n for n, x in inputs.items() if isinstance(x, Value)}

    def graph(self, outputs: Sequence[Value]) -> dict[str, Any]:
        for node in nodes_behind(outputs, lambda _: True):
            kind = type(node.operation)
            if kind not in _NAMES:
                raise UnsupportedError(f"a model with {kind.__name__} cannot be saved")
            # Whether a gather may report a wrong index is decided anew.
            inputs = {name: self._name(x) for name, x in node.inputs.items() if name != "fault"}
            self._places[node] = len(self._nodes)
            self._nodes.append([_NAMES[kind], self._writer.field(node.operation), inputs])
        names = list(map(self._name, outputs))
        return {"sizes": self._writer.entries, "nodes": self._nodes, "outputs": names}

    def _name(self, value: Value) -> Any:
        if value.node:
            return [self._places[value.node], value.name]
        if value not in self._names and (table := value.table):
            parts = zip(("function", "arguments", "shape", "dtype"), (
                table.function, table.arguments, table.shape, table.dtype
            ), strict=True)  # fmt: skip
            self._names[value] = [len(self._nodes), "dst"]
            self._nodes.append(["table", {name: self._writer.field(x) for name, x in parts}, {}])
        return self._names[value] if value in self._names else -1 - self._place_of(value)


def require_known(graph: Any) -> None:
    for name, _, _ in graph["nodes"]:
        if name != "table":
            item(OPERATIONS, name)


def replayed(graph: Any, inputs: Inputs, tensors: Sequence[Value]) -> list[Value]:
    """Writes the graph for these inputs, and gives its outputs."""
    numbers = evaluated(graph["sizes"], inputs)
    if numbers is None:
        raise ValueError("its graph does not fit its conditions")
    results: list[dict[str, Value]] = []

    def value_of(name: Any) -> Value:
        if type(name) is list:
            return element(results, name[0])[name[1]]
        found = (
            typed(Value, inputs[name]) if type(name) is str else element(tensors, ~integer(name))
        )
        types.require("an array", found.dtype, types.NUMERIC)
        return found

    for name, fields, named in graph["nodes"]:
        options = resolved(fields, numbers)
        if name == "table":
            results.append({"dst": tables.table_of(options)})
            continue
        given = {key: value_of(each) for key, each in named.items()}
        results.append(OPERATIONS[name].results(options, given))
        for value in results[-1].values():
            require_room(Spec(value.shape, value.dtype))
    return list(map(value_of, graph["outputs"]))
