"""The product with a packed matrix. A job is a band of rows by a run of panels.

A worker stages a band once for all its jobs there, tile by tile and within a tile group by group.
A single row unpacks the codes in registers as they stream by. More rows unpack each half or whole
panel into the core's cache, and then run their tiles over it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...._problems.packing import CODES, PANEL
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared.microkernel import LINE_BYTES
from ..shared.source import lanes_below
from .arithmetic import F32, Arithmetic

_AHEAD_WORDS = 16  # of each column
_UNROLL = 8


class Variant(NamedTuple):
    arithmetic: Arithmetic
    src: Access
    fusion: Fusion
    rows: int  # of a tile
    ragged_k: bool
    ragged_n: bool

    @property
    def width(self) -> int:
        """The columns of a tile."""
        return PANEL if self.rows == 1 else 2 * self.arithmetic.lanes

    @property
    def unpacked_words(self) -> int:
        """The size of one group of a tile's columns."""
        return self.arithmetic.steps * self.arithmetic.digits * self.width


@kernel_writer
def product_kernel(variant: Variant) -> ir.Kernel:
    k = ir.Builder("quantized_matmul")
    worker = jobs.worker(k)
    product = _Product(k, variant, worker)
    staged_band = k.mutable("staged_band", -1)
    with jobs.each_job(k, worker) as job:
        band, run = jobs.unflatten(k, job, [0, k.argument("runs", low=1)])
        top = k.let("top", band * k.argument("band_rows"))
        rows = k.let("rows", ir.minimum(k.argument("band_rows"), k.argument("m") - top))
        first = k.let("first", run * k.argument("run_columns"))
        with k.when(ir.unequal(band, staged_band)):
            product.stage(top, rows)
            k.assign(staged_band, band)
        end = ir.minimum(first + k.argument("run_columns"), k.argument("n"))
        with k.loop("left", end, start=first, step=variant.width) as left:
            if variant.rows == 1:
                product.stream(left)
            else:
                product.unpack(left)
                with k.loop("tile", ir.ceil_div(rows, variant.rows)) as tile:
                    product.multiply(tile, left)
                    done = tile * variant.rows
                    product.store(top + done, ir.minimum(variant.rows, rows - done), left)
    return jobs.finish(k, variant.arithmetic.lanes, reserved_regs=10)


