"""Resampling with many taps, as in adaptive pooling, an area resize or cubic shrinking.

For each row of results, the other axes' taps are first summed into one staged source row, in
dense vectors. The lane axis's taps then read that. The sums have the order of `resample.py`.
"""

import math
from collections.abc import Sequence

from ....ir import _dsl as ir
from ..._plan import Plan, Values, round_up
from ..._recipe import kernel_writer
from ..._resample import Footprint, Sampling
from ..._target import Target
from ..shared import jobs, rows
from ..shared.source import lanes_below

_FEW_TAPS = 4
MAX_WIDTH = 2**18  # of a staged row
_CHAINS = 4  # results that are summed side by side, to hide the latency of each sum


def applies(taps: int, src_width: int, dst_width: int, has_fill: bool) -> bool:
    reads_most = 2 * taps * dst_width >= src_width
    return taps > _FEW_TAPS and reads_most and src_width <= MAX_WIDTH and not has_fill


def plan(
    sampling: Sampling, shape: Sequence[int], values: Values, lanes: int, target: Target
) -> Plan:
    pitch = round_up(math.floor(values["src_width"]), lanes)
    source_rows = math.floor(math.prod(values[f"taps{t.origin}"] for t in sampling.tables[:-1]))
    lane_taps = math.floor(values[f"taps{sampling.tables[-1].origin}"])
    terms = pitch * source_rows + shape[-1] * lane_taps
    box = (*jobs.box_of(shape[:-1], 4 * rows.JOB_ELEMENTS // terms), shape[-1])
    run = rows.launch(_kernel(sampling, lanes), {**values, "pitch": pitch}, shape, box, target, {})
    scratch = {"row": run.groups[0] * pitch * sampling.sum_type.size}
    return Plan(f"{target.path}:resample", (run,), scratch)


@kernel_writer
def _kernel(sampling: Sampling, lanes: int) -> ir.Kernel:
    k = ir.Builder("shrink_rows")
    row = k.buffer("row", sampling.sum_type)
    start = k.let("start", jobs.worker(k) * k.argument("pitch"))
    sums = k.allocate("sums", sampling.sum_type, lanes)
    k.store(sums, 0, ir.Const(0, ir.Type(sampling.sum_type, lanes)))
    with rows.each_box(k, sampling.rank) as box, rows.each_position(k, box[:-1]) as outer:
        _stage_row(k, sampling, outer, row, start, lanes)
        width = box[-1].end
        with k.loop("x", width, step=lanes) as x:
            with k.loop("lane", ir.minimum(lanes, width - x), step=_CHAINS) as lane:
                results = [ir.minimum(x + lane + i, width - 1) for i in range(_CHAINS)]
                for i, total in enumerate(_sums(k, sampling, results, row, start)):
                    k.store(sums, lane + i, total)
            offsets = sampling.fusion.offsets(k, [*outer, x])
            sampling.fusion.store(k, ir.load(sums, 0, lanes), offsets, lanes_below(x, lanes, width))
    return jobs.finish(k, lanes, reserved_regs=8)


def _stage_row(
    k: ir.Builder, sampling: Sampling, outer: list[ir.Expr], row: ir.Buffer, start: ir.Expr,
    lanes: int,
) -> None:  # fmt: skip
    src, (*_, stride) = sampling.src.bind(k)
    width = k.argument("src_width")
    footprint = Footprint(k, sampling, sampling.tables[:-1], [*outer, ir.index(0)])
    with k.loop("x", width, step=lanes) as x:
        k.store(row, start + x, ir.Const(0, ir.Type(row.scalar, lanes)))
    for at, weight in footprint.each_term():
        for x, mask in rows.each_vector(k, width, lanes):
            value = ir.cast(ir.load(src, at + x * stride, lanes, stride, mask), row.scalar)
            if weight is not None:
                value = ir.fma(weight, value, ir.load(row, start + x, lanes))
            k.store(row, start + x, value)


def _sums(
    k: ir.Builder, sampling: Sampling, results: list[ir.Expr], row: ir.Buffer, start: ir.Expr
) -> Sequence[ir.Expr]:
    table = sampling.tables[-1]
    if not table.weights:
        return [ir.load(row, start + table.source_index(k, result, 0)) for result in results]
    totals = [k.mutable("total", ir.Const(0, ir.Type(row.scalar))) for _ in results]
    with k.loop("tap", table.taps(k)) as tap:
        for result, total in zip(results, totals, strict=True):
            weight = k.let("weight", table.weight(k, result, tap, row.scalar))
            with k.when(ir.unequal(weight, 0)):  # which keeps an infinity there out of the sum
                value = ir.load(row, start + table.source_index(k, result, tap))
                k.assign(total, ir.fma(weight, value, total))
    return totals
