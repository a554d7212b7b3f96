"""Winograd's products on 16-bit integers, for `algorithm="fast"`. They run at twice the rate.

At each point, a tile's channels are scaled to a fixed Euclidean norm and rounded, and so are the
weights. By Cauchy and Schwarz, no sum can then overflow 32 bits. A fixed dither is added before
rounding, so that the errors of equal values do not add up. Every sum then has about the same noise,
whatever the data, and the scales alone tell a tile's error.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from ....ir import _dsl as ir
from ..._bilinear import Bilinear, Form, minimal_filter
from ..._math import larger
from ..._plan import round_up
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared.across_lanes import across_lanes
from ..shared.microkernel import Tile
from ..shared.pack import PACKED, word
from ..shared.transpose import transposed
from .tiles import TileBlock, WinogradVariant

FLOAT_WEIGHTS = "float_weights"  # the transformed weights, before they are scaled
COLUMN_SCALES = "column_scales"

_NORM = 32700.0  # a little under the largest int16
_WEIGHTS_NORM = 65000.0  # the product of the two is a little under the largest int32
_NOISE = math.hypot(_NORM, _WEIGHTS_NORM) / math.sqrt(6)  # dithered rounding has a variance of 1/6
_DITHER_PERIOD = 256  # channels of the source
_MAX_ERROR = 0.0075  # of the root mean square of a tile's results; the promise is 0.01
_TINY = 1e-30  # a sum of squares below this may have lost terms to underflow
_F32 = ir.Scalar.F32


class SourceScaler:
    """Turns the transformed tiles of a block into integers, one tile at a time."""

    def __init__(self, block: TileBlock) -> None:
        self._block = block
        k = block.k
        filters = block.variant.filters
        self._points = math.prod(block.variant.points)
        self._floats = k.buffer("float_tile", _F32)
        self._start = k.let("start", block.worker * k.argument("float_tile_size"))
        self._weight_norms = _table(k, map(_weight_norms, filters))
        self._gains = _table(
            k, ([math.hypot(*c) for c in zip(*f.output, strict=True)] for f in filters)
        )
        lanes = block.variant.tile.lanes
        self._dither = k.allocate("dither", _F32, _DITHER_PERIOD)
        with k.loop("c", _DITHER_PERIOD, step=lanes) as c:
            k.store(self._dither, c, _dither(ir.ramp(ir.cast(c, ir.Scalar.S32), lanes)))
        self._factors = k.allocate("factors", _F32, round_up(self._points, lanes))
        self._squares = k.allocate("squares", _F32, self._factors.size * lanes)
        with k.loop("spare", self._squares.size, start=self._points * lanes, step=lanes) as spare:
            k.store(self._squares, spare, ir.Const(0, block.variant.tile.type))

    def keep(self, point: list[ir.Expr], channel: ir.Expr, value: ir.Expr) -> None:
        row = self._row(jobs.flatten(point, self._block.variant.points))
        self._block.k.store(self._floats, row + channel, value)

    def scale(self, number: ir.Expr) -> None:
        """From what was kept, fills that tile's rows of "transformed", its scales and its error."""
        is_zero = self._sum_squares()
        noise = self._choose_scales(number)
        scales, start = _scales(self._block, number)
        self._block.k.store(scales, start + self._points, ir.select(is_zero, 0, noise))
        self._round(number)

    def _sum_squares(self) -> ir.Expr:
        """For each point, lane by lane. Tells whether the whole tile is 0."""
        k = self._block.k
        vector = self._block.variant.tile.type
        bits = ir.Type(ir.Scalar.S32, vector.lanes)
        any_bits = k.mutable("any_bits", ir.Const(0, bits))
        with k.loop("point", self._points) as point:
            squares = k.mutable("squares", ir.Const(0, vector))
            with k.loop("c", k.argument("pitch"), step=vector.lanes) as c:
                x = k.let("x", ir.load(self._floats, self._row(point) + c, vector.lanes))
                k.assign(squares, ir.fma(x, x, squares))
                k.assign(any_bits, any_bits | ir.bitcast(x, bits))
            k.store(self._squares, point * vector.lanes, squares)
        return k.let("is_zero", ir.equal(ir.to_bits(ir.unequal(any_bits & 0x7FFFFFFF, 0)), 0))

    def _choose_scales(self, number: ir.Expr) -> ir.Expr:
        """For a vector of points at a time. Gives the norm of the tile's error."""
        k = self._block.k
        vector = self._block.variant.tile.type
        lanes = vector.lanes
        scales, start = _scales(self._block, number)
        variance = k.mutable("variance", ir.Const(0, vector))
        with k.loop("point", self._points, step=lanes) as point:
            rows = [ir.load(self._squares, (point + i) * lanes, lanes) for i in range(lanes)]
            squares = sum(transposed(k, rows), start=ir.Const(_TINY, vector))
            norm = k.let("norm", ir.call("sqrt", squares))
            k.store(self._factors, point, _NORM / norm)
            scale = k.let("scale", norm * ir.load(self._weight_norms, point, lanes) * (1 / _NORM))
            k.store(scales, start + point, scale)
            noise = k.let("noise", scale * ir.load(self._gains, point, lanes) * _NOISE)
            k.assign(variance, ir.fma(noise, noise, variance))
        return ir.call("sqrt", across_lanes(k, variance, operator.add))

    def _round(self, number: ir.Expr) -> None:
        k = self._block.k
        lanes = self._block.variant.tile.lanes
        pitch = k.argument("pitch")
        with k.loop("point", self._points) as point:
            factor = k.let("factor", ir.broadcast(ir.load(self._factors, point), lanes))
            transformed, start = self._block.transformed(number, point)
            row = k.let("row", start)
            with k.loop("c", pitch, step=lanes) as c:
                x = ir.load(self._floats, self._row(point) + c, lanes)
                dither = ir.load(self._dither, c & (_DITHER_PERIOD - 1), lanes)
                rounded = _rounded(ir.fma(x, factor, dither))
                # A cast would saturate, where this keeps the low bits.
                halves = ir.Type(ir.Scalar.S16, lanes)
                k.store(
                    transformed, row + c, ir.call(f"convert_short{lanes}", rounded, returns=halves)
                )

    def _row(self, point: ir.Expr) -> ir.Expr:
        return self._start + point * self._block.k.argument("float_pitch")


