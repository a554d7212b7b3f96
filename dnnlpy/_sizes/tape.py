"""Writes sizes as a list of instructions, which the extension evaluates for each call."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from .functions import scope_of
from .operators import OPERATORS
from .scope import Scope
from .size import MAX_EXTENT, Number, Size

Reader = Callable[[Any], Any]

_CODES = {op: code for code, op in enumerate(OPERATORS)}


class Tape:
    """The *slots* hold the call's numbers, and then constants and the results of instructions.

    An instruction is (the operator's code, its result's slot, its arguments' slots). A limit is
    (a slot, its lowest value, its highest), and a call is in the class if all limits hold.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.slots: list[float] = [0.0] * len(scope.numbers)
        self.instructions: list[tuple[int, int, int, int]] = []
        self._found: dict[Any, int] = {}

    def slot(self, x: Number) -> int:
        if type(x) is not Size or x.scope is not self.scope:
            return self._constant(float(x))
        pending = [x]  # an arena's offsets are nested too deeply for recursion
        while pending:
            size = pending.pop()
            if size.serial in self._found:
                continue
            if missing := [s for s in size.parts if s.serial not in self._found]:
                pending += [size, *missing]
            else:
                self._found[size.serial] = self._written(size)
        return self._found[x.serial]

    def reader(self, obj: Any) -> Reader:
        """A function from one call's slots to `obj` with plain numbers for its sizes.

        Sizes are searched for here, so that a call does not have to. It pickles if `obj` does.
        """
        kind: Any = type(obj)
        if kind is Size:
            return partial(_number, type(obj.example), self.slot(obj))
        if not _has_sizes(obj):
            return constant_reader(obj)
        if isinstance(obj, tuple | list):
            make, parts = getattr(kind, "_make", kind), list(obj)
        else:
            named = obj if kind is dict else {f.name: getattr(obj, f.name) for f in fields(obj)}
            make, parts = partial(_by_name, kind, tuple(named)), list(named.values())
        readers = {i: self.reader(part) for i, part in enumerate(parts) if _has_sizes(part)}
        fixed = [None if i in readers else part for i, part in enumerate(parts)]
        return partial(_assembled, make, fixed, list(readers.items()))

    def close(self) -> list[tuple[int, float, float]]:
        """Ends the planning, and gives the limits."""
        scope = self.scope
        scope.is_open = False
        given = (size.arguments for size in scope.sizes if size.op == "given")
        limits = [(place, low, MAX_EXTENT) for place, low in given if low > 0]
        return limits + [(self.slot(g), g.example, g.example) for g in scope.guards.values()]

    def _written(self, size: Size) -> int:
        if size.op == "given":
            return int(size.arguments[0])
        if size.op != "sum":
            return self._instruction(size.op, *map(self.slot, size.arguments))
        terms = []
        for monomial, coefficient in size.terms.items():
            factors = [self._found[serial] for serial in monomial]
            if coefficient != 1 or not factors:
                factors.append(self._constant(float(coefficient)))
            terms.append(self._folded("mul", factors))
        return self._folded("add", terms)

    def _folded(self, op: str, slots: list[int]) -> int:
        total = slots[0]
        for slot in slots[1:]:
            total = self._instruction(op, total, slot)
        return total

    def _instruction(self, op: str, a: int, b: int) -> int:
        if (op, a, b) not in self._found:
            self._found[op, a, b] = len(self.slots)
            self.instructions.append((_CODES[op], len(self.slots), a, b))
            self.slots.append(0.0)
        return self._found[op, a, b]

    def _constant(self, value: float) -> int:
        if value.hex() not in self._found:
            self._found[value.hex()] = len(self.slots)
            self.slots.append(value)
        return self._found[value.hex()]


def constant_reader(obj: Any) -> Reader:
    return partial(_constant, obj)


def _number(kind: type, slot: int, values: Any) -> Any:
    return kind(values.real(slot))


def _constant(obj: Any, _: Any) -> Any:
    return obj


def _assembled(make: Any, fixed: list[Any], readers: list[tuple[int, Reader]], values: Any) -> Any:
    parts = fixed.copy()
    for i, read in readers:
        parts[i] = read(values)
    return make(parts)


def _by_name(kind: Any, names: tuple[Any, ...], parts: list[Any]) -> Any:
    named = dict(zip(names, parts, strict=True))
    return named if kind is dict else kind(**named)


def _has_sizes(obj: Any) -> bool:
    if isinstance(obj, dict):
        return _has_sizes([*obj.values()])
    return any(map(_has_sizes, obj)) if isinstance(obj, tuple | list) else bool(scope_of(obj))
