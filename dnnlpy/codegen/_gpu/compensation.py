"""The source's zero point, for instructions that multiply the bytes as they are stored.

Each term of a sum is then too large by the zero points times the weights. That excess is worked
out when the weights are packed, and taken off for every term that was no padding. It is kept where
the term begins in a table like the packed matrix, which has a row for every `RUN` of that one's.
"""

from dataclasses import replace

from ...ir import _dsl as ir
from .._plan import Plan
from .._recipe import kernel_writer
from .._target import Target
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel
from .operands import PACKED, Walk, multiply_add
from .tiling import RUN, Arithmetic

_EXCESS = "excess"
_S32 = ir.Scalar.S32


def with_excess(
    plan: Plan, arithmetic: Arithmetic, target: Target, terms: int, matrix_channels: int
) -> Plan:
    """The plan of one product, with the table. Zero points advance so far with each matrix."""
    values = {**plan.launches[0].values, "terms": terms, "matrix_channels": matrix_channels}
    count = int(values["blocks"] * values["matrices"] * terms * values["columns"])
    size = plan.packed[PACKED]
    kernel = _kernel(arithmetic, index_type({}, (), size), element_group(target))
    filling = (launch_each(kernel, values, count),) if values["inner"] else ()
    return replace(plan, prepare=plan.prepare + filling, packed={**plan.packed, _EXCESS: size})


def correct(walk: Walk, row: ir.Expr, sums: list[ir.Var]) -> None:
    """Takes the excess off one row of a tile, if it has any."""
    k, is_real = walk.k, walk.operands.is_real
    if is_real is None:
        return
    with k.when(k.argument("inner") > 0), k.loop("term", walk.operands.terms) as term:
        _, panel = walk.packed(term, ir.Const(0, term.type))
        with k.when(is_real(walk.clamped(row), term)):
            for i, total in enumerate(sums):
                lanes = total.type.lanes
                excess = ir.load(k.buffer(_EXCESS, _S32), panel // RUN + i * lanes, lanes)
                k.assign(total, total - excess)


@kernel_writer
def _kernel(arithmetic: Arithmetic, index: ir.Scalar, items: int) -> ir.Kernel:
    k, depth = ir.Builder("zero_point_excess", index), arithmetic.fragment_depth
    matrices, terms, columns = (Divisor.argument(k, n) for n in ("matrices", "terms", "columns"))
    with each_element(k) as at:
        block, matrix, term, column = unravel(k, at, [matrices, terms, columns])
        matrix_row = (block * matrices.value + matrix) * k.argument("pitch")
        first = k.let("first", matrix_row + term * k.argument("padded"))
        total = k.mutable("total", ir.Const(0, ir.Type(_S32)))
        with k.loop("inner", k.argument("inner")) as inner:
            row = k.let("row", first + inner)
            place = (row // depth * columns.value + column) * depth + row % depth
            weight = ir.cast(ir.load(k.buffer(PACKED, arithmetic.weights), place), _S32)
            channel = matrix * k.argument("matrix_channels") + inner
            place = channel * k.argument("src_zero_point_stride0")
            zero = ir.load(k.buffer("src_zero_point", _S32), place)
            k.assign(total, multiply_add(zero, weight, total))
        k.store(k.buffer(_EXCESS, _S32), first // RUN * columns.value + column, total)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
