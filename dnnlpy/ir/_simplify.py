"""Simplification of statements. Expressions simplify themselves as they are rebuilt."""

from dataclasses import replace

from ._bounds import bounds
from ._expr import FALSE, Const, Expr, Var
from ._rules import INDICES, without_constant
from ._stmt import Block, For, If, Let, Stmt, Store, While
from ._walk import (
    Substitution,
    block,
    expressions,
    map_expressions,
    map_substatements,
    substatements,
    variables_of,
)

_NOTHING = Block(())


def simplify(stmt: Stmt) -> Stmt:
    """Removes dead branches and stores, loops that run at most once, and needless lets.

    The ranges of variables shrink to what their values now allow, which decides more conditions.
    """
    return without_unused(_Simplifier().visit(stmt))


def without_unused(stmt: Stmt) -> Stmt:
    """Drops the lets that nothing reads, and the branches and counted loops that are empty."""
    if isinstance(stmt, Block):
        kept: list[Stmt] = []
        used: set[Var] = set()
        for inner in reversed(stmt.body):
            if isinstance(inner, Let) and inner.var not in used and not inner.value.has_effects:
                continue
            kept.append(without_unused(inner) if substatements(inner) else inner)
            used |= variables_of(kept[-1])
        return block(*reversed(kept), label=stmt.label if kept else "")
    stmt = map_substatements(stmt, without_unused)
    is_empty = isinstance(stmt, (If, For)) and not any(map(substatements, substatements(stmt)))
    return _NOTHING if is_empty and not _has_effects(stmt) else stmt


class _Simplifier:
    def __init__(self) -> None:
        self._known = Substitution()

    def visit(self, stmt: Stmt) -> Stmt:
        stmt = map_expressions(stmt, self._known.apply)
        if isinstance(stmt, Let):
            return self._let(stmt)
        if isinstance(stmt, For):
            return self._loop(stmt)
        if isinstance(stmt, If) and isinstance(stmt.condition, Const):
            return self.visit(stmt.then if stmt.condition.value else stmt.otherwise)
        if isinstance(stmt, While) and stmt.condition == FALSE:
            return _NOTHING
        if isinstance(stmt, Store) and stmt.mask == FALSE and not _has_effects(stmt):
            return _NOTHING
        return map_substatements(stmt, self.visit)

    def _let(self, let: Let) -> Stmt:
        var = let.var
        value = let.value
        if var.mutable:
            return let
        if _is_trivial(value):
            self._known.bind(var, value)
            return _NOTHING
        return (
            Let(self._narrowed(var, *bounds(value)), value) if var.type.scalar.is_integer else let
        )

    def _loop(self, loop: For) -> Stmt:
        min_start, max_start = bounds(loop.start)
        min_stop, max_stop = bounds(loop.stop)
        if not _has_effects(loop):
            if min_start >= max_stop or loop.start == loop.stop:
                return _NOTHING
            if max_start < min_stop and max_stop - min_start <= max(bounds(loop.step)[0], 1):
                return self.visit(block(Let(loop.var, loop.start), loop.body))
        loop = replace(loop, var=self._narrowed(loop.var, min_start, max(max_stop - 1, min_start)))
        return map_substatements(loop, self.visit)

    def _narrowed(self, var: Var, low: int, high: int) -> Var:
        old_low, old_high = bounds(var)
        if low <= old_low and high >= old_high:
            return var
        low, high = max(low, old_low), min(high, old_high)
        new = Var(var.name, var.type, low, max(high, low))
        self._known.bind(var, new)
        return new


def _is_trivial(value: Expr) -> bool:
    """A constant or another name, or an index that is an offset from one."""
    if value.type.scalar in INDICES:
        value = without_constant("add", value)[0]
    return isinstance(value, (Const, Var)) and value.stable


def _has_effects(stmt: Stmt) -> bool:
    return any(expr.has_effects for expr in expressions(stmt))
