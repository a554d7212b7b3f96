"""Plans attention: its kernel, tiles, blocks of keys and scratch.

`attention_kernel.py` takes the queries in panels, and `attention_query_kernel.py` one by one.
"""

import math

from .... import _sizes as sizes
from ...._problems.attention import AttentionProblem
from ...._problems.types import BF16
from ..._attention import Rules, attention_values
from ..._epilogue import Fusion
from ..._plan import Plan, Tensors, ceil_div, is_ragged, round_up
from ..._schedule import Schedule
from ..._target import Target
from ..matrix.registers import SIDE
from ..matrix.steps import beats_vectors
from ..shared import jobs
from ..shared.microkernel import LINE_BYTES, Tile
from ..shared.source import Source
from . import attention_kernel
from .attention_operands import AttentionVariant
from .attention_query_kernel import MAX_BLOCK, block_kernel, merge_kernel

_FEW_QUERIES = 3  # so few are quicker one by one than in the lanes of a vector
_MAX_TEAM = 4  # heads whose queries share each load of a key
_NARROW = 3  # so few columns are quicker one by one than in the lanes of a vector
_KEYS_OF_A_JOB = 128
_SHORT_ROW = 16  # with shorter keys, a job takes more of them
_PANELS_IN_PLACE = 2  # so few would not repay staging the keys and the values
_MANY_KEYS = 1024  # fewer are cut into smaller blocks, which the cores share more evenly
_SPARE_ROWS = 4  # by which the last tile of a product may pass its end
_MAX_KEYS = 256  # in a block
_BLOCK_ELEMENTS = 2**16  # of a block's keys and values, which so stay in the second-level cache
_KEPT_ELEMENTS = 2**20  # up to so many, a worker keeps all blocks staged for the following panels


