"""What planning code uses in place of `min`, `max`, `if` and `==`, which would leave guards."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

from .operators import OPERATORS
from .scope import Scope
from .size import Number, Size, symbolic_text

_T = TypeVar("_T")

# Each call with new sizes substitutes them in its tables, so these are passed over quickly.
_PLAIN = frozenset([int, float, bool, str, type(None), types.FunctionType])


def is_free(*numbers: Number) -> bool:
    """Whether any of them may differ from call to call."""
    return Size in map(type, numbers)


def scope_of(obj: Any) -> Scope | None:
    """The scope of the first free size in `obj`, which may be a tuple or a dataclass."""
    if isinstance(obj, tuple):
        return next(filter(None, (scope_of(x) for x in obj if type(x) not in _PLAIN)), None)
    if hasattr(type(obj), "__dataclass_fields__"):
        return scope_of(tuple(vars(obj).values()))
    return obj.scope if type(obj) is Size else None


def _apply(op: str, a: Number, b: Number) -> Any:
    if type(a) is Size:
        return a.scope.apply(op, a, b)
    return b.scope.apply(op, a, b) if type(b) is Size else OPERATORS[op](a, b)


def minimum(a: _T, *others: _T) -> _T:
    found: _T = functools.reduce(functools.partial(_apply, "min"), others, a)
    return found


def maximum(a: _T, *others: _T) -> _T:
    found: _T = functools.reduce(functools.partial(_apply, "max"), others, a)
    return found


def less(a: float, b: float) -> int:
    """1 if `a < b` in the call, and otherwise 0."""
    found: int = _apply("less", a, b)
    return found


def equal(a: float, b: float) -> int:
    """1 if `a == b` in the call, and otherwise 0."""
    found: int = _apply("equal", a, b)
    return found


def choose(condition: int, if_one: int, if_zero: int) -> int:
    """`if_one if condition else if_zero` with no guard, for a condition from `less` or `equal`."""
    return if_zero + condition * (if_one - if_zero)


def floor_log2(n: int) -> tuple[int, int]:
    """The exponent and the value of the largest power of two up to `n`, which is 1 to 2**32 - 1."""
    exponent, power = 0, 1
    for step in (16, 8, 4, 2, 1):
        fits = 1 - less(n, power * 2**step)
        exponent += fits * step
        power = maximum(power, fits * power * 2**step)
    return exponent, power


def to_float32(x: float) -> float:
    found: float = _apply("float32", x, 0)
    return found


def surely(condition: int) -> bool:
    """Whether a condition from `less` or `equal` holds in every call."""
    return not is_free(condition) and bool(condition)


def are_same(a: Any, b: Any) -> bool:
    """Whether two numbers, or two tuples of them, are equal in every call, and not by chance."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(are_same, a, b))
    return surely(equal(a, b))


def substituted(obj: _T, replace: Callable[[Size], Number]) -> _T:
    """`obj` with each size replaced, also inside tuples, lists, dicts and dataclasses."""
    kind: Any = type(obj)
    given: Any = obj
    made: Any = obj
    if kind is Size:
        made = replace(given)
    elif kind is dict:
        made = dict(zip(given, substituted([*given.values()], replace), strict=True))
    elif isinstance(obj, (tuple, list)):
        parts = [each if type(each) in _PLAIN else substituted(each, replace) for each in given]
        made = kind._make(parts) if kind is not tuple and hasattr(kind, "_make") else kind(parts)
    elif (names := _field_names(kind)) and scope_of(obj):
        made = kind(**substituted({name: getattr(obj, name) for name in names}, replace))
    found: _T = made
    return found


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return tuple(field.name for field in fields)


def pinned(obj: _T) -> _T:
    """`obj` with plain numbers for its sizes. The plan then serves only those very values."""
    return substituted(obj, Size.pin)


def example(obj: _T) -> _T:
    """`obj` with the sizes of the call that is being planned.

    This leaves no guard, so nothing that runs may depend on it.
    """
    return substituted(obj, lambda size: size.example)


def typical(obj: _T) -> _T:
    """`obj` with the class's typical sizes. Use it for choices that are right at every size.

    They do not depend on which call came first, so neither do a result's bits.
    """
    return substituted(obj, _typical) if type(obj) not in (int, float) else obj


def decided(function: Callable[..., _T], *arguments: Any) -> _T:
    """`function(*arguments)` on plain numbers, with a guard that its result stays the same.

    The host runs it again for each new set of sizes, so it must be quick.
    """
    result = function(*example(arguments))
    if (scope := scope_of(arguments)) and scope.is_open:
        key = (function, symbolic_text(lambda: repr(arguments)))
        scope.assumptions[key] = function, arguments, result
    return result


def _typical(size: Size) -> Number:
    if size.low == size.high:
        return size.example
    size.scope.guard_scale(size)
    # A network may shrink a typical input to nothing, although it takes no such input.
    return max(size.typical, 1) if size.example >= 1 else size.typical
