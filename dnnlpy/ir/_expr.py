"""Expressions: immutable, typed, and equal when their structure is. Variables have identity.

Operators and the constructors of `_ops` check their operands and simplify as they build.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ._types import BOOL, Scalar, Type

Value: TypeAlias = "Expr | int | float"


class Expr:
    type: Type

    def _with(self, op: str, *operands: Value) -> Expr:
        from ._ops import apply  # the rules are written with these very operators

        return apply(op, *operands)

    def __add__(self, other: Value) -> Expr:
        return self._with("add", self, other)

    def __radd__(self, other: Value) -> Expr:
        return self._with("add", other, self)

    def __sub__(self, other: Value) -> Expr:
        return self._with("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return self._with("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return self._with("mul", self, other)

    def __rmul__(self, other: Value) -> Expr:
        return self._with("mul", other, self)

    def __truediv__(self, other: Value) -> Expr:
        return self._with("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return self._with("div", other, self)

    __floordiv__ = __truediv__  # truncates, as C does; it reads better on integers

    def __mod__(self, other: Value) -> Expr:
        return self._with("mod", self, other)

    def __neg__(self) -> Expr:
        return self._with("mul", self, -1)

    def __lt__(self, other: Value) -> Expr:
        return self._with("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return self._with("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return self._with("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return self._with("le", other, self)

    def __and__(self, other: Value) -> Expr:
        return self._with("and", self, other)

    def __or__(self, other: Value) -> Expr:
        return self._with("or", self, other)

    def __invert__(self) -> Expr:
        return self._with("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no value until its kernel runs")


@dataclass(frozen=True)
class Const(Expr):
    """The same number in every lane."""

    value: int | float = field(compare=False)
    type: Type
    _text: str = field(init=False, repr=False)  # tells -0.0 from 0.0, and equates NaNs

    def __post_init__(self) -> None:
        value = float(self.value) if self.type.scalar.is_float else int(self.value)
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "_text", repr(value))


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """`name` is only a hint. An integer variable may promise to stay in [low, high]."""

    name: str
    type: Type
    low: int | None = None
    high: int | None = None
    mutable: bool = False


@dataclass(frozen=True)
class Op(Expr):
    """A pure operation, lane by lane unless it says otherwise.

    add sub mul     Integers must not overflow. Floats round as IEEE 754 says, and never fuse.
    div mod         Integers truncate towards 0, as in C. The divisor must not be 0.
    fma             a * b + c, rounded once.
    min max         Of integers.
    lt le eq ne     With a NaN, only `ne` holds.
    and or not      Of booleans. `and` and `or` also work on the bits of integers.
    select          (condition, if_true, if_false). The condition may be a scalar.
    cast            Floats round to nearest even. To an integer it saturates, and NaN gives 0.
    bitcast         The same bytes as another type.
    broadcast       A scalar in every lane.
    ramp            (base, step): base + lane * step.
    vector          The lanes of its operands, one after another.
    shuffle         (vector, constant lane, ...): those lanes.
    bits            A boolean vector as a 16-bit word, lane 0 lowest.
    lanes           The inverse of `bits`.
    """

    op: str
    args: tuple[Expr, ...]
    type: Type


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory. A global buffer is a kernel argument; the others have a `size` in elements."""

    name: str
    scalar: Scalar
    space: Literal["global", "local", "private"] = "global"
    size: int = 0


@dataclass(frozen=True)
class Load(Expr):
    """Lane i is `buffer[index + i * stride]`, or 0 with no access where `mask` is false.

    The mask is a scalar, or has a lane for each.
    """

    buffer: Buffer
    index: Expr
    stride: Expr
    mask: Expr
    type: Type


@dataclass(frozen=True)
class Address(Expr):
    """A pointer to `buffer[index]`. It may only be the argument of a call."""

    buffer: Buffer
    index: Expr
    type: Type


@dataclass(frozen=True)
class Call(Expr):
    """A built-in or library function. Only a pure one may be moved, merged or dropped."""

    name: str
    args: tuple[Expr, ...]
    type: Type
    pure: bool = True


TRUE = Const(1, BOOL)
FALSE = Const(0, BOOL)
