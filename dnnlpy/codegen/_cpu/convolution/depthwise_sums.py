"""The sums of one register tile of a depthwise convolution.

Lanes run along the channels. Sums run over the last axis's taps, and within each over the other
axes' in row-major order. A register tile holds a few results along the axis whose taps come
innermost, which in an image is a column. So one load of the source serves several results, and the
taps of the other axes are loops.

With VNNI, a word holds the bytes of four columns. Other bytes are summed as floats where that is
exact. Elsewhere a packed weight is a pair whose second half is 0, so that it can be multiplied by
a whole 32-bit element.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._long_sums import PRODUCT_BLOCK, BlockedSums
from ..._plan import ceil_div
from ..shared import jobs, weight_sums
from ..shared import microkernel as micro
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from ..shared.source import Source, lanes_below
from ..shared.walk import Walk

_AVX2_VECTOR = ir.Type(ir.Scalar.F32, 8)


class Sharing(NamedTuple):
    """The tile's axis has few taps. They are written out, and its results share their loads."""

    kernel: tuple[int, ...]
    stride: int  # along the tile's axis
    dilated: bool  # along the tile's axis, whose stride is then 1


class DepthwiseVariant(NamedTuple):
    rank: int
    transposed: bool
    tile: Tile
    axis: int  # of a box, along which the rows of a tile lie
    sharing: Sharing | None
    src: Source
    fusion: Fusion
    ragged: bool  # the channels do not fill the last panel
    long: bool  # it sums in blocks
    padded: bool = False  # "src" holds its own padding, so that no load needs a test


