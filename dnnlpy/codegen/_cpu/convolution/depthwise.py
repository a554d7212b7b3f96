"""Plans a depthwise convolution. A job is a box of results and a chunk of channels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ..._epilogue import Fusion, parameter_values
from ..._plan import Plan, Tensors, ceil_div, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..shared import cuts, jobs, weight_sums
from ..shared.microkernel import Tile
from ..shared.pack import Packing, pack
from ..shared.source import Source
from ..shared.walk import Lattice, has_long_sums
from .depthwise_kernel import DepthwiseVariant, Sliding, kernel

_MAX_SLIDING_WIDTH = 7
_MAX_SLIDING_TAPS = 49
TILE_PIXELS = 6


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    layer = DepthwiseLayer.of(problem, tensors, target, tile_of(problem, target, schedule))
    cut = cuts.quickest(_cuts(layer, schedule.get("block")), target)
    box, chunk = cut.choice
    values = layer.arguments(box) | {"chunk": chunk, "chunks": ceil_div(problem.groups, chunk)}
    run = cut.launch(kernel(layer.variant), values, target)
    made = layer.packing.before(Plan(f"{target.path}:depthwise", (run,)))
    tile = layer.variant.tile
    if not layer.variant.src.is_compensated(tile.instruction):
        return made
    return weight_sums.after_packing(made, layer.packing, tile, target)


def tile_of(problem: Conv, target: Target, schedule: Schedule) -> Tile:
    return Tile.of(TILE_PIXELS, schedule.get("vectors"), problem.sum_type, target)


def slides(problem: Conv) -> bool:
    """Whether its kernel is small enough to be written out tap by tap."""
    last = problem.axes[-1]
    return (
        not problem.transposed
        and math.prod(axis.kernel for axis in problem.axes) <= _MAX_SLIDING_TAPS
        and last.stride <= last.kernel <= _MAX_SLIDING_WIDTH
        and (last.span == last.kernel or last.stride == 1)
    )


class DepthwiseLayer(NamedTuple):
    """A convolution with its strategy chosen: what a depthwise stage needs for any box."""

    problem: Conv
    tensors: Tensors
    lattice: Lattice
    variant: DepthwiseVariant
    packing: Packing

    @classmethod
    def of(cls, problem: Conv, tensors: Tensors, target: Target, tile: Tile) -> "DepthwiseLayer":
        # The channels are packed as one group's columns, so that a vector of them lies together.
        weights = tensors["weights"].permute(1, 0, *range(2, len(tensors["weights"].shape)))
        if tile.scalar.is_integer and slides(problem) and len(problem.axes) == 2:
            tile = tile.for_operands(tensors, target)
        if tile.instruction.needs_compensation:  # a word then takes four rows of the kernel
            weights = weights.permute(0, 1, 3, 2, 4)
        packing = pack({**tensors, "weights": weights}, tile, False, 0, target)
        window = tuple(axis.kernel for axis in problem.axes)
        last = problem.axes[-1]
        sliding = Sliding(window, last.stride, dilated=last.span > last.kernel)
        variant = DepthwiseVariant(
            rank=len(window),
            transposed=problem.transposed,
            tile=tile,
            sliding=sliding if slides(problem) else None,
            src=Source.of_rows(tensors, 1, tile.instruction)._replace(
                padding_mode=problem.padding_mode
            ),
            fusion=Fusion.of(problem.epilogue, tensors, 1).after_products(tensors, target),
            ragged=problem.groups % tile.width != 0,
            long=has_long_sums(problem),
        )
        lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
        return cls(problem, tensors, lattice, variant, packing)

    def arguments(self, box: tuple[int, ...]) -> dict[str, int | float]:
        values = stride_values(self.tensors) | self.lattice.values(box)
        values |= {"channels": self.problem.groups, "panel_words": self.packing.panel_words}
        return {**values, **parameter_values(self.problem.epilogue)}


def _cuts(layer: DepthwiseLayer, block: int) -> Iterator[cuts.JobCut[tuple[tuple[int, ...], int]]]:
    """Ways to cut the work, as (box, channels in a chunk). The schedule's own is first."""
    tile = layer.variant.tile
    channels = layer.problem.groups
    taps = math.prod(axis.kernel for axis in layer.problem.axes)
    for box in cuts.distinct(map(layer.lattice.box, cuts.smaller(block, TILE_PIXELS))):
        panel_cycles = sizes.typical(math.prod(box)) * (taps + 4) * tile.vectors
        boxes = math.prod(layer.lattice.counts(box))
        for panels in cuts.smaller(jobs.JOB_CYCLES // 2 // panel_cycles):
            chunk = jobs.even_part(channels, panels * tile.width, tile.width)
            cycles = chunk // tile.width * (panel_cycles + taps * tile.vectors)
            yield cuts.JobCut((box, chunk), boxes * ceil_div(channels, chunk), cycles)
