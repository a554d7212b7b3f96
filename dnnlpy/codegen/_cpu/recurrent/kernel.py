"""The kernel of a recurrence. A team of jobs takes some rows of one direction through all steps.

A block is as many hidden units as a panel is wide, and has one panel of weights for each gate. A
step multiplies a tile of rows by a block's panels, and finishes those units at once. Every sum
takes its products in one order, so a row's bits do not depend on the tile or on the other rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ....ir import _dsl as ir
from ..._recipe import kernel_writer
from ..._recurrence import STATE, CellVariant, Units, factor_of, length_of, time_of
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from ..shared.source import lanes_below
from . import rounds


@kernel_writer
def kernel(variant: CellVariant, tile: Tile, ragged: bool) -> ir.Kernel:
    k = ir.Builder(variant.cell.kind)
    stages = len(variant.stages)
    with jobs.each_job(k, jobs.worker(k)) as job:
        number, own = jobs.unflatten(k, job, (0, k.argument("parts", low=1)))
        team = rounds.Team(k, number, own)
        band = _Band(k, variant, tile, ragged, number)
        with team.each_part(0) as part:
            band.start(part)
        with k.loop("step", k.argument("steps")) as step:
            for stage in range(stages):
                with team.each_part(1 + step * stages + stage) as part:
                    band.advance(part, step, stage)
        team.leave()
    libraries = ("cpu.cl", rounds.LIBRARY)
    return k.finish(
        vector_lanes=tile.lanes, takes_addresses=True, reserved_regs=10, libraries=libraries
    )


class _Band:
    """The work on one team's rows."""

    def __init__(
        self, k: ir.Builder, variant: CellVariant, tile: Tile, ragged: bool, number: ir.Expr
    ) -> None:
        self.k = k
        self.variant = variant
        self.tile = tile
        self.ragged = ragged
        self.direction, band = jobs.unflatten(k, number, (0, k.argument("bands")))
        rows = k.argument("rows")
        self.first = k.let("first_row", band * rows)
        self.end = k.let("end_row", ir.minimum(self.first + rows, k.argument("batch")))
        count = self.end - self.first
        self.height = k.let("even_height", ir.ceil_div(count, ir.ceil_div(count, tile.rows)))
        self.products = k.allocate(
            "products", tile.scalar, tile.rows * variant.cell.gates * tile.width
        )

    def start(self, part: ir.Expr) -> None:
        k = self.k
        with k.loop("row", self.end, self.first) as row:
            length = length_of(k, self.variant, row)
            with self._each_block(part, ir.FALSE) as block:
                for _, units in self._vectors(row, length, block):
                    units.start()

    def advance(self, part: ir.Expr, step: ir.Expr, stage: int) -> None:
        """Odd steps take the blocks backwards, and so begin with the weights that are cached."""
        k, tile = self.k, self.tile
        gates = self.variant.stages[stage]
        with (
            self._each_block(part, ir.equal(step % 2, 1)) as block,
            k.loop("top", self.end, self.first, self.height) as top,
        ):
            height = k.let("height", ir.minimum(self.height, self.end - top))
            longest = k.mutable("longest", 0)
            with k.loop("row", top + height, top) as row:
                length = length_of(k, self.variant, row)
                k.assign(longest, ir.maximum(longest, length))
                self._prefetch_inputs(row, time_of(k, self.direction, length, step), block, gates)
            factor = k.let("factor", factor_of(k, self.direction, top, step, stage))
            for rows in range(1, tile.rows + 1):
                with k.when(ir.equal(height, rows) & (step < longest)):
                    self._multiply(factor, rows, block, gates)
            with k.loop("r", height) as r:
                length = length_of(k, self.variant, top + r)
                for lane, units in self._vectors(top + r, length, block):
                    places = ((r * len(gates) + i) * tile.width + lane for i in range(len(gates)))
                    products = [ir.load(self.products, at, tile.lanes) for at in places]
                    units.advance(step, stage, products)

    def _multiply(self, factor: ir.Expr, rows: int, block: ir.Expr, gates: range) -> None:
        """Fills `products`. Few rows take several gates at once, to have enough sums under way."""
        k, tile = self.k, self.tile
        state, packed = (k.buffer(name, tile.scalar) for name in (STATE, PACKED))
        hidden = k.argument("hidden")
        count = len(gates)
        together = max(n for n in range(1, count + 1) if count % n == 0 and n * rows <= tile.rows)
        columns = [(i, lane) for i in range(together) for lane in range(0, tile.width, tile.lanes)]
        gate_words = k.argument("blocks") * hidden * tile.width
        starts = [k.let("start", factor + r * k.argument("state_pitch")) for r in range(rows)]
        with k.loop("gate", count, step=together) as gate:
            matrix = self.direction * self.variant.cell.gates + gates.start + gate
            panel = k.let("panel", matrix * gate_words + block * hidden * tile.width)
            panels = [k.let("panel", panel + i * gate_words) for i in range(together)]
            sums = [[k.mutable("sum", ir.Const(0, tile.type)) for _ in columns] for _ in starts]
            with k.loop("k", hidden) as word:

                def a(r: int) -> ir.Expr:
                    return k.let("a", ir.broadcast(ir.load(state, starts[r] + word), tile.lanes))

                def b(c: int) -> ir.Expr:
                    at = panels[columns[c][0]] + word * tile.width + columns[c][1]
                    return k.let("b", ir.load(packed, at, tile.lanes))

                # The shorter side stays in registers, and the other passes through a single one.
                if rows < len(columns):
                    held = [a(r) for r in range(rows)]
                    for c in range(len(columns)):
                        _add_products(k, [row[c] for row in sums], held, b(c))
                else:
                    held = [b(c) for c in range(len(columns))]
                    for r in range(rows):
                        _add_products(k, sums[r], held, a(r))
            for r, totals in enumerate(sums):
                for (i, lane), total in zip(columns, totals, strict=True):
                    k.store(self.products, (r * count + gate + i) * tile.width + lane, total)

    def _prefetch_inputs(self, row: ir.Expr, time: ir.Expr, block: ir.Expr, gates: range) -> None:
        access = self.variant.access("src")
        assert access is not None
        src, strides = access.bind(self.k)
        for gate in gates:
            unit = gate * self.k.argument("hidden") + block * self.tile.width
            at = ir.dot([time, row, self.direction, unit], strides)
            self.k.run("dn_prefetch", ir.address(src, at))

    @contextmanager
    def _each_block(self, part: ir.Expr, backwards: ir.Expr) -> Iterator[ir.Expr]:
        k, share = self.k, self.k.argument("part_blocks")
        first = k.let("first_block", part * share)
        end = k.let("end_block", ir.minimum(first + share, k.argument("blocks")))
        with k.loop("i", end, first) as i:
            yield k.let("block", ir.select(backwards, first + end - 1 - i, i))

    def _vectors(
        self, row: ir.Expr, length: ir.Expr, block: ir.Expr
    ) -> Iterator[tuple[ir.Expr, Units]]:
        """The kernel's loop over the vectors of a block, with each one's first lane."""
        k, tile = self.k, self.tile
        with k.loop("lane", tile.width, step=tile.lanes) as lane:
            unit = k.let("unit", block * tile.width + lane)
            mask = lanes_below(unit, tile.lanes, k.argument("hidden"), self.ragged)
            yield (
                lane,
                Units(k, self.variant, (self.direction, row, length), unit, tile.lanes, mask),
            )


def _add_products(k: ir.Builder, sums: list[ir.Var], held: list[ir.Expr], other: ir.Expr) -> None:
    for total, factor in zip(sums, held, strict=True):
        k.assign(total, ir.fma(factor, other, total))
