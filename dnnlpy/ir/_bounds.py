"""The range of values that an integer or boolean expression can take, over all its lanes."""

from ._expr import Const, Expr, Op, Var


def truncating_div(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def bounds(expr: Expr) -> tuple[int, int]:
    lowest, highest = expr.type.scalar.limits
    match expr:
        case Const(value):
            return int(value), int(value)
        case Var(low=low, high=high):
            return lowest if low is None else low, highest if high is None else high
        case Op(op, args) if all(not arg.type.scalar.is_float for arg in args):
            if found := _of_op(op, [bounds(arg) for arg in args], expr.type.lanes):
                low, high = (min(max(end, lowest), highest) for end in found)
                return low, high
    return lowest, highest


def _of_op(op: str, args: list[tuple[int, int]], lanes: int) -> tuple[int, int] | None:
    (a_low, a_high), (b_low, b_high) = args[0], args[-1]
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
