"""Splits float32 into three bfloat16 *parts* that add up to it, for products on AMX.

AMX takes subnormals for zero. So each operand is first scaled up, by enough that no part of any
float32 is subnormal, and that no product is lost unless it is far too small for a float32 result.

A value that is not finite, or is too large to scale, gets NaN as its first part and its own bits as
the other two. Every sum that it enters is then NaN, and can be taken again from the real values.
"""

from collections.abc import Sequence

from ....ir import _dsl as ir

PARTS = 3
SUM_SCALE = 2.0**-48  # undoes the scaling of both operands
# The pairs of a part of A and a part of B to multiply, for each number of products. Each pair
# shares a part with the one before, which so stays in its registers.
PRODUCTS = {
    1: ((0, 0),),
    3: ((0, 1), (0, 0), (1, 0)),
    6: ((0, 2), (0, 1), (1, 1), (1, 0), (2, 0), (0, 0)),
}
_SCALE = 2.0**24
_LARGEST = 2.0**103
_HIGH_HALF = 0xFFFF0000
_NAN = 0x7FC00000


def split(k: ir.Builder, x: ir.Expr) -> list[ir.Expr]:
    """The parts, from the largest down. Each is the high half of a float32 whose low half is 0."""
    x = k.let("whole", x)
    words = ir.Type(ir.Scalar.U32, x.type.lanes)
    fits = k.let("fits", ir.call("fabs", x) < _LARGEST)
    bits = ir.bitcast(x, words)
    rest = k.let("rest", x * _SCALE)
    parts: list[ir.Expr] = []
    for unsplit in (ir.Const(_NAN, words), bits & _HIGH_HALF, (bits & 0xFFFF) * 2**16):
        part = rest  # two roundings to eight digits leave no more than eight
        if len(parts) < PARTS - 1:
            part = k.let("part", ir.bitcast(ir.bitcast(rest, words) + 0x8000 & _HIGH_HALF, x.type))
            rest = k.let("rest", rest - part)
        parts.append(k.let("part", ir.select(fits, part, ir.bitcast(unsplit, x.type))))
    return parts


def halves(part: ir.Expr) -> ir.Expr:
    """A part as bfloat16, bit for bit."""
    lanes = part.type.lanes
    high = ir.bitcast(part, ir.Type(ir.Scalar.U32, lanes)) // 2**16
    return ir.bitcast(ir.cast(high, ir.Scalar.U16), ir.Type(ir.Scalar.BF16, lanes))


def joined(k: ir.Builder, words: Sequence[ir.Expr], half: int) -> ir.Expr:
    """The float32 whose parts are the low (0) or high (1) halves of these words."""
    floats = ir.Type(ir.Scalar.F32, words[0].type.lanes)
    bits = [ir.bitcast(word, ir.Type(ir.Scalar.U32, floats.lanes)) for word in words]
    bits = [k.let("bits", each & _HIGH_HALF if half else (each & 0xFFFF) * 2**16) for each in bits]
    first, second, third = (ir.bitcast(each, floats) for each in bits)
    unsplit = ir.bitcast(bits[1] | bits[2] // 2**16, floats)
    return ir.select(ir.equal(first, first), (first + (second + third)) * (1 / _SCALE), unsplit)
