"""Values, the nodes that compute them, and graphs. All are immutable: a pass makes a new graph."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._problems.problem import Description, Operation
from .._problems.tensor import Spec, dense
from .._problems.types import S32, DType
from .._sizes.size import SMALL as SMALL
from .tables import Elements, FromSizes, listed
from .views import View

Results = Mapping[str, tuple[tuple[int, ...], DType]]  # the shape and type of each

_serials = itertools.count()
# Equal constants are one object, so a model's plans for different shapes share their weights.
_constants: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Value:
    """An array: the result `name` of a node, or else an input, given `data`, or a `table`."""

    __slots__ = (
        "__weakref__", "data", "dtype", "is_constant", "name", "node", "serial", "shape", "table",
    )  # fmt: skip

    def __init__(
        self, shape: tuple[int, ...], dtype: DType, node: "Node | None" = None, name: str = "dst"
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.node = node
        self.name = name
        self.serial = next(_serials)
        self.is_constant: bool = node is not None and node.is_constant
        self.data: NDArray[Any] | None = None  # of a constant, where it is at hand
        self.table: FromSizes | None = None  # the host step that makes it from a call's sizes

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def has_shape_of(self, other: "Value") -> bool:
        """Ranks go first, since Python would compare the extents of any two, and leave guards."""
        return self.rank == other.rank and self.shape == other.shape

    @property
    def is_known(self) -> bool:
        """Whether it depends on nothing but constants and sizes, so that the host can have it."""
        return self.node.is_known if self.node else self.is_constant or self.table is not None

    @property
    def operation(self) -> Any:
        return self.node and self.node.operation

    def __getitem__(self, name: str) -> "Value":
        """The input of that name of the node that computes this value."""
        assert self.node is not None
        return self.node.inputs[name]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Node:
    """An operation of `_problems`, or a view, on named inputs. Nodes run in order of `serial`."""

    __slots__ = (
        "__weakref__",
        "inputs",
        "is_constant",
        "is_known",
        "operation",
        "results",
        "serial",
    )

    def __init__(self, operation: Any, inputs: Mapping[str, Value], results: Results) -> None:
        self.operation = operation
        self.inputs = inputs
        self.results = results
        self.is_known = all(value.is_known for value in inputs.values())
        self.is_constant = _is_constant(operation, inputs)
        self.serial = next(_serials)

    def result(self, name: str = "dst") -> Value:
        """The unique `Value` for the result of that name.

        The node keeps no strong reference to it, so that a graph has no reference cycle.
        """
        found: Value | None = _results.get((self.serial, name))
        if found is None:
            found = _results[self.serial, name] = Value(*self.results[name], self, name)
        return found


_results: WeakValueDictionary[tuple[int, str], Value] = WeakValueDictionary()

# A gather stores 1 here when an index is out of range. Each call of a model brings its own.
FAULT = Value((1,), S32)


def constant(data: NDArray[Any]) -> Value:
    """A value that holds this very array, which nobody may change afterwards."""
    value = Value(data.shape, data.dtype)
    value.is_constant = True
    value.data = data
    if data.size > SMALL:
        return value
    shared: Value = _constants.setdefault((data.shape, data.dtype, data.tobytes()), value)
    return shared


def scalar(number: float, dtype: DType) -> Value:
    if sizes.is_free(number) and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        number = number if limits.min <= number <= limits.max else sizes.pinned(number)
    return array_of([number], (), dtype)


def array_of(elements: Elements, shape: tuple[int, ...], dtype: DType) -> Value:
    """A small array of numbers, any of which may be free."""
    return from_sizes(shape, dtype, listed, *elements)


def from_sizes(
    shape: tuple[int, ...], dtype: DType, function: Callable[..., Any], *arguments: Any
) -> Value:
    """The array that NumPy's `function(*arguments)` gives: at the call if a size is free."""
    step = FromSizes(shape, dtype, function, arguments)
    if (scope := sizes.scope_of(step)) is None:
        return constant(step.array())
    value = Value(shape, dtype)
    value.table = step
    key = (scope, function, sizes.symbolic_text(lambda: repr((shape, dtype, arguments))))
    shared: Value = _constants.setdefault(key, value)
    return shared


def _is_constant(operation: Any, inputs: Mapping[str, Value]) -> bool:
    return all(value.is_constant for value in inputs.values()) and not sizes.scope_of(operation)


def node_of(operation: Any, inputs: Mapping[str, Value]) -> Node:
    """Checks the inputs by the operation's shape rule, and raises as a function call would."""
    key = identity(operation, inputs) if _is_constant(operation, inputs) else None
    if key and (found := _constants.get(key)) is not None:
        node: Node = found
        return node
    node = Node(operation, inputs, _results_of(operation, inputs))
    if key:
        _constants[key] = node
    return node


def description_of(operation: Operation, inputs: Mapping[str, Value]) -> Description:
    """For dense inputs, since layouts are chosen later."""
    tensors = {name: dense(Spec(value.shape, value.dtype)) for name, value in inputs.items()}
    return operation.describe(tensors)


def _results_of(operation: Any, inputs: Mapping[str, Value]) -> Results:
    if isinstance(operation, View):
        return {"dst": (operation.shape, inputs["src"].dtype)}
    specs = description_of(operation, inputs).results
    return {name: (spec.shape, spec.dtype) for name, spec in specs.items()}


def apply(operation: Any, **inputs: Value) -> Value:
    """The result "dst" of an operation."""
    return node_of(operation, inputs).result()


def identity(operation: Any, inputs: Mapping[str, Value]) -> tuple[Any, ...]:
    """Equal for nodes that compute the same. The text tells -0.0 from 0.0, which `==` does not."""
    text = sizes.symbolic_text(lambda: repr(operation))
    return type(operation), text, *inputs, *(value.serial for value in inputs.values())


def nodes_behind(values: Iterable[Value], follows: Callable[[Value], bool]) -> list[Node]:
    """The nodes that these values need, in order, through the values for which `follows` holds."""
    found: dict[int, Node] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.node and value.node.serial not in found and follows(value):
            found[value.node.serial] = value.node
            pending += value.node.inputs.values()
    return [found[serial] for serial in sorted(found)]


class Graph(NamedTuple):
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def nodes(self) -> list[Node]:
        """The nodes that run in every call, in order. The others are folded into constants."""
        return nodes_behind(self.outputs, lambda value: not value.is_constant)

    def uses(self, nodes: Iterable[Node]) -> Counter[Value]:
        """How many of these nodes read each value. Being an output counts as one more."""
        read = (value for node in nodes for value in set(node.inputs.values()))
        return Counter(itertools.chain(read, self.outputs))
