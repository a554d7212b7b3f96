"""The two stages that read a matrix product's operands: rows of A, and panels of B."""

import functools

from ....ir import _dsl as ir
from ..._long_sums import LONGEST_UNCUT
from ..._plan import ceil_div
from ..shared import microkernel as micro
from ..shared import weight_sums
from ..shared.pack import PACKED
from ..shared.source import lanes_below
from .gemm_blocks import GemmStep, GemmVariant, Round
from .gemm_few_rows import PanelStreams
from .gemm_packing import pack_step
from .gemm_prefetch import Runs, Stream, line_of

_PITCH = LONGEST_UNCUT + 16  # words between staged rows, which the 16 spreads over the cache's sets
_COLUMN = 8  # elements in a staged column, which hold the rows of any tile


class RowsOfA:
    """Gives a tile its rows: where they lie, or converted and copied."""

    def __init__(self, k: ir.Builder, variant: GemmVariant) -> None:
        self._k = k
        self._variant = variant
        self._src, self._strides = variant.a.access.bind(k)
        self._pitch = _PITCH * variant.tile.depth
        self.buffer = self._src
        if variant.staged:
            rows = _COLUMN if variant.a_by_columns else variant.tile.rows
            self.buffer = k.allocate("a", variant.tile.staged, rows * self._pitch)
        self.column = (lambda word: word * _COLUMN) if variant.a_by_columns else None

    def start(self, i: ir.Expr, piece: GemmStep, first: ir.Expr, r: ir.Value) -> ir.Expr:
        """Where row `r` of the tile that begins at row `first` lies in `buffer`, in piece `i`."""
        if not self._variant.staged:
            return self._row(piece, first + r)
        skipped = i * self._k.argument("depth") * self._variant.tile.depth
        return skipped * _COLUMN + r if self.column else skipped + r * self._pitch

    def stage(self, this: Round, first: ir.Expr, height: ir.Expr) -> None:
        if not self._variant.staged:
            return
        with this.each_piece() as (i, piece):
            to = self._k.let("to", self.start(i, piece, first, 0))
            if self._variant.a_by_columns:
                self._stage_columns(piece, first, to)
            else:
                self._stage_rows(piece, first, height, to)

    def _stage_rows(self, piece: GemmStep, first: ir.Expr, height: ir.Expr, to: ir.Expr) -> None:
        k = self._k
        tile = self._variant.tile
        with k.loop("r", height) as r:
            start = self._row(piece, first + r)
            with k.loop("c", piece.words * tile.depth, step=tile.lanes) as c:
                column = piece.first * tile.depth + c
                mask = lanes_below(column, tile.lanes, k.argument("inner"), self._variant.ragged_k)
                at = start + c * self._strides[-1]
                value = self._variant.a.read(k, at, ir.Type(tile.staged, tile.lanes), column, mask)
                k.store(self.buffer, to + r * self._pitch + c, value)

    def _stage_columns(self, piece: GemmStep, first: ir.Expr, to: ir.Expr) -> None:
        """The microkernel reads A element by element, so the columns need no transposing."""
        k = self._k
        start = self._row(piece, first)
        mask = lanes_below(piece.block.top + first, _COLUMN, k.argument("m"))
        with k.group(ir.MASK_GROUP), k.loop("c", piece.words) as c:
            at = k.let("at", start + c * self._strides[-1])
            k.run("dn_prefetch_far", ir.address(self._src, at + 2 * line_of(self._src)))
            column = ir.load(self._src, at, _COLUMN, 1, mask)
            k.store(self.buffer, to + c * _COLUMN, ir.cast(column, self.buffer.scalar))

    def prefetch(
        self, step: GemmStep, ahead: GemmStep, first: ir.Expr, panel: ir.Expr
    ) -> Stream | None:
        """Each panel prefetches a row of the tile that begins at row `first`.

        After the last tile of a step comes the first of the step `ahead`.
        """
        if not self._variant.a.is_dense:
            return None
        k = self._k
        tile = self._variant.tile

        def start(r: ir.Expr) -> ir.Expr:
            same_step = first < step.block.rows
            return ir.select(same_step, self._row(step, first + r), self._row(ahead, r))

        rows = Runs(self._src, start, k.argument("prefetched_rows"), step.words * tile.depth)
        panels = step.block.panels
        if not self._variant.b:  # the loop is busy with the weights, and A is usually cached
            rows.fetch(k, panel, panels)
            return None
        rows.fetch(k, panel + panels, panels)
        row = k.let("next_row", start(ir.minimum(panel, tile.rows - 1)))
        # The compiler finds that this cursor is the loop's own counter, which saves a register.
        return Stream(self._src, row, k.mutable("passed", 0), ir.index(tile.unroll * tile.depth))

    def _row(self, step: GemmStep, row: ir.Expr) -> ir.Expr:
        """Where a row of the block starts in A. Rows past the last repeat it."""
        row = step.block.top + ir.minimum(row, step.block.rows - 1)
        column = step.first * self._variant.tile.depth
        return self._k.let("row", ir.dot([*step.a, row, column], self._strides))


