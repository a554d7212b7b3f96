"""The kernels of Winograd on bytes: one transforms the weights, and the other convolves.

A worker transforms a block of tiles once, to 16-bit integers. For each panel it then runs one
product for each point, and transforms the tiles back. The sums are exact, so nothing is checked.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._recipe import kernel_writer
from ..shared import jobs, planes
from ..shared import microkernel as micro
from ..shared.microkernel import Prefetch, Tile
from ..shared.pack import PACKED, word
from ..shared.patch import Stager
from ..shared.source import Source, lanes_below
from ..shared.walk import Walk
from .exact_filters import TAPS, Matrix, exact_filter, transform

CHANNELS = 16  # in one vector of the source's transform
_S16 = ir.Scalar.S16


class ExactVariant(NamedTuple):
    results: int  # along each axis of a tile
    tile: Tile  # the microkernel's, whose rows are Winograd's tiles
    src: Source
    fusion: Fusion
    ragged_channels: bool  # the source's channels do not fill the last vector
    ragged_panels: bool  # the result's channels do not fill the last panel

    @property
    def side(self) -> int:
        """The source's elements, and the points, along each axis of a tile."""
        return self.results + TAPS - 1


class _Run(NamedTuple):
    """Tiles that follow each other along a row."""

    first: ir.Expr  # the first one's number in the block
    length: ir.Expr
    corner: list[ir.Expr]  # the first result's image, row and column


@kernel_writer
def kernel(variant: ExactVariant) -> ir.Kernel:
    k = ir.Builder("exact_winograd")
    worker = jobs.worker(k)
    size = k.argument("block")
    ready = k.mutable("ready", -1)
    with jobs.each_job(k, worker) as job:
        index, panel = jobs.unflatten(k, job, (0, k.argument("panels")))
        count = k.let("count", ir.minimum(size, k.argument("all_tiles") - index * size))
        block = _Block(k, variant, worker, index * size, count)
        with k.when(ir.unequal(index, ready)):
            k.assign(ready, index)
            block.transform_source()
        block.multiply(panel)
        block.write_results(panel)
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.reserved_regs)


class _Block(NamedTuple):
    """`size` tiles from number `first` on, in row-major order.

    "transformed" is [point][tile][channel], and "products" is [point][tile][column].
    """

    k: ir.Builder
    variant: ExactVariant
    worker: ir.Expr
    first: ir.Expr
    size: ir.Expr

    def transform_source(self) -> None:
        k = self.k
        variant = self.variant
        patch, start = self._scratch("patch", _S16)
        transformed, planes_start = self._scratch("transformed", _S16)
        pixel, plane = k.argument("pixel"), k.argument("transformed_plane")
        stager = Stager(
            k, variant.src, ir.index(0), k.argument("in_channels"), patch, start, CHANNELS,
            variant.ragged_channels,
        )  # fmt: skip
        with self._runs() as run:
            image, top, left = run.corner
            firsts = image, top - k.argument("axis_before0"), left - k.argument("axis_before1")
            lengths: list[ir.Value] = [1, variant.side, run.length * variant.results + TAPS - 1]
            extents = k.argument("tiles0"), *k.arguments("axis_src", 2)
            _, row, _ = stager.stage_dense(list(map(Walk.over, firsts, lengths, extents)), pixel)
            with k.loop("t", run.length) as t, k.loop("c", pixel, step=CHANNELS) as c:
                at = k.let("at", start + t * variant.results * pixel + c)
                to = k.let("to", planes_start + (run.first + t) * k.argument("pitch") + c)
                _transform_square(
                    k, exact_filter(variant.results).inputs, ir.Type(_S16, CHANNELS),
                    lambda y, x: ir.load(patch, at + y * row + x * pixel, CHANNELS),
                    lambda y, x, v: k.store(transformed, to + (y * variant.side + x) * plane, v),
                )  # fmt: skip

    def multiply(self, panel: ir.Expr) -> None:
        k = self.k
        tile = self.variant.tile
        points = self.variant.side**2
        words = k.argument("words")
        packed = k.buffer(PACKED, tile.scalar)
        a, a_start = self._scratch("transformed", _S16)
        c, c_start = self._scratch("products", tile.scalar)
        with k.loop("point", points) as point:
            number = k.let("number", panel * points + point)
            weights = k.let("weights", number * words * tile.width)
            is_last = number + 1 >= k.argument("panels") * points
            ahead = k.mutable("ahead", ir.select(is_last, 0, weights + words * tile.width))
            a_plane = k.let("plane", a_start + point * k.argument("transformed_plane"))
            c_plane = k.let("plane", c_start + point * k.argument("products_plane"))
            with micro.row_tiles(k, tile, self.size) as (first, height):

                def product(rows: int) -> None:
                    pitch = k.argument("pitch")
                    starts = [k.let("row", a_plane + (first + r) * pitch) for r in range(rows)]
                    sums = micro.new_sums(k, tile, rows)
                    micro.multiply_add(
                        k, tile, sums, a, starts, packed, weights, words,
                        ragged=False, prefetch=Prefetch(ahead, k.argument("rate")),
                    )  # fmt: skip
                    micro.store_sums(k, tile, sums, c, k.let("at", c_plane + first * tile.width))

                micro.for_height(k, tile, height, product)

    def write_results(self, panel: ir.Expr) -> None:
        """A run's sums wait in "sums", as [row][result][column], for the epilogue."""
        k = self.k
        variant = self.variant
        tile = variant.tile
        exact = exact_filter(variant.results)
        products, planes_start = self._scratch("products", tile.scalar)
        sums, start = self._scratch("sums", tile.scalar)
        plane, row = k.argument("products_plane"), k.argument("sums_pitch")
        wrapping = ir.Type(ir.Scalar.U32, tile.lanes)
        with self._runs() as run:
            with k.loop("t", run.length) as t, k.loop("lane", tile.width, step=tile.lanes) as lane:
                at = k.let("at", planes_start + (run.first + t) * tile.width + lane)
                to = k.let("to", start + t * variant.results * tile.width + lane)

                def read(y: ir.Value, x: ir.Value) -> ir.Expr:
                    total = ir.load(products, at + (y * variant.side + x) * plane, tile.lanes)
                    return ir.bitcast(total, wrapping)

                def write(y: ir.Value, x: ir.Value, total: ir.Expr) -> None:
                    k.store(sums, to + y * row + x * tile.width, exact.unscaled(total))

                _transform_square(k, exact.output, wrapping, read, write)
            image, top, left = run.corner
            height, width = k.arguments("axis_dst", 2)
            length = k.let("length", ir.minimum(run.length * variant.results, width - left))
            with k.loop("y", ir.minimum(variant.results, height - top)) as y:
                corner = [image, panel * tile.width, top + y, left]
                self._store_row(sums, k.let("start", start + y * row), corner, length)

    def _store_row(
        self, sums: ir.Buffer, start: ir.Expr, corner: list[ir.Expr], length: ir.Expr
    ) -> None:
        k = self.k
        tile, fusion = self.variant.tile, self.variant.fusion
        image, column, y, left = corner
        end = k.argument("out_channels")
        if fusion.along_rows:
            columns = k.let("columns", ir.minimum(tile.width, end - column))
            planes.store_row(k, fusion, tile, sums, start, corner, columns, length)
            return
        fusion = fusion.holding_scalars(k, tile.lanes)
        with k.group(ir.MASK_GROUP), k.loop("x", length) as x:
            lanes = range(0, tile.width, tile.lanes)
            totals = [ir.load(sums, start + x * tile.width + lane, tile.lanes) for lane in lanes]
            ragged = self.variant.ragged_panels
            masks = [lanes_below(column + lane, tile.lanes, end, ragged) for lane in lanes]
            fusion.store_adjacent(k, totals, fusion.offsets(k, [image, column, y, left + x]), masks)

    def _scratch(self, name: str, scalar: ir.Scalar) -> tuple[ir.Buffer, ir.Expr]:
        """A buffer, and where this worker's part of it starts."""
        return self.k.buffer(name, scalar), self.worker * self.k.argument(f"{name}_size")

    @contextmanager
    def _runs(self) -> Iterator[_Run]:
        k = self.k
        tiles = k.arguments("tiles", 3)
        done = k.mutable("done", 0)
        with k.repeat_while(done < self.size):
            image, *places = jobs.unflatten(k, self.first + done, tiles)
            length = k.let("length", ir.minimum(self.size - done, tiles[-1] - places[-1]))
            corner = [image, *(k.let("corner", at * self.variant.results) for at in places)]
            yield _Run(k.let("first_tile", done), length, corner)
            k.assign(done, done + length)


