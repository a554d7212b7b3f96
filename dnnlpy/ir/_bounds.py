"""The range of values that an integer or boolean expression can take, over all its lanes."""

from ._expr import Const, Expr, Op, Var


def truncating_div(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def bounds(expr: Expr) -> tuple[int, int]:
    facts = vars(expr)
    if "_bounds" not in facts:
        facts["_bounds"] = _bounds(expr)
    found: tuple[int, int] = facts["_bounds"]
    return found


def is_movable(expr: Expr) -> bool:
    """Whether it may be computed earlier, even on a path that would not have reached it."""
    if not expr.stable:
        return False
    facts = vars(expr)
    if "_movable" not in facts:
        facts["_movable"] = not _may_trap(expr) and all(map(is_movable, expr.operands))
    movable: bool = facts["_movable"]
    return movable


def variable_for(name: str, value: Expr) -> Var:
    """A fresh variable with the type and the range of `value`."""
    known = bounds(value) if value.type.scalar.is_integer else (None, None)
    return Var(name, value.type, *known)


def _may_trap(expr: Expr) -> bool:
    divides = isinstance(expr, Op) and expr.op in ("div", "mod") and expr.type.scalar.is_integer
    return divides and bounds(expr.operands[1])[0] <= 0


def _bounds(expr: Expr) -> tuple[int, int]:
    lowest, highest = expr.type.scalar.limits
    match expr:
        case Op(op, args) if not args[-1].type.scalar.is_float:
            if found := _of_op(op, [bounds(arg) for arg in args], expr.type.lanes):
                return min(max(found[0], lowest), highest), min(max(found[1], lowest), highest)
        case Const(value):
            return int(value), int(value)
        case Var(low=low, high=high):
            return lowest if low is None else low, highest if high is None else high
    return lowest, highest


def _of_op(op: str, args: list[tuple[int, int]], lanes: int) -> tuple[int, int] | None:
    a_low, a_high = args[0]
    b_low, b_high = args[-1]
    match op:
        case "add":
            return a_low + b_low, a_high + b_high
        case "sub":
            return a_low - b_high, a_high - b_low
        case "mul":
            corners = [a * b for a in args[0] for b in args[1]]
            return min(corners), max(corners)
        case "div" if b_low > 0:
            corners = [truncating_div(a, b) for a in args[0] for b in args[1]]
            return min(corners), max(corners)
        case "mod" if a_low >= 0 and b_low > 0:
            return 0, min(a_high, b_high - 1)
        case "min":
            return min(a_low, b_low), min(a_high, b_high)
        case "max":
            return max(a_low, b_low), max(a_high, b_high)
        case "select":
            return min(args[1][0], b_low), max(args[1][1], b_high)
        case "cast" | "broadcast":
            return a_low, a_high
        case "ramp":
            return a_low + min(b_low, 0) * (lanes - 1), a_high + max(b_high, 0) * (lanes - 1)
    return None
