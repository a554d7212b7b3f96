"""What a convolution costs on AMX, and whether one of float32 gains by bfloat16 parts."""

import dataclasses
import math

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ..._long_sums import LONGEST_PLAIN_PRODUCT
from ..._plan import ceil_div
from ..._target import Target
from ..matrix import steps
from ..shared.microkernel import Tile
from ..shared.walk import Lattice
from .matrix_layout import Runs


def tile_in_parts(problem: Conv, target: Target) -> Tile | None:
    """For operands of float32: the tile that multiplies their parts, if the problem allows it."""
    is_short = (
        math.prod(a.kernel for a in problem.axes) * problem.in_channels <= LONGEST_PLAIN_PRODUCT
    )
    if not (problem.admits_parts and "amx_parts" in target.features and is_short):
        return None
    tile = Tile.in_bfloat16_parts(target, problem.is_coarse)
    return tile if Runs.of(problem, tile) else None


def faster_tile_in_parts(problem: Conv, target: Target) -> Tile | None:
    """That tile, where it beats the direct sum on vectors.

    A chain of layers asks this too, so that it gives the same bits as its layers do apart.
    """
    if "amx_parts" not in target.features:
        return None
    if sizes.is_free(*(axis.src for axis in problem.axes)):
        problem = dataclasses.replace(problem, batch=1)
    problem = sizes.typical(problem)
    tile = tile_in_parts(problem, target)
    return tile if tile and _group(problem, tile).gains_by_parts(tile.products) else None


def cycles(problem: Conv, tile: Tile) -> float:
    """Of one group on one core, for a problem that this tile of AMX can take."""
    group = _group(problem, tile)
    if tile.in_parts:
        return group.cycles_in_parts(tile.products)
    return tile.panels(problem.out_channels) * steps.panel_cycles(group.slots, group.steps)


def _group(problem: Conv, tile: Tile) -> steps.LayerSizes:
    runs = Runs.of(problem, tile)
    assert runs is not None
    phase = Lattice.of(problem.batch, problem.axes, problem.transposed).steps
    taps = math.prod(axis.kernel for axis in phase)
    rows = problem.batch * math.prod(axis.dst for axis in problem.axes)
    line = max(phase[-1].dst, 1)
    idle = min((phase[-1].span - 1) // phase[-1].stride, -line % tile.lanes)  # after each line
    pixels = problem.batch * math.prod(min(a.src, a.dst * a.kernel) for a in problem.axes)
    return steps.LayerSizes(
        rows=rows,
        columns=problem.out_channels,
        terms=problem.in_channels * taps,
        steps=taps * runs.steps.number if problem.transposed else runs.all_steps,
        split=pixels * problem.in_channels,
        slots=ceil_div(rows * (line + idle), line),
    )
