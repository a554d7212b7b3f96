"""Writes checked nodes as the graph's operations, once the inputs' shapes are known."""

import functools
import typing
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from ... import _sizes as sizes
from ..._graph import ops
from ..._graph.evaluate import data_of, elements_of
from ..._graph.graph import Value
from ..._primitives.arrays import require_room
from ..._problems.errors import UnsupportedError
from ..._problems.tensor import Spec
from ..._problems.types import BF16, F16, F32
from .element_types import TYPE_CODES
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
            write = _translated if node.operator.translate else _expanded
            for symbol, value in zip(node.outputs, write(node, inputs, values), strict=False):
                require_room(Spec(value.shape, value.dtype))
                values[symbol] = value
        except NODE_ERRORS as error:
            raise node.named(error) from error


def _translated(
    node: OnnxNode, inputs: Sequence[Value | None], values: dict[Symbol, Value]
) -> Sequence[Value]:
    assert node.operator.translate
    arguments = [value and _argument(node, place, value) for place, value in enumerate(inputs)]
    attributes = {name: _attribute(each, values) for name, each in node.attributes.items()}
    result = node.operator.translate(*arguments, **attributes, **node.extra_arguments)
    if result is NotImplemented:
        return _expanded(node, inputs, values)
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


def _expanded(
    node: OnnxNode, inputs: Sequence[Value | None], values: dict[Symbol, Value]
) -> Sequence[Value]:
    """Computes halves in float32, so that they are rounded once and not after each inner node."""
    given = [each.dtype if each else None for each in inputs]
    dtypes = node.schema.output_types(given, len(node.outputs))
    wide = [ops.cast(x, F32) if x and x.dtype in (F16, BF16) else x for x in inputs]
    results = _function_results(node, wide, values)
    return [ops.cast(y, dtype or y.dtype) for y, dtype in zip(results, dtypes, strict=False)]


def _function_results(
    node: OnnxNode, inputs: Sequence[Value | None], values: dict[Symbol, Value]
) -> Sequence[Value]:
    """Writes the body that ONNX defines for the operator, which may depend on the inputs' types."""
    from onnx import FunctionProto, defs, helper

    from .reader import ModelReader, Namespace

    source = defs.get_schema(node.schema.name, node.schema.version)
    declared: dict[str, Any] = source.attributes
    attributes = {name: each.default_value for name, each in declared.items()}
    attributes = {name: each for name, each in attributes.items() if each.type}
    for name, given in node.attributes.items():
        kind: Any = int(declared[name].type)
        attributes[name] = helper.make_attribute(name, given, attr_type=kind)
    function = FunctionProto.FromString(_serialised_function(node, inputs, attributes))
    symbols = [Symbol(value.dtype, value) if value else None for value in inputs]
    reader = ModelReader({}, ())
    caller = Namespace(ChainMap(), {"": node.schema.version}, {})
    body = reader.function(function, symbols, attributes, caller)
    reader.raise_unsupported()
    _write_nodes(body.nodes, values)
    # An output that is left out before a later one has no value, and nothing reads it.
    absent = Value((0,), F32)
    return [each.constant or values.get(each, absent) for each in body.outputs]


def _serialised_function(
    node: OnnxNode, inputs: Sequence[Value | None], attributes: dict[str, Any]
) -> bytes:
    from onnx import TypeProto, defs, helper

    source: Any = defs.get_schema(node.schema.name, node.schema.version)
    opsets = [*source.function_opset_versions, *source.context_dependent_function_opset_versions]
    opset = max((each for each in opsets if each <= node.schema.version), default=min(opsets))
    if opset in source.function_opset_versions:
        return bytes(source.get_function_with_opset_version(opset))
    names = [f"input{place}" if value else "" for place, value in enumerate(inputs)]
    call = helper.make_node(source.name, names, [f"output{i}" for i in range(len(node.outputs))])
    call.attribute.extend(attributes.values())
    types = [_type_of(each) if each else TypeProto() for each in inputs]
    text = source.get_context_dependent_function_with_opset_version(
        opset, call.SerializeToString(), [each.SerializeToString() for each in types]
    )
    if not text:
        raise UnsupportedError("ONNX defines no function for these attributes and inputs")
    return bytes(text)


def _type_of(value: Value) -> Any:
    from onnx import helper

    shape = [None if sizes.is_free(extent) else extent for extent in value.shape]
    return helper.make_tensor_type_proto(TYPE_CODES[value.dtype], shape)
