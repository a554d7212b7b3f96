"""Winograd's three transforms. A work-item holds one channel of one tile in its registers.

The transforms spread an infinity or a NaN over a whole tile. So a tile that comes out not finite
is computed again, directly. So is a result that `codegen/_outliers.py` finds spoiled.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ir import _dsl as ir
from .._bilinear import Form, Matrix, minimal_filter, transform
from .._borders import locate
from .._epilogue import Access, Fusion
from .._outliers import FLOAT_OCTAVES, least_near, magnitude
from .._recipe import kernel_writer
from .doubles import Ending
from .index import LIBRARY, Divisor, each_element, unravel
from .operands import PACKED
from .taps import Slide

TRANSFORMED = "transformed"
PRODUCTS = "products"
PEAKS = "peaks"  # the largest magnitude in each channel of each tile's source
VERDICTS = "verdicts"  # one for each result of each tile
_ACCURATE, _ZERO, _SPOILED = range(3)
_F32 = ir.Scalar.F32
_S32 = ir.Scalar.S32

Forms = tuple[Form, ...]


class PaddedSource(NamedTuple):
    access: Access
    padding_mode: str


@kernel_writer
def weights_kernel(forms: Forms, weights: Access, index: ir.Scalar, items: int) -> ir.Kernel:
    """Writes a packed matrix for each group and point, in the layout that `pack.py` describes."""
    k = ir.Builder("winograd_weights", index)
    filters = [minimal_filter(*form) for form in forms]
    matrices = [f.weights + f.weights[-1:] * (f.products - len(f.weights)) for f in filters]
    groups, padded, columns = (Divisor.argument(k, n) for n in ("groups", "padded", "columns"))
    with each_element(k) as element:
        block, group, channel, column = unravel(k, element, [groups, padded, columns])
        result = k.let("result", block * columns.value + column)
        real = (channel < k.argument("inner")) & (result < k.argument("out_channels"))
        taps = [
            k.let("w", _weight(k, weights, [group, result, channel, *tap], real))
            for tap in _places([form.taps for form in forms])
        ]
        points = _transform_tile(k, matrices, taps)
        interleave = Divisor.argument(k, "interleave")
        part, rest = unravel(k, channel, [interleave])
        plane = k.let("plane", padded.value * columns.value)
        first = (block * groups.value + group) * len(points) * plane
        first = k.let("first", first + (part * columns.value + column) * interleave.value + rest)
        for point, value in enumerate(points):
            k.store(k.buffer(PACKED, _F32), first + point * plane, value)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


@kernel_writer
def source_kernel(forms: Forms, src: PaddedSource, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("winograd_source", index)
    with each_element(k) as element:
        tile = _TileChannel.of(k, forms, element, "padded")
        real = k.let("real", tile.channel < k.argument("inner"))
        window = [
            k.let("x", tile.source(src, tile.channel, place, real))
            for place in _places([form.span for form in forms])
        ]
        k.store(k.buffer(PEAKS, _S32), element, _largest(map(magnitude, window)))
        points = _transform_tile(k, [minimal_filter(*form).inputs for form in forms], window)
        for at, value in zip(tile.points(k.argument("padded")), points, strict=True):
            k.store(k.buffer(TRANSFORMED, _F32), at, value)
    return k.finish(work_group=(items, 1, 1), reserved_regs=96, libraries=(LIBRARY,))


@kernel_writer
def verdicts_kernel(forms: Forms, src: PaddedSource, index: ir.Scalar, items: int) -> ir.Kernel:
    """A work-item searches one result's window for a value near its tile's peak.

    On ordinary data, it finds one in the first few channels.
    """
    k = ir.Builder("winograd_verdicts", index)
    zero = ir.Const(0, ir.Type(_S32))
    channels = k.argument("inner")
    with each_element(k) as element:
        tile = _TileChannel.of(k, forms, element, "tile_results")
        number = tile.channel  # here, a tile's work-items stand for its results
        peak = k.mutable("peak", zero)
        first = k.let("first", tile.number * k.argument("padded"))
        with k.loop("c", channels, unroll=8) as c:
            k.assign(peak, ir.maximum(peak, ir.load(k.buffer(PEAKS, _S32), first + c)))
        near = k.let("near", least_near(peak, FLOAT_OCTAVES))
        is_judged = k.let("is_judged", (peak > 0) & tile.pixel(number)[1])
        start = [at * form.stride for at, form in zip(tile.result(number), forms, strict=True)]
        largest = k.mutable("largest", zero)
        channel = k.mutable("channel", ir.Const(0, k.index_type))
        with k.repeat_while(is_judged & (largest < near) & (channel < channels)):
            with k.loops("tap", [ir.Const(form.taps, k.index_type) for form in forms]) as tap:
                x = tile.source(src, channel, [a + t for a, t in zip(start, tap, strict=True)])
                k.assign(largest, ir.maximum(largest, magnitude(x)))
            k.assign(channel, channel + 1)
        fault = ir.select(largest > 0, ir.Const(_SPOILED, zero.type), _ZERO)
        verdict = ir.select(is_judged & (largest < near), fault, _ACCURATE)
        k.store(k.buffer(VERDICTS, _S32), element, verdict)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


@kernel_writer
def results_kernel(
    forms: Forms,
    src: PaddedSource,
    weights: Access,
    fusion: Ending,
    index: ir.Scalar,
    items: int,
    sub_group: int,
) -> ir.Kernel:
    """Without a `sub_group`, Intel's compiler would take a wider one, and spill."""
    k = ir.Builder("winograd_results", index)
    count = math.prod(form.results for form in forms)
    with each_element(k) as element:
        tile = _TileChannel.of(k, forms, element, "out_channels")
        products = k.buffer(PRODUCTS, _F32)
        points = [k.let("m", ir.load(products, at)) for at in tile.points(k.argument("n"))]
        results = _transform_tile(k, [minimal_filter(*form).output for form in forms], points)
        is_finite = ir.call("fabs", sum(results[1:], results[0])) < math.inf
        sums = k.allocate("sums", _F32, count)
        for place, value in enumerate(results):
            k.store(sums, place, value)
        is_light = isinstance(fusion, Fusion) and fusion.is_light
        verdicts = k.buffer(VERDICTS, _S32)
        first = k.let("first", tile.number * count)
        worst = _largest(ir.load(verdicts, first + place) for place in range(count))
        with k.when(is_finite & ir.equal(worst, _ACCURATE)):
            with k.loop("result", count, unroll=count if is_light else 1) as number:
                tile.store(fusion, number, ir.load(sums, number))
        with k.otherwise(), k.loop("result", count) as number:
            verdict = k.let("verdict", ir.load(verdicts, first + number))
            total = k.mutable(
                "total", ir.select(ir.equal(verdict, _ZERO), 0, ir.load(sums, number))
            )
            with k.when(~is_finite | ir.equal(verdict, _SPOILED)):
                k.assign(total, tile.direct_sum(src, weights, number))
            tile.store(fusion, number, total)
    return k.finish(
        work_group=(items, 1, 1), sub_group=sub_group, reserved_regs=96, libraries=(LIBRARY,)
    )


