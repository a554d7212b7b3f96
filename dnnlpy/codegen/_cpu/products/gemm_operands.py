"""The two stages that read a matrix product's operands: rows of A, and panels of B."""

import functools
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._long_sums import BLOCK
from ..shared import jobs, weight_sums
from ..shared import microkernel as micro
from ..shared.microkernel import LINE_BYTES, Prefetch, Tile
from ..shared.pack import PACKED, load_words, word
from ..shared.source import Source, lanes_below
from ..shared.transpose import transposed
from .gemm_few_rows import PanelStreams

_PITCH = BLOCK + 16  # words between staged rows; with a power of two they would share cache sets


class GemmVariant(NamedTuple):
    batch_rank: int
    summing: bool  # the result is the sum of several products
    picked: tuple[str, ...]  # which of "src" and "weights" have offsets
    tile: Tile
    a: Source
    b: Source | None  # None where it is packed already
    b_by_columns: bool  # each column of B is dense, as in the weights of a linear layer
    fusion: Fusion
    staged: bool  # the tile reads a copy of A's rows
    ragged_k: bool
    ragged_n: bool


class GemmBlock(NamedTuple):
    """The part of the result that a job computes."""

    batch: list[ir.Expr]
    top: ir.Expr
    left: ir.Expr
    rows: ir.Expr
    panels: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, variant: GemmVariant, job: ir.Expr) -> "GemmBlock":
        *batch, outer, inner = jobs.unflatten(k, job, k.arguments("count", variant.batch_rank + 2))
        # With packed weights a worker keeps to its rows, which it wrote in a model's layer before.
        band, chunk = (inner, outer) if variant.b else (outer, inner)
        top = k.let("top", band * k.argument("rows"))
        left = k.let("left", chunk * k.argument("panels") * variant.tile.width)
        rows = k.let("rows", ir.minimum(k.argument("rows"), k.argument("m") - top))
        remaining = ir.ceil_div(k.argument("n") - left, variant.tile.width)
        panels = k.let("panels", ir.minimum(k.argument("panels"), remaining))
        return cls(batch, top, left, rows, panels)


class GemmStep(NamedTuple):
    """A block's way through `words` words of the inner axis, from `first` on, in one product."""

    block: GemmBlock
    a: list[ir.Expr]  # the batch coordinates of the two matrices
    b: list[ir.Expr]
    first: ir.Expr
    words: ir.Expr

    @classmethod
    def of(
        cls, k: ir.Builder, variant: GemmVariant, block: GemmBlock, number: ir.Expr
    ) -> "GemmStep":
        """A step past the last has no words."""
        exists = number < k.argument("steps")
        term, part = jobs.unflatten(k, number, (0, k.argument("steps_per_term")))

        def matrix(name: str) -> list[ir.Expr]:
            if name not in variant.picked:
                return [term] if variant.summing else block.batch
            offsets = k.buffer(f"{name}_offsets", ir.Scalar.S64)
            return [k.let("picked", ir.load(offsets, term, mask=exists))]

        first = k.let("first_word", part * k.argument("depth"))
        words = ir.minimum(k.argument("depth"), k.argument("words") - first)
        words = k.let("words", ir.select(exists, words, 0))
        return cls(block, matrix("src"), matrix("weights"), first, words)


