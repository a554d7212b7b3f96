"""The kernel of a Winograd convolution: a loop over jobs, around three stages.

A worker transforms a block's source once. For each panel it then runs one small product for each
point of the transform, and transforms each tile back. All that lies between stays in its own cache.
"""

import functools
import itertools

from ....ir import _dsl as ir
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared import microkernel as micro
from ..shared.microkernel import Prefetch
from ..shared.pack import PACKED
from ..shared.patch import Stager
from ..shared.walk import Walk
from .outliers import TileJudge, Verdict
from .results import write_results
from .scaled_products import SourceScaler
from .tile_transform import PlainRows, TileTransform, Writer
from .tiles import TileBlock, TileRun, WinogradVariant
from .weights import CHUNK

_LINE = micro.LINE_BYTES // 4  # floats
_CHANNELS_AT_ONCE = 64  # in the source's transform


@kernel_writer
def kernel(variant: WinogradVariant) -> ir.Kernel:
    k = ir.Builder("winograd")
    worker = jobs.worker(k)
    size = k.argument("block")
    ready = k.mutable("ready", -1)
    with jobs.each_job(k, worker) as job:
        unit, panel = jobs.unflatten(k, job, (0, k.argument("panels")))
        index, group = jobs.unflatten(k, unit, (0, k.argument("groups")))
        count = k.let("count", ir.minimum(size, k.argument("all_tiles") - index * size))
        block = TileBlock(k, variant, worker, group, index * size, count)
        with k.when(ir.unequal(unit, ready)):
            k.assign(ready, unit)
            transform_source(block)
        (multiply_unpacked if variant.fused else multiply)(block, panel)
        write_results(block, panel)
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


def transform_source(block: TileBlock) -> None:
    """Fills "transformed" and "verdicts". A source in planes is first copied to a patch."""
    k = block.k
    scaler = SourceScaler(block) if block.variant.pairs else None
    with block.runs() as run:
        pitches = _stage(block, run) if block.variant.needs_patch else None
        with k.loop("t", run.length) as t:
            corner = block.corner(run, t)
            if pitches is None:
                read = functools.partial(block.read, corner)
            else:
                read = functools.partial(_from_patch, block, pitches, t)
            number = run.first + t
            judge = TileJudge(block, read)
            keep = scaler.keep if scaler else functools.partial(_keep, block, number)
            _transform_tile(block, run, t, judge, keep)
            if scaler:
                scaler.scale(number)
            judge.judge(corner, Verdict(block, number))


def multiply(block: TileBlock, panel: ir.Expr) -> None:
    """Fills "products", from "transformed" and one panel of the weights."""
    k = block.k
    variant = block.variant
    tile = variant.product_tile
    words = k.argument("words")
    packed = k.buffer(PACKED, tile.scalar)
    pitch = ir.index(tile.width * variant.slices)  # between the words of a packed panel
    number = block.group * k.argument("packed_panels") + panel // variant.slices
    start = k.let("start", number * k.argument("panel_size") + panel % variant.slices * tile.width)
    with k.loops("point", variant.points) as point:
        weights = k.let("weights", start + _stored_point(variant, point) * (words + 1) * pitch)
        prefetch = None
        if variant.slices == 1:  # otherwise most of what follows is for other workers
            following = weights + (words + 1) * pitch
            size = k.argument("groups") * k.argument("packed_panels") * k.argument("panel_size")
            ahead = k.mutable("ahead", ir.select(following < size, following, 0))
            prefetch = Prefetch(ahead, k.argument("rate"))
        place = k.let("place", block.number_of(point))
        with micro.row_tiles(k, tile, block.count) as (first, height):

            def product(rows: int) -> None:
                a, starts = _rows(block, place, first, rows)
                sums = micro.new_sums(k, tile, rows)
                micro.multiply_add(
                    k, tile, sums, a, starts, packed, weights, words,
                    ragged=variant.ragged_channels, prefetch=prefetch, pitch=pitch,
                )  # fmt: skip
                for r, row in enumerate(sums):
                    micro.store_sums(k, tile, [row], *block.products(first + r, place))

            micro.for_height(k, tile, height, product)


def multiply_unpacked(block: TileBlock, panel: ir.Expr) -> None:
    """As `multiply`, and with the same bits, from weights that it transforms chunk by chunk."""
    k = block.k
    variant = block.variant
    tile = variant.tile
    channels = k.argument("in_channels")
    chunk = k.buffer("chunk", tile.scalar)

    def chunk_at(point: ir.Expr, channel: ir.Value) -> ir.Expr:
        return (
            block.worker * k.argument("chunk_size") + (point * (CHUNK + 1) + channel) * tile.width
        )

    def keep(point: ir.Expr, channel: ir.Expr, column: ir.Expr, value: ir.Expr) -> None:
        k.store(chunk, chunk_at(point, channel) + column, value)

    with k.loop("first", channels, step=CHUNK) as done:
        count = k.let("channels", ir.minimum(CHUNK, channels - done))
        variant.weight_transform.apply(k, [block.group, panel * tile.width, done], count, keep)
        with k.loops("point", variant.points) as point:
            weights = k.let("weights", chunk_at(_stored_point(variant, point), 0))
            place = k.let("place", block.number_of(point))
            with micro.row_tiles(k, tile, block.count) as (first, height):

                def product(rows: int) -> None:
                    a, starts = _rows(block, place, first, rows, done)
                    ahead = k.argument("point_pitch")  # the rows are too short to be guessed
                    for start, lane in itertools.product(starts, range(0, CHUNK, _LINE)):
                        k.run("dn_prefetch_far", ir.address(a, start + ahead + lane))
                    sums = micro.new_sums(k, tile, rows)
                    with k.when(done > 0):
                        for r, row in enumerate(sums):
                            micro.add_stored(k, tile, [row], *block.products(first + r, place))
                    micro.multiply_add(
                        k, tile, sums, a, starts, chunk, weights, count,
                        ragged=variant.ragged_channels,
                    )  # fmt: skip
                    for r, row in enumerate(sums):
                        micro.store_sums(k, tile, [row], *block.products(first + r, place))

                micro.for_height(k, tile, height, product)


