"""Plans matmul and brgemm: the tile, the cut into jobs, and whether B is packed beforehand.

`gemm_operands.py` reads the two matrices, `gemm_prefetch.py` asks for what comes next, and
`gemm_product.py` multiplies them. AMX has a plan of its own, in `matrix_gemm.py`.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Gemm
from ....ir import _dsl as ir
from ..._batches import merge_batch
from ..._epilogue import Fusion, parameter_values
from ..._long_sums import BLOCK, BLOCKS_PER_CARRY, LONGEST_UNCUT
from ..._plan import Place, Plan, Tensors, ceil_div, numbered, round_up, stride_values
from ..._recipe import kernel_writer
from ..._schedule import REUSED, Schedule
from ..._target import Target
from ..shared import jobs, weight_sums
from ..shared.microkernel import Tile
from ..shared.pack import pack_matrices
from . import block_sums, matrix_gemm
from . import gemm_few_rows as few_rows
from .block_sums import BLOCK_SUMS
from .gemm_blocks import GemmVariant
from .gemm_prefetch import prefetch_values
from .gemm_product import GemmStage

BLOCK_MULTIPLE = 16
_MAX_ROWS = 2048  # of a job that packs its own B, which then pays off
_MAX_PACKED_ROWS = 256  # of a job whose B is packed already, so that its partial sums stay cached
_PACKED_BYTES_PER_ROW = (
    2048  # in a step; it takes many rows to repay the wait for a large first one
)
_SMALL_STEP_BYTES = 2**16  # with less, too few panels share the work of finding a tile's rows
_MIN_OWN_ROWS = 48  # a core with so many can afford to stream all the weights
_STORE_CYCLES = 8  # for one row of a panel, whose every step takes about one
_SLICE_TRIPS = 3  # a slice's sums are fetched to be written, are written back, and are read
_AMPLE_PANELS = 8  # of a full step; more gain nothing, and large jobs are shared less evenly


class _Rounds(NamedTuple):
    """These are kernel arguments. They alone change a result's bits, and follow from its sum alone.

    A step takes `depth` words of one term. A round takes one step, or several short terms.
    """

    words: int
    depth: int
    steps_per_term: int
    steps: int
    round_pieces: int
    rounds: int  # an empty sum still takes one, to store its result

    @classmethod
    def of(cls, problem: Gemm, tile: Tile) -> "_Rounds":
        words = ceil_div(problem.k, tile.depth)
        depth = block_length(words)
        steps = ceil_div(words, depth) * (1 if problem.terms is None else problem.terms)
        pieces = 1 if problem.terms is None else jobs.even_part(steps, BLOCK // depth)
        rounds = sizes.maximum(ceil_div(steps, pieces), 1)
        return cls(words, depth, sizes.maximum(ceil_div(words, depth), 1), steps, pieces, rounds)


class _Cut(NamedTuple):
    """The rows and panels of a job."""

    rows: int
    panels: int


def plan(problem: Gemm, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    problem, tensors = merge_batch(problem, tensors)
    tile = tile_of(problem, tensors, target)
    if on_amx := matrix_gemm.plan(problem, tensors, target, tile, reused=schedule == REUSED):
        return on_amx
    packing, values = pack_matrices(tensors, tile, target) if schedule == REUSED else (None, {})
    variant = GemmVariant.of(problem, tensors, tile, target, packed=packing is not None)
    rounds = _Rounds.of(problem, tile)
    cut = _cut(problem, tile, target, rounds, packed=packing is not None)
    if _gains_by_slices(problem, variant, rounds, cut):
        made = _in_slices(problem, tensors, target, variant, rounds)
    else:
        made = _in_one_launch(problem, tensors, target, variant, rounds, cut, values)
    if packing is None:
        return made
    if not variant.a.is_compensated(tile.instruction):
        return packing.before(made)
    return weight_sums.after_packing(packing.before(made), packing, tile, target)


def _in_one_launch(
    problem: Gemm, tensors: Tensors, target: Target, variant: GemmVariant, rounds: _Rounds,
    cut: _Cut, packed_strides: dict[str, int],
) -> Plan:  # fmt: skip
    tile = variant.tile
    chunks = ceil_div(tile.panels(problem.n), cut.panels)
    bands = ceil_div(problem.m, cut.rows)
    counts = (*problem.batch, chunks, bands) if variant.b else (*problem.batch, bands, chunks)
    counts = (rounds.rounds, *counts) if variant.sliced else counts
    scratch_words = _scratch_words(variant, rounds, cut)
    values = packed_strides | stride_values(tensors) | numbered("count", counts)
    values |= (
        rounds._asdict() | cut._asdict() | {"m": problem.m, "n": problem.n, "inner": problem.k}
    )
    values |= prefetch_values(problem, tensors, target, variant, *cut, rounds.depth)
    values |= {f"{name}_size": size for name, size in scratch_words.items()}
    arguments = values | parameter_values(problem.epilogue)
    run = jobs.launch(_kernel(variant), arguments, math.prod(counts), target)
    scratch = {
        name: run.groups[0] * size * tile.scalar.size for name, size in scratch_words.items()
    }
    return Plan(f"{target.path}:brgemm", (run,), scratch)


def _gains_by_slices(problem: Gemm, variant: GemmVariant, rounds: _Rounds, cut: _Cut) -> bool:
    """Whether cores that share out the rounds move less than cores that share out the result."""
    m, n = problem.m, problem.n
    if sizes.is_free(m, n, problem.k, *problem.batch) or not variant.b:
        return False
    chunks, bands = ceil_div(variant.tile.panels(n), cut.panels), ceil_div(m, cut.rows)
    reread = (m * (chunks - 1) + n * (bands - 1)) * rounds.words * (problem.terms or 1)
    are_many = rounds.rounds >= 2 * chunks * bands
    return are_many and reread > _SLICE_TRIPS * m * n * rounds.rounds


def _in_slices(
    problem: Gemm, tensors: Tensors, target: Target, variant: GemmVariant, rounds: _Rounds
) -> Plan:
    """Each job takes one round, and a second launch adds them up in the usual order."""
    tile = variant.tile
    sums, plain = block_sums.layout(problem, tensors, rounds.rounds)
    views = {**tensors, "dst": sums}
    variant = variant._replace(sliced=True, fusion=Fusion.of(plain, views, len(sums.shape) - 1))
    cut = _cut(problem, tile, replace(target, compute_units=1), rounds, packed=False)
    made = _in_one_launch(problem, views, target, variant, rounds, cut, {})
    slices = replace(made.launches[0], places={"dst": Place(BLOCK_SUMS)})
    launches = slices, block_sums.add_up(problem, tensors, sums, tile, target)
    return Plan(made.path, launches, {**made.scratch, BLOCK_SUMS: sums.span[1]})


def tile_of(problem: Gemm, tensors: Tensors, target: Target) -> Tile:
    n = sizes.typical(problem.n)
    tile = Tile.fitting(n, problem.sum_type, target)
    return tile.for_operands(tensors, target, problem.small_weights)


def block_length(words: int) -> int:
    """How many words of a sum are added one by one. Every kernel of products must agree on it."""
    # Two short blocks would spend much of their time on the partial sums.
    most = sizes.choose(sizes.less(LONGEST_UNCUT, words), BLOCK, LONGEST_UNCUT)
    return jobs.even_part(words, most, BLOCK_MULTIPLE)


@kernel_writer
def _kernel(variant: GemmVariant) -> ir.Kernel:
    k = ir.Builder("brgemm")
    worker = jobs.worker(k)
    stage = GemmStage(k, variant, worker)
    with jobs.each_job(k, worker) as job:
        stage.run(job, following=ir.minimum(job + 1, k.argument("jobs") - 1))
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


def _cut(problem: Gemm, tile: Tile, target: Target, rounds: _Rounds, packed: bool) -> _Cut:
    """Jobs as large as the cache allows, yet enough of them for all cores."""
    cores = target.compute_units
    row_parts = ceil_div(problem.m, _MAX_PACKED_ROWS if packed else _MAX_ROWS)
    if packed and math.prod(problem.batch) == 1:
        is_short = sizes.less(problem.m, _MIN_OWN_ROWS * cores)
        row_parts = sizes.choose(is_short, row_parts, round_up(row_parts, cores))
    room = min(target.cache_bytes // 2, _AMPLE_PANELS * BLOCK * tile.width * tile.scalar.size)
    panel_bytes = rounds.round_pieces * rounds.depth * tile.width * tile.scalar.size
    if packed:
        are_few = sizes.less(problem.m, few_rows.most_rows(tile) + 1)
        streamed = sizes.minimum(few_rows.STREAMS * panel_bytes, target.cache_bytes // 8)
        room = _room_for_packed(problem, tile, target, ceil_div(problem.m, row_parts))
        room = sizes.choose(are_few, streamed, room)
    most_panels = sizes.maximum(room // panel_bytes, 1)
    all_panels = tile.panels(problem.n)
    panel_parts = ceil_div(all_panels, most_panels)
    work = problem.m * all_panels * (problem.k * (problem.terms or 1) + _STORE_CYCLES)
    if sizes.is_free(work, *problem.batch):
        return _Cut(*_spread(problem, tile, cores, row_parts, panel_parts, work))
    while True:
        rows = ceil_div(problem.m, row_parts)
        panels = ceil_div(all_panels, panel_parts)
        count = math.prod(problem.batch) * ceil_div(problem.m, rows) * ceil_div(all_panels, panels)
        balanced = count % cores == 0 or count >= 8 * cores
        tiny = work // (row_parts * panel_parts) < jobs.JOB_CYCLES // 2
        if balanced or tiny or (rows <= tile.rows and panels == 1):
            return _Cut(rows, panels)
        if panels == 1 or (rows > 2 * panels * tile.width and rows > tile.rows):
            row_parts += 1
        else:
            panel_parts += 1


def _spread(
    problem: Gemm, tile: Tile, cores: int, row_parts: int, panel_parts: int, work: int
) -> tuple[int, int]:
    """A job's rows and panels where sizes are free, and so no loop can search for them."""
    batch, all_panels = math.prod(problem.batch), tile.panels(problem.n)
    parts = row_parts * panel_parts
    even = ceil_div(round_up(batch * parts, cores), batch)
    wanted = sizes.maximum(sizes.minimum(even, work // (jobs.JOB_CYCLES // 2)), parts)
    panels = ceil_div(all_panels, panel_parts)
    is_tall = sizes.less(2 * panels * tile.width, ceil_div(problem.m, row_parts))
    narrower = sizes.maximum(all_panels // ceil_div(wanted, row_parts), 1)
    panels = sizes.choose(sizes.less(parts, wanted) * (1 - is_tall), narrower, panels)
    panels = sizes.maximum(panels, 1)
    row_parts = sizes.maximum(row_parts, ceil_div(wanted, ceil_div(all_panels, panels)))
    least_rows = sizes.minimum(problem.m, tile.rows)
    return sizes.maximum(ceil_div(problem.m, row_parts), least_rows), panels


def _room_for_packed(problem: Gemm, tile: Tile, target: Target, rows: int) -> int:
    """The bytes of packed weights in one step. The next step's are prefetched beside them."""
    line = problem.k * tile.staged.size  # a row of A, or a column of B
    # Nothing prefetches a worker's first step. It can be small if A stays cached between jobs.
    half = target.cache_bytes // 2
    is_small = sizes.less(rows * line, half + 1) * sizes.less(half, problem.n * line)
    small = max(target.cache_bytes // 16, _SMALL_STEP_BYTES)
    most = sizes.choose(is_small, small, target.cache_bytes // 4)
    return sizes.minimum(most, problem.m * _PACKED_BYTES_PER_ROW)


def _scratch_words(variant: GemmVariant, rounds: _Rounds, cut: _Cut) -> dict[str, int]:
    """The size of each buffer, for one worker."""
    tile = variant.tile
    columns = cut.panels * tile.width
    results = (cut.rows + tile.rows) * columns * (not variant.sliced)
    return {
        "partial": results * sizes.less(1, rounds.rounds),
        "totals": results * sizes.less(BLOCKS_PER_CARRY, rounds.rounds) * tile.scalar.is_float,
        "compensation": columns if tile.instruction.needs_compensation else 0,
        "block": (rounds.round_pieces * rounds.depth + 1) * columns if variant.b else 0,
    }
