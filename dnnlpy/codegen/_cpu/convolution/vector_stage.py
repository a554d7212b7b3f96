"""The stage of a direct convolution on vector registers."""

import functools

from ....ir import _dsl as ir
from ..._long_sums import PRODUCT_BLOCK, BlockedSums
from ..shared import jobs, large_pairs
from ..shared import microkernel as micro
from ..shared.microkernel import Prefetch
from ..shared.walk import Walk
from .direct_stage import MAX_LISTED, DirectStage, DirectVariant
from .sinks import Columns


class VectorStage(DirectStage):
    def __init__(
        self, k: ir.Builder, variant: DirectVariant, worker: ir.Expr, capacity: int
    ) -> None:
        super().__init__(k, variant, worker, capacity)
        self.listing = self._list_words() if variant.listed else None

    def compute(self, box: list[Walk], panel: ir.Expr, shift: ir.Value = 0) -> None:
        k = self.k
        tile = self.tile
        k.run("dn_free_registers")  # an earlier stage's masks would displace a sum
        group, own = self._group_of(panel)
        first_channel = k.let("first_channel", group * k.argument("in_channels"))
        weights = self._weights(panel, group, own)
        prefetch = self._prefetch_after(panel)
        pixels = k.let("pixels", self.pixels)
        column = self._packed_column(group, own)
        compensation = self._stored_compensation(weights, column)
        columns = Columns(group, k.let("column", own * tile.width), ir.index(shift))
        with k.group(ir.MASK_GROUP), micro.row_tiles(k, tile, pixels) as (first, height):

            def multiply(rows: int) -> None:
                self.sink.prefetch(first, rows, columns)
                starts = (ir.load(self.rows, first + r) + first_channel for r in range(rows))
                named = [k.let("row", start) for start in starts]
                sums = micro.new_sums(k, tile, rows)
                if compensation is not None:
                    micro.compensate(k, tile, sums, compensation, 0)
                if tile.instruction.needs_small_weights:
                    self._add_large_pairs(sums, named, column)
                self._multiply_add(sums, named, weights, prefetch)
                self.sink.take(sums, first, pixels, columns)

            micro.for_height(k, tile, height, multiply)
            self.sink.end_tile(first, ir.minimum(height, pixels - first), columns)
        self.sink.end_box(box, columns)

    def _make_room_for_rows(self, capacity: int) -> None:
        self.pixels = self.k.mutable("pixels", 0)
        self.rows = self.k.allocate("rows", ir.Scalar.S64, capacity + self.tile.rows)

    def _read_rows(self, box: list[Walk], shift: ir.Value) -> None:
        k = self.k
        start = self._stage(box, shift) if self.variant.staged else self._in_place(box) + shift
        pitches = k.arguments("result_pitch", len(box))
        k.assign(self.pixels, 0)
        with k.loops("j", [walk.length for walk in box]) as j:
            k.store(self.rows, self.pixels, start + ir.dot(j, pitches))
            self.sink.locate(self.pixels, list(map(Walk.result, box, j)))
            k.assign(self.pixels, self.pixels + 1)
        with k.loop("spare", self.tile.rows) as spare:  # a tile may reach past the last pixel
            k.store(self.rows, self.pixels + spare, start)
            self.sink.locate(self.pixels + spare, [walk.dst for walk in box])

    def _weights(self, panel: ir.Expr, group: ir.Expr, own: ir.Expr) -> ir.Expr:
        """Where the panel starts in the packed weights."""
        k = self.k
        slices = self.variant.slices
        if slices == 1:
            return panel * k.argument("panel_size")
        packed = group * k.argument("packed_group_panels") + own // slices
        return k.let("weights", packed * k.argument("panel_size") + own % slices * self.tile.width)

    def _prefetch_after(self, panel: ir.Expr) -> Prefetch | None:
        if self.variant.slices > 1:  # the next panel is then another worker's
            return None
        k = self.k
        following = ir.select(panel + 1 < k.argument("panels"), panel + 1, 0)
        cursor = k.mutable("ahead", following * k.argument("panel_size"))
        return Prefetch(cursor, k.argument("rate"))

    def _packed_column(self, group: ir.Expr, own: ir.Expr) -> ir.Expr:
        """The panel's first column, among those of all the packed panels."""
        return group * self.k.argument("packed_group_panels") * self.pitch + own * self.tile.width

    def _stored_compensation(self, weights: ir.Expr, column: ir.Expr) -> ir.Buffer | None:
        if self.zero is None:
            return None
        k = self.k
        stored = k.allocate("compensation", self.tile.scalar, self.tile.width)
        micro.store_sums(k, self.tile, self._compensation(weights, column), stored, 0)
        return stored

    def _list_words(self) -> ir.Buffer:
        """For each word of a panel, how far its elements lie in the patch from the first word's."""
        k = self.k
        listing = k.allocate("listing", ir.Scalar.S64, MAX_LISTED)
        with self._runs() as (distance, first), k.loop("word", self.words) as word:
            within = word * self.tile.depth
            if self.variant.patch_planes:
                tap, channel = jobs.unflatten(k, word, (0, k.argument("channels")))
                within = tap + channel * k.argument("plane_size")
            k.store(listing, first + word, distance + within)
        return listing

    def _add_large_pairs(self, sums: micro.Sums, rows: list[ir.Expr], column: ir.Expr) -> None:
        k = self.k
        add = functools.partial(large_pairs.add_listed, k, self.tile, sums, self.a, rows, column)
        if self.listing:
            add((0, k.argument("panel_words")), functools.partial(ir.load, self.listing))
            return
        with self._runs() as (distance, first):
            depth = self.tile.depth
            add((first, first + self.words), lambda word: distance + (word - first) * depth)

    def _multiply_add(
        self, sums: micro.Sums, rows: list[ir.Expr], weights: ir.Expr, prefetch: Prefetch | None
    ) -> None:
        k = self.k
        add = functools.partial(micro.multiply_add, k, self.tile, sums, self.a, pitch=self.pitch)
        if self.listing:  # were this unrolled, the compiler would load too early, and spill
            column = functools.partial(ir.load, self.listing)
            add(rows, self.b, weights, k.argument("panel_words"), unrolled=False, column=column)
            return
        registers = [total for row in sums for total in row]
        blocks = BlockedSums(k, registers, PRODUCT_BLOCK, self.variant.long)
        ragged = self.variant.ragged_run
        with self._runs() as (distance, first), blocks.pieces(first, self.words) as (done, words):
            starts = [k.let("row", row + distance + done * self.tile.depth) for row in rows]
            at = k.let("at", weights + (first + done) * self.pitch)
            add(starts, self.b, at, words, ragged=ragged, prefetch=prefetch)
        blocks.finish()
