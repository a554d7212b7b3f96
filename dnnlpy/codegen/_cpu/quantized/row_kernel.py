"""The product of one row or very few, which unpacks the codes in registers as they stream by.

Memory serves a few streams side by side faster than one, so a job takes several panels at once.
Each worker has a section of the panels, and a job takes every `turns`-th panel of a section. So
the worker's next job carries on with the same streams.
"""

from ...._problems.packing import PANEL
from ...._problems.quantized import SECOND
from ....ir import _dsl as ir
from ..._recipe import kernel_writer
from ..shared import jobs
from . import operands
from .arithmetic import F32, Arithmetic
from .operands import Group, Prefetch, StagedRows, Variant

STREAMS = 4  # at most; with more, the CPU's own prefetcher loses track
MAX_ROWS = 3  # each unpacks the codes anew, so more are quicker in tiles
_AHEAD_WORDS = 8  # of each column


@kernel_writer
def row_kernel(variant: Variant, paired: str | None, is_one_row: bool) -> ir.Kernel:
    """`paired` names the operand of the epilogue that is the row's product with a second matrix."""
    k = ir.Builder("quantized_row")
    math, worker = variant.arithmetic, jobs.worker(k)
    row = StagedRows(k, variant, worker, tile_rows=1)
    scopes = [k, k.scope(SECOND)] if paired else [k]
    rows, most = (1, 1) if is_one_row else (k.argument("m", low=1), MAX_ROWS)
    totals = [k.allocate("totals", F32, most * STREAMS * PANEL) for _ in scopes]
    turns, groups, panels = k.argument("turns", low=1), k.argument("groups"), k.argument("panels")
    ahead = max(_AHEAD_WORDS * math.matrix.packing.per_word // math.matrix.packing.group, 1)
    is_staged = k.mutable("is_staged", ir.FALSE)
    with jobs.each_job(k, worker) as job:
        section, turn = jobs.unflatten(k, job, [0, turns])
        start, end = (panels * i // k.argument("workers", low=1) for i in (section, section + 1))
        first = k.let("first", start + turn)
        streams = k.let("streams", ir.ceil_div(end - first, turns))
        with k.when(~is_staged):
            with k.loop("group", ahead) as group, k.loop("stream", streams) as stream:
                for scope in scopes:
                    number = (first + stream * turns) * groups + group
                    Prefetch(scope, math, number, panels * groups).whole()
            row.stage(0, rows)
            k.assign(is_staged, ir.TRUE)
        for own in totals:
            operands.clear(k, own, math.lanes)
        with k.loop("group", groups) as group, k.loop("stream", streams) as stream:
            panel = k.let("panel", first + stream * turns)
            for scope, own in zip(scopes, totals, strict=True):
                later = Prefetch(scope, math, panel * groups + group + ahead, panels * groups)
                weights = Group(scope, math, panel * PANEL, group, PANEL // math.lanes)
                with k.loop("r", rows) as r:
                    at = (r * STREAMS + stream) * PANEL
                    _add_group(k, math, row, row.at(r, group), weights, later, own, at)
        with k.loop("r", rows) as r, k.loop("stream", streams) as stream:
            place = [ir.index(0)] if is_one_row else operands.row_of(k, variant, r)
            with k.loop("lane", PANEL, step=math.lanes) as lane:
                at = (r * STREAMS + stream) * PANEL + lane
                found = [k.let("total", ir.load(own, at, math.lanes)) for own in totals]
                fusion = variant.fusion._replace(held=((paired, found[1]),) if paired else ())
                position = [*place, (first + stream * turns) * PANEL + lane]
                operands.store(k, variant._replace(fusion=fusion), found[0], position)
    return jobs.finish(k, math.lanes, reserved_regs=10)


def _add_group(
    k: ir.Builder, math: Arithmetic, row: StagedRows, staged: ir.Expr, weights: Group,
    later: Prefetch, totals: ir.Buffer, at: ir.Expr,
) -> None:  # fmt: skip
    vectors = range(PANEL // math.lanes)
    zeros = [weights.zero(v) for v in vectors]
    sums = operands.new_sums(k, math, len(vectors))
    later.factors()
    with k.loop("word", weights.words, unroll=4 if math.steps * math.digits <= 8 else 1) as word:
        later.word(word)
        for v in vectors:
            steps = weights.steps(word, v, zeros[v])
            for i, digits in enumerate(steps):
                row.add_products(staged + word * len(steps) + i, [digits], [sums[v]])
    for v in vectors:
        unscaled = math.unscaled(sums[v], zeros[v], row.buffer, staged)
        operands.add_scaled(k, totals, at + v * math.lanes, unscaled, weights.scale(v))
