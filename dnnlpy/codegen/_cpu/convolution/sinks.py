"""Where the sums of a direct convolution go: through the epilogue, to the result.

A stage calls `locate` for each pixel of a box. Then, for each panel, it calls `prefetch`, `take`
and `end_tile` for each tile of the microkernel, and at last `end_box`. On AMX it calls
`end_locating` once, and `take_row` for each pixel in place of the three calls for a tile.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..matrix.product import prefetch_row
from ..shared import microkernel as micro
from ..shared import planes
from ..shared.microkernel import Tile
from ..shared.source import lanes_below
from ..shared.walk import Walk


class Columns(NamedTuple):
    """The result's channels that one panel gives."""

    group: ir.Expr
    first: ir.Expr  # within the group
    shift: ir.Expr  # is added to the offsets in "dst"

    def channel(self, k: ir.Builder) -> ir.Expr:
        return self.group * k.argument("out_channels") + self.first


class ChannelSink:
    """For a result whose channels lie together. Each tile is stored as soon as it is summed."""

    def __init__(
        self, k: ir.Builder, fusion: Fusion, tile: Tile, capacity: int, ragged: bool
    ) -> None:
        self.k = k
        self.fusion = fusion
        self.tile = tile
        self.ragged = ragged
        # A short epilogue is written out for each row of registers. For a long one, a loop over
        # stored sums builds faster and runs as fast.
        self.in_registers = fusion.is_light and not ragged
        self.sums = k.allocate("sums", tile.scalar, tile.rows * tile.width)
        self.places = {  # each pixel's offset in each of the epilogue's tensors
            name: k.allocate("places", ir.Scalar.S64, capacity + tile.rows)
            for name in fusion.varying
        }

    def locate(self, pixel: ir.Expr, position: Sequence[ir.Expr]) -> None:
        offsets = self.fusion.offsets(self.k, [position[0], 0, *position[1:]])
        for name, table in self.places.items():
            self.k.store(table, pixel, offsets[name])

    def prefetch(self, first: ir.Expr, rows: int, columns: Columns) -> None:
        """The epilogue's operands. Their lines lie too far apart for a hardware prefetcher."""
        k = self.k
        operands = [a for a in self.fusion.tensors[1:] if a.name in self.places]
        for r in range(rows):
            for access in (a for a in operands if a.strides[1] == 1):
                buffer = access.bind(k)[0]
                at = ir.load(self.places[access.name], first + r) + columns.channel(k)
                for lane in range(0, self.tile.width, micro.LINE_BYTES // buffer.scalar.size):
                    k.run("dn_prefetch", ir.address(buffer, at + lane))

    def take(self, sums: micro.Sums, first: ir.Expr, pixels: ir.Expr, columns: Columns) -> None:
        if not self.in_registers:
            micro.store_sums(self.k, self.tile, sums, self.sums, 0)
            return
        for r, totals in enumerate(sums):
            with self.k.when(ir.TRUE if len(sums) == self.tile.rows else first + r < pixels):
                self._store(self.fusion, first + r, totals, columns)

    def end_tile(self, first: ir.Expr, rows: ir.Expr, columns: Columns) -> None:
        if self.in_registers:
            return
        tile = self.tile
        fusion = self.fusion.holding_scalars(self.k, tile.lanes)
        with self.k.loop("r", rows) as r:
            lanes = range(0, tile.width, tile.lanes)
            totals = [ir.load(self.sums, r * tile.width + lane, tile.lanes) for lane in lanes]
            self._store(fusion, first + r, totals, columns)

    def end_locating(self, pixels: ir.Expr) -> None:
        """Gives the spare places after the last pixel those of the next panel's first pixels."""
        k = self.k
        distances = self.fusion.along_lanes(k, {}, self.tile.width)
        with k.loop("spare", self.tile.rows) as spare:
            for name, table in self.places.items():
                k.store(table, pixels + spare, ir.load(table, spare) + distances[name])

    def take_row(self, sums: Sequence[ir.Expr], pixel: ir.Expr, columns: Columns) -> None:
        """It also prefetches for the same row of the next tile, whose lines would each miss."""
        k = self.k
        for access in self.fusion.tensors:
            if access.name in self.places and access.strides[1] == 1:
                at = ir.load(self.places[access.name], pixel + self.tile.rows) + columns.channel(k)
                prefetch_row(k, access, at + columns.shift * (access.name == "dst"), self.tile)
        self._store(self.fusion, pixel, sums, columns)

    def end_box(self, box: list[Walk], columns: Columns) -> None:
        """Nothing is left to store."""

    def _store(
        self, fusion: Fusion, pixel: ir.Expr, sums: Sequence[ir.Expr], columns: Columns
    ) -> None:
        k = self.k
        tile = self.tile
        end = k.argument("out_channels")
        places = {name: k.let("place", ir.load(at, pixel)) for name, at in self.places.items()}
        offsets = fusion.along_lanes(k, places, columns.channel(k))
        offsets["dst"] += columns.shift
        lanes = range(0, tile.width, tile.lanes)
        masks = [lanes_below(columns.first + lane, tile.lanes, end, self.ragged) for lane in lanes]
        if not (tile.matrix and self.ragged):
            fusion.store_adjacent(k, sums, offsets, masks)
            return
        for lane, total, mask in zip(lanes, sums, masks, strict=True):  # AMX has no narrower tile
            with k.when(columns.first + lane < end if lane else ir.TRUE):
                fusion.store(k, total, fusion.along_lanes(k, offsets, lane), mask)


class PlaneSink:
    """For a result with a plane for each channel. A whole box's sums wait to be transposed."""

    def __init__(
        self, k: ir.Builder, fusion: Fusion, tile: Tile, worker: ir.Expr, spaced: bool
    ) -> None:
        self.k = k
        self.fusion = fusion
        self.tile = tile
        self.spaced = spaced
        self.sums = k.buffer("sums", tile.scalar)
        self.start = k.let("start", worker * k.argument("sums_size"))

    def locate(self, pixel: ir.Expr, position: Sequence[ir.Expr]) -> None:
        """It finds whole rows from the box, and needs no table of pixels."""

    def prefetch(self, first: ir.Expr, rows: int, columns: Columns) -> None:
        """It reads its operands along rows, which the hardware prefetches."""

    def take(self, sums: micro.Sums, first: ir.Expr, pixels: ir.Expr, columns: Columns) -> None:
        micro.store_sums(self.k, self.tile, sums, self.sums, self.start + first * self.tile.width)

    def end_tile(self, first: ir.Expr, rows: ir.Expr, columns: Columns) -> None:
        """The sums wait for the rest of the box."""

    def end_locating(self, pixels: ir.Expr) -> None:
        """It has no table to complete."""

    def take_row(self, sums: Sequence[ir.Expr], pixel: ir.Expr, columns: Columns) -> None:
        for lane, total in zip(range(0, self.tile.width, self.tile.lanes), sums, strict=True):
            self.k.store(self.sums, self.start + pixel * self.tile.width + lane, total)

    def end_box(self, box: list[Walk], columns: Columns) -> None:
        k = self.k
        left = k.argument("out_channels") - columns.first
        planes.store_box(
            k, self.fusion, self.tile, self.sums, self.start, box, columns.channel(k),
            k.let("columns", ir.minimum(self.tile.width, left)), self.spaced,
        )  # fmt: skip