def _transform_square(
    k: ir.Builder,
    matrix: Matrix,
    vector: ir.Type,
    read: Callable[[ir.Value, ir.Value], ir.Expr],
    write: Callable[[ir.Value, ir.Value, ir.Expr], None],
) -> None:
    """Applies the matrix along the rows and then down the columns. Both take a row and a column."""
    given, taken = len(matrix), len(matrix[0])
    partial = k.allocate("partial", vector.scalar, taken * given * vector.lanes)
    with k.loop("y", taken) as y:
        row = [k.let("x", read(y, x)) for x in range(taken)]
        for x, value in enumerate(transform(matrix, row)):
            k.store(partial, (y * given + x) * vector.lanes, value)
    with k.loop("x", given) as across:
        places = ((down * given + across) * vector.lanes for down in range(taken))
        column = [k.let("x", ir.load(partial, at, vector.lanes)) for at in places]
        for down, value in enumerate(transform(matrix, column)):
            write(down, across, value)


@kernel_writer
def packer(results: int, tile: Tile, weights: Source) -> ir.Kernel:
    """Fills panels of [point][word][column]. Channels and columns past the last get zeros."""
    k = ir.Builder("pack_exact_winograd")
    matrix = exact_filter(results).weights
    side, words = len(matrix), k.argument("words")
    strides = weights.strides(k)
    pair = k.allocate("pair", tile.scalar, tile.depth * side**2 * tile.lanes)
    with (
        jobs.each_job(k, jobs.worker(k)) as panel,
        k.loop("lane", tile.width, step=tile.lanes) as lane,
        k.loop("word", words) as w,
    ):
        column = k.let("column", panel * tile.width + lane)
        real = lanes_below(column, tile.lanes, k.argument("out_channels"))
        with k.loop("half", tile.depth) as half:
            channel = k.let("channel", w * tile.depth + half)

            def read(y: ir.Value, x: ir.Value) -> ir.Expr:
                at = ir.dot((0, column, channel, y, x), strides)
                return weights.read(k, at, tile.type, 0, real, channel < k.argument("in_channels"))

            def write(y: ir.Value, x: ir.Value, value: ir.Expr) -> None:
                k.store(pair, ((y * side + x) * tile.depth + half) * tile.lanes, value)

            _transform_square(k, matrix, tile.type, read, write)
        with k.loop("point", side**2) as point:
            both = word(tile, lambda i: ir.load(pair, (point * 2 + i) * tile.lanes, tile.lanes))
            to = ((panel * side**2 + point) * words + w) * tile.width + lane
            k.store(k.buffer(PACKED, tile.scalar), to, both)
    return jobs.finish(k, tile.lanes)
