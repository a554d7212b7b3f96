"""The kernel of a recurrence. A team of jobs takes some rows of one direction through all steps.

A block is as many hidden units as a panel is wide, and has one panel of weights for each gate. A
step multiplies tiles of rows by the panels of a job's blocks, and then finishes those units. A sum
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

SUMS = "sums"  # each worker's products of one stage


@kernel_writer
def kernel(variant: CellVariant, tile: Tile, ragged: bool) -> ir.Kernel:
    k = ir.Builder(variant.cell.kind)
    stages = len(variant.stages)
    worker = jobs.worker(k)
    with jobs.each_job(k, worker) as job:
        number, own = jobs.unflatten(k, job, (0, k.argument("parts", low=1)))
        team = rounds.Team(k, number, own)
        band = _Band(k, variant, tile, ragged, worker, number)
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
        self,
        k: ir.Builder,
        variant: CellVariant,
        tile: Tile,
        ragged: bool,
        worker: ir.Expr,
        number: ir.Expr,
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
        self.sums = k.buffer(SUMS, tile.scalar)
        self.own_sums = k.let("own_sums", worker * k.argument("sums_size"))

    def start(self, part: ir.Expr) -> None:
        with self.k.loop("row", self.end, self.first) as row:
            length = length_of(self.k, self.variant, row)
            with self._each_vector(part, row, length) as (_, units):
                units.start()

    def advance(self, part: ir.Expr, step: ir.Expr, stage: int) -> None:
        """One stage of a step, for the units of a part."""
        k, tile = self.k, self.tile
        gates = self.variant.stages[stage]
        self._multiply_part(part, step, stage)
        with k.loop("row", self.end, self.first) as row:
            length = length_of(k, self.variant, row)
            with k.when(step < length):
                with self._each_vector(part, row, length) as (at, units):
                    opened = units.open_gates(step, stage, self._load_sums(at, len(gates)))
                    for i, value in enumerate([k.let("opened", each) for each in opened]):
                        k.store(self.sums, at + i * tile.width, value)
                if opened:
                    with self._each_vector(part, row, length) as (at, units):
                        units.finish(step, self._load_sums(at, len(opened)))
            if opened and self.variant.access("lengths"):
                with k.otherwise(), self._each_vector(part, row, length) as (_, units):
                    units.rest(step)

    def _multiply_part(self, part: ir.Expr, step: ir.Expr, stage: int) -> None:
        """Odd steps take the blocks backwards, and so begin with the weights that are cached."""
        k, gates = self.k, self.variant.stages[stage]
        first, count = self._blocks_of(part)
        with k.loop("i", count) as i, k.loop("top", self.end, self.first, self.height) as top:
            own = k.let("own_block", ir.select(ir.equal(step % 2, 1), count - 1 - i, i))
            height = k.let("height", ir.minimum(self.height, self.end - top))
            longest = k.mutable("longest", 0)
            with k.loop("row", top + height, top) as row:
                length = length_of(k, self.variant, row)
                k.assign(longest, ir.maximum(longest, length))
                time = time_of(k, self.direction, length, step)
                self._prefetch_inputs(row, time, first + own, gates)
            factor = k.let("factor", factor_of(k, self.direction, top, step, stage))
            to = k.let("to", self._sums_of(top, own))
            for rows in range(1, self.tile.rows + 1):
                with k.when(ir.equal(height, rows) & (step < longest)):
                    self._multiply(factor, rows, first + own, gates, to)

    def _multiply(
        self, factor: ir.Expr, rows: int, block: ir.Expr, gates: range, to: ir.Expr
    ) -> None:
        """Few rows take several gates at once, to have enough sums under way."""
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
                    at = to + r * k.argument("sums_pitch") + (gate + i) * tile.width + lane
                    k.store(self.sums, at, total)

    def _prefetch_inputs(self, row: ir.Expr, time: ir.Expr, block: ir.Expr, gates: range) -> None:
        access = self.variant.access("src")
        assert access is not None
        src, strides = access.bind(self.k)
        for gate in gates:
            unit = gate * self.k.argument("hidden") + block * self.tile.width
            at = ir.dot([time, row, self.direction, unit], strides)
            self.k.run("dn_prefetch", ir.address(src, at))

    def _blocks_of(self, part: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The first block of a part, and their number."""
        k, share = self.k, self.k.argument("part_blocks")
        first = k.let("first_block", part * share)
        return first, k.let("blocks", ir.minimum(share, k.argument("blocks") - first))

    def _sums_of(self, row: ir.Expr, own_block: ir.Expr) -> ir.Expr:
        """Where a block's sums lie, gate after gate. The block is counted from its part's first."""
        start = self.own_sums + (row - self.first) * self.k.argument("sums_pitch")
        return start + own_block * (self.variant.cell.gates * self.tile.width)

    def _load_sums(self, at: ir.Expr, count: int) -> list[ir.Expr]:
        places = (at + i * self.tile.width for i in range(count))
        return [self.k.let("sum", ir.load(self.sums, each, self.tile.lanes)) for each in places]

    @contextmanager
    def _each_vector(
        self, part: ir.Expr, row: ir.Expr, length: ir.Expr
    ) -> Iterator[tuple[ir.Expr, Units]]:
        """The loop over a row's units in a part, with the place of their first gate's sums."""
        k, tile = self.k, self.tile
        first, count = self._blocks_of(part)
        with k.loop("own_unit", count * tile.width, step=tile.lanes) as own:
            unit = k.let("unit", first * tile.width + own)
            mask = lanes_below(unit, tile.lanes, k.argument("hidden"), self.ragged)
            at = k.let("at", self._sums_of(row, own // tile.width) + own % tile.width)
            yield at, Units(k, self.variant, (self.direction, row, length), unit, tile.lanes, mask)


def _add_products(k: ir.Builder, sums: list[ir.Var], held: list[ir.Expr], other: ir.Expr) -> None:
    for total, factor in zip(sums, held, strict=True):
        k.assign(total, ir.fma(factor, other, total))
