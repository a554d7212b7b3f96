"""A Python function of dnnlpy's calls, as a model."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._graph.graph import Value
from .._graph.settings import Settings
from .model import Model, ModelCall
from .source import Port, take
from .traced import Trace, Traced

_PLAIN_TYPES = (bool, int, float, str, type(None))


class FunctionSource:
    """Traces the function for each new geometry. The ports are those of the latest trace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._trace: Trace | None = None
        self.signature = inspect.signature(function)
        self.inputs = dict.fromkeys(self.signature.parameters, Port(None, None))
        self.outputs: dict[str, Port] = {}
        self.host_inputs: frozenset[str] = frozenset()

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
        returned = self._function(*positional, **given)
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
    return {name: Port(value.shape, value.dtype) for name, value in values.items()}


class FunctionModel(Model):
    """Numbers, strings and None are passed to the function as they are, and each has its trace."""

    _source: FunctionSource

    def _take(self, positional: Sequence[Any], named: Mapping[str, Any]) -> ModelCall:
        given = self._source.by_name(positional, named)
        fixed = {name: obj for name, obj in given.items() if type(obj) in _PLAIN_TYPES}
        taken = {name: take(name, obj, None) for name, obj in given.items() if name not in fixed}
        return ModelCall(taken, fixed, next((given[name] for name in taken), None))


def compile(
    function: Callable[..., Any] | None = None,
    *,
    device: Any = None,
    precision: str = "float32",
    algorithm: str | None = None,
) -> Any:
    """Traces a function of dnnlpy's calls into a `Model`. Without one, it is a decorator.

    The function is traced at the first call, and again for each new shape or type. Arrays that it
    takes from outside are constants, copied at the trace.
    """
    settings = Settings.parse(precision, algorithm)
    if function is None:
        return functools.partial(compile, device=device, precision=precision, algorithm=algorithm)
    if not callable(function):
        raise TypeError(f"compile takes a function, not {type(function).__name__}")
    return FunctionModel(FunctionSource(function), device, settings)
