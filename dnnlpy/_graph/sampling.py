"""Writes sampling on a grid as `Sample`, for both front ends."""

import functools
import math

from .._problems.sample import Mode, Padding, Sample
from . import ops
from .graph import Value, apply


def grid_sample(
    x: Value, grid: Value, mode: Mode, padding: Padding, align_corners: bool, spoils: bool = False
) -> Value:
    """The grid's last axis lists a point's coordinates from the innermost axis of `x` outwards.

    With `spoils`, a point whose coordinates are not all finite gives NaN.
    """
    rank = x.rank - 2
    if rank < 1 or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ValueError(f"a grid of shape {grid.shape} does not fit data of shape {x.shape}")
    batch, *extents, _ = grid.shape
    points = (batch, 1, 1, math.prod(extents))
    coordinates = {
        f"coordinates{rank - 1 - i}": ops.reshape(ops.cut(grid, -1, slice(i, i + 1)), points)
        for i in range(rank)
    }
    if spoils:
        ones = (ops.step("linear", each, alpha=0, beta=1) for each in coordinates.values())
        coordinates["scales"] = functools.reduce(functools.partial(ops.step, "mul"), ones)
    operation = Sample(mode, padding, "centres" if align_corners else "edges")
    return ops.reshape(apply(operation, src=x, **coordinates), (*x.shape[:2], *extents))