class RowsOfA:
    """Gives a tile its rows: where they lie, or converted and copied."""

    def __init__(self, k: ir.Builder, variant: GemmVariant) -> None:
        self._k = k
        self._variant = variant
        self._src, self._strides = variant.a.access.bind(k)
        self._pitch = _PITCH * variant.tile.depth
        self.buffer = self._src
        if variant.staged:
            self.buffer = k.allocate("a", variant.tile.staged, variant.tile.rows * self._pitch)

    def start(self, step: GemmStep, first: ir.Expr, r: ir.Value) -> ir.Expr:
        """Where row `r` of the tile that begins at row `first` lies in `buffer`."""
        return ir.index(r * self._pitch) if self._variant.staged else self._row(step, first + r)

    def stage(self, step: GemmStep, first: ir.Expr, height: ir.Expr) -> None:
        if not self._variant.staged:
            return
        k = self._k
        tile = self._variant.tile
        with k.loop("r", height) as r:
            start = self._row(step, first + r)
            with k.loop("c", step.words * tile.depth, step=tile.lanes) as c:
                column = step.first * tile.depth + c
                mask = lanes_below(column, tile.lanes, k.argument("inner"), self._variant.ragged_k)
                at = start + c * self._strides[-1]
                value = self._variant.a.read(k, at, ir.Type(tile.staged, tile.lanes), column, mask)
                k.store(self.buffer, r * self._pitch + c, value)

    def prefetch(self, step: GemmStep, following: GemmStep, first: ir.Expr, panel: ir.Expr) -> None:
        """Prefetches one panel's share of the tile that begins at row `first`.

        After the last tile of a step comes the first of the following one.
        """
        if not self._variant.a.is_dense:
            return
        k = self._k
        tile = self._variant.tile
        with k.loop("r", k.argument("prefetched_rows"), start=panel, step=step.block.panels) as r:
            same_step = first < step.block.rows
            row = ir.select(same_step, self._row(step, first + r), self._row(following, r))
            line = LINE_BYTES // self._src.scalar.size
            with k.loop("c", step.words * tile.depth, step=line) as c:
                k.run("dn_prefetch_far", ir.address(self._src, row + c))

    def _row(self, step: GemmStep, row: ir.Expr) -> ir.Expr:
        """Where a row of the block starts in A. Rows past the last repeat it."""
        row = step.block.top + ir.minimum(row, step.block.rows - 1)
        column = step.first * self._variant.tile.depth
        return self._k.let("row", ir.dot([*step.a, row, column], self._strides))


