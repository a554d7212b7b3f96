"""The stage that computes one block of a matrix product.

It goes through the inner axis in steps. A step's panels of B lie in the second-level cache, and a
few rows of A at a time stay in the first while those panels stream by. Each step is summed from 0
and then added to the block's partial sums, so a long sum stays accurate.
"""

from ....ir import _dsl as ir
from ..._long_sums import BLOCKS_PER_CARRY, carry_stored
from ..shared import microkernel as micro
from ..shared.source import lanes_below
from . import gemm_few_rows as few_rows
from .gemm_blocks import GemmBlock, GemmStep, GemmVariant
from .gemm_few_rows import PanelStreams
from .gemm_operands import PanelsOfB, RowsOfA


class GemmStage:
    """All its buffers and arguments are in the scope of the builder that it is given."""

    def __init__(self, k: ir.Builder, variant: GemmVariant, worker: ir.Expr) -> None:
        self._k = k
        self._variant = variant
        self._tile = variant.tile
        self._worker = worker
        self._a = RowsOfA(k, variant)
        self._b = PanelsOfB(k, variant, worker)
        self._partial = k.buffer("partial", self._tile.scalar)
        self._finished = k.allocate("sums", self._tile.scalar, self._tile.rows * self._tile.width)

    def run(self, job: ir.Expr, following: ir.Expr) -> None:
        """Computes a job's block. `following` is the job that will probably come next."""
        k = self._k
        variant = self._variant
        block = GemmBlock.of(k, variant, job)
        steps = k.argument("steps")
        # An empty sum still takes one step, of no words, to store its result.
        with k.loop("step", ir.maximum(steps, 1)) as number:
            last = k.let("last", number + 1 >= steps)
            if variant.b:
                ahead = GemmStep.of(k, variant, block, number + 1)
            else:  # packed weights stream from memory, so the next job's are prefetched as well
                next_block = GemmBlock.of(k, variant, ir.select(last, following, job))
                ahead = GemmStep.of(k, variant, next_block, ir.select(last, 0, number + 1))
            self._step(GemmStep.of(k, variant, block, number), ahead, number, last)

    def _step(self, step: GemmStep, ahead: GemmStep, number: ir.Expr, last: ir.Expr) -> None:
        k = self._k
        tile = self._tile
        block = step.block
        self._b.prepare(step)
        # Each tile of rows prefetches its share of the words of the step ahead.
        share = k.let("share", ir.ceil_div(ahead.words, ir.ceil_div(block.rows, tile.rows)))
        fetched = k.mutable("fetched", 0)
        most = 0 if self._variant.b else few_rows.most_rows(tile)
        are_few = k.let("are_few", block.rows <= most) if most else ir.FALSE
        streams = self._b.streams(ahead) if most else None
        with micro.row_tiles(k, tile, block.rows) as (first, height):
            if most:
                own_first, own_height = few_rows.row_tile(tile, block.rows, ir.equal(first, 0))
                first = k.let("first_row", ir.select(are_few, own_first, first))
                height = k.let("height", ir.select(are_few, own_height, height))
            self._a.stage(step, first, height)
            self._b.prefetch_source(ahead, fetched, share)
            with k.loop("panel", block.panels) as panel:
                self._a.prefetch(step, ahead, first + height, panel)
                at = k.let("at", (first * block.panels + panel * height) * tile.width)
                partial_at = k.let("partial_at", self._worker * k.argument("partial_size") + at)
                left = k.let("left", block.left + panel * tile.width)

                def multiply(rows: int, streams: PanelStreams | None = None) -> None:
                    word = ir.minimum(fetched, ahead.words)
                    sums = micro.new_sums(k, tile, rows)
                    self._b.compensate(sums, panel)
                    micro.multiply_add(
                        k, tile, sums, self._a.buffer,
                        [self._a.start(step, first, r) for r in range(rows)],
                        self._b.buffer, k.let("start", self._b.start(step, panel)), step.words,
                        ragged=self._variant.ragged_k,
                        prefetch=streams or self._b.cursor(ahead, panel, word),
                    )  # fmt: skip
                    self._keep(sums, number, last, partial_at)

                if streams:
                    with k.when(~are_few):
                        micro.for_height(k, tile, height, multiply)
                    for rows in (few_rows.short_height(tile), tile.rows):
                        with k.when(are_few & ir.equal(height, rows)):
                            multiply(rows, streams)
                else:
                    micro.for_height(k, tile, height, multiply)
                if tile.scalar.is_float:
                    self._carry(number, last, at, height)
                with k.when(last):
                    self._store(block, first, height, left)
            k.assign(fetched, fetched + share)

    def _keep(self, sums: micro.Sums, number: ir.Expr, last: ir.Expr, at: ir.Expr) -> None:
        """Adds a step's sums to the partial sums."""
        k = self._k
        with k.when(number > 0):
            micro.add_stored(k, self._tile, sums, self._partial, at)
        with k.when(last):
            micro.store_sums(k, self._tile, sums, self._finished, 0)
        with k.otherwise():
            micro.store_sums(k, self._tile, sums, self._partial, at)

    def _carry(self, number: ir.Expr, last: ir.Expr, at: ir.Expr, height: ir.Expr) -> None:
        """Carries a tile's partial sums into their totals, and at the end adds those back."""
        k = self._k
        lanes = self._tile.lanes
        size = height * self._tile.width
        totals = k.buffer("totals", self._tile.scalar)
        start = self._worker * k.argument("partial_size") + at
        has_totals = number >= BLOCKS_PER_CARRY
        with k.when(last & has_totals), k.loop("i", size, step=lanes) as i:
            total = ir.load(totals, start + i, lanes) + ir.load(self._finished, i, lanes)
            k.store(self._finished, i, total)
        is_due = ~last & ir.equal((number + 1) % BLOCKS_PER_CARRY, 0)
        with k.when(is_due), k.loop("i", size, step=lanes) as i:
            carry_stored(k, totals, self._partial, start + i, lanes, has_totals)

    def _store(self, block: GemmBlock, first: ir.Expr, height: ir.Expr, left: ir.Expr) -> None:
        """Puts a finished tile through the epilogue."""
        k = self._k
        tile = self._tile
        fusion = self._variant.fusion
        with k.group(ir.MASK_GROUP), k.loop("r", ir.minimum(height, block.rows - first)) as r:
            for lane in range(0, tile.width, tile.lanes):
                total = ir.load(self._finished, r * tile.width + lane, tile.lanes)
                offsets = fusion.offsets(k, [*block.batch, block.top + first + r, left + lane])
                mask = lanes_below(left + lane, tile.lanes, k.argument("n"), self._variant.ragged_n)
                fusion.store(k, total, offsets, mask)
