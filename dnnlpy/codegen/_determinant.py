"""One determinant, by Gaussian elimination with partial pivoting, for the CPU and the GPU."""

from ..ir import _dsl as ir
from ._plan import strides_of

_S32, _S64 = ir.Scalar.S32, ir.Scalar.S64
_MAX_EXPONENT = 2000  # beyond that of any number but 0, infinity and NaN


def write_determinant(
    k: ir.Builder, stored: ir.Scalar, vector: ir.Type, matrix: ir.Expr, slot: ir.Expr
) -> None:
    """It works in matrix `slot` of the buffer "work", whose rows are "pitch" elements apart.

    The pitch is whole vectors. The pivots' product is kept as a mantissa and an exponent, so that
    it only overflows if the result does.
    """
    real, lanes = vector
    work, order, pitch = k.buffer("work", real), k.argument("order"), k.argument("pitch")
    start = k.let("start", slot * order * pitch)

    def at(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return start + row * pitch + column

    with k.loop("row", order) as row, k.loop("column", pitch) as column:
        offset = ir.dot([matrix, row, column], strides_of(k, "src", 3))
        element = ir.load(k.buffer("src", stored), offset, mask=column < order)
        k.store(work, at(row, column), ir.cast(element, real))
    mantissa = k.mutable("mantissa", ir.Const(1, ir.Type(real)))
    exponent = k.mutable("exponent", ir.Const(0, ir.Type(_S64)))
    with k.loop("step", order) as step:
        best, pivot = k.mutable("best", step), k.mutable("pivot", ir.load(work, at(step, step)))
        with k.loop("row", order, step + 1) as row:
            entry = k.let("entry", ir.load(work, at(row, step)))
            with k.when(
                (ir.call("fabs", entry) > ir.call("fabs", pivot)) | ir.unequal(entry, entry)
            ):
                k.assign(best, row)
                k.assign(pivot, entry)
        first = k.let("first", step & -lanes)
        with k.loop("column", pitch, first, lanes) as column:
            upper, lower = (k.let("v", ir.load(work, at(r, column), lanes)) for r in (step, best))
            k.store(work, at(step, column), lower)
            k.store(work, at(best, column), upper)
        with k.when(ir.unequal(pivot, 0)), k.loop("row", order, step + 1) as row:
            factor = k.let("factor", ir.load(work, at(row, step)) / pivot)
            with k.loop("column", pitch, first, lanes) as column:
                above, own = (ir.load(work, at(r, column), lanes) for r in (step, row))
                k.store(work, at(row, column), own - factor * above)
        k.assign(mantissa, mantissa * ir.select(ir.equal(best, step), pivot, -pivot))
        power = ir.call("ilogb", mantissa, returns=ir.Type(_S32))
        power = k.let("power", ir.minimum(ir.maximum(power, -_MAX_EXPONENT), _MAX_EXPONENT))
        k.assign(mantissa, ir.call("ldexp", mantissa, -power))
        k.assign(exponent, exponent + power)
    result = ir.call("ldexp", mantissa, ir.cast(exponent, _S32))
    k.store(k.buffer("dst", stored), matrix * k.argument("dst_stride0"), ir.cast(result, stored))
