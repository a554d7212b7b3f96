"""The kernel of thin and tiny products, which sums one block of the inner axis for each result.

Nothing is packed, and the lanes may run along any axis of the result. Each sum still takes its
terms in the order of `gemm_product.py`, so a result has the same bits in either kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion
from ..._recipe import kernel_writer
from ..shared import jobs, rows
from ..shared.microkernel import LINE_BYTES
from ..shared.source import lanes_below
from ..shared.transpose import transposed

MAX_WAITING = 8192  # sums in a job's row of tiles
RUN = 4  # terms that a lane of a transposed factor reads at once


class ThinVariant(NamedTuple):
    """The result's axes are (*outer, rows, lanes). Both factors have those, and the inner axis."""

    factors: tuple[Access, ...]
    rows: int  # of the register tile
    vectors: int
    type: ir.Type  # of a vector of sums
    fusion: Fusion
    ragged: bool  # the lane axis does not fill the last tile, which then overlaps the one before
    short: bool  # it may not even fill one tile
    width: int | None  # of a lane axis that one narrow vector holds
    inner: int | None  # the length of a very short sum, which is written out
    short_sum: bool  # a sum may have fewer terms than a run
    unbroken: tuple[str, ...]  # the factors in which each lane's terms follow the last lane's


def is_transposed(factor: Access) -> bool:
    """Whether each lane has a dense run of terms, so that those are read and transposed."""
    return factor.strides[-2] not in (0, 1) and factor.strides[-1] == 1


@kernel_writer
def product_kernel(variant: ThinVariant) -> ir.Kernel:
    """The inner axis is at most one block long.

    A row of tiles takes it `stretch` terms at a time, so that a wide factor is read row by row.
    """
    k = ir.Builder("thin_product")
    lanes = variant.type.lanes
    inner = ir.index(variant.inner or k.argument("inner", low=1))
    stretch = k.argument("stretch", low=1)
    waiting = k.allocate("waiting", variant.type.scalar, MAX_WAITING)
    with (
        rows.each_box(k, len(variant.factors[0].strides) - 1) as (*box, (top, bottom), columns),
        rows.each_position(k, box) as outer,
        k.loop("row", bottom, top, variant.rows) as row,
    ):
        if variant.width:
            columns = rows.Interval(ir.index(0), ir.index(variant.width))

        def each_tile(first: ir.Expr, last: ir.Expr, resumes: bool, finishes: bool) -> None:
            with k.loop("column", columns.end, columns.start, variant.vectors * lanes) as column:
                tile = _ThinTile(k, variant, [*outer, row, column], bottom - row, columns.end)
                at = (column - columns.start) * variant.rows
                if resumes:
                    with k.when(first > 0):
                        tile.resume(waiting, at)
                tile.add_terms(first, last)
                with k.when(ir.TRUE if finishes else ir.equal(last, inner)):
                    tile.finish()
                with k.otherwise():
                    tile.suspend(waiting, at)

        if variant.vectors == 1 or any(map(is_transposed, variant.factors)):
            each_tile(ir.index(0), inner, resumes=False, finishes=True)
        else:
            with k.loop("first", inner, step=stretch) as first:
                last = k.let("last", ir.minimum(first + stretch, inner))
                each_tile(first, last, resumes=True, finishes=False)
    return jobs.finish(k, max(lanes, 4), reserved_regs=8)


