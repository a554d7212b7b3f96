"""Plans a direct convolution, forward or transposed. `direct_kernel.py` writes its kernel.

A job is a box of results and a chunk of panels of output channels.
"""

import math
from collections.abc import Iterator

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ..._plan import Plan, Tensors, ceil_div
from ..._schedule import Schedule
from ..._target import Target
from ..shared import cuts, large_pairs, weight_sums
from ..shared.microkernel import Tile
from .direct_kernel import kernel
from .direct_layer import DirectLayer
from .direct_stage import MAX_BLOCK
from .matrix_layer import MatrixLayer
from .matrix_layout import Runs

__all__ = ["MAX_BLOCK", "MAX_PLANAR_CHANNELS", "layer_of", "plan", "takes_pairs", "tile_of"]

MAX_PLANAR_CHANNELS = 8  # plain arrays with no more results a group go to `planar.py`
_MAX_PATCH = 2**22  # elements


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    whole = layer_of(problem, tensors, target, tile_of(problem, target, schedule))
    cut = cuts.quickest(_cuts(whole, schedule.get("block")), target)
    layer, box, chunk = cut.choice
    values = layer.arguments(box) | {"chunk": chunk, "chunks": ceil_div(layer.panels, chunk)}
    run = cut.launch(kernel(layer.variant), values, target)
    scratch = {name: run.groups[0] * size for name, size in layer.scratch(box).items()}
    variant = layer.variant
    few_channels = variant.merged and variant.staged and problem.in_channels < variant.tile.lanes
    path = f"{target.path}:{'first_layer' if few_channels else 'direct'}{variant.tile.suffix}"
    made = layer.packing.before(Plan(path, (run,), scratch))
    packed_tile = whole.variant.tile.packed
    if variant.src.is_compensated(variant.tile.instruction) and not problem.transposed:
        made = weight_sums.after_packing(made, whole.packing, packed_tile, target)
    if variant.tile.instruction.needs_small_weights:
        made = large_pairs.after_packing(made, whole.packing, packed_tile, target)
    return made


def layer_of(problem: Conv, tensors: Tensors, target: Target, tile: Tile) -> DirectLayer:
    """With the fastest instruction that takes its operands."""
    if not tile.matrix and (tile.scalar.is_integer or takes_pairs(problem)):
        tile = tile.for_operands(tensors, target, problem.prefers_bytes)
    matrix_tile = tile.on_matrix_unit(target)
    if matrix_tile.matrix and (runs := Runs.of(problem, matrix_tile)):
        return MatrixLayer.of(problem, tensors, target, matrix_tile, runs)
    return DirectLayer.on_vectors(problem, tensors, target, tile)


def tile_of(problem: Conv, target: Target, schedule: Schedule) -> Tile:
    """The schedule's tile, with vectors of half the width if those hold a group's results."""
    if schedule.algorithm == "parts":
        return Tile.in_bfloat16_parts(target, problem.is_coarse)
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


def _cuts(
    whole: DirectLayer, block: int
) -> Iterator[cuts.JobCut[tuple[DirectLayer, tuple[int, ...], int]]]:
    """Ways to cut the work, as (layer, box, panels in a chunk). The schedule's own is first."""
    # A long, dilated kernel unfolds into a large patch, and then takes a smaller box.
    while block > 8 and sizes.typical(whole.patch(whole.box(block)).size) > _MAX_PATCH:
        block //= 2
    for layer in whole.slicings():
        for box in cuts.distinct(map(layer.box, layer.budgets(block))):
            pixels = sizes.typical(math.prod(box))
            boxes = math.prod(layer.lattice.counts(box))
            staging = sizes.typical(layer.staging_cycles(box))
            for chunk in cuts.distinct(layer.chunks(pixels)):
                chunks = ceil_div(layer.panels, chunk)
                yield cuts.JobCut(
                    (layer, box, chunk),
                    jobs=boxes * chunks,
                    cycles=chunk * layer.panel_cycles(pixels),
                    setup=staging,
                    sharing=chunks,
                    sliced=layer.variant.tile.width < whole.variant.tile.width,
                )
