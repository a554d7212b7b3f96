"""What both product kernels do with their operands: stage rows, find weights, store results."""

from collections.abc import Sequence
from typing import NamedTuple

from ...._problems.packing import CODES, PANEL
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion
from ..shared import jobs
from ..shared.microkernel import LINE_BYTES
from ..shared.source import lanes_below
from .arithmetic import F32, Arithmetic, across

_F64 = ir.Scalar.F64
_NORM_LANES = 16


class Variant(NamedTuple):
    arithmetic: Arithmetic
    src: Access
    fusion: Fusion
    ragged_k: bool
    ragged_n: bool
    normalises: bool
    norm_scale: Access | None


class StagedRows:
    """A band of the source in a worker's scratch memory: tile by tile, and then group by group."""

    def __init__(self, k: ir.Builder, variant: Variant, worker: ir.Expr, tile_rows: int) -> None:
        self._k = k
        self._variant = variant
        self._math = variant.arithmetic
        self._packing = variant.arithmetic.matrix.packing
        self._tile_rows = tile_rows
        self._start = k.let("staged_at", worker * k.argument("staged_size"))
        self.buffer = k.buffer("staged", self._math.scalar)

    def at(self, tile: ir.Value, group: ir.Expr, row: ir.Value = 0) -> ir.Expr:
        before = (tile * self._k.argument("groups") + group) * self._tile_rows + row
        return self._k.let("staged", self._start + before * self._math.staged_words)

    def stage(self, top: ir.Value, rows: ir.Value) -> None:
        """The last row also fills the rest of its tile."""
        k, variant, packing, height = self._k, self._variant, self._packing, self._tile_rows
        lanes, per_block = min(packing.group, 16), packing.padded_block // packing.group
        with k.loop("r", ir.ceil_div(ir.index(rows), height) * height) as r:
            row = row_of(k, variant, top + ir.minimum(r, rows - 1))
            factor = self._reciprocal_rms(row) if variant.normalises else None
            with k.loop("group", k.argument("groups")) as group:
                block = group // per_block
                first = block * packing.block + group % per_block * packing.group
                end = ir.minimum((block + 1) * packing.block, k.argument("depth"))
                parts = []
                for place in (first + i for i in range(0, packing.group, lanes)):
                    mask = lanes_below(place, lanes, end, variant.ragged_k)
                    part = self._load(variant.src, [*row, place], lanes, mask)
                    if factor is not None:
                        part = ir.select(mask, part * factor, 0)
                    if variant.norm_scale:
                        part *= self._load(variant.norm_scale, [place], lanes, mask)
                    parts.append(k.let("part", part))
                self._math.stage(k, parts, self.buffer, self.at(r // height, group, r % height))

    def add_products(
        self, at: ir.Expr, columns: Sequence[Sequence[ir.Expr]], sums: Sequence[Sequence[ir.Var]]
    ) -> None:
        """One step: a staged word times each digit of each vector of columns."""
        a = self._k.let("a", ir.broadcast(ir.load(self.buffer, at), self._math.lanes))
        for digits, own in zip(columns, sums, strict=True):
            for digit, total in zip(digits, own, strict=True):
                self._k.assign(total, self._math.multiply_add(a, digit, total))

    def _reciprocal_rms(self, row: list[ir.Expr]) -> ir.Expr:
        """The squares are summed in float64, where they cannot overflow."""
        k, variant, depth = self._k, self._variant, self._k.argument("depth")
        is_ragged = variant.ragged_k or self._packing.group < _NORM_LANES
        squares = k.mutable("squares", ir.Const(0, ir.Type(_F64, _NORM_LANES)))
        with k.loop("place", depth, step=_NORM_LANES) as place:
            mask = lanes_below(place, _NORM_LANES, depth, is_ragged)
            x = k.let("x", ir.cast(self._load(variant.src, [*row, place], _NORM_LANES, mask), _F64))
            k.assign(squares, ir.fma(x, x, squares))
        mean = across(k, ir.Expr.__add__, [squares]) / ir.cast(depth, _F64)
        return k.let("factor", ir.cast(1 / ir.call("sqrt", mean + k.argument("eps", _F64)), F32))

    def _load(self, access: Access, position: list[ir.Expr], lanes: int, mask: ir.Expr) -> ir.Expr:
        buffer, strides = access.bind(self._k)
        return ir.cast(ir.load(buffer, ir.dot(position, strides), lanes, strides[-1], mask), F32)


class Group:
    """One group of the packed columns from `left` on, as so many vectors."""

    def __init__(
        self, k: ir.Builder, math: Arithmetic, left: ir.Expr, group: ir.Expr, vectors: int
    ) -> None:
        self._k = k
        self._math = math
        matrix, packing = math.matrix, math.matrix.packing
        self.words = packing.group // packing.per_word  # of each column
        panel, lane, block = left // PANEL, left % PANEL, group * self.words // packing.block_words
        self._words_at = k.let("words_at", matrix.word_at(k, panel, group * self.words) + lane)
        block_at = k.let("block_at", matrix.block_at(k, panel, block) + lane)
        self._places = [block_at + v * math.lanes for v in range(vectors)]

    def zero(self, vector: int) -> ir.Expr:
        return self._math.matrix.zero(self._k, self._places[vector], self._math.lanes)

    def scale(self, vector: int) -> ir.Expr:
        return self._math.matrix.scale(self._k, self._places[vector], self._math.lanes)

    def steps(self, word: ir.Expr, vector: int, zero: ir.Expr) -> list[list[ir.Expr]]:
        """The digits of each step that one word holds."""
        at = self._words_at + word * PANEL + vector * self._math.lanes
        return self._math.unpack(self._math.matrix.words(self._k, at, self._math.lanes), zero)


class Prefetch:
    """Asks for one group of the matrix. Groups are numbered panel by panel, up to `count`."""

    def __init__(self, k: ir.Builder, math: Arithmetic, number: ir.Expr, count: ir.Expr) -> None:
        self._k = k
        self._packing = packing = math.matrix.packing
        self._words = packing.group // packing.per_word
        self._buffers = math.matrix.buffers(k)
        self._number = k.let("ahead", ir.minimum(number, count - 1))

    def factors(self) -> None:
        block = self._number // (self._packing.padded_block // self._packing.group)
        for name, buffer in self._buffers.items():
            if name != CODES:
                self._across_panel(buffer, block)

    def word(self, word: ir.Value) -> None:
        self._across_panel(self._buffers[CODES], self._number * self._words + word)

    def whole(self) -> None:
        self.factors()
        for word in range(self._words):
            self.word(word)

    def _across_panel(self, buffer: ir.Buffer, row: ir.Expr) -> None:
        for line in range(0, PANEL, LINE_BYTES // buffer.scalar.size):
            self._k.run("dn_prefetch", ir.address(buffer, row * PANEL + line))


def new_sums(k: ir.Builder, math: Arithmetic, vectors: int) -> list[list[ir.Var]]:
    """Those of one row, for each vector and each digit."""
    zero = ir.Const(0, ir.Type(math.scalar, math.lanes))
    return [[k.mutable("sum", zero) for _ in range(math.digits)] for _ in range(vectors)]


def add_scaled(k: ir.Builder, totals: ir.Buffer, at: ir.Value, x: ir.Expr, scale: ir.Expr) -> None:
    k.store(totals, at, ir.fma(x, scale, ir.load(totals, at, x.type.lanes)))


def clear(k: ir.Builder, totals: ir.Buffer, lanes: int) -> None:
    with k.loop("at", totals.size, step=lanes) as at:
        k.store(totals, at, ir.Const(0, ir.Type(F32, lanes)))


def row_of(k: ir.Builder, variant: Variant, number: ir.Expr) -> list[ir.Expr]:
    return jobs.unflatten(k, number, k.arguments("extent", len(variant.src.strides) - 1, low=1))


def store(k: ir.Builder, variant: Variant, total: ir.Expr, position: list[ir.Expr]) -> None:
    """Puts one vector of totals through the epilogue."""
    mask = lanes_below(position[-1], total.type.lanes, k.argument("n"), variant.ragged_n)
    variant.fusion.store(k, total, variant.fusion.offsets(k, position), mask)
