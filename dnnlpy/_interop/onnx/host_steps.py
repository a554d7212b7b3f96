"""Runs a node on the host, between two programs."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._model.source import Port
from ..._model.steps import Call, Routine
from .nodes import NODE_ERRORS, OnnxNode
from .table import Array, Tensors


class BoundBody:
    """A `Subgraph`, with the values of the graphs around it. `stated` describes its results."""

    def __init__(
        self, routine: Routine, outer: Sequence[Any], call: Call, stated: Sequence[Port]
    ) -> None:
        self._routine = routine
        self._outer = outer
        self._call = call
        self.stated = stated

    def __call__(self, *given: Any) -> tuple[Any, ...]:
        return tuple(self._routine([*given, *self._outer], self._call))


class HostStep:
    """It takes the node's inputs, and then outer values. `bodies` says which each routine takes."""

    def __init__(self, node: OnnxNode, bodies: Mapping[str, tuple[Routine, slice]]) -> None:
        self._node = node
        self._function = functools.partial(
            node.operator.translate, **node.attributes, **node.extra_arguments
        )
        self._converters = [_converter(node, place) for place in range(len(node.inputs))]
        self._bodies = [
            (name, *bodies[name], _stated(body.stated, [each.dtype for each in body.outputs]))
            for name, body in node.bodies.items()
        ]

    def __call__(self, given: Sequence[Any], call: Call) -> Sequence[Any]:
        start = time.perf_counter()
        bodies = {
            name: BoundBody(routine, given[outer], call, stated)
            for name, routine, outer, stated in self._bodies
        }
        try:
            arguments = [convert(x) for convert, x in zip(self._converters, given, strict=False)]
            returned = self._function(*arguments, **bodies)
        except NODE_ERRORS as error:
            raise self._node.named(error) from error
        results = returned if type(returned) is tuple else (returned,)
        if call.watcher and not bodies:
            call.watcher.host_step(self._node.schema.key[1], results, time.perf_counter() - start)
        return results


def _stated(ports: Sequence[Port], dtypes: Sequence[Any]) -> list[Port]:
    return [
        Port(port.shape, dtype or port.dtype) for port, dtype in zip(ports, dtypes, strict=True)
    ]


def _converter(node: OnnxNode, place: int) -> Callable[[Any], Any]:
    """What gives an input the form that the parameter's annotation asks for."""
    annotation = node.operator.formal_at(place).annotation
    name = node.schema.input_name(place)
    if annotation is Any or node.inputs[place] is None:
        return lambda value: value
    if annotation == Tensors:
        return functools.partial(_sequence, name)
    if annotation == Array:
        return functools.partial(tensor, name)
    return lambda value: annotation(one_value(name, value))


def _sequence(name: str, value: Any) -> Tensors:
    if not isinstance(value, list):
        raise ValueError(f"its input {name} must be a sequence")
    return value


def tensor(name: str, value: Any) -> Array:
    if value is None or isinstance(value, list):
        raise ValueError(f"{name} must be a tensor, and not a sequence or an empty optional")
    return np.asarray(value)


def one_value(name: str, value: Any) -> Any:
    array = tensor(name, value)
    if array.size != 1:
        raise ValueError(f"{name} has shape {array.shape}; it must hold one value")
    return array.item()