class _TileChannel(NamedTuple):
    """A work-item's share. `row` numbers its tile within the launch's piece of the batch."""

    k: ir.Builder
    forms: Forms
    group: ir.Expr
    row: ir.Expr
    channel: ir.Expr  # within the group
    image: ir.Expr
    corner: list[ir.Expr]  # the tile's first result

    @classmethod
    def of(cls, k: ir.Builder, forms: Forms, element: ir.Expr, channels: str) -> "_TileChannel":
        extents = [Divisor.argument(k, "m"), Divisor.argument(k, channels)]
        group, row, channel = unravel(k, element, extents)
        tiles = Divisor.arguments(k, "tiles", len(forms))
        image, *tile = unravel(k, k.argument("first_tile") + row, tiles)
        corner = [k.let("corner", at * form.results) for at, form in zip(tile, forms, strict=True)]
        return cls(k, forms, group, row, channel, image, corner)

    @property
    def number(self) -> ir.Expr:
        """The tile's number among those of all groups."""
        return self.group * self.k.argument("m") + self.row

    def points(self, pitch: ir.Expr) -> list[ir.Expr]:
        """Where its points lie in scratch memory whose rows have this pitch."""
        k = self.k
        count = math.prod(minimal_filter(*form).products for form in self.forms)
        plane = k.let("plane", k.argument("m") * pitch)
        first = k.let("first", self.group * count * plane + self.row * pitch + self.channel)
        return [first + point * plane for point in range(count)]

    def source(
        self,
        src: PaddedSource,
        channel: ir.Expr,
        place: Sequence[ir.Value],
        mask: ir.Expr = ir.TRUE,
    ) -> ir.Expr:
        """The element at that place of the tile's window, padding included."""
        k = self.k
        buffer, strides = src.access.bind(k)
        slides = Slide.each(k, len(self.forms))
        parts = zip(self.corner, self.forms, slides, strict=True)
        origin = [first * form.stride - slide.size("before") for first, form, slide in parts]
        element = [first + step for first, step in zip(origin, place, strict=True)]
        element, inside = locate(k, element, [s.size("src") for s in slides], src.padding_mode)
        if src.padding_mode != "zeros":
            place = [x - first for x, first in zip(element, origin, strict=True)]
        start = [self.image, self.group * k.argument("inner") + channel, *origin]
        at = k.let("start", ir.dot(start, strides)) + ir.dot(place, strides[2:])
        return ir.cast(ir.load(buffer, at, mask=mask & inside), _F32)

    def direct_sum(self, src: PaddedSource, weights: Access, number: ir.Expr) -> ir.Expr:
        """That result of the tile, summed in the direct kernel's order."""
        k = self.k
        result = self.result(number)
        total = k.mutable("total", ir.Const(0, ir.Type(_F32)))
        stops = [ir.Const(form.taps, k.index_type) for form in self.forms]
        with k.loops("tap", [*stops, k.argument("inner")]) as (*tap, channel):
            parts = zip(result, self.forms, tap, strict=True)
            x = self.source(src, channel, [at * form.stride + t for at, form, t in parts])
            w = _weight(k, weights, [self.group, self.channel, channel, *tap])
            k.assign(total, ir.fma(x, w, total))
        return total

    def store(self, fusion: Ending, number: ir.Expr, value: ir.Expr) -> None:
        k = self.k
        pixel, is_within = self.pixel(number)
        with k.when(is_within):
            channel = self.group * k.argument("out_channels") + self.channel
            fusion.store(k, value, fusion.offsets(k, [self.image, channel, *pixel]))

    def pixel(self, number: ir.Expr) -> tuple[list[ir.Expr], ir.Expr]:
        """Where that result of the tile lies in the image, and whether that is within the array."""
        pixel = [first + at for first, at in zip(self.corner, self.result(number), strict=True)]
        extents = self.k.arguments("dst", len(pixel))
        return pixel, ir.all_of(at < extent for at, extent in zip(pixel, extents, strict=True))

    def result(self, number: ir.Expr) -> list[ir.Expr]:
        """Where it lies in the tile."""
        extents = [ir.Const(form.results, number.type) for form in self.forms[1:]]
        return unravel(self.k, number, extents)


def _weight(
    k: ir.Builder, weights: Access, position: Sequence[ir.Value], mask: ir.Expr = ir.TRUE
) -> ir.Expr:
    buffer, strides = weights.bind(k)
    at = k.argument("first_tap") + ir.dot(position, strides)
    return ir.cast(ir.load(buffer, at, mask=mask), _F32)


def _largest(values: Iterable[ir.Expr]) -> ir.Expr:
    """As a balanced tree. Over a whole tile, a chain of maxima would nest too deeply."""
    first, *rest = values
    half = len(rest) // 2
    return ir.maximum(_largest([first, *rest[:half]]), _largest(rest[half:])) if rest else first


def _places(shape: Sequence[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, shape)))


def _transform_tile(
    k: ir.Builder, matrices: Sequence[Matrix], values: Sequence[ir.Expr]
) -> list[ir.Expr]:
    """Applies a matrix along each axis of a row-major tile, the last axis first."""
    for matrix in reversed(matrices):
        size = len(matrix[0])
        lines = [
            [k.let("t", value) for value in transform(k, matrix, values[first : first + size])]
            for first in range(0, len(values), size)
        ]
        values = [value for column in zip(*lines, strict=True) for value in column]  # now axis 0
    return list(values)
