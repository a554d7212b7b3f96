"""Questions that passes ask about how a value is computed."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from .. import _sizes as sizes
from .._problems.elementwise import Elementwise
from .._problems.epilogue import Step
from .._problems.reduce import Reduce
from .._problems.types import FLOATS
from .evaluate import data_of
from .graph import Node, Value
from .ops import unexpanded
from .tables import FromSizes


def only_step(value: Value) -> Step | None:
    """The step that computes the value, if it is a single elementwise step on floats."""
    operation = value.operation
    if isinstance(operation, Elementwise) and len(operation.post_ops) == 1:
        return operation.post_ops[0] if value["src"].dtype in FLOATS else None
    return None


def arguments(value: Value, op: str) -> tuple[Value, ...]:
    """The source and operands of the step `op`, or () unless that step alone computes the value.

    A step that also converts a type does not count. The arguments come without their broadcasts,
    so they may have a smaller shape than the value.
    """
    step = only_step(value)
    if step is None or step.op != op or value.dtype != value["src"].dtype:
        return ()
    found = tuple(unexpanded(value[name]) for name in ("src", *step.operands))
    numbers = found[:2] if op == "select" else found  # the third argument is the condition
    return found if all(v.is_constant or v.dtype == value.dtype for v in numbers) else ()


def either_way(value: Value, op: str) -> Iterator[tuple[Value, Value]]:
    """The two arguments of an addition or a multiplication, in both orders."""
    if found := arguments(value, op):
        yield found[0], found[1]
        yield found[1], found[0]


def number(value: Value) -> float | None:
    """The number that a constant of one element holds, or None for any other value."""
    value = unexpanded(value)
    return float(data_of(value).item()) if value.is_constant and value.size == 1 else None


def holds_for(value: Value, test: Callable[..., bool], *arguments: Any) -> bool:
    """Whether the value is a constant or a table, and `test(its elements, *arguments)` holds."""
    if value.table:
        return sizes.decided(_tested, value.table, test, *arguments)
    return value.is_constant and test(data_of(value), *sizes.pinned(arguments))


def _tested(table: FromSizes, test: Callable[..., bool], *arguments: Any) -> bool:
    return test(table.array(), *arguments)


def is_about(found: float | None, wanted: float, like: Value) -> bool:
    """Whether `found` is within a few roundings of `wanted`, in the float type of `like`."""
    tolerance = 2**-50 if like.dtype.itemsize == 8 else 2**-22
    return found is not None and math.isclose(found, wanted, rel_tol=tolerance)


def scaled(value: Value) -> tuple[Value, float]:
    """`x` and `c` such that the value is `x * c`. Very large and very small factors stay in `x`."""
    factor = 1.0
    while True:
        choices = [(x, number(c), 1) for x, c in either_way(value, "mul")]
        if quotient := arguments(value, "div"):
            choices.append((quotient[0], number(quotient[1]), -1))
        for x, c, power in choices:
            if c and x.shape == value.shape and all(2**-30 < abs(n) < 2**30 for n in (c, factor)):
                value = x
                factor *= c**power
                break
        else:
            return value, factor


def shifted(value: Value) -> tuple[Value, float] | None:
    """`x` and the number `c` such that the value is `x + c`."""
    for x, addend in either_way(value, "add"):
        if (c := number(addend)) is not None and x.shape == value.shape:
            return x, c
    return None


def power_of(value: Value, exponent: int) -> Value | None:
    """`x` such that the value is `x ** exponent`, however that is written. It is 2 or 3."""
    if (found := arguments(value, "power")) and number(found[1]) == exponent:
        return found[0]
    if exponent == 2 and (found := arguments(value, "square")):
        return found[0]
    for rest, x in either_way(value, "mul"):
        if (rest if exponent == 2 else power_of(rest, 2)) is x:
            return x
    return None


def reduced_axes(value: Value, kind: str) -> tuple[int, ...]:
    """The axes of a reduction of that kind with `keepdims`, or () for any other value."""
    fits = is_bare(value, Reduce) and value.operation.kind == kind and value.operation.keepdims
    return value.operation.axes if fits else ()


def steps_of(node: Node) -> tuple[Step, ...]:
    """All the elementwise steps of a node, before and after its own operation."""
    return (*getattr(node.operation, "pre_ops", ()), *getattr(node.operation, "post_ops", ()))


def is_bare(value: Value, kind: type) -> bool:
    """Whether it is the result of that kind of operation, with no post-op and no conversion."""
    operation = value.operation
    if not isinstance(operation, kind) or value.dtype != value["src"].dtype:
        return False
    return not (getattr(operation, "post_ops", ()) or getattr(operation, "pre_ops", ()))
