"""A Python function of dnnlpy's calls, as a model."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from .. import _sizes as sizes
from .._graph.graph import Value
from .._graph.settings import Settings
from .._primitives.stamps import WeightsStamp, noting_stamps
from .extents import Extents
from .model import Model, Request, run
from .segment import Segment
from .source import Port, take
from .traced import Trace, Traced

_PLAIN_TYPES = (bool, int, float, str, type(None))


class FunctionSource:
    """Traces the function for each class of shapes. The ports are those of the latest trace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._trace: Trace | None = None
        self.signature = inspect.signature(function)
        self.inputs = dict.fromkeys(self.signature.parameters, Port(None, None))
        self.outputs: dict[str, Port] = {}
        self.stamps: frozenset[WeightsStamp] = frozenset()  # of the objects that it has called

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

    def write(self, inputs: dict[str, Any]) -> dict[str, Value]:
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
            returned = self._function(*positional, **given)
        self.stamps |= stamps
        results = returned if isinstance(returned, tuple | list) else (returned,)
        outputs = {
            f"output{i}": trace.value("the function's result", each)
            for i, each in enumerate(results)
        }
        self._trace = trace
        self.inputs = _ports(values)
        self.outputs = _ports(outputs)
        return outputs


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

    def stateful(self, carry: Mapping[str, str] | None = None) -> NoReturn:
        raise TypeError("a traced function states no ports, so only a loaded model can have state")

    def _results(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        request = self._request(positional, named)
        return run(request, self._call_for(request))

    def _request(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Request:
        source = self._source
        if not all(stamp.is_current for stamp in source.stamps):
            self._segments = {}
            source.stamps = frozenset(stamp for stamp in source.stamps if stamp.is_current)
        given = source.by_name(positional, named)
        is_plain = {name: type(obj) in _PLAIN_TYPES for name, obj in given.items()}
        taken = [obj if is_plain[name] else take(name, obj, None) for name, obj in given.items()]
        segments, key = self._segments, tuple(is_plain.items())
        self._main = main = segments.get(key) or segments.setdefault(
            key, _segment(source, is_plain)
        )
        return Request(main, taken, next((given[n] for n in given if not is_plain[n]), None))


def _segment(source: FunctionSource, is_plain: dict[str, bool]) -> Segment:
    """For calls with arguments of these names."""

    def write(given: list[Any]) -> list[Value]:
        return list(source.write(dict(zip(is_plain, given, strict=True))).values())

    plain = [place for place, each in enumerate(is_plain.values()) if each]
    return Segment(write, [Extents() for _ in is_plain], on_host=plain)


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
