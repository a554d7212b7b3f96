"""Local simplification. Each rule stands beside its identity; none does arithmetic on floats."""

import operator
from collections.abc import Callable

from ._bounds import bounds, truncating_div
from ._expr import Const, Expr, Op
from ._types import Scalar

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": truncating_div,
    "mod": lambda a, b: a - truncating_div(a, b) * b,
    "and": operator.and_,
    "or": operator.or_,
}


def simplified(node: Op) -> Expr:
    """An equal and simpler expression, given that the operands are simple already."""
    exact = not any(arg.type.scalar.is_float for arg in node.args)
    for rule in (_structure, _logic, _comparison, _arithmetic) if exact else (_structure,):
        if (result := rule(node)) is not None:
            return result
    return node


def _structure(node: Op) -> Expr | None:
    match node:
        case Op("select", (Const(condition), a, b)):
            return a if condition else b
        case Op("select", (_, a, b)) if a == b:
            return a
        case Op("cast" | "bitcast" | "broadcast" | "vector", (a,)) if a.type == node.type:
            return a
        case Op("broadcast", (Const(value),)):
            return Const(value, node.type)
        case Op("cast", (Const(value=int(value)),)) if node.type.scalar.is_integer:
            low, high = node.type.scalar.limits
            return Const(min(max(value, low), high), node.type)
        case Op("bits", (Op("lanes", (word,)) as mask,)) if bounds(word)[1] < 1 << mask.type.lanes:
            return word
        case Op("bits", (Const(value) as mask,)):
            return Const(int(value) * ((1 << mask.type.lanes) - 1), node.type)
    return None


def _logic(node: Op) -> Expr | None:
    if node.type.scalar is not Scalar.BOOL:
        return None
    match node:
        case Op("not", (Const(value),)):
            return Const(not value, node.type)
        case Op("not", (Op("not", (a,)),)):
            return a
        case Op("and" | "or", (a, b)) if a == b:
            return a
        case Op("and" | "or", (Const() as known, other) | (other, Const() as known)):
            return other if bool(known.value) == (node.op == "and") else known
    return None


def _comparison(node: Op) -> Expr | None:
    """Whatever the operands' ranges decide."""
    if node.op not in ("lt", "le", "eq", "ne", "min", "max"):
        return None
    a, b = node.args
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    at_most, at_least = a == b or a_high <= b_low, a == b or a_low >= b_high
    below, above = a_high < b_low, a_low > b_high
    match node.op:
        case "lt" if below or at_least:
            return Const(below, node.type)
        case "le" if at_most or above:
            return Const(at_most, node.type)
        case "eq" | "ne" if below or above or (at_most and at_least):
            return Const((below or above) == (node.op == "ne"), node.type)
        case "min" | "max" if at_most or at_least:
            return a if at_most == (node.op == "min") else b
    return None


def _arithmetic(node: Op) -> Expr | None:
    """Folds constants, and moves them outwards, where they become offsets of addresses."""
    match node:
        case Op("div" | "mod", (_, Const(0))):
            return None
        case Op(op, (Const(a), Const(b))) if op in _FOLDS:
            return Const(_FOLDS[op](int(a), int(b)), node.type)
        case Op("add" | "sub", (x, Const(0))) | Op("mul" | "div", (x, Const(1))):
            return x
        case Op("mul", (_, Const(0))) | Op("mod", (_, Const(1))):
            return Const(0, node.type)
        case Op("sub", (x, y)) if x == y:
            return Const(0, node.type)
        case Op("div" | "mod", (x, y)) if bounds(x)[0] >= 0 and bounds(x)[1] < bounds(y)[0]:
            return x if node.op == "mod" else Const(0, node.type)
        case Op("add", (Const() as c, x)):
            return x + c
        case Op("mul", (Const() as c, x)):
            return x * c
    return _reassociated(node) if node.type.scalar in (Scalar.S32, Scalar.S64) else None


def _reassociated(node: Op) -> Expr | None:
    """These assume indices, which stay far from their type's limits."""
    match node:
        case Op("sub", (x, Const(c))):  # x - c = x + -c
            return x + -c
        case Op("add", (Op("add", (x, Const(c))), Const(d))):  # (x + c) + d = x + (c + d)
            return x + (c + d)
        case Op("add", (Op("add", (x, Const(c))), y) | (x, Op("add", (y, Const(c))))):
            return (x + y) + c
        case Op("sub", (Op("add", (x, Const(c))), y)):  # (x + c) - y = (x - y) + c
            return (x - y) + c
        case Op("mul", (Op("mul", (x, Const(c))), Const(d))):  # (x * c) * d = x * (c * d)
            return x * (c * d)
        case Op("mul", (Op("add", (x, Const(c))), Const(d))):  # (x + c) * d = x * d + c * d
            return x * d + c * d
        case Op("div", (Op("mul", (x, Const(c))), Const(d))) if c % d == 0:  # x * kd / d = x * k
            return x * (c // d)
    return None
