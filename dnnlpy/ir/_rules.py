"""Local simplification. Each rule stands beside its identity; none does arithmetic on floats."""

import operator
from collections.abc import Callable

from ._bounds import bounds, truncating_div
from ._expr import Const, Expr, Op
from ._types import Scalar

INDICES = (Scalar.S32, Scalar.S64)  # indices do not overflow, so their sums may be regrouped

_BYTES = (Scalar.S8, Scalar.U8)  # every float type holds them all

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
    rule = _RULES.get(node.op)
    if rule is None or (rule not in (_conversion, _select) and node.args[0].type.scalar.is_float):
        return node
    if node.has_effects and rule is not _conversion:  # the others may drop or reorder operands
        return node
    result = rule(node)
    return node if result is None else result


def _conversion(node: Op) -> Expr | None:
    first = node.args[0]
    if first.type == node.type:
        return first
    if isinstance(first, Const):
        if node.op == "broadcast":
            return Const(first.value, node.type)
        if node.op == "cast" and node.type.scalar.is_integer and isinstance(first.value, int):
            low, high = node.type.scalar.limits
            return Const(min(max(first.value, low), high), node.type)
    if node.op == "cast" and isinstance(first, Op) and first.op == "cast":
        (inner,) = first.args  # byte(float(b)) = b
        if inner.type == node.type and inner.type.scalar in _BYTES and first.type.scalar.is_float:
            return inner
    return None


def _select(node: Op) -> Expr | None:
    condition, a, b = node.args
    if isinstance(condition, Const):
        return a if condition.value else b
    return a if a == b else None


def _bits(node: Op) -> Expr | None:
    (mask,) = node.args
    match mask:
        case Op("lanes", (word,)) if bounds(word)[1] < 1 << mask.type.lanes:
            return word
        case Const(value):
            return Const(int(value) * ((1 << mask.type.lanes) - 1), node.type)
    return None


def _logic(node: Op) -> Expr | None:
    if node.type.scalar is not Scalar.BOOL:
        return None if node.op == "not" else _arithmetic(node)
    match node.args:
        case (Const(value),):
            return Const(not value, node.type)
        case (Op("not", (a,)),):
            return a
        case a, b if a == b:
            return a
        case (Const() as known, other) | (other, Const() as known):
            return other if bool(known.value) == (node.op == "and") else known
    return None


def _comparison(node: Op) -> Expr | None:
    """Folds a comparison, minimum or maximum that the operands' ranges decide."""
    a, b = node.args
    a_low, a_high = bounds(a)
    b_low, b_high = bounds(b)
    at_most = a == b or a_high <= b_low
    at_least = a == b or a_low >= b_high
    below = a_high < b_low
    above = a_low > b_high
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
    op = node.op
    x, y = node.args
    c = int(y.value) if isinstance(y, Const) else None
    match op, c:
        case "div" | "mod", 0:
            return None
        case _ if c is not None and isinstance(x, Const):
            return Const(_FOLDS[op](int(x.value), c), node.type)
        case ("add" | "sub", 0) | ("mul" | "div", 1):
            return x
        case ("mul", 0) | ("mod", 1):
            return Const(0, node.type)
        case "sub", _ if x == y:
            return Const(0, node.type)
        case "div" | "mod", _ if bounds(x)[0] >= 0 and bounds(x)[1] < bounds(y)[0]:
            return x if op == "mod" else Const(0, node.type)
        case "add" | "mul", _ if isinstance(x, Const):
            return _binary(op, y, x)
    return _regrouped(op, x, y, c) if node.type.scalar in INDICES else None


def _regrouped(op: str, x: Expr, y: Expr, c: int | None) -> Expr | None:
    a, d = without_constant("add", x)
    if op in ("add", "sub"):
        b, e = without_constant("add", y)
        if c is not None:  # (a + d) ± c = a + (d ± c)
            return _binary("add", a, _FOLDS[op](d, c)) if d or op == "sub" else None
        # (a + d) ± (b + e) = (a ± b) + (d ± e)
        return _binary("add", _binary(op, a, b), _FOLDS[op](d, e)) if d or e else None
    if c is None:
        return None
    if op == "mul" and d:  # (a + d) * c = a * c + d * c
        return _binary("add", _binary("mul", a, c), d * c)
    a, k = without_constant("mul", x)
    if op == "mul" and k:  # (a * k) * c = a * (k * c)
        return _binary("mul", a, k * c)
    if op == "div" and k and k % c == 0:  # (a * k) / c = a * (k / c), where c divides k
        return _binary("mul", a, k // c)
    return None


def without_constant(op: str, expr: Expr) -> tuple[Expr, int]:
    """Splits `x op c`, with a constant `c`, into `x` and `c`. Any other gives itself and 0."""
    if isinstance(expr, Op) and expr.op == op and isinstance(last := expr.args[1], Const):
        return expr.args[0], int(last.value)
    return expr, 0


def _binary(op: str, x: Expr, y: Expr | int) -> Expr:
    return simplified(Op(op, (x, y if isinstance(y, Expr) else Const(y, x.type)), x.type))


_RULES: dict[str, Callable[[Op], Expr | None]] = {
    **dict.fromkeys(("cast", "bitcast", "broadcast", "vector"), _conversion),
    **dict.fromkeys(("and", "or", "not"), _logic),
    **dict.fromkeys(("lt", "le", "eq", "ne", "min", "max"), _comparison),
    **dict.fromkeys(("add", "sub", "mul", "div", "mod"), _arithmetic),
    "select": _select,
    "bits": _bits,
}
