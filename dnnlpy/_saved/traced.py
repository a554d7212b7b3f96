"""Models of `torch.export` and of `compile` in a description: the graphs that tracing gives."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from .._graph.graph import Value
from .._model.extents import Extents
from .._model.function import FunctionSource
from .._model.recording import Inputs
from .._model.segment import Segment
from .._model.source import writer_of
from .._runtime.discovery import users_level
from .container import Contents
from .exploring import explore
from .expressions import ForeignSizeError
from .fields import MALFORMED, element, item, text, typed
from .graphs import Graphs, replayed, require_known, serves
from .ports import ports_field, ports_of

_KINDS = {
    "positional": inspect.Parameter.POSITIONAL_ONLY,
    "either": inspect.Parameter.POSITIONAL_OR_KEYWORD,
    "*": inspect.Parameter.VAR_POSITIONAL,
    "keyword": inspect.Parameter.KEYWORD_ONLY,
    "**": inspect.Parameter.VAR_KEYWORD,
}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}


def describe(source: Any) -> Contents:
    """Tracing takes a while, so the source keeps the result in `described`."""
    described: Contents | None = source.described
    if described is None:
        is_function = isinstance(source, FunctionSource)
        graphs = _function_graphs(source) if is_function else _program_graphs(source)
        description = {
            "kind": "function" if is_function else "program",
            "inputs": ports_field(source.inputs),
            "outputs": ports_field(source.outputs),
            "cases": graphs.cases,
            "graphs": graphs.graphs,
        }
        if is_function:
            description["parameters"] = [
                [each.name, _KIND_NAMES[each.kind], each.default is not each.empty]
                for each in source.signature.parameters.values()
            ]
        described = source.described = Contents(description, list(graphs.tensors.places))
    return described


def _program_graphs(source: Any) -> Graphs:
    graphs = Graphs()
    if not explore(source.family(), graphs):
        message = (
            "an operator needs one of the program's dynamic sizes as a plain number, so the saved "
            "model takes only a few values of it; export it for each size that you need"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=users_level())
    return graphs


def _function_graphs(source: FunctionSource) -> Graphs:
    """The graphs that have run come first, as the function may see other weights by now."""
    recordings = list(source.recordings)
    if not recordings:
        raise ValueError(
            "a compiled function has no graph yet; call it with example inputs before saving it"
        )
    graphs = Graphs()
    for recording in recordings:
        # The search below also replaces a stream's own traces, and those with old weights.
        with contextlib.suppress(ForeignSizeError):
            if recording.outputs:
                graphs.add(recording)
    for family in source.families():
        explore(family, graphs)
    return graphs


class _Replay:
    def __init__(self, contents: Contents) -> None:
        self._description, self._tensors = contents
        for graph in self._description["graphs"]:
            require_known(graph)

    def __call__(self, inputs: Inputs) -> Sequence[Value]:
        cases, graphs = self._description["cases"], self._description["graphs"]
        try:
            if case := next((case for case in cases if serves(case, inputs)), None):
                return replayed(element(graphs, case["graph"]), inputs, self._tensors)
        except ValueError:
            raise
        except MALFORMED as error:
            raise ValueError("the saved model's graph is malformed") from error
        listed = ", ".join(f"{name}={value!r}" for name, value in inputs.items())
        raise ValueError(
            f"the saved model has no graph for {listed}; either the original does not take them, "
            "or it must be called with such arguments before it is saved"
        )


class SavedProgram:
    def __init__(self, contents: Contents) -> None:
        self._replay = _Replay(contents)
        self.described = contents
        self.inputs = ports_of(contents.description["inputs"])
        self.outputs = ports_of(contents.description["outputs"])
        extents = [Extents(port.shape, are_free=True) for port in self.inputs.values()]
        self.main = Segment(writer_of(self, self.inputs), extents)

    def write(self, inputs: Inputs) -> dict[str, Value]:
        return dict(zip(self.outputs, self._replay(inputs), strict=True))


class SavedFunction(FunctionSource):
    """It takes the function's arguments, and writes the graph that the function has written."""

    def __init__(self, contents: Contents) -> None:
        description = contents.description
        self._replay = _Replay(contents)
        super().__init__(self._replay, _signature(description["parameters"]))
        self.described = contents
        self.inputs = ports_of(description["inputs"])
        self.outputs = ports_of(description["outputs"])
        self.main = None  # its model makes one for each kind of call

    def write(self, inputs: Inputs) -> dict[str, Value]:
        return self._noted(inputs, self._replay(inputs))


def _signature(field: Any) -> inspect.Signature:
    """A default's value is written into the graphs of the calls that left it out."""
    defaults = {True: ..., False: inspect.Parameter.empty}
    return inspect.Signature([
        inspect.Parameter(text(name), item(_KINDS, kind), default=defaults[typed(bool, optional)])
        for name, kind, optional in field
    ])  # fmt: skip


SOURCES: dict[str, Callable[[Contents], Any]] = {"program": SavedProgram, "function": SavedFunction}
