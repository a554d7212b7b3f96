"""The kernel of a depthwise convolution: a loop over jobs, around one stage.

Lanes run along the channels. Sums run over the last axis's taps, and within each over the other
axes' in row-major order. A packed integer weight is a pair whose second half is 0, so it can be
multiplied by a whole 32-bit element. With VNNI, a word holds the bytes of four rows instead.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._long_sums import PRODUCT_BLOCK, BlockedSums
from ..._plan import ceil_div
from ..._recipe import kernel_writer
from ..shared import jobs, weight_sums
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from ..shared.source import Source, lanes_below
from ..shared.walk import Walk, walks

_STRETCH = 64  # results of a row whose sums wait together for a long epilogue


class Sliding(NamedTuple):
    """A small kernel whose taps are written out."""

    kernel: tuple[int, ...]
    stride: int  # along the last axis
    dilated: bool  # along the last axis, whose stride is then 1

    def words(self, rows_in_word: int) -> int:
        """How many words one column of the kernel takes."""
        return ceil_div(math.prod(self.kernel[:-1]), rows_in_word)

    def column_step(self, walk: Walk) -> ir.Value:
        """How far apart the source's columns under one result lie."""
        return walk.tap_step if self.dilated else 1


class DepthwiseVariant(NamedTuple):
    rank: int
    transposed: bool
    tile: Tile
    sliding: Sliding | None
    src: Source
    fusion: Fusion
    ragged: bool  # the channels do not fill the last panel
    long: bool  # it sums in blocks
    padded: bool = False  # "src" holds its own padding, so that no load needs a test

    @property
    def rows_in_word(self) -> int:
        return self.tile.depth if self.tile.instruction.needs_compensation else 1


@kernel_writer
def kernel(variant: DepthwiseVariant) -> ir.Kernel:
    k = ir.Builder("depthwise")
    stage = DepthwiseStage(k, variant)
    chunk = k.argument("chunk")
    with jobs.each_job(k, jobs.worker(k)) as job:
        box_index, part = jobs.unflatten(k, job, (0, k.argument("chunks", low=1)))
        box = walks(k, box_index, variant.rank, variant.transposed)
        end = k.let("end", ir.minimum((part + 1) * chunk, k.argument("channels")))
        with k.loop("c", end, start=part * chunk, step=variant.tile.width) as c:
            stage.compute(box, c)
    return jobs.finish(k, variant.tile.lanes, reserved_regs=6)


class DepthwiseStage(NamedTuple):
    """It reads its source in place. `DirectStage` says what a shift is."""

    k: ir.Builder
    variant: DepthwiseVariant

    def compute(
        self, box: list[Walk], c: ir.Expr, src_shift: ir.Value = 0, dst_shift: ir.Value = 0
    ) -> None:
        """The box's results, in one panel of channels from `c` on."""
        k, variant = self

        def load_weights() -> list[list[ir.Expr]]:
            return [_weights(k, variant.tile, c, word) for word in _packed_words(variant)]

        with k.group(ir.MASK_GROUP):
            weights = load_weights() if variant.fusion.is_light else []
            with (
                k.loops("j", [walk.length for walk in box[:-1]]) as j,
                _each_phase(k, box[-1], variant.sliding) as across,
            ):
                row = _ResultRow(k, variant, [*box[:-1], across], j, c, src_shift, dst_shift)
                if not variant.sliding:
                    row.tiles()
                elif variant.fusion.is_light:
                    row.slide(variant.sliding, weights, row.store)
                else:
                    row.slide_then_store(variant.sliding, load_weights)


@contextlib.contextmanager
def _each_phase(k: ir.Builder, walk: Walk, sliding: Sliding | None) -> Iterator[Walk]:
    """Results that lie a dilation apart share their columns, so the kernel slides over those."""
    if not (sliding and sliding.dilated):
        yield walk
        return
    step = walk.tap_step
    with k.loop("phase", ir.minimum(step, walk.length)) as phase:
        length = k.let("length", ir.ceil_div(walk.length - phase, step))
        yield walk._replace(
            length=length, dst=walk.dst + phase, dst_step=step, src=walk.src + phase, src_step=step
        )


def _packed_words(variant: DepthwiseVariant) -> list[int]:
    """Where a sliding kernel's words lie in a panel, row by row. VNNI's are packed by columns."""
    if variant.sliding is None:
        return []
    width = variant.sliding.kernel[-1]
    height = variant.sliding.words(variant.rows_in_word)
    if variant.rows_in_word == 1:
        return list(range(height * width))
    return [column * height + row for row in range(height) for column in range(width)]


