"""The sizes of one plan: how their expressions are simplified, and what is assumed of them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import polynomial
from .operators import GIVE_REALS, GIVE_WHOLE_NUMBERS, LARGEST, OPERATORS
from .polynomial import Polynomial
from .size import MAX_EXTENT, UNBOUNDED, Number, Size, example_of, is_real, pinned_value

_MAX_TERMS = 64  # a longer product is not multiplied out
# Up to each limit on the largest free size, the size that tiles and algorithms are chosen for:
# that of a text or a photo, and of a recording. Winograd also needs smaller tiles for icons.
_SCALES = ((4096, 352), (MAX_EXTENT, 32768))
_IMAGE_SCALES = ((128, 64), *_SCALES)
_ONE_SCALE = ((MAX_EXTENT, 352),)
_BATCH_SCALES = ((32, 4), (MAX_EXTENT, 256))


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
        # Guards that no expression can state: each a function, its arguments and its result.
        self.assumptions: dict[Any, tuple[Callable[..., Any], tuple[Any, ...], Any]] = {}
        self.sizes: list[Size] = []  # by serial
        self._interned: dict[Any, Number] = {}
        self.extents: dict[int, Any] = {}
        # By a number's place: sizes whose largest lies above one bound, and within another.
        self._scales: dict[int, tuple[list[Size], int, int]] = {}
        self._scaled: set[int] = set()  # the serials whose typical values are guarded
        others = _ONE_SCALE if has_one_scale else _SCALES
        lengths = [place for place, is_batch in free.items() if not is_batch]
        has_image = not has_one_scale and any(place + 1 in lengths for place in lengths)
        self._add_free([place for place in free if place not in lengths], 2, _BATCH_SCALES)
        self._add_free(lengths, 2, _IMAGE_SCALES if has_image else others)
        for place in counts:
            if is_real(numbers[place]):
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

    def guard_scale(self, size: Size) -> None:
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
            if is_real(a) == is_real(b) and (high <= 0 or low >= 0):
                return a if (high <= 0) == (op == "min") else b
            return None
        if op in ("div", "floor_div") and b == 0:
            raise ZeroDivisionError("division by zero")
        if is_real(a) or is_real(b) or op in GIVE_REALS:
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
        example = function(example_of(a), example_of(b))
        if not abs(example) <= LARGEST or (type(a) is not Size and type(b) is not Size):
            return function(pinned_value(a), pinned_value(b))
        divides = op in ("div", "floor_div")
        typical = function(_typical(a), (_typical(b) or 1) if divides else _typical(b))
        if op in ("less", "equal"):
            low, high = 0, 1
        elif divides and _bounds(b)[0] <= 0 <= _bounds(b)[1]:
            low, high = -UNBOUNDED, UNBOUNDED
        else:
            corners = [function(x, y) for x in _bounds(a) for y in _bounds(b)]
            low, high = min(corners), max(corners)
        if op not in GIVE_WHOLE_NUMBERS and (is_real(a) or is_real(b)):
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
        if is_real(a) or is_real(b):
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


def _key(x: Number) -> Any:
    return (x.serial,) if type(x) is Size else x if type(x) is int else x.hex()


def _terms(x: Number) -> Polynomial:
    return x.terms if type(x) is Size else {(): x} if x else {}


def _bounds(x: Number) -> tuple[Any, Any]:
    return (x.low, x.high) if type(x) is Size else (x, x)


def _typical(x: Number) -> Any:
    return x.typical if type(x) is Size else x
