"""The kernel of a depthwise convolution: a loop over jobs, around one stage."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared import microkernel as micro
from ..shared.walk import Walk, walks
from .depthwise_sums import DepthwiseVariant, Places, ResultTile


@kernel_writer
def kernel(variant: DepthwiseVariant) -> ir.Kernel:
    k = ir.Builder("depthwise")
    stage = DepthwiseStage(k, variant)
    chunk = k.argument("chunk")
    with jobs.each_job(k, jobs.worker(k)) as job:
        box_index, part = jobs.unflatten(k, job, (0, k.argument("chunks", low=1)))
        box = walks(k, box_index, variant.rank, variant.transposed)
        stage.compute(box, part * chunk, ir.minimum((part + 1) * chunk, k.argument("channels")))
    return jobs.finish(k, variant.tile.lanes, reserved_regs=6)


class DepthwiseStage(NamedTuple):
    """It reads its source in place. `DirectStage` says what a shift is."""

    k: ir.Builder
    variant: DepthwiseVariant

    def compute(
        self,
        box: list[Walk],
        begin: ir.Expr,
        end: ir.Expr,
        src_shift: ir.Value = 0,
        dst_shift: ir.Value = 0,
    ) -> None:
        """The box's results, in the channels from `begin` to `end`.

        The channels are the innermost loop, so that memory is read and written in long runs.
        """
        k, variant = self
        rows, axis = variant.tile.rows, variant.axis
        with (
            _each_result(k, box[:axis]) as before,
            self._each_phase(box[axis]) as walk,
            k.loop("first", walk.length, step=rows) as first,
        ):
            line = _part(k, walk, first, ir.minimum(rows, walk.length - first))
            places = Places.of(k, variant, line)
            with (
                _each_result(k, box[axis + 1 :]) as after,
                k.loop("c", end, start=begin, step=variant.tile.width) as c,
                k.group(ir.MASK_GROUP),
            ):
                tile = ResultTile(k, variant, [*before, line, *after], places, c)
                _store(tile, tile.with_offsets().sums(src_shift), dst_shift)

    @contextlib.contextmanager
    def _each_phase(self, walk: Walk) -> Iterator[Walk]:
        """Results that lie a dilation apart share their source, so a tile takes those."""
        k, sharing = self.k, self.variant.sharing
        if sharing is None:
            yield walk
            return
        taps = ir.index(sharing.kernel[self.variant.axis - 1])
        if not sharing.dilated:
            yield walk._replace(taps=taps, src_step=ir.index(sharing.stride), tap_step=ir.index(1))
            return
        step = walk.tap_step
        with k.loop("phase", ir.minimum(step, walk.length)) as phase:
            own = _part(k, walk, phase, ir.ceil_div(walk.length - phase, step))
            yield own._replace(taps=taps, dst_step=step, src_step=step)


def _part(k: ir.Builder, walk: Walk, first: ir.Expr, length: ir.Value) -> Walk:
    """The walk of so many of its results, from number `first` on."""
    return walk._replace(
        length=k.let("length", length),
        dst=k.let("dst", walk.result(first)),
        src=k.let("src", walk.src + first * walk.src_step),
    )


@contextlib.contextmanager
def _each_result(k: ir.Builder, box: Sequence[Walk]) -> Iterator[list[Walk]]:
    with k.loops("j", [walk.length for walk in box]) as j:
        yield [_part(k, walk, i, 1) for walk, i in zip(box, j, strict=True)]


def _store(results: ResultTile, sums: micro.Sums, shift: ir.Value) -> None:
    """A short epilogue is written out for each row. A long one loops over the stored sums."""
    k, tile = results.k, results.variant.tile
    fusion = results.variant.fusion.holding_scalars(k, tile.lanes)
    axis = results.variant.axis
    line = results.box[axis]

    def store_row(r: ir.Value, totals: Sequence[ir.Expr]) -> None:
        n, *spatial = (walk.result(r if i == axis else 0) for i, walk in enumerate(results.box))
        offsets = fusion.offsets(k, [n, results.c, *spatial])
        offsets["dst"] += shift
        fusion.store_adjacent(k, totals, offsets, [results.mask(lane) for lane in results.lanes])

    if fusion.is_light and not results.variant.ragged:
        for r, totals in enumerate(sums):
            with k.when(line.length > r if r else ir.TRUE):
                store_row(r, totals)
        return
    stored = k.allocate("sums", tile.scalar, tile.rows * tile.width)
    micro.store_sums(k, tile, sums, stored, 0)
    with k.loop("r", line.length) as row:
        at = row * tile.width
        store_row(row, [ir.load(stored, at + lane, tile.lanes) for lane in results.lanes])
