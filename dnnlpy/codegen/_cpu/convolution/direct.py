"""Plans a direct convolution, forward or transposed. `direct_kernel.py` writes its kernel.

A job is a box of results and a chunk of panels of output channels.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ....ir import _dsl as ir
from ..._epilogue import parameter_values
from ..._long_sums import LONGEST_PLAIN_PRODUCT
from ..._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..shared import cuts, jobs, planes, weight_sums
from ..shared.microkernel import Tile
from ..shared.pack import Packing, pack
from ..shared.patch import Patch, staggered
from ..shared.source import Source
from ..shared.walk import Lattice, has_long_sums
from .direct_kernel import MAX_BLOCK, MAX_LISTED, DirectVariant, kernel

__all__ = ["MAX_BLOCK", "MAX_PLANAR_CHANNELS", "DirectLayer", "plan", "takes_pairs", "tile_of"]

MAX_PLANAR_CHANNELS = 8  # plain arrays with no more results a group go to `planar.py`
_SHORT_RUN = 64  # words; the loop over fewer spends much of its time starting
# AMX adds 32 products at once to a sum, which can so take that many times more without blocks.
_MAX_MATRIX_TERMS = 32 * LONGEST_PLAIN_PRODUCT
_MAX_PATCH = 2**22  # elements
_STREAMING_PIXELS = 24  # a box of fewer takes as long, since it waits for its weights


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    whole = DirectLayer.of(problem, tensors, target, tile_of(problem, target, schedule))
    cut = cuts.quickest(_cuts(whole, schedule.get("block")), target)
    layer, box, chunk = cut.choice
    values = layer.arguments(box) | {"chunk": chunk, "chunks": ceil_div(layer.panels, chunk)}
    run = cut.launch(kernel(layer.variant), values, target)
    scratch = {name: run.groups[0] * size for name, size in layer.scratch(box).items()}
    variant = layer.variant
    few_channels = variant.merged and variant.staged and problem.in_channels < variant.tile.lanes
    path = f"{target.path}:{'first_layer' if few_channels else 'direct'}"
    made = layer.packing.before(Plan(path, (run,), scratch))
    if problem.transposed or not variant.src.is_compensated(variant.tile.instruction):
        return made
    return weight_sums.after_packing(made, whole.packing, whole.variant.tile, target)


def tile_of(problem: Conv, target: Target, schedule: Schedule) -> Tile:
    """The schedule's tile, with vectors of half the width if those hold a group's results."""
    tile = Tile.of(schedule.get("rows"), schedule.get("vectors"), problem.sum_type, target)
    is_narrow = tile.type.size > 32 and 2 * problem.out_channels <= tile.lanes
    return tile._replace(lanes=tile.lanes // 2) if is_narrow else tile


def takes_pairs(problem: Conv) -> bool:
    """Whether its floats may be multiplied in pairs. No layout has a say, since bits would differ.

    A pair must not straddle two groups. And the thinnest layers may go to `planar.py`, which
    multiplies one by one.
    """
    is_thin = min(problem.in_channels, problem.out_channels) < MAX_PLANAR_CHANNELS
    is_planar = is_thin and problem.out_channels <= MAX_PLANAR_CHANNELS and not problem.transposed
    return (problem.groups == 1 or problem.in_channels % 2 == 0) and not is_planar


class DirectLayer(NamedTuple):
    """A convolution with its strategy chosen: what a `DirectStage` needs for a box of any size."""

    problem: Conv
    tensors: Tensors
    lattice: Lattice
    variant: DirectVariant
    packing: Packing
    words: int  # in one run of the microkernel

    @classmethod
    def of(cls, problem: Conv, tensors: Tensors, target: Target, tile: Tile) -> "DirectLayer":
        if tile.scalar.is_integer or takes_pairs(problem):
            tile = tile.for_operands(tensors, target)
        src = Source.of_rows(tensors, 1, tile.instruction)
        src = src._replace(padding_mode=problem.padding_mode)
        merged = problem.groups == 1 and not problem.transposed
        run_taps = problem.axes[-1].kernel if merged else 1
        words = ceil_div(tile.padded(problem.in_channels) * run_taps, tile.depth)
        if problem.in_channels * math.prod(a.kernel for a in problem.axes) <= _MAX_MATRIX_TERMS:
            tile = tile.on_matrix_unit(target, problem.in_channels * run_taps)
        packing = pack(tensors, tile, merged, problem.out_channels, target)
        short_runs = words < min(packing.panel_words, _SHORT_RUN)
        can_list = packing.panel_words <= MAX_LISTED and tile.leaves_a_register(target)
        listed = short_runs and can_list and not (problem.transposed or tile.matrix)
        staged = not _reads_in_place(problem, src, tile)
        lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
        fusion = planes.fusion_for(problem.epilogue, tensors, target)
        variant = DirectVariant(
            rank=len(problem.axes),
            transposed=problem.transposed,
            tile=tile,
            slices=1,
            src=src,
            fusion=fusion,
            staged=staged,
            merged=merged,
            listed=listed,
            patch_planes=listed and merged and _keeps_planes(problem, tensors, src, tile),
            byte_planes=problem.in_channels
            * (merged and _interleaves(problem, tensors, src, tile)),
            rgb=merged and _is_rgb(problem, tensors, tile),
            long=has_long_sums(problem) and not tile.matrix,
            spaced=fusion.along_rows
            and problem.transposed
            and not sizes.are_same(lattice.phases[-1], 1),
            ragged_run=not listed and words % tile.unroll != 0,
            ragged_channels=staged and problem.groups * problem.in_channels % tile.lanes != 0,
            ragged_panels=problem.out_channels % tile.width != 0,
        )
        return cls(problem, tensors, lattice, variant, packing, words)

    def sliced(self, slices: int) -> "DirectLayer":
        """The same layer and packed weights, with a tile that takes a slice of each panel."""
        tile = cuts.sliced(self.variant.tile, slices)
        ragged = self.problem.out_channels % tile.width != 0
        variant = self.variant._replace(tile=tile, slices=slices, ragged_panels=ragged)
        return self._replace(variant=variant)

    @property
    def panels(self) -> int:
        """How many times the tile's width the result's channels take."""
        return self.problem.groups * self.variant.tile.panels(self.problem.out_channels)

    def patch(self, box: tuple[int, ...]) -> Patch:
        channels = self.variant.tile.padded(self.problem.groups * self.problem.in_channels)
        axes = self.lattice.seen_by(box)
        if self.variant.patch_planes:
            size, values = Patch.of(axes, box, 1)
            return Patch(channels * size, values | {"plane_size": size})
        pixel = channels if self.variant.merged else staggered(channels)
        return Patch.of(axes, box, pixel, adjacent_taps=self.variant.merged)

    def scratch(self, box: tuple[int, ...]) -> dict[str, int]:
        """The bytes of each buffer that one worker needs."""
        tile = self.variant.tile
        sizes = {}
        if self.variant.staged:
            sizes["patch"] = self._patch_size(box) * tile.staged.size
        if self.variant.fusion.along_rows:
            sizes["sums"] = self._sums_size(box) * tile.scalar.size
        return sizes

    def arguments(self, box: tuple[int, ...]) -> dict[str, int | float]:
        problem = self.problem
        tile = self.variant.tile
        values = stride_values(self.tensors) | self.lattice.values(box) | self.patch(box).values
        if not self.variant.staged:
            batch, _, *spatial = self.tensors["src"].strides
            steps = (axis.stride * sizes.less(1, axis.dst) for axis in self.lattice.axes)
            pitches = (a * b for a, b in zip(steps, (batch, *spatial), strict=True))
            values |= numbered("result_pitch", pitches)
        packed_width = tile.width * self.variant.slices
        values |= {
            "channels": problem.groups * problem.in_channels,
            "in_channels": problem.in_channels,
            "out_channels": problem.out_channels,
            "words": self.words,
            "panel_words": self.packing.panel_words,
            "panel_size": self.packing.panel_words * packed_width,
            "panels": self.panels,
            "group_panels": self.panels // problem.groups,
            "packed_group_panels": ceil_div(problem.out_channels, packed_width),
            "patch_size": self._patch_size(box),
            "sums_size": self._sums_size(box),
            "rate": tile.prefetch_rate(ceil_div(math.prod(box), tile.rows)),
        }
        return {**values, **parameter_values(problem.epilogue)}

    def _patch_size(self, box: tuple[int, ...]) -> int:
        return round_up(self.patch(box).size, 64)

    def _sums_size(self, box: tuple[int, ...]) -> int:
        tile = self.variant.tile
        return (math.prod(box) + tile.rows + tile.lanes) * tile.width


def _reads_in_place(problem: Conv, src: Source, tile: Tile) -> bool:
    """Whether the microkernel can read the source where it lies, with no patch."""
    pointwise = all(a.kernel == 1 and a.before <= 0 and a.after <= 0 for a in problem.axes)
    whole_words = problem.in_channels % tile.depth == 0
    return pointwise and whole_words and src.is_ready(tile.staged) and not problem.transposed


def _keeps_planes(problem: Conv, tensors: Tensors, src: Source, tile: Tile) -> bool:
    """Whether to copy the source's few planes row by row. A transpose would move mostly zeros."""
    last = problem.axes[-1]
    return (
        not src.is_dense
        and tensors["src"].strides[-1] == 1
        and 2 * problem.in_channels <= tile.lanes
        and last.stride <= last.span == last.kernel
        and tile.depth == 1
        and src.zero_point is None
    )


