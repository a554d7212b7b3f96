"""Free sizes in a file: a list of expressions in the extents of a call's inputs.

An entry is ["extent", an input's name, an axis, its least value], or an operator with two operands.
An operand, and any number of a graph, is either plain or {"size": the place of an earlier entry}.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _sizes as sizes
from .._graph.graph import Value
from .._problems.errors import UnsupportedError
from .._sizes import Size
from .fields import element, item, natural, real_field
from .options import RECORDS, number
from .tables import NAMES

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_div": operator.floordiv,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "less": sizes.less,
    "equal": sizes.equal,
    "floor": lambda x, _: math.floor(x),
    "float32": lambda x, _: sizes.to_float32(x),
}
_MAX_DEGREE = 64  # a file's repeated squares must not take for ever
_LARGEST = 2**200


class ForeignSizeError(UnsupportedError):
    """A size does not follow from the inputs' shapes. It may follow from their strides."""


class Writer:
    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.entries: list[list[Any]] = []
        self._found: dict[Any, dict[str, int]] = {}
        self._extents: dict[int, list[Any]] = {}  # by serial
        for name, value in inputs.items():
            shape: tuple[Any, ...] = value.shape if isinstance(value, Value) else ()
            for axis, size in enumerate(shape):
                if type(size) is Size and size.op == "given":
                    entry = ["extent", name, axis, max(size.arguments[1], 0)]
                    self._extents.setdefault(size.serial, entry)

    def field(self, obj: Any) -> Any:
        """Any option of an operation, in JSON's types."""
        if type(obj) is Size:
            return self._size(obj)
        if record := RECORDS.get(type(obj)):
            return {name: self.field(part) for name, part in record.parts(obj).items()}
        if isinstance(obj, tuple | list):
            return list(map(self.field, obj))
        if isinstance(obj, np.dtype):
            return obj.name
        obj = obj.item() if isinstance(obj, np.generic) else obj
        if callable(obj) and obj in NAMES:
            return NAMES[obj]
        if obj is not None and type(obj) not in (bool, int, float, str):
            raise UnsupportedError(f"the model holds {obj!r}, which cannot be saved")
        return real_field(obj) if type(obj) is float else obj

    def _size(self, size: Size) -> Any:
        if size.serial not in self._found:
            self._found[size.serial] = self._written(size)
        return self._found[size.serial]

    def _written(self, size: Size) -> Any:
        if size.op == "given":
            if size.serial not in self._extents:
                raise ForeignSizeError("the model has a size that cannot be saved")
            return self._entry(*self._extents[size.serial])
        if size.op != "sum":
            item(_OPERATORS, size.op)
            return self._entry(size.op, *map(self.field, size.arguments))
        terms = []
        for monomial, coefficient in size.terms.items():
            factors = [self._size(size.scope.sizes[serial]) for serial in monomial]
            factors += [coefficient] * (coefficient != 1 or not factors)
            terms.append(functools.reduce(functools.partial(self._entry, "mul"), factors))
        return functools.reduce(functools.partial(self._entry, "add"), terms)

    def _entry(self, *entry: Any) -> dict[str, int]:
        if (key := repr(entry)) not in self._found:
            self._found[key] = {"size": len(self.entries)}
            self.entries.append(list(entry))
        return self._found[key]


def evaluated(entries: Sequence[Any], inputs: Mapping[str, Any]) -> list[Any] | None:
    """Each entry's number, which may be free. None if they do not hold for these inputs."""
    found: list[Any] = []
    degrees: list[int] = []
    for name, *operands in entries:
        degree = 1
        if name == "extent":
            value = element(inputs[operands[0]].shape, operands[1])
            if value < natural(operands[2]):
                return None
        else:
            a, b = (number(resolved(each, found)) for each in operands)
            try:
                value = item(_OPERATORS, name)(a, b)
            except ArithmeticError:
                return None
            parts = [degrees[each["size"]] for each in operands if type(each) is dict]
            degree = sum(parts) if name == "mul" else max(parts, default=1)
            degree = degree if name in ("add", "mul") else 1
        if degree > _MAX_DEGREE or not abs(sizes.example(value)) < _LARGEST:
            return None
        found.append(value)
        degrees.append(degree)
    return found


def resolved(field: Any, numbers: Sequence[Any]) -> Any:
    """The field with a number in place of each reference to one."""
    if type(field) is list:
        return [resolved(each, numbers) for each in field]
    if type(field) is not dict:
        return field
    if field.keys() == {"size"}:
        return element(numbers, field["size"])
    return {name: resolved(each, numbers) for name, each in field.items()}
