"""Writes checked nodes as the graph's operations, once the inputs' shapes are known."""

import functools
import typing
from collections.abc import Sequence
from typing import Any

from ... import _sizes as sizes
from ..._graph.evaluate import data_of, elements_of
from ..._graph.graph import Value
from ..._primitives.arrays import require_room
from ..._problems.errors import UnsupportedError
from ..._problems.tensor import Spec
from .nodes import NODE_ERRORS, Body, OnnxNode, Symbol
from .table import Array, require_choice

_MAX_LIST = 1 << 16  # elements of a shape, of axes, or of the lengths of a split


def write_body(body: Body, values: dict[Symbol, Value]) -> tuple[Value, ...]:
    """`values` holds the inputs, and gains every tensor that is computed."""
    _write_nodes(body.nodes, values)
    return tuple(_value(symbol, values) for symbol in body.outputs)


def _value(symbol: Symbol, values: dict[Symbol, Value]) -> Value:
    found = symbol.constant or values.get(symbol)
    if found is None:
        raise ValueError("a function does not compute one of its outputs")
    return found


def _write_nodes(nodes: Sequence[OnnxNode], values: dict[Symbol, Value]) -> None:
    for node in nodes:
        try:
            inputs = [_value(symbol, values) if symbol else None for symbol in node.inputs]
            node.schema.output_types([each.dtype if each else None for each in inputs], 0)
            for symbol, value in zip(node.outputs, _translated(node, inputs, values), strict=False):
                require_room(Spec(value.shape, value.dtype))
                values[symbol] = value
        except NODE_ERRORS as error:
            raise node.named(error) from error


def _translated(
    node: OnnxNode, inputs: Sequence[Value | None], values: dict[Symbol, Value]
) -> Sequence[Value]:
    arguments = [value and _argument(node, place, value) for place, value in enumerate(inputs)]
    attributes = {name: _attribute(each, values) for name, each in node.attributes.items()}
    result = node.operator.translate(*arguments, **attributes, **node.extra_arguments)
    return [result] if isinstance(result, Value) else result


def _attribute(given: Any, values: dict[Symbol, Value]) -> Any:
    if isinstance(given, Body):
        return functools.partial(_write_subgraph, given, values)
    return _value(given, values) if isinstance(given, Symbol) else given


def _write_subgraph(body: Body, values: dict[Symbol, Value], *inputs: Value) -> tuple[Value, ...]:
    values.update(zip(body.inputs, inputs, strict=True))
    return write_body(body, values)


def _argument(node: OnnxNode, place: int, value: Value) -> Any:
    """An input, in the form that the translator's annotation asks for."""
    formal = node.operator.formal_at(place)
    if not node.operator.needs_on_host(place):
        return value
    name = node.schema.input_name(place)
    if not value.is_known:
        raise UnsupportedError(f"its input {name} depends on the data")
    if formal.annotation is Value:
        return value
    if formal.annotation == Array:
        return data_of(value)
    if typing.get_origin(formal.annotation) is list:
        if value.rank > 1 or value.size > _MAX_LIST:
            raise ValueError(f"its input {name} has shape {value.shape}; it must be a short vector")
        return elements_of(value)
    if value.size != 1:
        raise ValueError(f"its input {name} has shape {value.shape}; it must hold one value")
    (number,) = elements_of(value)
    if not (sizes.is_free(number) and isinstance(number, formal.annotation)):
        number = formal.annotation(number)
    require_choice(node.schema.name, name, number, formal)
    return number