def real_product(block: TileBlock, number: ir.Expr, point: list[ir.Expr], sums: ir.Expr) -> ir.Expr:
    """Integer sums in the tile's own scale. The columns' scales come after the transform."""
    scales, start = _scales(block, number)
    return ir.cast(sums, _F32) * ir.load(scales, start + jobs.flatten(point, block.variant.points))


def column_scales(block: TileBlock, column: ir.Expr) -> ir.Expr:
    k = block.k
    variant = block.variant
    first = block.group * k.argument("packed_panels") * (variant.tile.width * variant.slices)
    return ir.load(k.buffer(COLUMN_SCALES, _F32), first + column, variant.tile.lanes)


def margin(block: TileBlock, number: ir.Expr, column: ir.Expr, squares: ir.Expr) -> ir.Expr:
    """By how much a vector of a tile's sums of squares exceeds what its error calls for.

    That is negative where a large part of the source cancels, as under an edge filter.
    """
    k = block.k
    scales, start = _scales(block, number)
    noise = k.let("noise", ir.load(scales, start + math.prod(block.variant.points)))
    columns = k.let("columns", column_scales(block, column))
    least = k.let("least", columns * (noise * (1 / _MAX_ERROR)))
    needed = ir.select((columns > 0) & (noise > 0), ir.fma(least, least, _TINY), 0)
    return across_lanes(k, squares - needed, operator.add)


def scratch_layout(variant: WinogradVariant, block: int, pitch: int) -> dict[str, int]:
    """The sizes of the buffers that only scaled products need, in elements."""
    points = math.prod(variant.points)
    float_pitch = pitch + variant.tile.lanes * (pitch % 128 == 0)  # staggers the cache's sets
    return {
        "float_pitch": float_pitch,
        "float_tile_size": points * float_pitch,
        "scales_size": block * _scales_pitch(variant),
    }


