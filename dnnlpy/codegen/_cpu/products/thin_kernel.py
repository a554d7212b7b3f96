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
from ..shared.source import lanes_below
from ..shared.transpose import transposed

MAX_WAITING = 8192  # sums in a job's row of tiles


class ThinVariant(NamedTuple):
    """The result's axes are (*outer, rows, lanes). Both factors have those, and the inner axis."""

    factors: tuple[Access, ...]
    rows: int  # of the register tile
    vectors: int
    type: ir.Type  # of a vector of sums
    fusion: Fusion
    ragged: bool  # the lane axis does not fill the last tile
    width: int | None  # of a lane axis that one narrow vector holds
    inner: int | None  # the length of a very short sum, which is written out


def is_transposed(factor: Access) -> bool:
    """Whether each lane has a dense run of terms, so that a square is read and transposed."""
    return factor.strides[-2] is None and factor.strides[-1] == 1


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

        if variant.vectors == 1:
            each_tile(ir.index(0), inner, resumes=False, finishes=True)
        else:
            with k.loop("first", inner, step=stretch) as first:
                last = k.let("last", ir.minimum(first + stretch, inner))
                each_tile(first, last, resumes=True, finishes=False)
    return jobs.finish(k, max(lanes, 4), reserved_regs=8)


class _ThinTile:
    """Registers of sums from `corner` on. Rows from `height` and lanes from `end` are spare."""

    def __init__(
        self, k: ir.Builder, variant: ThinVariant, corner: list[ir.Expr], height: ir.Expr,
        end: ir.Expr,
    ) -> None:  # fmt: skip
        self.k = k
        self.variant = variant
        self.lanes = variant.type.lanes
        self.corner = corner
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
                self._add(term, 1, None)
            return
        whole = k.let("whole", last & -self.lanes)
        with k.loop("term", whole, step=self.lanes) as term:
            self._add(term, self.lanes, None)
        with k.when(whole < last):
            self._add(whole, self.lanes, last)

    def finish(self) -> None:
        """Puts the sums through the epilogue."""
        k = self.k
        variant = self.variant
        *outer, row, column = self.corner

        def store(r: ir.Value, v: int, total: ir.Expr) -> None:
            offsets = variant.fusion.offsets(k, [*outer, row + r, column + v * self.lanes])
            variant.fusion.store(k, total, offsets, self._mask(v))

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

    def _mask(self, v: int) -> ir.Expr:
        first = 0 if self.variant.width else self.corner[-1] + v * self.lanes
        return lanes_below(first, self.lanes, self.end, self.variant.ragged)

    def _add(self, term: ir.Expr, count: int, limit: ir.Expr | None) -> None:
        """Adds `count` terms from `term` on, or those of them that lie below `limit`."""
        k = self.k
        squares: dict[tuple[Access, ir.Expr], Sequence[ir.Expr]] = {}

        def value(factor: Access, r: int, v: int, i: int) -> ir.Expr:
            buffer, strides = factor.bind(k)
            *outer, row, column = self.corner
            row += ir.minimum(r, self.height - 1) if r else 0
            start = ir.dot([*outer, row, column + v * self.lanes], strides[:-1])
            if is_transposed(factor):
                if (factor, start) not in squares:
                    squares[factor, start] = self._square(factor, start, term, limit)
                return squares[factor, start][i]
            at = start + (term + i) * strides[-1]
            if factor.strides[-2] == 0:
                return ir.cast(ir.load(buffer, at), self.variant.type.scalar)
            if self.variant.vectors > 1 and r == 0:
                k.run("dn_prefetch", ir.address(buffer, at + k.argument(f"{factor.name}_ahead")))
            loaded = ir.load(buffer, at, self.lanes, strides[-2], self._mask(v))
            return ir.cast(loaded, self.variant.type.scalar)

        for i in range(count):
            # Factors that the rows or the vectors share are equal expressions, and are named once.
            pairs = [[value(f, r, v, i) for f in self.variant.factors] for r, v in self.places]
            with k.when(ir.TRUE if limit is None else term + i < limit):
                named = {x: k.let("x", x) for x in dict.fromkeys(x for p in pairs for x in p)}
                for total, (a, b) in zip(self.sums, pairs, strict=True):
                    k.assign(total, _multiply_add(named[a], named[b], total))

    def _square(
        self, factor: Access, start: ir.Expr, term: ir.Expr, limit: ir.Expr | None
    ) -> list[ir.Expr]:
        """One vector for each of the next terms. Spare lanes repeat the last real one."""
        k = self.k
        buffer, strides = factor.bind(k)
        mask = ir.TRUE if limit is None else lanes_below(term, self.lanes, limit)
        runs = []
        for i in range(self.lanes):
            lane = ir.minimum(i, self.end - self.corner[-1] - 1) if self.variant.ragged else i
            at = start + lane * strides[-2] + term
            k.run("dn_prefetch_far", ir.address(buffer, at + k.argument(f"{factor.name}_ahead")))
            runs.append(ir.cast(ir.load(buffer, at, self.lanes, 1, mask), self.variant.type.scalar))
        return transposed(k, runs)


def _multiply_add(a: ir.Expr, b: ir.Expr, total: ir.Expr) -> ir.Expr:
    return ir.fma(a, b, total) if total.type.scalar.is_float else total + a * b
