"""`Size`, a number that each call gives anew, and the `Scope` that notes what is assumed of it."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from . import polynomial
from .operators import GIVE_REALS, GIVE_WHOLE_NUMBERS, LARGEST, OPERATORS
from .polynomial import Polynomial

Number = Any  # an int, a float or a `Size`

MAX_EXTENT = 2**40
_UNBOUNDED = 2**200  # finite, so that it can be multiplied by 0
_MAX_TERMS = 64  # a longer product is not multiplied out
# Up to each limit on the largest free size, the size that tiles and algorithms are chosen for:
# that of a sentence or an icon, of a photo, and of a recording.
_SCALES = ((128, 64), (4096, 352), (MAX_EXTENT, 32768))
_ONE_SCALE = ((MAX_EXTENT, 352),)
_BATCH_SCALES = ((32, 4), (MAX_EXTENT, 256))

_shows_names: ContextVar[bool] = ContextVar("shows_names", default=False)


class Scope:
    """The sizes of one plan, as expressions in the `numbers` that describe a call's arrays.

    A *guard* is an expression with the value that it had while planning. The plan serves every
    call in which all guards have those values.
    """

    def __init__(
        self,
        numbers: Sequence[Any],
        free: Mapping[int, bool],
        counts: Sequence[int] = (),
        has_one_scale: bool = False,
    ) -> None:
        """`free` has the place of each free extent among the numbers, and whether it is a batch.

        `counts` has the places of other free numbers, which may be 0, negative or not whole. With
        `has_one_scale`, typical sizes but the batch's are the same for every call.
        """
        self.numbers = numbers
        self.is_open = True  # once the plan is made, its sizes act as their examples
        self.guards: dict[int, Size] = {}  # by serial
        # Guards that no expression can state: each a test for the host, and its arguments.
        self.assumptions: dict[Any, tuple[Callable[..., bool], tuple[Any, ...]]] = {}
        self.sizes: list[Size] = []  # by serial
        self._interned: dict[Any, Number] = {}
        self.extents: dict[int, Any] = {}
        # By a number's place: sizes whose largest lies above one bound, and within another.
        self._scales: dict[int, tuple[list[Size], int, int]] = {}
        self._scaled: set[int] = set()  # the serials whose typical values are guarded
        others = _ONE_SCALE if has_one_scale else _SCALES
        for kind, scales in ((True, _BATCH_SCALES), (False, others)):
            self._add_free([place for place in free if free[place] == kind], 2, scales)
        for place in counts:
            if _is_real(numbers[place]):
                self.extents[place] = self.given(place, -MAX_EXTENT, 1.0)
            else:
                self._add_free([place], -MAX_EXTENT, others)

    def _add_free(self, places: list[int], low: int, scales: Sequence[tuple[int, int]]) -> None:
        largest = max((self.numbers[place] for place in places), default=0)
        limit, typical = next(each for each in scales if largest <= each[0])
        below = max((each for each, _ in scales if each < limit), default=-LARGEST)
        members = [self.given(place, low, typical) for place in places]
        self.extents.update(zip(places, members, strict=True))
        self._scales |= dict.fromkeys(places, (members, below, limit))

    def given(self, place: int, low: int, typical: float) -> Any:
        """The call's number at that place, which must be at least `low`."""
        return Size(self, "given", (place, low), self.numbers[place], typical, low, MAX_EXTENT)

    def expect(self, place: int, value: Number) -> None:
        """The plan is only for calls whose number at that place equals `value`."""
        number = self.numbers[place]
        given = Size(self, "given", (place, -LARGEST), number, number, -LARGEST, LARGEST)
        if given != value:
            raise AssertionError(f"number {place} of the call is {number}, and not {value}")

    def guard_scale(self, size: "Size") -> None:
        """Typical values follow from the scale, so a choice that they led to holds within it."""
        pending = [size]
        while pending and self.is_open:
            part = pending.pop()
            if part.serial in self._scaled:
                continue
            self._scaled.add(part.serial)
            pending += part.parts
            if part.op == "given" and part.arguments[0] in self._scales:
                members, below, limit = self._scales[part.arguments[0]]
                largest = functools.reduce(functools.partial(self.apply, "max"), members)
                if not below < largest <= limit:
                    raise AssertionError("the call that is being planned is outside its own scale")

    def is_pinned(self, place: int) -> bool:
        """Whether the plan has come to need one value of that free extent."""
        return bool(self.extents[place].low == self.extents[place].high)

    def apply(self, op: str, a: Number, b: Number) -> Number:
        """One of `OPERATORS`. Equal expressions are one object, as far as can be seen."""
        a = a if type(a) is int else self._own(a)
        b = b if type(b) is int else self._own(b)
        if type(a) is not Size and type(b) is not Size:
            return OPERATORS[op](a, b)
        key = (op, _key(a), _key(b))
        found = self._interned.get(key)
        if found is None:
            found = self._simplified(op, a, b)
            found = self._interned[key] = self._atom(op, a, b) if found is None else found
        return found

    def _own(self, x: Number) -> Number:
        if type(x) is not Size:
            return x if type(x) in (int, float) else np.asarray(x).item() + 0
        is_free = x.scope is self and self.is_open and x.low != x.high
        return x if is_free else x.pin()

    def _simplified(self, op: str, a: Number, b: Number) -> Number | None:
        if op in ("min", "max", "less", "equal"):
            low, high = self._bounds_of_difference(a, b)
            if op == "equal":
                return 1 if low == high == 0 else 0 if low > 0 or high < 0 else None
            if op == "less":
                return 1 if high < 0 else 0 if low >= 0 else None
            if _is_real(a) == _is_real(b) and (high <= 0 or low >= 0):
                return a if (high <= 0) == (op == "min") else b
            return None
        if op in ("div", "floor_div") and b == 0:
            raise ZeroDivisionError("division by zero")
        if _is_real(a) or _is_real(b) or op in GIVE_REALS:
            return None
        x, y = _terms(a), _terms(b)
        if op == "add":
            return self._sum(polynomial.add(x, y))
        if op == "mul":
            return self._sum(polynomial.multiply(x, y)) if len(x) * len(y) <= _MAX_TERMS else None
        if op == "floor":
            return a
        if (quotient := polynomial.exact_quotient(x, y)) is not None:
            return self._sum(quotient)
        return self._divided(x, b) if type(b) is int and b > 0 else None

    def _divided(self, terms: Polynomial, divisor: int) -> Number:
        """Halving a size five times, as a network does, is one division."""
        quotient, remainder = polynomial.split(terms, divisor)
        offset = remainder.get((), 0)
        rest = self._sum(remainder) - offset
        inner = rest.arguments[1] if type(rest) is Size and rest.op == "floor_div" else None
        if type(inner) is int and inner > 0:
            whole = rest.arguments[0] + offset * inner
            return self._sum(quotient) + whole // (inner * divisor)
        return self._sum(quotient) + self._atom("floor_div", rest + offset, divisor)

    def _atom(self, op: str, a: Number, b: Number) -> Number:
        key = ("atom", op, _key(a), _key(b))
        if key in self._interned:
            return self._interned[key]
        function = OPERATORS[op]
        example = function(_example(a), _example(b))
        if not abs(example) <= LARGEST or (type(a) is not Size and type(b) is not Size):
            return function(_pin(a), _pin(b))
        divides = op in ("div", "floor_div")
        typical = function(_typical(a), (_typical(b) or 1) if divides else _typical(b))
        if op in ("less", "equal"):
            low, high = 0, 1
        elif divides and _bounds(b)[0] <= 0 <= _bounds(b)[1]:
            low, high = -_UNBOUNDED, _UNBOUNDED
        else:
            corners = [function(x, y) for x in _bounds(a) for y in _bounds(b)]
            low, high = min(corners), max(corners)
        if op not in GIVE_WHOLE_NUMBERS and (_is_real(a) or _is_real(b)):
            example = float(example)
        made = example if low == high else Size(self, op, (a, b), example, typical, low, high)
        self._interned[key] = made
        return made

    def _sum(self, terms: Polynomial) -> Number:
        if terms.keys() <= {()}:
            return terms.get((), 0)
        if len(terms) == 1 and len(monomial := next(iter(terms))) == 1 and terms[monomial] == 1:
            return self.sizes[monomial[0]]
        key = frozenset(terms.items())
        if key in self._interned:
            return self._interned[key]
        factors = [(c, [self.sizes[i] for i in monomial]) for monomial, c in terms.items()]
        example = sum(math.prod([x.example for x in each], start=c) for c, each in factors)
        if abs(example) > LARGEST:
            return sum(math.prod([x.pin() for x in each], start=c) for c, each in factors)
        typical = sum(math.prod([x.typical for x in each], start=c) for c, each in factors)
        made = Size(self, "sum", (), example, typical, *self._bounds_of(terms))
        made.terms = terms
        self._interned[key] = made
        return made

    def _bounds_of_difference(self, a: Number, b: Number) -> tuple[Any, Any]:
        low, high = _bounds(a)[0] - _bounds(b)[1], _bounds(a)[1] - _bounds(b)[0]
        if _is_real(a) or _is_real(b):
            return low, high
        least, most = self._bounds_of(polynomial.add(_terms(a), _terms(b), -1))
        return max(low, least), min(high, most)

    def _bounds_of(self, terms: Polynomial) -> tuple[int, int]:
        low = high = 0
        for monomial, coefficient in terms.items():
            least = most = coefficient
            for factor in map(self.sizes.__getitem__, monomial):
                corners = [a * b for a in (least, most) for b in (factor.low, factor.high)]
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        return low, high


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
            return other == other and bool(OPERATORS[op](*map(_example, (a, b)))) != is_negated
        holds = bool(_pin(self.scope.apply(op, a, b)))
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
        self, scope: Scope, op: str, arguments: tuple[Number, ...], example: Any, typical: Any,
        low: Any, high: Any,
    ) -> None:  # fmt: skip
        self.scope = scope
        self.op = op
        self.arguments = arguments
        self.example = example
        self.typical = typical
        self.low = max(low, -_UNBOUNDED)
        self.high = min(high, _UNBOUNDED)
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
        return getattr(ufunc, method)(*map(_pin, inputs), **options)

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


def _floor_div(scope: Scope, a: Number, b: Number) -> Number:
    return _pin(a) // _pin(b) if _is_real(a) or _is_real(b) else scope.apply("floor_div", a, b)


def _mod(a: Number, b: Number) -> Number:
    return _pin(a) % _pin(b) if _is_real(a) or _is_real(b) else a - a // b * b


def _is_number(x: Any) -> bool:
    return type(x) in (int, Size) or isinstance(x, (int, float, np.integer, np.floating))


def _is_real(x: Number) -> bool:
    return isinstance(x, (float, np.floating))


def _key(x: Number) -> Any:
    return (x.serial,) if type(x) is Size else x if type(x) is int else x.hex()


def _terms(x: Number) -> Polynomial:
    return x.terms if type(x) is Size else {(): x} if x else {}


def _bounds(x: Number) -> tuple[Any, Any]:
    return (x.low, x.high) if type(x) is Size else (x, x)


def _example(x: Number) -> Any:
    return x.example if type(x) is Size else x


def _typical(x: Number) -> Any:
    return x.typical if type(x) is Size else x


def _pin(x: Number) -> Any:
    return x.pin() if type(x) is Size else x
