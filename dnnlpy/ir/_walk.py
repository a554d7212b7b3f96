"""Visiting and rebuilding IR. Rebuilding goes through the constructors, and so simplifies.

An expression or statement in which nothing changes is returned as it is.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ._expr import Address, Call, Expr, Load, Op, Var
from ._ops import checked_mask, load
from ._rules import simplified
from ._stmt import Allocate, Assign, Block, Evaluate, For, If, Let, Stmt, Store, While

Rewrite = Callable[[Expr], Expr]

# For each kind of statement, the fields that hold expressions. A variable that it sets is not one.
_EXPRESSIONS: dict[type[Stmt], tuple[str, ...]] = {
    Block: (),
    Let: ("value",),
    Assign: ("value",),
    Allocate: (),
    Store: ("index", "stride", "mask", "value"),
    Evaluate: ("value",),
    If: ("condition",),
    For: ("start", "stop", "step"),
    While: ("condition",),
}


def expressions(stmt: Stmt) -> list[Expr]:
    """The statement's own expressions, without those of the statements inside it."""
    return [getattr(stmt, name) for name in _EXPRESSIONS[type(stmt)]]


def substatements(stmt: Stmt) -> tuple[Stmt, ...]:
    if isinstance(stmt, Block):
        return stmt.body
    if isinstance(stmt, If):
        return stmt.then, stmt.otherwise
    return (stmt.body,) if isinstance(stmt, (For, While)) else ()


def statements(stmt: Stmt, into_loops: bool = True) -> Iterator[Stmt]:
    """The statement and every statement inside it, in program order."""
    pending = [stmt]
    while pending:
        yield (stmt := pending.pop())
        if into_loops or not isinstance(stmt, (For, While)):
            pending += substatements(stmt)[::-1]


def walk(node: Expr | Stmt) -> Iterator[Expr | Stmt]:
    """The node and all below it, parents first."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, Expr):
            pending += node.operands[::-1]
        else:
            pending += substatements(node)[::-1]
            pending += expressions(node)[::-1]


def variables_of(stmt: Stmt) -> frozenset[Var]:
    """Every variable that the statement reads or assigns."""
    facts = vars(stmt)
    if "_variables" not in facts:
        parts = [expr.variables for expr in expressions(stmt)]
        parts += map(variables_of, substatements(stmt))
        assigned = stmt.var.variables if isinstance(stmt, Assign) else Expr.variables
        facts["_variables"] = assigned.union(*parts)
    found: frozenset[Var] = facts["_variables"]
    return found


def map_operands(expr: Expr, change: Rewrite) -> Expr:
    """The expression with `change` applied to each operand. It may come back simpler."""
    new = tuple([change(operand) for operand in expr.operands])
    if new == expr.operands:
        return expr
    if isinstance(expr, Op):
        return simplified(Op(expr.op, new, expr.type))
    if isinstance(expr, Load):
        return load(expr.buffer, new[0], expr.type.lanes, new[1], new[2])
    if isinstance(expr, Address):
        return Address(expr.buffer, new[0], expr.type)
    assert isinstance(expr, Call)
    return Call(expr.name, new, expr.type, expr.pure)


def map_expressions(stmt: Stmt, change: Rewrite) -> Stmt:
    """The statement with `change` applied to its own expressions."""
    if isinstance(stmt, (Let, Assign)):  # a fast path, since most statements are these
        value = change(stmt.value)
        return stmt if value is stmt.value else type(stmt)(stmt.var, value)
    old = expressions(stmt)
    if (new := [change(expr) for expr in old]) == old:
        return stmt
    if isinstance(stmt, Store):
        index, stride, mask, value = new
        return Store(stmt.buffer, index, stride, checked_mask(mask, value.type.lanes), value)
    node: Any = stmt
    changed: Stmt = replace(node, **dict(zip(_EXPRESSIONS[type(stmt)], new, strict=True)))
    return changed


def map_substatements(stmt: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    """The statement with `change` applied to those right inside it. Plain blocks are flattened."""
    if isinstance(stmt, Block):
        new = block(*map(change, stmt.body), label=stmt.label)
        is_same = len(new.body) == len(stmt.body) and all(map(operator.is_, new.body, stmt.body))
        return stmt if is_same else new
    if isinstance(stmt, If):
        then, otherwise = _body(change(stmt.then)), _body(change(stmt.otherwise))
        is_same = then is stmt.then and otherwise is stmt.otherwise
        return stmt if is_same else If(stmt.condition, then, otherwise)
    if isinstance(stmt, (For, While)):
        body = _body(change(stmt.body))
        return stmt if body is stmt.body else replace(stmt, body=body)
    return stmt


def block(*parts: Stmt, label: str = "") -> Block:
    """A block of these statements. Unlabelled blocks among them are flattened into it."""
    body: list[Stmt] = []
    for part in parts:
        body += part.body if isinstance(part, Block) and not part.label else (part,)
    return Block(tuple(body), label)


def _body(stmt: Stmt) -> Block:
    return stmt if isinstance(stmt, Block) else Block((stmt,))


class Substitution:
    """Puts values in the place of variables. Each must be bound before its first use is seen."""

    def __init__(self) -> None:
        self._bound: set[Var] = set()
        self._done: dict[Expr, Expr] = {}

    def bind(self, var: Var, value: Expr) -> None:
        self._bound.add(var)
        self._done[var] = value

    def apply(self, expr: Expr) -> Expr:
        if self._bound.isdisjoint(expr.variables):
            return expr
        new = self._done.get(expr)
        if new is None:
            new = self._done[expr] = map_operands(expr, self.apply)
        return new


def instantiate(stmt: Stmt, var: Var, value: Expr) -> Stmt:
    """A copy with `value` in place of `var`, in which every declared variable is a new one."""
    known = Substitution()
    known.bind(var, value)
    fresh: dict[Var, Var] = {}

    def copy(stmt: Stmt) -> Stmt:
        if isinstance(stmt, (Let, For)):
            old = stmt.var
            fresh[old] = Var(old.name, old.type, old.low, old.high, old.mutable)
            known.bind(old, fresh[old])
        if isinstance(stmt, (Let, Assign)):
            return type(stmt)(fresh.get(stmt.var, stmt.var), known.apply(stmt.value))
        new = map_substatements(map_expressions(stmt, known.apply), copy)
        return replace(new, var=fresh[new.var]) if isinstance(new, For) else new

    return copy(stmt)
