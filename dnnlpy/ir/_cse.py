"""Common subexpressions."""

from ._bounds import is_movable, variable_for
from ._cost import deserves_name
from ._expr import Expr, Var
from ._stmt import Block, For, Let, Stmt, While
from ._walk import (
    Substitution,
    block,
    expressions,
    map_expressions,
    map_operands,
    map_substatements,
)


def merge_common_exprs(stmt: Stmt) -> Stmt:
    """Names what a block computes more than once, and reuses the names that it has.

    Loads, impure calls and whatever reads a mutable variable are left alone. A division that
    might trap gets no new name, because moving it could take it past its guard. A value from
    outside a loop is not reused inside: that costs a register, so `hoist_exprs` decides it.
    """
    return _BlockMerger({}, Substitution()).block(block(stmt))


class _BlockMerger:
    def __init__(self, names: dict[Expr, Expr], aliases: Substitution) -> None:
        self._done = dict(names)  # what each expression seen so far has become
        self._aliases = aliases  # replaces each variable whose let repeated an earlier one
        self._repeated: set[Expr] = set()
        self._body: list[Stmt] = []

    def block(self, stmts: Block) -> Block:
        self._find_repeats(stmts)
        for stmt in stmts.body:
            if isinstance(stmt, Let) and stmt.value.stable and not stmt.var.mutable:
                self._let(stmt)
                continue
            stmt = map_expressions(stmt, self._rewrite)
            names = {} if isinstance(stmt, (For, While)) else self._done
            self._body.append(self._nested(stmt, names))
        return block(*self._body, label=stmts.label)

    def _nested(self, stmt: Stmt, names: dict[Expr, Expr]) -> Stmt:
        if isinstance(stmt, Block):
            return _BlockMerger(names, self._aliases).block(stmt)
        return map_substatements(stmt, lambda inner: self._nested(inner, names))

    def _find_repeats(self, stmts: Block) -> None:
        seen: set[Expr] = set()
        pending = [expr for stmt in stmts.body for expr in expressions(stmt)]
        while pending:
            expr = pending.pop()
            if expr not in seen:
                seen.add(expr)
                pending += expr.operands
            elif expr.operands or deserves_name(expr):
                if deserves_name(expr) and is_movable(expr):
                    self._repeated.add(expr)
                else:  # it gets no name, so its operands are repeated too
                    pending += expr.operands

    def _let(self, let: Let) -> None:
        self._repeated.discard(let.value)  # this let names it, so it needs no other name
        value = self._rewrite(let.value)
        if isinstance(value, Var):
            self._aliases.bind(let.var, value)
            return
        self._body.append(let if value is let.value else Let(let.var, value))
        if deserves_name(value):
            self._done[let.value] = let.var

    def _rewrite(self, expr: Expr) -> Expr:
        new = self._done.get(expr)
        if new is None:
            new = map_operands(expr, self._rewrite) if expr.operands else self._aliases.apply(expr)
            if expr in self._repeated and deserves_name(new):
                self._body.append(Let(var := variable_for("common", new), new))
                new = var
            self._done[expr] = new
        return new