class _ThinTile:
    """Registers of sums from `corner` on. Rows from `height` and lanes from `end` are spare.

    A tile that would pass `end` moves back if it can, so that only its stores need a mask.
    """

    def __init__(
        self, k: ir.Builder, variant: ThinVariant, corner: list[ir.Expr], height: ir.Expr,
        end: ir.Expr,
    ) -> None:  # fmt: skip
        self.k = k
        self.variant = variant
        self.lanes = variant.type.lanes
        *outer, self.first = corner
        moved = ir.minimum(self.first, end - variant.vectors * self.lanes)
        moved = ir.maximum(moved, 0) if variant.short else moved
        self.corner = [*outer, k.let("column", moved) if variant.ragged else self.first]
        self.height = k.let("height", ir.minimum(height, variant.rows))
        self.end = end
        zero = ir.Const(0, variant.type)
        self.places = [(r, v) for r in range(variant.rows) for v in range(variant.vectors)]
        self.sums = [k.mutable("sum", zero) for _ in self.places]

    def resume(self, buffer: ir.Buffer, at: ir.Value) -> None:
        for i, total in enumerate(self.sums):
            self.k.assign(total, ir.load(buffer, at + i * self.lanes, self.lanes))

    def suspend(self, buffer: ir.Buffer, at: ir.Value) -> None:
        for i, total in enumerate(self.sums):
            self.k.store(buffer, at + i * self.lanes, total)

    def add_terms(self, first: ir.Expr, last: ir.Expr) -> None:
        k = self.k
        if not any(map(is_transposed, self.variant.factors)):
            with k.loop("term", last, first, unroll=self.variant.inner or 1) as term:
                self._add(term, 1)
            return
        if self.variant.inner:
            self._add(first, self.variant.inner)
            return
        whole = k.let("whole", last & -RUN)
        with k.loop("term", whole, step=RUN) as term:
            self._prefetch_runs(term)
            self._add(term, RUN)
        with k.when(whole < last):  # the last run moves back too
            self._add(k.let("term", ir.maximum(last - RUN, 0)), RUN, rows.Interval(whole, last))

    def finish(self) -> None:
        """Puts the sums through the epilogue."""
        k = self.k
        variant = self.variant
        *outer, row, column = self.corner

        def store(r: ir.Value, v: int, total: ir.Expr) -> None:
            offsets = variant.fusion.offsets(k, [*outer, row + r, column + v * self.lanes])
            variant.fusion.store(k, total, offsets, self._own_lanes(v))

        if variant.rows == 1 or not variant.fusion.steps:
            for (i, v), total in zip(self.places, self.sums, strict=True):
                with k.when(self.height > i if i else ir.TRUE):
                    store(i, v, total)
            return
        finished = k.allocate("finished", variant.type.scalar, len(self.sums) * self.lanes)
        self.suspend(finished, 0)
        with k.loop("r", self.height) as r:
            for v in range(variant.vectors):
                store(r, v, ir.load(finished, (r * variant.vectors + v) * self.lanes, self.lanes))

    def _real_lanes(self, v: int) -> ir.Expr:
        first = self.corner[-1] + v * self.lanes
        return lanes_below(first, self.lanes, self.end, self.variant.short)

    def _own_lanes(self, v: int) -> ir.Expr:
        """Those that no tile before has stored. Without steps, storing them again does no harm."""
        if self.variant.width or not (self.variant.ragged and self.variant.fusion.steps):
            return self._real_lanes(v)
        first = self.corner[-1] + v * self.lanes
        return self._real_lanes(v) & ~lanes_below(first, self.lanes, self.first)

    def _start(self, factor: Access, r: int, v: int) -> ir.Expr:
        """Where the terms of a vector's first sum start. Spare rows repeat the last real one."""
        *outer, row, column = self.corner
        row += ir.minimum(r, self.height - 1) if r else 0
        return ir.dot([*outer, row, column + v * self.lanes], factor.bind(self.k)[1][:-1])

    def _prefetch_runs(self, term: ir.Expr) -> None:
        """Where a tile's terms have no gaps, it asks for the next tile's in their order in memory.

        The CPU would not foresee them, though it does foresee lanes that lie far apart.
        """
        k, variant = self.k, self.variant
        width = variant.vectors * self.lanes
        for factor in (each for each in variant.factors if each.name in variant.unbroken):
            buffer, strides = factor.bind(k)
            ahead = k.let("ahead", (strides[-2] + term) * width)
            for start in dict.fromkeys(self._start(factor, r, 0) for r in range(variant.rows)):
                for i in range(0, RUN * width, LINE_BYTES // buffer.scalar.size):
                    k.run("dn_prefetch_far", ir.address(buffer, start + ahead + i))

    def _add(self, term: ir.Expr, count: int, wanted: rows.Interval | None = None) -> None:
        """Adds `count` terms from `term` on, or those of them that are `wanted`."""
        k = self.k
        end = wanted.end if wanted else term + count
        runs: dict[tuple[Access, ir.Expr], Sequence[ir.Expr]] = {}

        def value(factor: Access, r: int, v: int, i: int) -> ir.Expr:
            buffer, strides = factor.bind(k)
            start = self._start(factor, r, v)
            if is_transposed(factor):
                if (factor, start) not in runs:
                    runs[factor, start] = self._transposed(factor, r, v, term, end)
                return runs[factor, start][i]
            # A run may reach past a short sum.
            own = ir.minimum(term + i, end - 1) if wanted and self.variant.short_sum else term + i
            at = start + own * strides[-1]
            if factor.strides[-2] == 0:
                return ir.cast(ir.load(buffer, at), self.variant.type.scalar)
            starts_line = v * self.lanes * buffer.scalar.size % LINE_BYTES == 0
            is_own = r == 0 or factor.strides[-3] != 0
            if starts_line and is_own and (self.variant.vectors > 1 or not self.variant.inner):
                k.run("dn_prefetch", ir.address(buffer, at + k.argument(f"{factor.name}_ahead")))
            loaded = ir.load(buffer, at, self.lanes, strides[-2], self._real_lanes(v))
            return ir.cast(loaded, self.variant.type.scalar)

        # Factors that the rows or the vectors share are equal expressions, and are named once.
        named: dict[ir.Expr, ir.Expr] = {}
        for (r, v), total in zip(self.places, self.sums, strict=True):
            for i in range(count):
                pair = [value(factor, r, v, i) for factor in self.variant.factors]
                named |= {x: k.let("x", x) for x in pair if x not in named}
                is_wanted = (term + i >= wanted.start) & (term + i < end) if wanted else ir.TRUE
                with k.when(is_wanted):
                    k.assign(total, _multiply_add(named[pair[0]], named[pair[1]], total))

    def _transposed(
        self, factor: Access, r: int, v: int, term: ir.Expr, end: ir.Expr
    ) -> list[ir.Expr]:
        """One vector for each of the next terms.

        The loads join every fourth lane's run in a vector, which leaves only two rounds of swaps.
        """
        k = self.k
        if factor.strides[-2] == self.variant.inner is not None and not self.variant.short:
            return self._separated(factor, self._start(factor, r, v))
        mask = lanes_below(0, RUN, end - term, self.variant.short_sum)

        buffer, strides = factor.bind(k)
        first = k.let("run", self._start(factor, r, v) + term)

        def run(lane: int) -> ir.Expr:
            skipped = ir.index(lane)
            if self.variant.short:  # spare lanes repeat the last real one
                extent = self.variant.width or k.argument(f"extent{len(self.corner) - 1}")
                skipped = ir.minimum(skipped, extent - 1 - v * self.lanes)
            loaded = ir.load(buffer, first + skipped * strides[-2], RUN, 1, mask)
            return ir.cast(loaded, self.variant.type.scalar)

        joined = [ir.vector(*map(run, range(i, self.lanes, RUN))) for i in range(RUN)]
        return transposed(k, joined)

    def _separated(self, factor: Access, start: ir.Expr) -> list[ir.Expr]:
        """As `_transposed`, where all the lanes' terms follow each other with no gap."""
        k, lanes, inner = self.k, self.lanes, self.variant.inner or 0
        loaded = (ir.load(factor.bind(k)[0], start + i * lanes, lanes) for i in range(inner))
        vectors = [k.let("terms", ir.cast(each, self.variant.type.scalar)) for each in loaded]
        found = []
        for term in range(inner):
            places = [divmod(lane * inner + term, lanes) for lane in range(lanes)]
            picked = vectors[0]
            for i, vector in enumerate(vectors):
                picks = (lanes + at if n == i else lane for lane, (n, at) in enumerate(places))
                picked = k.let("picked", ir.call("dn_pick", picked, vector, *map(ir.index, picks)))
            found.append(picked)
        return found


def _multiply_add(a: ir.Expr, b: ir.Expr, total: ir.Expr) -> ir.Expr:
    return ir.fma(a, b, total) if total.type.scalar.is_float else total + a * b
