"""Sums a tile directly, where Winograd's results cannot be trusted.

It takes the terms in the direct kernel's order, from the weights as they were given. For each tap,
it stages a chunk of channels of both operands, so that the inner loop only multiplies and adds.
"""

import math

from ....ir import _dsl as ir
from ..shared import jobs
from .tile_transform import Writer
from .tiles import TileBlock

_CHUNK = 64  # channels
_MOST_ROWS = 12  # sums in registers


def sum_directly(
    block: TileBlock, corner: list[ir.Expr], column: ir.Expr, is_wanted: ir.Buffer, write: Writer
) -> None:
    """For the panel that starts at `column`, in each of its vectors that `is_wanted`."""
    k = block.k
    variant = block.variant
    tile = variant.tile
    lanes = tile.lanes
    results = math.prod(variant.results)
    rows = max(n for n in range(1, _MOST_ROWS + 1) if results % n == 0)
    sources = k.allocate("sources", tile.scalar, results * _CHUNK)
    weights = k.allocate("taps", tile.scalar, _CHUNK * lanes)
    totals = k.allocate("totals", tile.scalar, tile.width * results)
    channels = k.argument("in_channels")

    def wanted(lane: ir.Expr) -> ir.Expr:
        return ir.unequal(ir.load(is_wanted, lane // lanes), 0)

    def stage_source(tap: list[ir.Expr], first: ir.Expr, count: ir.Expr) -> None:
        with k.loops("result", variant.results) as result, k.loop("c", count, step=lanes) as c:
            parts = zip(result, variant.forms, tap, strict=True)
            element = [r * form.stride + t for r, form, t in parts]
            at = jobs.flatten(result, variant.results) * _CHUNK + c
            k.store(sources, at, block.read(corner, element, first + c))

    def stage_weights(tap: list[ir.Expr], first: ir.Expr, count: ir.Expr, lane: ir.Expr) -> None:
        mask = block.column_mask(column + lane)
        with k.loop("c", count) as c:
            at = ir.dot([block.group, column + lane, first + c, *tap], variant.weights.strides(k))
            k.store(weights, c * lanes, variant.weights.read(k, at, tile.type, lanes_mask=mask))

    def multiply(count: ir.Expr, lane: ir.Expr) -> None:
        with k.loop("row", results, step=rows) as row:
            places = [lane * results + (row + r) * lanes for r in range(rows)]
            sums = [k.mutable("sum", ir.load(totals, at, lanes)) for at in places]
            with k.loop("c", count) as c:
                w = k.let("w", ir.load(weights, c * lanes, lanes))
                for r, total in enumerate(sums):
                    k.assign(total, ir.fma(ir.load(sources, (row + r) * _CHUNK + c), w, total))
            for at, total in zip(places, sums, strict=True):
                k.store(totals, at, total)

    with k.loop("at", totals.size, step=lanes) as at:
        k.store(totals, at, ir.Const(0, tile.type))
    taps = [form.taps for form in variant.forms]
    with k.loops("tap", taps) as tap, k.loop("first", channels, step=_CHUNK) as first:
        count = k.let("channels", ir.minimum(_CHUNK, channels - first))
        stage_source(tap, first, count)
        with k.loop("lane", tile.width, step=lanes) as lane, k.when(wanted(lane)):
            stage_weights(tap, first, count, lane)
            multiply(count, lane)
    with k.loop("lane", tile.width, step=lanes) as lane, k.when(wanted(lane)):
        with k.loops("result", variant.results) as result:
            at = lane * results + jobs.flatten(result, variant.results) * lanes
            write(result, lane, ir.load(totals, at, lanes))