def _interleaves(problem: Conv, tensors: Tensors, src: Source, tile: Tile) -> bool:
    """Whether the source has planes of bytes, and so few that a word holds a whole pixel."""
    last = problem.axes[-1]
    return (
        not src.is_dense
        and tensors["src"].strides[-1] == 1
        and tile.staged is ir.Scalar.U8
        and 0 < problem.in_channels <= tile.depth
        and last.stride <= last.span == last.kernel
    )


def _is_rgb(problem: Conv, tensors: Tensors, tile: Tile) -> bool:
    """Whether to stage whole rows of an image at once. Pixel by pixel, that would take longest."""
    last = problem.axes[-1]
    _, channel_stride, *_, pixel_stride = tensors["src"].strides
    return (
        tile.takes_float_pairs
        and problem.in_channels == 3
        and pixel_stride == (3 if channel_stride == 1 else 1)
        and last.stride <= last.span == last.kernel
        and problem.padding_mode == "zeros"
    )


def _cuts(
    whole: DirectLayer, block: int
) -> Iterator[cuts.JobCut[tuple[DirectLayer, tuple[int, ...], int]]]:
    """Ways to cut the work, as (layer, box, panels in a chunk). The schedule's own is first."""
    # A long, dilated kernel unfolds into a large patch, and then takes a smaller box.
    while block > 8 and sizes.typical(whole.patch(whole.lattice.box(block)).size) > _MAX_PATCH:
        block //= 2
    words = whole.packing.panel_words + 8  # the epilogue costs about as much as eight more
    for slices in cuts.slicings(whole.variant.tile):
        layer = whole.sliced(slices)
        tile = layer.variant.tile
        for box in cuts.distinct(map(layer.lattice.box, cuts.smaller(block, tile.rows))):
            pixels = sizes.typical(math.prod(box))
            boxes = math.prod(layer.lattice.counts(box))
            staging = 2 * layer.patch(box).size // tile.lanes if layer.variant.staged else 0
            most = ceil_div(jobs.JOB_CYCLES, max(pixels, _STREAMING_PIXELS) * words)
            for chunk in cuts.distinct(jobs.even_part(layer.panels, n) for n in cuts.smaller(most)):
                chunks = ceil_div(layer.panels, chunk)
                yield cuts.JobCut(
                    (layer, box, chunk),
                    jobs=boxes * chunks,
                    cycles=chunk * cuts.product_cycles(tile, pixels, words),
                    setup=sizes.typical(staging),
                    sharing=chunks,
                    sliced=slices > 1,
                )
