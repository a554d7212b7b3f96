"""Fuses elementwise nodes with each other, and into the epilogue of the layer before them."""

from collections import defaultdict
from dataclasses import dataclass, replace

from ..._problems.concat import Concat
from ..._problems.elementwise import Elementwise
from ..._problems.epilogue import Step
from ..._problems.result import Result
from ..._problems.types import BF16, BOOL, BYTES, F16, F32, F64, S8, U8, DType
from ..graph import Graph, Node, Value, apply
from ..rewrite import Renamed, rebuild

_MAX_STEPS = 16  # a longer chain builds slowly, and saves little more
_FLOAT32_HOLDS = (F32, F16, BF16, BOOL, *BYTES)
_ROUNDINGS = {F16: "round_f16", BF16: "round_bf16", U8: "round_u8", S8: "round_s8"}
_BITWISE = ("bit_and", "bit_or", "bit_xor")  # these cannot share a chain with float math
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf")


@dataclass
class _Group:
    """Nodes of one shape, last first. Nothing outside reads any result but the last node's."""

    maps: list[Node]
    layer: Node | None = None
    math_type: DType = F32
    steps: int = 0


def fuse_chains(graph: Graph) -> Graph:
    """A value in halves or bytes is still rounded where it was, so the results stay the same."""
    nodes, outputs = graph.nodes(), set(graph.outputs)
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    groups: dict[Node, _Group] = {}
    for node in reversed(nodes):
        value = node.result()
        joined = [groups.get(reader) if is_plain_map(reader) else None for reader in readers[value]]
        group = joined[0] if joined and all(each is joined[0] for each in joined) else None
        if group and value not in outputs and _joins(node, group):
            groups[node] = group
        elif is_plain_map(node):
            groups[node] = _Group([node], None, _math_type(node), _length(node))
        for read in node.inputs.values():
            readers[read].append(node)

    def visit(node: Node, renamed: Renamed) -> Value | None:
        group = groups.get(node)
        if group and group.maps[0] is node and (group.layer or len(group.maps) > 1):
            return _Chain(group, renamed).value()
        return None

    return rebuild(graph, visit)


def is_plain_map(node: Node) -> bool:
    """Whether it is elementwise, with arrays that all fit one float type and broadcast as usual."""
    operation = node.operation
    if not isinstance(operation, Elementwise) or operation.wraps:
        return False
    if any(step.op in _BITWISE for step in operation.post_ops):
        return False
    slopes = [step.operands[0] for step in operation.post_ops if step.op == "prelu"]
    if any(name in node.inputs and node.inputs[name].rank == 1 for name in slopes):
        return False
    types = [value.dtype for value in (node.result(), *node.inputs.values())]
    return all(dtype == F64 for dtype in types) or all(dtype in _FLOAT32_HOLDS for dtype in types)


def takes_post_ops(node: Node) -> bool:
    """Whether steps can be fused after the node. A concat with steps would have to copy."""
    operation, src = node.operation, node.inputs["src"].dtype
    if not hasattr(operation, "post_ops") or isinstance(operation, Elementwise | Concat):
        return False
    if len(node.results) > 1 or node.inputs.keys() & {"dst_scale", "dst_zero_point"}:
        return False
    dtype = node.result().dtype
    if dtype in BYTES:  # after a step, its math is float32 already
        return bool(operation.post_ops) and src in _FLOAT32_HOLDS
    return src == F64 if dtype == F64 else dtype in (F32, F16, BF16) and src in _FLOAT32_HOLDS


def _math_type(node: Node) -> DType:
    return F64 if node.result().dtype == F64 else F32


def _length(node: Node) -> int:
    return max(len(node.operation.post_ops), 1)


def _joins(node: Node, group: _Group) -> bool:
    """Adds the node to the group of all its readers, if it can be computed there."""
    value, last = node.result(), group.maps[0].result()
    if not value.has_shape_of(last) or _math_type(node) != group.math_type:
        return False
    if is_plain_map(node) and _stays_exact(node) and group.steps + _length(node) <= _MAX_STEPS:
        group.maps.append(node)
    elif takes_post_ops(node) and group.layer is None and last.dtype != BOOL:
        group.layer = node
    else:
        return False
    group.steps += _length(node)
    return True


def _stays_exact(node: Node) -> bool:
    """Whether its result is the same in a register as after a store and a load."""
    dtype, steps = node.result().dtype, node.operation.post_ops
    if dtype == BOOL:
        of_booleans = all(value.dtype == BOOL for value in node.inputs.values())
        is_logic = of_booleans and all(step.op in ("mul", "max", "min") for step in steps)
        return is_logic or (bool(steps) and steps[-1].op in _TESTS)
    return True


class _Chain:
    """Writes a group as one chain of steps."""

    def __init__(self, group: _Group, renamed: Renamed) -> None:
        self._renamed = renamed
        self._maps = group.maps[::-1]
        self._layer = group.layer
        head = group.layer or self._maps[0]
        self._operation = head.operation
        self._steps: list[Step] = list(head.operation.post_ops) if group.layer else []
        own = head.inputs if group.layer else {"src": head.inputs["src"]}
        self._inputs = {name: renamed(value) for name, value in own.items()}
        self._operands = sum(name.startswith("operand") for name in own)
        self._running = head.result() if group.layer else head.inputs["src"]
        self._names: dict[Value, str] = {}

    def value(self) -> Value:
        is_computed = self._layer is not None
        for node in self._maps:
            if is_computed and self._needs_rounding():
                self._steps.append(Step(_ROUNDINGS[self._running.dtype]))
            self._names[self._running] = f"@{len(self._steps)}"
            self._append(node)
            self._running, is_computed = node.result(), True
        result = Result(self._running.dtype, None)
        operation = replace(self._operation, result=result, post_ops=tuple(self._steps))
        return apply(operation, **self._inputs)

    def _needs_rounding(self) -> bool:
        """Whether the running value needs a step that rounds it to its own type.

        Bytes need none next to a lookup, which rounds its argument and returns whole numbers.
        """
        value = self._running
        if value.dtype != U8:
            return value.dtype in _ROUNDINGS
        chains = (n.operation.post_ops for n in self._maps if value in n.inputs.values())
        is_looked_up = all([step.op for step in steps] == ["lookup"] for steps in chains)
        return not (is_looked_up or (self._steps and self._steps[-1].op == "lookup"))

    def _append(self, node: Node) -> None:
        inputs, steps = dict(node.inputs), node.operation.post_ops
        commutes = len(steps) == 1 and steps[0].op in ("add", "mul", "eq", "ne")
        if commutes and inputs[other := steps[0].operands[0]] is self._running:
            inputs["src"], inputs[other] = inputs[other], inputs["src"]
        if inputs["src"] is not self._running:
            self._steps.append(Step("take", (self._name(inputs["src"]),)))
        first = len(self._steps)
        for step in steps:
            names = (
                f"@{first + int(name[1:])}" if name.startswith("@") else self._name(inputs[name])
                for name in step.operands
            )
            self._steps.append(step._replace(operands=tuple(names)))

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = f"operand{self._operands}"
            self._inputs[self._names[value]] = self._renamed(value)
            self._operands += 1
        return self._names[value]
