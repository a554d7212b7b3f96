"""The product of several rows. A job is a band of rows by a run of panels.

A worker stages a band once for all its jobs there. It unpacks two vectors of columns at a time into
its cache, and runs all the band's tiles over them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...._problems.packing import PANEL
from ....ir import _dsl as ir
from ..._instructions import Instruction
from ..._recipe import kernel_writer
from ..matrix.registers import QUARTERS, SIDE, TileRegisters, tile_registers
from ..shared import jobs
from . import operands
from .arithmetic import F32, Arithmetic
from .operands import Group, Prefetch, StagedRows, Variant

_VECTORS = 2
_WORD_BYTES = 4
_UNROLL = 2  # over more steps, the compiler regroups the sums and spills them


class Tiling(NamedTuple):
    rows: int
    width: int
    unpacked_words: int  # the size of one group of its columns
    matrix: Instruction | None  # if set, the products run on AMX

    @classmethod
    def of(cls, math: Arithmetic, matrix: Instruction | None) -> "Tiling":
        width = _VECTORS * math.lanes
        rows = 2 * SIDE if matrix else math.tile_rows
        return cls(rows, width, math.steps * math.digits * width, matrix)


@kernel_writer
def tile_kernel(variant: Variant, tiling: Tiling) -> ir.Kernel:
    k = ir.Builder("quantized_tiles")
    worker = jobs.worker(k)
    tiles = _Tiles(k, variant, tiling, worker)
    staged_band = k.mutable("staged_band", -1)
    with tile_registers(k, bool(tiling.matrix)) as registers, jobs.each_job(k, worker) as job:
        band, run = jobs.unflatten(k, job, [0, k.argument("runs", low=1)])
        top = k.let("top", band * k.argument("band_rows"))
        rows = k.let("rows", ir.minimum(k.argument("band_rows"), k.argument("m") - top))
        with k.when(ir.unequal(band, staged_band)):
            tiles.rows.stage(top, rows)
            k.assign(staged_band, band)
        first = k.let("first", run * k.argument("run_columns"))
        end = ir.minimum(first + k.argument("run_columns"), k.argument("n"))
        with k.loop("left", end, start=first, step=tiling.width) as left:
            tiles.unpack(left)
            with k.loop("tile", ir.ceil_div(rows, tiling.rows)) as tile:
                if registers:
                    tiles.multiply_on_amx(registers, tile, left)
                else:
                    tiles.multiply(tile, left)
                done = tile * tiling.rows
                tiles.store(top + done, ir.minimum(tiling.rows, rows - done), left)
    return jobs.finish(k, variant.arithmetic.lanes, reserved_regs=10)


class _Tiles:
    def __init__(self, k: ir.Builder, variant: Variant, tiling: Tiling, worker: ir.Expr) -> None:
        self._k = k
        self._variant = variant
        self._math = variant.arithmetic
        self._tiling = tiling
        self._groups = k.argument("groups")
        self._unpacked = k.buffer("unpacked", self._math.scalar)
        self._start = k.let("unpacked_at", worker * self._groups * tiling.unpacked_words)
        self._totals = k.allocate("totals", F32, tiling.rows * tiling.width)
        self.rows = StagedRows(k, variant, worker, tiling.rows)

    def unpack(self, left: ir.Expr) -> None:
        k, math = self._k, self._math
        with k.loop("group", self._groups) as group:
            weights = Group(k, math, left, group, _VECTORS)
            zeros = [weights.zero(v) for v in range(_VECTORS)]
            with k.loop("word", weights.words) as word:
                for v, zero in enumerate(zeros):
                    steps = weights.steps(word, v, zero)
                    for i, digits in enumerate(steps):
                        places = self._places(group, word * len(steps) + i, v)
                        for at, digit in zip(places, digits, strict=True):
                            k.store(self._unpacked, at, digit)

    def multiply(self, tile: ir.Expr, left: ir.Expr) -> None:
        """Leaves a tile's products with the unpacked columns in the totals."""
        k, math = self._k, self._math
        operands.clear(k, self._totals, math.lanes)
        with k.loop("group", self._groups) as group:
            self._prefetch(tile, left, group)
            staged = self.rows.at(tile, group)
            sums = [operands.new_sums(k, math, _VECTORS) for _ in range(self._tiling.rows)]
            with k.loop("step", math.steps, unroll=_UNROLL) as step:
                columns = [
                    [k.let("b", ir.load(self._unpacked, at, math.lanes)) for at in places]
                    for places in (self._places(group, step, v) for v in range(_VECTORS))
                ]
                for r, row in enumerate(sums):
                    self.rows.add_products(staged + r * math.staged_words + step, columns, row)
            factors = self._factors(left, group)
            for r, row in enumerate(sums):
                self._add_row(r, row, staged, factors)

    def multiply_on_amx(self, registers: TileRegisters, tile: ir.Expr, left: ir.Expr) -> None:
        """As `multiply`. Each group's sums are scaled while AMX works on the next group."""
        k, math, (height, width, _, instruction) = self._k, self._math, self._tiling
        assert instruction is not None
        sums = k.allocate("sums", math.scalar, 2 * height * width)
        operands.clear(k, self._totals, math.lanes)
        registers.configure(math.steps)
        with k.loop("group", self._groups + 1) as group:
            with k.when(group < self._groups):
                self._prefetch(tile, left, group)
                for half in range(2):
                    rows = ir.address(self.rows.buffer, self.rows.at(tile, group, half * SIDE))
                    registers.load_rows(half, rows, math.staged_words * _WORD_BYTES)
                    columns = ir.address(self._unpacked, self._places(group, 0, half)[0])
                    registers.load_columns(half, columns, width * _WORD_BYTES, ir.FALSE)
                for quarter in QUARTERS:
                    registers.clear_sums(*quarter)
                    registers.multiply_add(instruction, *quarter)
                for lower, right in QUARTERS:
                    at = (group % 2 * height + lower * SIDE) * width + right * SIDE
                    registers.store_sums(lower, right, ir.address(sums, at), width * _WORD_BYTES)
            with k.when(group > 0):
                staged, factors = self.rows.at(tile, group - 1), self._factors(left, group - 1)
                with k.loop("r", height, unroll=4) as r:
                    at = ((group - 1) % 2 * height + r) * width
                    row = [[ir.load(sums, at + v * SIDE, SIDE)] for v in range(_VECTORS)]
                    self._add_row(r, row, staged, factors)

    def store(self, top: ir.Expr, rows: ir.Expr, left: ir.Expr) -> None:
        k, lanes, width = self._k, self._math.lanes, self._tiling.width
        with k.loop("r", rows) as r:
            row = operands.row_of(k, self._variant, top + r)
            with k.loop("lane", width, step=lanes) as lane:
                total = ir.load(self._totals, r * width + lane, lanes)
                operands.store(k, self._variant, total, [*row, left + lane])

    def _factors(self, left: ir.Expr, group: ir.Expr) -> list[tuple[ir.Expr, ir.Expr]]:
        weights = Group(self._k, self._math, left, group, _VECTORS)
        return [(weights.zero(v), weights.scale(v)) for v in range(_VECTORS)]

    def _add_row(
        self, r: ir.Value, sums: Sequence[Sequence[ir.Expr]], staged: ir.Expr,
        factors: list[tuple[ir.Expr, ir.Expr]],
    ) -> None:  # fmt: skip
        """Adds one row of a group's sums to the totals."""
        math = self._math
        for v, (zero, scale) in enumerate(factors):
            unscaled = math.unscaled(
                sums[v], zero, self.rows.buffer, staged + r * math.staged_words
            )
            at = r * self._tiling.width + v * math.lanes
            operands.add_scaled(self._k, self._totals, at, unscaled, scale)

    def _prefetch(self, tile: ir.Expr, left: ir.Expr, group: ir.Expr) -> None:
        """The first tile asks for the next panel."""
        k = self._k
        with k.when(ir.equal(tile, 0)):
            number = (left // PANEL + 1) * self._groups + group
            Prefetch(k, self._math, number, k.argument("panels") * self._groups).whole()

    def _places(self, group: ir.Expr, step: ir.Value, vector: int) -> list[ir.Expr]:
        """Where each digit of a vector of one step is unpacked to."""
        math, tiling = self._math, self._tiling
        first = self._start + group * tiling.unpacked_words + vector * math.lanes
        return [first + (step * math.digits + i) * tiling.width for i in range(math.digits)]
