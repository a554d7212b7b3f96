"""An ONNX model in a description: its checked nodes, in ONNX's own terms.

Opening it puts the nodes together as the reader of ONNX files does, and so derives all else anew.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._graph.evaluate import data_of
from .._graph.graph import Value, constant
from .._interop.onnx import assembly
from .._interop.onnx.checked import CheckedModel
from .._interop.onnx.element_types import TYPE_CODES, element_type
from .._interop.onnx.interface import Argument, Interface, KnownInterfaces
from .._interop.onnx.nodes import Body, OnnxNode, Symbol, require_depth
from .._interop.onnx.operators import OPERATORS
from .._interop.onnx.randomness import is_draw
from .._interop.onnx.schemas import NEWEST_OPSET, Definition, Parameter, Schema
from .._interop.onnx.signatures import GIVEN_BY_WRITER, attribute_kind, derived_schema
from .._interop.onnx.table import Operator, require_choice
from .._problems.errors import UnsupportedError
from .._problems.types import DType
from .container import Contents, Tensors
from .fields import element, integer, item, natural, real, real_field, text, typed
from .ports import port_field, port_of, ports_field, ports_of, shape_of

_ELEMENTS: dict[str, Callable[[Any], Any]] = {"INT": integer, "FLOAT": real, "STRING": text}
_KINDS = {int: "INT", float: "FLOAT", str: "STRING"}
_METADATA = ("doc_string", "domain", "producer_name", "graph.doc_string", "graph.name")
_MAX_OUTPUTS = 1 << 20  # of one node


def describe(model: CheckedModel, infers_shapes: bool) -> Contents:
    writer = _Writer(tensors := Tensors())
    graph = writer.body(model.body)
    interface = model.interfaces.inferred if infers_shapes else model.interfaces.stated
    description = {
        "kind": "onnx",
        "input_names": list(model.inputs),
        "outputs": ports_field(model.outputs),
        "interface": {
            "inputs": interface.inputs,
            "defaults": interface.defaults,
            "outputs": interface.outputs,
            "metadata": interface.metadata,
        },
        "operators": writer.operators,
        "graph": graph,
    }
    return Contents(description, list(tensors.places))


def opened(contents: Contents) -> CheckedModel:
    description = contents.description
    body = _Reader(contents).body(description["graph"], 0)
    names = list(map(text, description["input_names"]))
    outputs = ports_of(description["outputs"])
    interface = _interface_of(description["interface"])
    if len(set(names)) < len(names) or not 0 < len(outputs) == len(body.outputs):
        raise ValueError("its inputs or outputs are not those of its graph")
    return CheckedModel(body, names, outputs, KnownInterfaces(interface, interface))


class _Writer:
    """A constant is named by -1 minus its tensor's place. Other values count up as they appear."""

    def __init__(self, tensors: Tensors) -> None:
        self.operators: list[dict[str, Any]] = []
        self._tensors = tensors
        self._operators: dict[tuple[Any, ...], int] = {}
        self._numbers: dict[Symbol, int] = {}

    def body(self, body: Body) -> dict[str, Any]:
        self._define(body.inputs)
        return {
            "inputs": list(map(port_field, body.ports)),
            "nodes": [self._node(node) for node in body.nodes if not is_draw(node)],
            "outputs": list(map(self._name, body.outputs)),
            "stated": list(map(port_field, body.stated)),
        }

    def _node(self, node: OnnxNode) -> list[Any]:
        given = {name: each for name, each in node.attributes.items() if type(each) is not Symbol}
        attributes = {name: self._attribute(each) for name, each in given.items()}
        self._define(node.outputs)
        inputs = [symbol and self._name(symbol) for symbol in node.inputs]
        return [self._operator(node.schema), node.label, inputs, attributes, len(node.outputs)]

    def _define(self, symbols: tuple[Symbol, ...]) -> None:
        for symbol in symbols:
            self._numbers[symbol] = len(self._numbers)

    def _name(self, symbol: Symbol) -> int:
        if symbol.constant:
            return -1 - self._tensors.add(symbol.constant)
        if symbol not in self._numbers:
            raise ValueError("a function does not compute one of its outputs")
        return self._numbers[symbol]

    def _attribute(self, value: Any) -> list[Any]:
        if isinstance(value, Body):
            return ["GRAPH", self.body(value)]
        if isinstance(value, np.ndarray):
            return ["TENSOR", self._tensors.add(constant(value))]
        if value is None or isinstance(value, np.dtype):
            return ["INT", 0 if value is None else TYPE_CODES[value]]
        if isinstance(value, list):
            kind = _KINDS[type(value[0])] if value else "INT"
            return [f"{kind}S", list(map(real_field, value)) if kind == "FLOAT" else value]
        return [_KINDS[type(value)], real_field(value) if type(value) is float else value]

    def _operator(self, schema: Schema) -> int:
        key = (*schema.key, schema.version)
        if key not in self._operators:
            self._operators[key] = len(self.operators)
            field = dict(zip(("domain", "name", "version"), key, strict=True))
            self.operators.append(field if schema.is_derived else field | _schema_field(schema))
        return self._operators[key]