class _Product:
    def __init__(self, k: ir.Builder, variant: Variant, worker: ir.Expr) -> None:
        self._k = k
        self._variant = variant
        self._math = math = variant.arithmetic
        self._matrix = math.matrix
        self._packing = packing = math.matrix.packing
        self._per_block = packing.padded_block // packing.group
        self._group_words = packing.group // packing.per_word
        self._groups = k.let("groups", k.argument("blocks") * self._per_block)
        self._lanes = range(0, variant.width, math.lanes)  # where each vector of a tile starts
        self._scratch = k.buffer("scratch", math.scalar)
        self._unpacked_at = k.let("unpacked_at", worker * k.argument("scratch_size"))
        self._staged_at = k.let("staged_at", self._unpacked_at + k.argument("unpacked_size"))
        self._totals = k.allocate("totals", F32, variant.rows * variant.width)

    def stage(self, top: ir.Expr, rows: ir.Expr) -> None:
        """The last row also fills the rest of its tile."""
        k, variant, packing = self._k, self._variant, self._packing
        src, strides = variant.src.bind(k)
        lanes = min(packing.group, 16)
        with k.loop("r", ir.ceil_div(rows, variant.rows) * variant.rows) as r:
            start = k.let("start", ir.dot(self._row(top + ir.minimum(r, rows - 1)), strides[:-1]))
            with k.loop("group", self._groups) as group:
                block = group // self._per_block
                first = block * packing.block + group % self._per_block * packing.group
                end = ir.minimum((block + 1) * packing.block, k.argument("depth"))
                parts = []
                for place in (first + i for i in range(0, packing.group, lanes)):
                    mask = lanes_below(place, lanes, end, variant.ragged_k)
                    part = ir.load(src, start + place * strides[-1], lanes, strides[-1], mask)
                    parts.append(k.let("part", ir.cast(part, F32)))
                at = self._staged(r // variant.rows, group, r % variant.rows)
                self._math.stage(k, parts, self._scratch, k.let("at", at))

    def stream(self, left: ir.Expr) -> None:
        """Multiplies the only row by a panel, and stores the results."""
        k, math = self._k, self._math
        totals = [k.mutable("total", ir.Const(0, ir.Type(F32, math.lanes))) for _ in self._lanes]
        with k.loop("group", self._groups) as group:
            words_at, block_at = self._places(left, group)
            self._prefetch(left, group, ir.index(_AHEAD_WORDS // self._group_words))
            staged = k.let("staged", self._staged(0, group, 0))
            zeros = self._zeros(block_at)
            sums = self._new_sums()
            with k.loop("word", self._group_words, unroll=4 if math.steps <= 8 else 1) as word:
                for lane, zero, own in zip(self._lanes, zeros, sums, strict=True):
                    words = self._matrix.words(k, words_at + word * PANEL + lane, math.lanes)
                    steps = math.unpack(words, zero)
                    for i, digits in enumerate(steps):
                        self._step(staged + word * len(steps) + i, [digits], [own])
            for lane, zero, own, total in zip(self._lanes, zeros, sums, totals, strict=True):
                scale = self._matrix.scale(k, block_at + lane, math.lanes)
                unscaled = math.unscaled(own, zero, self._scratch, staged)
                k.assign(total, ir.fma(unscaled, scale, total))
        for lane, total in zip(self._lanes, totals, strict=True):
            k.store(self._totals, lane, total)
        self.store(ir.index(0), ir.index(1), left)

    def unpack(self, left: ir.Expr) -> None:
        k, math = self._k, self._math
        with k.loop("group", self._groups) as group:
            words_at, block_at = self._places(left, group)
            zeros = self._zeros(block_at)
            with k.loop("word", self._group_words) as word:
                for lane, zero in zip(self._lanes, zeros, strict=True):
                    words = self._matrix.words(k, words_at + word * PANEL + lane, math.lanes)
                    steps = math.unpack(words, zero)
                    for i, digits in enumerate(steps):
                        for digit, value in enumerate(digits):
                            at = self._unpacked(group, word * len(steps) + i, digit) + lane
                            k.store(self._scratch, at, value)

    def multiply(self, tile: ir.Expr, left: ir.Expr) -> None:
        """Leaves a tile's products with the unpacked columns in the totals."""
        k, math, variant = self._k, self._math, self._variant
        for at in range(0, variant.rows * variant.width, math.lanes):
            k.store(self._totals, at, ir.Const(0, ir.Type(F32, math.lanes)))
        with k.loop("group", self._groups) as group:
            with k.when(ir.equal(tile, 0)):
                self._prefetch(left, group, self._groups)
            staged = k.let("staged", self._staged(tile, group, 0))
            sums = [self._new_sums() for _ in range(variant.rows)]
            with k.loop("step", math.steps, unroll=min(_UNROLL, math.steps)) as step:
                places = [self._unpacked(group, step, digit) for digit in range(math.digits)]
                columns = [
                    [k.let("b", ir.load(self._scratch, at + lane, math.lanes)) for at in places]
                    for lane in self._lanes
                ]
                for r, row in enumerate(sums):
                    self._step(staged + r * math.staged_words + step, columns, row)
            block_at = self._places(left, group)[1]
            for v, (lane, zero) in enumerate(zip(self._lanes, self._zeros(block_at), strict=True)):
                scale = self._matrix.scale(k, block_at + lane, math.lanes)
                for r, row in enumerate(sums):
                    at = staged + r * math.staged_words
                    unscaled = math.unscaled(row[v], zero, self._scratch, at)
                    total = ir.load(self._totals, r * variant.width + lane, math.lanes)
                    k.store(self._totals, r * variant.width + lane, ir.fma(unscaled, scale, total))

    def store(self, top: ir.Expr, rows: ir.Expr, left: ir.Expr) -> None:
        """Puts the totals through the epilogue."""
        k, variant, lanes = self._k, self._variant, self._math.lanes
        with k.loop("r", rows) as r:
            row = self._row(top + r)
            with k.loop("lane", variant.width, step=lanes) as lane:
                total = ir.load(self._totals, r * variant.width + lane, lanes)
                mask = lanes_below(left + lane, lanes, k.argument("n"), variant.ragged_n)
                variant.fusion.store(k, total, variant.fusion.offsets(k, [*row, left + lane]), mask)

    def _step(
        self, at: ir.Expr, columns: Sequence[Sequence[ir.Expr]], sums: Sequence[Sequence[ir.Var]]
    ) -> None:
        """Adds the products of one staged word and each digit of each vector of columns."""
        a = self._k.let("a", ir.broadcast(ir.load(self._scratch, at), self._math.lanes))
        for digits, own in zip(columns, sums, strict=True):
            for digit, total in zip(digits, own, strict=True):
                self._k.assign(total, self._math.multiply_add(a, digit, total))

    def _new_sums(self) -> list[list[ir.Var]]:
        """Those of one row, for each vector and each digit."""
        zero = ir.Const(0, ir.Type(self._math.scalar, self._math.lanes))
        digits = range(self._math.digits)
        return [[self._k.mutable("sum", zero) for _ in digits] for _ in self._lanes]

    def _prefetch(self, left: ir.Expr, group: ir.Expr, distance: ir.Expr) -> None:
        """Asks for the group that lies so many further on, which may be in the next panel."""
        k = self._k
        ahead = left // PANEL * self._groups + group + distance
        ahead = k.let("ahead", ir.minimum(ahead, k.argument("all_groups") - 1))
        for name, buffer in self._matrix.buffers(k).items():
            size = self._group_words * PANEL if name == CODES else PANEL
            start = (ahead if name == CODES else ahead // self._per_block) * size
            for line in range(0, size, LINE_BYTES // buffer.scalar.size):
                k.run("dn_prefetch", ir.address(buffer, start + line))

    def _row(self, row: ir.Expr) -> list[ir.Expr]:
        extents = self._k.arguments("extent", len(self._variant.src.strides) - 1, low=1)
        return jobs.unflatten(self._k, row, extents)

    def _places(self, left: ir.Expr, group: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """Where a group's words, and its scales and zeros, start for the column `left`."""
        k, panel, lane = self._k, left // PANEL, left % PANEL
        words_at = self._matrix.word_at(k, panel, group * self._group_words) + lane
        block_at = self._matrix.block_at(k, panel, group // self._per_block) + lane
        return k.let("words_at", words_at), k.let("block_at", block_at)

    def _zeros(self, block_at: ir.Expr) -> list[ir.Expr]:
        return [self._matrix.zero(self._k, block_at + at, self._math.lanes) for at in self._lanes]

    def _staged(self, tile: ir.Value, group: ir.Expr, row: ir.Value) -> ir.Expr:
        groups_before = (tile * self._groups + group) * self._variant.rows + row
        return self._staged_at + groups_before * self._math.staged_words

    def _unpacked(self, group: ir.Expr, step: ir.Expr, digit: int) -> ir.Expr:
        within = (step * self._math.digits + digit) * self._variant.width
        return self._unpacked_at + group * self._variant.unpacked_words + within
