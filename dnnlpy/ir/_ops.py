"""Constructors of expressions. They check types, spread scalars over lanes, and simplify."""

import functools
from collections.abc import Iterable

from ._expr import FALSE, TRUE, Address, Buffer, Call, Const, Expr, Load, Op, Value
from ._rules import simplified
from ._types import INDEX, MASK_WORD, Scalar, Type

_COMPARISONS = ("lt", "le", "eq", "ne")


def index(value: Value) -> Expr:
    """An expression as it is, or a Python integer as a 64-bit constant."""
    return value if isinstance(value, Expr) else Const(value, INDEX)


def unify(*values: Value) -> tuple[Expr, ...]:
    """The values in one type. Numbers adapt, scalars broadcast, and 32-bit indices widen."""
    if len(values) == 2 and isinstance(first := values[0], Expr):  # a fast path for most operators
        second = values[1]
        if type(second) is int:
            return first, Const(second, first.type)
        if isinstance(second, Expr) and second.type == first.type:
            return first, second
    types = [value.type for value in values if isinstance(value, Expr)] or [INDEX]
    scalars = {t.scalar for t in types}
    scalar = Scalar.S64 if scalars == {Scalar.S32, Scalar.S64} else types[0].scalar
    if len(scalars) > 1 and scalars != {Scalar.S32, Scalar.S64}:
        raise TypeError(f"operands differ in type: {', '.join(map(str, types))}")
    if not scalar.is_float and any(isinstance(value, float) for value in values):
        raise TypeError(f"a float cannot be an operand of type {scalar.value}")
    common = Type(scalar, max([t.lanes for t in types]))

    def adapted(value: Value) -> Expr:
        if not isinstance(value, Expr):
            return Const(value, common)
        return value if value.type == common else broadcast(cast(value, scalar), common.lanes)

    return tuple(map(adapted, values))


def apply(op: str, *operands: Value) -> Expr:
    """An operation whose operands all have one type."""
    args = unify(*operands)
    scalar, lanes = args[0].type
    if scalar in (Scalar.F16, Scalar.BF16) or (
        scalar.is_float and op in ("mod", "min", "max", "and", "or", "not")
    ):
        raise TypeError(f"{op} is not defined for {scalar.value}")
    return simplified(Op(op, args, Type(Scalar.BOOL if op in _COMPARISONS else scalar, lanes)))


def fma(a: Value, b: Value, c: Value) -> Expr:
    return apply("fma", a, b, c)


def minimum(a: Value, b: Value) -> Expr:
    return apply("min", a, b)


def maximum(a: Value, b: Value) -> Expr:
    return apply("max", a, b)


def equal(a: Value, b: Value) -> Expr:
    return apply("eq", a, b)


def unequal(a: Value, b: Value) -> Expr:
    return apply("ne", a, b)


def ceil_div(a: Expr, b: Value) -> Expr:
    """Exact for a >= 0; for a < 0 it is some value <= 0."""
    return (a + (b - 1)) // b


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, TRUE)


def dot(a: Iterable[Value], b: Iterable[Value]) -> Expr:
    """The sum of the integer products, such as coordinates times strides."""
    return index(sum(x * y for x, y in zip(a, b, strict=True)))


def select(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    a, b = unify(if_true, if_false)
    if condition.type.lanes > 1:
        a, b = broadcast(a, condition.type.lanes), broadcast(b, condition.type.lanes)
    _require_mask(condition, a.type.lanes)
    return simplified(Op("select", (condition, a, b), a.type))


def cast(value: Expr, scalar: Scalar) -> Expr:
    return simplified(Op("cast", (value,), Type(scalar, value.type.lanes)))


def bitcast(value: Expr, to: Type) -> Expr:
    if to.size != value.type.size:
        raise TypeError(f"{value.type} and {to} differ in size")
    return simplified(Op("bitcast", (value,), to))


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.type.lanes not in (1, lanes):
        raise TypeError(f"{value.type} cannot be spread over {lanes} lanes")
    return simplified(Op("broadcast", (value,), Type(value.type.scalar, lanes)))


def ramp(base: Value, lanes: int, step: Value = 1) -> Expr:
    args = unify(base, step)
    return Op("ramp", args, Type(args[0].type.scalar, lanes)) if lanes > 1 else args[0]


def vector(*parts: Expr) -> Expr:
    if len({part.type.scalar for part in parts}) != 1:
        raise TypeError("the parts of a vector must have one scalar type")
    lanes = sum(part.type.lanes for part in parts)
    return simplified(Op("vector", parts, Type(parts[0].type.scalar, lanes)))


def shuffle(value: Expr, *lanes: int) -> Expr:
    if not all(0 <= lane < value.type.lanes for lane in lanes):
        raise IndexError(f"{value.type} has no lanes {lanes}")
    if lanes == tuple(range(value.type.lanes)):
        return value
    return Op("shuffle", (value, *map(index, lanes)), Type(value.type.scalar, len(lanes)))


def to_bits(mask: Expr) -> Expr:
    _require_mask(mask, mask.type.lanes)
    return simplified(Op("bits", (mask,), MASK_WORD))


def from_bits(word: Expr, lanes: int) -> Expr:
    return Op("lanes", (word,), Type(Scalar.BOOL, lanes))


def load(buffer: Buffer, at: Value, lanes: int = 1, stride: Value = 1, mask: Expr = TRUE) -> Expr:
    mask = checked_mask(mask, lanes)
    loaded = Type(buffer.scalar, lanes)
    if mask == FALSE:
        return Const(0, loaded)
    return Load(buffer, index(at), index(stride if lanes > 1 else 1), mask, loaded)


def address(buffer: Buffer, at: Value) -> Expr:
    return Address(buffer, index(at), INDEX)


def call(name: str, *args: Expr, returns: Type | None = None, pure: bool = True) -> Expr:
    """By default it returns the type of its first argument."""
    return Call(name, args, returns or (args[0].type if args else INDEX), pure)


def checked_mask(mask: Expr, lanes: int) -> Expr:
    """The mask of an access, as a scalar where all its lanes are known to agree."""
    if mask == TRUE:
        return mask
    _require_mask(mask, lanes)
    match mask:
        case Const(value):
            return Const(value, TRUE.type)
        case Op("broadcast", (scalar,)):
            return scalar
    return mask


def _require_mask(mask: Expr, lanes: int) -> None:
    if mask.type.scalar is not Scalar.BOOL or mask.type.lanes not in (1, lanes):
        raise TypeError(f"{mask.type} is no condition for {lanes} lanes")
