"""Sums each column of packed byte weights, once, when they are packed.

VNNI takes the source's bytes with their zero point, which adds the zero point times that sum to a
result. Kernels take this *compensation* off, and the zero point may differ in each call.
"""

import dataclasses

from ....ir import _dsl as ir
from ..._plan import Plan
from ..._recipe import kernel_writer
from ..._target import Target
from . import jobs
from . import microkernel as micro
from .microkernel import Tile
from .pack import PACKED, Packing

_WEIGHT_SUMS = "weight_sums"


def after_packing(plan: Plan, packing: Packing, tile: Tile, target: Target) -> Plan:
    """The plan, with the launch that sums the columns of the packed panels."""
    panels = packing.panels
    values = {"panel_words": packing.panel_words}
    summing = jobs.launch(_kernel(tile._replace(rows=0)), values, panels, target)
    packed = {**plan.packed, _WEIGHT_SUMS: panels * tile.width * tile.scalar.size}
    return dataclasses.replace(plan, prepare=(*plan.prepare, summing), packed=packed)


def compensation(
    k: ir.Builder, tile: Tile, zero: ir.Expr, column: ir.Expr, is_due: ir.Expr = ir.TRUE
) -> micro.Sums:
    """One row of it, from that packed column on. It is 0 unless it `is_due`."""
    sums = k.buffer(_WEIGHT_SUMS, tile.scalar)
    row = micro.new_sums(k, tile, 1)
    spread = ir.broadcast(ir.cast(zero, tile.scalar), tile.lanes)
    for v, total in enumerate(row[0]):
        weights = ir.load(sums, column + v * tile.lanes, tile.lanes, mask=is_due)
        # Unsigned products may wrap around, as the sums that they correct do.
        factors = [ir.bitcast(x, ir.Type(ir.Scalar.U32, tile.lanes)) for x in (spread, weights)]
        k.assign(total, ir.bitcast(factors[0] * factors[1], tile.type))
    return row


@kernel_writer
def _kernel(tile: Tile) -> ir.Kernel:
    k = ir.Builder("sum_weights")
    words = k.argument("panel_words")
    one = ir.Const(1, ir.Type(tile.staged))
    with jobs.each_job(k, jobs.worker(k)) as panel:
        row = micro.new_sums(k, tile, 1)
        start = k.let("start", panel * words * tile.width)
        micro.add_compensation(k, tile, row, one, k.buffer(PACKED, tile.scalar), start, words)
        micro.store_sums(k, tile, row, k.buffer(_WEIGHT_SUMS, tile.scalar), panel * tile.width)
    return jobs.finish(k, tile.lanes)
