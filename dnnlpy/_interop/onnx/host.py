"""Which tensors the host can compute while it binds a plan: shapes, axes, pads and the like."""

import math
from collections.abc import Iterable, Iterator

from ..._graph.graph import SMALL
from ..._model.source import Port
from ..._problems.types import DType
from .nodes import OnnxNode, Origin, Symbol
from .table import STANDARD, require_choice

# The result of one of these has as many elements as any input. So if it is a shape, they are short.
_ARITHMETIC = frozenset((STANDARD, name) for name in [
    "Abs", "Add", "And", "Cast", "CastLike", "Concat", "Div", "Equal", "Flatten", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or",
    "Reshape", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where", "Xor",
])  # fmt: skip
# An input that is known to be short may also pass through these on its way to becoming a shape.
_ON_SHORT_INPUTS = _ARITHMETIC | {
    (STANDARD, name) for name in ("Gather", "If", "ReduceProd", "Slice", "Split")
}
# These look only at the shape or the type of the input in this place.
_UNREAD_INPUTS = {
    (STANDARD, "Shape"): 0,
    (STANDARD, "Size"): 0,
    (STANDARD, "EyeLike"): 0,
    (STANDARD, "CastLike"): 1,
}


def origin_of_input(port: Port) -> Origin:
    """Only a scalar or a short vector can be a shape."""
    shape = [extent for extent in port.shape or () if isinstance(extent, int)]
    is_short = tuple(shape) == port.shape and len(shape) <= 1 and math.prod(shape) <= SMALL
    return Origin.ARGUMENTS if is_short and _is_whole(port.dtype) else Origin.DATA


def is_step(node: OnnxNode) -> bool:
    """An `If` is written into the program around it, unless it or its branches need the data."""
    if node.operator.is_host_step or not node.bodies:
        return node.operator.is_host_step
    return any(symbol.origin == Origin.DATA for symbol in needed_on_host(node)) or any(
        any(inner.is_step for inner in body.nodes) or not all(s.is_tensor for s in body.outputs)
        for body in node.bodies.values()
    )


def needed_on_host(node: OnnxNode) -> Iterator[Symbol]:
    """The tensors whose elements the node's translator needs, and those of its branches' nodes."""
    if not node.is_step:
        operator = node.operator
        yield from (
            each for i, each in enumerate(node.inputs) if each and operator.needs_on_host(i)
        )
        for body in node.bodies.values():
            yield from (symbol for inner in body.nodes for symbol in needed_on_host(inner))


def trace_origins(node: OnnxNode) -> None:
    """Sets the origins and the parents of the node's outputs."""
    if node.is_step:
        for place, output in enumerate(node.outputs):
            output.origin = Origin.DATA
            output.is_tensor = node.schema.gives_tensor(place)
        return
    _check_constant_choices(node)
    unread = _UNREAD_INPUTS.get(node.schema.key)
    read = [each for i, each in enumerate(node.inputs) if each is not None and i != unread]
    read += [each for each in node.attributes.values() if isinstance(each, Symbol)]
    for place, output in enumerate(node.outputs):
        parents = (*read, *(branch.outputs[place] for branch in node.bodies.values()))
        origin = max((each.origin for each in parents), default=Origin.SHAPES)
        if origin and not _keeps_arguments(node, output):
            origin = Origin.DATA
        output.origin = origin
        if origin < Origin.DATA or _is_arithmetic_on_counts(node, parents, output):
            output.parents = parents


def _keeps_arguments(node: OnnxNode, output: Symbol) -> bool:
    return node.schema.key in _ON_SHORT_INPUTS and _is_whole(output.dtype)


def _is_arithmetic_on_counts(node: OnnxNode, parents: Iterable[Symbol], output: Symbol) -> bool:
    """Real numbers differ in every call, and so are best rounded on the device."""
    rounds = _is_whole(output.dtype) and not all(_is_whole(each.dtype) for each in parents)
    return node.schema.key in _ARITHMETIC and output.dtype is not None and not rounds


def _is_whole(dtype: DType | None) -> bool:
    return dtype is not None and dtype.kind in "iub"


def _check_constant_choices(node: OnnxNode) -> None:
    for place, symbol in enumerate(node.inputs):
        value = symbol and node.operator.needs_on_host(place) and symbol.constant
        if value and value.data is not None and value.size == 1:
            names = node.schema.name, node.schema.input_name(place)
            require_choice(*names, value.data.item(), node.operator.formal_at(place))


def ancestors(symbols: Iterable[Symbol], ends: Iterable[Symbol] = ()) -> set[Symbol]:
    """The symbols, and those that the host computes them from, as far back as the `ends`."""
    found: set[Symbol] = set()
    last = set(ends)
    pending = list(symbols)
    while pending:
        symbol = pending.pop()
        if symbol not in found:
            found.add(symbol)
            pending += () if symbol in last else symbol.parents
    return found
