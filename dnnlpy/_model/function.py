"""A Python function of dnnlpy's calls, as a model."""

import functools
import inspect
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _sizes as sizes
from .._graph.graph import Value
from .._graph.plans import MAX_CLASSES
from .._graph.settings import Settings
from .._primitives.shortcuts import MAX_SHORTCUTS, Shortcuts, assume
from .._primitives.stamps import WeightsStamp, noting_stamps
from .extents import Extents, shared_sizes
from .model import Model, Request, part
from .plan_store import PlanStore
from .recording import Family, Inputs, Recording
from .segment import Segment
from .source import Port, by_name, take, writer_of
from .stream import Stream
from .traced import Trace, Traced

_PLAIN_TYPES = (bool, int, float, str, type(None))
_UNKNOWN = Port(None, None)
_ANY_ARRAY = np.zeros(0, np.float32)
_NO_DEFAULT = inspect.Parameter.empty


class FunctionSource:
    """Traces the function for each class of shapes. The ports are those of the latest trace."""

    def __init__(
        self, function: Callable[..., Any], signature: inspect.Signature | None = None
    ) -> None:
        self.function = function
        self._trace: Trace | None = None
        self.signature = signature or inspect.signature(function)
        self.inputs = dict.fromkeys(self.signature.parameters, _UNKNOWN)
        self.outputs: dict[str, Port] = {}
        self.stamps: frozenset[WeightsStamp] = frozenset()  # of the objects that it has called
        self.recordings: deque[Recording] = deque(maxlen=MAX_CLASSES)  # the latest traces
        self.described: Any = None  # as a saved file has them
        self.store: PlanStore | None = None  # of one that comes from a file
        self.token = uuid.uuid4().hex  # it is new whenever the weights are

    def forget_old_weights(self) -> None:
        """Once an object that it has called has new weights, only its calls' shapes are kept."""
        if all(stamp.is_current for stamp in self.stamps):
            return
        self.stamps = frozenset(stamp for stamp in self.stamps if stamp.is_current)
        emptied = [each._replace(outputs=[]) for each in list(self.recordings)]
        self.recordings = deque(emptied, MAX_CLASSES)
        self.described, self.token = None, uuid.uuid4().hex

    def current_token(self) -> str:
        if self.stamps:
            self.forget_old_weights()
        return self.token

    def families(self) -> list[Family]:
        """One for each kind of call that has been traced. Any axis may be free in it."""
        examples = {}
        for recording in list(self.recordings):
            inputs = recording.example()
            kinds = {n: (x.dtype, x.rank) if type(x) is Value else x for n, x in inputs.items()}
            examples[repr(kinds)] = inputs
        return [_family(inputs, self._traced) for inputs in examples.values()]

    def by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that `*rest` takes are named "rest[0]" and so on."""
        given: dict[str, Any] = {}
        for name, value in self.signature.bind(*positional, **named).arguments.items():
            kind = self.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                given |= {f"{name}[{i}]": each for i, each in enumerate(value)}
            else:
                given |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        return given

    def write(self, inputs: Inputs) -> dict[str, Value]:
        results = self._traced(inputs)
        self.recordings.append(Recording.of(inputs, results))
        self.described = None
        return self._noted(inputs, results)

    def _noted(self, inputs: Inputs, results: Sequence[Value]) -> dict[str, Value]:
        outputs = {f"output{i}": each for i, each in enumerate(results)}
        self.inputs = _ports({name: x for name, x in inputs.items() if isinstance(x, Value)})
        self.outputs = _ports(outputs)
        return outputs

    def _traced(self, inputs: Inputs) -> list[Value]:
        trace = Trace(self._trace)
        values = {name: each for name, each in inputs.items() if isinstance(each, Value)}
        given = inputs | {name: Traced(value, trace) for name, value in values.items()}
        positional = []
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                count = sum(key.startswith(f"{name}[") for key in given)
                positional += [given.pop(f"{name}[{i}]") for i in range(count)]
            elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                positional.append(given.pop(name, parameter.default))
        with noting_stamps() as stamps:
            returned = self.function(*positional, **given)
        self.stamps |= stamps
        results = returned if isinstance(returned, tuple | list) else (returned,)
        outputs = [trace.value("the function's result", each) for each in results]
        self._trace = trace
        return outputs


def _family(example: Inputs, write: Callable[[Inputs], list[Value]]) -> Family:
    """Extents that are likely to be one size, such as the batches of two arrays, vary together."""
    arrays = {name: each for name, each in example.items() if isinstance(each, Value)}
    extents = [(name, axis, n) for name, x in arrays.items() for axis, n in enumerate(x.shape)]
    shared = shared_sizes(
        [(place, axis, n) for place, (name, axis, n) in enumerate(extents) if name == each]
        for each in arrays
    )
    firsts: dict[tuple[int, int], int] = {}
    for place, (_, axis, n) in enumerate(extents):
        shared[place] = firsts.setdefault((axis, n), place) if n < 2 else shared[place]
    places = sorted(set(shared.values()))

    def inputs_at(point: Sequence[int]) -> Inputs:
        found = (point[places.index(shared[place])] for place in range(len(extents)))
        values = {n: Value(tuple(next(found) for _ in x.shape), x.dtype) for n, x in arrays.items()}
        return example | values

    free = {name: {axis: (name, axis) for axis in range(x.rank)} for name, x in arrays.items()}
    return Family(tuple(extents[place][2] for place in places), inputs_at, free, write)


def _ports(values: Mapping[str, Value]) -> dict[str, Port]:
    return {
        name: Port(tuple(None if sizes.is_free(n) else n for n in value.shape), value.dtype)
        for name, value in values.items()
    }


class FunctionModel(Model):
    """Numbers, strings and None are passed to the function as they are, and each has its trace.

    A function declares no free size. An axis becomes free once two calls have differed in it.
    """

    def __init__(self, source: FunctionSource, device: Any, settings: Settings) -> None:
        super().__init__(source, _segment(source, {}), device, settings)
        self._source = source
        self._segments: dict[tuple[tuple[str, bool], ...], Segment] = {}
        self._token = source.token

    def stateful(self, carry: Mapping[str, str] | None = None) -> Stream:
        """The results are named "output0" and so on. A stream's first call names its start."""
        if not (carry and isinstance(carry, Mapping)):
            raise TypeError("carry must map results to parameters, as in {'output1': 'state'}")
        return _FunctionStream(self, carry)

    def __reduce__(self) -> tuple[Any, ...]:
        """Until it has been called, there is no graph, and the function itself has to go."""
        source = self._source
        if source.recordings or source.described:
            return super().__reduce__()
        reduced: tuple[Any, ...] = part("_saved.pickles").reduced_function(self, source.function)
        return reduced

    def __dask_tokenize__(self) -> Any:
        self._forget_old_weights()
        return "dnnlpy.Model", self._token

    def _whole_source(self) -> Any:
        self._forget_old_weights()
        return self._source

    def _forget_old_weights(self) -> None:
        """Copies of the model share the source, so another may have noticed it first."""
        token = self._source.current_token()
        assume(self._source.current_token, token)
        if self._token != token:
            self._segments, self._derived, self._token = {}, {}, token
            self._shortcuts = Shortcuts(MAX_SHORTCUTS)

    def _request(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Request:
        return self._request_for(self._source.by_name(positional, named))

    def _request_for(self, given: Mapping[str, Any]) -> Request:
        source = self._source
        self._forget_old_weights()
        is_plain = {name: type(obj) in _PLAIN_TYPES for name, obj in given.items()}
        taken = [obj if is_plain[name] else take(name, obj, None) for name, obj in given.items()]
        segments, key = self._segments, tuple(is_plain.items())
        self._main = main = segments.get(key) or segments.setdefault(
            key, _segment(source, is_plain)
        )
        return Request(main, taken, next((given[n] for n in given if not is_plain[n]), None))


@dataclass
class _StreamPorts:
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class _FunctionStream(Stream):
    """A function states no ports, so they come from a trace with the start that a call names."""

    def __init__(self, model: FunctionModel, carry: Mapping[str, str]) -> None:
        self._model = model
        self._carry = dict(carry)
        parameters = model._source.signature.parameters.values()
        self._names = [
            p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self._is_traced = False
        ports = _StreamPorts(dict.fromkeys(self._names, _UNKNOWN), dict.fromkeys(carry, _UNKNOWN))
        super().__init__(ports, model._main, model._call_for_stream, {}, carry)

    def _others(
        self, inputs: Sequence[Any], named: Mapping[str, Any], starts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Any]:
        if starts or not self._is_traced:
            self._trace(inputs, named, starts)
        given = by_name(self._inputs, inputs, named)
        # The carried inputs only have to count as arrays here.
        main, taken, _ = self._model._request_for(
            {name: given.get(name, _ANY_ARRAY) for name in self._ports.inputs}
        )
        if main is not self._main:
            self._connect(self._ports, main, self._model._derived.setdefault(main, {}), self._carry)
        example = next((obj for obj in given.values() if type(obj) not in _PLAIN_TYPES), None)
        return dict(
            zip(given, (taken[place] for place in self._input_places), strict=True)
        ), example

    def _trace(
        self, inputs: Sequence[Any], named: Mapping[str, Any], starts: Mapping[str, Any]
    ) -> None:
        if missing := self._feeds.keys() - starts.keys():
            raise ValueError(
                f"a function does not state the shape and type of {min(missing)!r}; name its start "
                "in the first call"
            )
        others = [name for name in self._names if name not in self._feeds]
        left_out = set(others[len(inputs) :]) - named.keys()
        parameters = self._model._source.signature.parameters
        wanted = [n for n in others if n not in left_out or parameters[n].default is _NO_DEFAULT]
        given = by_name(dict.fromkeys(wanted, _UNKNOWN), inputs, named)
        given |= {name: take(name, start, None) for name, start in starts.items()}
        given = {name: given[name] for name in self._names if name in given}
        main, taken, _ = self._model._request_for(given)
        assert isinstance(main, Segment)
        results = {f"output{i}": value for i, value in enumerate(main.graph(taken).outputs)}
        ports = _StreamPorts(
            dict.fromkeys(given, _UNKNOWN), {n: Port(None, x.dtype) for n, x in results.items()}
        )
        for output, name in self._carry.items():
            start = given[name]
            after = results.get(output, start).shape  # `_connect` refuses an unknown output
            shape = (n if after[a : a + 1] == (n,) else None for a, n in enumerate(start.shape))
            ports.inputs[name] = Port(tuple(shape), start.dtype)
        self._connect(ports, main, self._model._derived.setdefault(main, {}), self._carry)
        self._is_traced = True


def _segment(source: FunctionSource, is_plain: dict[str, bool]) -> Segment:
    """For calls with arguments of these names."""
    plain = [place for place, each in enumerate(is_plain.values()) if each]
    segment = Segment(writer_of(source, is_plain), [Extents() for _ in is_plain], on_host=plain)
    segment.store = source.store and source.store.for_part(is_plain)
    return segment


def compile(
    function: Callable[..., Any] | None = None,
    *,
    device: Any = None,
    precision: str = "float32",
    algorithm: str | None = None,
    threads: int | None = None,
) -> Any:
    """Traces a function of dnnlpy's calls into a `Model`. Without one, it is a decorator.

    The function is traced at the first call, and again for each new type or class of shapes. Arrays
    that it takes from outside are constants, copied at the trace.
    """
    settings = Settings.parse(precision, algorithm, threads)
    if function is None:
        return functools.partial(
            compile, device=device, precision=precision, algorithm=algorithm, threads=threads
        )
    if not callable(function):
        raise TypeError(f"compile takes a function, not {type(function).__name__}")
    return FunctionModel(FunctionSource(function), device, settings)
