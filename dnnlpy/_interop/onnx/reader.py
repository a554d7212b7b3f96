"""From protobuf messages to checked nodes, with the model's own functions inlined."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from ..._graph.graph import Value, constant
from ..._problems.errors import UnsupportedError
from .assembly import holding, input_symbol, nodes_for, refuse_nibbles, with_outer
from .attributes import attributes_of, require_present, value_of
from .data_files import DataFiles
from .definitions import schema_of
from .nodes import Body, OnnxNode, Symbol, require_depth
from .operators import OPERATORS
from .order import FunctionKey, function_key, in_order, invariant_places, label_of, needed
from .ports import port_of
from .schemas import MICROSOFT, NEWEST_OPSET, Schema
from .table import STANDARD, Operator
from .tensors import array_of, initializer_of


class Namespace(NamedTuple):
    """What the nodes of one graph or function can refer to."""

    symbols: ChainMap[str, Symbol | None]  # None for an input that a function's caller left out
    opsets: Mapping[str, int]  # by domain
    attributes: Mapping[str, AttributeProto]  # those of a function's caller
    depth: int = 0

    def define(self, name: str, symbol: Symbol | None) -> None:
        if name in self.symbols.maps[0]:
            raise ValueError(f"the name {name!r} is defined twice")
        if name:
            self.symbols[name] = symbol

    def find(self, name: str) -> Symbol | None:
        if name and name not in self.symbols:
            raise ValueError(f"{name!r} is not an input, an initializer or the output of a node")
        return self.symbols.get(name)

    def output(self, name: str) -> Symbol:
        if (symbol := self.find(name)) is None:
            raise ValueError(f"the output {name!r} has no value")
        return symbol


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The opset of each domain. Where a file lists a domain twice, the newer opset counts."""
    oldest_first = sorted(imports, key=lambda each: each.version)
    return {_domain(each.domain): each.version for each in oldest_first}


def _domain(name: str) -> str:
    return STANDARD if name == "ai.onnx" else name


