"""A direct convolution on vectors, with its strategy chosen. `matrix_layer.py` adapts it to AMX."""

import dataclasses
import math
from collections.abc import Iterator

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ....ir import _dsl as ir
from ..._epilogue import parameter_values
from ..._plan import Tensors, ceil_div, numbered, round_up, stride_values
from ..._target import Target
from ..shared import cuts, jobs, planes
from ..shared.microkernel import Tile
from ..shared.pack import Packing, pack
from ..shared.patch import Patch, staggered
from ..shared.source import Source
from ..shared.walk import Lattice, has_long_sums
from .direct_stage import MAX_LISTED, DirectVariant

_SHORT_RUN = 64  # words; the loop over fewer spends much of its time starting
_STREAMING_PIXELS = 24  # a box of fewer takes as long, since it waits for its weights
_EPILOGUE_WORDS = 8  # the epilogue costs about as much as so many more


def variant_of(
    problem: Conv, tensors: Tensors, target: Target, tile: Tile, merged: bool
) -> DirectVariant:
    """One that stages its source, and takes each run by itself."""
    src = Source.of_rows(tensors, 1, tile.instruction)._replace(padding_mode=problem.padding_mode)
    fusion = planes.fusion_for(problem.epilogue, tensors, target)
    phases = Lattice.of(problem.batch, problem.axes, problem.transposed).phases
    return DirectVariant(
        rank=len(problem.axes),
        transposed=problem.transposed,
        tile=tile,
        slices=1,
        src=src,
        fusion=fusion,
        staged=True,
        merged=merged,
        listed=False,
        patch_planes=False,
        byte_planes=problem.in_channels * (merged and _interleaves(problem, tensors, src, tile)),
        rgb=merged and _is_rgb(problem, tensors, tile),
        long=False,
        spaced=fusion.along_rows and problem.transposed and not sizes.are_same(phases[-1], 1),
        ragged_run=False,
        ragged_channels=problem.groups * problem.in_channels % tile.lanes != 0,
        ragged_panels=problem.out_channels % tile.width != 0,
    )


@dataclasses.dataclass(frozen=True)
class DirectLayer:
    """What a `DirectStage` needs for a box of any size, and what such a box costs."""

    problem: Conv
    tensors: Tensors
    lattice: Lattice
    variant: DirectVariant
    packing: Packing
    words: int  # in one run of the product

    @staticmethod
    def on_vectors(problem: Conv, tensors: Tensors, target: Target, tile: Tile) -> "DirectLayer":
        merged = problem.groups == 1 and not problem.transposed
        variant = variant_of(problem, tensors, target, tile, merged)
        run_taps = problem.axes[-1].kernel if merged else 1
        words = ceil_div(tile.padded(problem.in_channels) * run_taps, tile.depth)
        packing = pack(tensors, tile, merged, problem.out_channels, target)
        short_runs = words < min(packing.panel_words, _SHORT_RUN)
        can_list = packing.panel_words <= MAX_LISTED and tile.leaves_a_register(target)
        listed = short_runs and can_list and not problem.transposed
        staged = not reads_in_place(problem, variant.src, tile)
        variant = variant._replace(
            staged=staged,
            listed=listed,
            patch_planes=listed and merged and _keeps_planes(problem, tensors, variant.src, tile),
            long=has_long_sums(problem),
            ragged_run=not listed and words % tile.unroll != 0,
            ragged_channels=staged and variant.ragged_channels,
        )
        lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
        return DirectLayer(problem, tensors, lattice, variant, packing, words)

    def slicings(self) -> Iterator["DirectLayer"]:
        """The same layer and packed weights, with tiles for ever smaller slices of a panel."""
        for slices in cuts.slicings(self.variant.tile):
            tile = cuts.sliced(self.variant.tile, slices)
            ragged = self.problem.out_channels % tile.width != 0
            variant = self.variant._replace(tile=tile, slices=slices, ragged_panels=ragged)
            yield dataclasses.replace(self, variant=variant)

    def budgets(self, most: int) -> Iterator[int]:
        """How many pixels a box might have."""
        return cuts.smaller(most, self.variant.tile.rows)

    def box(self, budget: int) -> tuple[int, ...]:
        return self.lattice.box(budget)

    def chunks(self, pixels: int) -> Iterator[int]:
        """How many panels a job on so many pixels might take. The first is the usual number."""
        words = self.packing.panel_words + _EPILOGUE_WORDS
        most = ceil_div(jobs.JOB_CYCLES, max(pixels, _STREAMING_PIXELS) * words)
        return (jobs.even_part(self.panels, count) for count in cuts.smaller(most))

    def panel_cycles(self, pixels: int) -> float:
        words = self.packing.panel_words + _EPILOGUE_WORDS
        return cuts.product_cycles(self.variant.tile, pixels, words)

    def staging_cycles(self, box: tuple[int, ...]) -> int:
        return 2 * self.patch(box).size // self.variant.tile.lanes if self.variant.staged else 0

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
        packed_width = tile.packed.width * self.variant.slices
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


def reads_in_place(problem: Conv, src: Source, tile: Tile) -> bool:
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
