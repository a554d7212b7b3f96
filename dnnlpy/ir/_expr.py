"""Expressions: immutable, typed, and equal when their structure is. Variables have identity.

Equal expressions are one object, so that comparing them is quick and a pass visits each once.
Operators and the constructors of `_ops` check their operands and simplify as they build.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from ._types import BOOL, Scalar, Type

Value: TypeAlias = "Expr | int | float"
_E = TypeVar("_E", bound="Expr")
_alive: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class IrNode:
    """An expression or a statement."""

    _print: ClassVar[Callable[[IrNode], str]]  # `_printer.text`, set by the package's `__init__`

    def __str__(self) -> str:
        return IrNode._print(self)


class Expr(IrNode):
    type: Type
    operands: tuple[Expr, ...] = ()
    variables: frozenset[Var] = frozenset()  # every variable that it reads
    has_effects = False  # whether it contains an impure call
    stable = True  # whether it has no effects, and reads neither memory nor a mutable variable

    _apply: ClassVar[Callable[..., Expr]]  # `_ops.apply`, set by the package's `__init__`

    def __add__(self, other: Value) -> Expr:
        return Expr._apply("add", self, other)

    def __radd__(self, other: Value) -> Expr:
        return Expr._apply("add", other, self)

    def __sub__(self, other: Value) -> Expr:
        return Expr._apply("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return Expr._apply("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return Expr._apply("mul", self, other)

    def __rmul__(self, other: Value) -> Expr:
        return Expr._apply("mul", other, self)

    def __truediv__(self, other: Value) -> Expr:
        return Expr._apply("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return Expr._apply("div", other, self)

    __floordiv__ = __truediv__  # for integers; it truncates, as C does
    __rfloordiv__ = __rtruediv__

    def __mod__(self, other: Value) -> Expr:
        return Expr._apply("mod", self, other)

    def __neg__(self) -> Expr:
        return Expr._apply("mul", self, -1)

    def __lt__(self, other: Value) -> Expr:
        return Expr._apply("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return Expr._apply("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return Expr._apply("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return Expr._apply("le", other, self)

    def __and__(self, other: Value) -> Expr:
        return Expr._apply("and", self, other)

    def __or__(self, other: Value) -> Expr:
        return Expr._apply("or", self, other)

    def __invert__(self) -> Expr:
        return Expr._apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no value until its kernel runs")


def _node(cls: type[_E], key: tuple[Any, ...], operands: tuple[Expr, ...], **fields: Any) -> _E:
    """Makes the unique node for `key`. Its variables and effects are those of its operands."""
    node = object.__new__(cls)
    variables = Expr.variables
    has_effects = False
    stable = True
    for operand in operands:
        if not operand.variables <= variables:
            variables = variables | operand.variables if variables else operand.variables
        has_effects |= operand.has_effects
        stable &= operand.stable
    facts = vars(node)
    facts.update(operands=operands, variables=variables, has_effects=has_effects, stable=stable)
    facts.update(fields)
    made: _E = _alive.setdefault(key, node)
    return made


@dataclass(frozen=True, eq=False, init=False)
class Const(Expr):
    """The same number in every lane."""

    value: int | float
    type: Type

    def __new__(cls, value: int | float, type: Type) -> Const:
        value = float(value) if type.scalar.is_float else int(value)
        key = repr(value), type  # as text, -0.0 differs from 0.0 and NaN equals NaN
        found = _alive.get(key)
        return _node(cls, key, (), value=value, type=type) if found is None else found


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """`name` is only a hint. An integer variable may promise to stay in [low, high]."""

    name: str
    type: Type
    low: int | None = None
    high: int | None = None
    mutable: bool = False

    def __post_init__(self) -> None:
        vars(self).update(variables=frozenset([self]), stable=not self.mutable)


@dataclass(frozen=True, eq=False, init=False)
class Op(Expr):
    """A pure operation, lane by lane unless it says otherwise.

    add sub mul     Integers must not overflow. Floats round as IEEE 754 says, and never fuse.
    div mod         Integers truncate towards 0, as in C. The divisor must not be 0.
    fma             a * b + c, rounded once.
    min max         Of integers.
    lt le eq ne     With a NaN, only `ne` holds.
    and or not      Of booleans. `and` and `or` also work on the bits of integers.
    select          (condition, if_true, if_false). With a scalar condition, only the chosen
                    operand is evaluated.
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

    def __new__(cls, op: str, args: tuple[Expr, ...], type: Type) -> Op:
        found = _alive.get(key := (op, args, type))
        return _node(cls, key, args, op=op, args=args, type=type) if found is None else found


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory. A global buffer is a kernel argument; the others have a `size` in elements."""

    name: str
    scalar: Scalar
    space: Literal["global", "local", "private"] = "global"
    size: int = 0


@dataclass(frozen=True, eq=False, init=False)
class Load(Expr):
    """Lane i is `buffer[index + i * stride]`, or 0 with no access where `mask` is false.

    The mask is a vector, or one scalar for all lanes. Where a scalar mask is false, the index is
    not evaluated.
    """

    buffer: Buffer
    index: Expr
    stride: Expr
    mask: Expr
    type: Type

    def __new__(cls, buffer: Buffer, index: Expr, stride: Expr, mask: Expr, type: Type) -> Load:
        return _node(
            cls, (buffer, index, stride, mask, type), (index, stride, mask), stable=False,
            buffer=buffer, index=index, stride=stride, mask=mask, type=type,
        )  # fmt: skip


@dataclass(frozen=True, eq=False, init=False)
class Address(Expr):
    """A pointer to `buffer[index]`. It may only be the argument of a call."""

    buffer: Buffer
    index: Expr
    type: Type

    def __new__(cls, buffer: Buffer, index: Expr, type: Type) -> Address:
        key = buffer, index, type
        return _node(cls, key, (index,), stable=False, buffer=buffer, index=index, type=type)


@dataclass(frozen=True, eq=False, init=False)
class Call(Expr):
    """A built-in or library function. Only a pure one may be moved, merged or dropped."""

    name: str
    args: tuple[Expr, ...]
    type: Type
    pure: bool = True

    def __new__(cls, name: str, args: tuple[Expr, ...], type: Type, pure: bool = True) -> Call:
        effects = {} if pure else {"has_effects": True, "stable": False}
        key = name, args, type, pure
        return _node(cls, key, args, name=name, args=args, type=type, pure=pure, **effects)


TRUE: Expr = Const(1, BOOL)
FALSE: Expr = Const(0, BOOL)
