"""Loop unrolling."""

from dataclasses import replace

from ._expr import Const
from ._ops import maximum
from ._stmt import Block, For, Stmt
from ._walk import instantiate, map_children


def unroll_loops(stmt: Stmt) -> Stmt:
    """Expands each loop that asks for it, keeping the order of its turns.

    A loop with no more turns than its `unroll` disappears. Any other is followed by a plain one
    for the turns left over, unless its bounds show that there are none.
    """
    stmt = map_children(stmt, lambda node: unroll_loops(node) if isinstance(node, Stmt) else node)
    if not isinstance(stmt, For) or stmt.unroll == 1:
        return stmt
    loop, stride = stmt, stmt.step * stmt.unroll
    match loop.start, loop.stop, loop.step:
        case Const(int(start)), Const(int(stop)), Const(int(step)) if (
            len(turns := range(start, stop, step)) <= loop.unroll
        ):
            values = [Const(turn, loop.var.type) for turn in turns]
            return Block(tuple(instantiate(loop.body, {loop.var: value}) for value in values))
    split = loop.start + maximum(loop.stop - loop.start, 0) // stride * stride
    var = replace(loop.var)
    copies = (instantiate(loop.body, {loop.var: var + loop.step * i}) for i in range(loop.unroll))
    main = For(var, loop.start, split, stride, Block(tuple(copies)))
    return main if split == loop.stop else Block((main, replace(loop, start=split, unroll=1)))
