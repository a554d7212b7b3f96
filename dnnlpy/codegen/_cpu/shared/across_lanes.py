"""Reduces a vector to one number."""

from collections.abc import Callable

from ....ir import _dsl as ir


def across_lanes(
    k: ir.Builder, vector: ir.Expr, combine: Callable[[ir.Expr, ir.Expr], ir.Expr]
) -> ir.Expr:
    """Combines all the lanes into one number."""
    lanes = vector.type.lanes
    for distance in (2**i for i in range(lanes.bit_length() - 1)):
        partners = (ir.index(lane ^ distance) for lane in range(lanes))
        swapped = k.let("swapped", ir.call("dn_pick", vector, vector, *partners))
        vector = k.let("combined", combine(swapped, vector))
    return k.let("combined", ir.shuffle(vector, 0))