class PanelsOfB:
    """Gives the tiles of a round their panels, which it packs unless that was done beforehand."""

    def __init__(self, k: ir.Builder, variant: GemmVariant, worker: ir.Expr) -> None:
        self._k = k
        self._variant = variant
        self._tile = variant.tile
        self._worker = worker
        self.buffer = k.buffer("block" if variant.b else PACKED, variant.tile.scalar)
        is_compensated = variant.a.is_compensated(self._tile.instruction)
        self._zero = variant.a.staged_zero(k) if is_compensated else None

    def start(self, i: ir.Expr, piece: GemmStep, panel: ir.Expr) -> ir.Expr:
        """Where a panel of a round's piece `i` lies in `buffer`."""
        k = self._k
        width = self._tile.width
        if self._variant.b:  # one spare word staggers the panels over the cache's sets
            words = panel * (k.argument("round_pieces") * k.argument("depth") + 1)
            words += i * k.argument("depth")
            return self._worker * k.argument("block_size") + words * width
        matrix = ir.dot(piece.b, k.arguments("packed_stride", len(piece.b)))
        column = piece.block.left + panel * width
        return matrix + column * k.argument("words") + piece.first * width

    def prepare(self, this: Round) -> None:
        """Packs the round's panels, and works out their compensation."""
        k = self._k
        if self._variant.b:
            with this.each_piece() as (i, piece):
                start = functools.partial(self.start, i, piece)
                pack_step(k, self._variant, piece, self.buffer, start)
        if self._zero is not None:
            with k.loop("panel", this.head.block.panels) as panel:
                row = self._compensation_of(this, panel, self._zero)
                micro.store_sums(k, self._tile, row, *self._compensation(panel))

    def compensate(self, sums: micro.Sums, panel: ir.Expr) -> None:
        if self._zero is not None:
            micro.compensate(self._k, self._tile, sums, *self._compensation(panel))

    def prefetch(self, ahead: GemmStep, number: ir.Expr, panel: ir.Expr) -> Stream | None:
        """The share of the step `ahead` that falls to one panel of the tile of this `number`."""
        if self._variant.b:
            return self._prefetch_source(ahead, number * self._k.argument("panels") + panel)
        k, tile = self._k, self._tile
        word = ir.minimum(number * k.argument("share"), ahead.words)
        start = self.start(ir.index(0), ahead, ir.minimum(panel, ahead.block.panels - 1))
        cursor = k.mutable("ahead", start + word * tile.width)
        # Lines that are skipped arrive late. With three tiles or more, it skips none.
        lines = ceil_div(tile.prefetch_rate(tiles=3), line_of(self.buffer))
        return Stream(self.buffer, ir.index(0), cursor, k.argument("rate"), lines)

    def streams(self, step: GemmStep) -> PanelStreams:
        """As `prefetch`, for all the panels of a step together."""
        first = self.start(ir.index(0), step, ir.index(0))
        return PanelStreams.of(self._k, self._tile, first, step.block.panels)

    def _prefetch_source(self, ahead: GemmStep, call: ir.Expr) -> Stream | None:
        """A step's last calls take one run each. Earlier ones would be evicted before their use."""
        k, b = self._k, self._variant.b
        if b is None or not (b.is_dense or self._variant.b_by_columns):
            return None
        buffer, strides = b.access.bind(k)
        corner = ir.dot([*ahead.b, ahead.first * self._tile.depth, ahead.block.left], strides)
        calls, count = k.argument("calls", low=1), k.argument("runs")

        def start(run: ir.Expr) -> ir.Expr:
            return corner + run * k.argument("run_stride")

        Runs(buffer, start, count, k.argument("run_length")).fetch(k, call + calls, calls)
        run = ir.maximum(call - ir.maximum(calls - count, 0), 0)
        lines = ceil_div(self._tile.prefetch_rate(tiles=6), line_of(self.buffer))
        return Stream(
            buffer, ir.index(0), k.mutable("ahead", start(run)), k.argument("rate"), lines
        )

    def _compensation_of(self, this: Round, panel: ir.Expr, zero: ir.Expr) -> micro.Sums:
        k, tile = self._k, self._tile
        row = micro.new_sums(k, tile, 1)
        with this.each_piece() as (i, piece):
            start = self.start(i, piece, panel)
            if self._variant.b:
                micro.add_compensation(k, tile, row, zero, self.buffer, start, piece.words)
            else:  # a product's first step takes it for all the steps
                is_first = ir.equal(piece.first, 0) & (piece.words > 0)
                column = start // ir.maximum(k.argument("words"), 1)
                (own,) = weight_sums.compensation(k, tile, zero, column, is_first)
                for total, part in zip(row[0], own, strict=True):
                    k.assign(total, total + part)
        return row

    def _compensation(self, panel: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        at = self._worker * self._k.argument("compensation_size") + panel * self._tile.width
        return self._k.buffer("compensation", self._tile.scalar), at