def _weights(k: ir.Builder, tile: Tile, c: ir.Expr, tap: ir.Value) -> list[ir.Expr]:
    packed = k.buffer(PACKED, tile.scalar)
    at = c * k.argument("panel_words") + tap * tile.width
    lanes = range(0, tile.width, tile.lanes)
    return [k.let("w", ir.load(packed, at + lane, tile.lanes)) for lane in lanes]


class _SourceRow(NamedTuple):
    start: ir.Expr
    is_real: ir.Expr  # and not padding


class _ResultRow(NamedTuple):
    """One row of a box, in the channels of one panel."""

    k: ir.Builder
    variant: DepthwiseVariant
    box: list[Walk]
    j: list[ir.Expr]  # its place in the box, along all axes but the last
    c: ir.Expr
    src_shift: ir.Value
    dst_shift: ir.Value

    @property
    def lanes(self) -> range:
        """The first lane of each of the panel's vectors."""
        return range(0, self.variant.tile.width, self.variant.tile.lanes)

    def zeros(self, name: str) -> list[ir.Var]:
        return [self.k.mutable(name, ir.Const(0, self.variant.tile.type)) for _ in self.lanes]

    def mask(self, lane: int) -> ir.Expr:
        channels = self.k.argument("channels")
        return lanes_below(self.c + lane, self.variant.tile.lanes, channels, self.variant.ragged)

    def source_row(self, tap: Sequence[ir.Value]) -> _SourceRow:
        """The row under one tap of the other axes."""
        outer = self.box[1:-1]
        n, *first = (
            walk.src + i * walk.src_step for walk, i in zip(self.box, self.j, strict=False)
        )
        places = [x + t * walk.tap_step for walk, x, t in zip(outer, first, tap, strict=True)]
        src = self.variant.src
        place, is_real = src.locate(self.k, places, [walk.src_extent for walk in outer])
        start = ir.dot([n, self.c, *place, 0], src.strides(self.k)) + self.src_shift
        return _SourceRow(self.k.let("line", start), is_real)

    def read(self, row: _SourceRow, x: ir.Expr, inside: bool = False) -> list[ir.Expr]:
        """Place `x` of the row, padding included. The caller may know that it is `inside`."""
        k = self.k
        src = self.variant.src
        strides = src.strides(k)
        values = self.zeros("x")
        tile = self.variant.tile
        wanted = ir.Type(tile.staged, tile.lanes) if self.variant.rows_in_word > 1 else tile.type
        if src.is_compensated(tile.instruction):
            for value in values:
                k.assign(value, ir.cast(src.staged_zero(k), tile.scalar))
        is_real = ir.TRUE
        if not (inside or self.variant.padded):
            (x,), is_real = src.locate(k, [x], [self.box[-1].src_extent])
            is_real = row.is_real & is_real
        with k.when(is_real):
            for lane, value in zip(self.lanes, values, strict=True):
                at = row.start + x * strides[-1] + lane * strides[1]
                element = src.read(k, at, wanted, self.c + lane, self.mask(lane))
                k.assign(value, ir.cast(element, tile.scalar))
        return list(values)

    def read_words(self, rows: Sequence[_SourceRow], x: ir.Expr, inside: bool) -> list[ir.Expr]:
        """As `read`, with the element of each of these rows in one word."""
        if len(rows) == 1:
            return self.read(rows[0], x, inside)
        tile = self.variant.tile
        bits = ir.Type(ir.Scalar.U32, tile.lanes)
        words = []
        for elements in zip(*(self.read(row, x, inside) for row in rows), strict=True):
            shifted = (ir.bitcast(each, bits) * 256**i for i, each in enumerate(elements))
            word = ir.bitcast(functools.reduce(operator.or_, shifted), tile.type)
            words.append(self.k.let("word", word))
        return words

    def first_sums(self) -> list[ir.Expr]:
        """What each result's sums start from."""
        k = self.k
        src = self.variant.src
        tile = self.variant.tile
        if not src.is_compensated(tile.instruction):
            return [ir.Const(0, tile.type) for _ in self.lanes]
        (compensation,) = weight_sums.compensation(k, tile, src.staged_zero(k), self.c)
        return [k.let("first_sum", -each) for each in compensation]

    def add(self, sums: Sequence[ir.Var], values: list[ir.Expr], weights: list[ir.Expr]) -> None:
        for total, value, weight in zip(sums, values, weights, strict=True):
            self.k.assign(total, self.variant.tile.instruction(value, weight, total))

    def store(self, j: ir.Expr, sums: Sequence[ir.Expr]) -> None:
        fusion = self.variant.fusion
        n, *spatial = map(Walk.result, self.box, [*self.j, j])
        for lane, total in zip(self.lanes, sums, strict=True):
            offsets = fusion.offsets(self.k, [n, self.c + lane, *spatial])
            offsets["dst"] += self.dst_shift
            fusion.store(self.k, total, offsets, self.mask(lane))

    def slide_then_store(
        self, sliding: Sliding, load_weights: Callable[[], list[list[ir.Expr]]]
    ) -> None:
        """A long epilogue gets a loop of its own, since the weights take most registers."""
        k = self.k
        tile = self.variant.tile
        *outer, walk = self.box
        waiting = k.allocate("waiting", tile.scalar, _STRETCH * tile.width)

        def keep(j: ir.Expr, sums: Sequence[ir.Expr]) -> None:
            for lane, total in zip(self.lanes, sums, strict=True):
                k.store(waiting, j * tile.width + lane, total)

        with k.loop("stretch", walk.length, step=_STRETCH) as first:
            length = k.let("length", ir.minimum(_STRETCH, walk.length - first))
            src = k.let("src", walk.src + first * sliding.stride * sliding.column_step(walk))
            part = walk._replace(length=length, src=src)
            self._replace(box=[*outer, part]).slide(sliding, load_weights(), keep)
            with k.loop("j", length) as j:
                sums = [ir.load(waiting, j * tile.width + lane, tile.lanes) for lane in self.lanes]
                self.store(first + j, sums)

    def slide(
        self,
        sliding: Sliding,
        weights: list[list[ir.Expr]],
        sink: Callable[[ir.Expr, Sequence[ir.Expr]], None],
    ) -> None:
        """Loads each column of the source once, for all the unfinished results that it meets."""
        k = self.k
        walk = self.box[-1]
        *outer_kernel, width = sliding.kernel
        stride = sliding.stride
        step = sliding.column_step(walk)
        rows = [self.source_row(tap) for tap in itertools.product(*map(range, outer_kernel))]
        depth = self.variant.rows_in_word
        words = [rows[first : first + depth] for first in range(0, len(rows), depth)]
        first_sums = self.first_sums()
        pending = [
            [k.mutable("sum", each) for each in first_sums] for _ in range(ceil_div(width, stride))
        ]

        def take(first: ir.Expr, columns: range, inside: bool = False) -> None:
            for column, (i, word) in itertools.product(columns, enumerate(words)):
                values = self.read_words(word, first + column * step, inside)
                for sums, tap in zip(pending, range(column, -1, -stride), strict=False):
                    self.add(sums, values, weights[i * width + tap])

        take(walk.src, range(width - stride))
        new_columns = range(width - stride, width)
        all_real = k.let("real", ir.all_of(row.is_real for row in rows))
        with k.loop("j", walk.length) as j:
            first = k.let("first", walk.src + j * stride * step)
            inside = walk.holds(first + new_columns[0] * step)
            inside &= first + new_columns[-1] * step < walk.src_extent
            with k.when(ir.TRUE if self.variant.padded else all_real & inside):
                take(first, new_columns, inside=True)
            with k.otherwise():
                take(first, new_columns)
            sink(j, pending[0])
            for sums, later in itertools.pairwise(pending):
                for total, value in zip(sums, later, strict=True):
                    k.assign(total, value)
            for total, start in zip(pending[-1], first_sums, strict=True):
                k.assign(total, start)

    def tiles(self) -> None:
        """For any kernel: a few results at a time, which share each load of a weight."""
        k = self.k
        tile = self.variant.tile
        _, *outer, walk = self.box
        kernel = [k.argument(f"axis_kernel{i + 1}") for i in range(self.variant.rank)]
        with k.loop("j", walk.length, step=tile.rows) as j:
            pixels = [self.zeros("sum") for _ in range(tile.rows)]
            registers = [total for sums in pixels for total in sums]
            blocks = BlockedSums(k, registers, PRODUCT_BLOCK, self.variant.long)
            with k.loops("tap", [each.taps for each in (walk, *outer)]) as (last, *tap):
                steps = zip(self.box[1:], [*tap, last], strict=True)
                place = [each.weight + t * each.weight_step for each, t in steps]
                blocks.reach(jobs.flatten([place[-1], *place[:-1]], [kernel[-1], *kernel[:-1]]))
                row = self.source_row(tap)
                weights = _weights(k, tile, self.c, jobs.flatten(place, kernel))
                for p, sums in enumerate(pixels):
                    x = walk.src + (j + p) * walk.src_step + last * walk.tap_step
                    self.add(sums, self.read(row, x), weights)
            blocks.finish()
            for p, sums in enumerate(pixels):
                with k.when(j + p < walk.length):
                    self.store(j + p, sums)
