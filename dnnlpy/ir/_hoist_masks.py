"""Hoisting of the masks of loads and stores."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ._bounds import variable_for
from ._expr import Const, Expr, Load, Op, Var
from ._invariants import Invariants
from ._ops import all_of, checked_mask, from_bits, load, to_bits
from ._simplify import without_unused
from ._stmt import Block, Let, Stmt, Store
from ._walk import block, map_expressions, map_operands, map_substatements, statements


def hoist_send_masks(stmt: Stmt, label: str, split_by_and: bool) -> Stmt:
    """Computes the masks in each group with this label once, at the top of the group.

    A vector mask is kept as a 16-bit word, and turned back into booleans where it is used. A mask
    that changes within the group stays, and so does every mask outside such a group.

    With `split_by_and`, `(A & B) & C` is kept as three sub-masks. Other masks reuse them, and the
    ones that do not change are hoisted even where another does.
    """
    if isinstance(stmt, Block) and stmt.label == label:
        stmt = _GroupHoister(stmt, split_by_and).hoisted()
    return map_substatements(stmt, lambda inner: hoist_send_masks(inner, label, split_by_and))


class _GroupHoister:
    def __init__(self, group: Block, split_by_and: bool) -> None:
        self._group = group
        self._split_by_and = split_by_and
        inside = list(statements(group))
        self._invariants = Invariants(inside)
        self._definitions = {
            let.var: let.value
            for let in inside
            if isinstance(let, Let) and let.var.stable and let.value.stable
        }
        self._kept: dict[Expr, Var] = {}
        self._masks: dict[Expr, Expr] = {}
        self._done: dict[Expr, Expr] = {}

    def hoisted(self) -> Stmt:
        body = [self._statement(stmt) for stmt in self._group.body]
        if not self._kept:
            return self._group
        lets = (Let(var, value) for value, var in self._kept.items())
        return without_unused(block(*lets, *body, label=self._group.label))

    def _statement(self, stmt: Stmt) -> Stmt:
        stmt = map_substatements(map_expressions(stmt, self._rewrite), self._statement)
        return replace(stmt, mask=self._mask(stmt.mask)) if isinstance(stmt, Store) else stmt

    def _rewrite(self, expr: Expr) -> Expr:
        if expr.stable or not expr.operands:  # it holds no load
            return expr
        if expr not in self._done:
            new = map_operands(expr, self._rewrite)
            if isinstance(new, Load) and (mask := self._mask(new.mask)) is not new.mask:
                new = load(new.buffer, new.index, new.type.lanes, new.stride, mask)
            self._done[expr] = new
        return self._done[expr]

    def _mask(self, mask: Expr) -> Expr:
        if mask not in self._masks:
            self._masks[mask] = mask if mask.has_effects else self._combined(mask)
        return self._masks[mask]

    def _combined(self, mask: Expr) -> Expr:
        flags: list[Expr] = []
        words: list[Expr] = []
        varying = []
        for part in dict.fromkeys(self._parts(mask)) if self._split_by_and else [mask]:
            if (value := self._invariants.outside(part)) is None:
                varying.append(part)
            elif value.type.lanes == 1:
                flags.append(self._keep(value))
            else:
                words.append(self._keep(_word_of(value)))
        if not flags and not words:
            return mask
        if words:
            flags.append(from_bits(functools.reduce(Expr.__and__, words), mask.type.lanes))
        return checked_mask(all_of([*flags, *varying]), mask.type.lanes)

    def _parts(self, mask: Expr) -> Iterator[Expr]:
        """The operands of a conjunction, looking through the group's own variables."""
        value = self._definitions.get(mask, mask) if isinstance(mask, Var) else mask
        if isinstance(value, Op) and value.op in ("and", "broadcast"):
            for operand in value.args:
                yield from self._parts(operand)
        else:
            yield mask

    def _keep(self, value: Expr) -> Expr:
        if isinstance(value, (Const, Var)):
            return value
        if value not in self._kept:
            self._kept[value] = variable_for("mask", value)
        return self._kept[value]


def _word_of(mask: Expr) -> Expr:
    """The mask as a 16-bit word. An enclosing group may have made that word already."""
    return mask.args[0] if isinstance(mask, Op) and mask.op == "lanes" else to_bits(mask)
