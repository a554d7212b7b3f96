"""The two stages that read a matrix product's operands: rows of A, and panels of B."""

import functools

from ....ir import _dsl as ir
from ..._long_sums import BLOCK
from ..shared import microkernel as micro
from ..shared import weight_sums
from ..shared.microkernel import LINE_BYTES, Prefetch
from ..shared.pack import PACKED
from ..shared.source import lanes_below
from .gemm_blocks import GemmStep, GemmVariant
from .gemm_few_rows import PanelStreams
from .gemm_packing import pack_step

_PITCH = BLOCK + 16  # words between staged rows; with a power of two they would share cache sets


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
            pack_step(k, self._variant, step, self.buffer, functools.partial(self.start, step))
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
