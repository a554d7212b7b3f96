"""The plain values of a description. A file is untrusted, so each is checked as it is read."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from .._problems.errors import UnsupportedError

_T = TypeVar("_T")
_NOT_FINITE = ("inf", "-inf", "nan")
# What reading a description of the wrong structure may raise, besides a ValueError.
MALFORMED = (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


def typed(kind: type[_T], value: Any) -> _T:
    is_too_large = isinstance(value, int) and not -(2**63) <= value < 2**64
    if type(value) is not kind or is_too_large:
        raise ValueError(f"it has {reprlib.repr(value)} in place of a value of {kind.__name__}")
    return value


def text(value: Any) -> str:
    return typed(str, value)


def integer(value: Any) -> int:
    return typed(int, value)


def natural(value: Any) -> int:
    if integer(value) < 0:
        raise ValueError(f"it has {value} in place of a count")
    return int(value)


def counts(values: Any) -> tuple[int, ...]:
    return tuple(map(natural, typed(list, values)))


def real(value: Any) -> float:
    return float(value) if value in _NOT_FINITE else typed(float, value)


def real_field(value: float) -> float | str:
    """JSON has no infinity and no NaN."""
    return float(value) if math.isfinite(value) else str(float(value))


def element(values: Sequence[_T], place: Any) -> _T:
    if natural(place) >= len(values):
        raise ValueError(f"it refers to entry {place} of a list of {len(values)}")
    return values[natural(place)]


def item(table: Mapping[str, _T], name: Any) -> _T:
    """Names are looked up in fixed tables only. A later release may add to those."""
    if text(name) not in table:
        raise UnsupportedError(f"it uses {reprlib.repr(name)}, and may need a newer dnnlpy")
    return table[name]
