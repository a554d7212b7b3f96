"""Long sums of floats, taken in blocks.

A running float32 sum loses more of each term as it grows, and at last stalls. So a long one starts
again from 0 at each block of terms, and the blocks' sums are added in float64. Where the terms are
float64 themselves, the rounding errors of those additions are summed too. A term's block follows
from its place in the window alone, so no cut of the work changes a bit of the result.

`LongSums` would not do here. It leaves a remainder in the partial sum, so its bits depend on the
number of carries, and a transposed box skips the blocks that are all padding.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...._problems.problem import Conv
from ...._problems.types import FLOATS
from ....ir import _dsl as ir
from .walk import Lattice

# Blocks cost a convolution a tenth of its speed, so layers up to 3x3 on 1024 channels do without.
LONGEST_PLAIN_PRODUCT = 10_000
PRODUCT_BLOCK = 128


def is_long(problem: Conv) -> bool:
    """Whether a convolution sums in blocks. That follows from its weights' shape and its steps."""
    lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
    terms = problem.in_channels * math.prod(axis.kernel for axis in lattice.steps)
    return problem.sum_type in FLOATS and terms > LONGEST_PLAIN_PRODUCT


class BlockedSums:
    """Watches over registers of sums that start at 0. Unless they are `long` it writes nothing."""

    def __init__(self, k: ir.Builder, sums: Sequence[ir.Var], block: int, long: bool) -> None:
        self.k = k
        self.sums = sums
        self.block = block
        self.long = long
        if long:
            vector = ir.Type(ir.Scalar.F64, sums[0].type.lanes)
            self.current = k.mutable("current_block", 0)
            self.totals = _zeros(k, "totals", vector, len(sums))
            self.errors = _zeros(k, "errors", vector, len(sums)) if sums[0].type == vector else None

    def reach(self, term: ir.Expr) -> None:
        """Comes before the term of this number is added. It ends the block before, if need be."""
        if not self.long:
            return
        k = self.k
        block = k.let("block", term // self.block)
        with k.when(ir.unequal(block, self.current)):
            k.assign(self.current, block)
            for i, partial in enumerate(self.sums):
                self._add_to_total(i)
                k.assign(partial, 0)

    @contextmanager
    def pieces(self, first: ir.Expr, count: ir.Expr) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Cuts `count` terms from number `first` on where blocks end, and loops over the pieces.

        It gives how many of the terms come before a piece, and how many are in it.
        """
        if not self.long:
            yield ir.index(0), count
            return
        k = self.k
        done = k.mutable("done", 0)
        with k.repeat_while(done < count):
            before = k.let("before", done)
            self.reach(first + before)
            room = self.block - (first + before) % self.block
            length = k.let("length", ir.minimum(count - before, room))
            yield before, length
            k.assign(done, before + length)

    def finish(self) -> None:
        """Leaves the whole sums in the registers."""
        if not self.long:
            return
        for i, partial in enumerate(self.sums):
            lanes = partial.type.lanes
            total = self._add_to_total(i)
            if self.errors:  # of a total that is not finite, the error is NaN
                corrected = total + ir.load(self.errors, i * lanes, lanes)
                total = ir.select(ir.call("fabs", total) < math.inf, corrected, total)
            self.k.assign(partial, ir.cast(total, partial.type.scalar))

    def _add_to_total(self, i: int) -> ir.Expr:
        """Adds register `i` to its total, and gives the new total."""
        k = self.k
        lanes = self.sums[i].type.lanes
        partial = k.let("partial", ir.cast(self.sums[i], ir.Scalar.F64))
        before = k.let("total", ir.load(self.totals, i * lanes, lanes))
        after = k.let("total", before + partial)
        k.store(self.totals, i * lanes, after)
        if self.errors:
            lost = partial - (after - before)
            k.store(self.errors, i * lanes, ir.load(self.errors, i * lanes, lanes) + lost)
        return after


def _zeros(k: ir.Builder, name: str, vector: ir.Type, count: int) -> ir.Buffer:
    buffer = k.allocate(name, vector.scalar, count * vector.lanes)
    for i in range(count):
        k.store(buffer, i * vector.lanes, ir.Const(0, vector))
    return buffer
