"""Sums of floats that stay accurate at any length.

A running sum loses more of each term as it grows, and at last stalls. So terms go into a partial
sum, which is added to a total from time to time. The total's own rounding error is kept in one of
two places:

- `LongSums` leaves it in the partial sum, as Kahan's method does. That needs no float64, so GPUs
  use it, and no third array, so the sums that lie in memory use it. But the bits of the result
  depend on the number of carries, even on those of blocks that add nothing.
- `BlockedSums` keeps it in a float64 total, and starts each block from 0. A block that adds nothing
  then changes no bit. The CPU's windows need that, since they skip blocks that are all padding.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..ir import _dsl as ir

BLOCK = 256  # the most terms of a product that are summed one by one
LONGEST_UNCUT = 3 * BLOCK // 2  # but the CPU's matrix products take so many in a single block
BLOCKS_PER_CARRY = 32  # the blocks that a partial sum in memory takes between two carries

# Blocks cost a CPU convolution a tenth of its speed, so up to 3x3 on 1024 channels it does without.
LONGEST_PLAIN_PRODUCT = 10_000
PRODUCT_BLOCK = 128


def _carried(k: ir.Builder, total: ir.Expr, partial: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The total with the partial sum added, and the rounding error of that addition."""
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
    """Keeps a total for each of these partial sums. It writes nothing unless they are `long`."""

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


def sum_of_slices(
    k: ir.Builder, vector: ir.Type, count: ir.Expr, read: Callable[[ir.Expr], ir.Expr], run: int
) -> ir.Expr:
    """Adds up, in order, the `count` parts of a sum that were computed side by side.

    `read` gives a part from its number. There is a carry after each `run` of parts but the last.
    """
    total = k.mutable("sum", ir.Const(-0.0, vector))  # unlike 0, adding -0 changes no float
    long_sums = LongSums(k, [total])
    with k.loop("first", count, step=run) as first:
        long_sums.carry(first > 0)
        with k.loop("part", ir.minimum(first + run, count), first) as part:
            k.assign(total, total + read(part))
    with k.when(count > run):
        long_sums.finish()
    return total


class BlockedSums:
    """Keeps a float64 total for each of these sums. It writes nothing unless they are `long`.

    The sums start at 0. A term's block follows from its number alone, so no cut of the work changes
    a bit. Where the terms are float64 themselves, the totals' rounding errors are summed too.
    """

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
        """Call it before adding the term of this number. If that starts a block, the last ends."""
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
            if self.errors:
                total += ir.load(self.errors, i * lanes, lanes)
            self.k.assign(partial, ir.cast(total, partial.type.scalar))

    def _add_to_total(self, i: int) -> ir.Expr:
        """Adds register `i` to its total, and gives the new total."""
        k = self.k
        lanes = self.sums[i].type.lanes
        before = ir.load(self.totals, i * lanes, lanes)
        after, lost = _carried(k, before, ir.cast(self.sums[i], ir.Scalar.F64))
        k.store(self.totals, i * lanes, after)
        if self.errors:
            k.store(self.errors, i * lanes, ir.load(self.errors, i * lanes, lanes) + lost)
        return after


def _zeros(k: ir.Builder, name: str, vector: ir.Type, count: int) -> ir.Buffer:
    buffer = k.allocate(name, vector.scalar, count * vector.lanes)
    for i in range(count):
        k.store(buffer, i * vector.lanes, ir.Const(0, vector))
    return buffer
