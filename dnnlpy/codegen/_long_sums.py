"""Sums of floats that stay accurate at any length, with no need for float64.

A running sum loses more of each term as it grows, and at last stalls. So terms go into a partial
sum, which is carried into a total from time to time. What the total is too coarse to take stays
in the partial sum, as in Kahan's method, and so the total's own rounding loses nothing.
"""

import math
from collections.abc import Sequence

from ..ir import _dsl as ir

BLOCK = 256  # the most terms of a product that are summed one by one
BLOCKS_PER_CARRY = 32  # partial sums that lie in memory take so many blocks between carries


def _carried(k: ir.Builder, total: ir.Expr, partial: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The total with the partial sum added, and what is left of the partial sum."""
    total = k.let("total", total)
    partial = k.let("partial", partial)
    larger = k.let("larger", total + partial)
    # Of an infinite total nothing is left over, though the subtraction would give NaN.
    is_finite = ir.call("fabs", larger) < math.inf
    return larger, k.let("left", ir.select(is_finite, partial - (larger - total), 0))


def carry_stored(
    k: ir.Builder, totals: ir.Buffer, partials: ir.Buffer, at: ir.Expr, lanes: int, begun: ir.Expr
) -> None:
    """Carries a vector of partial sums into its totals, which hold nothing until `begun`."""
    total = ir.load(totals, at, lanes, mask=begun)
    larger, left = _carried(k, total, ir.load(partials, at, lanes))
    k.store(totals, at, larger)
    k.store(partials, at, left)


class LongSums:
    """Keeps a total for each of these partial sums. Unless they are `long` floats it is idle."""

    def __init__(self, k: ir.Builder, partials: Sequence[ir.Var], long: bool = True) -> None:
        self._k = k
        self._pairs = [
            (k.mutable("total", ir.Const(0, partial.type)), partial)
            for partial in partials
            if long and partial.type.scalar.is_float
        ]

    def carry(self, condition: ir.Expr = ir.TRUE) -> None:
        """Carries each partial sum into its total, if the condition holds."""
        if not self._pairs:
            return
        with self._k.when(condition):
            for total, partial in self._pairs:
                larger, left = _carried(self._k, total, partial)
                self._k.assign(total, larger)
                self._k.assign(partial, left)

    def finish(self) -> None:
        """Leaves the whole sums in place of the partial ones."""
        for total, partial in self._pairs:
            self._k.assign(partial, total + partial)
