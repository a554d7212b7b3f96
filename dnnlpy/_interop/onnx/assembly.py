"""Puts checked nodes and bodies together, for an ONNX file and for a saved model alike."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..._graph.graph import Value
from ..._model.source import Port
from ..._problems.errors import UnsupportedError
from .element_types import NIBBLES
from .host import is_step, origin_of_input, trace_origins
from .nodes import Body, OnnxNode, Origin, Symbol
from .randomness import with_key
from .schemas import Schema
from .table import Operator


def input_symbol(port: Port) -> Symbol:
    """A body's input that states no type may be given anything."""
    if type(port) is not Port or port.dtype is None:
        return Symbol(origin=Origin.DATA, is_tensor=False)
    return Symbol(port.dtype, origin=origin_of_input(port))


def holding(value: Value) -> Symbol:
    return Symbol(value.dtype, value)


def refuse_nibbles(symbols: Iterable[Symbol | None]) -> None:
    for symbol in symbols:
        if symbol and symbol.constant and symbol.constant.dtype in NIBBLES:
            raise UnsupportedError(f"the type {symbol.constant.dtype}")


def nodes_for(
    label: str,
    operator: Operator,
    schema: Schema,
    inputs: Sequence[Symbol | None],
    attributes: dict[str, Any],
    count: int,
) -> list[OnnxNode]:
    """The last is the node itself, with `count` outputs. One before it draws its random key."""
    dtypes = schema.output_types([each.dtype if each else None for each in inputs], count)
    outputs = tuple(Symbol(attributes.get("to", dtype)) for dtype in dtypes)
    node = OnnxNode(label, operator, schema, tuple(inputs), attributes, outputs)
    if operator.check:
        operator.check(node)
    nodes = [each._replace(is_step=True) if is_step(each) else each for each in with_key(node)]
    for each in nodes:
        trace_origins(each)
    return nodes


def with_outer(body: Body) -> Body:
    """A branch or a loop's body, with what it takes from the graphs around it."""
    own = {*body.inputs, *(symbol for node in body.nodes for symbol in node.outputs)}
    read = dict.fromkeys([*(each for node in body.nodes for each in node.reads), *body.outputs])
    return body._replace(outer=tuple(each for each in read if not (each in own or each.constant)))
