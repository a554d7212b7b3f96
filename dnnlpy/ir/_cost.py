"""What computing an expression costs, and whether a name for it saves anything."""

from ._expr import Call, Expr, Op
from ._rules import INDICES, without_constant
from ._types import Scalar

_SLOW = {"div": 16, "mod": 16, "call": 8}  # every other operation costs 1


def deserves_name(expr: Expr) -> bool:
    """Whether to keep it in a variable. Some expressions give better code when written out.

    A constant offset is folded into an address, a shuffle into the instruction that uses it, and
    a vector mask into scalar arithmetic on bits.
    """
    if not isinstance(expr, Op):
        return isinstance(expr, Call)
    scalar, lanes = expr.type
    if expr.op in ("broadcast", "ramp", "shuffle") or (scalar is Scalar.BOOL and lanes > 1):
        return False
    return not (scalar in INDICES and without_constant("add", expr)[1])


def work(expr: Expr) -> int:
    """Roughly the cycles that its distinct operations take."""
    seen: set[Expr] = set()
    pending = [expr]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.operands
    operations = (node for node in seen if isinstance(node, (Op, Call)))
    return sum(_SLOW.get(node.op if isinstance(node, Op) else "call", 1) for node in operations)
