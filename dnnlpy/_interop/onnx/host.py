"""Which tensors the host computes: shapes, axes, pads and the like, and never real data."""

import math
from collections.abc import Iterable

from ..._graph.graph import SMALL
from ..._problems.errors import UnsupportedError
from .attributes import require_choice
from .nodes import Body, OnnxNode, Origin, Symbol
from .table import STANDARD

# An input may pass through these on its way to becoming a shape.
_SHAPE_ARITHMETIC = frozenset((STANDARD, name) for name in [
    "Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "Concat", "ConstantOfShape", "Div",
    "Equal", "Expand", "Flatten", "Floor", "Gather", "Greater", "GreaterOrEqual", "Identity", "If",
    "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Range",
    "Reciprocal", "ReduceProd", "Reshape", "Round", "Slice", "Split", "Squeeze", "Sub", "Tile",
    "Transpose", "Unsqueeze", "Where", "Xor",
])  # fmt: skip
# These look only at the shape or the type of the input in this place.
_UNREAD_INPUTS = {
    (STANDARD, "Shape"): 0,
    (STANDARD, "Size"): 0,
    (STANDARD, "EyeLike"): 0,
    (STANDARD, "CastLike"): 1,
}


def origin_of_input(shape: tuple[int | str | None, ...] | None) -> Origin:
    """Only a scalar or a short vector can be a shape."""
    known = [extent for extent in shape or () if isinstance(extent, int)]
    is_short = len(shape or ()) <= 1 and math.prod(known) <= SMALL
    return Origin.ARGUMENTS if is_short else Origin.DATA


def trace_origins(node: OnnxNode) -> list[Symbol]:
    """Sets the origin of the node's outputs, and gives the inputs that the host must compute."""
    name = node.schema.source.name
    unread = _UNREAD_INPUTS.get(node.schema.key)
    read = {i: each for i, each in enumerate(node.inputs) if each is not None and i != unread}
    branches = [each for each in node.attributes.values() if isinstance(each, Body)]
    for place, output in enumerate(node.outputs):
        results = (branch.outputs[place] for branch in branches)
        output.parents = tuple(each for each in (*read.values(), *results) if each.origin)
        output.origin = max((each.origin for each in output.parents), default=Origin.SHAPES)
        if output.origin and node.schema.key not in _SHAPE_ARITHMETIC:
            output.origin = Origin.DATA
    on_host = {i: each for i, each in read.items() if node.operator.needs_on_host(i)}
    for place, symbol in on_host.items():
        input_name = node.schema.source.inputs[place].name
        if symbol.origin == Origin.DATA:
            raise UnsupportedError(f"{name} whose input {input_name} depends on the data")
        if symbol.constant and symbol.constant.data is not None and symbol.constant.size == 1:
            formal = node.operator.formal_at(place)
            require_choice(name, input_name, symbol.constant.data.item(), formal)
    return list(on_host.values())


def ancestors(symbols: Iterable[Symbol]) -> set[Symbol]:
    """The symbols, and the tensors that carry elements of the model's inputs to them."""
    found: set[Symbol] = set()
    pending = list(symbols)
    while pending:
        symbol = pending.pop()
        if symbol not in found:
            found.add(symbol)
            pending += symbol.parents
    return found