def _located(k: ir.Builder, src: Source, walk: Walk, x: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """An element that is safe to read for place `x`, and whether that is real and not padding."""
    (x,), is_real = src.locate(k, [x], [walk.src_extent])
    is_real = k.let("real", is_real)
    return ir.select(is_real, x, 0), is_real


class Places(NamedTuple):
    """Where a tile reads along its axis. A short tile repeats its last place.

    Padding is read from a real element and then masked off. Behind a branch for each load, the
    compiler would put off all products until the last, and spill.
    """

    length: int
    steps: ir.Buffer  # each one's offset from the one before
    masks: ir.Buffer  # words of all ones for the real places; then `length` words of zeros

    @classmethod
    def of(cls, k: ir.Builder, variant: DepthwiseVariant, line: Walk) -> "Places":
        count, last, step = variant.tile.rows, line.length - 1, line.src_step
        if sharing := variant.sharing:
            taps = sharing.kernel[variant.axis - 1]
            count = (count - 1) * sharing.stride + taps
            last, step = last * sharing.stride + taps - 1, line.tap_step
        steps = k.allocate("steps", ir.Scalar.S64, count)
        masks = k.allocate("masks", _bits(variant.tile).scalar, 2 * count)
        previous = k.mutable("previous", 0)
        with k.loop("i", count) as i:
            x = k.let("x", line.src + ir.minimum(i, last) * step)
            if not variant.padded:
                x, is_real = _located(k, variant.src, line, x)
                none = ir.Const(0, ir.Type(masks.scalar))
                k.store(masks, i, ir.select(is_real, -1, none))
                k.store(masks, count + i, none)
            offset = k.let("offset", x * variant.src.strides(k)[variant.axis + 1])
            k.store(steps, i, offset - previous)
            k.assign(previous, offset)
        return cls(count, steps, masks)


def _bits(tile: Tile) -> ir.Type:
    return ir.Type(ir.Scalar.S64 if tile.scalar.size == 8 else ir.Scalar.S32, tile.lanes)


def _word(elements: Sequence[ir.Expr]) -> ir.Expr:
    """The low bytes of these vectors, side by side in each lane."""
    bits = ir.Type(ir.Scalar.U32, elements[0].type.lanes)
    shifted = (ir.bitcast(each, bits) * 256**i for i, each in enumerate(elements))
    return ir.bitcast(functools.reduce(operator.or_, shifted), elements[0].type)


class _SourceLine(NamedTuple):
    """What a tile reads under one tap of the other axes."""

    at: ir.Var  # the offset of the place that is being read
    first_mask: ir.Expr | None  # among those of the places


class ResultTile(NamedTuple):
    """The results of one register tile, in the channels of one panel from `c` on."""

    k: ir.Builder
    variant: DepthwiseVariant
    box: list[Walk]
    places: Places
    c: ir.Expr
    offsets: Sequence[ir.Expr] = ()  # what a stored 0 stands for, if there is a zero point

    @property
    def lanes(self) -> range:
        """The first lane of each of the panel's vectors."""
        return range(0, self.variant.tile.width, self.variant.tile.lanes)

    def mask(self, lane: int, checked: bool = True) -> ir.Expr:
        channels, ragged = self.k.argument("channels"), checked and self.variant.ragged
        return lanes_below(self.c + lane, self.variant.tile.lanes, channels, ragged)

    def with_offsets(self) -> "ResultTile":
        """Reads the zero points once, and not at each load."""
        k, tile, src = self.k, self.variant.tile, self.variant.src
        if src.zero_point is None:
            return self
        zero = ir.Const(0, tile.type)
        real = (src.real(k, zero, tile.type, self.c + n, self.mask(n), ir.TRUE) for n in self.lanes)
        return self._replace(offsets=[k.let("offset", each) for each in real])

    def sums(self, shift: ir.Value) -> micro.Sums:
        """A tile that meets no padding, and has all its channels, takes a loop with no tests."""
        k, variant = self.k, self.variant
        tile, src = variant.tile, variant.src
        sums = micro.new_sums(k, tile, tile.rows)
        if src.is_compensated(tile.instruction):
            (excess,) = weight_sums.compensation(k, tile, src.staged_zero(k), self.c)
            for totals in sums:
                for total, each in zip(totals, excess, strict=True):
                    k.assign(total, -each)
        blocks = BlockedSums(k, [each for row in sums for each in row], PRODUCT_BLOCK, variant.long)
        is_plain = self.c + tile.width <= k.argument("channels") if variant.ragged else ir.TRUE
        for walk in () if variant.padded else self.box[1:]:
            is_plain &= (walk.src >= 0) & (walk.src + walk.window <= walk.src_extent)
        with k.when(is_plain):
            self._add_taps(sums, blocks, shift, checked=False)
        with k.otherwise(), k.when(ir.all_of(walk.src_extent > 0 for walk in self.box[1:])):
            self._add_taps(sums, blocks, shift, checked=True)
        blocks.finish()
        return sums

    def _add_taps(
        self, sums: micro.Sums, blocks: BlockedSums, shift: ir.Value, checked: bool
    ) -> None:
        k, variant = self.k, self.variant
        sharing, axis = variant.sharing, variant.axis - 1
        if sharing and variant.tile.instruction.needs_compensation:
            height, width = sharing.kernel
            depth = variant.tile.depth
            for first in range(0, width, depth):
                columns = range(first, min(first + depth, width))
                lines = [self._line([0, column], shift, checked) for column in columns]
                words = [row * ceil_div(width, depth) + first // depth for row in range(height)]
                self._add(sums, lines, words, checked)
            return
        if sharing:
            kernel = [ir.index(taps) for taps in sharing.kernel]
            counts = [*kernel[:axis], ir.index(1), *kernel[axis + 1 :]]
        else:
            kernel = k.arguments("axis_kernel", variant.rank + 1)[1:]
            counts = [walk.taps for walk in self.box[1:]]
        written_out = sharing.kernel[axis] if sharing else 1
        with k.loop("tap", counts[-1]) as last:
            moved, along = self, self.box[-1]
            if checked and not sharing:  # the places move with this tap, and so do their masks
                along = along._replace(src=along.src + last * along.tap_step)
                moved = self._replace(places=Places.of(k, variant, along))
            elif not sharing:
                shift += last * along.tap_step * variant.src.strides(k)[-1]
            with k.loops("tap", counts[:-1]) as others:
                tap = [*others, last]
                steps = zip(self.box[1:], tap, strict=True)
                place = [walk.weight + t * walk.weight_step for walk, t in steps]
                blocks.reach(jobs.flatten([place[-1], *place[:-1]], [kernel[-1], *kernel[:-1]]))
                taps = [
                    jobs.flatten([*place[:axis], place[axis] + t, *place[axis + 1 :]], kernel)
                    for t in range(written_out)
                ]
                moved._add(sums, [self._line(tap, shift, checked)], taps, checked)

    def _line(self, tap: Sequence[ir.Value], shift: ir.Value, checked: bool) -> _SourceLine:
        k, variant = self.k, self.variant
        meets_padding = checked and not variant.padded
        corner, is_real = [], ir.TRUE
        for axis, (walk, t) in enumerate(zip(self.box[1:], tap, strict=True), start=1):
            x = ir.index(0) if axis == variant.axis else walk.src + t * walk.tap_step
            if meets_padding and axis != variant.axis:
                x, is_inside = _located(k, variant.src, walk, x)
                is_real &= is_inside
            corner.append(x)
        start = ir.dot([self.box[0].src, self.c, *corner], variant.src.strides(k)) + shift
        at = k.mutable("at", ir.call("dn_opaque", start, pure=False))
        if not meets_padding or variant.src.is_extended:
            return _SourceLine(at, None)
        first_mask = ir.select(is_real, 0, self.places.length)
        return _SourceLine(at, k.let("masks", ir.call("dn_opaque", first_mask, pure=False)))

    def _add(
        self, sums: micro.Sums, lines: list[_SourceLine], words: Sequence[ir.Value], checked: bool
    ) -> None:
        """Adds the products with these words of the panel, which are taps along the tile's axis."""
        k, tile, sharing = self.k, self.variant.tile, self.variant.sharing
        packed = k.buffer(PACKED, tile.scalar)
        panel = self.c * k.argument("panel_words")
        starts = [panel + word * tile.width for word in words]
        weights = [
            [k.let("w", ir.load(packed, start + lane, tile.lanes)) for start in starts]
            for lane in self.lanes
        ]
        stride = sharing.stride if sharing else 1
        is_crowded = sharing and tile.type.size == _AVX2_VECTOR.size
        for i in range(self.places.length):
            for line in lines:
                k.assign(line.at, line.at + ir.load(self.places.steps, i))
            for v, lane in enumerate(self.lanes):
                elements = [self._read(line, i, lane, checked) for line in lines]
                word = k.let("x", _word(elements) if len(elements) > 1 else elements[0])
                for r, totals in enumerate(sums):
                    if 0 <= (t := i - r * stride) < len(words):
                        k.assign(totals[v], tile.instruction(word, weights[v][t], totals[v]))
                        if is_crowded and t == len(words) - 1:
                            k.run("dn_settle", ir.bitcast(totals[v], _AVX2_VECTOR))

    def _read(self, line: _SourceLine, i: int, lane: int, checked: bool) -> ir.Expr:
        """A vector at place `i`, in the type of the sums."""
        k, tile, src = self.k, self.variant.tile, self.variant.src
        in_bytes = tile.instruction.needs_compensation
        wanted = ir.Type(tile.staged, tile.lanes) if in_bytes else tile.type
        at = line.at + lane * src.strides(k)[1]
        plain = src._replace(zero_point=None)
        x = ir.cast(plain.read(k, at, wanted, 0, self.mask(lane, checked)), tile.scalar)
        if self.offsets:
            x += self.offsets[lane // tile.lanes]
        if line.first_mask is None:
            return x
        mask = ir.broadcast(ir.load(self.places.masks, line.first_mask + i), tile.lanes)
        if not src.is_compensated(tile.instruction):
            return ir.bitcast(ir.bitcast(x, _bits(tile)) & mask, tile.type)
        return x & mask | ir.cast(src.staged_zero(k), tile.scalar) & (-1 - mask)
