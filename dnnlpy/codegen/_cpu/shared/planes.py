"""Stores sums, whose lanes are channels, to a result that keeps each channel in a plane of its own.

Planes are often a power of two apart, and then share their cache sets: a store to each in turn
would miss every time. So sums are transposed, and the epilogue runs along each plane's rows.
"""

from collections.abc import Sequence

from ...._problems.epilogue import Epilogue
from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._plan import Tensors
from ..._target import Target
from .microkernel import Tile
from .source import Source, lanes_below
from .transpose import transpose

_STRETCH = 128  # results of a row that are transposed at a time


def fusion_for(epilogue: Epilogue, tensors: Tensors, target: Target) -> Fusion:
    """The epilogue, with lanes along the channels if those lie together, or else along the rows."""
    dense = Source.of("dst", tensors, 1).is_dense
    fusion = Fusion.of(epilogue, tensors, 1 if dense else len(tensors["dst"].shape) - 1)
    return fusion.after_products(tensors, target)


def store_row(
    k: ir.Builder,
    fusion: Fusion,
    tile: Tile,
    sums: ir.Buffer,
    start: ir.Expr,
    corner: Sequence[ir.Expr],
    columns: ir.Expr,
    length: ir.Expr,
    step: ir.Value = 1,
) -> None:
    """Stores `columns` channels of `length` results, `step` apart, from `corner` on.

    From `start` on, `sums` holds a tile's width for each result, and has room for a vector more.
    """
    n, channel, *outer, left = corner
    lanes = tile.lanes
    transposed = k.allocate("transposed", tile.scalar, lanes * _STRETCH)
    with k.loop("lane", columns, step=lanes) as lane, k.loop("j", length, step=_STRETCH) as j:
        count = k.let("count", ir.minimum(_STRETCH, length - j))
        with k.loop("x", count, step=lanes) as x:
            at = k.let("at", start + (j + x) * tile.width + lane)
            transpose(k, lanes, (sums, at, tile.width), (transposed, x, _STRETCH))
        with (
            k.loop("c", ir.minimum(lanes, columns - lane)) as c,
            k.loop("x", count, step=lanes) as x,
        ):
            offsets = fusion.offsets(k, [n, channel + lane + c, *outer, left + (j + x) * step])
            total = ir.load(transposed, c * _STRETCH + x, lanes)
            fusion.store(k, total, offsets, lanes_below(x, lanes, count), step)
