"""`Size`, a number that each call gives anew. Its `Scope` notes what is assumed of it."""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from .operators import LARGEST, OPERATORS
from .polynomial import Polynomial

Number = Any  # an int, a float or a `Size`

MAX_EXTENT = 2**40
# Arrays of up to so many elements may hold sizes. Such constants are shared by their content.
SMALL = 256
UNBOUNDED = 2**200  # finite, so that it can be multiplied by 0

_shows_names: ContextVar[bool] = ContextVar("shows_names", default=False)


def _arithmetic(op: str) -> tuple[Callable[["Size", Any], Any], ...]:
    def forward(self: "Size", other: Any) -> Any:
        return self.scope.apply(op, self, other) if _is_number(other) else NotImplemented

    def reflected(self: "Size", other: Any) -> Any:
        return self.scope.apply(op, other, self) if _is_number(other) else NotImplemented

    return forward, reflected


def _comparison(op: str, is_swapped: bool, is_negated: bool) -> Callable[["Size", Any], Any]:
    def compare(self: "Size", other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        a, b = (other, self) if is_swapped else (self, other)
        if type(other) is not Size and not abs(other) <= LARGEST:  # no size is so large
            return other == other and bool(OPERATORS[op](*map(example_of, (a, b)))) != is_negated
        holds = bool(pinned_value(self.scope.apply(op, a, b)))
        if holds and op == "equal" and type(other) is not Size:
            self.pin()
        return holds != is_negated

    return compare


def _pinning(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Size", *others: Any) -> Any:
        return function(*others, self.pin()) if is_reflected else function(self.pin(), *others)

    return method


class Size:
    """Acts as the number `example`, which it was in the call that is being planned.

    Arithmetic gives new sizes. A comparison gives a `bool`, and leaves a guard that it comes out
    the same. Any other use *pins* the size: it leaves a guard on its very value.
    """

    __slots__ = ("arguments", "example", "high", "low", "op", "scope", "serial", "terms", "typical")

    def __init__(
        self, scope: Any, op: str, arguments: tuple[Number, ...], example: Any, typical: Any,
        low: Any, high: Any,
    ) -> None:  # fmt: skip
        self.scope = scope
        self.op = op
        self.arguments = arguments
        self.example = example
        self.typical = typical
        self.low = max(low, -UNBOUNDED)
        self.high = min(high, UNBOUNDED)
        self.serial = len(scope.sizes)
        self.terms: Polynomial = {(self.serial,): 1}
        scope.sizes.append(self)

    @property
    def parts(self) -> list["Size"]:
        """The sizes that it is computed from."""
        if self.op == "sum":
            return [self.scope.sizes[serial] for monomial in self.terms for serial in monomial]
        return [each for each in self.arguments if type(each) is Size]

    def pin(self) -> Any:
        if self.scope.is_open and self.low != self.high:
            self.scope.guards[self.serial] = self
            self.low = self.high = self.example
        return self.example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x.shape[0], int)` holds in a function that a user has traced."""
        return type(self.example)

    __add__, __radd__ = _arithmetic("add")
    __mul__, __rmul__ = _arithmetic("mul")
    __truediv__, __rtruediv__ = _arithmetic("div")
    __lt__ = _comparison("less", is_swapped=False, is_negated=False)
    __gt__ = _comparison("less", is_swapped=True, is_negated=False)
    __ge__ = _comparison("less", is_swapped=False, is_negated=True)
    __le__ = _comparison("less", is_swapped=True, is_negated=True)
    __eq__ = _comparison("equal", is_swapped=False, is_negated=False)

    def __ne__(self, other: object) -> Any:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else not is_equal

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.scope.apply("max", self, -self)

    def __sub__(self, other: Any) -> Any:
        return self + self.scope.apply("mul", other, -1) if _is_number(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other if _is_number(other) else NotImplemented

    def __floordiv__(self, other: Any) -> Any:
        return _floor_div(self.scope, self, other) if _is_number(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_div(self.scope, other, self) if _is_number(other) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return _mod(self, other) if _is_number(other) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return _mod(other, self) if _is_number(other) else NotImplemented

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and 0 <= exponent <= 2:
            return math.prod([self] * exponent, start=type(self.example)(1))
        return self.pin() ** exponent

    def __floor__(self) -> Any:
        return self.scope.apply("floor", self, 0)

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __trunc__(self) -> Any:
        return math.floor(self) if self >= 0 else math.ceil(self)

    __index__, __int__, __float__ = _pinning(operator.index), _pinning(int), _pinning(float)
    __hash__, __round__, __format__ = _pinning(hash), _pinning(round), _pinning(format)
    __and__ = __rand__ = _pinning(operator.and_)
    __or__ = __ror__ = _pinning(operator.or_)
    __xor__ = __rxor__ = _pinning(operator.xor)
    __lshift__, __rlshift__ = _pinning(operator.lshift), _pinning(operator.lshift, True)
    __rshift__, __rrshift__ = _pinning(operator.rshift), _pinning(operator.rshift, True)
    __invert__, __rpow__ = _pinning(operator.invert), _pinning(pow, True)

    def __getattr__(self, name: str) -> Any:
        """Such as `bit_length`."""
        getattr(self.example, name)
        return getattr(self.pin(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pin(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy then promotes it as it does a Python number."""
        return getattr(ufunc, method)(*map(pinned_value, inputs), **options)

    def __reduce_ex__(self, _: Any) -> Any:
        return type(self.example), (self.pin(),)

    def __repr__(self) -> str:
        return f"size{self.serial}" if _shows_names.get() else repr(self.pin())


def symbolic_text(write: Callable[[], str]) -> str:
    """The text that `write` gives, with a name in place of each size, so that none is pinned."""
    token = _shows_names.set(True)
    try:
        return write()
    finally:
        _shows_names.reset(token)


def _floor_div(scope: Any, a: Number, b: Number) -> Number:
    return (
        pinned_value(a) // pinned_value(b)
        if is_real(a) or is_real(b)
        else scope.apply("floor_div", a, b)
    )


def _mod(a: Number, b: Number) -> Number:
    return pinned_value(a) % pinned_value(b) if is_real(a) or is_real(b) else a - a // b * b


def _is_number(x: Any) -> bool:
    return type(x) in (int, Size) or isinstance(x, (int, float, np.integer, np.floating))


def is_real(x: Number) -> bool:
    return isinstance(x, (float, np.floating))


def example_of(x: Number) -> Any:
    return x.example if type(x) is Size else x


def pinned_value(x: Number) -> Any:
    return x.pin() if type(x) is Size else x