def plan(problem: AttentionProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.of(8 if target.vector_bytes >= 64 else 6, 2, problem.sum_type, target)
    if sizes.surely(sizes.less(problem.queries, _FEW_QUERIES + 1)):
        variant = _variant(problem, tensors, tile, tile, target)
        return _plan_by_query(problem, tensors, variant, target)
    variant = _variant(problem, tensors, *_tiles(problem, tensors, tile, target), target)
    are_few = sizes.surely(sizes.less(problem.queries, _PANELS_IN_PLACE * tile.width + 1))
    are_ready = all(source.is_ready(tile.scalar) for source in (variant.keys, variant.values))
    variant = variant._replace(in_place=are_few and are_ready)
    words, blocking = _blocking(problem, variant)
    values = attention_values(problem, tensors) | blocking
    values |= {f"{name}_size": n for name, n in words.items()}
    panels = values["panels"] = ceil_div(problem.queries, tile.width)
    recipe = attention_kernel.kernel(variant)
    run = jobs.launch(recipe, values, math.prod(problem.batch) * panels, target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in words.items()}
    return Plan(f"{target.path}:attention", (run,), scratch)


def _plan_by_query(
    problem: AttentionProblem, tensors: Tensors, variant: AttentionVariant, target: Target
) -> Plan:
    """The blocks depend only on the shape of the keys, so no result depends on the workers."""
    lanes, size = variant.tile.lanes, variant.tile.scalar.size
    line = LINE_BYTES // size  # no two workers write the same one
    group = _heads_that_share_keys(problem, tensors)
    teams = ceil_div(group, _MAX_TEAM)
    team = ceil_div(group, teams)
    most = 4 if team < _MAX_TEAM else 2
    vectors = jobs.even_part(ceil_div(sizes.typical(problem.width), lanes), most)
    variant = variant._replace(ragged=variant.ragged or is_ragged(problem.width, vectors * lanes))
    extent = sizes.maximum(problem.depth, problem.width, 1)
    block = _KEYS_OF_A_JOB // sizes.choose(sizes.less(problem.keys, _MANY_KEYS), 2, 1)
    block = sizes.minimum(block * sizes.maximum(_SHORT_ROW // extent, 1), MAX_BLOCK)
    is_narrow = sizes.surely(sizes.less(extent, _NARROW + 1))
    blocks = sizes.maximum(ceil_div(problem.keys, block), 1)
    pitch = round_up(round_up(sizes.maximum(problem.width, 1), vectors * lanes) + 2 * lanes, line)
    words = {"staged_queries": team * round_up(problem.depth, line), "sums": pitch}
    values = attention_values(problem, tensors) | {f"{n}_size": w for n, w in words.items()}
    values |= {"group": group, "teams": teams, "block": block, "blocks": blocks, "pitch": pitch}
    rows = math.prod(problem.batch) * problem.queries
    block_jobs = rows // group * teams * blocks
    launches = (
        jobs.launch(block_kernel(variant, team, vectors, is_narrow), values, block_jobs, target),
        jobs.launch(merge_kernel(variant), values, rows, target),
    )
    workers = jobs.workers_for(rows * blocks, target)
    scratch = {name: workers * count * size for name, count in words.items()}
    scratch["parts"] = rows * blocks * pitch * size
    return Plan(f"{target.path}:attention", launches, scratch)


def _heads_that_share_keys(problem: AttentionProblem, tensors: Tensors) -> int:
    """They are neighbours along the batch's last axis."""
    if not problem.batch or sizes.is_free(problem.batch[-1]):
        return 1
    shared = (tensors[name] for name in ("keys", "values", "offsets", "lengths") if name in tensors)
    return problem.batch[-1] if all(sizes.are_same(t.strides[-3], 0) for t in shared) else 1


def _tiles(
    problem: AttentionProblem, tensors: Tensors, tile: Tile, target: Target
) -> tuple[Tile, Tile]:
    """Those of the keys' product and of the values'."""
    key_tile = value_tile = tile
    if tensors["src"].dtype == tensors["keys"].dtype == BF16:
        key_tile = _in_pairs(tile, target, problem.depth)
    if tensors["values"].dtype == tensors["dst"].dtype == BF16:
        value_tile = _in_pairs(tile, target, problem.keys)
    return key_tile, value_tile


def _in_pairs(tile: Tile, target: Target, terms: int) -> Tile:
    tile = tile.taking(BF16, target)
    if "amx" not in target.features:
        return tile
    words = ceil_div(sizes.typical(terms), tile.depth)
    return tile.on_matrix_unit(target) if beats_vectors(words, ceil_div(words, SIDE)) else tile


def _variant(
    problem: AttentionProblem, tensors: Tensors, tile: Tile, value_tile: Tile, target: Target
) -> AttentionVariant:
    last = len(problem.batch) + 1
    return AttentionVariant(
        tile,
        value_tile,
        Source.of("src", tensors, last),
        Source.of("keys", tensors, last),
        Source.of("values", tensors, last),
        Source.of("mask", tensors, last) if "mask" in tensors else None,
        Rules.of(problem, tensors),
        problem.undefined_rows,
        Fusion.of(problem.epilogue, tensors, last).after_products(tensors, target),
        is_ragged(problem.depth, tile.lanes * tile.depth) or is_ragged(problem.width, tile.lanes),
    )


def _blocking(
    problem: AttentionProblem, variant: AttentionVariant
) -> tuple[dict[str, int], dict[str, int]]:
    """The words of each of a worker's scratch buffers, and the arguments that describe them."""
    tile = variant.tile
    # A spare vector keeps rows of a power of two from crowding a few of the cache's sets.
    key_pitch = round_up(ceil_div(problem.depth, tile.depth), tile.lanes) + tile.lanes
    value_pitch = round_up(problem.width, tile.lanes) + tile.lanes
    most = min(_BLOCK_ELEMENTS // (key_pitch + value_pitch), _MAX_KEYS)
    block = jobs.even_part(problem.keys, most, tile.lanes)
    keeps_all = sizes.less(problem.keys * (key_pitch + value_pitch), _KEPT_ELEMENTS + 1)
    keeps_all *= sizes.less(tile.width, problem.queries)  # else no panel follows
    room = sizes.choose(keeps_all, round_up(sizes.maximum(problem.keys, 1), block), block)
    room *= not variant.in_place
    words = {
        "staged_queries": key_pitch * tile.width,
        "staged_keys": room * key_pitch,
        "staged_values": room * value_pitch,
        "staged_mask": block * tile.width,
        "scores": (block + _SPARE_ROWS) * tile.width,
        "sums": value_pitch * tile.width,
    }
    pitches = {"key_pitch": key_pitch, "value_pitch": value_pitch}
    return words, {**pitches, "block": block, "keeps_all": keeps_all}
