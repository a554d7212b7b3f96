"""The stage that computes one block of a matrix product.

It goes through the sum in rounds. A round's panels of B lie in the second-level cache, and a few
rows of A at a time stay in the first while those panels stream by. Each round is summed from 0 and
then added to the block's partial sums, so a long sum stays accurate.
"""

from typing import NamedTuple

from ....ir import _dsl as ir
from ..._long_sums import BLOCKS_PER_CARRY, carry_stored
from ..shared import microkernel as micro
from ..shared.source import lanes_below
from . import gemm_few_rows as few_rows
from .gemm_blocks import GemmBlock, GemmVariant, Round
from .gemm_few_rows import PanelStreams
from .gemm_operands import PanelsOfB, RowsOfA
from .gemm_prefetch import Streams, line_of


class _RowTile(NamedTuple):
    number: ir.Expr
    first: ir.Expr  # of the block's rows
    height: ir.Expr


class GemmStage:
    """All its buffers and arguments are in the scope of the builder that it is given."""

    def __init__(self, k: ir.Builder, variant: GemmVariant, worker: ir.Expr) -> None:
        self._k = k
        self._variant = variant
        self._tile = variant.tile
        self._worker = worker
        self._a = RowsOfA(k, variant)
        self._b = PanelsOfB(k, variant, worker)
        self._finished = k.allocate("sums", self._tile.scalar, self._tile.rows * self._tile.width)

    def run(self, job: ir.Expr, following: ir.Expr) -> None:
        """Computes a job's block. `following` is the job that will probably come next."""
        k, variant = self._k, self._variant
        block = GemmBlock.of(k, variant, job)
        rounds = ir.index(1) if variant.sliced else k.argument("rounds", low=1)
        with k.loop("round", rounds) as number:
            last = k.let("last", number + 1 >= rounds)
            next_block = GemmBlock.of(k, variant, ir.select(last, following, job))
            ahead = Round.of(k, variant, next_block, ir.select(last, 0, number + 1))
            self._round(Round.of(k, variant, block, number), ahead, number, last)

    def _round(self, this: Round, ahead: Round, number: ir.Expr, last: ir.Expr) -> None:
        k, tile, block = self._k, self._tile, this.head.block
        self._b.prepare(this)
        most = 0 if self._variant.b or self._variant.summing else few_rows.most_rows(tile)
        are_few = k.let("are_few", block.rows <= most) if most else ir.FALSE
        streams = self._b.streams(ahead.head) if most else None
        tiles = k.mutable("tiles_done", 0)
        at = k.mutable("partial_at", self._worker * k.argument("partial_size"))
        with micro.row_tiles(k, tile, block.rows) as (first, height):
            if most:
                own_first, own_height = few_rows.row_tile(tile, block.rows, ir.equal(first, 0))
                first = k.let("first_row", ir.select(are_few, own_first, first))
                height = k.let("height", ir.select(are_few, own_height, height))
            rows = _RowTile(k.let("tile", tiles), first, height)
            self._a.stage(this, first, height)
            with k.loop("panel", block.panels) as panel:
                self._prefetch_partial(number, at)
                sums = micro.new_sums(k, tile, tile.rows)
                self._b.compensate(sums, panel)
                self._multiply(this, ahead, rows, panel, sums, are_few, streams)
                self._keep(sums, number, last, k.let("at", at))
                with k.when(last):
                    self._store(block, rows, k.let("left", block.left + panel * tile.width), sums)
                k.assign(at, at + tile.rows * tile.width)
            k.assign(tiles, tiles + 1)

    def _multiply(
        self, this: Round, ahead: Round, rows: _RowTile, panel: ir.Expr, sums: micro.Sums,
        are_few: ir.Expr, streams: PanelStreams | None,
    ) -> None:  # fmt: skip
        """Adds a round's products to a tile's sums. Rows that `are_few` prefetch by `streams`."""
        k, tile = self._k, self._tile
        with this.each_piece() as (i, piece):
            start = k.let("start", self._b.start(i, piece, panel))
            a_rows = [self._a.start(i, piece, rows.first, r) for r in range(tile.rows)]

            def multiply(height: int, prefetch: micro.Prefetch | None) -> None:
                micro.multiply_add(
                    k, tile, sums[:height], self._a.buffer,
                    a_rows[:height],
                    self._b.buffer, start, piece.words,
                    ragged=self._variant.ragged_k, prefetch=prefetch, column=self._a.column,
                )  # fmt: skip

            with k.when(~are_few):
                later = ahead.piece(i)
                both = Streams.of(
                    self._a.prefetch(piece, later, rows.first + rows.height, panel),
                    self._b.prefetch(later, rows.number, panel),
                )
                # Where many tiles share the prefetches, the full ones get a loop with fewer.
                single, suffices = both.with_single_lines() if both else (None, ir.FALSE)
                with k.when(suffices & ir.equal(rows.height, tile.rows)):
                    multiply(tile.rows, single)
                with k.otherwise():
                    micro.for_height(k, tile, rows.height, lambda height: multiply(height, both))
            if streams:
                with k.otherwise():
                    with k.when(ir.equal(rows.height, tile.rows)):
                        multiply(tile.rows, streams)
                    with k.otherwise():
                        multiply(few_rows.short_height(tile), streams)

    def _prefetch_partial(self, number: ir.Expr, at: ir.Expr) -> None:
        k, tile = self._k, self._tile
        partial = k.buffer("partial", tile.scalar)
        with k.when(number > 0):
            for line in range(0, tile.rows * tile.width, line_of(partial)):
                k.run("dn_prefetch", ir.address(partial, at + line))

    def _keep(self, sums: micro.Sums, number: ir.Expr, last: ir.Expr, at: ir.Expr) -> None:
        """Adds a round's sums to the partial sums. The last leaves the whole in the registers."""
        k, tile = self._k, self._tile
        partial, totals = (k.buffer(name, tile.scalar) for name in ("partial", "totals"))
        has_totals = number >= BLOCKS_PER_CARRY if tile.scalar.is_float else ir.FALSE
        with k.when(number > 0):
            micro.add_stored(k, tile, sums, partial, at)
        with k.when(last), k.when(has_totals):
            micro.add_stored(k, tile, sums, totals, at)
        with k.otherwise():
            micro.store_sums(k, tile, sums, partial, at)
            if tile.scalar.is_float:
                is_due = ir.equal((number + 1) % BLOCKS_PER_CARRY, 0)
                with k.when(is_due), k.loop("i", tile.rows * tile.width, step=tile.lanes) as i:
                    carry_stored(k, totals, partial, at + i, tile.lanes, has_totals)

    def _store(self, block: GemmBlock, rows: _RowTile, left: ir.Expr, sums: micro.Sums) -> None:
        """Puts a finished tile through the epilogue. Only a light one is written out in full."""
        k, tile = self._k, self._tile
        fusion, ragged = self._variant.fusion, self._variant.ragged_n
        height = k.let("height", ir.minimum(rows.height, block.rows - rows.first))

        def store(r: ir.Value, lane: int, total: ir.Expr, is_masked: bool) -> None:
            place = [*block.slice, *block.batch, block.top + rows.first + r, left + lane]
            mask = lanes_below(left + lane, tile.lanes, k.argument("n"), is_masked)
            fusion.store(k, total, fusion.offsets(k, place), mask)

        is_whole = left + tile.width <= k.argument("n") if ragged else ir.TRUE
        with k.when(is_whole if fusion.is_light else ir.FALSE):
            for r, row in enumerate(sums if fusion.is_light else ()):
                with k.when(height > r if r else ir.TRUE):
                    for v, total in enumerate(row):
                        store(r, v * tile.lanes, total, is_masked=False)
        with k.otherwise():
            micro.store_sums(k, tile, sums, self._finished, 0)
            with k.group(ir.MASK_GROUP), k.loop("r", height) as i:
                for lane in range(0, tile.width, tile.lanes):
                    store(
                        i, lane, ir.load(self._finished, i * tile.width + lane, tile.lanes), ragged
                    )
