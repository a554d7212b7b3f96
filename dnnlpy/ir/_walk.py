"""Visiting and rebuilding IR. Rebuilding goes through the constructors, and so simplifies."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

from ._expr import Address, Call, Expr, Load, Op, Var
from ._ops import load
from ._rules import simplified
from ._stmt import For, Let, Stmt

Node = Expr | Stmt
_N = TypeVar("_N", bound=Node)


def _parts(node: Node) -> Iterator[tuple[str, Any]]:
    """The fields that hold nodes. A variable that the node declares or assigns is not one."""
    for field in fields(cast(Any, node)):
        value = getattr(node, field.name)
        if field.name in ("args", "body") or (isinstance(value, Node) and field.name != "var"):
            yield field.name, value


def children(node: Node) -> Iterator[Node]:
    for _, value in _parts(node):
        yield from value if isinstance(value, tuple) else (value,)


def walk(node: Node) -> Iterator[Node]:
    """The node and all below it, parents first."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending.extend(reversed(list(children(node))))


def map_children(node: _N, change: Callable[[Any], Any]) -> _N:
    """The node with `change` applied to each child. An expression may come back simpler."""
    new: Node
    match node:
        case Op(op, args, result):
            new = simplified(Op(op, tuple(map(change, args)), result))
        case Load(buffer, index, stride, mask, result):
            new = load(buffer, change(index), result.lanes, change(stride), change(mask))
        case Address() | Call() | Stmt():
            changed = {
                name: tuple(map(change, value)) if isinstance(value, tuple) else change(value)
                for name, value in _parts(node)
            }
            new = replace(cast(Any, node), **changed)
        case _:
            new = node
    return cast(_N, new)


def instantiate(node: _N, values: Mapping[Var, Expr]) -> _N:
    """A copy with `values` for those variables, and a fresh one for each that it declares."""
    known = dict(values)

    def copy(node: Any) -> Any:
        if isinstance(node, Var):
            return known.get(node, node)
        if isinstance(node, Let | For):
            known[node.var] = replace(node.var)
        new = map_children(node, copy)
        return replace(new, var=known.get(node.var, node.var)) if hasattr(node, "var") else new

    return cast(_N, copy(node))
