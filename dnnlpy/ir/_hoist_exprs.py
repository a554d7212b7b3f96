"""Loop-invariant code motion, within a budget of registers."""

from collections.abc import Iterator
from dataclasses import replace

from ._bounds import variable_for
from ._cost import deserves_name, work
from ._expr import Const, Expr, Op, Var
from ._invariants import Invariants
from ._rules import INDICES
from ._simplify import without_unused
from ._stmt import Block, For, Let, Stmt, While
from ._types import Type
from ._walk import (
    block,
    expressions,
    map_expressions,
    map_operands,
    map_substatements,
    statements,
    variables_of,
)

Term = tuple[Expr, bool]  # a term of a sum, and whether it is subtracted


def hoist_exprs(
    stmt: Stmt, reserved_regs: int, registers: int = 128, register_bytes: int = 4
) -> Stmt:
    """Moves invariant expressions, and the invariant terms of index sums, out of loops.

    The values that are held across any one loop take at most `registers - reserved_regs`
    registers. `register_bytes` is a work-item's share of one register, which on a GPU is divided
    among the sub-group. Inner loops get registers first. Within a loop, the values that save the
    most work for each register come first.

    Loads, impure calls, whatever reads a mutable variable, and divisions that might trap stay.
    """
    if registers <= reserved_regs:
        return stmt
    return without_unused(_Hoister(registers - reserved_regs, register_bytes).visit(stmt))


class _Hoister:
    def __init__(self, budget: int, register_bytes: int) -> None:
        self._budget = budget
        self._register_bytes = register_bytes
        self._held: list[set[Var]] = []  # for each innermost loop so far, the values live in it

    def visit(self, stmt: Stmt) -> Stmt:
        first = len(self._held)
        stmt = map_substatements(stmt, self.visit)
        if not isinstance(stmt, (For, While)):
            return stmt
        if first == len(self._held):
            self._held.append(set())
        loop = _LoopHoister(stmt)
        return loop.hoisted(self._choose(loop.candidates(), self._held[first:]))

    def _size(self, of: Type) -> int:
        return -(-of.size // self._register_bytes)

    def _choose(self, candidates: dict[Expr, Var], held: list[set[Var]]) -> dict[Expr, Var]:
        """The candidates that fit. A value that an inner loop holds already is free there."""
        chosen = {}
        free = [self._budget - sum(self._size(var.type) for var in each) for each in held]
        for value in sorted(candidates, key=lambda e: -work(e) / self._size(e.type)):
            var = candidates[value]
            size = self._size(value.type)
            left = [n - size * (var not in each) for n, each in zip(free, held, strict=True)]
            if min(left) >= 0:
                chosen[value] = var
                free = left
                for each in held:
                    each.add(var)
        return chosen


class _LoopHoister:
    """One loop's own statements. The loops inside it have been processed already."""

    def __init__(self, loop: For | While) -> None:
        self._loop = loop
        self._own = list(statements(loop.body, into_loops=False))
        self._invariants = Invariants([loop, *self._own])
        self._wanted: dict[Expr, None] = {}  # an ordered set, so that the output is reproducible
        self._chosen: dict[Expr, Var] = {}
        self._done: dict[Expr, Expr] = {}

    def candidates(self) -> dict[Expr, Var]:
        """The largest invariant values that the loop uses, each with a variable to hold it."""
        lets = self._invariants.lets
        for stmt in self._own:
            if not (isinstance(stmt, Let) and stmt.var in lets):
                for expr in expressions(stmt):
                    self._rewrite(expr)
            if isinstance(stmt, (For, While)):
                for var in filter(variables_of(stmt).__contains__, lets):
                    self._rewrite(var)
        named = {value: var for var, value in reversed(lets.items())}
        return {e: named[e] if e in named else variable_for("hoisted", e) for e in self._wanted}

    def hoisted(self, chosen: dict[Expr, Var]) -> Stmt:
        if not chosen:
            return self._loop
        self._chosen = chosen
        self._done = {}
        loop = replace(self._loop, body=block(self._statement(self._loop.body)))
        return block(*(Let(var, value) for value, var in chosen.items()), loop)

    def _statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Let) and (value := self._invariants.lets.get(stmt.var)) is not None:
            if self._chosen.get(value) is stmt.var:
                return Block(())
            return Let(stmt.var, self._rewrite(stmt.value))
        stmt = map_expressions(stmt, self._rewrite)
        return stmt if isinstance(stmt, (For, While)) else map_substatements(stmt, self._statement)

    def _rewrite(self, expr: Expr) -> Expr:
        """Notes what could be hoisted from `expr`, and replaces what has been chosen."""
        new = self._done.get(expr)
        if new is None:
            new = self._done[expr] = self._rewritten(expr)
        return new

    def _rewritten(self, expr: Expr) -> Expr:
        if (value := self._invariants.outside(expr)) is not None:
            return self._taken(value, expr)
        if _is_sum(expr) and not expr.has_effects:
            terms = list(_terms(expr, negated=False))
            fixed = [(self._invariants.outside(term), negated) for term, negated in terms]
            shared = [(e, neg) for e, neg in fixed if e is not None and not isinstance(e, Const)]
            if len(shared) > 1:
                part = _total(shared)
                rest = [
                    (self._rewrite(term), negated)
                    for (term, negated), (value, _) in zip(terms, fixed, strict=True)
                    if value is None or isinstance(value, Const)
                ]
                if (held := self._taken(part, part)) is not part:
                    return _total([(held, False), *rest])
                if not self._chosen:  # the terms must not become separate candidates
                    return expr
        return map_operands(expr, self._rewrite)

    def _taken(self, value: Expr, otherwise: Expr) -> Expr:
        """The invariant `value` in terms of the chosen variables, if it has any among its parts."""
        if deserves_name(value):
            self._wanted[value] = None
            return self._chosen.get(value, otherwise)
        new = map_operands(value, lambda part: self._taken(part, part))
        return otherwise if new is value else new


def _terms(expr: Expr, negated: bool) -> Iterator[Term]:
    if isinstance(expr, Op) and _is_sum(expr):
        yield from _terms(expr.args[0], negated)
        yield from _terms(expr.args[1], negated != (expr.op == "sub"))
    else:
        yield expr, negated


def _is_sum(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.op in ("add", "sub") and expr.type.scalar in INDICES


def _total(terms: list[Term]) -> Expr:
    total: Expr = Const(0, terms[0][0].type)
    for term, negated in sorted(terms, key=lambda term: term[1]):
        total = total - term if negated else total + term
    return total
