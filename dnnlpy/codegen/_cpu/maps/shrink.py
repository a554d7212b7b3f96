"""Resampling with many taps, as in adaptive pooling, an area resize or cubic shrinking.

For each row of results, the other axes' taps are first summed into one staged source row, in
dense vectors. The lane axis's taps then read that. The sums have the order of `resample.py`.
A row with the same taps as the one before, as where that axis grows, takes the same sums.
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
_CHAINS = 4  # results that are summed side by side, in the lanes of one vector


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
    pitches = {"row": pitch, "sums": round_up(shape[-1], lanes)}
    values = {**values, **{f"{name}_pitch": size for name, size in pitches.items()}}
    run = rows.launch(_kernel(sampling, lanes), values, shape, box, target, {})
    scratch = {n: run.groups[0] * size * sampling.sum_type.size for n, size in pitches.items()}
    return Plan(f"{target.path}:resample", (run,), scratch)


@kernel_writer
def _kernel(sampling: Sampling, lanes: int) -> ir.Kernel:
    k = ir.Builder("shrink_rows")
    row, sums = (k.buffer(name, sampling.sum_type) for name in ("row", "sums"))
    start, first_sum = (
        k.let("start", jobs.worker(k) * k.argument(f"{name}_pitch")) for name in ("row", "sums")
    )
    with rows.each_box(k, sampling.rank) as box, rows.each_position(k, box[:-1]) as outer:
        width = box[-1].end
        with k.when(~_repeats(k, sampling, outer[-1], box[-2].start)):
            _stage_row(k, sampling, outer, row, start, lanes)
            with k.loop("x", width, step=_CHAINS) as x:
                results = [ir.minimum(x + i, width - 1) for i in range(_CHAINS)]
                k.store(sums, first_sum + x, _sums(k, sampling, results, row, start))
        with k.loop("x", width, step=lanes) as x:
            mask = lanes_below(x, lanes, width)
            totals = ir.load(sums, first_sum + x, lanes, 1, mask)
            sampling.fusion.store(k, totals, sampling.fusion.offsets(k, [*outer, x]), mask)
    return jobs.finish(k, lanes, reserved_regs=8)


def _repeats(k: ir.Builder, sampling: Sampling, y: ir.Expr, top: ir.Expr) -> ir.Expr:
    """Whether row `y` of a box that starts at row `top` has the taps of the row before."""
    table = next((each for each in sampling.tables if each.axis == sampling.rank - 2), None)
    if table is None:
        return ir.FALSE
    same = k.mutable("same", y > top)
    tap = k.mutable("tap", 0)
    with k.repeat_while(same & (tap < table.taps(k))):
        is_same = ir.equal(*(table.source_index(k, at, tap) for at in (y, y - 1)))
        if table.weights:
            is_same &= ir.equal(*(table.weight(k, at, tap, table.weights) for at in (y, y - 1)))
        k.assign(same, is_same)
        k.assign(tap, tap + 1)
    return same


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
) -> ir.Expr:
    """One lane for each of the results."""
    table = sampling.tables[-1]

    def values(tap: ir.Value) -> ir.Expr:
        return ir.vector(*(ir.load(row, start + table.source_index(k, x, tap)) for x in results))

    if not table.weights:
        return values(0)
    totals = k.mutable("totals", ir.Const(0, ir.Type(row.scalar, len(results))))
    with k.loop("tap", table.taps(k)) as tap:
        weights = ir.vector(*(table.weight(k, x, tap, row.scalar) for x in results))
        weights, loaded = k.let("weights", weights), k.let("values", values(tap))
        # A weight of 0 keeps even an infinity out of the sum.
        k.assign(totals, ir.fma(weights, ir.select(ir.equal(weights, 0), 0, loaded), totals))
    return totals
