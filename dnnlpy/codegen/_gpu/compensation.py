"""The source's zero point, for instructions that multiply the bytes as they are stored.

Each term of a sum is then too large by the zero points times the weights. That amount, the
compensation, is worked out when the weights are packed, and subtracted for every term that is not
padding. Its table is laid out like the packed matrix, with one row for every `RUN` of that one's,
and a term's entry lies where the term begins.
"""

from dataclasses import replace

from ...ir import _dsl as ir
from .._plan import Plan
from .._recipe import kernel_writer
from .._target import Target
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel
from .operands import PACKED, TileWalk, multiply_add
from .tiling import RUN, Arithmetic

_COMPENSATION = "compensation"
_S32 = ir.Scalar.S32


def with_compensation(
    plan: Plan, arithmetic: Arithmetic, target: Target, terms: int, matrix_channels: int
) -> Plan:
    """Adds the table to a plan. Each matrix's zero points lie `matrix_channels` further on."""
    values = {**plan.launches[0].values, "terms": terms, "matrix_channels": matrix_channels}
    count = int(values["blocks"] * values["matrices"] * terms * values["columns"])
    size = plan.packed[PACKED]
    kernel = _kernel(arithmetic, index_type({}, (), size), element_group(target))
    filling = (launch_each(kernel, values, count),) if values["inner"] else ()
    return replace(
        plan, prepare=plan.prepare + filling, packed={**plan.packed, _COMPENSATION: size}
    )


def compensate(walk: TileWalk, row: ir.Expr, sums: list[ir.Var]) -> None:
    """Subtracts the compensation from one row of a tile, if the product has any."""
    k = walk.k
    is_real = walk.operands.is_real
    if is_real is None:
        return
    with k.when(k.argument("inner") > 0), k.loop("term", walk.operands.terms) as term:
        _, panel = walk.packed(term, ir.Const(0, term.type))
        with k.when(is_real(walk.clamped(row), term)):
            for i, total in enumerate(sums):
                lanes = total.type.lanes
                compensation = ir.load(
                    k.buffer(_COMPENSATION, _S32), panel // RUN + i * lanes, lanes
                )
                k.assign(total, total - compensation)


@kernel_writer
def _kernel(arithmetic: Arithmetic, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("compensation", index)
    depth = arithmetic.fragment_depth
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
        k.store(k.buffer(_COMPENSATION, _S32), first // RUN * columns.value + column, total)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