def _schema_field(schema: Schema) -> dict[str, Any]:
    definition = schema.definition
    return {
        "inputs": [
            [p.name, p.variable, p.is_optional, p.is_homogeneous] for p in definition.inputs
        ],
        "outputs": definition.outputs,
        "types": definition.types,
        "counts": [*definition.input_counts, *definition.output_counts],
    }


def _operator_of(field: Any) -> tuple[Operator, Schema]:
    domain, name, version = text(field["domain"]), text(field["name"]), natural(field["version"])
    if (operator := OPERATORS.get((domain, name))) is None or version > NEWEST_OPSET:
        title = f"{domain}.{name}" if domain else name
        raise UnsupportedError(f"it uses {title} of opset {version}, and may need a newer dnnlpy")
    if "types" not in field:
        return operator, derived_schema(domain, name, operator)
    inputs = [
        Parameter(text(formal), text(variable), typed(bool, optional), typed(bool, homogeneous))
        for formal, variable, optional, homogeneous in field["inputs"]
    ]
    types = {variable: list(map(text, names)) for variable, names in field["types"].items()}
    a, b, c, d = map(natural, field["counts"])
    definition = Definition(inputs, list(map(text, field["outputs"])), types, (a, b), (c, d))
    return operator, Schema(domain, name, version, definition, {})


class _Reader:
    def __init__(self, contents: Contents) -> None:
        self._constants = list(map(assembly.holding, contents.tensors))
        self._tensors = contents.tensors
        self._operators = list(map(_operator_of, contents.description["operators"]))
        self._symbols: list[Symbol | None] = []  # None once the body that defines it has ended
        self._outputs = 0

    def body(self, field: Any, depth: int) -> Body:
        require_depth(depth)
        first = len(self._symbols)
        ports = tuple(map(port_of, field["inputs"]))
        inputs = tuple(map(assembly.input_symbol, ports))
        self._symbols += inputs
        nodes = [node for each in field["nodes"] for node in self._nodes(each, depth)]
        outputs = list(map(self._symbol, field["outputs"]))
        assembly.refuse_nibbles(outputs)
        self._symbols[first:] = [None] * (len(self._symbols) - first)
        return Body(nodes, outputs, inputs, (), tuple(map(port_of, field["stated"])), ports)

    def _nodes(self, field: Any, depth: int) -> list[OnnxNode]:
        place, label, names, given, count = field
        operator, schema = element(self._operators, place)
        self._outputs += max(natural(count) - 1, 0)
        if not count or self._outputs > _MAX_OUTPUTS:
            raise ValueError(f"{label} has {count} outputs")
        try:
            inputs = [None if name is None else self._symbol(name) for name in names]
            # Outputs that have no name are not counted, although the operator may require them.
            least = schema.definition.output_counts[0]
            schema.check_counts([each is not None for each in inputs], max(count, least))
            assembly.refuse_nibbles([] if operator.takes_nibbles else inputs)
            attributes = {
                name: self._attribute(operator, schema, name, each, depth)
                for name, each in given.items()
            }
            nodes = assembly.nodes_for(text(label), operator, schema, inputs, attributes, count)
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
        self._symbols += nodes[-1].outputs
        return nodes

    def _symbol(self, name: Any) -> Symbol:
        if integer(name) < 0:
            return element(self._constants, -1 - name)
        if (symbol := element(self._symbols, name)) is None:
            raise ValueError(f"value {name} is read outside the graph that defines it")
        return symbol

    def _attribute(
        self, operator: Operator, schema: Schema, name: str, field: Any, depth: int
    ) -> Any:
        kind, value = field
        formal = operator.formals.get(name)
        if formal is None or name in GIVEN_BY_WRITER:
            raise UnsupportedError(f"{schema.name} with the attribute {name}")
        if kind == "GRAPH":
            return assembly.with_outer(self.body(value, depth + 1))
        if kind == "TENSOR":
            tensor: Value = element(self._tensors, value)
            return data_of(tensor)
        if (expected := attribute_kind(formal.annotation)) and kind != expected and value != []:
            raise ValueError(f"its attribute {name!r} has type {kind}; it must be {expected}")
        read = item(_ELEMENTS, text(kind).removesuffix("S"))
        value = list(map(read, typed(list, value))) if kind.endswith("S") else read(value)
        require_choice(schema.name, name, value, formal)
        if formal.annotation == DType:
            return element_type(code) if (code := integer(value)) else None
        return value


def _interface_of(field: Any) -> Interface:
    inputs, defaults, outputs = (
        [
            Argument(text(name), text(kind), list(shape_of(shape)))
            for name, kind, shape in field[key]
        ]
        for key in ("inputs", "defaults", "outputs")
    )
    given = field["metadata"]
    version = given["model_version"]
    metadata = {
        "metadata_props": {key: text(value) for key, value in given["metadata_props"].items()},
        "model_version": None if version is None else integer(version),
        **{key: text(given[key]) for key in _METADATA},
    }
    return Interface(inputs, defaults, outputs, metadata)