class PanelsOfB:
    """Gives the tiles of a step their panels, which it packs unless that was done beforehand."""

    def __init__(self, k: ir.Builder, variant: GemmVariant, worker: ir.Expr) -> None:
        self._k = k
        self._variant = variant
        self._tile = variant.tile
        self._worker = worker
        self.buffer = k.buffer("block" if variant.b else PACKED, variant.tile.scalar)
        is_compensated = variant.a.is_compensated(self._tile.instruction)
        self._zero = variant.a.staged_zero(k) if is_compensated else None

    def start(self, step: GemmStep, panel: ir.Expr) -> ir.Expr:
        """Where a panel of the step lies in `buffer`."""
        k = self._k
        width = self._tile.width
        if self._variant.b:  # one spare word staggers the panels over the cache's sets
            return (
                self._worker * k.argument("block_size") + panel * (k.argument("depth") + 1) * width
            )
        matrix = ir.dot(step.b, k.arguments("packed_stride", len(step.b)))
        return matrix + (step.block.left + panel * width) * k.argument("words") + step.first * width

    def prepare(self, step: GemmStep) -> None:
        """Packs the step's panels, and works out their compensation."""
        k = self._k
        tile = self._tile
        if b := self._variant.b:
            (self._pack_columns if self._variant.b_by_columns else self._pack)(b, step)
        if self._zero is None:
            return
        with k.loop("panel", step.block.panels) as panel:
            start = self.start(step, panel)
            if b:
                row = micro.new_sums(k, tile, 1)
                micro.add_compensation(k, tile, row, self._zero, self.buffer, start, step.words)
            else:  # a product's first step takes it for all the steps
                is_first = ir.equal(step.first, 0) & (step.words > 0)
                column = start // ir.maximum(k.argument("words"), 1)
                row = weight_sums.compensation(k, tile, self._zero, column, is_first)
            micro.store_sums(k, tile, row, *self._compensation(panel))

    def compensate(self, sums: micro.Sums, panel: ir.Expr) -> None:
        if self._zero is not None:
            micro.compensate(self._k, self._tile, sums, *self._compensation(panel))

    def prefetch_source(self, step: GemmStep, first: ir.Expr, count: ir.Expr) -> None:
        """Prefetches the rows of B that `count` words of the step will be packed from."""
        b = self._variant.b
        if b is None or not b.is_dense:
            return
        k = self._k
        depth = self._tile.depth
        buffer, strides = b.access.bind(k)
        end = ir.minimum(first + count, step.words)
        line = LINE_BYTES // buffer.scalar.size
        with (
            k.loop("r", end * depth, start=first * depth) as r,
            k.loop("c", step.block.panels * self._tile.width, step=line) as c,
        ):
            place = [*step.b, step.first * depth + r, step.block.left + c]
            k.run("dn_prefetch_far", ir.address(buffer, ir.dot(place, strides)))

    def cursor(self, step: GemmStep, panel: ir.Expr, first: ir.Expr) -> Prefetch | None:
        """Has the microkernel prefetch a panel that was packed beforehand, from word `first` on."""
        if self._variant.b:
            return None
        start = self.start(step, ir.minimum(panel, step.block.panels - 1))
        cursor = self._k.mutable("ahead", start + first * self._tile.width)
        return Prefetch(cursor, self._k.argument("rate"))

    def streams(self, step: GemmStep) -> PanelStreams:
        """As `cursor`, for all the panels of a step together."""
        return PanelStreams.of(
            self._k, self._tile, self.start(step, ir.index(0)), step.block.panels
        )

    def _compensation(self, panel: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        at = self._worker * self._k.argument("compensation_size") + panel * self._tile.width
        return self._k.buffer("compensation", self._tile.scalar), at

    def _pack(self, b: Source, step: GemmStep) -> None:
        k = self._k
        tile = self._tile
        extents = step.words, step.block.panels  # the loops follow the way B lies in memory
        with k.loops("pack", extents if b.is_dense else extents[::-1]) as pair:
            w, panel = pair if b.is_dense else reversed(pair)
            with k.loop("lane", tile.width, step=tile.lanes, unroll=tile.vectors) as lane:
                column = k.let("column", step.block.left + panel * tile.width + lane)
                mask = lanes_below(column, tile.lanes, k.argument("n"), self._variant.ragged_n)

                def element(i: int) -> ir.Expr:
                    row = (step.first + w) * tile.depth + i
                    inside = row < k.argument("inner") if i and self._variant.ragged_k else ir.TRUE
                    at = ir.dot([*step.b, row, column], b.strides(k))
                    return b.read(k, at, tile.type, column, mask, inside)

                to = self.start(step, panel) + w * tile.width + lane
                k.store(self.buffer, to, word(tile, element))

    def _pack_columns(self, b: Source, step: GemmStep) -> None:
        """Reads vectors down the columns, and transposes them. A step holds whole vectors."""
        k = self._k
        tile = self._tile
        buffer, strides = b.access.bind(k)
        with (
            k.loop("panel", step.block.panels) as panel,
            k.loop("lane", tile.width, step=tile.lanes) as lane,
            k.loop("word", step.words, step=tile.lanes) as w,
        ):
            column = k.let("column", step.block.left + panel * tile.width + lane)
            row = k.let("row", (step.first + w) * tile.depth)
            at = k.let("at", ir.dot([*step.b, 0, column], strides) + row)
            lines = []
            for i in range(tile.lanes):
                real = column + i < k.argument("n") if self._variant.ragged_n else ir.TRUE
                mask = functools.partial(self._rows_mask, row, real)
                lines.append(load_words(tile, buffer, at + i * strides[-1], mask))
            start = k.let("start", self.start(step, panel) + w * tile.width + lane)
            for i, line in enumerate(transposed(k, lines)):
                k.store(self.buffer, start + i * tile.width, line)

    def _rows_mask(self, row: ir.Expr, is_real: ir.Expr, skipped: int) -> ir.Expr:
        inner = self._k.argument("inner")
        return is_real & lanes_below(row + skipped, self._tile.lanes, inner, self._variant.ragged_k)
