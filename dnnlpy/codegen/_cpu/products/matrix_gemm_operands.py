"""The operands of a matrix product as AMX reads them: bands of A, and halves of panels of B."""

from ....ir import _dsl as ir
from ..matrix.product import Halves
from ..matrix.registers import SIDE
from ..matrix.rows import NO_LIMIT, ListedRows, choose_place
from ..shared import microkernel as micro
from ..shared import weight_sums
from ..shared.pack import PACKED, word
from ..shared.patch import Stager
from ..shared.source import lanes_below
from ..shared.transpose import transposed
from .gemm_blocks import GemmBlock, GemmStep, GemmVariant, Round
from .gemm_packing import pack_step

MAX_ROWS = 512  # of a job


class BandsOfA:
    """A job's rows: in place, or in this worker's patch with a round's pieces side by side."""

    def __init__(self, k: ir.Builder, variant: GemmVariant, worker: ir.Expr) -> None:
        self._k = k
        self._variant = variant
        self._tile = variant.tile
        self._strides = variant.a.strides(k)
        self._start = k.let("patch_start", worker * k.argument("patch_size"))
        self.buffer = k.buffer("patch", self._tile.staged)
        self.rows = ListedRows(k, MAX_ROWS)
        self._in_place, self.origin = choose_place(k, variant.a, self.buffer)

    def read(self, this: Round) -> None:
        k = self._k
        block = this.head.block
        with k.when(~self._in_place), this.each_piece() as (i, piece):
            stage = self._stage_columns if self._variant.a_by_columns else self._stage_rows
            stage(piece, k.let("to", self._start + self._staged_offset(i)))
        spacing = k.let(
            "spacing", ir.select(self._in_place, self._strides[-2], k.argument("pitch"))
        )
        start = k.let("start", ir.select(self._in_place, block.top * spacing, self._start))
        last_start = k.let("limit", ir.select(self._in_place, k.argument("last_band"), NO_LIMIT))
        with self.rows.listing(spacing), self.rows.stretch(start, block.rows, last_start):
            pass

    def offset(self, i: ir.Expr, piece: GemmStep) -> ir.Expr:
        """Where the round's piece `i` starts in each row."""
        own = ir.dot([*piece.a, 0, piece.first * self._tile.depth], self._strides)
        return self._k.let("offset", ir.select(self._in_place, own, self._staged_offset(i)))

    def _staged_offset(self, i: ir.Expr) -> ir.Expr:
        return i * self._k.argument("depth") * self._tile.depth

    def _stage_rows(self, piece: GemmStep, to: ir.Expr) -> None:
        k = self._k
        tile = self._tile
        first = k.let("first_column", piece.first * tile.depth)
        filled = k.let("filled", ir.ceil_div(piece.words, SIDE) * tile.matrix_depth)
        columns = k.let("columns", ir.minimum(filled, k.argument("inner") - first))
        part_size = k.argument("patch_part_size") if tile.in_parts else None
        stager = Stager(
            k, self._variant.a, first, columns, self.buffer, to, tile.lanes,
            self._variant.ragged_k, filled, part_size,
        )  # fmt: skip
        with k.loop("r", piece.block.rows) as r:
            at = k.let("at", ir.dot([*piece.a, piece.block.top + r, 0], self._strides))
            stager.stage_pixel(at, k.let("to", to + r * k.argument("pitch")), ir.TRUE)

    def _stage_columns(self, piece: GemmStep, to: ir.Expr) -> None:
        """Reads vectors down the columns, and transposes their pairs."""
        k = self._k
        tile = self._tile
        block = piece.block
        src = self._variant.a.access.bind(k)[0]
        square = k.allocate("square", tile.scalar, SIDE * SIDE)
        with k.loop("w", piece.words, step=SIDE) as w, k.loop("r", block.rows, step=SIDE) as r:
            with k.loop("i", SIDE) as i:

                def element(half: int) -> ir.Expr:
                    column = (piece.first + w + i) * tile.depth + half
                    at = ir.dot([*piece.a, block.top + r, column], self._strides)
                    mask = lanes_below(r, SIDE, block.rows) & (column < k.argument("inner"))
                    return ir.cast(ir.load(src, at, SIDE, mask=mask), tile.scalar)

                k.store(square, i * SIDE, word(tile, element))
            lines = transposed(k, [ir.load(square, i * SIDE, SIDE) for i in range(SIDE)])
            for row, line in enumerate(lines):
                at = k.let("at", to + (r + row) * k.argument("pitch") + w * tile.depth)
                for lane in (0, SIDE // 2):
                    pairs = ir.shuffle(line, *range(lane, lane + SIDE // 2))
                    k.store(
                        self.buffer, at + 2 * lane, ir.bitcast(pairs, ir.Type(tile.staged, SIDE))
                    )


class HalvesOfB:
    """A job's panels: packed beforehand, or by this worker with a round's pieces in a row."""

    def __init__(self, k: ir.Builder, variant: GemmVariant, worker: ir.Expr) -> None:
        self._k = k
        self._variant = variant
        self._tile = variant.tile.packed
        self._worker = worker
        self.buffer = k.buffer("block" if variant.b else PACKED, self._tile.scalar)
        is_compensated = variant.a.is_compensated(self._tile.instruction)
        self._zero = variant.a.staged_zero(k) if is_compensated else None

    def pack(self, this: Round) -> None:
        if self._variant.b is None:
            return
        k = self._k
        block = this.head.block
        in_halves = block._replace(panels=k.let("halves", self._count(block)))
        narrow = self._variant._replace(tile=self._tile)
        with this.each_piece() as (i, piece):

            def start(half: ir.Expr) -> ir.Expr:
                return self._half(block, half) + self.word(i, piece) * SIDE

            pack_step(k, narrow, piece._replace(block=in_halves), self.buffer, start)
            with (
                k.loop("half", in_halves.panels) as half,
                k.loop("w", ir.ceil_div(piece.words, SIDE) * SIDE, start=piece.words) as w,
            ):
                k.store(self.buffer, start(half) + w * SIDE, ir.Const(0, self._tile.type))

    def halves(self, block: GemmBlock, panel: ir.Expr) -> Halves:
        numbers = 2 * panel, ir.minimum(2 * panel + 1, self._count(block) - 1)
        return Halves(*(self._k.let("half", self._half(block, number)) for number in numbers))

    def word(self, i: ir.Expr, piece: GemmStep) -> ir.Expr:
        """How far the round's piece `i` lies past the start of each half."""
        k = self._k
        if self._variant.b:
            return i * k.argument("depth")
        matrix = ir.dot(piece.b, k.arguments("packed_stride", len(piece.b)))
        return k.let("word", matrix // SIDE + piece.first)

    def following(
        self, head: GemmStep, panel: ir.Expr, ends: ir.Expr, ahead: GemmStep
    ) -> Halves | None:
        """That panel of `head`. Where the block `ends` before it, the first one of `ahead`."""
        if self._variant.b:
            return None
        own, other = (
            [
                half + self.word(ir.index(0), piece) * SIDE
                for half in self.halves(piece.block, number)
            ]
            for piece, number in ((head, panel), (ahead, ir.index(0)))
        )
        pairs = zip(other, own, strict=True)
        return Halves(*(self._k.let("following", ir.select(ends, a, b)) for a, b in pairs))

    def initial_sums(self, this: Round, halves: Halves) -> ir.Buffer | None:
        """Less the compensation. Weights that are packed beforehand take a whole term's at once."""
        if self._zero is None:
            return None
        k = self._k
        tile = self._tile
        initial = k.allocate("initial_sums", tile.scalar, 2 * SIDE)
        for lane, half in zip((0, SIDE), halves, strict=True):
            total = k.mutable("initial", ir.Const(0, tile.type))
            with this.each_piece() as (i, piece):
                start = k.let("start", half + self.word(i, piece) * SIDE)
                if self._variant.b:
                    row = micro.new_sums(k, tile, 1)
                    micro.add_compensation(
                        k, tile, row, self._zero, self.buffer, start, piece.words
                    )
                else:
                    is_first = ir.equal(piece.first, 0) & (piece.words > 0)
                    column = start // ir.maximum(k.argument("padded_words"), 1)
                    row = weight_sums.compensation(k, tile, self._zero, column, is_first)
                k.assign(total, total - row[0][0])
            k.store(initial, lane, total)
        return initial

    def _count(self, block: GemmBlock) -> ir.Expr:
        """The block's number of halves."""
        return ir.minimum(2 * block.panels, ir.ceil_div(self._k.argument("n") - block.left, SIDE))

    def _half(self, block: GemmBlock, number: ir.Expr) -> ir.Expr:
        k = self._k
        if self._variant.b:  # one spare word staggers the halves over the cache's sets
            words = k.argument("round_pieces") * k.argument("depth") + 1
            return self._worker * k.argument("block_size") + number * words * SIDE
        return (block.left + number * SIDE) * k.argument("padded_words")
