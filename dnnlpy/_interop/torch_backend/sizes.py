"""Dynamic sizes: expressions in a few symbols, which each call's inputs give values to.

Nothing here compares or converts a `SymInt`, which would add a guard and so cost new traces.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ... import _sizes as sizes
from .nodes import traced

Symbol = Any  # of SymPy
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class SymbolSource(NamedTuple):
    """A symbol is an input of the graph, or else what `method(axis)` of an input gives."""

    node: Node
    method: str | None
    axis: int
    example: int  # its value in the traced call


def find_symbols(graph: Graph) -> dict[Symbol, SymbolSource]:
    """The symbols whose values the inputs give.

    Sizes that depend on a tensor's elements are not among them.
    """
    inputs = graph.find_nodes(op="placeholder")
    tensors = [node for node in inputs if is_dense_tensor(traced(node))]
    places: list[tuple[Any, ...]] = [(traced(node), node, None, 0) for node in inputs]
    places += [
        (size, node, method, axis)
        for method in ("size", "stride")
        for node in tensors
        for axis, size in enumerate(getattr(traced(node), method)())
    ]
    found: dict[Symbol, SymbolSource] = {}
    for size, node, method, axis in places:
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.has_hint():
            found.setdefault(size.node.expr, SymbolSource(node, method, axis, size.node.hint))
    return found


def is_dense_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def is_size(node: Node) -> bool:
    """Whether its result is a number, and no tensor."""
    return isinstance(traced(node), (*_SYMBOLIC, int, float))


def symbols_in(nodes: Iterable[Node]) -> set[Symbol]:
    """The symbols in the nodes' numbers, and in their tensors' sizes and strides."""
    found = (size for node in nodes for size in _sizes_in(traced(node)))
    return {symbol for size in found for symbol in size.node.expr.free_symbols}


def _sizes_in(value: Any) -> Iterator[Any]:
    if isinstance(value, _SYMBOLIC):
        yield value
    elif is_dense_tensor(value):
        yield from _sizes_in([*value.shape, *value.stride()])
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _sizes_in(each)


# What needs no SymPy and pins no size, by the name of its class in SymPy or in PyTorch.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": sizes.maximum,
    "Min": sizes.minimum,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "TruncToInt": math.trunc,
    "ToFloat": lambda x: x * 1.0,
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "Not": operator.not_,
}


class Sizes:
    """Evaluates PyTorch's sizes, for a number or one of our own free sizes for each symbol."""

    def __init__(self, values: Mapping[Symbol, int]) -> None:
        self._known: dict[Any, Any] = dict(values)

    def of(self, size: Any) -> Any:
        if not isinstance(size, _SYMBOLIC):
            return size
        value, kind = self._value(size.node.expr), size.node.pytype
        return value if sizes.is_free(value) and isinstance(value, kind) else kind(value)

    def of_each(self, given: Iterable[Any]) -> tuple[int, ...]:
        return tuple(map(self.of, given))

    def _value(self, expression: Any) -> Any:
        if expression not in self._known:
            self._known[expression] = self._computed(expression)
        return self._known[expression]

    def _computed(self, expression: Any) -> Any:
        if function := _FUNCTIONS.get(type(expression).__name__):
            return function(*map(self._value, expression.args))
        if expression.is_Integer:
            return int(expression)
        if expression.is_Number:
            return float(expression)
        pinned = {symbol: int(self._known[symbol]) for symbol in expression.free_symbols}
        number = expression.subs(pinned)
        if not number.is_number:
            return bool(number)
        return int(number) if number.is_Integer else float(number)
