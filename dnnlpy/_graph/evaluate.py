"""Runs nodes on the NumPy reference: to fold constants, and for `device="reference"`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from .. import _sizes as sizes
from .._primitives.runner import ReferenceRunner
from .graph import SMALL, Node, Value, nodes_behind
from .tables import Elements, listed
from .views import View

_released: WeakKeyDictionary[Value, Callable[[], NDArray[Any]]] = WeakKeyDictionary()


def release(value: Value, restore: Callable[[], NDArray[Any]]) -> None:
    """Frees a large constant's array. Should it be needed again, `restore` gives its elements."""
    if value.node is None and value.data is not None and value.size > SMALL:
        _released[value] = restore
        value.data = None


def data_of(value: Value) -> NDArray[Any]:
    """The elements of a known value, which must not be changed. This pins the sizes they need.

    A large one is computed at every call.
    """
    return evaluate([value], {})[0] if value.data is None else value.data


def elements_of(value: Value) -> Elements:
    """The elements of a known value, in row-major order.

    The sizes that `array_of` was given stay free.
    """
    if value.table and value.table.function is listed:
        return list(value.table.arguments)
    elements: Elements = data_of(value).ravel().tolist()
    return elements


def evaluate(outputs: Sequence[Value], inputs: Mapping[Value, NDArray[Any]]) -> list[NDArray[Any]]:
    """The results may be views of the inputs, of constants and of each other."""
    nodes = nodes_behind(outputs, lambda value: value.data is None)
    reads = Counter([*outputs, *(value for node in nodes for value in node.inputs.values())])
    arrays = dict(inputs)

    def read(value: Value) -> NDArray[Any]:
        if value.data is not None:
            return value.data
        if restore := _released.get(value):
            return restore().astype(value.dtype, copy=False).reshape(value.shape)
        if value.table is not None:
            return value.table.array()
        reads[value] -= 1
        return arrays[value] if reads[value] else arrays.pop(value)

    for node in nodes:
        results = _run(node, {name: read(value) for name, value in node.inputs.items()})
        for name, array in zip(node.results, results, strict=True):
            value = node.result(name)
            if value.is_constant and value.size <= SMALL:
                value.data = array.copy()  # a view would keep its large base alive
            else:
                arrays[value] = array
    return [read(value) for value in outputs]


def _run(node: Node, arrays: dict[str, NDArray[Any]]) -> Sequence[NDArray[Any]]:
    operation = node.operation if node.is_constant else sizes.pinned(node.operation)
    if isinstance(operation, View):
        return [operation.of_array(arrays["src"])]
    results: list[Any] = ReferenceRunner(operation, None)(dict(arrays), (), None)
    return results
