"""Plans a depthwise convolution. A job is a box of results and a chunk of channels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ...._problems.types import F32
from ..._epilogue import Fusion, parameter_values
from ..._plan import Plan, Tensors, ceil_div, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..shared import cuts, jobs, weight_sums
from ..shared.microkernel import Tile
from ..shared.pack import Packing, pack
from ..shared.source import Source, zero_byte
from ..shared.walk import Lattice, has_long_sums
from .depthwise_kernel import kernel
from .depthwise_sums import DepthwiseVariant
from .depthwise_tiles import TileShape

_MAX_WORD_COLUMNS = 8
_MAX_CHUNK = 1024
_FIRST_LEVEL_BYTES = 24 * 1024
# The rows of an image often lie a multiple of 4 KiB apart, and then share a set of the cache.
_CACHE_WAYS = 8
_MAX_STREAMING_TAPS = 9  # with no more, a layer waits for memory and not for its products


def usual_schedule(problem: Conv, target: Target) -> Schedule:
    """Two vectors, where the registers have room and that leaves no more lanes empty."""
    shape = TileShape.of(problem)
    lanes = target.vector_bytes // problem.sum_type.itemsize
    vectors = 2 if shape.has_room(2, target) and ceil_div(problem.groups, lanes) % 2 == 0 else 1
    tile = Tile.of(shape.most_rows(vectors, target), vectors, problem.sum_type, target)
    cycles = _result_cycles(shape, tile) * min(problem.groups, _widest_chunk(shape, tile))
    block = max(int(jobs.JOB_CYCLES / max(cycles, 8)), 1)
    return Schedule.of("depthwise", vectors=vectors, block=block)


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
    shape = TileShape.of(problem)
    vectors = schedule.get("vectors")
    axis = problem.axes[shape.axis - 1]
    length = ceil_div(axis.dst, _phases(problem, shape))
    places = _CACHE_WAYS - 1 if shape.sharing and shape.taps <= _MAX_STREAMING_TAPS else math.inf
    rows = shape.best_rows(vectors, length, target, places)
    return Tile.of(rows, vectors, problem.sum_type, target)


def _phases(problem: Conv, shape: TileShape) -> int:
    """How far apart the results of a tile lie."""
    axis = problem.axes[shape.axis - 1]
    if problem.transposed:
        return axis.stride
    return axis.dilation if shape.sharing and shape.sharing.dilated else 1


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
        shape = TileShape.of(problem)
        in_columns = shape.sharing and shape.axis == 1 and len(problem.axes) == 2
        if tile.scalar.is_integer and in_columns and problem.axes[1].kernel <= _MAX_WORD_COLUMNS:
            tile = tile.for_operands(tensors, target)
        if tile.instruction.needs_compensation:  # a word then takes four columns of the kernel
            weights = weights.permute(0, 1, 4, 3, 2)
        elif tile.scalar.is_integer and _is_exact_in_floats(shape, tensors):
            tile = Tile.of(tile.rows, tile.vectors, F32, target)
        packing = pack({**tensors, "weights": weights}, tile, False, 0, target)
        variant = DepthwiseVariant(
            rank=len(problem.axes),
            transposed=problem.transposed,
            tile=tile,
            axis=shape.axis,
            sharing=shape.sharing,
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


def _is_exact_in_floats(shape: TileShape, tensors: Tensors) -> bool:
    """Whether every sum of its bytes is below 2**24. Floats then take one instruction a tap."""
    in_range = "src_zero_point" not in tensors or zero_byte(tensors) in tensors
    return in_range and "weight_zero_point" not in tensors and shape.taps * 255**2 < 2**24


def _cuts(layer: DepthwiseLayer, block: int) -> Iterator[cuts.JobCut[tuple[tuple[int, ...], int]]]:
    """Ways to cut the work, as (box, channels in a chunk). The schedule's own is first."""
    problem, tile = layer.problem, layer.variant.tile
    shape = TileShape.of(problem)
    boxes = (_box(layer, shape, budget) for budget in cuts.smaller(block, tile.rows))
    for box in cuts.distinct(boxes):
        channel_cycles = sizes.typical(math.prod(box)) * _result_cycles(shape, tile)
        most = min(_widest_chunk(shape, tile), int(jobs.JOB_CYCLES / channel_cycles))
        for panels in cuts.smaller(max(most // tile.width, 1)):
            chunk = jobs.even_part(problem.groups, panels * tile.width, tile.width)
            count = math.prod(layer.lattice.counts(box)) * ceil_div(problem.groups, chunk)
            yield cuts.JobCut((box, chunk), count, chunk * channel_cycles)


def _result_cycles(shape: TileShape, tile: Tile) -> float:
    """For one result in one channel."""
    return shape.cycles(tile.rows, tile.vectors, tile.rows) / tile.rows / tile.lanes


def _widest_chunk(shape: TileShape, tile: Tile) -> int:
    """In so many channels, a tile's source and weights stay in the cache for the next tile.

    A layer that waits for memory gains more from long runs.
    """
    if shape.taps <= _MAX_STREAMING_TAPS:
        return _MAX_CHUNK
    elements = (shape.places(tile.rows) / shape.held_taps + 1) * shape.taps
    return max(int(_FIRST_LEVEL_BYTES / elements) // tile.scalar.size, tile.width)


def _box(layer: DepthwiseLayer, shape: TileShape, budget: int) -> tuple[int, ...]:
    """A box of whole tiles, with about so many results."""
    together = layer.variant.tile.rows
    if not layer.problem.transposed:  # whose boxes have one phase each
        together *= _phases(layer.problem, shape)
    steps = list(layer.lattice.steps)
    axis = steps[shape.axis]
    together = sizes.minimum(together, sizes.maximum(axis.dst, 1))
    steps[shape.axis] = axis._replace(
        dst=ceil_div(axis.dst, together), src=ceil_div(axis.src, together)
    )
    box = list(layer.lattice._replace(steps=tuple(steps)).box(budget // together))
    box[shape.axis] *= together
    return tuple(box)
