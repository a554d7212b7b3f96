"""A Python function of dnnlpy's calls, as a model."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _sizes as sizes
from .._graph.compiled import BoundGraph
from .._graph.graph import Value
from .._graph.plans import Plans
from .._graph.settings import Settings
from .._primitives.stamps import WeightsStamp, noting_stamps
from .model import Model, ModelCall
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
        self.host_inputs: frozenset[str] = frozenset()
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

    _source: FunctionSource

    def __init__(self, source: FunctionSource, device: Any, settings: Settings) -> None:
        super().__init__(source, device, settings)
        # By an argument's name and rank: its extents, with None for those that have varied.
        self._extents: dict[tuple[str, int], list[int | None]] = {}

    def _bound(self, call: ModelCall) -> BoundGraph:
        source = self._source
        if not all(stamp.is_current for stamp in source.stamps):
            self._plans = Plans()
            source.stamps = frozenset(stamp for stamp in source.stamps if stamp.is_current)
        return super()._bound(call)

    def _free_axes(self, call: ModelCall) -> list[tuple[int, int]]:
        free = []
        for i, (name, array) in enumerate(call.arrays.items()):
            seen = self._extents.setdefault((name, array.ndim), list(array.shape))
            seen[:] = [a if a == b else None for a, b in zip(seen, array.shape, strict=True)]
            free += [(i, axis) for axis, extent in enumerate(seen) if extent is None]
        return free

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

    The function is traced at the first call, and again for each new type or class of shapes. Arrays
    that it takes from outside are constants, copied at the trace.
    """
    settings = Settings.parse(precision, algorithm)
    if function is None:
        return functools.partial(compile, device=device, precision=precision, algorithm=algorithm)
    if not callable(function):
        raise TypeError(f"compile takes a function, not {type(function).__name__}")
    return FunctionModel(FunctionSource(function), device, settings)
