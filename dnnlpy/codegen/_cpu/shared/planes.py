"""Stores sums, whose lanes are channels, to a result that keeps each channel in a plane of its own.

Planes are often a power of two apart, and then share their cache sets: a store to each in turn
would miss every time. So sums are transposed, and the epilogue runs along each plane's rows.
"""

from collections.abc import Iterator, Sequence

from ...._problems.epilogue import Epilogue
from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._plan import Tensors
from ..._target import Target
from .microkernel import Tile
from .rows import each_vector
from .source import Source, lanes_below
from .transpose import transpose
from .walk import Walk

_STRETCH = 128  # results of a row that are transposed at a time


def fusion_for(epilogue: Epilogue, tensors: Tensors, target: Target) -> Fusion:
    """The epilogue, with lanes along the channels if those lie together, or else along the rows."""
    dense = Source.of("dst", tensors, 1).is_dense
    fusion = Fusion.of(epilogue, tensors, 1 if dense else len(tensors["dst"].shape) - 1)
    return fusion.after_products(tensors, target)


def store_box(
    k: ir.Builder,
    fusion: Fusion,
    tile: Tile,
    sums: ir.Buffer,
    start: ir.Expr,
    box: Sequence[Walk],
    channel: ir.Expr,
    columns: ir.Expr,
    spaced: bool = False,
) -> None:
    """As `store_row`, for a whole box. Rows that follow each other in every tensor are joined."""
    *outer, row = box
    step = row.dst_step if spaced else 1
    length = row.length
    counts: list[ir.Expr] = []
    joins = ir.TRUE
    for axis, walk in reversed(list(zip([0, *range(2, len(box))], outer, strict=True))):
        strides = (access.bind(k)[1] for access in fusion.tensors)
        abut = (ir.equal(s[axis] * walk.dst_step, s[-1] * step * length) for s in strides)
        joins = k.let("joins", joins & (ir.all_of(abut) | ir.equal(walk.length, 1)))
        counts.insert(0, k.let("rows", ir.select(joins, 1, walk.length)))
        length = k.let("length", length * ir.select(joins, walk.length, 1))
    row_start = k.mutable("row_start", start)
    with k.loops("j", counts) as j:
        n, *spatial = map(Walk.result, outer, j)
        corner = [n, channel, *spatial, row.dst]
        store_row(k, fusion, tile, sums, k.let("start", row_start), corner, columns, length, step)
        k.assign(row_start, row_start + length * tile.width)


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
        with k.loop("c", ir.minimum(lanes, columns - lane)) as c:
            for x, mask in result_vectors(k, fusion, count, lanes):
                offsets = fusion.offsets(k, [n, channel + lane + c, *outer, left + (j + x) * step])
                fusion.store(k, ir.load(transposed, c * _STRETCH + x, lanes), offsets, mask, step)


def result_vectors(
    k: ir.Builder, fusion: Fusion, length: ir.Expr, lanes: int
) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    """As `each_vector`, for a row of results. It avoids masked stores, which are slow."""
    if not fusion.is_light:  # the epilogue is too long to write twice
        with k.loop("x", length, step=lanes) as x:
            yield x, lanes_below(x, lanes, length)
    elif any(operand.strides[fusion.lane_axis] != 0 for operand in fusion.tensors[1:]):
        yield from each_vector(k, length, lanes)
    else:  # no operand can be the result itself, so the last vector may overlap the one before
        with k.when(length >= lanes), k.loop("x", length, step=lanes) as x:
            yield k.let("x", ir.minimum(x, length - lanes)), ir.TRUE
        with k.otherwise():
            yield ir.index(0), lanes_below(0, lanes, length)