@kernel_writer
def weights_kernel(forms: tuple[Form, ...], tile: Tile) -> ir.Kernel:
    """From the panels of floats to panels of pairs. `tile` has the instruction for those.

    A column has one scale, times a constant for each point. So it can be undone on the results,
    which are fewer than the points.
    """
    k = ir.Builder("winograd_scale_weights")
    floats = k.buffer(FLOAT_WEIGHTS, _F32)
    packed = k.buffer(PACKED, tile.scalar)
    filters = [minimal_filter(*form) for form in forms]
    points = math.prod(len(each.weights) for each in filters)
    norms = _table(k, (_weight_norms(each)[: len(each.weights)] for each in filters))
    channels = k.argument("in_channels")
    words = k.argument("words")
    vector = ir.Type(_F32, tile.lanes)
    with jobs.each_job(k, jobs.worker(k)) as job:
        panel, part = jobs.unflatten(k, job, (0, tile.vectors))
        lane = part * tile.lanes

        def weight(point: ir.Expr, channel: ir.Expr) -> ir.Expr:
            row = (panel * points + point) * (channels + 1) + channel
            return ir.load(floats, row * tile.width + lane, tile.lanes, mask=channel < channels)

        scale = k.mutable("scale", ir.Const(0, vector))
        sizes = k.mutable("sizes", ir.Const(0, vector))  # 0 only for zeros, and keeps a NaN
        with k.loop("point", points) as point:
            squares = k.mutable("squares", ir.Const(_TINY, vector))
            peak = k.mutable("peak", ir.Const(0, vector))
            with k.loop("channel", channels) as channel:
                size = k.let("size", ir.call("fabs", weight(point, channel)))
                k.assign(squares, ir.fma(size, size, squares))
                k.assign(peak, larger(size, peak))
                k.assign(sizes, sizes + size)
            needed = larger(ir.call("sqrt", squares) / _WEIGHTS_NORM, peak / _NORM)
            k.assign(scale, larger(k.let("needed", needed / ir.load(norms, point)), scale))
        k.store(k.buffer(COLUMN_SCALES, _F32), job * tile.lanes, ir.select(sizes > 0, scale, sizes))
        with k.loop("point", points) as point:
            factor = k.let("factor", 1 / (scale * ir.load(norms, point)))
            with k.loop("word", words) as w:

                def element(i: int) -> ir.Expr:
                    # Points and lanes start at different places of the dither.
                    place = point * 977 + 2 * w + i
                    places = ir.ramp(ir.cast(place % 2**14, ir.Scalar.S32), tile.lanes, 61)
                    low = _rounded(ir.fma(weight(point, 2 * w + i), factor, _dither(places)))
                    low &= 0xFFFF
                    return low if i == 0 else ir.select(low < 0x8000, low, low - 0x10000)

                row = (panel * points + point) * (words + 1) + w
                k.store(packed, row * tile.width + lane, word(tile, element))
    return jobs.finish(k, tile.lanes)


def _scales(block: TileBlock, number: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
    """Where a tile keeps a scale for each point, and after them the norm of its error."""
    k = block.k
    start = block.worker * k.argument("scales_size") + number * _scales_pitch(block.variant)
    return k.buffer("scales", _F32), start


def _scales_pitch(variant: WinogradVariant) -> int:
    return round_up(math.prod(variant.points) + 1, variant.tile.lanes)


def _weight_norms(form: Bilinear) -> list[float]:
    """By how much the transform enlarges random weights, at each point."""
    last = len(form.weights) - 1
    return [math.hypot(*form.weights[min(i, last)]) for i in range(form.products)]


def _table(k: ir.Builder, factors: Iterable[Sequence[float]]) -> ir.Buffer:
    """For each point of a tile, the product of one factor for each axis. Zeros fill a vector."""
    values = list(map(math.prod, itertools.product(*factors)))
    values += [0.0] * (-len(values) % 16)
    table = k.allocate("table", _F32, len(values))
    for i, value in enumerate(values):
        k.store(table, i, ir.Const(value, ir.Type(_F32)))
    return table


def _dither(places: ir.Expr) -> ir.Expr:
    """Steps of the golden ratio, which fill the interval from -1/2 to 1/2 evenly."""
    return ir.cast(places * 40503 & 0xFFFF, _F32) * 2.0**-16 - (0.5 - 2.0**-17)


def _rounded(x: ir.Expr) -> ir.Expr:
    """Adding 1.5 * 2^23 leaves the nearest int16 in the low bits."""
    return ir.bitcast(x + 1.5 * 2**23, ir.Type(ir.Scalar.S32, x.type.lanes))