def _rows(
    block: TileBlock, point: ir.Expr, first: ir.Expr, count: int, channel: ir.Value = 0
) -> tuple[ir.Buffer, list[ir.Expr]]:
    """The rows of the microkernel, from tile `first` on. Those past the block repeat its last."""
    k = block.k
    buffer, start = block.transformed(first, point)
    start = k.let("row", start + channel)
    last = k.let("last_row", block.transformed(block.count - 1, point)[1] + channel)
    later = (ir.minimum(start + r * k.argument("pitch"), last) for r in range(1, count))
    return buffer, [start, *(k.let("row", row) for row in later)]


def _stored_point(variant: WinogradVariant, point: list[ir.Expr]) -> ir.Expr:
    """The number of the transformed weights that this point takes."""
    stored = [ir.minimum(p, n - 1) for p, n in zip(point, variant.stored_points, strict=True)]
    return jobs.flatten(stored, variant.stored_points)


def _transform_tile(
    block: TileBlock, run: TileRun, t: ir.Expr, judge: TileJudge, keep: Writer
) -> None:
    k = block.k
    variant = block.variant
    channels = k.argument("in_channels")
    width = _CHANNELS_AT_ONCE if len(variant.forms) < 3 else variant.tile.width
    corner = block.corner(run, t)
    batch_stride, _, *strides = variant.src.strides(k)
    pitches = (stride * form.stride for stride, form in zip(strides, variant.forms, strict=True))
    to_next = k.let("to_next", ir.dot(block.step_to_next(run, t), [batch_stride, *pitches]))
    with k.loop("first", channels, step=width) as first:
        count = k.let("channels", ir.minimum(width, channels - first))
        ahead = k.let("ahead", ir.select(first + width < channels, first + width, to_next))

        def prefetch(row: list[ir.Expr]) -> None:
            """That row of the next channels or tile. The hardware misses such short runs."""
            buffer = variant.src.access.bind(k)[0]
            with k.loop("c", count, step=micro.LINE_BYTES // buffer.scalar.size) as c:
                for i in range(variant.forms[-1].span):
                    at = block.source_at(corner, [*row, ir.index(i)], ahead + c)
                    k.run("dn_prefetch_far", ir.address(buffer, at))

        def read_real(element: list[ir.Expr], c: ir.Expr) -> ir.Expr:
            at = block.source_at(corner, element, first + c)
            mask = block.channel_mask(first + c)
            return judge.watch(variant.src.read(k, at, variant.tile.type, 0, mask))

        rows = PlainRows(functools.partial(block.is_real_row, corner), prefetch, read_real)
        matrices = [each.inputs for each in variant.filters]
        plain = rows if variant.src.is_dense else None
        TileTransform(k, matrices, variant.tile.type, width, plain).run(
            lambda element, c: judge.watch(judge.read(element, first + c)),
            lambda point, c, value: keep(point, first + c, value),
            count,
        )


def _keep(
    block: TileBlock, number: ir.Expr, point: list[ir.Expr], channel: ir.Expr, value: ir.Expr
) -> None:
    transformed, start = block.transformed(number, block.number_of(point))
    block.k.store(transformed, start + channel, value)


def _from_patch(
    block: TileBlock, pitches: list[ir.Expr], t: ir.Expr, element: list[ir.Expr], channel: ir.Expr
) -> ir.Expr:
    patch, start = _patch(block)
    *outer, x = element
    at = start + ir.dot([0, *outer, x + t * block.variant.forms[-1].advance], pitches) + channel
    return ir.load(patch, at, block.variant.tile.lanes, mask=block.channel_mask(channel))


def _stage(block: TileBlock, run: TileRun) -> list[ir.Expr]:
    """Copies a run's source to the patch, channels last, and returns the patch's pitches."""
    k = block.k
    variant = block.variant
    channels = k.argument("in_channels")
    firsts = [run.corner[0], *block.origin(run.corner)]
    lengths = [1, *variant.windows(run.length)]
    extents = [k.argument("tiles0"), *block.arguments("axis_src")]
    stager = Stager(
        k, variant.src, block.group * channels, channels, *_patch(block), variant.tile.lanes,
        variant.ragged_channels,
    )  # fmt: skip
    return stager.stage_dense(list(map(Walk.over, firsts, lengths, extents)), k.argument("pixel"))


def _patch(block: TileBlock) -> tuple[ir.Buffer, ir.Expr]:
    patch = block.k.buffer("patch", block.variant.tile.scalar)
    return patch, block.worker * block.k.argument("patch_size")
