"""Which expressions of a loop or a group can be computed before it."""

from collections.abc import Iterable

from ._bounds import is_movable
from ._expr import Expr, Var
from ._stmt import For, Let, Stmt
from ._walk import Substitution


class Invariants:
    """The invariants of a region, which is given as all its statements in program order."""

    def __init__(self, region: Iterable[Stmt]) -> None:
        self.lets: dict[Var, Expr] = {}  # the region's invariant variables, as seen from outside
        self._varying: set[Var] = set()
        self._expansion = Substitution()
        for stmt in region:
            if not isinstance(stmt, (Let, For)):
                continue
            value = self.outside(stmt.value) if isinstance(stmt, Let) and stmt.var.stable else None
            if value is None:
                self._varying.add(stmt.var)
            else:
                self.lets[stmt.var] = value
                self._expansion.bind(stmt.var, value)

    def outside(self, expr: Expr) -> Expr | None:
        """`expr` in terms of variables from before the region, if it is safe to compute there."""
        if not (expr.stable and self._varying.isdisjoint(expr.variables) and is_movable(expr)):
            return None
        expanded = self._expansion.apply(expr)
        return expanded if is_movable(expanded) else None
