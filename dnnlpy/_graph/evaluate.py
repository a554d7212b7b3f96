"""Runs nodes on the NumPy reference: to fold constants, and for `device="reference"`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from .._primitives.runner import ReferenceRunner
from .graph import SMALL, Node, Value, nodes_behind
from .views import View


def data_of(value: Value) -> NDArray[Any]:
    """A constant's elements, which must not be changed. A large one is computed at every call."""
    return evaluate([value], {})[0] if value.data is None else value.data


def evaluate(outputs: Sequence[Value], inputs: Mapping[Value, NDArray[Any]]) -> list[NDArray[Any]]:
    """The results may be views of the inputs, of constants and of each other."""
    nodes = nodes_behind(outputs, lambda value: value.data is None)
    reads = Counter([*outputs, *(value for node in nodes for value in node.inputs.values())])
    arrays = dict(inputs)

    def read(value: Value) -> NDArray[Any]:
        if value.data is not None:
            return value.data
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
    if isinstance(node.operation, View):
        return [node.operation.of_array(arrays["src"])]
    results: list[Any] = ReferenceRunner(node.operation, None)(dict(arrays), (), None)
    return results
