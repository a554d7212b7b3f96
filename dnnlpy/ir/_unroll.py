"""Loop unrolling."""

from dataclasses import replace

from ._bounds import variable_for
from ._expr import Const
from ._ops import maximum
from ._stmt import Allocate, Block, For, Let, Stmt
from ._walk import block, instantiate, map_substatements, statements


def unroll_loops(stmt: Stmt) -> Stmt:
    """Expands each loop that asks for it, keeping the order of its iterations.

    A loop with at most `unroll` iterations disappears. Any other is followed by a plain loop
    for the remaining iterations, unless its bounds show that there are none.
    """
    stmt = map_substatements(stmt, unroll_loops)
    if not isinstance(stmt, For) or stmt.unroll == 1:
        return stmt
    # A buffer is declared once, so the copies of the body share theirs.
    if buffers := [inner for inner in statements(stmt) if isinstance(inner, Allocate)]:
        stmt = replace(stmt, body=block(_without_buffers(stmt.body)))
    return block(*buffers, *_unrolled(stmt))


def _unrolled(loop: For) -> list[Stmt]:
    match loop.start, loop.stop, loop.step:
        case Const(int(start)), Const(int(stop)), Const(int(step)) if (
            len(counters := range(start, stop, step)) <= loop.unroll
        ):
            return [instantiate(loop.body, loop.var, Const(i, loop.var.type)) for i in counters]
    stride = loop.step * loop.unroll
    end = loop.start + maximum(loop.stop - loop.start, 0) // stride * stride
    var = replace(loop.var)
    copies = (instantiate(loop.body, loop.var, var + loop.step * i) for i in range(loop.unroll))
    if end == loop.stop:
        return [For(var, loop.start, end, stride, block(*copies))]
    split = variable_for(f"{var.name}_split", end)
    main = For(var, loop.start, split, stride, block(*copies))
    return [Let(split, end), main, replace(loop, start=split, unroll=1)]


def _without_buffers(stmt: Stmt) -> Stmt:
    return Block(()) if isinstance(stmt, Allocate) else map_substatements(stmt, _without_buffers)