class ModelReader:
    """Raises at the first thing that is invalid, but reads on to list all that is unsupported."""

    def __init__(self, functions: Mapping[FunctionKey, FunctionProto], files: DataFiles) -> None:
        self._functions = functions
        self._files = files
        self._unsupported: Counter[str] = Counter()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Adds an `UnsupportedError` to the list, and goes on after the block."""
        try:
            yield
        except UnsupportedError as error:
            self._unsupported[str(error)] += 1

    def raise_unsupported(self) -> None:
        if self._unsupported:
            listed = (f"{what} ({count}×)" for what, count in sorted(self._unsupported.items()))
            raise UnsupportedError(f"the model uses what is not supported: {'; '.join(listed)}")

    def graph(self, graph: GraphProto, names: Namespace) -> Body:
        """`names` holds the graph's inputs already. What no output needs is not even read."""
        protos, read = needed(graph.node, [port.name for port in graph.output])
        # Of two initializers with one name, ONNX Runtime takes the last.
        initializers: dict[str, Any] = {each.name: each for each in graph.initializer}
        initializers |= {each.values.name: each for each in graph.sparse_initializer}
        for name, tensor in initializers.items():
            if name not in read:
                continue
            symbol = Symbol()
            with self.noting():
                symbol = holding(constant(initializer_of(tensor, self._files)))
            names.define(name, symbol)
        nodes = self._nodes(protos, names)
        outputs = [names.output(port.name) for port in graph.output]
        with self.noting():
            refuse_nibbles(outputs)
        return Body(nodes, outputs)

    def function(
        self,
        function: FunctionProto,
        inputs: Sequence[Symbol | None],
        attributes: Mapping[str, AttributeProto],
        caller: Namespace,
    ) -> Body:
        if len(inputs) > len(function.input):
            raise ValueError(
                f"it has {len(inputs)} inputs, for a function of {len(function.input)}"
            )
        defaults = {each.name: each for each in function.attribute_proto}
        opsets = {**caller.opsets, **opsets_of(function.opset_import)}
        names = Namespace(ChainMap(), opsets, {**defaults, **attributes}, caller.depth + 1)
        for place, name in enumerate(function.input):
            names.define(name, inputs[place] if place < len(inputs) else None)
        nodes = self._nodes(needed(function.node, function.output)[0], names)
        # A function may leave out the nodes of optional outputs.
        return Body(nodes, [names.symbols.get(name) or Symbol() for name in function.output])

    def _nodes(self, protos: Sequence[NodeProto], names: Namespace) -> list[OnnxNode]:
        require_depth(names.depth)
        nodes: list[OnnxNode] = []
        for proto in in_order(protos):
            try:
                body = Body([], [Symbol() for _ in proto.output])
                with self.noting():
                    body = self._node(proto, names)
                if len(proto.output) > len(body.outputs):
                    raise ValueError(f"it has {len(proto.output)} outputs, not {len(body.outputs)}")
                for name, symbol in zip(proto.output, body.outputs, strict=False):
                    names.define(name, symbol)
            except ValueError as error:
                raise ValueError(f"{label_of(proto)}: {error}") from None
            nodes += body.nodes
        return nodes

    def _node(self, proto: NodeProto, names: Namespace) -> Body:
        inputs = [names.find(name) for name in proto.input]
        given = attributes_of(proto, names.attributes)
        if function := self._functions.get(function_key(proto)):
            return self.function(function, inputs, given, names)
        operator, schema = _look_up(proto, names.opsets)
        schema.check_counts([each is not None for each in inputs], len(proto.output))
        require_present(given, schema)
        refuse_nibbles([] if operator.takes_nibbles else inputs)
        carried = inputs if schema.key == (STANDARD, "Loop") else []
        attributes = self._attributes(given, operator, schema, names, carried)
        if attributes is None:
            return Body([], [Symbol() for _ in proto.output])
        if schema.key == (STANDARD, "Constant"):
            value = operator.translate(**attributes)
            assert isinstance(value, Value)
            return Body([], [holding(value)])
        if schema.key == (STANDARD, "Identity") and inputs[0]:
            return Body([], [inputs[0]])
        count = max((i + 1 for i, name in enumerate(proto.output) if name), default=1)
        nodes = nodes_for(label_of(proto), operator, schema, inputs, attributes, count)
        return Body(nodes, [*nodes[-1].outputs, *(Symbol() for _ in proto.output[count:])])

    def _attributes(
        self,
        given: Mapping[str, AttributeProto],
        operator: Operator,
        schema: Schema,
        names: Namespace,
        carried: Sequence[Symbol | None],
    ) -> dict[str, Any] | None:
        """None if any of them is not supported."""
        values = {}
        for name, attribute in given.items():
            with self.noting():
                value = value_of(name, attribute, schema, operator.formals.get(name))
                if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                    value = array_of(value, self._files)
                is_graph = isinstance(value, GraphProto)
                values[name] = self._subgraph(value, names, carried) if is_graph else value
        return values if len(values) == len(given) else None

    def _subgraph(
        self, graph: GraphProto, outer: Namespace, carried: Sequence[Symbol | None]
    ) -> Body:
        """`carried` has a loop's inputs. Exporters carry weights too, which stay constants here."""
        names = outer._replace(symbols=outer.symbols.new_child(), depth=outer.depth + 1)
        constants = {each.name for each in graph.initializer}
        ports = {info.name: port_of(info) for info in graph.input if info.name not in constants}
        inputs = tuple(map(input_symbol, ports.values()))
        places = invariant_places(graph) if len(carried) == len(graph.input) else []
        invariants = {graph.input[place].name: carried[place] for place in places}
        for name, symbol in zip(ports, inputs, strict=True):
            names.define(name, invariants.get(name) or symbol)
        body = self.graph(graph, names)
        stated = tuple(map(port_of, graph.output))
        return with_outer(body._replace(inputs=inputs, stated=stated, ports=tuple(ports.values())))


def _look_up(node: NodeProto, opsets: Mapping[str, int]) -> tuple[Operator, Schema]:
    domain, name = _domain(node.domain), node.op_type
    operator = OPERATORS.get((domain, name))
    # ONNX Runtime's optimiser may leave out the only opset of its own domain.
    opset = opsets.get(domain, 1 if domain == MICROSOFT else 0)
    if opset < 1 and (operator or domain == STANDARD):
        owner = domain or "ONNX"
        raise ValueError(f"the model names no opset for {owner}'s operators; it may be truncated")
    if operator is None:
        raise UnsupportedError(f"{domain}.{name}" if domain else name)
    if domain == STANDARD and opset > (known := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"opset {opset}, as the installed onnx package ends at {known}")
    schema = schema_of(domain, name, opset)
    is_too_old = schema_of(domain, name, max(opset, operator.since)).version != schema.version
    if is_too_old or schema.version > NEWEST_OPSET:
        raise UnsupportedError(f"{name} in opset {opset}")
    return operator, schema
